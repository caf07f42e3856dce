"""Sums over the past of a stationary sequence: ``h(n) = sum over k > 0 of M**(k - 1) e(n - k)``.

A sequence has rows, each with its chance, and e and h are (component, row). The mean of e is 0.
"""

import abc
import functools
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats, Integers

_NEGLIGIBLE = 1e-14
_SIGNIFICANT = 4.0  # standard errors of a sum of correlations; there are some hundreds of those
_WATCHED = 16  # components, or random mixtures of them


class _Sequence(abc.ABC):
    @abc.abstractmethod
    def _earlier(self, values: Floats, back: Any) -> Floats:
        """Their expectation some steps before."""

    @abc.abstractmethod
    def _twice(self, back: Any) -> Any:
        """The argument of `_earlier` for twice as many steps; None if nothing is left by then."""

    def _doubled(self, block: Floats, step: Floats, back: Any, lags: int) -> Floats:
        """So many terms, from the first. A block of 2**k terms is made of two of half that size."""
        total = np.zeros(block.shape)
        while lags:
            if back is None or not abs(step).max() > _NEGLIGIBLE:
                return block
            spend(in_numpy(12, block.size / 3))
            if lags % 2:
                total = block + step @ self._earlier(total, back) if total.any() else block
            if lags := lags // 2:
                block = block + step @ self._earlier(block, back)
                step, back = step @ step, self._twice(back)
        return total


@attrs.frozen(eq=False, slots=False)
class Tape(_Sequence):
    """Independent stretches of a sequence; or, if there is just one, a whole period of it."""

    stretches: int
    length: int
    memory: int  # lags that count, whatever the correlations show

    @functools.cached_property
    def chances(self) -> Floats:
        """Of each row."""
        return np.full(self.stretches * self.length, 1 / (self.stretches * self.length))

    def _earlier(self, values: Floats, back: int) -> Floats:
        return np.roll(values.reshape(-1, self.length), back, axis=1).reshape(values.shape)

    def _twice(self, back: int) -> int:
        return 2 * back % self.length

    def summed(self, e: Floats, step: Floats, lags: int) -> Floats:
        """h, with the matrix ``step`` as M."""
        return self._doubled(self._earlier(e, 1), step, 1, lags * bool(e.any()))

    def lags(self, e: Floats, step: Floats, most: int) -> tuple[int, bool]:
        """Those that are worth their sampling error; and whether the tape is too short for them."""
        if not e.any():
            return 0, False
        window, longest = self.window(e), max(self.length // 4, 1)
        if self.stretches == 1 and most > window and abs(np.linalg.eigvals(step)).max() < 1 - 1e-12:
            return 2**50, False  # a period has no sampling error
        return min(window, longest, most), min(window, most) > longest

    def window(self, e: Floats) -> int:
        """Twice as far as the last octave of lags in which the correlations add up to something."""
        if not len(e := e[e.any(axis=1)]):
            return 2 * self.memory
        e = e / abs(e).max(axis=1, keepdims=True)
        if len(e) > _WATCHED:
            e = np.random.default_rng(0).normal(size=(_WATCHED, len(e))) @ e
        spend(in_numpy(20, e.size))
        spectra = abs(scipy.fft.rfft(e.reshape(len(e), self.stretches, -1).astype(np.float32))) ** 2
        correlation = scipy.fft.irfft(spectra.mean(axis=1), self.length).astype(float)
        ends = 2 ** np.arange((self.length // 2).bit_length())
        sums = np.cumsum(correlation / correlation[:, :1], axis=1)[:, ends - 1]
        level = np.maximum.accumulate(np.maximum(2 * sums[:, 1:] - 1, 1), axis=1)
        noise = level * np.sqrt(ends[:-1] / (self.stretches * self.length))
        is_significant = (abs(np.diff(sums)) > _SIGNIFICANT * noise).any(axis=0)
        return max(int(4 * ends[:-1].max(where=is_significant, initial=0)), 2 * self.memory)


@attrs.frozen(eq=False, slots=False)
class Transitions(_Sequence):
    """Those of a chain, as rows."""

    matrix: Floats
    law: Floats  # the stationary one
    origins: Integers
    targets: Integers

    @classmethod
    def of(cls, matrix: Floats) -> "Transitions":
        """All of them, in C order, for a chain with one closed class."""
        states = len(matrix)
        law = np.linalg.solve((np.eye(states) - matrix + 1).T, np.ones(states))
        return cls(matrix, np.maximum(law, 0), *np.divmod(np.arange(states**2), states))

    @functools.cached_property
    def chances(self) -> Floats:
        """Of each row."""
        return np.asarray(self.law[self.origins] * self.matrix[self.origins, self.targets])

    def _earlier(self, values: Floats, back: Floats) -> Floats:
        return values @ back

    def _twice(self, back: Floats) -> Floats | None:
        return back @ back if abs(back).max() > _NEGLIGIBLE else None

    def _by_state(self, values: Floats, states: Integers) -> Floats:
        return np.array([np.bincount(states, x, len(self.law)) for x in values])

    def summed(self, e: Floats, step: Floats, lags: int) -> Floats:
        """h, with the matrix ``step`` as M. It is carried as its product with the law."""
        arrived = self._by_state(e * self.chances, self.targets)
        total = self._doubled(arrived, step, self.matrix - self.law, lags)
        return np.asarray((total / np.where(self.law > 1e-14, self.law, np.inf))[:, self.origins])

    def lags(self, e: Floats, step: Floats, most: int) -> tuple[int, bool]:
        """As for a `Tape`."""
        return most, False

    def later(self, values: Floats) -> Floats:
        """After each transition, the expected sum of all later values, less their mean."""
        centred = values - (values @ self.chances)[:, None]
        expected = self._by_state(centred * self.matrix[self.origins, self.targets], self.origins)
        fundamental = np.eye(len(self.law)) - self.matrix + self.law
        return np.asarray(np.linalg.solve(fundamental, expected.T).T[:, self.targets])
