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
from masterflow._sources.sources import Record
from masterflow.analysis._points import refuse, traced

MAX_COMPONENTS = 500


def unaveraged(model: Any) -> Problem:
    """The problem of a model without its averaged parts."""
    return traced(model._unaveraged() if isinstance(model, Ensemble) and model._averages else model)


def admitted(problem: Problem, tool: str, refused: tuple[Feature, ...] = ROUGH) -> Problem:
    """The same problem, if it is small and has none of the features that a tool refuses."""
    if problem.size > MAX_COMPONENTS:
        reason = f"{problem.size:,} components are past the limit of {MAX_COMPONENTS}."
        raise UnsupportedError(reason, "Study the model with MonteCarlo.")
    refuse(problem, tool, refused)
    return problem


def declared(model: Any, tool: str, refused: tuple[Feature, ...] = ROUGH) -> Problem:
    """The `unaveraged` problem, if it is `admitted`."""
    return admitted(unaveraged(model), tool, refused)


def relative_gains(problem: Problem) -> Floats:
    """Each component's first gain, over that of the first part that is not fast."""
    gains = problem.gains(np.zeros(1, int))[0]
    lead = gains[problem.lead]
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
