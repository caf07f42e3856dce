"""`stationary` by simulation: a time average for each member, after a burn-in that is checked.

Members are independent, so the scatter of their time averages gives an honest standard error,
however correlated the steps are.
"""

from __future__ import annotations

import functools
import math
import operator

import attrs
import numpy as np

from masterflow._errors import ConvergenceError, warn
from masterflow._numerics.moments import Moments
from masterflow._problem.law import Law
from masterflow._propagators.monte_carlo.simulator import Block, Simulator
from masterflow._propagators.monte_carlo.tails import Extremes, warn_of_tails
from masterflow._propagators.monte_carlo.tally import Tally, describe
from masterflow._propagators.monte_carlo.windows import SHORTEST, Halves, window
from masterflow._propagators.monte_carlo.workers import Tick, Workers, blocks_of

# The search for a burn-in gives up after about four times this many steps.
LONGEST, LONGEST_UNCOMPILED = SHORTEST * 2**11, SHORTEST * 2**4
FEWEST_PILOTS, MOST_PILOTS = 128, 1024
_PATIENCE = 4  # doublings that members get to forget their start, once nothing drifts


@attrs.frozen(eq=False)
class _Summary:
    tally: Tally  # over all samples
    averages: Moments  # over the members' time averages
    halves: Halves

    def __add__(self, other: _Summary) -> _Summary:
        return _Summary(
            self.tally + other.tally, self.averages + other.averages, self.halves + other.halves
        )


def stationary(
    simulator: Simulator, workers: Workers, members: int, paths: int, burn_in: int | None
) -> Law:
    """The law of the members over two windows after the burn-in."""
    request = simulator.request
    with np.errstate(all="ignore"):
        if burn_in is None:
            start, length, doubt = _choose_burn_in(simulator, workers, members)
        else:
            start, doubt = burn_in, None
            length = SHORTEST * 2 ** math.ceil(math.log2(max(burn_in / (2 * SHORTEST), 1)))
        summary = _measure(simulator, workers, members, paths, start, length)
        halves = summary.halves
        if burn_in is not None and members < FEWEST_PILOTS // 2:  # too few to judge by
            halves = _measure(simulator, workers, FEWEST_PILOTS, 0, start, length).halves
        doubt = doubt or _doubt(halves, start)
    if doubt:
        warn(doubt)
    tally, moments = summary.tally, summary.tally.moments
    warn_of_tails(request, tally.extremes, moments.mean, moments.variance, moments.count)
    return Law(
        mean=moments.mean,
        variance=moments.variance,
        diverged=np.zeros(1),
        covariance=moments.covariance if request.covariance else None,
        mass=tally.counts / moments.count,
        mean_stderr=summary.averages.stderr,
        paths=tally.paths.mT if paths else None,
        details={"burn_in": start, "averaged_steps": 2 * length},
    )


def _doubt(halves: Halves, start: int) -> str | None:
    if halves.drifts(false_alarm=1e-5):
        return (
            f"The ensemble still drifts after a burn-in of {start:,} steps, so this is not yet its "
            "stationary law, if it has one. Give MonteCarlo a longer burn_in."
        )
    return _remembering(start) if halves.remembers(0.6) else None


def _remembering(start: int) -> str:
    return (
        f"After a burn-in of {start:,} steps the members still keep their places. If they can "
        "never mix, this is the right mixture. If they mix slowly, as between deep wells, it is "
        "not yet the stationary law: give MonteCarlo a longer burn_in."
    )


def _choose_burn_in(
    simulator: Simulator, workers: Workers, members: int
) -> tuple[int, int, str | None]:
    """Double two windows on a pilot ensemble until they agree and members forget their places.

    Returns the burn-in, which includes those windows as a margin, their length, and any doubt.
    """
    pilots = (
        min(max(members, FEWEST_PILOTS), MOST_PILOTS) if simulator.is_compiled else FEWEST_PILOTS
    )
    blocks = [simulator.start(own) for own in blocks_of(pilots)]
    scale = np.max(
        [abs(block.rows[: simulator.problem.size]).max(axis=1) for block in blocks], axis=0
    )
    start, length, quiet_rounds = SHORTEST, SHORTEST, 0
    while True:
        work = functools.partial(_pilot, simulator, pilots, start, length)
        results = list(workers.map(work, blocks, pilots * (start + 2 * length - blocks[0].step)))
        blocks = [block for _, block in results]
        halves = functools.reduce(operator.add, (own for own, _ in results))
        halves = attrs.evolve(halves, scale=np.maximum(scale, halves.scale))
        start, drifts = start + 2 * length, halves.drifts(false_alarm=0.02)
        if not drifts and not halves.remembers(0.25):
            return start, length, None
        quiet_rounds = 0 if drifts else quiet_rounds + 1
        is_last = length >= (LONGEST if simulator.is_compiled else LONGEST_UNCOMPILED)
        if quiet_rounds > _PATIENCE or (is_last and not drifts):
            return start, length, _remembering(start)
        if is_last and halves.change < 0.05:
            return (
                start,
                length,
                (
                    f"After {start:,} steps, averages over long windows still differ by "
                    f"{halves.change:.1g} standard deviations. The result is no better than that."
                ),
            )
        if is_last:
            raise ConvergenceError(
                f"The ensemble still drifts or spreads after {start:,} steps: it has no stationary "
                "law, or reaches it later. Follow it with evolve, or give MonteCarlo a burn_in."
            )
        length *= 2


def _pilot(
    simulator: Simulator, pilots: int, start: int, length: int, block: Block, tick: Tick
) -> tuple[Halves, Block]:
    """The block comes back too, since another process advances only its own copy."""
    return _summarise(simulator, tick, pilots, 0, start, length, True, block).halves, block


def _measure(
    simulator: Simulator, workers: Workers, members: int, paths: int, start: int, length: int
) -> _Summary:
    def work(own: slice, tick: Tick) -> _Summary:
        return _summarise(
            simulator, tick, members, paths, start, length, False, simulator.start(own)
        )

    summaries = workers.map(work, blocks_of(members), members * (start + 2 * length))
    return functools.reduce(operator.add, summaries)


def _summarise(
    simulator: Simulator,
    tick: Tick,
    members: int,
    paths: int,
    start: int,
    length: int,
    is_pilot: bool,
    block: Block,
) -> _Summary:
    """Take a block through two windows. A pilot looks at the state alone."""
    request, size = simulator.request, simulator.problem.size
    crossed = size * (request.covariance and not is_pilot)
    scale = abs(block.rows[:size]).max(axis=1)
    pooled, over_time = [], []
    counts, highest, lowest = (
        np.zeros((1, request.slots), np.int64),
        np.array(-np.inf),
        np.array(np.inf),
    )
    for first in (start, start + length):
        own = []
        for states in simulator.visit(block, window(first, length), tick):
            if block.failure:
                raise ConvergenceError(f"There is no stationary law. {describe(block.failure)}")
            values = states if is_pilot else request.measure(states)
            together = values.swapaxes(0, 1).reshape(1, values.shape[1], -1)
            own.append(Moments.of(np.moveaxis(values, 0, -1)))
            pooled.append(Moments.of(together, crossed))
            own, pooled = (
                [functools.reduce(operator.add, own)],
                [functools.reduce(operator.add, pooled)],
            )
            highest, lowest = (
                np.maximum(highest, values.max(axis=0)),
                np.minimum(lowest, values.min(axis=0)),
            )
            counts += 0 if is_pilot else request.histogram(together)
        over_time += own
    means = np.array([x.mean for x in over_time])
    variances = np.array([x.squares / x.count for x in over_time])
    tally = Tally(
        moments=pooled[0],
        counts=counts,
        diverged=np.zeros(1, np.int64),
        extremes=Extremes.of(highest[None], lowest[None], members),
        paths=values[-1:, :, block.members < paths],
        failure=None,
    )
    scale = np.maximum(scale, np.maximum(highest, -lowest)[:size].max(axis=1))
    halves = Halves(means[:, :size], variances[:, :size], scale)
    return _Summary(tally, Moments.of(means.mean(axis=0)[None]), halves)
