"""A small seeded ensemble beside every answer.

It gives the scale of each figure, prices the simulation, and checks what was not sampled. If `Auto`
chooses to simulate, these are the first members.
"""

import contextlib
import functools
from collections.abc import Callable

import attrs
import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.paths import checkpoints
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._reductions.overlaps.chain import Chain, chain_of
from masterflow._simulation.extent import SCOUTS, scouted
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import Sample
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._simulation.stationary import FEWEST_SEARCHERS, TimeAverages
from masterflow._simulation.transient import Transient
from masterflow._simulation.wells import Wells
from masterflow._simulation.workers import Workers
from masterflow._sources.sources import RandomGraph

SECONDS = 0.15  # of its steps and records; compilation comes on top
FEWEST, _MOST = 64, 32_768  # members; the most give a variance to 0.8%
RELAXATIONS = 20  # that a search for the burn-in takes
_ROWS = 48  # that are checked, if all would be too dear
_PATIENCE = 50  # times the longest passage so far, for which later members are followed


@attrs.define(eq=False, slots=False)
class Pilot:
    """For one request. With a ``chain``, the members are those of the overlaps."""

    problem: Problem
    request: Request
    seed: int
    chain: Chain | None = None
    seconds: float = SECONDS
    failure: Exception | None = None  # what ended its run
    # What is known of the model, for all answers that it judges.
    wells: dict[bool, Wells] = attrs.Factory(dict)  # beside a sample, and beside a theory
    blow_up: float | None = None  # the step from which members may diverge
    infinite: Array | None = None  # (statistic, row, component)

    @functools.cached_property
    def simulated(self) -> tuple[Problem, Request]:
        """What the members follow, and what is recorded of them."""
        own = self.chain or self
        return own.problem, scouted(own.request) if own.request.wants_extent else own.request

    @functools.cached_property
    def step_cost(self) -> float:
        """Roughly, of one member's step. Nothing is compiled for this."""
        return sample_cost(self.simulated[0].increment_graph)

    @functools.cached_property
    def longest_wait(self) -> float:
        """For an exit. Under constant gains the members are followed past any ``steps``."""
        return np.inf if self.problem.is_steady else self.request.last_step

    @functools.cached_property
    def sample(self) -> Sample:
        """For the whole request. It gets its first members from `first`, if they fit."""
        problem, request = self.simulated
        paths = SCOUTS * request.wants_extent
        if request.verb == "evolve":
            return Transient(problem, request, self.seed, FEWEST, paths)
        simulator = Simulator(problem, request, self.seed, FEWEST)
        if request.verb == "first_passage":
            horizon = max(self.seconds / (FEWEST * simulator.cost), 1)
            return Exits(simulator, int(min(horizon, self.longest_wait)))
        # Fewer searchers judge a drift less well, but get further.
        search = simulator.cost * max(RELAXATIONS / problem.slowest_gain, 3_000)
        searchers = np.clip(self.seconds / 2 / search, FEWEST // 2, FEWEST_SEARCHERS)
        return TimeAverages(simulator, int(searchers) // 16 * 16, paths)

    @functools.cached_property
    def first(self) -> Sample | None:
        """`sample`, as far as it gets in the pilot's time; None if it cannot begin, or fails."""
        return self._guarded(getattr(self, f"_{self.request.verb}"))

    @functools.cached_property
    def _early(self) -> Sample | None:
        """In place of a run that is too dear, some of its early steps."""
        return None if self.first or self.failure else self._guarded(self._early_steps)

    def _guarded(self, run: Callable[[Workers], Sample | None]) -> Sample | None:
        problem, request = self.simulated
        try:
            with Workers(1, None, False, 0) as workers:
                return run(workers)
        except (ConvergenceError, UnsupportedError, MemoryError) as error:
            self.failure = error
        except Exception as error:  # an untraced function may raise anything
            if not (problem.increment_graph.program.calls or request.graph.calls):
                raise
            self.failure = error
        return None

    @property
    def has_begun(self) -> bool:
        """Whether `sample` has members, its own or those that `Auto` has added."""
        is_made = self.first or ("sample" in vars(self) and not self.failure)
        return bool(is_made and self.sample.members)

    @property
    def witnesses(self) -> list[Sample]:
        """All that has been run."""
        return [*filter(None, [self._early, self.sample if self.has_begun else None])]

    def law_of(self, sample: Sample) -> Law:
        """That of the user's kept components, with only the errors that the sample shows."""
        return self.chain.lifted(sample.shown()) if self.chain else sample.shown()

    def _filled(self, sample: Sample, seconds: float, workers: Workers) -> Sample:
        """With as many more members as fit in this time."""
        most = SCOUTS if self.request.wants_extent else _MOST
        members = min(max(sample.members + sample.affordable(seconds), FEWEST), most)
        if members > 1.25 * sample.members:
            sample.grow(members, workers)
        return sample

    def _evolve(self, workers: Workers) -> Sample | None:
        stepping = FEWEST * self.request.last_step * self.step_cost
        if stepping > 2 * self.seconds or self.sample.cost(FEWEST) > self.seconds:
            return None
        return self._filled(self.sample, self.seconds, workers)

    def _early_steps(self, workers: Workers) -> Sample | None:
        problem, request = self.simulated
        assert request.steps is not None
        reach = int(np.clip(self.seconds / (FEWEST * self.step_cost), 2, request.last_step))
        if problem.is_steady:  # once members have forgotten their start, more of them tell more
            reach = int(min(reach, max(reach / 8, RELAXATIONS / problem.slowest_gain)))
        for rows in (_ROWS, 4):
            steps = _within(request.steps, reach, rows)
            early = attrs.evolve(request, steps=steps, covariance=False, axes=())
            sample = Transient(problem, early, self.seed, FEWEST)
            if (cost := sample.cost(FEWEST)) <= 1.5 * self.seconds:
                return self._filled(sample, self.seconds, workers)
            reach = max(
                int(reach * max(self.seconds / cost, self.step_cost / sample.simulator.cost / 2)), 2
            )
        return None

    def _stationary(self, workers: Workers) -> Sample:
        sample = self.sample
        assert isinstance(sample, TimeAverages)
        sample.search(workers, self.seconds * 2 / 3)
        if sample.is_settled and sample.cost(sample.searchers) <= 2 * self.seconds:
            # The searchers have made much of their way already.
            more = min(sample.affordable(self.seconds / 3), SCOUTS - sample.searchers)
            sample.grow(sample.searchers + more, workers)
        return sample

    def _first_passage(self, workers: Workers) -> Sample:
        sample = self.sample
        assert isinstance(sample, Exits)
        if self.longest_wait or self.request.steps is not None:
            self.wait(sample, workers)
        if sample.members and np.isfinite(sample.times).all():
            self._filled(sample, self.seconds - sample.cost(FEWEST), workers)
        return sample

    def wait(self, sample: Exits, workers: Workers, members: int = FEWEST) -> None:
        """Follow the first members. If they all leave, later ones get ample time."""
        sample.grow(members, workers)
        if np.isfinite(longest := sample.times.max()):
            sample.horizon = int(min(_PATIENCE * (longest + 1), self.longest_wait))

    @np.errstate(all="ignore")
    def passage_time(self) -> float:
        """Roughly the mean, as for an exponential law; inf if nobody has left."""
        sample = self.first and self.sample
        if not isinstance(sample, Exits) or not sample.members:
            return np.inf
        return float(sample.members * sample.steps / np.isfinite(sample.times).sum())

    def started_at(self, state: Floats) -> "Pilot":
        """Another, whose members begin there."""
        parts = [constant(x) for x in self.problem.layout.split(state).values()]
        start = RandomGraph(Program.of([], parts), ())
        return Pilot(attrs.evolve(self.problem, start_graph=start), self.request, self.seed)


def _within(steps: Integers, reach: int, rows: int) -> Integers:
    """Some of the steps within reach; and, if later ones are wanted, that and its half."""
    near = steps[steps <= reach]
    if len(near) > rows:
        near = near[checkpoints(np.array([len(near) - 1]), rows)]
    return np.union1d(near, [reach // 2, reach] if reach < steps[-1] else reach)


@attrs.frozen(eq=False, slots=False)
class Pilots:
    """That of the model, and that of its overlaps. Neither runs until it is needed."""

    problem: Problem
    request: Request
    seed: int = 0
    seconds: float = SECONDS

    @functools.cached_property
    def whole(self) -> Pilot:
        """Of the model itself."""
        return Pilot(self.problem, self.request, self.seed, None, self.seconds)

    @functools.cached_property
    def reduced(self) -> Pilot:
        """Of the overlaps, if they can be simulated."""
        with contextlib.suppress(UnsupportedError):
            chain = chain_of(self.problem, self.request, is_sampled=True)
            return Pilot(self.problem, self.request, self.seed, chain, self.seconds)
        return self.whole

    def beside(self, method: Propagator) -> Pilot:
        """The one that checks this method."""
        return self.reduced if isinstance(method, OrderParameters) else self.whole
