"""What the wrappers of an `UpdateRule` do to Q."""

import abc
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.complex_maths import scale_of, squared
from masterflow._expression.numpy_reader import split_rows
from masterflow._expression.traced import Traced, nodes_of
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws
from masterflow._model.functions import UserFunction
from masterflow._model.labels import Dimensions
from masterflow._model.trees import beside, under
from masterflow._numerics.arrays import Array
from masterflow._sources import Finite

Parts = Mapping[str, Any]


@attrs.frozen(eq=False, slots=False)
class Wrapper(abc.ABC):
    """A map of Q. Its randomness is one more source, for exact methods to sum over."""

    method: str  # that made it
    arguments: tuple[str, ...]  # of that call, as text
    part: tuple[str, ...] | None  # the names that it acts on; None for all

    @abc.abstractmethod
    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        """The new Q of each array in ``q``, and the next value of each part that it adds.

        ``offered`` holds the state, the data and the parameters.
        """

    @property
    def memories(self) -> Mapping[str, Any]:
        """The start of each. For a part w, the memory m is the part ``w_m``, whose gain is 1."""
        return {}

    def chosen(self, leaves: Collection[str]) -> list[str]:
        """Those that it acts on."""
        return under(self.part, leaves, f"The part of {self.method}")

    def added(self, leaves: Collection[str]) -> dict[str, tuple[str, Any]]:
        """The parts that it adds, each with the array that it belongs to, and its start."""
        chosen = self.chosen(leaves)
        return {
            beside(x, name): (x, start) for name, start in self.memories.items() for x in chosen
        }

    def __str__(self) -> str:
        names = self.part or ()
        part = [f"part={names[0] if len(names) == 1 else list(names)!r}"] if names else []
        return f"{self.method}({', '.join([*self.arguments, *part])})"


def _joined(q: Parts) -> Any:
    """All components, as one vector."""
    return np.concatenate([x.reshape(-1) for x in q.values()])


@attrs.frozen(eq=False, slots=False)
class Scaled(Wrapper):
    """``function(...) * Q``."""

    function: UserFunction

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        factor = self.function.trace(offered)
        if factor.ndim:
            raise ModelError(
                f"{self.function.label} must return one number; got shape {factor.shape}. For a "
                "gain for each component, multiply inside the rule, or use preconditioned."
            )
        return {part: factor * x for part, x in q.items()}


@attrs.frozen(eq=False, slots=False)
class Preconditioned(Wrapper):
    """``matrix @ Q``."""

    matrix: Array
    axes: Dimensions

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        draws.axes.append(("the matrix of preconditioned", self.axes))
        n = len(self.matrix)
        size = sum(x.size for x in q.values())
        if len(q) > 1 and n == size:
            pieces = split_rows((self.matrix @ _joined(q))[None], [x.shape for x in q.values()])
            return {part: x[0] for part, x in zip(q, pieces, strict=True)}
        for part, x in q.items():
            if n not in (x.size, *x.shape[:1]):
                choice = ", or choose arrays with `part`" if len(q) > 1 else ""
                raise ModelError(
                    f"preconditioned got a matrix of shape {self.matrix.shape}, but {part!r} has "
                    f"shape {x.shape}. Give a matrix of shape {(size, size)}{choice}."
                )
        return {part: (self.matrix @ x.reshape(n, -1)).reshape(x.shape) for part, x in q.items()}


@attrs.frozen(eq=False, slots=False)
class WithNoise(Wrapper):
    """``Q + noise``."""

    distribution: Distribution

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        draws.axes.append(("the noise", self.distribution._axes))
        return {part: x + self._noise(part, x, draws) for part, x in q.items()}

    def _noise(self, part: str, q: Traced, draws: Draws) -> Traced:
        shape = self.distribution.shape
        copies = q.shape[: q.ndim - len(shape)]
        if copies + shape != q.shape:
            raise ModelError(
                f"with_noise got a distribution of shape {shape}, but {part!r} has shape "
                f"{q.shape}. Give that shape, or a scalar distribution for every component."
            )
        (noise,) = draws.repeated(math.prod(copies), lambda: [self.distribution._draw(draws)])
        return noise.reshape(q.shape)


@attrs.frozen(eq=False, slots=False)
class RandomCoordinate(Wrapper):
    """Q in one coordinate of all the arrays, and 0 in the others."""

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        size = sum(x.size for x in q.values())
        chosen = draws(Finite(size))
        numbers = split_rows(np.arange(size)[None], [x.shape for x in q.values()])
        return {
            part: np.where(chosen == own[0], q[part], 0.0)
            for part, own in zip(q, numbers, strict=True)
        }


def _square(arrays: Iterable[Any]) -> Any:
    """The squared length of several arrays together."""
    return sum(np.sum(squared(x)) for x in arrays)


@attrs.frozen(eq=False, slots=False)
class Clipped(Wrapper):
    """``Q min(1, norm / |Q|)``."""

    norm: float

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        # The direction of one real number is known even if it is infinite.
        if sum(x.size for x in nodes_of(q.values())) == 1:
            return {part: np.clip(x, -self.norm, self.norm) for part, x in q.items()}
        scale = scale_of(_square(q.values()) + self.norm * self.norm)  # so that no square overflows
        square = _square(scale * x for x in q.values())
        limit = scale * self.norm
        factor = limit / np.sqrt(np.maximum(square, limit * limit))  # smooth at Q = 0
        return {part: factor * x for part, x in q.items()}


@attrs.frozen
class Magnified:
    """``Q(r s) / r`` for some parts. With r a power of two, the scaling itself is exact."""

    parts: tuple[str, ...]
    factor: float
