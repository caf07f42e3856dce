"""How long a Markov chain remembers where it started."""

import numpy as np

from masterflow._numerics.arrays import Floats

_DOUBLINGS = 62  # no run takes more steps than an integer can count


def mixing_time(matrix: Floats, starts: Floats, tolerance: float) -> int:
    """The steps after which these laws are within a total variation of their limits.

    It is a power of two, or 0. A law is averaged over about as many steps again, so a period does
    not count.
    """
    laws = []
    for _ in range(_DOUBLINGS):
        laws.append(starts @ matrix)
        if np.ptp(matrix, axis=0).sum() < tolerance / 100:
            break
        for _ in range(2):
            starts = (starts + starts @ matrix) / 2
        matrix = matrix @ matrix
        matrix /= matrix.sum(axis=1, keepdims=True)
    far = [k for k, x in enumerate(laws) if abs(x - laws[-1]).sum(axis=1).max() > 2 * tolerance]
    return 2 ** (far[-1] + 1) if far else 0
