"""The answer from a hierarchy of monomials: for signals, very long runs and fourth moments."""

import contextlib
import itertools

import attrs
import numpy as np

from masterflow._dynamics.mean_field import start_point
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Moves
from masterflow._moments.hierarchy import MAX_MOMENTS, Hierarchy, monomials, require_moments
from masterflow._moments.polynomials import PolynomialStep, times
from masterflow._moments.relaxation import NEUTRAL
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import slowest_rate
from masterflow._problem import Diagnostic, Law, Request, Uncertainty
from masterflow._propagators.exact_moments.long_run import settle, unbounded, unknown_rest
from masterflow._propagators.exact_moments.readout import (
    AMPLIFIED,
    CALM,
    EPSILON,
    with_quadrature_errors,
)

_FEW_COMPONENTS, _FEW_MOMENTS = 4, 500  # for which fourth moments are cheap
_EXACT = 1e-9


def _centred(rule: AffineRule, moves: Moves, request: Request, most: int) -> PolynomialStep:
    """About where the mean settles, if it does: raw moments lose digits far from their origin."""
    problem = rule.problem
    require_moments(problem.size * (problem.size + 3) // 2 * moves.states, most)
    step = PolynomialStep(rule, moves, start_point(problem))
    means = Hierarchy(step, monomials(problem.size, 1), most)
    gains = problem.gains(np.zeros(1, int) if request.steps is None else request.steps[-1:] // 2)[0]
    if means.growth(gains, 1) > NEUTRAL or slowest_rate(means.block(gains, 1))[1]:
        return step
    return PolynomialStep(
        rule, moves, step.origin + means.readout @ next(means.towards_rest(gains, 1))
    )


def _solved(system: Hierarchy, request: Request) -> tuple[Floats, Floats, int, bool]:
    """The wanted means and their errors, and the highest degree in which all are finite.

    They begin with the state and its products. Last comes whether the state only diffuses, so that
    the errors show which of them grow.
    """
    problem, readout = system.step.problem, system.readout
    top, size = int(system.degrees.max()), problem.size
    if request.steps is not None:
        rows = np.array(
            [(readout @ x, abs(readout) @ abs(x)) for x in system.evolve(request.steps)]
        )
        return rows[:, 0], EPSILON * np.sqrt(1.0 + request.steps[:, None]) * rows[:, 1], top, False
    gains, moves = problem.gains(np.zeros(1, int))[0], system.step.moves
    is_settled = np.allclose(moves.initial, moves.long_run, 0, 1e-14) and all(
        system.step.is_stationary
    )
    if not is_settled and slowest_rate(system.block(gains, 1))[1]:
        raise unknown_rest()
    top = next((k - 1 for k in range(1, top + 1) if system.growth(gains, k) > NEUTRAL), top)
    if not top:
        values = (readout @ system.start(is_settled=True))[None]
        return values, np.zeros(values.shape), 0, False
    squares = size + np.flatnonzero(np.equal(*np.triu_indices(size)))

    def read(now: Floats) -> tuple[Floats, Floats]:
        values = readout @ now
        return values[:size] + system.step.origin, values[squares] * (top > 1)

    slopes = (readout @ system.change(gains))[:size][:, system.degrees > 0]
    is_free = abs(slopes).sum(axis=1) == 0
    last, before, is_growing = settle(system.towards_rest(gains, top), read, is_free)
    errors = abs(readout @ (last - before)) + EPSILON * abs(readout) @ abs(last)
    is_diffusing = bool(is_growing.any())
    return (readout @ last)[None], errors[None], 1 if is_diffusing else top, is_diffusing


def _rounding(system: Hierarchy, request: Request, values: Floats, top: int) -> Floats:
    """From a second solve. A filter with poles close together can lose every digit."""
    with contextlib.suppress(ConvergenceError):
        again, _, other_top, _ = _solved(system.nudged(), request)
        if other_top == top:
            return AMPLIFIED * np.nan_to_num(abs(again - values), posinf=np.inf)
    return np.full(values.shape, np.inf)


def by_monomials(
    rule: AffineRule, moves: Moves, request: Request, most: int = MAX_MOMENTS, degree: int = 2
) -> Law:
    """With the variances that need moments up to this degree.

    With fewer than `MAX_MOMENTS` it is only a shortcut, and refuses an average that is not exact.
    """
    step, size = _centred(rule, moves, request, most), rule.problem.size
    squared = [k for k, x in enumerate(step.observed) if 2 * step.degree(x) <= degree]
    require_moments(sum(len(step.observed[k]) ** 2 for k in squared) // 100, most)
    squares = [times(step.observed[k], step.observed[k]) for k in squared]
    wanted = [monomials(size, 1), monomials(size, 2), step.observed, squares]
    system = Hierarchy(step, [*itertools.chain(*wanted)], most)
    if most < MAX_MOMENTS and any(x.error > _EXACT for x in step.quadratures):
        raise UnsupportedError("An average over the data is not exact.")
    values, errors, top, is_diffusing = _solved(system, request)
    errors = errors + _rounding(system, request, values, top)
    degrees = np.array([step.degree(x) for x in itertools.chain(*wanted)])
    lost = np.where(degrees == 2, np.sign(system.readout @ system.white()) * np.inf, np.nan)
    lost[len(lost) - len(squares) :] = np.inf
    ends, (rows, columns) = np.cumsum([*map(len, wanted)])[:-1], np.triu_indices(size)
    if is_diffusing:  # an observable may be blind to that
        is_calm = (errors <= CALM * abs(values))[0] & (np.arange(len(lost)) >= ends[1])
        quadratic = ends[1] + np.array(squared, int)
        lost[ends[2] :][is_calm[quadratic] & (degrees[quadratic] == 2)] = np.nan
        lost[is_calm] = values[0, is_calm]
    first, products, observed, raw = np.split(np.where(degrees > top, lost, values), ends, axis=1)
    covariance, known = np.empty((len(values), size, size)), np.nan_to_num(first)
    products = products - known[:, rows] * known[:, columns]
    covariance[:, rows, columns] = covariance[:, columns, rows] = products
    mean, variance = (
        np.hstack([first, observed]),
        np.full((len(values), size + len(step.observed)), np.nan),
    )
    own = [*range(size), *(size + k for k in squared)]
    raw = np.where(np.isinf(raw), np.inf, raw - observed[:, squared] ** 2)
    variance[:, own] = np.maximum(np.hstack([products[:, rows == columns], raw]), 0.0)
    shifts, spreads, observed, raw = np.split(errors, ends, axis=1)
    shifts, widths = np.hstack([shifts, observed]), np.zeros(variance.shape)
    widths[:, own] = np.hstack([spreads[:, rows == columns], raw])
    widths += 2 * np.nan_to_num(abs(mean), posinf=0) * shifts
    mean[:, :size] += step.origin
    law = Law(
        mean=mean,
        variance=variance,
        diverged=np.zeros(len(mean)),
        covariance=covariance if request.covariance else None,
    )
    law = law.uncertain_by(Uncertainty(shifts, widths)).noting(
        *[unbounded(top > 0)] * (top < 2), moments=len(system.degrees)
    )
    return with_quadrature_errors(law, [*step.quadratures, system.start_nodes]).narrowed(request)


def with_fourth_moments(law: Law, rule: AffineRule, moves: Moves, request: Request) -> Law:
    """With the variances of observables that are missing, where they are cheap."""
    is_missing, problem = np.isnan(law.variance[0]), rule.problem
    if not is_missing.any() or problem.size > _FEW_COMPONENTS or problem.batch > 1:
        return law
    try:
        fourth = by_monomials(rule, moves, request, _FEW_MOMENTS, degree=4)
    except (UnsupportedError, ConvergenceError):
        return law
    assert fourth.uncertainty
    errors = np.where(is_missing, fourth.uncertainty.variance, 0.0)
    law = attrs.evolve(law, variance=np.where(is_missing, fourth.variance, law.variance))
    message = "A fourth moment of the state is infinite, and so is the variance of an observable."
    is_infinite = request.steps is None and np.isinf(fourth.variance[0, is_missing]).any()
    found = [Diagnostic("missing_moment", message, is_quiet=True)] * bool(is_infinite)
    return law.uncertain_by(Uncertainty(np.zeros(errors.shape), errors)).noting(*found)
