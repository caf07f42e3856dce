"""Normal laws: factors of a covariance, and the probabilities of cells."""

from collections.abc import Sequence

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_FAR = 40.0  # standard deviations beyond which a double holds no probability


def factor(covariance: Floats) -> Floats:
    """Matrices L with ``L L' = covariance``, for a stack of them that may be singular."""
    # The correlation matrix is factored, so that components of very different sizes keep digits.
    scale = np.sqrt(np.maximum(np.diagonal(covariance, axis1=-2, axis2=-1), 0.0))
    divisor = np.where(scale > 0, scale, 1.0)
    values, vectors = np.linalg.eigh(covariance / divisor[..., :, None] / divisor[..., None, :])
    return np.asarray(scale[..., :, None] * vectors * np.sqrt(np.maximum(values, 0))[..., None, :])


def square_root(covariance: Floats) -> Floats:
    """The root that moves smoothly with the covariance: that of the correlations is symmetric."""
    covariance = np.nan_to_num(covariance, posinf=0, neginf=0)
    width = np.sqrt(abs(covariance.diagonal()))
    unit = np.where(width > 0, width, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    return np.asarray(width[:, None] * vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)


def _standardised(edges: Floats, mean: float, variance: float) -> Floats:
    """Edges in standard deviations. A point mass on an edge falls into the cell above."""
    if variance <= 0:
        return np.where(edges > mean, _FAR, -_FAR)
    return np.asarray(np.clip((edges - mean) / np.sqrt(variance), -_FAR, _FAR))


def cell_probabilities(edges: Sequence[Floats], mean: Floats, covariance: Floats) -> Floats:
    """The mass of each cell of a grid in one or two dimensions."""
    z = [_standardised(x, mean[k], covariance[k, k]) for k, x in enumerate(edges)]
    if len(z) == 1:  # each tail is counted from its own end, and so keeps its digits
        below = scipy.special.ndtr(z[0])
        above = scipy.special.ndtr(-z[0])
        return np.where(z[0][:-1] > 0, -np.diff(above), np.diff(below))
    spread = np.sqrt(np.maximum(covariance.diagonal(), 0.0)).prod()
    corners = _both_below(z[0][:, None], z[1], covariance[0, 1] / spread if spread else 0.0)
    return np.asarray(np.maximum(np.diff(np.diff(corners, axis=0), axis=1), 0.0))


def _both_below(h: Floats, k: Floats, correlation: float) -> Floats:
    """``P(x < h, y < k)`` for two standard normal variables, by the T function of Owen (1956)."""
    # The formula divides by h, k and the root, and has the right limits as they go to 0.
    h = np.where(h, h, 1e-30)
    k = np.where(k, k, 1e-30)
    rho = np.clip(correlation, -1.0, 1.0)
    root = max(np.sqrt(1 - rho**2), 1e-100)

    def half(a: Floats, b: Floats) -> Floats:
        return scipy.special.ndtr(a) / 2 - scipy.special.owens_t(a, (b - rho * a) / (a * root))

    return half(h, k) + half(k, h) - (h * k < 0) / 2
