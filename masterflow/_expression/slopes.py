"""The chain rule at one node: from the gradient by its value to those by its operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import Window, elementwise
from masterflow._expression.graph import Node, Shape, apply, as_node
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.products import solve
from masterflow._expression.refusal import Untraceable
from masterflow._expression.traced import Traced
from masterflow._expression.ufuncs import power


def _step(x: Node, corner: float) -> Node:
    """1 above 0, 0 below, and ``corner`` between. It is 1 at NaN, which the value shows anyway."""
    return apply("where", apply("equal", x, 0.0), corner, 1.0 - apply("less", x, 0.0))


def _power_slopes(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The forms that hold at a = 0 too."""
    lowered = apply("where", apply("equal", b, 0.0), 1.0, b - 1.0)
    return b * power(a, lowered), y * apply("log", apply("maximum", a, math.ulp(0.0)))


def _logaddexp_slopes(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """Each is 1/2 where both terms are -inf."""
    lead = apply("gap", a, b)
    return apply("expit", lead), apply("expit", -lead)


_GAUSS = 2 / math.sqrt(math.pi)
# From the result and the operands to the derivative by each operand. Any other operation is flat.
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
    "arcsin": lambda y, x: (1.0 / apply("sqrt", 1.0 - x * x),),
    "arccos": lambda y, x: (-1.0 / apply("sqrt", 1.0 - x * x),),
    "erf": lambda y, x: (_GAUSS * apply("exp", -x * x),),
    "erfc": lambda y, x: (-_GAUSS * apply("exp", -x * x),),
}
KINKS = ("maximum", "minimum", "absolute")


def is_flat(node: Node) -> bool:
    """Whether its derivatives are all 0."""
    if node.name == "reduce":
        return node.payload[0] not in ("add", "multiply", "maximum", "minimum")
    return node.name in OPERATIONS and node.name not in (*SLOPES, *KINKS, "where")


def zeros(shape: Shape) -> Node:
    """A constant."""
    return arrays.broadcast(as_node(0.0), shape)


def times(g: Node, slope: Node | int) -> Node:
    """A slope of 1 or -1 needs no product."""
    if isinstance(slope, int):
        return g if slope == 1 else elementwise("negative", g)
    return elementwise("multiply", g, slope)


def _of_product(x: Any) -> Any:
    """For each entry, the product of the others in its row, with no division."""
    before = np.cumprod(np.concatenate([np.ones_like(x[..., :1]), x[..., :-1]], -1), -1)
    after = np.cumprod(np.concatenate([np.ones_like(x[..., :1]), x[..., :0:-1]], -1), -1)
    return before * after[..., ::-1]


def _share(is_best: Any, axis: Any, tie: float) -> Any:
    """Entries that tie for an extreme share its gradient, unless a tie is to be NaN."""
    count = np.sum(is_best, axis, keepdims=True)
    return np.where(count > 1, math.nan, is_best) if math.isnan(tie) else is_best / count


def _of_reduce(node: Node, g: Node, tie: float) -> Any:
    (x,), (operation, axes) = node.operands, node.payload
    kept = [k for k in range(len(x.shape)) if k not in axes]
    spread = arrays.placed(g, x.shape, kept)
    if operation == "add":
        return spread
    if operation == "multiply":
        rows = Traced(x).transpose(*kept, *axes)
        others = _of_product(rows.reshape(*node.shape, -1)).reshape(rows.shape)
        return others.transpose(np.argsort([*kept, *axes])) * Traced(spread)
    return _share(Traced(x) == Traced(arrays.placed(node, x.shape, kept)), axes, tie) * Traced(
        spread
    )


def _of_scan(node: Node, g: Any, tie: float) -> Any:
    x, y = Traced(node.operands[0]), Traced(node)
    if node.payload == "add":
        return np.cumsum(g[..., ::-1], -1)[..., ::-1]
    is_in = np.tri(x.shape[-1], dtype=bool)  # whether a result, by row, holds an entry, by column
    if node.payload == "multiply":
        slopes = np.where(is_in, _of_product(np.where(is_in, x[..., None, :], 1.0)), 0.0)
    else:
        slopes = _share(is_in & (x[..., None, :] == y[..., None]), -1, tie)
    return np.sum(g[..., None] * slopes, -2)


def _of_cholesky(factor: Any, g: Any) -> Any:
    """NumPy reads the lower triangle alone."""
    halved = np.tri(factor.shape[-1]) - np.eye(factor.shape[-1]) / 2
    inner = solve(factor.mT, solve(factor.mT, halved * (factor.mT @ np.tril(g))).mT)
    return halved * (inner + inner.mT)


def _of_write(node: Node, g: Node) -> tuple[Node, Node]:
    (_, values, *indices), (window, adds) = node.operands, node.payload
    own = arrays.view(g, values.shape, window, *indices)
    if adds:
        return g, own
    if any(x.shape for x in indices):  # of repeated places, the last wins
        numbers = arrays.constant(np.arange(values.size).reshape(values.shape))
        written = arrays.write(zeros(node.shape), numbers, window, *indices)
        wins = elementwise("equal", arrays.view(written, values.shape, window, *indices), numbers)
        own = elementwise("where", wins, own, as_node(0.0))
    return arrays.write(g, zeros(values.shape), window, *indices), own


def backward(node: Node, g: Node, tie: float) -> Sequence[Any]:
    """From the gradient by a node to those by its first operands; None for one that has none.

    ``tie`` is the share of each side at a corner: 1/2, or NaN.
    """
    name, operands, zero = node.name, node.operands, as_node(0.0)
    if name in SLOPES:
        return [times(g, slope) for slope in SLOPES[name](node, *operands)]
    if name == "where":
        return None, *(elementwise(name, operands[0], *x) for x in ((g, zero), (zero, g)))
    if name == "absolute":
        sign = apply("sign", *operands)
        return [times(g, sign / apply(name, sign) if math.isnan(tie) else sign)]
    if name in ("maximum", "minimum"):
        a, b = operands if name == "maximum" else operands[::-1]
        shares = (_step(lead, tie) for lead in (a - b, b - a))
        return [elementwise("where", x, times(g, x), zero) for x in shares]
    if name == "reduce":
        return [_of_reduce(node, g, tie)]
    if name == "scan":
        return [_of_scan(node, Traced(g), tie)]
    if name == "solve":
        back: Any = solve(Traced(operands[0]).mT, Traced(g))
        return -back @ Traced(node).mT, back
    if name == "cholesky":
        return [_of_cholesky(Traced(node), Traced(g))]
    if name == "write":
        return _of_write(node, g)
    if name == "concatenate":
        return [arrays.view(g, piece.shape, window) for piece, window in arrays.pieces_of(node)]
    if name == "call":
        raise Untraceable(node.payload.reason)
    assert name == "guard"
    return [g]


def through_view(node: Node, g: Node, total: Node | None) -> Node:
    """The gradient by a view's source, added to any ``total`` so far."""
    (source, *indices), window = node.operands, node.payload
    if not any(x.shape for x in indices):
        g = arrays.reduce("add", g, (k for k, stride in enumerate(window.strides) if not stride))
        window = window._replace(strides=tuple(filter(None, window.strides)))
    order = np.argsort(window.strides)[::-1]
    shape = tuple(g.shape[k] for k in order)
    turned = window._replace(strides=tuple(window.strides[k] for k in order))
    if g.size == source.size and turned == Window.whole(shape):
        g = arrays.reshape(arrays.placed(g, shape, np.argsort(order)), source.shape)
        return g if total is None else elementwise("add", total, g)
    target = zeros(source.shape) if total is None else total
    return arrays.write(target, g, window, *indices, adds=True)
