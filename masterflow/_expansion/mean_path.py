"""The mean path ``s <- s + gain * E Q(s)``, in discrete time.

A Python call for each step would be slow. So Newton's method solves a window of steps at once, to
rounding. Where averages are dear and a small error is allowed, the path goes in strides instead.
"""

from collections.abc import Iterator

import numpy as np

from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expansion.next_term import TINY
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._numerics.paths import along, recur
from masterflow._problem import Problem, followed

# These were found by trial.
MOST_STEPS_AT_ONCE = 2**15
_MOST_NUMBERS = 2**22  # in the maps of one stride
_PLAIN_STEPS = 64  # so few are quicker one by one
_MOST_COMPONENTS = 8  # with more, Newton's Jacobians cost more than they save
_NEWTON_STEPS = 8
_RELAXATIONS = 2.0  # in one window, so that a decaying path keeps its relative accuracy
_HISTORY_TOLERANCE = 1e-3  # as `Problem.tolerance`, for averages over a record


def gains_along(problem: Problem, steps: Integers) -> Floats:
    """Of the step that leaves each of these, as (step, component). The last has the one before."""
    return problem.gains(np.minimum(steps, max(steps[-1] - 1, 0)))[:, problem.layout.owners]


def mean_path(
    model: Linearisation, start: Floats, last: int, chunk: int
) -> Iterator[tuple[int, Floats, Floats]]:
    """Pieces of the path: the first step, the gains, and the states, which have one row more.

    A piece has at most ``chunk`` steps. The path stops after a window that ends in inf or NaN.
    """
    problem = model.problem
    tolerance = problem.tolerance or (_HISTORY_TOLERANCE if has_history(problem) else 0.0)
    chunk = 2 ** (min(max(chunk, 1), MOST_STEPS_AT_ONCE).bit_length() - 1)
    if tolerance:
        length = min(_MOST_NUMBERS // problem.size**2 + 1, MOST_STEPS_AT_ONCE)
    else:
        length = MOST_STEPS_AT_ONCE if problem.size <= _MOST_COMPONENTS else chunk
    state = start
    for window in followed(last, length, "mean path"):
        gains = problem.gains(np.arange(window.start, window.stop))[:, problem.layout.owners]
        if tolerance:
            path = np.vstack([state, _in_strides(model, state, gains, tolerance)])
        else:
            path = np.vstack([state, _advance(model, state, gains)])
        for piece in pieces(len(gains), chunk):
            yield window.start + piece.start, gains[piece], path[piece.start : piece.stop + 1]
        state = path[-1]
        if not np.isfinite(state).all():
            return


@np.errstate(all="ignore")
def _in_strides(model: Linearisation, state: Floats, gains: Floats, tolerance: float) -> Floats:
    """As `_advance`, in strides along which the drift is linear but for the share ``tolerance``.

    What is not linear at the far end of a stride is taken to grow as the square of the distance,
    and is added. About a tenth of it stays as error. The length is controlled as by an ODE solver.
    """
    path = np.full(gains.shape, np.nan)
    floor = tolerance * model.first.mean(state[None], absolute=True)[0]
    done = 0
    length = len(gains)
    while done < len(gains) and np.isfinite(state).all():
        drift = model.first.mean(state[None])[0]
        jacobian = model.field.slope_beside(state)
        while True:
            stride = gains[done : done + length]
            maps = np.eye(len(state)) + stride[:, :, None] * np.nan_to_num(jacobian)
            moves = recur(maps, 0 * state, stride * drift)
            if len(stride) == 1:
                error = 0.0
                break
            reach = (abs(moves[:-1]) / (abs(moves).max(axis=0) + TINY)).max(axis=1) ** 2
            far = moves[reach.argmax()]
            # Halfway too: where the line comes to rest, a drift that has died out agrees with it.
            ends = np.array([far, far / 2])
            bends = model.first.mean(state + ends) - drift - ends @ jacobian.T
            allowed = tolerance * (abs(drift) + abs(jacobian) @ abs(far) + floor) + TINY
            error = np.nan_to_num(abs(bends) / allowed, nan=1e4).max()
            if error <= 1:
                weights = np.append(0, reach / (reach.max() or 1))
                moves += recur(maps, 0 * state, stride * bends[0] * weights[:, None])
                break
            length = max(int(len(stride) * max(0.7 / np.sqrt(error), 0.1)), 1)
        path[done : done + len(stride)] = state + moves
        done += len(stride)
        state = path[done - 1]
        length = max(int(len(stride) * min(0.8 / np.sqrt(error + TINY), 4)), 1)
    return path


@np.errstate(all="ignore")
def _advance(model: Linearisation, state: Floats, gains: Floats) -> Floats:
    """The states after each of these steps. A window that is too long is halved."""
    if not np.isfinite(state).all():
        return np.full(gains.shape, np.nan)
    if len(gains) <= _PLAIN_STEPS or len(state) > _MOST_COMPONENTS:
        path = []
        for gain in gains:
            state = state + gain * model.first.mean(state[None])[0]
            path.append(state)
        return np.array(path)
    solved = _newton(model, state, gains)
    if solved is not None:
        return solved
    half = 2 ** ((len(gains) - 1).bit_length() - 1)
    early = _advance(model, state, gains[:half])
    return np.vstack([early, _advance(model, early[-1], gains[half:])])


def _newton(model: Linearisation, state: Floats, gains: Floats) -> Floats | None:
    """All these steps at once, by Newton's method on the whole window; None if it is too long.

    The change c of a trial path s obeys the linear recursion
    ``c(n + 1) = (I + gain * J) c(n) + gain * E Q(s(n)) - (s(n + 1) - s(n))``.
    """
    d = len(state)

    def drift_and_slope(points: Floats) -> Floats:
        return np.hstack([model.first.mean(points), model.jacobian(points).reshape(-1, d * d)])

    drift = model.first.mean(state[None])[0]
    jacobian = model.jacobian(state[None])[0]
    largest = model.first.mean(state[None], absolute=True)[0] + abs(jacobian) @ abs(state)
    rounding = 1e-14 * largest  # of the drift
    step = np.eye(d) + gains.max(axis=0)[:, None] * jacobian
    if not np.isfinite(step).all():
        return None
    path = np.tile(state, (len(gains) + 1, 1))
    is_resting = np.all(abs(drift) <= rounding + TINY) and abs(np.linalg.eigvals(step)).max() <= 1
    if is_resting or not drift.any():
        return path[1:]
    times = gains.sum(axis=0)
    if not (times * abs(jacobian).sum(axis=1)).max() <= _RELAXATIONS:
        return None
    previous = np.inf
    for _ in range(_NEWTON_STEPS):
        drifts, slopes = np.hsplit(along(path[:-1], drift_and_slope, rounding.min()), [d])
        maps = np.eye(d) + gains[:, :, None] * slopes.reshape(-1, d, d)
        change = recur(maps, np.zeros(d), gains * drifts - np.diff(path, axis=0))
        path[1:] += change
        size = abs(change).max(axis=0)
        # After a change of 1e-9 of the distance covered, the next would be its square.
        if np.all(size <= 1e-9 * np.ptp(path, axis=0) + 1e-15 * abs(state) + rounding * times):
            return path[1:]
        if not size.max() < previous / 2:
            break
        previous = size.max()
    return None
