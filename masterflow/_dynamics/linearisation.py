"""A model linearised about a state, and the checks on whether that describes it."""

import functools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from masterflow._averaging import Expectation, average, few_nodes, sobol_nodes
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._expression.switches import continued
from masterflow._model.sources import Gaussian
from masterflow._numerics.arrays import Floats, pieces
from masterflow._numerics.cubature import gaussian, quadratures
from masterflow._problem import Diagnostic, Problem

_PROBES = 32  # points of the Gaussian at which the linearisation is tried
_MOST_SLOPES = 2**24  # numbers held at once
_UNDERSTATED = 1.5  # a variance that is low by this factor gets a warning
Lagged = Callable[[Floats], Floats]


def _start_average(problem: Problem) -> Expectation:
    return average(problem.start, 2, np.zeros((1, 0)))


def start_moments(problem: Problem) -> tuple[Floats, Floats]:
    """The mean and covariance of the start."""
    start, nothing = _start_average(problem), np.zeros((1, 0))
    return start.mean(nothing)[0], start.covariance(nothing)[0]


class Linearisation:
    """The drift, its Jacobian J and the covariance D of Q. Points are (point, component)."""

    def __init__(self, problem: Problem, near: Floats) -> None:
        self.problem, self.field = problem, MeanField(problem, near, derivatives=1)
        self.first, self.second = self.field.average, average(problem.summand, 2, near[None])

    def refine(self, points: Floats) -> bool:
        """Fit the integration rules to these points; returns whether one changed."""
        return any([self.first.refine(points), self.second.refine(points)])

    @property
    def error(self) -> float:
        """The estimated relative error of the averages."""
        return max(self.first.error, self.second.error)

    def check_averages(self) -> Iterator[Diagnostic]:
        """Whether those over the data, and over a random start, have converged."""
        yield from self.second.check("Q and its square over the data")
        yield from _start_average(self.problem).check("the start")

    def jacobian(self, points: Floats) -> Floats:
        """J at each point."""
        is_differenced = self.problem.summand.is_opaque and not self.first.is_split
        if is_differenced and self.first.choice.is_sampled:
            raise UnsupportedError(
                "The rule cannot be traced, and its average over the continuous data converges so "
                "slowly that it may not be smooth.",
                "Use MonteCarlo.",
            )
        return self.first.jacobian(points)

    def diffusion(self, points: Floats, *, diagonal: bool = False) -> Floats:
        """D at each point."""
        return self.second.covariance(points, diagonal=diagonal) / self.problem.batch

    def misfit(
        self,
        mean: Floats,
        covariance: Floats,
        gains: Floats,
        elapsed: Floats,
        *,
        alike: bool = False,
    ) -> float:
        """How far the drift and the noise stray from their linearisation across the Gaussian.

        Each is compared with what is kept: the restoring force or the noise at the mean, plus what
        would build the present width in the ``elapsed`` summed gain. Above 1, what is dropped is
        half of the force, or more than all of the noise; or a twentieth of the force if it comes
        from a corner, which no higher order would see. A component that has no width at this order
        is judged by the widest, and with ``alike`` all are.
        """
        offsets = _normal_points(len(mean)).T @ gaussian.factor(covariance).T
        points, width = np.vstack([mean, mean + offsets]), np.sqrt(abs(covariance.diagonal()))
        is_flat = (width < 1e-6 * width.max()) & (not any(self.problem.fast))
        lent = np.where(alike | is_flat, width.max(), 0.0)
        drift, noise = self.first.mean(points), self.diffusion(points, diagonal=True)
        jacobian = self.field.slope_beside(mean)
        force, width = offsets @ jacobian.T, np.maximum(width, lent)
        with np.errstate(all="ignore"):
            rounding = 1e-10 * (abs(drift[0]) + np.sqrt(abs(noise[0])) + abs(mean) / elapsed)
            rounding += 1e-10 * abs(jacobian) @ abs(mean) + abs(jacobian.diagonal()) * lent + 1e-150
            restoring = _rms(force) + width / elapsed + rounding
            stray = 2 * _rms(drift[1:] - drift[0] - force) / restoring
            stray = np.maximum(stray, np.minimum(20 * self._past_corners(points) / restoring, 2))
            kept = noise[0] + width**2 / (gains * elapsed) + rounding**2
            ratios = np.array([stray, abs(noise[1:].mean(axis=0) - noise[0]) / (1.5 * kept)])
        is_moving = (gains > 0) & (elapsed > 0)
        return float(np.nan_to_num(ratios[:, is_moving], nan=np.inf).max(initial=0))

    def _past_corners(self, points: Floats) -> Floats:
        """How far the drift at the points is from that of the smooth piece about the first."""
        function = self.problem.summand
        if not (piece := continued(function.program, points[0].tolist(), function.continuous)):
            return np.zeros(self.problem.size)
        nodes, weights = few_nodes(function, 1)
        smooth = attrs.evolve(function, program=piece).values(points, nodes)
        return _rms(((function.values(points, nodes) - smooth) @ weights).T)

    def check_mean_square(
        self,
        mean: Floats,
        gains: Floats,
        where: str,
        ratio: float = 1.0,
        lagged: Lagged | None = None,
    ) -> Iterator[Diagnostic]:
        """Whether the variance is infinite, or far above the Gaussian's.

        ``ratio`` is the factor by which it is already known to be too small; 0 for a longer series.
        ``lagged`` is the noise that a covariance drives through the memory of the data.
        """
        growth = self._feedback(mean, gains, lagged)
        if growth >= 1:
            yield Diagnostic(
                "mean_square_unstable",
                f"At the gain {where} the linearised rule is unstable in mean square, so the true "
                "variance may be infinite. Lower the gain, or use MonteCarlo.",
            )
        if growth < 1 and ratio / (1 - growth) > _UNDERSTATED:
            yield Diagnostic(
                "variance_understated",
                f"At the gain {where} the variance can be {ratio / (1 - growth):.2g} times that of "
                "the lowest order. Raise the order, lower the gain, or use MonteCarlo.",
            )

    def _feedback(self, mean: Floats, gains: Floats, lagged: Lagged | None) -> float:
        """The share of the variance that the scatter of dQ/ds about J feeds back into it.

        With ``A = gain * (dQ/ds - J)``, the variance is finite if the map from S to the stationary
        covariance that the noise ``E A S A'`` drives has spectral radius below 1.
        """
        if self.first.is_split:  # `misfit` watches how the noise grows across the law
            return 0.0
        jacobian = self.jacobian(mean[None])[0]
        rates = gains[:, None] * jacobian
        step = np.eye(len(mean)) + rates
        if not np.isfinite(step).all() or abs(np.linalg.eigvals(step)).max() > 1 - 1e-9:
            return 0.0
        nodes, weights = self.second.choice.quadrature
        if len(weights) * jacobian.size > _MOST_SLOPES:
            count = 2 ** max((_MOST_SLOPES // jacobian.size).bit_length() - 1, 4)
            nodes, weights = sobol_nodes(self.problem.summand, min(count, 2**12))
        slopes = np.empty((len(weights), *jacobian.shape))
        for piece in pieces(len(weights), 2**20 // jacobian.size):
            own = self.first.slopes(mean[None], nodes[:, piece])[:, :, 0]
            slopes[piece] = np.moveaxis(own, -1, 0)
        scatter = gains[:, None] * (slopes - jacobian)
        weighted = scatter * (weights / self.problem.batch)[:, None, None]
        covariance, growth = np.eye(len(mean)), 0.0
        for _ in range(30):
            noise = np.tensordot(weighted @ covariance, scatter, axes=([0, 2], [0, 2]))
            noise += lagged(covariance) if lagged else 0.0
            covariance = discrete_covariance(rates, noise)
            previous, growth = growth, abs(covariance).max()
            if not growth > 0 or abs(growth - previous) < 1e-3 * max(growth, 1.0):
                break
            covariance /= growth
        return growth


def poor_linearisation(where: str) -> Diagnostic:
    """The Gaussian rests on a linearisation that does not hold."""
    return Diagnostic(
        "nonlinear",
        f"The law {where} is so wide that the drift or the noise changes much across it, so "
        "the expansion is not to be trusted. Lower the gain, or use MonteCarlo.",
    )


def _rms(samples: Floats) -> Floats:
    return np.asarray(np.sqrt(np.mean(samples**2, axis=0)))


@functools.lru_cache(maxsize=8)
def _normal_points(dimension: int) -> Floats:
    return quadratures.sobol([Gaussian().quantile] * dimension, _PROBES, seed=0).nodes
