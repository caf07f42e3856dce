"""What the equations for a mean and a covariance matrix offer, whatever the data."""

import abc
from typing import NamedTuple

from masterflow._moments.atoms import Moves
from masterflow._moments.entries import Entries
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix


class Moments(NamedTuple):
    """With ``v = s - mean``: the means of 1, v and v v', each times the indicator of a chain state.

    So a state at 1e8 keeps a variance of 1.
    """

    mean: Floats
    shares: Floats  # (state,)
    first: Floats  # (state, component)
    second: Floats  # (state, entry)


class Equations(abc.ABC):
    """They give changes, which keep their digits at a tiny gain. Gains are by component."""

    moves: Moves
    entries: Entries
    slope: Matrix  # the Jacobian of E Q, in the long run
    basis: Matrix | None = None  # the components are the state's coordinates in its columns

    @abc.abstractmethod
    def drift(self, first: Floats, gains: Floats) -> Floats:
        """The change of first moments that they cause themselves."""

    @abc.abstractmethod
    def spread(self, second: Floats, gains: Floats) -> Floats:
        """The same for second moments."""

    @abc.abstractmethod
    def forcing(self, now: Moments, gains: Floats) -> tuple[Floats, Floats]:
        """The whole change of the first moments, and what lower moments add to the second."""

    @abc.abstractmethod
    def step(self, now: Moments, gains: Floats) -> Moments:
        """One step of the algorithm. The new second moments are taken about the new mean."""
