"""Quantiles of masses on points, and the range that holds the bulk of a law."""

import numpy as np

from masterflow._numerics.arrays import Floats, Integers

# The levels of the quantiles from which `bulk` chooses a range.
BULK_LEVELS = np.array([1e-5, 0.01, 0.025, 0.25, 0.75, 0.975, 0.99, 1 - 1e-5])
# These were found by trial.
_LONGEST_TAIL = 0.75  # beyond the central 95%, as a share of its width
_FENCE = 5  # interquartile ranges beyond a quartile; a chi-squared law has under 1% past that
# The last stretch of a tail over the one before. A Gaussian has 0.28, and a far well under 0.1.
_THINNING = 0.2


def first_reaching(cumulative: Floats, targets: Floats) -> Integers:
    """For each row, where running sums first reach some targets; the last place, if they never do.

    The targets may be one row for all.
    """
    targets = np.broadcast_to(targets, (len(cumulative), targets.shape[-1]))
    places = np.array([*map(np.searchsorted, cumulative, targets)])
    return np.asarray(np.minimum(places, cumulative.shape[-1] - 1))


def running_mass(masses: Floats) -> Floats:
    """Along the last axis. It never falls, though a spline or a series may have negative masses.

    Those ripple in the tails, so each level is reached at the crossing nearest to the median.
    """
    sums = np.cumsum(masses, axis=-1)
    least = np.minimum.accumulate(sums[..., ::-1], axis=-1)[..., ::-1]
    return np.where(least < 0.5, least, np.maximum.accumulate(sums, axis=-1))


def lowered(levels: Floats) -> Floats:
    """So that masses whose exact sum is a level reach it, in spite of rounding and quadrature."""
    return np.asarray(levels - 1e-9 * np.minimum(levels, 1 - levels) - 1e-15 * levels)


@np.errstate(invalid="ignore")
def bulk(quantiles: Floats) -> tuple[Floats, Floats]:
    """The range of each component over all rows, from `BULK_LEVELS` as (row, level, component).

    A tail that thins out is cut off, so that it does not take all cells. A far well is kept.
    """

    def upper_end(ordered: Floats) -> Floats:
        _, _, low, first, third, high, higher, most = ordered.swapaxes(0, 1)
        reach = np.where(high > low, high + _LONGEST_TAIL * (high - low), np.inf)
        thins_out = (third > first) & (higher - high > _THINNING * (high - third))
        fence = np.where(thins_out, third + _FENCE * (third - first), np.inf)
        return np.asarray(np.fmax.reduce(np.minimum(most, np.minimum(reach, fence))))

    return -upper_end(-quantiles[:, ::-1]), upper_end(quantiles)
