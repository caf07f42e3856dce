"""Truncated Taylor series in several variables, with arrays of samples as coefficients."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Array
from masterflow._numerics.series import polynomials as poly

# (x, order) -> [f(x), f'(x), f''(x)/2!, ...]
Expansion = Callable[[Array, int], list[Array]]


_SATURATED = 300.0  # no smooth function here has a slope that underflows before this
_OVERWHELMING = 1e200  # a divisor that leaves nothing of a quotient, or of its slopes


class Monomials:
    """Those in ``variables`` unknowns up to total degree ``order``, as in `polynomials`."""

    def __init__(self, variables: int, order: int) -> None:
        self.variables, self.order, self.count = variables, order, poly.count(variables, order)
        triples = [np.zeros((3, 0), int)]  # the positions of two factors and of their product
        degrees = itertools.product(range(1, order), repeat=2)
        for i, j in (pair for pair in degrees if sum(pair) <= order):
            product = poly.products(variables, i, j)
            starts = [[poly.span(variables, n).start] for n in (i, j, i + j)]
            triples.append(np.reshape([*np.indices(product.shape), product], (3, -1)) + starts)
        self.left, self.right, target = np.hstack(triples)
        entries = np.ones(len(target)), (target, np.arange(len(target)))
        self.collect = scipy.sparse.csr_array(entries, (self.count, len(target)))


monomials = functools.lru_cache(maxsize=16)(Monomials)


class Series:
    """``sum(coefficients[k] * monomial k)``. Plain arrays mix in as constants."""

    __array_ufunc__ = None  # so that ``array * series`` comes here

    def __init__(self, basis: Monomials, coefficients: Array) -> None:
        self.basis, self.coefficients = basis, coefficients
        self.square: Series | None = None  # of a root, which has no series at 0

    @classmethod
    def constant(cls, basis: Monomials, value: Any, samples: int) -> Series:
        """A series that does not vary."""
        coefficients = np.zeros((basis.count, samples))
        coefficients[0] = value
        return cls(basis, coefficients)

    def lift(self, other: Any) -> Series:
        """``other`` as a series like this one."""
        if isinstance(other, Series):
            return other
        return Series.constant(self.basis, other, self.coefficients.shape[1])

    def __add__(self, other: Any) -> Series:
        return Series(self.basis, self.coefficients + self.lift(other).coefficients)

    def __neg__(self) -> Series:
        return Series(self.basis, -self.coefficients)

    def __sub__(self, other: Any) -> Series:
        return Series(self.basis, self.coefficients - self.lift(other).coefficients)

    def __rsub__(self, other: Any) -> Series:
        return self.lift(other) - self

    def __mul__(self, other: Any) -> Series:
        if not isinstance(other, Series):
            return Series(self.basis, self.coefficients * other)
        if other is self and self.square:
            return self.square
        a, b, basis = self.coefficients, other.coefficients, self.basis
        product = a[0] * b
        product[1:] += b[0] * a[1:]
        if basis.order > 1:
            product += basis.collect @ (a[basis.left] * b[basis.right])
        return Series(basis, product)

    def __truediv__(self, other: Any) -> Series:
        if not isinstance(other, Series):
            return Series(self.basis, self.coefficients / other)
        # Both are first divided by the divisor's value, whose powers could underflow.
        value = other.coefficients[0]
        relative = Series(self.basis, other.coefficients / value)
        relative.coefficients[0] = 1.0
        quotient = Series.__mul__(self / value, relative**-1.0)
        is_lost = (abs(value) > _OVERWHELMING) & (abs(self.coefficients) < _OVERWHELMING**0.5).all(
            axis=0
        )
        quotient.coefficients[1:, is_lost] = np.nan_to_num(
            quotient.coefficients[1:, is_lost], posinf=0, neginf=0
        )
        return quotient

    def __rtruediv__(self, other: Any) -> Series:
        return self.lift(other) / self

    def __pow__(self, exponent: Any) -> Series:
        if isinstance(exponent, Series):
            return (exponent * self.logarithm()).compose(exp)
        return self.compose(functools.partial(power, exponent=exponent))

    def __rpow__(self, base: Any) -> Series:
        return Series(self.basis, self.coefficients * np.log(base)).compose(exp)

    __radd__, __rmul__ = __add__, __mul__

    def root(self) -> Series:
        """The square root."""
        root = self.compose(power)
        root.square = self if (self.coefficients[0] >= 0).all() else None
        return root

    def logarithm(self, shift: float = 0.0) -> Series:
        """``log(shift + self)``, from the series relative to its value."""
        value = self.coefficients[0]
        result: Series = ((self + shift) / (value + shift)).compose(log)
        result.coefficients[0] = np.log1p(value) if shift else np.log(value)
        return result

    def compose(self, expansion: Expansion) -> Series:
        """``f(self)``, by Horner's rule in the deviation from the constant term."""
        terms = expansion(self.coefficients[0], self.basis.order)
        deviation = Series(self.basis, self.coefficients.copy())
        deviation.coefficients[0] = 0.0
        # Where f has saturated, as tanh does, it is flat however steep its argument.
        is_flat = (abs(self.coefficients[0]) > _SATURATED) & ~np.any(terms[1:], axis=0)
        deviation.coefficients[:, is_flat] = 0.0
        total: Any = terms[-1]
        for term in terms[-2::-1]:
            total = deviation * total
            total.coefficients[0] = term
        return self.lift(total)


def value_of(x: Any) -> Any:
    """The constant term."""
    return x.coefficients[0] if isinstance(x, Series) else x


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`numpy.where`, sample by sample, for series and constants."""
    model = next((x for x in (if_true, if_false) if isinstance(x, Series)), None)
    if model is None:
        return np.where(condition, if_true, if_false)
    options = model.lift(if_true).coefficients, model.lift(if_false).coefficients
    return Series(model.basis, np.where(condition, *options))


def _cyclic(derivatives: list[Array], order: int) -> list[Array]:
    return [derivatives[k % len(derivatives)] / math.factorial(k) for k in range(order + 1)]


def _integral(value: Array, derivative: list[Array]) -> list[Array]:
    return [value, *(term / k for k, term in enumerate(derivative[:-1], 1))]


def _riccati(value: Array, slope: Array, linear: float, order: int) -> list[Array]:
    """Solve ``y' = constant + linear * y - y**2``. The slope is given, as it would cancel."""
    terms = [value, slope]
    for k in range(1, order):
        square = sum(terms[j] * terms[k - j] for j in range(k + 1))
        terms.append((linear * terms[k] - square) / (k + 1))
    return terms[: order + 1]


def power(x: Array, order: int, exponent: Any = 0.5) -> list[Array]:
    """Expand ``x**exponent``; by default, the square root."""
    terms, binomial = [], 1.0
    for k in range(order + 1):
        terms.append(np.where(binomial == 0, 0.0, binomial * x ** (exponent - k)))
        binomial = binomial * (exponent - k) / (k + 1)
    return terms


def exp(x: Array, order: int) -> list[Array]:
    """Expand the exponential."""
    return _cyclic([np.exp(x)], order)


def expm1(x: Array, order: int) -> list[Array]:
    """Expand ``exp(x) - 1``."""
    return [np.expm1(x), *exp(x, order)[1:]]


def log(x: Array, order: int) -> list[Array]:
    """Expand the logarithm."""
    return _integral(np.log(x), power(x, order, -1.0))


def sin(x: Array, order: int) -> list[Array]:
    """Expand the sine."""
    return _cyclic([np.sin(x), np.cos(x), -np.sin(x), -np.cos(x)], order)


def cos(x: Array, order: int) -> list[Array]:
    """Expand the cosine."""
    return _cyclic([np.cos(x), -np.sin(x), -np.cos(x), np.sin(x)], order)


def arctan(x: Array, order: int) -> list[Array]:
    """Expand the arctangent, whose derivative is the imaginary part of ``1 / (x - i)``."""
    return _integral(np.arctan(x), [term.imag for term in power(x - 1j, order, -1.0)])


def _times(a: list[Array], b: list[Array]) -> list[Array]:
    return [sum((a[j] * b[k - j] for j in range(1, k + 1)), a[0] * b[k]) for k in range(len(a))]


def arcsin(x: Array, order: int) -> list[Array]:
    """Expand the arcsine, whose derivative is ``(1 + x)**-0.5 * (1 - x)**-0.5``."""
    falling = [(-1) ** k * term for k, term in enumerate(power(1 - x, order, -0.5))]
    return _integral(np.arcsin(x), _times(power(1 + x, order, -0.5), falling))


def arccos(x: Array, order: int) -> list[Array]:
    """Expand the arccosine."""
    return [np.arccos(x), *(-term for term in arcsin(x, order)[1:])]


def erf(x: Array, order: int) -> list[Array]:
    """Expand the error function, whose derivative solves ``y' = -2 x y``."""
    slope = [0 * x, 2 / math.sqrt(math.pi) * np.exp(-x * x)]
    for k in range(1, order + 1):
        slope.append(-2 * (x * slope[-1] + slope[-2]) / k)
    return _integral(scipy.special.erf(x), slope[1:])


def erfc(x: Array, order: int) -> list[Array]:
    """Expand ``1 - erf(x)``."""
    return [scipy.special.erfc(x), *(-term for term in erf(x, order)[1:])]


def logaddexp(a: Any, b: Any) -> Any:
    """``log(exp(a) + exp(b))`` for series, as the larger plus a function of the gap."""
    is_first = value_of(a) > value_of(b)
    high, low = select(is_first, a, b), select(is_first, b, a)
    return high + (low - high).compose(lambda x, n: _integral(np.log1p(np.exp(x)), expit(x, n)))


def tanh(x: Array, order: int) -> list[Array]:
    """Expand the hyperbolic tangent."""
    return _riccati(np.tanh(x), np.cosh(x) ** -2.0, 0.0, order)


def expit(x: Array, order: int) -> list[Array]:
    """Expand the logistic function."""
    value = scipy.special.expit(x)
    return _riccati(value, value * scipy.special.expit(-x), 1.0, order)
