"""Many steps of a linear recursion at once, by repeated squaring."""

import numpy as np

from masterflow._numerics.arrays import Floats, Integers


def propagated_moments(
    steps: Integers, rates: Floats, shifts: Floats, noises: Floats, first: Floats | None = None
) -> tuple[Floats, Floats]:
    """``m <- M m + shift`` and ``S <- M S M' + noise``, with ``M = 1 + rates``.

    They start from 0, or S from ``first``.

    The coefficients are given at the steps, and their mean is used in between. Long stretches are
    crossed by doubling. ``noises`` may have further axes after the first.
    """
    means, covariances = np.zeros(shifts.shape), np.zeros(noises.shape)
    covariances[0] = 0.0 if first is None else first
    for k, count in enumerate(np.diff(steps).tolist()):
        late = (count - 1) / (2 * count)  # the last of these steps starts before the next row
        rate, shift, noise = (x[k] + late * (x[k + 1] - x[k]) for x in (rates, shifts, noises))
        mean, covariance, step = means[k], covariances[k], np.eye(len(rate)) + rate
        while count:
            if count % 2:
                mean, covariance = step @ mean + shift, step @ covariance @ step.T + noise
            if count := count // 2:
                shift, noise, step = (
                    step @ shift + shift,
                    step @ noise @ step.T + noise,
                    step @ step,
                )
        means[k + 1], covariances[k + 1] = mean, covariance
    return means, covariances
