"""The mean field of a model, for the tools that study it."""

import math
from typing import Any

import numpy as np

from masterflow._dynamics.choices import has_choices
from masterflow._dynamics.history import FOR_ANSWERS, History
from masterflow._dynamics.mean_field import MeanField
from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._model.schedules import constant_rate
from masterflow._numerics.arrays import Floats
from masterflow._problem import ROUGH, Feature, Problem
from masterflow._problem.law import ROUNDING
from masterflow._sources import Record
from masterflow.analysis._points import refuse, traced

MAX_COMPONENTS = 500  # these tools hold and factorise dense Jacobians


def _require_small(size: int) -> None:
    if size > MAX_COMPONENTS:
        reason = f"{size:,} components are past the limit of {MAX_COMPONENTS}."
        raise UnsupportedError(reason, "Study the model with MonteCarlo.")


def unaveraged(model: Any) -> Problem:
    """The problem of a model without its averaged parts. One that is too large is not traced."""
    if isinstance(model, Ensemble):
        # Only the trace can tell whether a part with the gain 1 is a velocity, which is left out.
        schedules = model._schedules
        slow = (x for part, x in model._starts.items() if constant_rate(schedules[part]) != 1)
        _require_small(sum(math.prod(x.shape) for x in slow))
        if model._averages:
            model = model._unaveraged()
    return traced(model)


def admitted(
    problem: Problem, tool: str, refused: tuple[Feature, ...] = ROUGH, *, is_local: bool = False
) -> Problem:
    """The same problem, if it is small and has none of the features that a tool refuses.

    With ``is_local`` the tool works at a fixed point, and looks for a tie there itself.
    """
    _require_small(problem.size)
    if is_local and has_choices(problem):
        refused = tuple(x for x in refused if x is not Feature.JUMP)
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
    """``J^-1`` times the error of the mean of Q, from its quadrature and from its record."""
    graph = field.problem.recorded_graph
    inverse = np.linalg.pinv(np.nan_to_num(field.slope_beside(point)))
    error = abs(inverse) @ field.mean(point, absolute=True) * (field.average.error + ROUNDING)
    if any(isinstance(x, Record) for x in graph.sources):
        noise = History(graph, FOR_ANSWERS).noise(
            point, np.ones(len(point)), -np.eye(len(point)), 0
        )
        error += np.hypot.reduce(inverse @ noise.drift_errors.T, axis=1)
    return np.asarray(error)
