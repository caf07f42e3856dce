"""Refine the positive eigenvector of a matrix K with no negative entry, by exact steps.

Oja's average is right in the mean square. A small growth rate, or the mean cost under the twisted
law, needs every entry right relative to itself. So vectors are held as their logarithms.
"""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow.spectral._oja import TINY

# The number of exact steps. These are rules of thumb.
_FEWEST_STEPS = 16
_MOST_STEPS = 2048
_MOST_WORK = 50_000_000  # steps times entries of K

_SETTLED = 1e-15  # a few roundings, relative to the size of the logarithms


def perron(
    matrices: list[Any], vectors: list[Floats], law: Floats, exponent: Floats
) -> tuple[float, Floats, float, float]:
    """The growth rate, the twisted law, the residual, and how much the last steps changed.

    A step is ``f <- sqrt(f K f)``. Unlike ``f <- K f`` it settles for a periodic K too.
    ``matrices`` are K and, unless K is self-adjoint under ``law``, its adjoint. With their
    eigenvectors f and g, the twisted law is proportional to ``law f g``. The change is the greater
    of those in the growth rate and in the twisted mean of ``exponent``, over half of the steps.
    """
    both = scipy.sparse.block_diag(matrices, "csr")
    starts = both.indptr[:-1]
    lengths = np.diff(both.indptr)
    with np.errstate(divide="ignore"):
        log_entries = np.log(both.data)

    def growths(log_f: Floats) -> Any:
        """``log (K f)_i / f_i``. The true growth rate lies within their range (Collatz, 1942)."""
        terms = log_entries + log_f.take(both.indices)
        top = np.maximum.reduceat(terms, starts)
        sums = np.add.reduceat(np.exp(terms - top.repeat(lengths)), starts)
        return (top + np.log(sums)).reshape(log_f.shape) - log_f

    log_f = np.log(np.abs(vectors) + TINY)  # a row for each matrix
    steps = np.clip(_MOST_WORK // matrices[0].nnz, _FEWEST_STEPS, _MOST_STEPS)
    rates = growths(log_f)
    halves = []
    for _ in range(2):
        for _ in range(steps // 2):
            if np.ptp(rates, axis=1).max() < _SETTLED * (1 + abs(log_f).max()):
                break
            log_f += rates / 2
            log_f -= log_f.max(axis=1, keepdims=True)
            rates = growths(log_f)
        # With g too, the error of the quotient is the product of two small ones.
        log_twisted = scipy.special.log_softmax(np.log(law) + log_f[0] + log_f[-1])
        twisted = np.exp(log_twisted)
        growth = scipy.special.logsumexp(log_twisted + rates[0])
        halves.append([growth, twisted @ exponent])
    residual = np.linalg.norm(np.exp(log_twisted / 2 + rates[0] - growth) - np.sqrt(twisted))
    return growth, twisted, float(residual), np.ptp(halves, axis=0).max()
