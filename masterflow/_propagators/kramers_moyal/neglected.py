"""What a diffusion neglects, measured by solving again on a coarse grid with it put back.

Three things are put back, each to its leading order: that time is discrete; the higher jump
moments, through the true quasi-potential; and that a step overshoots a wall or an exit.
"""

from typing import Any

import attrs
import numpy as np

from masterflow._averaging import state_degree, weighted_samples
from masterflow._cost import in_numpy, spend
from masterflow._grids.domain import Domain, End
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.chains.absorption import escape
from masterflow._numerics.cubature.splines import products_at
from masterflow._problem import Feature, Law, Uncertainty, features
from masterflow._propagators.kramers_moyal.fokker_planck import FokkerPlanck, Grid, stopped

_OVERSHOOT = 0.5826  # -zeta(1/2) / sqrt(2 pi) steps: Siegmund's shift of a boundary
_MARGIN = 1.5  # for the orders beyond
_USUAL_HEIGHT = 8.0  # of -log density, over the part of a law that sets its moments


class _Corrected(Grid):
    """A grid whose coefficients can be replaced. Its noise is the covariance of Q at first."""

    has_true_clock = has_overshoot = False

    def __init__(self, scheme: FokkerPlanck, domain: Domain) -> None:
        super().__init__(scheme, domain)
        self.squared_drift = self.drift * self.drift[:, None]
        self.covariance = self.noise - scheme.basins.is_raw * self.squared_drift
        diagonal = np.diag_indices(len(domain))
        self.covariance[diagonal] = np.maximum(self.covariance[diagonal], 0.0)  # rounding
        self.noise = self.covariance

    def at_nodes(self, values: Floats) -> Floats:
        """Without the midpoints that a line has."""
        return values[..., :: 3 - len(self.lines)]

    def step_sizes(self, gains: Floats) -> Floats:
        """Root mean squares, as (component, node)."""
        squares = (self.covariance + self.squared_drift).diagonal().T
        return np.asarray(gains[:, None] * np.sqrt(self.at_nodes(squares)))

    def _slopes(self, drift: Floats) -> tuple[Floats, Floats]:
        """The Jacobian R of the mean step at each point, and its size."""
        axes = self.axes if len(drift) > 1 else [self.points[:, 0]]
        field = drift.reshape(len(drift), *map(len, axes))
        slopes = [np.gradient(field, x, axis=k + 1) for k, x in enumerate(axes)]
        rates = np.reshape(slopes, (len(drift), *drift.shape)).T
        return rates, np.sqrt(abs(rates * rates.mT).sum(axis=(1, 2), keepdims=True))

    def small_parameter(self) -> float:
        """The size of R in the first well, at the last gain."""
        basins = self.scheme.basins
        nearest = abs(self.points - basins.wells[0]).sum(axis=1).argmin()
        return float(self._slopes(basins.last_gains[:, None] * self.drift)[1][nearest].item())

    def _scaled(self, gains: Floats, squares: Floats) -> tuple[Floats, Floats]:
        """The flow whose unit of time is a step ``1 + R`` has the rate ``R (1 - R / 2)``."""
        drift, noise = super()._scaled(gains, squares)
        if not self.has_true_clock:
            return drift, noise
        rates, size = self._slopes(drift)
        half = np.eye(len(drift)) - rates / np.maximum(2, 2 * size)  # far out there is no series
        return np.einsum("nij,jn->in", half, drift), (half @ noise.T @ half.mT).T

    def _rates(self, gains: Floats, squares: Floats) -> Any:
        """A boundary that lies further out makes the last link slower, or the last cell larger."""
        rates = super()._rates(gains, squares)
        if not self.has_overshoot:
            return rates
        rates, steps = rates.tocoo(), self.step_sizes(gains)
        for k, (axis, line) in enumerate(zip(self.domain, self.lines, strict=True)):
            for kind, end in zip(axis.kinds, (0, self.shape[k] - 1), strict=True):
                on_wall = (kind is End.WALL) & (self.places[k] == end)
                rates.data /= (1 + on_wall * _OVERSHOOT * steps[k] / line.widths[end])[rates.row]
        is_outside = ~self.request.is_inside(self.states, 0.0)
        for interval in self.request.leaves:
            value = self.request.measure(self.states)[interval.component]
            step = self.changes(steps)[interval.component, rates.row]
            leaves = is_outside[rates.col] & ~interval.holds(value, 0.0)[rates.col]
            gap = abs(value[rates.col] - value[rates.row])
            rates.data /= 1 + np.where(leaves & (gap > 0), _OVERSHOOT * step / gap, 0.0)
        return rates.tocsr()

    def changes(self, steps: Floats) -> Floats:
        """How much steps of these sizes change each quantity, as (component, node)."""
        here, total = self.request.measure(self.states), 0.0
        for move in np.eye(len(steps))[..., None] * steps:
            up, down = (abs(self.request.measure(self.states + x) - here) for x in (move, -move))
            total += np.nan_to_num(np.fmax(up, down)) ** 2
        return np.asarray(np.sqrt(total))

    def true_noise(self, height: float) -> Floats:
        """The diffusion that gives the slope U' of the quasi-potential: ``E exp(U' Q) = 1``.

        Two moments give ``U' = -2 E Q / Var Q``, and the root is a multiple of that. No single jump
        can count for more than the whole ``height`` of the barrier.
        """
        problem, factors = self.scheme.problem, []
        samples = weighted_samples(problem.summand)
        for own in pieces(len(self.points), 512):
            q, weights = samples(self.points[own])
            spend(in_numpy(100, q.size))
            mean = np.vecdot(q, weights[:, None])[..., None]
            covariance = np.nan_to_num(((q - mean) * weights[:, None]) @ (q - mean).mT)
            units = np.sqrt(covariance.diagonal(0, 1, 2))[..., None] + 1e-150
            inverse = np.linalg.pinv(covariance / units / units.mT, 1e-8, hermitian=True)
            climbs = -2 * ((inverse @ (mean / units)).mT @ (q / units))[:, 0]
            low, high = np.full((2, len(q)), [[-4.0], [4.0]])  # the logarithm of the multiple
            for _ in range(16):
                middle = (low + high) / 2
                exponents = np.minimum(np.exp(middle)[:, None] * climbs, height)
                is_past = np.vecdot(np.expm1(exponents), weights) > 0
                low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
            is_flat = ~(-np.vecdot(climbs, weights) > 1e-12)
            factors.append(np.where(is_flat, 1.0, np.exp(-(low + high) / 2)))
        return np.asarray(self.covariance * np.concatenate(factors))

    def relaxation(self, mass: Floats, law: Law) -> float:
        """The steps that it takes to diffuse across the law, and to come from every well."""
        basins, gains = self.scheme.basins, self.scheme.basins.first_gains
        squares = self.step_sizes(gains) ** 2 @ mass
        times = [*(2 * law.variance[0, : len(gains)] / squares)[squares > 0]]
        if len(basins.wells) > 1:
            is_peak = np.arange(len(mass)) == mass.argmax()
            rates = stopped(self._rates(gains, gains**2), is_peak)
            for start in products_at([x.hats for x in self.lines], basins.wells[:8].T).toarray():
                times.append(escape(rates, self.places, start, is_peak, is_discrete=False).mean)
        return float(max(times, default=1.0))


def _transient(grid: _Corrected, coarse: Law) -> Uncertainty:
    basins, steps = grid.scheme.basins, grid.request.steps
    assert steps is not None
    grid.has_true_clock = grid.has_overshoot = True
    error = Uncertainty.between(coarse, law := grid.solve().law)
    is_late = (steps * basins.first_gains.min() > 10)[:, None]  # the wells are in balance by then
    is_shaped = is_late & (len(basins.wells) > 1)
    # Bins and observables feel the shape of the noise at any step.
    is_shaped = is_shaped | (np.arange(law.mean.shape[1]) >= grid.request.state_size)
    if is_shaped.any() or grid.request.axes:
        grid.noise = grid.true_noise(_USUAL_HEIGHT + np.log(max(steps[-1], 1)))
        shape = Uncertainty.between(law, grid.solve().law)
        moments = (np.where(is_shaped, x, 0) for x in (shape.mean, shape.variance))
        error += Uncertainty(next(moments), next(moments), mass=shape.mass)
    if state_degree(grid.scheme.problem.summand) > 1:  # the next order, where this one passes 0
        error += Uncertainty.relative(coarse, min(grid.small_parameter(), 1) ** 2 / 3)
    return error


def _stationary(grid: _Corrected, coarse: Law) -> tuple[Uncertainty, float]:
    """The balance of a second moment needs just ``E Q Q'``, so the mean of that is kept."""
    problem = grid.scheme.problem
    grid.has_overshoot, grid.noise = True, grid.covariance + grid.squared_drift
    relaxation = grid.relaxation(mass := grid.long_run(), coarse)
    if state_degree(problem.summand) > 1 or grid.request.graph.outputs or grid.request.axes:
        shaped = grid.true_noise(_USUAL_HEIGHT + np.log(min(max(relaxation, 1), 1e300)))
        for is_last in (False, True):
            plain, true, drift = (
                grid.at_nodes(x) @ mass for x in (grid.covariance, shaped, grid.squared_drift)
            )
            scale = np.sqrt(np.nan_to_num(plain.diagonal() / true.diagonal(), nan=1.0))
            grid.noise = shaped * np.outer(scale, scale)[..., None] + drift[..., None]
            mass = mass if is_last else grid.long_run()
    error = Uncertainty.between(coarse, grid.solve().law)
    is_closed = state_degree(problem.summand) <= 1 and Feature.PROJECTION not in features(problem)
    if is_closed and grid.scheme.basins.is_raw:
        error.mean[:, : problem.size] = error.variance[:, : problem.size] = 0.0
    return error, relaxation


def _passage(grid: _Corrected, coarse: Law, law: Law) -> Uncertainty:
    """The two corrections to the logarithm of the time may cancel, but their margins do not."""
    assert coarse.passage
    assert law.passage
    grid.request = attrs.evolve(grid.request, steps=None)
    grid.noise = grid.true_noise(_USUAL_HEIGHT + np.log(np.clip(coarse.passage.mean, 1, 1e300)))
    times = [coarse.passage.mean]
    for has_overshoot in (False, True):
        grid.has_overshoot = has_overshoot
        corrected = grid.solve().law
        assert corrected.passage
        times.append(corrected.passage.mean)
    shifts = np.diff(np.log(times)) if np.ptp(times) else np.zeros(1)
    total = abs(shifts).sum()
    margin = min((_MARGIN - 1) * total, 0.5 + total / 20)
    factor = abs(np.expm1(shifts.sum() + np.array([margin, -margin]))).max()
    time = (
        law.passage.mean * factor if np.isfinite(times).all() else np.inf * np.isfinite(times).any()
    )
    overshoot = grid.changes(grid.step_sizes(grid.scheme.basins.first_gains)) @ grid.arrival
    at_exit = Uncertainty(overshoot[None], overshoot * (overshoot + 2 * np.sqrt(abs(law.variance))))
    error = _MARGIN * Uncertainty.between(coarse, corrected) + at_exit
    time = float(np.nan_to_num(time, posinf=np.inf))
    # The whole law of the time is stretched by as much, and a narrow one feels that more.
    share, spread = time / max(law.passage.mean, 1.0), np.sqrt(law.passage.variance)
    inside = 0.0 if law.passage.survival is None else np.clip(law.passage.survival, 0, 1)
    slope = np.fmax(np.divide(law.passage.mean, spread), 1) * (
        np.sqrt(inside * (1 - inside)) + 0.01
    )
    return attrs.evolve(
        error,
        passage=time,
        passage_variance=np.nan_to_num(spread**2 * share * (2 + share) + time, posinf=np.inf),
        survival=np.nan_to_num(_MARGIN * share * slope),
    )


@np.errstate(all="ignore")
def with_neglected(law: Law, scheme: FokkerPlanck, domain: Domain, coarse: Law) -> Law:
    """The law with that uncertainty. ``coarse`` is the same answer on ``domain``."""
    grid = _Corrected(scheme, domain)
    if scheme.request.verb == "evolve":
        return law.uncertain_by(_MARGIN * _transient(grid, coarse))
    if scheme.request.verb == "first_passage":
        return law.uncertain_by(_passage(grid, coarse, law))
    error, relaxation = _stationary(grid, coarse)
    return attrs.evolve(law.uncertain_by(_MARGIN * error), relaxation=relaxation)
