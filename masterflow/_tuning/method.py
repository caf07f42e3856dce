"""Which method searches, and the check of what it finds."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from masterflow._accuracy import Auto
from masterflow._accuracy.advice import with_advice
from masterflow._accuracy.goal import too_slow
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import inner, is_sampling, named, solve
from masterflow._accuracy.pilot import RELAXATIONS, Pilot
from masterflow._accuracy.search import MethodSearch
from masterflow._accuracy.verdict import Verdict
from masterflow._cost import counted
from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.values import keywords
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import TOLERATED, Diagnostic, Problem, Propagator
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._simulation.sample import MAX_MEMBERS
from masterflow._simulation.sampling import Sampling, entropy
from masterflow._simulation.stationary import FEWEST_SEARCHERS
from masterflow._tuning.search import Effort, Search, members_of, resampled
from masterflow._tuning.space import Point
from masterflow._tuning.trials import Trial, Trials

_CLEARANCE = 1.2  # times a gain; rare blow-ups then come some hundred times less often
# These were found by trial.
_STARTS = (1 / 2, 1 / 8)  # shares of the ranges; gains diverge towards their upper ends
_CHOOSING = 1.5  # seconds, at most, for the methods that race at the start
_FIRST_MEMBERS = 32
_RETREATS = 6  # trials that are checked, until one has a mean that can be vouched for
_BISECTIONS = 3  # of the way from that one to the lowest


class Winner(NamedTuple):
    """A point, with the checked answer there."""

    point: Point
    model: Ensemble
    problem: Problem
    verdict: Verdict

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
        own = inner(propagator)
        self.seed = entropy(own.seed) if isinstance(own, Auto | Sampling) else 0
        self.tried: list[str] = []  # what became of a theory that was dropped

    def run(self) -> Winner:
        """A named method is kept, whatever the check finds."""
        method = self._propagator
        if isinstance(method, Auto):
            return self._by_auto(method)
        if is_sampling(method):
            return self._by_simulation(method, Effort(members_of(method)))
        return self._by_theory(method)

    def _by_auto(self, auto: Auto) -> Winner:
        theory, simulation = self._choose(auto)
        goal = auto._goal()
        winner = None
        if theory:
            try:
                winner = self._by_theory(theory)
                if simulation and not _passes(winner.verdict, goal.enough):
                    self.tried.append(f"{winner.verdict}, at {self._describe(winner.point)}")
                    winner = None
            except (UnsupportedError, ConvergenceError) as error:
                is_proof = isinstance(theory, ExactMoments) and isinstance(error, ConvergenceError)
                if is_proof or not simulation:
                    raise
                self.tried.append(f"{named(theory)}: {error}")
        if not winner:
            assert simulation
            effort = Effort(MAX_MEMBERS, goal.aim, goal.enough, goal.longest)
            winner = self._by_simulation(simulation, effort)
        if winner.verdict.share > (auto.rtol or TOLERATED) and not winner.verdict.warnings:
            return winner.noting("uncertain", f"{winner.verdict.target} Give Auto more `seconds`.")
        return winner

    @np.errstate(all="ignore")
    @one_blas_thread()
    def _choose(self, auto: Auto) -> tuple[Propagator | None, Propagator | None]:
        """A theory that the pilot bears out at the start; and a simulation, unless too dear."""
        space = self._space
        goal = auto._goal()
        brief = goal._replace(usual=min(goal.usual, _CHOOSING), enough=np.inf)
        for share in _STARTS:
            start = space.at_shares(space.branches[0], np.full(len(space.ranges), share))
            _, problem, request = self._trials.question.posed(auto, space.values(start))
            with counted() as clock, contextlib.suppress(ConvergenceError):
                search = MethodSearch(problem, request, brief, self.seed, clock)
                search.run()
            verdicts = sorted(search.verdicts, key=lambda x: x.rank)
            theories = [x for x in verdicts if not is_sampling(x.method)]
            passed = [x.method for x in theories if _passes(x, goal.enough)]
            if passed or any(Trial.of(x.law).is_sound for x in verdicts):
                break
        simulation = next((x.method for x in verdicts if is_sampling(x.method)), MonteCarlo())
        steps = request.last_step or RELAXATIONS / problem.slowest_gain
        cost = _FIRST_MEMBERS * steps * Pilot(problem, request).beside(simulation).step_cost
        if cost <= goal.longest:
            return next(iter(passed), None), simulation
        if not theories:
            raise UnsupportedError(
                f"No theory answers, and one point is too dear for MonteCarlo. {too_slow(cost)}"
            )
        return [*passed, theories[0].method][0], None

    def _by_theory(self, method: Propagator) -> Winner:
        search = Search(self._trials, method, Effort())
        winner = _with_doubts(self._checked(method, search.run()), search)
        verdict = winner.verdict
        is_rough = verdict.share > TOLERATED and Trial.of(verdict.law).error > 0  # NaN: no estimate
        if verdict.is_refuted or verdict.lost or is_rough:
            message = "The method is not borne out here, so the best point may lie elsewhere."
            return winner.noting("unconfirmed", f"{message} Tune by MonteCarlo.")
        return winner

    def _by_simulation(self, method: Propagator, effort: Effort) -> Winner:
        # A burn-in takes its own members anyway.
        first = FEWEST_SEARCHERS if self._trials.question.is_stationary else _FIRST_MEMBERS
        members = min(first, effort.most)
        few = resampled(method, members=members, seed=self.seed, paths=0, progress=False)
        search = Search(self._trials, few, effort)
        lowest = search.run()
        fresh = int(np.random.default_rng(self.seed).integers(2**53))
        method = resampled(few, members=search.members_to_confirm(lowest), seed=fresh)
        winner = self._safe(method, lowest) or self._retreat(method, lowest)
        return _with_doubts(winner, search)

    @one_blas_thread()
    def _checked(self, method: Propagator, point: Point) -> Winner:
        """As a verb would answer there."""
        model, problem, request = self._trials.question.posed(method, self._space.values(point))
        pilot = Pilot(problem, request).beside(method)
        verdict = judge(method, solve(method, problem, request), pilot)
        law = with_advice(method, pilot, verdict.law)
        return Winner(point, model, problem, verdict._replace(law=law))

    def _is_clear(self, point: Point) -> bool:
        """Whether it keeps its distance from all trials in which a few members diverged."""
        edge = (k for done in self._trials.done.values() for k, x in done.items() if x.is_marginal)
        return not any(self._space.is_within(_CLEARANCE, point, x) for x in edge)

    def _safe(self, method: Propagator, point: Point) -> Winner | None:
        """Near the edge a sample may miss the rare members that diverge, and so look best."""
        with contextlib.suppress(ConvergenceError):
            winner = self._checked(method, point) if self._is_clear(point) else None
            if winner and Trial.of(winner.verdict.law).is_sound:
                return winner
        return None

    def _retreat(self, method: Propagator, lowest: Point) -> Winner:
        """To a low point that is safe. If there is none, the lowest stands, with its caveats."""
        latest = {k: x.value for done in self._trials.done.values() for k, x in done.items()}
        ranked = [x for x in latest if x != lowest and latest[x] < math.inf and self._is_clear(x)]
        ranked.sort(key=latest.__getitem__)
        ranks = np.unique(np.geomspace(1, len(ranked) + 1, _RETREATS + 1).astype(int))[:-1] - 1
        safe = next(filter(None, (self._safe(method, ranked[k]) for k in ranks)), None)
        cause = "rare members diverge or carry the mean"
        if not safe:
            message = f"No point was found that is safe; near this one {cause}."
            return self._checked(method, lowest).noting("unconfirmed", message)
        unsafe = lowest
        for _ in range(_BISECTIONS if safe.point.branch == lowest.branch else 0):
            middle = self._space.point(lowest.branch, np.add(safe.point.x, unsafe.x) / 2)
            if found := self._safe(method, middle):
                safe = found
            else:
                unsafe = middle
        message = (
            f"The sample was lower at {self._describe(lowest)}, but near there {cause}. The point "
            "given keeps clear of that."
        )
        return safe.noting("unconfirmed", message)

    def _describe(self, point: Point) -> str:
        return keywords(self._space.values(point))


def _passes(verdict: Verdict, enough: float) -> bool:
    """Whether a theory may be trusted. An exact one may, also where it proves a divergence."""
    return verdict.is_conclusive and verdict.share <= enough


def _with_doubts(winner: Winner, search: Search) -> Winner:
    """A point without an answer counts as inf, though it may be the better one."""
    if not search.failure:
        return winner
    message = f"The best point found lies beside some that gave no answer. {search.failure}"
    return winner.noting("unconfirmed", message)
