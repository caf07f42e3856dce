"""States at which a tool looks at a model."""

from collections.abc import Collection
from typing import Any

import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.layout import Layout
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import BEYOND_A_CHAIN, Feature, Problem, features


def problem_of(model: Any, tool: str, refused: Collection[Feature] = BEYOND_A_CHAIN) -> Problem:
    """A model, traced, if it has none of the features that a tool refuses."""
    if not isinstance(model, Ensemble):
        raise ModelError(f"model must be an Ensemble; got {brief(model)}.")
    present = features(problem := model._numeric_problem(), refused)
    if reasons := [
        f"{tool} cannot treat {x.value}." for x in dict.fromkeys(refused) if x in present
    ]:
        raise UnsupportedError(reasons, "Study the model with MonteCarlo.")
    return problem


def at_points(layout: Layout, points: Floats) -> xr.Dataset:
    """A Dataset that so far holds only the points, as the coordinate ``location``."""
    location = ("point", "component"), points, {"long_name": "state"}
    return xr.Dataset(coords={"component": layout.labels, "location": location})
