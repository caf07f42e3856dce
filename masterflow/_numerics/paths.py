"""Work along a long sequence of steps without a Python call for each."""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats, Integers

# These were found by trial.
_MOST_BANDED = 12  # with more components, a matrix product outweighs the cost of calling it
_DEGREE = 32  # of the polynomial that `along` interpolates with
_FEWEST_INTERPOLATED = 256  # steps
_LINE_OVER_PARABOLA = 10  # the error of a line through the ends, over that of a parabola


def recur(maps: Floats, start: Floats, shifts: Floats | None = None) -> Floats:
    """x(1), x(2), ... of ``x(n + 1) = maps[n] @ x(n) + shifts[n]``, with x(0) = ``start``."""
    steps, size = maps.shape[:2]
    states = np.zeros((steps, size)) if shifts is None else shifts.copy()
    if size > _MOST_BANDED:
        for matrix, state in zip(maps, states, strict=True):
            start = np.add(state, matrix @ start, out=state)
        return states
    # All steps together are one banded triangular system.
    states[0] += maps[0] @ start
    band = np.zeros((steps, size, 2 * size))
    for column in range(size):
        band[:-1, column, size - column : 2 * size - column] = -maps[1:, :, column]
    solved, _ = scipy.linalg.lapack.dtbtrs(
        band.reshape(-1, 2 * size).T, states.reshape(-1, 1), uplo="L", diag="U"
    )
    return np.asarray(solved.reshape(steps, size))


@functools.lru_cache(maxsize=24)
def _interpolation(steps: int) -> tuple[Integers, Floats, Floats, Floats]:
    """Steps near Chebyshev's points, and matrices that interpolate from all, half and a quarter."""
    angles = np.pi * np.arange(_DEGREE + 1) / _DEGREE
    nodes = np.round((steps - 1) * (1 - np.cos(angles)) / 2).astype(np.int64)
    basis = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, steps), _DEGREE)

    def matrix(stride: int, targets: Integers | slice) -> Floats:
        own = basis[:, : _DEGREE // stride + 1]
        return np.asarray(own[targets] @ np.linalg.inv(own[nodes[::stride]]))

    return nodes, matrix(1, slice(None)), matrix(2, nodes), matrix(4, slice(None))


def along(path: Floats, function: Callable[[Floats], Floats], noise: float = 0.0) -> Floats:
    """A smooth function, (point, input) -> (point, output), at every point of a path.

    Where the path is a polynomial in the step to rounding, the function is called at 33 points
    and interpolated, provided that half of them predict the others to 1e-9, or to ``noise``.
    """
    if np.all(path == path[0]):
        values = function(path[:1])
        return np.broadcast_to(values, (len(path), values.shape[1]))
    if len(path) < _FEWEST_INTERPOLATED or not np.isfinite(path).all():
        return function(path)
    nodes, fine, medium, coarse = _interpolation(len(path))
    if np.all(abs(coarse @ path[nodes[::4]] - path) <= 1e-12 * abs(path).max(axis=0) + noise):
        values = function(path[nodes])
        size = abs(values).max(axis=0)
        if np.all(abs(medium @ values[::2] - values) <= 1e-9 * size + 1e-14 * size.max() + noise):
            return np.asarray(values[0] + fine @ (values - values[0]))
    half = 2 ** ((len(path) - 1).bit_length() - 1)  # few different lengths, for the cache
    return np.vstack([along(x, function, noise) for x in (path[:half], path[half:])])


def roughly_along(path: Floats, function: Callable[[Floats], Floats], tolerance: float) -> Floats:
    """As `along`, for a dear function: from parabolas, good to about the share ``tolerance``.

    A piece is halved until the path and the values are nearly straight along it.
    """
    allowed = _LINE_OVER_PARABOLA * tolerance
    value = functools.cache(lambda step: function(path[step : step + 1])[0])

    def piece(first: int, last: int) -> Floats:
        if last - first < 3:
            return np.array([*map(value, range(first, last + 1))])
        knots = [first, (first + last) // 2, last]
        values = np.array([*map(value, knots)])
        share = (knots[1] - first) / (last - first)
        for own in (path[knots], values):
            bend = abs(own[1] - own[0] - share * (own[2] - own[0]))
            size = abs(own).max(axis=0)
            if (bend > allowed * (size + allowed * size.max())).any():
                return np.vstack([piece(*knots[:2])[:-1], piece(*knots[1:])])
        places = np.vander(np.linspace(0, 1, last - first + 1), 3)
        return np.asarray(places @ np.linalg.inv(np.vander([0, share, 1])) @ values)

    return piece(0, len(path) - 1)


def checkpoints(steps: Integers, count: int) -> Integers:
    """About so many steps from 0 to the last, early ones and late ones; with the given, if few."""
    last = int(steps[-1])
    even = count // 3
    spaced = np.append(np.geomspace(1, last or 1, count - even), np.linspace(0, last, even))
    chosen = np.minimum(spaced.round().astype(np.int64), last)
    return np.union1d(chosen, steps) if len(steps) <= count // 2 else np.unique(chosen)


def between(steps: Integers, known: Integers, values: Array) -> Array:
    """At each step, the larger of the values at the nearest known steps on either side."""
    after = np.minimum(np.searchsorted(known, steps), len(known) - 1)
    before = np.maximum(np.searchsorted(known, steps, side="right") - 1, 0)
    return np.maximum(values[before], values[after])
