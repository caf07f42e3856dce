"""Quadratures that turn an expectation over independent variables into a weighted sum."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

Quantile = Callable[[Floats], Floats]


class Quadrature(NamedTuple):
    """Nodes, as (variable, node), and weights that sum to 1. Some weights may be negative."""

    nodes: Floats
    weights: Floats


def _line(nodes: Floats, weights: Floats) -> Quadrature:
    kept = np.isfinite(nodes) & (weights != 0)
    return Quadrature(nodes[None, kept], weights[kept] / weights[kept].sum())


def atoms(probabilities: Floats) -> Quadrature:
    """The exact sum over the atoms 0, 1, 2, ..."""
    return _line(np.arange(len(probabilities), dtype=float), probabilities)


@functools.lru_cache(maxsize=64)
def gauss_hermite(count: int) -> Quadrature:
    """For a standard normal variable; exact to degree ``2 * count - 1``."""
    nodes, weights = scipy.special.roots_hermitenorm(count)
    return _line(nodes, weights * (weights > 1e-60))


@functools.lru_cache(maxsize=64)
def gauss_legendre(count: int) -> Quadrature:
    """For a variable that is uniform on (0, 1); exact to degree ``2 * count - 1``."""
    return _line(*scipy.special.roots_sh_legendre(count))


def tanh_sinh(quantile: Quantile, upper_quantile: Quantile, count: int) -> Quadrature:
    """For any continuous variable: Takahasi and Mori's nodes on each half of its quantiles.

    It crowds nodes into the tails, down to a probability of 1e-60.
    """
    t = np.linspace(-3.0, 4.5, count)
    s = np.pi * np.sinh(t)
    tail, weights = scipy.special.expit(-s) / 2, np.cosh(t) / np.cosh(s / 2) ** 2
    with np.errstate(all="ignore"):  # some families give up that far out
        return _line(np.concatenate([quantile(tail), upper_quantile(tail)]), np.tile(weights, 2))


@functools.lru_cache(maxsize=16)
def unit_tanh_sinh(count: int) -> Quadrature:
    """The same for a uniform u. The rows are u and ``1 - u``; more nodes reach further out."""
    t = np.linspace(-1.0, 1.0, count) * min(np.log(count) * 0.6 + 1.1, 4.6)
    s = np.pi * np.sinh(t)
    weights = np.cosh(t) / np.cosh(s / 2) ** 2
    return Quadrature(np.asarray(scipy.special.expit([s, -s]), float), weights / weights.sum())


def matching_moments(quadrature: Quadrature, degree: int) -> Quadrature:
    """At most ``degree + 1`` nodes, with the moments of ``quadrature`` up to that degree."""
    mean = quadrature.nodes[0] @ quadrature.weights
    if degree <= 1:
        return Quadrature(np.array([[mean]]), np.ones(1))
    spread = (abs(quadrature.nodes[0] - mean) ** degree @ quadrature.weights) ** (1 / degree)
    nodes = np.cos(np.pi * np.arange(degree + 1) / degree)
    basis = functools.partial(np.polynomial.chebyshev.chebvander, deg=degree)
    weights = np.linalg.solve(
        basis(nodes).T, quadrature.weights @ basis((quadrature.nodes[0] - mean) / spread)
    )
    return Quadrature(mean + spread * nodes[None], weights.astype(float))


def tensor(parts: Sequence[Quadrature]) -> Quadrature:
    """The product of parts for different variables."""
    nodes, weights = np.empty((0, 1)), np.ones(1)
    for quadrature in parts:
        repeated = np.repeat(nodes, len(quadrature.weights), axis=1)
        nodes = np.vstack([repeated, np.tile(quadrature.nodes, len(weights))])
        weights = np.outer(weights, quadrature.weights).ravel()
    return Quadrature(nodes, weights)


def _smolyak_terms(dimension: int, level: int) -> Iterator[tuple[int, dict[int, int]]]:
    """Smolyak's combination: each coefficient, with the levels that are above 0."""
    for total in range(max(0, level - dimension + 1), level + 1):
        coefficient = (-1) ** (level - total) * math.comb(dimension - 1, level - total)
        for axes in itertools.combinations_with_replacement(range(dimension), total):
            yield coefficient, {axis: axes.count(axis) for axis in axes}


def exact_to_degree(lines: Sequence[Sequence[Quadrature]], most_nodes: int) -> Quadrature | None:
    """A grid that is exact for polynomials of total degree ``2 * L + 1``; None if it is too big.

    ``lines[i][l]``, for l from 0 to L, is a quadrature for variable i that is exact to degree
    ``2 * l + 1``, with one node for l = 0. Smolyak's sparse grid then has O(d**L) nodes in d
    dimensions, where the tensor grid has O(L**d).
    """
    if not lines:
        return tensor([])
    dimension, level = len(lines), len(lines[0]) - 1
    by_total = functools.reduce(
        lambda a, b: np.convolve(a, b)[: level + 1],
        (np.array([len(quadrature.weights) for quadrature in line], float) for line in lines),
    )
    sparse_size = float(by_total[max(0, level - dimension + 1) :].sum())  # compares with any int
    tensor_size = math.prod(len(line[-1].weights) for line in lines)
    if min(sparse_size, tensor_size) > most_nodes:
        return None
    if tensor_size <= sparse_size:
        return tensor([line[-1] for line in lines])
    centre = np.vstack([line[0].nodes for line in lines])
    nodes, weights = [], []
    for coefficient, levels in _smolyak_terms(dimension, level):
        grid = tensor([lines[axis][own_level] for axis, own_level in levels.items()])
        nodes.append(np.repeat(centre, len(grid.weights), axis=1))
        nodes[-1][list(levels)] = grid.nodes
        weights.append(coefficient * grid.weights)
    return Quadrature(np.hstack(nodes), np.concatenate(weights))


def sobol(
    quantiles: Sequence[Quantile], count: int, seed: int, *, stretch: bool = False
) -> Quadrature:
    """Scrambled Sobol points and their mirror images; ``count`` is a power of two.

    With ``stretch`` they are crowded into the tails and reweighted, which finds rare events, but
    pays off in a few dimensions only.
    """
    u = scipy.stats.qmc.Sobol(len(quantiles), rng=seed).random(count // 2).T + 2.0**-31
    u, weights = np.hstack([u, 1 - u]), np.ones(count)
    if stretch:
        u, weights = _stretched(u)
    nodes = np.array([quantile(row) for quantile, row in zip(quantiles, u, strict=True)])
    return Quadrature(nodes.reshape(u.shape), weights / weights.sum())


def _stretched(u: Floats) -> tuple[Floats, Floats]:
    weights = np.prod((u * (1 - u)) ** 2, axis=0)
    return np.clip(u**3 * (10 - 15 * u + 6 * u**2), 2.0**-53, 1 - 2.0**-53), weights


def spherical_sobol(dimension: int, count: int, seed: int) -> Quadrature:
    """Sobol points for a standard normal vector, whose length has a stretched axis of its own.

    A pole at the origin, as in NLMS, is then a matter of one dimension.
    """
    u = scipy.stats.qmc.Sobol(dimension + 1, rng=seed).random(count // 2).T + 2.0**-31
    (level,), weights = _stretched(u[:1])
    z = scipy.special.ndtri(u[1:])
    z *= np.sqrt(scipy.special.chdtri(dimension, level)) / np.linalg.norm(z, axis=0)
    return Quadrature(np.hstack([z, -z]), np.tile(weights, 2) / (2 * weights.sum()))


@functools.lru_cache(maxsize=64)
def _generator(dimension: int, count: int) -> tuple[int, ...]:
    """Of a rank-1 lattice, component by component (Sloan and Reztsov), among a few candidates."""
    if dimension == 1:
        return (1,)
    u, places = np.arange(count) / count, np.arange(count)
    kernel, known = 1 + 6 * (u * u - u + 1 / 6), _generator(dimension - 1, count)
    product = np.prod([kernel[places * k % count] for k in known], axis=0)
    candidates = 2 * np.random.default_rng(0).integers(1, count // 4, 200) + 1
    return *known, int(min(candidates, key=lambda k: product @ kernel[places * k % count]))


def normal_lattice(dimension: int, count: int, seed: int) -> Quadrature:
    """A shifted lattice for a standard normal vector, drawn wider than that.

    The weights then vanish at the faces of the cube, so a smooth integrand is periodic, and the
    error falls far faster than with Sobol points.
    """
    shift, width = np.random.default_rng(seed).random((dimension, 1)), 1 + 2.8 / dimension
    u = (np.outer(_generator(dimension, count), np.arange(count)) / count + shift) % 1
    z = width * scipy.special.ndtri(u)
    weights = np.exp(-np.sum(z * z, axis=0) * (1 - width**-2) / 2)
    return Quadrature(z, weights / weights.sum())


def pooled(parts: Sequence[Quadrature]) -> Quadrature:
    """The mean of several parts for the same variables."""
    weights = np.concatenate([quadrature.weights for quadrature in parts]) / len(parts)
    return Quadrature(np.hstack([quadrature.nodes for quadrature in parts]), weights)
