"""What the search for a grid needs from a method, and what it gets back."""

import abc
from typing import ClassVar, NamedTuple

import attrs
import numpy as np

from masterflow._grids.basins import Basins
from masterflow._grids.domain import Domain, End
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law

_GOAL_OF_TRANSIENT_BINS = 1e-3  # early steps are spikes, which no grid resolves well


@attrs.frozen(kw_only=True)
class Plan:
    """How a scheme is refined. Counts of cells are along one axis."""

    density: float  # of the first grid, in cells a width
    fewest: int
    most: int
    ratio: float  # of the cells of one grid to those of the one before
    order: float  # the highest order of convergence that is believed
    goal: float  # the relative error at which to stop


class GridSolution(NamedTuple):
    """An answer on one grid."""

    domain: Domain
    law: Law
    sides: Floats  # (component, end): the mass held at an open end, in one step at most
    quartiles: Floats = np.zeros((0, 3))  # (component, 3), of the last row; a passage has none
    at_wall: float = 0.0  # the mass that a step leaves on a wall

    @property
    def held(self) -> float:
        """The mass held at all open ends."""
        return min(float(self.sides.sum()), 1.0)

    def held_at(self, kind: End) -> Floats:
        """As `sides`, for the ends of one kind."""
        return np.where(self.domain.kinds == kind, self.sides, 0.0)

    @property
    def spreads(self) -> Floats:
        """The interquartile ranges."""
        return np.asarray(np.ptp(self.quartiles, axis=1))


class Scheme(abc.ABC):
    """A discretisation of one request."""

    plans: ClassVar[dict[int, Plan]]  # by the number of components

    def __init__(self, basins: Basins) -> None:
        self.basins = basins
        self.problem = basins.problem
        self.request = basins.request
        self.plan = self.plans[self.problem.size]
        if self.request.verb == "evolve" and (self.request.axes or self.request.quantiles):
            self.plan = attrs.evolve(self.plan, goal=_GOAL_OF_TRANSIENT_BINS)

    @abc.abstractmethod
    def solve(self, domain: Domain) -> GridSolution:
        """The answer on one grid."""

    @abc.abstractmethod
    def can_afford(self, domain: Domain) -> bool:
        """Whether a finer or wider grid than was asked for is worth its time."""

    def require(self, law: Law) -> None:  # noqa: B027
        """Refuse an answer that the scheme cannot stand by."""

    @abc.abstractmethod
    def with_own_errors(self, law: Law, domain: Domain, coarse: GridSolution) -> Law:
        """The answer on the last grid, with its quadrature error and all else but the grid's.

        ``coarse`` is the answer before the grid was refined.
        """
