"""`first_passage` by simulation."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Passage
from masterflow._simulation.sample import Sample, sampling_error
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tails import Extremes, Tails, tails_of, watched
from masterflow._simulation.tally import divergence
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.unseen import Seen, witnesses
from masterflow._simulation.workers import Tick, Workers

_PAUSES = 8  # of a block, to drop the members that have left


class Exits(Sample):
    """The step at which members leave, and their state then. They get until the ``horizon``."""

    def __init__(self, simulator: Simulator, horizon: int, paths: int = 0) -> None:
        super().__init__(simulator, simulator.request, paths)
        self.horizon = horizon
        self._times: list[Floats] = []
        self._broken: list[Floats] = []  # the same, but inf for those that leave finite
        self._followed = np.empty((len(self.request.kept), paths))
        self._at_exit: Moments | None = None
        self._extremes: Extremes | None = None

    @property
    def times(self) -> Floats:
        """Inf for a member that is still inside."""
        return np.concatenate(self._times)

    @property
    def steps(self) -> float:
        return self._steps if self.members else self.horizon

    def _seen(self, law: Law) -> Seen:
        """Rare data are tried on the start, since a datum does its work before the exit."""
        tails = Tails(np.zeros((2, *law.mean.shape), bool), np.zeros(law.mean.shape, bool))
        count = self._at_exit.count if self._at_exit else 1
        if self._extremes:
            tails = tails_of(self.request, self._extremes, law.mean, law.variance, count)
        return Seen(np.zeros(1, int), self._starts, tails, count, np.full(1, self.steps))

    @functools.cached_property
    def _starts(self) -> Floats:
        return witnesses(self.simulator.start(slice(0, 16)).rows[: self.problem.size])[None]

    def _looking(self, members: int) -> float:
        return members * self.simulator.look_cost + _PAUSES * in_numpy(60, members / 4)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_times": [], "_broken": []}  # a worker needs none of the others

    def _run(self, blocks: Sequence[slice], workers: Workers) -> None:
        members = blocks[-1].stop
        results = workers.map(self._follow, blocks, (members - self.members) * self.horizon)
        for own, (times, values) in zip(blocks, results, strict=True):
            waited = np.minimum(times, self.horizon).sum()
            self._steps = (self.members * self.steps + waited) / own.stop
            self.members = own.stop
            is_finite = np.isfinite(values[: self.problem.size]).all(axis=0)
            self._times.append(times)
            self._broken.append(np.where(is_finite, np.inf, times))
            values = self.request.narrowed(values)
            self._followed[:, own] = values[:, : self._followed[:, own].shape[1]]
            if (has_left := np.isfinite(times)).any():
                gone = values[None, :, has_left]
                moments = self.simulator.moments(gone)
                gone = gone[:, watched(self.request)]
                ends = Extremes.of(gone, gone, members)
                self._at_exit = self._at_exit + moments if self._at_exit else moments
                self._extremes = self._extremes + ends if self._extremes else ends

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        request, members, at_exit = self.request, self.members, self._at_exit
        times, broken = self.times, np.concatenate(self._broken)
        is_broken = np.isfinite(broken)
        censored = np.isinf(times).mean()
        if at_exit is None or is_broken.any():
            at_exit = moments_by_member(np.full((1, len(request.kept), 1), np.nan))
        time = moments_by_member(np.where(censored or is_broken.any(), np.nan, times)[None, None])
        found = []
        if is_broken.any():
            found.append(divergence((int(broken.min()), int(broken.argmin())), is_broken.mean()))
        if censored:
            message = (
                f"{100 * censored:.3g}% of the members are still inside after {self.horizon:,} "
                "steps. So passage_mean and passage_variance are NaN, and the moments at the exit, "
                "which are of those that left, have the uncertainty inf. Ask for more steps."
            )
            found.append(Diagnostic("censored", message))
        steps = np.array([self.horizon]) if request.steps is None else request.steps

        def share_by_step(events: Floats) -> Floats:
            return np.searchsorted(np.sort(events), steps, side="right") / members

        diverged = share_by_step(broken[is_broken])
        survival = np.where(diverged, np.nan, 1 - share_by_step(times))
        is_random = self.unseen.is_random(np.ones(1))[0, : self.problem.size].any()
        of_time = sampling_error(time)
        unmet = is_random * binomial_error(0.0, members)  # a member may take a step more, or less
        errors = attrs.evolve(
            sampling_error(at_exit),
            passage=np.maximum(of_time.mean, unmet).item(),
            passage_variance=np.maximum(of_time.variance, unmet).item(),
            passage_probability=censored + is_random * binomial_error(censored, members),
            survival=is_random * binomial_error(survival, members),
            diverged=is_random * binomial_error(diverged, members),
        )
        law = Law(
            mean=at_exit.mean,
            variance=at_exit.variance,
            mean_stderr=at_exit.stderr,
            uncertainty=errors,
            diverged=diverged,
            paths=self._followed.T[None] if self.paths else None,
            passage=Passage(
                mean=time.mean.item(),
                variance=time.variance.item(),
                mean_stderr=time.stderr.item(),
                probability=np.nan if is_broken.any() else 1 - censored,
                survival=None if request.steps is None else survival,
            ),
        )
        return law.noting(*found)

    def law(self) -> Law:
        """Those that are still inside may leave anywhere."""
        law = super().law()
        return law.at_least(mean=np.inf, variance=np.inf) if law.has({"censored"}) else law

    def _follow(self, own: slice, tick: Tick) -> tuple[Floats, Floats]:
        """Each member's passage time (inf if it stays), and its quantities then (or NaN)."""
        simulator, last = self.simulator, self.horizon
        block = simulator.start(own)
        size = len(simulator.seen(block))
        times = np.full(len(block.members), np.inf)
        states = np.full((size, len(block.members)), np.nan)
        spend(len(times) * simulator.look_cost)
        while True:
            *_, inside, clock = block.rows
            gone = block.members[inside == 0] - own.start
            times[gone], states[:, gone] = clock[inside == 0], block.rows[:size, inside == 0]
            tick(len(gone) * (last - block.step))
            if not inside.any() or block.step == last:
                return times, self.request.measure(states)
            block = block.select(np.flatnonzero(inside))  # those that left cost nothing more
            patience = block.step // 2 + (32 if simulator.is_compiled else 1)
            count = min(last - block.step, simulator.steps_at_once(block), patience)
            simulator.advance(block, count)
            tick(count * len(block.members))
