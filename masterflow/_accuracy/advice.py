"""Which methods would do better on a model. Only those that give its true law are named."""

import contextlib
import functools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._accuracy.auto import Auto
from masterflow._accuracy.methods import is_sampling
from masterflow._accuracy.pilot import Pilot
from masterflow._averaging import has_lattice
from masterflow._errors import MasterflowError, UnsupportedError
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.master_equation.scheme import LONGEST
from masterflow._propagators.splitting import Splitting

_SIMULATED = 1e8  # steps; a thousand members take some minutes for these
_RELAXATIONS = 100  # in a stationary simulation, roughly
_SMALL = 2  # components, up to which a grid or a lattice is advised
_NO_MOMENTS = {"diverged", "mean_square_unstable", "heavy_tail", "missing_moment"}
_HAVE_A_REMEDY = {"misaligned_bins", "leaked", "well_outside_bounds"}


def with_advice(method: Propagator, pilot: Pilot, law: Law) -> Law:
    """With a sentence more in each warning of a method that did not sample."""
    if is_sampling(method):
        return law
    advice = functools.cache(lambda: _advice(method, pilot, law))
    found = tuple(
        x
        if x.is_quiet or x.code in _HAVE_A_REMEDY
        else attrs.evolve(x, message=f"{x.message} {advice()}")
        for x in law.diagnostics
    )
    return attrs.evolve(law, diagnostics=found)


@contextlib.contextmanager
def advising(method: Propagator, problem: Problem, request: Request) -> Iterator[None]:
    """Add to a refusal the methods that can answer."""
    try:
        yield
    except UnsupportedError as refusal:
        if not (is_sampling(method) or isinstance(method, Auto)):
            advice = _advice(method, Pilot(problem, request))
            refusal.args = refusal.reasons, f"{refusal.args[1]} {advice}".strip()
        raise


def _steps_needed(pilot: Pilot, law: Law | None) -> float:
    """How long members would have to run; NaN if it is only known to be long."""
    if pilot.request.verb == "evolve":
        return pilot.request.last_step
    if law and law.passage and law.uncertainty:
        return float(law.passage.mean + np.nan_to_num(law.uncertainty.passage, posinf=0))
    if law and law.has({"slow_mixing"}):
        return np.inf
    if pilot.request.verb == "stationary":
        return _RELAXATIONS * float(np.nan_to_num(law.relaxation)) if law else 0.0
    return pilot.passage_time() if pilot.longest_wait else 0.0  # else it needs `steps` to tell


def _able_methods(problem: Problem, request: Request, steps: float) -> Iterator[str]:
    """Their names, for a question that takes so many steps to simulate."""

    def can(method: Propagator) -> bool:
        with contextlib.suppress(MasterflowError):
            return not method._refusals(problem, request)
        return False

    if not request.is_binned and can(ExactMoments()):
        yield "ExactMoments"
    if problem.size <= _SMALL:
        if can(ExactPiecewise()) and has_lattice(problem.increment):
            yield "ExactPiecewise"
        if can(MasterEquation()) and not steps > LONGEST:
            limit = f" (up to {LONGEST:.0e} steps)" if np.isnan(steps) else ""
            yield f"MasterEquation{limit}"
    if steps <= _SIMULATED:
        needs_steps = request.leaves and request.steps is None
        yield "MonteCarlo (with `steps`)" if needs_steps else "MonteCarlo"
    elif can(Splitting()):
        yield "Splitting"


def _advice(method: Propagator, pilot: Pilot, law: Law | None = None) -> str:
    """One sentence, after a refusal or, with its ``law``, after a doubtful answer."""
    if law and law.has(_NO_MOMENTS):
        return "MonteCarlo, with evolve and quantiles or bins, shows what becomes of the members."
    able = _able_methods(pilot.problem, pilot.request, _steps_needed(pilot, law))
    if others := [x for x in able if not x.startswith(type(method).__name__)]:
        return f"{' or '.join(others)} {'would do better' if law else 'can'}."
    return "It takes too many steps to simulate, and no other method here gives the true answer."
