"""Elementary functions without branches, so that every lane runs at once.

Each is a range reduction and a polynomial, right to a few units in the last place over the
whole range of doubles. The reductions follow Cody and Waite (1980):

    exp(x) = 2**k * exp(r),              with x = k ln 2 + r and |r| <= ln(2) / 2
    log(x) = k ln 2 + 2 artanh(s),       with x = 2**k * (1 + s) / (1 - s) and |s| <= 3 - sqrt(8)
"""

import math
from collections.abc import Sequence

import numpy as np

from masterflow._backend.jit import Value

# ln 2 in two pieces, as in fdlibm. The first ends in 21 zero bits, so its product with k is exact.
_LN2_HIGH = 6.93147180369123816490e-01
_LN2_LOW = 1.90821492927058770002e-10
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, and leaves that in the low bits

# The format of a double, from IEEE 754.
_BIAS = 1023
_MANTISSA_BITS = 52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # the bit pattern of sqrt(1/2)

_UNDERFLOW = -746.0  # exp is 0 below this
_OVERFLOW = 710.0  # and inf above this
_SATURATION = 40.0  # tanh(x) rounds to 1 if 2x is above this


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """``sum(c[k] * x**k)`` by Estrin's (1960) scheme, whose products can overlap in time."""
    terms = [x.like(c) for c in coefficients[1:]]
    power = x
    while len(terms) > 1:
        halves = zip(terms[::2], terms[1::2], strict=False)
        pairs = [power.fma(b, a) for a, b in halves]
        terms = pairs + terms[2 * len(pairs) :]
        power = power * power
    return x.fma(terms[0], coefficients[0])  # the largest term is added last


def _economised(taylor: Sequence[float], low: float, high: float, terms: int) -> list[float]:
    """Fewer coefficients that do as well on an interval: Chebyshev's economisation of the tail."""
    tail = np.polynomial.Polynomial([0.0] * terms + list(taylor[terms:]))
    short = tail.convert(domain=[low, high], kind=np.polynomial.Chebyshev).truncate(terms)
    return list(np.add(short.convert(kind=np.polynomial.Polynomial).coef, taylor[:terms]))


# expm1(r)/r, 2 artanh(s)/s, sin(x)/x and cos(x); all but the first in the argument's square.
# The intervals are the reduced ranges, rounded up: ln(2) / 2, (3 - sqrt(8))**2 and (pi / 4)**2.
_EXPM1 = _economised([1 / math.factorial(n + 1) for n in range(18)], -0.3466, 0.3466, 12)
_ARTANH = _economised([2 / (2 * n + 1) for n in range(14)], 0.0, 0.02944, 8)
_SINE = _economised([(-1) ** n / math.factorial(2 * n + 1) for n in range(12)], 0.0, 0.6169, 7)
_COSINE = _economised([(-1) ** n / math.factorial(2 * n) for n in range(12)], 0.0, 0.6169, 7)


def _clamp(x: Value, low: float, high: float) -> Value:
    """Clip to an interval; NaN passes through."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _power_of_two(k: Value) -> Value:
    """``2**k`` for a whole k with ``abs(k) < 1023``."""
    return ((k + (_ROUNDER + _BIAS)).as_bits() << _MANTISSA_BITS).as_real()


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """The whole k and the small p with ``exp(x) = 2**k * (1 + p)``."""
    k = x.fma(1 / math.log(2), _ROUNDER) - _ROUNDER
    r = k.fma(-_LN2_LOW, k.fma(-_LN2_HIGH, x))
    return k, r * _polynomial(r, _EXPM1)


def exp(x: Value) -> Value:
    """The exponential."""
    k, p = _split_exponential(_clamp(x, _UNDERFLOW, _OVERFLOW))
    # Two factors, since 2**k itself is no normal double where exp(x) is huge or subnormal.
    half = (k * 0.5).intrinsic("floor")
    return (1.0 + p) * _power_of_two(half) * _power_of_two(k - half)


def tanh(x: Value) -> Value:
    """``tanh(x) = e / (e + 2)`` with ``e = exp(2x) - 1``, which is formed without cancellation."""
    k, p = _split_exponential(_clamp(2.0 * abs(x), 0.0, _SATURATION))
    scale = _power_of_two(k)
    e = scale.fma(p, scale - 1.0)
    return (e / (e + 2.0)).intrinsic("copysign", x)


def expit(x: Value) -> Value:
    """The logistic function."""
    return 1.0 / (1.0 + exp(-x))


def log_of_normal(x: Value, shift: Value | float = 0.0) -> Value:
    """``log(x / 2**shift)`` for a positive, finite x that is not subnormal.

    With ``x = 2**k * m`` and m between sqrt(1/2) and sqrt(2), ``log m = 2 artanh((m-1)/(m+1))``.
    """
    bits = x.as_bits() + ((_BIAS << _MANTISSA_BITS) - _SQRT_HALF_BITS)
    # The exponent's field goes into the low bits of 2**52, which turns it into a real.
    biased = ((bits >> _MANTISSA_BITS) | ((_BIAS + 52) << _MANTISSA_BITS)).as_real()
    k = biased - (2.0**52 + _BIAS + shift)
    m = ((bits & (2**_MANTISSA_BITS - 1)) + _SQRT_HALF_BITS).as_real()
    s = (m - 1.0) / (m + 1.0)
    artanh = s * _polynomial(s * s, _ARTANH)
    return k.fma(math.log(2), artanh)


def log(x: Value) -> Value:
    """The natural logarithm."""
    subnormal = x < 2.0**-1022  # 2**54 times such a number is normal
    value = log_of_normal(subnormal.select(x * 2.0**54, x), subnormal.select(54.0, 0.0))
    special = x.equal(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(value, special)


def log1p(x: Value) -> Value:
    """``log(1 + x)``, with the rounding error of the sum put back to first order."""
    u = 1.0 + x
    lost = ((u > 0.0) & (u < math.inf)).select((x - (u - 1.0)) / u, 0.0)
    return log(u) + lost


def logaddexp(a: Value, b: Value) -> Value:
    """``log(exp(a) + exp(b))``. Equal arguments may both be infinite."""
    gap = a.equal(b).select(0.0, abs(a - b))
    return (a > b).select(a, b) + log1p(exp(-gap))


def sin_and_cos_near_zero(x: Value) -> tuple[Value, Value]:
    """Sine and cosine for ``abs(x) <= pi/4``."""
    square = x * x
    return x * _polynomial(square, _SINE), _polynomial(square, _COSINE)
