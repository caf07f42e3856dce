"""What a user's propagator answers, and the law that follows from it."""

import itertools
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._grids.point_masses import PointMasses, joined
from masterflow._model.inputs import as_weights
from masterflow._model.values import invalid
from masterflow._numerics.arrays import read_only
from masterflow._problem import Diagnostic, Law, Problem, Propagator, Request
from masterflow.extend._recursion import Recursion, as_flat_states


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

    states: ArrayLike
    probabilities: ArrayLike | None = attrs.field(default=None, kw_only=True)


def _read(points: Any, request: Request, name: str) -> Law:
    """A law of one row."""
    if not isinstance(points, Points):
        raise invalid(name, "answer with masterflow.extend.Points", points)
    states = as_flat_states(points.states, request.state_size)
    weights = np.full(len(states), 1 / len(states))
    if points.probabilities is not None:
        weights = as_weights(points.probabilities, "probabilities", len(states), normalised=True)
    states = states[weights > 0]
    weights = weights[weights > 0]
    law = PointMasses(request, states.T).law(weights[None])
    diverged = weights @ ~np.isfinite(states).all(axis=1)
    # The moments place automatic bins, however few the points.
    return attrs.evolve(law, diverged=np.array([diverged]), extent=None).masked()


def solve_by_points(propagator: Propagator, problem: Problem, request: Request) -> Law:
    """The law from a user's propagator, which gives `Points` for each row of the request."""
    name = type(propagator).__name__
    recursion = Recursion(problem)
    steps = () if request.steps is None else (read_only(request.steps),)
    answers = getattr(propagator, request.verb)(recursion, *steps)
    if not steps or not np.iterable(answers):
        answers = [answers]
    rows = [_read(x, request, name) for x in itertools.islice(answers, request.rows + 1)]
    if len(rows) != request.rows:
        count = len(rows) if len(rows) < request.rows else "more"
        raise ModelError(f"{name} must yield Points for each of {request.rows} steps; got {count}.")
    law = joined(rows).noting(*recursion._diagnostics.values())
    share = law.diverged.max()
    if share > 0:
        message = f"{100 * share:.3g}% of {name}'s law is at inf or NaN. The moments are then NaN."
        return law.noting(Diagnostic("diverged", message))
    return law
