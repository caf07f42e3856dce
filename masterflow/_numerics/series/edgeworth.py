"""Laws that are a Gaussian times a series of Hermite polynomials: Edgeworth's expansion.

If the cumulant generating function is a standard normal's plus ``K_1 + K_2 + ...``, the density
is the normal one times ``exp(K_1 + K_2 + ...)``, with He_k(z) in place of each monomial s^k.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.cubature import gaussian
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.polynomials import Polynomial

_REACH = 16.0  # standard deviations beyond which even a long series holds no mass
_UNDERFLOW = 40  # standard deviations beyond which the normal density is 0 in a double
_PANEL = 0.5  # standard deviations that one Gauss-Legendre rule spans; found by trial,
_PANEL_NODES = 8  # as was this


@attrs.frozen(eq=False, slots=False)
class Edgeworth:
    """Laws whose cumulant generating function is a Gaussian's plus ``terms`` of order 1, 2, ...

    Every array has one row for each law.
    """

    mean: Floats
    covariance: Floats
    terms: Sequence[Polynomial] = ()

    @classmethod
    def from_moments(cls, centres: Floats, moments: Floats, degree: int) -> Edgeworth:
        """With the cumulants up to a degree, from moments about the centres as (row, monomial)."""
        d = centres.shape[1]
        degrees = range(1, degree + 1)
        generating = [{n: moments[:, poly.span(d, n)] / poly.factorials(d, n)} for n in degrees]
        first, second, *higher = poly.logarithm(generating, d)
        return cls(centres + first[1], poly.hessian(second[2], d), higher)

    @property
    def size(self) -> int:
        """The number of variables."""
        return int(self.mean.shape[1])

    def rows(self, chosen: Array | slice) -> Edgeworth:
        """Some of the laws."""
        terms = [{n: form[chosen] for n, form in term.items()} for term in self.terms]
        return Edgeworth(self.mean[chosen], self.covariance[chosen], terms)

    def marginal(self, kept: Sequence[int]) -> Edgeworth:
        """The laws of some of the variables."""
        terms = [poly.restrict(term, self.size, kept) for term in self.terms]
        return Edgeworth(self.mean[:, kept], self.covariance[:, kept][:, :, kept], terms)

    def recentred(self) -> Edgeworth:
        """The same cumulants about the true mean and covariance; degree n counts as order n - 2."""
        sums = poly.total(form for term in self.terms for form in term.items())
        extra = poly.hessian(sums[2], self.size) if 2 in sums else 0.0
        terms = [{n: sums[n]} if n in sums else {} for n in range(3, max(sums, default=0) + 1)]
        return Edgeworth(self.mean + sums.get(1, 0.0), self.covariance + extra, terms)

    def moments(self, degree: int) -> Floats:
        """The moments about `mean` of all monomials up to a degree, as (row, monomial)."""
        forms = [(2, poly.quadratic_form(self.covariance))]
        cumulants = poly.total(forms + [form for term in self.terms for form in term.items()])
        by_degree = [{n: cumulants[n]} if n in cumulants else {} for n in range(1, degree + 1)]
        moments = np.zeros((len(self.mean), poly.count(self.size, degree)))
        moments[:, 0] = 1.0
        for term in poly.exponential(by_degree, self.size):
            for n, form in term.items():
                moments[:, poly.span(self.size, n)] = form * poly.factorials(self.size, n)
        return moments

    @functools.cached_property
    def factor(self) -> Floats:
        """L, such that ``mean + L z`` has the Gaussian part's law for a standard normal z."""
        return gaussian.factor(self.covariance)

    def hermite_series(self, factor: Floats) -> list[Polynomial]:
        """For each order, the coefficients of He_k(z) in the density of z over the normal one."""
        scale = np.linalg.norm(factor, axis=-1, keepdims=True)
        scale[scale == 0] = 1.0
        inverse = np.linalg.pinv(factor / scale, rcond=1e-7).mT / scale
        return poly.exponential([poly.substitute(x, inverse) for x in self.terms], self.size)

    def standard_cells(self, edges: Floats) -> Floats:
        """For laws of one variable, the mass between edges in its z, as (row, cell)."""
        table = np.zeros((len(self.mean), 3 * len(self.terms) + 1))
        table[:, 0] = 1.0
        for term in self.hermite_series(np.sqrt(abs(self.covariance))):
            for n, form in term.items():
                table[:, n] += form[:, 0]
        return np.asarray(table @ _hermite_integrals(edges, table.shape[1] - 1))

    def cells(self, edges: Sequence[Floats]) -> Floats:
        """For one law of one or two variables, each order's share of each cell: (order, *cells).

        The Gaussian part must not be singular, unless there are no other terms.
        """
        mean = self.mean[0]
        covariance = self.covariance[0]
        shares = [gaussian.cell_probabilities(edges, mean, covariance)]
        if not self.terms:
            return np.array(shares)
        lower = np.linalg.cholesky(covariance)
        highest = 3 * len(self.terms)
        z = (edges[0] - mean[0]) / lower[0, 0]
        tables = np.zeros((len(self.terms), *[highest + 1] * self.size))
        for table, term in zip(tables, self.hermite_series(lower[None]), strict=True):
            for n, form in term.items():
                table[tuple(poly.exponents(self.size, n).T)] = form[0]
        if self.size == 1:
            return np.array([*shares, *(tables @ _hermite_integrals(z, highest))])
        # The second variable is integrated exactly, and the first by Gauss-Legendre on panels.
        slant = abs(lower[1, 0] / lower[1, 1])
        z = np.clip(z, -_REACH, _REACH)
        knots = np.union1d(z, np.arange(z[0], z[-1], _PANEL / np.clip(slant, 1, 100)))
        nodes, weights = scipy.special.roots_sh_legendre(_PANEL_NODES)
        corrections = np.zeros((len(tables), *shares[0].shape))
        for panels in pieces(len(knots) - 1, 2**17 // (len(edges[1]) * highest)):
            left = knots[:-1][panels]
            width = np.diff(knots)[panels]
            first = (left[:, None] + width[:, None] * nodes).ravel()
            outer = _hermite(first, highest) * _normal(first) * np.outer(width, weights).ravel()
            second = (edges[1] - mean[1] - lower[1, 0] * first[:, None]) / lower[1, 1]
            inner = _hermite_integrals(second, highest)
            strips = np.einsum("jbn,bnc->jnc", tables.mT @ outer, inner)
            cell = np.repeat(np.searchsorted(z, left, side="right") - 1, len(nodes))
            np.add.at(corrections.swapaxes(0, 1), cell, strips.swapaxes(0, 1))
        return np.array([*shares, *corrections])


def hermite_sum(series: Polynomial, z: Floats) -> Floats:
    """The sum of ``series[k] He_k(z)``, as (row, point), for z as (variable, point)."""
    table = _hermite(z, max(series, default=0))
    total = np.zeros((1, z.shape[1]))
    for n, form in series.items():
        powers = poly.exponents(len(z), n)
        part = np.empty((len(form), z.shape[1]))
        for piece in pieces(z.shape[1], 2**20 // len(powers)):
            factors = (table[powers[:, i], i, piece] for i in range(len(z)))
            part[:, piece] = form @ functools.reduce(np.multiply, factors)
        total = total + part
    return total


def _normal(z: Floats) -> Floats:
    return np.asarray(np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))


def _hermite(z: Floats, highest: int) -> Floats:
    """The probabilists' polynomials He_0 to He_highest, along a new first axis."""
    return np.moveaxis(np.polynomial.hermite_e.hermevander(z, highest), -1, 0).astype(float)


def _hermite_integrals(edges: Floats, highest: int) -> Floats:
    """The integrals of He_n times the normal density between edges, as (n, ..., cell)."""
    z = np.clip(edges, -_UNDERFLOW, _UNDERFLOW)
    primitives = [scipy.special.ndtr(z), *(-_hermite(z, highest - 1) * _normal(z))]
    return np.diff(primitives)
