"""Quantiles from a density alone, by a table that takes a bounded number of its values.

A change of variable ``x(y)`` moves the ends of the support to infinity and draws in the tails. The
logarithm of the density of y is then smooth, and a spline through it is refined by bisection. Its
integrals from either end keep their relative precision far into the tails.
"""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_DEPTH = 160.0  # the table reaches down to exp(-160) of the peak: past the nodes of any quadrature
_NOISY = 25.0  # below exp(-25) of the peak, a density that rises again is its formula's rounding
_TOLERANCE = 1e-9  # of an interval's error, relative to the root of its mass
_MOST_NODES = 1_000  # one value of some densities takes 10 ms
_FAR, _FIRST_PANELS = 40.0, 1_600  # the range of y that a rough density is scanned over
_CELLS = 32  # into which each interval is cut for the integral


@attrs.frozen
class _Warp:
    """``y = asinh((v - centre) / width)``, where v is x, ``log(x - low)`` or a logit."""

    low: float
    high: float
    centre: float = 0.0
    width: float = 1.0

    def unbounded(self, x: Any) -> Any:
        """V."""
        if math.isinf(self.low):
            return x if math.isinf(self.high) else -np.log(self.high - x)
        return np.log(x - self.low) - (0 if math.isinf(self.high) else np.log(self.high - x))

    def y(self, x: Any) -> Any:
        return np.arcsinh((self.unbounded(x) - self.centre) / self.width)

    def x(self, y: Any) -> Any:
        v = self.centre + self.width * np.sinh(y)
        if math.isinf(self.low):
            return v if math.isinf(self.high) else self.high - np.exp(-v)
        if math.isinf(self.high):
            return self.low + np.exp(v)
        gap = (self.high - self.low) * scipy.special.expit(-abs(v))
        return np.where(v < 0, self.low + gap, self.high - gap)

    def log_slope(self, y: Any) -> Any:
        """``log(dx / dy)``."""
        v = self.centre + self.width * np.sinh(y)
        inner = np.log(self.width * np.cosh(y))
        if math.isinf(self.low):
            return inner if math.isinf(self.high) else inner - v
        if math.isinf(self.high):
            return inner + v
        return inner + np.log(self.high - self.low) - np.logaddexp(0, v) - np.logaddexp(0, -v)


def _outwards(log_density: Callable[[Floats], Floats], side: int) -> dict[float, float]:
    """Its values in growing steps from 0, and then in shrinking ones up to where it ends."""
    found = {0.0: log_density(np.zeros(1))[0]}
    y, step = 0.0, side / 2
    has_met_end = False
    while abs(step) > 1e-3:
        value, peak = log_density(np.array([y + step]))[0], max(found.values())
        is_noise = found[y] < peak - _NOISY and value > found[y]
        if peak - 2 * _DEPTH < value < math.inf and not is_noise:
            y += step
            found[y] = value
            if value < peak - _DEPTH:
                break
        else:
            has_met_end = True
        step *= 0.5 if has_met_end else 1.25
    return found


def _through(y: Floats, values: Floats) -> Callable[[Floats], Floats]:
    """A quintic spline, held near the chords: it would ring where the values are noisy."""
    spline = scipy.interpolate.make_interp_spline(y, values, k=5)
    return lambda at: np.minimum(spline(at), np.interp(at, y, values) + 1)


def _spline(log_density: Callable[[Floats], Floats]) -> tuple[Floats, Any]:
    """Its nodes, and itself. There is none if the density fails around 0."""
    values = _outwards(log_density, -1) | _outwards(log_density, 1)
    y = np.array(sorted(values))
    if len(y) < 6 or not math.isfinite(values[0.0]):
        raise FloatingPointError
    doubtful = np.column_stack([y[:-1], y[1:]])
    while True:
        y = np.array(sorted(values))
        spline = _through(y, np.array([values[k] for k in y]))
        if not 0 < len(doubtful) <= _MOST_NODES - len(y):
            return y, spline
        middles = doubtful.mean(axis=1)
        true, guessed = log_density(middles), spline(middles)
        mass = np.exp(np.fmax(true, guessed) - max(values.values())) * np.ptp(doubtful, axis=1)
        is_known = np.isfinite(true)
        values.update(zip(middles[is_known], true[is_known], strict=True))
        is_rough = is_known & (abs(true - guessed) * np.sqrt(mass) > _TOLERANCE)
        is_rough = scipy.ndimage.binary_dilation(is_rough) & is_known  # new nodes bend those beside
        halves = np.column_stack([doubtful[:, 0], middles, middles, doubtful[:, 1]])
        doubtful = halves[is_rough].reshape(-1, 2)


def _panels(log_density: Callable[[Floats], Floats]) -> Floats:
    """For a density with zeros, steps or far modes: the edges of panels on which it is smooth."""
    u = np.append(scipy.special.roots_sh_legendre(8)[0], [0, 1])
    found = [np.linspace(-_FAR, _FAR, _FIRST_PANELS + 1)]
    starts, width = found[0][:-1], 2 * _FAR / _FIRST_PANELS
    # A polynomial through Gauss's nodes must also meet the ends, or a step could hide there.
    to_ends = np.vander([0, 1], 8) @ np.linalg.inv(np.vander(u[:8]))
    while 0 < len(starts) <= _FIRST_PANELS:
        values = np.exp(log_density(starts[:, None] + width * u))
        misfit = abs(values[:, :8] @ to_ends.T - values[:, 8:]).max(axis=1)
        starts = starts[misfit * width > _TOLERANCE / 1000]
        width /= 2
        found.append(starts + width)
        starts = np.append(starts, starts + width)
    return np.unique(np.concatenate(found))


class Inverse:
    """The law of a density between two ends. ``bulk`` holds three points like its quartiles.

    ``mass`` is the density's integral, by which the caller can judge the table. It raises
    FloatingPointError if the density fails within the bulk. With ``is_rough`` it uses no spline,
    but some hundred times more values.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        log_density: Callable[[Floats], Floats],
        low: float,
        high: float,
        bulk: Floats,
        *,
        is_rough: bool = False,
    ) -> None:
        first, centre, last = _Warp(low, high).unbounded(bulk)
        self._warp = warp = _Warp(low, high, centre, last - first)

        def of_y(y: Floats) -> Floats:
            x = warp.x(y)
            values = np.full(y.shape, np.nan)
            if (is_inside := (low < x) & (x < high)).any():
                values[is_inside] = log_density(x[is_inside])
            return np.asarray(values + warp.log_slope(y))

        def without_gaps(y: Floats) -> Floats:
            return np.nan_to_num(of_y(y), nan=-np.inf, posinf=-np.inf)

        nodes, spline = (_panels(without_gaps), without_gaps) if is_rough else _spline(of_y)
        places = np.arange((len(nodes) - 1) * _CELLS + 1) / _CELLS
        edges = np.interp(places, np.arange(len(nodes)), nodes)
        u, weights = scipy.special.roots_sh_legendre(4)
        widths = np.diff(edges)
        cells = np.exp(spline(edges[:-1, None] + widths[:, None] * u)) @ weights * widths
        self.mass = float(cells.sum())
        below, above = np.cumsum(cells)[:-1], np.cumsum(cells[::-1])[::-1][1:]
        y, logits = edges[1:-1], np.log(below / above)
        slopes = np.exp(spline(y)) * (1 / below + 1 / above)
        is_rising = np.isfinite(logits * slopes) & (np.diff(logits, prepend=-np.inf) > 0)
        if is_rising.sum() < 2:
            raise FloatingPointError
        y, logits, slopes = y[is_rising], logits[is_rising], slopes[is_rising]
        self._logit = scipy.interpolate.CubicHermiteSpline(y, logits, slopes)
        # A steeper tangent would let the cubic turn back, where the density all but vanishes.
        secants = np.pad(np.diff(y) / np.diff(logits), 1, mode="edge")
        tangents = np.fmin(1 / slopes, 3 * np.minimum(secants[:-1], secants[1:]))
        self._y = scipy.interpolate.CubicHermiteSpline(logits, y, tangents)

    @np.errstate(all="ignore")
    def _at_logit(self, logit: Floats) -> Floats:
        y = self._y(np.clip(logit, *self._y.x[[0, -1]]))
        return np.asarray(self._warp.x(np.where(np.isinf(logit), logit, y)))

    @np.errstate(all="ignore")
    def _logit_at(self, x: Floats) -> Floats:
        y = self._warp.y(np.clip(x, self._warp.low, self._warp.high))
        within = np.clip(y, *self._logit.x[[0, -1]])
        return np.where(within == y, self._logit(within), (y - within) * np.inf)

    def quantile(self, u: Floats) -> Floats:
        """The value that has this chance below it."""
        return self._at_logit(scipy.special.logit(u))

    def upper_quantile(self, u: Floats) -> Floats:
        """The value that has this chance above it."""
        return self._at_logit(-scipy.special.logit(u))

    def below(self, x: Floats) -> Floats:
        """The distribution function."""
        return np.asarray(scipy.special.expit(self._logit_at(x)))

    def above(self, x: Floats) -> Floats:
        """Its complement."""
        return np.asarray(scipy.special.expit(-self._logit_at(x)))
