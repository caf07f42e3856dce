"""Lyapunov equations: the covariance S in which a linear restoring force balances noise."""

from collections.abc import Callable

import numpy as np
import scipy

from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Array, Floats

# All were found by trial. A correction is measured in products of standard deviations.
_SETTLED = 1e-13  # a correction that ends the refinement
_TOLERABLE = 1e-6  # the largest last correction that is no failure
_ROUNDS = 8
_LEAST_SPREAD = 1e-7  # as a share of the largest; a component without noise has only rounding
_NO_DECAY = 1e-9  # a mode that decays at less than this share of the fastest stays


def natural_units(matrix: Floats) -> Floats:
    """Units for the components in which a matrix's rows and columns are of like size."""
    return np.asarray(scipy.linalg.lapack.dgebal(np.nan_to_num(matrix), scale=1)[3])


def _solver(rates: Floats, units: Floats, is_discrete: bool) -> Callable[[Floats], Floats]:
    """The map from a noise to its S, by the method of Bartels and Stewart (1972) in these units."""
    rates = rates * units / units[:, None]
    inverse: Array = np.eye(len(rates))
    if is_discrete:  # Cayley's transform gives a flow, and never forms 1 + a tiny rate
        inverse = np.linalg.inv(np.eye(len(rates)) + rates / 2)
    triangle, basis = scipy.linalg.schur(inverse @ rates)
    into = basis.T @ inverse / units
    back = units[:, None] * basis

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
    covariance = _solver(rates, units, is_discrete)(noise)
    error = 0.0
    for _ in range(_ROUNDS):
        if not (covariance.any() and np.isfinite(covariance).all()):
            break
        pull = rates @ covariance
        residual = pull + pull.T + noise + (pull @ rates.T if is_discrete else 0.0)
        spread = np.sqrt(abs(covariance.diagonal()))
        spread = np.maximum(spread, _LEAST_SPREAD * units * (spread / units).max())
        change = _solver(rates, units if error == 0 else spread, is_discrete)(residual)
        covariance += change
        error = abs(change / spread / spread[:, None]).max()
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
    return _refined(rates, noise, is_discrete=False)


def discrete_covariance(rates: Floats, noise: Floats) -> Floats:
    """For the step ``v <- v + rates v``: ``S = (I + rates) S (I + rates)' + noise``."""
    return _refined(rates, noise, is_discrete=True)


def relaxation_time(rates: Floats) -> float:
    """The steps in which the slowest disturbance falls by e, leaving aside those that stay."""
    eigenvalues = np.linalg.eigvals(np.nan_to_num(rates))
    decay = -eigenvalues.real - abs(eigenvalues) ** 2 / 2  # of the squared modulus, halved
    return float(max(1 / decay.min(where=decay > _NO_DECAY * decay.max(), initial=np.inf), 1.0))
