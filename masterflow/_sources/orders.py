"""The rows of a table in an order: in turn, or reshuffled for each epoch."""

import math
from typing import Any, Self

import attrs
import numpy as np

from masterflow._expression.graph import Node, Shape
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats, Integers
from masterflow._sources.dependent import Dependent
from masterflow._sources.independent import Finite
from masterflow._sources.lags import Stretches
from masterflow._sources.sampler import Memory, Sampler

# Each round of a shuffle halves its distance from uniform.
_FEWEST_ROUNDS = 24
_SPARE_ROUNDS = 12  # beyond the bits of the size


def _fraction(x: Any) -> Any:
    return x - np.floor(x)


def _divided(whole: Any, size: int) -> tuple[Any, Any]:
    """The quotient and the remainder of a whole number."""
    quotient = np.floor((whole + 0.5) / size)
    return quotient, whole - size * quotient


@attrs.frozen(eq=False, slots=False)
class Cycle(Finite, Dependent):
    """The atoms in turn, from a given start or a random one."""

    start: int | None = attrs.field(default=None, kw_only=True)
    is_settled: bool = attrs.field(default=False, kw_only=True)  # any number of steps past it

    @property
    def is_stationary(self) -> bool:
        return self.start is None or self.is_settled

    def in_the_long_run(self) -> Self:
        return attrs.evolve(self, is_settled=True)

    def memory(self, tolerance: float) -> int:
        return self.size

    def lags(self, rows: Integers, fed: Floats) -> Stretches:
        return Stretches(len(rows), rows.shape[1], 1)

    def sample(self, sampler: Sampler, shape: Shape = (), *feed: Node) -> Any:
        row = Node("input")
        count = math.prod(shape)
        anywhere = Finite(self.size).sample

        def first(start: Sampler) -> Any:
            if self.start is None:
                return anywhere(start)
            steps = Traced(anywhere(start)) if sampler.any_phase or self.is_settled else 0
            return _divided(self.start + count * steps, self.size)[1]

        def later(offsets: Any) -> Any:
            ahead = Traced(row) + offsets % self.size
            return np.where(ahead < self.size, ahead, ahead - self.size)

        sampler.memory.append(Memory(row, later(count).node, first, self.is_stationary))
        return later(np.arange(count)) if shape else row


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Record(Cycle):
    """Independent stretches of stationary data, end to end. It stands in for signals."""

    remembered: int  # roughly, the steps that its signals remember
    period: float  # the steps after which a Trajectory in it repeats; inf if there is none
    error: float  # of an average over it, relative to the spread of what is averaged
    gives_mean: bool = True  # or else that is found exactly, and the record gives only the noise

    def lags(self, rows: Integers, fed: Floats) -> Stretches:
        return Stretches(len(rows), rows.shape[1], self.remembered)


@attrs.frozen(eq=False, slots=False)
class Shuffle(Finite, Dependent):
    """Each atom once in an epoch, in an order that is fresh for each epoch."""

    @property
    def is_stationary(self) -> bool:
        return True

    def sample(self, sampler: Sampler, shape: Shape = (), *feed: Node) -> Any:
        """The swap-or-not shuffle of Hoang, Morris and Rogaway (2012), which stores no order.

        Each round pairs the rows, and swaps each pair or not. A member's keys are random, and
        turn by a random angle in each epoch.
        """
        size = self.size
        count = math.prod(shape)
        seen = Node("input")
        keys = Node("input", shape=(max(size.bit_length() + _SPARE_ROUNDS, _FEWEST_ROUNDS), 3))

        def first(start: Sampler) -> Any:
            steps = Traced(Finite(size).sample(start)) if sampler.any_phase else 0
            return count * (steps - sampler.lead)

        sampler.memory.append(Memory(seen, seen + count, first, True))
        sampler.memory.append(Memory(keys, keys, lambda start: start.uniform(keys.shape), True))
        epoch, row = _divided(Traced(seen) + (np.arange(count) if shape else 0), size)
        for phase, turn, slope in Traced(keys):
            key = size * _fraction(phase + epoch * turn)
            partner = np.minimum(np.floor(key), size - 1) - row
            partner = np.where(partner < 0, partner + size, partner)
            row = np.where(_fraction(slope * np.maximum(row, partner) + key) < 0.5, partner, row)
        return row
