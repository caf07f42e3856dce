"""NumPy's elementwise functions, on single nodes, in terms of the table of operations."""

import functools
import math
from collections.abc import Callable

from masterflow._expression.graph import Node, apply, as_node
from masterflow._expression.operations import OPERATIONS

_LARGEST_EXPANDED_POWER = 64


def _power(base: Node, exponent: Node) -> Node:
    """A whole power becomes products: they are fast, and they show that a rule is polynomial."""
    if not exponent.is_number or not math.isfinite(p := exponent.payload):
        return apply("power", base, exponent)
    if p == 0.5:
        return apply("sqrt", base)
    if not (abs(p) <= _LARGEST_EXPANDED_POWER and p == int(p)):
        return apply("power", base, exponent)
    if p <= 0:
        return 1.0 / _power(base, as_node(-p)) if p else as_node(1.0)
    result = base
    for bit in bin(int(p))[3:]:
        result = result * result * base if bit == "1" else result * result
    return result


def _multiply(a: Node, b: Node) -> Node:
    return apply("logical_and" if a.is_truth_value and b.is_truth_value else "multiply", a, b)


def _bitwise(logical: Callable[..., Node]) -> Callable[..., Node]:
    def on_truth_values(*operands: Node) -> Node:
        if not all(operand.is_truth_value for operand in operands):
            raise TypeError("bitwise operations are traced for truth values only")
        return logical(*operands)

    return on_truth_values


def _logical_not(x: Node) -> Node:
    return apply("equal", x, 0.0)


def _logical_xor(a: Node, b: Node) -> Node:
    return apply("not_equal", _logical_not(a), _logical_not(b))


def _heaviside(x: Node, at_zero: Node) -> Node:
    return apply("where", apply("equal", x, 0.0), at_zero, apply("maximum", apply("sign", x), 0.0))


UFUNCS: dict[str, Callable[..., Node]] = {x: functools.partial(apply, x) for x in OPERATIONS}
UFUNCS |= {
    "multiply": _multiply,
    "power": _power,
    "float_power": _power,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "fabs": UFUNCS["absolute"],
    "ceil": lambda x: -apply("floor", -x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) / 2,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) / 2,
    "exp2": lambda x: apply("power", 2.0, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "heaviside": _heaviside,
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "logical_not": _logical_not,
    "logical_xor": _logical_xor,
    "invert": _bitwise(_logical_not),
    "bitwise_and": _bitwise(UFUNCS["logical_and"]),
    "bitwise_or": _bitwise(UFUNCS["logical_or"]),
    "bitwise_xor": _bitwise(_logical_xor),
}
