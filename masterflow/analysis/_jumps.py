"""The law of one step, at given states."""

from typing import Any

import numpy as np
import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError, warn
from masterflow._model.values import as_count, brief
from masterflow._numerics import polynomials as poly
from masterflow._problem.features import Feature, features
from masterflow._problem.jump_law import JumpLaw, why_not_finite
from masterflow._problem.jump_moments import JumpMoments
from masterflow._problem.problem import Problem
from masterflow._results.questions import require_room
from masterflow.analysis._points import as_points, at_points, problem_of

_MOST_DIMENSIONS = 30


def _require_one_law(problem: Problem) -> None:
    if Feature.SPLITTING_DATA in features(problem):
        raise UnsupportedError(
            f"There is no single law of a step with {Feature.SPLITTING_DATA.value}.",
            "Start the chain in one class.",
        )


def jump_moments(model: Ensemble, *, points: Any, order: int = 2) -> xr.Dataset:
    """The raw moments of Q over the data, ``E Q``, ``E Q Q'``, ..., without the gain.

    Dependent data are averaged over their stationary law, one step at a time.

    Parameters
    ----------
    model
        Its gain, start and projection play no part.
    points
        A state, or states stacked along a first axis; with several parts, ``{part: those}``.
    order
        The highest moment.

    Returns
    -------
    xarray.Dataset
        ``drift(point, component)``, ``diffusion(point, component, other_component)`` and, from
        order 3 on, ``moment_3``, ... with the further dimensions ``component_3``, ... The attribute
        ``quadrature_error`` estimates their relative error.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.05), initial=0.0)
    >>> mf.analysis.jump_moments(model, points=[0, 1]).diffusion.values.ravel().round(9)
    array([ 4., 52.])
    """
    problem, order = problem_of(model), as_count(order, "order", least=1)
    states, d = as_points(problem.layout, points), problem.size
    if order > _MOST_DIMENSIONS:
        raise UnsupportedError(f"Order {order} is past the limit of {_MOST_DIMENSIONS}.")
    require_room(len(states) * d**order, "Ask for fewer points, or a lower order.")
    _require_one_law(problem)
    jumps = JumpMoments(problem.summand, [0] * order, states[:1], batch=problem.batch)
    jumps.average.refine(states)
    result = at_points(problem.layout, states)
    dims = ["component", "other_component", *(f"component_{k}" for k in range(3, order + 1))]
    for k, scaled in enumerate(jumps.at(states), 1):
        moments = scaled[..., 0] * poly.factorials(d, k)
        tensor = moments[:, poly.rank(d, np.moveaxis(np.indices([d] * k), 0, -1))]
        name = {1: "drift", 2: "diffusion"}.get(k, f"moment_{k}")
        result[name] = ("point", *dims[:k]), tensor, {"long_name": f"raw moment {k} of Q"}
        result.coords[dims[k - 1]] = problem.layout.labels
    if (broken := ~np.isfinite(moments).all(axis=1)).any():
        warn(f"Q is inf or NaN for some datum at the state {brief(states[broken][0])}.")
    return result.assign_attrs(quadrature_error=jumps.average.report("the powers of Q"))


def jump_probabilities(model: Ensemble, *, points: Any) -> xr.Dataset:
    """The values q_i that Q takes, and their probabilities f_i(w) (Leen 1998, section 3).

    Dependent data are averaged over their stationary law, one step at a time.

    Parameters
    ----------
    model
        Its Q must take finitely many values at each state. Its gain, start and projection play no
        part.
    points
        A state, or states stacked along a first axis; with several parts, ``{part: those}``.

    Returns
    -------
    xarray.Dataset
        ``jumps(jump, component)``, in increasing order, and ``probability(point, jump)``. The
        attribute ``quadrature_error`` estimates the relative error of the probabilities.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms.signed(), data, mf.Constant(0.05), initial=0.0)
    >>> law = mf.analysis.jump_probabilities(model, points=1.0)
    >>> law.jumps.values.ravel(), law.probability.values.round(9)
    (array([-1.,  1.]), array([[0.75, 0.25]]))
    """
    problem = problem_of(model)
    states = as_points(problem.layout, points)
    _require_one_law(problem)
    if reasons := why_not_finite(problem.increment, "Q"):
        raise UnsupportedError(reasons, "Use jump_moments.")
    law = JumpLaw(problem.increment)
    chances = law.at(states)
    order = np.intersect1d(np.arange(len(law.jumps)), chances.indices)
    order = order[np.lexsort(law.jumps[order].T[::-1])]
    require_room(len(states) * len(order), "Ask for fewer points.")
    if not np.isfinite(law.jumps[order]).all():
        warn("Q is inf or NaN for some datum at one of these states.")
    result = at_points(problem.layout, states)
    result["jumps"] = ("jump", "component"), law.jumps[order], {"long_name": "value of Q"}
    result["probability"] = (
        ("point", "jump"),
        chances[:, order].toarray(),
        {"long_name": "probability of the jump"},
    )
    return result.assign_attrs(quadrature_error=law.report())
