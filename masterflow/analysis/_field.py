"""The mean field of a model, for the tools that study it."""

from typing import Any

import numpy as np

from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._problem import ROUGH, Feature, Problem, features
from masterflow.analysis._points import problem_of

MAX_COMPONENTS = 500


def declared(model: Any, tool: str, refused: tuple[Feature, ...] = ROUGH) -> Problem:
    """A model without its averaged parts, if it has none of the features that a tool refuses."""
    remedy = "Study the model with MonteCarlo."
    size = sum(model._sizes.values()) if isinstance(model, Ensemble) else 0
    if size and model._averages and size <= 2 * MAX_COMPONENTS:
        model = model._unaveraged()
    if size > MAX_COMPONENTS:
        reason = f"{size:,} components are past the limit of {MAX_COMPONENTS}."
        raise UnsupportedError(reason, remedy)
    present = features(problem := problem_of(model))
    if reasons := [f"{tool} cannot treat {x.value}." for x in refused if x in present]:
        raise UnsupportedError(reasons, remedy)
    return problem


def relative_gains(problem: Problem) -> Floats:
    """Each component's first gain, over that of the first part that is not fast."""
    gains = problem.gains(np.zeros(1, int))[0]
    lead = gains[problem.fast.index(False) if False in problem.fast else 0]
    return np.asarray(gains[problem.layout.owners] / lead if lead else np.ones(problem.size))
