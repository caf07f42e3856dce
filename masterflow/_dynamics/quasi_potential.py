"""A rough quasi-potential U, ``-log density``, from which lattices and grids choose their extent.

Along a ray its slope is about ``-2 E Q / (gain * E Q**2)``, as for a diffusion in one dimension
(Freidlin and Wentzell, 1984). A window can hold nearly all its mass and still miss a deeper well
beyond a high barrier. So the drift is followed from far away, to see where else it comes to rest.
"""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request

_UNREACHABLE = 230.0  # a well this much higher holds 1e-100 of the mass
_FARTHEST_SEED = 2.0**20  # strides from the start, on a line
_FARTHEST_SEED_IN_SPACE = 2.0**14
# The rest were found by trial. Lengths are in strides.
_RUNAWAY = 1e3  # times the farthest seed; a drift that leads there never comes to rest
_MOST_MOVES = 400  # of a seed
_SHORTEST_MOVE = 1e-2
_NO_DRIFT = 1e-12
_AT_REST = 1e-3  # the drift at a well, as a share of the size of a step
_CENTRING = 0.999  # the share of the squared drift that is taken off; U' then stays finite


@attrs.frozen(eq=False)
class QuasiPotential:
    """Points are (point, component). It ends at the walls, and where `leaves` is left."""

    problem: Problem
    request: Request
    moments: Callable[[Floats], tuple[Floats, Floats]]  # from points to E Q and E Q**2
    gains: Floats
    stride: Floats  # the size of a step in each component
    is_lattice: bool = False
    is_centred: bool = False  # with Var Q as the noise; the mean square makes tails too heavy

    def step(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and the noise of a step."""
        mean, square = self.moments(points)
        if self.is_centred:
            square = square - _CENTRING * mean**2
        return mean * self.gains, square * self.gains**2

    @property
    def _unit(self) -> Floats:
        return np.where(self.stride > 0, self.stride, 1.0)

    def _distance(self, points: Floats, origin: Floats) -> Floats:
        """In strides."""
        return np.asarray(abs((points - origin) / self._unit).max(axis=-1))

    def is_open(self, points: Floats) -> Array:
        """Whether each is within the walls and `leaves`."""
        is_within_walls: Array = (self._clipped(points) == points).all(axis=1)
        return is_within_walls & self.request.is_inside(points.T, 0.0)

    def _clipped(self, points: Floats) -> Floats:
        return np.clip(points, self.problem.low, self.problem.high)

    @np.errstate(all="ignore")
    def _drift(self, points: Floats) -> tuple[Floats, Floats]:
        """As `step`, in strides, less what pushes into a wall."""
        spend(in_numpy(100, points.size))
        mean, square = self.step(points)
        mean = self.problem.projected(np.nan_to_num(mean), points)
        return np.clip(mean / self._unit, -1e150, 1e150), np.nan_to_num(square / self._unit**2)

    def _flow(self, points: Floats, origin: Floats, farthest: float) -> Array:
        """Move the points along the drift, in place. Returns whether each came to an end.

        A move is halved at each reversal and otherwise grows, up to a fifth of the way back.
        """
        length = np.full(len(points), np.inf)
        heading = np.zeros(points.shape)
        has_moved = np.zeros(len(points), bool)
        active = np.flatnonzero(self.is_open(points))
        for _ in range(_MOST_MOVES):
            if not len(active):
                break
            own = points[active]
            drift, _ = self._drift(own)
            size = abs(drift).max(axis=1)
            drift /= np.maximum(size, 1e-300)[:, None]
            growth = np.where(np.vecdot(drift, heading[active]) < 0, 0.5, 1.2)
            longest = np.maximum(self._distance(own, origin) / 5, 1)
            length[active] = np.minimum(length[active] * growth, longest)
            own = self._clipped(own + length[active, None] * drift * self._unit)
            points[active] = own
            heading[active] = drift
            has_moved[active] |= size > _NO_DRIFT
            goes_on = (size > _NO_DRIFT) & (length[active] > _SHORTEST_MOVE)
            active = active[goes_on & (self._distance(own, origin) < farthest) & self.is_open(own)]
        has_moved[active] = False
        return has_moved

    def _heights(self, origin: Floats, direction: Floats, radii: Floats) -> Floats:
        """U along a ray, from its origin. NaN once the ray has ended.

        For one component, ``U' = -2 E Q / (gain E Q**2)``. For several, their slopes are just added
        up. That ignores correlations, and depends on the path, so it is a guide and no answer.
        """
        points = origin + radii[:, None] * direction * self._unit
        mean, square = self._drift(self._clipped(points))
        pull = -np.divide(mean, square, out=np.zeros(mean.shape), where=square > 0)
        if self.is_lattice:  # exact for steps of one stride, and infinite where they are one-way
            pull = np.arctanh(np.clip(pull, -1 + 1e-15, 1 - 1e-15))
        slope = 2 * pull @ direction
        heights = np.append(0.0, np.cumsum(np.diff(radii) * (slope[1:] + slope[:-1]) / 2))
        return np.where(np.cumprod(self.is_open(points)), heights, np.nan)

    def wells(self, start: Floats, directions: Floats) -> tuple[Floats, bool]:
        """Where the drift rests, first from ``start``; and whether it also runs off for ever."""
        is_line = len(start) == 1
        farthest = _FARTHEST_SEED if is_line else _FARTHEST_SEED_IN_SPACE
        rays = np.geomspace(2, farthest, 40 if is_line else 16)[:, None, None] * directions
        ends = self._clipped(np.vstack([start, *(start + rays)]))
        has_ended = self._flow(ends, start, _RUNAWAY * farthest)
        is_far = self._distance(ends, start) >= _RUNAWAY * farthest
        if not is_line:  # a narrow valley stalls the search too
            mean, square = self._drift(ends)
            has_ended &= is_far | (abs(mean).max(axis=1) <= _AT_REST * np.sqrt(square.max(axis=1)))
        is_inside = self.is_open(ends)
        runs_off = bool(is_far[0])
        wells = [ends[0] if is_inside[0] and not runs_off else start]
        for k in np.flatnonzero(has_ended & is_inside):
            distances = self._distance(np.array(wells), ends[k])
            if distances.min() < 1 or (is_far[k] and runs_off):
                continue
            length = distances[0]
            direction = (ends[k] - wells[0]) / self._unit / length
            radii = np.union1d(np.linspace(0, length, 100), np.geomspace(1, length, 100))
            if self._heights(wells[0], direction, radii)[-1] > _UNREACHABLE:
                continue
            if is_far[k]:
                runs_off = True
            else:
                wells.append(ends[k])
        return np.array(wells), runs_off

    def extent(self, wells: Floats, height: float, otherwise: float) -> Floats:
        """A box, as (end, component), that reaches this height above each well.

        Where U never rises so far, the box ends ``otherwise`` strides from the well.
        """
        radii = np.append(0, np.geomspace(0.5, _FARTHEST_SEED, 150))
        axes = np.eye(len(self.stride))[self.stride > 0]
        ends = [*wells]
        for well in wells[np.union1d(wells.argmin(axis=0), wells.argmax(axis=0))]:
            for direction in (*axes, *-axes):
                heights = self._heights(well, direction, radii)
                is_past = ~(heights - np.fmin.accumulate(heights) < height)
                radius = radii[is_past.argmax()] if is_past.any() else otherwise
                ends.append(well + (radius + 1) * direction * self.stride)
        return self._clipped(np.sort(ends, axis=0)[[0, -1]])
