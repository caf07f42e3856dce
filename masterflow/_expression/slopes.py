"""The chain rule at one node: from the gradient g by its value y to those by its operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import Window, elementwise, filled
from masterflow._expression.factorisations import svd
from masterflow._expression.graph import Node, apply, as_node, operation_of
from masterflow._expression.operations import ERF_SLOPE, OPERATIONS
from masterflow._expression.products import solve
from masterflow._expression.refusal import Untraceable
from masterflow._expression.traced import Traced
from masterflow._expression.ufuncs import power

ZERO = as_node(0.0)  # one node, since each constant takes a place in a kernel


def _power_slopes(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """``b a^(b - 1)`` and ``y log a``, in forms that hold at a = 0 too."""
    lowered = apply("where", apply("equal", b, 0.0), 1.0, b - 1.0)
    return b * power(a, lowered), y * apply("log", apply("maximum", a, math.ulp(0.0)))


def _logaddexp_slopes(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """Each is 1/2 where both terms are -inf."""
    lead = apply("gap", a, b)
    return apply("expit", lead), apply("expit", -lead)


# From the result and the operands to the derivative by each operand.
SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "gap": lambda y, a, b: (1, -1),
    "negative": lambda y, x: (-1,),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1.0 / b, -y / b),
    "power": _power_slopes,
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (apply("exp", x),),
    "log": lambda y, x: (1.0 / x,),
    "log1p": lambda y, x: (1.0 / (1.0 + x),),
    "log2": lambda y, x: (1 / math.log(2) / x,),
    "log10": lambda y, x: (1 / math.log(10) / x,),
    "logaddexp": _logaddexp_slopes,
    "tanh": lambda y, x: (1.0 - y * y,),
    "expit": lambda y, x: (y * (1.0 - y),),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (-apply("sin", x),),
    "arctan": lambda y, x: (1.0 / (1.0 + x * x),),
    "arctan2": lambda _, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "arcsin": lambda y, x: (1.0 / apply("sqrt", 1.0 - x * x),),
    "arccos": lambda y, x: (-1.0 / apply("sqrt", 1.0 - x * x),),
    "erf": lambda y, x: (ERF_SLOPE * apply("exp", -x * x),),
    "erfc": lambda y, x: (-ERF_SLOPE * apply("exp", -x * x),),
}
KINKS = ("maximum", "minimum", "absolute")
_FLAT = {*OPERATIONS, "argsort"} - {*SLOPES, *KINKS, "where"}


def is_flat(node: Node) -> bool:
    """Whether its derivatives are all 0."""
    return operation_of(node) in _FLAT


def times(g: Node, slope: Node | int) -> Node:
    """A slope of 1 or -1 needs no product."""
    if isinstance(slope, int):
        return g if slope == 1 else elementwise("negative", g)
    return elementwise("multiply", g, slope)


def _of_maximum(g: Node, lead: Node, tie: float) -> Node:
    """For the operand with this lead over the other. A NaN wins, as it does in the value."""
    share = apply("where", apply("equal", lead, 0.0), tie, 1.0 - apply("less", lead, 0.0))
    return elementwise("where", share, times(g, share), ZERO)


def _product_before(x: Any) -> Any:
    return np.cumprod(np.concatenate([np.ones_like(x[..., :1]), x[..., :-1]], -1), -1)


def _product_of_others(x: Any) -> Any:
    """For each entry, in its row, with no division."""
    return _product_before(x) * _product_before(x[..., ::-1])[..., ::-1]


def _shared(is_best: Any, axis: Any, tie: float) -> Any:
    """Entries that tie for an extreme share its gradient, unless a tie is to be NaN."""
    count = np.sum(is_best, axis, keepdims=True)
    return np.where(count > 1, tie, is_best) if math.isnan(tie) else is_best / count


def _of_reduce(node: Node, g: Node, tie: float) -> Any:
    x = Traced(*node.operands)
    operation, axes = node.payload
    kept = [k for k in range(x.ndim) if k not in axes]
    spread = arrays.placed(g, x.shape, kept)
    if operation == "add":
        return spread
    if operation == "multiply":
        rows = x.transpose(*kept, *axes)
        others = _product_of_others(rows.reshape(*node.shape, -1)).reshape(rows.shape)
        return others.transpose(np.argsort([*kept, *axes])) * spread
    return _shared(x == arrays.placed(node, x.shape, kept), axes, tie) * spread


def _of_scan(node: Node, g: Any, tie: float) -> Any:
    if node.payload == "add":
        return np.cumsum(g[..., ::-1], -1)[..., ::-1]
    # Each result has a row, and each entry a column.
    x = Traced(*node.operands)[..., None, :]
    is_in = np.tri(x.shape[-1], dtype=bool)
    if node.payload == "multiply":
        slopes = np.where(is_in, _product_of_others(np.where(is_in, x, 1.0)), 0.0)
    else:
        slopes = _shared(is_in & (x == Traced(node)[..., None]), -1, tie)
    return np.sum(g[..., None] * slopes, -2)


def _of_cholesky(factor: Any, g: Any) -> Any:
    """``P(S + S')`` with ``S = L'^-1 P(L' g) L^-1`` (Murray, 2016).

    P takes the lower triangle, which is all that NumPy reads, and halves the diagonal.
    """
    n = factor.shape[-1]
    halved = np.tri(n) - np.eye(n) / 2
    upper = factor.mT
    inner = solve(upper, solve(upper, halved * (upper @ np.tril(g))).mT)
    return halved * (inner + inner.mT)


def _cofactors(a: Any) -> Any:
    """The gradient of det A. From ``A = U S V'`` it holds for a singular matrix too."""
    u, s, vh = svd(a)
    orientation = np.linalg.det(u @ vh)[..., None, None]
    return orientation * (u * _product_of_others(s)[..., None, :]) @ vh


def _of_sort(node: Node, g: Any, tie: float) -> Any:
    """Each entry gets the gradient of its place. Those that tie share theirs."""
    n = node.shape[-1]
    x: Any = Traced(*node.operands).reshape(-1, n)
    y: Any = Traced(node).reshape(-1, n)
    g = g.reshape(-1, n)
    rows = np.arange(len(x))[:, None]
    is_new = np.pad(y[:, 1:] != y[:, :-1], [(0, 0), (1, 0)])
    run = rows, np.clip(np.cumsum(is_new, -1), 0, n - 1)  # of equal entries
    total = np.zeros_like(g)
    count = np.zeros_like(g)
    np.add.at(total, run, g)
    np.add.at(count, run, 1.0)
    mean = total[run] / count[run]
    shares = np.zeros_like(g)
    shares[rows, np.argsort(x)] = np.where(mean == g, g, tie) if math.isnan(tie) else mean
    return shares.reshape(node.shape)


def _of_write(node: Node, g: Node) -> tuple[Node, Node]:
    _, values, *indices = node.operands
    window, adds = node.payload
    own = arrays.view(g, values.shape, window, *indices)
    if adds:
        return g, own
    if any(x.shape for x in indices):  # of repeated places, the last wins
        numbers = arrays.constant(np.arange(values.size).reshape(values.shape))
        written = arrays.write(filled(node, 0.0), numbers, window, *indices)
        wins = elementwise("equal", arrays.view(written, values.shape, window, *indices), numbers)
        own = elementwise("where", wins, own, 0.0)
    return arrays.write(g, filled(values, 0.0), window, *indices), own


def backward(node: Node, g: Node, tie: float) -> Sequence[Any]:
    """From the gradient by a node to those by its first operands; None for one that has none.

    ``tie`` is the share of each side at a corner: 1/2, or NaN.
    """
    match node.name, node.operands:
        case "where", [test, _, _]:
            return None, elementwise("where", test, g, ZERO), elementwise("where", test, ZERO, g)
        case "absolute", [x]:
            sign = apply("sign", x)
            return [times(g, sign / apply("absolute", sign) if math.isnan(tie) else sign)]
        case ("maximum", [a, b]) | ("minimum", [b, a]):
            return _of_maximum(g, a - b, tie), _of_maximum(g, b - a, tie)
        case "reduce", _:
            return [_of_reduce(node, g, tie)]
        case "scan", _:
            return [_of_scan(node, Traced(g), tie)]
        case "solve", [matrix, _]:
            by_right_side = solve(Traced(matrix).mT, g)
            return -by_right_side @ Traced(node).mT, by_right_side
        case "cholesky", _:
            return [_of_cholesky(Traced(node), Traced(g))]
        case "det", [matrix]:
            return [Traced(g) * _cofactors(Traced(matrix))]
        case "slogdet", [matrix]:
            return [Traced(g)[..., 1:] * np.linalg.inv(Traced(matrix)).mT]
        case "svd" | "eigh" | "qr", _:
            raise Untraceable(f"np.linalg.{node.name}, which has no gradient here")
        case "sort", _:
            return [_of_sort(node, Traced(g), tie)]
        case "write", _:
            return _of_write(node, g)
        case "concatenate", _:
            return [arrays.view(g, x.shape, window) for x, window in arrays.pieces_of(node)]
        case "guard", _:
            return [g]
        case "call", _:
            raise Untraceable(node.payload.reason)
    return [times(g, slope) for slope in SLOPES[node.name](node, *node.operands)]


def through_view(node: Node, g: Node, total: Node | None = None) -> Node:
    """The gradient by a view's source, added to any ``total`` so far."""
    source, *indices = node.operands
    offset, strides, jumps = node.payload
    if not any(x.shape for x in indices):  # sum over the axes along which it repeats
        g = arrays.reduce("add", g, (k for k, stride in enumerate(strides) if not stride))
        strides = tuple(filter(None, strides))
    order = np.argsort(strides)[::-1]
    shape = tuple(g.shape[k] for k in order)
    in_order = Window(offset, tuple(strides[k] for k in order), jumps)
    if g.size == source.size and in_order == Window.whole(shape):  # it only permutes the axes
        g = arrays.reshape(arrays.placed(g, shape, np.argsort(order)), source.shape)
        return g if total is None else elementwise("add", total, g)
    target = filled(source, 0.0) if total is None else total
    return arrays.write(target, g, Window(offset, strides, jumps), *indices, adds=True)
