"""The mean field of a model, for the tools that study it."""

from typing import Any

import numpy as np

from masterflow._dynamics.history import History
from masterflow._dynamics.mean_field import MeanField
from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import FOR_ANSWERS
from masterflow._numerics.arrays import Floats
from masterflow._problem import ROUGH, Feature, Problem
from masterflow._problem.law import ROUNDING
from masterflow._sources.long_run import Record
from masterflow.analysis._points import problem_of

MAX_COMPONENTS = 500


def declared(model: Any, tool: str, refused: tuple[Feature, ...] = ROUGH) -> Problem:
    """A model without its averaged parts, if it has none of the features that a tool refuses."""
    size = sum(model._sizes.values()) if isinstance(model, Ensemble) else 0
    if size and model._averages and size <= 2 * MAX_COMPONENTS:
        model = model._unaveraged()
    if size > MAX_COMPONENTS:
        reason = f"{size:,} components are past the limit of {MAX_COMPONENTS}."
        raise UnsupportedError(reason, "Study the model with MonteCarlo.")
    return problem_of(model, tool, refused)


def overdamped(model: Any) -> Any:
    """A model whose momentum is at rest, as in the mean ODE; anything else as it is."""
    if isinstance(model, Ensemble) and model.rule._momentum:
        return model._unaveraged(rule=model.rule._overdamped())
    return model


def relative_gains(problem: Problem) -> Floats:
    """Each component's first gain, over that of the first part that is not fast."""
    gains = problem.gains(np.zeros(1, int))[0]
    lead = gains[problem.fast.index(False) if False in problem.fast else 0]
    return np.asarray(gains[problem.layout.owners] / lead if lead else np.ones(problem.size))


@np.errstate(all="ignore")
def location_error(field: MeanField, point: Floats) -> Floats:
    """Of a fixed point, from that of the mean of Q: its quadrature's, and its record's."""
    problem, size = field.problem, field.average.mean(point[None], absolute=True)[0]
    inverse = np.linalg.pinv(np.nan_to_num(field.slope_beside(point)))
    error = abs(inverse) @ size * (field.average.error + ROUNDING)
    if any(isinstance(x, Record) for x in problem.recorded_graph.sources):
        history = History(problem.recorded_graph, FOR_ANSWERS)
        noise = history.noise(point, np.ones(len(point)), -np.eye(len(point)), 0)
        error += np.hypot.reduce(inverse @ noise.drift_errors.T, axis=1)
    return np.asarray(error)
