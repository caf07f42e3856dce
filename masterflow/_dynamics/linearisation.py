"""A model linearised about a state, and the checks on whether that describes it."""

from collections.abc import Callable, Iterator

import numpy as np

from masterflow._averaging import Expectation, average, sobol_nodes
from masterflow._dynamics.history import has_history
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, pieces
from masterflow._problem import Diagnostic, Problem
from masterflow._sources.sources import Controlled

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
        self.first = self.second = self.field.average
        if not has_history(problem):  # then the noise comes from a `History`
            self.second = average(problem.summand, 2, near[None])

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
        first = self.field.rough.average
        is_differenced = self.problem.summand.is_opaque and not (first.is_split or first.sums)
        if is_differenced and first.choice.is_sampled:
            raise UnsupportedError(
                "The rule cannot be traced, and its average over the continuous data converges so "
                "slowly that it may not be smooth."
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
        if growth < 1 and ratio / (1 - growth) > _UNDERSTATED:
            yield Diagnostic(
                "variance_understated",
                f"At the gain {where} the variance can be {ratio / (1 - growth):.2g} times that of "
                "the lowest order. Lower the gain.",
            )

    def _feedback(self, mean: Floats, gains: Floats, lagged: Lagged | None) -> float:
        """The share of the variance that the scatter of dQ/ds about J feeds back into it.

        With ``A = gain * (dQ/ds - J)``, the variance is finite if the map from S to the stationary
        covariance that the noise ``E A S A'`` drives has spectral radius below 1.
        """
        needed = self.problem.increment_graph.needed.values()
        # Single samples have no slope; or theirs includes that of their chance.
        if self.first.is_split or any(isinstance(x, Controlled) for x in needed):
            return 0.0
        jacobian = self.jacobian(mean[None])[0]
        rates = gains[:, None] * jacobian
        step = np.eye(len(mean)) + rates
        if not np.isfinite(step).all() or abs(np.linalg.eigvals(step)).max() > 1 - 1e-9:
            return 0.0
        nodes, weights = self.second.choice.quadrature
        if len(weights) * jacobian.size > _MOST_SLOPES or self.second is self.first:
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
