"""The signs that a transient law is far from one Gaussian, whatever its first two moments."""

from collections.abc import Iterator

import numpy as np

from masterflow._averaging import sobol_nodes
from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import continuous_covariance
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Feature, Problem, features

_NOTABLE = 0.5  # a skewness or an excess kurtosis that gets a warning; found by trial
_SAMPLES = 2**10  # of the start
_SAMPLING_ERROR = 0.05  # so many samples of a Gaussian show less than this


def check_memory(model: Linearisation, point: Floats, last: int) -> Iterator[Diagnostic]:
    """Whether Markov data change too slowly to be averaged into a Gaussian."""
    problem = model.problem
    is_markov = Feature.MARKOV_DATA in features(problem) and not has_history(problem)
    if not (last and is_markov) or any(problem.fast):
        return
    gains = problem.gains_at(last - 1)
    rates = gains[:, None] * model.jacobian(point[None])[0]
    if np.linalg.eigvals(rates).real.max() < 0:
        green_kubo = GreenKubo(model, point)
        noise = np.outer(gains, gains) * green_kubo.diffusion()
        yield from green_kubo.check(gains, rates, continuous_covariance(rates, noise))


def start_shape(problem: Problem, mean: Floats, covariance: Floats) -> Floats:
    """The largest skewness and excess kurtosis of the start's components; 0 where negligible."""
    has_width = covariance.diagonal() > 0
    if not (problem.start.used and has_width.any()):
        return np.zeros(2)
    nodes, weights = sobol_nodes(problem.start, _SAMPLES)
    starts = problem.start.values(np.zeros((1, 0)), nodes)[:, 0]
    z = (starts.T - mean)[:, has_width] / np.sqrt(covariance.diagonal()[has_width])
    shape = np.abs([weights @ z**3, weights @ z**4 - 3]).max(axis=1)
    return np.where(shape > _SAMPLING_ERROR, shape, 0.0)


def remaining(shape: Floats, from_a_point: Floats, covariance: Floats) -> Floats:
    """What is left of the start's skewness and kurtosis, as (row, 2).

    The covariances without the start's and with it tell its share f of the variance. A standardised
    cumulant of degree n has then fallen by ``f**(n / 2)``.
    """
    whole = covariance.diagonal(0, 1, 2)
    share = (whole - from_a_point.diagonal(0, 1, 2)) / np.where(whole > 0, whole, np.inf)
    return np.asarray(shape * share.clip(0, 1).max(axis=1, keepdims=True) ** [1.5, 2])


def check_start(steps: Integers, remaining: Floats) -> Iterator[Diagnostic]:
    """Whether the start's shape shows."""
    rows = remaining.max(axis=1) > _NOTABLE
    if rows.any():
        yield Diagnostic(
            "non_gaussian_start",
            f"The random start is far from Gaussian, and so is the law up to step "
            f"{steps[rows][-1]}. Bins and nonlinear observables are uncertain until then.",
        )
