"""The rate of a rare exit, by forward flux sampling (Allen, Warren and ten Wolde, 2005).

    rate = flux * P(level 2 | level 1) * ... * P(exit | last level)

The flux counts how often a member rises from the bottom of the well through the first level. Each
chance is the share of the excursions from one level that reach the next before they fall back.
"""

import operator
from typing import NamedTuple, Self

import attrs
import numpy as np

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
from masterflow._propagators.splitting.scores import Score
from masterflow._simulation.block import Block
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.workers import Tick

_KEPT = 1 / 3  # the share that passes each level; near the least work for a given variance
_MOST_LEVELS = 3_000  # ten times as many as the rarest exit needs, if each keeps a third
_ENDLESS = 2.0**52  # passes; the largest count from which a float can still take 1
# These values were found by trial.
_FIRST = 0.85  # the quantile of the score that is the first level
_PATIENCE = 200  # times in which the well forgets; an excursion that is longer is trapped
_STUCK = 0.1  # the share of trapped members at which no further levels are sought
_MOST_TRIES = 2**17  # members at a level that none has passed
_MOST_CARRIED = 2**25  # numbers in them


@attrs.define(eq=False)
class Rates:
    """In a step, of the three ends of an excursion that does not come back."""

    exits: float = 0.0
    trapped: float = 0.0
    diverged: float = 0.0
    traps: tuple[Floats, ...] = ()  # states in which members were trapped

    def __add__(self, other: Self) -> "Rates":
        return Rates(*map(operator.add, *(attrs.astuple(x, recurse=False) for x in (self, other))))


class Ladder(NamedTuple):
    """The levels of a score, and the simulator that stops by it."""

    simulator: Simulator
    score: Score
    forgetting: int  # steps, as in `Well`
    bottom: float
    levels: list[float]
    rounding: float  # each level lies so far above a score, so that it splits no lattice site


def first_level(simulator: Simulator, score: Score, well: Block, forgetting: int) -> Ladder:
    """The bottom is below the median of the score, and the level in the upper part of its bulk."""
    scores = score.entries(well.seen)[:, score.entry]
    bottom, level = np.quantile(scores, [0.5, _FIRST], method="lower")
    rounding = 1e-9 * np.ptp(scores)
    if level + rounding >= scores.max():  # on a lattice, many may sit at the top
        level = bottom
    if level + rounding >= scores.max():
        bottom = level = scores.max(where=scores < bottom - rounding, initial=scores.min())
    return Ladder(simulator, score, forgetting, bottom + rounding, [level + rounding], rounding)


class Climb:
    """So many members go up a ladder. They begin as a fair sample of the passes of its first level.

    After `follow` or `explore`, `rates` holds the result.
    """

    _has_left: Array  # for each member of the latest block

    def __init__(
        self, ladder: Ladder, well: Block, count: int, rng: np.random.Generator, tick: Tick
    ) -> None:
        """The members count their passes in a window. Then they replay it, up to chosen ones."""
        self.ladder = ladder
        self.rates = Rates()
        self._count = count
        self._excursions = excursions = Excursions(ladder.simulator, rng, tick)
        self._rate = 0.0  # that at which members get as far as the survivors are
        window = 4 * ladder.forgetting
        aim = ladder.levels[0], ladder.bottom

        well = excursions.branched(well)
        well.rows[ARMED] = 0
        well = excursions.run(well, window // 2, *aim)  # now `ARMED` has its steady law
        if not well.rows[INSIDE].any():
            return
        well = excursions.branched(well.where(well.rows[INSIDE]))
        later = excursions.run(well, window, *aim, _ENDLESS)
        ends = np.cumsum(_ENDLESS - later.rows[PASSES])
        if not ends[-1]:
            return
        self._rate = ends[-1] / np.sum(later.rows[CLOCK] - well.rows[CLOCK])
        chosen = self._resampled(ends[-1], count)
        owners = np.searchsorted(ends, chosen, side="right")
        self._block = excursions.run(well.select(owners), window, *aim, ends[owners] - chosen)
        self._block.rows[CLOCK] = 0
        self._survivors = np.arange(count)  # their positions in it

    @property
    def exits(self) -> Block:
        """The members that have left, if their rate is not 0."""
        return self._block.where(self._has_left)

    def _resampled(self, total: int, count: int) -> Integers:
        """Systematic resampling: so many of ``range(total)``, each about equally often."""
        return np.asarray((self._excursions.rng.random() + np.arange(count)) * (total / count), int)

    def _copies(self, count: int) -> Block:
        """Of the survivors."""
        parents = self._survivors[self._resampled(len(self._survivors), count)]
        return self._excursions.branched(self._block, parents)

    def _climbed(self, block: Block, level: float) -> Block:
        """A copy that has passed a level, left, or fallen back; or is trapped, and still runs."""
        rows = block.rows
        rows[PEAK] = np.where(rows[INSIDE], rows[SCORE], np.inf)
        rows[ARMED] = 1
        steps = _PATIENCE * self.ladder.forgetting
        bottom = self.ladder.bottom
        return self._excursions.run(block, steps, level, bottom, rows[SCORE] <= level, bottom)

    def _ascend(self, block: Block, level: float) -> float:
        """Find the survivors at a level, and book the others. Returns the share that is trapped."""
        self._block = block = self._climbed(block, level)
        score = self.ladder.score
        is_inside = block.rows[INSIDE] != 0
        is_trapped = block.rows[RUNNING] != 0
        has_failed = block.has_failed
        self._has_left = has_left = ~is_inside & ~has_failed
        has_left[has_left] = score.entries(block.seen[:, has_left]).argmax(axis=1) == score.entry
        survives = has_left | (is_inside & (block.rows[SCORE] > level))
        self.rates.exits = self._rate * has_left.mean()  # those that left earlier are among them
        self.rates.diverged += self._rate * has_failed.mean()
        self.rates.trapped += self._rate * is_trapped.mean()
        if is_trapped.any():
            self.rates.traps = (np.median(block.state[:, is_trapped], axis=1),)
        self._survivors = np.flatnonzero(survives)
        self._rate *= survives.mean()
        return float(is_trapped.mean())

    def follow(self) -> None:
        """With the levels fixed beforehand, the rates are unbiased, however scores tie."""
        if not self._rate:
            return
        block = self._excursions.branched(self._block)
        for level in self.ladder.levels[1:]:
            self._ascend(block, level)
            if not self._rate:
                return
            block = self._copies(self._count)
        self._ascend(block, np.inf)

    def explore(self, least: float) -> None:
        """Add levels to the ladder, down to a least rate (Cerou and Guyader, 2007).

        Each is the highest that a third of the excursions pass; or, where many tie, that any do.
        """
        levels = self.ladder.levels
        rounding = self.ladder.rounding
        tries = self._count
        while self._rate and len(levels) < _MOST_LEVELS:
            block = self._copies(tries)
            peaks = self._climbed(block, np.inf).rows[PEAK]
            starts = block.rows[SCORE, block.rows[INSIDE] != 0]  # others may have left far below
            higher = peaks[peaks > min(starts, default=levels[-1]) + rounding]
            if not higher.size:
                tries *= 16
                if tries > min(_MOST_TRIES, _MOST_CARRIED / len(block.rows)):
                    return
                continue
            level = max(np.quantile(peaks, 1 - _KEPT, method="lower"), higher.min())
            if level < np.inf:  # just above the next lower peak
                level = peaks.max(where=peaks < level - rounding, initial=levels[-1]) + rounding
            trapped = self._ascend(block, level)
            if level == np.inf or trapped > _STUCK or self._rate <= least:
                return
            levels.append(level)
            tries = self._count
