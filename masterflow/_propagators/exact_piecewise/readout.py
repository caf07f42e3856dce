"""Laws on the lattice as a propagator's answer, and how bins fit the sites."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._grids.point_masses import PointMasses, Row, joined
from masterflow._numerics.arrays import Floats
from masterflow._numerics.commensurate import common_unit
from masterflow._problem import Diagnostic, Histogram, Law, Request, Sublattice
from masterflow._propagators.exact_piecewise.sites import Sites

# All were found by trial.
_OCCUPIED = 1e-6  # a site with less mass does not show in a histogram
_LAST_ROWS = 3  # of each batch, whose sites show the spacing; three batches are looked at
_SPARSEST = 1000  # points of a sublattice for each one that is occupied
_RAGGED = 0.02  # a relative error of a density that shows


class LatticeAnswer(NamedTuple):
    """The answer in one window."""

    law: Law
    sites: Sites  # the last ones
    leak: float  # all the mass that the edge has held


def read_out(request: Request, rows: Iterable[tuple[Sites, Row]]) -> Law:
    """From the law of each row, with its sites."""
    laws = []
    occupied = []
    for sites, group in itertools.groupby(rows, lambda x: x[0]):
        reader = PointMasses(request, sites.states)
        for masses, leaked in reader.batches(row for _, row in group):
            laws.append(reader.law(masses, leaked))
            if request.wants_extent:
                occupied += [reader.values[:, mass > _OCCUPIED] for mass in masses[-_LAST_ROWS:]]
    law = joined(laws)
    last = sites.states[:, masses[-1] > _OCCUPIED]
    if unchecked := law.histogram:
        law = attrs.evolve(
            law, histogram=lambda x: Histogram(unchecked(x).mass, [*_check_bins(x, sites, last)])
        )
    if law.extent:
        for k in range(request.quantities.size):
            if sublattice := _sublattice([x[k] for x in occupied[-3 * _LAST_ROWS :]]):
                law.extent.sublattices[k] = sublattice
    return law.noting(*_check_bins(request, sites, last))


def _sublattice(rows: list[Floats]) -> Sublattice | None:
    """The even spacing, if there is one, of the values that some rows occupy."""
    values = np.unique(np.concatenate(rows))
    spacing = common_unit(np.diff(values)) if np.isfinite(values).all() else None
    if not spacing or np.ptp(values) > _SPARSEST * spacing * len(values):
        return None
    last = np.unique(rows[-1])
    period = common_unit(np.diff(last)) if len(last) > 2 else None
    return Sublattice(values[len(values) // 2], spacing, period or spacing)


def _check_bins(request: Request, sites: Sites, occupied: Floats) -> Iterator[Diagnostic]:
    """Whether, among the occupied states, cells hold more or fewer sites than their width says."""
    for axis in request.axes:
        if axis.component >= len(sites.axes):
            continue
        lattice = sites.axes[axis.component]
        values = occupied[axis.component]
        edges = axis.thresholds
        edges = edges[
            (edges >= values.min(initial=np.inf)) & (edges <= values.max(initial=-np.inf))
        ]
        widths = np.diff(lattice.number(edges)) / len(lattice.offsets) * lattice.unit
        if len(widths) > 2 and abs(widths / np.diff(edges) - 1).max() > _RAGGED:
            yield Diagnostic(
                "misaligned_bins",
                f"The cells of {axis.name} are not aligned with the lattice, whose spacing is "
                f"{lattice.unit:.6g}. The probabilities are right, but densities and distances "
                "will be ragged. Give a count of cells, or edges halfway between sites.",
            )
