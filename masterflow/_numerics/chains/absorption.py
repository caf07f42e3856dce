"""Where a sparse chain ends up, and when. Its moves are probabilities a step, or rates.

All of it follows from the fundamental matrix ``N = (I - W)**-1`` of the moves W among the states
that are not absorbing (Kemeny and Snell, 1960). From the law p, ``p N`` is the expected time in
each state.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.elimination import LONGEST, Elimination, Trapped
from masterflow._numerics.chains.structure import closed_classes, reachable

_MOST_ROOTS = 12  # tries at a state that is not too rare; by trial
_TOO_DEEP = (
    f"The state is trapped in a well for more than {LONGEST:.0e} steps, which is past the range of "
    "floating-point numbers.",
    "Raise the gain, or keep to one well with bounds.",
)


def stopped(moves: Any, is_stopped: Array) -> Any:
    """Without the moves that leave these states."""
    return scipy.sparse.diags_array(1.0 * ~is_stopped, format="csr") @ moves


def _eliminated(moves: Any, kept: Array, places: Array) -> Elimination:
    """With all states that are not ``kept`` as absorbing ones."""
    return Elimination(moves[kept][:, kept], (moves @ ~kept)[kept], places[:, kept])


def limit_law(
    moves: Any, places: Array, start: Floats, likelihood: Floats
) -> tuple[Floats, Floats]:
    """The long-run share of the time in each state, and the expected time in each transient one.

    One state of each closed class, its root, is made absorbing. The mass that enters the class is
    its share, and the visits between two returns to the root are in proportion to its law. A root
    must not be absurdly rare, so the state of highest ``likelihood`` is tried first.
    """
    classes = closed_classes(moves, np.flatnonzero(start))
    roots = [states[likelihood[states].argmax()] for states in classes]
    label = np.full(len(start), -1)
    for k, states in enumerate(classes):
        label[states] = k
    is_closed = label >= 0
    is_reached = reachable(moves, np.flatnonzero(start))
    for _ in range(_MOST_ROOTS):
        law = np.bincount(roots, minlength=len(start)).astype(float)
        kept = is_reached & (law == 0)
        visits = np.zeros(len(start))
        try:
            elimination = _eliminated(moves, kept, places)
            law[kept] = elimination.visits((law @ moves)[kept])
            if start[~is_closed].any():
                visits[kept] = elimination.visits((start * ~is_closed)[kept])
        except Trapped as trap:
            state = np.flatnonzero(kept)[trap.state]
            if not is_closed[state]:
                break
            roots[label[state]] = state
            continue
        visits[is_closed] = 0.0
        own = label[is_closed]
        shares = np.bincount(own, (start + visits @ moves)[is_closed])
        law[is_closed] /= np.bincount(own, law[is_closed])[own]
        law[is_closed] *= shares[own] / shares.sum()
        return law, visits
    raise UnsupportedError(*_TOO_DEEP)


class Escape(NamedTuple):
    """The first arrival at a set of states. The time's moments are inf if it may never come."""

    arrival: Floats  # the probability of arriving first at each state
    visits: Floats  # the expected time in each state from which it can still come
    probability: float
    mean: float
    variance: float


def escape(
    moves: Any, places: Array, start: Floats, is_target: Array, *, is_discrete: bool = True
) -> Escape:
    """``E T = p N 1`` and ``E T**2 = 2 p N N 1``, less ``E T`` if time is discrete.

    The targets must have no moves.
    """
    is_inside = reachable(moves, np.flatnonzero(start)) & ~is_target
    kept = is_inside & reachable(moves.T, np.flatnonzero(is_target))
    visits = np.zeros(len(start))
    try:
        elimination = _eliminated(moves, kept, places)
        visits[kept] = elimination.visits(start[kept])
        arrival = (start + visits @ moves) * is_target
        if (is_inside != kept).any():
            return Escape(arrival, visits, min(arrival.sum(), 1.0), np.inf, np.inf)
        mean = float(visits.sum())
        remaining = elimination.visits(visits[kept] / (mean or 1.0)).sum()  # or it could overflow
    except Trapped:
        raise UnsupportedError(*_TOO_DEEP) from None
    tick = 1 if is_discrete else 0
    variance = mean * max(float(2 * remaining - tick - mean), 0.0)
    return Escape(arrival, visits, 1.0, mean, variance)
