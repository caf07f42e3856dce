"""The stationary law about a stable fixed point, order by order."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Expectation, JumpMoments, state_degree
from masterflow._dynamics.fixed_point import flat_direction, locate, require_stable
from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.linearisation import Linearisation, poor_linearisation
from masterflow._dynamics.lyapunov import continuous_covariance, discrete_covariance
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._errors import UnsupportedError
from masterflow._expansion import remainder
from masterflow._expansion.closure import Closure
from masterflow._expansion.quartic import quartic_law
from masterflow._expansion.readout import observables, read_out
from masterflow._expansion.truncation import MAX_MOMENTS, Truncation
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._numerics.series.hierarchy import cumulant_terms, derivatives_needed
from masterflow._problem import Diagnostic, Feature, Law, Problem, Request, features

_HOPELESS_MISFIT = 1e3  # no mere width does this: the restoring force itself is missing
_MOST_MOMENTS = 500  # up to the degree whose existence is checked


def equilibrium(problem: Problem, request: Request, truncation: Truncation, about: Any) -> Law:
    """The law about the fixed point that the start leads to, or about that near ``about``."""
    gains = problem.gains_at(0)
    if not gains.all():
        raise UnsupportedError("A part with gain 0 has no equilibrium.", "Use evolve.")
    model, point = locate(problem, gains, about)
    is_markov = Feature.MARKOV_DATA in features(problem)
    green_kubo = GreenKubo(model, point) if is_markov else None
    diffusion = green_kubo.diffusion() if green_kubo else model.diffusion(point[None])[0]
    rates = gains[:, None] * model.jacobian(point[None])[0]
    noise = gains[:, None] * diffusion * gains
    found = check_corner(model.field, point)
    found += check_fast_part(model.field, point, noise=model.second)
    try:
        covariance, misfit = _gaussian(model, point, gains, rates, noise)
    except UnsupportedError:  # rounding can make a flat point look unstable, too
        if found:
            raise UnsupportedError(found[0].message, "Use MonteCarlo.") from None
        if problem.size == 1 and (
            law := quartic_law(model, request, point, gains[0], noise.item())
        ):
            if truncation.order:
                raise UnsupportedError(
                    f"At a quartic minimum there is only order {2 * bool(truncation.jumps)}; got "
                    f"{truncation.jumps or truncation.order}.",
                    "Use PerturbativeOU() or MonteCarlo.",
                ) from None
            return law.noting(*model.check_averages(), quadrature_error=model.error)
        raise
    series = Edgeworth(point[None], covariance[None])
    error, lagged, exact_law = model.error, None, None
    if green_kubo:
        found += (slow := [*green_kubo.check(gains, rates, covariance)])
        lagged = None if slow else green_kubo.lagged(gains)  # its sum over the lags would diverge
        if truncation.order:
            bias = green_kubo.bias(gains, rates, covariance)
            series = attrs.evolve(series, mean=series.mean + bias)
    elif truncation.order:
        series, powers = _series(problem, point, gains, truncation)
        found += powers.check("the powers of Q over the data")
        error = max(error, powers.error)
    if misfit > 1:
        found.append(poor_linearisation("about the fixed point"))
    is_plain = not series.terms and not truncation.jumps
    ratio = float(is_plain)
    if is_plain and not any(problem.fast):
        spread = covariance.diagonal() > 1e-6 * covariance.max()
        exact = discrete_covariance(rates, noise).diagonal()
        ratio = np.max(exact[spread] / covariance.diagonal()[spread], initial=1.0)
    found += (unstable := [*model.check_mean_square(point, gains, "of this model", ratio, lagged)])
    if truncation.jumps and state_degree(problem.summand) <= 1 and not unstable:
        exact_law = _closed_moments(model, point, gains, truncation.cumulants)
    if not exact_law:
        found += remainder.check_terms(request, _term_sizes(series), "the moments")
    law = read_out(request, series, exact_law)
    law = law.noting(*found, *model.check_averages(), quadrature_error=error)
    return law if is_markov else _with_missing_moments(law, model, request, point, gains)


def _gaussian(
    model: Linearisation, point: Floats, gains: Floats, rates: Floats, noise: Floats
) -> tuple[Floats, float]:
    """The covariance at lowest order, and how badly the linearisation fits across it."""
    require_stable(point, rates, noise)
    solve = discrete_covariance if any(model.problem.fast) else continuous_covariance
    covariance = solve(rates, noise)
    relaxation = 1 / abs(np.linalg.eigvals(rates).real).min()
    misfit = model.misfit(point, covariance, gains, 10 * gains * relaxation)
    if _HOPELESS_MISFIT < misfit < np.inf:
        overall = model.misfit(point, covariance, gains, 10 * gains * relaxation, alike=True)
        if overall > _HOPELESS_MISFIT:
            raise flat_direction(point)
    return covariance, misfit


def _factorise(matrix: Array) -> Callable[[Array], Array]:
    factors = scipy.linalg.lu_factor(matrix, overwrite_a=True)
    return functools.partial(scipy.linalg.lu_solve, factors)


def _series(
    problem: Problem, point: Floats, gains: Floats, truncation: Truncation
) -> tuple[Edgeworth, Expectation]:
    """The cumulants, and the average behind them."""
    derivatives = derivatives_needed(truncation.order, truncation.cumulants)
    jumps = JumpMoments(problem.summand, derivatives, point[None], batch=problem.batch)
    by_power = enumerate(jumps.at(point[None]), 1)
    moments = [x[0] * poly.monomial_values(gains, k)[:, None] for k, x in by_power]
    if not all(np.isfinite(x).all() for x in moments):
        raise UnsupportedError(
            f"The rule lacks the {derivatives[0]} finite derivatives that this order needs.",
            "Lower the order, or use MonteCarlo.",
        )
    first, *terms = cumulant_terms(moments, truncation.order, truncation.cumulants, _factorise)
    covariance = poly.hessian(first[2], len(point))
    rows = [{n: x[None] for n, x in term.items() if n <= truncation.cumulants} for term in terms]
    return Edgeworth(point[None], covariance[None], rows), jumps.average


def _closed_moments(
    model: Linearisation, point: Floats, gains: Floats, degree: int
) -> Edgeworth | None:
    """The exact cumulants of an affine rule, up to a degree or as far as they exist."""
    problem, d = model.problem, len(point)
    while degree > 2 and not _moment_exists(model, point, gains, degree + degree % 2):
        degree -= 1
    if poly.count(d, degree) > MAX_MOMENTS:
        return None
    jumps = JumpMoments(problem.summand, [degree] * degree, point[None], batch=problem.batch)
    closure = Closure(d, degree, jumps.derivatives)
    change = closure.changes(Closure.flatten(jumps.at(point[None])), gains[None])[0]
    moments = np.append(1.0, np.linalg.solve(change[1:, 1:], -change[1:, 0]))[None]
    forms = [{n: moments[:, poly.span(d, n)] / poly.factorials(d, n)} for n in range(1, degree + 1)]
    first, second, *higher = poly.logarithm(forms, d)
    return Edgeworth(point + first[1], poly.hessian(second[2], d), higher)


def _term_sizes(series: Edgeworth) -> Floats:
    """Each power of the gain in the mean and the variance, relative to the width, as (1, term)."""
    variance = abs(series.recentred().covariance[0].diagonal())
    variance = np.maximum(variance, series.covariance[0].diagonal())
    is_flat = series.covariance[0].diagonal() <= 1e-12 * variance.max()
    unit = np.where(is_flat, variance.max(), variance) + 1e-300
    sizes = [1.0]
    for term in series.terms:
        extra = poly.hessian(term[2][0], series.size).diagonal() if 2 in term else 0.0
        sizes.append((abs(term.get(1, 0.0)) / np.sqrt(unit) + abs(extra) / unit).max())
    return remainder.in_pairs(np.array([sizes]))


def _with_missing_moments(
    law: Law, model: Linearisation, request: Request, point: Floats, gains: Floats
) -> Law:
    """The series gives finite numbers for moments that do not exist. Find those of observables."""
    exists = functools.cache(functools.partial(_moment_exists, model, point, gains))
    is_affine, variance = state_degree(model.problem.summand) <= 1, law.variance.copy()
    for observable in observables(request):
        if not 1 < observable.degree < np.inf or exists(2 * int(observable.degree)):
            continue
        degree = int(observable.degree + observable.degree % 2)
        has_mean = exists(degree)
        if has_mean and is_affine and model.problem.size == 1:
            variance[:, observable.here] = np.inf
            continue
        missing, own = (2 * int(observable.degree), "variance") if has_mean else (degree, "mean")
        message = (
            f"At this gain the {'' if is_affine else 'linearised '}rule has no moment of degree "
            f"{missing}, so the true {own} of {observable.name!r} may be infinite."
        )
        law = law.noting(Diagnostic("missing_moment", message))
    return attrs.evolve(law, variance=variance)


def _moment_exists(model: Linearisation, point: Floats, gains: Floats, degree: int) -> bool:
    """Whether the data have an even moment, and the linearised step contracts it."""
    problem, d = model.problem, len(point)
    if poly.count(d, degree) > _MOST_MOMENTS or not model.first.has_series:
        return True
    derivatives = list(range(1, degree + 1))
    try:
        jumps = JumpMoments(
            problem.summand, derivatives, point[None], batch=problem.batch, linearised=True
        )
    except UnsupportedError:  # the tail of the data is too heavy
        return False
    closure, top = Closure(d, degree, jumps.derivatives), poly.span(d, degree)

    def contracts(jumps: JumpMoments, gains: Floats) -> bool:
        change = closure.changes(Closure.flatten(jumps.at(point[None])), gains[None])[0, top, top]
        rates = np.linalg.eigvals(change)
        return bool(np.all(2 * rates.real + abs(rates) ** 2 < 0))

    # Far from the limit, a few samples can tell.
    is_plain = jumps.average.choice.is_sampled and contracts(jumps.coarsened(2**11), 2 * gains)
    return is_plain or contracts(jumps, gains)
