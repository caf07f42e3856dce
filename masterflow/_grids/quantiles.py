"""Quantiles under densities that are splines.

Splines ring beside an atom or a corner, and no comparison of two grids measures that reliably. The
sixth difference of the cells' masses does: it is as large as the atom, and all but 0 for a smooth
law. So the distribution function counts as uncertain by that *ripple*, in the cells nearby.
"""

from collections.abc import Sequence

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._grids.bounds import OUTWARDS
from masterflow._grids.point_masses import PointMasses
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.splines import Splines, along_axes
from masterflow._numerics.quantiles import running_mass
from masterflow._problem import Law

_SIXTH = np.array([1, -6, 15, -20, 15, -6, 1]) / 10  # an atom gives twice its mass, as a margin
# These were found by trial.
POINTS = {1: 2**14, 2: 2**16}  # at which observables are read, by the number of components
_PIECES = 2**12  # of an axis, on each of which its distribution function is taken as a line
_NEARBY = 5  # cells
_LEAST_RIPPLE = 1e-7


class _Marginal:
    """The law of one component."""

    def __init__(self, bases: Sequence[Splines], axis: int) -> None:
        self.basis = basis = bases[axis]
        self._cells = cells = len(basis.breaks) - 1
        places = np.linspace(0, cells, cells * (_PIECES // cells + 1) + 1)
        self._edges = np.interp(places, np.arange(cells + 1), basis.breaks)
        edges = [self._edges if x is basis else OUTWARDS * np.inf for x in bases]
        self._maps = [x.integrals(own).dot for x, own in zip(bases, edges, strict=True)]

    def read(self, coefficients: Floats, levels: Floats) -> tuple[Floats, Floats]:
        """Quantiles and their two bounds, as (3, row, level); and the ripple as (row, cell)."""
        rows = len(coefficients)
        masses = along_axes(self._maps, coefficients).reshape(rows, self._cells, -1)
        spend(in_numpy(30, masses.size))
        ripple = abs(scipy.ndimage.convolve1d(masses.sum(axis=2), _SIXTH, mode="nearest"))
        ripple = scipy.ndimage.maximum_filter1d(ripple, _NEARBY) + _LEAST_RIPPLE
        masses = np.pad(masses.reshape(rows, -1), [(0, 0), (1, 0)])
        below = np.cumsum(masses, axis=1)
        band = ripple[:, self.basis.locate(self._edges)[0]]
        earliest = np.maximum.accumulate(below + band, axis=1)
        latest = np.minimum.accumulate((below - band)[:, ::-1], axis=1)[:, ::-1]
        curves = running_mass(masses), earliest, latest
        return np.array([[np.interp(levels, x, self._edges) for x in y] for y in curves]), ripple


class SplineQuantiles:
    """Parts are read from the splines' integrals, and observables from points on these nodes."""

    def __init__(
        self, bases: Sequence[Splines], nodes: Sequence[Floats], points: PointMasses
    ) -> None:
        self._marginals = [_Marginal(bases, k) for k in range(len(bases))]
        self._cells = [x.locate(own)[0] for x, own in zip(bases, nodes, strict=True)]
        self._points = points
        self._values = points.values[len(bases) :]
        # How far each value may be from those of the states that its point stands for.
        values = self._values.reshape(-1, *map(len, nodes))
        with np.errstate(invalid="ignore"):
            changes = sum(abs(np.gradient(values, axis=k + 1)) for k in range(len(bases)))
        self._blur = np.nan_to_num(changes).reshape(self._values.shape)

    @np.errstate(invalid="ignore")
    def added_to(self, law: Law, coefficients: Floats, masses: Floats) -> Law:
        """For some rows, whose masses on the points are (row, point)."""
        levels = self._points.request.levels
        found, ripples = zip(*(x.read(coefficients, levels) for x in self._marginals), strict=True)
        columns = [*found]
        ripple = ripples[0][:, self._cells[0]]
        if len(ripples) > 1:
            ripple = ripple[..., None] + ripples[1][:, None, self._cells[1]]
        ripple = ripple.reshape(masses.shape)
        for k, (values, blur) in enumerate(zip(self._values, self._blur, strict=True), len(found)):
            quantiles = self._points.quantiles(k, masses, levels)
            is_near = abs(values - quantiles[..., None]) <= blur
            spend(in_numpy(6, is_near.size))
            moved = (is_near * ripple[:, None]).max(axis=-1) + _LEAST_RIPPLE
            weights = is_near * abs(masses[:, None])
            spacing = np.nan_to_num(weights @ blur / weights.sum(axis=-1))
            low = self._points.quantiles(k, masses, levels - moved) - spacing
            high = self._points.quantiles(k, masses, levels + moved) + spacing
            columns.append(np.array([quantiles, low, high]))
        quantiles, *ends = np.stack(columns, axis=-1)
        slack = np.where(ends == quantiles, 0.0, abs(ends - quantiles))
        return attrs.evolve(law, quantiles=quantiles, slack=slack.swapaxes(0, 1))
