"""Nodes x_i and weights w_i such that ``E f(x)`` is, or is near, ``sum w_i f(x_i)``.

SciPy's adaptive integrators return a value and keep their nodes. Theory needs the nodes, since the
same ones must serve every state, or the average would not be a smooth function of the state.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

Quantile = Callable[[Floats], Floats]

_LEAST_WEIGHT = 1e-60  # of a Gauss-Hermite node: as far into the tails as `tanh_sinh` goes
_HALF_CELL = 2.0**-31  # SciPy's Sobol points are multiples of 2**-30; this keeps them off 0
_LATTICE_CANDIDATES = 200  # for each entry of a generating vector; found by trial


class Quadrature(NamedTuple):
    """Nodes, as (variable, node), and weights that sum to 1. Some weights may be negative."""

    nodes: Floats
    weights: Floats


def normalised(nodes: Floats, weights: Floats) -> Quadrature:
    """With the weights scaled so that they sum to 1."""
    return Quadrature(nodes, weights / weights.sum())


def _line(nodes: Floats, weights: Floats) -> Quadrature:
    """For one variable, without the nodes that are of no use."""
    kept = np.isfinite(nodes) & (weights != 0)
    return normalised(nodes[None, kept], weights[kept])


def atoms(probabilities: Floats) -> Quadrature:
    """The exact sum over the atoms 0, 1, 2, ..."""
    return _line(np.arange(len(probabilities), dtype=float), probabilities)


@functools.lru_cache(maxsize=64)
def gauss_hermite(count: int) -> Quadrature:
    """For a standard normal variable; exact to degree ``2 * count - 1``."""
    nodes, weights = scipy.special.roots_hermitenorm(count)
    return _line(nodes, weights * (weights > _LEAST_WEIGHT))


@functools.lru_cache(maxsize=64)
def gauss_legendre(count: int) -> Quadrature:
    """For a variable that is uniform on (0, 1); exact to degree ``2 * count - 1``."""
    return _line(*scipy.special.roots_sh_legendre(count))


def log_odds(low: float, high: float, count: int) -> Quadrature:
    """The tanh-sinh rule (Takahasi and Mori, 1974) for a uniform u, with nodes ``log(u/(1-u))``.

    The nodes are ``pi sinh(t)``, for t evenly spaced from ``low`` to ``high``. In this form both u
    and ``1 - u`` keep their digits.
    """
    t = np.linspace(low, high, count)
    s = np.pi * np.sinh(t)
    return normalised(s[None], np.cosh(t) / np.cosh(s / 2) ** 2)


@np.errstate(all="ignore")  # some families give up that far out
def tanh_sinh(quantile: Quantile, upper_quantile: Quantile, count: int) -> Quadrature:
    """For any continuous variable: the tanh-sinh rule on either side of its median.

    In probability, the nodes reach from 1e-14 beside the median to about 1e-60 from either end.
    """
    (s,), weights = log_odds(-3.0, 4.5, count)
    tail = scipy.special.expit(-s) / 2
    return _line(np.append(quantile(tail), upper_quantile(tail)), np.tile(weights, 2))


def matching_moments(quadrature: Quadrature, degree: int) -> Quadrature:
    """At most ``degree + 1`` Chebyshev nodes, with the moments of a quadrature to that degree."""
    (x,), weights = quadrature
    mean = x @ weights
    if degree <= 1:
        return Quadrature(np.array([[mean]]), np.ones(1))
    spread = (abs(x - mean) ** degree @ weights) ** (1 / degree)
    nodes = np.cos(np.pi * np.arange(degree + 1) / degree)
    basis = functools.partial(np.polynomial.chebyshev.chebvander, deg=degree)
    moments = weights @ basis((x - mean) / spread)
    matching = np.linalg.solve(basis(nodes).T, moments)
    return Quadrature(mean + spread * nodes[None], matching.astype(float))


def tensor(parts: Sequence[Quadrature]) -> Quadrature:
    """The product of quadratures for different variables."""
    nodes = np.empty((0, 1))
    weights = np.ones(1)
    for own_nodes, own_weights in parts:
        repeated = nodes.repeat(len(own_weights), axis=1)
        nodes = np.vstack([repeated, np.tile(own_nodes, len(weights))])
        weights = np.outer(weights, own_weights).ravel()
    return Quadrature(nodes, weights)


def joined(parts: Sequence[Quadrature]) -> Quadrature:
    """The weighted nodes of several sums over the same variables, as one quadrature."""
    return normalised(*map(np.hstack, zip(*parts, strict=True)))


def exact_to_degree(lines: Sequence[Sequence[Quadrature]], most_nodes: float) -> Quadrature | None:
    """A grid that is exact for polynomials of total degree ``2 L + 1``; None if it is too big.

    ``lines[i][l]``, for l from 0 to L, is a quadrature for variable i that is exact to degree
    ``2 l + 1``, with one node for l = 0. In d dimensions their tensor product has O(L^d) nodes. The
    sparse grid (Smolyak, 1963) has O(d^L), and is the sum over ``L - d < |l| <= L`` of

        (-1)^(L - |l|) binomial(d - 1, L - |l|) lines[0][l_0] x ... x lines[d - 1][l_(d-1)].

    The smaller of the two is returned.
    """
    if not lines:
        return tensor([])
    dimension = len(lines)
    level = len(lines[0]) - 1
    totals = range(level + 1)[-dimension:]
    sizes = [[len(quadrature.weights) for quadrature in line] for line in lines]
    size_by_total = np.ones(1)
    for own in sizes:
        size_by_total = np.convolve(size_by_total, own)[: level + 1]
    sparse_size = float(size_by_total[totals].sum())  # compares with an int of any size
    tensor_size = math.prod(own[-1] for own in sizes)
    if min(sparse_size, tensor_size) > most_nodes:
        return None
    if tensor_size <= sparse_size:
        return tensor([line[-1] for line in lines])
    centre = np.vstack([line[0].nodes for line in lines])
    terms = []
    for total in totals:
        coefficient = (-1) ** (level - total) * math.comb(dimension - 1, level - total)
        # Each variable is listed as many times as its level l.
        for listed in itertools.combinations_with_replacement(range(dimension), total):
            axes = sorted(set(listed))
            grid = tensor([lines[axis][listed.count(axis)] for axis in axes])
            nodes = centre.repeat(len(grid.weights), axis=1)
            nodes[axes] = grid.nodes
            terms.append(Quadrature(nodes, coefficient * grid.weights))
    return Quadrature(*map(np.hstack, zip(*terms, strict=True)))


def _sobol_points(dimension: int, count: int, seed: int) -> Floats:
    """In the unit cube, as (variable, point)."""
    return scipy.stats.qmc.Sobol(dimension, rng=seed).random(count).T + _HALF_CELL


def _stretched(u: Floats) -> tuple[Floats, Floats]:
    """Points crowded towards the faces of the cube, and their weights (Korobov's substitution)."""
    weights = np.prod((u * (1 - u)) ** 2, axis=0)
    return np.clip(u**3 * (10 - 15 * u + 6 * u**2), 2.0**-53, 1 - 2.0**-53), weights


def sobol(
    quantiles: Sequence[Quantile], count: int, seed: int, *, stretch: bool = False
) -> Quadrature:
    """Scrambled points of Sobol (1967) and their mirror images; ``count`` is a power of two.

    With ``stretch`` they are crowded into the tails and reweighted, which finds rare events, but
    pays off in a few dimensions only.
    """
    u = _sobol_points(len(quantiles), count // 2, seed)
    u = np.hstack([u, 1 - u])
    weights = np.ones(count)
    if stretch:
        u, weights = _stretched(u)
    for row, quantile in zip(u, quantiles, strict=True):
        row[:] = quantile(row)
    return normalised(np.ascontiguousarray(u), weights)


def spherical_sobol(dimension: int, count: int, seed: int) -> Quadrature:
    """Sobol points for a standard normal vector, whose length has a stretched axis of its own.

    A pole at the origin, as in NLMS, is then a matter of one dimension.
    """
    u = _sobol_points(dimension + 1, count // 2, seed)
    (tail,), weights = _stretched(u[:1])
    z = scipy.special.ndtri(u[1:])
    z *= np.sqrt(scipy.special.chdtri(dimension, tail)) / np.linalg.norm(z, axis=0)
    return joined([Quadrature(z, weights), Quadrature(-z, weights)])


def widened(quadrature: Quadrature, rows: Sequence[int], width: float) -> Quadrature:
    """Importance sampling: the standard normal variables in these rows are drawn wider."""
    nodes = quadrature.nodes.copy()
    log_ratio = np.sum(nodes[rows] ** 2, axis=0) * (1 - width**2) / 2
    nodes[rows] *= width
    return normalised(nodes, quadrature.weights * scipy.special.softmax(log_ratio))


@functools.lru_cache(maxsize=64)
def _generating_vector(dimension: int, count: int) -> tuple[int, ...]:
    """Of a rank-1 lattice, component by component (Sloan and Reztsov, 2002)."""
    if dimension == 1:
        return (1,)
    known = _generating_vector(dimension - 1, count)
    places = np.arange(count)
    u = places / count
    kernel = 1 + 6 * (u * u - u + 1 / 6)  # from Bernoulli's polynomial of degree 2
    product = np.prod([kernel[places * k % count] for k in known], axis=0)
    candidates = 2 * np.random.default_rng(0).integers(1, count // 4, _LATTICE_CANDIDATES) + 1
    return *known, int(min(candidates, key=lambda k: product @ kernel[places * k % count]))


def normal_lattice(dimension: int, count: int, seed: int) -> Quadrature:
    """A randomly shifted lattice for a standard normal vector, `widened`.

    The weights then vanish at the faces of the cube, so a smooth integrand is periodic, and the
    error falls far faster than with Sobol points. The width was found by trial.
    """
    shift = np.random.default_rng(seed).random((dimension, 1))
    u = (np.outer(_generating_vector(dimension, count), np.arange(count)) / count + shift) % 1
    plain = Quadrature(scipy.special.ndtri(u), np.ones(count))
    return widened(plain, range(dimension), 1 + 2.8 / dimension)
