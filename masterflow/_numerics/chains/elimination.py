"""Solve the equations of an absorbing Markov chain without ever subtracting.

The matrix is ``diag(rate of leaving) - W``. Gaussian elimination forms each pivot as a difference,
and so loses as many digits as the answer has. Grassmann, Taksar and Heyman form it as the sum of
the remaining ways out, and every number keeps its relative accuracy, in any order of elimination.
"""

import itertools
from typing import Any

import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.chains.dissection import Level, dissect

MAX_FILL = 250_000_000  # numbers in the factors
MAX_FRONT = 8_000
LONGEST = 1e280  # expected visits; beyond this the next product may overflow
_NUMBERS_AT_ONCE = 2**17


class Trapped(Exception):
    """The chain would stay near ``state`` for more steps than a double can count."""

    def __init__(self, state: int) -> None:
        self.state = state


def _one_by_one(moves: Floats, exits: Floats) -> Floats:
    """Gauss and Jordan's elimination of ``[moves, exits, identity]``, with the stack last."""
    size = moves.shape[-1]
    spend(in_numpy(6 * size, len(moves) * size**2 / 3))
    table = np.zeros((size, 2 * size + 1, len(moves)))
    table[:, :size], table[:, size] = moves.transpose(1, 2, 0), exits.T
    table[:, size + 1 :] = np.eye(size)[..., None]
    for k in range(size):
        active = table[:, k + 1 : size + k + 2]
        row = active[k] / np.maximum(np.add.reduce(active[k, : size - k]), 1e-290)
        active += table[:, k, None] * row
        active[k] = row
    return np.ascontiguousarray(table[:, size + 1 :].transpose(2, 0, 1))


def expected_visits(moves: Floats, exits: Floats) -> Floats:
    """The inverse matrices, for a stack of dense chains. The diagonal of ``moves`` is not read."""
    size = moves.shape[-1]
    if size <= (4 if len(moves) > 64 else 8 if len(moves) > 8 else 24):
        return _one_by_one(moves, exits)
    a, b = slice(size // 2), slice(size // 2, size)
    first = expected_visits(moves[:, a, a], exits[:, a] + moves[:, a, b].sum(axis=2))
    lands, enters = first @ moves[:, a, b], moves[:, b, a] @ first
    visits = np.empty(moves.shape)
    visits[:, b, b] = second = expected_visits(
        moves[:, b, b] + moves[:, b, a] @ lands, exits[:, b] + np.vecdot(enters, exits[:, None, a])
    )
    visits[:, a, b], visits[:, b, a] = lands @ second, second @ enters
    visits[:, a, a] = first + visits[:, a, b] @ enters
    return visits


def _cost(level: Level) -> float:
    """Of assembling and eliminating its fronts."""
    fronts, pivots = map(int, level.pivots.shape)
    entries = fronts * level.width**2
    return in_numpy(60, 0) + in_numpy(8, entries) + PRODUCT * entries * pivots


class Elimination:
    """The factors for sparse ``moves`` among states at ``places``, as (axis, state).

    ``exits`` is each state's rate into the sink, which every state must be able to reach.
    """

    def __init__(self, moves: Any, exits: Floats, places: Array) -> None:
        links, self.count = scipy.sparse.coo_array(moves), len(exits)
        is_move, leaving = links.row != links.col, np.flatnonzero(exits)
        rows = np.concatenate([links.row[is_move], leaving], dtype=np.int64)
        columns = np.concatenate([links.col[is_move], np.full(len(leaving), self.count)])
        rates = np.concatenate([links.data[is_move], exits[leaving]])
        spend(in_numpy(100, len(rows)))
        levels = dissect(rows, columns, places) if self.count else []
        fill = sum(x.pivots.size * (x.width + x.border.shape[1]) for x in levels)
        widest = max((x.width for x in levels), default=0)
        if fill > MAX_FILL or widest > MAX_FRONT:
            raise UnsupportedError(
                f"Solving for these {self.count:,} states needs {fill:,} numbers and a dense block "
                f"of {widest:,} states; the limits are {MAX_FILL:,} and {MAX_FRONT:,}.",
                "Use narrower bounds.",
            )
        self._solving = in_numpy(20 * len(levels), 0) + in_numpy(1, fill)
        spend(sum(_cost(x) for x in levels))
        self._factors: list[tuple[Array, ...]] = []
        passed_on = np.zeros((0, 0, 0))
        with np.errstate(all="ignore"):
            for level in levels:
                passed_on = self._eliminate(level, rates[level.links], passed_on)

    def _eliminate(self, level: Level, rates: Floats, passed_on: Floats) -> Floats:
        """Eliminate the pivots, and return the new moves among each front's border."""
        (fronts, p), width = level.pivots.shape, level.width
        sides = itertools.product((p, width - p), repeat=2)
        visits, lands, enters, among = (np.empty((fronts, *shape)) for shape in sides)
        for own in pieces(fronts, _NUMBERS_AT_ONCE // max(width, 1) ** 2):
            children = slice(*np.searchsorted(level.parents, [own.start, own.stop]))
            links = slice(*np.searchsorted(level.link_places[0], [own.start, own.stop]))
            place, parent = level.inherited[children], level.parents[children, None] - own.start
            flat = ((parent * width + place) * width)[:, :, None] + place[:, None]
            shape = own.stop - own.start, width, width
            dense: Array = np.bincount(flat.ravel(), passed_on[children].ravel(), np.prod(shape))
            dense = dense.astype(float, copy=False).reshape(shape)
            front, row, column = level.link_places[:, links]
            dense[front - own.start, row, column] += rates[links]
            exits = dense[:, :p, p:].sum(axis=2) + (level.pivots[own] > self.count)
            visits[own] = expected_visits(dense[:, :p, :p], exits)
            if not (returns := visits[own].diagonal(0, 1, 2)).max(initial=0) < LONGEST:
                returns = np.nan_to_num(returns) * (level.pivots[own] < self.count)
                raise Trapped(min(int(level.pivots[own].flat[returns.argmax()]), self.count - 1))
            lands[own], enters[own] = visits[own] @ dense[:, :p, p:], dense[:, p:, :p]
            among[own] = dense[:, p:, p:] + enters[own] @ lands[own]
        self._factors.append((level.pivots, level.border, visits, lands, enters))
        return among

    def _finite(self, values: Floats) -> Floats:
        if not np.isfinite(values := values[: self.count]).all():
            raise Trapped(int(np.nan_to_num(values, nan=LONGEST).argmax()))
        return values

    @np.errstate(all="ignore")
    def visits(self, start: Floats) -> Floats:
        """The expected time in each state, from the mass ``start``."""
        spend(self._solving)
        mass = np.append(start, [0.0, 0.0])
        for pivots, border, _, lands, _ in self._factors:
            np.add.at(mass, border.ravel(), (mass[pivots][:, None] @ lands).ravel())
        mass[-2:] = 0.0
        for pivots, border, visits, _, enters in reversed(self._factors):
            mass[pivots] = ((mass[pivots][:, None] + mass[border][:, None] @ enters) @ visits)[:, 0]
        return self._finite(mass)

    @np.errstate(all="ignore")
    def times(self) -> Floats:
        """The expected time until absorption, from each state."""
        time = np.append(np.ones(self.count), [0.0, 0.0])
        for pivots, border, visits, _, enters in self._factors:
            time[pivots] = (visits @ time[pivots][..., None])[..., 0]
            np.add.at(time, border.ravel(), (enters @ time[pivots][..., None]).ravel())
        for pivots, border, _, lands, _ in reversed(self._factors):
            time[pivots] += (lands @ time[border][..., None])[..., 0]
        return self._finite(time)
