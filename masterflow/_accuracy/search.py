"""The order in which `Auto` tries the methods, and when it stops. Times are counted seconds."""

import contextlib
import functools
import math
from collections.abc import Iterator

import attrs

from masterflow._accuracy.goal import Goal, Stage, too_slow
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import EXACT, named, solve
from masterflow._accuracy.pilot import SECONDS, Pilot
from masterflow._accuracy.simulations import OVERSTATED, Growth, Reruns, Simulation
from masterflow._accuracy.verdict import Verdict
from masterflow._cost import Meter, OutOfWork, counted
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.deterministic_equivalent import DeterministicEquivalent
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.fluid_limit import FluidLimit
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._simulation.extent import scouted
from masterflow._simulation.windows import Diverged

_PROMPT = 1.0  # seconds in which an exact method is taken before any other
_LOSERS = 1 / 3  # of the budget, for all theories that lose
# The others were found by trial.
_ALONE = 0.85  # of the time that is left, for a theory without a rival; the rest is for the ODE
_PILOT = 1 / 4  # of the usual time, at most
_TRIFLE = 1 / 10  # of the usual time, which is spent even when that is over
_INSIDE = 0.95  # of the share that is enough; a stage aims at this, so that it seldom falls short
_MANY = 32  # components left out, from which a reduction may be cheaper than the whole model


class MethodSearch:
    """For one request. The ``clock`` counts all its work."""

    def __init__(
        self, problem: Problem, request: Request, goal: Goal, seed: int, clock: Meter
    ) -> None:
        self._problem = problem
        self._request = scouted(request) if request.wants_extent else request
        self._goal = goal
        self._clock = clock
        self._pilot = Pilot(problem, self._request, seed, min(SECONDS, _PILOT * goal.usual))
        self.tried: list[str] = []  # what became of each method that ran
        self.budget = goal.usual  # the stop that has applied
        self._waiting: dict[Propagator, float] = {}  # theories, with their stated costs
        self._laws: dict[Propagator, Law] = {}  # of those that are solved
        self._judged: dict[Propagator, Verdict] = {}
        self._outdated: set[Propagator] = set()  # judged before the latest members were run
        self._in_theories = 0.0  # seconds
        self._simulations: list[Simulation] = []
        self._running: list[Simulation] = []  # those that can go on, the cheapest first
        self._reasons: list[str] = []  # why methods gave no answer
        self._failure: ConvergenceError | None = None

    def run(self) -> Verdict:
        """The best answer that the time allows."""
        self._offer(ExactMoments(), ExactPiecewise())
        stop = min(_PROMPT / _LOSERS, self._goal.usual)
        for theory, cost in self._queue:
            if cost <= _LOSERS * stop and not self._is_done:
                self._try(theory, self._allowance(theory, stop))
        if not self._is_done:
            self._start_simulating()
        if not self._is_done:
            self._offer(MasterEquation())
            if not self._request.covariance:
                self._offer_closure()
            # A Gaussian's bins are worse than its moments.
            if not self._request.is_binned or self._cost_to(self._goal.enough) > self._goal.longest:
                self._offer_with_reduction(PerturbativeOU())
            self._offer(PerturbativeOU(order=2), KramersMoyal(diffusion="central"))
        self._work()
        if self._request.covariance and not self.verdicts:  # it has only the diagonal
            self._offer_closure()
            self._work()
        if not self.verdicts:  # the ODE gives no spread, so it is the last resort
            self._offer_with_reduction(FluidLimit())
            self._work()
        return self._chosen()

    def _work(self) -> None:
        """A theory, if it is cheaper than the rest of the simulation; or else a stage of that."""
        goal = self._goal
        while not self._is_done:
            self._running.sort(key=lambda x: x.cost_to(goal.enough))
            is_short = not self._has_enough
            stop = goal.usual  # the one that is likely to apply
            if is_short:
                stop = min(max(self._clock.spent + self._cost_to(goal.enough), stop), goal.longest)
            if turn := self._next_theory(stop):
                self._try(*turn)
            elif self._running:
                self._simulate(self._running[0])
            else:
                return
            if is_short:
                self.budget = min(max(self.budget, self._clock.spent), goal.longest)

    # What has been reached.

    @property
    def verdicts(self) -> list[Verdict]:
        """The latest on each method that has answered."""
        return [x.verdict for x in self._simulations if x.verdict] + [*self._judged.values()]

    @property
    def _best(self) -> Verdict | None:
        return min(self.verdicts, key=lambda x: x.rank, default=None)

    @property
    def _has_enough(self) -> bool:
        return any(x.share <= self._goal.enough and not x.is_doubtful for x in self.verdicts)

    @property
    def _is_done(self) -> bool:
        is_met = any(x.share <= self._goal.aim and x.is_conclusive for x in self.verdicts)
        return is_met or isinstance(self._failure, Diverged)

    def _left(self, stop: float) -> float:
        return max(stop - self._clock.spent, 0.0)

    # Methods that give no answer.

    @contextlib.contextmanager
    def _attempt(self, method: Propagator, *, is_listed: bool = False) -> Iterator[None]:
        """A method that refuses, fails, or runs out of time or memory gives way to the next."""
        try:
            yield
            return
        except UnsupportedError as refusal:
            reasons = list(refusal.reasons)
        except ConvergenceError as failure:
            reasons = [str(failure)]
            self._failure = failure
        except OutOfWork:
            reasons = [too_slow()]
        except MemoryError:
            reasons = ["It ran out of memory."]
        name = type(method).__name__
        self._reasons += [x if name in x else f"{name}: {x}" for x in reasons]
        if is_listed:
            self.tried.append(f"{named(method).partition('(members')[0]}: {' '.join(reasons)}")

    def _require_support(self, method: Propagator, request: Request | None = None) -> None:
        if reasons := method._refusals(self._problem, request or self._request):
            raise UnsupportedError(reasons)

    @functools.cached_property
    def _may_reduce(self) -> bool:
        method = OrderParameters(Growth.kind)
        with self._attempt(method):
            if self._problem.size - self._pilot.scales.is_part.sum() < _MANY:
                raise UnsupportedError("It is tried where `keep` leaves out a large part.")
            # Under this verb the simulation itself has no objection.
            self._require_support(method, attrs.evolve(self._request, verb="stationary"))
            return True
        return False

    # Theories.

    def _offer(self, *theories: Propagator) -> None:
        """Each states its cost. Why it refuses is asked only when its turn comes."""
        for theory in theories:
            with self._attempt(theory):
                theory._require_size(self._problem.size)
                if self._request.verb not in theory._verbs:
                    raise UnsupportedError(f"It has no {self._request.verb}.")
                self._waiting[theory] = theory._cost(self._problem, self._request)

    def _offer_closure(self) -> None:
        with self._attempt(DeterministicEquivalent()):
            if self._problem.size < _MANY:
                raise UnsupportedError(f"It is tried from {_MANY} components.")
            self._offer(DeterministicEquivalent())

    def _offer_with_reduction(self, theory: Propagator) -> None:
        self._offer(theory)
        if self._may_reduce:
            self._offer(OrderParameters(theory))

    @property
    def _queue(self) -> list[tuple[Propagator, float]]:
        """The waiting theories with their costs, the cheapest first."""
        return sorted(self._waiting.items(), key=lambda x: x[1])

    def _allowance(self, theory: Propagator, stop: float, is_alone: bool = False) -> float:
        """What is left for losers; or more, for a theory that seldom loses or has no rival."""
        seconds = _LOSERS * stop - self._in_theories
        if isinstance(theory, ExactMoments | DeterministicEquivalent):
            seconds = max(seconds, 2 * self._waiting[theory])
        elif is_alone:
            seconds = _ALONE * self._left(stop)
        return min(seconds, self._left(stop))

    def _next_theory(self, stop: float) -> tuple[Propagator, float] | None:
        """The cheapest that fits in its allowance and beats the simulation, with that allowance."""
        is_alone = not (self._running or self.verdicts)
        # To members that have not mixed, a flat minimum looks like several wells.
        mixed = (x.law for x in self.verdicts if not x.law.has({"slow_mixing", "still_drifting"}))
        has_wells = any(x.has({"several_basins"}) for x in mixed)
        rival = self._cost_to(self._goal.aim)
        for theory, cost in self._queue:
            seconds = self._allowance(theory, stop, is_alone)
            # A series about one well is of no use where there are several.
            is_apt = isinstance(theory, EXACT | KramersMoyal) or not has_wells
            if is_apt and cost < (OVERSTATED * seconds if is_alone else min(seconds, rival)):
                return theory, seconds
        return None

    def _try(self, theory: Propagator, seconds: float) -> None:
        cost = self._waiting.pop(theory)
        with self._attempt(theory), counted(seconds) as meter:
            self._require_support(theory)
            with self._attempt(theory, is_listed=True), counted():
                try:
                    self._laws[theory] = solve(theory, self._problem, self._request)
                except OutOfWork:  # it may get another turn, if the budget grows
                    self._waiting[theory] = OVERSTATED * max(seconds, cost)
                    raise
        self._in_theories += meter.spent
        if theory in self._laws:
            self._judge(theory)

    def _judge(self, theory: Propagator) -> None:
        self._judged[theory] = judge(theory, self._laws[theory], self._pilot.beside(theory))

    # Simulations.

    def _start_simulating(self) -> None:
        pilot = self._pilot
        if self._may_reduce and pilot.reduced.step_cost < pilot.step_cost:
            pilot = pilot.reduced
        with self._attempt(Growth.kind, is_listed=True):
            if not (self._request.leaves and math.isinf(pilot.longest_wait)):
                self._require_support(Growth.kind)
            if not pilot.first and pilot.failure:
                raise pilot.failure
            growth = Growth(pilot)
            self._simulations.append(growth)
            growth.look()
        with self._attempt(Reruns.kind):
            self._require_support(Reruns.kind)
            self._simulations.append(Reruns(pilot))
        self._running = [*self._simulations]

    def _cost_to(self, share: float) -> float:
        """That of the cheapest simulation which can be trusted; inf if there is no telling yet."""
        for simulation in self._running:
            if not simulation.verdict:
                return simulation.cost_to(share) if share >= self._goal.enough else math.inf
            if not simulation.verdict.is_doubtful:
                return simulation.cost_to(share)
        return math.inf

    def _stage(self, simulation: Simulation) -> Stage:
        """Towards the aim, in the usual time; or for longer, until the targets are good enough."""
        goal = self._goal
        own = simulation.verdict
        usual = self._left(goal.usual)
        longest = self._left(goal.longest)
        # More members do not mend a doubt. But if some are censored, the survival curve is sound.
        # So are the quantiles of a law without moments.
        is_stuck = own and own.is_doubtful and not own.law.has({"censored"})
        if own and self._request.quantiles:
            is_stuck = own._replace(lost=0).is_doubtful
        if self._has_enough or (own and own.share <= goal.enough) or is_stuck:
            return Stage(goal.aim, usual, usual, usual)
        if simulation.cost_to(goal.aim) < _TRIFLE * goal.usual:
            return Stage(goal.aim, longest, usual, longest)
        if simulation.cost_to(goal.enough) < usual:
            return Stage(goal.aim, usual, usual, longest)
        return Stage(max(_INSIDE * goal.enough, goal.aim), longest, usual, longest)

    def _simulate(self, simulation: Simulation) -> None:
        """One stage, if that can give the best answer. Otherwise the simulation is over."""
        stage = self._stage(simulation)
        own = simulation.verdict
        best = self._best
        is_useful = True
        if best and best is not own and not best.is_doubtful:
            to_beat = min(best.rank[-1] - (own.penalty if own else 0.0), 1.0)
            is_useful = to_beat > 0 and simulation.cost_to(to_beat) < stage.seconds
        with self._attempt(simulation.kind, is_listed=True):
            if is_useful and simulation.improve(stage):
                self._outdated.update(self._judged)
                return
        self._running.remove(simulation)

    # The end.

    def _chosen(self) -> Verdict:
        """The best answer. If it is a theory's, all members that were run have checked it."""
        if isinstance(self._failure, Diverged):
            raise self._failure
        best = self._best
        while best and best.method in self._outdated:
            self._outdated.remove(best.method)
            self._judge(best.method)
            best = self._best
        if not best or (self._failure and best.is_refuted):
            raise self._refusal()
        self.tried += map(str, self.verdicts)
        if not self._has_enough:
            self.budget = self._goal.longest
        for simulation in self._simulations:
            if isinstance(simulation, Growth) and best is simulation.verdict:
                Growth.kind._warn_if_slow(simulation.pilot.sample.simulator)
        return best

    def _refusal(self) -> Exception:
        """With the reason of each method, also of those that never had a turn."""
        for theory, cost in self._queue:
            with self._attempt(theory), counted(_TRIFLE * self._goal.usual):
                self._require_support(theory)
                raise UnsupportedError(too_slow(cost))
        reasons = list(dict.fromkeys(self._reasons))
        if not self._failure:
            return UnsupportedError(reasons, "So no method can answer.")
        summary = f"No method found an answer in {self._goal.longest:g} s; Auto takes `seconds`."
        return ConvergenceError(" ".join([summary, *reasons]))
