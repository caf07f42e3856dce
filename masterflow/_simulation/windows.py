"""Two consecutive windows of time, and whether an ensemble looks the same in both."""

from __future__ import annotations

import attrs
import numpy as np
import scipy

from masterflow._backend.moments import Moments, moments_by_member
from masterflow._numerics.arrays import Floats, Integers

SHORTEST = 420  # divisible by every period up to 7
SAMPLES = 2 * SHORTEST


def window(start: int, length: int) -> Integers:
    """The steps that are sampled in a window whose length is ``SHORTEST`` times a power of 2.

    They are spread over the window and meet every remainder modulo 840 once, so a periodic chain
    is averaged over whole periods.
    """
    remainders = np.arange(min(length, SAMPLES))
    laps = remainders * 521 % SAMPLES * (length // SAMPLES) // SAMPLES  # 521/840: golden ratio
    return start + np.sort(laps * SAMPLES + remainders)


@attrs.frozen(eq=False)
class Halves:
    """Each member's mean and variance over time, as (window, component, member)."""

    means: Floats
    variances: Floats
    scale: Floats  # (component,): the largest size met, which sets the level of rounding

    def __add__(self, other: Halves) -> Halves:
        if self.means.shape[-1] >= 1024 and self.means.size > 2**21:
            return self  # enough to judge by
        means = np.concatenate([self.means, other.means], axis=-1)
        variances = np.concatenate([self.variances, other.variances], axis=-1)
        return Halves(means, variances, np.maximum(self.scale, other.scale))

    def _statistics(self) -> Floats:
        """Means and mean squared deviations, as (window, statistic, member), unless frozen."""
        scale = np.where(self.scale > 0, self.scale, 1.0)[:, None]
        means = self.means / scale
        squares = self.variances / scale / scale + (means - means.mean(axis=(0, 2))[:, None]) ** 2
        changes = np.concatenate([np.ptp(means, axis=0), np.ptp(np.sqrt(squares), axis=0)])
        return np.concatenate([means, squares], axis=1)[:, ~(changes.max(axis=1) <= 1e-10)]

    def drifts(self, false_alarm: float) -> bool:
        """Whether the law differs between the windows, by paired t-tests over the members.

        Values show a few members that move far. Ranks show a drift under a heavy tail.
        """
        statistics = self._statistics()
        members = statistics.shape[-1]
        if not statistics.size or members < 2:
            return False
        ranks = np.split(_ranks(np.concatenate(list(statistics), axis=-1)), 2, axis=-1)
        changes = np.concatenate([statistics[1] - statistics[0], ranks[1] - ranks[0]])
        limit = -scipy.special.stdtrit(members - 1, false_alarm / (2 * len(changes)))
        stderr = changes.std(axis=-1, ddof=1) / np.sqrt(members)
        return not np.all(abs(changes.mean(axis=-1)) <= limit * stderr)

    def remembers(self, correlation: float) -> bool:
        """Whether members keep their places from one window to the next, beyond chance."""
        ranks = _ranks(self._statistics())
        ranks -= ranks.mean(axis=-1, keepdims=True)
        limit = (correlation + 3 / np.sqrt(ranks.shape[-1])) * np.linalg.norm(ranks, axis=-1).prod(
            axis=0
        )
        return bool(np.any(np.vecdot(ranks[0], ranks[1]) > limit))

    @property
    def change(self) -> float:
        """The largest change of a mean or a standard deviation, in standard deviations."""
        spread = np.sqrt(self.variances.mean(axis=-1) + self.means.var(axis=-1))
        changes = np.maximum(np.ptp(self.means.mean(axis=-1), axis=0), np.ptp(spread, axis=0))
        return float(np.max(changes / (spread.min(axis=0) + 1e-10 * self.scale + 1e-300)))


class OverTime:
    """Each member's moments in two windows, and its range, as (..., component, member)."""

    def __init__(self, sizes: Floats) -> None:
        self._scale = sizes.max(axis=1)  # of the judged components, before the windows
        self._moments: dict[int, Moments] = {}

    def add(self, half: int, values: Floats) -> None:
        """More values, as (step, component, member)."""
        ends = np.array([values.max(axis=0), values.min(axis=0)])
        if self._moments:
            ends = np.array(
                [np.maximum(ends[0], self.range[0]), np.minimum(ends[1], self.range[1])]
            )
        self.range: Floats = ends
        more = attrs.evolve(moments_by_member(np.moveaxis(values, 0, -1)), higher=None)
        self._moments[half] = self._moments[half] + more if half in self._moments else more

    @property
    def looks(self) -> int:
        """Of each member, in both windows."""
        return sum(x.count for x in self._moments.values())

    @property
    def means(self) -> Floats:
        """In each window."""
        return np.array([x.mean for x in self._moments.values()])

    @property
    def variances(self) -> Floats:
        """In each window, about the member's own mean."""
        return np.array([x.squares / x.count for x in self._moments.values()])

    def halves(self, judged: Integers | slice) -> Halves:
        """For the judged components."""
        scale = np.maximum(self._scale, abs(self.range[:, judged]).max(axis=(0, 2)))
        return Halves(self.means[:, judged], self.variances[:, judged], scale)


def _ranks(values: Floats) -> Floats:
    return np.asarray(scipy.stats.rankdata(values, axis=-1), float)
