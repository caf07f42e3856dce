"""Finite probability laws and Markov chains: alias tables and closed classes."""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, Integers


def alias_table(probabilities: Floats) -> tuple[Floats, Array]:
    """Draw k uniformly; keep it with probability ``keep[k]``, or take its alias (Walker, 1977).

    This is the pairing of short with tall columns of Vose (1991), done for all columns at once by
    matching running sums.
    """
    height = probabilities * (len(probabilities) / probabilities.sum())
    keep = np.minimum(height, 1.0)
    alias = np.arange(len(height))
    short = np.flatnonzero(height < 1)
    tall = np.flatnonzero(height >= 1)
    if len(short) and len(tall):
        needed = np.append(0.0, np.cumsum(1 - height[short]))
        spare = np.cumsum(height[tall[:-1]] - 1)
        # A short column is filled by the tall one whose spare is in use when its turn comes.
        alias[short] = tall[np.searchsorted(spare, needed[:-1])]
        # That may leave the tall one short in turn, and the next tall one makes up for it.
        served = np.searchsorted(needed[:-1], spare, side="right")
        keep[tall[:-1]] = np.clip(1 - (needed[served] - spare), 0.0, 1.0)
        alias[tall[:-1]] = tall[1:]
    return keep, alias


def reachable(transition: Any, start: Integers) -> Array:
    """Whether a sparse chain can reach each state from one of the states ``start``."""
    steps = scipy.sparse.csgraph.dijkstra(transition, indices=start, unweighted=True, min_only=True)
    return np.isfinite(steps)


def closed_classes(transition: Any, start: Integers) -> list[Integers]:
    """The sets of states in which a sparse chain can end up from the states ``start``."""
    _, label = scipy.sparse.csgraph.connected_components(transition, connection="strong")
    source, target = transition.nonzero()
    can_be_left = label[source[label[source] != label[target]]]
    closed = np.setdiff1d(label[reachable(transition, start)], can_be_left)
    order = np.argsort(label, kind="stable")
    ends = np.append(0, np.cumsum(np.bincount(label)))
    return [order[ends[k] : ends[k + 1]] for k in closed]
