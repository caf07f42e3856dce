"""The answer from the compiled recursion of each mode, for least squares on Gaussian inputs."""

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import exceeds
from masterflow._modes.readout import Readout
from masterflow._modes.recursion import recursion_of
from masterflow._moments.affine_rule import AffineRule
from masterflow._problem import Law, Request
from masterflow._propagators.exact_moments.matrices import MOST_FOR_VARIANCE


def by_modes(rule: AffineRule, request: Request) -> Law | None:
    """None if that is not exact, or if the matrices would give more."""
    problem = rule.problem
    is_worth_compiling = problem.size > MOST_FOR_VARIANCE or request.is_trial
    if request.steps is None or request.covariance or not is_worth_compiling:
        return None
    if any(rule.read_by([x]) and not exceeds(1, [x], rule.state) for x in rule.observed):
        return None  # such an observable has a variance
    try:
        recursion = recursion_of(problem, request)
        needs_all_entries = recursion.mode.basis is not None and request.kept[0] < problem.size
        if needs_all_entries or not (recursion.is_exact and recursion.averages.keeps_digits):
            return None
        return Readout(recursion, request, may_leap=False).law(request.steps, "ExactMoments")
    except UnsupportedError:
        return None
