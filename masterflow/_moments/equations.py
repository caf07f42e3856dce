"""The equations for a mean and a covariance matrix, whatever the data."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from masterflow._moments.atoms import Moves
from masterflow._moments.entries import Entries, Pairs
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix


class CentralMoments(NamedTuple):
    """With ``v = s - mean``: the means of 1, v and v v', each times the indicator of a chain state.

    So a state at 1e8 keeps a variance of 1.
    """

    mean: Floats
    shares: Floats  # (state,)
    first: Floats  # (state, component)
    second: Floats  # (state, entry)


Step = Callable[[CentralMoments], CentralMoments]


class Equations(abc.ABC):
    """They give changes, which keep their digits at a tiny gain. Gains are by component."""

    moves: Moves
    entries: Entries
    slope: Matrix  # the Jacobian of E Q, in the long run
    basis: Matrix | None = None  # the components are the state's coordinates in its columns

    @abc.abstractmethod
    def first_change(self, first: Floats, gains: Floats) -> Floats:
        """The change of the first moments that they cause themselves."""

    @abc.abstractmethod
    def second_change(self, second: Floats, gains: Floats) -> Floats:
        """The same for the second moments."""

    @abc.abstractmethod
    def changes(self, now: CentralMoments, gains: Floats) -> tuple[Floats, Floats]:
        """The whole changes of the first and second moments, about the present mean."""

    @abc.abstractmethod
    def stepper(self, gains: Floats) -> Step:
        """One step of the algorithm. The new moments are taken about the new mean."""


class IndependentEquations(Equations):
    """For independent data.

    With the gains G, the mean slope J and a minibatch of B,

        m <- m + G E Q(m),
        S <- S + G J S + S J' G + G (J S J' + N / B) G,

    where the *noise* N is the covariance of Q over the data, averaged over the states. A subclass
    gives the terms ``left S right'`` of N as ``pairs``, and the others in `_noise` and `_jump`.
    """

    def __init__(self, slope: Matrix, entries: Entries, batch: int, pairs: Pairs) -> None:
        self.moves = Moves.of({})
        self.slope = slope
        self.entries = entries
        self._batch = batch
        self._once = entries.sandwich([(slope, None)])
        self._twice = entries.sandwich([(slope, slope), *((a / batch, b) for a, b in pairs)])

    @abc.abstractmethod
    def _noise(self, second: Floats) -> Floats:
        """The other terms of N that are proportional to S."""

    @abc.abstractmethod
    def _jump(self, mean: Floats, second: Floats) -> tuple[Floats, Floats]:
        """``E Q(m)``, and all the other terms of N, as new arrays."""

    def _at(self, gains: Floats) -> Callable[[Floats, Floats], Floats]:
        """From S and the other terms of N, which it overwrites, to the change of S.

        The result is yet to be made symmetric. A large step is bound by its passes over memory, so
        factors are single numbers where they can be, and are multiplied out beforehand.
        """
        once: Any = 2 * gains[0]
        twice = gains[0] ** 2
        if (gains != gains[0]).any():
            once = self.entries.outer(gains, np.full(len(gains), 2.0))
            twice = self.entries.outer(gains, gains)
        scale = twice / self._batch

        def linear(second: Floats) -> Any:
            return self._twice(second) * twice + self._once(second) * once

        # In single modes, each variance feeds only itself.
        factors = linear(np.ones(len(gains))) if len(self.entries) == len(gains) else None

        def change(second: Floats, noise: Floats) -> Floats:
            noise *= scale
            noise += linear(second) if factors is None else factors * second
            return noise

        return change

    def first_change(self, first: Floats, gains: Floats) -> Floats:
        return np.asarray(gains * (self.slope @ first[0]))[None]

    def second_change(self, second: Floats, gains: Floats) -> Floats:
        return self.entries.symmetric(self._at(gains)(second[0], self._noise(second[0])))[None]

    def changes(self, now: CentralMoments, gains: Floats) -> tuple[Floats, Floats]:
        drift, noise = self._jump(now.mean, now.second[0])
        first = gains * drift[None]
        second = self.entries.symmetric(self._at(gains)(now.second[0], noise))
        return first, second + self.entries.outer(first, first)

    def stepper(self, gains: Floats) -> Step:
        change = self._at(gains)

        def step(now: CentralMoments) -> CentralMoments:
            mean, shares, first, (second,) = now
            new_mean, noise = self._jump(mean, second)
            new_mean *= gains  # in place, since a large step is bound by memory
            new_mean += mean
            new_second = change(second, noise)
            new_second += second
            return CentralMoments(new_mean, shares, first, self.entries.symmetric(new_second)[None])

        return step
