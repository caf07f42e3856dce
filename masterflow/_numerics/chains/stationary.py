"""The stationary law of a chain whose states have no places to dissect."""

from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.elimination import LONGEST, expected_visits

MAX_DENSE_STATES = 5_000
_FEW_STATES = 64  # a dense solve is then quicker than another sparse round


def stationary_law(transition: Any) -> Floats:
    """The stationary law of an irreducible sparse chain.

    Nothing is subtracted, so a chain that nearly splits keeps all its digits.
    While the chain is sparse, states that do not touch are eliminated together.
    """
    rates = scipy.sparse.csr_array(transition)
    rng, eliminated = np.random.default_rng(0), []
    while (size := rates.shape[0]) > _FEW_STATES and rates.nnz < min(0.05 * size**2, 2e7):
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


@np.errstate(all="ignore")
def _dense_stationary_law(rates: Floats) -> Floats:
    """Eliminate the first half of the states, or fewer if the visits to those overflow."""
    if len(rates) == 1:
        return np.ones(1)
    k = len(rates)
    while k > 1:
        k //= 2
        (visits,) = expected_visits(rates[None, :k, :k], rates[None, :k, k:].sum(axis=2))
        if visits.max() < LONGEST:
            break
    entering = rates[k:, :k] @ visits
    kept = _dense_stationary_law(rates[k:, k:] + entering @ rates[:k, k:])
    law = np.append(kept @ entering, kept)
    return np.asarray(law / law.max())
