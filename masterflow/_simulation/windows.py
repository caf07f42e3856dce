"""A block of members through two consecutive windows of time, with each member's time averages."""

from collections.abc import Callable
from typing import Self

import attrs
import numpy as np

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._cost import NUMPY_ENTRY, in_numpy, spend
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._simulation.block import Block, Failure
from masterflow._simulation.halves import Halves
from masterflow._simulation.lagged import LaggedProducts
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.sketch import Sketch
from masterflow._simulation.tails import Extremes, watched
from masterflow._simulation.tally import Tally, added, describe, witnesses
from masterflow._simulation.workers import Tick

SHORTEST = 420  # steps in a window; divisible by every period up to 7
_SAMPLES = 2 * SHORTEST  # the most steps that are looked at in a window
_GOLDEN = 521  # coprime to those, and their share is near the golden ratio
_GROUPS = 32  # of members, whose histograms are kept apart; their scatter gives an error to 13%
_JUDGING = 400  # passes of NumPy over the members' averages, to rank and compare them


class Diverged(ConvergenceError):
    """A member became inf or NaN, at this step."""

    step: int

    @classmethod
    def at(cls, failure: Failure) -> Self:
        """With the message for it."""
        error = cls(f"There is no stationary law. {describe(failure)}")
        error.step = failure[0]
        return error


@attrs.frozen(eq=False)
class WindowTally(Tally):
    """With one row, for all the steps that were looked at."""

    moments: Moments  # over all those samples
    averages: Moments  # over the members' time averages: of the values, and of squared deviations
    counts: Integers  # (group of members, slot)
    halves: Halves
    sketch: Sketch | None = None
    # The squared deviations of each member's share of time below the quantiles, as (component,
    # level), summed; and their degrees of freedom, one fewer than the members of each block.
    scatter: Floats | None = None
    freedom: int = 0
    lagged: Moments | None = None  # over the members, as from `LaggedProducts.means`


@attrs.frozen(eq=False)
class Windows:
    """Two from the step ``start`` on. Their ``length`` is `SHORTEST` times a power of 2."""

    simulator: Simulator
    judged: Integers  # the components of the state by which a drift is judged
    start: int
    length: int
    sees_all: bool = False  # every step is looked at, as autocovariances need

    @property
    def looks(self) -> int:
        """At each member, in both windows."""
        return 2 * (self.length if self.sees_all else min(self.length, _SAMPLES))

    def cost(self, members: int) -> float:
        """The seconds for the `Halves` of one block, apart from its steps."""
        numbers = members * len(self.judged)
        return 2 * self.looks * NUMPY_ENTRY * numbers + in_numpy(_JUDGING, numbers)

    def _sampled(self, window: int) -> Integers:
        """The steps that are looked at in the first or second window.

        They are spread over it and meet every remainder modulo 840 once, so a periodic chain is
        averaged over whole periods.
        """
        remainders = np.arange(self.looks // 2)
        if self.sees_all:
            return self.start + window * self.length + remainders
        laps = remainders * _GOLDEN % _SAMPLES * (self.length // _SAMPLES) // _SAMPLES
        return self.start + window * self.length + np.sort(laps * _SAMPLES + remainders)

    def _averages(
        self, block: Block, columns: Integers, observe: Callable[[Floats], Floats], tick: Tick
    ) -> tuple[Halves, Floats, Floats]:
        """Take a block through the windows, and average some columns of what is observed.

        Returns the halves of the judged columns, which must be among them. Then for all, each
        member's mean and variance as (statistic, window, column, member), and its highest and
        lowest value.
        """
        spend(self.cost(len(block.members)))
        sizes = abs(block.state[self.judged])
        highest = lowest = np.full((len(columns), len(block.members)), np.nan)
        averages = []
        for window in 0, 1:
            total = None
            for seen in self.simulator.visit(block, self._sampled(window), tick):
                if block.failure:
                    raise Diverged.at(block.failure)
                values = observe(seen)
                if len(columns) < values.shape[1]:
                    values = values[:, columns]
                highest = np.fmax(highest, values.max(axis=0))
                lowest = np.fmin(lowest, values.min(axis=0))
                over_time = moments_by_member(np.moveaxis(values, 0, -1))
                total = added(total, attrs.evolve(over_time, higher=None))
            assert total
            averages.append([total.mean, total.squares / total.count])
        moments = np.stack(averages, axis=1)
        judged = np.searchsorted(columns, self.judged)
        scale = np.hstack([sizes, highest[judged], -lowest[judged]]).max(axis=1)
        means, variances = moments[:, :, judged]
        return Halves(means, variances, scale), moments, np.array([highest, lowest])

    def watch(self, block: Block, tick: Tick) -> tuple[Halves, Block]:
        """Look at the state alone. The block is returned, as another process advances a copy."""
        return self._averages(block, self.judged, lambda seen: seen, tick)[0], block

    def tally(self, paths: int, members: int, own: Block | slice, tick: Tick) -> WindowTally:
        """That of one block, among so many members. It may have made part of its way already."""
        simulator = self.simulator
        request = simulator.request
        block = own if isinstance(own, Block) else simulator.start(own)
        crossed = request.crossed
        counts = np.zeros((_GROUPS, request.slots), np.int64)
        joint = None  # the moments of the components whose covariance is wanted
        sketch = None
        again = None
        if request.quantiles or self.sees_all:
            for _ in simulator.visit(block, np.array([self.start]), tick):
                again = block.copy()

        def observe(seen: Floats) -> Floats:
            nonlocal joint, sketch
            spend(len(seen) * len(block.members) * simulator.look_cost)
            values = request.measure(seen)
            if request.axes:
                np.add.at(counts, (block.members % _GROUPS, request.slots_of(values)), 1)
            if crossed > 1:
                rows = values.swapaxes(0, 1)[request.kept[:crossed]]
                joint = added(joint, Moments.of(rows.reshape(1, crossed, -1), crossed))
            if request.quantiles:
                own = request.narrowed(values).swapaxes(0, 1).reshape(len(request.kept), -1)
                sketch = added(sketch, Sketch.of(own, request.levels, len(own)))
            return values

        columns = np.union1d(self.judged, request.kept)
        halves, moments, ranges = self._averages(block, columns, observe, tick)
        kept = np.searchsorted(columns, request.kept)
        means, variances = moments[:, :, kept]
        mean = means.mean(axis=(0, 2))
        deviations = variances + (means - mean[:, None]) ** 2
        samples = self.looks * len(block.members)
        squares = samples * deviations.mean(axis=(0, 2))[None]
        products = joint.products if joint else squares[:, None][:, :crossed, :crossed]
        highest, lowest = ranges[:, None, kept[watched(request)]]
        tally = WindowTally(
            states=witnesses(block.state)[None],
            paths=request.narrowed(request.measure(block.seen[None, :, block.members < paths])),
            members=len(block.members),
            extremes=Extremes.of(highest, lowest, members),
            moments=Moments(samples, mean[None], squares, products),
            averages=moments_by_member(np.mean([means, deviations], axis=1)),
            counts=counts,
            halves=halves,
            sketch=sketch,
        )
        return self._replayed(again, tally, tick) if again else tally

    def _replayed(self, block: Block, tally: WindowTally, tick: Tick) -> WindowTally:
        """Go through the windows again, for what needs the block's means and quantiles."""
        request = self.simulator.request
        members = len(block.members)
        lags = request.lags
        products = None if lags is None else LaggedProducts(lags, request.partners, members)
        quantiles = (
            tally.sketch.read()[0].T[:, None, :, None] if tally.sketch else np.empty((0,) * 4)
        )
        below = np.zeros((len(quantiles), len(request.kept), members))
        steps = np.append(self._sampled(0), self._sampled(1))
        for seen in self.simulator.visit(block, steps, tick):
            spend(len(seen) * members * self.simulator.look_cost)
            values = request.narrowed(request.measure(seen))
            if products:
                products.add(values.mT - tally.moments.mean)
            for count, quantile in zip(below, quantiles, strict=True):  # a tie counts half
                count += ((values < quantile).sum(axis=0) + (values <= quantile).sum(axis=0)) / 2
        return attrs.evolve(
            tally,
            scatter=members * np.var(below / self.looks, axis=-1).T,
            freedom=members - 1,
            lagged=moments_by_member(products.means()) if products else None,
        )
