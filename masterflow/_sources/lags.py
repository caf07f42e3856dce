"""Sums over the lags of a stationary sequence.

A sequence passes through *rows*, each with its chance. A function e of the row, as
(component, row), has the mean 0. With a matrix M, its sum over the past is::

    h(n) = sum over k > 0 of M**(k - 1) e(n - k)

What is returned is the expectation of h, given the present row.
"""

import abc
import functools
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import doublings

FOR_EVER = 2**50  # steps
_NEGLIGIBLE = 1e-14  # beside 1, this is lost in the rounding of a sum
_SIGNIFICANT = 4.0  # standard errors of a sum of correlations; there are some hundreds of those
_WATCHED = 16  # components, or random mixtures of them


class Lags(abc.ABC):
    """The order in which rows follow one another."""

    @property
    @abc.abstractmethod
    def chances(self) -> Floats:
        """The stationary law of the rows."""

    @abc.abstractmethod
    def summed(self, e: Floats, step: Floats, count: int) -> Floats:
        """The first ``count`` terms of h, with the matrix ``step`` as M."""

    @abc.abstractmethod
    def memory(self, e: Floats) -> float:
        """Roughly, the steps in which the correlations of e fall by a factor 2.7."""

    def count(self, e: Floats, step: Floats, most: int) -> tuple[int, bool]:
        """The lags that are worth summing; and whether more would be, if they were known."""
        return most, False

    @abc.abstractmethod
    def _earlier(self, values: Floats, back: Any) -> Floats:
        """Their expectation some steps before."""

    @abc.abstractmethod
    def _twice(self, back: Any) -> Any:
        """The argument of `_earlier` for twice as many steps; None if nothing is left by then."""

    def _series(self, first: Floats, matrix: Floats, one_back: Any, count: int) -> Floats:
        """So many terms, from the first. A block of 2**k terms is made of two of half that size."""

        def twice(level: Any) -> Any:
            block, step, back = level
            return block + step @ self._earlier(block, back), step @ step, self._twice(back)

        total = np.zeros(first.shape)
        levels = doublings((first, matrix, one_back), twice)
        for k, (block, step, back) in zip(range(int(count).bit_length()), levels, strict=False):
            if back is None or not abs(step).max() > _NEGLIGIBLE:  # all later terms are 0
                return block
            spend(in_numpy(12, block.size / 3))
            if count >> k & 1:
                total = block + step @ self._earlier(total, back) if total.any() else block
        return total


@attrs.frozen(eq=False, slots=False)
class Stretches(Lags):
    """Independent stretches of a sequence; or, if there is just one, a whole period of it."""

    stretches: int
    length: int
    least: int  # lags that count, whatever the correlations show

    @functools.cached_property
    def chances(self) -> Floats:
        size = self.stretches * self.length
        return np.full(size, 1 / size)

    def _earlier(self, values: Floats, back: int) -> Floats:
        return np.roll(values.reshape(-1, self.length), back, axis=1).reshape(values.shape)

    def _twice(self, back: int) -> int:
        return 2 * back % self.length

    def summed(self, e: Floats, step: Floats, count: int) -> Floats:
        return self._series(self._earlier(e, 1), step, 1, count if e.any() else 0)

    def memory(self, e: Floats) -> float:
        return self._window(e) / 4

    def count(self, e: Floats, step: Floats, most: int) -> tuple[int, bool]:
        if not e.any():
            return 0, False
        window = self._window(e)
        if self.stretches == 1 and most > window and abs(np.linalg.eigvals(step)).max() < 1 - 1e-12:
            return FOR_EVER, False  # a whole period has no sampling error
        wanted = min(window, most)
        longest = max(self.length // 4, 1)
        return min(wanted, longest), wanted > longest

    def _window(self, e: Floats) -> int:
        """Twice as far as the last octave of lags in which the correlations add up to something."""
        e = e[e.any(axis=1)]
        if not len(e):
            return 2 * self.least
        e = e / abs(e).max(axis=1, keepdims=True)
        if len(e) > _WATCHED:
            e = np.random.default_rng(0).normal(size=(_WATCHED, len(e))) @ e
        spend(in_numpy(20, e.size))
        # The correlation is the transform of the power (Wiener and Khinchin).
        power = abs(scipy.fft.rfft(e.reshape(len(e), self.stretches, -1).astype(np.float32))) ** 2
        correlation = scipy.fft.irfft(power.mean(axis=1), self.length).astype(float)
        ends = 2 ** np.arange((self.length // 2).bit_length())
        sums = np.cumsum(correlation / correlation[:, :1], axis=1)[:, ends - 1]
        level = np.maximum.accumulate(np.maximum(2 * sums[:, 1:] - 1, 1), axis=1)
        noise = level * np.sqrt(ends[:-1] / (self.stretches * self.length))
        is_significant = (abs(np.diff(sums)) > _SIGNIFICANT * noise).any(axis=0)
        return max(int(4 * ends[:-1].max(where=is_significant, initial=0)), 2 * self.least)


@attrs.frozen(eq=False, slots=False)
class Transitions(Lags):
    """Those of a Markov chain with the matrix P. Each row is one transition."""

    origins: Integers
    targets: Integers
    conditionals: Floats  # P_ij: the probability of each, given its origin
    law: Floats  # the stationary one, of the states
    reached: Integers  # the states that matter; they hold one closed class

    @functools.cached_property
    def chances(self) -> Floats:
        return self.law[self.origins] * self.conditionals

    @functools.cached_property
    def _fading(self) -> Floats:
        """P less its limit, as a dense matrix."""
        matrix = np.tile(-self.law, (len(self.law), 1))
        matrix[self.origins, self.targets] += self.conditionals
        return matrix

    def _earlier(self, values: Floats, back: Floats) -> Floats:
        return values @ back

    def _twice(self, back: Floats) -> Floats | None:
        return back @ back if abs(back).max() > _NEGLIGIBLE else None

    def _by_state(self, values: Floats, states: Integers) -> Floats:
        return np.array([np.bincount(states, x, len(self.law)) for x in values])

    def summed(self, e: Floats, step: Floats, count: int) -> Floats:
        # h is carried as its product with the law.
        arrived = self._by_state(e * self.chances, self.targets)
        total = self._series(arrived, step, self._fading, count)
        return (total / np.where(self.law > _NEGLIGIBLE, self.law, np.inf))[:, self.origins]

    def memory(self, e: Floats) -> float:
        gap = 1 - abs(np.linalg.eigvals(self._fading)).max()
        return float(1 / max(gap, 1e-12))

    def later(self, values: Floats, forgetting: float = 0.0) -> Floats:
        """After each transition, the expected sum of all later ``values``, less their mean.

        The values g are (..., transition). The sum is u at the transition's target, where u solves
        Poisson's equation ``(I - P) u = E[g | origin] - E g``. With ``forgetting``, each further
        step counts that much less. The chain may be large, since only sparse matrices are formed.
        """
        g = values.reshape(-1, len(self.origins))
        right = self._by_state((g - (g @ self.chances)[:, None]) * self.conditionals, self.origins)
        # The diagonal of I - P is a sum, not a difference, so a slow chain keeps its digits.
        moves = (1 - forgetting) * self.conditionals * (self.origins != self.targets)
        operator: Any = scipy.sparse.diags_array(np.bincount(self.origins, moves) + forgetting)
        operator -= scipy.sparse.csr_array((moves, (self.origins, self.targets)), operator.shape)
        free = self.reached
        if not forgetting:  # u is fixed only up to a constant
            free = free[free != self.law.argmax()]
        u = np.zeros(right.shape)
        if len(free):
            factors = scipy.sparse.linalg.splu(operator.tocsr()[free][:, free].tocsc())
            u[:, free] = factors.solve(right[:, free].T).T
        u -= (u @ self.law)[:, None]
        return (1 - forgetting) * u[:, self.targets].reshape(values.shape)
