"""NumPy's elementwise functions, on nodes, in terms of the table of operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from masterflow._expression.arrays import uniform
from masterflow._expression.dtypes import BOOL, INTEGER, REAL
from masterflow._expression.graph import Node, apply, as_node
from masterflow._expression.guards import guarded
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.ranges import ANY, certain_range, range_of
from masterflow._expression.refusal import refuse

LARGEST_EXPANDED_POWER = 64  # the rounding of repeated squaring grows as the exponent
_EXACT = 2.0**53  # every integer below it is a float


def _square(x: Node) -> Node:
    """That of a norm or of an absolute value is a polynomial, and should look like one."""
    match x:
        case Node("divide", [_, Node("scale", [square])]):  # a norm, kept from overflow
            return square
        case Node("sqrt", [total]) if range_of(total)[0] >= 0:
            return total
        case Node("absolute", [signed]):
            return _square(signed)
    return x * x


def _root(x: Node) -> Node:
    """That of a square has a corner, and should look like one."""
    return apply("absolute", x.operands[0]) if x.is_square else apply("sqrt", x)


def power(base: Node, exponent: Node) -> Node:
    """A whole power becomes products: they are fast, and they show that a rule is polynomial."""
    p = float(exponent.payload) if exponent.is_number else math.nan
    if p == 0.5:
        return _root(base)
    if not p.is_integer() or abs(p) > LARGEST_EXPANDED_POWER:
        return apply("power", base, exponent)
    if p <= 0:
        return 1.0 / power(base, as_node(-p)) if p else as_node(1.0)
    result = base
    for bit in f"{int(p):b}"[1:]:  # repeated squaring
        result = _square(result) * base if bit == "1" else _square(result)
    return result


def _logical_not(x: Node) -> Node:
    return apply("equal", x, 0.0)


def _logical_xor(a: Node, b: Node) -> Node:
    return apply("not_equal", _logical_not(a), _logical_not(b))


def _heaviside(x: Node, at_zero: Node) -> Node:
    return apply("where", apply("equal", x, 0.0), at_zero, apply("maximum", apply("sign", x), 0.0))


def _hypot(a: Node, b: Node) -> Node:
    """``|s (a, b)| / s``, with an s at which the squares neither overflow nor vanish."""
    scale = apply("scale", a * a + b * b)
    return apply("sqrt", _square(scale * a) + _square(scale * b)) / scale


def _arctan2(y: Node, x: Node) -> Node:
    """By half planes, so that theory sees the jump across the negative axis."""
    is_left = apply("less", x, 0.0)
    mirror = apply("where", is_left, -1.0, 1.0)
    angle = apply("arctan2", mirror * y, mirror * x)
    side = apply("sign", y)
    half_turns = apply("where", side, side, apply("side", 1.0 / y))  # -0 lies below the axis
    return apply("where", is_left, angle + math.pi * half_turns, angle)


def _remainder(a: Node, b: Node) -> Node:
    return a - b * apply("floor", a / b) + apply("slip", a, b)


def _floor_divide(a: Node, b: Node) -> Node:
    """A quotient may be rounded up to a whole number: 1 / 0.1 is 10, but 1 // 0.1 is 9."""
    rough = apply("floor", a / b)
    excess = (1.0 + apply("side", apply("slip", a, b) / b - 0.5)) / 2
    return apply("where", b, rough - excess, rough)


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
    "hypot": _hypot,
    "arctan2": _arctan2,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "logical_not": _logical_not,
    "logical_xor": _logical_xor,
    "isfinite": lambda x: _logical_not(apply("isnan", x - x)),
    "isinf": lambda x: apply("isnan", x - x) - apply("isnan", x),
}
# What these mean where NumPy's result is a truth value.
ON_TRUTH_VALUES = {
    "add": "logical_or",
    "multiply": "logical_and",
    "invert": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
}
# These are quicker, but hold only where the quotient is not rounded across a whole number.
_DIVISIONS: dict[str, Callable[..., Node]] = {
    "floor_divide": lambda a, b: apply("where", b, apply("floor", a / b), 0.0),
    "remainder": lambda a, b: apply("where", b, a - b * apply("floor", a / b), 0.0),
}


def _exactly(x: Node) -> Node:
    """An integer whose last digits matter."""
    bounds = certain_range(x)
    if bounds == ANY:
        return guarded(x, apply("less", apply("absolute", x), _EXACT))
    if max(map(abs, bounds)) >= _EXACT:
        refuse("the last digits of an integer that may pass 2**53")
    return x


def for_types(name: str, last: Node, given: list[Any], result: Any) -> Callable[..., Node]:
    """What a ufunc does to nodes, for this last operand and these types of operands and result."""
    if name in _DIVISIONS:
        divisor = uniform(last)
        if REAL not in given:
            return lambda a, b: _DIVISIONS[name](_exactly(a), _exactly(b))
        if divisor.is_number and math.frexp(divisor.payload)[0] == 0.5:  # a power of two
            return lambda a, b: _DIVISIONS[name](a, b) + (a - a)  # NaN for an infinite a
    if result == BOOL:
        name = ON_TRUTH_VALUES.get(name, name)
    elif result == INTEGER:
        match name:
            case "power" if certain_range(last)[0] < 0:
                refuse("a power of integers whose exponent may be negative")
            case "reciprocal":
                refuse("the function reciprocal")
            case "negative" | "multiply" | "sign":  # an integer has no -0
                return lambda *nodes: UFUNCS[name](*nodes) + 0.0
    return UFUNCS.get(name) or refuse(f"the function {name}")
