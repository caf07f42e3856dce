"""A search for points at which a Lyapunov function fails."""

import functools
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._averaging import average
from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError
from masterflow._expression.graph import Program
from masterflow._expression.guards import enforced
from masterflow._expression.scalars import in_scalars
from masterflow._expression.taylor import nudged
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws
from masterflow._model.functions import UserFunction
from masterflow._model.labels import require_one_order
from masterflow._model.scipy_laws import as_distribution, is_distribution
from masterflow._model.states import as_states
from masterflow._model.types import Formula, PerPart
from masterflow._numerics.arrays import Floats
from masterflow._problem import BEYOND_A_CHAIN, Diagnostic, Feature, Problem
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._sources.random_map import RandomMap
from masterflow._tasks import watched
from masterflow.analysis._field import declared, relative_gains
from masterflow.analysis._points import at_points

_DRAWN, _ROUNDS, _KEPT = 256, 30, 8


def _drawn(problem: Problem, given: Any) -> Floats:
    """Seeded points. A scalar distribution is drawn for each component."""
    distribution, draws = as_distribution(given, "points"), Draws()
    size = int(np.prod(distribution.shape))
    if size not in (1, problem.size):
        raise ModelError(
            f"points has samples of shape {distribution.shape}; give a scalar distribution, or one "
            f"with the state's {problem.size} components."
        )
    copies = draws.repeated(problem.size // size, lambda: [distribution._draw(draws)])
    function = RandomMap.of(draws.graph([], copies))
    u = np.random.default_rng(0).random((len(function.sources), _DRAWN))
    sources = np.reshape(
        [x.quantile(row) for x, row in zip(function.sources, u, strict=True)], u.shape
    )
    return np.asarray(function.values(np.zeros((1, 0)), sources)[:, 0].T)


class _Candidate:
    """V and its drift."""

    def __init__(
        self, problem: Problem, function: Formula, points: Floats, is_discrete: bool
    ) -> None:
        traced = UserFunction(function, "The Lyapunov function").trace(problem.state)
        if traced.size != 1:
            raise ModelError(
                f"The Lyapunov function must return one number; got shape {traced.shape}."
            )
        self.problem = problem
        self.is_discrete = is_discrete
        program = in_scalars(Program.of(problem.state_nodes, enforced([traced.node])))
        self.function = average(RandomMap(program, ()), 1, points[:1])
        step = problem.summand
        if is_discrete:
            inputs, nodes = problem.increment.program.nodes()
            gains = problem.gains_at(0)
            state, q = inputs[: problem.size], [nodes[k] for k in problem.increment.program.outputs]
            new = problem.stepped(state, gains, q)
            change = program.inline(new)[0] - program.inline(state)[0]
            step = RandomMap(Program.of(inputs, [change]), problem.increment.sources)
        self.average = average(step, 1, points[:1])
        self.average.refine(points)

    @np.errstate(all="ignore")
    def __call__(self, points: Floats) -> Floats:
        """V, its drift, and how near they are to failing, on a scale that is 0 at failure."""
        value, drift = self.function.mean(points)[:, 0], self.average.mean(points)
        gradient = self.function.jacobian(points)[:, 0]
        if (
            is_kink := np.isnan(gradient).any(axis=1)
        ).any():  # V falls or not as the flow leaves it
            ahead = (
                self.problem.projected(drift, points) * relative_gains(self.problem)
                if not self.is_discrete
                else 0 * points
            )
            ahead *= 1e-9 * (abs(points).max(axis=1) / (abs(ahead).max(axis=1) + 1e-300))[:, None]
            gradient[is_kink] = self.function.jacobian(nudged(points + ahead)[is_kink])[:, 0]
        size: Any = functools.partial(np.linalg.norm, axis=1)
        if self.is_discrete:
            drift, scale = drift[:, 0], abs(value)
        else:
            velocity = self.problem.projected(drift, points) * relative_gains(self.problem)
            drift, scale = (gradient * velocity).sum(axis=1), size(gradient) * size(velocity)
        danger = np.maximum(
            -value / (size(gradient) * size(points) + abs(value) + 1e-300), drift / (scale + 1e-300)
        )
        return np.array(
            [value, drift, np.where(points.any(axis=1), np.nan_to_num(danger, nan=np.inf), -np.inf)]
        )


def _search(candidate: _Candidate, points: Floats, danger: Floats) -> Floats:
    """Climb from the worst points, no nearer the origin than they came, and within their box."""
    rng, spread = np.random.default_rng(0), points.std(axis=0) / 2
    low, high, least = points.min(axis=0), points.max(axis=0), np.linalg.norm(points, axis=1).min()
    for _ in range(_ROUNDS):
        kept = np.argsort(-danger)[:_KEPT]
        offsets = spread * rng.normal(size=(8 * len(kept), len(spread)))
        tried = points[kept].repeat(8, axis=0) + offsets
        tried, spread = np.clip(tried, low, high), 0.8 * spread
        tried = np.vstack([points[kept], tried[np.linalg.norm(tried, axis=1) >= least]])
        points, danger = tried, candidate(tried)[2]
    return np.asarray(points[danger.argmax()])


@watched
def lyapunov_check(
    model: Ensemble,
    function: Formula,
    *,
    points: PerPart[ArrayLike | Distribution],
    discrete: bool = False,
) -> xr.Dataset:
    """Look for a state, other than the origin, where ``V > 0`` and ``drift < 0`` do not both hold.

    Finding none proves nothing.

    Parameters
    ----------
    model
        Often a model's `Ensemble.at_infinity`. Dependent data are averaged over their stationary
        law.
    function
        V, a function of one member's parts, taken by name.
    points
        States; or a distribution, from which 256 are drawn. A local search among those follows,
        and the worst point that it finds is added as the last.
    discrete
        The drift is ``grad V . E Q`` or, if this is set, the expected change of V over one real
        step at the first gain.

    Returns
    -------
    xarray.Dataset
        ``value(point)`` and ``drift(point)`` at each ``location``; ``holds``;
        ``worst_point(component)``; and the attribute ``verdict``.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> mf.analysis.lyapunov_check(model, lambda w: w**2, points=mf.Normal()).verdict
    'no violation found'
    """
    problem = declared(model, "lyapunov_check", (Feature.SPLITTING_DATA, *BEYOND_A_CHAIN))
    is_drawn = is_distribution(points)
    require_one_order([("points", getattr(points, "_axes", ())), *problem.layout.others])
    states = _drawn(problem, points) if is_drawn else as_states(problem.layout, points, "points")
    candidate = _Candidate(problem, function, states, bool(discrete))
    if is_drawn:
        states = np.clip(states, problem.low, problem.high)
        states = np.vstack([states, _search(candidate, states, candidate(states)[2])])
    value, drift, danger = candidate(states)
    holds = bool((((value > 0) & (drift < 0)) | ~states.any(axis=1)).all())
    found = [*problem.check(), *candidate.average.check("the drift")]
    if np.isposinf(danger).any():
        message = "V or its drift is not a number at some points, which count as violations."
        found.append(Diagnostic("not_finite", message))
    result = at_points(problem.layout, states)
    result["value"] = "point", value, {"long_name": "Lyapunov function"}
    result["drift"] = "point", drift, {"long_name": "drift of the Lyapunov function"}
    result["holds"] = (), holds, {"long_name": "whether no violation was found"}
    result["worst_point"] = entry(
        ["component"], states[danger.argmax()], "state nearest to failing"
    )
    verdict = "no violation found" if holds else "violated"
    return result.assign_attrs(
        record("lyapunov_check", found), verdict=verdict, quadrature_error=candidate.average.error
    )
