"""Samples of sources, written into the graph as functions of normal and uniform numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._backend.streams import draw
from masterflow._cost import DRAW, QUANTILE
from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import reshape
from masterflow._expression.graph import Node, Shape, apply, rebuilt
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats

SUM_TOLERANCE = 1e-6  # of probabilities that a function gives; they may have been single floats
FORGOTTEN = 1e-14  # the share of its start that is left in a stationary filter at step 0
MAX_IN_TURN = 4_096  # data in a minibatch of which each needs the one before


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

    def stretchable(
        self, rng: np.random.Generator, members: int, *, is_even: bool = False
    ) -> Callable[[float], Floats]:
        """One step's, as (row, member). Those in a tail without end move outwards by a factor.

        With ``is_even`` they move equally far, so that none is outdone by the others, and each
        second member has the opposite numbers of its neighbour.
        """
        normals = rng.normal(size=(self.normals, members))
        others = rng.random((self.uniforms, members))
        if is_even:
            normals = np.sign(normals)
            normals[:, 1::2] = -normals[:, ::2]
            others[:, 1::2] = 1 - others[:, ::2]
        outwards = np.zeros(others.shape)
        for own, quantile in self.quantiles:
            others[own] = quantile(others[own])
            low, middle, high = quantile(np.array([0, 0.5, 1]))
            is_open = np.where(others[own] < middle, np.isinf(low), np.isinf(high))
            outwards[own] = is_open * (others[own] - middle)
            if is_even:
                outwards[own] = np.sign(outwards[own]) * abs(outwards[own]).mean()
        return lambda factor: np.vstack([factor * normals, others + (factor - 1) * outwards])


class Memory(NamedTuple):
    """An array that dependent data carry from step to step."""

    now: Node  # an input
    next: Node
    first: Callable[["Sampler"], Any]  # its start, from the random numbers of another sampler
    is_stationary: bool  # then it moves before step 0 too


class Sampler:
    """Collects the inputs that sampling needs: random numbers, and the memory of dependent data.

    Each source says in its method ``sample`` how it is made from those.

    With ``any_phase``, members start anywhere in a record or an epoch. Their mixture at one step is
    then the average over time.
    """

    def __init__(self, *, any_phase: bool = False) -> None:
        self.any_phase = any_phase
        self.numbers = RandomNumbers()
        self.memory: list[Memory] = []
        self.lead = 0  # steps before step 0, which bring signals to their stationary law
        self.tests: list[Node] = []  # whether a user's function gave the data a law
        self.ends: dict[Node, list[tuple[Array, Node]]] = {}  # by transition: tables, and entries
        self._normals: list[Node] = []
        self._uniforms: list[Node] = []

    @property
    def inputs(self) -> list[Node]:
        """The random numbers, in the order in which they are drawn."""
        return self._normals + self._uniforms

    def normal(self, shape: Shape) -> Node:
        """Further standard normal numbers."""
        self.numbers.normals += math.prod(shape)
        self._normals.append(Node("input", shape=shape))
        return self._normals[-1]

    def uniform(self, shape: Shape) -> Node:
        """Further uniform numbers, between 0 and 1."""
        self.numbers.uniforms += math.prod(shape)
        self._uniforms.append(Node("input", shape=shape))
        return self._uniforms[-1]

    def samples(self, graph: Any, given: list[Node]) -> list[Node]:
        """The random inputs of a `RandomGraph` for one step, beside the others."""
        nodes = [Node("input", shape=shape) for _, shape in graph.drawn]
        for k, (source, shape) in enumerate(graph.drawn):
            feed = graph.feeds[k].inline(given + nodes) if k in graph.feeds else []
            nodes[k] = self(source, shape, *feed)
        return nodes

    def __call__(self, source: Any, shape: Shape, *feed: Node) -> Node:
        """An array of samples of one source."""
        return reshape(Traced(source.sample(self, shape, *feed)).node, shape)

    def spoiled(self, nodes: list[Node]) -> list[Node]:
        """NaN where one of the `tests` fails."""
        if not self.tests:
            return nodes
        is_valid = functools.reduce(functools.partial(apply, "logical_and"), self.tests)
        return [apply("where", is_valid, x, math.nan) for x in nodes]

    def shortened(self, nodes: list[Node]) -> list[Node]:
        """The two ends of a transition are at hand. To look them up would miss the cache."""

        def at_hand(node: Node, copy: Node) -> Node:
            if node.name == "view" and not node.shape and node.operands[0].name == "constant":
                for table, entry in self.ends.get(node.operands[-1], ()):
                    if np.array_equal(node.operands[0].payload, table):
                        return entry
            return copy

        return rebuilt(nodes, at_hand)


def in_turn(data: Any, kind: str) -> Any:
    """The data of a minibatch, if they are few enough to be written out one after another."""
    if len(data) > MAX_IN_TURN:
        raise UnsupportedError(
            f"A minibatch of {len(data):,} data from {kind} is past the limit of {MAX_IN_TURN:,}."
        )
    return data
