"""Where a sparse chain ends up, and when. Its moves are probabilities a step, or rates."""

from typing import Any, NamedTuple

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.elimination import LONGEST, Elimination, Trapped
from masterflow._numerics.chains.structure import closed_classes, reachable


def _too_deep() -> UnsupportedError:
    return UnsupportedError(
        f"The state is trapped in a well for more than {LONGEST:.0e} steps, which is past the "
        "range of floating-point numbers.",
        "Raise the gain, or keep to one well with bounds.",
    )


def _eliminate(moves: Any, kept: Array, places: Array) -> Elimination:
    """With all states that are not ``kept`` as part of the sink."""
    return Elimination(moves[kept][:, kept], (moves @ (1.0 * ~kept))[kept], places[:, kept])


def limit_law(
    moves: Any, places: Array, start: Floats, likelihood: Floats
) -> tuple[Floats, Floats]:
    """The long-run share of the time in each state, and the expected time in each transient one.

    One root in each closed class is made absorbing. The mass that reaches it is the class's share,
    and the visits between two returns to it give the class's law. A root must not be absurdly rare,
    so the state of highest ``likelihood`` is tried first.
    """
    classes, label = closed_classes(moves, np.flatnonzero(start)), np.full(len(start), -1)
    label[np.concatenate(classes)] = np.repeat(range(len(classes)), [*map(len, classes)])
    roots = np.array([states[likelihood[states].argmax()] for states in classes])
    is_reached = reachable(moves, np.flatnonzero(start))
    for _ in range(12):
        kept, law, visits = is_reached.copy(), np.zeros(len(start)), np.zeros(len(start))
        kept[roots], law[roots] = False, 1.0
        try:
            elimination = _eliminate(moves, kept, places)
            law[kept] = elimination.visits((law @ moves)[kept])
            if (is_reached & (label < 0)).any():
                visits[kept] = elimination.visits((start * (label < 0))[kept])
            break
        except Trapped as trap:
            state = np.flatnonzero(kept)[trap.state]
            if label[state] < 0:
                raise _too_deep() from None
            roots[label[state]] = state
    else:
        raise _too_deep()
    visits *= label < 0
    closed = np.flatnonzero(label >= 0)
    shares, totals = (np.bincount(label[closed], x[closed]) for x in (start + visits @ moves, law))
    law[closed] = law[closed] / totals[label[closed]] * (shares / shares.sum())[label[closed]]
    return law, visits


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
    """The targets must have no moves."""
    is_reached = reachable(moves, np.flatnonzero(start))
    kept = is_reached & ~is_target & reachable(moves.T, np.flatnonzero(is_target))
    is_certain = not (is_reached & ~is_target & ~kept).any()
    visits, mean, variance = np.zeros(len(start)), np.inf, np.inf
    try:
        elimination = _eliminate(moves, kept, places)
        visits[kept] = elimination.visits(start[kept])
        if is_certain:  # E T^2 = sum of visits * (2 t - 1), scaled so that it does not overflow
            mean = float(visits.sum())
            later = (visits[kept] / (mean or 1.0)) @ elimination.times()
            variance = mean * max(float(2 * later - is_discrete - mean), 0.0)
    except Trapped:
        raise _too_deep() from None
    arrival = (start + visits @ moves) * is_target
    return Escape(arrival, visits, 1.0 if is_certain else min(arrival.sum(), 1.0), mean, variance)
