"""B-splines (de Boor, 1978) on one axis, and their products on several."""

import functools
import itertools
import math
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
    is_periodic: bool = False  # then the first and the last break are one point

    @property
    def size(self) -> int:
        """The number of functions."""
        return len(self.breaks) - 1 + (0 if self.is_periodic else self.degree)

    @functools.cached_property
    def knots(self) -> Floats:
        """The breaks, with the ends repeated; or continued round the circle."""
        if self.is_periodic:
            k = self.degree
            turn = np.ptp(self.breaks)
            before = self.breaks[-k - 1 : -1] - turn
            return np.concatenate([before, self.breaks, self.breaks[1 : k + 1] + turn])
        return np.pad(self.breaks, self.degree, "edge")

    @property
    def nodes(self) -> Floats:
        """Greville's points: one for each function, near its peak."""
        return np.convolve(self.knots[1:-1], np.ones(self.degree) / self.degree, "valid")

    @functools.cached_property
    def pieces(self) -> Any:
        """The coefficients of ``u**power`` in each cell, as a sparse ((cell, power), function)."""
        (u,), _ = quadratures.gauss_legendre(self.degree + 1)
        points, _ = _gauss(self.breaks, self.degree + 1)
        interpolation = np.linalg.inv(np.vander(u, increasing=True))
        cells = scipy.sparse.eye_array(len(self.breaks) - 1)
        return scipy.sparse.kron(cells, interpolation, format="csr") @ self.at(points)

    def clip(self, x: Floats) -> Floats:
        """Points held within the ends."""
        return np.clip(x, self.breaks[0], self.breaks[-1])

    def locate(self, x: Floats) -> tuple[Integers, Floats]:
        """The cell of each point, and its share u of the way across."""
        place = np.interp(x, self.breaks, np.arange(len(self.breaks), dtype=float))
        cell = np.minimum(place.astype(np.int64), len(self.breaks) - 2)
        return cell, place - cell

    def at(self, x: Floats) -> Any:
        """The values, as a sparse (point, function). Points are held within the ends."""
        values = scipy.interpolate.BSpline.design_matrix(
            self.clip(x), self.knots, self.degree, extrapolate=True
        )
        if not self.is_periodic:
            return values
        # The last functions are the first ones, a turn later.
        folded = values.data, values.indices % self.size, values.indptr
        return scipy.sparse.csr_array(folded, (len(x), self.size))

    def quadrature(self, count: int, parts: int = 1) -> tuple[Floats, Floats]:
        """Gauss points and their weights, with each cell cut into ``parts``."""
        cuts = np.linspace(self.breaks[:-1], self.breaks[1:], parts, endpoint=False, axis=1)
        return _gauss(np.append(cuts, self.breaks[-1]), count)

    def integrals(self, edges: Floats) -> Any:
        """The integral over each cell between the edges, as a sparse (cell, function)."""
        points, weights = _gauss(np.union1d(self.breaks, self.clip(edges)), self.degree // 2 + 1)
        # The first and last rows take the points beyond the edges.
        entries = weights, (np.searchsorted(edges, points), np.arange(len(points)))
        sums = scipy.sparse.csr_array(entries, (len(edges) + 1, len(points)))
        return sums[1:-1] @ self.at(points)

    @functools.cached_property
    def gram(self) -> Any:
        """The integrals of the products."""
        points, weights = self.quadrature(self.degree + 1)
        values = self.at(points)
        return (values.T @ (values * weights[:, None])).tocsc()


def _gauss(breaks: Floats, count: int) -> tuple[Floats, Floats]:
    """Gauss-Legendre points and weights, so many between each break and the next."""
    (nodes,), weights = quadratures.gauss_legendre(count)
    widths = np.diff(breaks)[:, None]
    return (breaks[:-1, None] + widths * nodes).ravel(), (widths * weights).ravel()


def power_sums(bases: Sequence[Splines], points: Floats, weights: Floats, owner: Integers) -> Any:
    """Weighted sums of the powers of u in each cell, as a sparse (owner, (cell, power)).

    Points are (axis, point), and their owners 0, 1, ... are in order. The Kronecker product of the
    `pieces` turns the result into sums of the basis, without evaluating that at each point.
    """
    # Entries are numbered row by row: a point adds each term at its first entry plus an offset.
    first = owner
    terms = {0: weights}
    width = 1
    for basis, x in zip(bases, points, strict=True):
        cell, u = basis.locate(x)
        size = basis.pieces.shape[0]
        width *= size
        first = first * size + cell * (basis.degree + 1)
        terms = {offset * size: term for offset, term in terms.items()}
        for offset, power in itertools.product(terms, range(basis.degree)):
            terms[offset + power + 1] = terms[offset + power] * u
    firsts, which = np.unique(first, return_inverse=True)
    sums = np.column_stack([np.bincount(which, term) for term in terms.values()])
    columns = firsts[:, None] % width + list(terms)
    starts = np.searchsorted(firsts, np.arange(owner[-1] + 2) * width) * len(terms)
    return scipy.sparse.csr_array((sums.ravel(), columns.ravel(), starts), (owner[-1] + 1, width))


def products_at(bases: Sequence[Splines], points: Floats) -> Any:
    """The product basis at points given as (axis, point), as a sparse (point, function)."""
    if len(bases) == 1:
        return bases[0].at(points[0])
    within = np.column_stack([basis.clip(x) for basis, x in zip(bases, points, strict=True)])
    matrix: Any = scipy.interpolate.NdBSpline.design_matrix(
        within, tuple(basis.knots for basis in bases), tuple(basis.degree for basis in bases)
    )
    # SciPy ends it at the last function that some point meets.
    matrix.resize(len(within), math.prod(basis.size for basis in bases))
    return matrix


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
