"""Bounds: the numerical window of a lattice or a grid, which is no part of the model.

A window or any other box is an array (end, component), and points are (point, component).
"""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_interval
from masterflow._model.layout import Layout
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic, Request

OUTWARDS: Floats = np.array([-1.0, 1.0])  # the direction at the low end, and at the high one


def as_bounds(value: Any, name: str) -> Mapping[str, tuple[float, float]] | None:
    """Intervals by the name of a component, or None."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ModelError(f"{name} must be a mapping, such as {{'w': (-1, 1)}}; got {brief(value)}.")
    return MappingProxyType({key: as_interval(x, f"{name}[{key!r}]") for key, x in value.items()})


def limits(bounds: Mapping[str, tuple[float, float]] | None, layout: Layout) -> Floats:
    """The bounds as a box, which is infinite where none is given."""
    ends = np.outer(OUTWARDS, np.full(layout.size, np.inf))
    for label, interval in (bounds or {}).items():
        ends[:, layout.position(label, "bounds")] = interval
    return ends


def hull(*points: Floats) -> Floats:
    """The smallest box around some points, or around some boxes."""
    stacked = np.vstack(points)
    return np.array([stacked.min(axis=0), stacked.max(axis=0)])


def with_margin(box: Floats, margin: Floats) -> Floats:
    """With each end moved outwards."""
    return np.asarray(box + OUTWARDS[:, None] * margin)


def is_beyond(points: Floats, low: Floats, high: Floats) -> Array:
    """Whether each point lies outside a closed box."""
    return np.asarray((np.clip(points, low, high) != points).any(axis=1))


def require_within(start: Floats, bounds: Floats) -> None:
    """Raise unless the bounds hold these points."""
    outside = start[is_beyond(start, *bounds)]
    if len(outside):
        raise ModelError(
            f"The start {brief(outside[0])} lies outside the bounds, from {brief(bounds[0])} to "
            f"{brief(bounds[1])}. Widen them, or leave them out."
        )


def check_wells(
    request: Request, wells: Floats, bounds: Floats, runs_off: bool
) -> Iterator[Diagnostic]:
    """Say where the drift leads beyond the window."""
    outside = wells[is_beyond(wells, *bounds)]
    if len(outside):
        yield Diagnostic(
            "well_outside_bounds",
            f"The drift comes to rest near {brief(outside[0])}, outside the bounds. The answer "
            "leaves that well out.",
        )
    if runs_off and request.verb == "stationary":
        yield Diagnostic(
            "metastable",
            "Beyond a barrier the drift runs off for ever, so this law is only metastable. The "
            "answer leaves that escape out.",
        )


def require_one_well(request: Request, wells: Floats) -> None:
    """A method that weighs all the wells has no law for just one."""
    if request.is_local and len(wells) > 1:
        raise UnsupportedError(
            f"The drift has wells near {brief(wells[0])} and {brief(wells[1])}, and this method "
            "weighs them all, so it cannot give the law of one. Leave out local=True."
        )
