"""`stationary` by simulation: a time average for each member, after a burn-in that is checked.

Members are independent, so the scatter of their time averages gives an honest standard error,
however correlated the steps are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._backend.moments import Moments
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Integers
from masterflow._problem import Diagnostic, Law, Uncertainty
from masterflow._propagators.monte_carlo.rare_data import check_atoms
from masterflow._propagators.monte_carlo.simulator import Block, Simulator
from masterflow._propagators.monte_carlo.tails import Extremes, check_tails, watched
from masterflow._propagators.monte_carlo.tally import Tally, describe
from masterflow._propagators.monte_carlo.windows import SHORTEST, Halves, window
from masterflow._propagators.monte_carlo.workers import Tick, Workers

# The search for a burn-in gives up after about four times this many steps.
LONGEST, LONGEST_UNCOMPILED = SHORTEST * 2**11, SHORTEST * 2**4
FEWEST_PILOTS, MOST_PILOTS = 128, 1024
_ENOUGH = 64  # members
_HELD = 2**24  # numbers in all the pilots
_JUDGED = 2**12  # components of one part, by which a drift is judged
_PATIENCE = 4  # doublings that members get to forget their start, once nothing drifts


@attrs.frozen(eq=False)
class _Summary:
    tally: Tally  # over all samples
    averages: (
        Moments  # over the members' time averages of each quantity, and of its squared deviation
    )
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
            start, length, found = _choose_burn_in(simulator, workers, members)
        else:
            start, found = burn_in, []
            length = SHORTEST * 2 ** math.ceil(math.log2(max(burn_in / (2 * SHORTEST), 1)))
        # Members that all sit in one regime of a slow chain look perfectly settled.
        if (settling := simulator.problem.increment_graph.settling) > start:
            if burn_in is None and settling <= 4 * _longest(simulator):
                start, length = settling, max(length, SHORTEST * (settling // SHORTEST // 8))
            else:
                found.append(_unsettled(start, settling))
        # A few members are too few to judge by. And a variance about their own mean lacks the
        # variance of that mean, so they make up for their number with time.
        is_few = members < _ENOUGH
        if is_few and burn_in is not None:
            pilots = _measure(simulator, workers, FEWEST_PILOTS, 0, start, length)
            found += _check_windows(pilots.halves, start)
        length *= 2 ** max(math.ceil(math.log2(_ENOUGH / members)), 0)
        summary = _measure(simulator, workers, members, paths, start, length)
        if not is_few:
            found += [x for x in _check_windows(summary.halves, start) if x not in found]
    tally, moments = summary.tally, summary.tally.moments
    with np.errstate(all="ignore"):
        law, errors = tally.law(request, moments.count), summary.averages.stderr[:, None]
    found += check_tails(
        request, tally.extremes, moments.mean, moments.variance, moments.count, errors[1]
    )
    found += check_atoms(simulator.problem, 2 * length * members)
    law = attrs.evolve(law, mean_stderr=errors[0], uncertainty=2 * Uncertainty(*errors))
    return law.noting(*found, burn_in=start, averaged_steps=2 * length)


def _check_windows(halves: Halves, start: int) -> Iterator[Diagnostic]:
    if halves.drifts(false_alarm=1e-5):
        yield Diagnostic(
            "still_drifting",
            f"The ensemble still drifts after a burn-in of {start:,} steps, so this is not yet its "
            "stationary law, if it has one. Give MonteCarlo a longer burn_in.",
        )
    if halves.remembers(0.6):
        yield _remembering(start)


def _longest(simulator: Simulator) -> int:
    return LONGEST if simulator.is_compiled else LONGEST_UNCOMPILED


def _unsettled(start: int, settling: int) -> Diagnostic:
    return Diagnostic(
        "still_drifting",
        f"The chain of the data needs about {settling:,} steps to forget its start, and the "
        f"burn-in had {start:,}. Leave out its `initial`, or give MonteCarlo a longer burn_in.",
    )


def _remembering(start: int) -> Diagnostic:
    return Diagnostic(
        "slow_mixing",
        f"After a burn-in of {start:,} steps the members still keep their places. If they can "
        "never mix, this is the right mixture. If they mix slowly, as between deep wells, it is "
        "not yet the stationary law: give MonteCarlo a longer burn_in.",
    )


def _choose_burn_in(
    simulator: Simulator, workers: Workers, members: int
) -> tuple[int, int, list[Diagnostic]]:
    """Double two windows on a pilot ensemble until they agree and members forget their places.

    Returns the burn-in, which includes those windows as a margin, their length, and any caveat.
    """
    most = MOST_PILOTS if simulator.is_compiled else FEWEST_PILOTS
    pilots = min(max(members, FEWEST_PILOTS), most, max(_HELD // simulator.problem.size, 16))
    blocks = [simulator.start(own) for own in simulator.blocks(pilots)]
    scale = abs(np.hstack([block.rows[_judged(simulator)] for block in blocks])).max(axis=1)
    start, length, quiet_rounds = SHORTEST, SHORTEST, 0
    while True:
        work = functools.partial(_pilot, simulator, pilots, start, length)
        results = list(workers.map(work, blocks, pilots * (start + 2 * length - blocks[0].step)))
        blocks = [block for _, block in results]
        halves = functools.reduce(operator.add, (own for own, _ in results))
        halves = attrs.evolve(halves, scale=np.maximum(scale, halves.scale))
        start, drifts = start + 2 * length, halves.drifts(false_alarm=0.02)
        if not drifts and not halves.remembers(0.25):
            return start, length, []
        quiet_rounds = 0 if drifts else quiet_rounds + 1
        is_last = length >= _longest(simulator)
        if quiet_rounds > _PATIENCE or (is_last and not drifts):
            return start, length, [_remembering(start)]
        if is_last and halves.change < 0.05:
            message = (
                f"After {start:,} steps, averages over long windows still differ by "
                f"{halves.change:.1g} standard deviations. The result is no better than that."
            )
            return start, length, [Diagnostic("still_drifting", message)]
        if is_last:
            raise ConvergenceError(
                f"The ensemble still drifts or spreads after {start:,} steps: it has no stationary "
                "law, or reaches it later. Follow it with evolve, or give MonteCarlo a burn_in."
            )
        length *= 2


def _judged(simulator: Simulator) -> Integers:
    """Components of the state, kept or not."""
    return watched(
        attrs.evolve(simulator.request, columns=np.arange(simulator.problem.size)), _JUDGED
    )


def _pilot(
    simulator: Simulator, pilots: int, start: int, length: int, block: Block, tick: Tick
) -> tuple[Halves, Block]:
    """The block comes back too, since another process advances only its own copy."""
    return _summarise(simulator, tick, pilots, 0, start, length, True, block).halves, block


def _measure(
    simulator: Simulator, workers: Workers, members: int, paths: int, start: int, length: int
) -> _Summary:
    def work(own: slice, tick: Tick) -> _Summary:
        block = simulator.start(own)
        return _summarise(simulator, tick, members, paths, start, length, False, block)

    summaries = workers.map(work, simulator.blocks(members), members * (start + 2 * length))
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
    request, judged = simulator.request, _judged(simulator)
    if is_pilot:
        request = attrs.evolve(request, columns=judged, covariance=False, axes=())
    columns = np.union1d(judged, request.kept)
    judged, kept = (np.searchsorted(columns, x) for x in (judged, request.kept))
    scale = abs(block.rows[columns[judged]]).max(axis=1)
    pooled, over_time = [], []
    counts = np.zeros((1, request.slots), np.int64)
    highest = np.array(-np.inf)
    lowest = np.array(np.inf)
    for first in (start, start + length):
        own = []
        for states in simulator.visit(block, window(first, length), tick):
            if block.failure:
                raise ConvergenceError(f"There is no stationary law. {describe(block.failure)}")
            values = states[:, : request.state_size] if is_pilot else request.measure(states)
            counts += request.histogram(values).sum(axis=0)
            values = values if len(columns) == values.shape[1] else values[:, columns]
            together = values.swapaxes(0, 1).reshape(1, len(columns), -1)
            own.append(Moments.of(np.moveaxis(values, 0, -1)))
            together = together if len(kept) == len(columns) else together[:, kept]
            pooled.append(Moments.of(together, request.crossed))
            own = [functools.reduce(operator.add, own)]
            pooled = [functools.reduce(operator.add, pooled)]
            highest = np.maximum(highest, values.max(axis=0))
            lowest = np.minimum(lowest, values.min(axis=0))
        over_time += own
    means = np.array([x.mean for x in over_time])
    variances = np.array([x.squares / x.count for x in over_time])
    looked_at = kept[watched(request)]
    extremes = Extremes.of(highest[None, looked_at], lowest[None, looked_at], members)
    followed = values[-1:, kept][..., block.members < paths]
    tally = Tally(pooled[0], counts, np.zeros(1, np.int64), extremes, followed, failure=None)
    scale = np.maximum(scale, np.maximum(highest, -lowest)[judged].max(axis=1))
    halves = Halves(means[:, judged], variances[:, judged], scale)
    squares = variances + (means - means.mean(axis=(0, 2))[:, None]) ** 2
    return _Summary(tally, Moments.of(np.mean([means, squares], axis=1)[:, kept]), halves)
