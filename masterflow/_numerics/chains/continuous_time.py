"""The law ``p exp(t L)`` of a sparse Markov chain with the generator L."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.elimination import Elimination
from masterflow._numerics.matrices import factorised

_TOLERANCE = 2e-6  # of the mass, in one implicit step
_STIFF = 1e9  # events in one implicit step, past which LU would lose a slow escape in rounding
_TINY = 1e-200  # smaller masses are dropped, before they become denormal and slow
# These change only the speed, and were found by trial.
_MOST_EVENTS = 400  # on a line, up to which they are taken one by one
_REPEATS = 8  # of one length of time, after which a factorisation pays sooner
_TERMS = 8  # of the Laguerre series
_SPAN = 2.0  # an implicit step, in units of the time of its resolvent


class ContinuousChain:
    """For rates among states at ``places``. Mass is conserved, and never negative.

    With ``is_signed`` it moves changes of a law instead, as (state, change).
    """

    def __init__(
        self, rates: Any, places: Array, first_step: float = 0.0, *, is_signed: bool = False
    ) -> None:
        self._is_signed = is_signed
        self.rates = rates
        self.places = places
        self.leaving = rates.sum(axis=1)
        self.fastest = float(self.leaving.max()) or 1.0
        self.step = first_step or 8 / self.fastest  # of the implicit method
        self._last_time = 0.0
        self._repeats = 0
        self._resolvent = functools.lru_cache(maxsize=4)(self._factorise)

    @functools.cached_property
    def _event(self) -> Any:
        """``I + L / fastest``, transposed."""
        stays = scipy.sparse.diags_array(self.fastest - self.leaving)
        return ((self.rates + stays) / self.fastest).T.tocsr()

    def _uniformised(self, mass: Floats, time: float) -> Floats:
        """A Poisson number of events, all at the fastest rate (Jensen, 1953)."""
        mean = self.fastest * time
        counts = np.arange(int(mean + 7 * math.sqrt(mean) + 10))
        weights = np.exp(counts * math.log(mean) - mean - scipy.special.gammaln(counts + 1))
        spend(in_numpy(6 * len(counts), mass.size))
        total = np.zeros(mass.shape)
        for weight in weights:
            if weight > 1e-16:  # or it is lost in rounding
                total += weight * mass
            mass = self._event @ mass
        return total

    def _factorise(self, time: float) -> Callable[[Floats], Floats]:
        """The resolvent ``(I - time L)**-1``: the law after an exponential time with this mean."""
        if self.fastest * time > _STIFF:
            elimination = Elimination(self.rates, np.full(len(self.leaving), 1 / time), self.places)
            return lambda mass: np.apply_along_axis(elimination.visits, 0, mass) / time
        matrix = scipy.sparse.diags_array(1 + time * self.leaving) - time * self.rates.T
        # The diagonal dominates. Unless SuperLU is told so, it can undo the order and take minutes.
        return factorised(matrix, pivot=0.0)

    def _implicit(self, mass: Floats, time: float) -> tuple[Floats, float]:
        """``exp(time L) = R sum of Laguerre_k(span) (1 - R)**k`` for the resolvent R; its error."""
        resolvent = self._resolvent(time / _SPAN)
        size = abs(mass).sum(axis=0) + _TINY
        term = total = resolvent(mass)
        for coefficient in scipy.special.eval_laguerre(np.arange(1, _TERMS), _SPAN):
            term = term - resolvent(term)
            total = total + coefficient * term
            error = float(np.max(abs(term).sum(axis=0) / size))
            if error < _TOLERANCE / 1000:  # only slow modes are left
                break
        return total, error

    def advance(self, mass: Floats, time: float) -> Floats:
        """The mass after some time."""
        self._repeats = self._repeats + 1 if time == self._last_time else 0
        self._last_time = time
        # A factorisation is much dearer on a plane than on a line, unless it is used again.
        most = _MOST_EVENTS * (len(self.places) ** 3 if self._repeats < _REPEATS else 0.25)
        while time > 0 and mass.any():
            if self.fastest * time <= most:
                step = time
                new = self._uniformised(mass, time)
            else:
                step = min(self.step, time)
                new, error = self._implicit(mass, step)
                if error > _TOLERANCE and step * self.fastest > 1:
                    self.step = step / 4
                    continue
                if error < _TOLERANCE / 100 and step == self.step:
                    self.step *= 4
            time -= step
            mass = np.where(abs(new) < _TINY, 0.0, new)
            if not self._is_signed:
                mass = mass.clip(0)  # what is negative is within the error
                mass /= mass.sum()
        return mass
