"""The stationary moments of a rule that is affine in the state, or has been linearised.

Its moments of one degree depend on no higher ones, so their recursion closes. They exist if a step
contracts those of the highest even degree among them.
"""

import functools

import attrs
import numpy as np

from masterflow._averaging import JumpMoments, state_degree
from masterflow._dynamics.linearisation import Linearisation
from masterflow._errors import UnsupportedError
from masterflow._expansion.closure import Closure
from masterflow._expansion.observables import observables
from masterflow._expansion.truncation import MAX_MOMENTS
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.edgeworth import Edgeworth
from masterflow._problem import Diagnostic, Law, Problem, Request

# Both were chosen for speed.
_MOST_MOMENTS = 500  # up to the degree whose existence is checked
_FEW_SAMPLES = 2**11


def _jump_moments(problem: Problem, point: Floats, degree: int) -> JumpMoments:
    """Those of the linearised rule, up to a power."""
    powers = range(1, degree + 1)
    return JumpMoments(problem.summand, powers, point[None], batch=problem.batch, linearised=True)


def _change(jumps: JumpMoments, point: Floats, gains: Floats) -> Floats:
    """The matrix that gives the change of the moments in one step."""
    closure = Closure(len(point), len(jumps.derivatives), jumps.derivatives)
    return np.asarray(closure.changes(Closure.flatten(jumps.at(point[None])), gains[None])[0])


def _exist(model: Linearisation, point: Floats, degree: int) -> bool:
    """Whether the moments of a degree do. It is taken on trust where that is too dear to check."""
    degree += degree % 2
    if poly.count(len(point), degree) > _MOST_MOMENTS or not model.first.has_series:
        return True
    try:
        jumps = _jump_moments(model.problem, point, degree)
    except UnsupportedError:  # the tail of the data is too heavy
        return False
    top = poly.span(len(point), degree)

    def contracts(jumps: JumpMoments, gains: Floats) -> bool:
        rates = np.linalg.eigvals(_change(jumps, point, gains)[top, top])
        return bool(np.all(2 * rates.real + abs(rates) ** 2 < 0))  # |1 + rate| < 1, unrounded

    gains = model.problem.gains_at(0)
    # If they exist even at twice the gain, a few samples can tell.
    if jumps.average.choice.is_sampled and contracts(jumps.coarsened(_FEW_SAMPLES), 2 * gains):
        return True
    return contracts(jumps, gains)


def exact_cumulants(model: Linearisation, point: Floats, degree: int) -> Edgeworth | None:
    """Those of an affine rule, up to a degree or as far as they exist; None if too many."""
    while degree > 2 and not _exist(model, point, degree):
        degree -= 1
    if poly.count(len(point), degree) > MAX_MOMENTS:
        return None
    change = _change(_jump_moments(model.problem, point, degree), point, model.problem.gains_at(0))
    moments = np.append(1.0, np.linalg.solve(change[1:, 1:], -change[1:, 0]))
    return Edgeworth.from_moments(point[None], moments[None], degree)


def with_missing_moments(law: Law, model: Linearisation, request: Request, point: Floats) -> Law:
    """The series gives finite numbers for moments that do not exist. Mark those of observables."""
    exist = functools.cache(functools.partial(_exist, model, point))
    is_affine = state_degree(model.problem.summand) <= 1
    variance = law.variance.copy()
    for observable in observables(request):
        degree = observable.degree
        if not 1 < degree < np.inf or exist(2 * int(degree)):
            continue
        has_mean = exist(int(degree))
        if has_mean and is_affine and len(point) == 1:
            variance[:, observable.here] = np.inf
            continue
        missing = 2 * degree if has_mean else degree + degree % 2
        message = (
            f"At this gain the {'' if is_affine else 'linearised '}rule has no moment of degree "
            f"{missing:g}, so the true {'variance' if has_mean else 'mean'} of "
            f"{observable.name!r} may be infinite."
        )
        unbounded = np.full(variance.shape, np.nan)
        unbounded[:, observable.here] = np.inf
        law = law.at_least(mean=np.nan if has_mean else unbounded, variance=unbounded)
        law = law.noting(Diagnostic("missing_moment", message))
    return attrs.evolve(law, variance=variance)
