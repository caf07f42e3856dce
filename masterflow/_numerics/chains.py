"""Finite probability laws and Markov chains: alias tables, closed classes, stationary laws."""

from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats, Integers

MAX_DENSE_STATES = 5_000
_BLOCK = 64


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
    graph: Any = scipy.sparse.csr_array(
        (np.ones(len(targets)), targets, ends), (count + 1, count + 1)
    )
    found = scipy.sparse.csgraph.breadth_first_order(graph, count, return_predecessors=False)
    return np.bincount(found)[:count] > 0


def closed_classes(transition: Any, start: Integers) -> list[Integers]:
    """The sets of states in which a sparse chain can end up from the states ``start``."""
    count, label = scipy.sparse.csgraph.connected_components(transition, connection="strong")
    source, target = transition.nonzero()
    is_closed = np.ones(count, bool)
    is_closed[label[source][label[source] != label[target]]] = False
    reached, order = (
        np.unique(label[reachable(transition, start)]),
        np.argsort(label, kind="stable"),
    )
    ends = np.append(0, np.cumsum(np.bincount(label)))
    return [order[ends[k] : ends[k + 1]] for k in reached[is_closed[reached]]]


def stationary_law(transition: Any) -> Floats:
    """The stationary law of an irreducible sparse chain.

    Grassmann, Taksar and Heyman's elimination never subtracts, so a chain that nearly splits keeps
    all its digits. While the chain is sparse, states that do not touch are eliminated together.
    """
    rates = scipy.sparse.csr_array(transition)
    rng, eliminated = np.random.default_rng(0), []
    while (size := rates.shape[0]) > _BLOCK and rates.nnz < min(0.05 * size**2, 2e7):
        rates = scipy.sparse.csr_array(rates - scipy.sparse.diags_array(rates.diagonal()))
        links = scipy.sparse.csr_array(rates + rates.T)
        rank = np.diff(links.indptr) + rng.random(size)
        out = rank < np.minimum.reduceat(rank[links.indices], links.indptr[:-1])
        leaving = rates[out][:, ~out]
        entering = rates[~out][:, out] / leaving.sum(axis=1)
        rates = scipy.sparse.csr_array(rates[~out][:, ~out] + entering @ leaving)
        eliminated.append((out, entering))
    if size > MAX_DENSE_STATES:
        raise UnsupportedError(
            f"The stationary law of this chain needs a dense solve on {size:,} states, past the "
            f"limit of {MAX_DENSE_STATES:,}.",
            "Give MarkovChain an `initial` state or law, and use MonteCarlo.",
        )
    law = _dense_stationary_law(rates.toarray())
    for out, entering in reversed(eliminated):
        kept, law = law, np.empty(len(out))
        law[~out], law[out] = kept, kept @ entering
        law /= law.max()
    return np.asarray(law / law.sum())


def _dense_stationary_law(rates: Floats) -> Floats:
    """Eliminate from the last state down, putting off the bulk of the update to one product."""
    for stop in range(len(rates), 1, -_BLOCK):
        start = max(stop - _BLOCK, 1)
        for k in range(stop - 1, start - 1, -1):
            rates[k, :k] += rates[k, k + 1 : stop] @ rates[k + 1 : stop, :k]
            rates[:k, k] += rates[:k, k + 1 : stop] @ rates[k + 1 : stop, k]
            rates[:k, k] /= rates[k, :k].sum()
        rates[:start, :start] += rates[:start, start:stop] @ rates[start:stop, :start]
    law = np.ones(len(rates))
    for k in range(1, len(rates)):
        law[k] = law[:k] @ rates[:k, k]
        law[: k + 1] /= max(law[k], 1.0)  # the ratios may span more than a double holds
    return law
