"""Averages of a map that jumps or bends where the state meets continuous data."""

import copy
import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._averaging.derivatives import differences
from masterflow._averaging.expectation import Expectation, representatives
from masterflow._averaging.integrand import CONVERGED, GOOD_FOR_SOBOL, oblique, relative
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.samples import power_means
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats
from masterflow._sources.random_map import RandomMap

_FEW_BRANCHES = 8  # with more, outputs are cheaper one or two at a time
_ROUGH_NODES = 2**11  # with two sources, enough for about 1e-5
_COST = 10  # of an outcome, in samples at fixed nodes


class SplitExpectation(Expectation):
    """Sums over `Outcomes`. Its derivatives are those of the averages: single samples have none.

    The branches of the outputs multiply, but a mean needs just one output, and a covariance two. So
    where there are many branches, the outputs are averaged apart.
    """

    is_split = True

    def __init__(self, function: RandomMap, power: int, points: Floats) -> None:
        self.function = function
        self._power = power
        self._points = points
        self._outcomes = Outcomes(function, power)
        self._chosen: tuple[int, float] | None = None  # a level and its error, once one is needed
        self._parts: dict[tuple[int, ...], SplitExpectation] = {}
        self._outputs = range(len(function.program.outputs))
        branches = self._outcomes.branches
        self._is_apart = (
            len(self._outputs) > 2
            and branches > _FEW_BRANCHES
            and all(self._part(k)._outcomes.branches < branches for k in self._outputs)
        )
        if not self._is_apart:
            self._parts.clear()

    def _part(self, *outputs: int) -> "SplitExpectation":
        """The average of just these outputs."""
        if outputs not in self._parts:
            whole = self.function.program
            inputs, nodes = whole.nodes()
            program = Program.of(inputs, [nodes[whole.outputs[k]] for k in outputs])
            function = attrs.evolve(self.function, program=program)
            self._parts[outputs] = SplitExpectation(function, self._power, self._points)
        return self._parts[outputs]

    def _choose(self) -> tuple[int, float]:
        """The cheapest level that has converged, or else the finest; and its error."""
        outcomes = self._outcomes
        if outcomes.levels == 1:
            return 0, 0.0
        # At a point of symmetry any quadrature gets the mean right, so one more lies off it.
        points = np.vstack([self._points, self._points[:1] + 0.1 * oblique(self.function)])
        means = (power_means(outcomes.at(points, k), self._power) for k in range(outcomes.levels))
        for level, ((coarse, _), (fine, scale)) in enumerate(itertools.pairwise(means)):
            change = relative(fine - coarse, scale)
            if change < (GOOD_FOR_SOBOL if outcomes.is_sampled else CONVERGED):
                return level, change
        return level + 1, change / 2  # the change is mostly the coarser quadrature's error

    def _level_and_error(self) -> tuple[int, float]:
        self._chosen = self._chosen or self._choose()
        return self._chosen

    @property
    def size(self) -> int:
        return _COST * self._outcomes.size(0 if self._is_apart else self._level_and_error()[0])

    @property
    def error(self) -> float:
        errors = [part.error for part in self._parts.values()]
        if self._chosen or not self._is_apart:
            errors.append(self._level_and_error()[1])
        return max(errors)

    def refine(self, points: Floats) -> bool:
        added = representatives(points)
        if not len(added):
            return False
        self._points = np.vstack([self._points, added])
        changed = [part.refine(added) for part in self._parts.values()]
        if before := self._chosen:
            self._chosen = self._choose()
            changed.append(self._chosen[0] != before[0])
        return any(changed)

    def rougher(self) -> "SplitExpectation":
        if self._is_apart:
            return self
        level, error = self._level_and_error()
        rough = self._outcomes.finest(_ROUGH_NODES)
        if rough >= level:
            return self
        other = copy.copy(self)
        other._chosen = rough, error
        return other

    def samples(self, points: Floats, width: int = 0) -> Iterator[tuple[slice, Floats, Floats]]:
        level, _ = self._level_and_error()
        for rows, samples in self._outcomes.at(points, level, width // 8):
            values, weights = samples.table(rows)
            values[:, ~np.isfinite(points[rows]).all(axis=1)] = np.nan
            yield rows, values, weights

    def mean(self, points: Floats, *, absolute: bool = False) -> Floats:
        if not self._is_apart:
            return super().mean(points, absolute=absolute)
        return np.hstack([self._part(k).mean(points, absolute=absolute) for k in self._outputs])

    def covariance(self, points: Floats, *, diagonal: bool = False) -> Floats:
        if not self._is_apart:
            return super().covariance(points, diagonal=diagonal)
        parts = [self._part(k) for k in self._outputs]
        variances = np.hstack([part.covariance(points, diagonal=True) for part in parts])
        if diagonal:
            return variances
        total = variances[:, :, None] * np.eye(len(parts))
        for i, j in itertools.combinations(self._outputs, 2):
            if parts[i].function.used.keys() & parts[j].function.used.keys():
                total[:, i, j] = total[:, j, i] = self._part(i, j).covariance(points)[:, 0, 1]
        return total

    def jacobian(self, points: Floats) -> Floats:
        size = self.mean(points, absolute=True).T[..., None]
        count = self.function.variables
        slopes = differences(lambda x: self.mean(x).T[..., None], points, count, size)
        return slopes[..., 0].transpose(2, 0, 1)
