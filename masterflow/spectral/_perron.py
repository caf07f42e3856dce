"""Refine the positive eigenvector of a matrix with no negative entry, by exact steps.

Oja's average is right in the mean square. A small growth rate, or the mean cost under the twisted
law, needs every entry right relative to itself.
"""

from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_MOST_STEPS, _FEWEST_STEPS, _MOST_WORK = 2048, 16, 50_000_000  # work is steps times entries


class _Iterate:
    """``f <- sqrt(f K f)``, in logarithms. Unlike ``f <- K f`` it settles for a periodic K too."""

    def __init__(self, matrix: Any, vector: Floats) -> None:
        self._matrix = scipy.sparse.csr_array(matrix)
        with np.errstate(divide="ignore"):
            self._entries = np.log(self._matrix.data)
        self.log = np.log(abs(vector) + 1e-300)

    def growths(self) -> Floats:
        """``log (K f)_i / f_i``. The true growth rate lies within their range (Collatz)."""
        ends, terms = self._matrix.indptr, self._entries + self.log[self._matrix.indices]
        top = np.maximum.reduceat(terms, ends[:-1])
        sums = np.add.reduceat(np.exp(terms - top.repeat(np.diff(ends))), ends[:-1])
        return np.asarray(top + np.log(sums) - self.log)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if np.ptp(growths := self.growths()) < 1e-15 * (1 + abs(self.log).max()):
                return
            self.log += growths / 2
            self.log -= self.log.max()


def perron(
    matrices: list[Any], vectors: list[Floats], law: Floats, exponent: Floats
) -> tuple[float, Floats, float, float]:
    """The growth rate, the twisted law, the residual, and how much the last steps changed.

    ``matrices`` are K and, unless K is self-adjoint under ``law``, its adjoint. The change is the
    greater of those in the growth rate and in the twisted mean of ``exponent``.
    """
    iterates = [_Iterate(*pair) for pair in zip(matrices, vectors, strict=True)]
    steps, results = np.clip(_MOST_WORK // matrices[0].nnz, _FEWEST_STEPS, _MOST_STEPS), []
    for _ in range(2):
        for iterate in iterates:
            iterate.advance(steps // 2)
        # With the left vector too, the error of the quotient is the product of two small ones.
        weights = scipy.special.log_softmax(np.log(law) + iterates[0].log + iterates[-1].log)
        growths, twisted = iterates[0].growths(), np.exp(weights)
        growth = float(scipy.special.logsumexp(weights + growths))
        results.append([growth, twisted @ exponent])
    residual = np.linalg.norm(np.exp(weights / 2 + growths - growth) - np.sqrt(twisted))
    return growth, twisted, float(residual), float(np.ptp(results, axis=0).max())
