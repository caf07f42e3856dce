"""Zeros of a mean field: one that is near a guess, and the one that the flow reaches."""

import numpy as np
import scipy

from masterflow._dynamics.choices import chooses_otherwise, has_choices, tie
from masterflow._dynamics.flow import BlowUp, flow
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import ConvergenceError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats

ROUNDING = 1e-13  # of a drift or a slope, as a share of the terms in it: some hundreds of ulps
_FOR_EVER = 1e100  # a time of the flow

# The others were found by trial.
_SMALL = 1e-6  # a share of a drift, a state or a rate that counts as none
_MOST_NEWTON_STEPS = 100
_MOST_EVALUATIONS = 200  # of the drift, in one search
_ROOT_RTOL = 1e-5  # the largest step of Newton's that may be left at a root
_ROOT_ATOL = 1e-8
_FAR = 5  # times the size of the guess, past which a root may be mere underflow
_MOST_SOLVER_STEPS = 30_000
_DOUBLINGS = 16  # of the time, over which a steady move in log t means that there is no end
_STEADY = 0.3  # the range of those moves, as a share of the least
_LEAST_STRIDE = 0.1  # across jumps, in the time of the fastest relaxation
_MOST_STRIDES = 4_000
_HOPS = 200  # strides, after which a state is held if it has come only
_HELD = 0.02  # this share of their length


def _newton(field: MeanField, state: Floats) -> tuple[Floats, bool]:
    """Newton's step towards f = 0 within the walls, and whether it would cancel all of f."""
    drift = field.drift(state)
    state = field.clip(state)
    step = np.zeros(len(state))
    if not drift.any():
        return step, True
    free = ~field.problem.touches(state).any(axis=0) | (drift != 0)
    drift = drift[free]
    jacobian = field.slope_beside(state)[np.ix_(free, free)]
    if not (np.isfinite(jacobian).all() and np.isfinite(drift).all()):
        return step, False
    # Rows and columns are scaled, so that only a truly singular direction is dropped.
    units = field.units(state)[free]
    scaled = jacobian * units
    rows = np.where(scaled.any(axis=1), abs(scaled).max(axis=1), 1.0)
    step[free] = units * np.linalg.lstsq(scaled / rows[:, None], -drift / rows, ROUNDING)[0]
    terms = field.mean(state, absolute=True)[free] + abs(jacobian) @ abs(state[free])
    left = abs(drift + jacobian @ step[free])
    return step, bool(np.all(left <= _SMALL * abs(drift) + ROUNDING * terms))


def polish(field: MeanField, state: Floats) -> Floats:
    """Take Newton's steps while they shrink. Near a flat point that takes many."""
    units = field.units(state)
    previous = np.inf
    for _ in range(_MOST_NEWTON_STEPS):
        step = _newton(field, state)[0]
        size = abs(step / units).max()
        if not 0 < size < previous:
            break
        state = field.clip(state + step)
        previous = size
    return field.clip(state)


@np.errstate(all="ignore")
def root_near(field: MeanField, guess: Floats) -> Floats | None:
    """A fixed point, stable or not, that Levenberg and Marquardt's method finds from a guess."""
    point = field.clip(guess)
    if not np.isfinite(field.drift(point)).all():
        return None
    units = field.units(point)
    found = scipy.optimize.root(  # type: ignore[call-overload]
        lambda x: field.drift(x) / units,
        point,
        jac=lambda x: field.slope_beside(x) / units[:, None],
        method="lm",
        options={"maxiter": _MOST_EVALUATIONS},
    )
    point = polish(field, found.x)
    rounding = ROUNDING / 10 * (abs(field.slope_beside(point)) * field.length(point)).max(axis=1)
    if rounding.any() and (abs(field.drift(point)) <= rounding).all():
        return point
    if not _is_near_root(field, point, _ROOT_RTOL, _ROOT_ATOL):
        return None
    # Far out on a tail the drift is 0 only by underflow.
    has_underflowed = not (field.mean(point, absolute=True).any() or field.jacobian(point).any())
    return None if has_underflowed and abs(point).max() > _FAR * (1 + abs(guess).max()) else point


def _is_near_root(field: MeanField, state: Floats, rtol: float, atol: float) -> bool:
    """Whether a step of Newton's within these tolerances would cancel the drift."""
    step, cancels = _newton(field, state)
    return cancels and bool(np.all(abs(step) <= rtol * field.length(state) + field.absolute(atol)))


def _is_leaving(field: MeanField, state: Floats, speeds: Floats) -> bool:
    """Whether the offset from the nearby fixed point has a part that grows, beyond rounding."""
    free = ~field.problem.touches(state).any(axis=0)
    units = field.units(state)
    rates = ((speeds / units)[:, None] * field.slope_beside(state) * units)[np.ix_(free, free)]
    if not rates.any() or not np.isfinite(rates).all():
        return False
    least = _SMALL * abs(rates).max()
    _, basis, count = scipy.linalg.schur(rates.T, sort=lambda real, _: real > least)
    growing = basis[:, :count].T / units[free]  # spans the left eigenvectors that grow
    rounding = 10 * ROUNDING * abs(growing) @ abs(state[free])
    return bool(np.any(abs(growing @ _newton(field, state)[0][free]) > rounding))


def rest(
    field: MeanField, start: Floats, speeds: Floats, rtol: float = 1e-8, atol: float = 1e-10
) -> Floats:
    """The fixed point that the flow ``speeds * f`` reaches from ``start``."""
    follow = _stride_to_rest if has_choices(field.problem) else _flow_to_rest
    point = follow(field, start, speeds, rtol, atol)
    if field.refine(point[None]):
        point = follow(field, start, speeds, rtol, atol)
    return point


@np.errstate(all="ignore")
def _stride_to_rest(
    field: MeanField, start: Floats, speeds: Floats, rtol: float, atol: float
) -> Floats:
    """For a drift that jumps. A solver would creep along each tie, so implicit steps cross them.

    They grow into Newton's steps, but shrink where the drift turns back. At a tie that holds the
    state, they hop to and fro.
    """
    path = [field.clip(start)]
    stride = _LEAST_STRIDE
    fastest = 0.0
    step = 0 * start
    for count in range(_MOST_STRIDES):
        state = path[-1]
        if not count % 10 and _is_near_root(field, state, _SMALL, 100 * atol):
            return polish(field, state)
        hops = np.diff(path[-_HOPS:], axis=0)
        is_held = count > _HOPS and abs(hops.sum(axis=0)).max() < _HELD * abs(hops).sum(0).max()
        if is_held and chooses_otherwise(field.problem, state, path[-_HOPS:] - state).any():
            raise tie(np.mean(path[-_HOPS:], axis=0))
        rates = speeds[:, None] * np.nan_to_num(field.slope_beside(state))
        drift = speeds * field.drift(state)
        stride = max(stride * (1.1 if drift @ step >= 0 else 0.25), _LEAST_STRIDE)
        fastest = max(fastest, abs(rates).max()) or abs(drift).max() / field.scale
        growth = 2 * np.linalg.eigvals(rates).real.max()  # a longer stride would climb a hill
        damping = max(fastest / stride, growth, ROUNDING * fastest)
        step = np.linalg.solve(damping * np.eye(len(state)) - rates, drift)
        if not np.isfinite(step).all():
            break
        path.append(field.clip(state + step))
    raise ConvergenceError(
        f"The mean flow from {brief(start)} reaches no fixed point (last seen at "
        f"{brief(path[-1])}). Use evolve to follow it."
    )


@np.errstate(all="ignore")
def _end_of_power_law(
    field: MeanField, state: Floats, times: list[float], moves: list[float]
) -> Floats | None:
    """The flat point that the flow nears as ``t**-q``, long before it has got there."""
    if len(moves) <= _DOUBLINGS:
        return None
    q = -np.diff(np.log(moves[-_DOUBLINGS // 2 :])) / np.diff(np.log(times[-_DOUBLINGS // 2 :]))
    if not (q.min() > _STEADY / 4 and q.max() < 1.2 and np.ptp(q) < _STEADY * q.min()):
        return None
    point = polish(field, state)
    remaining = moves[-1] / q[-1]
    return point if remaining / 2 < abs(point - state).max() < 2 * remaining else None


def _flow_to_rest(
    field: MeanField, start: Floats, speeds: Floats, rtol: float, atol: float
) -> Floats:
    """Follow the flow, and look for a root nearby whenever the time has doubled."""
    if not field.drift(start).any():
        return field.clip(start)
    solvers = flow(field, start, lambda _: speeds / speeds.max(), _FOR_EVER, rtol, atol)
    state = start
    next_look = 0.0
    times = []
    moves = []  # per unit of log t
    fate = "drifts away for ever"
    try:
        for count, solver in enumerate(solvers):
            if count > _MOST_SOLVER_STEPS:
                fate = "keeps moving, as on a limit cycle or along a discontinuity"
                break
            if solver.t < next_look:
                continue
            elapsed = np.log(2 * solver.t / (next_look or solver.t))
            moves.append(abs(solver.y - state).max() / elapsed)
            times.append(solver.t)
            next_look = 2 * solver.t
            state = solver.y.copy()
            recent = moves[-_DOUBLINGS:]
            # Beside a flat point, Newton's step is rounding over nearly 0.
            is_still = abs(field.drift(state)) <= ROUNDING * field.mean(state, absolute=True)
            if _is_near_root(field, state, _SMALL, 100 * atol) or (count and is_still.all()):
                if not _is_leaving(field, state, speeds):
                    return polish(field, state)
            elif (flat := _end_of_power_law(field, state, times, moves)) is not None:
                return flat
            elif len(moves) > _DOUBLINGS and np.ptp(recent) < _STEADY * min(recent):
                break  # growth like log t, as on separable data, which only rounding would stop
    except BlowUp:
        fate = "blows up"
    raise ConvergenceError(
        f"The mean flow from {brief(start)} reaches no fixed point: it {fate} (last seen at "
        f"{brief(state)}). Use evolve to follow it."
    )
