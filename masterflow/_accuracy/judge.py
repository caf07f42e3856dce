"""From a method's law to one that says how good it is. `Auto` and the verbs share this."""

import contextlib
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._accuracy.blow_up import with_blow_ups
from masterflow._accuracy.cross_check import CrossCheck
from masterflow._accuracy.grain import with_grain
from masterflow._accuracy.infinite import with_infinite_moments
from masterflow._accuracy.other_wells import with_other_wells, with_unmet_escapes
from masterflow._accuracy.pilot import SECONDS, Pilot
from masterflow._accuracy.scales import Figure, Scales
from masterflow._accuracy.traps import with_traps
from masterflow._cost import OutOfWork, counted
from masterflow._errors import MasterflowError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._order_parameters import OrderParameters
from masterflow._problem import (
    TOLERATED,
    Diagnostic,
    Law,
    Problem,
    Propagator,
    Request,
    Uncertainty,
)
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._simulation.sampling import Sampling
from masterflow.extend._points import solve_by_points

EXACT = ExactMoments | ExactPiecewise | MasterEquation  # their laws are the recursion's own
# These warnings say why a figure is uncertain.
_EXPLAINED = {"several_basins", "metastable", "well_outside_bounds", "start_outside_box"}
# With these findings a method has left out something whose size it does not know.
_UNMEASURED = {
    *("still_drifting", "mean_square_unstable", "noisy_fast_part"),
    *("degenerate_noise", "start_outside_box"),
}


class Verdict(NamedTuple):
    """A law of the kept components, its worst target, and whether the pilot contradicts it."""

    law: Law
    target: Figure  # of those with a finite uncertainty
    lost: int  # the number of the others
    is_refuted: bool = False


def inner(method: Propagator) -> Propagator:
    """The one that does the work."""
    return method.method if isinstance(method, OrderParameters) else method


def solve(method: Propagator, problem: Problem, request: Request) -> Law:
    """Its own answer, unchecked."""
    with counted() as meter:
        if request.verb in method._verbs:
            law = method._solve(problem, request)
        else:
            law = solve_by_points(method, problem, request)
    law = attrs.evolve(law, work=meter.spent)
    return law.binned(request) if law.histogram and request.axes else law


def judge(method: Propagator, law: Law, pilot: Pilot) -> Verdict:
    """Check it, and warn if a figure that was not sampled may be off by a tenth of its scale."""
    problem, request = pilot.problem, pilot.request
    if isinstance(inner(method), Sampling):
        return judge_sample(law.narrowed(request), pilot)
    if isinstance(method, PerturbativeOU | KramersMoyal) and law.uncertainty:
        law = with_grain(law, problem, request)
    scales, whole, law = Scales(problem, request), law, law.narrowed(request)

    def solve_at(steps: Integers) -> Law | None:
        early = attrs.evolve(request, steps=steps, covariance=False, axes=(), wants_extent=False)
        with contextlib.suppress(MasterflowError, OutOfWork), counted(max(whole.work, SECONDS)):
            return solve(method, problem, early).narrowed(request)
        return None

    own, is_refuted = law.uncertainty, False
    seen: Floats | float = np.nan
    if all(getattr(x, "cross_check", False) for x in (method, inner(method))):
        pilot = pilot.started_at(whole.mean[0, : problem.size]) if law.ignores_start else pilot
        check = CrossCheck(whole, pilot, scales, isinstance(method, EXACT), solve_at)
        check.run()
        law, is_refuted, seen = check.law, check.is_refuted, _seen(pilot)
        law = with_other_wells(law, whole, pilot)
        law = law if isinstance(method, ExactPiecewise) else with_blow_ups(law, whole, pilot)
    if law.uncertainty and not isinstance(method, ExactMoments | ExactPiecewise):
        law = with_infinite_moments(law, pilot, whole)
    if not isinstance(method, ExactMoments):  # its instability is a finding, figure by figure
        law = _with_unknown_errors(law, request)
    worst = scales.worst_figure(law, seen, own)
    if worst.share > TOLERATED and not law.has(_EXPLAINED):
        law = law.noting(Diagnostic("uncertain", str(worst)))
    if method._verbs:  # a built-in method that has no estimate vouches for nothing
        own = law.uncertainty or Uncertainty.everywhere(law, np.nan)
        law = law.at_least(
            **{k: np.where(np.isnan(getattr(own, k)), np.inf, 0) for k in law.figures}
        )
    return Verdict(law, scales.worst_target(law, seen), scales.lost_targets(law), is_refuted)


def judge_sample(law: Law, pilot: Pilot) -> Verdict:
    """Its worst target is the one that more members can mend."""
    scales = Scales(pilot.problem, pilot.request)
    law = with_blow_ups(with_infinite_moments(law, pilot), law, pilot)
    law = with_unmet_escapes(law, pilot)
    target, lost = scales.worst_target(law, law.variance), scales.lost_targets(law)
    law = _with_unknown_errors(with_other_wells(law, law, pilot), pilot.request)
    law = with_traps(law, pilot)
    return Verdict(law, target, max(lost, scales.lost_targets(law)))


def _with_unknown_errors(law: Law, request: Request) -> Law:
    """After some findings, there is no telling how far the truth is."""
    if law.has(_UNMEASURED):
        return law.unbounded()
    if law.has({"metastable", "well_outside_bounds"}) and not request.is_local:
        return law.unbounded()
    if request.leaves and law.has({"several_basins", "slow_mixing", "poor_score", "diverged"}):
        return law.unbounded()
    return law


def _seen(pilot: Pilot) -> Floats | float:
    """The pilot's variances, for each row of the request: at the next step that it has, if any."""
    if not pilot.witnesses:
        return np.nan
    sample = pilot.witnesses[0]
    variance, visited = pilot.law_of(sample).variance, sample.request.steps
    if pilot.request.verb != "evolve":
        return variance
    assert visited is not None
    return variance[np.searchsorted(visited[:-1], pilot.request.steps)]  # type: ignore[arg-type]
