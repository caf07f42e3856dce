"""The law of one step, at given states."""

import numpy as np
import xarray as xr

from masterflow._averaging import JumpLaw, raw_moments, require_one_law, why_not_finite
from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._model.inputs import as_count
from masterflow._model.states import as_states
from masterflow._model.types import States
from masterflow._problem import Diagnostic, require_room
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._tasks import watched
from masterflow.analysis._points import at_points, problem_of


@watched
def jump_moments(model: Ensemble, *, points: States, order: int = 2) -> xr.Dataset:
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
    problem = problem_of(model, "jump_moments")
    order = as_count(order, "order", least=1)
    states = as_states(problem.layout, points, "points")
    tensors, error, found = raw_moments(problem, states, order)
    result = at_points(problem.layout, states)
    dims = ["component", "other_component", *(f"component_{k}" for k in range(3, order + 1))]
    for k, tensor in enumerate(tensors, 1):
        name = {1: "drift", 2: "diffusion"}.get(k, f"moment_{k}")
        result[name] = ("point", *dims[:k]), tensor, {"long_name": f"raw moment {k} of Q"}
        result.coords[dims[k - 1]] = problem.layout.labels
    return result.assign_attrs(
        record("jump_moments", problem.check() + found), quadrature_error=error
    )


@watched
def jump_probabilities(model: Ensemble, *, points: States) -> xr.Dataset:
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
    problem = problem_of(model, "jump_probabilities")
    states = as_states(problem.layout, points, "points")
    require_one_law(problem)
    if reasons := why_not_finite(problem.increment, "Q"):
        raise UnsupportedError(reasons, "Use jump_moments.")
    law = JumpLaw(problem.increment)
    chances = law.at(states)
    taken = np.intersect1d(np.arange(len(law.jumps)), chances.indices)
    taken = taken[np.lexsort(law.jumps[taken].T[::-1])]
    require_room(len(states) * len(taken), "Ask for fewer points.")
    found = [*problem.check(), *law.check()]
    if not np.isfinite(law.jumps[taken]).all():
        message = "Q is inf or NaN for some datum at one of these states."
        found.append(Diagnostic("not_finite", message))
    result = at_points(problem.layout, states)
    result["jumps"] = entry(("jump", "component"), law.jumps[taken], "value of Q")
    table = chances[:, taken].toarray()
    result["probability"] = entry(("point", "jump"), table, "probability of the jump")
    return result.assign_attrs(record("jump_probabilities", found), quadrature_error=law.error)
