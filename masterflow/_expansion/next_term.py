"""The first correction to a Gaussian about the mean path, as an estimate of its error.

The Gaussian follows the linearised rule. One true step from it would move its mean and covariance
a little further: that is the *defect*. Defects pile up and relax as any small disturbance does.
They are found from a few probes, at a few steps, so the cost hardly grows with the model.
"""

import functools

import attrs
import numpy as np

from masterflow._averaging import few_nodes, state_degree, weighted_samples
from masterflow._cost import in_numpy, spend
from masterflow._dynamics.history import History
from masterflow._dynamics.mean_field import MeanField
from masterflow._expansion.observables import observables
from masterflow._expression.switches import continued
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Request
from masterflow._sources.sources import Gaussian

MARGIN = 1.5  # on the leading term, for the roughness of its probes and the terms beyond
_MARGIN_OF_MEANS = 1.2  # their terms beyond are counted separately
_PROBES, _OBSERVED_PROBES, _UNTRACED_PROBES = 32, 1024, 128
_RECORDED = 2**13  # numbers that a `History` evaluates at a probe
_NEAR = 0.1  # the share of a probe's distance at which the linear part is read
_WORK = 2e8  # operations on single samples, for all the probes along a path
_FEWEST_CHECKED, _MOST_CHECKED = 6, 36
_TINY = 1e-300


@attrs.frozen(eq=False)
class Defect:
    """What one step does near a Gaussian. All is in units of a step, with the gain in it."""

    rates: Floats  # the Jacobian
    drift: Floats
    noise: Floats  # the covariance
    shift: Floats  # what the Gaussian misses of the change of the mean,
    spread: Floats  # and of that of the covariance
    skewness: Floats  # that builds up, for each component
    kurtosis: Floats
    curvature: float  # the nonlinear part of the drift, over the linear one


@functools.lru_cache(maxsize=8)
def _normal_points(dimension: int, count: int) -> Floats:
    """As (point, component), with unit variances; the second half mirrors the first."""
    z = quadratures.sobol([Gaussian().quantile] * dimension, count, seed=0).nodes
    if 4 * dimension <= count:
        z = np.linalg.solve(np.linalg.cholesky(z @ z.T / count), z)
    return np.asarray((z / z.std(axis=1, keepdims=True)).T)


def square_root(covariance: Floats) -> Floats:
    """R with ``R R' = covariance``, which moves smoothly with it."""
    covariance = np.nan_to_num(covariance, posinf=0, neginf=0)
    width = np.sqrt(abs(covariance.diagonal()))
    unit = np.where(width > 0, width, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    return np.asarray(width[:, None] * root)


def offsets(covariance: Floats, count: int = _PROBES) -> Floats:
    """Points of a centred Gaussian."""
    return np.asarray(_normal_points(len(covariance), count) @ square_root(covariance).T)


def _largest_ratio(top: Floats, bottom: Floats) -> float:
    """Among the components that have a width at this order."""
    return float(np.max(top / (bottom + _TINY), where=top < 10 * bottom, initial=0.0))


class Probes:
    """Finds the defects of one model."""

    def __init__(self, field: MeanField, *, with_history: bool = False) -> None:
        self.field, self.problem, function = field, field.problem, field.problem.summand
        self.history = History(self.problem.recorded_graph, _RECORDED) if with_history else None
        self._samples = self.history.samples if self.history else weighted_samples(function, 4)
        self.is_affine = state_degree(function) <= 1
        operations = len(function.program.instructions) + 1000 * len(function.program.calls)
        samples = self._samples(np.zeros((1, self.problem.size)))[1].size
        samples += field.average.size * field.average.is_split
        work = 2 * _PROBES * samples * operations + 10 * self.problem.size**3
        # A History's noise may fall by decades along the path, which few steps would not follow.
        fewest = _MOST_CHECKED // 2 if with_history else _FEWEST_CHECKED
        self.affordable = int(np.clip(_WORK / work, fewest, _MOST_CHECKED))

    def checkpoints(self, steps: Integers, share: int = 1) -> Integers:
        """As many as it can afford, or a share of them; and some around each turn of a gain."""
        turns = self.problem.turns(int(steps[-1]))[1:-1][:_MOST_CHECKED]
        near = np.add.outer(turns, [-2, -1, 0, 1, 4, 16]).clip(0, steps[-1])
        return np.union1d(checkpoints(steps, self.affordable // share), near)

    def moments(self, points: Floats, gains: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """At each point, the mean and covariance of a step; its third and fourth cumulants."""
        q, weights = self._samples(points)
        spend(in_numpy(150, 0) + in_numpy(8, q.size))
        mean = np.vecdot(q, weights[:, None])
        q, batch = gains[:, None] * (q - mean[..., None]), self.problem.batch
        weighted = q * weights[:, None]
        covariance, squares = weighted @ q.mT, q * q
        third = np.vecdot(weighted, squares)
        fourth = np.vecdot(weighted * q, squares) - 3 * covariance.diagonal(0, 1, 2) ** 2
        if self.field.average.is_split:  # a few samples of a jump do not show its small changes
            mean = self.field.rough.average.mean(points)
        return gains * mean, covariance / batch, third / batch**2, fourth / batch**3

    def defect(self, mean: Floats, covariance: Floats, gains: Floats) -> Defect:
        """At one Gaussian."""
        v = offsets(covariance)
        v[:, len(mean) - len(self.problem.carried) :] = 0  # a gain varies by rounding alone
        points = self.field.clip(mean + np.vstack([0 * mean, v, _NEAR * v]))
        drifts, noises, thirds, fourths = self.moments(points[: 1 + len(v)], gains)
        near = self.moments(points[1 + len(v) :], gains)[0]
        linear = (near - np.roll(near, len(v) // 2, axis=0)) / (2 * _NEAR)
        rest = (drifts[1:] - drifts[0] - linear) * (not self.is_affine)
        shift, rest = rest.mean(axis=0), rest - rest.mean(axis=0)
        pull = rest.T @ (v + linear + rest / 2) / len(v)
        spread = pull + pull.T + (noises[1:] - noises[0]).mean(axis=0)

        # A cumulant of degree n relaxes n / 2 times as fast as the noise renews the variance.
        variance, local = covariance.diagonal() + _TINY, noises[1:].diagonal(0, 1, 2)
        renewal = np.maximum(local.mean(axis=0), 2 * abs((v * linear).mean(axis=0))) + _TINY
        third = 3 * (v**2 - variance) * rest + 3 * v * local + thirds[1:]
        fourth = 6 * (v**2 - variance) * local + 4 * v * thirds[1:] + fourths[1:]
        fourth += 4 * v * (v**2 - 3 * variance) * rest
        has_width = variance > 1e-20 * (mean**2 + _TINY / 1e-30)
        rates = gains[:, None] * self.field.slope_beside(mean)
        if self.history and np.isfinite(rates).all():
            count = min(
                4 << (len(mean) - 1).bit_length(), _PROBES
            )  # enough to match the covariance
            lagged = self.history.defect(mean, offsets(covariance, count), gains, rates)
            shift, spread = shift + lagged[0], spread + lagged[1]
        shift = shift + gains * self.field.bias(mean)
        return Defect(
            rates=rates,
            drift=drifts[0],
            noise=noises[0],
            shift=shift,
            spread=spread,
            skewness=has_width * abs(third.mean(axis=0)) / (1.5 * renewal) / np.sqrt(variance),
            kurtosis=has_width * abs(fourth.mean(axis=0)) / (2 * renewal) / variance,
            curvature=_largest_ratio(rest.std(axis=0), linear.std(axis=0)),
        )

    def crosses_corner(self, mean: Floats, covariance: Floats) -> bool:
        """Whether the mean of Q bends within the Gaussian, which no higher order would see."""
        function = self.problem.summand
        if not (piece := continued(function.program, mean.tolist(), function.continuous)):
            return False
        points, nodes = mean + 1.5 * offsets(covariance), few_nodes(function, 1).nodes
        smooth = attrs.evolve(function, program=piece).values(points, nodes)
        return not np.allclose(function.values(points, nodes), smooth, 1e-9, 0)


@attrs.frozen(eq=False)
class Correction:
    """What the next order adds to one Gaussian."""

    mean: Floats
    covariance: Floats
    shift: Floats
    spread: Floats
    defect: Defect

    def widened(self, mean: Floats, variance: Floats) -> "Correction":
        """With further errors of the means and the variances."""
        own, shares = (
            self.spread.diagonal(),
            np.sqrt(np.minimum(variance / (self._variance + _TINY), 1)),
        )
        spread = (
            self.spread + np.copysign(1, own.sum()) * np.outer(shares, shares) * self.covariance
        )
        np.fill_diagonal(spread, own + np.copysign(variance, own))
        return attrs.evolve(self, shift=self.shift + np.copysign(mean, self.shift), spread=spread)

    @functools.cached_property
    def _variance(self) -> Floats:
        return np.asarray(abs(self.covariance.diagonal()))

    @functools.cached_property
    def _bias(self) -> Floats:
        width = np.sqrt(self._variance + abs(self.spread.diagonal()))
        return np.asarray(abs(self.shift) / (width + abs(self.shift) + _TINY))

    @functools.cached_property
    def parameter(self) -> float:
        """The factor by which the terms fall with each power of the gain."""
        bias = _largest_ratio(abs(self.shift), np.sqrt(self._variance))
        return min(max(_largest_ratio(abs(self.spread.diagonal()), self._variance), bias**2), 1.0)

    def of_state(self) -> tuple[Floats, Floats]:
        """The uncertainties of the Gaussian's means and variances."""
        small, skewness = self.parameter, np.minimum(self.defect.skewness, 3) + 2 * self._bias
        # A wider law drives more noise, and so on: a geometric series.
        feedback = 1 / (1 - min(_largest_ratio(self.spread.diagonal(), self._variance), 0.8))
        beyond = min(self.defect.curvature, 1) * (small + skewness**2 / 4) * np.sqrt(self._variance)
        # The bias moves the law to other rates, and the skewness feeds the variance.
        share = self._bias * (2 * self._bias + skewness) + small**2
        variance = MARGIN * feedback * abs(self.spread.diagonal()) + share * self._variance
        return _MARGIN_OF_MEANS * feedback * abs(self.shift) + beyond, variance

    def of_observables(self, request: Request) -> tuple[Floats, Floats]:
        """As (statistic, component): from the errors of the moments; and from the shape."""
        base = observed(request, self.mean, self.covariance)
        mean, variance = self.of_state()
        sign = np.where(self.shift < 0, -1, 1)
        stretch = variance.sum() / (abs(self.spread.diagonal()).sum() + _TINY)
        moved = observed(request, self.mean + sign * mean, self.covariance)
        wider = observed(request, self.mean, self.covariance + self.spread)
        moments = abs(moved - base) + abs(wider - base) * min(stretch, 10)
        # A skewness moves a nonlinear function about as a shift of the mean does.
        lean = np.minimum(self.defect.skewness, 3) * np.sqrt(self._variance) / 2
        shape = abs(observed(request, self.mean + lean, self.covariance) - base)
        kurtosis = min(self.defect.kurtosis.max(), 1e3) + self.parameter / 2
        shape += kurtosis * np.array([np.sqrt(base[1]) / 12, base[1] / 2])
        for observable in observables(request):
            shape[0, observable.here] *= observable.degree > 2
            shape[1, observable.here] *= observable.degree > 1
        return moments, shape


def observed_values(request: Request, mean: Floats, covariance: Floats) -> Floats:
    """Each quantity at some points of a Gaussian, as (component, point)."""
    count = _UNTRACED_PROBES if request.observables.calls else _OBSERVED_PROBES
    return request.measure((mean + offsets(covariance, count)).T)


def observed(request: Request, mean: Floats, covariance: Floats) -> Floats:
    """Roughly, the mean and variance of each quantity under a Gaussian."""
    values = observed_values(request, mean, covariance)
    is_finite = np.isfinite(values)
    is_finite |= ~is_finite.any(axis=1, keepdims=True)  # then the moments are NaN
    return np.array([values.mean(axis=1, where=is_finite), values.var(axis=1, where=is_finite)])
