"""The coordinates of white Gaussian vectors, in a basis that does not depend on them.

Along any fixed directions they are standard normal. In the f dimensions that remain, only the
products of the vectors with one another matter. These have Wishart's law, and so they are L L' for
a lower triangular L with independent entries (Bartlett 1933):

    L_ij ~ N(0, 1) for j < i,        L_ii**2 ~ chi-square(f - i),        i = 0, 1, ...

So the rows of L serve as the coordinates in those dimensions, however large f is.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from numpy.polynomial import chebyshev

from masterflow._expression.graph import Node
from masterflow._model.draws import Draws
from masterflow._reductions.overlaps.coordinates import Blocks, Coordinates, rows_of
from masterflow._sources import Continuous, Gaussian

REST = "the rest"  # the block of the dimensions that remain

_REACH = 8.5  # a normal number passes this once in 1e17
_DEGREE = 48  # of the series for a quantile, which is then good to 1e-9 from `_LEAST_FREEDOM` on
_LEAST_FREEDOM = 5


@functools.lru_cache(maxsize=16)
def chi_square(freedom: int) -> Continuous:
    """The squared length of a white vector.

    A simulation takes it from one normal number z, as the quantile at the same probability. The
    logarithm of that is smooth in z, so a Chebyshev series gives it in operations that compile.
    """
    special = scipy.special

    def quantile(u: Any) -> Any:
        return 2 * special.gammaincinv(freedom / 2, u)

    def upper_quantile(u: Any) -> Any:
        return special.chdtri(freedom, u)

    def logarithm(t: Any) -> Any:
        tail = special.ndtr(-_REACH * abs(t))
        return np.log(np.where(t < 0, quantile(tail), upper_quantile(tail)) / freedom)

    series = chebyshev.chebinterpolate(logarithm, _DEGREE)

    def from_normal(z: Any) -> Any:
        return freedom * np.exp(chebyshev.chebval(np.clip(z * (1 / _REACH), -1, 1), series))

    return Continuous(
        quantile,
        upper_quantile,
        below=lambda x: special.chdtr(freedom, np.maximum(x, 0)),
        above=lambda x: special.chdtrc(freedom, np.maximum(x, 0)),
        from_normal=from_normal,
    )


def draw_white(
    coordinates: Coordinates, white: Mapping[Node, int], lengths: Mapping[str, int], draws: Draws
) -> None:
    """Give each source its number of white vectors, in blocks of these lengths and the `REST`."""
    count = sum(white.values())
    freedom = coordinates.axis.size - sum(lengths.values())
    least = freedom - count + 1  # the degrees of freedom of the last row of L
    blocks: Blocks = {k: draws(Gaussian(), (count, n)) for k, n in lengths.items() if n}
    if least < _LEAST_FREEDOM:
        blocks[REST] = draws(Gaussian(), (count, freedom))
    elif count == 1:
        # With the vector itself as the unit, there is no root, and theory sees a polynomial.
        blocks[REST] = np.ones((1, 1))
        coordinates.metric[REST] = draws(chi_square(freedom))
    else:
        # All rows draw from one chi-square law. The normals above the diagonal add what they lack.
        normals = draws(Gaussian(), (count, count))
        below = np.tri(count, k=-1)
        squares = draws(chi_square(least), (count,)) + np.sum(below.T * normals**2, axis=1)
        blocks[REST] = below * normals + np.eye(count) * np.sqrt(squares)
    for node, rows in rows_of(white).items():
        coordinates.give_rows(node, {block: x[rows] for block, x in blocks.items()})
