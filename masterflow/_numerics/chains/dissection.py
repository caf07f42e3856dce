"""Nested dissection: an order of elimination that keeps a lattice's matrix sparse.

Space is halved again and again. The states that link two halves form a *front*, which is eliminated
after both. All fronts of one depth are independent, so they are held as the rows of one array.
"""

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Integers, padded, ranks

_LEAF = 40  # states


@attrs.frozen(eq=False)
class Level:
    """The fronts of one depth. Rows are padded with the number after the last state."""

    pivots: Integers  # (front, place): the states that are eliminated here
    border: Integers  # (front, place): the later states that they touch
    parents: Integers  # of the fronts one level deeper, in order
    inherited: Integers  # for those fronts, the places of their borders here
    links: Integers  # the numbers of the links that enter here, in the order of their fronts
    link_places: Integers  # (3, link): front, row, column

    @property
    def width(self) -> int:
        """The number of places in a front."""
        return int(self.pivots.shape[1] + self.border.shape[1])


def _halve(
    rows: Integers, columns: Integers, places: Array
) -> tuple[Integers, Integers, list[Integers]]:
    """Each state's depth and front, and for each depth the parent of each front."""
    count = places.shape[1]
    degree = np.bincount(np.append(rows, columns), minlength=count)
    ranked = np.array([np.unique(x, return_inverse=True)[1] for x in places])
    extents, some = ranked.max(axis=1) + 1, slice(None, None, len(rows) // 10_000 + 1)
    reach = np.sort(abs(ranked[:, rows[some]] - ranked[:, columns[some]]), axis=1)
    widths = extents / np.maximum(reach[:, 9 * reach.shape[1] // 10] if len(rows) else 1, 1)
    halvings = np.zeros(len(places), int)
    depth, front, parents = np.full(count, -1), np.zeros(count, np.int64), [np.zeros(1, np.int64)]
    alive = np.arange(count)
    while len(alive) and np.bincount(front[alive]).max() > _LEAF:
        if not (can_halve := 2.0**halvings < extents).any():
            break
        axis = np.argmax(can_halve * widths / 2.0**halvings)
        halvings[axis] += 1
        side = ((ranked[axis] << halvings[axis]) // extents[axis] & 1).astype(bool)
        crosses = side[rows] != side[columns]
        a, b = rows[crosses], columns[crosses]
        low, high = np.where(side[a], b, a), np.where(side[a], a, b)
        depth[np.where(degree[high] > 4 * degree[low], high, low)] = len(parents) - 1  # or a hub
        is_alive = depth < 0
        kept, alive = is_alive[rows] & is_alive[columns], np.flatnonzero(is_alive)
        rows, columns, halves = rows[kept], columns[kept], 2 * front[alive] + side[alive]
        is_used = np.bincount(halves) > 0
        front[alive] = (np.cumsum(is_used) - 1)[halves]
        parents.append(np.flatnonzero(is_used) // 2)
    depth[alive] = len(parents) - 1
    return depth, front, parents if len(alive) else parents[:-1]


def dissect(rows: Integers, columns: Integers, places: Array) -> list[Level]:
    """The levels, deepest first, for links among states whose places are (axis, state).

    A link may also lead to one more state, the sink, which is never eliminated.
    """
    count = places.shape[1]
    depth, front, parents = _halve(rows[columns < count], columns[columns < count], places)
    depth, size = np.append(depth, [-1, -1]), count + 2
    first = np.where(depth[rows] >= depth[columns], rows, columns)
    links, states = (
        np.argsort(depth[x] * size + front[x], kind="stable") for x in (first, slice(count))
    )
    link_starts, state_starts = (
        np.searchsorted(depth[x], np.arange(len(parents) + 1)) for x in (first[links], states)
    )
    levels: list[Level] = []
    below, above, rank = np.zeros((0, 0), np.int64), np.zeros(0, np.int64), np.zeros(size, np.int64)
    for level in reversed(range(len(parents))):
        fronts, own = len(parents[level]), states[slice(*state_starts[level : level + 2])]
        rank[own] = ranks(np.bincount(front[own]))
        pivots = padded(front[own], own, fronts, count + 1)
        here = links[slice(*link_starts[level : level + 2])]
        owner = front[first[here]]
        touched = np.concatenate([rows[here], columns[here], below.ravel()])
        owners = np.concatenate([owner, owner, above.repeat(below.shape[1])])
        is_later = (depth[touched] < level) & (touched <= count)
        keys, which = np.unique((owners * size + touched)[is_later], return_inverse=True)
        place = rank[touched]
        place[is_later] = pivots.shape[1] + ranks(np.bincount(keys // size))[which]
        border = padded(keys // size, keys % size, fronts, count + 1)
        row, column, inherited = np.split(place, [len(here), 2 * len(here)])
        link_places = np.array([owner, row, column])
        levels.append(
            Level(pivots, border, above, inherited.reshape(below.shape), here, link_places)
        )
        below, above = border, parents[level]
    return levels
