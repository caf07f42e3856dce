"""`first_passage` by simulation: each member is followed until it leaves, or until a horizon."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Passage
from masterflow._simulation.sample import Sample, sampling_error
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.tails import Extremes, Tails, watched
from masterflow._simulation.tally import Tally, divergence, witnesses
from masterflow._simulation.unmet import binomial_error
from masterflow._simulation.workers import Tick, Workers

_INSIDE = -2  # the carried row that says so; the last one counts the steps
_DROPPING = 480  # calls of NumPy for a block: 60 in each of about 8 pauses, to drop those that left


@attrs.frozen(eq=False)
class _ExitTally(Tally):
    """Its witnesses are starts, since a rare datum does its work before the exit."""

    at_exit: Moments | None  # of those that have left, if any have
    steps: float  # that all its members took
    times: list[Floats]  # of each block; inf for a member that is still inside
    failure_times: list[Floats]  # the same, but inf too for one that left with a finite state


class Exits(Sample):
    """The step at which members leave, and their state then. They get until the ``horizon``."""

    _total: _ExitTally

    def __init__(self, simulator: Simulator, horizon: int, paths: int = 0) -> None:
        super().__init__(simulator, simulator.request, paths)
        self.horizon = horizon

    @property
    def times(self) -> Floats:
        """Inf for a member that is still inside."""
        return np.concatenate(self._total.times)

    @property
    def steps(self) -> float:
        return self._total.steps / self.members if self.members else self.horizon

    def _looking(self, members: int) -> float:
        return members * self.simulator.look_cost + in_numpy(_DROPPING, members / 4)

    def _tallies(self, members: int, workers: Workers) -> Iterator[Tally]:
        work = functools.partial(_tally, self.simulator, self.horizon, self.paths, members)
        blocks = self.simulator.blocks(self.members, members)
        return workers.map(work, blocks, (members - self.members) * self.horizon)

    def _tails(self, law: Law) -> Tails:
        count = np.isfinite(self.times).sum()
        return self._total.extremes.tails(self.request, law.mean, law.variance, count)

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        request = self.request
        members = self.members
        times = self.times
        failure_times = np.concatenate(self._total.failure_times)
        failed = np.isfinite(failure_times).mean()
        censored = np.isinf(times).mean()
        steps = np.array([self.horizon]) if request.steps is None else request.steps
        diverged = share_by_step(failure_times, steps)
        survival = np.where(diverged, np.nan, 1 - share_by_step(times, steps))
        time = moments_by_member(np.where(censored or failed, np.nan, times)[None, None])
        at_exit = self._total.at_exit
        if failed or not at_exit:
            at_exit = moments_by_member(np.full((1, len(request.kept), 1), np.nan))

        (can_differ,) = self._can_differ
        bounded = [x.component for x in request.leaves]
        is_random: bool = can_differ[: self.problem.size].any() or can_differ[bounded].any()

        def error_of(share: Floats | float) -> Floats:
            return binomial_error(share, members) * is_random

        of_time = sampling_error(time)
        law = self._law_of(
            at_exit,
            mean_stderr=at_exit.stderr,
            diverged=diverged,
            passage=Passage(
                mean=time.mean.item(),
                variance=time.variance.item(),
                mean_stderr=time.stderr.item(),
                probability=np.nan if failed else 1 - censored,
                survival=None if request.steps is None else survival,
            ),
            uncertainty=sampling_error(
                at_exit,
                # Where all members agree, another may still take a step more, or less.
                passage=np.maximum(of_time.mean, error_of(0.0)).item(),
                passage_variance=np.maximum(of_time.variance, error_of(0.0)).item(),
                passage_probability=censored + error_of(censored),
                survival=error_of(survival),
                diverged=error_of(diverged),
            ),
        )
        if failed:
            first = int(failure_times.min()), int(failure_times.argmin())
            law = law.noting(divergence(first, failed))
        if censored:
            message = (
                f"{100 * censored:.3g}% of the members are still inside after {self.horizon:,} "
                "steps. So passage_mean and passage_variance are NaN, and the moments at the exit, "
                "which are of those that left, have the uncertainty inf. Ask for more steps."
            )
            law = law.noting(Diagnostic("censored", message))
        return law

    def law(self) -> Law:
        """Those that are still inside may leave anywhere."""
        law = super().law()
        return law.at_least(mean=np.inf, variance=np.inf) if law.has({"censored"}) else law


def share_by_step(times: Floats, steps: Integers) -> Floats:
    """The share of the times that are at most each of the steps."""
    return np.searchsorted(np.sort(times), steps, side="right") / len(times)


def _tally(
    simulator: Simulator, horizon: int, paths: int, members: int, own: slice, tick: Tick
) -> _ExitTally:
    """That of one block, among so many members."""
    request = simulator.request
    block = simulator.start(own)
    starts = witnesses(block.state)
    spend(len(block.members) * simulator.look_cost)
    simulator.advance_while(block, _INSIDE, horizon, tick)
    inside, clock = block.rows[_INSIDE:]
    tick(int(np.sum(horizon - clock)))  # the steps that were not needed
    times = np.where(inside, np.inf, clock)
    values = request.narrowed(request.measure(np.where(inside, np.nan, block.seen)))[None]
    at_exit = values[..., inside == 0]
    extremes = at_exit[:, watched(request)]
    return _ExitTally(
        states=starts[None],
        paths=values[..., block.members < paths],
        members=len(times),
        extremes=Extremes.of(extremes, extremes, members),
        at_exit=None if inside.all() else simulator.moments(at_exit),
        steps=clock.sum(),
        times=[times],
        failure_times=[np.where(block.has_failed, times, np.inf)],
    )
