"""How far the probabilities of cells may be off, for a law that is known by its moments."""

import functools

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_TAIL = 4  # the index of the heaviest tail that a kurtosis allows
_SIGNIFICANT = 1e-14  # of a probability that is the difference of two distribution functions


def _joined(how: np.ufunc, along_axes: list[Floats]) -> Floats:
    """From (row, cell) along each axis to (row, cell) of their product."""
    return functools.reduce(
        lambda a, b: how(a[:, :, None], b[:, None]).reshape(len(a), -1), along_axes
    )


def envelopes(z: Floats) -> list[Floats]:
    """Of Hermite's polynomials of degree 1 to 4, without their zeros."""
    values = [scipy.special.eval_hermitenorm(k, z) for k in range(5)]
    return [np.hypot(values[k], k**0.5 * values[k - 1]) for k in range(1, 5)]


def heavy_levels(levels: Floats) -> Floats:
    """How far a Gaussian's levels move outwards, to meet the quantiles of the heaviest tail."""
    z = scipy.special.ndtri(levels)
    heavy = scipy.special.stdtrit(_TAIL, levels) * np.sqrt(1 - 2 / _TAIL)  # with unit variance
    return np.where(abs(heavy) > abs(z), scipy.special.ndtr(heavy) - levels, 0.0)


@np.errstate(all="ignore")
def cell_errors(mass: Floats, edges: list[Floats], moments: Floats, dropped: Floats) -> Floats:
    """As ``mass`` is: (row, slot), where the last slot is all that lies outside the cells.

    ``moments`` holds the means and variances, then their errors, as (4, row, axis). ``dropped`` is
    the skewness and the kurtosis that the law leaves out, as (row, 2).

    An error c_k in the k-th cumulant changes the density at z standard deviations by the share
    ``c_k He_k(z) / k!``. Far out that series fails, and the kurtosis may be that of a heavy tail.
    """
    mean, variance, shift, stretch = moments
    is_point = (variance == 0).all(axis=1, keepdims=True)
    spread = np.sqrt(np.where(variance > 0, variance, stretch + shift**2)) + 1e-300
    distances = []  # squared, of each cell's nearest point, along each axis
    heavy = []  # each cell's mass under Student's law
    for k, own in enumerate(edges):
        z = np.nan_to_num((own - mean[:, k, None]) / spread[:, k, None])
        distances.append(np.clip(0, z[:, :-1], z[:, 1:]) ** 2)
        heavy.append(np.diff(scipy.special.stdtr(_TAIL, z)))
    size = abs(mass)
    # No set with this mass lies further out under a Gaussian.
    farthest = -2 * np.log(np.clip(size, 1e-300, 1))
    squares = np.minimum(np.column_stack([_joined(np.add, distances), farthest[:, -1]]), farthest)

    first, second, third, fourth = envelopes(np.sqrt(squares + len(edges) - 1))
    skewness, kurtosis = dropped.T[..., None]
    tilt = (shift / spread).sum(axis=1)[:, None] * first
    tilt += (stretch / spread**2).max(axis=1)[:, None] * second / 2
    share = np.expm1(np.minimum(tilt, 700)) + skewness * third / 6 + kurtosis * fourth / 24

    tails = _joined(np.multiply, heavy)
    tails = np.column_stack([tails, abs(1 - tails.sum(axis=1))])
    errors = size * share + (kurtosis + skewness**2) / 6 * np.maximum(tails - size, 0)

    # A law with no spread: its mass leaves one cell, for any that the true spread reaches.
    reached = np.column_stack([_joined(np.minimum, heavy), tails[:, -1]])
    moved = 2 * np.where(size > 0.5, 1 - tails, reached)
    is_sharp = (spread <= 1e-9 * abs(mean) + 1e-150).all(axis=1, keepdims=True)
    errors = np.where(is_point, moved * ~is_sharp, errors)  # a sharp one is off by rounding alone
    errors = np.where(np.isinf(spread + shift).any(axis=1, keepdims=True), 1.0, errors)
    return np.asarray(np.minimum(errors + _SIGNIFICANT, 1.0))
