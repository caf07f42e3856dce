"""Find the large products of two matrices in an array graph, which BLAS computes fastest.

The graph holds ``c[i, j] = sum over k of a[i, k] * b[k, j]`` as a sum over a product of views. Each
of i, j and k may be several axes, and a and b may be products themselves. Our own loops read both
where they lie, which is quicker until they no longer fit the cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from masterflow._expression.arrays import Window, elementwise, placed
from masterflow._expression.graph import Node, as_node, fold
from masterflow._expression.operations import OPERATIONS

# These were found by timing.
_LARGE = 2**17  # multiplications
_SHORTEST = 16  # of the three lengths

Axes = list[int]


class Product(NamedTuple):
    """The payload of a ``matmul`` node. Its operands hold the matrices, or their transposes."""

    rows: int
    columns: int
    terms: int
    is_left_transposed: bool
    is_right_transposed: bool


def _factors(term: Node) -> list[Node]:
    factors = []
    pending = [term]
    while pending:
        match pending.pop():
            case Node("multiply", operands) as node if node.shape and not node.is_square:
                pending += operands
            case Node("negative", [x]):
                pending += [as_node(-1.0), x]
            case node:
                factors.append(node)
    return factors


def _strides(node: Node, operands: list[dict[int, int]]) -> dict[int, int]:
    """The axes along which a node varies, each with a step in memory; an index jumps far."""
    if node.name in OPERATIONS:
        return {k: x for own in operands for k, x in own.items()}
    window = node.payload if node.name == "view" else Window.whole(node.shape)
    indexed = {k: node.size for own in operands[1:] for k in own} if node.name == "view" else {}
    return {k: abs(x) for k, x in enumerate(window.strides) if x} | indexed


def as_matmul(total: Node, only_at: Callable[[Node, Any], Node]) -> Node:
    """A sum as a ``matmul``, if it is a large one; else the sum. ``only_at`` takes a view."""
    (term,) = total.operands
    if term.size < _LARGE:
        return total
    factors = _factors(term)
    strides = fold(factors, _strides)
    widest = strides[max(factors, key=lambda x: len(strides[x]))].keys()
    sides = [[x for x in factors if (strides[x].keys() <= widest) == own] for own in (True, False)]
    steps = [{k: x for own in side for k, x in strides[own].items()} for side in sides]
    inner = list(total.payload[1])
    kept = [k for k in range(len(term.shape)) if k not in inner]
    if kept and kept[0] in steps[1]:
        sides.reverse()
        steps.reverse()
    rows, columns = ([k for k in kept if k in own] for own in steps)
    m, n, terms = (math.prod(term.shape[k] for k in axes) for axes in (rows, columns, inner))
    is_shared = all(k in own or term.shape[k] == 1 for k in inner for own in steps)
    if set(rows) & set(columns) or not is_shared or min(m, n, terms) < _SHORTEST:
        return total

    def matrix(side: int, first: Axes, second: Axes) -> tuple[Node, bool]:
        """Laid out as its entries lie already, and whether that is the transpose."""
        nearest = min(steps[side], key=steps[side].__getitem__)
        axes = second + first if nearest in first else first + second
        whole = Window.whole(term.shape).strides
        entries = tuple(term.shape[k] for k in axes), Window(0, tuple(whole[k] for k in axes)), ()
        own = (only_at(x, entries) for x in sides[side])
        node = functools.reduce(functools.partial(elementwise, "multiply"), own)
        is_reshaped = node.name == "view" and node.payload == Window.whole(node.shape)
        return node.operands[0] if is_reshaped else node, nearest in first

    a, is_a_transposed = matrix(0, rows, inner)
    b, is_b_transposed = matrix(1, inner, columns)
    shape = tuple(term.shape[k] for k in rows + columns)
    product = Node("matmul", (a, b), Product(m, n, terms, is_a_transposed, is_b_transposed), shape)
    return placed(product, total.shape, map(kept.index, rows + columns))
