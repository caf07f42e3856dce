"""Sample each kind of source from normal and uniform numbers, inside the graph."""

import math
from collections.abc import Callable

import numpy as np

from masterflow._backend.streams import draw
from masterflow._expression.arrays import rows
from masterflow._expression.graph import Node, Shape, apply, rebuilt
from masterflow._expression.traced import Traced
from masterflow._model.sources import Chain, Continuous, Cycle, Finite, Flat, Gaussian, Source
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.structure import alias_table


class Sampler:
    """Collects the inputs that sampling needs: random numbers, and the memory of dependent data."""

    def __init__(self) -> None:
        self.normals: list[Node] = []
        self.uniforms: list[Node] = []
        # SciPy's quantile functions cannot be compiled. They are applied to these uniforms first.
        self.quantiles: list[tuple[slice, Callable[[Floats], Floats]]] = []
        self.memory: list[Node] = []
        self.next_memory: list[Node] = []
        self.first_memory: list[Finite] = []
        self._ends: dict[Node, list[tuple[Array, Node]]] = {}  # by transition: tables, and entries

    @property
    def counts(self) -> tuple[int, int]:
        """Of normal and of uniform numbers in a step."""
        return sum(x.size for x in self.normals), sum(x.size for x in self.uniforms)

    def __call__(self, source: Source, shape: Shape = ()) -> Node:
        """Independent samples of a source."""
        match source:
            case Gaussian():
                return _new_input(self.normals, shape)
            case Flat():
                return _new_input(self.uniforms, shape)
            case Continuous():
                first = self.counts[1]
                self.quantiles.append((slice(first, first + math.prod(shape)), source.quantile))
                return _new_input(self.uniforms, shape)
            case Cycle():
                row = _new_input(self.memory)
                self.first_memory.append(Finite(source.size))
                self.next_memory.append(
                    apply("where", apply("less", row, source.size - 1), row + 1, 0)
                )
                return row
            case Chain():
                return self._transition(source)
            case Finite(weights=None):
                return apply("floor", _new_input(self.uniforms, shape) * source.size)
            case Finite():
                table = np.column_stack(alias_table(source.probabilities))
                return _through_aliases(table, _new_input(self.uniforms, shape) * source.size, 0.0)

    def draw(self, streams: Array, steps: range) -> Floats:
        """The random inputs of a program, as (step, row, member)."""
        numbers = draw(streams, *self.counts, steps)
        uniforms = numbers[:, self.counts[0] :]
        for own, quantile in self.quantiles:
            uniforms[:, own] = quantile(uniforms[:, own])
        return numbers

    def shortened(self, nodes: list[Node]) -> list[Node]:
        """The two ends of a transition are at hand. To look them up would miss the cache."""

        def at_hand(node: Node, copy: Node) -> Node:
            if node.name == "view" and not node.shape and node.operands[0].name == "constant":
                for table, entry in self._ends.get(node.operands[-1], ()):
                    if np.array_equal(node.operands[0].payload, table):
                        return entry
            return copy

        return rebuilt(nodes, at_hand)

    def _transition(self, chain: Chain) -> Node:
        """Walker's method within the row of the current state, at a cost that ignores its size."""
        matrix = chain.transition
        starts, counts = matrix.indptr[:-1], np.diff(matrix.indptr)
        table = np.column_stack([np.ones(chain.size), np.arange(chain.size)])
        highest, lowest = (x.reduceat(matrix.data, starts) for x in (np.maximum, np.minimum))
        is_uneven = highest > lowest
        for start, count in zip(starts[is_uneven], counts[is_uneven], strict=True):
            keep, alias = alias_table(matrix.data[start : start + count])
            table[start : start + count] = np.column_stack([keep, start + alias])
        current = _new_input(self.memory)
        first, choices = _columns(np.column_stack([starts, counts]), current)
        transition = _through_aliases(table, _new_input(self.uniforms) * choices, first)
        law = chain.stationary if chain.initial is None else chain.initial
        self.first_memory.append(Finite(len(law), law))
        self.next_memory.append(rows(matrix.indices, transition))
        self._ends[transition] = [(chain.origins, current), (matrix.indices, self.next_memory[-1])]
        return transition


def _new_input(inputs: list[Node], shape: Shape = ()) -> Node:
    inputs.append(Node("input", shape=shape))
    return inputs[-1]


def _columns(table: Array, row: Node) -> list[Node]:
    return [Traced(rows(table, row))[..., k].node for k in range(table.shape[1])]


def _through_aliases(table: Array, position: Node, first: Node | float) -> Node:
    """The whole part of ``position`` picks a column, and its fraction that column or its alias."""
    column = apply("floor", position)
    keep, alias = _columns(table, column + first)
    return apply("where", apply("less", position - column, keep), column + first, alias)
