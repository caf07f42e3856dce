"""Find the products of two matrices in an array graph, and lay them out for speed.

The graph holds ``c[i, j] = sum over k of a[i, k] * b[k, j]`` as a sum over a product of views. Each
of i, j and k may be several axes, and a and b may be products themselves. Our own loops read both
where they lie, which is quickest while they fit the cache. Larger products go to BLAS.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from masterflow._expression.arrays import (
    Window,
    broadcast,
    elementwise,
    placed,
    reduce,
    reshape,
    uniform,
    view,
)
from masterflow._expression.graph import Node, as_node, fold
from masterflow._expression.operations import OPERATIONS

# These were found by timing.
_FEWEST = 16  # rows and columns, which pay for copying an operand
_LARGE = 2**22  # multiplications, from which BLAS is quicker

Axes = list[int]


class Product(NamedTuple):
    """The payload of a ``matmul`` node, which is ``c + factor * a @ b`` of (c, a, b, factor)."""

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


def _written_out(matrix: Node) -> Node:
    """Each entry is read many times, so a gather or a transpose is done once, beforehand."""
    return Node("copy", (matrix,), None, matrix.shape) if matrix.name == "view" else matrix


def as_matmul(total: Node, only_at: Callable[[Node, Any], Node]) -> Node:
    """The same sum, in its quickest form. ``only_at`` takes a view of elementwise work."""
    (term,) = total.operands
    if total.size < _FEWEST**2:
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
    if set(rows) & set(columns) or not is_shared or min(m, n) < _FEWEST:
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
    if term.size >= _LARGE:
        payload = Product(m, n, terms, is_a_transposed, is_b_transposed)
        product = Node(
            "matmul", (broadcast(as_node(0.0), shape), a, b, as_node(1.0)), payload, shape
        )
    else:
        if is_b_transposed:  # so that vectors can be loaded along the rows of c
            b = view(b, (terms, n), Window(0, (1, terms)))
        a_strides = (1, 0, m) if is_a_transposed else (terms, 0, 1)
        left = view(_written_out(a), (m, n, terms), Window(0, a_strides))
        right = view(_written_out(b), (m, n, terms), Window(0, (0, 1, n)))
        product = reshape(reduce("add", left * right, [2]), shape)
    return placed(product, total.shape, map(kept.index, rows + columns))


def accumulated(node: Node, copy: Node, uses: Mapping[Node, int]) -> Node:
    """For `rebuilt`: a ``matmul`` takes in the factors and the term of ``w + gain * q``.

    A step then goes through a large w once, in place.
    """
    for k, product in enumerate(copy.operands):
        is_bare = product.name == "matmul" and uniform(product.operands[0]).is_number
        if is_bare and uses[node.operands[k]] == 1 and copy.name in ("add", "multiply"):
            c, a, b, factor = product.operands
            other = copy.operands[1 - k]
            if copy.name == "multiply" and not other.shape:
                return product.on([c, a, b, factor * other])
            if copy.name == "add" and other.shape and not uniform(other).is_number:
                return product.on([other, a, b, factor])
    return copy
