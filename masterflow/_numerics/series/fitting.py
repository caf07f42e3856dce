"""Taylor coefficients of a smooth function that can only be evaluated."""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly

# These were found by trial.
MOST_TERMS = 2_000  # of the fitted polynomial
_SHRINK = 3.0  # the factor by which the cube shrinks in each round
_ROUNDS = 14


def fitted_degree(variables: int, order: int) -> int:
    """The degree of the polynomial that is fitted; what exceeds ``order`` absorbs the remainder."""
    return order + {1: 10, 2: 8, 3: 6}.get(variables, 4)


@functools.lru_cache(maxsize=16)
def _stencil(variables: int, degree: int) -> tuple[Floats, Floats, Floats]:
    """Points in a cube, an orthonormal basis of polynomials on them, and its monomial terms.

    The basis is built from Chebyshev's, since monomials themselves would lose five digits.
    """
    count = 2 ** (2 * poly.count(variables, degree)).bit_length()
    u = scipy.stats.qmc.Sobol(variables, scramble=False).random(count) + 0.5 / count
    powers = np.vstack([poly.exponents(variables, n) for n in range(degree + 1)])
    basis, triangle = np.linalg.qr(np.cos(np.pi * u[:, None] * powers).prod(axis=2))
    line = np.zeros((degree + 1, degree + 1))
    for n in range(degree + 1):
        line[: n + 1, n] = np.polynomial.chebyshev.cheb2poly([0] * n + [1])
    monomials = line[powers[:, None], powers].prod(axis=2)
    return np.cos(np.pi * u), basis, monomials @ np.linalg.inv(triangle)


def fit_taylor(
    function: Callable[[Floats], Floats], points: Floats, variables: list[int], order: int
) -> Floats:
    """The coefficients in some of the inputs, as (point, output, term).

    ``function`` maps (point, input) to (point, output). A polynomial is fitted to it in a cube
    about each point, which shrinks until nothing but rounding is left over.
    """
    d = len(variables)
    stencil, basis, monomials = _stencil(d, fitted_degree(d, order))
    centre = function(points)
    result = np.full((*centre.shape, poly.count(d, order)), np.nan)
    radius = np.maximum(abs(points[:, variables]), 1.0) / 2
    pending = np.flatnonzero(np.isfinite(centre).all(axis=1))
    for _ in range(_ROUNDS):
        if not len(pending):
            break
        near = np.repeat(points[pending, None], len(stencil), axis=1)
        near[..., variables] += radius[pending, None] * stencil
        values = function(near.reshape(-1, points.shape[1])).reshape(*near.shape[:2], -1)
        with np.errstate(all="ignore"):
            size = abs(values).max(axis=1)
            # An output that cancels to nothing keeps the rounding errors of the larger ones.
            rounding = 1e-12 * size + 1e-14 * size.max(axis=1, keepdims=True)
            change = values - centre[pending, None]
            coefficients = basis.T @ change
            is_done = (abs(basis @ coefficients - change).max(axis=1) <= rounding).all(axis=1)
        done = pending[is_done]
        units = np.hstack([poly.monomial_values(radius[done], n) for n in range(order + 1)])
        result[done] = (monomials[: units.shape[1]] @ coefficients[is_done]).mT / units[:, None]
        pending = pending[~is_done]
        radius[pending] /= _SHRINK
    if len(pending):
        raise UnsupportedError(
            f"The average of the rule is not smooth at the state {points[pending[0]].tolist()}."
        )
    result[..., 0] = centre
    return result
