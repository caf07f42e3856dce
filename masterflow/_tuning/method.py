"""Which method searches, and when a theory gives way to simulation."""

import contextlib

import numpy as np

from masterflow._accuracy import Auto
from masterflow._accuracy.goal import too_slow
from masterflow._accuracy.methods import inner, is_sampling, named
from masterflow._accuracy.pilot import RELAXATIONS, Pilot
from masterflow._accuracy.search import MethodSearch
from masterflow._accuracy.verdict import Verdict
from masterflow._cost import counted
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import TOLERATED, Propagator
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._simulation.sample import MAX_MEMBERS
from masterflow._simulation.sampling import Sampling, entropy
from masterflow._simulation.stationary import FEWEST_SEARCHERS
from masterflow._tuning.safety import Winner, checked, of_the_mean, safest
from masterflow._tuning.search import Effort, Search, members_of, resampled
from masterflow._tuning.trials import Trial, Trials

# These were found by trial.
_STARTS = (1 / 2, 1 / 8)  # shares of the ranges; gains diverge towards their upper ends
_FIRST_MEMBERS = 32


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
                    self.tried.append(f"{winner.verdict}, at {self._trials.describe(winner.point)}")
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
        brief = goal._replace(usual=min(goal.usual, Auto()._goal().usual), enough=np.inf)
        for share in _STARTS:
            start = space.at_shares(space.branches[0], share)
            _, problem, request = self._trials.question.posed(auto, space.values(start))
            with counted() as clock, contextlib.suppress(ConvergenceError):
                search = MethodSearch(problem, request, brief, self.seed, clock)
                search.run()
            verdicts = sorted(map(of_the_mean, search.verdicts), key=lambda x: x.rank)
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
        winner = _with_doubts(checked(self._trials, method, search.run()), search)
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
        return _with_doubts(safest(self._trials, method, lowest, search.scanned()), search)


def _passes(verdict: Verdict, enough: float) -> bool:
    """Whether a theory may be trusted. An exact one may, also where it proves a divergence."""
    return verdict.is_conclusive and verdict.share <= enough


def _with_doubts(winner: Winner, search: Search) -> Winner:
    return winner.noting("unconfirmed", search.doubt) if search.doubt else winner
