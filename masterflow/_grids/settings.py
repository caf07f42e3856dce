"""What the grid propagators share: their settings, and what they refuse."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from masterflow._errors import ModelError, warn
from masterflow._grids.refinement import Refinement, Scheme
from masterflow._model.values import as_count, brief
from masterflow._problem.law import Law
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request

FEWEST_CELLS = 8


def as_cells(value: Any, name: str) -> Any:
    """None, one count, or a count for each component, in order or by name."""
    if isinstance(value, Mapping):
        return MappingProxyType(
            {key: as_count(x, name, least=FEWEST_CELLS) for key, x in value.items()}
        )
    if np.ndim(value):
        return tuple(as_count(x, name, least=FEWEST_CELLS) for x in value)
    return None if value is None else as_count(value, name, least=FEWEST_CELLS)


def _counts(cells: Any, problem: Problem) -> list[int] | None:
    labels = problem.layout.labels
    if cells is None or isinstance(cells, int):
        return [cells] * len(labels) if cells else None
    if len(cells) != len(labels) or (isinstance(cells, Mapping) and set(cells) != set(labels)):
        raise ModelError(
            f"cells must be one count, or one for each of {labels}; got {brief(cells)}."
        )
    return [cells[x] for x in labels] if isinstance(cells, Mapping) else list(cells)


def objections(
    name: str, scheme: type[Scheme], cells: Any, problem: Problem, request: Request
) -> list[str]:
    """The reasons against any grid."""
    if problem.size > 2:
        return [f"{name} has a grid for one or two components; got {problem.size:,}."]
    reasons, most = [], scheme.plans[problem.size].most
    if request.verb == "first_passage" and None in problem.rates:
        reasons.append(f"{name} needs a constant gain for first_passage.")
    if (largest := max(_counts(cells, problem) or [0])) > most:
        reasons.append(f"{largest:,} cells along an axis are past the limit of {most:,}.")
    return reasons


def solve(scheme: Scheme, cells: Any) -> Law:
    """The answer on a grid that has been checked."""
    problem, survey = scheme.problem, scheme.survey
    is_beyond = ((problem.low > survey.states.T) | (problem.high < survey.states.T)).any(axis=1)
    if (share := survey.mass @ is_beyond) > 1e-4 and scheme.request.verb != "stationary":
        warn(
            f"{100 * share:.3g}% of the start lies outside the Box. A grid moves it onto the wall "
            "before step 0, and the algorithm only after its first step. Start inside the Box, or "
            "use MonteCarlo."
        )
    return Refinement(scheme, _counts(cells, scheme.problem)).run()
