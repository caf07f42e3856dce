"""Constant matrices that are a multiple of the identity but for a few directions, the *spikes*.

``(c I + U V') v`` is ``c v + U (V' v)``, which needs only inner products.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from masterflow._expression.graph import Node, rebuilt
from masterflow._expression.inner_products import along, varying_axes
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import most_spikes, spikes_of


def with_spikes_apart(outputs: Sequence[Node], size: int) -> list[Node]:
    """The same outputs, without such matrices between vectors of this size."""

    def change(_: Node, node: Node) -> Node:
        if node.name == "multiply":
            return _diagonal(node, size)
        for matrix, vectors, axis in matrix_products(node, size):
            if spikes := spikes_of(matrix):
                return _applied(vectors, axis, *spikes)
        return node

    return rebuilt(outputs, change)


def _diagonal(node: Node, size: int) -> Node:
    """Rewrite ``d * v``, if all but a few entries of d are one number."""
    for factor, vectors in itertools.permutations(node.operands):
        for axis in varying_axes(factor) & varying_axes(vectors):
            diagonal = _constant(factor, [axis], size)
            if diagonal is None:
                continue
            level = np.median(diagonal)
            spikes = np.flatnonzero(diagonal != level)
            if level and 0 < len(spikes) <= most_spikes(size):
                units = 1.0 * (np.arange(size)[:, None] == spikes)
                return _applied(vectors, axis, level, units * (diagonal[spikes] - level), units)
    return node


def matrix_products(node: Node, size: int) -> Iterator[tuple[Floats, Node, int]]:
    """If a node is ``sum_j M_ij v_j`` for a constant M: M, v with j in the place of i, and that."""
    match node:
        case Node("reduce", [Node("multiply", operands)], ["add", [summed]]):
            for factor, vectors in itertools.permutations(operands):
                for free in varying_axes(factor) - varying_axes(vectors) - {summed}:
                    matrix = _constant(factor, [free, summed], size)
                    if matrix is not None and vectors.shape:
                        kept = [k for k in range(len(factor.shape)) if k != summed]
                        axes = [summed if k == free else k for k in kept]
                        yield matrix, along(vectors, axes), axes.index(summed)


def _constant(node: Node, axes: Sequence[int], size: int) -> Any:
    """The numbers of a constant that varies along just these axes, each of this size; or None."""
    if any(node.shape[k] != size for k in axes) or varying_axes(node) != set(axes):
        return None
    match along(node, axes):
        case Node("constant", _, numbers):
            return numbers
        case Node("view", [Node("constant", _, numbers)], window, shape=shape):
            return np.ravel(numbers)[window.positions(shape)]
    return None


def _applied(vectors: Node, axis: int, level: float, left: Floats, right: Floats) -> Node:
    """``c v + U (V' v)`` along one axis."""
    rows: Any = Traced(vectors)
    rows = np.moveaxis(rows, axis, -1)
    return Traced(np.moveaxis(level * rows + rows @ right @ left.T, -1, axis)).node
