"""What the wrappers of an `UpdateRule` do to the Q of one part."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws
from masterflow._model.functions import UserFunction
from masterflow._model.labels import Dimensions
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._sources import Finite


@attrs.frozen(eq=False, slots=False)
class Wrapper(abc.ABC):
    """A map of one part's Q. Its randomness is one more source, for exact methods to sum over."""

    part: str

    @abc.abstractmethod
    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        """The new Q. ``offered`` holds the state, the data and the parameters."""

    @abc.abstractmethod
    def describe(self) -> tuple[str, str]:
        """The method that made this wrapper, and its argument."""


@attrs.frozen(eq=False, slots=False)
class Signed(Wrapper):
    """``sign(Q)``."""

    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        return np.sign(q)

    def describe(self) -> tuple[str, str]:
        return "signed", ""


@attrs.frozen(eq=False, slots=False)
class Scaled(Wrapper):
    """``function(...) * Q``."""

    function: UserFunction

    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        factor = self.function.trace(offered)
        if factor.ndim:
            raise ModelError(
                f"{self.function.label} must return one number; got shape {factor.shape}. For a "
                "gain for each component, multiply inside the rule, or use preconditioned."
            )
        return factor * q

    def describe(self) -> tuple[str, str]:
        return "scaled", brief(self.function.function)


@attrs.frozen(eq=False, slots=False)
class Preconditioned(Wrapper):
    """``matrix @ Q``."""

    matrix: Floats
    axes: Dimensions

    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        if len(self.matrix) not in (q.size, *q.shape[:1]):
            raise ModelError(
                f"preconditioned got a matrix of shape {self.matrix.shape}, but {self.part!r} has "
                f"shape {q.shape}. Give a matrix of shape {(q.size, q.size)}."
            )
        draws.axes.append(("the matrix of preconditioned", self.axes))
        return (self.matrix @ q.reshape(len(self.matrix), -1)).reshape(q.shape)

    def describe(self) -> tuple[str, str]:
        return "preconditioned", brief(self.matrix)


@attrs.frozen(eq=False, slots=False)
class WithNoise(Wrapper):
    """``Q + noise``."""

    distribution: Distribution

    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        shape = self.distribution.shape
        copies = q.shape[: q.ndim - len(shape)]
        if copies + shape != q.shape:
            raise ModelError(
                f"with_noise got a distribution of shape {shape}, but {self.part!r} has shape "
                f"{q.shape}. Give that shape, or a scalar distribution for every component."
            )
        draws.axes.append(("the noise", self.distribution._axes))
        (noise,) = draws.repeated(math.prod(copies), lambda: [self.distribution._draw(draws)])
        return q + noise.reshape(q.shape)

    def describe(self) -> tuple[str, str]:
        return "with_noise", repr(self.distribution)


@attrs.frozen(eq=False, slots=False)
class RandomCoordinate(Wrapper):
    """Q in one coordinate, and 0 in the others."""

    def apply(self, q: Traced, offered: Mapping[str, Any], draws: Draws) -> Any:
        chosen = draws(Finite(q.size))
        return np.where(chosen == np.arange(q.size).reshape(q.shape), q, 0.0)

    def describe(self) -> tuple[str, str]:
        return "random_coordinate", ""


@attrs.frozen
class Magnified:
    """``Q(r s) / r`` for some parts. With r a power of two, the scaling itself is exact."""

    parts: tuple[str, ...]
    factor: float
