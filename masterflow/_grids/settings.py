"""What the grid propagators share: their settings, and what they refuse."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._grids.scheme import Scheme
from masterflow._model.inputs import as_count
from masterflow._model.labels import dimensions_of, is_labelled
from masterflow._model.values import brief
from masterflow._numerics.arrays import Integers
from masterflow._problem import Problem, Request

FEWEST_CELLS = 8  # the grid that checks them has half as many, which is one cubic spline
MAX_GAINS = 100_000_000  # steps; a grid holds the gain of every one


def as_cells(value: Any, name: str) -> Any:
    """None, one count, or a count for each component, in order or by name."""
    dimensions = dimensions_of(value)
    if dimensions and is_labelled(dimensions[0].labels):
        value = dict(zip(dimensions[0].labels, np.asarray(value), strict=True))
    if isinstance(value, Mapping):
        return MappingProxyType(
            {k: as_count(x, name, least=FEWEST_CELLS) for k, x in value.items()}
        )
    if np.ndim(value):
        return tuple(as_count(x, name, least=FEWEST_CELLS) for x in value)
    return None if value is None else as_count(value, name, least=FEWEST_CELLS)


def counts(cells: Any, problem: Problem) -> Integers | None:
    """The setting `cells` as a count for each component, if it is given."""
    labels = problem.layout.labels
    if cells is None:
        return None
    if isinstance(cells, int):
        return np.full(len(labels), cells)
    if isinstance(cells, Mapping) and set(cells) == set(labels):
        return np.array([cells[x] for x in labels])
    if isinstance(cells, tuple) and len(cells) == len(labels):
        return np.array(cells)
    raise ModelError(f"cells must be one count, or one for each of {labels}; got {brief(cells)}.")


def reasons_to_refuse(
    name: str, scheme: type[Scheme], cells: Any, problem: Problem, request: Request
) -> list[str]:
    """The reasons against any grid."""
    if problem.size > 2:
        return [f"{name} has a grid for one or two components; got {problem.size:,}."]
    reasons = []
    if problem.phases and problem.size > 1:
        reasons.append(f"{name} has a grid for a phase (Periodic) only if that is the whole state.")
    if None in problem.rates and request.verb == "first_passage":
        reasons.append(f"{name} needs a constant gain for first_passage.")
    if None in problem.rates and request.last_step > MAX_GAINS:
        reasons.append(f"Under a varying gain, {name} takes at most {MAX_GAINS:,} steps.")
    given = counts(cells, problem)
    most = scheme.plans[problem.size].most
    if given is not None and given.max() > most:
        reasons.append(f"{given.max():,} cells along an axis are past the limit of {most:,}.")
    return reasons
