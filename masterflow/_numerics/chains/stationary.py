"""The stationary law of a chain whose states have no places to dissect.

If the states a are eliminated, those b that remain form a chain with the moves
``W_bb + W_ba N_a W_ab``, where N_a holds the expected visits to a. From its law follows
``p_a = p_b W_ba N_a`` (Grassmann, Taksar and Heyman, 1985).
"""

from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.elimination import LONGEST, expected_visits

MAX_DENSE_STATES = 5_000  # their matrix takes 200 MB
# A dense solve is quicker than another sparse round with so few states, with such a share of
# nonzero entries, or with so many of them. All three were found by trial.
_FEW_STATES = 64
_FILLED = 0.05
_MANY_MOVES = 2e7


@np.errstate(all="ignore")
def stationary_law(transition: Any) -> Floats:
    """The stationary law of an irreducible sparse chain.

    Nothing is subtracted, so a chain that nearly splits keeps all its digits.
    While the chain is sparse, states that do not touch are eliminated together.
    """
    rates = scipy.sparse.csr_array(transition)
    rng = np.random.default_rng(0)
    eliminated = []
    size = rates.shape[0]
    while size > _FEW_STATES and rates.nnz < min(_FILLED * size**2, _MANY_MOVES):
        rates = rates - scipy.sparse.diags_array(rates.diagonal())
        links = rates + rates.T
        # Take each state that has fewer links than all its neighbours; chance breaks the ties.
        rank = np.diff(links.indptr) + rng.random(size)
        out = rank < np.minimum.reduceat(rank[links.indices], links.indptr[:-1])
        leaving = rates[out][:, ~out]
        entering = rates[~out][:, out] / leaving.sum(axis=1)
        rates = rates[~out][:, ~out] + entering @ leaving
        size = rates.shape[0]
        eliminated.append((out, entering))
    if size > MAX_DENSE_STATES:
        raise UnsupportedError(
            f"The stationary law of this chain needs a dense solve on {size:,} states, past the "
            f"limit of {MAX_DENSE_STATES:,}.",
            "Give MarkovChain an `initial` state or law, and use MonteCarlo.",
        )
    dense = rates.toarray()
    while len(dense) > 1:
        entering = _entering(dense)
        k = entering.shape[1]
        eliminated.append((np.arange(len(dense)) < k, entering))
        dense = dense[k:, k:] + entering @ dense[:k, k:]
    law = np.ones(1)
    for out, entering in reversed(eliminated):
        kept = law
        law = np.empty(len(out))
        law[~out] = kept
        law[out] = kept @ entering
        law /= law.max()
    return np.asarray(law / law.sum())


def _entering(rates: Floats) -> Floats:
    """``W_ba N_a`` for the first half of the states, or fewer if the visits to those overflow."""
    k = len(rates)
    while k > 1:
        k //= 2
        (visits,) = expected_visits(rates[None, :k, :k], rates[None, :k, k:].sum(axis=2))
        if visits.max() < LONGEST:
            break
    return np.asarray(rates[k:, :k] @ visits)
