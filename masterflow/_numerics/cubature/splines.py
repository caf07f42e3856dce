"""B-splines on one axis, and their products on several."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature import quadratures


@attrs.frozen(eq=False, slots=False)
class Splines:
    """The basis of one degree between increasing breaks. Its functions sum to 1."""

    breaks: Floats
    degree: int

    @property
    def size(self) -> int:
        """The number of functions."""
        return len(self.breaks) + self.degree - 1

    @functools.cached_property
    def knots(self) -> Floats:
        """The breaks, with the ends repeated."""
        return np.pad(self.breaks, self.degree, "edge")

    @property
    def nodes(self) -> Floats:
        """Greville's points: one for each function, near its peak."""
        return np.convolve(self.knots[1:-1], np.ones(self.degree) / self.degree, "valid")

    @functools.cached_property
    def pieces(self) -> Any:
        """The coefficients of ``u**power`` in each cell, as a sparse ((cell, power), function)."""
        count, u = self.degree + 1, (np.arange(self.degree + 1) + 0.5) / (self.degree + 1)
        points = (self.breaks[:-1, None] + np.diff(self.breaks)[:, None] * u).ravel()
        inverse = np.linalg.inv(np.vander(u, increasing=True))
        cells = scipy.sparse.eye_array(len(points) // count)
        blocks = scipy.sparse.kron(cells, inverse, format="csr")
        return blocks @ self.at(points)

    def locate(self, x: Floats) -> tuple[Integers, Floats]:
        """The cell of each point, and its share u of the way across."""
        place = np.interp(x, self.breaks, np.arange(len(self.breaks), dtype=float))
        cell = np.minimum(place.astype(np.int64), len(self.breaks) - 2)
        return cell, place - cell

    def at(self, x: Floats) -> Any:
        """The values, as a sparse (point, function). Points are held within the ends."""
        within = np.clip(x, self.breaks[0], self.breaks[-1])
        return scipy.interpolate.BSpline.design_matrix(within, self.knots, self.degree, True)

    def quadrature(self, count: int, parts: int = 1) -> tuple[Floats, Floats]:
        """Gauss points and their weights, with each cell cut into ``parts``."""
        cuts = np.linspace(0, len(self.breaks) - 1, parts * (len(self.breaks) - 1) + 1)
        return _gauss(np.interp(cuts, np.arange(len(self.breaks)), self.breaks), count)

    def integrals(self, edges: Floats) -> Any:
        """The integral over each cell between the edges, as a sparse (cell, function)."""
        edges = np.clip(edges, self.breaks[0], self.breaks[-1])
        points, weights = _gauss(np.union1d(self.breaks, edges), self.degree // 2 + 1)
        cell = np.searchsorted(edges, points) - 1
        (kept,) = np.nonzero((cell >= 0) & (cell < len(edges) - 1))
        entries, shape = (weights[kept], (cell[kept], kept)), (len(edges) - 1, len(points))
        return scipy.sparse.csr_array(entries, shape) @ self.at(points)

    @functools.cached_property
    def gram(self) -> Any:
        """The integrals of the products."""
        points, weights = self.quadrature(self.degree + 1)
        return (self.at(points).T @ (self.at(points) * weights[:, None])).tocsc()


def _gauss(breaks: Floats, count: int) -> tuple[Floats, Floats]:
    (nodes,), weights = quadratures.gauss_legendre(count)
    widths = np.diff(breaks)[:, None]
    return (breaks[:-1, None] + widths * nodes).ravel(), (widths * weights).ravel()


def _distinct(keys: Integers) -> tuple[Integers, Integers]:
    """As ``np.unique`` with its inverse; by counting, where that beats sorting."""
    if keys.max() > 8 * len(keys):
        return np.unique(keys, return_inverse=True)
    counts = np.bincount(keys)
    found = np.flatnonzero(counts)
    counts[found] = np.arange(len(found))
    return found, counts[keys]


def power_sums(bases: Sequence[Splines], points: Floats, weights: Floats, owner: Integers) -> Any:
    """Weighted sums of the powers of u in each cell, over each owner's points.

    Points are (axis, point), and the owners 0, 1, ... are in order. The Kronecker product of the
    `pieces` turns the result into sums of the basis, without evaluating that at each point.
    """
    first, terms, width = np.zeros(len(owner), np.int64), [(0, weights)], 1
    for basis, x in zip(bases, points, strict=True):
        (cell, u), count, size = basis.locate(x), basis.degree + 1, basis.pieces.shape[0]
        first, width = first * size + cell * count, width * size
        terms = [
            (shift * size + power, product)
            for shift, term in terms
            for power, product in enumerate(
                itertools.accumulate([term, *[u] * basis.degree], np.multiply)
            )
        ]
    keys, which = _distinct(owner * width + first)
    sums = np.array([np.bincount(which, term, len(keys)) for _, term in terms]).T
    columns = keys[:, None] % width + [shift for shift, _ in terms]
    starts = np.searchsorted(keys, np.arange(owner[-1] + 2) * width) * len(terms)
    return scipy.sparse.csr_array((sums.ravel(), columns.ravel(), starts), (owner[-1] + 1, width))


def products_at(bases: Sequence[Splines], points: Floats) -> Any:
    """The product basis at points given as (axis, point), as a sparse (point, function)."""
    first, *others = (basis.at(x) for basis, x in zip(bases, points, strict=True))
    count = points.shape[1]
    for other in others:
        values = first.data.reshape(count, -1, 1) * other.data.reshape(count, 1, -1)
        columns = first.indices.reshape(count, -1, 1) * other.shape[1] + other.indices.reshape(
            count, 1, -1
        )
        entries = values.ravel(), columns.ravel(), np.arange(count + 1) * values[0].size
        first = scipy.sparse.csr_array(entries, (count, first.shape[1] * other.shape[1]))
    return first


def along_axes(maps: Sequence[Callable[[Floats], Floats]], array: Floats) -> Floats:
    """Apply a linear map of columns along each axis of an array but its first."""
    for axis, linear in enumerate(maps, 1):
        moved = np.moveaxis(array, axis, 0)
        result = linear(moved.reshape(len(moved), -1))
        array = np.moveaxis(result.reshape(-1, *moved.shape[1:]), 0, axis)
    return array


def mesh(axes: Sequence[Floats]) -> Floats:
    """All combinations of points on the axes, as (axis, point)."""
    return np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))
