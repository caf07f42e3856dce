"""A model linearised about a state, and the checks on whether that describes it."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy

from masterflow._averaging import Expectation, average, sobol_nodes
from masterflow._dynamics.history import has_history
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, pieces
from masterflow._problem import Diagnostic, Problem
from masterflow._sources import Controlled

MARGINAL = 1e-9  # an eigenvalue of a step within this of the unit circle is on it; by trial
_MOST_SLOPES = 2**24  # numbers held at once: 128 MiB
_SLOPES_AT_ONCE = 2**20  # numbers computed at once

# These were found by trial.
_UNDERSTATED = 1.5  # a variance that is low by this factor gets a warning
_SAMPLES = 16, 2**12  # the fewest and the most data at which slopes are sampled
_FLAT = 1e-9  # a slope, over the largest
_POWER_STEPS = 30
_POWER_TOLERANCE = 1e-3

_NO_STATE = np.zeros((1, 0))  # the start is a function of the sources alone

Lagged = Callable[[Floats], Floats]


def _start_average(problem: Problem) -> Expectation:
    return average(problem.start, 2, _NO_STATE)


def start_moments(problem: Problem) -> tuple[Floats, Floats]:
    """The mean and covariance of the start."""
    start = _start_average(problem)
    return start.mean(_NO_STATE)[0], start.covariance(_NO_STATE)[0]


class Linearisation:
    """The drift, its Jacobian J and the covariance D of Q. Points are (point, component)."""

    def __init__(self, problem: Problem, near: Floats) -> None:
        self.problem = problem
        self.field = MeanField(problem, near, derivatives=1)
        self.first = self.second = self.field.average  # for the first and second moments of Q
        if not has_history(problem):  # then the noise comes from a `History`
            self.second = average(problem.summand, 2, near[None])

    def refine(self, points: Floats) -> bool:
        """Fit the quadratures to these points; returns whether one changed."""
        return any([self.field.refine(points), self.second.refine(points)])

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
        first = self.field.rough.average
        is_differenced = self.problem.summand.is_opaque and not (first.is_split or first.sums)
        if is_differenced and first.choice.is_sampled:
            raise UnsupportedError(
                "The rule has no known slope, since it cannot be traced or takes svd, eigh or qr. "
                "Its average over the data converges so slowly that it may not be smooth."
            )
        return first.jacobian(points)

    def diffusion(self, points: Floats, *, diagonal: bool = False) -> Floats:
        """D at each point."""
        second = self.second.rougher() if self.problem.tolerance else self.second
        return second.covariance(points, diagonal=diagonal) / self.problem.batch

    def check_mean_square(
        self,
        mean: Floats,
        gains: Floats,
        where: str,
        ratio: float = 0.0,
        lagged: Lagged | None = None,
    ) -> Iterator[Diagnostic]:
        """Whether the variance is infinite, or far above the Gaussian's.

        ``ratio`` is the factor by which it is already known to be too small; 0 for no such check.
        ``lagged`` is the noise that a covariance drives through the memory of the data.
        """
        growth = self._feedback(mean, gains, lagged)
        if growth >= 1:
            yield Diagnostic(
                "mean_square_unstable",
                f"At the gain {where} the linearised rule is unstable in mean square, so the true "
                "variance may be infinite. Lower the gain.",
            )
        elif ratio / (1 - growth) > _UNDERSTATED:
            yield Diagnostic(
                "variance_understated",
                f"At the gain {where} the variance can be {ratio / (1 - growth):.2g} times that of "
                "the lowest order. Lower the gain.",
            )

    def _feedback(self, mean: Floats, gains: Floats, lagged: Lagged | None) -> float:
        """The share of the variance that the scatter of dQ/ds about J feeds back into it.

        With ``A = gain * (dQ/ds - J)``, the variance is finite if the map from S to the stationary
        covariance that the noise ``E A S A'`` drives has spectral radius below 1. The power
        method finds that radius.
        """
        needed = self.problem.increment_graph.needed.values()
        # Single samples have no slope; or theirs includes that of their chance.
        if self.first.is_split or any(isinstance(x, Controlled) for x in needed):
            return 0.0
        jacobian = self.jacobian(mean[None])[0]
        rates = gains[:, None] * jacobian
        if not np.isfinite(rates).all() or abs(1 + np.linalg.eigvals(rates)).max() > 1 - MARGINAL:
            return 0.0
        slopes, weights = self._sampled_slopes(mean)
        scatter = gains[:, None] * (slopes - jacobian)
        weighted = scatter * (weights / self.problem.batch)[:, None, None]
        covariance = np.eye(len(mean))
        growth = 0.0
        for _ in range(_POWER_STEPS):
            noise = np.tensordot(weighted @ covariance, scatter, axes=([0, 2], [0, 2]))
            if lagged:
                noise += lagged(covariance)
            covariance = discrete_covariance(rates, noise)
            previous = growth
            growth = abs(covariance).max()
            if not growth > 0 or abs(growth - previous) < _POWER_TOLERANCE * max(growth, 1.0):
                break
            covariance /= growth
        return growth

    def shakes_flat_direction(self, point: Floats) -> bool:
        """Whether single steps depend on a direction on which their mean does not."""
        null = scipy.linalg.null_space(np.nan_to_num(self.jacobian(point[None])[0]), _FLAT)
        if not null.size:
            return False
        slopes = self._sampled_slopes(point)[0]
        return bool(abs(slopes @ null).max() > 1e3 * _FLAT * abs(slopes).max())

    def _sampled_slopes(self, point: Floats) -> tuple[Floats, Floats]:
        """dQ/ds as (sample, output, input), and the weights of the samples."""
        d = len(point)
        nodes, weights = self.second.choice.quadrature
        room = _MOST_SLOPES // d**2
        if len(weights) > room or self.second is self.first:
            count = np.clip(2 ** room.bit_length() // 2, *_SAMPLES)
            nodes, weights = sobol_nodes(self.problem.summand, int(count))
        slopes = np.empty((len(weights), d, d))
        for piece in pieces(len(weights), _SLOPES_AT_ONCE // d**2):
            own = self.first.slopes(point[None], nodes[:, piece])[:, :, 0]
            slopes[piece] = np.moveaxis(own, -1, 0)
        return slopes, weights
