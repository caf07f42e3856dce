"""Averages of a map that jumps or bends where the state meets continuous data."""

import copy
import functools
import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._averaging.adaptive import CONVERGED, GOOD_FOR_SOBOL, relative, require_moments
from masterflow._averaging.expectation import Expectation, differences
from masterflow._averaging.outcomes import Outcomes
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats, padded
from masterflow._sources.random_map import RandomMap

_FEW_BRANCHES = 8  # with more, outputs are cheaper one or two at a time
_ROUGH_NODES = 2**11  # with two sources, enough for about 1e-5


class SplitExpectation(Expectation):
    """Its derivatives are those of the averages: single samples have none."""

    is_split = True

    def __init__(self, function: RandomMap, power: int, points: Floats) -> None:
        self.function, self.power, self._points = function, power, points
        require_moments(function, power, points)
        self._outcomes = Outcomes(function, power)
        self._part = functools.cache(self._of_outputs)
        self._parts: list[SplitExpectation] = []
        # The branches multiply, but a mean needs just one output, and a covariance two.
        outputs, branches = range(len(function.program.outputs)), self._outcomes.branches
        self._is_apart = (
            len(outputs) > 2
            and branches > _FEW_BRANCHES
            and all(self._part(k)._outcomes.branches < branches for k in outputs)
        )

    def _of_outputs(self, *outputs: int) -> "SplitExpectation":
        inputs, nodes = self.function.program.nodes()
        program = Program.of(inputs, [nodes[self.function.program.outputs[k]] for k in outputs])
        function = attrs.evolve(self.function, program=program)
        part = SplitExpectation(function, self.power, self._points)
        self._parts.append(part)
        return part

    @functools.cached_property
    def _level(self) -> tuple[int, float]:
        """The cheapest quadrature that has converged, or else the finest; and its error."""
        shift = 0.1 * np.sin(1.0 + np.arange(self.function.variables))  # off a point of symmetry
        moved = self._points + np.pad(shift, (0, self.function.fixed))
        points, outcomes = np.vstack([self._points, moved[:1]]), self._outcomes
        previous, error = self._moments(points, 0) if outcomes.levels > 1 else None, 0.0
        for level in range(1, outcomes.levels):
            assert previous is not None
            current = self._moments(points, level)
            previous, error = current, relative(current[0] - previous[0], current[1])
            if error < (GOOD_FOR_SOBOL if outcomes.is_sampled else CONVERGED):
                return level - 1, error
        return outcomes.levels - 1, error / 2  # the change is mostly the coarser quadrature's error

    def _moments(self, points: Floats, level: int) -> Floats:
        """The means of each output's powers, and of their absolute values."""
        sums = []
        with np.errstate(all="ignore"):
            for _, values, weights in self._samples(points, level, 0):
                powers = values ** np.arange(1, self.power + 1)[:, None, None, None]
                sums.append([np.vecdot(powers, weights), np.vecdot(abs(powers), abs(weights))])
        return np.concatenate(sums, axis=-1)

    @property
    def size(self) -> int:
        return 10 * self._outcomes.size(0 if self._is_apart else self._level[0])  # each costs more

    @property
    def error(self) -> float:
        own = [self._level[1]] if "_level" in vars(self) or not self._is_apart else []
        return max(own + [part.error for part in self._parts if self._is_apart], default=0.0)

    def refine(self, points: Floats) -> bool:
        if not len(some := self._spread(points)):
            return False
        self._points = np.vstack([self._points, some])
        changed = [x.refine(some) for x in self._parts if self._is_apart]
        before = vars(self).pop("_level", None)
        return any(changed) or (before is not None and before[0] != self._level[0])

    def rougher(self) -> "SplitExpectation":
        if self.size <= 10 * _ROUGH_NODES or self._is_apart or not self._level[0]:
            return self
        other, levels = copy.copy(self), range(1, self._level[0] + 1)
        other._level = sum(self._outcomes.size(k) <= _ROUGH_NODES for k in levels), self._level[1]
        return other

    def _samples(
        self, points: Floats, level: int, width: int
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        for rows, (owner, values, weights) in self._outcomes.at(points, level, width // 8):
            count = rows.stop - rows.start
            values, weights = padded(owner, values, count, 0.0), padded(owner, weights, count, 0.0)
            values[:, ~np.isfinite(points[rows]).all(axis=1)] = np.nan
            yield rows, values, weights

    def samples(self, points: Floats, width: int = 0) -> Iterator[tuple[slice, Floats, Floats]]:
        return self._samples(points, self._level[0], width)

    def mean(self, points: Floats, *, absolute: bool = False) -> Floats:
        if not self._is_apart:
            return super().mean(points, absolute=absolute)
        outputs = range(len(self.function.program.outputs))
        return np.hstack([self._part(k).mean(points, absolute=absolute) for k in outputs])

    def covariance(self, points: Floats, *, diagonal: bool = False) -> Floats:
        if not self._is_apart:
            return super().covariance(points, diagonal=diagonal)
        parts = [self._part(k) for k in range(len(self.function.program.outputs))]
        variances = np.hstack([part.covariance(points, diagonal=True) for part in parts])
        if diagonal:
            return variances
        total = variances[:, :, None] * np.eye(len(parts))
        for i, j in itertools.combinations(range(len(parts)), 2):
            if parts[i].function.used.keys() & parts[j].function.used.keys():
                total[:, i, j] = total[:, j, i] = self._part(i, j).covariance(points)[:, 0, 1]
        return total

    def jacobian(self, points: Floats) -> Floats:
        size = self.mean(points, absolute=True).T[..., None]
        count = self.function.variables
        slopes = differences(lambda x: self.mean(x).T[..., None], points, count, size)
        return slopes[..., 0].transpose(2, 0, 1)
