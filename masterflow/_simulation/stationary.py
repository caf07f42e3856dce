"""`stationary` by simulation: a time average for each member, after a burn-in that is checked.

Members are independent, so the scatter of their time averages gives an honest standard error,
however correlated the steps are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._cost import in_numpy, spend
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law, Uncertainty
from masterflow._simulation.sample import Sample, coverage_factor, sampling_error
from masterflow._simulation.simulator import Block, Simulator
from masterflow._simulation.tails import Extremes, tails_of, watched
from masterflow._simulation.tally import Failure, Tally, describe
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.unseen import Seen, witnesses
from masterflow._simulation.windows import SAMPLES, SHORTEST, Halves, OverTime, window
from masterflow._simulation.workers import Tick, Workers

# The search for a burn-in gives up after about four times this many steps.
LONGEST, LONGEST_UNCOMPILED = SHORTEST * 2**11, SHORTEST * 2**4
FEWEST_SEARCHERS, _MOST_SEARCHERS = 128, 1024  # members in that search
_ENOUGH = 64  # members
_GROUPS = 32  # of members, whose histograms are kept apart
_HELD = 2**24  # numbers in all the searchers
_JUDGED = 2**12  # components of one part, by which a drift is judged
_PATIENCE = 4  # doublings that members get to forget their start, once nothing drifts
_JUDGING = 400  # passes over the members' averages, to rank and compare them


class Diverged(ConvergenceError):
    """A member became inf or NaN, at this step."""

    step: int

    @classmethod
    def at(cls, failure: Failure) -> Diverged:
        """With the message for it."""
        error = cls(f"There is no stationary law. {describe(failure)}")
        error.step = failure[0]
        return error


@attrs.frozen(eq=False)
class _Summary:
    """``averages`` is over the members' time averages of quantities and squared deviations."""

    tally: Tally  # over all samples
    averages: Moments
    halves: Halves
    grouped: Integers  # the counts in the bins, as (group of members, slot)

    def __add__(self, other: _Summary) -> _Summary:
        return _Summary(
            *map(operator.add, *(attrs.astuple(x, recurse=False) for x in (self, other)))
        )


class TimeAverages(Sample):
    """The members over two windows of ``length`` steps, which begin at ``burn_in``.

    Before it can grow, the windows are found by `search`, or set by `take_burn_in`.
    """

    def __init__(self, simulator: Simulator, searchers: int, paths: int = 0) -> None:
        super().__init__(simulator, simulator.request, paths)
        most = _MOST_SEARCHERS if simulator.is_compiled else FEWEST_SEARCHERS
        self.searchers = min(searchers, most, max(_HELD // self.problem.size, 16))
        self.burn_in = self.length = SHORTEST
        self.is_settled = False
        self.halves: Halves | None = None  # of the latest windows
        self._judged = watched(self.request.of_state, _JUDGED)
        self._longest = LONGEST if simulator.is_compiled else LONGEST_UNCOMPILED
        self._blocks: list[Block] = []  # the searchers, which go on as the first members
        self._quiet_rounds = 0
        self._found: list[Diagnostic] = []
        self._total: _Summary | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_total": None, "_blocks": [], "halves": None}  # for a worker

    @property
    def steps(self) -> int:
        return self.burn_in + 2 * self.length

    @property
    @np.errstate(all="ignore")
    def independent(self) -> float:
        assert self._total
        worth = self._total.tally.moments.variance[0] / self._total.averages.stderr[0] ** 2
        worth = worth[np.isfinite(worth)]
        return float(max(worth.min() if worth.size else 0, self.members))

    def _watching(self, members: int) -> float:
        """The cost of the means and variances of the state, in two windows of one block."""
        looks = 2 * min(self.length, SAMPLES)
        each = in_numpy(2 * looks + _JUDGING, members * len(self._judged))
        return each - in_numpy(2 * looks, 0)

    def _looking(self, members: int) -> float:
        looks = 2 * min(self.length, SAMPLES)
        return self._watching(members) + looks * members * self.simulator.look_cost

    @property
    def round_cost(self) -> float:
        """That of taking the searchers through the next two windows."""
        steps = self.steps - (self._blocks[0].step if self._blocks else 0)
        return self.searchers * steps * self.simulator.cost + self._watching(self.searchers)

    @np.errstate(all="ignore")
    def search(self, workers: Workers, seconds: float = math.inf) -> None:
        """Double two windows until they agree and members forget their places, or time is up.

        The burn-in then includes those windows, as a margin.
        """
        while not self.is_settled and (seconds := seconds - self.round_cost) >= 0:
            blocks = self._blocks or [
                *map(self.simulator.start, self.simulator.blocks(self.searchers))
            ]
            if not self._blocks:
                self._scale = abs(np.hstack([x.rows[self._judged] for x in blocks])).max(axis=1)
            updates = self.searchers * (self.steps - blocks[0].step)
            # The blocks come back, since another process advances only its own copies.
            results = list(workers.map(self._watch, blocks, updates))
            self._blocks = [block for _, block in results]
            halves = functools.reduce(operator.add, (own for own, _ in results))
            self.halves = attrs.evolve(halves, scale=np.maximum(self._scale, halves.scale))
            self.burn_in = self.steps
            drifts = self.halves.drifts(false_alarm=0.02)
            self._quiet_rounds = 0 if drifts else self._quiet_rounds + 1
            if not drifts and not self.halves.remembers(0.25):
                self._settle()
            elif self._quiet_rounds > _PATIENCE or self.length >= self._longest:
                self._give_up()
            else:
                self.length *= 2

    def end_search(self) -> None:
        """Make do with the last windows, for lack of time."""
        self.length //= 2
        self._give_up()

    def _give_up(self) -> None:
        assert self.halves
        if self._quiet_rounds:
            self._found.append(_remembering(self.burn_in))
        elif self.halves.change < 0.05:
            message = (
                f"After {self.burn_in:,} steps, averages over long windows still differ by "
                f"{self.halves.change:.1g} standard deviations. The result is no better than that."
            )
            self._found.append(Diagnostic("still_drifting", message))
        else:
            raise ConvergenceError(
                f"The ensemble still drifts or spreads after {self.burn_in:,} steps: it has no "
                "stationary law, or reaches it later. Follow it with evolve, or give MonteCarlo a "
                "burn_in."
            )
        self._settle()

    @functools.cached_property
    def _settling(self) -> int:
        """The steps in which the chains of the data forget their start."""
        if self._total and self._total.tally.states is not None:
            state = self._total.tally.states[0, 0]
        else:
            state = self._blocks[0].rows[: self.problem.size, 0]
        return self.problem.increment_graph.frozen_at(state).settling

    def _settle(self) -> None:
        """Members that all sit in one regime of a slow chain look perfectly settled."""
        self.is_settled = True
        if self.burn_in < (settling := self._settling) <= 4 * self._longest:
            self.burn_in = settling
            self.length = max(self.length, SHORTEST * (settling // SHORTEST // 8))

    @np.errstate(all="ignore")
    def take_burn_in(self, burn_in: int, members: int, workers: Workers) -> None:
        """The user's. If the members are too few to judge it by, others do that."""
        self.burn_in, self.is_settled = burn_in, True
        self.length = SHORTEST * 2 ** math.ceil(math.log2(max(burn_in / (2 * SHORTEST), 1)))
        if members < _ENOUGH:
            blocks = [*map(self.simulator.start, self.simulator.blocks(self.searchers))]
            results = workers.map(self._watch, blocks, self.searchers * self.steps)
            halves = functools.reduce(operator.add, (own for own, _ in results))
            self._found += _check_windows(halves, burn_in)

    def _run(self, blocks: Sequence[slice], workers: Workers) -> None:
        members = blocks[-1].stop
        if not self.members:
            # A variance about the mean of a few members lacks the variance of that mean. So they
            # make up for their number with time.
            self.length *= 2 ** max(math.ceil(math.log2(_ENOUGH / members)), 0)
        items: list[Block | slice] = [*blocks]
        if self._blocks and members >= self.searchers:
            items = [
                *self._blocks,
                *self.simulator.blocks(members - self.searchers, self.searchers),
            ]
        updates = (members - self.members) * self.steps - sum(
            len(x.members) * x.step for x in items if isinstance(x, Block)
        )
        self._blocks = []
        for summary in workers.map(functools.partial(self._summary, members), items, updates):
            self._total = self._total + summary if self._total else summary
            self.members, self.halves = self._total.averages.count, self._total.halves

    def _seen(self, law: Law) -> Seen:
        assert self._total
        tally, scatter = self._total.tally, self._total.averages.stderr[1:]
        moments = law.mean, law.variance, tally.moments.count
        tails = tails_of(self.request, tally.extremes, *moments, scatter)
        return Seen(np.zeros(1, int), tally.states, tails, self.independent, np.full(1, self.steps))

    def _mass_errors(self) -> Floats:
        """From the scatter of the groups of members, since successive steps are alike."""
        assert self._total
        counts = self._total.grouped[: self.members]
        shares = counts / counts.sum(axis=1, keepdims=True)
        stderr = shares.std(axis=0) / np.sqrt(len(counts) - 1)
        return np.asarray(np.hypot(coverage_factor(len(counts)) * stderr, UNMET / self.independent))

    @np.errstate(all="ignore")
    def shown(self) -> Law:
        assert self._total
        tally, averages = self._total.tally, self._total.averages
        found = list(self._found)
        if self._settling > self.burn_in:
            found.append(_unsettled(self.burn_in, self._settling))
        if self.members >= _ENOUGH:
            found += [x for x in _check_windows(self._total.halves, self.burn_in) if x not in found]
        of_means, of_variances = sampling_error(averages).mean[:, None]
        errors = Uncertainty(
            of_means,
            of_variances,
            mass=self._mass_errors()[None] * self.is_random,
            diverged=self.is_random * UNMET / self.members,
        )
        law = attrs.evolve(
            tally.law(self.request, tally.moments.count),
            mean_stderr=averages.stderr[:1],
            uncertainty=errors,
            relaxation=self.burn_in / 10,
            sees_one_well=True,
            states=tally.states,
        )
        return law.noting(*found, burn_in=self.burn_in, averaged_steps=2 * self.length)

    def _windows(self, block: Block, tick: Tick) -> Iterator[tuple[int, Floats]]:
        """The number of the window, and some of its states, as `Simulator.visit` gives them."""
        spend(self._watching(len(block.members)))
        for half in (0, 1):
            steps = window(self.burn_in + half * self.length, self.length)
            for states in self.simulator.visit(block, steps, tick):
                if block.failure:
                    raise Diverged.at(block.failure)
                yield half, states

    def _watch(self, block: Block, tick: Tick) -> tuple[Halves, Block]:
        """Take a block through the windows, and look at the state alone."""
        over_time = OverTime(abs(block.rows[self._judged]))
        is_all = len(self._judged) == self.problem.size
        for half, states in self._windows(block, tick):
            over_time.add(
                half, states[:, : self.problem.size] if is_all else states[:, self._judged]
            )
        return over_time.halves(slice(None)), block

    def _summary(self, members: int, own: Block | slice, tick: Tick) -> _Summary:
        """Of one block, among so many members."""
        request, simulator = self.request, self.simulator
        block = own if isinstance(own, Block) else simulator.start(own)
        columns = np.union1d(self._judged, request.kept)
        judged, kept = (np.searchsorted(columns, x) for x in (self._judged, request.kept))
        over_time = OverTime(abs(block.rows[self._judged]))
        counts = np.zeros((_GROUPS, request.slots), np.int64)
        crossed = None
        for half, states in self._windows(block, tick):
            spend(len(states) * len(block.members) * simulator.look_cost)
            values = request.measure(states)
            if request.axes:
                np.add.at(counts, (block.members % _GROUPS, request.slots_of(values)), 1)
            values = values if len(columns) == values.shape[1] else values[:, columns]
            over_time.add(half, values)
            if request.crossed > 1:
                rows = values.swapaxes(0, 1)[kept[: request.crossed]]
                more = Moments.of(rows.reshape(1, request.crossed, -1), request.crossed)
                crossed = crossed + more if crossed else more
        means, variances = over_time.means[:, kept], over_time.variances[:, kept]
        mean = means.mean(axis=(0, 2))
        squares = variances + (means - mean[:, None]) ** 2
        samples = over_time.looks * len(block.members)
        total = samples * squares.mean(axis=(0, 2))[None]
        products = crossed.products if crossed else total[:, None, : request.crossed]
        highest, lowest = over_time.range[:, None, kept[watched(request)]]
        tally = Tally(
            moments=Moments(samples, mean[None], total, products[:, : request.crossed]),
            counts=counts.sum(axis=0, keepdims=True),
            diverged=np.zeros(1, np.int64),
            extremes=Extremes.of(highest, lowest, members),
            paths=values[-1:, kept][..., block.members < self.paths],
            failure=None,
            states=witnesses(block.rows[: self.problem.size])[None],
        )
        averages = moments_by_member(np.mean([means, squares], axis=1))
        return _Summary(tally, averages, over_time.halves(judged), counts)


def _check_windows(halves: Halves, start: int) -> Iterator[Diagnostic]:
    if halves.drifts(false_alarm=1e-5):
        yield Diagnostic(
            "still_drifting",
            f"The ensemble still drifts after a burn-in of {start:,} steps, so this is not yet its "
            "stationary law, if it has one. Give MonteCarlo a longer burn_in.",
        )
    if halves.remembers(0.6):
        yield _remembering(start)


def _unsettled(start: int, settling: int) -> Diagnostic:
    return Diagnostic(
        "still_drifting",
        f"The chain of the data needs about {settling:,} steps to forget its start, and the "
        f"burn-in had {start:,}. Start it in its stationary law, or give MonteCarlo a longer "
        "burn_in.",
    )


def _remembering(start: int) -> Diagnostic:
    return Diagnostic(
        "slow_mixing",
        f"After a burn-in of {start:,} steps the members still keep their places. If they can "
        "never mix, this is the right mixture. If they mix slowly, as between deep wells, it is "
        "not yet the stationary law: give MonteCarlo a longer burn_in.",
    )
