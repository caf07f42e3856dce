"""NumPy's elementwise functions, on nodes, in terms of the table of operations."""

import functools
import math
from collections.abc import Callable

from masterflow._expression.graph import Node, apply, as_node, walk
from masterflow._expression.operations import OPERATIONS

_LARGEST_EXPANDED_POWER = 64


def _is_sum_of_squares(total: Node) -> bool:
    """Or a multiple of one."""
    found: set[Node] = set()
    for node in walk([total]):
        terms = [x for x in node.operands if not x.is_number]
        is_linear = node.name in ("add", "multiply", "view", "reduce")
        is_linear |= node.name == "divide" and node.operands[1].is_number
        is_product = node.name == "multiply" and len(terms) == 2
        if terms[0] is terms[1] if is_product else is_linear and found.issuperset(terms):
            found.add(node)
    return total in found


def _square(x: Node) -> Node:
    """That of a norm or of an absolute value is a polynomial, and should look like one."""
    if x.name == "divide" and x.operands[1].name == "scale":  # a norm, kept from overflow
        return x.operands[1].operands[0]
    if x.name == "sqrt" and _is_sum_of_squares(*x.operands):
        return x.operands[0]
    return _square(*x.operands) if x.name == "absolute" else x * x


def _root(x: Node) -> Node:
    """That of a square has a corner, and should look like one."""
    is_square = x.name == "multiply" and x.operands[0] is x.operands[1]
    return apply("absolute", x.operands[0]) if is_square else apply("sqrt", x)


def power(base: Node, exponent: Node) -> Node:
    """A whole power becomes products: they are fast, and they show that a rule is polynomial."""
    if not exponent.is_number or not math.isfinite(p := exponent.payload):
        return apply("power", base, exponent)
    if p == 0.5:
        return _root(base)
    if not (abs(p) <= _LARGEST_EXPANDED_POWER and p == int(p)):
        return apply("power", base, exponent)
    if p <= 0:
        return 1.0 / power(base, as_node(-p)) if p else as_node(1.0)
    result = base
    for bit in bin(int(p))[3:]:
        result = _square(result) * base if bit == "1" else _square(result)
    return result


def _logical_not(x: Node) -> Node:
    return apply("equal", x, 0.0)


def _logical_xor(a: Node, b: Node) -> Node:
    return apply("not_equal", _logical_not(a), _logical_not(b))


def _heaviside(x: Node, at_zero: Node) -> Node:
    return apply("where", apply("equal", x, 0.0), at_zero, apply("maximum", apply("sign", x), 0.0))


def _is_finite(x: Node) -> Node:
    return _logical_not(apply("isnan", x - x))


UFUNCS: dict[str, Callable[..., Node]] = {x: functools.partial(apply, x) for x in OPERATIONS}
UFUNCS |= {
    "power": power,
    "float_power": power,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": _square,
    "sqrt": _root,
    "reciprocal": lambda x: 1.0 / x,
    "fabs": UFUNCS["absolute"],
    "ceil": lambda x: -apply("floor", -x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) / 2,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) / 2,
    "arctanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) / 2,
    "exp2": lambda x: apply("power", 2.0, x),
    "ndtr": lambda x: 0.5 * apply("erfc", x * -math.sqrt(0.5)),
    "logit": lambda x: apply("log", x) - apply("log1p", -x),
    "log_expit": lambda x: -apply("logaddexp", 0.0, -x),
    "heaviside": _heaviside,
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "logical_not": _logical_not,
    "logical_xor": _logical_xor,
    "isfinite": _is_finite,
    "isinf": lambda x: apply("isnan", x - x) - apply("isnan", x),
}
# What these mean where NumPy's result is a truth value, or an integer.
ON_TRUTH_VALUES = {"add": "logical_or", "multiply": "logical_and", "invert": "logical_not"}
ON_TRUTH_VALUES |= {f"bitwise_{x}": f"logical_{x}" for x in ("and", "or", "xor")}
ON_INTEGERS: dict[str, Callable[..., Node]] = {
    "floor_divide": lambda a, b: apply("where", b, apply("floor", a / b), 0.0),
    "remainder": lambda a, b: apply("where", b, a - b * apply("floor", a / b), 0.0),
}
