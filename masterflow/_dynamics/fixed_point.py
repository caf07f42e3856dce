"""The fixed point about which a stationary law is expanded."""

from typing import Any

import numpy as np

from masterflow._averaging import sobol_nodes
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.states import as_about
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem


def flat_direction(point: Floats, cause: str = "a flat minimum or a symmetry") -> UnsupportedError:
    """The refusal where the Jacobian is singular, or has imaginary eigenvalues."""
    return UnsupportedError(
        f"The fixed point {brief(point)} has a flat direction: its Jacobian gives no restoring "
        f"force there ({cause}), so the law is not Gaussian. Of such points, only a quartic "
        "minimum in one dimension has a law here."
    )


def locate(problem: Problem, gains: Floats, about: Any) -> tuple[Linearisation, Floats]:
    """The fixed point that the start leads to, or that near ``about``; and the model there."""
    guess = np.zeros(problem.size)  # at a fixed point there is no velocity
    if about is None:
        guess = start_moments(problem)[0]
    else:
        guess[~problem.is_velocity] = problem.slow_states(lambda layout: as_about(layout, about))
    model = Linearisation(problem, guess)
    point = _reached(model, guess, gains) if about is None else model.field.root_near(guess)
    if point is None:
        raise ConvergenceError(f"There is no fixed point near about={brief(guess)}. Try another.")
    return model, model.field.polish(point) if model.refine(point[None]) else point


def _reached(model: Linearisation, start: Floats, gains: Floats) -> Floats:
    """The fixed point to which the mean flow takes the start, which must be the same for all."""
    point, function = model.field.rest(start, gains), model.problem.start
    if function.used:
        starts = function.values(np.zeros((1, 0)), sobol_nodes(function, 16).nodes)[:, 0].T
        for other in (model.field.rest(x, gains) for x in starts):
            if (
                abs(other - point) > 1e-5 * model.field.length(abs(point) + np.ptp(starts, axis=0))
            ).any():
                raise UnsupportedError(
                    f"The random start leads to several fixed points, such as {brief(point)} and "
                    f"{brief(other)}, so the law is no single Gaussian.",
                    "Choose one with PerturbativeOU(about=...).",
                )
    return point


def require_stable(point: Floats, rates: Floats, noise: Floats) -> None:
    """``rates`` is the gain times the Jacobian."""
    if not (np.isfinite(rates).all() and np.isfinite(noise).all()):
        raise UnsupportedError(
            f"The rule has a corner at {brief(point)}, or no finite derivative there."
        )
    eigenvalues = np.linalg.eigvals(rates)
    rounding = 1e-12 * abs(eigenvalues).max()
    if eigenvalues.real.max() > 1e4 * rounding:
        raise UnsupportedError(
            f"The fixed point {brief(point)} is unstable: a saddle, or a top between basins.",
            "Choose a stable one with PerturbativeOU(about=...).",
        )
    if eigenvalues.real.max() >= -rounding:
        if abs(eigenvalues[eigenvalues.real.argmax()].imag) > 1e4 * rounding:
            raise flat_direction(point, "a pure rotation")
        raise flat_direction(point)
    if (growth := abs(1 + eigenvalues).max()) >= 1 and abs(eigenvalues).max() > 1e-12:
        raise ConvergenceError(
            f"There is no stationary law about {brief(point)} at this gain: the mean ODE is "
            f"stable, but each real step multiplies a deviation by {growth:.6g}. Lower the gain."
        )
