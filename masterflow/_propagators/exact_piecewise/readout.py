"""Laws on the lattice as a propagator's answer, and how bins fit the sites."""

import itertools
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from masterflow._grids.point_masses import PointMasses, joined
from masterflow._numerics.arrays import Floats
from masterflow._numerics.commensurate import common_unit
from masterflow._problem import Diagnostic, Histogram, Law, Request, Sublattice
from masterflow._propagators.exact_piecewise.sites import Sites

_OCCUPIED = 1e-6  # a site with less mass does not show in a histogram


def read_out(request: Request, rows: Iterable[tuple[Sites, Floats]]) -> Law:
    """From the sites and their mass, for each row."""
    laws, occupied = [], []
    for sites, group in itertools.groupby(rows, lambda row: row[0]):
        reader = PointMasses(request, sites.atoms.states)
        batch = 2**21 // reader.values.size + 1
        while masses := [mass for _, mass in itertools.islice(group, batch)]:
            laws.append(reader.law(np.array(masses)))
            if request.wants_extent:
                occupied += [reader.values[:, mass > _OCCUPIED] for mass in masses[-3:]]
            bulk = sites, masses[-1]
    law = joined(laws)
    if unchecked := law.histogram:
        law = attrs.evolve(
            law, histogram=lambda x: Histogram(unchecked(x).mass, [*_check_bins(x, *bulk)])
        )
    if law.extent:
        sublattices = {
            k: _sublattice([x[k] for x in occupied[-9:]]) for k in range(request.quantities.size)
        }
        extent = attrs.evolve(law.extent, sublattices={k: x for k, x in sublattices.items() if x})
        law = attrs.evolve(law, extent=extent)
    return law.noting(*_check_bins(request, *bulk))


def _sublattice(rows: list[Floats]) -> Sublattice | None:
    """The even spacing, if there is one, of the values that some rows occupy."""
    values = np.unique(np.concatenate(rows))
    if not np.isfinite(values).all() or not (spacing := common_unit(np.diff(values))):
        return None
    if np.ptp(values) > 1000 * spacing * len(values):
        return None
    own = np.unique(rows[-1])
    period = common_unit(np.diff(own)) if len(own) > 2 else None
    return Sublattice(values[len(values) // 2], spacing, period or spacing)


def _check_bins(request: Request, sites: Sites, mass: Floats) -> Iterator[Diagnostic]:
    """Whether, in the bulk of a law, cells hold more or fewer sites than their width says."""
    for axis in request.axes:
        if axis.component >= len(sites.lines):
            continue
        line = sites.lines[axis.component]
        occupied = sites.atoms.states[axis.component, mass > _OCCUPIED]
        edges = axis.thresholds
        low, high = occupied.min(initial=np.inf), occupied.max(initial=-np.inf)
        edges = edges[(edges >= low) & (edges <= high)]
        counts = np.diff(line.number(edges)) / len(line.offsets)
        if len(counts) > 2 and abs(counts * line.unit / np.diff(edges) - 1).max() > 0.02:
            yield Diagnostic(
                "misaligned_bins",
                f"The cells of {axis.name} are not aligned with the lattice, whose spacing is "
                f"{line.unit:.6g}. The probabilities are right, but densities and distances will "
                "be ragged. Give a count of cells, or edges halfway between sites.",
            )
