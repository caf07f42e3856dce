"""Many steps of a sparse Markov chain. Nothing is subtracted, so small masses keep their digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._cost import NUMPY_ENTRY, PRODUCT, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.doubling import binary_factors
from masterflow._numerics.matrices import dense

MAX_WORK = 2e11  # moves times steps, which take minutes
_MOST_DENSE = 1_500  # states; each power then takes 18 MB
_CALL = 4_000  # the overhead of one sparse product, in moves
_TINY = 1e-150  # smaller masses are dropped: products of them are denormal, and slow


class Powers:
    """The powers 1, 2, 4, ... of a dense matrix, kept for reuse. ``tidy`` mends their rounding."""

    def __init__(
        self, matrix: Callable[[], Floats], tidy: Callable[[Floats], Floats] = np.asarray
    ) -> None:
        self._matrix = matrix
        self._tidy = tidy
        self.known: list[Floats] = []

    def apply(self, vector: Floats, count: int) -> Floats:
        """``matrix**count @ vector``."""
        size = len(vector)
        while len(self.known) < count.bit_length():
            spend(PRODUCT * size**3 + in_numpy(5, size**2))
            power = self.known[-1] @ self.known[-1] if self.known else self._matrix()
            self.known.append(self._tidy(power))
        for power in binary_factors(count, self.known):
            spend(in_numpy(1, size**2 / 3))
            vector = power @ vector
        return vector


def power_of(matrix: Any) -> Callable[[Floats, int], Floats]:
    """The function ``matrix**count @ columns``, by squaring where that is quicker."""
    size = matrix.shape[0]
    powers = Powers(lambda: dense(matrix))

    def apply(columns: Floats, count: int) -> Floats:
        work = count * (matrix.size * columns.shape[1] + _CALL)
        if size <= _MOST_DENSE and count.bit_length() * size**3 / 20 < work:
            return powers.apply(columns, count)
        if work > MAX_WORK:
            raise UnsupportedError(f"{count:,} steps on {size:,} unknowns would take hours.")
        spend(NUMPY_ENTRY * work)
        for _ in range(count):
            columns = matrix @ columns
        return columns

    return apply


class Stepper:
    """For a stochastic matrix. ``rewards``, as (state, kind), are summed over the steps."""

    def __init__(self, matrix: Any, rewards: Any) -> None:
        self.size, self.kinds = rewards.shape
        whole = [[matrix, rewards], [None, scipy.sparse.eye_array(self.kinds)]]
        self._forward = scipy.sparse.block_array(whole).T.tocsr()
        self._work = self._forward.nnz + _CALL  # of one step, in moves
        self._powers = Powers(self._forward.toarray, self._tidy)

    def _is_squaring_faster(self, count: int) -> bool:
        """A product of dense matrices makes about 20 multiplications in the time of a move."""
        missing = max(count.bit_length() - len(self._powers.known), 0)
        dense = missing * self.size**3 / 20 + count.bit_count() * (self.size**2 / 4 + _CALL)
        return bool(self.size <= _MOST_DENSE and dense < count * self._work)

    def require_time(self, count: int) -> None:
        """Refuse a run that would take hours."""
        if not self._is_squaring_faster(count) and count * self._work > MAX_WORK:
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
        if self._is_squaring_faster(count):
            state = self._powers.apply(state, count)
        else:
            spend(NUMPY_ENTRY * count * self._work)
            for step in range(count):
                if not step % 64:
                    state[state < _TINY] = 0.0
                state = self._forward @ state
        mass, rewards = np.split(state, [self.size])
        return mass / mass.sum(), rewards
