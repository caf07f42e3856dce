"""Finite probability laws and Markov chains: alias tables and closed classes."""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, Integers


def alias_table(probabilities: Floats) -> tuple[Floats, Array]:
    """Walker's table: draw k uniformly; keep it with probability ``keep[k]``, or take its alias.

    Vose's pairing of short with tall columns, done for all at once by matching running sums.
    """
    height = probabilities * (len(probabilities) / probabilities.sum())
    keep, alias = np.minimum(height, 1.0), np.arange(len(height))
    short, tall = np.flatnonzero(height < 1), np.flatnonzero(height >= 1)
    if len(short) and len(tall):
        needed = np.concatenate([[0.0], np.cumsum(1 - height[short])])
        spare = np.cumsum(height[tall] - 1)
        # A short column is filled by the tall one whose spare is in use when its turn comes.
        alias[short] = tall[np.searchsorted(spare[:-1], needed[:-1], side="left")]
        # That may leave the tall one short in turn, and the next tall one makes up for it.
        served = np.searchsorted(needed[:-1], spare[:-1], side="right")
        keep[tall[:-1]] = np.clip(1 - (needed[served] - spare[:-1]), 0.0, 1.0)
        alias[tall[:-1]] = tall[1:]
    return keep, alias


def reachable(transition: Any, start: Integers) -> Array:
    """Whether a sparse chain can reach each state from one of the states ``start``."""
    links, count = transition.tocsr(), transition.shape[0]
    ends, targets = np.append(links.indptr, links.nnz + len(start)), np.append(links.indices, start)
    graph: Any = scipy.sparse.csr_array((np.ones(len(targets)), targets, ends), (count + 1,) * 2)
    found = scipy.sparse.csgraph.breadth_first_order(graph, count, return_predecessors=False)
    return np.bincount(found)[:count] > 0


def closed_classes(transition: Any, start: Integers) -> list[Integers]:
    """The sets of states in which a sparse chain can end up from the states ``start``."""
    count, label = scipy.sparse.csgraph.connected_components(transition, connection="strong")
    source, target = transition.nonzero()
    is_closed = np.ones(count, bool)
    is_closed[label[source][label[source] != label[target]]] = False
    reached = np.unique(label[reachable(transition, start)])
    order = np.argsort(label, kind="stable")
    ends = np.append(0, np.cumsum(np.bincount(label)))
    return [order[ends[k] : ends[k + 1]] for k in reached[is_closed[reached]]]
