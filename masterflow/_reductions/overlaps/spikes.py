"""Constant matrices that are a multiple of the identity but for a few directions, the *spikes*.

``(c I + U V') v`` is ``c v + U (V' v)``, which needs only inner products.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._expression.graph import Node, rebuilt
from masterflow._expression.inner_products import along, varying_axes
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import most_spikes, spikes_of


def _numbers(node: Node, axes: Sequence[int], size: int) -> Floats | None:
    """Those of a constant that varies along just these axes, each of this size."""
    if any(node.shape[k] != size for k in axes) or varying_axes(node) != set(axes):
        return None
    core = along(node, axes)
    if core.name == "view" and len(core.operands) == 1 and core.operands[0].name == "constant":
        return np.asarray(np.ravel(core.operands[0].payload)[core.payload.positions(core.shape)])
    return core.payload if core.name == "constant" else None


def _applied(vectors: Node, axis: int, level: float, left: Floats, right: Floats) -> Node:
    own: Any = Traced(vectors)
    own = np.moveaxis(own, axis, -1)
    return Traced(np.moveaxis(level * own + own @ right @ left.T, -1, axis)).node


def _diagonal(node: Node, size: int) -> Node:
    for factor, vectors in (node.operands, node.operands[::-1]):
        for axis in varying_axes(factor) & varying_axes(vectors):
            if (values := _numbers(factor, [axis], size)) is not None:
                odd = np.flatnonzero(values != (level := float(np.median(values))))
                if level and 0 < len(odd) <= most_spikes(size):
                    units = 1.0 * (np.arange(size)[:, None] == odd)
                    return _applied(vectors, axis, level, units * (values[odd] - level), units)
    return node


def _dense(node: Node, size: int) -> Node:
    (product,), (summed,) = node.operands, node.payload[1]
    for factor, vectors in (product.operands, product.operands[::-1]):
        for free in varying_axes(factor) - varying_axes(vectors) - {summed}:
            matrix = _numbers(factor, [free, summed], size)
            if matrix is not None and vectors.shape and (spikes := spikes_of(matrix)):
                axes = [
                    summed if k == free else k for k in range(len(product.shape)) if k != summed
                ]
                return _applied(along(vectors, axes), axes.index(summed), *spikes)
    return node


def with_spikes_apart(outputs: Sequence[Node], size: int) -> list[Node]:
    """The same outputs, without such matrices between vectors of this size."""

    def change(_: Node, node: Node) -> Node:
        if node.name == "multiply":
            return _diagonal(node, size)
        is_sum = node.name == "reduce" and node.payload[0] == "add" and len(node.payload[1]) == 1
        return _dense(node, size) if is_sum and node.operands[0].name == "multiply" else node

    return rebuilt(list(outputs), change)
