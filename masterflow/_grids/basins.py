"""The first guess of a grid, from the drift and the noise."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._averaging import start_atoms
from masterflow._dynamics.quasi_potential import QuasiPotential
from masterflow._grids.bounds import check_wells_outside, require_one_well, require_within
from masterflow._grids.domain import Axis, Core, Domain, End
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Problem, Request

NOTABLE_MASS = 1e-4  # as much as the error that a grid aims at
_HEIGHT = 24.0  # the density has fallen by this many factors of e at a free end
_FARTHEST = {1: 40, 2: 14}  # widths; a heavier tail is found by widening
_COMPASS = np.array([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])


class Basins:
    """A model's wells and their widths. ``bounds`` is (end, component).

    ``is_raw`` is for a diffusion whose noise is the mean square of a step, not its variance.
    """

    def __init__(
        self, problem: Problem, request: Request, bounds: Floats, *, is_raw: bool = False
    ) -> None:
        self.problem, self.request, self.bounds = problem, request, bounds
        self.is_raw = is_raw
        self.states, self.mass = start_atoms(problem)
        self.start, self.spread = self._start_range()
        require_within(self.start.T, *bounds)
        self.centre = np.clip(self.start.mean(axis=0), problem.low, problem.high)
        self.last = (
            int(request.steps[-1]) if request.verb == "evolve" and request.steps is not None else 0
        )
        self.first_gains, self.last_gains = problem.gains(np.array([0, max(self.last - 1, 0)]))[
            :, problem.layout.owners
        ]
        ones = np.ones(problem.size)
        self.rough = QuasiPotential.of(problem, request, ones, ones)
        potential = self._potential(self.centre, self.first_gains)
        directions = (_COMPASS if problem.size == 2 else np.array([[1], [-1]])) * potential.stride
        self.wells, self.runs_off = potential.wells(self.centre, directions)
        require_one_well(request, self.wells)
        if request.verb == "evolve":
            self.wells = self._within_reach(potential)
        within = np.clip(self.wells, *bounds)
        self.unseen, self.wells = self.wells[(within != self.wells).any(axis=1)], within
        self.typical = np.vstack([self.centre, self.wells[:3]])  # states at which to fit averages

    @property
    def patience(self) -> float:
        """About the number of steps for which held mass piles up."""
        return float(1 / max(self.first_gains.min(), 1e-12)) if not self.last else float(self.last)

    def _start_range(self) -> tuple[Floats, Floats]:
        """The range of the start, less its far tails, as (end, component); and its width."""
        levels = [1e-4, 0.16, 0.84, 1 - 1e-4]
        weights = np.broadcast_to(self.mass, self.states.shape)
        ends = np.quantile(self.states, levels, axis=1, weights=weights, method="inverted_cdf")
        return ends[[0, 3]], (ends[2] - ends[1]) / 2

    def _potential(self, point: Floats, gains: Floats) -> QuasiPotential:
        """With the size of a step at a point as its stride."""
        stride = gains * np.sqrt(np.nan_to_num(self.rough.field(point[None])[1][0], posinf=0))
        floor = 1e-3 * np.maximum(gains.max(), 1e-6) * np.maximum(abs(point), 1)
        # Where a component stands still, the other lends it a stride, unless their units differ.
        typical = self.problem.typical_step
        units = typical / typical.max() if 0 < 1e3 * typical.min() < typical.max() else 1.0
        lent = (stride / units).max() * units
        stride = np.where(stride > 1e-6 * lent, stride, lent if stride.any() else floor)
        return self.rough.rescaled(gains, stride)

    def _within_reach(self, potential: QuasiPotential) -> Floats:
        """The wells that matter in a transient, and how far the drift gets towards the first."""
        time = self.problem.ode_time(np.array([self.last]))[0] / (self.first_gains.max() or 1.0)
        drift = potential.field(self.centre[None])[0][0]
        reach = 2 * time * abs(drift) + 6 * np.sqrt(time) * potential.stride
        near = np.clip(self.wells, self.start[0] - reach, self.start[1] + reach)
        is_kept = (near == self.wells).all(axis=1)
        return np.vstack([near[:1], self.wells[1:][is_kept[1:]]])

    def _size(self, well: Floats, gains: Floats) -> tuple[Floats, Floats]:
        """The width of the law about a well, and its range as (end, component)."""
        potential, free = self._potential(well, gains), np.sqrt(self.last or 400)
        extent = functools.partial(
            (potential if self.is_raw else potential.centred()).extent, well[None]
        )
        width, ends = np.ptp(extent(0.5, free), axis=0) / 2, np.array(extent(_HEIGHT, 7 * free))
        width = np.maximum(width - potential.stride, potential.stride / 2)
        farthest = _FARTHEST[len(well)] * width
        return width, np.clip(ends, well - farthest, well + farthest)

    def domain(self) -> Domain:
        """The axes, as yet without cells."""
        sizes = [self._size(well, self.first_gains) for well in self.wells[:8]]
        widths, ranges = (np.array(x) for x in zip(*sizes, strict=True))
        is_annealed = (self.last_gains != self.first_gains).any() and self.last_gains.all()
        final = self._size(self.wells[0], self.last_gains)[0] if is_annealed else widths[0]
        narrowest = widths.min(axis=0)
        return [self._axis(k, narrowest[k], final[k], ranges[..., k]) for k in range(len(final))]

    @np.errstate(all="ignore")
    def _axis(self, k: int, width: float, final: float, ranges: Floats) -> Axis:
        limits, limit_kinds = [self.problem.low[k], self.problem.high[k]], [End.WALL, End.WALL]
        for interval in (x for x in self.request.leaves if x.component == k):
            for side, end in enumerate((interval.low, interval.high)):
                if np.isfinite(end) and limits[0] <= end <= limits[1]:
                    limits[side], limit_kinds[side] = end, End.EXIT
        for side, outwards in enumerate((-1, 1)):  # keep away from where the rule is undefined
            line = np.tile(self.wells[0], (400, 1))
            line[:, k] = np.clip(
                line[:, k] + outwards * width * np.sinh(np.linspace(0, 12, 400)), *limits
            )
            if (last := np.isnan(self.rough.field(line)[0]).any(axis=1).argmax() - 2) > 0:
                limits[side], limit_kinds[side] = line[last, k], End.BOUND
        exits = [x for x, kind in zip(limits, limit_kinds, strict=True) if kind is End.EXIT]
        places = [*self.wells[:, k], *exits]
        if self.request.verb != "stationary":
            places += [*np.clip(self.start[:, k], *limits)]
        cores = [Core(min(places), max(places), max(width, np.ptp(places) / 12))]
        if final < cores[0].width / 2:
            cores += [Core(x, x, final) for x in np.unique(self.wells[:8, k])]
        stride = self._potential(self.wells[0], self.first_gains).stride[k]
        cores += [Core(x, x, 2 * stride) for x in exits]
        margin = 6 * width + self.spread[k] * (self.request.verb != "stationary")
        wanted = [min(ranges.min(), min(places) - margin), max(ranges.max(), max(places) + margin)]
        ends, kinds = [], []
        for side, outwards in enumerate((-1, 1)):
            is_bound = np.isfinite(self.bounds[side, k])
            end = self.bounds[side, k] if is_bound else wanted[side]
            is_limit = outwards * end >= outwards * limits[side]
            ends.append(limits[side] if is_limit else end)
            kinds.append(limit_kinds[side] if is_limit else End.BOUND if is_bound else End.FREE)
        pairs: Any = map(tuple, (ends, kinds, limits, limit_kinds))
        return Axis(tuple(cores), *pairs)

    @np.errstate(all="ignore")
    def overshoots(self, domain: Domain) -> bool:
        """Whether steps overshoot the well and explode, from twice as far as a free end."""
        points = np.array([[well := self.wells[0]] * 2] * len(domain))
        for k, axis in enumerate(domain):
            points[k, :, k] = np.where(axis.is_open, 2 * np.array(axis.ends) - well[k], well[k])
        points = first = points.reshape(-1, len(domain))
        for _ in range(8):
            step = self.first_gains * self.rough.field(points)[0]
            points = np.clip(points + step, self.problem.low, self.problem.high)
            if abs(points - well).max() > 1e3 * abs(first - well).max():
                return True
        return False

    def check(self) -> Iterator[Diagnostic]:
        """What lies beyond the grid."""
        yield from check_wells_outside(self.unseen)
        if self.runs_off and self.request.verb == "stationary":
            yield Diagnostic(
                "metastable",
                "Beyond a barrier the drift runs off for ever. The answer leaves that escape out.",
            )
        is_beyond = (self.problem.low > self.states.T) | (self.problem.high < self.states.T)
        share = self.mass @ is_beyond.any(axis=1)
        if share > NOTABLE_MASS and self.request.verb != "stationary":
            yield Diagnostic(
                "start_outside_box",
                f"{100 * share:.3g}% of the start lies outside the Box. A grid moves it onto the "
                "wall before step 0, and the algorithm only after its first step. Start inside the "
                "Box.",
            )


def refitted(axis: Axis, quartiles: Floats, *, is_alone: bool) -> Axis | None:
    """An axis that suits the laws with these quartiles, as (row, 3); None if this one does.

    With ``is_alone`` the cores describe nothing but that one law, and are replaced.
    """
    quartiles = quartiles[quartiles[:, 2] > quartiles[:, 0]]
    if not len(quartiles):
        return None
    lengths = np.ptp(axis.index(quartiles), axis=1)
    low, middle, high = quartiles[lengths.argmin()]
    core = Core(middle, middle, (high - low) / 1.35)
    if is_alone and not 0.5 < lengths.min() < 3.5:
        ratio = core.width / min(x.width for x in axis.cores)
        first, second = (
            np.clip(middle + (end - middle) * ratio, *axis.limits) if kind is End.FREE else end
            for end, kind in zip(axis.ends, axis.kinds, strict=True)
        )
        return attrs.evolve(axis, cores=(core,), ends=(first, second))
    return attrs.evolve(axis, cores=(*axis.cores, core)) if lengths.min() < 0.25 else None
