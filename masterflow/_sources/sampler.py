"""Sample each kind of source from normal and uniform numbers, inside the graph."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._backend.streams import draw
from masterflow._cost import DRAW, QUANTILE
from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import Window, reshape, rows, view
from masterflow._expression.graph import Node, Shape, apply, rebuilt
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats, read_only
from masterflow._numerics.chains.structure import alias_table
from masterflow._sources.sources import (
    Chain,
    Continuous,
    Controlled,
    Cycle,
    DelayLine,
    Filter,
    Finite,
    Flat,
    Gaussian,
    RandomGraph,
    Shuffle,
    Signal,
    Source,
    StepCount,
    is_stationary,
)

SUM_TOLERANCE = 1e-6  # of probabilities that a function gives; they may have been single floats
MAX_IN_TURN = 4_096  # data in a minibatch of which each needs the one before
FORGOTTEN = 1e-14  # the share of its start that is left in a stationary filter at step 0
_FEWEST_ROUNDS, _SPARE_ROUNDS = 24, 12  # each round of a shuffle halves its distance from uniform


@attrs.define(eq=False)
class RandomNumbers:
    """Those of one step."""

    normals: int = 0
    uniforms: int = 0
    # SciPy's quantile functions cannot be compiled. They are applied to these uniforms first.
    quantiles: list[tuple[slice, Callable[[Floats], Floats]]] = attrs.Factory(list)

    @property
    def cost(self) -> float:
        """Of drawing them for one member."""
        fed = sum(own.stop - own.start for own, _ in self.quantiles)
        return DRAW * (self.normals + self.uniforms / 2) + QUANTILE * fed

    def draw(self, streams: Array, steps: range) -> Floats:
        """The random inputs of a program, as (step, row, member)."""
        numbers = draw(streams, self.normals, self.uniforms, steps)
        uniforms = numbers[:, self.normals :]
        for own, quantile in self.quantiles:
            uniforms[:, own] = quantile(uniforms[:, own])
        return numbers

    def stretchable(self, rng: np.random.Generator, members: int) -> Callable[[float], Floats]:
        """One step's, as (row, member). Those in a tail without end move outwards by a factor."""
        numbers = np.vstack(
            [rng.normal(size=(self.normals, members)), rng.random((self.uniforms, members))]
        )
        outwards = np.zeros(numbers.shape)
        outwards[: self.normals] = numbers[: self.normals]
        for own, quantile in self.quantiles:
            own = slice(self.normals + own.start, self.normals + own.stop)
            numbers[own] = quantile(numbers[own])
            low, middle, high = quantile(np.array([0, 0.5, 1]))
            is_open = np.where(numbers[own] < middle, np.isinf(low), np.isinf(high))
            outwards[own] = is_open * (numbers[own] - middle)
        return lambda factor: numbers + (factor - 1) * outwards


class Memory(NamedTuple):
    """An array that dependent data carry from step to step."""

    now: Node  # an input
    next: Node
    first: Callable[["Sampler"], Any]  # its start, from the random numbers of another sampler
    is_stationary: bool  # then it moves before step 0 too


class Sampler:
    """Collects the inputs that sampling needs: random numbers, and the memory of dependent data.

    With ``any_phase``, members start anywhere in a record or an epoch. Their mixture at one step is
    then the average over time.
    """

    def __init__(self, *, any_phase: bool = False) -> None:
        self.numbers, self.any_phase = RandomNumbers(), any_phase
        self.memory: list[Memory] = []
        self.lead = 0  # steps before step 0, which bring signals to their stationary law
        self._tests: list[Node] = []
        self._normals: list[Node] = []
        self._uniforms: list[Node] = []
        self._ends: dict[Node, list[tuple[Array, Node]]] = {}  # by transition: tables, and entries

    @property
    def inputs(self) -> list[Node]:
        """The random numbers, in the order in which they are drawn."""
        return self._normals + self._uniforms

    def samples(self, graph: RandomGraph, given: list[Node]) -> list[Node]:
        """The random inputs of a graph for one step, beside the others."""
        nodes = [Node("input", shape=shape) for _, shape in graph.drawn]
        for k, (source, shape) in enumerate(graph.drawn):
            feed = graph.feeds[k].inline(given + nodes) if k in graph.feeds else []
            nodes[k] = self._sample(source, shape, *feed)
        return nodes

    def _sample(self, source: Source | Signal, shape: Shape, *feed: Node) -> Node:
        return reshape(Traced(self(source, shape, *feed)).node, shape)

    def __call__(self, source: Source | Signal, shape: Shape = (), *feed: Node) -> Any:
        """As many entries as the shape has."""
        match source:
            case Gaussian():
                self.numbers.normals += math.prod(shape)
                self._normals.append(Node("input", shape=shape))
                return self._normals[-1]
            case Flat():
                return self._uniform(shape)
            case Continuous() if source.from_normal:
                return source.from_normal(Traced(self(Gaussian(), shape)))
            case Continuous():
                first = self.numbers.uniforms
                own = slice(first, first + math.prod(shape))
                self.numbers.quantiles.append((own, source.quantile))
                return self._uniform(shape)
            case StepCount():
                step = Node("input")
                self.memory.append(Memory(step, step + 1, lambda _: 0.0, False))
                return step
            case DelayLine() | Filter():
                return self._signal(source, Traced(*feed).reshape(-1, math.prod(source.shape)))
            case Cycle():
                return self._cycle(source, shape)
            case Shuffle():
                return self._shuffle(source.size, shape)
            case Chain():
                return self._chain(source, shape)
            case Controlled():
                return self._controlled(source, shape, *feed)
            case Finite(weights=None):
                return apply("floor", self._uniform(shape) * source.size)
            case Finite():
                table = np.column_stack(alias_table(source.probabilities))
                return _through_aliases(table, self._uniform(shape) * source.size, 0.0)

    def _uniform(self, shape: Shape = ()) -> Node:
        self.numbers.uniforms += math.prod(shape)
        self._uniforms.append(Node("input", shape=shape))
        return self._uniforms[-1]

    def spoiled(self, nodes: list[Node]) -> list[Node]:
        """NaN where a user's function gave the data no law."""
        if not self._tests:
            return nodes
        is_valid = functools.reduce(functools.partial(apply, "logical_and"), self._tests)
        return [apply("where", is_valid, x, math.nan) for x in nodes]

    def shortened(self, nodes: list[Node]) -> list[Node]:
        """The two ends of a transition are at hand. To look them up would miss the cache."""

        def at_hand(node: Node, copy: Node) -> Node:
            if node.name == "view" and not node.shape and node.operands[0].name == "constant":
                for table, entry in self._ends.get(node.operands[-1], ()):
                    if np.array_equal(node.operands[0].payload, table):
                        return entry
            return copy

        return rebuilt(nodes, at_hand)

    def _cycle(self, cycle: Cycle, shape: Shape) -> Any:
        row, count, size = Node("input"), math.prod(shape), cycle.size

        def first(start: Sampler) -> Any:
            if cycle.start is None:
                return start(Finite(size))
            steps = Traced(start(Finite(size))) if self.any_phase or cycle.is_settled else 0
            return _divided(cycle.start + count * steps, size)[1]

        def later(offsets: Any) -> Any:
            ahead = Traced(row) + offsets % size
            return np.where(ahead < size, ahead, ahead - size)

        self.memory.append(Memory(row, later(count).node, first, is_stationary(cycle)))
        return later(np.arange(count)) if shape else row

    def _shuffle(self, size: int, shape: Shape) -> Any:
        """The swap-or-not shuffle of Hoang, Morris and Rogaway (2012), which stores no order.

        Each round pairs the rows, and swaps each pair or not. A member's keys are random, and
        turn by a random angle in each epoch.
        """
        rounds = max(size.bit_length() + _SPARE_ROUNDS, _FEWEST_ROUNDS)
        seen, keys, count = Node("input"), Node("input", shape=(rounds, 3)), math.prod(shape)

        def first(start: Sampler) -> Any:
            steps = Traced(start(Finite(size))) if self.any_phase else 0
            return count * (steps - self.lead)

        self.memory.append(Memory(seen, seen + count, first, True))
        self.memory.append(Memory(keys, keys, lambda start: start(Flat(), keys.shape), True))
        epoch, row = _divided(Traced(seen) + (np.arange(count) if shape else 0), size)
        for phase, turn, slope in Traced(keys):
            key = size * _fraction(phase + epoch * turn)
            partner = np.minimum(np.floor(key), size - 1) - row
            partner = np.where(partner < 0, partner + size, partner)
            row = np.where(_fraction(slope * np.maximum(row, partner) + key) < 0.5, partner, row)
        return row

    def _walk(
        self, law: Floats, is_steady: bool, shape: Shape, move: Callable[[Node, Node], list[Node]]
    ) -> Any:
        """``move`` takes a chain's state and a uniform to a transition and the next state."""
        current = now = Node("input")
        transitions = []
        for u in _in_turn(Traced(self._uniform(shape)).reshape(-1), "a chain"):
            transition, current = move(current, u.node)
            transitions.append(Traced(transition))
        self.memory.append(Memory(now, current, lambda x: x(Finite(len(law), law)), is_steady))
        return np.stack(transitions) if shape else transitions[0]

    def _chain(self, chain: Chain, shape: Shape) -> Any:
        """Walker's method within the row of the current state, at a cost that ignores its size."""
        matrix = chain.transition
        starts, counts = matrix.indptr[:-1], np.diff(matrix.indptr)
        table = np.column_stack([np.ones(chain.size), np.arange(chain.size)])
        highest, lowest = (x.reduceat(matrix.data, starts) for x in (np.maximum, np.minimum))
        is_uneven = highest > lowest
        for start, count in zip(starts[is_uneven], counts[is_uneven], strict=True):
            keep, alias = alias_table(matrix.data[start : start + count])
            table[start : start + count] = np.column_stack([keep, start + alias])
        extents, targets = np.column_stack([starts, counts]), matrix.indices
        table, extents, targets = (read_only(x.astype(float)) for x in (table, extents, targets))

        def move(current: Node, u: Node) -> list[Node]:
            first, choices = _columns(extents, current)
            transition = _through_aliases(table, u * choices, first)
            following = rows(targets, transition)
            self._ends[transition] = [(chain.origins, current), (targets, following)]
            return [transition, following]

        law = chain.stationary if chain.initial is None else chain.initial
        return self._walk(law, is_stationary(chain), shape, move)

    def _controlled(self, chain: Controlled, shape: Shape, *parts: Node) -> Any:
        def move(current: Node, u: Node) -> list[Node]:
            assert chain.row
            row: Any = Traced(*chain.row.inline([current, *parts]))
            below = np.cumsum(row)
            self._tests.append(((abs(below[-1] - 1) <= SUM_TOLERANCE) & (row.min() >= 0)).node)
            following = np.sum(below[:-1] <= Traced(u) * below[-1]).astype(float).node
            return [current * len(row) + following, following]

        return self._walk(chain.initial, False, shape, move)

    def _signal(self, source: DelayLine | Filter, feed: Any) -> Any:
        """From consecutive data, as (datum, entry). What is remembered has the latest first."""
        (count, width), is_steady = feed.shape, source.is_stationary
        self.lead += is_steady * math.ceil(source.memory(FORGOTTEN) / count)

        def remember(past: Node, new: Any) -> None:
            self.memory.append(Memory(past, new.node, lambda _: np.zeros(past.shape), is_steady))

        def delayed(signal: Any, taps: int) -> Any:
            line = signal[::-1]
            if taps > 1:
                inputs = Node("input", shape=(taps, width))
                line = np.concatenate([line, Traced(inputs)[:-1]])
                remember(inputs, line[:taps])
            window = Window((count - 1) * width, (-width, width, 1))
            return Traced(view(line.node, (count, taps, width), window))

        if isinstance(source, DelayLine):
            return delayed(feed, source.taps)
        if len(source.a) == 1:
            return source.b @ delayed(feed, len(source.b))
        earlier = Node("input", shape=(len(source.a) - 1, width))
        state: Any = Traced(earlier)
        outputs, passed = [], []
        if lattice := source.lattice:
            for x in _in_turn(feed, "a filter with poles"):
                turned = lattice.rotation @ np.concatenate([state, x[None]])
                state = turned[:-1]
                outputs.append(lattice.ladder @ state)
                passed.append(turned[-1])
            remember(earlier, state)
            return np.stack(outputs) + lattice.taps @ delayed(np.stack(passed), len(lattice.taps))
        for x in _in_turn(source.b @ delayed(feed, len(source.b)), "a filter with poles"):
            outputs.append(x - source.a[1:] @ state)
            state = np.concatenate([outputs[-1][None], state[:-1]])
        remember(earlier, state)
        return np.stack(outputs)


def _in_turn(data: Any, kind: str) -> Any:
    if len(data) > MAX_IN_TURN:
        raise UnsupportedError(
            f"A minibatch of {len(data):,} data from {kind} is past the limit of {MAX_IN_TURN:,}."
        )
    return data


def _fraction(x: Any) -> Any:
    return x - np.floor(x)


def _divided(whole: Any, size: int) -> tuple[Any, Any]:
    """The quotient and the remainder of a whole number."""
    quotient = np.floor((whole + 0.5) / size)
    return quotient, whole - size * quotient


def _columns(table: Array, row: Node) -> list[Node]:
    return [Traced(rows(table, row))[..., k].node for k in range(table.shape[1])]


def _through_aliases(table: Array, position: Node, first: Node | float) -> Node:
    """The whole part of ``position`` picks a column, and its fraction that column or its alias."""
    column = apply("floor", position)
    keep, alias = _columns(table, column + first)
    return apply("where", apply("less", position - column, keep), column + first, alias)
