"""The means and variances of a law as one array, (statistic, row, component), and their errors."""

from typing import Any

import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Request, Uncertainty

_FARTHEST = 3  # standard deviations, at which a quantile is taken to lie if a series has no spread


def moments_of(figures: Law | Uncertainty) -> Floats:
    """The means, then the variances."""
    return np.array([figures.mean, figures.variance])


def full_variance(law: Law) -> Floats:
    """With the noise that the mean ODE leaves out, and holds in its uncertainty instead."""
    return law.variance + (law.uncertainty.variance if law.ignores_noise and law.uncertainty else 0)


@np.errstate(all="ignore")
def following_moments(law: Law, request: Request, *, is_series: bool) -> Law:
    """An autocovariance is no surer than the variance; nor a series' quantile than its moments."""
    mean, variance = moments_of(law.errors)[:, :, None]
    size = abs(law.variance)[:, None]
    if law.autocovariance is not None and request.lags is not None:
        partners = request.partners
        share = (variance + variance[..., partners]) / (size + size[..., partners])
        share = share + np.finfo(float).eps * request.lags[:, None]  # the rounding of so many steps
        errors = np.where(np.isfinite(share), share * abs(law.autocovariance), variance)
        law = law.at_least(autocovariance=errors)
    if law.quantiles is not None and is_series:
        spread = np.sqrt(size)
        wider = np.sqrt(size + variance)
        narrower = np.sqrt((size - variance).clip(0))
        change = np.maximum(wider - spread, spread - narrower)
        z = np.nan_to_num(abs(law.quantiles - law.mean[:, None]) / spread, nan=_FARTHEST)
        errors = np.nan_to_num(mean + z.clip(max=1e100) * change, nan=np.inf, posinf=np.inf)
        law = law.at_least(quantiles=law.errors.quantiles + errors)
    return law


def widened(law: Law, errors: Any, where: Any = True) -> Law:
    """With at least these errors in its moments. Both arguments are broadcast."""
    mean, variance = np.broadcast_to(np.where(where, errors, np.nan), (2, *law.mean.shape))
    return law.at_least(mean=mean, variance=variance)
