"""The wells that a method does not see, as part of its uncertainty.

Let the means in two wells differ by d, and their variances by v. If a share p of the members is in
the other well, the mean is off by at most p d, and the variance by min(p, 1/4) d**2 + p v.
"""

import numpy as np
import scipy

from masterflow._accuracy.moments import full_variance, moments_of, widened
from masterflow._accuracy.pilot import Pilot
from masterflow._cost import counted_apart
from masterflow._model.values import roughly
from masterflow._numerics.arrays import Floats
from masterflow._problem import TOLERATED, Diagnostic, Law
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.twins import MANY
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.wells import Wells, find_wells

# A barrier at z standard deviations has the height z**2 / 8 in a quartic double well, and more in
# a cubic one. The way across that the search finds may be up to a third too long.
_BARRIER = 1 / (8 * 1.3**2)
# The others were found by trial.
_SPAN_MARGIN = 1.1  # on d and v, which were measured at another gain
_TIPPED_MARGIN = 2  # on the share that the start leads to other wells
_VARIANCE_MARGIN = 1.5  # on the variance of a few states, for its own sampling error
_JUMPING = 10  # steps; an escape in so few is the work of a rare datum, which is tried apart
_GAINS = 64  # steps at which a schedule is read for its largest gain


def wells_of(law: Law, pilot: Pilot, beside: float = np.inf) -> Wells:
    """Those beside a sample's law, or beside the whole law of a theory."""
    request = pilot.request
    is_sampled = law.mean_stderr is not None
    homes = law.mean[-1:, : pilot.problem.size] if law.states is None else law.states[-1]
    if not (pilot.is_searchable and np.isfinite(homes).all()):
        return Wells()
    from_start = request.is_local or not is_sampled or request.verb == "evolve"
    # Members that pass between wells relax as slowly as that, and not as one well does.
    has_passed = is_sampled and (request.is_local or law.has({"slow_mixing"}))
    relaxation = np.nan if has_passed else law.relaxation
    return pilot.once(
        "wells beside a sample" if is_sampled else "wells beside a theory",
        lambda: find_wells(
            pilot.problem, request, homes, relaxation, from_start=from_start, beside=beside
        ),
    )


def _spanning(law: Law, pilot: Pilot, spans: Floats, shares: Floats, message: str = "") -> Law:
    """For up to these shares in other wells, one for each row. It warns if that matters."""
    request = pilot.request
    p = shares[:, None]
    d, v = _SPAN_MARGIN * spans[:, request.kept]
    errors = np.array([p * d, np.minimum(p, 1 / 4) * d**2 + p * v])
    mass = p * spans[:, [axis.component for axis in request.axes]].any()
    if message and ((errors[1] > TOLERATED * law.variance).any() or mass.max() > TOLERATED):
        law = law.noting(Diagnostic("several_basins", message))
    own = np.nan_to_num(moments_of(law.errors), posinf=np.inf)  # each well has that too
    law = widened(law, own + errors, p * (d + v) > 0)
    if law.autocovariance is not None:  # members stay in their wells
        law = law.at_least(autocovariance=law.errors.autocovariance + 2 * errors[1][:, None])
    if law.quantiles is not None and (law.mean_stderr is None or request.verb == "stationary"):
        # A share that is small beside a tail only moves its level. A sample allows for that.
        tail = np.minimum(request.levels, 1 - request.levels)[:, None]
        moved = np.minimum(2 * p[..., None] / tail, 1.0)
        far = d + np.sqrt(v) * (1 - scipy.special.ndtri(tail))
        near = moved * np.sqrt(abs(law.variance))[:, None] * (d + v > 0)
        law = law.at_least(quantiles=law.errors.quantiles + np.where(moved < 1, near, far))
    return law.at_least(mass=mass + np.zeros(max(request.slots, 1)))


def _escaped(home: Floats, variance: Floats, pilot: Pilot, wells: Wells) -> Floats:
    """The largest share of the members that may be in other wells, at each step.

    Some go there from the start. Others cross a barrier at the rate exp(-height) / relaxation, by
    the law of Arrhenius (1889) and Kramers (1940), or in one jump on a rare datum.
    """
    problem = pilot.problem
    steps = np.asarray(pilot.request.steps)
    rate = 0.0
    if wells.ridge is not None:
        height = _BARRIER * np.nanmax(wells.ridge**2 / variance, initial=0.0)
        rate = np.exp(-height) / wells.relaxation
        rare = RareData(problem, pilot.request.of_state)
        if rare.has_any:
            squared_jumps = rare.effects(np.tile(home, (2, 1)), 0).largest
            rate += rare.chance((squared_jumps > (wells.ridge.max() / 2) ** 2).any(axis=1))
    tipped = np.where(steps > wells.relaxation, _TIPPED_MARGIN * wells.tipped, 0)
    time = problem.ode_time(steps) / (problem.ode_time(np.ones(1, int)) + 1e-300)  # in first steps
    return np.minimum(tipped + time * rate, 1.0)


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
    place = roughly(wells.places[:, 0])
    if wells.ridge is None:
        share = min(_TIPPED_MARGIN * wells.tipped + TOLERATED, 1.0)
        message = (
            f"The members do not all come to rest in one well: from the start, some go to {place}. "
            "The uncertainties span the wells."
        )
    else:
        share = 1.0
        message = (
            f"The state can also rest in another basin, near {place}. This method does not weigh "
            "the wells, so the uncertainties span them. For the law of the well that the start "
            "leads to, give local=True."
        )
    return _spanning(law, pilot, wells.survey().spans, np.array([share]), message)


def _beyond_the_pilot(law: Law, whole: Law, pilot: Pilot) -> Law:
    """For `evolve` under a theory. Up to its reach, the pilot would have shown an escape."""
    size = pilot.problem.size
    reach = max((x.request.last_step for x in pilot.samples), default=0)
    is_beyond = np.asarray(pilot.request.steps) > reach
    if not np.isfinite(law.errors.mean[is_beyond]).any():
        return law
    wells = wells_of(whole, pilot)
    if "valley" in whole.details:  # its other points are no wells, and the descent was checked
        wells = Wells() if wells.barrier is None else wells._replace(ridge=wells.barrier, tipped=0)
    if wells.places is None:
        return law
    variance = full_variance(whole)[:, :size].max(axis=0)
    shares = _escaped(whole.mean[-1, :size], variance, pilot, wells) * is_beyond
    message = (
        f"By step {pilot.request.last_step:,} members may have gone to another basin, near "
        f"{roughly(wells.places[:, 0])}. This method follows only one, so the uncertainties span "
        "them."
    )
    return _spanning(law, pilot, wells.survey().spans, shares, message)


def with_other_wells(law: Law, whole: Law, pilot: Pilot) -> Law:
    """The law of the kept components, with uncertainties that reach the wells beside ``whole``."""
    if not law.sees_one_well or law.has({"diverged"}):
        return law
    if pilot.request.verb == "stationary":
        return _stationary(law, whole, pilot)
    return _beyond_the_pilot(law, whole, pilot)


def _filled(spans: Floats, pilot: Pilot) -> Floats:
    """The spans. If many components of a part can cross, the search has missed the rest."""
    spans = spans.copy()
    for own in pilot.problem.layout.slices.values():
        crossing = spans[:, own][:, spans[0, own] > 0]
        if crossing.shape[1] > MANY:
            usual = np.median(crossing, axis=1, keepdims=True)
            spans[:, own] = np.where(spans[:, own] > 0, spans[:, own], usual)
    return spans


def with_unmet_escapes(law: Law, members: int, pilot: Pilot) -> Law:
    """For a sampled `evolve`. A share of up to 3 / n may be in a well where no member is."""
    problem = pilot.problem
    request = pilot.request
    is_long_run = request.verb == "evolve" and request.last_step > _JUMPING
    if not is_long_run or law.has({"diverged"}):
        return law
    with counted_apart():  # like compilation, it is no part of what buys precision
        wells = wells_of(law, pilot, beside=members * request.last_step)
    if wells.places is None:
        return law
    assert law.states is not None
    states = law.states[-1]
    # The variance within a well goes with the gain, which may have been larger than at the end.
    gains = problem.gains(np.linspace(0, request.last_step - 1, _GAINS, dtype=int))
    hotter = np.nan_to_num(gains.max(axis=0) / gains[-1], posinf=1e300).max()
    # A large model keeps few states, and among its components some would seem not to vary at all.
    variance = _VARIANCE_MARGIN * np.maximum(hotter * states.var(axis=0), wells.variance)
    # The sample itself shows a valley, a barrier within its bulk, and where many starts lead.
    unmet = UNMET / members
    height = 0.0 if wells.barrier is None else np.fmax.reduce(wells.barrier**2 / variance) / 2
    wells = wells._replace(
        ridge=wells.barrier if np.exp(-height * hotter) < unmet else None,
        tipped=wells.tipped if wells.tipped < unmet else 0.0,
    )
    shares = np.minimum(_escaped(states[0], variance, pilot, wells), unmet)
    if wells.barrier is not None:
        # Where a few members carry some variance, escapes are rare, whatever the barrier seemed.
        shares[np.isinf(law.errors.variance).any(axis=1)] = unmet
    if shares.max() < np.finfo(float).eps:
        return law
    with counted_apart():
        spans = wells.survey().spans
    return _spanning(law, pilot, _filled(spans, pilot), shares)
