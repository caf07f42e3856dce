"""The wells that a method does not see, as part of its uncertainty."""

import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._cost import counted_apart
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import TOLERATED, Diagnostic, Law
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.wells import Wells, find_wells, is_affine

_MARGIN = 1.1  # on a span, which was measured at another gain
# A barrier at z standard deviations has the height z**2 / 8 in a quartic double well, and more in
# a cubic one. The way across that the search finds may be up to a third too long.
_BARRIER = 1 / (8 * 1.3**2)
_JUMPING = 10  # steps; an escape in so few is the work of a rare datum, which is tried apart
_LARGEST = 500  # components; with more, the search costs as much as a whole simulation
_FEW_WITNESSES = 1.5  # times their variance, for its own sampling error


def wells_of(law: Law, pilot: Pilot) -> Wells:
    """Those beside a sample's law, or beside the whole law of a theory. They are sought once."""
    is_sampled, problem = law.mean_stderr is not None, pilot.problem
    if is_sampled not in pilot.wells:
        homes = law.mean[-1:, : problem.size] if law.states is None else law.states[-1]
        from_start = pilot.request.is_local or not is_sampled or pilot.request.verb == "evolve"
        # Members that pass between wells relax as slowly as that, and not as one well does.
        has_passed = is_sampled and (pilot.request.is_local or law.has({"slow_mixing"}))
        relaxation = np.nan if has_passed else law.relaxation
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
    if wells.places is None:
        return law
    share = 1.0 if wells.ridge is not None else min(2 * wells.tipped + TOLERATED, 1.0)
    law, matters = _spanning(law, pilot, wells, np.array([share]))
    if wells.ridge is not None:
        message = (
            f"The state can also rest in another basin, near {roughly(wells.places[:, 0])}. This "
            "method does not weigh the wells, so the uncertainties span them. For the law of the "
            "well that the start leads to, give local=True."
        )
    else:
        message = (
            "The members do not all come to rest in one well: from the start, some go to "
            f"{roughly(wells.places[:, 0])}. The uncertainties span the wells."
        )
    return law.noting(*[Diagnostic("several_basins", message)] * matters)


@np.errstate(all="ignore")
def _escape_rate(home: Floats, spread: Floats, pilot: Pilot, wells: Wells) -> float:
    """At most, in a step: by Arrhenius's law for these variances, or in one jump."""
    problem = pilot.problem
    if wells.ridge is None:
        return 0.0
    height = _BARRIER * np.nanmax(wells.ridge**2 / spread, initial=0.0)
    rate = np.exp(-height) / wells.relaxation
    if (rare := RareData(problem, pilot.request.of_state)).has_any:
        effects = rare.effects(np.tile(home, (2, 1)), 0)
        rate += rare.chance((effects.largest > (wells.ridge.max() / 2) ** 2).any(axis=1))
    return float(rate)


def _escaped(home: Floats, spread: Floats, pilot: Pilot, wells: Wells) -> Floats:
    """The largest share of the members that may be in other wells, at each step."""
    steps, problem = np.asarray(pilot.request.steps), pilot.problem
    tipped = min(2 * wells.tipped, 1.0) * (steps > wells.relaxation)
    time = problem.ode_time(steps) / (problem.ode_time(np.ones(1, int)) + 1e-300)  # in first steps
    return np.asarray(np.minimum(tipped + time * _escape_rate(home, spread, pilot, wells), 1.0))


@np.errstate(all="ignore")
def with_unmet_escapes(law: Law, pilot: Pilot) -> Law:
    """For a sampled `evolve`. A share of up to 3 / n may be in a well where no member is."""
    problem, request = pilot.problem, pilot.request
    if request.verb != "evolve" or request.last_step <= _JUMPING or problem.size > _LARGEST:
        return law
    if pilot.chain or law.has({"diverged"}):
        return law
    with counted_apart():  # like compilation, it is no part of what buys precision
        wells = wells_of(law, pilot)
    if wells.places is None:
        return law
    assert law.states is not None
    assert law.uncertainty
    states = law.states[-1]
    gains = problem.gains(np.linspace(0, request.last_step - 1, 64, dtype=int))
    hotter = np.nan_to_num(gains.max(axis=0) / gains[-1], posinf=1e300).max()  # than at the end
    spread = _FEW_WITNESSES * hotter * states.var(axis=0)
    unmet = np.asarray(law.uncertainty.diverged)  # none has diverged, so that bounds any event
    # The sample itself shows a valley, a barrier within its bulk, and where many starts lead.
    height = 0.0 if wells.barrier is None else np.fmax.reduce(wells.barrier**2 / spread) / 2
    is_unseen = np.exp(-height * hotter) < unmet[-1]
    wells = wells._replace(
        ridge=wells.barrier if is_unseen else None,
        tipped=wells.tipped * (wells.tipped < unmet[-1]),
    )
    shares = np.minimum(_escaped(states[0], spread, pilot, wells), unmet)
    return _spanning(law, pilot, wells, shares)[0]


def _transient(law: Law, whole: Law, pilot: Pilot) -> Law:
    """Up to its reach the pilot is the witness."""
    steps, problem = pilot.request.steps, pilot.problem
    assert steps is not None
    reach = max((x.request.last_step for x in pilot.witnesses), default=0)
    is_estimated = law.uncertainty and np.isfinite(law.uncertainty.mean[steps > reach]).any()
    if not is_estimated or (wells := wells_of(whole, pilot)).places is None:
        return law
    ignored = whole.uncertainty.variance if whole.ignores_noise and whole.uncertainty else 0.0
    spread = (whole.variance + ignored)[:, : problem.size].max(axis=0)
    shares = _escaped(whole.mean[-1, : problem.size], spread, pilot, wells) * (steps > reach)
    law, matters = _spanning(law, pilot, wells, shares)
    message = (
        f"By step {steps[-1]:,} members may have gone to another basin, near "
        f"{roughly(wells.places[:, 0])}. This method follows only one, so the uncertainties span "
        "them."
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
