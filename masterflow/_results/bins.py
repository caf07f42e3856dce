"""Bins: edges that the user gives, or a count for which propagators suggest a range."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._accuracy import answer, draft
from masterflow._errors import MasterflowError
from masterflow._model.inputs import as_count, as_reals
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Floats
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
from masterflow._simulation.unmet import bounds_of

_REACH = 4.5  # standard deviations; a Gaussian has 7e-6 of its mass beyond them
_MARGIN = 1e-3  # of the range; any will do that keeps its top out of the open end
_NARROWEST_CELL = 1e-12  # relative to its place; rounding would blur the edges of a narrower one


class SharedBins(dict[str, Any]):
    """The argument ``bins``, with the propagators that it must suit.

    Each gives a draft: a law without bins, from which their range is chosen. If ``is_reusable``,
    a draft may then fill the bins, and need not be solved again.
    """

    def __init__(
        self, bins: Mapping[str, Any], propagators: list[Propagator], is_reusable: bool = True
    ) -> None:
        super().__init__(bins)
        self.propagators = propagators
        self.is_reusable = is_reusable
        self.drafts: dict[int, Law] = {}  # by the id of the propagator

    def extent(self, problem: Problem, request: Request) -> Extent:
        """The union of the drafts' ranges, for the kept components of a request."""
        unknown = np.full(request.quantities.size, np.nan)
        extents = [Extent(unknown, unknown)]
        for propagator in self.propagators:
            try:
                if not propagator._refusals(problem, request):
                    law = draft(propagator, problem, request)
                    extents.append(law.extent or _gaussian_extent(law, request))
                    if law.histogram and self.is_reusable:
                        self.drafts[id(propagator)] = law
            except MasterflowError:
                if len(self.propagators) == 1:  # of several, each reports this in its own run
                    raise
        extent = Extent.union(extents)
        kept = request.kept  # whose formulas, or a Box, may bound them
        low = extent.low[kept]
        bound = bounds_of(problem, request)[0]
        reaches = low - bound < _MARGIN * (extent.high[kept] - low)  # a density may peak just there
        extent.low[kept] = np.where(reaches, bound, low)
        return extent


@np.errstate(invalid="ignore")
def _gaussian_extent(law: Law, request: Request) -> Extent:
    """``mean ± reach * std``, over all rows. The law may hold all components, or the kept ones."""
    reach = _REACH * np.sqrt(law.variance)
    ends = np.full((2, request.quantities.size), np.nan)
    held = request.kept if reach.shape[1] < ends.shape[1] else slice(None)
    ends[:, held] = np.fmin.reduce(law.mean - reach), np.fmax.reduce(law.mean + reach)
    return Extent(*ends)


def _as_edges(given: Any, name: str) -> Floats:
    edges = as_reals(given, name, infinite=True)
    if edges.ndim != 1 or len(edges) < 2 or not all(edges[1:] > edges[:-1]):
        raise invalid(name, "be a count, or two or more increasing edges", given)
    return edges


def _on_sublattice(low: float, high: float, sites: Sublattice, count: int) -> Floats:
    """Cells that hold equally many occupied sites, with their edges halfway between sites."""
    periods = math.ceil((high - low + sites.spacing) / (count * sites.period))
    width = max(periods, 1) * sites.period
    centred = (low + high - count * width) / 2  # where the first edge would best be
    if centred < 0 <= low:  # no cells for negative values, if the law has none
        centred = low - sites.spacing / 2
    first = round((centred - sites.site) / sites.spacing + 0.5) - 0.5
    return sites.site + first * sites.spacing + width * np.arange(count + 1)


def _even_edges(extent: Extent, component: int, count: int) -> Floats:
    """Equal cells that cover the range of a component."""
    low, high = np.nan_to_num([extent.low[component], extent.high[component]])
    if sublattice := extent.sublattices.get(component):
        return _on_sublattice(low, high, sublattice, count)
    if high - low <= _NARROWEST_CELL * count * max(abs(low), abs(high)):
        width = (abs(low) or 1.0) / count  # the law is a point: put it in the middle of a cell
        return np.asarray(low + width * (np.arange(count + 1) - count // 2 - 0.5))
    return np.linspace(low, high + _MARGIN * (high - low), count + 1)


def binned_law(
    propagator: Propagator, problem: Problem, request: Request, bins: Mapping[str, Any]
) -> tuple[Law, Request]:
    """The judged law, and the request with its axes."""
    shared = bins if isinstance(bins, SharedBins) else SharedBins(bins, [propagator])
    components = {name: request.quantities.position(name, "bins") for name in bins}
    counts = {}
    edges = {}
    for name, value in bins.items():
        if np.isscalar(value):
            counts[name] = as_count(value, f"bins[{name!r}]", least=1)
        else:
            edges[name] = _as_edges(value, f"bins[{name!r}]")
    cells = math.prod([*counts.values(), *(len(x) - 1 for x in edges.values())]) if bins else 0
    require_room(request.numbers + request.rows * cells)
    if counts:
        binned = attrs.evolve(request, columns=np.unique([*components.values()]))
        extent = shared.extent(problem, binned)
        edges |= {name: _even_edges(extent, components[name], n) for name, n in counts.items()}
    axes = []
    for name, k in components.items():
        # An observable's step is not known; the largest of the state's stands in for it.
        step = problem.typical_step[k] if k < problem.size else problem.typical_step.max()
        axes.append(Axis(name, k, edges[name], step))
    request = attrs.evolve(request, axes=tuple(axes))
    return answer(propagator, problem, request, shared.drafts.pop(id(propagator), None)), request
