"""The stationary law of a given chain, and whether the chain is reversible."""

from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stationary import stationary_law
from masterflow.spectral._oja import TINY

_LEAST_PROBABILITY = 1e-280  # its reciprocal, and sums of such, must stay below the largest float
_BALANCED = 1e-9  # a relative difference of two fluxes that rounding may leave


def law_of(transition: Any) -> Floats:
    """The stationary law of an irreducible chain, in linear time if it is reversible."""
    law = _balanced_law(transition)
    if law is None:
        try:
            law = stationary_law(transition)
        except UnsupportedError as error:
            remedy = "Pass trajectories of the chain; a reversible chain has no such limit."
            raise UnsupportedError(error.reasons, remedy) from error
    if law.min() < _LEAST_PROBABILITY:
        raise UnsupportedError(
            f"State {law.argmin()} has a stationary probability below 1e-280, too small to weigh "
            "an eigenvector with.",
            "Cut the chain off where it no longer goes.",
        )
    return law


def _balanced_law(transition: Any) -> Floats | None:
    """The law with ``pi_i P_ij = pi_j P_ji``, from the ratios along a tree; if there is one."""
    links = transition > 0
    if links.shape[0] == 1 or (links != links.T).nnz:
        return None
    _, parent = scipy.sparse.csgraph.breadth_first_order(transition, 0)
    parent[0] = 0
    child = np.arange(1, len(parent))
    forth = transition[parent[1:], child]
    back = transition[child, parent[1:]]
    log_law = np.append(0, np.log(forth) - np.log(back))
    while parent.any():  # each pass doubles the stretch of the way to the root that is summed
        log_law += log_law[parent]
        parent = parent[parent]
    law = scipy.special.softmax(log_law)
    return law if is_balanced(scaled_rows(transition, law)) else None


def scaled_rows(matrix: Any, factors: Floats) -> Any:
    """``factor_i matrix_ij``, in CSR. For a chain and its law that is the flux."""
    return scipy.sparse.diags_array(factors, format="csr") @ matrix


def is_balanced(flux: Any, tolerance: float = _BALANCED) -> bool:
    """Whether each flux equals the one back."""
    return bool((abs(flux - flux.T) - tolerance * (flux + flux.T)).max() <= TINY)
