"""A rough quasi-potential, ``-log density``, from which lattices and grids choose their extent.

A window can hold nearly all its mass and still miss a deeper well beyond a high barrier. So the
drift is followed from far away, to see where else it comes to rest.
"""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._averaging import rough_moments, shuffled
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request

Field = Callable[[Floats], tuple[Floats, Floats]]  # points -> a step's mean and mean square
UNREACHABLE = 230.0  # a well this much higher holds 1e-100 of the mass


@attrs.frozen(eq=False)
class QuasiPotential:
    """Points are (point, component). ``stride`` is the size of a step in each component."""

    field: Field
    stride: Floats
    problem: Problem
    is_inside: Callable[[Floats], Array]  # the search stops where this fails
    is_lattice: bool = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        request: Request,
        gains: Floats,
        stride: Floats,
        *,
        is_lattice: bool = False,
    ) -> "QuasiPotential":
        """For a model at these gains, one for each component."""

        def is_inside(points: Floats) -> Array:
            return request.is_inside(points.T, 0.0)

        field = rough_moments(shuffled(problem.increment))
        return cls(field, stride, problem, is_inside, is_lattice).rescaled(gains, stride)

    def rescaled(self, gains: Floats, stride: Floats) -> "QuasiPotential":
        """With each step multiplied by these gains."""

        def field(points: Floats) -> tuple[Floats, Floats]:
            mean, square = self.field(points)
            return mean * gains, square * gains**2

        return attrs.evolve(self, field=field, stride=stride)

    def centred(self) -> "QuasiPotential":
        """With the variance of a step as its noise. The mean square makes tails too heavy."""

        def field(points: Floats) -> tuple[Floats, Floats]:
            mean, square = self.field(points)
            return mean, square - 0.999 * mean**2

        return attrs.evolve(self, field=field)

    @property
    def _unit(self) -> Floats:
        return np.where(self.stride > 0, self.stride, 1.0)

    def _drift(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and mean square of a step, in strides, less what pushes into a wall."""
        spend(in_numpy(100, points.size))
        with np.errstate(all="ignore"):
            mean, square = self.field(points)
            mean = self.problem.projected(np.nan_to_num(mean, posinf=1e150, neginf=-1e150), points)
            mean = np.clip(mean / self._unit, -1e150, 1e150)
            return mean, np.nan_to_num(square / self._unit**2)

    def _flow(self, points: Floats, origin: Floats, farthest: float) -> tuple[Floats, Array]:
        """Follow the drift with steps that halve at each reversal. Returns whether each settled."""

        def distance() -> Floats:
            return np.asarray(abs((points - origin) / self._unit).max(axis=1))

        points, length = points.copy(), 0.2 * np.maximum(distance(), 5)
        heading, has_moved = np.zeros(points.shape), np.zeros(len(points), bool)
        active = np.flatnonzero(self.is_inside(points))
        for _ in range(400):
            if not len(active):
                break
            drift, _ = self._drift(points[active])
            size = abs(drift).max(axis=1)
            drift /= np.maximum(size, 1e-300)[:, None]
            length[active] *= np.where(np.vecdot(drift, heading[active]) < 0, 0.5, 1.2)
            length = np.minimum(length, 0.2 * np.maximum(distance(), 5))
            moved = points[active] + length[active, None] * drift * self._unit
            points[active] = np.clip(moved, self.problem.low, self.problem.high)
            heading[active] = drift
            has_moved[active] |= size > 1e-12
            goes_on = (size > 1e-12) & (length[active] > 1e-2) & (distance()[active] < farthest)
            active = active[goes_on & self.is_inside(points[active])]
        has_moved[active] = False
        return points, has_moved

    def _heights(self, origin: Floats, direction: Floats, radii: Floats) -> Floats:
        """Minus the logarithm of the density along a ray, roughly. NaN once the ray has ended."""
        points = origin + radii[:, None] * direction * self._unit
        is_open = np.all((points >= self.problem.low) & (points <= self.problem.high), axis=1)
        mean, square = self._drift(np.clip(points, self.problem.low, self.problem.high))
        pull = -np.divide(mean, square, out=np.zeros(mean.shape), where=square > 0)
        if self.is_lattice:  # exact for steps of one stride, and infinite where they are one-way
            pull = np.arctanh(np.clip(pull, -1 + 1e-15, 1 - 1e-15))
        slope = 2 * pull @ direction
        heights = np.append(0.0, np.cumsum(np.diff(radii) * (slope[1:] + slope[:-1]) / 2))
        return np.where(np.cumprod(is_open & self.is_inside(points)), heights, np.nan)

    def wells(self, start: Floats, directions: Floats) -> tuple[Floats, bool]:
        """Where the drift rests, first from ``start``; and whether it also runs off for ever."""
        farthest = 2.0 ** (20 if len(start) == 1 else 14)
        rays = np.geomspace(2, farthest, 40 if len(start) == 1 else 16)[:, None, None] * directions
        seeds = np.clip(start + np.vstack([0 * start, *rays]), self.problem.low, self.problem.high)
        ends, has_settled = self._flow(seeds, start, 1e3 * farthest)
        is_far = abs((ends - start) / self._unit).max(axis=1) >= 1e3 * farthest
        mean, square = self._drift(ends)
        if len(start) > 1:  # a narrow valley stalls the search too
            has_settled &= is_far | (abs(mean).max(axis=1) <= 1e-3 * np.sqrt(square.max(axis=1)))
        is_inside = self.is_inside(ends)
        wells, runs_off = [ends[0] if is_inside[0] and not is_far[0] else start], bool(is_far[0])
        for end, far in zip(
            ends[has_settled & is_inside], is_far[has_settled & is_inside], strict=True
        ):
            if abs((end - wells) / self._unit).max(axis=1).min() < 1 or (far and runs_off):
                continue
            offset = (end - wells[0]) / self._unit
            length = abs(offset).max()
            radii = np.union1d(np.linspace(0, length, 100), np.geomspace(1, length, 100))
            if not self._heights(wells[0], offset / length, radii)[-1] > UNREACHABLE:
                runs_off |= bool(far)
                wells += [] if far else [end]
        return np.array(wells), runs_off

    def extent(self, wells: Floats, height: float, otherwise: float) -> tuple[Floats, Floats]:
        """A box that reaches this height above each well, or else ``otherwise`` strides from it."""
        radii, ends = np.append(0, np.geomspace(0.5, 2**20, 150)), [*wells]
        axes = np.eye(len(self.stride))[self.stride > 0]
        for well in wells[np.union1d(wells.argmin(axis=0), wells.argmax(axis=0))]:
            for direction in (*axes, *-axes):
                heights = self._heights(well, direction, radii)
                is_past = ~(heights - np.fmin.accumulate(heights) < height)
                radius = radii[is_past.argmax()] if is_past.any() else otherwise
                ends.append(well + (radius + 1) * direction * self.stride)
        return np.maximum(np.min(ends, axis=0), self.problem.low), np.minimum(
            np.max(ends, axis=0), self.problem.high
        )
