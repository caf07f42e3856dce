"""Green and Kubo's sums over all lags of Markov data: the diffusion, and a bias.

Each sum over the future is a solution of Poisson's equation for the chain, which may be large and
sparse. `History` finds the like for a gain that is not small, and for other dependent data.
"""

from collections.abc import Iterator

import numpy as np

from masterflow._averaging import Driver, JumpMoments, average
from masterflow._dynamics.linearisation import Lagged, Linearisation
from masterflow._dynamics.lyapunov import continuous_covariance
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._problem import Diagnostic
from masterflow._problem.law import ROUNDING

# Both were found by trial.
_NOTABLE = 0.25  # the relative change of a variance if the chain's memory is cut to the state's
_SAMPLED = 8  # transitions at which the quadrature is chosen


class GreenKubo:
    """A model with Markov data, at one state."""

    def __init__(self, model: Linearisation, point: Floats) -> None:
        self._model = model
        self._points = point[None]
        driver = Driver.of(model.problem.summand)
        self._chain = driver.chain
        self._pairs = driver.paired(self._points)
        self._given = average(driver.function, 1, driver.paired(self._points, _SAMPLED), [1])
        self._drifts = self._given.mean(self._pairs)  # for each transition
        self._weighted = self._drifts * self._chain.probabilities[:, None]

    def _later(self, values: Floats, forgetting: float = 0.0) -> Floats:
        """`Transitions.later`, for values as (transition, ...)."""
        return self._chain.lags().later(values.T, forgetting).T

    def diffusion(self, forgetting: float = 0.0) -> Floats:
        """The long-run covariance of Q: the sum of ``Cov(Q(n + k), Q(n))`` over all lags k."""
        lagged = self._later(self._drifts, forgetting).T @ self._weighted
        return np.asarray(self._model.diffusion(self._points)[0] + lagged + lagged.T)

    def bias(self, gains: Floats, rates: Floats, covariance: Floats) -> Floats:
        """The shift of the stationary mean, ``-J^-1 force``."""
        return np.asarray(-np.linalg.solve(rates, gains * self.force(gains, covariance)))

    def force(self, gains: Floats, covariance: Floats) -> Floats:
        """What noise adds to the drift.

        That is ``f'' : S / 2 + sum over k > 0 of E[dQ/ds(n + k) gain Q(n)]``. Here f = E Q, S is
        the covariance, and the colon sums over both indices of the second derivative.
        """
        d = len(gains)
        slopes = self._later(self._given.jacobian(self._pairs))
        force = np.einsum("tij,tj->i", slopes, self._weighted * gains)
        (drift,) = JumpMoments(self._model.problem.summand, [2], self._points).at(self._points)
        curvature = drift[0, :, poly.span(d, 2)]  # the quadratic terms of its Taylor series
        if curvature.size:
            force += curvature @ covariance[tuple(poly.terms(d, 2).T)]
        return np.asarray(force)

    def lagged(self, gains: Floats) -> Lagged:
        """What the correlation of dQ/ds with its past adds to the growth of a covariance."""
        slopes = gains[:, None] * self._given.jacobian(self._pairs)
        chances = self._chain.probabilities
        later = self._later(slopes) * chances[:, None, None]
        now = slopes - np.tensordot(chances, slopes, 1)
        drift = (later @ now).sum(axis=0)

        def noise(covariance: Floats) -> Floats:
            half = (later @ covariance @ now.mT).sum(axis=0) + drift @ covariance
            return np.asarray(half + half.T)

        return noise

    def forgetful(self, gains: Floats, rates: Floats) -> Floats:
        """The noise of a step, if the data are remembered no longer than the weights remember."""
        forgetting = min(abs(np.linalg.eigvals(rates)).max(), 1.0)
        return np.asarray(gains[:, None] * self.diffusion(forgetting) * gains)

    def check(self, gains: Floats, rates: Floats, covariance: Floats) -> Iterator[Diagnostic]:
        """Whether the chain forgets its state long before the weights do."""
        other = continuous_covariance(rates, self.forgetful(gains, rates)).diagonal()
        if np.any(abs(other - covariance.diagonal()) > _NOTABLE * other + ROUNDING * other.max()):
            yield Diagnostic(
                "slow_data",
                "The Markov data remember their state about as long as the weights do, so the "
                "long-run diffusion does not describe this gain. Lower it.",
            )
