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


def traced(model: Any) -> Problem:
    """The problem of what a tool was given as its model."""
    if not isinstance(model, Ensemble):
        raise ModelError(f"model must be an Ensemble; got {brief(model)}.")
    return model._numeric_problem()


def refuse(problem: Problem, tool: str, refused: Collection[Feature]) -> None:
    """Raise if the problem has any of these features."""
    present = features(problem, refused)
    reasons = [f"{tool} cannot treat {x.value}." for x in Feature if x in present]
    if reasons:
        raise UnsupportedError(reasons, "Study the model with MonteCarlo.")


def problem_of(model: Any, tool: str, refused: Collection[Feature] = BEYOND_A_CHAIN) -> Problem:
    """A model, traced, if it has none of the features that a tool refuses."""
    problem = traced(model)
    refuse(problem, tool, refused)
    return problem


def at_points(layout: Layout, points: Floats) -> xr.Dataset:
    """A Dataset that so far holds only the points, as the coordinate ``location``."""
    location = ("point", "component"), points, {"long_name": "state"}
    return xr.Dataset(coords={"component": layout.labels, "location": location})
