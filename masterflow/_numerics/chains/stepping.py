"""Many steps of a sparse Markov chain. Nothing is subtracted, so small masses keep their digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._cost import NUMPY_ENTRY, PRODUCT, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats

MAX_WORK = 2e11  # moves times steps
_MOST_DENSE = 1_500  # states
_CALL = 4_000  # the overhead of one sparse product, in moves
_TINY = 1e-150  # smaller masses are dropped: products of them are denormal, and slow


class Powers:
    """The powers of a dense matrix, by repeated squaring. ``tidy`` mends each for rounding."""

    def __init__(
        self, matrix: Callable[[], Floats], tidy: Callable[[Floats], Floats] = np.asarray
    ) -> None:
        self._matrix, self._tidy = matrix, tidy
        self.known: list[Floats] = []

    def apply(self, vector: Floats, count: int) -> Floats:
        """``matrix**count @ vector``."""
        for k in range(count.bit_length()):
            if k == len(self.known):
                spend(PRODUCT * len(vector) ** 3 + in_numpy(5, len(vector) ** 2))
                self.known.append(
                    self._tidy(self.known[-1] @ self.known[-1] if k else self._matrix())
                )
            if count >> k & 1:
                spend(in_numpy(1, len(vector) ** 2 / 3))
                vector = self.known[k] @ vector
        return vector


class Stepper:
    """For a stochastic matrix. ``rewards``, as (state, kind), are summed over the steps."""

    def __init__(self, matrix: Any, rewards: Any) -> None:
        self.size, self.kinds = rewards.shape
        whole = [[matrix, rewards], [None, scipy.sparse.eye_array(self.kinds)]]
        self._forward = scipy.sparse.block_array(whole).T.tocsr()
        self._powers = Powers(self._forward.toarray, self._tidy)

    def _squares(self, count: int) -> bool:
        missing = max(count.bit_length() - len(self._powers.known), 0)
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

    def _tidy(self, power: Floats) -> Floats:
        power[power < _TINY] = 0.0
        states = power[: self.size, : self.size]
        states /= states.sum(axis=0)  # or each squaring doubles the rounding
        return power

    def advance(self, mass: Floats, count: int) -> tuple[Floats, Floats]:
        """The mass after some steps, and the rewards that were earned on the way."""
        state = np.append(mass, np.zeros(self.kinds))
        if self._squares(count):
            state = self._powers.apply(state, count)
        else:
            spend(NUMPY_ENTRY * count * (self._forward.nnz + _CALL))
            for step in range(count):
                if not step % 64:
                    state[state < _TINY] = 0.0
                state = self._forward @ state
        return state[: self.size] / state[: self.size].sum(), state[self.size :]
