"""Whether an ensemble looks the same in two consecutive windows of time."""

from typing import Self

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_ROUNDING = 1e-10  # a smaller change, relative to the scale, is none
_MANY = 16  # components; with fewer, each one's own test is about as sharp as that of their mean
# Past both of these, further members are not kept. The values were found by trial.
_AMPLE_MEMBERS = 1024
_AMPLE_NUMBERS = 2**21


@attrs.frozen(eq=False)
class Halves:
    """Each member's mean and variance over time, as (window, component, member)."""

    means: Floats
    variances: Floats
    scale: Floats  # (component,): the largest size met, which sets the level of rounding

    def __add__(self, other: Self) -> "Halves":
        if self.means.shape[-1] >= _AMPLE_MEMBERS and self.means.size > _AMPLE_NUMBERS:
            return self
        return Halves(
            np.dstack([self.means, other.means]),
            np.dstack([self.variances, other.variances]),
            np.maximum(self.scale, other.scale),
        )

    def _statistics(self) -> Floats:
        """Means and mean squared deviations, as (window, statistic, member), unless frozen."""
        scale = np.where(self.scale > 0, self.scale, 1.0)[:, None]
        means = self.means / scale
        squares = self.variances / scale / scale + (means - means.mean(axis=(0, 2))[:, None]) ** 2
        changes = np.ptp(np.hstack([means, np.sqrt(squares)]), axis=0)
        is_frozen = changes.max(axis=1) <= _ROUNDING
        statistics = np.hstack([means, squares])[:, ~is_frozen]
        moving = squares[:, ~is_frozen[len(scale) :]]
        if moving.shape[1] < _MANY:
            return statistics
        # Few members cannot show a spreading in any one of many components, but do in their mean.
        pooled = np.mean(moving / moving.mean(axis=(0, 2))[:, None], axis=1, keepdims=True)
        return np.hstack([statistics, pooled])

    def drifts(self, false_alarm: float) -> bool:
        """Whether the law differs between the windows, by paired t-tests over the members.

        Values show a few members that move far. Ranks show a drift under a heavy tail. All the
        tests share the chance of a false alarm, as in Bonferroni's bound.
        """
        early, late = self._statistics()
        members = early.shape[-1]
        if not early.size or members < 2:
            return False
        ranks = scipy.stats.rankdata(np.hstack([early, late]), axis=-1)
        changes = np.vstack([late - early, ranks[:, members:] - ranks[:, :members]])
        limit = -scipy.special.stdtrit(members - 1, false_alarm / (2 * len(changes)))
        stderr = changes.std(axis=-1, ddof=1) / np.sqrt(members)
        return not np.all(abs(changes.mean(axis=-1)) <= limit * stderr)

    def remembers(self, correlation: float) -> bool:
        """Whether members keep their places from one window to the next.

        That is, whether a rank correlation passes the given one by three standard errors.
        """
        ranks = scipy.stats.rankdata(self._statistics(), axis=-1)
        ranks = ranks - ranks.mean(axis=-1, keepdims=True)
        limit = correlation + 3 / np.sqrt(ranks.shape[-1])
        return any(np.vecdot(*ranks) > limit * np.linalg.norm(ranks, axis=-1).prod(axis=0))

    @property
    def persistence(self) -> float:
        """The largest share of a variance that the members' means over one window keep."""
        between = self.means.var(axis=-1).mean(axis=0)
        total = between + self.variances.mean(axis=(0, 2))
        return float(np.max(between / (total + (_ROUNDING * self.scale) ** 2 + 1e-300)))

    @property
    def change(self) -> float:
        """The largest change of a mean or a standard deviation, in standard deviations."""
        spread = np.sqrt(self.variances.mean(axis=-1) + self.means.var(axis=-1))
        changes = np.ptp([self.means.mean(axis=-1), spread], axis=1)
        return float(np.max(changes / (spread.min(axis=0) + _ROUNDING * self.scale + 1e-300)))
