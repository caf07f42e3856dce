"""The table of scalar operations. Every reader of the graph works from it."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.series.taylor_arithmetic import (
    TaylorSeries,
    cyclic,
    logaddexp,
    logistic,
    pearson,
    riccati,
    select,
    value_of,
)

_HUGE = 2.0**600  # amid the lengths whose square is too large for a float
ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


class Form(enum.Enum):
    """How a result depends on its operands, which decides degree and smoothness."""

    SUM = enum.auto()
    PRODUCT = enum.auto()
    QUOTIENT = enum.auto()
    SELECTION = enum.auto()  # the first operand picks one of the others
    SMOOTH = enum.auto()
    KINK = enum.auto()  # continuous, with a corner
    JUMP = enum.auto()  # constant between discontinuities


@attrs.frozen
class Operation:
    """One operation, as each reader performs it. Truth values are 0.0 and 1.0 throughout."""

    form: Form
    numpy: Callable[..., Any]
    lanes: Callable[..., Any]  # takes the module vector_maths first, then vectors of machine code
    formula: Callable[..., Any]  # takes the module sympy first
    taylor: Callable[..., Any] | None = None  # None: all derivatives vanish
    is_test: bool = False


def _named(name: str) -> Callable[..., Any]:
    return lambda module, *operands: getattr(module, name)(*operands)


def _libm(name: str) -> Callable[..., Any]:
    return lambda _, x, *others: x.libm(name, *others)


def _intrinsic(name: str) -> Callable[..., Any]:
    return lambda _, x: x.intrinsic(name)


def _arithmetic(form: Form, function: Callable[..., Any]) -> Operation:
    """One of Python's operators, which the values of every reader understand."""
    anywhere = lambda _, *operands: function(*operands)  # noqa: E731
    return Operation(form, function, anywhere, anywhere, function)


def _smooth(
    numpy: Callable[..., Any],
    name: str,
    terms: Callable[..., Any],
    lanes: Callable[..., Any] | None = None,
    formula: Callable[..., Any] | None = None,
) -> Operation:
    """A function y of x, which by default has this name in the C library and in SymPy.

    ``terms(x, y)`` yields its Taylor coefficients from the first derivative on.
    """

    def taylor(x: TaylorSeries) -> TaylorSeries:
        y = numpy(value_of(x))
        return x.compose(y, terms(value_of(x), y))

    return Operation(Form.SMOOTH, numpy, lanes or _libm(name), formula or _named(name), taylor)


def _logarithm(numpy: Callable[..., Any], base: int) -> Operation:
    """Not a quotient of natural logarithms, which would miss the exact powers."""
    return Operation(
        Form.SMOOTH,
        numpy,
        _libm(f"log{base}"),
        lambda sympy, x: sympy.log(x, base),
        lambda x: x.logarithm() / np.log(base),
    )


def _test(
    numpy: Callable[..., Any], lanes: Callable[..., Any], holds: Callable[..., Any]
) -> Operation:
    return Operation(
        Form.JUMP,
        lambda a, b: numpy(a, b).astype(float),
        lambda _, a, b: lanes(a, b).select(1.0, 0.0),
        lambda sympy, a, b: sympy.Piecewise((1, holds(sympy, a, b)), (0, True)),
        is_test=True,
    )


def _extremum(numpy: Callable[..., Any], beats: Callable[..., Any]) -> Operation:
    """Maximum or minimum; as in NumPy, a NaN on either side wins."""

    def taylor(a: Any, b: Any) -> Any:
        return select(beats(value_of(a), value_of(b)) | np.isnan(value_of(a)), a, b)

    return Operation(
        Form.KINK,
        numpy,
        lambda _, a, b: (beats(a, b) | a.not_equal(a)).select(a, b),
        lambda sympy, a, b: sympy.Piecewise((a, beats(a, b)), (b, True)),
        taylor,
    )


def _choose(index: Any, *options: Any) -> Any:
    """``options[index]``, or NaN where there is no such option."""
    chosen = np.nan
    for position, option in enumerate(options):
        chosen = select(value_of(index) == position, option, chosen)
    return chosen


def _choose_lanes(_: Any, index: Any, *options: Any) -> Any:
    chosen = index.like(np.nan)
    for position, option in enumerate(options):
        chosen = index.equal(position).select(option, chosen)
    return chosen


def _choose_formula(sympy: Any, index: Any, *options: Any) -> Any:
    return sympy.Piecewise(*((x, sympy.Eq(index, k)) for k, x in enumerate(options)))


def _nearest_even(sympy: Any, x: Any) -> Any:
    """`numpy.rint`, which rounds a half to the even side."""
    above = sympy.floor(x + sympy.S.Half)
    return sympy.Piecewise((above - above % 2, sympy.Eq(above - x, sympy.S.Half)), (above, True))


def _gap(a: Any, b: Any) -> Any:
    """``a - b``, which is 0 for two equal infinities as well."""
    return select(np.isinf(value_of(a)) & (value_of(a) == value_of(b)), 0.0, a - b)


def _scale(square: Any) -> Any:
    """A power of two near ``1 / sqrt(square)``, even if the square has overflowed or vanished."""
    exponent = np.abs(square).view(np.int64) >> 52  # of IEEE 754, with its bias of 1023
    scale = np.ldexp(1.0, 511 - exponent // 2)
    return np.where(square == np.inf, 1 / _HUGE, np.where(square == 0, _HUGE, scale))


def _scale_lanes(_: Any, square: Any) -> Any:
    """The same, written into the bits of the exponent."""
    halved = (abs(square).as_bits() >> 53) << 52
    scale = (halved.like(1023 + 511 << 52) - halved).as_real()
    return square.equal(np.inf).select(1 / _HUGE, square.equal(0.0).select(_HUGE, scale))


def _angle(y: Any, x: Any) -> Any:
    """The series of arctan2: the angle at the point, and the small one from there."""
    y0 = value_of(y)
    x0 = value_of(x)
    tangent = (x0 * y - y0 * x) / (x0 * x + y0 * y)
    return np.arctan2(y0, x0) + OPERATIONS["arctan"].taylor(tangent)  # type: ignore[misc]


def _slip_lanes(_: Any, a: Any, b: Any) -> Any:
    """C's remainder has the sign of a, and NumPy's that of b."""
    rest = a.libm("fmod", b)
    is_opposed = rest.not_equal(0.0) & ((rest < 0.0) ^ (b < 0.0))
    return is_opposed.select(rest + b, rest) - (a - b * (a / b).intrinsic("floor"))


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return select(value_of(condition) != 0, if_true, if_false)


_SIGN = Operation(
    Form.JUMP,
    np.sign,
    lambda _, x: (x > 0.0).select(1.0, (x < 0.0).select(-1.0, abs(x))),
    _named("sign"),
)
_MAXIMUM = _extremum(np.maximum, operator.gt)
OPERATIONS = {
    "add": _arithmetic(Form.SUM, operator.add),
    "subtract": _arithmetic(Form.SUM, operator.sub),
    "gap": Operation(
        Form.SUM, _gap, lambda _, a, b: a.equal(b).select(0.0, a - b), lambda _, a, b: a - b, _gap
    ),
    "negative": _arithmetic(Form.SUM, operator.neg),
    "multiply": _arithmetic(Form.PRODUCT, operator.mul),
    "divide": _arithmetic(Form.QUOTIENT, operator.truediv),
    "power": Operation(Form.SMOOTH, np.power, _libm("pow"), _named("Pow"), operator.pow),
    "sqrt": Operation(Form.SMOOTH, np.sqrt, _intrinsic("sqrt"), _named("sqrt"), TaylorSeries.root),
    "exp": _smooth(np.exp, "exp", lambda x, y: cyclic(y), _named("exp")),
    "expm1": _smooth(
        np.expm1, "expm1", lambda x, y: cyclic(np.exp(x)), formula=lambda s, x: s.exp(x) - 1
    ),
    "log": Operation(Form.SMOOTH, np.log, _named("log"), _named("log"), TaylorSeries.logarithm),
    "log1p": Operation(
        Form.SMOOTH,
        np.log1p,
        _named("log1p"),
        lambda s, x: s.log(1 + x),
        lambda x: x.logarithm(1.0),
    ),
    "tanh": _smooth(np.tanh, "tanh", lambda x, y: riccati(y, np.cosh(x) ** -2, 0), _named("tanh")),
    "expit": _smooth(
        lambda x: scipy.special.expit(x),  # SciPy loads its module only now
        "expit",
        logistic,
        _named("expit"),
        lambda s, x: 1 / (1 + s.exp(-x)),
    ),
    "sin": _smooth(np.sin, "sin", lambda x, y: cyclic(np.cos(x), -y, -np.cos(x), y)),
    "cos": _smooth(np.cos, "cos", lambda x, y: cyclic(-np.sin(x), -y, np.sin(x), y)),
    "arctan": _smooth(np.arctan, "atan", lambda x, y: pearson(x, 1 / (1 + x * x), -2, 1)),
    "arctan2": Operation(Form.SMOOTH, np.arctan2, _libm("atan2"), _named("atan2"), _angle),
    "arcsin": _smooth(np.arcsin, "asin", lambda x, y: pearson(x, (1 - x * x) ** -0.5, 1, -1)),
    "arccos": _smooth(np.arccos, "acos", lambda x, y: pearson(x, -((1 - x * x) ** -0.5), 1, -1)),
    "erf": _smooth(
        lambda x: scipy.special.erf(x),
        "erf",
        lambda x, y: pearson(x, ERF_SLOPE * np.exp(-x * x), -2, 0),
    ),
    "erfc": _smooth(
        lambda x: scipy.special.erfc(x),
        "erfc",
        lambda x, y: pearson(x, -ERF_SLOPE * np.exp(-x * x), -2, 0),
    ),
    "log2": _logarithm(np.log2, 2),
    "log10": _logarithm(np.log10, 10),
    "logaddexp": Operation(
        Form.SMOOTH,
        np.logaddexp,
        _named("logaddexp"),
        lambda s, a, b: s.log(s.exp(a) + s.exp(b)),
        logaddexp,
    ),
    # These two keep a softmax and a norm from overflowing. They cancel, so theory may ignore them.
    "shift": Operation(Form.SMOOTH, np.maximum, _MAXIMUM.lanes, lambda s, a, b: s.S.Zero),
    "scale": Operation(Form.SMOOTH, _scale, _scale_lanes, lambda s, x: s.S.One),
    "absolute": Operation(
        Form.KINK, np.abs, _intrinsic("fabs"), _named("Abs"), lambda x: x * np.sign(value_of(x))
    ),
    "maximum": _MAXIMUM,
    "minimum": _extremum(np.minimum, operator.lt),
    "sign": _SIGN,
    # A sign that only decides a tie. Nothing jumps at its zeros, so theory does not look for them.
    "side": _SIGN,
    "floor": Operation(Form.JUMP, np.floor, _intrinsic("floor"), _named("floor")),
    # What rounding takes from a remainder. It is 0 in exact arithmetic, so theory may ignore it.
    "slip": Operation(
        Form.JUMP,
        lambda a, b: np.remainder(a, b) - (a - b * np.floor(a / b)),
        _slip_lanes,
        lambda s, a, b: s.S.Zero,
    ),
    "trunc": Operation(
        Form.JUMP,
        np.trunc,
        _intrinsic("trunc"),
        lambda s, x: s.sign(x) * s.floor(abs(x)),
    ),
    "rint": Operation(Form.JUMP, np.rint, _intrinsic("rint"), _nearest_even),
    "less": _test(np.less, operator.lt, _named("Lt")),
    "less_equal": _test(np.less_equal, operator.le, _named("Le")),
    "equal": _test(np.equal, lambda a, b: a.equal(b), _named("Eq")),
    "not_equal": _test(np.not_equal, lambda a, b: a.not_equal(b), _named("Ne")),
    "isnan": Operation(
        Form.JUMP,
        lambda x: np.isnan(x).astype(float),
        lambda _, x: x.not_equal(x).select(1.0, 0.0),
        lambda s, x: s.S.Zero,
        is_test=True,
    ),
    "logical_and": _test(
        np.logical_and,
        lambda a, b: a.not_equal(0.0) & b.not_equal(0.0),
        lambda s, a, b: s.Ne(a * b, 0),
    ),
    "logical_or": _test(
        np.logical_or,
        lambda a, b: a.not_equal(0.0) | b.not_equal(0.0),
        lambda s, a, b: s.Ne(a, 0) | s.Ne(b, 0),
    ),
    "where": Operation(
        Form.SELECTION,
        _where,
        lambda _, test, a, b: test.not_equal(0.0).select(a, b),
        lambda s, test, a, b: s.Piecewise((a, s.Ne(test, 0)), (b, True)),
        _where,
    ),
    "choose": Operation(Form.SELECTION, _choose, _choose_lanes, _choose_formula, _choose),
}
