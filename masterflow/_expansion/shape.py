"""The signs that a transient law is far from one Gaussian, whatever its first two moments."""

import numpy as np
import scipy

from masterflow._errors import UnsupportedError, warn
from masterflow._expansion.dependence import Dependence
from masterflow._expansion.linearisation import Linearisation
from masterflow._expansion.mean_path import mean_path
from masterflow._expansion.readout import observables
from masterflow._expansion.truncation import Truncation
from masterflow._numerics.arrays import Floats
from masterflow._numerics.edgeworth import Edgeworth
from masterflow._problem.features import Feature, features
from masterflow._problem.jump_moments import state_degree
from masterflow._problem.problem import Problem
from masterflow._problem.quadrature import Quadrature
from masterflow._problem.request import Request

_NOTABLE = 0.5  # a skewness or an excess kurtosis
_FAR = 6.0  # standard deviations


def _starts(problem: Problem) -> tuple[Floats, Floats]:
    """Samples of the start, as (component, sample), and their weights."""
    nodes, weights = Quadrature(problem.start, 1).sample(2**10)
    return problem.start.values(np.zeros((1, 0)), nodes)[:, 0], weights


def needs_density(request: Request, truncation: Truncation) -> bool:
    """Whether the answer rests on cumulants that are not carried."""
    degrees = [2 * x.degree for x in observables(request)]
    return bool(request.axes) or max(degrees, default=0) > truncation.cumulants


def check_basins(model: Linearisation, last: int, law: Edgeworth) -> bool:
    """Warn if the outer members of a random start end far from the rest. True if it did."""
    if not model.problem.start.used or state_degree(model.problem.summand) <= 1:
        return False
    starts, weights = _starts(model.problem)
    starts = starts[:, weights > 1e-5]
    widest = np.argsort(np.ptp(starts, axis=1))[-2:]
    width = np.sqrt(abs(law.covariance[0].diagonal())) + 1e-9 * (
        abs(law.mean[0]) + abs(starts).max()
    )
    for start in starts.T[np.union1d(starts[widest].argmin(axis=1), starts[widest].argmax(axis=1))]:
        for _, _, path in mean_path(model, start, last, 2**15):
            end = path[-1]
        distance = np.max(abs(start - starts.mean(axis=1)) / (starts.std(axis=1) + 1e-300))
        if not np.all(abs(end - law.mean[0]) <= max(_FAR, 2 * distance) * width):
            warn(
                f"Some members of the random start are far from the others by step {last}, as in "
                "another basin, which the expansion misses. Narrow the start, or use MonteCarlo."
            )
            return True
    return False


def check_tails(model: Linearisation, request: Request, point: Floats) -> None:
    """Warn if the data lack a moment that a polynomial observable needs."""
    for observable in observables(request):
        if 1 < observable.degree < np.inf:
            try:
                power = 2 * int(observable.degree)
                Quadrature(model.problem.summand, power).check_tails(point[None])
            except UnsupportedError:
                warn(
                    f"The data have so heavy a tail that the true variance of {observable.name!r}, "
                    "and perhaps its mean, may be infinite."
                )


def check_memory(model: Linearisation, point: Floats, last: int) -> None:
    """Warn if Markov data change too slowly to be averaged into a Gaussian."""
    problem = model.problem
    if not last or Feature.MARKOV_DATA not in features(problem) or any(problem.fast):
        return
    gains = problem.gains_at(last - 1)
    rates = gains[:, None] * model.jacobian(point[None])[0]
    if np.linalg.eigvals(rates).real.max() < 0:
        dependence = Dependence(model, point)
        noise = gains[:, None] * dependence.diffusion() * gains
        dependence.check(gains, rates, scipy.linalg.solve_continuous_lyapunov(rates, -noise))


def start_excess(problem: Problem, mean: Floats, covariance: Floats) -> Floats:
    """The largest skewness and excess kurtosis of the start's components; 0 where negligible."""
    if not problem.start.used or not (has_width := covariance.diagonal() > 0).any():
        return np.zeros(2)
    starts, weights = _starts(problem)
    z = (starts.T - mean)[:, has_width] / np.sqrt(covariance.diagonal()[has_width])
    excess = np.array([abs(weights @ z**3).max(), abs(weights @ z**4 - 3).max()])
    return np.where(excess > _NOTABLE, excess, 0.0)


def check_start(request: Request, excess: Floats, without: Floats, covariance: Floats) -> None:
    """Warn while the start's shape shows. ``without`` is the covariance from a point start."""
    own, whole = (x.diagonal(0, 1, 2) for x in (without, covariance))
    share = np.clip((whole - own) / np.where(whole > 0, whole, np.inf), 0, 1).max(axis=1)
    if (rows := (excess * share[:, None] ** [1.5, 2]).max(axis=1) > _NOTABLE).any():
        assert request.steps is not None
        warn(
            f"The random start is far from Gaussian, and so is the law up to step "
            f"{request.steps[rows][-1]}. Bins and nonlinear observables are doubtful until then."
        )
