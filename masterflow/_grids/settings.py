"""What the grid propagators share: their settings, and what they refuse."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._grids.refinement import Refinement, Scheme
from masterflow._model.inputs import as_count
from masterflow._model.labels import dimensions_of, is_labelled
from masterflow._model.values import brief
from masterflow._problem import Problem, Request

FEWEST_CELLS = 8
MAX_GAINS = 100_000_000  # a grid holds the gain of every step


def as_cells(value: Any, name: str) -> Any:
    """None, one count, or a count for each component, in order or by name."""
    if (own := dimensions_of(value)) and is_labelled(own[0].labels):
        value = dict(zip(own[0].labels, np.asarray(value), strict=True))
    if isinstance(value, Mapping):
        return MappingProxyType(
            {k: as_count(x, name, least=FEWEST_CELLS) for k, x in value.items()}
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


def reasons_to_refuse(
    name: str, scheme: type[Scheme], cells: Any, problem: Problem, request: Request
) -> list[str]:
    """The reasons against any grid."""
    if problem.size > 2:
        return [f"{name} has a grid for one or two components; got {problem.size:,}."]
    reasons, most = [], scheme.plans[problem.size].most
    if request.verb == "first_passage" and None in problem.rates:
        reasons.append(f"{name} needs a constant gain for first_passage.")
    if None in problem.rates and request.steps is not None and request.steps[-1] > MAX_GAINS:
        reasons.append(f"Under a varying gain, {name} takes at most {MAX_GAINS:,} steps.")
    if (largest := max(_counts(cells, problem) or [0])) > most:
        reasons.append(f"{largest:,} cells along an axis are past the limit of {most:,}.")
    return reasons


def refinement(scheme: Scheme, cells: Any) -> Refinement:
    """The search for a grid, with the user's `cells`."""
    return Refinement(scheme, _counts(cells, scheme.problem))
