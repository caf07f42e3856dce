"""Notice when a few members dominate a moment."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Diagnostic, Request

_WATCHED = 256  # components of one quantity; they share the noise that makes a tail heavy
_KURTOSIS = 25.0  # a normal law has 3, an exponential 9, and the square of a normal 15
_CARRIED = 0.02  # the sum of the squared shares that single samples have in a variance
_CARRIED_BY_MEMBERS = 0.1  # the same for their time averages, since a burst lasts many steps
_ONE_BURST = 0.5  # the same, if one member has most of the variance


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

    def dominate(
        self, mean: Floats, variance: Floats, samples: int, needed: Floats, carried: Floats
    ) -> Array:
        """Whether they dominate, and thin out too slowly for moment ``needed`` to be finite.

        Hill's estimate of the index k in ``P(abs(q) > r) ~ r**-k`` is one over the mean logarithm
        of the largest deviations, relative to the smallest of them.
        """
        centre = mean[..., None]
        both = np.concatenate([self.highest - centre, centre - self.lowest], axis=-1)
        top = np.sort(_largest(abs(both), self.keep))
        if (keep := top.shape[-1]) < 3:
            return np.zeros(mean.shape, bool)
        with np.errstate(all="ignore"):
            kurtosis = ((top / np.sqrt(variance)[..., None]) ** 4).sum(axis=-1) / samples
            index = 1 / np.log(top[..., 1:] / top[..., :1]).mean(axis=-1)
        # Among a time average's many samples they are so rare that light tails give them nothing.
        are_rare = keep < 1e-3 * samples
        is_heavy = index * (1 if are_rare else 1 + 1.5 / math.sqrt(keep)) < needed
        is_heavy |= carried > _ONE_BURST  # it holds all the extremes, so they look alike
        if keep >= 10:  # in a tail of index 4 or less, under 1 in 30,000 tens are so alike
            is_heavy &= top[..., -1] > 1.1 * top[..., -10]
        is_above_rounding = np.sqrt(variance) > 1e-12 * abs(mean)
        # The square of a light-tailed value looks heavy, but no few samples carry its variance.
        few = np.maximum(3.0 if are_rare else _KURTOSIS, _CARRIED * samples * (needed <= 2))
        are_few = (kurtosis > few) | (carried > _CARRIED_BY_MEMBERS)
        return np.asarray(are_few & is_heavy & is_above_rounding | np.isinf(variance))


def watched(request: Request, most: int = _WATCHED) -> Integers:
    """Positions among the kept components: all, or so many of each quantity, evenly spaced."""
    _, firsts = np.unique(request.quantities.owners[request.kept], return_index=True)
    ends = itertools.pairwise([*firsts, len(request.kept)])
    spaced = (np.linspace(a, b - 1, min(b - a, most)).round() for a, b in ends)
    return np.concatenate([[], *spaced]).astype(np.int64)


def check_tails(
    request: Request,
    extremes: Extremes,
    mean: Floats,
    variance: Floats,
    samples: int,
    scatter: Floats | float = 0.0,
) -> Iterator[Diagnostic]:
    """Whether the variance of the state, or the mean of an observable, has no standard error.

    The extremes are those of the `watched` components. ``scatter`` is the standard error of a
    variance that is a time average.
    """
    heavy = np.isfinite(mean) & np.isnan(variance) & (samples > 1)  # the squares overflowed
    own = watched(request)
    needed = np.where(request.kept[own] < request.state_size, 4.0, 2.0)
    with np.errstate(all="ignore"):
        overflowed = np.isnan(scatter) & np.isinf((variance * samples) ** 2)
        carried = np.where(overflowed, 1.0, scatter / variance)[:, own] ** 2
    heavy[:, own] |= extremes.dominate(mean[:, own], variance[:, own], samples, needed, carried)
    if names := [request.quantities.label(k) for k in request.kept[heavy.any(axis=0)][:7]]:
        listed = ", ".join(names[:6] + ["..."] * (len(names) > 6))
        yield Diagnostic(
            "heavy_tail",
            f"A few members dominate the moments of {listed}: the tail is heavy, and the true "
            "variance or fourth moment may be infinite. Do not trust the variances and standard "
            "errors. Probabilities from `bins` remain sound. If the data have no such tail, the "
            "gain may be too large.",
        )
