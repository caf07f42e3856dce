"""The first correction to a Gaussian about the mean path, as an estimate of its error.

`PerturbativeOU`, `KramersMoyal` and `FluidLimit` all make that estimate in the same three steps.

1. The Gaussian (m, S) follows the linearised rule. One true step from it would change its mean by a
   further b, and its covariance by a further B. That is the *defect*, which `Probes` measures.
2. Defects add up and relax as any small disturbance does. With ``M = I + gain * J``, the shift of
   the mean obeys ``dm <- M dm + b``, and the extra spread ``dS <- M dS M' + B``: see `accumulated`.
3. A figure F, such as the mean of an observable, is then off by about
   ``|F(m + dm, S) - F(m, S)| + |F(m, S + dS) - F(m, S)|``: see `response`.

The first two are what numerical analysis calls defect correction. A Gaussian is often given here by
its mean and a *root* R, with ``R R' = S``.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._numerics.doubling import propagated_moments
from masterflow._problem import Request
from masterflow._sources import Gaussian

TINY = 1e-300  # keeps 0 / 0 from being NaN

# The margins and caps were found by trial.
MARGIN = 1.5  # on the leading term, for the roughness of its probes and the terms beyond
_MARGIN_OF_MEANS = 1.2  # their terms beyond are counted separately
_MOST_FEEDBACK = 0.8  # the ratio of a geometric series
_MOST_SKEWNESS = 3
_MOST_RATIO = 10  # of a correction to what it corrects; past it, that has no size at this order
MOST_KURTOSIS = 1e3

# Points of a Gaussian at which observables are evaluated; fewer where each is a Python call.
_POINTS = 1024
_UNTRACED_POINTS = 128
_RARE_KURTOSIS = 100  # that of an event with the chance 1%
_TAIL_WIDTHS = np.array([2.0, 4.0, 16.0])  # of Gaussians that stand for a heavier tail; by trial


@functools.lru_cache(maxsize=8)
def normal_points(dimension: int, count: int) -> Floats:
    """Sobol points as (component, point), with unit variances.

    The second half mirrors the first. If there are enough, their correlations are exactly 0.
    """
    z = quadratures.sobol([Gaussian().quantile] * dimension, count, seed=0).nodes
    if 4 * dimension <= count:
        z = np.linalg.solve(np.linalg.cholesky(z @ z.T / count), z)
    return np.asarray(z / z.std(axis=1, keepdims=True))


def offsets(covariance: Floats, count: int) -> Floats:
    """Points of a centred Gaussian, as (point, component)."""
    return (square_root(covariance) @ normal_points(len(covariance), count)).T


def largest_ratio(top: Floats, bottom: Floats) -> float:
    """Among the components that have a width at this order."""
    return float(np.max(top / (bottom + TINY), where=top < _MOST_RATIO * bottom, initial=0.0))


def observed_values(request: Request, mean: Floats, root: Floats) -> Floats:
    """Each quantity at some points of a Gaussian, as (component, point)."""
    count = _UNTRACED_POINTS if request.observables.calls else _POINTS
    return request.measure(mean[:, None] + root @ normal_points(len(mean), count))


def observed(request: Request, mean: Floats, root: Floats) -> Floats:
    """Roughly, the mean and the variance of each quantity under a Gaussian."""
    values = observed_values(request, mean, root)
    is_finite = np.isfinite(values)
    is_finite |= ~is_finite.any(axis=1, keepdims=True)  # then the moments are NaN
    return np.array([values.mean(axis=1, where=is_finite), values.var(axis=1, where=is_finite)])


def response(
    figures: Callable[[Floats, Floats], Floats],
    mean: Floats,
    root: Floats,
    shifts: Iterable[Floats],
    other_root: Floats,
    weight: float = 1.0,
) -> Floats:
    """How far figures F move with the Gaussian that they are a function of.

    That is the largest ``|F(m + shift, R) - F(m, R)|``, plus ``weight * |F(m, R') - F(m, R)|``.
    """
    base = figures(mean, root)
    moved = np.max([abs(figures(mean + shift, root) - base) for shift in shifts], axis=0)
    return np.asarray(moved + weight * abs(figures(mean, other_root) - base))


def in_the_tails(request: Request, mean: Floats, root: Floats) -> Floats:
    """How a heavier tail than the Gaussian's would move each quantity, as (3, component).

    The chance of a large weight, say, is decided where the Gaussian is worst and no probe reaches.
    The three numbers are how nearly the quantity is such a rare event, from 0 to 1; the size of
    that event; and the shift of its mean for each unit of kurtosis. A share q of a Gaussian that is
    r times as wide adds the kurtosis ``3 q (r**2 - 1)**2``.
    """
    usual = observed_values(request, mean, root)
    centre = np.median(usual, axis=1, keepdims=True)
    squares = (usual - centre) ** 2
    kurtosis = np.mean(squares**2, axis=1) / np.mean(squares, axis=1) ** 2
    rarity = np.fmin(kurtosis / _RARE_KURTOSIS, 1) ** 2  # 1 for a quantity that never moves

    wider = [observed_values(request, mean, r * root) for r in _TAIL_WIDTHS]
    moves = np.nan_to_num(abs(wider - centre), posinf=0)
    moves[-1] *= ~moves[-2].any(axis=-1, keepdims=True)  # the widest only finds what no other does
    shifts = moves.mean(axis=-1) / (3 * (_TAIL_WIDTHS[:, None] ** 2 - 1) ** 2)
    first = moves[moves.any(axis=-1).argmax(axis=0), np.arange(len(centre))]
    size = np.nan_to_num(np.vecdot(first, first) / first.sum(axis=1))
    return np.array([rarity, size, shifts.max(axis=0)])


@attrs.frozen(eq=False, kw_only=True)
class Correction:
    """What the next order adds to one Gaussian: in one step (a defect), or in all steps so far."""

    mean: Floats
    covariance: Floats
    root: Floats
    shift: Floats  # what it adds to the mean,
    spread: Floats  # and to the covariance
    skewness: Floats  # that builds up in each component
    kurtosis: float  # the largest excess that builds up
    curvature: float  # the nonlinear part of the drift, over the linear one
    # Of one step, with the gain in them:
    rates: Floats  # the Jacobian
    drift: Floats
    noise: Floats  # the covariance, with the defect's

    @property
    def variance(self) -> Floats:
        """The Gaussian's."""
        return abs(self.covariance.diagonal())

    def widened(self, mean: Floats, variance: Floats) -> "Correction":
        """With further errors of the means and the variances, signed so that nothing cancels."""
        own = self.spread.diagonal()
        shares = np.sqrt(np.minimum(variance / (self.variance + TINY), 1))
        more = np.copysign(1, own.sum()) * np.outer(shares, shares) * self.covariance
        spread = self.spread + more
        np.fill_diagonal(spread, own + np.copysign(variance, own))
        return attrs.evolve(self, shift=self.shift + np.copysign(mean, self.shift), spread=spread)

    @property
    def parameter(self) -> float:
        """The factor by which terms fall with each power of the gain: ``max(|dS|, dm**2) / S``."""
        bias = largest_ratio(abs(self.shift), np.sqrt(self.variance))
        return min(max(largest_ratio(abs(self.spread.diagonal()), self.variance), bias**2), 1.0)

    def of_state(self) -> tuple[Floats, Floats]:
        """The uncertainties of the Gaussian's means and variances.

        Each is the correction with a margin, plus products of small numbers for the terms beyond.
        """
        shift = abs(self.shift)
        spread = abs(self.spread.diagonal())
        small = self.parameter
        bias = shift / (np.sqrt(self.variance + spread) + shift + TINY)
        skewness = np.minimum(self.skewness, _MOST_SKEWNESS) + 2 * bias
        # A wider law drives more noise, and so on: a geometric series.
        kept = 1 - min(largest_ratio(self.spread.diagonal(), self.variance), _MOST_FEEDBACK)
        # A curved drift turns the errors of the width and the shape into a further shift.
        of_width = min(self.curvature, 1) * (small + skewness**2 / 4)
        # The bias moves the law to other rates, and the skewness feeds the variance.
        of_variance = bias * (2 * bias + skewness) + small**2
        return (
            _MARGIN_OF_MEANS * shift / kept + of_width * np.sqrt(self.variance),
            MARGIN * spread / kept + of_variance * self.variance,
        )

    def of_observables(self, request: Request) -> tuple[Floats, Floats]:
        """Their errors as (statistic, component): from those of the moments; and from the shape."""
        figures = functools.partial(observed, request)
        mean, variance = self.of_state()
        shift = np.copysign(mean, self.shift)
        margin = min(variance.sum() / (abs(self.spread.diagonal()).sum() + TINY), _MOST_RATIO)
        wider = square_root(self.covariance + self.spread)
        moments = response(figures, self.mean, self.root, [shift], wider, margin)

        # A skewness moves a nonlinear function about as a shift of the mean does.
        base = figures(self.mean, self.root)
        lean = np.minimum(self.skewness, _MOST_SKEWNESS) * np.sqrt(self.variance) / 2
        shape = abs(figures(self.mean + lean, self.root) - base)
        kurtosis = min(self.kurtosis, MOST_KURTOSIS) + self.parameter / 2
        return moments, shape + kurtosis * np.array([np.sqrt(base[1]) / 12, base[1] / 2])


def accumulated(steps: Integers, defects: Sequence[Correction]) -> list[Correction]:
    """The corrections at some steps, from the defects at those steps. The first is 0."""
    drives = zip(*((x.rates, x.shift, x.spread) for x in defects), strict=True)
    sums = propagated_moments(steps, *map(np.array, drives))
    return [
        attrs.evolve(defect, shift=shift, spread=spread)
        for defect, shift, spread in zip(defects, *sums, strict=True)
    ]
