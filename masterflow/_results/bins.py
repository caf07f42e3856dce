"""Bins: edges that the user gives, or a count for which propagators suggest a range."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._accuracy import answer, draft
from masterflow._errors import MasterflowError, ModelError
from masterflow._model.inputs import as_count, as_reals
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import (
    Axis,
    Extent,
    Law,
    Problem,
    Propagator,
    Request,
    Sublattice,
    require_room,
)

_REACH = 4.5  # standard deviations; a Gaussian has 7e-6 of its mass beyond them


@attrs.frozen(eq=False)
class Drafts:
    """Laws without bins, from which the bins for several propagators are chosen."""

    propagators: tuple[Propagator, ...]
    is_reusable: bool = True
    laws: dict[int, Law] = attrs.Factory(dict)  # by the id of the propagator

    def solve(self, problem: Problem, request: Request) -> None:
        """One of several may fail: that is for its own run to report."""
        for propagator in self.propagators:
            with contextlib.suppress(*[MasterflowError] * (len(self.propagators) > 1)):
                if not propagator._refusals(problem, request):
                    self.laws[id(propagator)] = draft(propagator, problem, request)


@attrs.frozen
class SharedBins:
    """A count of cells or their edges, as `compare` passes them to each propagator."""

    given: Any
    drafts: Drafts


def _as_edges(name: str, given: Any) -> Floats:
    edges = as_reals(given, f"bins[{name!r}]", infinite=True)
    if edges.ndim != 1 or len(edges) < 2 or not np.all(edges[1:] > edges[:-1]):
        raise ModelError(
            f"bins[{name!r}] must be a count, or two or more increasing edges; got {brief(given)}."
        )
    return edges


def _extent(drafts: Iterable[Law], size: int, binned: Integers) -> Extent:
    """The union of the laws' ranges."""
    extents = [Extent(*np.full((2, size), np.nan))]
    for law in drafts:
        with np.errstate(invalid="ignore"):
            reach = _REACH * np.sqrt(law.variance)
            low, high = np.fmin.reduce(law.mean - reach), np.fmax.reduce(law.mean + reach)
        ends = np.full((2, size), np.nan)
        ends[:, binned if len(low) < size else slice(None)] = low, high
        extents.append(law.extent or Extent(*ends))
    return Extent.union(extents)


def _on_sublattice(low: float, high: float, sublattice: Sublattice, count: int) -> Floats:
    """Cells that hold equally many occupied sites, with their edges between sites."""
    width = sublattice.period * max(
        math.ceil((high - low + sublattice.spacing) / (count * sublattice.period)), 1
    )
    first = (
        round(((low + high - count * width) / 2 - sublattice.site) / sublattice.spacing + 0.5) - 0.5
    )
    return sublattice.site + first * sublattice.spacing + width * np.arange(count + 1)


def _spread_out(extent: Extent, component: int, count: int) -> Floats:
    low, high = np.nan_to_num([extent.low[component], extent.high[component]])
    if sublattice := extent.sublattices.get(component):
        return _on_sublattice(low, high, sublattice, count)
    if high - low <= 1e-12 * count * max(abs(low), abs(high)):  # a point: put it inside a cell
        width = (abs(low) or 1.0) / count
        return np.asarray(low + width * (np.arange(count + 1) - count // 2 - 0.5))
    margin = 1e-3 * (high - low)  # the last cell is open at the top
    return np.linspace(low - margin, high + margin, count + 1)


def _typical_step(problem: Problem, component: int) -> float:
    """An observable's step is not known; the largest of the state's stands in for it."""
    steps = problem.typical_step
    return float(steps[component] if component < problem.size else steps.max())


def binned_law(
    propagator: Propagator, problem: Problem, request: Request, bins: Mapping[str, Any]
) -> tuple[Law, Request]:
    """The judged law, and the request with its axes."""
    components = {name: request.quantities.position(name, "bins") for name in bins}
    drafts = Drafts((propagator,))
    counts, edges = {}, {}
    for name, value in bins.items():
        if isinstance(value, SharedBins):
            value, drafts = value.given, value.drafts
        if np.isscalar(value):
            counts[name] = as_count(value, f"bins[{name!r}]", least=1)
        else:
            edges[name] = _as_edges(name, value)
    cells = math.prod([*counts.values(), *(len(x) - 1 for x in edges.values())]) * bool(bins)
    require_room(request.numbers + request.rows * cells)
    if counts:
        binned = np.unique([*components.values()])
        drafts.solve(problem, attrs.evolve(request, columns=binned))
        extent = _extent(drafts.laws.values(), request.quantities.size, binned)
        edges |= {name: _spread_out(extent, components[name], n) for name, n in counts.items()}
    axes = (Axis(name, k, edges[name], _typical_step(problem, k)) for name, k in components.items())
    request = attrs.evolve(request, axes=tuple(axes))
    law = drafts.laws.pop(id(propagator), None)
    is_solved = law and law.histogram and drafts.is_reusable
    return answer(propagator, problem, request, law if is_solved else None), request
