"""Lyapunov equations: the covariance S in which a linear restoring force balances noise."""

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats


def continuous_covariance(rates: Floats, noise: Floats) -> Floats:
    """For the flow ``dv/dt = rates v``: ``rates S + S rates' + noise = 0``."""
    covariance = scipy.linalg.solve_continuous_lyapunov(rates, -noise)
    return np.asarray((covariance + covariance.T) / 2, float)


def discrete_covariance(rates: Floats, noise: Floats) -> Floats:
    """For the step ``v <- v + rates v``: ``S = (I + rates) S (I + rates)' + noise``."""
    inverse = np.linalg.inv(2 * np.eye(len(rates)) + rates)  # Cayley's transform gives a flow
    return continuous_covariance(inverse @ rates, 2 * inverse @ noise @ inverse.T)
