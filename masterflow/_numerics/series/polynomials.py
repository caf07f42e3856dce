"""Polynomials in d variables, held one degree at a time.

A *form* is a homogeneous polynomial: an array whose last axis runs over `terms` of its degree. A
`Polynomial` maps degrees to forms. Coefficients are floats, or objects for exact arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Integers

Polynomial = dict[int, Array]
_cached = functools.lru_cache(maxsize=2048)


def count(d: int, degree: int) -> int:
    """The number of monomials up to a degree."""
    return math.comb(d + degree, d) if degree >= 0 else 0


def span(d: int, degree: int) -> slice:
    """Where one degree lies, when all degrees are laid end to end."""
    return slice(count(d, degree - 1), count(d, degree))


@_cached
def terms(d: int, degree: int) -> Integers:
    """The monomials of one degree, as (term, factor): ``[0, 0, 2]`` is s0^2 s2."""
    rows = list(itertools.combinations_with_replacement(range(d), degree))
    return np.array(rows, np.int64).reshape(len(rows), degree)


def rank(d: int, factors: Integers) -> Integers:
    """The positions of monomials, given as (..., factor), among those of their degree."""
    degree = factors.shape[-1]
    digits = d ** np.arange(degree)[::-1]
    return np.searchsorted(terms(d, degree) @ digits, np.sort(factors) @ digits)


@_cached
def exponents(d: int, degree: int) -> Integers:
    """The power of each variable, as (term, variable)."""
    return np.asarray((terms(d, degree)[..., None] == np.arange(d)).sum(axis=1))


@_cached
def factorials(d: int, degree: int) -> Array:
    """``k! = k0! k1! ...`` for each monomial s^k, as floats."""
    return np.asarray(scipy.special.factorial(exponents(d, degree)).prod(axis=1))


@_cached
def parents(d: int, degree: int) -> tuple[Integers, Integers]:
    """Each monomial as one of the degree below, times its last variable."""
    return rank(d, terms(d, degree)[:, :-1]), terms(d, degree)[:, -1]


@_cached
def products(d: int, a: int, b: int) -> Integers:
    """The position of the product of each monomial of degree a with each of degree b."""
    left = terms(d, a)
    right = terms(d, b)
    both = np.hstack([np.repeat(left, len(right), axis=0), np.tile(right, (len(left), 1))])
    return rank(d, both).reshape(len(left), len(right))


@_cached
def _collector(d: int, a: int, b: int) -> scipy.sparse.csr_array:
    """The matrix that adds each product of two monomials to its place."""
    target = products(d, a, b).ravel()
    return scipy.sparse.csr_array((np.ones(len(target)), (target, np.arange(len(target)))))


def collect(outer: Array, d: int, a: int, b: int) -> Array:
    """The form of degree a + b, from coefficients as (..., term of degree a, term of degree b)."""
    flat = outer.reshape(math.prod(outer.shape[:-2]), -1).T
    if outer.dtype == object:
        total = np.zeros((len(terms(d, a + b)), flat.shape[1]), object)
        np.add.at(total, products(d, a, b).ravel(), flat)
    else:
        total = flat if d == 1 or not a or not b else _collector(d, a, b) @ flat
    return total.T.reshape(*outer.shape[:-2], -1)


def total(forms: Iterable[tuple[int, Array]]) -> Polynomial:
    """The sum of forms, each given with its degree."""
    result: Polynomial = {}
    for degree, form in forms:
        result[degree] = result[degree] + form if degree in result else form
    return result


def multiply(p: Polynomial, q: Polynomial, d: int, highest: float = math.inf) -> Polynomial:
    """The product, up to the degree ``highest``."""
    pairs = ((a, b) for a, b in itertools.product(p, q) if a + b <= highest)
    return total(
        (a + b, collect(p[a][..., :, None] * q[b][..., None, :], d, a, b)) for a, b in pairs
    )


def slopes(d: int, degree: int) -> tuple[Integers, Integers]:
    """As (variable, term): the derivative of a form p is ``p[source] * factor``."""
    return products(d, 1, degree - 1), exponents(d, degree - 1).T + 1


def exponential(series: Sequence[Polynomial], d: int) -> list[Polynomial]:
    """The h_j in ``exp(e K_1 + e^2 K_2 + ...) = 1 + e h_1 + e^2 h_2 + ...``, from the K_j."""
    result: list[Polynomial] = []
    for j, own in enumerate(series, 1):
        result.append(total([*own.items(), *_cross_terms(series, result, j, d)]))
    return result


def logarithm(series: Sequence[Polynomial], d: int) -> list[Polynomial]:
    """The inverse of `exponential`."""
    result: list[Polynomial] = []
    for j, own in enumerate(series, 1):
        cross = ((degree, -form) for degree, form in _cross_terms(result, series, j, d))
        result.append(total([*own.items(), *cross]))
    return result


def _cross_terms(
    logs: Sequence[Polynomial], exps: Sequence[Polynomial], j: int, d: int
) -> list[tuple[int, Array]]:
    """``h_j - K_j``, which is the sum over 0 < i < j of ``i K_i h_(j - i) / j``."""
    products = {i: multiply(logs[i - 1], exps[j - i - 1], d) for i in range(1, j)}
    return [(degree, form * i / j) for i, p in products.items() for degree, form in p.items()]


def restrict(p: Polynomial, d: int, kept: Sequence[int]) -> Polynomial:
    """The polynomial in the variables ``kept``, with the others set to 0."""
    return {n: x[..., rank(d, np.array(kept)[terms(len(kept), n)])] for n, x in p.items()}


def substitute(p: Polynomial, matrix: Array) -> Polynomial:
    """``p(matrix @ t)`` as a polynomial in t, for square matrices that broadcast with the forms."""
    d = matrix.shape[-1]
    result = {}
    images = np.ones((1, 1))  # of each monomial
    for degree in range(1, max(p, default=0) + 1):
        parent, last = parents(d, degree)
        outer = images[..., parent, :, None] * matrix[..., last, None, :]
        images = collect(outer, d, degree - 1, 1)
        if degree in p:
            result[degree] = (p[degree][..., None, :] @ images)[..., 0, :]
    return result


def monomial_values(x: Array, degree: int) -> Array:
    """Each monomial of one degree at points given as (..., variable)."""
    return np.asarray(x[..., terms(x.shape[-1], degree)].prod(axis=-1))


def hessian(form: Array, d: int) -> Array:
    """The matrix of second derivatives of a quadratic form."""
    return np.asarray(form[..., products(d, 1, 1)] * (1 + np.eye(d, dtype=int)))


def quadratic_form(matrix: Array) -> Array:
    """``s' matrix s / 2``, whose `hessian` is the matrix if that is symmetric."""
    return collect(matrix, matrix.shape[-1], 1, 1) / 2
