"""Which methods would do better on a model. Only those that give its true law are named."""

import contextlib

import numpy as np

from masterflow._averaging import has_lattice
from masterflow._errors import MasterflowError
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.master_equation.scheme import LONGEST
from masterflow._strategies.cross_check import rough_passage_time
from masterflow._strategies.splitting import Splitting

_SIMULATED = 1e8  # steps; a thousand members take some minutes for these
_NO_MOMENTS = {"diverged", "mean_square_unstable", "heavy_tail", "missing_moment"}


def _steps_needed(problem: Problem, request: Request, law: Law | None) -> float:
    """How long members would have to run; NaN if it is only known to be long."""
    if request.verb == "evolve" and request.steps is not None:
        return float(request.steps[-1])
    if law and law.passage and law.uncertainty:
        return float(law.passage.mean + np.nan_to_num(law.uncertainty.passage, posinf=0))
    if law and "slow_mixing" in {x.code for x in law.diagnostics}:
        return np.inf
    if request.verb == "stationary":
        return 100 * float(np.nan_to_num(law.relaxation if law else 0.0))
    time = rough_passage_time(problem, request)
    return time if np.isfinite(time) else np.nan


def _can(method: Propagator, problem: Problem, request: Request) -> bool:
    with contextlib.suppress(MasterflowError):
        return (
            problem.size <= 2
            and not method._refusals(problem, request)
            and (not isinstance(method, ExactPiecewise) or has_lattice(problem.increment))
        )
    return False


def advice(
    propagator: Propagator, problem: Problem, request: Request, law: Law | None = None
) -> str:
    """One sentence, after a refusal or, with its ``law``, after a doubtful answer."""
    if law and _NO_MOMENTS & {x.code for x in law.diagnostics}:
        return "MonteCarlo, with evolve and bins, shows what becomes of the members."
    steps, names = _steps_needed(problem, request, law), []
    if not request.is_binned and not ExactMoments()._refusals(problem, request):
        names.append("ExactMoments")
    if _can(ExactPiecewise(), problem, request):
        names.append("ExactPiecewise")
    if _can(MasterEquation(), problem, request) and not steps > LONGEST:
        names.append("MasterEquation" + f" (up to {LONGEST:.0e} steps)" * bool(np.isnan(steps)))
    if not steps <= _SIMULATED and not Splitting()._refusals(problem, request):
        names.append("Splitting")
    if steps <= _SIMULATED:
        names.append(
            "MonteCarlo" + " (with `steps`)" * (request.steps is None and bool(request.leaves))
        )
    if names := [x for x in names if not x.startswith(type(propagator).__name__)]:
        return f"{' or '.join(names)} {'would do better' if law else 'can'}."
    is_long = not steps <= _SIMULATED
    return (
        "It takes too many steps to simulate, and no" * is_long
        + "No" * (not is_long)
        + " other method here gives the true answer."
    )
