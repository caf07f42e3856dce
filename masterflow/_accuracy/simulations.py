"""The simulations of `Auto`: the pilot, grown in stages; or splitting, for a rare exit."""

import abc
import math
from typing import ClassVar

import attrs
import numpy as np

from masterflow._accuracy.goal import Stage, too_slow
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import solve
from masterflow._accuracy.pilot import FEWEST, RELAXATIONS, WORTHWHILE, Pilot
from masterflow._accuracy.scales import Figure
from masterflow._accuracy.verdict import Verdict
from masterflow._cost import counted
from masterflow._errors import UnsupportedError
from masterflow._problem import Uncertainty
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
# The others were found by trial.
OVERSTATED = 4  # times; a stated cost may be so much too high
_LARGEST_STAGE = 20  # times the members; a small sample gives a noisy guess of those needed
_SMALLEST_STAGE = 1.05  # times the members
_MARGIN = 1.15  # times the members that seem needed, so that one more stage is seldom
_SPLITTING_MARGIN = 1.3  # the same, where a stage cannot build on the last
_AMPLE = 40_000  # members; they show the level of a gap in a law to 0.5%
_LONGER = 8  # times the wait for an exit, in each try
_FIRST_MEMBERS = 1 / 3  # of the usual time that is left, for the first members of a run
_FOR_BURN_IN = 0.6  # of the longest time that is left
_FIRST_SPLITTING = (128, 1024)  # its fewest and most members
_FIRST_SECONDS = 1.0  # its stated cost at most; it may take ten times as long
_FIRST_LIMIT = 2 / 3  # of the longest time that is left, after which it is given up


@attrs.define(eq=False)
class Simulation(abc.ABC):
    """One whose share falls as one over the root of its members."""

    kind: ClassVar[Sampling]
    pilot: Pilot
    verdict: Verdict | None = None  # the latest
    members: int = 0  # behind it

    def _members_for(self, share: float) -> float:
        """In all."""
        assert self.verdict
        ratio = self.verdict.share / share
        return self.members * ratio * ratio  # a power would raise an OverflowError

    @abc.abstractmethod
    def cost_to(self, share: float) -> float:
        """Roughly the further seconds until its targets are within this share."""

    @abc.abstractmethod
    def improve(self, stage: Stage) -> bool:
        """Take a stage. False if none that helps fits in its time."""


class Growth(Simulation):
    """The pilot's own members, and more like them."""

    kind = MonteCarlo()

    def look(self) -> None:
        """Take the verdict on the members so far, if they have an answer."""
        pilot = self.pilot
        if not pilot.has_begun or self._waiting:
            return
        sample = pilot.sample
        request = pilot.request
        self.members = sample.members
        method: Sampling = MonteCarlo(members=self.members)
        has_waited = isinstance(sample, Exits) and request.last_step < sample.times.max() < np.inf
        # Past `steps`, as Splitting does by name for an exit that is not rare.
        if has_waited and not Reruns.kind._refusals(*pilot.simulated):
            method = Splitting(members=self.members // DIRECT)
        law = with_origin(sample.law(), sample.simulator)
        if request.wants_extent:
            law = with_extent(law, sample.problem, sample.request)
        self.verdict = verdict = judge(pilot.lifted_method(method), pilot.lifted(law), pilot)

        of_chances = sample.independent**-0.5  # no probability is less certain than this
        # A target in which all members agree may be an event that none has met.
        is_unanimous = pilot.scales.targets[0] & (verdict.law.variance[-1] == 0)
        is_unmet = sample.is_random and is_unanimous.any()
        if request.quantiles:
            self.verdict = verdict = self._with_quantiles(verdict)
        has_only_chances = law.has({"diverged", "censored"}) and not request.quantiles
        if has_only_chances:
            self.verdict = verdict._replace(share=of_chances)
        elif request.is_binned or (law.passage and request.last_step) or is_unmet or verdict.lost:
            self.verdict = verdict._replace(share=max(verdict.share, of_chances))

    def _with_quantiles(self, verdict: Verdict) -> Verdict:
        """They are worth more members where the moments are lost, but not where they are flat."""
        law = verdict.law
        errors = law.errors

        def worst(errors: Uncertainty) -> Figure:
            return self.pilot.scales.worst_target(
                attrs.evolve(law, uncertainty=errors), law.variance
            )

        if verdict.lost or law.has({"diverged"}):
            none = np.zeros(law.mean.shape)
            errors = attrs.evolve(errors, mean=none, variance=none)
        is_stuck = law.is_flat & (self.pilot.sample.independent > _AMPLE)
        others = attrs.evolve(errors, quantiles=np.where(is_stuck, 0.0, errors.quantiles))
        return verdict._replace(target=worst(errors), share=worst(others).share)

    @property
    def _waiting(self) -> Exits | None:
        """The sample, if some members are still inside and may be followed for longer."""
        pilot = self.pilot
        if pilot.has_begun and isinstance(pilot.sample, Exits):
            is_early = pilot.sample.horizon < pilot.longest_wait
            return pilot.sample if is_early and np.isinf(pilot.sample.times).any() else None
        return None

    def cost_to(self, share: float) -> float:
        pilot = self.pilot
        if pilot.request.verb == "evolve" and not pilot.has_begun:  # nothing is compiled for this
            return _LEAST * pilot.request.last_step * pilot.step_cost
        sample = pilot.sample
        if exits := self._waiting:
            steps = (2 / share) ** 2 * pilot.passage_time()  # such times scatter as their mean
            if np.isnan(steps):  # none has left, so guess at two more tries
                steps = _LEAST * _LONGER**2 * exits.horizon
            return steps * sample.simulator.cost
        if isinstance(sample, TimeAverages) and not sample.is_settled:
            steps = max(2 * sample.steps, RELAXATIONS / sample.problem.slowest_gain)
            return max(1 / share**2, sample.searchers) * steps * sample.simulator.cost
        if not self.verdict:
            return sample.cost(FEWEST)
        more = self._members_for(share) - sample.members
        if more > MAX_MEMBERS:
            return math.inf
        return sample.cost(math.ceil(more)) if more > 0 else 0.0

    def improve(self, stage: Stage) -> bool:
        pilot = self.pilot
        if pilot.request.verb == "evolve" and not pilot.has_begun:
            self._require_time(self.cost_to(stage.share) / OVERSTATED, stage)
        with self.kind._workers(pilot.sample.simulator) as workers:
            if exits := self._waiting:
                self._wait_longer(exits, stage, workers)
            elif not pilot.has_begun:
                pilot.sample.grow(self._first_members(stage, workers), workers)
            elif members := self._next_members(stage):
                pilot.sample.grow(members, workers)
            else:
                return False
        self.look()
        return True

    def _require_time(self, cost: float, stage: Stage) -> None:
        if cost > max(stage.longest, 2 * self.pilot.seconds):
            raise UnsupportedError(too_slow(cost))

    def _first_members(self, stage: Stage, workers: Workers) -> int:
        """Where they were too dear for the pilot. A stationary law gets its burn-in here."""
        sample = self.pilot.sample
        if not isinstance(sample, TimeAverages):
            self._require_time(sample.cost(_LEAST), stage)
            return min(max(sample.affordable(_FIRST_MEMBERS * stage.usual), _LEAST), FEWEST)
        seconds = _FOR_BURN_IN * stage.longest
        if not sample.halves:  # it needs one round of the search, and as long again to average
            self._require_time(2 * sample.round_cost, stage)
            seconds = max(seconds, sample.round_cost)
        sample.search(workers, seconds)
        if not sample.is_settled:
            sample.end_search()
        return sample.searchers

    def _next_members(self, stage: Stage) -> int:
        """In all; 0 if more would not help."""
        sample = self.pilot.sample
        wanted = self._members_for(stage.share)
        members = min(
            _MARGIN * wanted + _LEAST,
            _LARGEST_STAGE * self.members,
            SCOUTS if self.pilot.request.wants_extent else MAX_MEMBERS,
            self.members + sample.affordable(stage.seconds),
        )
        least = max(min(_SMALLEST_STAGE * self.members, wanted), self.members + 1)
        return int(members) if self.members < wanted < math.inf and int(members) >= least else 0

    def _wait_longer(self, exits: Exits, stage: Stage, workers: Workers) -> None:
        """With a few members, anew. If that is too dear, no further than the user's ``steps``."""
        pilot = self.pilot
        step_cost = _LEAST * exits.simulator.cost  # of the few
        inside = max(np.isinf(exits.times).mean(), 1 / _LEAST)
        horizon = int(min(_LONGER * exits.horizon, pilot.longest_wait))
        cost = inside * horizon * step_cost
        is_dear = cost > min(_LONGER * pilot.request.last_step * step_cost, stage.longest / 2)
        if is_dear and pilot.request.steps is not None:
            pilot.longest_wait = horizon = pilot.request.last_step
            cost = inside * horizon * step_cost
        self._require_time(cost, stage)
        pilot.sample = Exits(exits.simulator, horizon)
        # A straggler among many members would not be met again among a few.
        members = max(exits.members, _LEAST) if self.verdict else _LEAST
        with counted(max(stage.longest, 2 * cost)):
            pilot.wait(pilot.sample, workers, members)


class Reruns(Simulation):
    """Splitting, which cannot grow, since its replicas are made for one number of members."""

    kind = Splitting()
    _member_cost: float  # the seconds of the last run, for each member

    def cost_to(self, share: float) -> float:
        if not self.verdict:
            return Splitting(members=_FIRST_SPLITTING[0])._cost(*self.pilot.simulated)
        members = self._members_for(share)
        return self._member_cost * members if members > self.members else 0.0

    def improve(self, stage: Stage) -> bool:
        pilot = self.pilot
        if self.verdict:
            wanted = _SPLITTING_MARGIN * self._members_for(stage.share)
            members = min(wanted, _LARGEST_STAGE * self.members, stage.seconds / self._member_cost)
            if math.isinf(wanted) or int(members) < WORTHWHILE * self.members:
                return False
            limit = WORTHWHILE * stage.seconds
        else:
            times = min(stage.usual / 4, _FIRST_SECONDS) / self.cost_to(stage.share)
            members = np.clip(times * _FIRST_SPLITTING[0], *_FIRST_SPLITTING)
            limit = _FIRST_LIMIT * stage.longest
        method = pilot.lifted_method(Splitting(members=int(members), seed=pilot.seed))
        with counted(limit) as meter:
            law = solve(method, pilot.problem, pilot.request)
        self.members = int(members)
        self._member_cost = meter.spent / self.members
        self.verdict = judge(method, law, pilot)
        return True
