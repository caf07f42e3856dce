"""Downhill from one point, by implicit filtering (Kelley, 2011).

SciPy's quasi-Newton method gets central differences over a *stencil* that is wide at first. That
steps over the roughness of a simulation, and needs only one finite side beside a divergence.
"""

import contextlib
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._tuning.scan import Objective
from masterflow._tuning.space import Point, Space

_WALL = 1e3  # in place of inf; above the `arcsinh` of any number
# These were found by trial.
_LONGEST_STEP = 4  # widths, in the first step along a coordinate without curvature
_SLIGHT = 0.05  # of the typical rise across the stencil; a smaller gain is no progress
_PATIENCE = 2  # steps in a row without progress
_OF_THE_NOISE = 0.1  # nor is a gain below this share of the sampling error
_SHORTENINGS = 3  # of one step, after which the gradient is taken to mislead
_MOST_STEPS = 40


class _Stalled(Exception):
    """Ends SciPy's iteration before it pays for one more stencil."""


@attrs.define(eq=False)
class Descent:
    """Its point is the lowest that it has met."""

    space: Space
    point: Point
    widths: Floats
    value: float = np.inf
    rises: Floats = attrs.field(init=False)  # the larger finite change to a side; inf if none is
    is_at_edge: Any = False  # along which coordinates a side diverges
    stencil: list[Point] = attrs.Factory(list)  # the latest

    def covers(self, point: Point) -> bool:
        """Whether that lies within its stencil, so that a descent from there would be the same."""
        if point.branch != self.point.branch:
            return False
        return all(abs(np.subtract(point.x, self.point.x)) <= self.widths)

    def _at(self, x: Floats) -> Point:
        return self.space.point(self.point.branch, x)

    def _levels(self, objective: Objective, points: list[Point]) -> Floats:
        """The objective, after the lowest point has been noted."""
        values = objective(points)
        if values.min() < self.value:
            self.value = values.min()
            self.point = points[values.argmin()]
        return values

    def _differences(self, objective: Objective, centre: Point) -> tuple[Floats, Floats, float]:
        """The steps to either side and the objective there, as (side, coordinate); and its own."""
        x = np.array(centre.x)
        steps = np.diag(self.widths)
        self.stencil = [self._at(own) for own in [*(x - steps), *(x + steps)]]
        middle, *sides = self._levels(objective, [centre, *self.stencil])
        values = np.reshape(sides, (2, len(x)))
        self.is_at_edge = np.isinf(values).any(axis=0)
        self.rises = abs(values - middle).max(axis=0, where=np.isfinite(values), initial=0)
        self.rises[self.is_at_edge & (self.rises == 0)] = np.inf
        reached = np.reshape([own.x for own in self.stencil], (2, len(x), len(x)))
        return reached.diagonal(axis1=1, axis2=2) - x, values, middle

    @np.errstate(all="ignore")
    def descend(self, objective: Objective, noise: float) -> None:
        """As far as these widths resolve. The objective may be another than before."""
        start = self.point
        self.value = first = objective([start])[0]
        self.rises = np.full(len(self.widths), np.inf)
        if not (start.x and np.isfinite(first)):
            return
        self._differences(objective, start)
        scale = abs(first) or np.nan_to_num(self.rises, posinf=0).max() or 1.0

        def height(values: Any) -> Any:
            """Logarithmic far up, since near the edge of stability values span many decades."""
            return np.minimum(np.arcsinh((values - first) / scale), _WALL)

        def parabolas(centre: Point) -> tuple[Floats, Floats]:
            """Slopes and curvatures. With one side beyond a bound or diverged, a straight line."""
            steps, values, middle = self._differences(objective, centre)
            slopes = np.where(
                np.isfinite(values), (height(values) - height(middle)) / steps, np.nan
            )
            curvature = np.nan_to_num(2 * (slopes[1] - slopes[0]) / (steps[1] - steps[0]))
            slope = np.fmax(*(slopes - curvature * steps / 2))
            # A narrower stencil gets closer to a divergence in fewer trials than a step would.
            is_blocked = np.isinf(np.where(slope > 0, *values))
            return np.where(is_blocked, 0.0, np.nan_to_num(slope)), curvature

        # In these units SciPy's first step is Newton's, for each coordinate alone.
        slope, curvature = parabolas(start)
        curvature = np.maximum(curvature, abs(slope) / (_LONGEST_STEP * self.widths))
        typical = np.median(curvature * self.widths**2) / 2  # the rise across the stencil
        typical = typical or (curvature * self.widths**2).max() / 2
        if not typical:
            return
        units = np.sqrt(typical / np.maximum(curvature, 1e-4 * typical / self.widths**2))
        origin = np.array(start.x)
        slight = max(_SLIGHT, _OF_THE_NOISE * noise / (scale * typical))
        lows = [np.inf] * _PATIENCE  # after each step
        line: list[float] = []  # within the present one

        def function(y: Floats) -> float:
            if len(line) > _SHORTENINGS:
                raise _Stalled
            values = self._levels(objective, [self._at(origin + units * y)])
            line.append(height(values)[0] / typical)
            return line[-1]

        def gradient(y: Floats) -> Floats:
            line.clear()
            lows.append(function(y))
            line.clear()
            if lows[-1] > lows[-1 - _PATIENCE] - slight:
                raise _Stalled
            return parabolas(self._at(origin + units * y))[0] * units / typical

        with contextlib.suppress(_Stalled):
            scipy.optimize.minimize(
                function,
                np.zeros(len(origin)),
                method="SLSQP",
                jac=gradient,
                bounds=scipy.optimize.Bounds(-origin / units, (self.space.span - origin) / units),
                options={"maxiter": _MOST_STEPS, "ftol": _SLIGHT / 10},
            )
