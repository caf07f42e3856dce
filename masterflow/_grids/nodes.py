"""Nodes for the data that leave a density smooth.

Gauss-Hermite nodes give exact moments but a lumpy density. Here the normal scores of each source
are evenly spaced, and weighted by their density.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import scipy

from masterflow._expression.switches import exposed, switches
from masterflow._model.sources import Continuous
from masterflow._numerics import cubature
from masterflow._numerics.arrays import Floats, pieces
from masterflow._problem.nesting import Samples
from masterflow._problem.outcomes import Outcomes
from masterflow._problem.problem import Problem, RandomMap
from masterflow._problem.quadrature import Quadrature

_REACH, _FEWEST, _GOLDEN = 7.0, 12, (5**0.5 - 1) / 2
_SAMPLES_AT_ONCE = 2**14


def _even(sources: list[Continuous], count: int) -> cubature.Rule:
    """A grid of normal scores without its far corners. It is sheared, so that no two rows align."""
    z = np.linspace(-_REACH, _REACH, count)
    place = np.indices([count] * len(sources)).reshape(len(sources), -1)
    place = place[:, (z[place] ** 2).sum(axis=0) <= _REACH**2 + len(sources)]
    scores = z[place] + (z[1] - z[0]) * (((place.cumsum(axis=0) - place) * _GOLDEN + 0.5) % 1 - 0.5)
    nodes = [
        np.where(x < 0, source.quantile(tail), source.upper_quantile(tail))
        for source, x, tail in zip(sources, scores, scipy.special.ndtr(-abs(scores)), strict=True)
    ]
    weights = np.exp(-(scores**2).sum(axis=0) / 2)
    return cubature.Rule(np.array(nodes), weights / weights.sum())


class Nodes:
    """For a map, at most ``count`` nodes a source and about ``budget`` in all."""

    def __init__(self, function: RandomMap, count: int, budget: int) -> None:
        self.function, self.outcomes, sources = function, Outcomes(function), function.continuous
        grades = range(self.outcomes.grades)
        most = min(budget, self.outcomes.size(0) * (count / _FEWEST) ** min(len(sources), 2))
        self.grade = max([0, *(k for k in grades if self.outcomes.size(k) <= most)])
        self.is_split = not sources or bool(switches(exposed(function.program, sources), sources))
        atoms = math.prod(x.size for x in function.finite.values())
        ball = (1.0, 1.0, 0.8, 0.55, 0.35)[min(len(sources), 4)]  # the share that is not corners
        count = min(count, int((budget / atoms / ball) ** (1 / (len(sources) or 1))))
        self.is_sampled, self.count = count < _FEWEST and len(sources) > 3, max(count, _FEWEST)
        self.size = int(atoms * ball * self.count ** len(sources))
        if self.is_sampled:
            self.size = 2 ** max(budget.bit_length() - 1, 10)
        if self.is_split:
            self.size = self.outcomes.size(self.grade)

    @functools.cached_property
    def _rule(self) -> cubature.Rule:
        function, sources = self.function, self.function.continuous
        if self.is_sampled:
            return Quadrature(function, 1).sample(self.size)
        lines = [cubature.atoms(x.probabilities) for x in function.finite.values()]
        rule = cubature.tensor([*lines, _even([*sources.values()], self.count)])
        nodes = np.zeros((len(function.sources), len(rule.weights)))
        nodes[np.array([*function.finite, *sources]) - function.given] = rule.nodes
        return cubature.Rule(nodes, rule.weights)

    def at(self, points: Floats) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order."""
        if self.is_split:
            yield from self.outcomes.at(points, self.grade)
            return
        nodes, weights = self._rule
        for rows in pieces(len(points), _SAMPLES_AT_ONCE // len(weights)):
            values, count = self.function.values(points[rows], nodes), rows.stop - rows.start
            owner = np.arange(count).repeat(len(weights))
            yield rows, Samples(owner, values.reshape(len(values), -1), np.tile(weights, count))


def start_atoms(problem: Problem) -> tuple[Floats, Floats]:
    """The start, as states (component, atom) and their mass."""
    ((_, samples),) = Nodes(problem.start, 2**15, 2**17).at(np.zeros((1, 0)))
    return samples.rows, samples.weights
