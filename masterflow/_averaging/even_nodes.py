"""Nodes for the data that leave a density smooth.

Gauss-Hermite nodes give exact moments but a lumpy density. Here the normal scores of each source
are evenly spaced, and weighted by their density: the trapezoidal rule.
"""

import functools
from collections.abc import Collection, Iterator

import numpy as np
import scipy

from masterflow._averaging.integrand import relative
from masterflow._averaging.nodes import atom_count, finite_sums, is_from_scipy, product, sobol_nodes
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.samples import Samples, power_means
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature.quadratures import Quadrature, normalised
from masterflow._problem import Problem
from masterflow._sources import Continuous
from masterflow._sources.random_map import RandomMap

_REACH = 7.0  # the largest normal score; the tail beyond it holds 1e-12
_FEWEST = 12  # nodes a source; found by trial
_MOST_GRID_SOURCES = 3  # with more, Sobol points are used if a grid does not fit
_BALL_SHARES = (1.0, 1.0, 0.8, 0.55, 0.35)  # of a cube that is not far corners, by dimension
_SHEAR = (5**0.5 - 1) / 2  # the golden ratio, whose multiples spread most evenly modulo 1
_SAMPLES_AT_ONCE = 2**14


def _even_grid(sources: Collection[Continuous], count: int, reach: float) -> Quadrature:
    """A grid of normal scores without its far corners. It is sheared, so that no two rows align."""
    z, spacing = np.linspace(-reach, reach, count, retstep=True)
    place = np.indices([count] * len(sources)).reshape(len(sources), -1)
    place = place[:, (z[place] ** 2).sum(axis=0) <= reach**2 + len(sources)]
    earlier = place.cumsum(axis=0) - place
    scores = z[place] + spacing * ((earlier * _SHEAR + 0.5) % 1 - 0.5)
    tails = scipy.special.ndtr(-abs(scores))
    nodes = [
        np.where(score < 0, source.quantile(tail), source.upper_quantile(tail))
        for source, score, tail in zip(sources, scores, tails, strict=True)
    ]
    return normalised(np.array(nodes), np.exp(-(scores**2).sum(axis=0) / 2))


class EvenNodes:
    """For a map, at most ``count`` nodes a source and about ``budget`` in all.

    A map that switches with its continuous data, or has none, gets `Outcomes` of about that cost.
    """

    def __init__(self, function: RandomMap, count: int, budget: int, reach: float = _REACH) -> None:
        self._function = function
        self._reach = reach
        self._outcomes = Outcomes(function)
        dimension = len(function.continuous)
        growth = (count / _FEWEST) ** min(dimension, 2)
        self._level = self._outcomes.finest(min(budget, self._outcomes.size(0) * growth))
        self.is_split = not dimension or self._outcomes.branches > 1
        factor = atom_count(function) * _BALL_SHARES[min(dimension, 4)]
        count = min(count, int((budget / factor) ** (1 / max(dimension, 1))))
        self._is_sampled = count < _FEWEST and dimension > _MOST_GRID_SOURCES
        self._count = max(count, _FEWEST)
        if self.is_split:
            self.size = self._outcomes.size(self._level)
        elif self._is_sampled:
            self.size = 2 ** max(budget.bit_length() - 1, 10)
        else:
            self.size = int(factor * self._count**dimension)

    @functools.cached_property
    def _quadrature(self) -> Quadrature:
        function = self._function
        if self._is_sampled:
            return sobol_nodes(function, self.size)
        grid = _even_grid(function.continuous.values(), self._count, self._reach)
        positions = [*function.finite, *function.continuous]
        return product(function, positions, [*finite_sums(function), grid])

    def at(self, points: Floats) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order."""
        if self.is_split:
            yield from self._outcomes.at(points, self._level)
            return
        nodes, weights = self._quadrature
        for rows in pieces(len(points), _SAMPLES_AT_ONCE // len(weights)):
            values = self._function.values(points[rows], nodes)
            outputs, count, _ = values.shape
            owner = np.arange(count).repeat(len(weights))
            yield rows, Samples(owner, values.reshape(outputs, -1), np.tile(weights, count))

    def _change(self, points: Floats, reach: float) -> tuple[Floats, Floats]:
        """Of the first two moments under the next finer quadrature, or coarser; and their scale."""
        other = EvenNodes(self._function, 2 * self._count, 4 * self.size, reach)
        is_finest = self._level + 1 == self._outcomes.levels
        other._level = max(self._level - 1, 0) if is_finest else self._level + 1
        means, scale = power_means(self.at(points), 2)
        return means - power_means(other.at(points), 2)[0], scale

    def error(self, points: Floats) -> float:
        """The estimated relative error of the first two moments."""
        return relative(*self._change(points, _REACH))

    def beyond_reach(self, points: Floats) -> float:
        """The share of the mean square that lies past the last nodes, as in a power-law tail."""
        if self.is_split or not any(map(is_from_scipy, self._function.continuous.values())):
            return 0.0
        change, scale = self._change(points, 2 * _REACH)
        return relative(change[1], scale[1])


def start_atoms(problem: Problem) -> tuple[Floats, Floats]:
    """The start, as states (component, atom) and their mass."""
    nodes = EvenNodes(problem.start, count=2**15, budget=2**17)
    ((_, samples),) = nodes.at(np.zeros((1, 0)))
    return samples.rows, samples.weights
