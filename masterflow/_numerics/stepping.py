"""Many steps of a sparse Markov chain. Nothing is subtracted, so small masses keep their digits."""

from typing import Any

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats

MAX_WORK = 2e11  # moves times steps
_MOST_DENSE = 1_500  # states
_CALL = 4_000  # the overhead of one sparse product, in moves
_TINY = 1e-150  # smaller masses are dropped: products of them are denormal, and slow


class Stepper:
    """For a stochastic matrix. ``tolls``, as (state, kind), are summed over the steps."""

    def __init__(self, matrix: Any, tolls: Any) -> None:
        self.size, self.kinds = tolls.shape
        whole = [[matrix, tolls], [None, scipy.sparse.eye_array(self.kinds)]]
        self._forward = scipy.sparse.block_array(whole).T.tocsr()
        self._powers: list[Floats] = []

    def _squares(self, count: int) -> bool:
        missing = max(count.bit_length() - len(self._powers), 0)
        dense = missing * self.size**3 / 20 + count.bit_count() * (self.size**2 / 4 + _CALL)
        return bool(self.size <= _MOST_DENSE and dense < count * (self._forward.nnz + _CALL))

    def require_time(self, count: int) -> None:
        """Refuse a run that would take hours."""
        if not self._squares(count) and count * (self._forward.nnz + _CALL) > MAX_WORK:
            raise UnsupportedError(
                f"{count:,} steps on {self.size:,} states are past the limit of {MAX_WORK:.0e} "
                "moves times steps.",
                "Ask for fewer steps, use narrower bounds, or use stationary.",
            )

    def _power(self, k: int) -> Floats:
        """The matrix for ``2**k`` steps."""
        while len(self._powers) <= k:
            power = (
                self._powers[-1] @ self._powers[-1] if self._powers else self._forward.T.toarray()
            )
            power[power < _TINY] = 0.0
            states = power[: self.size, : self.size]
            states /= states.sum(axis=1, keepdims=True)  # or each squaring doubles the rounding
            self._powers.append(power)
        return self._powers[k]

    def advance(self, mass: Floats, count: int) -> tuple[Floats, Floats]:
        """The mass after some steps, and the tolls that were paid on the way."""
        state = np.append(mass, np.zeros(self.kinds))
        if self._squares(count):
            for k in (k for k in range(count.bit_length()) if count >> k & 1):
                state = state @ self._power(k)
        else:
            for step in range(count):
                if not step % 64:
                    state[state < _TINY] = 0.0
                state = self._forward @ state
        return state[: self.size] / state[: self.size].sum(), state[self.size :]
