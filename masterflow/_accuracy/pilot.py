"""A small seeded ensemble beside every answer.

It gives the scale of each figure, prices the simulation, and checks what was not sampled. If `Auto`
chooses to simulate, these are the first members.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from masterflow._accuracy.scales import Scales
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats
from masterflow._numerics.paths import checkpoints
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._reductions import Reduction
from masterflow._reductions.overlaps.chain import chain_of
from masterflow._simulation.extent import SCOUTS, scouted
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import Sample
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._simulation.stationary import FEWEST_SEARCHERS, TimeAverages
from masterflow._simulation.transient import Transient
from masterflow._simulation.wells import is_affine
from masterflow._simulation.workers import Workers
from masterflow._sources import RandomGraph

T = TypeVar("T")

SECONDS = 0.15  # for its steps and records; compilation comes on top
FEWEST = 64  # members; they give a mean to an eighth of its scale
_MOST = 32_768  # members; they give a variance to 0.8%
# These were found by trial.
RELAXATIONS = 20  # times one over the gain: the steps that a search for the burn-in takes
_SHORTEST_SEARCH = 3_000  # the steps that it takes at any gain
WORTHWHILE = 1.25  # times the members; to fewer than that a sample is not enlarged
_ROWS = (48, 4)  # steps that are checked in an early look: the fewer if more are too dear
_OVERRUN = 1.5  # times its seconds, which an early look may take
_SHORTENED = 8  # times fewer steps in an early look, once members have forgotten their start
_PATIENCE = 50  # times the longest passage so far, for which later members are followed


@attrs.define(eq=False, slots=False)
class Pilot:
    """For one request. Nothing is compiled or run until it is needed.

    With a ``reduction``, the members follow its smaller problem in place of the user's.
    """

    problem: Problem
    request: Request
    seed: int = 0
    seconds: float = SECONDS
    reduction: Reduction | None = None
    scales: Scales = attrs.Factory(lambda x: Scales(x.problem, x.request), takes_self=True)
    failure: Exception | None = attrs.field(default=None, init=False)  # what ended its run
    _findings: dict[str, Any] = attrs.field(factory=dict, init=False)

    def once(self, name: str, search: Callable[[], T]) -> T:
        """What a search finds out about the model holds for all answers, so it is made once."""
        if name not in self._findings:
            self._findings[name] = search()
        return cast("T", self._findings[name])

    @functools.cached_property
    def reduced(self) -> "Pilot":
        """The pilot of `OrderParameters`; or this one, if the reduction cannot be simulated."""
        with contextlib.suppress(UnsupportedError):
            reduction = chain_of(self.problem, self.request, is_sampled=True)
            return attrs.evolve(self, reduction=reduction)
        return self

    def beside(self, method: Propagator) -> "Pilot":
        """The one that checks this method."""
        return self.reduced if isinstance(method, OrderParameters) else self

    def started_at(self, state: Floats) -> "Pilot":
        """Another, whose members begin there."""
        parts = [constant(x) for x in self.problem.layout.split(state).values()]
        start = RandomGraph(Program.of([], parts), ())
        return attrs.evolve(self, problem=attrs.evolve(self.problem, start_graph=start))

    @functools.cached_property
    def simulated(self) -> tuple[Problem, Request]:
        """What the members follow, and what is recorded of them."""
        own = self.reduction or self
        return own.problem, scouted(own.request) if own.request.wants_extent else own.request

    def lifted(self, law: Law) -> Law:
        """From a law of the members, that of the user's kept components."""
        return self.reduction.lifted(law) if self.reduction else law

    def lifted_method(self, method: Propagator) -> Propagator:
        """The one that a user would name, to run this method on such members."""
        return OrderParameters(method) if self.reduction else method

    @functools.cached_property
    def is_affine(self) -> bool:
        """Whether the rule is, in the state."""
        return is_affine(self.problem)

    @property
    def is_searchable(self) -> bool:
        """Whether to search for other wells and for blow-ups. An affine rule has neither.

        A search puts members at arbitrary states, which in a reduction may stand for no weights.
        """
        return not (self.reduction or self.is_affine)

    @functools.cached_property
    def step_cost(self) -> float:
        """Roughly the seconds of one member's step. Nothing is compiled for this."""
        return sample_cost(self.simulated[0].increment_graph)

    @functools.cached_property
    def longest_wait(self) -> float:
        """The steps to wait for an exit. Under constant gains, members go on past any ``steps``."""
        return np.inf if self.problem.is_steady else self.request.last_step

    @functools.cached_property
    def sample(self) -> Sample:
        """For the whole request. It gets its first members from `first`, if they fit."""
        problem, request = self.simulated
        paths = SCOUTS if request.wants_extent else 0
        if request.verb == "evolve":
            return Transient(problem, request, self.seed, FEWEST, paths)
        simulator = Simulator(problem, request, self.seed, FEWEST)
        if request.verb == "first_passage":
            horizon = max(self.seconds / (FEWEST * simulator.cost), 1)
            return Exits(simulator, int(min(horizon, self.longest_wait)))
        # Fewer searchers judge a drift less well, but get further. They fill whole vectors.
        search = simulator.cost * max(RELAXATIONS / problem.slowest_gain, _SHORTEST_SEARCH)
        searchers = np.clip(self.seconds / 2 / search, FEWEST // 2, FEWEST_SEARCHERS)
        return TimeAverages(simulator, int(searchers) // 16 * 16, paths)

    @functools.cached_property
    def first(self) -> Sample | None:
        """`sample`, as far as it gets in the pilot's time; None if it cannot begin, or fails."""
        return self._guarded(getattr(self, f"_{self.request.verb}"))

    @functools.cached_property
    def _early(self) -> Sample | None:
        """In place of a run that is too dear, a look at some of its early steps."""
        return None if self.first or self.failure else self._guarded(self._early_steps)

    @property
    def has_begun(self) -> bool:
        """Whether `sample` has members: its own, or those that `Auto` has added."""
        is_made = self.first or "sample" in vars(self)  # to make it would compile it
        return bool(is_made and not self.failure and self.sample.members)

    @property
    def samples(self) -> list[Sample]:
        """All that has been run."""
        return [x for x in (self._early, self.sample if self.has_begun else None) if x]

    def _guarded(self, run: Callable[[Workers], Sample | None]) -> Sample | None:
        """A failure of the members is a finding. An untraced function may raise anything."""
        try:
            with Workers(1, None, False, 0) as workers:
                return run(workers)
        except Exception as error:
            is_untraced = self.problem.increment_graph.program.calls or self.request.graph.calls
            is_foreseen = isinstance(error, ConvergenceError | UnsupportedError | MemoryError)
            if not (is_untraced or is_foreseen):
                raise
            self.failure = error
            return None

    def _filled(self, sample: Sample, seconds: float, workers: Workers) -> Sample:
        """With as many more members as fit in this time."""
        most = SCOUTS if self.request.wants_extent else _MOST
        members = min(max(sample.members + sample.affordable(seconds), FEWEST), most)
        if members > WORTHWHILE * sample.members:
            sample.grow(members, workers)
        return sample

    def _evolve(self, workers: Workers) -> Sample | None:
        """The rough cost comes first, so that a hopeless run is not compiled."""
        rough_cost = FEWEST * self.request.last_step * self.step_cost
        if rough_cost > 2 * self.seconds or self.sample.cost(FEWEST) > self.seconds:
            return None
        return self._filled(self.sample, self.seconds, workers)

    def _early_steps(self, workers: Workers) -> Sample | None:
        """Some of the steps within reach; and, if later ones are wanted, the reach and its half."""
        problem, request = self.simulated
        assert request.steps is not None
        reach = int(np.clip(self.seconds / (FEWEST * self.step_cost), 2, request.last_step))
        if problem.is_steady:  # once members have forgotten their start, more of them tell more
            reach = int(min(reach, max(reach / _SHORTENED, RELAXATIONS / problem.slowest_gain)))
        for rows in _ROWS:
            steps = request.steps[request.steps <= reach]
            if len(steps) > rows:
                steps = steps[checkpoints(np.array([len(steps) - 1]), rows)]
            steps = np.union1d(steps, [reach // 2, reach] if reach < request.last_step else reach)
            early = attrs.evolve(request, steps=steps, covariance=False, axes=())
            sample = Transient(problem, early, self.seed, FEWEST)
            cost = sample.cost(FEWEST)
            if cost <= _OVERRUN * self.seconds:
                return self._filled(sample, self.seconds, workers)
            # If the records were dear, and not the steps, half the reach is short enough.
            affordable = max(self.seconds / cost, self.step_cost / sample.simulator.cost / 2)
            reach = max(int(reach * affordable), 2)
        return None

    def _stationary(self, workers: Workers) -> Sample:
        """Two thirds of the time are for the burn-in, and one for more members."""
        sample = self.sample
        assert isinstance(sample, TimeAverages)
        sample.search(workers, self.seconds * 2 / 3)
        # The searchers have made much of their way already, so they cost less than is stated.
        if sample.is_settled and sample.cost(sample.searchers) <= 2 * self.seconds:
            members = sample.searchers + sample.affordable(self.seconds / 3)
            sample.grow(min(members, SCOUTS), workers)
        return sample

    def _first_passage(self, workers: Workers) -> Sample:
        sample = self.sample
        assert isinstance(sample, Exits)
        if self.longest_wait or self.request.steps is not None:
            self.wait(sample, workers)
            if np.isfinite(sample.times).all():
                self._filled(sample, self.seconds - sample.cost(FEWEST), workers)
        return sample

    def wait(self, sample: Exits, workers: Workers, members: int = FEWEST) -> None:
        """Follow the first members. If they all leave, later ones get ample time."""
        sample.grow(members, workers)
        longest = sample.times.max()
        if np.isfinite(longest):
            sample.horizon = int(min(_PATIENCE * (longest + 1), self.longest_wait))

    def passage_time(self) -> float:
        """Roughly the mean, as for an exponential law: all steps over all exits. NaN for none."""
        if not (self.has_begun and isinstance(self.sample, Exits)):
            return np.nan
        exits = int(np.isfinite(self.sample.times).sum())
        return self.sample.members * self.sample.steps / (exits or np.nan)
