"""Inputs x = F z with a dense F. In the left singular vectors U of F, each mode has its own z.

The rule has to keep its form when all its vectors are rotated, which `Coordinates` checks.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._cost import PRODUCT, spend
from masterflow._expression.affine import affine_map, exceeds, substituted
from masterflow._expression.graph import Node, inputs_of, rebuilt, walk
from masterflow._expression.memo import Memo
from masterflow._expression.numpy_reader import products_in
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.coordinates import Coordinates
from masterflow._reductions.overlaps.long_axis import MAX_CONSTANTS, LongAxis
from masterflow._reductions.overlaps.spikes import matrix_products

_QUICK = 2_000  # inputs, up to which a covariance with a few spikes is rotated too
_ROUNDING = 1e-11  # of the largest entry of a rotated matrix
_BLOCK = "modes"
MOST_REMEMBERED = 2**25 + 2**20  # bytes: a dense covariance of 2,048 inputs
_BASES = Memo(1, MOST_REMEMBERED)  # for when a number in the rule has changed


class Eigenbasis(NamedTuple):
    """Some outputs, in which ``x = std * z`` and each matrix is a number."""

    outputs: list[Node]
    basis: Floats  # U
    white: Node  # z
    by_mode: dict[Node, Floats]  # scalar inputs that stand for a number in each mode


def eigenbasis(
    outputs: Sequence[Node], fields: Iterable[Node], normals: Sequence[Node], size: int
) -> Eigenbasis | None:
    """For the first field that mixes normal numbers, if they are seen only through it."""
    for x in fields:
        read = inputs_of([x])
        mixes = any(node.name in ("reduce", "concatenate") for node in walk([x]))
        if x.shape != (size,) or len(read) != 1 or read[0] not in normals or not mixes:
            continue
        is_dense = any(y.name == "constant" and y.size > MAX_CONSTANTS * size for y in walk([x]))
        is_lone = x in inputs_of(outputs, {x}) and read[0] not in inputs_of(outputs, {x})
        if is_lone and (is_dense or size <= _QUICK) and not exceeds(1, [x], read):
            return _diagonal(outputs, x, affine_map([x], read).toarray())
    return None


def _left_singular(factor: Floats) -> tuple[Floats, Floats]:
    spend(PRODUCT * products_in("svd", factor.shape))
    basis, widths, _ = np.linalg.svd(factor)
    return basis, widths


def _diagonal(outputs: Sequence[Node], x: Node, matrix: Floats) -> Eigenbasis:
    """The matrix is [F, mean]."""
    basis, widths = _BASES.recalled(lambda: _left_singular(matrix[:, :-1]), matrix)
    std = Node("input")
    white = Node("input", shape=x.shape)
    by_mode = {std: np.pad(widths, (0, x.size - len(widths)))}

    def change(_: Node, node: Node) -> Node:
        for constant, vectors, _axis in matrix_products(node, x.size):
            rotated = basis.T @ constant @ basis
            rest = rotated - np.diag(rotated.diagonal())
            if abs(rest).max() <= _ROUNDING * abs(rotated).max():
                eigenvalue = Node("input")
                by_mode[eigenvalue] = rotated.diagonal().copy()
                return vectors * eigenvalue
        return node

    outputs = substituted(outputs, {x: (Traced(white * std) + matrix[:, -1]).node})
    return Eigenbasis(rebuilt(outputs, change), basis, white, by_mode)


def rotated(outputs: Sequence[Node], axis: LongAxis, basis: Floats) -> list[Node]:
    """The same outputs, where long inputs and outputs now hold their coordinates."""
    coordinates = Coordinates(axis, {_BLOCK: basis.T})
    for node in inputs_of(outputs):
        if node in axis.places:
            coordinates.give_rows(node, {_BLOCK: axis.rows(node, Traced(node))})

    def read(node: Node) -> Node:
        if node not in axis.places:
            return coordinates.number(node)
        zeros = np.zeros((axis.count(node), axis.size))
        rows: Any = Traced(coordinates.rows([node]).get(_BLOCK, zeros))
        return Traced(rows.reshape(*axis.around(node), -1).swapaxes(1, 2).reshape(node.shape)).node

    return [*map(read, outputs)]
