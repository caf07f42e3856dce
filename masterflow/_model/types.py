"""What users may pass, as the public signatures name it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import ArrayLike

T = TypeVar("T")


class Sparse(Protocol):
    """A SciPy sparse array or matrix."""

    def tocsr(self) -> object:
        """By rows."""


class Graph(Protocol):
    """A networkx graph."""

    def is_directed(self) -> bool:
        """Whether its edges have a direction."""


class SciPyDistribution(Protocol):
    """A univariate one from `scipy.stats`."""

    def support(self) -> object:
        """Its ends."""


class DataFrameLike(Protocol):
    """A DataFrame or a Dataset."""

    def keys(self) -> object:
        """The names of its columns."""


PerPart: TypeAlias = T | Mapping[Any, "PerPart[T]"]
States: TypeAlias = PerPart[ArrayLike]
Formula: TypeAlias = Callable[..., States]  # its arguments are parts and fields, by name
TableLike: TypeAlias = Mapping[str, ArrayLike] | DataFrameLike
MatrixLike: TypeAlias = ArrayLike | Sparse
Bounds: TypeAlias = Mapping[str, tuple[float, float]]
