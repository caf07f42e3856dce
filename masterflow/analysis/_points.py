"""States at which a tool looks at a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError
from masterflow._model.layout import Layout
from masterflow._model.values import as_reals, brief
from masterflow._numerics.arrays import Floats
from masterflow._problem.problem import Problem


def problem_of(model: Any) -> Problem:
    """A model, traced."""
    if not isinstance(model, Ensemble):
        raise ModelError(f"model must be an Ensemble; got {brief(model)}.")
    return model._numeric_problem()


def as_points(layout: Layout, given: Any, name: str = "points") -> Floats:
    """States as (point, component), from one state or a stack, whole or part by part."""
    shapes = layout.shapes if isinstance(given, Mapping) else {name: (layout.size,)}
    if not isinstance(given, Mapping):
        shapes = {name: next(iter(layout.shapes.values()))} if len(layout.shapes) == 1 else shapes
        given = {name: given}
    arrays = {part: as_reals(x, name) for part, x in given.items()}
    stacks = []
    for part, shape in shapes.items():
        array = arrays.get(part, np.zeros(0))
        if array.size and shape in (array.shape, array.shape[1:]):
            stacks.append(array.reshape(-1, int(np.prod(shape))))
    lengths = {len(stack) for stack in stacks}
    if not len(stacks) == len(shapes) == len(arrays) or len(lengths - {1}) > 1:
        raise ModelError(
            f"{name} must be a state with the shapes {layout.shapes}, or a stack of such states "
            f"along a first axis; got { ({part: x.shape for part, x in arrays.items()}) }."
        )
    return np.hstack([np.broadcast_to(x, (max(lengths), x.shape[1])) for x in stacks])


def at_points(layout: Layout, points: Floats) -> xr.Dataset:
    """A Dataset that so far holds only the points, as the coordinate ``location``."""
    location = ("point", "component"), points, {"long_name": "state"}
    return xr.Dataset(coords={"component": layout.labels, "location": location})
