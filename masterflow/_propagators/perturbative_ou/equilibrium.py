"""The Gaussian about a stable fixed point."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem.problem import Problem
from masterflow._problem.quadrature import Quadrature
from masterflow._propagators.perturbative_ou.linearisation import (
    Linearisation,
    start_moments,
    warn_of_misfit,
)

_HOPELESS_MISFIT = 1e3  # no mere width does this: the restoring force itself is missing


def equilibrium(problem: Problem, about: Any) -> tuple[Floats, Floats, float]:
    """The mean and covariance, each with one row, and the relative error of the averages."""
    gains = problem.gains(np.zeros(1, int))[0, problem.layout.owners]
    if not gains.all():
        raise UnsupportedError("A part with gain 0 has no equilibrium.", "Use evolve.")
    guess = start_moments(problem)[0] if about is None else _flat(problem, about)
    model = Linearisation(problem, guess)
    point = _reached(model, guess, gains) if about is None else _nearest(model, guess)
    if model.refine(point[None]):
        point = model.field.polish(point)
    rates = gains[:, None] * model.jacobian(point[None])[0]
    noise = gains[:, None] * model.diffusion(point[None])[0] * gains
    _require_stable(point, rates, noise)
    if any(problem.fast):
        covariance = scipy.linalg.solve_discrete_lyapunov(np.eye(len(point)) + rates, noise)
    else:
        covariance = scipy.linalg.solve_continuous_lyapunov(rates, -noise)
    covariance = (covariance + covariance.T) / 2
    relaxation = 1 / abs(np.linalg.eigvals(rates).real).min()
    misfit = model.misfit(point, covariance, gains, 10 * gains * relaxation)
    if _HOPELESS_MISFIT < misfit < np.inf:
        raise _flat_direction(point)
    if misfit > 1:
        warn_of_misfit("about the fixed point")
    else:
        model.warn_if_unstable_in_mean_square(point, gains, "of this model")
    return point[None], covariance[None], model.report()


def _flat(problem: Problem, about: Any) -> Floats:
    """A state, given as one value or part by part, as a vector."""
    shapes = problem.layout.shapes
    parts = about if isinstance(about, Mapping) else dict.fromkeys(shapes, about)
    if set(parts) != set(shapes) or any(parts[x].shape not in ((), shapes[x]) for x in shapes):
        raise ModelError(f"about must be a state, with the shapes {shapes}; got {brief(about)}.")
    return np.concatenate([np.broadcast_to(parts[x], shapes[x]).ravel() for x in shapes])


def _reached(model: Linearisation, start: Floats, gains: Floats) -> Floats:
    """The fixed point to which the mean flow takes the start, which must be the same for all."""
    point, function = model.field.rest(start, gains), model.problem.start
    if function.used:
        starts = function.values(np.zeros((1, 0)), Quadrature(function, 1).sample(16).nodes)[:, 0].T
        for other in (model.field.rest(x, gains) for x in starts):
            if abs(other - point).max() > 1e-5 * (abs(point).max() + np.ptp(starts, axis=0).max()):
                raise UnsupportedError(
                    f"The random start leads to several fixed points, such as {brief(point)} and "
                    f"{brief(other)}, so the law is no single Gaussian.",
                    "Choose one with PerturbativeOU(about=...), or use MonteCarlo.",
                )
    return point


def _nearest(model: Linearisation, guess: Floats) -> Floats:
    """A fixed point near a guess, whether it is stable or not."""

    def jacobian(state: Floats) -> Any:
        return model.jacobian(state[None])[0]

    point = model.field.polish(scipy.optimize.root(model.field.drift, guess, jac=jacobian).x)
    step, is_enough = model.field.newton(point)
    if not is_enough or abs(step).max() > 1e-6 * abs(point).max() + 1e-8:
        raise ConvergenceError(f"There is no fixed point near about={brief(guess)}. Try another.")
    return point


def _flat_direction(point: Floats) -> UnsupportedError:
    return UnsupportedError(
        f"The fixed point {brief(point)} has a flat direction: its Jacobian gives no restoring "
        "force there (a flat minimum, a symmetry or a pure rotation), so the law is not Gaussian.",
        "Use MonteCarlo.",
    )


def _require_stable(point: Floats, rates: Floats, noise: Floats) -> None:
    """``rates`` is the gain times the Jacobian."""
    if not (np.isfinite(rates).all() and np.isfinite(noise).all()):
        raise UnsupportedError(
            f"The rule has no finite derivative at {brief(point)}.", "Use MonteCarlo."
        )
    eigenvalues = np.linalg.eigvals(rates)
    rounding = 1e-12 * abs(eigenvalues).max()
    if eigenvalues.real.max() > 1e4 * rounding:
        raise UnsupportedError(
            f"The fixed point {brief(point)} is unstable: a saddle, or a top between basins.",
            "Choose a stable one with PerturbativeOU(about=...), or use MonteCarlo.",
        )
    if eigenvalues.real.max() >= -rounding:
        raise _flat_direction(point)
    if (growth := abs(1 + eigenvalues).max()) >= 1 and abs(eigenvalues).max() > 1e-12:
        raise ConvergenceError(
            f"There is no stationary law about {brief(point)} at this gain: the mean ODE is "
            f"stable, but each real step multiplies a deviation by {growth:.6g}. Lower the gain."
        )
