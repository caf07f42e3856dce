"""Lyapunov equations: the covariance S in which a linear restoring force balances noise."""

from collections.abc import Callable

import numpy as np
import scipy

from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Array, Floats

_SETTLED, _TOLERABLE = 1e-13, 1e-6  # corrections, in products of standard deviations
_ROUNDS = 8


def natural_units(matrix: Floats) -> Floats:
    """Units for the components in which a matrix's rows and columns are of like size."""
    return np.asarray(scipy.linalg.lapack.dgebal(np.nan_to_num(matrix), scale=1)[3])


def _solver(rates: Floats, units: Floats, is_discrete: bool) -> Callable[[Floats], Floats]:
    """Bartels and Stewart's method, in these units."""
    rates = rates * units / units[:, None]
    inverse: Array = np.eye(len(rates))
    if is_discrete:  # Cayley's transform gives a flow, and never forms 1 + a tiny rate
        inverse = np.linalg.inv(np.eye(len(rates)) + rates / 2)
    triangle, basis = scipy.linalg.schur(inverse @ rates)
    into, back = basis.T @ inverse / units, units[:, None] * basis

    def solve(noise: Floats) -> Floats:
        solution, scale, _ = scipy.linalg.lapack.dtrsyl(
            triangle, triangle, -into @ noise @ into.T, tranb="T"
        )
        covariance = back @ (solution / scale) @ back.T
        return np.asarray((covariance + covariance.T) / 2)

    return solve


@np.errstate(all="ignore")
def _refined(rates: Floats, noise: Floats, is_discrete: bool) -> Floats:
    """Solve, then solve for the residual in units of the standard deviations, until it is gone."""
    units = natural_units(rates)
    covariance, error = _solver(rates, units, is_discrete)(noise), 0.0
    for _ in range(_ROUNDS):
        if not (covariance.any() and np.isfinite(covariance).all()):
            break
        pull = rates @ covariance
        residual = pull + pull.T + noise + (pull @ rates.T if is_discrete else 0.0)
        spread = np.sqrt(abs(covariance.diagonal()))
        # A component without noise has a spread of rounding alone.
        spread = np.maximum(spread, 1e-7 * units * (spread / units).max())
        change = _solver(rates, units if error == 0 else spread, is_discrete)(residual)
        covariance, error = covariance + change, abs(change / spread / spread[:, None]).max()
        if not error > _SETTLED:
            break
    if error > _TOLERABLE:
        raise ConvergenceError(
            f"The equation for the covariance is so nearly singular that rounding changes it by "
            f"{error:.0e} of its size. Its time scales are too far apart, or the gain is at its "
            "limit."
        )
    return covariance


def continuous_covariance(rates: Floats, noise: Floats) -> Floats:
    """For the flow ``dv/dt = rates v``: ``rates S + S rates' + noise = 0``."""
    return _refined(rates, noise, False)


def discrete_covariance(rates: Floats, noise: Floats) -> Floats:
    """For the step ``v <- v + rates v``: ``S = (I + rates) S (I + rates)' + noise``."""
    return _refined(rates, noise, True)


def relaxation_time(rates: Floats) -> float:
    """The steps in which the slowest disturbance falls by e, leaving aside those that stay."""
    eigenvalues = np.linalg.eigvals(np.nan_to_num(rates))
    decay = -eigenvalues.real - abs(eigenvalues) ** 2 / 2  # of the squared modulus, halved
    return float(max(1 / decay.min(where=decay > 1e-9 * decay.max(), initial=np.inf), 1.0))
