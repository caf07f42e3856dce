"""Weighted sums of a large map over nodes, and their Jacobians, from its array graph.

The nodes become an axis of the graph, so a sum of outer products is one matrix product.
"""

import functools
import math

import attrs
import numpy as np

from masterflow._expression import arrays
from masterflow._expression.batching import batched
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, apply
from masterflow._expression.numpy_reader import evaluate_arrays, split_rows
from masterflow._expression.taylor import nudged
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._sources.random_map import RandomMap

_NUMBERS_AT_ONCE = 2**20  # nodes times components
_ROWS_AT_ONCE = 32  # of a Jacobian


@attrs.frozen(eq=False, slots=False)
class ArraySums:
    """For a map, its array graph, and a quadrature."""

    function: RandomMap
    graph: Program
    quadrature: Quadrature

    @functools.cached_property
    def _given(self) -> int:
        """The number of the graph's inputs that are not random."""
        return max(self.function.owners[: self.function.given], default=-1) + 1

    @functools.cached_property
    def _pieces(self) -> list[Floats]:
        """The random inputs and then the weights, each as (piece, 1, node, ...).

        All pieces have one length, so that one program serves them. Padding has the weight 0.
        """
        nodes, weights = self.quadrature
        total = len(weights)
        length = math.ceil(total / math.ceil(total * max(self.graph.sizes) / _NUMBERS_AT_ONCE))
        index = np.arange(total + -total % length).reshape(-1, 1, length)
        drawn = split_rows(nodes.T, self.graph.shapes[self._given : self.graph.inputs])
        found = [x.take(index, axis=0, mode="clip") for x in (*drawn, weights)]
        found[-1][index >= total] = 0.0
        return found

    @functools.cached_property
    def _sum(self) -> Program:
        """From the parts of a state and a piece to its share of the mean."""
        inputs, nodes = self.graph.nodes()
        *stacks, weights = (Node("input", shape=x.shape[2:]) for x in self._pieces)
        stacked = dict(zip(inputs[self._given :], stacks, strict=True))
        outputs = batched([nodes[k] for k in self.graph.outputs], stacked, weights.size)
        terms = [apply("multiply", x, arrays.placed(weights, x.shape, [0])) for x in outputs]
        sums = [arrays.reduce("add", x, [0]) for x in terms]
        return Program.of([*inputs[: self._given], *stacks, weights], sums)

    @functools.cached_property
    def _gradient(self) -> Program:
        """Of a combination of the outputs of `_sum`, whose coefficients are its last inputs."""
        inputs, nodes = self._sum.nodes()
        outputs = [nodes[k] for k in self._sum.outputs]
        coefficients = [Node("input", shape=x.shape) for x in outputs]
        slopes = gradient(outputs, coefficients, inputs[: self._given], tie=math.nan)
        return Program.of(inputs + coefficients, slopes)

    def _total(self, program: Program, point: Floats, rows: int, *more: Floats) -> Floats:
        """Over all pieces, as (row, output), where any ``more`` inputs have so many rows."""
        parts = split_rows(point[None], program.shapes[: self._given])
        total = np.zeros((rows, program.sizes[1]))
        shares = split_rows(total, [program.shapes[k] for k in program.outputs])  # views
        for piece in zip(*self._pieces, strict=True):
            outputs = evaluate_arrays(program, [*parts, *piece, *more])
            for share, output in zip(shares, outputs, strict=True):
                share += output
        return total

    def mean(self, point: Floats) -> Floats:
        """As (1, output)."""
        return self._total(self._sum, point, 1)

    def _jacobian(self, point: Floats) -> Floats:
        shapes = [self.graph.shapes[k] for k in self.graph.outputs]
        size = self.graph.sizes[1]
        blocks = []
        for rows in pieces(size, _ROWS_AT_ONCE):
            units = np.eye(rows.stop - rows.start, size, rows.start)
            blocks.append(
                self._total(self._gradient, point, len(units), *split_rows(units, shapes))
            )
        return np.vstack(blocks)[:, : self.function.variables]

    def jacobian(self, point: Floats) -> Floats:
        """As (output, input). At a corner of some operation, it is NaN unless both sides agree."""
        found = self._jacobian(point)
        if not np.isnan(found).any():
            return found
        one = self._jacobian(nudged(point, 1))
        other = self._jacobian(nudged(point, -1))
        allowed = 1e-6 * abs(one + other).max(axis=1, keepdims=True) + 1e-8  # found by trial
        return np.where(abs(one - other) <= allowed, (one + other) / 2, np.nan)
