"""Multilevel splitting, for exits that are too rare to wait for."""

from concurrent.futures import Executor

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.graph import Program
from masterflow._expression.guards import enforced
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_count
from masterflow._model.trees import wholes
from masterflow._model.types import Formula
from masterflow._problem import Feature, Law, Problem, Request
from masterflow._propagators.splitting.scores import Score
from masterflow._propagators.splitting.search import DIRECT, RareExit
from masterflow._simulation.sampling import Sampling, entropy, with_origin
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._sources import Cycle

_MOST_CARRIED = 10**8  # numbers in one replica, which take 800 MB


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Splitting(Sampling):
    """First passages that are too rare to simulate, in any dimension.

    It finds the well, and levels of a score from there to the exit. Members that pass a level are
    copied, and those that fall back are dropped, so 1e20 steps cost little more than 1e6. The
    standard errors come from 32 independent replicas. An exit that is not rare is simply waited
    for. It takes any model whose step does not depend on its number.

    Parameters
    ----------
    members
        In each replica. The error falls as their square root.
    seed, threads, executor, progress
        As for `MonteCarlo`.
    score
        A function of the parts of the state, with one value, which grows towards the exit. By
        default it is the nearness to the bounds in ``leaves``.

    Raises
    ------
    ConvergenceError
        From `Ensemble.first_passage`, if the exit never comes, or a second well lies on the way.

    Warns
    -----
    AccuracyWarning
        If a few replicas carry the estimate, or a search in other directions finds another way out
        or another well.

    References
    ----------
    R. J. Allen, P. B. Warren and P. R. ten Wolde, Sampling rare switching events in biochemical
    networks, Physical Review Letters 94, 018104 (2005).

    F. Cerou and A. Guyader, Adaptive multilevel splitting for rare event analysis, Stochastic
    Analysis and Applications 25, 417 (2007).

    Examples
    --------
    >>> rule, data = mf.rule(lambda w, z: w - w**3 + z), mf.Independent(z=mf.Normal(std=0.45))
    >>> model = mf.Ensemble(rule, data, 0.1, initial=-1)
    >>> times = model.first_passage(mf.Splitting(seed=0), leaves={"w": (-np.inf, 0)})
    >>> round(np.log10(times.passage_mean.item()))
    12
    """

    members: int = 1000
    seed: int | np.random.Generator | None = None
    score: Formula | None = None
    threads: int | None = None
    executor: Executor | None = attrs.field(default=None, eq=False, repr=False)
    progress: bool | None = None

    _verbs = frozenset({"first_passage"})
    features = frozenset(Feature).difference(
        {Feature.VARYING_GAIN, Feature.CLOCK, Feature.RESHUFFLED_DATA, Feature.SPLITTING_DATA}
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._convert(as_count, "members", least=2)
        if self.score is not None:
            UserFunction(self.score, "score")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        reasons = super()._refusals(problem, request.without_data)
        sources = problem.increment_graph.needed.values()
        if any(isinstance(x, Cycle) and x.start is not None for x in sources):
            reasons.append("With Trajectory(start=...) the step depends on its number.")
        count = self.members * problem.size
        if count > _MOST_CARRIED:
            reasons.append(
                f"A replica would hold {count:,} numbers, past the limit of {_MOST_CARRIED:,}. "
                "Lower `members`."
            )
        return reasons

    def _traced_score(self, problem: Problem) -> Score | None:
        if self.score is None:
            return None
        value = UserFunction(self.score, "score").trace_real(wholes(problem.state))
        if value.size != 1:
            raise ModelError(f"score must return one number; got shape {value.shape}.")
        return Score(Program.of(problem.state_nodes, enforced([value.node])))

    def _cost(self, problem: Problem, request: Request) -> float:
        steps = 2_000 / problem.slowest_gain  # for each member, in all replicas and levels
        return float(self.members * steps * sample_cost(problem.increment_graph))

    @np.errstate(all="ignore")
    def _solve(self, problem: Problem, request: Request) -> Law:
        score = self._traced_score(problem)
        simulator = Simulator(problem, request, entropy(self.seed), DIRECT * self.members)
        self._warn_if_slow(simulator)
        with self._workers(simulator, 8 * (self.members + 8 * request.quantities.size)) as workers:
            return with_origin(RareExit(simulator, self.members, score, workers).law(), simulator)
