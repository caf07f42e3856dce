"""Nested dissection: an order of elimination that keeps a lattice's matrix sparse (George, 1973).

Space is halved again and again. The states that link two halves form a *front*, which is eliminated
after both. All fronts of one depth are independent, so they are held as the rows of one array.
"""

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Integers, padded, ranks

# These change only the speed, and were found by trial.
_LEAF = 40  # states in a region that is not halved again
_SAMPLED = 10_000  # links, from which their usual length is judged
_HUB = 4  # a state with this many times the links of its neighbour goes into the front


@attrs.frozen(eq=False)
class Level:
    """The fronts of one depth. Rows are padded with the number after that of the sink."""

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
    extents = ranked.max(axis=1) + 1
    # The axis that takes the most links to cross is halved first: its front is the smallest.
    stride = len(rows) // _SAMPLED + 1
    lengths = abs(ranked[:, rows[::stride]] - ranked[:, columns[::stride]])
    usual = np.quantile(lengths, 0.9, axis=1, method="higher") if len(rows) else 1
    widths = extents / np.maximum(usual, 1)
    parts = np.ones(len(places), int)  # into which each axis has been cut
    depth = np.full(count, -1)
    front = np.zeros(count, np.int64)
    parents = [np.zeros(1, np.int64)]
    alive = np.arange(count)
    while np.bincount(front[alive]).max(initial=0) > _LEAF and (parts < extents).any():
        axis = np.argmax((parts < extents) * widths / parts)
        parts[axis] *= 2
        side = ranked[axis] * parts[axis] // extents[axis] % 2 == 1
        crosses = side[rows] != side[columns]
        ends = np.array([rows[crosses], columns[crosses]])
        low, high = np.where(side[ends[0]], ends[::-1], ends)
        depth[np.where(degree[high] > _HUB * degree[low], high, low)] = len(parents) - 1
        is_alive = depth < 0
        alive = np.flatnonzero(is_alive)
        kept = is_alive[rows] & is_alive[columns]
        rows = rows[kept]
        columns = columns[kept]
        halves = 2 * front[alive] + side[alive]
        is_used = np.bincount(halves) > 0
        front[alive] = np.cumsum(is_used)[halves] - 1
        parents.append(np.flatnonzero(is_used) // 2)
    depth[alive] = len(parents) - 1
    return depth, front, parents if len(alive) else parents[:-1]


def _by_front(is_chosen: Array, front: Integers) -> Integers:
    """The numbers of the chosen items, in the order of their fronts."""
    chosen = np.flatnonzero(is_chosen)
    return chosen[np.argsort(front[chosen], kind="stable")]


def dissect(rows: Integers, columns: Integers, places: Array) -> list[Level]:
    """The levels, deepest first, for links among states whose places are (axis, state).

    A link may also lead to one more state, the sink, which is never eliminated.
    """
    sink = places.shape[1]
    filler = sink + 1
    depth, front, parents = _halve(rows[columns < sink], columns[columns < sink], places)
    depth = np.append(depth, [-1, -1])
    # A link enters the front of the end that is eliminated first.
    first = np.where(depth[rows] >= depth[columns], rows, columns)
    link_depth = depth[first]
    link_front = front[first]
    rank = np.zeros(len(depth), np.int64)  # the place of a state among the pivots of its front
    border = np.zeros((0, 0), np.int64)
    children = np.zeros(0, np.int64)  # the parent of each front one level deeper
    levels = []
    for level in reversed(range(len(parents))):
        fronts = len(parents[level])
        states = _by_front(depth == level, front)
        rank[states] = ranks(np.bincount(front[states]))
        pivots = padded(front[states], states, fronts, filler)
        links = _by_front(link_depth == level, link_front)
        owner = link_front[links]
        # Whatever its links and its children touch is a pivot of a front, or in its border.
        touched = np.concatenate([rows[links], columns[links], border.ravel()])
        owners = np.concatenate([owner, owner, children.repeat(border.shape[1])])
        is_later = (depth[touched] < level) & (touched != filler)
        keys, which = np.unique((owners * filler + touched)[is_later], return_inverse=True)
        place = rank[touched]
        place[is_later] = pivots.shape[1] + ranks(np.bincount(keys // filler))[which]
        row, column, inherited = np.split(place, [len(links), 2 * len(links)])
        inherited = inherited.reshape(border.shape)
        border = padded(keys // filler, keys % filler, fronts, filler)
        link_places = np.array([owner, row, column])
        levels.append(Level(pivots, border, children, inherited, links, link_places))
        children = parents[level]
    return levels
