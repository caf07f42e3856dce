"""The law of a sparse Markov chain in continuous time."""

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

_MOST_EVENTS = 400  # of the fastest state, up to which they are taken one by one
_TERMS, _SPAN = 8, 2.0
_TOLERANCE = 2e-6  # of the mass, in one implicit step


class Relaxation:
    """For rates among states at ``places``. Mass is conserved, and never negative."""

    def __init__(self, rates: Any, places: Array, first_step: float = 0.0) -> None:
        self.rates, self.places, self.out = rates, places, rates.sum(axis=1)
        self.fastest = float(self.out.max()) or 1.0
        self.step = first_step or 8 / self.fastest  # of the implicit method
        self._time, self._repeats = 0.0, 0
        self._resolvent = functools.lru_cache(maxsize=4)(self._factorise)

    @functools.cached_property
    def _event(self) -> Any:
        stays = scipy.sparse.diags_array(self.fastest - self.out)
        return ((self.rates + stays) / self.fastest).T.tocsr()

    def _uniformised(self, mass: Floats, time: float) -> Floats:
        """A Poisson number of events, all at the fastest rate."""
        mean = self.fastest * time
        counts = np.arange(int(mean + 7 * math.sqrt(mean) + 10))
        weights = np.exp(counts * math.log(mean) - mean - scipy.special.gammaln(counts + 1))
        spend(in_numpy(6 * len(counts), len(mass)))
        total = np.zeros(len(mass))
        for weight in weights:
            if weight > 1e-16:
                total += weight * mass
            mass = self._event @ mass
        return total

    def _factorise(self, time: float) -> Callable[[Floats], Floats]:
        """The law after an exponential time with this mean."""
        if self.fastest * time > 1e9:  # LU would lose a slow escape in rounding
            elimination = Elimination(self.rates, np.full(len(self.out), 1 / time), self.places)
            return lambda mass: elimination.visits(mass) / time
        matrix = scipy.sparse.diags_array(1 + time * self.out) - time * self.rates.T
        # The diagonal dominates. Unless SuperLU is told so, it can undo the order and take minutes.
        return factorised(matrix, pivot=0.0)

    def _implicit(self, mass: Floats, time: float) -> tuple[Floats, float]:
        """``exp(time L) = R sum of Laguerre_k(span) (1 - R)^k``, for the resolvent R; its error."""
        resolvent = self._resolvent(time / _SPAN)
        term = total = resolvent(mass)
        for coefficient in scipy.special.eval_laguerre(np.arange(1, _TERMS), _SPAN):
            term = term - resolvent(term)
            total = total + coefficient * term
            if abs(term).sum() < _TOLERANCE / 1000:  # only slow modes are left
                break
        return total, float(abs(term).sum())

    def advance(self, mass: Floats, time: float) -> Floats:
        """The mass after some time."""
        self._repeats, self._time = self._repeats + 1 if time == self._time else 0, time
        # A factorisation pays once the same time is asked for again and again.
        most = _MOST_EVENTS * (len(self.places) ** 3 if self._repeats < 8 else 0.25)
        while time > 0 and mass.any():
            if self.fastest * time <= most:
                mass, time = self._uniformised(mass, time), 0.0
            else:
                step = min(self.step, time)
                new, error = self._implicit(mass, step)
                if error > _TOLERANCE and step * self.fastest > 1:
                    self.step = step / 4
                    continue
                self.step *= 4 if error < _TOLERANCE / 100 and step == self.step else 1
                mass, time = np.maximum(new, 0.0), time - step  # what is cut is within the error
            mass[mass < 1e-200] = 0.0
            mass /= mass.sum()
        return mass
