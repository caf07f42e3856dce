"""States at which a tool looks at a model."""

from typing import Any

import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError
from masterflow._model.layout import Layout
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem


def problem_of(model: Any) -> Problem:
    """A model, traced."""
    if not isinstance(model, Ensemble):
        raise ModelError(f"model must be an Ensemble; got {brief(model)}.")
    return model._numeric_problem()


def at_points(layout: Layout, points: Floats) -> xr.Dataset:
    """A Dataset that so far holds only the points, as the coordinate ``location``."""
    location = ("point", "component"), points, {"long_name": "state"}
    return xr.Dataset(coords={"component": layout.labels, "location": location})
