"""The means and variances of a law as one array, (statistic, row, component), and their errors."""

from typing import Any

import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Uncertainty


def moments_of(figures: Law | Uncertainty) -> Floats:
    """The means, then the variances."""
    return np.array([figures.mean, figures.variance])


def full_variance(law: Law) -> Floats:
    """With the noise that the mean ODE leaves out, and holds in its uncertainty instead."""
    return law.variance + (law.uncertainty.variance if law.ignores_noise and law.uncertainty else 0)


def widened(law: Law, errors: Any, where: Any = True) -> Law:
    """With at least these errors in its moments. Both arguments are broadcast."""
    mean, variance = np.broadcast_to(np.where(where, errors, np.nan), (2, *law.mean.shape))
    return law.at_least(mean=mean, variance=variance)
