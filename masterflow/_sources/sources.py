"""Sources: the inputs from which all randomness is built.

Distributions and measures express their values as graph nodes of sources. A simulation then
samples the sources, and theory sums or integrates over them.

Some sources remember the past. An array of such a source holds consecutive data, in C order. A
*signal* is no random variable of its own: it counts the steps, or follows the nodes it is *fed*.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import counted_apart
from masterflow._expression.graph import Program, Shape
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._numerics.chains.mixing import mixing_time
from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import closed_classes
from masterflow._numerics.filters import Lattice

_MOST_FROZEN = 25_000_000  # transitions of a controlled chain that are written out: 300 MB


@attrs.frozen(eq=False, slots=False)
class Continuous:
    """A variable given by its quantile and distribution functions, from below and from above."""

    quantile: Callable[[Floats], Floats]
    upper_quantile: Callable[[Floats], Floats]
    below: Callable[[Floats], Floats]
    above: Callable[[Floats], Floats]
    has_density: bool = True
    from_normal: Callable[[Any], Any] | None = None  # a sample, in operations that compile


def _normal_quantile(u: Floats) -> Floats:
    return np.asarray(scipy.special.ndtri(u))


@attrs.frozen(eq=False, slots=False)
class Gaussian(Continuous):
    """A standard normal variable."""

    quantile: Callable[[Floats], Floats] = _normal_quantile
    upper_quantile: Callable[[Floats], Floats] = lambda u: -_normal_quantile(u)
    below: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(z)
    above: Callable[[Floats], Floats] = lambda z: scipy.special.ndtr(-z)


@attrs.frozen(eq=False, slots=False)
class Flat(Continuous):
    """A variable that is uniform between 0 and 1."""

    quantile: Callable[[Floats], Floats] = lambda u: u
    upper_quantile: Callable[[Floats], Floats] = lambda u: 1 - u
    below: Callable[[Floats], Floats] = lambda z: np.clip(z, 0.0, 1.0)
    above: Callable[[Floats], Floats] = lambda z: np.clip(1 - z, 0.0, 1.0)


@attrs.frozen(eq=False, slots=False)
class Finite:
    """One of the atoms 0 to ``size - 1``, drawn afresh at each step. None has probability 0."""

    size: int
    weights: Floats | None = None  # None: all alike
    formulas: Array | None = None  # symbolic probabilities

    @functools.cached_property
    def probabilities(self) -> Floats:
        """The share of the time that each atom takes in the long run."""
        return np.full(self.size, 1 / self.size) if self.weights is None else self.weights

    def quantile(self, u: Floats) -> Floats:
        """The atom at which the distribution function passes ``u``."""
        return np.searchsorted(np.cumsum(self.probabilities)[:-1], u, side="right").astype(float)


@attrs.frozen(eq=False, slots=False)
class Cycle(Finite):
    """The atoms in turn, from a given start or a random one."""

    start: int | None = attrs.field(default=None, kw_only=True)
    is_settled: bool = attrs.field(default=False, kw_only=True)  # any number of steps past it


@attrs.frozen(eq=False, slots=False)
class Shuffle(Finite):
    """Each atom once in an epoch, in an order that is fresh for each epoch."""


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Controlled(Finite):
    """The transitions of a chain that the state steers: from i to j is atom ``i * states + j``."""

    initial: Floats
    row: Program | None  # i, the parts that it is fed -> the law of j; None outside a model

    def transition_at(self, parts: Floats) -> Any:
        """Its sparse matrix at one value of the parts; None if that is too large, or not finite."""
        assert self.row
        states = np.arange(len(self.initial))
        blocks, entries = [], 0
        for own in pieces(len(states), 2**20 // len(states)):
            inputs = np.column_stack([states[own], parts.repeat(len(states[own]), axis=0)])
            blocks.append(scipy.sparse.csr_array(evaluate_rows(self.row, inputs)))
            entries += blocks[-1].nnz
            if entries > _MOST_FROZEN or not np.isfinite(blocks[-1].data).all():
                return None
        return scipy.sparse.vstack(blocks, "csr")


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Chain(Finite):
    """The transitions of a Markov chain: atom k is the k-th stored entry of a CSR matrix."""

    transition: Any
    initial: Floats | None

    @functools.cached_property
    def origins(self) -> Integers:
        """The state from which each transition leaves."""
        return np.repeat(np.arange(self.transition.shape[0]), np.diff(self.transition.indptr))

    @functools.cached_property
    def classes(self) -> list[Integers]:
        """The closed classes of states that the chain can reach."""
        states = np.arange(self.transition.shape[0])
        start = states if self.initial is None else states[self.initial > 0]
        return closed_classes(self.transition, start)

    @functools.cached_property
    def stationary(self) -> Floats:
        """The stationary law of the states, if there is one closed class."""
        (states,) = self.classes
        law = np.zeros(self.transition.shape[0])
        with counted_apart():  # a second call finds it done, and must count the same
            law[states] = stationary_law(self.transition[states][:, states])
        return law

    @functools.cached_property
    def probabilities(self) -> Floats:
        """The share of the time that each transition takes in the long run."""
        return np.asarray(self.stationary[self.origins] * self.transition.data)

    def memory(self, tolerance: float, *, from_its_start: bool = False) -> int:
        """The data after which it has forgotten any state, or its start."""
        if from_its_start and self.initial is None:
            return 0
        laws = np.array([self.initial]) if from_its_start else None
        return mixing_time(self.transition, laws, tolerance)


@attrs.frozen(eq=False)
class StepCount:
    """The signal n."""

    is_datum: bool = True


@attrs.frozen(eq=False)
class DelayLine:
    """The signal ``(u(n), ..., u(n - taps + 1))``, for a fed u of some shape."""

    shape: Shape
    is_stationary: bool
    taps: int

    def memory(self, tolerance: float) -> int:
        """The data after which it has forgotten its start."""
        return self.taps - 1


@attrs.frozen(eq=False)
class Filter:
    """The signal ``y(n) = b[0] u(n) + b[1] u(n - 1) + ... - a[1] y(n - 1) - ...``.

    With a ``lattice`` it is carried in that form.
    """

    shape: Shape
    is_stationary: bool
    b: Floats
    a: Floats
    lattice: Lattice | None
    radii: Floats  # of its poles

    def memory(self, tolerance: float) -> int:
        """The data after which its start has decayed by this factor."""
        times = -1 / np.log(self.radii[self.radii > 0])
        longest = times.max(initial=0.0)
        # Poles in series delay a pulse by the sum of their times, with about a gamma law.
        decay = longest and longest * scipy.special.gammainccinv(times.sum() / longest, tolerance)
        return len(self.b) + len(self.a) - 2 + math.ceil(float(decay))


Source = Continuous | Finite
Signal = StepCount | DelayLine | Filter


def is_dependent(source: Source | Signal) -> bool:
    """Whether its value at one step tells of that at another."""
    return isinstance(source, Cycle | Shuffle | Chain | Controlled | Signal)


def is_stationary(source: Source | Signal) -> bool:
    """Whether it has the same law at every step."""
    match source:
        case Cycle():
            return source.start is None or source.is_settled
        case Chain():
            return source.initial is None
        case DelayLine() | Filter():
            return source.is_stationary
    return not isinstance(source, Controlled | StepCount)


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
        read = (k for k in program.last_use if self.given <= k < program.inputs)
        return {k - self.given for k in read}

    @functools.cached_property
    def needed(self) -> dict[int, Source | Signal]:
        """The sources that the outputs read, and those that feed them."""
        found = self.read_by(self.program)
        for k in sorted(self.feeds, reverse=True):
            if k in found:
                found |= self.read_by(self.feeds[k])
        return {k: self.sources[k] for k in sorted(found)}

    @np.errstate(all="ignore")
    def frozen_at(self, state: Floats) -> "RandomGraph":
        """With each controlled chain as it is at one state, to ask how long that remembers."""
        sources = list(self.sources)
        for k, source in self.needed.items():
            if not isinstance(source, Controlled):
                continue
            inputs = np.pad(state, (0, self.feeds[k].sizes[0] - len(state)))
            matrix = source.transition_at(evaluate_rows(self.feeds[k], inputs[None]))
            if matrix is not None:
                sources[k] = Chain(matrix.nnz, transition=matrix, initial=source.initial)
        is_changed = any(isinstance(x, Controlled) for x in self.sources)
        return attrs.evolve(self, sources=tuple(sources)) if is_changed else self

    @functools.cached_property
    def memory(self) -> int:
        """The data after which its chains, records and filters have mostly forgotten the past."""
        sources = self.needed.values()
        fading = [x.memory(0.1) for x in sources if isinstance(x, Chain | DelayLine | Filter)]
        return max([0, *fading, *(x.size for x in sources if isinstance(x, Cycle))])

    @functools.cached_property
    def settling(self) -> int:
        """The data after which chains with a set start are within 0.1% of their long-run law."""
        chains = (x for x in self.needed.values() if isinstance(x, Chain))
        return max((x.memory(1e-3, from_its_start=True) for x in chains), default=0)

    @property
    def flat_sources(self) -> tuple[Source, ...]:
        """One for each scalar. No signal may be needed."""
        assert not any(isinstance(x, Signal) for x in self.needed.values())
        drawn = [(Finite(1) if isinstance(x, Signal) else x, shape) for x, shape in self.drawn]
        return tuple(x for source, shape in drawn for x in [source] * math.prod(shape))
