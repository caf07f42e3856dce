"""A search for points at which a Lyapunov function fails."""

import functools
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._averaging import average
from masterflow._dynamics.mean_field import TINY
from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError
from masterflow._expression.dtypes import is_complex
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
from masterflow._model.trees import wholes
from masterflow._model.types import Formula, PerPart
from masterflow._numerics.arrays import Floats
from masterflow._problem import BEYOND_A_CHAIN, Diagnostic, Feature, Problem
from masterflow._results.dataset import entry
from masterflow._results.record import record
from masterflow._sources.random_map import RandomMap
from masterflow._tasks import watched
from masterflow.analysis._field import declared, relative_gains
from masterflow.analysis._points import at_points

# All of these were found by trial.
_DRAWN = 256  # points
_ROUNDS = 30  # of the search
_KEPT = 8  # the worst points of a round, each with as many neighbours
_SHRINK = 0.8  # of the distance to those neighbours, in each round
_AHEAD = 1e-9  # how far along the flow the slope at a kink is taken, as a share of the state


def _drawn(problem: Problem, given: Any) -> Floats:
    """Seeded points. A scalar distribution is drawn for each component."""
    distribution = as_distribution(given, "points")
    if is_complex(distribution._draw(Draws())):
        raise ModelError(
            f"points must be a real distribution, for both halves; got {distribution!r}."
        )
    size = int(np.prod(distribution.shape))
    if size not in (1, problem.size):
        raise ModelError(
            f"points has samples of shape {distribution.shape}; give a scalar distribution, or one "
            f"with the state's {problem.size} components."
        )
    draws = Draws()
    copies = draws.repeated(problem.size // size, lambda: [distribution._draw(draws)])
    function = RandomMap.of(draws.graph([], copies))
    rng = np.random.default_rng(0)
    sources = np.reshape([x.quantile(rng.random(_DRAWN)) for x in function.sources], (-1, _DRAWN))
    return np.asarray(function.values(np.zeros((1, 0)), sources)[:, 0].T)


class _Candidate:
    """A Lyapunov function V, with its drift."""

    def __init__(
        self, problem: Problem, function: Formula, points: Floats, is_discrete: bool
    ) -> None:
        traced = UserFunction(function, "The Lyapunov function").trace_real(wholes(problem.state))
        if traced.size != 1:
            raise ModelError(
                f"The Lyapunov function must return one number; got shape {traced.shape}."
            )
        self.problem = problem
        self.is_discrete = is_discrete
        program = in_scalars(Program.of(problem.state_nodes, enforced([traced.node])))
        self.function = average(RandomMap(program, ()), 1, points[:1])
        change = _change_in_a_step(problem, program) if is_discrete else problem.summand
        self.average = average(change, 1, points[:1])
        self.average.refine(points)

    def _gradient(self, points: Floats, velocity: Floats) -> Floats:
        """That of V. At a kink, it is taken on the side to which the flow leaves."""
        gradient = self.function.jacobian(points)[:, 0]
        is_kink = np.isnan(gradient).any(axis=1)
        if is_kink.any():
            time = _AHEAD * abs(points).max(axis=1) / (abs(velocity).max(axis=1) + TINY)
            ahead = nudged(points + time[:, None] * velocity)
            gradient[is_kink] = self.function.jacobian(ahead[is_kink])[:, 0]
        return gradient

    @np.errstate(all="ignore")
    def __call__(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """V, its drift, and their danger: a number without units, which passes 0 as one fails."""
        norm: Any = functools.partial(np.linalg.norm, axis=1)
        value = self.function.mean(points)[:, 0]
        mean = self.average.mean(points)
        if self.is_discrete:
            gradient = self._gradient(points, 0 * points)
            drift = mean[:, 0]
            scale = abs(value)
        else:
            velocity = self.problem.projected(mean, points) * relative_gains(self.problem)
            gradient = self._gradient(points, velocity)
            drift = np.vecdot(gradient, velocity)
            scale = norm(gradient) * norm(velocity)
        size = norm(gradient) * norm(points) + abs(value)
        danger = np.maximum(-value / (size + TINY), drift / (scale + TINY))
        is_origin = ~points.any(axis=1)
        return value, drift, np.where(is_origin, -np.inf, np.nan_to_num(danger, nan=np.inf))


def _change_in_a_step(problem: Problem, function: Program) -> RandomMap:
    """``V(clip(s + gain Q)) - V(s)``, as a function of the state and the sources."""
    increment = problem.increment
    inputs = increment.program.new_inputs()
    state = inputs[: problem.size]
    new = problem.stepped(state, problem.gains_at(0), increment.program.inline(inputs))
    change = function.inline(new)[0] - function.inline(state)[0]
    return RandomMap(Program.of(inputs, [change]), increment.sources)


def _worst_point(candidate: _Candidate, points: Floats) -> Floats:
    """Climb from the worst points, no nearer the origin than they came, and within their box."""
    rng = np.random.default_rng(0)
    spread = points.std(axis=0) / 2
    box = points.min(axis=0), points.max(axis=0)
    nearest = np.linalg.norm(points, axis=1).min()
    for _ in range(_ROUNDS):
        kept = points[np.argsort(-candidate(points)[2])[:_KEPT]]
        tried = np.clip(rng.normal(kept.repeat(_KEPT, axis=0), spread), *box)
        points = np.vstack([kept, tried[np.linalg.norm(tried, axis=1) >= nearest]])
        spread *= _SHRINK
    return np.asarray(points[candidate(points)[2].argmax()])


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
    refused = Feature.SPLITTING_DATA, Feature.PERIODIC, *BEYOND_A_CHAIN
    problem = declared(model, "lyapunov_check", refused)
    is_drawn = is_distribution(points)
    require_one_order([("points", getattr(points, "_axes", ())), *problem.layout.others])
    states = _drawn(problem, points) if is_drawn else as_states(problem.layout, points, "points")
    candidate = _Candidate(problem, function, states, bool(discrete))
    if is_drawn:
        states = np.clip(states, problem.low, problem.high)
        states = np.vstack([states, _worst_point(candidate, states)])
    value, drift, danger = candidate(states)
    holds = bool((((value > 0) & (drift < 0)) | ~states.any(axis=1)).all())
    found = [*problem.check(), *candidate.average.check("the drift")]
    if np.isposinf(danger).any():
        message = "V or its drift is not a number at some points, which count as violations."
        found.append(Diagnostic("not_finite", message))
    result = at_points(problem.layout, states)
    result["value"] = entry(["point"], value, "Lyapunov function")
    result["drift"] = entry(["point"], drift, "drift of the Lyapunov function")
    result["holds"] = entry((), holds, "whether no violation was found")
    result["worst_point"] = entry(
        ["component"], states[danger.argmax()], "state nearest to failing"
    )
    verdict = "no violation found" if holds else "violated"
    return result.assign_attrs(
        record("lyapunov_check", found), verdict=verdict, quadrature_error=candidate.average.error
    )
