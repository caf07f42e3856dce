"""What a user's propagator answers, and the law that follows from it."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError, warn
from masterflow._model.values import as_weights, brief
from masterflow._problem.law import Law
from masterflow._problem.point_masses import PointMasses, joined
from masterflow._problem.recursion import as_states
from masterflow._problem.request import Request


@attrs.frozen(eq=False)
class Points:
    """A law that sits on finitely many states: particles, nodes of a grid, or a single point.

    The library takes moments, observables and bins from it.

    Parameters
    ----------
    states
        An array of shape (point, component).
    probabilities
        One for each point, which sum to 1. By default they are equal.

    Examples
    --------
    >>> mf.extend.Points([[-1.0], [1.0]], probabilities=[0.25, 0.75]).probabilities
    [0.25, 0.75]
    """

    states: Any
    probabilities: Any = attrs.field(default=None, kw_only=True)


def _read(points: Any, request: Request, name: str) -> Law:
    """A law of one row."""
    if not isinstance(points, Points):
        raise ModelError(f"{name} must answer with masterflow.extend.Points; got {brief(points)}.")
    states = as_states(points.states, request.observables.inputs)
    weights = np.full(len(states), 1 / len(states))
    if points.probabilities is not None:
        weights = as_weights(points.probabilities, "probabilities", len(states), normalised=True)
    states, weights = states[weights > 0], weights[weights > 0]
    law = PointMasses(request, states.T).law(weights[None])
    diverged = weights @ ~np.isfinite(states).all(axis=1)
    unknown = np.nan if diverged else 0.0
    return attrs.evolve(
        law,
        mean=law.mean + unknown,
        variance=law.variance + unknown,
        diverged=np.array([diverged]),
        covariance=None if law.covariance is None else law.covariance + unknown,
        extent=None,  # the moments place automatic bins, however few the points
    )


def law_of(answers: Iterable[Any], request: Request, name: str) -> Law:
    """The law from a propagator's `Points`, one for each row of the request."""
    rows = [_read(x, request, name) for x in itertools.islice(answers, request.rows + 1)]
    if len(rows) != request.rows:
        count = len(rows) if len(rows) < request.rows else "more"
        raise ModelError(f"{name} must yield Points for each of {request.rows} steps; got {count}.")
    law = joined(rows)
    if (share := law.diverged.max()) > 0:
        warn(f"{100 * share:.3g}% of {name}'s law is at inf or NaN. The moments are then NaN.")
    return law
