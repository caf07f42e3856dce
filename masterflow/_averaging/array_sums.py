"""Weighted sums of a large map over nodes, and their Jacobians, from its array graph.

The nodes are an axis of the graph, so a sum of outer products is one matrix product.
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
    """For a map that has `arrays`, and a quadrature."""

    function: RandomMap
    quadrature: Quadrature

    @functools.cached_property
    def _pieces(self) -> list[list[Floats]]:
        """Of one length: the random inputs, then the weights. Padding has the weight 0."""
        (nodes, weights), program = self.quadrature, self.function.arrays
        assert program
        count = math.ceil(len(weights) * max(program.sizes) / _NUMBERS_AT_ONCE)
        length, found = math.ceil(len(weights) / count), []
        for start in range(0, len(weights), length):
            own = np.arange(start, start + length)
            rows = nodes.T.take(own, axis=0, mode="clip")
            drawn = split_rows(rows, program.shapes[self._parts : program.inputs])
            padded = weights.take(own, mode="clip") * (own < len(weights))
            found.append([np.ascontiguousarray(x)[None] for x in (*drawn, padded)])
        return found

    @functools.cached_property
    def _parts(self) -> int:
        return self.function.owners[self.function.given - 1] + 1 if self.function.given else 0

    @functools.cached_property
    def _sum(self) -> Program:
        """From the parts of a state and a piece to its share of the mean."""
        assert self.function.arrays
        inputs, nodes = self.function.arrays.nodes()
        *stacks, weights = (Node("input", shape=x.shape[1:]) for x in self._pieces[0])
        outputs = [nodes[k] for k in self.function.arrays.outputs]
        outputs = batched(
            outputs, dict(zip(inputs[self._parts :], stacks, strict=True)), weights.size
        )
        terms = (apply("multiply", x, arrays.placed(weights, x.shape, [0])) for x in outputs)
        sums = [arrays.reduce("add", x, [0]) for x in terms]
        return Program.of([*inputs[: self._parts], *stacks, weights], sums)

    @functools.cached_property
    def _slopes(self) -> Program:
        """With weights for the outputs as its last inputs."""
        inputs, nodes = self._sum.nodes()
        outputs = [nodes[k] for k in self._sum.outputs]
        weights = [Node("input", shape=x.shape) for x in outputs]
        return Program.of(
            inputs + weights, gradient(outputs, weights, inputs[: self._parts], tie=math.nan)
        )

    def _total(self, program: Program, point: Floats, *more: Floats) -> Floats:
        parts, rows = (
            split_rows(point[None], program.shapes[: self._parts]),
            max(map(len, more), default=1),
        )
        total = np.zeros((rows, program.sizes[1]))
        for piece in self._pieces:
            outputs = evaluate_arrays(program, [*parts, *piece, *more])
            total += np.hstack(
                [np.broadcast_to(x.reshape(len(x), -1), (rows, x[0].size)) for x in outputs]
            )
        return total

    def mean(self, point: Floats) -> Floats:
        """Of each output."""
        return np.asarray(self._total(self._sum, point)[0])

    def _jacobian(self, point: Floats) -> Floats:
        shapes, size = [self._sum.shapes[k] for k in self._sum.outputs], self._sum.sizes[1]
        units = (np.eye(x.stop - x.start, size, x.start) for x in pieces(size, _ROWS_AT_ONCE))
        rows = [self._total(self._slopes, point, *split_rows(x, shapes)) for x in units]
        return np.vstack(rows)[:, : self.function.variables]

    def jacobian(self, point: Floats) -> Floats:
        """As (output, input). At a corner of some operation, it is NaN unless both sides agree."""
        if not np.isnan(found := self._jacobian(point)).any():
            return found
        one, other = (self._jacobian(nudged(point, side)) for side in (1, -1))
        agree = abs(one - other) <= 1e-6 * abs(one + other).max(axis=1, keepdims=True) + 1e-8
        return np.where(agree, (one + other) / 2, np.nan)
