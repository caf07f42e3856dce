"""The Fokker-Planck equation as a chain on a grid, whose time is the number of steps."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
import scipy

from masterflow._averaging import average
from masterflow._errors import UnsupportedError
from masterflow._grids.basins import Basins
from masterflow._grids.domain import Axis, Domain, End
from masterflow._grids.point_masses import PointMasses
from masterflow._grids.reader import Reader, Solution
from masterflow._grids.refinement import Plan, Scheme
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.chains.absorption import escape, limit_law
from masterflow._numerics.chains.diffusion import degenerate_gaps, line_rates, plane_rates
from masterflow._numerics.chains.relaxation import Relaxation
from masterflow._numerics.cubature.splines import Splines, mesh, products_at
from masterflow._problem import Diagnostic, Law, Passage, Problem

_GAIN_DRIFT, _FINAL_GAIN_DRIFT = 0.04, 1e-3  # within a stretch that gets one gain


class FokkerPlanck(Scheme):
    """With the raw second moment of Q as its diffusion, or its covariance."""

    plans: ClassVar = {1: Plan(25, 200, 50_000, 2, 2, 1e-4), 2: Plan(7, 40, 600, 2, 2, 1e-3)}

    def __init__(self, basins: Basins) -> None:
        super().__init__(basins)
        self.is_degenerate = False
        self.average = average(self.problem.summand, 2, basins.typical)

        if self.request.verb == "evolve":
            self.plan = attrs.evolve(self.plan, goal=max(self.plan.goal, 2.5e-4))
        noise = self.average.covariance(basins.wells[:1])[0]
        if len(noise) > 1 and np.linalg.det(noise) <= 0.01 * noise.diagonal().prod():
            self.plan = attrs.evolve(self.plan, order=0.6)  # the drift across the noise is upwinded

    @functools.cached_property
    def stretches(self) -> tuple[Integers, Floats]:
        """The ends of the stretches of steps, with their mean gains and mean square gains."""
        assert self.request.steps is not None
        return _stretches(self.problem, self.request.steps)

    def annotated(self, law: Law, domain: Domain) -> Law:
        if self.is_degenerate:
            message = (
                "Drift and noise vanish together between basins, more sharply than the grid "
                "resolves. The basins' shares are not to be trusted."
            )
            law = law.noting(Diagnostic("degenerate_noise", message))
        found = self.average.check("Q and its square over the data")
        return law.noting(*found, quadrature_error=self.average.error)

    def can_afford(self, domain: Domain) -> bool:
        nodes, work = np.prod([axis.cells for axis in domain]), self.average.size / 30 + 1
        if self.request.steps is not None:
            work += (30 + len(self.stretches[0]) / 4) * len(domain)
        most = 12_000 if self.request.verb == "evolve" and len(domain) == 1 else 120_000
        return bool(nodes * work < 4e6 and nodes < most)

    def solve(self, domain: Domain) -> Solution:
        return Grid(self, domain).solve()


def _stretches(problem: Problem, steps: Integers) -> tuple[Integers, Floats]:
    """Cut the steps where the gain has drifted; more finely just before a recorded step."""
    ends = steps[steps > 0]
    if None not in problem.rates or not len(ends):
        gains = problem.gains(np.zeros(len(ends), int))
        return ends, np.stack([gains, gains**2], axis=1)[..., problem.layout.owners]
    gains = problem.gains(np.arange(steps[-1]))
    travel = np.append(0.0, np.cumsum(abs(np.diff(np.log(gains + 1e-300), axis=0)).max(axis=1)))
    record = np.searchsorted(ends, np.arange(len(gains)), side="right")
    left = travel[ends[record] - 1] - travel
    stage = np.ceil(
        left / _GAIN_DRIFT + np.log(np.clip(left / _FINAL_GAIN_DRIFT, 1, 64)) / np.log(4) - 0.025
    )
    ends = np.union1d(ends, np.flatnonzero(np.diff(stage)) + 1)
    sums = np.add.reduceat(np.stack([gains, gains**2], axis=1), np.append(0, ends[:-1]))
    return ends, (sums / np.diff(ends, prepend=0)[:, None, None])[..., problem.layout.owners]


class _Line:
    """Nodes at the centres of cells, but on an exit."""

    def __init__(self, axis: Axis) -> None:
        low, high = (0.5 * (kind is End.EXIT) for kind in axis.kinds)
        shares = (np.arange(2 * axis.cells + 1) / 2 - low) / (axis.cells - low - high)
        points = axis.points(np.clip(shares, 0, 1))
        self.nodes, self.widths = points[1::2], np.diff(points[::2])
        self.hats = Splines(self.nodes, 1)
        self.basis = Splines(np.unique([*axis.ends, *self.nodes]), 1)
        flat = self.hats.at(self.basis.breaks)  # the density is flat beyond the outer nodes
        self.lift = flat / (self.basis.integrals(np.array(axis.ends)) @ flat).toarray()


class Grid:
    """The equation on one grid."""

    def __init__(self, scheme: FokkerPlanck, domain: Domain) -> None:
        self.scheme, self.request, self.domain = scheme, scheme.request, domain
        self.lines = [_Line(axis) for axis in domain]
        self.axes = [line.nodes for line in self.lines]
        self.shape, self.states = [len(x) for x in self.axes], mesh(self.axes)
        self.places = np.indices(self.shape).reshape(len(domain), -1)
        points = self.states.T
        if len(domain) == 1:
            halves = np.arange(2 * len(points) - 1) / 2
            points = np.interp(halves, *self.places, *self.axes)[:, None]
        self.points = points
        self.drift, self.noise = self._coefficients(points)
        basins, self.most_held = scheme.basins, np.zeros((len(domain), 2))
        self.start = basins.mass @ products_at([line.hats for line in self.lines], basins.states)

        self.is_open = np.ones(self.shape[0] - 1, bool)
        is_line = len(domain) == 1
        scheme.is_degenerate = self._cut(points) if is_line else self._has_degenerate_line()

    def _cut(self, points: Floats) -> bool:
        """Close the links across points that nothing passes. True if the grid cannot tell."""
        is_doubtful = False
        for k in np.flatnonzero(degenerate_gaps(self.drift[0], self.noise[0, 0])):
            root = scipy.optimize.brentq(
                lambda x: self.scheme.average.mean(np.array([[x]])).item(),
                float(points[k, 0]),
                float(points[k + 1, 0]),
                xtol=1e-300,
                disp=False,
            )
            is_dead = (
                self._coefficients(np.array([[root]]))[1].item() <= 1e-16 * self.noise[0, 0, k + 2]
            )
            self.is_open[k // 2] &= not is_dead
            is_barrier = self.drift[0, k + 2] > 0
            is_doubtful |= is_barrier and (not is_dead or self.start[k // 2 :][:2].max() > 0.01)
        return bool(is_doubtful)

    def _has_degenerate_line(self) -> bool:
        """Whether drift and noise vanish along a line that the mass is driven away from."""
        for k in range(2):
            drift, noise = (
                np.moveaxis(x.reshape(self.shape), k, -1) for x in (self.drift[k], self.noise[k, k])
            )
            if (degenerate_gaps(drift, noise) & (np.diff(drift) > 0)).any(axis=-1).mean() > 0.25:
                return True
        return False

    def _coefficients(self, points: Floats) -> tuple[Floats, Floats]:
        """As (component, point) and (component, component, point)."""
        scheme = self.scheme
        scheme.average.refine(points[len(points) // 4 : -len(points) // 4])
        drift = scheme.average.mean(points)
        noise = scheme.average.covariance(points) / scheme.problem.batch
        if scheme.basins.is_raw:
            noise += drift[:, :, None] * drift[:, None]
        if not (is_finite := np.isfinite(noise).all(axis=(1, 2))).all():
            raise UnsupportedError(
                f"Q is inf or NaN at {brief(points[is_finite.argmin()])}, on the grid.",
                "Keep the grid away with bounds.",
            )
        return drift.T, noise.transpose(1, 2, 0)

    def _scaled(self, gains: Floats, squares: Floats) -> tuple[Floats, Floats]:
        scale = np.sqrt(np.outer(squares, squares))[..., None]
        return self.drift * gains[:, None], self.noise * scale

    def _rates(self, gains: Floats, squares: Floats) -> Any:
        drift, noise = self._scaled(gains, squares)
        if len(self.lines) == 1:
            (line,) = self.lines
            return line_rates(line.nodes, line.widths, drift[0], noise[0, 0], self.is_open)
        has_barrier = self.request.verb == "first_passage" or len(self.scheme.basins.wells) > 1
        return plane_rates(self.axes, drift, noise, fitted=has_barrier)

    def _step_at_nodes(self, gains: Floats) -> tuple[Floats, Floats]:
        """The drift and the noise of a step, without the midpoints that a line has."""
        drift, noise = (x[..., :: 3 - len(self.lines)] for x in self._scaled(gains, gains**2))
        return drift, noise

    def _held(self, gains: Floats) -> Floats:
        """The share of its mass that a step carries past an open end: (component, end, node)."""
        drift, noise = self._step_at_nodes(gains)
        held = np.zeros((len(self.lines), 2, self.places.shape[1]))
        for k, (axis, line) in enumerate(zip(self.domain, self.lines, strict=True)):
            for is_open, end, side in zip(
                axis.is_open, (0, self.shape[k] - 1), (-1, 1), strict=True
            ):
                jump = 0.4 * np.sqrt(abs(noise[k, k])) + np.maximum(side * drift[k], 0)
                held[k, int(side > 0)] = is_open * (self.places[k] == end) * jump / line.widths[end]
        return held

    @property
    def _reader(self) -> Reader:
        return Reader(
            self.request, [x.basis for x in self.lines], [x.lift.dot for x in self.lines], self.axes
        )

    def _masses(self, is_outside: Any = None) -> Iterator[tuple[Floats, float]]:
        """The mass at each recorded step, and what is held in that step."""
        assert self.request.steps is not None
        mass, now, recorded = self.start, 0, set(self.request.steps.tolist())
        if 0 in recorded:
            yield mass, 0.0
        relaxation, before = None, np.zeros(0)
        for end, gains in zip(*self.scheme.stretches, strict=True):
            if relaxation is None or not np.array_equal(gains, before):
                rates = stopped(self._rates(*gains), is_outside)
                first_step = max(relaxation.step, end - now) if relaxation else 0.0
                relaxation = Relaxation(rates, self.places, first_step)
                before = gains
                held = self._held(gains[0])
            while now < end:  # in parts, to see the mass at the edge on the way
                time = min(end - now, max(4 * now, 8))
                mass, now = relaxation.advance(mass, float(time)), now + time
                self.most_held = np.maximum(self.most_held, held @ mass)
            if end in recorded:
                yield mass, min((held @ mass).sum(), 1.0)

    def solve(self) -> Solution:
        """The answer to the request."""
        verbs = {"evolve": self._evolve, "stationary": self._stationary}
        return verbs.get(self.request.verb, self._passage)()

    def _evolve(self) -> Solution:
        leaked = []

        def rows() -> Iterator[Floats]:
            for mass, held in self._masses():
                leaked.append(held)
                yield mass.reshape(self.shape)

        law, quartiles = self._reader.read(rows())
        return Solution(attrs.evolve(law, leaked=np.array(leaked)), quartiles, self.most_held)

    def long_run(self) -> Floats:
        """The stationary mass on the nodes."""
        gains, well = self.scheme.basins.first_gains, self.scheme.basins.wells[0]
        distance = abs(self.states.T - well).sum(axis=1)
        return limit_law(self._rates(gains, gains**2), self.places, self.start, -distance)[0]

    def _stationary(self) -> Solution:
        gains, mass = self.scheme.basins.first_gains, self.long_run()
        law, quartiles = self._reader.read([mass.reshape(self.shape)])
        held = self._held(gains) @ mass
        law = attrs.evolve(law, leaked=np.minimum([held.sum()], 1.0))
        return Solution(law, quartiles, held)

    def _passage(self) -> Solution:
        basins = self.scheme.basins
        gains, is_outside = basins.first_gains, ~self.request.is_inside(self.states, 0.0)
        # Where the drift runs off, what reaches an open end does not come back.
        is_lost = self._held(gains).any(axis=(0, 1)) & basins.runs_off
        rates = stopped(self._rates(gains, gains**2), is_outside | is_lost)
        is_gone = ~self.request.is_inside(basins.states, 0.0)  # from the start
        hats = products_at([x.hats for x in self.lines], basins.states)
        self.start = (basins.mass * ~is_gone) @ hats
        gone, share = basins.mass * is_gone, self.start.sum()
        result = escape(rates, self.places, self.start, is_outside, is_discrete=False)
        self.arrival, arrival = result.arrival, np.append(result.arrival, gone)
        with np.errstate(invalid="ignore"):
            law = PointMasses(self.request, np.hstack([self.states, basins.states])).law(
                arrival[None] / arrival.sum()
            )
        held = self._held(gains) @ result.visits / max(result.visits.sum(), 1.0)
        if basins.runs_off:  # what is lost is no error, but the grid must still be widened
            held = np.where(self._held(gains).any(axis=2), 1e-12, 0.0)
        survival, leaked = None, np.minimum([held.sum()], 1.0)
        if self.request.steps is not None:
            rows = [(share * mass @ ~is_outside, x) for mass, x in self._masses(is_outside)]
            survival, leaked = np.transpose(rows)
        probability = 1.0 if np.isfinite(result.mean) else float(arrival.sum())
        passage = Passage(result.mean, result.variance, probability, survival)
        law = attrs.evolve(law, passage=passage, leaked=leaked, diverged=np.zeros(len(leaked)))
        return Solution(law, np.zeros(0), held)


def stopped(rates: Any, is_outside: Any) -> Any:
    """Without the moves of the nodes that are outside."""
    if is_outside is not None:
        rates = scipy.sparse.csr_array(rates.multiply(~is_outside[:, None]))
    rates.eliminate_zeros()
    return rates
