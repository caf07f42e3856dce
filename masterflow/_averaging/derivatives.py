"""Derivatives by differences, for a function that has no Taylor series of its own."""

from collections.abc import Callable

import numpy as np

from masterflow._averaging.integrand import CONVERGED
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats

_STEPS = (1e-4, 1e-6, 1e-8, 1e-10)  # relative to the state; tried in turn, to get clear of a corner
_AGREEMENT = 1e-5  # between two steps, relative to the largest slope; found by trial
_ROUNDING = 1e-14  # of a value of the function, relative to its size


def differences(
    function: Callable[[Floats], Floats], points: Floats, variables: int, size: Floats
) -> Floats:
    """Richardson's ``(4 D(h / 2) - D(h)) / 3``, from two central differences D that must agree.

    ``function`` gives (output, point, node), with the rounding errors of numbers of this ``size``.
    The result is (output, input, point, node).
    """

    def central(k: int, step: Floats) -> Floats:
        shift = step * (np.arange(points.shape[1]) == k)
        return (function(points + shift) - function(points - shift)) / (2 * step)

    columns = []
    for k in range(variables):
        for share in _STEPS:
            step = share * np.maximum(abs(points[:, [k]]), 1.0)
            coarse = central(k, step)
            fine = central(k, step / 2)
            noise = _ROUNDING * size / step + CONVERGED * share
            allowed = _AGREEMENT * abs(fine).max(axis=-1, keepdims=True) + noise
            if not np.any(abs(fine - coarse) > allowed) and np.isfinite(coarse).all():
                break
        else:
            if np.isfinite(coarse).all():  # inf and NaN are left for the caller to explain
                raise UnsupportedError(
                    "The derivative of the rule must be taken by differences, which show that it "
                    "is not smooth."
                )
        columns.append(fine + (fine - coarse) / 3)
    return np.stack(columns, axis=1)
