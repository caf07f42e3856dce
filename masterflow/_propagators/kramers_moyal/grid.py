"""The Fokker-Planck equation as a chain on one grid, whose time is the number of steps.

The equation is ``dP/dt = -a div(f P) + a**2 div div(D P) / 2``. Its coefficients are held as
(component, point) and (component, component, point). On a line the points are the nodes and the
midpoints between them; on a plane they are just the nodes.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from masterflow._averaging import Expectation
from masterflow._errors import UnsupportedError
from masterflow._grids.basins import Basins
from masterflow._grids.bounds import OUTWARDS
from masterflow._grids.domain import Domain, End, GridAxis
from masterflow._grids.point_masses import PointMasses, Row, recorded_steps, with_passage
from masterflow._grids.reader import SplineReader
from masterflow._grids.scheme import GridSolution
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.absorption import escape, limit_law, stopped
from masterflow._numerics.chains.continuous_time import ContinuousChain
from masterflow._numerics.chains.diffusion import degenerate_gaps, line_rates, plane_rates
from masterflow._numerics.cubature.splines import Splines, mesh, products_at
from masterflow._problem import Diagnostic, Law, Passage
from masterflow._problem.lags import with_autocovariance

_MEAN_OUTWARD_STEP = 0.4  # E max(z, 0) for a standard normal z
_NO_NOISE = 1e-16  # a share of the noise nearby that is rounding
_TOKEN_MASS = 1e-12  # held at an end, it makes the grid wider but counts as no error
# With more than these, a barrier where nothing moves leaves the basins' shares in doubt; by trial.
_START_ON_A_BARRIER = 0.01  # the mass that starts beside it
_DEGENERATE_LINES = 0.25  # the share of the grid's lines that cross it


class Stretch(NamedTuple):
    """Steps that get one gain, from the end of the stretch before."""

    end: int
    gains: Floats  # their mean
    squares: Floats  # their mean square


class _CellCentres:
    """The nodes along one axis. They are at the centres of cells, except that one is on an exit."""

    def __init__(self, axis: GridAxis) -> None:
        low, high = (axis.kinds == End.EXIT) / 2
        shares = (np.arange(2 * axis.cells + 1) / 2 - low) / (axis.cells - low - high)
        points = axis.points(np.clip(shares, 0, 1))
        self.nodes = points[1::2]
        self.widths = np.diff(points[::2])
        self.hats = Splines(self.nodes, 1)
        # The density is linear between the nodes, and flat beyond the outer ones.
        self.basis = Splines(np.union1d(axis.ends, self.nodes), 1)
        flat = self.hats.at(self.basis.breaks)
        self.lift = flat / (self.basis.integrals(axis.ends) @ flat).toarray()


class DiffusionGrid:
    """The equation on one grid, with a method for each verb."""

    def __init__(
        self, basins: Basins, average: Expectation, stretches: list[Stretch], domain: Domain
    ) -> None:
        self.basins = basins
        self.request = basins.request
        self.average = average
        self.stretches = stretches
        self.domain = domain
        self.lines = [_CellCentres(axis) for axis in domain.axes]
        self.axes = [line.nodes for line in self.lines]
        self.states = self.points = mesh(self.axes)
        self.places = mesh([np.arange(n) for n in domain.cells])
        self.is_line = len(self.lines) == 1
        self.on_nodes = slice(None, None, 2 if self.is_line else 1)  # of the points
        if self.is_line:
            halves = np.arange(2 * self.states.size - 1) / 2
            self.points = np.interp(halves, *self.places, *self.axes)[None]
        self.drift, self.covariance, self.noise = self._coefficients(self.points.T)
        self.is_outside = ~self.request.is_inside(self.states, 0.0)
        self.start = basins.mass_inside @ self.on_grid(basins.states)
        # As (component, end, node): 1 / width in the cells at that end, and else 0.
        is_outermost = self.places[:, None] == np.outer(domain.cells - 1, [0, 1])[..., None]
        self.edge_cells = is_outermost / np.array([x.widths[[0, -1], None] for x in self.lines])
        self.most_held = np.zeros(domain.ends.shape)
        self.is_open = np.ones(domain.cells[0] - 1, bool)  # the gaps between the nodes of a line
        self.is_degenerate = self._cut_line() if self.is_line else self._has_degenerate_line()

    def on_grid(self, states: Floats) -> Any:
        """The sparse (state, node) that shares a mass among the nodes around it."""
        return products_at([line.hats for line in self.lines], states)

    def _coefficients(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """f, Cov Q and D, for points as (point, component)."""
        self.average.refine(points[len(points) // 4 : -len(points) // 4])
        drift = self.average.mean(points).T
        noise = covariance = self.average.covariance(points).T / self.basins.problem.batch
        if self.basins.is_raw:
            noise = covariance + drift * drift[:, None]
        is_finite = np.isfinite(noise).all(axis=(0, 1))
        if not is_finite.all():
            raise UnsupportedError(
                f"Q is inf or NaN at {brief(points[is_finite.argmin()])}, on the grid.",
                "Keep the grid away with bounds.",
            )
        return drift, covariance, noise

    def _cut_line(self) -> bool:
        """Close the gaps across points that nothing passes. True if the grid cannot tell."""
        (drift,) = self.drift
        ((noise,),) = self.noise
        is_doubtful = False
        for k in np.flatnonzero(degenerate_gaps(drift, noise)):
            root = scipy.optimize.brentq(
                lambda x: self.average.mean(np.array([[x]])).item(),
                float(self.points[0, k]),
                float(self.points[0, k + 1]),
                xtol=1e-300,
                disp=False,
            )
            _, _, at_root = self._coefficients(np.array([[root]]))
            is_dead = at_root.item() <= _NO_NOISE * noise[k + 2]
            self.is_open[k // 2] &= not is_dead
            is_barrier = drift[k + 2] > 0
            starts_there = self.start[k // 2 :][:2].max() > _START_ON_A_BARRIER
            is_doubtful |= is_barrier and (starts_there or not is_dead)
        return is_doubtful

    def _has_degenerate_line(self) -> bool:
        """Whether drift and noise vanish along a line that the mass is driven away from."""
        for k in range(2):
            drift = self.drift[k].reshape(self.domain.cells).swapaxes(k, 1)
            noise = self.noise[k, k].reshape(self.domain.cells).swapaxes(k, 1)
            is_barrier = degenerate_gaps(drift, noise) & (np.diff(drift) > 0)
            if is_barrier.any(axis=1).mean() > _DEGENERATE_LINES:
                return True
        return False

    def scaled(self, gains: Floats, squares: Floats) -> tuple[Floats, Floats]:
        """The drift and the noise of one step."""
        scale = np.sqrt(np.outer(squares, squares))
        return self.drift * gains[:, None], self.noise * scale[..., None]

    def rates(self, gains: Floats, squares: Floats) -> Any:
        """Between the nodes, in a step. Those that are outside `leaves` have none."""
        drift, noise = self.scaled(gains, squares)
        if self.is_line:
            (line,) = self.lines
            rates = line_rates(line.nodes, line.widths, drift[0], noise[0, 0], self.is_open)
            if self.domain.axes[0].is_circle:
                rates += self._across_the_seam(drift[0], noise[0, 0])
        else:
            has_barrier = bool(self.request.leaves) or len(self.basins.wells) > 1
            rates = plane_rates(self.axes, drift, noise, fitted=has_barrier)
        return stopped(rates, self.is_outside) if self.request.leaves else rates

    def _across_the_seam(self, drift: Floats, noise: Floats) -> Any:
        """The rates between the last node of a circle and its first."""
        (line,) = self.lines
        ends = np.array([len(line.nodes) - 1, 0])
        nodes = line.nodes[ends] + [0, np.ptp(self.domain.ends)]
        drift, noise = (np.linspace(x[-1], x[0], 3) for x in (drift, noise))
        link = line_rates(nodes, line.widths[ends], drift, noise, np.ones(1, bool)).tocoo()
        places = ends[link.row], ends[link.col]
        return scipy.sparse.csr_array((link.data, places), (len(line.nodes), len(line.nodes)))

    def constant_rates(self) -> Any:
        """At the first gains."""
        return self.rates(self.basins.gains, self.basins.gains**2)

    def _held(self, gains: Floats) -> Floats:
        """The share of its mass that a step carries past an open end: (component, end, node)."""
        drift, noise = self.scaled(gains, gains**2)
        spread = _MEAN_OUTWARD_STEP * np.sqrt(abs(noise.diagonal().T))
        jump = spread[:, None] + np.maximum(OUTWARDS[:, None] * drift[:, None], 0)
        return np.asarray(
            jump[..., self.on_nodes] * self.edge_cells * self.domain.is_open[..., None]
        )

    def _rows(self) -> Iterator[Row]:
        """The mass at each recorded step, and what is held in that step."""
        recorded = set(recorded_steps(self.request))
        mass = self.start / (self.start.sum() or 1.0)  # as the chain will scale it
        now = 0
        chain = None
        before: list[Floats] = []
        for end, *gains in self.stretches:
            if not chain or not np.array_equal(gains, before):
                first_step = max(chain.step, end - now) if chain and now else 0.0
                chain = ContinuousChain(self.rates(*gains), self.places, first_step)
                shares = self._held(gains[0])
                before = gains
            held = np.zeros(1)
            while now < end:  # in parts, to see the mass at the edge on the way
                time = min(end - now, max(4 * now, 8))
                mass = chain.advance(mass, time)
                now += time
                held = shares @ mass
                self.most_held = np.maximum(self.most_held, held)
            if end in recorded:
                yield mass, min(held.sum(), 1.0)

    def _read(self, rows: Iterable[Row]) -> GridSolution:
        bases = [line.basis for line in self.lines]
        reader = SplineReader(self.basins, bases, [line.lift.dot for line in self.lines], self.axes)
        law, quartiles = reader.read((x.reshape(self.domain.cells), held) for x, held in rows)
        return GridSolution(self.domain, law, self.most_held, quartiles)

    def solve(self) -> GridSolution:
        """The answer to the request."""
        solution: GridSolution = getattr(self, self.request.verb)()
        if not self.is_degenerate:
            return solution
        message = (
            "Drift and noise vanish together between basins, more sharply than the grid resolves. "
            "The basins' shares are not to be trusted."
        )
        return solution._replace(law=solution.law.noting(Diagnostic("degenerate_noise", message)))

    def evolve(self) -> GridSolution:
        """The law at the recorded steps."""
        return self._read(self._rows())

    def long_run(self) -> Floats:
        """The stationary mass on the nodes."""
        distance = abs(self.states.T - self.basins.wells[0]).sum(axis=1)
        return limit_law(self.constant_rates(), self.places, self.start, -distance)[0]

    def stationary(self) -> GridSolution:
        """The time average from the start."""
        mass = self.long_run()
        self.most_held = self._held(self.basins.gains) @ mass
        solution = self._read([(mass, min(self.most_held.sum(), 1.0))])
        return solution._replace(law=self._with_lags(solution.law, mass))

    def _with_lags(self, law: Law, mass: Floats) -> Law:
        request = self.request
        if request.lags is None:
            return law
        chain = ContinuousChain(self.constant_rates(), self.places, is_signed=True)
        values = request.measure(self.states).T
        d = values - mass @ values
        partners = request.quantities.partners
        return with_autocovariance(law, request.lags, partners, d, mass[:, None] * d, chain.advance)

    def first_passage(self) -> GridSolution:
        """It keeps `arrival`, the mass that leaves at each node."""
        basins = self.basins
        shares = self._held(basins.gains)
        # Where the drift runs off, what reaches an open end does not come back.
        rates = stopped(self.constant_rates(), (shares.sum(axis=(0, 1)) > 0) & basins.runs_off)
        result = escape(rates, self.places, self.start, self.is_outside, is_discrete=False)
        self.arrival = result.arrival
        arrival = np.append(result.arrival, basins.mass - basins.mass_inside)
        exits = PointMasses(self.request, np.hstack([self.states, basins.states]))
        with np.errstate(invalid="ignore"):
            law = exits.law(arrival[None] / arrival.sum())
        if basins.runs_off:
            held = np.where(shares.any(axis=2), _TOKEN_MASS, 0.0)
        else:
            held = shares @ result.visits / max(result.visits.sum(), 1.0)
        probability = 1.0 if np.isfinite(result.mean) else float(arrival.sum())
        passage = Passage(result.mean, result.variance, probability)
        inside = self.start.sum() * ~self.is_outside  # the chain scales its mass to 1
        curve = ((mass @ inside, leaked) for mass, leaked in self._rows())
        return GridSolution(
            self.domain, with_passage(law, passage, min(held.sum(), 1.0), curve), held
        )
