"""Simulation."""

import os
from concurrent.futures import Executor
from typing import cast

import attrs
import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._errors import ModelError, PerformanceWarning, warn
from masterflow._model.inputs import as_count, as_optional_count, as_seed
from masterflow._model.values import packed
from masterflow._problem import (
    MAX_RECORDED,
    Diagnostic,
    Extent,
    Feature,
    Law,
    Problem,
    Propagator,
    Request,
)
from masterflow._problem.costs import ADDITION, PYTHON_CALL, last_step, slowest_gain, step_cost
from masterflow._problem.problem import MAX_FOLLOWED
from masterflow._propagators.monte_carlo.passage import first_passage
from masterflow._propagators.monte_carlo.simulator import Simulator
from masterflow._propagators.monte_carlo.stationary import stationary
from masterflow._propagators.monte_carlo.transient import evolve
from masterflow._propagators.monte_carlo.workers import Workers
from masterflow._tasks import as_executor, is_in_task

MAX_MEMBERS = 10**9
_SCOUTS, _SCOUTED_STEPS = 1024, 64  # the run from which the range of automatic bins is read
_LEVELS = (0, 0.025, 0.975, 1)  # the quantiles of that run
# Without the cause, which quotes the user's source, and so differs on a worker.
_UNCOMPILED = Diagnostic("uncompiled", "The rule or an observable ran uncompiled.", is_quiet=True)


def _looking(request: Request) -> float:
    """The seconds spent on observing one member. `stationary` does that in NumPy, many times."""
    once = work_of(request.graph) + 5 * (len(request.kept) + request.crossed**2)
    calls = PYTHON_CALL * len(request.graph.calls)
    if request.verb == "stationary":
        return 400 * ADDITION * (10 * once + 100 * request.graph.sizes[0] + calls)
    return request.rows * ADDITION * (once + calls)


class Sampling(Propagator):
    """A method with a seed, which shares its work among threads or an executor."""

    seed: int | np.random.Generator | None
    threads: int | None
    executor: Executor | None
    progress: bool | None

    _samples = _narrows = True

    def __attrs_post_init__(self) -> None:
        self._convert(as_seed, "seed")
        self._convert(as_optional_count, "threads", least=1)
        self._convert(as_executor, "executor")

    def __getstate__(self) -> bytes:
        return packed({name: x for name, x in vars(self).items() if name != "executor"})

    def __setstate__(self, state: bytes) -> None:
        super().__setstate__(state)
        vars(self)["executor"] = None

    def _entropy(self) -> int:
        """The seed, or a fresh one."""
        return cast("int", np.random.SeedSequence(as_seed(self.seed, "seed")).entropy)

    def _check_speed(self, simulator: Simulator) -> list[Diagnostic]:
        """It warns now, since that is of no use after the wait."""
        if (cause := simulator.why_slow()) and not simulator.request.wants_extent:
            warn(f"{cause} [{type(self).__name__}: uncompiled]", PerformanceWarning)
        return [_UNCOMPILED] * bool(cause)

    def _workers(self, simulator: Simulator, result_bytes: int) -> Workers:
        # Python functions gain nothing from threads, and need not be safe in them.
        threads = self.threads or (1 if is_in_task() else os.cpu_count() or 1)
        threads = 1 if simulator.calls_python else threads
        executor = None if is_in_task() else self.executor  # a task must not wait for its own pool
        return Workers(threads, executor, self.progress, result_bytes, type(self).__name__)


@attrs.frozen(slots=False, repr=False, kw_only=True)
class MonteCarlo(Sampling):
    """Simulate independent members of the ensemble. It treats every model.

    Each member has its own random stream, so on one machine the result depends on the seed alone.

    Parameters
    ----------
    members
        The number of independent runs.
    seed
        A whole number, or a NumPy Generator from which one is drawn now. By default a fresh one is
        drawn for each run. It is recorded in the result's ``runs`` attribute.
    paths
        The number of members whose own values are kept, as ``q_paths``.
    burn_in
        The steps that `Ensemble.stationary` discards. By default a pilot run chooses them. Either
        way they are checked.
    threads
        By default, one for each processor, or just one inside a task of a `sweep`.
    executor
        Runs the blocks of members instead of the threads: a `concurrent.futures.Executor`, such as
        Dask's ``client.get_executor()``. It is not stored in a result or a pickle.
    progress
        Whether to show a progress bar. By default it appears after two seconds.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> law = model.stationary(mf.MonteCarlo(seed=0))
    >>> round(law.w_variance.item(), 2)  # 1/19
    0.05
    """

    members: int = 1000
    seed: int | np.random.Generator | None = None
    paths: int = 0
    burn_in: int | None = None
    threads: int | None = None
    executor: Executor | None = attrs.field(default=None, eq=False, repr=False)
    progress: bool | None = None

    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    features = frozenset(Feature)

    def __attrs_post_init__(self) -> None:
        self._convert(as_count, "members", least=1)
        self._convert(as_count, "paths")
        self._convert(as_optional_count, "burn_in")
        super().__attrs_post_init__()
        if self.paths > self.members:
            raise ModelError(f"paths must not exceed members ({self.members}); got {self.paths}.")

    def _reasons_to_refuse(self, problem: Problem, request: Request) -> list[str]:
        reasons = []
        if request.verb == "first_passage" and request.steps is None:
            reasons.append("MonteCarlo needs `steps` for first_passage: the longest that it waits.")
        if None in problem.rates and request.steps is not None and request.steps[-1] > MAX_FOLLOWED:
            reasons.append(f"A varying gain is followed for at most {MAX_FOLLOWED:,} steps.")
        if self.members > MAX_MEMBERS:
            reasons.append(f"{self.members:,} members are past the limit of {MAX_MEMBERS:,}.")
        if (size := request.rows * len(request.kept) * self.paths) > MAX_RECORDED:
            reasons.append(
                f"The paths would hold {size:,} numbers, past the limit of {MAX_RECORDED:,}. Keep "
                "fewer paths, or give a sparser sequence of steps."
            )
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        slowest = slowest_gain(problem)
        steps = 100 / slowest + 300 if request.verb == "stationary" else last_step(request) + 10
        return float(self.members * (steps * step_cost(problem) + _looking(request)))

    def _yield(self, request: Request) -> float:
        return 20.0 if request.verb == "stationary" else 1.0

    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.wants_extent:  # members are binned as they go, so the edges must come first
            with np.errstate(all="ignore"):
                return self._scout(problem, request)
        return self._simulate(problem, request)

    def _simulate(self, problem: Problem, request: Request) -> Law:
        simulator = Simulator(problem, request, seed := self._entropy(), self.members)
        slow = self._check_speed(simulator)
        numbers = request.rows * (2 * len(request.kept) + request.slots + request.crossed**2)
        with self._workers(simulator, 8 * numbers) as workers:
            if request.verb == "stationary":
                law = stationary(simulator, workers, self.members, self.paths, self.burn_in)
            else:
                verb = evolve if request.verb == "evolve" else first_passage
                law = verb(simulator, workers, self.members, self.paths)
        steps = np.nan_to_num(law.passage.mean) if law.passage else workers.done / self.members
        work = (
            steps * ADDITION * simulator.cost + _looking(request) if request.verb != "evolve" else 0
        )
        law = attrs.evolve(law, work=float(self.members * work))
        return law.noting(*slow, seed=seed, compiled=simulator.is_compiled)

    def _scout(self, problem: Problem, request: Request) -> Law:
        """The range of a small run, widened, but not so far that a heavy tail takes all cells."""
        if request.steps is not None:
            rows = np.geomspace(1, request.rows, _SCOUTED_STEPS).round().astype(int) - 1
            request = attrs.evolve(request, steps=request.steps[np.unique(rows)])
        count = min(max(self.members, 128), _SCOUTS)
        scout = attrs.evolve(self, members=count, paths=count, seed=self.seed or 0)
        law = scout._simulate(problem, attrs.evolve(request, covariance=False))
        assert law.paths is not None
        is_finite = np.isfinite(law.paths)
        values = np.where(is_finite, law.paths, np.nan)
        is_known = np.asarray(is_finite.any(axis=1))
        quantiles = np.nanquantile(np.where(is_known[:, None], values, 0), _LEVELS, axis=1)
        least, low, high, most = np.where(is_known, quantiles, np.nan)
        margin, reach = 0.15 * (most - least), np.where(high > low, 0.75 * (high - low), np.inf)
        low, high = np.maximum(least - margin, low - reach), np.minimum(most + margin, high + reach)
        ends = np.full((2, request.quantities.size), np.nan)
        ends[:, request.kept] = np.fmin.reduce(low), np.fmax.reduce(high)
        return attrs.evolve(law, extent=Extent(*ends))
