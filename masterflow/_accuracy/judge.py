"""From a method's law to one that says how good it is. `Auto` and the verbs share this.

Each check can only widen the uncertainties, and add a diagnostic. No figure ever changes.
"""

import numpy as np

from masterflow._accuracy.blow_up import with_blow_ups
from masterflow._accuracy.cross_check import CrossCheck
from masterflow._accuracy.grain import with_grain
from masterflow._accuracy.infinite import with_diverging_averages, with_infinite_moments
from masterflow._accuracy.methods import inner, is_sampling
from masterflow._accuracy.moments import following_moments
from masterflow._accuracy.other_wells import with_other_wells, with_unmet_escapes
from masterflow._accuracy.pilot import Pilot
from masterflow._accuracy.traps import with_traps
from masterflow._accuracy.verdict import Verdict
from masterflow._problem import TOLERATED, Diagnostic, Law, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._propagators.perturbative_ou import PerturbativeOU

# These warnings say why a figure is uncertain.
_EXPLAINED = {"several_basins", "metastable", "well_outside_bounds", "start_outside_box"}
# With these a method has left out something whose size it does not know: from any law, from one
# that is not local, and from a first passage.
_UNMEASURED = {
    "still_drifting",
    "mean_square_unstable",
    "noisy_fast_part",
    "degenerate_noise",
    "start_outside_box",
}
_UNMEASURED_GLOBALLY = {"metastable", "well_outside_bounds"}
_UNMEASURED_AT_EXITS = {"several_basins", "slow_mixing", "poor_score", "diverged"}


@np.errstate(all="ignore")
def judge(method: Propagator, law: Law, pilot: Pilot) -> Verdict:
    """Run every check that applies to the method."""
    if is_sampling(method):
        return _judge_sample(method, law.narrowed(pilot.request), pilot)
    if isinstance(method, PerturbativeOU | KramersMoyal) and law.uncertainty:
        law = with_grain(law, pilot.problem, pilot.request)
    return _judge_theory(method, law, pilot)


def _judge_sample(method: Propagator, law: Law, pilot: Pilot) -> Verdict:
    """The worst target is taken before the checks whose findings more members would not mend."""
    law = with_blow_ups(with_infinite_moments(law, law, pilot), law, pilot)
    if isinstance(method, MonteCarlo):
        law = with_unmet_escapes(law, method.members, pilot)
    target = pilot.scales.worst_target(law, law.variance)
    law = _with_unknown_errors(with_other_wells(law, law, pilot), pilot.request)
    law = following_moments(with_traps(law, pilot), pilot.request, is_series=False)
    return Verdict(method, law, target, target.share, pilot.scales.lost_targets(law))


def _judge_theory(method: Propagator, whole: Law, pilot: Pilot) -> Verdict:
    """``whole`` has all components. It warns if a figure may be off by a tenth of its scale."""
    if whole.ignores_start:
        pilot = pilot.started_at(whole.mean[0, : pilot.problem.size])
    check = CrossCheck(method, whole, pilot)
    law = unchecked = check.law
    if all(getattr(x, "cross_check", False) for x in (method, inner(method))):
        law = with_diverging_averages(check.run(), pilot)
        if not whole.ignores_start:  # else the user has chosen the well
            law = with_other_wells(law, whole, pilot)
            if not isinstance(method, ExactPiecewise):  # its steps are bounded
                law = with_blow_ups(law, whole, pilot)
    if law.uncertainty and not isinstance(method, ExactMoments | ExactPiecewise):
        law = with_infinite_moments(law, whole, pilot)
    if not isinstance(method, ExactMoments):  # it says itself which figures an instability spoils
        law = _with_unknown_errors(law, pilot.request)
    # A series has no quantiles but those that its cumulants imply.
    law = following_moments(law, pilot.request, is_series=whole.slack is None)
    scales = pilot.scales
    worst = scales.worst_figure(law, check.sampled_variance, unchecked.errors)
    if worst.share > TOLERATED and not law.has(_EXPLAINED):
        law = law.noting(Diagnostic("uncertain", str(worst)))
    if method._verbs:  # a built-in method that has no estimate vouches for nothing
        errors = law.errors
        law = law.at_least(
            **{name: np.where(np.isnan(getattr(errors, name)), np.inf, 0) for name in law.figures}
        )
    target = scales.worst_target(law, check.sampled_variance)
    return Verdict(method, law, target, target.share, scales.lost_targets(law), check.is_refuted)


def _with_unknown_errors(law: Law, request: Request) -> Law:
    """After some findings, there is no telling how far the truth is."""
    is_unmeasured = (
        law.has(_UNMEASURED)
        or (law.has(_UNMEASURED_GLOBALLY) and not request.is_local)
        or (law.has(_UNMEASURED_AT_EXITS) and request.leaves)
    )
    return law.unbounded() if is_unmeasured else law
