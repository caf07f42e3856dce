"""Signals: sources with no randomness of their own. They count steps, or follow a *feed*."""

import math
from typing import Any, Self

import attrs
import numpy as np
import scipy

from masterflow._expression.arrays import Window, view
from masterflow._expression.graph import Node, Shape
from masterflow._expression.traced import Traced, paired
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.filters import Lattice
from masterflow._sources.dependent import Dependent
from masterflow._sources.sampler import FORGOTTEN, Memory, Sampler, in_turn


@attrs.frozen(eq=False)
class StepCount(Dependent):
    """The signal n."""

    is_datum: bool = True

    def sample(self, sampler: Sampler, shape: Shape, *feed: Node) -> Any:
        step = Node("input")
        sampler.memory.append(Memory(step, step + 1, lambda _: 0.0, False))
        return step


@attrs.frozen(eq=False)
class _Fed(Dependent):
    """A linear function of the past of a feed u, which has this shape."""

    shape: Shape
    is_stationary: bool = attrs.field()

    def in_the_long_run(self) -> Self:
        return attrs.evolve(self, is_stationary=True)

    def _fed(self, sampler: Sampler, feed: Node) -> Any:
        """Consecutive values of u, as (datum, entry). A stationary signal starts before step 0."""
        u = Traced(feed).reshape(-1, math.prod(self.shape))
        if self.is_stationary:
            sampler.lead += math.ceil(self.memory(FORGOTTEN) / len(u))
        return u

    def _remember(self, sampler: Sampler, past: Node, new: Any) -> None:
        memory = Memory(past, new.node, lambda _: np.zeros(past.shape), self.is_stationary)
        sampler.memory.append(memory)

    def _delayed(self, sampler: Sampler, u: Any, taps: int) -> Any:
        """As (datum, tap, entry), with the latest first."""
        count, width = u.shape
        line = u[::-1]
        if taps > 1:
            past = Node("input", shape=(taps, width))
            line = np.concatenate([line, Traced(past)[:-1]])
            self._remember(sampler, past, line[:taps])
        window = Window((count - 1) * width, (-width, width, 1))
        return Traced(view(line.node, (count, taps, width), window))


@attrs.frozen(eq=False)
class DelayLine(_Fed):
    """The signal ``(u(n), ..., u(n - taps + 1))``."""

    taps: int

    def memory(self, tolerance: float) -> int:
        return self.taps - 1

    def sample(self, sampler: Sampler, shape: Shape, *feed: Node) -> Any:
        return self._delayed(sampler, self._fed(sampler, *feed), self.taps)


@attrs.frozen(eq=False)
class Filter(_Fed):
    """The signal ``y(n) = b[0] u(n) + b[1] u(n - 1) + ... - a[1] y(n - 1) - ...``.

    With a ``lattice`` it is carried in that form. With complex coefficients, the first axis of u
    and y holds their real and imaginary parts.
    """

    b: Array
    a: Array
    lattice: Lattice | None
    radii: Floats  # of its poles

    @property
    def is_complex(self) -> bool:
        """Whether any coefficient is."""
        return np.iscomplexobj(self.b) or np.iscomplexobj(self.a)

    def _sum(self, coefficients: Any, lines: Any) -> Any:
        """Over the taps of values as (..., tap, entry)."""
        if not np.iscomplexobj(coefficients):
            return coefficients @ lines
        real, imag = np.split(lines, 2, axis=-1)
        total = coefficients @ paired(real, imag)
        return np.concatenate(total.halves, axis=-1)

    def memory(self, tolerance: float) -> int:
        times = -1 / np.log(self.radii[self.radii > 0])
        longest = times.max(initial=0.0)
        # Poles in series delay a pulse by the sum of their times, with about a gamma law.
        decay = longest and longest * scipy.special.gammainccinv(times.sum() / longest, tolerance)
        return len(self.b) + len(self.a) - 2 + math.ceil(float(decay))

    def sample(self, sampler: Sampler, shape: Shape, *feed: Node) -> Any:
        u = self._fed(sampler, *feed)
        if len(self.a) == 1:
            return self._sum(self.b, self._delayed(sampler, u, len(self.b)))
        past = Node("input", shape=(len(self.a) - 1, u.shape[1]))
        state: Any = Traced(past)
        outputs = []
        if lattice := self.lattice:
            passed = []
            for x in in_turn(u, "a filter with poles"):
                turned = lattice.rotation @ np.concatenate([state, x[None]])
                state = turned[:-1]
                outputs.append(lattice.ladder @ state)
                passed.append(turned[-1])
            self._remember(sampler, past, state)
            line = self._delayed(sampler, np.stack(passed), len(lattice.taps))
            return np.stack(outputs) + lattice.taps @ line
        moving = self._sum(self.b, self._delayed(sampler, u, len(self.b)))
        for x in in_turn(moving, "a filter with poles"):
            outputs.append(x - self._sum(self.a[1:], state))
            state = np.concatenate([outputs[-1][None], state[:-1]])
        self._remember(sampler, past, state)
        return np.stack(outputs)


Signal = StepCount | DelayLine | Filter
