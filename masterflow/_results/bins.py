"""Bins: edges that the user gives, or a count for which propagators suggest a range."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._errors import MasterflowError, ModelError
from masterflow._model.values import as_count, as_reals, brief
from masterflow._numerics.arrays import Floats
from masterflow._problem.law import Comb, Extent
from masterflow._problem.problem import Problem
from masterflow._problem.propagator import Propagator
from masterflow._problem.request import Axis, Request, require_room


@attrs.frozen
class SharedCount:
    """A count of cells whose range has to suit several propagators."""

    count: Any
    propagators: tuple[Propagator, ...]


def _as_edges(name: str, given: Any) -> Floats:
    edges = as_reals(given, f"bins[{name!r}]", infinite=True)
    if edges.ndim != 1 or len(edges) < 2 or not np.all(edges[1:] > edges[:-1]):
        raise ModelError(
            f"bins[{name!r}] must be a count, or two or more increasing edges; got {brief(given)}."
        )
    return edges


def _extent(propagators: Sequence[Propagator], problem: Problem, request: Request) -> Extent:
    """The union of the propagators' ranges."""
    extents = [Extent(*np.full((2, request.quantities.size), np.nan))]
    for propagator in propagators:
        # One of several may fail: that is for its own run to report.
        with contextlib.suppress(*[MasterflowError] * (len(propagators) > 1)):
            if not propagator._objections(problem, request):
                extents.append(propagator._extent(problem, request))
    return Extent.union(extents)


def _on_comb(low: float, high: float, comb: Comb, count: int) -> Floats:
    """Cells that hold equally many occupied sites, with their edges between sites."""
    width = comb.period * max(math.ceil((high - low + comb.spacing) / (count * comb.period)), 1)
    first = round(((low + high - count * width) / 2 - comb.site) / comb.spacing + 0.5) - 0.5
    return comb.site + first * comb.spacing + width * np.arange(count + 1)


def _spread_out(extent: Extent, component: int, count: int) -> Floats:
    low, high = np.nan_to_num([extent.low[component], extent.high[component]])
    if comb := extent.combs.get(component):
        return _on_comb(low, high, comb, count)
    if high - low <= 1e-12 * count * max(abs(low), abs(high)):  # a point: put it inside a cell
        width = (abs(low) or 1.0) / count
        return np.asarray(low + width * (np.arange(count + 1) - count // 2 - 0.5))
    margin = 1e-3 * (high - low)  # the last cell is open at the top
    return np.linspace(low - margin, high + margin, count + 1)


def with_bins(
    request: Request, bins: Mapping[str, Any], problem: Problem, propagator: Propagator
) -> Request:
    """The request with its axes, once it is known that the result has room."""
    components = {name: request.quantities.position(name, "bins") for name in bins}
    advisers: Sequence[Propagator] = [propagator]
    counts, edges = {}, {}
    for name, value in bins.items():
        if isinstance(value, SharedCount):
            value, advisers = value.count, value.propagators
        if np.isscalar(value):
            counts[name] = as_count(value, f"bins[{name!r}]", least=1)
        else:
            edges[name] = _as_edges(name, value)
    cells = math.prod([*counts.values(), *(len(x) - 1 for x in edges.values())]) * bool(bins)
    crossed = problem.size**2 * request.covariance
    require_room(request.rows * (request.quantities.size + cells + crossed))
    if counts:
        extent = _extent(advisers, problem, request)
        edges |= {
            name: _spread_out(extent, components[name], count) for name, count in counts.items()
        }
    # An observable's step is not known; the largest of the state's stands in for it.
    typical = np.append(problem.typical_step, problem.typical_step.max())
    axes = (
        Axis(name, k, edges[name], typical[min(k, problem.size)]) for name, k in components.items()
    )
    return attrs.evolve(request, axes=tuple(axes))
