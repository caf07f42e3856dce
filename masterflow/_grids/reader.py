"""The quantities under densities that are splines."""

from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through
from masterflow._grids.basins import Basins
from masterflow._grids.bounds import OUTWARDS
from masterflow._grids.point_masses import PointMasses, Row, joined
from masterflow._grids.quantiles import POINTS, SplineQuantiles
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.splines import Splines, along_axes, mesh
from masterflow._problem import Law, Request

GAUSS_POINTS = 4  # in a cell; they integrate a product of two cubics exactly
_ROUGH_POINTS = 2**18  # in all, where a quantity jumps or bends; by trial
_ROUNDING = 1e-14  # of a sum of masses


def has_rough_observable(request: Request) -> bool:
    """Whether one may jump or bend."""
    return any(inputs_through(request.observables, form) for form in (Form.JUMP, Form.KINK, None))


def marginals(masses: Floats) -> list[Floats]:
    """Along each axis of a line or a plane."""
    return [masses] if masses.ndim == 1 else [masses.sum(axis=1), masses.sum(axis=0)]


class SplineReader:
    """A row is an array with one axis for each component, which ``lifts`` make into coefficients.

    Moments come from masses on Gauss points, and bins of the state from the splines' integrals.
    With ``nodes``, a row is masses on them, from which smooth quantities are read directly.
    """

    def __init__(
        self,
        basins: Basins,
        bases: Sequence[Splines],
        lifts: Sequence[Callable[[Floats], Floats]],
        nodes: Sequence[Floats] = (),
    ) -> None:
        self.basins = basins
        self.request = request = basins.request
        self.lifts = lifts
        self.nodes = [*nodes]
        edges = {axis.component: axis.edges for axis in request.axes}
        bins_the_state = len(edges.keys() & range(len(bases))) == len(request.axes)
        is_rough = not bins_the_state or has_rough_observable(request)
        least = POINTS[len(bases)] if request.quantiles and request.graph.outputs else 0
        self._to_masses = []
        if is_rough or least or not nodes:
            along = (_ROUGH_POINTS if is_rough else least) ** (1 / len(bases))
            self.nodes = []
            for basis in bases:
                parts = int(along / (GAUSS_POINTS * basis.size)) + 1
                points, weights = basis.quadrature(GAUSS_POINTS, parts)
                self.nodes.append(points)
                self._to_masses.append((basis.at(points) * weights[:, None]).dot)
        self._to_bins = []
        if edges and bins_the_state:
            whole = OUTWARDS * np.inf
            self._to_bins = [x.integrals(edges.get(k, whole)).dot for k, x in enumerate(bases)]
            request = attrs.evolve(request, axes=())
        self._points = PointMasses(request, mesh(self.nodes))
        self._quantiles = None
        if request.quantiles:
            self._quantiles = SplineQuantiles(bases, self.nodes, self._points)

    def _bins(self, coefficients: Floats, totals: Floats) -> Floats:
        """As (row, slot)."""
        cells = along_axes(self._to_bins, coefficients)
        if [axis.component for axis in self.request.axes] == [1, 0]:
            cells = cells.mT
        cells = cells.reshape(len(totals), -1)
        outside = totals - cells.sum(axis=1)
        return np.column_stack([cells, np.where(abs(outside) > _ROUNDING, outside, 0.0)])

    def read(self, rows: Iterable[Row]) -> tuple[Law, Floats]:
        """The law, and the quartiles of its last row as (component, 3)."""
        laws = []
        for batch, leaked in self._points.batches(iter(rows)):
            coefficients = along_axes(self.lifts, batch)
            masses = along_axes(self._to_masses, coefficients) if self._to_masses else batch
            flat = masses.reshape(len(batch), -1)
            law = self._points.moments(flat, leaked)
            if self._to_bins:
                law = attrs.evolve(law, mass=self._bins(coefficients, flat.sum(axis=1)))
            if self._quantiles:
                law = self._quantiles.added_to(law, coefficients, flat)
            laws.append(law)
        basins = self.basins
        if basins.is_start_exact:  # a grid blurs a point, but step 0 is known
            start = PointMasses(self.request, basins.states).law(basins.mass[None], np.zeros(1))
            laws[:1] = start, laws[0].rows(slice(1, None))
        quartiles = [
            np.interp([0.25, 0.5, 0.75], np.maximum.accumulate(np.cumsum(mass) - mass / 2), nodes)
            for mass, nodes in zip(marginals(masses[-1]), self.nodes, strict=True)
        ]
        return attrs.evolve(joined(laws), histogram=None), np.array(quartiles)
