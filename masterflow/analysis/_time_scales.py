"""The late covariance of a linear recursion under the gains ``rate / n**p``.

With A = rate J and N = rate**2 D, the limit S of ``n**p Cov`` solves (Leen 1998, section 4.2)::

    A S + S A' + N = 0           for p < 1
    A S + S A' + S + N = 0       for p = 1

For p = 1, a mode with the eigenvalue -k forgets its start as ``n**-k``. So S is finite only in the
modes with k > 1/2.
"""

import numpy as np
import scipy

from masterflow._dynamics.lyapunov import continuous_covariance
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem.law import ROUNDING

# Both allow for rounding, and were found by trial.
_TIED = 1e-9  # the share within which two rates are the same
_ENTERS = 1e-10  # the least entry of a unit mode by which it enters a component


def _slowest(rates: Floats) -> float:
    """The rate at which the slowest mode relaxes."""
    slowest = -np.linalg.eigvals(rates).real.max()
    if slowest <= 0:
        raise UnsupportedError(
            "The fixed point is unstable on one of the time scales.", "Use MonteCarlo."
        )
    return float(slowest)


def _split(rates: Floats, rate: float) -> tuple[Array, Floats]:
    """The components that a mode enters which is no faster than this; and a basis for the rest."""
    _, basis, count = scipy.linalg.schur(rates, sort=lambda real, _: -real <= rate * (1 + _TIED))
    return abs(basis[:, :count]).max(axis=1, initial=0) > _ENTERS, basis[:, count:]


def _one_scale(rates: Floats, noise: Floats, exponent: float) -> tuple[Floats | float, Floats]:
    """The decay of each component, and S. ``rates`` is A, and ``noise`` is N."""
    has_noise = abs(noise).max() > (2 * ROUNDING * _slowest(rates)) ** 2
    if not exponent <= 1:  # the summed gain is finite; or it is unknown, and both are NaN
        return 0 * exponent, np.full(noise.shape, np.inf * exponent)
    decay: Floats | float = exponent if has_noise else np.inf
    if exponent < 1:
        return decay, continuous_covariance(rates, noise)
    for rate in np.unique(-np.linalg.eigvals(rates).real):
        if 2 * rate < np.max(decay):
            decay = np.minimum(decay, np.where(_split(rates, rate)[0], 2 * rate, np.inf))
    is_slow, fast = _split(rates, 1 / 2)
    covariance = np.zeros(noise.shape)
    if fast.size:
        shifted = fast.T @ rates @ fast + np.eye(fast.shape[1]) / 2
        covariance = fast @ continuous_covariance(shifted, fast.T @ noise @ fast) @ fast.T
    return decay, np.where(np.logical_or.outer(is_slow, is_slow), np.inf, covariance)


def time_scales(
    jacobian: Floats, noise: Floats, rates: Floats, exponents: Floats
) -> tuple[Floats, Floats, float]:
    """Each component's decay, the covariance, and the slowest scale's critical rate.

    A faster scale has settled before a slower one moves, so it is eliminated from J and from D.
    """
    decay = np.zeros(len(rates))
    covariance = np.zeros(noise.shape)
    is_coupled = jacobian != 0
    for exponent in np.unique(exponents):
        own = (exponents == exponent) | np.isnan(exponent)
        block = np.ix_(own, own)
        gains = rates[own]
        scaled = gains[:, None] * jacobian[block]
        decay[own], covariance[block] = _one_scale(
            scaled, np.outer(gains, gains) * noise[block], exponent
        )
        # A faster component that reads this scale converges no faster than it does.
        least = decay[own].min()
        follows = np.flatnonzero(is_coupled[:, own].any(axis=1) & ~own & (decay > least))
        decay[follows] = least
        covariance[follows, follows] = np.inf
        reduction = np.eye(len(rates))
        reduction[:, own] -= jacobian[:, own] @ np.linalg.inv(jacobian[block])
        jacobian = reduction @ jacobian
        noise = reduction @ noise @ reduction.T
    return decay, covariance, gains[0] / (2 * _slowest(scaled))
