"""Notice when a few members dominate a moment."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Diagnostic, Request

_WATCHED = 256  # components of one quantity; they share the noise that makes a tail heavy
_KURTOSIS = 25.0  # a normal law has 3, an exponential 9, and the square of a normal 15
_CARRIED = 0.02  # the sum of the squared shares that single samples have in a variance
_CARRIED_BY_MEMBERS = 0.1  # the same for their time averages, since a burst lasts many steps
_ONE_BURST = 0.5  # the same, if one member has most of the variance
_BARELY = 2.5  # an index; below it the error of a variance falls as the fifth root of the members


class Tails(NamedTuple):
    """What the extremes of a sample show."""

    is_lost: Array  # (statistic, row, component): it may be off by any amount
    rests_on_few: Array  # (row, component): a few members carry the variance


def _largest(values: Floats, count: int) -> Floats:
    return np.partition(values, -count)[..., -count:] if values.shape[-1] > count else values


@attrs.frozen(eq=False)
class Extremes:
    """The highest and lowest values, as (row, component, member), of ``keep`` members each."""

    highest: Floats
    lowest: Floats
    keep: int

    @classmethod
    def of(cls, highest: Floats, lowest: Floats, members: int) -> Extremes:
        """For some of ``members`` members, from each one's own highest and lowest value."""
        keep = min(2 * math.isqrt(members), members // 4) + 1
        return cls(_largest(highest, keep).copy(), -_largest(-lowest, keep), keep)

    def __add__(self, other: Extremes) -> Extremes:
        highest = np.concatenate([self.highest, other.highest], axis=-1)
        lowest = np.concatenate([self.lowest, other.lowest], axis=-1)
        keep = max(self.keep, other.keep)  # an ensemble that has grown keeps more
        return Extremes(_largest(highest, keep), -_largest(-lowest, keep), keep)

    @np.errstate(all="ignore")
    def tails(self, mean: Floats, variance: Floats, samples: int, carried: Floats) -> Tails:
        """Whether they dominate, and thin out too slowly for a moment to have a standard error.

        Hill's estimate of the index k in ``P(abs(q) > r) ~ r**-k`` is one over the mean logarithm
        of the largest deviations, relative to the smallest of them. The standard error of a mean
        needs k > 2, and that of a variance k > 4.
        """
        # A mean that the extremes have drawn out of the bulk would hide them.
        low, high = self.lowest.max(axis=-1), self.highest.min(axis=-1)
        centre = np.where((low <= mean) & (mean <= high), mean, (low + high) / 2)[..., None]
        both = np.concatenate([self.highest - centre, centre - self.lowest], axis=-1)
        top = np.sort(_largest(abs(both), self.keep))
        kurtosis = ((top / np.sqrt(variance)[..., None]) ** 4).sum(axis=-1) / samples
        if (keep := top.shape[-1]) < 3:
            return Tails(np.zeros((2, *mean.shape), bool), kurtosis > _KURTOSIS)
        logs = np.log(np.where(top > 0, top, np.nan))  # most members may sit on one value
        index = (np.sum(top > 0, axis=-1) - 1) / np.nansum(
            logs.T - np.fmin.reduce(logs.T), axis=0
        ).T
        # Among a time average's many samples they are so rare that light tails give them nothing.
        are_rare = keep < 1e-3 * samples
        index *= 1 if are_rare else 1 + 1.5 / math.sqrt(keep)
        index[carried > _ONE_BURST] = 0  # it holds all the extremes, so they look alike
        if keep >= 10:  # in a tail of index 4 or less, under 1 in 30,000 tens are so alike
            index[top[..., -1] <= 1.1 * top[..., -10]] = np.inf
        index[~(np.sqrt(variance) > 1e-12 * abs(mean))] = np.inf  # that is rounding
        # The square of a light-tailed value looks heavy, but no few samples carry its variance.
        is_peaked = kurtosis > (3.0 if are_rare else _KURTOSIS)
        are_few = is_peaked & (kurtosis > _CARRIED * samples) | (carried > _CARRIED_BY_MEMBERS)
        least = 4 if are_rare else _BARELY
        is_lost = [are_few & (index < 2), are_few & (index < 4) | is_peaked & (index < least)]
        return Tails(np.array(is_lost) | np.isinf(variance), are_few)


def watched(request: Request, most: int = _WATCHED) -> Integers:
    """Positions among the kept components: all, or so many of each quantity, evenly spaced."""
    _, firsts = np.unique(request.quantities.owners[request.kept], return_index=True)
    ends = itertools.pairwise([*firsts, len(request.kept)])
    spaced = (np.linspace(a, b - 1, min(b - a, most)).round() for a, b in ends)
    return np.concatenate([[], *spaced]).astype(np.int64)


def tails_of(
    request: Request,
    extremes: Extremes,
    mean: Floats,
    variance: Floats,
    samples: int,
    scatter: Floats | float = 0.0,
) -> Tails:
    """For all kept components, from the extremes of the `watched` ones.

    ``scatter`` is the standard error of a variance that is a time average.
    """
    own = watched(request)
    with np.errstate(all="ignore"):
        overflowed = np.isnan(scatter) & np.isinf((variance * samples) ** 2)
        carried = np.where(overflowed, 1.0, scatter / variance)[:, own] ** 2
    is_lost, are_few = extremes.tails(mean[:, own], variance[:, own], samples, carried)
    before = np.searchsorted(own, np.arange(len(request.kept)), side="right") - 1
    overflowed = np.isfinite(mean) & np.isnan(variance) & (samples > 1)
    return Tails(is_lost[..., before] | overflowed, are_few[..., before])


def heavy_tail(request: Request, is_lost: Array, cause: str) -> Iterator[Diagnostic]:
    """For figures as (statistic, row, component). That of an observable's variance is quiet.

    The ``cause`` is a sentence, with braces for the names.
    """
    mean, variance = np.asarray(is_lost.any(axis=1))
    is_loud = mean | variance & (request.kept < request.state_size)
    named = request.kept[is_loud if is_loud.any() else variance]
    if names := [request.quantities.label(k) for k in named[:7]]:
        listed = ", ".join(names[:6] + ["..."] * (len(names) > 6))
        yield Diagnostic(
            "heavy_tail",
            f"{cause.format(listed)} The uncertainty of such a moment is inf. Probabilities from "
            "`bins` remain sound.",
            is_quiet=not is_loud.any(),
        )
