"""Nodes for the data that leave a density smooth.

Gauss-Hermite nodes give exact moments but a lumpy density. Here the normal scores of each source
are evenly spaced, and weighted by their density.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import scipy

from masterflow._averaging.adaptive import relative, sobol_nodes
from masterflow._averaging.iterated import Samples
from masterflow._averaging.outcomes import Outcomes
from masterflow._expression.switches import in_sign_form, switches
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature import quadratures
from masterflow._problem import Problem
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Continuous

_REACH, _FEWEST, _GOLDEN = 7.0, 12, (5**0.5 - 1) / 2
_SAMPLES_AT_ONCE = 2**14


def _even(sources: list[Continuous], count: int, reach: float) -> quadratures.Quadrature:
    """A grid of normal scores without its far corners. It is sheared, so that no two rows align."""
    z = np.linspace(-reach, reach, count)
    place = np.indices([count] * len(sources)).reshape(len(sources), -1)
    place = place[:, (z[place] ** 2).sum(axis=0) <= reach**2 + len(sources)]
    scores = z[place] + (z[1] - z[0]) * (((place.cumsum(axis=0) - place) * _GOLDEN + 0.5) % 1 - 0.5)
    nodes = [
        np.where(x < 0, source.quantile(tail), source.upper_quantile(tail))
        for source, x, tail in zip(sources, scores, scipy.special.ndtr(-abs(scores)), strict=True)
    ]
    weights = np.exp(-(scores**2).sum(axis=0) / 2)
    return quadratures.Quadrature(np.array(nodes), weights / weights.sum())


class EvenNodes:
    """For a map, at most ``count`` nodes a source and about ``budget`` in all."""

    def __init__(self, function: RandomMap, count: int, budget: int, reach: float = _REACH) -> None:
        self._reach = reach
        self.function, self.outcomes, sources = function, Outcomes(function), function.continuous
        levels = range(self.outcomes.levels)
        most = min(budget, self.outcomes.size(0) * (count / _FEWEST) ** min(len(sources), 2))
        self.level = max([0, *(k for k in levels if self.outcomes.size(k) <= most)])
        program = in_sign_form(function.program, sources)
        self.is_split = not sources or bool(switches(program, sources))
        atoms = math.prod(x.size for x in function.finite.values())
        ball = (1.0, 1.0, 0.8, 0.55, 0.35)[min(len(sources), 4)]  # the share that is not corners
        count = min(count, int((budget / atoms / ball) ** (1 / (len(sources) or 1))))
        self.is_sampled, self.count = count < _FEWEST and len(sources) > 3, max(count, _FEWEST)
        self.size = int(atoms * ball * self.count ** len(sources))
        if self.is_sampled:
            self.size = 2 ** max(budget.bit_length() - 1, 10)
        if self.is_split:
            self.size = self.outcomes.size(self.level)

    @functools.cached_property
    def _quadrature(self) -> quadratures.Quadrature:
        function, sources = self.function, self.function.continuous
        if self.is_sampled:
            return sobol_nodes(function, self.size)
        lines = [quadratures.atoms(x.probabilities) for x in function.finite.values()]
        grid = quadratures.tensor([*lines, _even([*sources.values()], self.count, self._reach)])
        nodes = np.zeros((len(function.sources), len(grid.weights)))
        nodes[np.array([*function.finite, *sources]) - function.given] = grid.nodes
        return quadratures.Quadrature(nodes, grid.weights)

    def at(self, points: Floats) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order."""
        if self.is_split:
            yield from self.outcomes.at(points, self.level)
            return
        nodes, weights = self._quadrature
        for rows in pieces(len(points), _SAMPLES_AT_ONCE // len(weights)):
            values, count = self.function.values(points[rows], nodes), rows.stop - rows.start
            owner = np.arange(count).repeat(len(weights))
            yield rows, Samples(owner, values.reshape(len(values), -1), np.tile(weights, count))

    def error(self, points: Floats) -> float:
        """How much the first two moments change under the next finer quadrature, or coarser."""
        other = EvenNodes(self.function, 2 * self.count, 4 * self.size)
        other.level = (
            self.level + 1 if self.level + 1 < self.outcomes.levels else max(self.level - 1, 0)
        )
        (own, scale), (others, _) = self._moments(points), other._moments(points)
        return relative(own - others, scale)

    def beyond_reach(self, points: Floats) -> float:
        """The share of the mean square that lies past the last nodes, as in a power-law tail."""
        sources = self.function.continuous.values()
        if self.is_split or not any(type(x) is Continuous for x in sources):
            return 0.0
        other = EvenNodes(self.function, 2 * self.count, 4 * self.size, 2 * _REACH)
        (own, scale), (others, _) = self._moments(points), other._moments(points)
        return relative(own[1] - others[1], scale[1])

    @np.errstate(all="ignore")
    def _moments(self, points: Floats) -> Floats:
        """The means of each output and its square, and of their absolute values."""
        sums = []
        for _, (owner, values, weights) in self.at(points):
            powers = np.array([values, values**2])
            firsts = np.flatnonzero(np.diff(owner, prepend=-1))
            sums.append(np.add.reduceat([powers * weights, abs(powers) * weights], firsts, axis=-1))
        return np.concatenate(sums, axis=-1)


def start_atoms(problem: Problem) -> tuple[Floats, Floats]:
    """The start, as states (component, atom) and their mass."""
    ((_, samples),) = EvenNodes(problem.start, 2**15, 2**17).at(np.zeros((1, 0)))
    return samples.rows, samples.weights
