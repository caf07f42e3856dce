"""The rate of a rare exit, as a flux through a first level times the chance of each further one."""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._propagators.splitting.excursions import (
    ARMED,
    CLOCK,
    INSIDE,
    PASSES,
    PEAK,
    RUNNING,
    SCORE,
    Excursions,
)
from masterflow._simulation.simulator import Block
from masterflow._simulation.workers import Tick

_KEPT = 1 / 3  # the share that passes each level; near the least work for a given variance
_FIRST = 0.85  # the quantile of the score that is the first level
_PATIENCE = 200  # times in which the well forgets; an excursion that is longer is trapped
_MOST_TRIES = 2**17  # members at a level that none has passed
_MOST_LEVELS = 3_000  # ten times as many as the rarest exit needs, if each keeps a third
_MANY = 2.0**52


@attrs.define(eq=False)
class Rates:
    """In a step, of the three ends of an excursion that does not come back."""

    exits: float = 0.0
    trapped: float = 0.0
    diverged: float = 0.0
    duration: float = 0.0  # the mean of those that leave
    states: Floats | None = None  # at the exit, as (component, member)
    trap: Floats | None = None

    def add(self, other: "Rates") -> None:
        """Count those of another way out too. The first trap that was found stays."""
        self.exits += other.exits
        self.trapped += other.trapped
        self.diverged += other.diverged
        self.trap = other.trap if self.trap is None else self.trap


def _evenly(weights: Array, count: int, rng: np.random.Generator) -> Integers:
    """Systematic resampling: the units that are drawn, among all those of the weights."""
    return np.asarray((rng.random() + np.arange(count)) * (weights.sum() / count), int)


@attrs.frozen(eq=False)
class Ladder:
    """Levels of a score. An exit counts if it is ``credited``, which takes states."""

    excursions: Excursions
    credited: Callable[[Floats], Array]
    forgetting: int  # steps
    bottom: float = np.nan
    levels: tuple[float, ...] = ()

    def _entrances(
        self, well: Block, count: int, rng: np.random.Generator, tick: Tick
    ) -> tuple[float, Block | None]:
        """The flux from the bottom through the first level, and a fair sample of those passes.

        The members count their passes in a window. Then they replay it, up to the chosen ones.
        """
        own, aim = self.excursions, (self.levels[0], self.bottom)
        well = own.aimed(own.branched(well, np.arange(len(well.members)), rng), *aim, _MANY)
        well.rows[ARMED] = 0
        own.run(well, 2 * self.forgetting, tick)
        if not (inside := np.flatnonzero(well.rows[INSIDE])).size:
            return 0.0, None
        well = own.branched(well, inside, rng)
        own.run(later := own.aimed(well, *aim, _MANY), 4 * self.forgetting, tick)
        if not (passes := (_MANY - later.rows[PASSES]).astype(int)).any():
            return 0.0, None
        chosen, ends = _evenly(passes, count, rng), np.cumsum(passes)
        owners = np.searchsorted(ends, chosen, side="right")
        again = own.aimed(well.select(owners), *aim, ends[owners] - chosen)
        own.run(again, 4 * self.forgetting, tick)
        again.rows[CLOCK] = 0
        return passes.sum() / (later.rows[CLOCK] - well.rows[CLOCK]).sum(), again

    def _survivors(self, block: Block, level: float, rate: float, rates: Rates) -> Array:
        """After a climb. Those that end otherwise are added to the rates."""
        seen, rows = self.excursions.seen(block), block.rows
        is_finite = np.isfinite(seen[: self.excursions.simulator.problem.size]).all(axis=0)
        rates.diverged += rate * np.mean(~is_finite)
        if (is_trapped := rows[RUNNING] != 0).any():
            rates.trapped += rate * is_trapped.mean()
            rates.trap = np.median(seen[:, is_trapped], axis=1)
        has_left = (rows[INSIDE] == 0) & is_finite
        if has_left.any():
            has_left[has_left] = self.credited(seen[:, has_left])
        return np.asarray(has_left | ((rows[INSIDE] != 0) & (rows[SCORE] > level)))

    def _finished(self, block: Block, is_alive: Array, rate: float, rates: Rates) -> Rates:
        if (has_left := is_alive & (block.rows[INSIDE] == 0)).any():
            rates.exits, rates.duration = rate * has_left.mean(), block.rows[CLOCK, has_left].mean()
            rates.states = self.excursions.seen(block)[:, has_left]
        return rates

    def rates(self, well: Block, rng: np.random.Generator, tick: Tick) -> Rates:
        """With the levels fixed beforehand, they are unbiased, however scores tie."""
        count, rates = len(well.members), Rates()
        rate, block = self._entrances(well, count, rng, tick)
        parents = np.arange(count)
        for level in [*self.levels[1:], np.inf] if block else ():
            assert block
            block = self.excursions.branched(block, parents, rng)
            block = self.excursions.climbed(block, level, _PATIENCE * self.forgetting, tick)
            is_alive = self._survivors(block, level, rate, rates)
            if level == np.inf or not is_alive.any():
                return self._finished(block, is_alive, rate, rates)
            rate *= is_alive.mean()
            parents = np.flatnonzero(is_alive)[_evenly(is_alive, count, rng)]
        return rates

    def explored(
        self, well: Block, count: int, least: float, rng: np.random.Generator, tick: Tick
    ) -> tuple["Ladder", Rates]:
        """Find the levels, down to a least rate. Each is where a third of the excursions get."""
        own, patience, rates = self.excursions, _PATIENCE * self.forgetting, Rates()
        scores = evaluate_rows(own.score, own.seen(well).T)[:, 0]
        bottom, first = np.quantile(scores, [0.5, _FIRST], method="lower")
        fuzz = 1e-9 * np.ptp(scores)  # rounding must not split a lattice site
        levels = [(first if first < scores.max() - fuzz else bottom) + fuzz]
        if levels[0] >= scores.max():  # most sit at the top
            bottom = levels[0] = (
                scores.max(where=scores < bottom - fuzz, initial=scores.min()) + fuzz
            )
        ladder = attrs.evolve(self, bottom=bottom + fuzz, levels=tuple(levels))
        rate, entrances = ladder._entrances(well, count, rng, tick)
        is_alive, tries = np.ones(count, bool), count
        while entrances and len(levels) < _MOST_LEVELS:
            block = own.branched(
                entrances, np.flatnonzero(is_alive)[_evenly(is_alive, tries, rng)], rng
            )
            peaks = own.climbed(block, np.inf, patience, tick).rows[PEAK]
            inside = block.rows[SCORE, block.rows[INSIDE] != 0]  # others may have left far below
            higher = np.unique(peaks[peaks > min(inside, default=levels[-1]) + fuzz])
            if not len(higher):
                if (tries := 16 * tries) > _MOST_TRIES or tries * len(block.rows) > 2**25:
                    break
                continue
            # The highest level that a third pass; or, where many tie, that any do.
            target = max(np.quantile(peaks, 1 - _KEPT, method="lower"), higher[0])
            level = (
                target
                if target == np.inf
                else peaks.max(where=peaks < target - fuzz, initial=levels[-1]) + fuzz
            )
            entrances, tries = own.climbed(block, level, patience, tick), count
            is_alive = ladder._survivors(entrances, level, rate, rates)
            is_stuck = entrances.rows[RUNNING].mean() > 0.1
            if level == np.inf or is_stuck or not rate * is_alive.mean() > least:
                ladder._finished(entrances, is_alive, rate, rates)
                break
            rate *= is_alive.mean()
            levels.append(level)
        return attrs.evolve(ladder, levels=tuple(levels)), rates
