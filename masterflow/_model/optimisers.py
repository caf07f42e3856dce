"""The wrappers that act on all parts together, and may add parts of their own."""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from masterflow._expression.functions import scale_of
from masterflow._model.draws import Draws
from masterflow._sources import StepCount

Parts = Mapping[str, Any]


@attrs.frozen(eq=False, slots=False)
class Optimiser(abc.ABC):
    """A map of Q. For each part w it adds the parts ``w_<memory>``, whose gain is 1."""

    memories: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def apply(self, q: Parts, state: Parts, draws: Draws) -> dict[str, Any]:
        """The new Q of each part in ``q``; and the next value of each part that it adds."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The call that made it."""


def _square(arrays: Iterable[Any]) -> Any:
    """The squared length of several arrays together."""
    return sum(np.sum(x * x) for x in arrays)


@attrs.frozen(eq=False, slots=False)
class Clipped(Optimiser):
    """``Q min(1, norm / |Q|)``."""

    norm: float

    def apply(self, q: Parts, state: Parts, draws: Draws) -> dict[str, Any]:
        if sum(x.size for x in q.values()) == 1:  # the direction is known even if Q is infinite
            return {part: np.clip(x, -self.norm, self.norm) for part, x in q.items()}
        scale = scale_of(_square(q.values()) + self.norm * self.norm)  # so that no square overflows
        square = _square(scale * x for x in q.values())
        limit = scale * self.norm
        factor = limit / np.sqrt(np.maximum(square, limit * limit))  # smooth at Q = 0
        return {part: factor * x for part, x in q.items()}

    def describe(self) -> str:
        return f"clipped({self.norm})"


@attrs.frozen(eq=False, slots=False)
class HeavyBall(Optimiser):
    """``v' = decay v + Q``: Polyak (1964); with ``nesterov``, Sutskever et al. (2013)."""

    memories = ("velocity",)
    decay: float
    nesterov: bool

    def apply(self, q: Parts, state: Parts, draws: Draws) -> dict[str, Any]:
        new: dict[str, Any] = {}
        for part, x in q.items():
            v = self.decay * state[f"{part}_velocity"] + x
            new[f"{part}_velocity"] = v
            new[part] = x + self.decay * v if self.nesterov else v
        return new

    def describe(self) -> str:
        if self.nesterov:
            return f"with_momentum({self.decay}, nesterov=True)"
        return f"with_momentum({self.decay})"


def _moving_average(old: Any, new: Any, decay: float) -> Any:
    return decay * old + (1 - decay) * new


@attrs.frozen(eq=False, slots=False)
class RMSProp(Optimiser):
    """``Q / (sqrt(s') + epsilon)``: Tieleman and Hinton (2012)."""

    memories = ("square",)
    square_decay: float
    epsilon: float

    def apply(self, q: Parts, state: Parts, draws: Draws) -> dict[str, Any]:
        new: dict[str, Any] = {}
        for part, x in q.items():
            s = _moving_average(state[f"{part}_square"], x * x, self.square_decay)
            new |= {part: x / (np.sqrt(s) + self.epsilon), f"{part}_square": s}
        return new

    def describe(self) -> str:
        return f"rmsprop({self.square_decay}, epsilon={self.epsilon})"


def _bias_correction(decay: float, count: Any) -> Any:
    """``1 / (1 - decay**count)``, with all its digits."""
    return -1 / np.expm1(count * math.log(decay)) if decay else 1.0


@attrs.frozen(eq=False, slots=False)
class Adam(Optimiser):
    """Algorithm 1 of Kingma and Ba (2015)."""

    memories = ("velocity", "square")
    decay: float
    square_decay: float
    epsilon: float

    def apply(self, q: Parts, state: Parts, draws: Draws) -> dict[str, Any]:
        count = draws(StepCount(is_datum=False)) + 1
        first = _bias_correction(self.decay, count)
        second = _bias_correction(self.square_decay, count)
        new: dict[str, Any] = {}
        for part, x in q.items():
            v = _moving_average(state[f"{part}_velocity"], x, self.decay)
            s = _moving_average(state[f"{part}_square"], x * x, self.square_decay)
            new |= {f"{part}_velocity": v, f"{part}_square": s}
            new[part] = first * v / (np.sqrt(second * s) + self.epsilon)
        return new

    def describe(self) -> str:
        return f"adam({self.decay}, {self.square_decay}, epsilon={self.epsilon})"
