"""Truncated Taylor series in several variables, with arrays of samples as coefficients.

A function of a series s is ``f(s) = sum of f_k (s - s_0)^k``, where the f_k are the Taylor
coefficients of f at the constant term s_0. They follow from recurrences, which the differential
equation of f gives (Griewank and Walther, 2008, Evaluating Derivatives, chapter 13).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Array
from masterflow._numerics.series import polynomials as poly

_SATURATED = 300.0  # no smooth function here has a slope that underflows before this
# A divisor past the first leaves nothing of a numerator below the second, or of its slopes.
_HUGE_DIVISOR = 1e200
_MODERATE_NUMERATOR = 1e100


class Monomials:
    """Those in ``variables`` unknowns up to total degree ``order``, as in `polynomials`.

    ``collect @ (a[left] * b[right])`` is the product of two series without their constant terms.
    """

    def __init__(self, variables: int, order: int) -> None:
        self.variables = variables
        self.order = order
        self.count = poly.count(variables, order)
        triples = [np.zeros((3, 0), int)]  # the positions of two factors and of their product
        for i in range(1, order):
            for j in range(1, order - i + 1):
                product = poly.products(variables, i, j)
                starts = [[poly.span(variables, n).start] for n in (i, j, i + j)]
                triples.append(np.reshape([*np.indices(product.shape), product], (3, -1)) + starts)
        self.left, self.right, target = np.hstack(triples)
        entries = np.ones(len(target)), (target, np.arange(len(target)))
        self.collect = scipy.sparse.csr_array(entries, (self.count, len(target)))


monomials = functools.lru_cache(maxsize=16)(Monomials)


@attrs.define(eq=False)
class TaylorSeries:
    """``sum(coefficients[k] * monomial k)``. Plain arrays mix in as constants."""

    __array_ufunc__ = None  # so that ``array * series`` comes here

    basis: Monomials
    coefficients: Array  # (term, sample)
    square: TaylorSeries | None = None  # of a root, which has no series at 0

    @classmethod
    def constant(cls, basis: Monomials, value: Any, samples: int) -> TaylorSeries:
        """A series that does not vary."""
        coefficients = np.zeros((basis.count, samples))
        coefficients[0] = value
        return cls(basis, coefficients)

    def lift(self, other: Any) -> TaylorSeries:
        """``other`` as a series like this one."""
        if isinstance(other, TaylorSeries):
            return other
        return self.constant(self.basis, other, self.coefficients.shape[1])

    def __add__(self, other: Any) -> TaylorSeries:
        return TaylorSeries(self.basis, self.coefficients + self.lift(other).coefficients)

    def __neg__(self) -> TaylorSeries:
        return self * -1.0

    def __sub__(self, other: Any) -> TaylorSeries:
        return TaylorSeries(self.basis, self.coefficients - self.lift(other).coefficients)

    def __rsub__(self, other: Any) -> TaylorSeries:
        return self.lift(other) - self

    def __mul__(self, other: Any) -> TaylorSeries:
        basis = self.basis
        a = self.coefficients
        if not isinstance(other, TaylorSeries):
            return TaylorSeries(basis, a * other)
        if other is self and self.square:
            return self.square
        b = other.coefficients
        product = a[0] * b
        product[1:] += b[0] * a[1:]
        if basis.order > 1:
            product += basis.collect @ (a[basis.left] * b[basis.right])
        return TaylorSeries(basis, product)

    def __truediv__(self, other: Any) -> TaylorSeries:
        if not isinstance(other, TaylorSeries):
            return TaylorSeries(self.basis, self.coefficients / other)
        # Both are first divided by the divisor's value, whose powers could underflow.
        value = value_of(other)
        relative = other / value
        relative.coefficients[0] = 1.0
        quotient: TaylorSeries = self / value * relative**-1.0
        is_moderate = (abs(self.coefficients) < _MODERATE_NUMERATOR).all(axis=0)
        is_lost = is_moderate & (abs(value) > _HUGE_DIVISOR)
        slopes = quotient.coefficients[1:]
        slopes[is_lost & ~np.isfinite(slopes)] = 0.0
        return quotient

    def __rtruediv__(self, other: Any) -> TaylorSeries:
        return self.lift(other) / self

    def __pow__(self, exponent: Any) -> TaylorSeries:
        if isinstance(exponent, TaylorSeries):
            return TaylorSeries.exponential(exponent * self.logarithm())
        x = value_of(self)
        return self.compose(x**exponent, _binomial(x, exponent))

    def __rpow__(self, base: Any) -> TaylorSeries:
        return TaylorSeries.exponential(self * np.log(base))

    __radd__ = __add__
    __rmul__ = __mul__

    def root(self) -> TaylorSeries:
        """The square root."""
        root = self**0.5
        if (value_of(self) >= 0).all():
            root.square = self
        return root

    def exponential(self) -> TaylorSeries:
        """``exp(self)``."""
        y = np.exp(value_of(self))
        return self.compose(y, cyclic(y))

    def logarithm(self, shift: float = 0.0) -> TaylorSeries:
        """``log(shift + self)``, for a shift of 0 or 1; from the series relative to its value."""
        x = value_of(self)
        relative: TaylorSeries = (self + shift) / (x + shift)
        terms = (-((-1) ** k) / k / value_of(relative) ** k for k in itertools.count(1))
        return relative.compose(np.log1p(x) if shift else np.log(x), terms)

    def compose(self, value: Any, higher: Iterable[Array]) -> TaylorSeries:
        """``f(self)`` by Horner's rule, from f_0 and from f_1, f_2, ... at the constant term."""
        terms: list[Any] = list(itertools.islice(higher, self.basis.order))
        deviation = TaylorSeries(self.basis, self.coefficients.copy())
        deviation.coefficients[0] = 0.0
        # Where f has saturated, as tanh does, it is flat however steep its argument.
        is_flat = (abs(value_of(self)) > _SATURATED) & ~np.any(terms, axis=0)
        deviation.coefficients[:, is_flat] = 0.0
        total, *lower = reversed([value, *terms])
        for term in lower:
            total = deviation * total
            total.coefficients[0] = term
        return self.lift(total)


def value_of(x: Any) -> Any:
    """The constant term."""
    return x.coefficients[0] if isinstance(x, TaylorSeries) else x


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`numpy.where`, sample by sample, for series and constants."""
    for x in (if_true, if_false):
        if isinstance(x, TaylorSeries):
            chosen = np.where(
                condition, x.lift(if_true).coefficients, x.lift(if_false).coefficients
            )
            return TaylorSeries(x.basis, chosen)
    return np.where(condition, if_true, if_false)


# Each of these yields f_1, f_2, ... for a family of functions.


def _binomial(x: Array, exponent: Any) -> Iterator[Array]:
    """For ``x**exponent``."""
    binomial = 1.0
    for k in itertools.count(1):
        binomial = binomial * (exponent - (k - 1)) / k
        yield np.where(binomial == 0, 0.0, binomial * x ** (exponent - k))


def cyclic(*derivatives: Array) -> Iterator[Array]:
    """For a function whose first derivatives then repeat: exp, sin and cos."""
    return (x / math.factorial(k) for k, x in enumerate(itertools.cycle(derivatives), 1))


def pearson(x: Array, slope: Array, b: float, c: float) -> Iterator[Array]:
    """For a function whose slope g solves Pearson's equation ``(1 + c x^2) g' = b x g``.

    These are erf (b = -2, c = 0), arctan (-2, 1) and arcsin (1, -1). The coefficients of g obey
    ``(1 + c x^2) (k + 1) g_(k+1) = (b - 2 c k) x g_k + (b - c (k - 1)) g_(k-1)``.
    """
    earlier: Any = 0.0
    for k in itertools.count():
        yield slope / (k + 1)
        total = (b - 2 * c * k) * x * slope + (b - c * (k - 1)) * earlier
        earlier = slope
        slope = total / (1 + c * x * x) / (k + 1)


def riccati(value: Array, slope: Array, b: float) -> Iterator[Array]:
    """For a solution of Riccati's equation ``f' = a + b f - f^2``: tanh (b = 0) and expit (1).

    The slope is given, since that formula would lose it to cancellation.
    """
    terms = [value, slope]
    for k in itertools.count(1):
        yield terms[k]
        square = sum(terms[j] * terms[k - j] for j in range(k + 1))
        terms.append((b * terms[k] - square) / (k + 1))


def logistic(x: Array, y: Array) -> Iterator[Array]:
    """For ``y = expit(x)``."""
    return riccati(y, y * scipy.special.expit(-x), 1.0)


def logaddexp(a: Any, b: Any) -> Any:
    """``log(exp(a) + exp(b))``, as the larger plus ``log(1 + exp(gap))``, whose slope is expit."""
    is_first = value_of(a) > value_of(b)
    high = select(is_first, a, b)
    gap = select(is_first, b, a) - high
    x = value_of(gap)
    slope = scipy.special.expit(x)
    terms = (term / k for k, term in enumerate(itertools.chain([slope], logistic(x, slope)), 1))
    return high + gap.compose(np.log1p(np.exp(x)), terms)
