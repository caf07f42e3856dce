"""A recursive filter in a form that keeps its digits.

In direct form the state is the last few outputs. If poles lie close together these are almost
equal, and an equation for their covariance loses every digit. The normalised lattice steps by
rotations instead, so under white input its states are uncorrelated, with unit variance.

References
----------
A. H. Gray and J. D. Markel, A normalized digital filter structure, IEEE Transactions on Acoustics,
Speech, and Signal Processing 23, 268 (1975).
"""

import decimal
from typing import Any, NamedTuple

import numpy as np

from masterflow._numerics.arrays import Floats

_DIGITS = 120  # each stage cancels digits, so the coefficients are found in long arithmetic
_HARMLESS = 100  # times by which the direct form may amplify rounding; moments square that


class Lattice(NamedTuple):
    """``(s(n + 1), g(n)) = rotation @ (s(n), u(n))``.

    The output is ``ladder @ s(n + 1)``, plus ``taps @ (g(n), g(n - 1), ...)``.
    """

    rotation: Floats
    ladder: Floats
    taps: Floats


def lattice_of(b: Floats, a: Floats) -> Lattice | None:
    """That of B / A. None if it is unstable, or if the direct form, which is cheaper, will do.

    Levinson's recursion, run backwards, lowers the order m of A one stage at a time:

        k = a[m],    A(z) <- (A(z) - k z**-m A(1 / z)) / (1 - k**2).

    The filter is stable if every reflection coefficient k is below 1 in size, and then k is the
    sine of that stage's rotation. The ladder's weights expand B in the reversed A of each stage.
    """
    order = len(a) - 1
    with decimal.localcontext(prec=_DIGITS):
        exact: Any = np.vectorize(decimal.Decimal)
        first = decimal.Decimal(a[0])
        denominator = exact(a) / first
        numerator = exact(np.pad(b, (0, max(len(a) - len(b), 0)))) / first
        weights = np.empty(len(numerator))
        sines = np.empty(order)
        cosines = np.empty(order)
        gain = decimal.Decimal(1)  # the standard deviation at a stage, before it is normalised
        for m in reversed(range(len(numerator))):
            weights[m] = numerator[m] * gain
            numerator[m + 1 - len(denominator) : m + 1] -= numerator[m] * denominator[::-1]
            if 0 < m <= order:
                reflection = denominator[-1]
                if abs(reflection) >= 1:
                    return None
                cosine = (1 - reflection**2).sqrt()
                denominator = (denominator - reflection * denominator[::-1])[:-1] / cosine**2
                gain /= cosine
                sines[m - 1] = reflection
                cosines[m - 1] = cosine
    if float(gain) * abs(a / a[0]).sum() < _HARMLESS:
        return None
    *states, forward = np.eye(order + 1)
    rotation = np.empty((order + 1, order + 1))
    for m in reversed(range(order)):
        rotation[m + 1] = sines[m] * forward + cosines[m] * states[m]
        forward = cosines[m] * forward - sines[m] * states[m]
    rotation[0] = forward
    return Lattice(rotation, weights[:order], weights[order:])
