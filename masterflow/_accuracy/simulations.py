"""The simulations of `Auto`: the pilot, grown in stages; or splitting, for a rare exit."""

import abc
import math
from typing import ClassVar

import attrs
import numpy as np

from masterflow._accuracy.goal import Answer, Stage, named, too_slow
from masterflow._accuracy.judge import judge_sample, solve
from masterflow._accuracy.pilot import FEWEST, RELAXATIONS, Pilot
from masterflow._accuracy.scales import Scales
from masterflow._cost import counted
from masterflow._errors import UnsupportedError
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Propagator
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._propagators.splitting import Splitting
from masterflow._propagators.splitting.search import DIRECT
from masterflow._simulation.extent import SCOUTS, with_extent
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import MAX_MEMBERS
from masterflow._simulation.sampling import Sampling, with_origin
from masterflow._simulation.stationary import TimeAverages
from masterflow._simulation.workers import Workers

_LEAST = 8  # members; Student's factor is then 2.4
_STAGE = 20  # times the members; a small sample gives a noisy guess of those needed
_MARGIN = 1.15  # times those that seem needed, so that one more stage is seldom
_LONGER = 8  # times the wait, in each try
_PROBE = 1.0  # stated seconds of a first splitting, which may take ten times as many


@attrs.define(eq=False)
class Simulation(abc.ABC):
    """One whose error falls as the root of its members."""

    kind: ClassVar[Sampling]
    pilot: Pilot
    history: list[tuple[int, Answer]] = attrs.Factory(list)  # with the members of each

    @property
    def answer(self) -> Answer | None:
        """The latest."""
        return self.history[-1][1] if self.history else None

    def _on_the_model(self, method: Propagator) -> Propagator:
        return OrderParameters(method) if self.pilot.chain else method

    def _members_for(self, share: float) -> float:
        """In all."""
        members, answer = self.history[-1]
        ratio = answer.share / share
        return members * ratio * ratio

    @abc.abstractmethod
    def cost_to(self, share: float) -> float:
        """Roughly the further seconds until its targets are within this share."""

    @abc.abstractmethod
    def improve(self, stage: Stage) -> bool:
        """Take a stage. False if none that helps fits in its time."""


@attrs.define(eq=False)
class Growth(Simulation):
    """The pilot's own members, and more like them."""

    kind = MonteCarlo()

    def look(self) -> None:
        """Take the answer of the members so far, if they have one."""
        pilot = self.pilot
        if not pilot.has_begun or self._is_waiting:
            return
        sample, request = pilot.sample, pilot.request
        law = with_origin(sample.law(), sample.simulator)
        law = with_extent(law, sample.request) if request.wants_extent else law
        law = pilot.chain.lifted(law) if pilot.chain else law
        law, target, lost, _ = judge_sample(law, pilot)
        scales = Scales(pilot.problem, request)
        # A target in which all members agree may be an event that none has met.
        is_unmet = sample.is_random and (scales.targets[0] & (law.variance[-1] == 0)).any()
        has_chances = request.is_binned or (law.passage and request.last_step) or is_unmet
        chances = sample.independent**-0.5  # no probability is less certain than this
        if law.has({"diverged", "censored"}):
            share = chances
        elif has_chances or lost:
            share = max(target.share, chances)
        else:
            share = target.share
        method: Propagator = MonteCarlo(members=sample.members)
        has_waited = isinstance(sample, Exits) and request.last_step < sample.times.max() < np.inf
        # Past `steps`, as Splitting does by name for an exit that is not rare.
        if has_waited and not Reruns.kind._refusals(*pilot.simulated):
            method = Splitting(members=sample.members // DIRECT)
        answer = Answer(named(self._on_the_model(method)), law, target, share, lost)
        self.history.append((sample.members, answer))

    @property
    def _is_waiting(self) -> bool:
        """Whether members are still inside, and may be followed for longer."""
        pilot = self.pilot
        if pilot.request.verb != "first_passage":
            return False
        assert isinstance(pilot.sample, Exits)
        is_over = pilot.sample.horizon >= pilot.longest_wait
        return not is_over and bool(np.isinf(pilot.sample.times).any())

    def cost_to(self, share: float) -> float:
        pilot = self.pilot
        if pilot.request.verb == "evolve" and not pilot.has_begun:  # nothing is compiled for this
            return _LEAST * pilot.request.last_step * pilot.step_cost
        sample = pilot.sample
        if self._is_waiting:
            assert isinstance(sample, Exits)
            if np.isfinite(
                time := pilot.passage_time()
            ):  # such times scatter as much as their mean
                return (2 / share) ** 2 * time * sample.simulator.cost
            return _LONGER * _LEAST * _LONGER * sample.horizon * sample.simulator.cost
        if isinstance(sample, TimeAverages) and not sample.is_settled:
            steps = max(2 * sample.steps, RELAXATIONS / sample.problem.slowest_gain)
            return max(1 / share**2, sample.searchers) * steps * sample.simulator.cost
        if not self.history:
            return sample.cost(FEWEST)
        more = self._members_for(share) - sample.members
        if more > MAX_MEMBERS:
            return math.inf
        return sample.cost(math.ceil(more)) if more > 0 else 0.0

    def improve(self, stage: Stage) -> bool:
        pilot = self.pilot
        if pilot.request.verb == "evolve" and not pilot.has_begun:
            self._require_time(self.cost_to(stage.share) / 4, stage)
        with self.kind._workers(pilot.sample.simulator) as workers:
            if self._is_waiting:
                self._wait_longer(stage, workers)
            elif not pilot.has_begun:
                self._begin(stage, workers)
            elif members := self._next_members(stage):
                pilot.sample.grow(members, workers)
            else:
                return False
        self.look()
        return True

    def _require_time(self, cost: float, stage: Stage) -> None:
        if cost > max(stage.longest, 2 * self.pilot.seconds):
            raise UnsupportedError(too_slow(cost))

    def _begin(self, stage: Stage, workers: Workers) -> None:
        """The first members, which were too dear for the pilot."""
        sample = self.pilot.sample
        if isinstance(sample, TimeAverages):
            if not sample.halves:
                self._require_time(2 * sample.round_cost, stage)
            sample.search(
                workers, max(stage.longest * 0.6, sample.round_cost * (not sample.halves))
            )
            if not sample.is_settled:
                sample.end_search()
            members = sample.searchers
        else:
            self._require_time(sample.cost(_LEAST), stage)
            members = int(np.clip(sample.affordable(stage.usual / 3), _LEAST, FEWEST))
        sample.grow(members, workers)

    def _wait_longer(self, stage: Stage, workers: Workers) -> None:
        """With a few members, anew. If that is too dear, no further than the user's ``steps``."""
        pilot, sample = self.pilot, self.pilot.sample
        assert isinstance(sample, Exits)
        horizon = int(min(_LONGER * sample.horizon, pilot.longest_wait))
        inside = max(np.isinf(sample.times).mean(), 1 / _LEAST)
        cost = _LEAST * inside * horizon * sample.simulator.cost
        is_cheap = _LEAST * pilot.request.last_step * sample.simulator.cost < cost / _LONGER
        if pilot.request.steps is not None and (is_cheap or cost > stage.longest / 2):
            pilot.longest_wait = horizon = pilot.request.last_step
            cost = _LEAST * inside * horizon * sample.simulator.cost
        self._require_time(cost, stage)
        # A straggler among many members would not be met again among a few.
        members = max(sample.members, _LEAST) if self.history else _LEAST
        pilot.sample = Exits(sample.simulator, horizon)
        with counted(max(stage.longest, 2 * cost)):
            pilot.wait(pilot.sample, workers, members)

    def _next_members(self, stage: Stage) -> int:
        sample, wanted = self.pilot.sample, self._members_for(stage.share)
        most = SCOUTS if self.pilot.request.wants_extent else MAX_MEMBERS
        members = int(min(_MARGIN * wanted + _LEAST, _STAGE * sample.members, most))
        members = min(members, sample.members + sample.affordable(stage.seconds))
        helps = sample.members < wanted < math.inf and members >= min(1.05 * sample.members, wanted)
        return members * (helps and members > sample.members)


@attrs.define(eq=False)
class Reruns(Simulation):
    """Splitting, which cannot grow, since its replicas are made for one number of members."""

    kind = Splitting()
    _cost: float = math.inf  # of the last run, for each member

    def cost_to(self, share: float) -> float:
        if not self.history:
            return Splitting(members=2 * FEWEST)._cost(*self.pilot.simulated)
        members = self._members_for(share)
        return self._cost * members if members > self.history[-1][0] else 0.0

    def improve(self, stage: Stage) -> bool:
        pilot = self.pilot
        if self.history:
            before, wanted = self.history[-1][0], self._members_for(stage.share)
            members = int(min(1.3 * wanted, _STAGE * before, stage.seconds / self._cost))
            if math.isinf(wanted) or members < 1.25 * before:
                return False
        else:
            times = np.clip(min(stage.usual / 4, _PROBE) / self.cost_to(stage.share), 1, 8)
            members = int(2 * FEWEST * times)
        method = self._on_the_model(Splitting(members=members, seed=pilot.seed))
        with counted(1.25 * stage.seconds if self.history else stage.longest * 2 / 3) as meter:
            law = solve(method, pilot.problem, pilot.request)
        self._cost = meter.spent / members
        law, target, lost, _ = judge_sample(law, pilot)
        self.history.append((members, Answer(named(method), law, target, target.share, lost)))
        return True
