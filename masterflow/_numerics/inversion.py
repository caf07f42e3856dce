"""Quantiles from a density alone, by a table that takes a bounded number of its values.

1. The variable ``y = asinh((v - centre) / width)`` moves the ends of the support to infinity and
   draws in the tails. Here v is x, a logarithm of the distance to an end, or a logit.
2. The logarithm of the density of y is then smooth, and a spline through it is refined by
   bisection. A rough density gets panels instead, on each of which it is smooth.
3. Its integrals from below and from above give ``logit F = log(below / above)``, which keeps the
   relative precision of both tails.
4. Cubic Hermite splines give the logit from y, and y from the logit.

`scipy.stats.sampling` bounds the absolute error in F instead, so it cuts the tails off long before
a quadrature can tell that a moment is infinite.

References
----------
W. Hörmann and J. Leydold, Continuous random variate generation by fast numerical inversion, ACM
Transactions on Modeling and Computer Simulation 13, 347 (2003): inversion by Hermite splines.

F. N. Fritsch and R. E. Carlson, Monotone piecewise cubic interpolation, SIAM Journal on Numerical
Analysis 17, 238 (1980).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats

_Curve = Callable[[Any], Any]

_DEPTH = 160.0  # the table reaches down to exp(-160) of the peak: past the nodes of any quadrature
_NOISY = 25.0  # below exp(-25) of the peak, a density that rises again is its formula's rounding
_TOLERANCE = 1e-9  # of an interval's error, relative to the root of its mass; the manual's aim
_MOST_NODES = 1_000  # values of a density for one spline; each may take 10 ms
_DEGREE = 5  # of that spline
# These are choices, with no derivation. The test of all SciPy's laws holds with them.
_GROWTH = 1.25  # of the steps in y by which the range of a density is sought
_LEAST_STEP = 1e-3  # in y; the end of that range is found to this
_FAR = 40.0  # a rough density is scanned for |y| up to this
_FIRST_PANELS = 1_600  # in that scan; bisection stops if more than so many are rough at once
_PANEL_NODES = 8  # at which a panel is tested
_PANEL_TOLERANCE = 1e-12  # of the mass that a step inside a panel may misplace
_CELLS = 32  # into which each interval is cut for the integral


def _unbounded(low: float, high: float) -> tuple[_Curve, _Curve, _Curve]:
    """A variable v that runs over all reals: v(x), x(v), and ``log(dx / dv)`` at v."""
    if math.isinf(low) and math.isinf(high):
        return np.positive, np.positive, np.zeros_like
    if math.isinf(high):
        return lambda x: np.log(x - low), lambda v: low + np.exp(v), np.positive
    if math.isinf(low):
        return lambda x: -np.log(high - x), lambda v: high - np.exp(-v), np.negative

    def x_of(v: Floats) -> Floats:
        gap = (high - low) * scipy.special.expit(-abs(v))  # to the nearer end, to keep its digits
        return np.where(v < 0, low + gap, high - gap)

    return (
        lambda x: np.log(x - low) - np.log(high - x),
        x_of,
        lambda v: np.log(high - low) - np.logaddexp(0, v) - np.logaddexp(0, -v),
    )


def _outwards(log_density: _Curve, side: int) -> dict[float, float]:
    """Its values in growing steps from 0, and then in shrinking ones up to where it ends."""
    y = 0.0
    found = {y: log_density(np.zeros(1))[0]}
    step = side / 2
    factor = _GROWTH
    while abs(step) > _LEAST_STEP:
        (value,) = log_density(np.array([y + step]))
        peak = max(found.values())
        is_noise = found[y] < peak - _NOISY and value > found[y]
        if peak - 2 * _DEPTH < value < math.inf and not is_noise:
            y += step
            found[y] = value
            if value < peak - _DEPTH:
                break
        else:
            factor = 0.5
        step *= factor
    return found


def _through(y: Floats, values: list[float]) -> _Curve:
    """A spline that is held near its chords: it would ring where the values are noisy."""
    spline = scipy.interpolate.make_interp_spline(y, values, k=_DEGREE)
    return lambda at: np.minimum(spline(at), np.interp(at, y, values) + 1)


def _spline(log_density: _Curve) -> tuple[Floats, _Curve]:
    """For a smooth density: the nodes of a spline through its logarithm, and the spline."""
    values = _outwards(log_density, -1) | _outwards(log_density, 1)
    if len(values) <= _DEGREE or not math.isfinite(values[0.0]):
        raise FloatingPointError
    doubtful = np.lib.stride_tricks.sliding_window_view(sorted(values), 2)  # intervals
    while True:
        y = np.array(sorted(values))
        spline = _through(y, [values[k] for k in y])
        if not 0 < len(doubtful) <= _MOST_NODES - len(y):
            return y, spline
        left, right = doubtful.T
        middle = (left + right) / 2
        true = log_density(middle)
        guessed = spline(middle)
        mass = np.exp(np.fmax(true, guessed) - max(values.values())) * (right - left)
        is_known = np.isfinite(true)
        values.update(zip(middle[is_known], true[is_known], strict=True))
        is_off = is_known & (abs(true - guessed) * np.sqrt(mass) > _TOLERANCE)
        is_off = scipy.ndimage.binary_dilation(is_off) & is_known  # new nodes bend those beside
        doubtful = np.column_stack([left, middle, middle, right])[is_off].reshape(-1, 2)


def _panels(log_density: _Curve) -> Floats:
    """For a density with zeros, steps or far modes: the edges of panels on which it is smooth.

    There the polynomial through Gauss's nodes also meets the panel's ends, so no step can hide.
    """
    u, _ = scipy.special.roots_sh_legendre(_PANEL_NODES)
    to_ends = np.vander([0, 1], len(u)) @ np.linalg.inv(np.vander(u))
    edges, width = np.linspace(-_FAR, _FAR, _FIRST_PANELS + 1, retstep=True)
    starts = edges[:-1]
    while 0 < len(starts) <= _FIRST_PANELS:
        density = np.exp(log_density(np.add.outer(width * np.append(u, [0, 1]), starts)))
        misfit = abs(to_ends @ density[:-2] - density[-2:]).max(axis=0)
        starts = starts[misfit * width > _PANEL_TOLERANCE]
        width /= 2
        starts = np.append(starts, starts + width)
        edges = np.union1d(edges, starts)
    return edges


class Inverse:
    """The law of a density between two ends. ``bulk`` holds three points like its quartiles.

    ``mass`` is the density's integral, by which the caller can judge the table. It raises
    FloatingPointError if the density fails within the bulk. With ``is_rough`` it uses no spline,
    but some hundred times more values.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, log_density: _Curve, low: float, high: float, bulk: Floats, *, is_rough: bool = False
    ) -> None:
        v_of, x_of, log_slope = _unbounded(low, high)
        first, centre, last = v_of(bulk)
        width = last - first
        self._y_of_x: _Curve = lambda x: np.arcsinh((v_of(np.clip(x, low, high)) - centre) / width)
        self._x_of_y: _Curve = lambda y: x_of(centre + width * np.sinh(y))

        def log_density_of_y(y: Floats) -> Any:
            v = centre + width * np.sinh(y)
            x = x_of(v)
            is_inside = (low < x) & (x < high)
            values = np.full(y.shape, np.nan)
            if is_inside.any():
                values[is_inside] = log_density(x[is_inside])
            values += log_slope(v) + np.log(width * np.cosh(y))
            return np.where(np.isfinite(values), values, -np.inf)

        if is_rough:
            self._integrate(_panels(log_density_of_y), log_density_of_y)
        else:
            self._integrate(*_spline(log_density_of_y))

    def _integrate(self, nodes: Floats, log_density: _Curve) -> None:
        """Find the mass and the two splines, from the density of y."""
        edges = np.append(np.linspace(nodes[:-1], nodes[1:], _CELLS, False, axis=1), nodes[-1])
        u, weights = scipy.special.roots_sh_legendre(4)
        widths = np.diff(edges)
        cells = np.exp(log_density(edges[:-1, None] + np.outer(widths, u))) @ weights * widths
        self.mass = cells.sum()
        below = np.cumsum(cells)[:-1]
        above = np.cumsum(cells[::-1])[::-1][1:]
        y = edges[1:-1]
        logits = np.log(below / above)
        slopes = np.exp(log_density(y)) * (1 / below + 1 / above)
        is_rising = np.isfinite(logits * slopes) & (np.diff(logits, prepend=-np.inf) > 0)
        if is_rising.sum() < 2:
            raise FloatingPointError
        y, logits, slopes = np.compress(is_rising, [y, logits, slopes], axis=1)
        self._logit_of_y = scipy.interpolate.CubicHermiteSpline(y, logits, slopes)
        # With a tangent of over three secants the cubic may turn back (Fritsch and Carlson), as it
        # would where the density all but vanishes.
        secants = np.pad(np.diff(y) / np.diff(logits), 1, mode="edge")
        tangents = np.fmin(1 / slopes, 3 * np.minimum(secants[:-1], secants[1:]))
        self._y_of_logit = scipy.interpolate.CubicHermiteSpline(logits, y, tangents)

    @np.errstate(all="ignore")
    def _at_logit(self, logit: Floats) -> Floats:
        """Past the table, its last value; but the end of the support for a chance of 0."""
        y = self._y_of_logit(np.clip(logit, *self._y_of_logit.x[[0, -1]]))
        return np.asarray(self._x_of_y(np.where(np.isinf(logit), logit, y)))

    @np.errstate(all="ignore")
    def _logit_at(self, x: Floats) -> Floats:
        """Infinite past the table."""
        y = self._y_of_x(x)
        within = np.clip(y, *self._logit_of_y.x[[0, -1]])
        return np.where(within == y, self._logit_of_y(within), (y - within) * np.inf)

    def quantile(self, u: Floats) -> Floats:
        """The value that has this chance below it."""
        return self._at_logit(scipy.special.logit(u))

    def upper_quantile(self, u: Floats) -> Floats:
        """The value that has this chance above it."""
        return self._at_logit(-scipy.special.logit(u))

    def below(self, x: Floats) -> Floats:
        """The distribution function."""
        return scipy.special.expit(self._logit_at(x))

    def above(self, x: Floats) -> Floats:
        """Its complement."""
        return scipy.special.expit(-self._logit_at(x))
