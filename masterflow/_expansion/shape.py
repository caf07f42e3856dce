"""The signs that a transient law is far from one Gaussian, whatever its first two moments."""

from collections.abc import Iterator

import numpy as np

from masterflow._averaging import sobol_nodes
from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import continuous_covariance
from masterflow._expansion.observables import observables
from masterflow._expansion.truncation import Truncation
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Feature, Problem, Request, features

_NOTABLE = 0.5  # a skewness or an excess kurtosis
_SAMPLED = 0.05  # samples of a Gaussian start show less than this


def _starts(problem: Problem) -> tuple[Floats, Floats]:
    """Samples of the start, as (component, sample), and their weights."""
    nodes, weights = sobol_nodes(problem.start, 2**10)
    return problem.start.values(np.zeros((1, 0)), nodes)[:, 0], weights


def needs_density(request: Request, truncation: Truncation) -> bool:
    """Whether the answer rests on cumulants that are not carried."""
    degrees = [2 * x.degree for x in observables(request)]
    return request.is_binned or max(degrees, default=0) > truncation.cumulants


def check_memory(model: Linearisation, point: Floats, last: int) -> Iterator[Diagnostic]:
    """Whether Markov data change too slowly to be averaged into a Gaussian."""
    problem = model.problem
    if not last or Feature.MARKOV_DATA not in features(problem) or any(problem.fast):
        return
    if has_history(problem):
        return
    gains = problem.gains_at(last - 1)
    rates = gains[:, None] * model.jacobian(point[None])[0]
    if np.linalg.eigvals(rates).real.max() < 0:
        green_kubo = GreenKubo(model, point)
        noise = gains[:, None] * green_kubo.diffusion() * gains
        yield from green_kubo.check(gains, rates, continuous_covariance(rates, noise))


def start_excess(problem: Problem, mean: Floats, covariance: Floats) -> Floats:
    """The largest skewness and excess kurtosis of the start's components; 0 where negligible."""
    if not problem.start.used or not (has_width := covariance.diagonal() > 0).any():
        return np.zeros(2)
    starts, weights = _starts(problem)
    z = (starts.T - mean)[:, has_width] / np.sqrt(covariance.diagonal()[has_width])
    excess = np.array([abs(weights @ z**3).max(), abs(weights @ z**4 - 3).max()])
    return np.where(excess > _SAMPLED, excess, 0.0)


def start_shape(excess: Floats, without: Floats, covariance: Floats) -> Floats:
    """What is left of the start's skewness and kurtosis, as (row, 2).

    ``without`` is the covariance from a point start.
    """
    own, whole = (x.diagonal(0, 1, 2) for x in (without, covariance))
    share = np.clip((whole - own) / np.where(whole > 0, whole, np.inf), 0, 1).max(axis=1)
    return np.asarray(excess * share[:, None] ** [1.5, 2])


def check_start(request: Request, left: Floats) -> Iterator[Diagnostic]:
    """Whether the start's shape shows."""
    if (rows := left.max(axis=1) > _NOTABLE).any():
        assert request.steps is not None
        yield Diagnostic(
            "non_gaussian_start",
            f"The random start is far from Gaussian, and so is the law up to step "
            f"{request.steps[rows][-1]}. Bins and nonlinear observables are uncertain until then.",
        )
