"""The mean path ``s <- s + gain * E Q(s)``, in discrete time."""

from collections.abc import Iterator

import numpy as np

from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.paths import along, recur
from masterflow._problem import followed

_PLAIN_STEPS = 64
_MOST_COMPONENTS = 8  # with more, Newton's Jacobians cost more than they save
_BENT = (
    1e-3  # the share of a drift that may be nonlinear in one stride; a tenth of it stays as error
)
_RELAXATIONS = 2.0  # in one window, so that a decaying path keeps its relative accuracy


def mean_path(
    model: Linearisation, start: Floats, last: int, chunk: int
) -> Iterator[tuple[int, Floats, Floats]]:
    """Pieces of the path: the first step, the gains, and the states, which have one row more.

    It stops after a piece that ends in inf or NaN.
    """
    problem, state = model.problem, start
    chunk = 2 ** (min(max(chunk, 1), 2**15).bit_length() - 1)
    advance, length = _advance, 2**15 if problem.size <= _MOST_COMPONENTS else chunk
    if has_history(problem) or problem.tolerance:
        advance, length = _in_strides, min(2**22 // problem.size**2 + 1, 2**15)
    for piece in followed(last, length, "mean path"):
        gains = problem.gains(np.arange(piece.start, piece.stop))[:, problem.layout.owners]
        with np.errstate(all="ignore"):
            path = np.vstack([state, advance(model, state, gains)])
        for own in pieces(len(gains), chunk):
            yield piece.start + own.start, gains[own], path[own.start : own.stop + 1]
        if not np.isfinite(state := path[-1]).all():
            return


def _in_strides(model: Linearisation, state: Floats, gains: Floats) -> Floats:
    """As `_advance`, where each average is dear: in strides along which the drift is nearly linear.

    What is not linear at the far end of a stride is taken to grow as the square of the distance.
    """
    path, done, length = np.full(gains.shape, np.nan), 0, len(gains)
    floor = _BENT * model.first.mean(state[None], absolute=True)[0]
    while done < len(gains) and np.isfinite(state).all():
        drift, jacobian = model.first.mean(state[None])[0], model.field.slope_beside(state)
        while True:
            own = gains[done : done + length]
            maps = np.eye(len(state)) + own[:, :, None] * np.nan_to_num(jacobian)
            moves = recur(maps, 0 * state, own * drift)
            if len(own) == 1:
                share = 0.0
                break
            reach = (abs(moves[:-1]) / (abs(moves).max(axis=0) + 1e-300)).max(axis=1) ** 2
            far = moves[reach.argmax()]
            # Halfway too: where the line comes to rest, a drift that has died out agrees with it.
            ends = np.array([far, far / 2])
            bend, midway = model.first.mean(state + ends) - drift - ends @ jacobian.T
            allowed = _BENT * (abs(drift) + abs(jacobian) @ abs(far) + floor) + 1e-300
            if (share := np.nan_to_num(np.abs([bend, midway]) / allowed, nan=1e4).max()) <= 1:
                weights = np.append(0, reach / (reach.max() or 1))
                moves += recur(maps, 0 * state, own * bend * weights[:, None])
                break
            length = max(int(len(own) * max(0.7 / np.sqrt(share), 0.1)), 1)
        path[done : done + len(own)] = state + moves
        done += len(own)
        state, length = path[done - 1], int(len(own) * min(0.8 / np.sqrt(share + 1e-9), 4))
        length = max(length, 1)
    return path


def _advance(model: Linearisation, state: Floats, gains: Floats) -> Floats:
    """The states after each of these steps."""
    if not np.isfinite(state).all():
        return np.full(gains.shape, np.nan)
    if len(gains) <= _PLAIN_STEPS or len(state) > _MOST_COMPONENTS:
        path = [state]
        for gain in gains:
            path.append(path[-1] + gain * model.first.mean(path[-1][None])[0])
        return np.array(path[1:])
    if (solved := _newton(model, state, gains)) is not None:
        return solved
    half = 2 ** ((len(gains) - 1).bit_length() - 1)
    early = _advance(model, state, gains[:half])
    return np.vstack([early, _advance(model, early[-1], gains[half:])])


def _newton(model: Linearisation, state: Floats, gains: Floats) -> Floats | None:
    """All these steps at once, by Newton's method on the whole window; None if it is too long."""
    d = len(state)

    def linear(points: Floats) -> Floats:
        return np.hstack([model.first.mean(points), model.jacobian(points).reshape(-1, d * d)])

    drift, jacobian = np.split(linear(state[None])[0], [d])
    jacobian = jacobian.reshape(d, d)
    noise = 1e-14 * (model.first.mean(state[None], absolute=True)[0] + abs(jacobian) @ abs(state))
    step = np.eye(d) + gains.max(axis=0)[:, None] * jacobian
    if not np.isfinite(step).all():
        return None
    is_resting = np.all(abs(drift) <= noise + 1e-300) and abs(np.linalg.eigvals(step)).max() <= 1
    if is_resting or not drift.any():
        return np.tile(state, (len(gains), 1))
    if not (gains.sum(axis=0) * abs(jacobian).sum(axis=1)).max() <= _RELAXATIONS:
        return None
    path, previous = np.tile(state, (len(gains) + 1, 1)), np.inf
    for _ in range(8):
        values = along(path[:-1], linear, noise.min())
        maps = np.eye(d) + gains[:, :, None] * values[:, d:].reshape(-1, d, d)
        change = recur(maps, np.zeros(d), gains * values[:, :d] - np.diff(path, axis=0))
        path[1:] += change
        size = abs(change).max(axis=0)
        allowed = 1e-9 * np.ptp(path, axis=0) + 1e-15 * abs(state) + noise * gains.sum(axis=0)
        if np.all(size <= allowed):
            return path[1:]
        if not size.max() < previous / 2:
            break
        previous = size.max()
    return None
