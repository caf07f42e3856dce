"""Autocovariances: ``C(k) = E[d(n + k) conj(d(n))]``, where d is a quantity less its mean.

The halves of a complex quantity hold the real and the imaginary part of its C.
"""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem.law import Law


def times_conjugate(moment: Callable[[Integers | slice], Array], partners: Integers) -> Array:
    """C from real products, along the last axis. ``(a + ib)(a - ib) = aa + bb + i (ba - ab)``.

    ``moment(earlier)`` gives, for each component j, the mean of ``d[j](n + k) d[earlier[j]](n)``.
    """
    own = moment(slice(None))
    side = np.sign(partners - np.arange(len(partners)))  # 1 for a real half, -1 for an imaginary
    if not side.any():
        return own
    cross = moment(partners)
    halves = np.where(side > 0, own + own[..., partners], cross - cross[..., partners])
    return np.where(side == 0, own, halves)


def at_lag_zero(variance: Floats, partners: Integers) -> Floats:
    """C(0), from the variances."""
    side = np.sign(partners - np.arange(len(partners)))
    return np.where(side < 0, 0.0, variance + np.where(side > 0, variance[..., partners], 0.0))


def with_autocovariance(
    law: Law,
    lags: Integers,
    partners: Integers,
    readout: Floats,
    weighted: Floats,
    advance: Callable[[Floats, int], Floats],
    start: int = 0,
) -> Law:
    """For a linear evolution T of laws: ``C(k) = readout' T**k weighted``.

    Both arrays have a column for each component. That of ``weighted`` is the stationary law times
    d, and that of ``readout`` takes the mean of d. ``advance`` applies a power of T. With
    ``start=1`` the columns have taken one step already.
    """
    values = []
    for gap in np.diff(np.maximum(lags, start), prepend=start).tolist():
        spend(in_numpy(8, 0) + in_numpy(1, weighted.size))
        weighted = advance(weighted, gap) if gap else weighted

        def moment(earlier: Integers | slice, now: Floats = weighted) -> Array:
            return np.asarray(np.einsum("sc,sc->c", readout, now[:, earlier]))

        values.append(times_conjugate(moment, partners))
    found = np.where(lags[:, None] == 0, at_lag_zero(law.variance, partners), values)
    return attrs.evolve(law, autocovariance=found[None])
