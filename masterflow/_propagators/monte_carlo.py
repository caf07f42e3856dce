"""Simulation."""

from concurrent.futures import Executor

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._model.inputs import as_count, as_optional_count
from masterflow._problem import MAX_RECORDED, Feature, Law, Problem, Request
from masterflow._problem.problem import MAX_FOLLOWED
from masterflow._simulation.extent import SCOUTS, scouted, with_extent
from masterflow._simulation.lagged import held
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import MAX_MEMBERS, Sample
from masterflow._simulation.sampling import Sampling, entropy, with_origin
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.sketch import MOST_POINTS
from masterflow._simulation.stationary import FEWEST_SEARCHERS, TimeAverages
from masterflow._simulation.transient import Transient

_FEWEST_SCOUTS = 128  # members that find the range of automatic bins; found by trial
_FEWEST_IN_A_BLOCK = 16  # members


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
        The steps that `Ensemble.stationary` discards. By default a small run chooses them. Either
        way they are checked.
    threads
        By default, one for each core that the process may use, up to ``OMP_NUM_THREADS``; or just
        one inside a task of a `sweep`.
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

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        reasons = []
        if request.verb == "first_passage" and request.steps is None:
            reasons.append("MonteCarlo needs `steps` for first_passage: the longest that it waits.")
        if None in problem.rates and request.steps is not None and request.steps[-1] > MAX_FOLLOWED:
            reasons.append(f"A varying gain is followed for at most {MAX_FOLLOWED:,} steps.")
        if self.members > MAX_MEMBERS:
            reasons.append(f"{self.members:,} members are past the limit of {MAX_MEMBERS:,}.")
        size = request.rows * len(request.kept) * self.paths
        if size > MAX_RECORDED:
            reasons.append(
                f"The paths would hold {size:,} numbers, past the limit of {MAX_RECORDED:,}. Keep "
                "fewer paths, or give a sparser sequence of steps."
            )
        size = request.rows * min(self.members, MOST_POINTS) if request.quantiles else 0
        size = size * len(request.kept) + _FEWEST_IN_A_BLOCK * held(request)
        if size > MAX_RECORDED:
            reasons.append(
                f"For these quantiles or lags a simulation would hold {size:,} numbers, past the "
                f"limit of {MAX_RECORDED:,}. Keep fewer parts, or ask for fewer steps or shorter "
                "lags."
            )
        return reasons

    def _solve(self, problem: Problem, request: Request) -> Law:
        if not request.wants_extent:
            return self._simulate(problem, request)
        count = min(max(self.members, _FEWEST_SCOUTS), SCOUTS)
        scout = attrs.evolve(self, members=count, paths=count, seed=self.seed or 0)
        return with_extent(scout._simulate(problem, scouted(request)), problem, request)

    def _sample(self, problem: Problem, request: Request) -> Sample:
        """As yet without members."""
        seed = entropy(self.seed)
        if request.verb == "evolve":
            return Transient(problem, request, seed, self.members, self.paths)
        simulator = Simulator(problem, request, seed, self.members)
        if request.verb == "stationary":
            return TimeAverages(simulator, max(self.members, FEWEST_SEARCHERS), self.paths)
        return Exits(simulator, request.last_step, self.paths)

    def _simulate(self, problem: Problem, request: Request) -> Law:
        sample = self._sample(problem, request)
        self._warn_if_slow(sample.simulator)
        numbers = request.rows * (2 * len(request.kept) + request.slots + request.crossed**2)
        numbers += request.rows * len(request.kept) * (MOST_POINTS if request.quantiles else 0)
        with self._workers(sample.simulator, 8 * numbers) as workers:
            if isinstance(sample, TimeAverages):
                if self.burn_in is None:
                    sample.search(workers)
                else:
                    sample.take_burn_in(self.burn_in, self.members, workers)
            sample.grow(self.members, workers)
        return with_origin(sample.law(), sample.simulator)
