"""Nodes for the data that leave a density smooth.

Gauss-Hermite nodes give exact moments but a lumpy density. Here the normal scores of each source
are evenly spaced, and weighted by their density.
"""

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

_REACH, _FEWEST = 7.0, 12
_SAMPLES_AT_ONCE = 2**17


def _even(source: Continuous, count: int) -> cubature.Rule:
    z = np.linspace(-_REACH, _REACH, count)
    tail, weights = scipy.special.ndtr(-abs(z)), np.exp(-(z**2) / 2)
    nodes = np.where(z < 0, source.quantile(tail), source.upper_quantile(tail))
    return cubature.Rule(nodes[None], weights / weights.sum())


class Nodes:
    """For a map, at most ``count`` nodes a source and about ``budget`` in all."""

    def __init__(self, function: RandomMap, count: int, budget: int) -> None:
        self.function, self.outcomes, sources = function, Outcomes(function), function.continuous
        atoms, self.rule = math.prod(x.size for x in function.finite.values()), None
        grades = range(self.outcomes.grades)
        self.grade = max(
            [0, *(k for k in grades if self.outcomes.size(k) <= min(budget, count**2))]
        )
        if not sources or switches(exposed(function.program, sources), sources):
            self.size = self.outcomes.size(self.grade)
            return
        corners = (1.0, 1.0, 0.8, 0.55, 0.35)[min(len(sources), 4)]  # the share that is not pruned
        count = min(count, int((budget / atoms / corners) ** (1 / len(sources))))
        if count < _FEWEST and len(sources) > 3:
            self.rule = Quadrature(function, 1).sample(2 ** max(budget.bit_length() - 1, 10))
        else:
            lines = {k: cubature.atoms(x.probabilities) for k, x in function.finite.items()}
            smooth = cubature.tensor([_even(x, max(count, _FEWEST)) for x in sources.values()])
            is_kept = smooth.weights > 1e-13 * smooth.weights.max()
            pruned = cubature.Rule(
                smooth.nodes[:, is_kept], smooth.weights[is_kept] / smooth.weights[is_kept].sum()
            )
            rule = cubature.tensor([*lines.values(), pruned])
            nodes = np.zeros((len(function.sources), len(rule.weights)))
            nodes[np.array([*lines, *sources]) - function.given] = rule.nodes
            self.rule = cubature.Rule(nodes, rule.weights)
        self.size = len(self.rule.weights)

    def at(self, points: Floats) -> Iterator[tuple[slice, Samples]]:
        """Slices of the points, with their outcomes in order."""
        if self.rule is None:
            yield from self.outcomes.at(points, self.grade)
            return
        nodes, weights = self.rule
        for rows in pieces(len(points), _SAMPLES_AT_ONCE // len(weights)):
            values, count = self.function.values(points[rows], nodes), rows.stop - rows.start
            owner = np.arange(count).repeat(len(weights))
            yield rows, Samples(owner, values.reshape(len(values), -1), np.tile(weights, count))


def start_atoms(problem: Problem) -> tuple[Floats, Floats]:
    """The start, as states (component, atom) and their mass."""
    ((_, samples),) = Nodes(problem.start, 2**15, 2**17).at(np.zeros((1, 0)))
    return samples.rows, samples.weights
