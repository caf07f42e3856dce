"""Which method searches, and the check of what it finds."""

import contextlib
import math
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._accuracy import Auto
from masterflow._accuracy.advice import with_advice
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import EXACT, inner, is_sampling, named, solve
from masterflow._accuracy.pilot import RELAXATIONS, Pilot
from masterflow._accuracy.search import MethodSearch
from masterflow._accuracy.verdict import Verdict
from masterflow._cost import counted
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.values import keywords
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import TOLERATED, Diagnostic, Problem, Propagator, Request
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._simulation.sample import MAX_MEMBERS
from masterflow._simulation.sampling import entropy
from masterflow._simulation.stationary import FEWEST_SEARCHERS
from masterflow._tuning.search import Effort, Search, resampled
from masterflow._tuning.space import Point
from masterflow._tuning.trials import Trial, Trials

# These were found by trial.
_STARTS = (1 / 2, 1 / 8)  # shares of the ranges; gains diverge towards their upper ends
_CHOOSING = 1 / 2  # of the usual time of `Auto`
_FIRST_MEMBERS = 32
_RETREATS = 6  # other trials that are checked, if the winner's mean cannot be vouched for
_BISECTIONS = 3  # of the way back from such a trial to the winner


class Winner(NamedTuple):
    """A point, with the checked answer there."""

    point: Point
    model: Ensemble
    problem: Problem
    request: Request
    verdict: Verdict

    @property
    def is_sound(self) -> bool:
        """Whether its objective is finite, and has a finite uncertainty."""
        trial = Trial.of(self.verdict.law)
        return math.isfinite(trial.value) and not math.isinf(trial.error)

    def noting(self, code: str, message: str) -> "Winner":
        """With one more warning."""
        law = self.verdict.law.noting(Diagnostic(code, message))
        return self._replace(verdict=self.verdict._replace(law=law))


class Tuning:
    """One call of `tune`. All trials share one seed, and the checks have another."""

    def __init__(self, trials: Trials, propagator: Propagator) -> None:
        self._trials = trials
        self._space = trials.space
        self._propagator = propagator
        self._seed = entropy(getattr(inner(propagator), "seed", 0))
        self._fresh_seed = int(np.random.default_rng(self._seed).integers(2**53))
        self.tried: list[str] = []  # what became of each theory that was dropped

    def run(self) -> Winner:
        """A named method is kept, whatever the check finds."""
        method = self._propagator
        if isinstance(method, Auto):
            return self._by_auto(method)
        if not is_sampling(method):
            return self._by_theory(method)
        return self._by_simulation(method, Effort(inner(method).members))  # type: ignore[attr-defined]

    def _by_auto(self, auto: Auto) -> Winner:
        theory, simulation = self._choose(auto)
        goal = auto._goal()
        if theory:
            try:
                winner = self._by_theory(theory)
                if not simulation or _passes(winner.verdict, goal.enough):
                    return winner
                self.tried.append(f"{winner.verdict}, at {self._describe(winner.point)}")
            except (UnsupportedError, ConvergenceError) as error:
                if not simulation:
                    raise
                self.tried.append(f"{named(theory)}: {error}")
        assert simulation
        winner = self._by_simulation(simulation, Effort(MAX_MEMBERS, goal.aim, goal.longest))
        verdict = winner.verdict
        if verdict.share > (auto.rtol or TOLERATED):
            return winner.noting("uncertain", f"{verdict.target} Give Auto more `seconds`.")
        return winner

    @np.errstate(all="ignore")
    @one_blas_thread()
    def _choose(self, auto: Auto) -> tuple[Propagator | None, Propagator | None]:
        """A theory that the pilot bears out at the start, and a simulation that is affordable."""
        space = self._space
        goal = auto._goal()
        brief = goal._replace(
            usual=_CHOOSING * min(goal.usual, Auto()._goal().usual), enough=np.inf
        )
        for share in _STARTS:
            start = space.at_shares(space.branches[0], np.full(len(space.ranges), share))
            _, problem, request = self._trials.question.posed(auto, space.values(start))
            with counted() as clock, contextlib.suppress(ConvergenceError):
                search = MethodSearch(problem, request, brief, self._seed, clock)
                search.run()
            verdicts = sorted(search.verdicts, key=lambda x: x.rank)
            theories = [x for x in verdicts if not is_sampling(x.method)]
            passed = [x for x in theories if _passes(x, goal.enough)]
            if passed or any(np.isfinite(Trial.of(x.law).value) for x in verdicts):
                break
        sampled = [x.method for x in verdicts if is_sampling(x.method)]
        steps = request.last_step or RELAXATIONS / problem.slowest_gain
        is_dear = _FIRST_MEMBERS * steps * Pilot(problem, request).step_cost > goal.longest
        if theories and is_dear and not sampled:
            return theories[0].method, None
        return passed[0].method if passed else None, sampled[0] if sampled else MonteCarlo()

    def _by_theory(self, method: Propagator) -> Winner:
        winner = self._search(method, Effort())
        if winner.verdict.is_refuted:
            message = (
                "A small simulation contradicts the method here, so the best may be elsewhere."
            )
            return winner.noting("unconfirmed", f"{message} Tune by MonteCarlo.")
        return winner

    def _by_simulation(self, method: Propagator, effort: Effort) -> Winner:
        # A burn-in takes its own members anyway.
        first = FEWEST_SEARCHERS if self._trials.question.is_stationary else _FIRST_MEMBERS
        members = min(first, effort.most)
        few = resampled(method, members=members, seed=self._seed, paths=0, progress=False)
        winner = self._search(few, effort)
        return winner if winner.is_sound else self._retreat(winner)

    def _search(self, method: Propagator, effort: Effort) -> Winner:
        search = Search(self._trials, method, effort)
        best = search.run()
        done = self._trials.done[search.method]
        if not best:
            failure = next((x.failure for x in done.values() if x.failure), "")
            raise ConvergenceError(
                f"Every point diverges, or has no finite objective, in {len(done):,} trials by "
                f"{named(method)}. {failure} Let the range of the gain reach lower."
            )
        method = search.method
        if effort.most:
            method = resampled(method, seed=self._fresh_seed)
        winner = self._checked(method, best.point)
        if failure := next((done[x].failure for x in best.stencil if done[x].failure), ""):
            message = "The best point found lies beside some that gave no answer, and may be better"
            return winner.noting("unconfirmed", f"{message}: {failure}")
        return winner

    @one_blas_thread()
    def _checked(self, method: Propagator, point: Point) -> Winner:
        """As a verb would answer there."""
        model, problem, request = self._trials.question.posed(method, self._space.values(point))
        pilot = Pilot(problem, request).beside(method)
        verdict = judge(method, solve(method, problem, request), pilot)
        law = with_advice(method, pilot, verdict.law)
        return Winner(point, model, problem, request, verdict._replace(law=law))

    def _retreat(self, lowest: Winner) -> Winner:
        """Near the edge, a sample may miss the rare members that diverge, and so look best."""

        def sound(point: Point) -> Winner | None:
            with contextlib.suppress(ConvergenceError):
                winner = self._checked(lowest.verdict.method, point)
                return winner if winner.is_sound else None
            return None

        latest = {x: own.value for done in self._trials.done.values() for x, own in done.items()}
        ranked = sorted((x for x in latest if np.isfinite(latest[x])), key=latest.__getitem__)
        ranks = np.unique(np.geomspace(1, len(ranked), _RETREATS + 1).astype(int))[1:] - 1
        safe = next(filter(None, (sound(ranked[k]) for k in ranks)), None)
        if not safe:
            return lowest
        unsafe = lowest.point
        for _ in range(_BISECTIONS if safe.point.branch == unsafe.branch else 0):
            middle = self._space.point(unsafe.branch, np.add(safe.point.x, unsafe.x) / 2)
            if found := sound(middle):
                safe = found
            else:
                unsafe = middle
        message = (
            f"The sample was lower at {self._describe(lowest.point)}, but there rare members may "
            "diverge, or carry the mean. This point was checked and is safe."
        )
        return safe.noting("unconfirmed", message)

    def _describe(self, point: Point) -> str:
        return keywords(self._space.values(point))


def _passes(verdict: Verdict, enough: float) -> bool:
    """Whether a theory may be trusted. An exact one may, also where it proves a divergence."""
    return verdict.is_conclusive and verdict.share <= enough
