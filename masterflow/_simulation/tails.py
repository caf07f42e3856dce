"""Notice when a few members dominate a moment.

In a tail ``P(abs(q) > r) ~ r**-k``, the standard error of a mean needs the index k > 2, and that of
a variance k > 4. Hill's (1975) estimate of k is one over the mean logarithm of the largest
deviations, relative to the smallest of them. It is noisy, and the square of a light-tailed value
looks heavy too. So it counts only where a few samples also carry the variance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Diagnostic, Request

WATCHED = 256  # components of one quantity; they share the noise that makes a tail heavy
_KURTOSIS = 25.0  # a normal law has 3, an exponential 9, and the square of a normal 15
_BARELY = 2.5  # an index; below it the error of a variance falls as the fifth root of the members
_ALIKE = 1.1  # at an index of 4 or less, the ten largest are within this ratio once in 30,000
_RARE = 1e-3  # a share of the samples; so few get no kurtosis from a light tail
_ROUNDING = 1e-12  # a smaller spread, relative to the mean, has no tail

# Sums of the squared shares that single samples have in a variance. They were found by trial.
_CARRIED = 0.02  # past it, a few carry the variance
_CARRIED_BY_MEMBERS = 0.1  # the same for time averages, since a burst lasts many steps
_ONE_BURST = 0.5  # one member has most of the variance


class Tails(NamedTuple):
    """What the extremes of a sample show."""

    is_lost: Array  # (statistic, row, component): the mean or variance may be off by any amount
    rests_on_few: Array  # (row, component): a few members carry the variance


def evenly_spaced(count: int, most: int) -> Integers:
    """All of ``range(count)``, or so many from its first to its last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def by_quantity(request: Request) -> list[Integers]:
    """The positions among the kept components, for each quantity that has any."""
    owners = request.quantities.owners[request.kept]
    return np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1)


def watched(request: Request, most: int = WATCHED) -> Integers:
    """Positions among the kept components: all, or so many of each quantity."""
    return np.concatenate([x[evenly_spaced(len(x), most)] for x in by_quantity(request)])


def _largest(values: Floats, count: int) -> Floats:
    if values.shape[-1] <= count:
        return values
    return np.partition(values, -count)[..., -count:].copy()


@attrs.frozen(eq=False)
class Extremes:
    """The ``keep`` largest values of q and of -q, as (sign, row, `watched` component, member)."""

    values: Floats
    keep: int

    @classmethod
    def of(cls, highest: Floats, lowest: Floats, members: int) -> Self:
        """For some of ``members`` members, from each one's own highest and lowest value."""
        keep = min(2 * math.isqrt(members), members // 4) + 1
        return cls(_largest(np.array([highest, -lowest]), keep), keep)

    def __add__(self, other: Self) -> "Extremes":
        keep = max(self.keep, other.keep)  # an ensemble that has grown keeps more
        return Extremes(_largest(np.concatenate([self.values, other.values], -1), keep), keep)

    def _deviations(self, mean: Floats) -> Floats:
        """The largest, in increasing order."""
        upper, lower = self.values
        high = upper.min(axis=-1, initial=np.inf)
        low = -lower.min(axis=-1, initial=np.inf)
        # A mean that the extremes have drawn out of the bulk would hide them.
        centre = np.where((low <= mean) & (mean <= high), mean, (low + high) / 2)[..., None]
        both = np.concatenate([upper - centre, lower + centre], -1)
        return np.sort(_largest(abs(both), self.keep))

    @np.errstate(all="ignore")
    def tails(
        self,
        request: Request,
        mean: Floats,
        variance: Floats,
        samples: int,
        scatter: Floats | float = 0.0,
    ) -> Tails:
        """For all kept components. Each fares as the watched one at or before it.

        ``scatter`` is the standard error of a variance that is a time average.
        """
        own = watched(request)
        has_overflowed = np.isnan(scatter) & np.isinf((variance * samples) ** 2)
        carried = np.where(has_overflowed, 1.0, scatter / variance) ** 2
        top = self._deviations(mean[:, own])
        is_lost, are_few = _judged(top, mean[:, own], variance[:, own], samples, carried[:, own])
        before = np.searchsorted(own, np.arange(len(request.kept)), side="right") - 1
        has_no_variance = np.isfinite(mean) & np.isnan(variance) & (samples > 1)
        return Tails(is_lost[..., before] | has_no_variance, are_few[..., before])


def _judged(top: Floats, mean: Floats, variance: Floats, samples: int, carried: Floats) -> Tails:
    """From the largest deviations."""
    count = top.shape[-1]
    spread = np.sqrt(variance)
    kurtosis = np.sum((top / spread[..., None]) ** 4, axis=-1) / samples  # their part of it
    if count < 3:
        return Tails(np.zeros((2, *mean.shape), bool), kurtosis > _KURTOSIS)
    logs = np.log(np.where(top > 0, top, np.nan))  # most members may sit on one value
    excess = np.nansum(logs - np.fmin.reduce(logs, axis=-1, keepdims=True), axis=-1)
    index = (np.sum(top > 0, axis=-1) - 1) / excess
    if count < _RARE * samples:  # as in a time average
        is_peaked = kurtosis > 3
        least_index = 4.0
    else:
        is_peaked = kurtosis > _KURTOSIS
        least_index = _BARELY
        index *= 1 + 1.5 / math.sqrt(count)  # 1.5 standard errors of the estimate
    index[carried > _ONE_BURST] = 0  # that burst holds all the extremes, so they look alike
    if count >= 10:
        index[top[..., -1] <= _ALIKE * top[..., -10]] = np.inf
    index[~(spread > _ROUNDING * abs(mean))] = np.inf
    are_few = is_peaked & (kurtosis > _CARRIED * samples) | (carried > _CARRIED_BY_MEMBERS)
    loses_mean = are_few & (index < 2)
    loses_variance = are_few & (index < 4) | is_peaked & (index < least_index)
    return Tails(np.array([loses_mean, loses_variance]) | np.isinf(variance), are_few)


def heavy_tail(request: Request, is_lost: Array, cause: str) -> Iterator[Diagnostic]:
    """For figures as (statistic, row, component). That of an observable's variance is quiet.

    The ``cause`` is a sentence, with braces for the names.
    """
    mean, variance = np.asarray(is_lost.any(axis=1))
    is_loud = mean | variance & (request.kept < request.state_size)
    named = request.kept[is_loud if is_loud.any() else variance]
    names = [request.quantities.label(k) for k in named[:6]]
    if len(named) > len(names):
        names.append("...")
    if names:
        yield Diagnostic(
            "heavy_tail",
            f"{cause.format(', '.join(names))} The uncertainty of such a moment is inf. "
            "Probabilities from `bins` remain sound, and so do `quantiles`.",
            is_quiet=not is_loud.any(),
        )
