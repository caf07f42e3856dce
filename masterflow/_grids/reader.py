"""The quantities under densities that are splines."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through
from masterflow._grids.point_masses import PointMasses, joined
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.splines import Splines, along_axes, mesh
from masterflow._problem import Law, Request

Linear = Callable[[Floats], Floats]
_ROUGH_POINTS = 2**18


def has_rough_observable(request: Request) -> bool:
    """Whether one may jump or bend."""
    return any(inputs_through(request.observables, form) for form in (Form.JUMP, Form.KINK, None))


class Solution(NamedTuple):
    """An answer on one grid."""

    law: Law
    quartiles: Floats  # (component, row, 3), for some of the rows
    sides: Floats  # (component, end): the mass held at an open end, in one step at most
    at_wall: float = 0.0

    @property
    def held(self) -> float:
        """The mass held at all open ends."""
        return min(float(self.sides.sum()), 1.0)


class Reader:
    """A row is an array with one axis for each component, which ``lifts`` make into coefficients.

    With ``nodes``, a row is masses on them, from which smooth quantities are read directly.
    """

    def __init__(
        self,
        request: Request,
        bases: Sequence[Splines],
        lifts: Sequence[Linear],
        nodes: Sequence[Floats] = (),
    ) -> None:
        self.request, self.bases, self.lifts = request, bases, lifts
        binned = {axis.component: axis for axis in request.axes}
        self._is_on_state = max(binned, default=0) < len(bases) and len(binned) == len(request.axes)
        is_rough = not self._is_on_state or has_rough_observable(request)
        along = _ROUGH_POINTS ** (1 / len(bases))
        parts = [int(along / (4 * x.size)) * is_rough + 1 for x in bases]
        rules = [basis.quadrature(4, n) for basis, n in zip(bases, parts, strict=True)]
        self._spread: list[Linear] = []
        if is_rough or not nodes:
            nodes = [points for points, _ in rules]
            pairs = zip(bases, rules, strict=True)
            self._spread = [(x.at(points) * weights[:, None]).dot for x, (points, weights) in pairs]
        self.nodes = nodes
        self._points = PointMasses(
            attrs.evolve(request, axes=()) if self._is_on_state else request, mesh(nodes)
        )
        whole = np.array([-np.inf, np.inf])
        self._cells = [
            x.integrals(binned[k].edges if k in binned else whole).dot for k, x in enumerate(bases)
        ]

    def _law(self, rows: Floats) -> tuple[Law, Floats]:
        coefficients = along_axes(self.lifts, rows)
        masses = along_axes(self._spread, coefficients) if self._spread else rows
        law = self._points.law(masses.reshape(len(rows), -1))
        if self.request.axes and self._is_on_state:
            cells = along_axes(self._cells, coefficients)
            if [axis.component for axis in self.request.axes] == [1, 0]:
                cells = cells.mT
            cells = cells.reshape(len(rows), -1)
            outside = masses.reshape(len(rows), -1).sum(axis=1) - cells.sum(axis=1)
            law = attrs.evolve(law, mass=np.column_stack([cells, outside * (abs(outside) > 1e-14)]))
        return law, masses[-1]

    def _quartiles(self, masses: Floats) -> Floats:
        marginals = [masses] if masses.ndim == 1 else [masses.sum(axis=1), masses.sum(axis=0)]
        below = [np.maximum.accumulate(np.cumsum(mass) - mass / 2) for mass in marginals]
        curves = zip(below, self.nodes, strict=True)
        return np.array([np.interp([0.25, 0.5, 0.75], *curve) for curve in curves])

    def read(self, rows: Iterable[Floats]) -> tuple[Law, Floats]:
        """The law, and the quartiles of its last row as in `Solution`."""
        laws, rows = [], iter(rows)
        count = 2**21 // self._points.values.size + 1
        while some := list(itertools.islice(rows, count)):
            law, last = self._law(np.array(some))
            laws.append(law)
        return joined(laws), self._quartiles(last)[:, None]
