"""The stationary law about a stable fixed point, order by order (Leen 1998, section 4).

With ``A = gain * J`` and the noise ``N = gain**2 Cov Q`` of a step, order 0 is the Gaussian whose
covariance obeys ``A S + S A' + N = 0``. `cumulant_terms` gives the higher orders for independent
data, and `GreenKubo` gives the first for a chain.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Expectation, JumpMoments
from masterflow._dynamics.choices import has_choices
from masterflow._dynamics.fixed_point import flat_direction, locate, require_stable
from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import FOR_ANSWERS, History, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import (
    continuous_covariance,
    discrete_covariance,
    relaxation_time,
)
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expansion import remainder
from masterflow._expansion.coloured import sampling_errors
from masterflow._expansion.flat import flat_law
from masterflow._expansion.linear_moments import exact_cumulants, with_missing_moments
from masterflow._expansion.next_term import TINY, Correction, accumulated, offsets
from masterflow._expansion.probes import PROBES, Probes
from masterflow._expansion.quantiles import with_quantiles
from masterflow._expansion.readout import read_out
from masterflow._expansion.regression import with_regression
from masterflow._expansion.truncation import Truncation
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._numerics.series.hierarchy import cumulant_terms, derivatives_needed
from masterflow._problem import Diagnostic, Feature, Law, Problem, Request, Uncertainty, features

# The nonlinear force within the Gaussian, over the linear one. No mere width gives so much: the
# restoring force itself is missing. Found by trial.
_FLAT = 1e3
_SETTLED = 40  # relaxation times, after which exp(-40) of the start is left: less than rounding


def equilibrium(problem: Problem, request: Request, truncation: Truncation, about: Any) -> Law:
    """The law about the fixed point that the start leads to, or about that near ``about``."""
    gains = problem.gains_at(0)
    if not gains.all():
        raise UnsupportedError("A part with gain 0 has no equilibrium.", "Use evolve.")
    model, point = locate(problem, gains, about)
    caveats = check_corner(model.field, point) + check_fast_part(model.field, point)
    if caveats and has_choices(problem):
        raise UnsupportedError(caveats[0].message)
    fixed = _FixedPoint(model, point, gains)
    try:
        defect = fixed.gaussian()
    except (UnsupportedError, ConvergenceError) as error:  # a flat point may look unstable, too
        if caveats and isinstance(error, UnsupportedError):
            raise UnsupportedError(caveats[0].message) from None
        is_plain = not (caveats or fixed.coloured or fixed.green_kubo or has_choices(problem))
        law = flat_law(model, request, truncation, point) if is_plain else None
        if not law:
            raise
    else:
        law = fixed.law(request, truncation, defect)
    law = attrs.evolve(law, ignores_start=about is not None, sees_one_well=True)
    return law.noting(*caveats, *model.check_averages())


class _FixedPoint:
    """The rates and the noise of a step at a fixed point, for each kind of data."""

    def __init__(self, model: Linearisation, point: Floats, gains: Floats) -> None:
        problem = model.problem
        self.model = model
        self.point = point
        self.gains = gains
        self.rates = rates = gains[:, None] * model.jacobian(point[None])[0]
        is_markov = Feature.MARKOV_DATA in features(problem)
        has_large_gain = any(problem.fast) or bool(problem.averages)
        with_history = has_history(problem) or (is_markov and has_large_gain)
        self.is_discrete = has_large_gain or with_history  # no flow describes it
        self.probes = Probes(model.field, with_history=with_history)
        self.green_kubo = GreenKubo(model, point) if is_markov and not with_history else None
        self.coloured = None
        if with_history and np.isfinite(rates).all():
            self.coloured = History(problem.recorded_graph, FOR_ANSWERS).noise(point, gains, rates)
            self.noise = self.coloured.covariance
        elif self.green_kubo:
            self.noise = np.outer(gains, gains) * self.green_kubo.diffusion()
        else:
            self.noise = np.outer(gains, gains) * model.diffusion(point[None])[0]

    @np.errstate(all="ignore")
    def gaussian(self) -> Correction:
        """Order 0, with its defect."""
        point = self.point
        field = self.model.field
        require_stable(point, self.rates, self.noise)
        solve = discrete_covariance if self.is_discrete else continuous_covariance
        covariance = solve(self.rates, self.noise)
        v = offsets(covariance, PROBES)
        # As the offset that would balance it, so that a stiff mode does not hide a flat one.
        rest = np.linalg.solve(self.rates, (self.gains * field.average.mean(point + v)).T).T - v
        units = field.units(point)
        is_flat = np.inf > abs(rest / units).max() > _FLAT * abs(v / units).max()
        if is_flat and (abs(v) > 1e-9 * abs(point)).any():  # else the forces are rounding
            raise flat_direction(point)
        return self.probes.defect(point, covariance, self.gains)

    def law(self, request: Request, truncation: Truncation, defect: Correction) -> Law:
        """The series about that Gaussian, with its caveats and its uncertainty."""
        model = self.model
        point = self.point
        gains = self.gains
        covariance = defect.covariance
        series = Edgeworth(point[None], covariance[None])
        error = model.error
        caveats: list[Diagnostic] = []
        lagged = None
        if self.green_kubo:
            caveats += self.green_kubo.check(gains, self.rates, covariance)
            if not caveats:  # for slow data, this sum over the lags would diverge
                lagged = self.green_kubo.lagged(gains)
        correction = self._correction(defect)
        if truncation.order and self.green_kubo:
            series = attrs.evolve(series, mean=series.mean + correction.shift)
        elif truncation.order:
            series, powers = _series(model.problem, point, gains, truncation)
            caveats += powers.check("the powers of Q over the data")
            error = max(error, powers.error)
        unstable = [*model.check_mean_square(point, gains, "of this model", lagged=lagged)]

        if with_choices := self.probes.beyond_choices(defect, gains):
            shift = abs(np.linalg.solve(self.rates, with_choices.shift))
            shift = np.copysign(np.maximum(shift, abs(correction.shift)), correction.shift)
            correction = attrs.evolve(self._correction(with_choices), shift=shift)
        exact = None
        if truncation.jumps and self.probes.is_affine and not unstable:
            exact = exact_cumulants(model, point, truncation.cumulants)
        law = read_out(request, series, exact).noting(*caveats, *unstable, quadrature_error=error)
        if exact:
            order = remainder.EXACT
            shape_order = len(exact.terms)
        else:
            is_bent = with_choices or self.probes.crosses_corner(defect)
            order = shape_order = 0 if is_bent else truncation.order
            error += 2 * remainder.next_term(_term_sizes(series)).item()
        law = law.uncertain_by(Uncertainty.relative(law, error))
        only_step = np.zeros(1, int)
        law = remainder.with_remainder(law, request, only_step, [correction], order, shape_order)
        if not (self.green_kubo or self.coloured):
            law = with_missing_moments(law, model, request, point)
        whole = exact or series.recentred()
        law = with_quantiles(law, request, whole)
        if request.lags is not None:
            law = with_regression(law, request, self.probes, whole.covariance[0], correction)
        return attrs.evolve(law, relaxation=relaxation_time(self.rates))

    @np.errstate(all="ignore")
    def _correction(self, defect: Correction) -> Correction:
        """What the same defect in every step adds up to."""
        rates = self.rates
        # The norm counts modes so slow that `relaxation_time` takes them to stay.
        slowest = max(relaxation_time(rates), float(np.linalg.norm(np.linalg.inv(rates), 1)))
        steps = np.array([0, int(min(_SETTLED * slowest, 2**62))])

        def settled(spread: Floats) -> Correction:
            return accumulated(steps, [attrs.evolve(defect, spread=spread)] * 2)[1]

        # The Lyapunov equation of a flow lacks this term of a step.
        of_step = 0.0 if self.is_discrete else rates @ defect.covariance @ rates.T
        correction = settled(defect.spread + of_step)
        if self.coloured:
            errors = sampling_errors(steps, np.array([rates] * 2), [self.coloured] * 2)
            return correction.widened(*errors[:, 1])
        if not self.green_kubo:
            return correction
        # The weights forget before the sum over the lags ends; and the slope has lags of its own.
        forgotten = self.green_kubo.forgetful(self.gains, rates) - self.noise
        of_slopes = self.green_kubo.lagged(self.gains)(defect.covariance)
        parts = np.array([x.spread for x in (correction, settled(forgotten), settled(of_slopes))])
        spread = parts.sum(axis=0)
        # These may cancel by accident, while the terms that are left out do not.
        np.fill_diagonal(spread, np.maximum(abs(spread), abs(parts).max(axis=0) / 2).diagonal())
        bias = self.green_kubo.bias(self.gains, rates, defect.covariance)
        return attrs.evolve(correction, shift=bias, spread=spread)


def _factorise(matrix: Array) -> Callable[[Array], Array]:
    factors = scipy.linalg.lu_factor(matrix, overwrite_a=True)
    return functools.partial(scipy.linalg.lu_solve, factors)


def _series(
    problem: Problem, point: Floats, gains: Floats, truncation: Truncation
) -> tuple[Edgeworth, Expectation]:
    """The cumulants for independent data, and the average behind them."""
    derivatives = derivatives_needed(truncation.order, truncation.cumulants)
    jumps = JumpMoments(problem.summand, derivatives, point[None], batch=problem.batch)
    by_power = enumerate(jumps.at(point[None]), 1)
    moments = [x[0] * poly.monomial_values(gains, k)[:, None] for k, x in by_power]
    if not all(np.isfinite(x).all() for x in moments):
        raise UnsupportedError(
            f"The rule lacks the {derivatives[0]} finite derivatives that this order needs.",
            "Lower the order.",
        )
    first, *terms = cumulant_terms(moments, truncation.order, truncation.cumulants, _factorise)
    covariance = poly.hessian(first[2], len(point))
    rows = [{n: x[None] for n, x in term.items() if n <= truncation.cumulants} for term in terms]
    return Edgeworth(point[None], covariance[None], rows), jumps.average


def _term_sizes(series: Edgeworth) -> Floats:
    """The last powers of the gain in the mean and the variance, relative to the width."""
    lowest = series.covariance[0].diagonal()
    variance = np.maximum(abs(series.recentred().covariance[0].diagonal()), lowest)
    has_width = lowest > 1e-12 * variance.max()  # at order 0, beyond rounding
    unit = np.where(has_width, variance, variance.max()) + TINY
    sizes = [1.0]
    for term in series.terms:
        extra = poly.hessian(term[2][0], series.size).diagonal() if 2 in term else 0.0
        sizes.append((abs(term.get(1, 0.0)) / np.sqrt(unit) + abs(extra) / unit).max())
    return remainder.in_pairs(np.array([sizes]))
