"""What a diffusion neglects, measured by solving again on a coarse grid with it put back.

Three things are put back, each to its leading order:

- Time is discrete. The flow whose unit of time is a step ``1 + R`` has the rate ``R (1 - R / 2)``.
- The higher jump moments set the slope U' of the quasi-potential, by ``E exp(a U' Q) = 1``.
- A step overshoots a wall or an exit, which acts as if that lay further out (Siegmund, 1979).
"""

from typing import Any

import attrs
import numpy as np

from masterflow._averaging import state_degree, weighted_samples
from masterflow._cost import in_numpy, spend
from masterflow._grids.basins import MOST_WELLS
from masterflow._grids.domain import End
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.chains.absorption import escape, stopped
from masterflow._problem import Law, Uncertainty
from masterflow._propagators.kramers_moyal.grid import DiffusionGrid

_OVERSHOOT = 0.5826  # -zeta(1/2) / sqrt(2 pi) steps: Siegmund's shift of a boundary
_POINTS_AT_ONCE = 512  # whose samples of Q are held together
# The rest were found by trial.
_MARGIN = 1.5  # for the orders beyond
_USUAL_HEIGHT = 8.0  # of -log density, over the part of a law that sets its moments
_NO_SLOPE = 1e-12  # (E Q)**2 / Var Q, below which the root U' is lost in rounding
_SINGULAR = 1e-8  # an eigenvalue of the correlations of Q that counts as 0


class CorrectedGrid(DiffusionGrid):
    """A grid on which `noise` is replaced, and the other two corrections are switched on."""

    has_true_clock = False
    has_overshoot = False

    def _step_sizes(self, gains: Floats) -> Floats:
        """Root mean squares, as (component, node)."""
        sizes = gains[:, None] * np.sqrt(self.covariance.diagonal().T + self.drift**2)
        return np.asarray(sizes[:, self.on_nodes])

    def _jumps(self, gains: Floats) -> Floats:
        """How much a step changes each quantity, as (component, node)."""
        here = self.request.measure(self.states)
        total = np.zeros(here.shape)
        for move in np.eye(len(gains))[..., None] * self._step_sizes(gains):
            up = self.request.measure(self.states + move) - here
            down = self.request.measure(self.states - move) - here
            total += np.nan_to_num(np.fmax(abs(up), abs(down))) ** 2
        return np.sqrt(total)

    def _slopes(self, drift: Floats) -> tuple[Floats, Floats]:
        """The Jacobian R of the mean step, as (point, component, component), and its size."""
        axes = self.points if self.is_line else self.axes
        field = drift.reshape(len(drift), *map(len, axes))
        slopes = [np.gradient(field, x, axis=k + 1) for k, x in enumerate(axes)]
        rates = np.reshape(slopes, (len(drift), *drift.shape)).T
        return rates, np.sqrt(abs(rates * rates.mT).sum(axis=(1, 2), keepdims=True))

    def scaled(self, gains: Floats, squares: Floats) -> tuple[Floats, Floats]:
        drift, noise = super().scaled(gains, squares)
        if not self.has_true_clock:
            return drift, noise
        rates, size = self._slopes(drift)
        half = np.eye(len(drift)) - rates / np.maximum(2, 2 * size)  # far out there is no series
        return np.einsum("nij,jn->in", half, drift), (half @ noise.T @ half.mT).T

    def rates(self, gains: Floats, squares: Floats) -> Any:
        """A boundary that lies further out makes the last link slower, or the last cell larger."""
        rates = super().rates(gains, squares)
        if not self.has_overshoot:
            return rates
        rates = rates.tocoo()
        on_wall = np.vecdot(self.edge_cells.mT, self.domain.kinds[:, None] == End.WALL)
        rates.data /= (1 + _OVERSHOOT * self._step_sizes(gains) * on_wall).prod(axis=0)[rates.row]
        for interval in self.request.leaves:
            value = self.request.measure(self.states)[interval.component]
            jump = self._jumps(gains)[interval.component, rates.row]
            gap = abs(value[rates.col] - value[rates.row])
            leaves = ~interval.holds(value, 0.0)[rates.col] & (gap > 0)
            rates.data /= 1 + np.where(leaves, _OVERSHOOT * jump / gap, 0.0)
        return rates.tocsr()

    def _true_noise(self, steps: float) -> Floats:
        """The diffusion that gives the true slope U' of the quasi-potential.

        Two moments give ``U' = -2 E Q / Var Q``, and the root is a multiple of that. No single jump
        can count for more than the whole height of a barrier that is crossed in so many steps.
        """
        height = _USUAL_HEIGHT + np.log(np.clip(steps, 1, 1e300))
        samples = weighted_samples(self.basins.problem.summand)
        factors = np.ones(self.points.shape[1])
        for own in pieces(len(factors), _POINTS_AT_ONCE):
            q, weights = samples(self.points.T[own])
            spend(in_numpy(100, q.size))
            mean = q @ weights[..., None]
            covariance = np.nan_to_num(((q - mean) * weights[:, None]) @ (q - mean).mT)
            units = np.sqrt(covariance.diagonal(0, 1, 2))[..., None] + 1e-150
            inverse = np.linalg.pinv(covariance / units / units.mT, _SINGULAR, hermitian=True)
            climbs = -2 * ((inverse @ (mean / units)).mT @ (q / units))[:, 0]
            multiple = np.ones(len(q))
            for ratio in np.exp(2 * 0.5 ** np.arange(16)):  # bisect between exp(-4) and exp(4)
                exponents = np.minimum(multiple[:, None] * climbs, height)
                multiple *= np.where(np.vecdot(np.expm1(exponents), weights) > 0, 1 / ratio, ratio)
            factors[own] = np.where(-np.vecdot(climbs, weights) > _NO_SLOPE, 1 / multiple, 1.0)
        return self.covariance * factors

    def _relaxation(self, mass: Floats, law: Law) -> float:
        """The steps that it takes to diffuse across the law, and to come from every well."""
        wells = self.basins.wells[:MOST_WELLS]
        squares = self._step_sizes(self.basins.gains) ** 2 @ mass
        times = [*(2 * law.variance[0, : len(squares)] / squares)[squares > 0]]
        if len(wells) > 1:
            is_peak = np.arange(len(mass)) == mass.argmax()
            rates = stopped(self.constant_rates(), is_peak)
            for start in self.on_grid(wells.T).toarray():
                times.append(escape(rates, self.places, start, is_peak, is_discrete=False).mean)
        return float(max(times, default=1.0))

    def _transient_error(self, coarse: Law) -> Uncertainty:
        """The clock and the overshoot count everywhere, and the higher moments where they show."""
        basins = self.basins
        self.noise = self.covariance
        self.has_true_clock = self.has_overshoot = True
        law = self.evolve().law
        error = Uncertainty.between(coarse, law)
        # They set the flux between wells, which one large jump can cross at any step. Bins and
        # observables feel them too.
        is_observable = np.arange(law.mean.shape[1]) >= self.request.state_size
        is_felt = is_observable | (len(basins.wells) > 1)
        if is_felt.any() or self.request.needs_shape:
            self.noise = self._true_noise(basins.steps)
            shape = Uncertainty.between(law, self.evolve().law)
            mean, variance = np.where(is_felt, [shape.mean, shape.variance], 0.0)
            error += Uncertainty(mean, variance, mass=shape.mass, quantiles=shape.quantiles)
        if state_degree(basins.problem.summand) > 1:  # the next order, where this one passes 0
            _, sizes = self._slopes(basins.last_gains[:, None] * self.drift)
            in_the_well = sizes[abs(self.points.T - basins.wells[0]).sum(axis=1).argmin()]
            error += Uncertainty.relative(coarse, min(in_the_well.item(), 1) ** 2 / 3)
        return error

    def _shaped_noise(self, shaped: Floats, mass: Floats) -> Floats:
        """That noise, with the mean of ``E Q Q'`` under this law. Second moments need just that."""
        plain = self.covariance.diagonal()[self.on_nodes].T @ mass
        scale = np.sqrt(np.nan_to_num(plain / (shaped.diagonal()[self.on_nodes].T @ mass), nan=1.0))
        drift = self.drift[:, self.on_nodes]
        squared_drift = (drift * mass) @ drift.T
        return np.asarray(shaped * np.outer(scale, scale)[..., None] + squared_drift[..., None])

    def _stationary_error(self, coarse: Law) -> tuple[Uncertainty, float]:
        """With the time of relaxation. The clock has no effect, if the noise is ``E Q Q'``."""
        problem = self.basins.problem
        self.noise = self.covariance + self.drift * self.drift[:, None]
        self.has_overshoot = True
        mass = self.long_run()
        relaxation = self._relaxation(mass, coarse)
        is_affine = state_degree(problem.summand) <= 1
        if not is_affine or self.request.graph.outputs or self.request.needs_shape:
            shaped = self._true_noise(relaxation)
            self.noise = self._shaped_noise(shaped, mass)
            self.noise = self._shaped_noise(shaped, self.long_run())  # under the law that it gives
        error = Uncertainty.between(coarse, self.stationary().law)
        if is_affine and self.basins.is_raw and np.isinf([problem.low, problem.high]).all():
            error.mean[:, : problem.size] = error.variance[:, : problem.size] = 0.0  # they close
        if not problem.phases and self.request.lags is None:
            return error, relaxation
        self.noise = self._true_noise(relaxation)
        self.has_true_clock = True
        total = error + Uncertainty.between(coarse, self.stationary().law)
        if problem.phases:  # a flux round the circle feels the noise at each place, not its mean
            return total, relaxation
        # Elsewhere the clock changes only how a fluctuation decays.
        return attrs.evolve(error, autocovariance=total.autocovariance), relaxation

    def _passage_error(self, coarse: Law, law: Law) -> Uncertainty:
        """The two corrections to the logarithm of the time may cancel, but their margins do not."""
        passage = law.passage
        assert passage
        self.stretches = []  # no survival curve
        self.noise = self._true_noise(coarse.figures["passage"])
        shaped = self.first_passage().law
        self.has_overshoot = True
        corrected = self.first_passage().law
        times = np.array([x.figures["passage"] for x in (coarse, shaped, corrected)])
        if np.isfinite(times).all():
            shifts = np.diff(np.log(times))
            total = abs(shifts).sum()
            margin = min((_MARGIN - 1) * total, 0.5 + total / 20)  # less of a large shift; by trial
            time = passage.mean * abs(np.expm1(shifts.sum() + np.array([margin, -margin]))).max()
        else:
            time = np.inf if np.isfinite(times).any() else 0.0
        time = np.nan_to_num(time, posinf=np.inf)
        # The state leaves by a step, and not on the exit.
        jump = (self._jumps(self.basins.gains) @ self.arrival)[None]
        at_exit = Uncertainty(jump, jump * (jump + 2 * np.sqrt(abs(law.variance))))
        # The whole law of the time is stretched by as much, and a narrow one feels that more.
        share = time / max(passage.mean, 1.0)
        narrowness = np.fmax(passage.mean / np.sqrt(passage.variance), 1)
        inside = np.clip(law.figures.get("survival", 0.0), 0, 1)
        slope = narrowness * (np.sqrt(inside * (1 - inside)) + 0.01)
        return attrs.evolve(
            _MARGIN * Uncertainty.between(coarse, corrected) + at_exit,
            passage=float(time),
            passage_variance=np.nan_to_num(
                passage.variance * share * (2 + share) + time, posinf=np.inf
            ),
            survival=np.nan_to_num(_MARGIN * share * slope),
        )

    @np.errstate(all="ignore")
    def with_neglected(self, law: Law, coarse: Law) -> Law:
        """The law with that uncertainty. ``coarse`` is the same answer on this grid."""
        if self.request.verb == "evolve":
            return law.uncertain_by(_MARGIN * self._transient_error(coarse))
        if self.request.verb == "first_passage":
            return law.uncertain_by(self._passage_error(coarse, law))
        error, relaxation = self._stationary_error(coarse)
        return attrs.evolve(law.uncertain_by(_MARGIN * error), relaxation=relaxation)
