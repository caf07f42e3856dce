"""Bounds: the numerical window of a lattice or a grid, which is no part of the model."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_interval
from masterflow._model.layout import Layout
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem.diagnostic import Diagnostic
from masterflow._problem.request import Request


def as_bounds(value: Any, name: str) -> Mapping[str, tuple[float, float]] | None:
    """Intervals by the name of a component, or None."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ModelError(f"{name} must be a mapping, such as {{'w': (-1, 1)}}; got {brief(value)}.")
    return MappingProxyType({key: as_interval(x, f"{name}[{key!r}]") for key, x in value.items()})


def limits(bounds: Mapping[str, tuple[float, float]] | None, layout: Layout) -> Floats:
    """As (end, component); infinite where none is given."""
    ends = np.outer([-np.inf, np.inf], np.ones(layout.size))
    for label, interval in (bounds or {}).items():
        ends[:, layout.position(label, "bounds")] = interval
    return ends


def require_within(states: Floats, low: Floats, high: Floats) -> None:
    """Raise unless the bounds hold the start, given as (component, state)."""
    outside = (np.clip(states.T, low, high) != states.T).any(axis=1)
    if outside.any():
        raise ModelError(
            f"The start {brief(states[:, outside.argmax()])} lies outside the bounds, from "
            f"{brief(low)} to {brief(high)}. Widen them, or leave them out."
        )


def check_wells_outside(wells: Floats) -> Iterator[Diagnostic]:
    """For the wells, as (well, component), that the bounds do not hold."""
    if len(wells):
        yield Diagnostic(
            "well_outside_bounds",
            f"The drift comes to rest near {brief(wells[0])}, outside the bounds. The answer "
            "leaves that well out.",
        )


def require_one_well(request: Request, wells: Floats) -> None:
    """A method that weighs all the wells, as (well, component), has no law for just one."""
    if request.is_local and len(wells) > 1:
        raise UnsupportedError(
            f"The drift has wells near {brief(wells[0])} and {brief(wells[1])}, and this method "
            "weighs them all, so it cannot give the law of one. Leave out local=True."
        )
