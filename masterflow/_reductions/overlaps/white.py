"""The coordinates of white Gaussian vectors, in a basis that does not depend on them.

Along any fixed directions they are standard normal. In the remaining dimensions only the vectors'
products with one another matter, which are Wishart; Bartlett's factor draws those.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from masterflow._model.draws import Draws
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.coordinates import Blocks
from masterflow._sources.sources import Continuous, Gaussian

REST = "the rest"
_REACH, _DEGREE = 8.5, 48  # a normal number passes this once in 1e17


@functools.lru_cache(maxsize=16)
def chi_square(freedom: int) -> Continuous:
    """The squared length of a white vector. A simulation takes it from one normal number."""
    shape, special = freedom / 2, scipy.special

    def quantile(u: Floats) -> Floats:
        return np.asarray(2 * special.gammaincinv(shape, u))

    def upper_quantile(u: Floats) -> Floats:
        return np.asarray(2 * special.gammainccinv(shape, u))

    def logarithm(t: Any) -> Any:
        tail = special.ndtr(-_REACH * abs(t))
        return np.log(np.where(t < 0, quantile(tail), upper_quantile(tail)) / freedom)

    series = np.polynomial.chebyshev.chebinterpolate(logarithm, _DEGREE)

    def from_normal(z: Any) -> Any:
        twice, b, c = np.clip(z * (2 / _REACH), -2, 2), series[-1], 0.0
        for coefficient in series[-2:0:-1]:  # Clenshaw's recurrence
            b, c = twice * b + (coefficient - c), b
        return freedom * np.exp(twice * b / 2 + (series[0] - c))

    return Continuous(
        quantile,
        upper_quantile,
        below=lambda x: np.asarray(special.chdtr(freedom, np.maximum(x, 0))),
        above=lambda x: np.asarray(special.chdtrc(freedom, np.maximum(x, 0))),
        from_normal=from_normal,
    )


def white_vectors(
    draws: Draws, count: int, size: int, lengths: Mapping[str, int]
) -> tuple[Blocks, Blocks]:
    """So many of this size, as (vector, coordinate) in each of some blocks and in the `REST`.

    Then the metric of any block whose unit is not 1. With it, theory sees a plain polynomial.
    """
    blocks: Blocks = {k: draws(Gaussian(), (count, n)) for k, n in lengths.items() if n}
    if (freedom := size - sum(lengths.values())) <= count + 3:
        return blocks | {REST: draws(Gaussian(), (count, freedom))}, {}
    if count == 1:
        return blocks | {REST: np.ones((1, 1))}, {REST: draws(chi_square(freedom))}
    # Row k needs k fewer degrees of freedom than the first. The upper triangle makes them up.
    normals, below = draws(Gaussian(), (count, count)), np.tri(count, k=-1)
    squares = draws(chi_square(freedom - count + 1), (count,)) + np.sum(below.T * normals**2, 1)
    return blocks | {REST: below * normals + np.eye(count) * np.sqrt(squares)}, {}
