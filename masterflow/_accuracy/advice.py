"""Which methods would do better on a model. Only those that give its true law are named."""

import contextlib
import functools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._accuracy.auto import Auto
from masterflow._accuracy.judge import inner
from masterflow._accuracy.pilot import Pilot, Pilots
from masterflow._averaging import has_lattice
from masterflow._errors import MasterflowError, UnsupportedError
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.master_equation.scheme import LONGEST
from masterflow._propagators.splitting import Splitting
from masterflow._simulation.sampling import Sampling

_SIMULATED = 1e8  # steps; a thousand members take some minutes for these
_NO_MOMENTS = {"diverged", "mean_square_unstable", "heavy_tail", "missing_moment"}
_HAVE_A_REMEDY = {"misaligned_bins", "leaked", "well_outside_bounds"}


def with_advice(method: Propagator, pilot: Pilot, law: Law) -> Law:
    """With a sentence more in each warning of a method that did not sample."""
    if isinstance(inner(method), Sampling):
        return law
    better = functools.cache(lambda: _advice(method, pilot, law))
    found = tuple(
        x
        if x.is_quiet or x.code in _HAVE_A_REMEDY
        else attrs.evolve(x, message=f"{x.message} {better()}")
        for x in law.diagnostics
    )
    return attrs.evolve(law, diagnostics=found)


@contextlib.contextmanager
def advising(method: Propagator, problem: Problem, request: Request) -> Iterator[None]:
    """Add to a refusal the methods that can answer."""
    try:
        yield
    except UnsupportedError as refusal:
        if not isinstance(inner(method), Sampling | Auto):
            advice = _advice(method, Pilots(problem, request).whole)
            refusal.args = refusal.reasons, f"{refusal.args[1]} {advice}".strip()
        raise


def _steps_needed(pilot: Pilot, law: Law | None) -> float:
    """How long members would have to run; NaN if it is only known to be long."""
    request = pilot.request
    if request.verb == "evolve":
        return request.last_step
    if law and law.passage and law.uncertainty:
        return float(law.passage.mean + np.nan_to_num(law.uncertainty.passage, posinf=0))
    if law and law.has({"slow_mixing"}):
        return np.inf
    if request.verb == "stationary":
        return 100 * float(np.nan_to_num(law.relaxation if law else 0.0))
    if not pilot.longest_wait:
        return 0.0  # there is no telling without `steps`
    time = pilot.passage_time()
    return time if np.isfinite(time) else np.nan


def _can(method: Propagator, problem: Problem, request: Request) -> bool:
    with contextlib.suppress(MasterflowError):
        return not method._refusals(problem, request)
    return False


def _advice(method: Propagator, pilot: Pilot, law: Law | None = None) -> str:
    """One sentence, after a refusal or, with its ``law``, after a doubtful answer."""
    if law and law.has(_NO_MOMENTS):
        return "MonteCarlo, with evolve and bins, shows what becomes of the members."
    problem, request = pilot.problem, pilot.request
    steps, names = _steps_needed(pilot, law), []
    is_small, is_long = problem.size <= 2, not steps <= _SIMULATED
    if not request.is_binned and _can(ExactMoments(), problem, request):
        names.append("ExactMoments")
    if is_small and _can(ExactPiecewise(), problem, request) and has_lattice(problem.increment):
        names.append("ExactPiecewise")
    if is_small and _can(MasterEquation(), problem, request) and not steps > LONGEST:
        names.append("MasterEquation" + f" (up to {LONGEST:.0e} steps)" * bool(np.isnan(steps)))
    if is_long and _can(Splitting(), problem, request):
        names.append("Splitting")
    if not is_long:
        needs_steps = request.steps is None and bool(request.leaves)
        names.append("MonteCarlo" + " (with `steps`)" * needs_steps)
    if names := [x for x in names if not x.startswith(type(method).__name__)]:
        return f"{' or '.join(names)} {'would do better' if law else 'can'}."
    if is_long:
        return (
            "It takes too many steps to simulate, and no other method here gives the true answer."
        )
    return "No other method here gives the true answer."
