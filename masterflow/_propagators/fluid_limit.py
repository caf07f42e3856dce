"""The mean ODE."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import average_cost
from masterflow._dynamics.flow import MOST_DENSE, SOLVER_SHARE, BlowUp, flow
from masterflow._dynamics.linearisation import start_moments
from masterflow._dynamics.mean_field import MeanField, start_point
from masterflow._dynamics.roots import rest
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expansion.about_flow import with_ignored_noise
from masterflow._expansion.data_observables import with_data_observables
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Program
from masterflow._model.inputs import as_flag, as_real
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import along
from masterflow._problem import (
    ROUGH,
    Average,
    Diagnostic,
    Feature,
    Histogram,
    Law,
    Problem,
    Propagator,
    Request,
    Uncertainty,
    features,
)
from masterflow._reductions.momentum import at_zero_velocity, overdamped, with_velocity
from masterflow._sources import RandomGraph
from masterflow._sources.lags import FOR_EVER

MAX_TABULATED = 50_000_000  # steps times components, where every step has to be known: 400 MB
_FINEST_RTOL = 1e-13  # SciPy warns below 100 ulps

# These were found by trial.
MAX_SOLVER_STEPS = 200_000
_MOST_STAGES = 1_000  # fresh starts of the solver, for a gain that varies
_ROUGH_RTOL = 1e-5  # of the path along which the ignored noise is estimated
_GLOBAL_ERROR = 10  # of a whole path, over the tolerance of one step of the solver


@attrs.frozen(slots=False, repr=False, kw_only=True)
class FluidLimit(Propagator):
    """The limit of small gain: the ODE ``ds/dt = E Q(s, x)``, where t is the summed gain.

    Every variance is 0. Dependent data are averaged over their stationary law, and a `Box` holds
    the flow on its walls. Momentum divides E Q by ``1 - decay``. The ODE does not know the size of
    a step, so it can be stable where the algorithm is not.

    Parameters
    ----------
    rtol, atol
        The relative and absolute tolerances of the solver, which handles stiff flows too.
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(mean=1))
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> run = model.evolve(mf.FluidLimit(), steps=[10])
    >>> round(run.w_mean.item(), 6)  # 1 - exp(-1)
    0.632121
    """

    rtol: float = 1e-8
    atol: float = 1e-10
    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary"})
    _gives = frozenset()
    features = frozenset(Feature).difference(ROUGH, {Feature.FAST_PART, Feature.RANDOM_START})

    def __attrs_post_init__(self) -> None:
        self._convert(as_real, "rtol", "atol", positive=True)
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        problem = overdamped(problem)
        reasons = super()._refusals(problem, request.without_data)
        is_steered = not reasons and Feature.CONTROLLED_DATA in features(problem)
        if is_steered and (True, True) in problem.summand.tests:
            reasons.append(
                "Beside a ControlledChain, a rule that jumps with the state is averaged over fixed "
                "samples. Its mean is then a staircase, which the ODE cannot follow."
            )
        # Where parts hold the gains that vary, only those are tabulated.
        size = request.last_step * (1 if problem.carried else problem.size)
        if size > MAX_TABULATED and (problem.averages or _has_several_clocks(problem)):
            reasons.append(
                f"With averages or several varying gains, FluidLimit follows every step: "
                f"{size:,} numbers here, past the limit of {MAX_TABULATED:,}."
            )
        if request.verb == "stationary" and problem.size > MOST_DENSE:
            reasons.append(
                f"FluidLimit finds a fixed point of at most {MOST_DENSE:,} components; got "
                f"{problem.size:,}. Its evolve takes any number."
            )
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        return 0.2 + 500 * average_cost(problem, 1)

    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.fields:
            return with_data_observables(self._solve, problem, request, is_spread=False)
        spread = start_moments(problem)[1] if problem.start_graph.needed else None
        problem = from_its_mean(problem)
        start = start_point(problem)
        whole = field = MeanField(problem, start)
        if problem.momentum:
            slow = overdamped(problem)
            field = MeanField(slow, start_point(slow))
        rtol = max(self.rtol, _FINEST_RTOL)

        if request.steps is None:
            slow = field.problem
            point = rest(field, start_point(slow), slow.gains_at(0), rtol, self.atol)
            states = _with_velocity(whole, point[None], np.array([FOR_EVER]))
        else:
            states = _path(whole, field, rtol, self.atol, request.steps)
            if field.refine(states[:, ~problem.is_velocity]):
                states = _path(whole, field, rtol, self.atol, request.steps)
            rtol = max(rtol, SOLVER_SHARE * problem.tolerance)  # the most that `flow` has used

        law = _without_spread(states, request)
        caveats = field.average.check("Q over the data")
        law = law.noting(
            *caveats, *_check_blow_up(law, request), quadrature_error=field.average.error
        )
        rough = functools.partial(_path, whole, field.rough, max(self.rtol, _ROUGH_RTOL), self.atol)
        law = with_ignored_noise(law, whole, request, rough, spread)
        # The solver is not off by more than it has moved.
        moved = abs(law.mean - request.measure(start[:, None]).T)
        error = np.minimum(_GLOBAL_ERROR * (rtol * abs(law.mean) + self.atol), moved)
        return law.uncertain_by(Uncertainty(error, 0 * error)) if law.uncertainty else law


def _without_spread(states: Floats, request: Request) -> Law:
    """The law of members that are all at these states, which are NaN after a blow-up."""
    values = request.measure(states[:, :, None])
    rows, size = states.shape
    return Law(
        mean=values[..., 0],
        variance=np.zeros(values.shape[:2]),
        diverged=np.isnan(states).any(axis=1).astype(float),
        covariance=np.zeros((rows, size, size)) if request.covariance else None,
        ignores_noise=True,
        sees_one_well=True,
        histogram=lambda binned: Histogram(binned.histogram(values).astype(float)),
    ).masked()


def _check_blow_up(law: Law, request: Request) -> Iterator[Diagnostic]:
    if request.steps is not None and law.diverged.any():
        yield Diagnostic(
            "diverged",
            "The mean ODE blows up, or leaves the domain of the rule, by step "
            f"{request.steps[law.diverged.argmax()]}. From there on `diverged` is 1 and the means "
            "are NaN.",
        )


def from_its_mean(problem: Problem) -> Problem:
    """With the mean of its start. The spread about that counts as noise that the ODE ignores."""
    if not problem.start_graph.needed:
        return problem
    parts = problem.layout.split(start_moments(problem)[0]).values()
    return attrs.evolve(problem, start_graph=RandomGraph(Program.of([], map(constant, parts)), ()))


def _has_several_clocks(problem: Problem) -> bool:
    declared = problem.schedules[: len(problem.rates)]
    return None in problem.rates and any(schedule != declared[0] for schedule in declared)


def _clock(problem: Problem, steps: Integers) -> tuple[Floats, Callable[[float], Floats]]:
    """A time for each step, and the speed of each component in that time. Averages stand still."""
    declared = len(problem.rates)
    owners = problem.layout.owners
    speeds = np.zeros(len(problem.schedules))
    if None not in problem.rates:
        speeds[:declared] = problem.rates
        fastest = speeds.max() or 1.0
        return steps * fastest, lambda _: speeds[owners] / fastest
    if not _has_several_clocks(problem):
        speeds[:declared] = 1.0
        return problem.ode_time(steps), lambda _: speeds[owners]
    # Each part has its own summed gain. A monotone cubic through them keeps all exact at the steps.
    sums = np.vstack([speeds, *(piece for _, piece in problem.clocks(steps[-1]))])
    sums[:, declared:] = 0.0
    total = sums.sum(axis=1)
    knots, rows = np.unique(total, return_index=True)
    if len(knots) < 2:
        return total[steps], lambda _: speeds[owners]
    clocks = scipy.interpolate.PchipInterpolator(knots, sums[rows])
    return total[steps], lambda time: clocks(time, 1)[owners]


def _with_velocity(field: MeanField, slow: Floats, steps: Integers) -> Floats:
    """Whole states, from those of the overdamped problem."""
    problem = field.problem
    if not problem.momentum:
        return slow
    states = at_zero_velocity(problem, slow)
    alive = np.isfinite(slow).all(axis=1)
    pushes = np.full(states.shape, np.nan)
    if alive.any():
        pushes[alive] = along(states[alive], field.average.mean)
    return with_velocity(problem, states, pushes, start_point(problem), steps)


def _with_carried_gains(
    field: MeanField, last_step: int, rtol: float, atol: float
) -> Iterator[tuple[float, Any]]:
    """The flow, in units of the constant gain, where other parts hold gains that vary.

    It starts afresh whenever one has changed much, or the solver might step over a pulse. With
    each solver comes the time at which it began.
    """
    problem = field.problem
    ends = problem.turns(last_step)
    if len(ends) > _MOST_STAGES:
        raise UnsupportedError("The gain changes too often for an ODE.")
    every = np.arange(last_step + 1)
    middles = every + 0.5
    gains = [x.values(every) for x in problem.carried]
    moving = problem.size - len(gains)  # components; the gains come last
    speeds = np.append(np.ones(moving), np.zeros(len(gains)))
    rate = problem.gains_at(0)[0]
    state = start_point(problem)
    for first, last in itertools.pairwise(ends):

        def pinned(time: float, state: Floats, own: slice = slice(first, last)) -> Floats:
            step = own.start + time / rate
            return np.append(state[:moving], [np.interp(step, middles[own], x[own]) for x in gains])

        duration = rate * (last - first)
        for solver in flow(field, state, lambda _: speeds, duration, rtol, atol, pinned):
            yield rate * first, solver
        state = solver.y


def _solved(field: MeanField, steps: Integers, rtol: float, atol: float) -> Floats:
    """The flow at the steps, as (step, component); NaN after a blow-up."""
    problem = field.problem
    start = start_point(problem)
    if problem.carried:
        times = problem.gains_at(0)[0] * steps
        solvers = _with_carried_gains(field, steps[-1], rtol, atol)
    else:
        times, speeds = _clock(problem, steps)
        solvers = ((0.0, x) for x in flow(field, start, speeds, times[-1], rtol, atol))
    states = np.full((len(steps), problem.size), np.nan)
    done = np.searchsorted(times, 0.0, side="right")
    states[:done] = start
    with contextlib.suppress(BlowUp):
        for count, (began, solver) in enumerate(solvers if times[-1] else ()):
            if count > MAX_SOLVER_STEPS:
                raise ConvergenceError(
                    f"After {MAX_SOLVER_STEPS:,} steps the ODE solver has only reached time "
                    f"{solver.t:.6g} of {times[-1]:.6g}. The drift may be discontinuous. Loosen "
                    "rtol and atol."
                )
            reached = np.searchsorted(times, began + solver.t, side="right")
            if reached > done:
                between = solver.dense_output()(times[done:reached] - began)
                states[done:reached] = field.clip(between.T)
                done = reached
    for k, schedule in enumerate(problem.carried, -len(problem.carried)):
        states[:, k] = schedule.values(steps)
    return states


def _fill_average(states: Floats, problem: Problem, average: Average) -> None:
    """It is a sum over all steps, not a flow: its first gain is 1, however small the others."""
    slices = problem.layout.slices
    states[1:, slices[average.name]] = states[:-1, slices[average.part]]
    tail: Any = states[average.start + 1 :, slices[average.name]]
    decay = average.decay
    if decay is None:
        tail[:] = np.cumsum(tail, axis=0) / np.arange(1, len(tail) + 1)[:, None]
    elif len(tail):
        tail[:] = scipy.signal.lfilter([1 - decay], [1, -decay], tail, 0, decay * tail[:1])[0]


def _path(whole: MeanField, slow: MeanField, rtol: float, atol: float, steps: Integers) -> Floats:
    """Whole states at the steps: the flow of the overdamped field, its averages and velocity."""
    problem = slow.problem
    if not problem.averages:
        return _with_velocity(whole, _solved(slow, steps, rtol, atol), steps)
    states = _solved(slow, np.arange(steps[-1] + 1), rtol, atol)
    for average in problem.averages:
        _fill_average(states, problem, average)
    return _with_velocity(whole, states[steps], steps)
