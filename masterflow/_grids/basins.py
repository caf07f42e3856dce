"""The first guess of a grid, from the drift and the noise."""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._averaging import rough_moments, shuffled, start_atoms
from masterflow._dynamics.quasi_potential import QuasiPotential
from masterflow._errors import ModelError
from masterflow._grids.bounds import (
    OUTWARDS,
    check_wells,
    is_beyond,
    require_one_well,
    require_within,
    with_margin,
)
from masterflow._grids.domain import Core, Domain, End, GridAxis
from masterflow._grids.point_masses import recorded_steps
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Problem, Request

NOTABLE_MASS = 1e-4  # as much as the error that a grid aims at
_COMPASS = np.array([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
# A guess need only be near enough for refinement to mend it. The rest were found by trial.
MOST_WELLS = 8  # that are looked at one by one
_HEIGHT = 24.0  # the density has fallen by this many factors of e at a free end
_FARTHEST = {1: 40, 2: 14}  # widths, by the number of components; widening finds a heavier tail
_MARGIN = 6  # standard deviations that are kept about the wells, the start and a drift's path
_MOST_WIDTHS = 12  # in the even part of an axis
_FREE_STEPS = 400  # for which a stationary law is taken to diffuse, where nothing holds it
_OTHER_UNITS = 1e3  # components whose steps differ by this factor have different units
_OVERSHOOTS = 8  # steps in which a blow-up shows
_EXPLODED = 1e3  # the factor by which it has grown then
_STILL = 1e-6  # a component whose step is this share of the other's stands still


class Basins:
    """A model's start, its wells and their widths. ``bounds`` is (end, component).

    ``is_raw`` is for a diffusion whose noise is the mean square of a step, not its variance.
    """

    def __init__(
        self, problem: Problem, request: Request, bounds: Floats, *, is_raw: bool = False
    ) -> None:
        self.problem = problem
        self.request = request
        self.bounds = bounds
        self.is_raw = is_raw
        self.steps = request.last_step if request.verb == "evolve" else 0
        self.gains = problem.gains_at(0)
        self.last_gains = problem.gains_at(max(self.steps - 1, 0))

        self.states, self.mass = start_atoms(problem)
        self.mass_inside = self.mass * request.is_inside(self.states, 0.0)  # the rest has left
        self.records_start = request.verb == "evolve" and 0 in recorded_steps(request)[:1]
        self.is_start_exact = self.records_start and not problem.start.continuous
        levels = [NOTABLE_MASS, 1 - NOTABLE_MASS, 0.16, 0.84]
        ends = np.quantile(self.states, levels, axis=1, weights=self.mass, method="inverted_cdf")
        self._start = ends[:2]  # its range, less the far tails
        self._start_width = (ends[3] - ends[2]) / 2
        require_within(self._start, bounds)
        self.centre = np.clip(self._start.mean(axis=0), problem.low, problem.high)

        self._moments = rough_moments(shuffled(problem.increment))
        potential = self._potential(self.centre, self.gains)
        directions = _COMPASS if problem.size == 2 else OUTWARDS[::-1, None]
        self._all_wells, self.runs_off = potential.wells(self.centre, directions * potential.stride)
        if problem.phases:
            self._all_wells = self._on_the_circle(potential)
        require_one_well(request, self._all_wells)
        if request.verb == "evolve" and not problem.phases:
            self._all_wells = self._within_reach(potential)
        self.wells = np.clip(self._all_wells, *bounds)
        self.typical = np.vstack([self.centre, self.wells[:3]])  # states at which to fit averages

    @property
    def duration(self) -> float:
        """About the number of steps over which mass that is held at an edge adds up."""
        return float(self.steps or 1 / max(self.gains.min(), 1e-12))

    @property
    def arc(self) -> tuple[float, ...]:
        """For a phase, the ends of `leaves` on its circle, if there are any."""
        own = [x for x in self.request.leaves if self.problem.phases and not x.component]
        return own[0].arc(self.problem.low.item(), self.problem.high.item()) if own else ()

    def _potential(self, point: Floats, gains: Floats) -> QuasiPotential:
        """With the size of a step at a point as its stride."""
        _, (square,) = self._moments(point[None])
        stride = gains * np.sqrt(np.nan_to_num(square, posinf=0))
        if not stride.any():  # any small length will do
            stride = 1e-3 * max(gains.max(), 1e-6) * np.maximum(abs(point), 1)
        # Where a component stands still, the other lends it a stride.
        typical = self.problem.typical_step
        units = typical if 0 < _OTHER_UNITS * typical.min() < typical.max() else 1.0
        lent = (stride / units).max() * units
        stride = np.where(stride > _STILL * lent, stride, lent)
        return QuasiPotential(self.problem, self.request, self._moments, gains, stride)

    def _on_the_circle(self, potential: QuasiPotential) -> Floats:
        """The wells of a phase. They were found between walls, at which a drift seems to rest."""
        if np.isfinite(self.bounds).any():
            raise ModelError(
                "The grid of a phase (Periodic) is its whole circle. Leave out bounds."
            )
        wells = self._all_wells
        inner = with_margin(np.array([self.problem.low, self.problem.high]), -potential.stride)
        is_at_seam = is_beyond(wells, *inner)
        (after, before), _ = potential.step(inner)
        if is_at_seam.all() or after < 0 < before:
            is_at_seam[is_at_seam.argmax()] = False
        return wells[~is_at_seam]

    def _within_reach(self, potential: QuasiPotential) -> Floats:
        """The wells that matter in a transient, and how far the drift gets towards the first."""
        (time,) = self.problem.ode_time(np.array([self.steps])) / (self.gains.max() or 1.0)
        (drift,), _ = potential.step(self.centre[None])
        reach = 2 * time * abs(drift) + _MARGIN * np.sqrt(time) * potential.stride
        box = with_margin(self._start, reach)
        others = self._all_wells[1:]
        return np.vstack([np.clip(self._all_wells[0], *box), others[~is_beyond(others, *box)]])

    def _size(self, well: Floats, gains: Floats) -> Floats:
        """The width of the law about a well, then the low and the high end of its range."""
        potential = attrs.evolve(self._potential(well, gains), is_centred=not self.is_raw)
        diffusion = np.sqrt(self.steps or _FREE_STEPS)  # in strides
        # At one standard deviation, a Gaussian has fallen by half a factor of e.
        width = np.ptp(potential.extent(well[None], 0.5, diffusion), axis=0) / 2
        width = np.maximum(width - potential.stride, potential.stride / 2)
        ends = potential.extent(well[None], _HEIGHT, (_MARGIN + 1) * diffusion)
        farthest = _FARTHEST[len(well)] * width
        return np.vstack([width, np.clip(ends, well - farthest, well + farthest)])

    def domain(self) -> Domain:
        """The axes, as yet without cells."""
        sizes = np.array([self._size(well, self.gains) for well in self.wells[:MOST_WELLS]])
        is_annealed = (self.last_gains != self.gains).any() and self.last_gains.all()
        final = self._size(self.wells[0], self.last_gains) if is_annealed else sizes[0]
        if self.problem.phases:
            return Domain([self._circle(min(sizes[:, 0, 0].min(), final[0, 0]))])
        return Domain(
            [
                self._axis(k, sizes[:, 0, k].min(), final[0, k], sizes[:, 1:, k])
                for k in range(self.problem.size)
            ]
        )

    def _circle(self, width: float) -> GridAxis:
        """All of it, or the arc within `leaves`. It is finer at the wells, the start and exits."""
        (low,), (high,) = self.problem.low, self.problem.high
        exits = self.arc
        ends = np.array(exits or (low, high))
        kinds = np.full(2, End.EXIT if exits else End.SEAM)
        places = [*self.wells[:MOST_WELLS, 0]]
        if self.request.verb != "stationary":
            places += [*np.unique(self._start)]
        turns = np.array([0, -1, 1] if not exits else [0]) * (high - low)
        stride = self._potential(self.wells[0], self.gains).stride[0]
        cores = [Core(ends[0], ends[1], max(width, np.ptp(ends) / _MOST_WIDTHS))]
        if width < cores[0].width:
            cores += [Core(x, x, width) for x in np.add.outer(places, turns).flat]
        cores += [Core(x, x, 2 * stride) for x in exits]
        return GridAxis(cores, ends, kinds, ends, kinds)

    @np.errstate(all="ignore")
    def _limits(self, k: int, width: float) -> tuple[Floats, Integers]:
        """The nearest walls, exits, or places where the rule is undefined; and which they are."""
        limits = np.array([self.problem.low[k], self.problem.high[k]])
        kinds = np.full(2, End.WALL)
        for interval in self.request.leaves:
            for side, end in enumerate((interval.low, interval.high)):
                if interval.component == k and np.isfinite(end) and limits[0] <= end <= limits[1]:
                    limits[side] = end
                    kinds[side] = End.EXIT
        distances = width * np.sinh(np.linspace(0, 12, 400))
        for side, outwards in enumerate(OUTWARDS):
            line = np.tile(self.wells[0], (len(distances), 1))
            line[:, k] = np.clip(line[:, k] + outwards * distances, *limits)
            last = np.isnan(self._moments(line)[0]).any(axis=1).argmax() - 2
            if last > 0:
                limits[side] = line[last, k]
                kinds[side] = End.BOUND
        return limits, kinds

    def _axis(self, k: int, width: float, final_width: float, ranges: Floats) -> GridAxis:
        """Even across the wells, the start and the exits; finer at exits and at annealed wells."""
        limits, limit_kinds = self._limits(k, width)
        exits = limits[limit_kinds == End.EXIT]
        places = [*self.wells[:, k], *exits]
        margin = _MARGIN * width
        if self.request.verb != "stationary":
            places += [*np.clip(self._start[:, k], *limits)]
            margin += self._start_width[k]
        core = Core(min(places), max(places), max(width, np.ptp(places) / _MOST_WIDTHS))
        cores = [core]
        if final_width < core.width / 2:
            cores += [Core(x, x, final_width) for x in np.unique(self.wells[:MOST_WELLS, k])]
        stride = self._potential(self.wells[0], self.gains).stride[k]
        cores += [Core(x, x, 2 * stride) for x in exits]
        free = [min(ranges.min(), core.low - margin), max(ranges.max(), core.high + margin)]
        is_given = np.isfinite(self.bounds[:, k])
        ends = np.where(is_given, self.bounds[:, k], free)
        kinds = np.where(is_given, End.BOUND, End.FREE)
        return GridAxis(cores, ends, kinds, limits, limit_kinds).ending_at(ends)

    def overshoots(self, domain: Domain) -> bool:
        """Whether mean steps overshoot the well and explode, from twice as far as an open end."""
        well = self.wells[0]
        points = np.tile(well, (len(well), 2, 1))
        for k, (ends, is_open) in enumerate(zip(domain.ends, domain.is_open, strict=True)):
            points[k, :, k] = np.where(is_open, 2 * ends - well[k], well[k])
        points = points.reshape(-1, len(well))
        far = _EXPLODED * abs(points - well).max()
        for _ in range(_OVERSHOOTS):
            moved = points + self.gains * self._moments(points)[0]
            points = np.clip(moved, self.problem.low, self.problem.high)
            if abs(points - well).max() > far:
                return True
        return False

    def check(self) -> Iterator[Diagnostic]:
        """What lies beyond the grid."""
        yield from check_wells(self.request, self._all_wells, self.bounds, self.runs_off)
        share = self.mass @ is_beyond(self.states.T, self.problem.low, self.problem.high)
        if share > NOTABLE_MASS and self.request.verb != "stationary":
            yield Diagnostic(
                "start_outside_box",
                f"{100 * share:.3g}% of the start lies outside the Box. A grid moves it onto the "
                "wall before step 0, and the algorithm only after its first step. Start inside the "
                "Box.",
            )
