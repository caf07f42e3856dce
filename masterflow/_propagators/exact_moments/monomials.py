"""The answer from a hierarchy of monomials: for signals, very long runs and fourth moments."""

import contextlib
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._dynamics.mean_field import start_point
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import EXACT, Moves
from masterflow._moments.hierarchy import MAX_MOMENTS, Hierarchy, monomials, require_moments
from masterflow._moments.polynomials import Polynomial, PolynomialStep, times
from masterflow._moments.relaxation import NEUTRAL
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.matrices import slowest_rate
from masterflow._problem import Diagnostic, Law, Request, Uncertainty
from masterflow._propagators.exact_moments.long_run import BLIND, settle, unbounded, unknown_rest
from masterflow._propagators.exact_moments.readout import AMPLIFIED, EPSILON, with_quadrature_errors

# Fourth moments are found only where they are cheap.
_FEW_COMPONENTS = 4
_FEW_MOMENTS = 500


class _Solution(NamedTuple):
    """The means of the wanted polynomials, as (row, polynomial).

    They begin with the *quantities*, which are the state and the observables, and their squares.
    """

    values: Floats
    errors: Floats
    finite_degree: int  # the highest in which all moments are finite
    is_diffusing: Array | None = None  # for each component, if that is all that grows


def centred(rule: AffineRule, moves: Moves, request: Request, most: int) -> PolynomialStep:
    """About where the mean settles, if it does: raw moments lose digits far from their origin."""
    problem = rule.problem
    require_moments(problem.size * (problem.size + 3) // 2 * moves.states, most)
    step = PolynomialStep(rule, moves, start_point(problem))
    means = Hierarchy(step, monomials(problem.size, 1), most)
    gains = problem.gains(np.array([request.last_step // 2]))[0]
    _, has_neutral = slowest_rate(means.block(gains, 1))
    if has_neutral or means.growth(gains, 1) > NEUTRAL:
        return step
    shift = means.readout @ next(means.towards_rest(gains, 1))
    return PolynomialStep(rule, moves, step.origin + shift)


def _solved(hierarchy: Hierarchy, request: Request) -> _Solution:
    step = hierarchy.step
    readout = hierarchy.readout
    sizes = abs(readout)
    highest = int(hierarchy.degrees.max())
    if request.steps is not None:
        rows = np.array([(readout @ x, sizes @ abs(x)) for x in hierarchy.evolve(request.steps)])
        errors = EPSILON * np.sqrt(1.0 + request.steps[:, None]) * rows[:, 1]
        return _Solution(rows[:, 0], errors, highest)
    gains = step.rule.problem.gains(np.zeros(1, int))[0]
    is_stationary = step.moves.is_stationary and all(step.is_stationary)
    if not is_stationary and slowest_rate(hierarchy.block(gains, 1))[1]:
        raise unknown_rest()
    degree = next((k for k in range(highest) if hierarchy.growth(gains, k + 1) > NEUTRAL), highest)
    if not degree:
        values = (readout @ hierarchy.start(is_settled=True))[None]
        return _Solution(values, np.zeros(values.shape), 0)

    def read(now: Floats) -> tuple[Floats, Floats]:
        values = readout @ now
        squares = values[step.size + len(step.observed) :][: step.size]
        return values[: step.size] + step.origin, squares if degree > 1 else np.zeros(step.size)

    slopes = (readout @ hierarchy.change(gains))[: step.size][:, hierarchy.degrees > 0]
    is_free = abs(slopes).sum(axis=1) == 0
    last, before, is_growing = settle(hierarchy.towards_rest(gains, degree), read, is_free)
    errors = abs(readout @ (last - before)) + EPSILON * sizes @ abs(last)
    if is_growing.any():
        return _Solution((readout @ last)[None], errors[None], 1, is_growing)
    return _Solution((readout @ last)[None], errors[None], degree)


def _rounding(hierarchy: Hierarchy, request: Request, first: _Solution) -> Floats | float:
    """From a second solve. A filter with poles close together can lose every digit."""
    with contextlib.suppress(ConvergenceError):
        second = _solved(hierarchy.nudged(), request)
        if second.finite_degree == first.finite_degree:
            return AMPLIFIED * np.nan_to_num(abs(second.values - first.values), posinf=np.inf)
    return np.inf


def _with_infinities(
    hierarchy: Hierarchy, wanted: list[Polynomial], squared: list[int], solution: _Solution
) -> Floats:
    """What grows without bound is NaN; but a square is inf, and so is a quadratic, with a sign."""
    step = hierarchy.step
    values, errors, finite_degree, is_diffusing = solution
    squares = step.size + len(step.observed) + np.arange(len(squared))
    degrees = np.array([step.degree(x) for x in wanted])
    limits = np.where(degrees == 2, np.sign(hierarchy.readout @ hierarchy.white()) * np.inf, np.nan)
    limits[squares] = np.inf
    is_lost = degrees > finite_degree
    if is_diffusing is not None:
        is_blind = errors[0] <= BLIND * abs(values[0])
        is_blind[squares[-1] + 1 :] = False  # the covariances
        is_lost &= ~is_blind
        is_lost[squares[: step.size]] |= is_diffusing
        # The square of a blind quadratic is finite too, but rounding may have swamped it.
        limits[squares[(is_blind & (degrees == 2))[squared]]] = np.nan
    return np.where(is_lost, limits, values)


def by_monomials(
    rule: AffineRule, moves: Moves, request: Request, most: int = MAX_MOMENTS, degree: int = 2
) -> Law:
    """With the variances that need moments up to this degree.

    With fewer than `MAX_MOMENTS` it is only a shortcut, and refuses an average that is not exact.
    """
    step = centred(rule, moves, request, most)
    quantities = monomials(step.size, 1) + step.observed
    count = len(quantities)
    # The products that are wanted: the squares within reach, then all others of the state.
    squared = [k for k, x in enumerate(quantities) if 2 * step.degree(x) <= degree]
    require_moments(sum(len(quantities[k]) ** 2 for k in squared) // 100, most)
    left, right = np.hstack([[squared, squared], np.triu_indices(step.size, 1)])
    wanted = quantities + [
        times(quantities[i], quantities[j]) for i, j in zip(left, right, strict=True)
    ]
    hierarchy = Hierarchy(step, wanted, most)
    if most < MAX_MOMENTS and any(x.error > EXACT for x in step.quadratures):
        raise UnsupportedError("An average over the data is not exact.")
    solution = _solved(hierarchy, request)
    errors = solution.errors + _rounding(hierarchy, request, solution)
    values = _with_infinities(hierarchy, wanted, squared, solution._replace(errors=errors))

    mean, products = np.hsplit(values, [count])
    products = np.where(np.isinf(products), products, products - mean[:, left] * mean[:, right])
    variance = np.full(mean.shape, np.nan)
    variance[:, squared] = np.maximum(products[:, : len(squared)], 0.0)
    covariance = None
    if request.covariance:
        covariance = np.empty((len(mean), step.size, step.size))
        of_state = left < step.size
        for i, j in ((left, right), (right, left)):
            covariance[:, i[of_state], j[of_state]] = products[:, of_state]
    variance_errors = 2 * np.nan_to_num(abs(mean), posinf=0) * errors[:, :count]
    variance_errors[:, squared] += errors[:, count:][:, : len(squared)]
    mean[:, : step.size] += step.origin
    law = Law(mean=mean, variance=variance, diverged=np.zeros(len(mean)), covariance=covariance)
    law = law.uncertain_by(Uncertainty(errors[:, :count], variance_errors))
    if solution.finite_degree < 2:
        law = law.noting(unbounded(has_mean=solution.finite_degree == 1))
    law = with_quadrature_errors(law, [*step.quadratures, hierarchy.first_states])
    return law.noting(moments=len(hierarchy.degrees)).narrowed(request)


def with_fourth_moments(law: Law, rule: AffineRule, moves: Moves, request: Request) -> Law:
    """With the variances of observables that are missing, where they are cheap."""
    is_missing = np.isnan(law.variance[0])
    if not is_missing.any() or rule.problem.size > _FEW_COMPONENTS or rule.problem.batch > 1:
        return law
    try:
        fourth = by_monomials(rule, moves, request, _FEW_MOMENTS, degree=4)
    except (UnsupportedError, ConvergenceError):
        return law
    assert fourth.uncertainty
    errors = np.where(is_missing, fourth.uncertainty.variance, 0.0)
    law = attrs.evolve(law, variance=np.where(is_missing, fourth.variance, law.variance))
    if request.steps is None and np.isinf(fourth.variance[0, is_missing]).any():
        message = (
            "A fourth moment of the state is infinite, and so is the variance of an observable."
        )
        law = law.noting(Diagnostic("missing_moment", message, is_quiet=True))
    return law.uncertain_by(Uncertainty(np.zeros(errors.shape), errors))
