"""Numbers that are whole multiples of one unit."""

import math
from fractions import Fraction

import numpy as np

from masterflow._numerics.arrays import Array, Floats

# The smallest number holds at most so many units, and the largest 100 times more. With no limit,
# any floats would have a common unit.
MAX_DIVISIONS = 10_000
NEGLIGIBLE = 1e-12  # a number below this share of the largest is the rounding of 0
_LARGEST_DENOMINATOR = 10**7  # its square is below 1 / rounding, so few floats match by chance


def simple_fraction(x: float) -> Fraction:
    """The fraction for which a float stands, such as 1/10 for 0.1; or its exact value."""
    guess = Fraction(x).limit_denominator(_LARGEST_DENOMINATOR)
    return guess if math.isclose(guess, x, rel_tol=5e-16) else Fraction(x)


def is_whole(ratios: Floats) -> Array:
    """Up to rounding."""
    return np.asarray(abs(ratios - np.rint(ratios)) <= 1e-9 + 1e-14 * abs(ratios))


def common_unit(values: Floats) -> float | None:
    """The greatest common divisor of real numbers: 0 if all are 0, and None if there is none."""
    sizes = abs(values)
    sizes = sizes[sizes > NEGLIGIBLE * sizes.max(initial=0)]
    if not len(sizes):
        return 0.0
    ratios = sizes / sizes.min()
    divisions = 1
    fits = is_whole(ratios)
    while not fits.all():
        misfit = Fraction(ratios[fits.argmin()] * divisions).limit_denominator(MAX_DIVISIONS)
        divisions *= misfit.denominator
        if divisions > MAX_DIVISIONS or misfit.denominator == 1:
            return None
        fits = is_whole(ratios * divisions)
    is_modest = ratios.max() * divisions <= 100 * MAX_DIVISIONS
    return float(sizes.min() / divisions) if is_modest else None
