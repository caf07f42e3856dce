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
from masterflow._dynamics.history import History, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import (
    continuous_covariance,
    discrete_covariance,
    relaxation_time,
)
from masterflow._dynamics.validity import check_corner, check_fast_part
from masterflow._errors import UnsupportedError
from masterflow._expansion import remainder
from masterflow._expansion.closure import Closure
from masterflow._expansion.coloured import FOR_ANSWERS, stationary_errors
from masterflow._expansion.dropped import with_dropped
from masterflow._expansion.next_term import Correction, Defect, Probes, offsets
from masterflow._expansion.observables import observables
from masterflow._expansion.quartic import quartic_law
from masterflow._expansion.readout import read_out
from masterflow._expansion.truncation import MAX_MOMENTS, Truncation
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._numerics.series.hierarchy import cumulant_terms, derivatives_needed
from masterflow._problem import Diagnostic, Feature, Law, Problem, Request, Uncertainty, features

_HOPELESS = 1e3  # no mere width does this: the restoring force itself is missing
_MOST_MOMENTS = 500  # up to the degree whose existence is checked


def equilibrium(problem: Problem, request: Request, truncation: Truncation, about: Any) -> Law:
    """The law about the fixed point that the start leads to, or about that near ``about``."""
    gains = problem.gains_at(0)
    if not gains.all():
        raise UnsupportedError("A part with gain 0 has no equilibrium.", "Use evolve.")
    model, point = locate(problem, gains, about)
    is_markov = Feature.MARKOV_DATA in features(problem)
    probes = Probes(
        model.field, with_history=has_history(problem) or (is_markov and _is_stiff(problem))
    )
    green_kubo = GreenKubo(model, point) if is_markov and not probes.history else None
    rates = gains[:, None] * model.jacobian(point[None])[0]
    found = check_corner(model.field, point) + check_fast_part(model.field, point)
    coloured = None
    if probes.history and np.isfinite(rates).all():
        coloured = History(problem.recorded_graph, FOR_ANSWERS).noise(point, gains, rates)
        noise = coloured.covariance
    else:
        diffusion = green_kubo.diffusion() if green_kubo else model.diffusion(point[None])[0]
        noise = gains[:, None] * diffusion * gains
    try:
        covariance, defect = _gaussian(probes, point, gains, rates, noise)
    except UnsupportedError:  # rounding can make a flat point look unstable, too
        if found:
            raise UnsupportedError(found[0].message) from None
        if (
            problem.size == 1
            and not coloured
            and (law := quartic_law(model, request, point, gains[0], noise.item()))
        ):
            if truncation.order:
                raise UnsupportedError(
                    f"At a quartic minimum there is only order {2 * bool(truncation.jumps)}; got "
                    f"{truncation.jumps or truncation.order}.",
                    "Use PerturbativeOU().",
                ) from None
            law = attrs.evolve(law, ignores_start=about is not None, sees_one_well=True)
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
    found += (unstable := [*model.check_mean_square(point, gains, "of this model", lagged=lagged)])
    if truncation.jumps and probes.is_affine and not unstable:
        exact_law = _closed_moments(model, point, gains, truncation.cumulants)
    law = read_out(request, series, exact_law)
    law = law.noting(*found, *model.check_averages(), quadrature_error=error)
    order = 0 if probes.crosses_corner(point, covariance) else truncation.order
    shape_order = len(exact_law.terms) if exact_law else order
    correction = _correction(probes, green_kubo, point, covariance, defect)
    if coloured:
        correction = correction.widened(*stationary_errors(rates, coloured))
    errors = remainder.series_uncertainty(
        request, correction, remainder.EXACT if exact_law else order, shape_order
    )
    error += 0.0 if exact_law else 2 * remainder.next_term(_term_sizes(series)).item()
    law = law.uncertain_by(Uncertainty(*errors[:, None]), Uncertainty.relative(law, error))
    law = attrs.evolve(
        law, relaxation=relaxation_time(rates), ignores_start=about is not None, sees_one_well=True
    )
    law = with_dropped(law, request, np.zeros(1, int), [correction], shape_order)
    return (
        law if is_markov or coloured else _with_missing_moments(law, model, request, point, gains)
    )


def _is_stiff(problem: Problem) -> bool:
    """Whether some part's gain is not small, so that no flow describes it."""
    return any(problem.fast) or bool(problem.averages)


def _gaussian(
    probes: Probes, point: Floats, gains: Floats, rates: Floats, noise: Floats
) -> tuple[Floats, Defect]:
    """The covariance at lowest order, and what a true step does to it."""
    require_stable(point, rates, noise)
    solve = (
        discrete_covariance
        if _is_stiff(probes.problem) or probes.history
        else continuous_covariance
    )
    covariance = solve(rates, noise)
    with np.errstate(all="ignore"):
        defect = probes.defect(point, covariance, gains)
        units, width = probes.field.units(point), offsets(covariance)
        force = width @ rates.T
        rest = gains * probes.field.average.mean(point + width) - force
    is_hopeless = np.inf > abs(rest / units).max() > _HOPELESS * abs(force / units).max()
    if is_hopeless and (abs(width) > 1e-9 * abs(point)).any():
        raise flat_direction(point)
    return covariance, defect


@np.errstate(all="ignore")
def _correction(
    probes: Probes,
    green_kubo: GreenKubo | None,
    point: Floats,
    covariance: Floats,
    defect: Defect,
) -> Correction:
    """Where the defects balance the restoring force."""
    rates, gains = defect.rates, probes.problem.gains_at(0)
    is_flow = not (_is_stiff(probes.problem) or probes.history)
    spread = defect.spread + rates @ covariance @ rates.T * is_flow
    shift: Any = -np.linalg.solve(rates, defect.shift)
    drives = [spread]
    if green_kubo:
        shift = green_kubo.bias(gains, rates, covariance)
        long_run = gains[:, None] * green_kubo.diffusion() * gains
        drives += [
            green_kubo.forgetful(gains, rates) - long_run,
            green_kubo.lagged(gains)(covariance),
        ]
    for_ever = np.array([0, int(min(40 * relaxation_time(rates), 2**62))])
    parts = propagated_moments(for_ever, *(np.array([x, x]) for x in (rates, shift, drives)))[1][1]
    spread = parts.sum(axis=0)
    if green_kubo:  # these may cancel by accident, while the terms that are left out do not
        np.fill_diagonal(spread, np.maximum(abs(spread), abs(parts).max(axis=0) / 2).diagonal())
    return Correction(point, covariance, shift, spread, defect)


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
            "Lower the order.",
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
        lost = np.full((2, *variance.shape), np.nan)
        lost[int(has_mean) :, :, observable.here] = np.inf
        law = law.at_least(mean=lost[0], variance=lost[1])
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
