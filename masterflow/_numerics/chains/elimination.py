"""Solve the equations of an absorbing Markov chain without ever subtracting.

The matrix is ``diag(rate of leaving) - W``. Gaussian elimination forms each pivot as a difference,
and so loses as many digits as the answer has. Grassmann, Taksar and Heyman (1985) form it as the
sum of the remaining ways out. Then every number keeps its relative accuracy, in any order of
elimination. The order here is that of a nested dissection, with one dense matrix for each front
(Duff and Reid, 1983).
"""

from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.chains.dissection import Level, dissect

MAX_FILL = 250_000_000  # numbers in the factors: 2 GB
MAX_FRONT = 8_000  # states in one dense matrix: 0.5 GB
LONGEST = 1e280  # expected visits; beyond this the next product may overflow
_NUMBERS_AT_ONCE = 2**17  # in the dense matrices, so that they stay in the cache


@attrs.define
class Trapped(Exception):
    """The chain would stay near ``state`` for more steps than a double can count."""

    state: int


def _one_by_one(moves: Floats, exits: Floats) -> Floats:
    """Gauss and Jordan's elimination of ``[moves, exits, identity]``, with the stack last."""
    size = moves.shape[-1]
    spend(in_numpy(6 * size, len(moves) * size**2 / 3))
    table = np.zeros((size, 2 * size + 1, len(moves)))
    table[:, :size] = moves.transpose(1, 2, 0)
    table[:, size] = exits.T
    table[:, size + 1 :] = np.eye(size)[..., None]
    for k in range(size):
        active = table[:, k + 1 : size + k + 2]
        ways_out = np.add.reduce(active[k, : size - k])
        row = active[k] / np.maximum(ways_out, 1e-290)  # with none, the visits pass LONGEST
        active += table[:, k, None] * row
        active[k] = row
    return np.ascontiguousarray(table[:, size + 1 :].transpose(2, 0, 1))


def expected_visits(moves: Floats, exits: Floats) -> Floats:
    """The inverse matrices, for a stack of dense chains. The diagonal of ``moves`` is not read.

    The first half a of the states is eliminated, which leaves a chain on the other half b.
    """
    size = moves.shape[-1]
    if size <= (4 if len(moves) > 64 else 8 if len(moves) > 8 else 24):  # the quickest, by trial
        return _one_by_one(moves, exits)
    a = slice(size // 2)
    b = slice(size // 2, size)
    first = expected_visits(moves[:, a, a], exits[:, a] + moves[:, a, b].sum(axis=2))
    lands = first @ moves[:, a, b]
    enters = moves[:, b, a] @ first
    second = expected_visits(
        moves[:, b, b] + moves[:, b, a] @ lands, exits[:, b] + np.vecdot(enters, exits[:, None, a])
    )
    across = lands @ second
    return np.block([[first + across @ enters, across], [second @ enters, second]])


def _assembled(level: Level, fronts: slice, rates: Floats, passed_on: Floats) -> Floats:
    """The dense moves of some fronts: those that their children pass on, and their own links."""
    bounds = [fronts.start, fronts.stop]
    children = slice(*np.searchsorted(level.parents, bounds))
    width = level.width
    place = level.inherited[children]
    rows = (level.parents[children, None] - fronts.start) * width + place
    flat = (rows * width)[:, :, None] + place[:, None]
    moves = np.zeros((fronts.stop - fronts.start, width, width))
    np.add.at(moves.ravel(), flat.ravel(), passed_on[children].ravel())
    links = slice(*np.searchsorted(level.link_places[0], bounds))
    front, row, column = level.link_places[:, links]
    moves[front - fronts.start, row, column] += rates[level.links[links]]
    return moves


class Elimination:
    """The factors for sparse ``moves`` among states at ``places``, as (axis, state).

    ``exits`` is each state's rate into the sink, which every state must be able to reach.
    """

    def __init__(self, moves: Any, exits: Floats, places: Array) -> None:
        self.count = len(exits)
        links = scipy.sparse.hstack([moves, scipy.sparse.csr_array(exits[:, None])]).tocoo()
        is_move = links.row != links.col
        spend(in_numpy(100, links.nnz))
        rows, columns = np.array(links.coords, np.int64)[:, is_move]
        levels = dissect(rows, columns, places) if self.count else []
        fill = sum(x.pivots.size * (x.width + x.border.shape[1]) for x in levels)
        widest = max((x.width for x in levels), default=0)
        if fill > MAX_FILL or widest > MAX_FRONT:
            raise UnsupportedError(
                f"Solving for these {self.count:,} states needs {fill:,} numbers and a dense block "
                f"of {widest:,} states; the limits are {MAX_FILL:,} and {MAX_FRONT:,}.",
                "Use narrower bounds.",
            )
        for level in levels:  # before any work, so that none is wasted
            entries = len(level.pivots) * level.width**2
            spend(
                in_numpy(60, 0) + in_numpy(8, entries) + PRODUCT * entries * level.pivots.shape[1]
            )
        self._seconds_to_solve = in_numpy(20 * len(levels), 0) + in_numpy(1, fill)
        self._factors: list[tuple[Array, ...]] = []
        rates = links.data[is_move]
        passed_on = np.zeros((0, 0, 0))
        for level in levels:
            passed_on = self._eliminate(level, rates, passed_on)

    @np.errstate(all="ignore")
    def _eliminate(self, level: Level, rates: Floats, passed_on: Floats) -> Floats:
        """Eliminate the pivots, and return the new moves among each front's border."""
        fronts, p = level.pivots.shape
        b = level.border.shape[1]
        visits = np.empty((fronts, p, p))  # to the pivots, before the chain is in the border
        lands = np.empty((fronts, p, b))  # where in the border it then is
        enters = np.empty((fronts, b, p))  # the moves from the border to the pivots
        among = np.empty((fronts, b, b))
        for own in pieces(fronts, _NUMBERS_AT_ONCE // max(p + b, 1) ** 2):
            moves = _assembled(level, own, rates, passed_on)
            is_padding = level.pivots[own] > self.count
            exits = moves[:, :p, p:].sum(axis=2) + is_padding
            visits[own] = expected_visits(moves[:, :p, :p], exits)
            returns = visits[own].diagonal(0, 1, 2)
            if not returns.max(initial=0) < LONGEST:
                worst = np.nan_to_num(returns[~is_padding]).argmax()
                raise Trapped(level.pivots[own][~is_padding][worst])
            lands[own] = visits[own] @ moves[:, :p, p:]
            enters[own] = moves[:, p:, :p]
            among[own] = moves[:, p:, p:] + enters[own] @ lands[own]
        self._factors.append((level.pivots, level.border, visits, lands, enters))
        return among

    @np.errstate(all="ignore")
    def visits(self, start: Floats) -> Floats:
        """The expected time in each state, from the mass ``start``."""
        spend(self._seconds_to_solve)
        mass = np.append(start, [0.0, 0.0])  # with the sink and the padding
        for pivots, border, _, lands, _ in self._factors:
            np.add.at(mass, border.ravel(), (mass[pivots][:, None] @ lands).ravel())
        mass[-2:] = 0.0
        for pivots, border, visits, _, enters in reversed(self._factors):
            mass[pivots] = ((mass[pivots][:, None] + mass[border][:, None] @ enters) @ visits)[:, 0]
        mass = mass[:-2]
        if not np.isfinite(mass).all():
            raise Trapped(int(np.nan_to_num(mass, nan=LONGEST).argmax()))
        return mass
