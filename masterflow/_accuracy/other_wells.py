"""The wells that a method does not see, as part of its uncertainty."""

import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import TOLERATED, Diagnostic, Law
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.wells import Wells, find_wells, is_affine

_MARGIN = 1.1  # on a span, which was measured at another gain
# A barrier at z standard deviations has the height z**2 / 8 in a quartic double well, and more in
# a cubic one. The way across that the search finds may be up to a third too long.
_BARRIER = 1 / (8 * 1.3**2)


def wells_of(law: Law, pilot: Pilot) -> Wells:
    """Those beside a sample's law, or beside the whole law of a theory. They are sought once."""
    is_sampled, problem = law.mean_stderr is not None, pilot.problem
    if is_sampled not in pilot.wells:
        homes = law.mean[-1:, : problem.size] if law.states is None else law.states[-1]
        from_start = pilot.request.is_local or not is_sampled
        # Members that pass between wells relax as slowly as that, and not as one well does.
        relaxation = np.nan if is_sampled and pilot.request.is_local else law.relaxation
        pilot.wells[is_sampled] = (
            find_wells(problem, pilot.request, homes, relaxation, from_start=from_start)
            if np.isfinite(homes).all()
            else Wells()
        )
    return pilot.wells[is_sampled]


def _spanning(law: Law, pilot: Pilot, wells: Wells, shares: Floats) -> tuple[Law, bool]:
    """For up to these shares in other wells, one for each row; and whether that matters."""
    assert wells.spans is not None
    request, shares = pilot.request, shares[:, None]
    gap, spreads = _MARGIN * wells.spans[:, request.kept]
    mean, variance = shares * gap, np.minimum(shares, 1 / 4) * gap**2 + shares * spreads
    is_binned = wells.spans[:, [axis.component for axis in request.axes]].any()
    matters = (variance > TOLERATED * law.variance).any() or is_binned * shares.max() > TOLERATED
    wider = law.at_least(mass=shares * is_binned + np.zeros((1, max(request.slots, 1))))
    assert wider.uncertainty
    own = wider.uncertainty  # each of the wells has that error too
    mean, variance = np.add(
        np.nan_to_num([own.mean, own.variance], posinf=np.inf), [mean, variance]
    )
    is_spanned = (gap + spreads) * shares > 0
    mean, variance = np.where(is_spanned, [mean, variance], np.nan)
    return wider.at_least(mean=mean, variance=variance), bool(matters)


def _stationary(law: Law, whole: Law, pilot: Pilot) -> Law:
    wells = wells_of(whole, pilot)
    if wells.runs_off and not law.has({"metastable"}):
        message = (
            "Noise can carry the state across a barrier, beyond which the drift runs off for ever. "
            "So there is no stationary law, and the uncertainty is inf. The figures are those "
            "before the escape, which local=True asks for; first_passage says how long they hold."
        )
        law = law.noting(Diagnostic("metastable", message))
    if wells.place is None:
        return law
    share = 1.0 if wells.ridge is not None else min(2 * wells.tipped + TOLERATED, 1.0)
    law, matters = _spanning(law, pilot, wells, np.array([share]))
    if wells.ridge is not None:
        message = (
            f"The state can also rest in another basin, near {roughly(wells.place)}. This method "
            "does not weigh the wells, so the uncertainties span them. For the law of the well "
            "that the start leads to, give local=True."
        )
    else:
        message = (
            "The members do not all come to rest in one well: from the start, some go to "
            f"{roughly(wells.place)}. The uncertainties span the wells."
        )
    return law.noting(*[Diagnostic("several_basins", message)] * matters)


@np.errstate(all="ignore")
def _escape_rate(whole: Law, pilot: Pilot, wells: Wells) -> float:
    """At most, in a step: by Arrhenius's law, or in one jump from a heavy tail."""
    problem = pilot.problem
    if wells.ridge is None:
        return 0.0
    spread = whole.uncertainty.variance if whole.ignores_noise and whole.uncertainty else 0.0
    spread = (whole.variance + spread)[:, : problem.size].max(axis=0)
    height = _BARRIER * np.nanmax(wells.ridge**2 / spread, initial=0.0)
    rate = np.exp(-height) / wells.relaxation
    if (rare := RareData(problem, pilot.request.of_state)).has_any:
        effects = rare.effects(np.tile(whole.mean[-1, : problem.size], (2, 1)), 0)
        rate += rare.chance((effects.largest > (wells.ridge.max() / 2) ** 2).any(axis=1))
    return float(rate)


def _transient(law: Law, whole: Law, pilot: Pilot) -> Law:
    """Up to its reach the pilot is the witness."""
    steps, problem = pilot.request.steps, pilot.problem
    assert steps is not None
    reach = max((x.request.last_step for x in pilot.witnesses), default=0)
    is_estimated = law.uncertainty and np.isfinite(law.uncertainty.mean[steps > reach]).any()
    if not is_estimated or (wells := wells_of(whole, pilot)).place is None:
        return law
    tipped = min(2 * wells.tipped, 1.0) * (steps > wells.relaxation)
    time = problem.ode_time(steps) / (problem.ode_time(np.ones(1, int)) + 1e-300)  # in first steps
    shares = np.minimum(tipped + time * _escape_rate(whole, pilot, wells), 1.0) * (steps > reach)
    law, matters = _spanning(law, pilot, wells, shares)
    message = (
        f"By step {steps[-1]:,} members may have gone to another basin, near "
        f"{roughly(wells.place)}. This method follows only one, so the uncertainties span them."
    )
    return law.noting(*[Diagnostic("several_basins", message)] * matters)


def with_other_wells(law: Law, whole: Law, pilot: Pilot) -> Law:
    """The law of the kept components, with uncertainties that reach the other wells.

    Not for overlaps: most that are far from the true ones belong to no weights.
    """
    is_chosen = whole.ignores_start or law.has({"diverged"})
    if not law.sees_one_well or is_chosen or pilot.chain or is_affine(pilot.problem):
        return law
    if pilot.request.verb == "stationary":
        return _stationary(law, whole, pilot)
    return _transient(law, whole, pilot)
