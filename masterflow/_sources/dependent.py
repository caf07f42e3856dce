"""The one interface to data whose value at one step tells of that at another."""

import abc
from typing import Any, Self

from masterflow._expression.graph import Node, Shape
from masterflow._numerics.arrays import Floats, Integers
from masterflow._sources.lags import Lags
from masterflow._sources.sampler import Sampler


class Dependent(abc.ABC):
    """A source that remembers. An array of it holds consecutive data, in C order.

    A simulation asks for its `sample`. Theory asks for its stationary law, `in_the_long_run`, and
    for its sums over `lags`. A source whose lags have no formula is first replaced by a `Record`.
    """

    @property
    def is_stationary(self) -> bool:
        """Whether it has the same law at every step."""
        return False

    def in_the_long_run(self) -> Self:
        """The same source, which starts in its stationary law."""
        return self

    def memory(self, tolerance: float) -> int:
        """The data after which it has forgotten its past to this share; 0 if that is not known."""
        return 0

    @abc.abstractmethod
    def sample(self, sampler: Sampler, shape: Shape, *feed: Node) -> Any:
        """As many data as the shape holds. It adds what it carries to the sampler's memory."""

    def lags(self, rows: Integers, fed: Floats) -> Lags:
        """For these of its atoms, as (stretch, step), while it is ``fed`` constant values."""
        raise NotImplementedError


def is_dependent(source: object) -> bool:
    """Whether a source remembers."""
    return isinstance(source, Dependent)


def is_stationary(source: object) -> bool:
    """Whether a source of any kind has the same law at every step."""
    return not isinstance(source, Dependent) or source.is_stationary
