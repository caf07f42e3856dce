"""The order in which `Auto` tries the methods, and when it stops."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import attrs

from masterflow._accuracy.cross_check import UNBOUNDED
from masterflow._accuracy.goal import Answer, Goal, Stage, named, too_slow
from masterflow._accuracy.judge import EXACT, judge, solve
from masterflow._accuracy.pilot import SECONDS, Pilots
from masterflow._accuracy.simulations import Growth, Reruns, Simulation
from masterflow._cost import Meter, OutOfWork, counted
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.fluid_limit import FluidLimit
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._simulation.extent import scouted
from masterflow._simulation.stationary import Diverged

_PROMPT = 1.0  # seconds in which an exact method is taken before any other
_LOST = 1 / 3  # of the budget, for all methods that lose
_ALONE = 0.85  # of the time that is left, for a method without a rival; the rest is for the ODE
_OVERSTATED = 4  # times; a stated cost may be so much too high
_MANY = 32  # components, from which the overlaps may be cheaper to follow than the weights


@attrs.define(eq=False)
class _Theory:
    """A method that does not sample."""

    method: Propagator
    cost: float
    law: Law | None = None  # before it is judged
    answer: Answer | None = None


class Search:
    """For one request. The ``clock`` counts all its work."""

    def __init__(
        self, problem: Problem, request: Request, goal: Goal, seed: int, clock: Meter
    ) -> None:
        self._problem, self._goal, self._clock = problem, goal, clock
        self._request = scouted(request) if request.wants_extent else request
        self._pilots = Pilots(problem, self._request, seed, min(SECONDS, goal.usual / 4))
        self.tried: list[str] = []
        self.budget = goal.usual  # the stop that has applied
        self._waiting: list[_Theory] = []
        self._solved: list[_Theory] = []
        self._simulations: list[Simulation] = []
        self._running: list[Simulation] = []  # those that can go on, the cheapest first
        self._reasons: list[str] = []
        self._failure: ConvergenceError | None = None
        self._lost = 0.0  # seconds in theories

    def run(self) -> Answer:
        """The best answer that the time allows."""
        # A Gaussian's bins are worse than its moments.
        gaussian = [] if self._request.is_binned else [PerturbativeOU()]
        self._offer([ExactMoments(), ExactPiecewise()])
        prompt = min(_PROMPT, _LOST * self._goal.usual)
        for theory in [x for x in self._waiting if x.cost <= prompt]:
            if not self._is_done():
                self._try(theory, max(prompt - self._lost, self._allowance(theory, 3 * prompt)))
        if not self._is_done():
            self._start_simulating()
        if not self._is_done():
            series = [*gaussian, PerturbativeOU(order=2), KramersMoyal(diffusion="central")]
            self._offer([MasterEquation(), *series])
            self._offer(map(OrderParameters, gaussian if self._may_reduce else []))
        self._work()
        if not self._answers:  # the ODE gives no spread, so it is the last resort
            self._offer([FluidLimit(), *[OrderParameters()] * self._may_reduce])
            self._work()
        return self._chosen()

    def _work(self) -> None:
        """A theory, if it is cheaper than the rest of the simulation; or else a stage of that."""
        while not self._is_done():
            self._running.sort(key=lambda x: x.cost_to(self._goal.enough))
            stop, rest = self._stop(), self._cost_to(self._goal.aim)
            allowed = {x: self._allowance(x, stop) for x in self._waiting}
            leeway = 1 if self._running or self._answers else _OVERSTATED
            due = [x for x in self._waiting if x.cost < min(rest, leeway * allowed[x])]
            due = [x for x in due if self._suits(x)]
            is_short = not self._has(self._goal.enough)
            if due:
                self._try(due[0], allowed[due[0]])
            elif self._running:
                self._simulate(self._running[0])
            else:
                return
            if is_short:
                self.budget = min(max(self.budget, self._clock.spent), self._goal.longest)

    @property
    def _answers(self) -> list[Answer]:
        answers = [x.answer for x in self._simulations] + [x.answer for x in self._solved]
        return [x for x in answers if x]

    def _best(self) -> Answer | None:
        return min(self._answers, key=lambda x: x.rank, default=None)

    def _has(self, share: float) -> bool:
        return any(x.share <= share and not x.is_doubtful for x in self._answers)

    def _is_done(self) -> bool:
        """A theory with a warning leaves room for a better one, unless that is an exact finding."""
        answers = [x.answer for x in self._simulations if x.answer and not x.answer.is_doubtful]
        for theory in self._solved:
            assert theory.answer
            is_finding = isinstance(theory.method, EXACT) and theory.answer.law.has(UNBOUNDED)
            answers += [theory.answer] * (is_finding or not theory.answer.warnings)
        is_met = any(x.share <= self._goal.aim and not (x.is_refuted or x.lost) for x in answers)
        return is_met or isinstance(self._failure, Diverged)

    def _left(self, stop: float) -> float:
        return max(stop - self._clock.spent, 0.0)

    def _cost_to(self, share: float) -> float:
        """That of a simulation which can be trusted."""
        sound = [x for x in self._running if not (x.answer and x.answer.is_doubtful)]
        if sound and not sound[0].answer and share < self._goal.enough:
            return math.inf  # there is no telling yet
        return sound[0].cost_to(share) if sound else math.inf

    def _stop(self) -> float:
        """The one that is likely to apply."""
        goal = self._goal
        if self._has(goal.enough):
            return goal.usual
        return min(max(self._clock.spent + self._cost_to(goal.enough), goal.usual), goal.longest)

    @contextlib.contextmanager
    def _attempt(self, method: Propagator, *, is_listed: bool = False) -> Iterator[None]:
        """A method that refuses, fails, or runs out of time or memory gives way to the next."""
        try:
            yield
            return
        except UnsupportedError as refusal:
            reasons = list(refusal.reasons)
        except ConvergenceError as failure:
            reasons, self._failure = [str(failure)], failure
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
        problem, request = self._problem, self._request
        with self._attempt(method := OrderParameters(Growth.kind)):
            if problem.size - (request.kept < problem.size).sum() < _MANY:
                raise UnsupportedError("It is tried where `keep` leaves out a large part.")
            self._require_support(method, attrs.evolve(request, verb="stationary"))  # any verb
            return True
        return False

    def _offer(self, methods: Iterable[Propagator]) -> None:
        """Each states its cost. Why it refuses is asked only when its turn comes."""
        for method in methods:
            with self._attempt(method):
                method._require_size(self._problem.size, 0)
                if self._request.verb not in method._verbs:
                    raise UnsupportedError(f"It has no {self._request.verb}.")
                self._waiting.append(_Theory(method, method._cost(self._problem, self._request)))
        self._waiting.sort(key=lambda x: x.cost)

    def _suits(self, theory: _Theory) -> bool:
        """A series about one well is of no use where there are several."""
        is_local = not isinstance(theory.method, EXACT | KramersMoyal)
        return not (is_local and any(x.law.has({"several_basins"}) for x in self._answers))

    def _allowance(self, theory: _Theory, stop: float) -> float:
        """`ExactMoments` seldom loses, and a method without a rival may take most of the time."""
        if isinstance(theory.method, ExactMoments):
            return min(max(2 * theory.cost, _LOST * stop - self._lost), self._left(stop))
        if stop == self._goal.longest and not (self._running or self._answers):
            return _ALONE * self._left(stop)
        return min(_LOST * stop - self._lost, self._left(stop))

    def _try(self, theory: _Theory, allowance: float) -> None:
        method, start, is_supported = theory.method, self._clock.spent, False
        self._waiting.remove(theory)
        with self._attempt(method), counted(allowance):
            self._require_support(method)
            is_supported = True
        if is_supported:
            with self._attempt(method, is_listed=True):
                try:
                    with counted(allowance - (self._clock.spent - start)):
                        theory.law = solve(method, self._problem, self._request)
                except OutOfWork:  # it may get another turn, if the budget grows
                    self._waiting.append(_Theory(method, _OVERSTATED * max(allowance, theory.cost)))
                    raise
        self._lost += self._clock.spent - start
        if theory.law:
            self._judge(theory)
            self._solved.append(theory)

    def _judge(self, theory: _Theory) -> None:
        assert theory.law
        pilot = self._pilots.beside(theory.method)
        law, target, lost, is_refuted = judge(theory.method, theory.law, pilot)
        theory.answer = Answer(named(theory.method), law, target, target.share, lost, is_refuted)

    def _start_simulating(self) -> None:
        pilot = self._pilots.whole
        if self._may_reduce and self._pilots.reduced.step_cost < pilot.step_cost:
            pilot = self._pilots.reduced
        with self._attempt(Growth.kind, is_listed=True):
            if not (self._request.leaves and math.isinf(pilot.longest_wait)):
                self._require_support(Growth.kind)
            if not pilot.first and pilot.failure:
                raise pilot.failure
            self._simulations.append(growth := Growth(pilot))
            growth.look()
        with self._attempt(Reruns.kind):
            if not self._request.leaves:
                raise UnsupportedError(f"It has no {self._request.verb}.")
            self._require_support(Reruns.kind)
            self._simulations.append(Reruns(pilot))
        self._running = [*self._simulations]

    def _simulate(self, simulation: Simulation) -> None:
        """One stage, if that can give the best answer."""
        goal, own, best = self._goal, simulation.answer, self._best()
        usual, longest = self._left(goal.usual), self._left(goal.longest)
        is_stuck = own and own.is_doubtful and not own.law.has({"censored"})  # its curve is sound
        if self._has(goal.enough) or (own and own.share <= goal.enough) or is_stuck:
            stage = Stage(goal.aim, usual, usual, usual)
        elif simulation.cost_to(goal.aim) < goal.usual / 10:
            stage = Stage(goal.aim, longest, usual, longest)
        elif simulation.cost_to(goal.enough) < usual:
            stage = Stage(goal.aim, usual, usual, longest)
        else:
            stage = Stage(max(0.95 * goal.enough, goal.aim), longest, usual, longest)
        is_useful = True
        if best and best is not own and not best.is_doubtful:
            to_beat = min(best.rank[-1] - (own.penalty if own else 0.0), 1.0)
            is_useful = to_beat > 0 and simulation.cost_to(to_beat) < stage.seconds
        with self._attempt(simulation.kind, is_listed=True):
            if is_useful and simulation.improve(stage):
                return
        self._running.remove(simulation)

    def _chosen(self) -> Answer:
        """All members that were run check a theory."""
        if any(len(x.history) > 1 for x in self._simulations):
            for theory in sorted(self._solved, key=lambda x: x.answer.rank):  # type: ignore[union-attr]
                if theory.answer is self._best():
                    self._judge(theory)
        self.tried += map(str, self._answers)
        if not self._has(self._goal.enough):
            self.budget = self._goal.longest
        best = self._best()
        if isinstance(self._failure, Diverged):
            raise self._failure
        if not best or (self._failure and best.is_refuted):
            raise self._refusal()
        for simulation in self._simulations:
            if isinstance(simulation, Growth) and best is simulation.answer:
                Growth.kind._warn_if_slow(simulation.pilot.sample.simulator)
        return best

    def _refusal(self) -> Exception:
        for theory in self._waiting:
            with self._attempt(theory.method), counted(self._goal.usual / 10):
                self._require_support(theory.method)
                raise UnsupportedError(too_slow(theory.cost))
        reasons = list(dict.fromkeys(self._reasons))
        if self._failure:
            summary = (
                f"No method found an answer in {self._goal.longest:g} s; Auto takes `seconds`."
            )
            return ConvergenceError(" ".join([summary, *reasons]))
        return UnsupportedError(reasons, "So no method can answer.")
