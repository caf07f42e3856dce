"""A graph whose last inputs are sources."""

import functools
import math
from collections.abc import Mapping

import attrs
import numpy as np

from masterflow._expression.graph import Program, Shape
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Floats
from masterflow._sources.dependent import Dependent
from masterflow._sources.independent import Finite, Source
from masterflow._sources.markov import Chain, Controlled
from masterflow._sources.orders import Cycle, Shuffle
from masterflow._sources.signals import DelayLine, Filter, Signal


@attrs.frozen(eq=False, slots=False)
class RandomGraph:
    """An array program whose last inputs are random. Each holds copies of one source."""

    program: Program
    sources: tuple[Source | Signal, ...]
    feeds: Mapping[int, Program] = attrs.Factory(dict)  # by source; with the same inputs

    @property
    def given(self) -> int:
        """The number of inputs that are not random."""
        return self.program.inputs - len(self.sources)

    @property
    def drawn(self) -> list[tuple[Source | Signal, Shape]]:
        """Each random input's source and shape."""
        shapes = self.program.shapes[self.given : self.program.inputs]
        return list(zip(self.sources, shapes, strict=True))

    def read_by(self, program: Program) -> set[int]:
        """The sources that a program with the same inputs reads."""
        return {k - self.given for k in program.last_use if self.given <= k < program.inputs}

    @functools.cached_property
    def needed(self) -> dict[int, Source | Signal]:
        """The sources that the outputs read, and those that feed them."""
        found = self.read_by(self.program)
        for k in sorted(self.feeds, reverse=True):
            if k in found:
                found |= self.read_by(self.feeds[k])
        return {k: self.sources[k] for k in sorted(found)}

    def fed(self, k: int, states: Floats) -> Floats:
        """What source k is fed at states, given as (state, component), if it reads only those."""
        if k not in self.feeds:
            return states[:, :0]
        feed = self.feeds[k]
        return evaluate_rows(feed, np.pad(states, [(0, 0), (0, feed.sizes[0] - states.shape[1])]))

    @np.errstate(all="ignore")
    def frozen_at(self, state: Floats) -> "RandomGraph":
        """With each controlled chain as it is at one state, to ask how long that remembers."""
        steered = {k: x for k, x in self.needed.items() if isinstance(x, Controlled)}
        sources = list(self.sources)
        for k, source in steered.items():
            sources[k] = source.frozen(self.fed(k, state[None]))
        return attrs.evolve(self, sources=tuple(sources)) if steered else self

    @functools.cached_property
    def memory(self) -> int:
        """The data after which its sources have forgotten nine tenths of the past."""
        dependent = (x for x in self.needed.values() if isinstance(x, Dependent))
        return max((x.memory(0.1) for x in dependent), default=0)

    @functools.cached_property
    def settling(self) -> int:
        """The data after which chains with a set start are within 0.1% of their long-run law."""
        chains = (x for x in self.needed.values() if isinstance(x, Chain))
        return max((x.settling(1e-3) for x in chains), default=0)

    @property
    def delay(self) -> int:
        """The most data after which an echo of the past may come that nothing before foretells."""
        total = 0
        for source in self.needed.values():
            match source:
                case Filter():
                    total += max(len(source.b), len(source.a)) - 1
                case DelayLine() | Cycle():
                    total += source.memory(0.1)
                case Chain():
                    total += min(source.transition.shape[0] - 1, source.memory(1e-3))
        return total

    @property
    def epoch(self) -> int:
        """The fewest steps in which data without replacement come round; 0 if there are none."""
        shuffled = {k: x.size for k, x in self.needed.items() if isinstance(x, Shuffle)}
        steps = (math.ceil(size / math.prod(self.drawn[k][1])) for k, size in shuffled.items())
        return min(steps, default=0)

    @property
    def flat_sources(self) -> tuple[Source, ...]:
        """One for each scalar. No signal may be needed."""
        assert not any(isinstance(x, Signal) for x in self.needed.values())
        flat: list[Source] = []
        for source, shape in self.drawn:
            flat += [Finite(1) if isinstance(source, Signal) else source] * math.prod(shape)
        return tuple(flat)
