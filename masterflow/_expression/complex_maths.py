"""NumPy's elementwise functions of complex numbers, in terms of their real and imaginary parts."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.dtypes import REAL
from masterflow._expression.graph import inputs_of
from masterflow._expression.traced import Complex, Traced, by_halves, nodes_of, paired
from masterflow._expression.ufuncs import LARGEST_EXPANDED_POWER


def _constants(x: Traced) -> Any:
    """Its entries, or the one number that they all are; NaN unless they are real constants."""
    node = arrays.uniform(x.real.node)
    is_known = len(x.halves) == 1 and (node.is_number or getattr(node.payload, "dtype", 0) == REAL)
    return node.payload if is_known else math.nan


def scale_of(square: Traced) -> Any:
    """A power of two near ``1 / sqrt(square)``, even if that has overflowed. It has no slope."""
    return Traced(arrays.elementwise("scale", square.node))


def squared(z: Traced) -> Any:
    """``|z|**2``, as a polynomial. It may be real."""
    return functools.reduce(np.add, (x * x for x in z.halves))


def multilinear(product: Callable[..., Any], *factors: Traced) -> Complex:
    """A product of real arrays, for complex ones. A half that is 0, as in ``1j``, is left out."""

    def powers_of_i(z: Traced) -> list[tuple[int, Traced]]:
        halves = list(enumerate(z.halves))
        return [(k, x) for k, x in halves if np.any(_constants(x))] or halves

    sums: dict[int, Any] = {}
    for chosen in itertools.product(*map(powers_of_i, factors)):
        powers, halves = zip(*chosen, strict=True)
        is_negative, side = divmod(sum(powers) % 4, 2)
        term = product(*halves)
        if side in sums:
            sums[side] = sums[side] - term if is_negative else sums[side] + term
        else:
            sums[side] = -term if is_negative else term
    return paired(sums.get(0, 0.0), sums.get(1, 0.0))


def _multiply(a: Any, b: Any) -> Complex:
    """The imaginary part keeps its terms that are 0, whose signs decide the side of a cut."""
    real = multilinear(np.multiply, a, b).real
    return paired(real, a.real * b.imag + a.imag * b.real)


def _side(x: Any) -> Any:
    return Traced(arrays.elementwise("side", x.node))


def _divide(a: Any, b: Any) -> Traced:
    """``a conj(s b) s / |s b|**2``, with an s at which the squares neither overflow nor vanish.

    NumPy divides through by the larger half of b. With that half's sign in s, a zero has NumPy's
    sign too. It is left out if b reads the state, where theory would take it for a jump.
    """
    is_signed = not any(getattr(x.payload, "is_state", 0) for x in inputs_of(nodes_of([b])))
    if not isinstance(b, Complex):
        zero = a.real * (0.0 * _side(b)) if is_signed else 0.0
        return paired(a.real / b, (a.imag - zero) / b)
    scale = scale_of(squared(b))
    if is_signed:
        scale = scale * _side(_side(b.real + b.imag) + _side(b.real) / 2 + 1 / 4)
    scaled = paired(scale * b.real, scale * b.imag)
    factor = scale / squared(scaled)
    product = a * scaled.conj()
    return paired(product.real * factor, product.imag * factor)


def angle(z: Any, deg: bool = False) -> Any:
    """As in NumPy."""
    radians = np.arctan2(z.imag, z.real)
    return radians * (180 / math.pi) if deg else radians


def _polar(radius: Any, phase: Any) -> Complex:
    return paired(radius * np.cos(phase), radius * np.sin(phase))


def _whole_power(z: Any, p: Any) -> Any:
    """By repeated squaring, for whole numbers p that are not negative."""
    if not p.any():
        return np.ones_like(z)
    if p.ndim:
        return np.where(p % 2, z, 1) * (_whole_power(z * z, p // 2) if p.max() > 1 else 1)
    if p % 2:
        return z if p == 1 else z * _whole_power(z, p - 1)
    return _whole_power(z * z, p // 2)


def _power(z: Any, exponent: Any) -> Any:
    """On the principal branch. A whole power becomes products, as it does for real numbers."""
    p = np.asarray(_constants(exponent), float)
    if np.all((p % 1 == 0) & (abs(p) <= LARGEST_EXPANDED_POWER)):
        z = np.broadcast_to(z, np.broadcast_shapes(z.shape, exponent.shape))
        if np.all(p >= 0):
            return _whole_power(z, p).astype(complex)
        if np.all(p <= 0):
            return 1 / _whole_power(z, -p)
    if not isinstance(exponent, Complex):
        return _polar(abs(z) ** exponent, angle(z) * exponent)
    is_zero = (z == 0) & (exponent.real > 0)
    return np.where(is_zero, 0, np.exp(exponent * np.log(z.astype(complex))))


def _sign(z: Any) -> Any:
    """``z / |z|``. At 0 it is 0, and so is its slope."""
    length = abs(z)
    is_nonzero = _side(length)
    return is_nonzero * z / (length + (1 - is_nonzero))


def _cosh(z: Any) -> Complex:
    return paired(np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag))


def _sinh(z: Any) -> Complex:
    return paired(np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag))


def _tanh(z: Any) -> Any:
    """By the addition theorem, in which nothing overflows."""
    a = np.tanh(z.real)
    b = np.tan(z.imag)
    return paired(a, b) / paired(1.0, a * b)


FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{x: functools.partial(by_halves, x) for x in (np.add, np.subtract, np.negative, np.rint)},
    np.positive: Traced.copy,
    np.conjugate: lambda z: paired(z.real, -z.imag),
    np.multiply: _multiply,
    np.divide: _divide,
    np.reciprocal: lambda z: 1 / z,
    np.power: _power,
    np.square: lambda z: z * z,
    np.sqrt: lambda z: z**0.5,
    np.absolute: lambda z: np.hypot(z.real, z.imag),
    np.sign: _sign,
    np.exp: lambda z: _polar(np.exp(z.real), z.imag),
    np.log: lambda z: paired(np.log(abs(z)), angle(z)),
    np.cosh: _cosh,
    np.sinh: _sinh,
    np.tanh: _tanh,
    np.cos: lambda z: _cosh(1j * z),
    np.sin: lambda z: -1j * _sinh(1j * z),
    np.equal: lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    np.not_equal: lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    np.isnan: lambda z: np.isnan(z.real) | np.isnan(z.imag),
    np.isfinite: lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
}
