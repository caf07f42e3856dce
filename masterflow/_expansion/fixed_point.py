"""The fixed point about which a stationary law is expanded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._expansion.linearisation import Linearisation, start_moments
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem.problem import Problem
from masterflow._problem.quadrature import Quadrature


class FlatDirection(UnsupportedError):
    """The Jacobian at a fixed point is singular, or has imaginary eigenvalues."""

    @classmethod
    def at(cls, point: Floats, cause: str = "a flat minimum or a symmetry") -> "FlatDirection":
        """The refusal."""
        return cls(
            f"The fixed point {brief(point)} has a flat direction: its Jacobian gives no restoring "
            f"force there ({cause}), so the law is not Gaussian. Of such points, only a quartic "
            "minimum in one dimension has a law here.",
            "Use MonteCarlo.",
        )


def locate(problem: Problem, gains: Floats, about: Any) -> tuple[Linearisation, Floats]:
    """The fixed point that the start leads to, or that near ``about``; and the model there."""
    guess = start_moments(problem)[0] if about is None else _flat(problem, about)
    model = Linearisation(problem, guess)
    point = _reached(model, guess, gains) if about is None else _nearest(model, guess)
    return model, model.field.polish(point) if model.refine(point[None]) else point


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


def require_stable(point: Floats, rates: Floats, noise: Floats) -> None:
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
        if abs(eigenvalues[eigenvalues.real.argmax()].imag) > 1e4 * rounding:
            raise FlatDirection.at(point, "a pure rotation")
        raise FlatDirection.at(point)
    if (growth := abs(1 + eigenvalues).max()) >= 1 and abs(eigenvalues).max() > 1e-12:
        raise ConvergenceError(
            f"There is no stationary law about {brief(point)} at this gain: the mean ODE is "
            f"stable, but each real step multiplies a deviation by {growth:.6g}. Lower the gain."
        )
