"""The fixed point about which a stationary law is expanded."""

from typing import Any

import numpy as np

from masterflow._averaging import sobol_nodes
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.roots import polish, rest, root_near
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.states import as_about
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem

_ROUNDING = 1e-12  # of an eigenvalue, as a share of the largest: some thousands of ulps

# These were found by trial.
_SIGNIFICANT = 1e-8  # the share of the largest eigenvalue past which a growth or a turn is real
_STARTS = 16  # that stand for a random start
_SAME_POINT = 1e-5  # the distance within which two ends are one, as a share of their size


def flat_direction(point: Floats, cause: str = "a flat minimum or a symmetry") -> UnsupportedError:
    """The refusal where the Jacobian is singular, or has imaginary eigenvalues."""
    return UnsupportedError(
        f"The fixed point {brief(point)} has a flat direction: its Jacobian gives no restoring "
        f"force there ({cause}), so the law is not Gaussian. Of such points, a stationary law "
        "is found only where there is one flat direction, in which a force holds independent "
        "noise. Along a valley of minima, use evolve."
    )


def locate(problem: Problem, gains: Floats, about: Any) -> tuple[Linearisation, Floats]:
    """The fixed point that the start leads to, or that near ``about``; and the model there."""
    if about is None:
        guess = start_moments(problem)[0]
    else:
        guess = np.zeros(problem.size)  # at a fixed point there is no velocity
        guess[~problem.is_velocity] = problem.slow_states(lambda layout: as_about(layout, about))
    model = Linearisation(problem, guess)
    point = _reached(model.field, guess, gains) if about is None else root_near(model.field, guess)
    if point is None:
        raise ConvergenceError(f"There is no fixed point near about={brief(guess)}. Try another.")
    return model, polish(model.field, point) if model.refine(point[None]) else point


def _reached(field: MeanField, start: Floats, gains: Floats) -> Floats:
    """The fixed point to which the mean flow takes the start, which must be the same for all."""
    point = rest(field, start, gains)
    function = field.problem.start
    if not function.used:
        return point
    starts = function.values(np.zeros((1, 0)), sobol_nodes(function, _STARTS).nodes)[:, 0].T
    tolerance = _SAME_POINT * field.length(abs(point) + np.ptp(starts, axis=0))
    for drawn in starts:
        other = rest(field, drawn, gains)
        if (abs(other - point) > tolerance).any():
            raise UnsupportedError(
                f"The random start leads to several fixed points, such as {brief(point)} and "
                f"{brief(other)}, so the law is no single Gaussian.",
                "Choose one with PerturbativeOU(about=...).",
            )
    return point


def require_stable(point: Floats, rates: Floats, noise: Floats) -> None:
    """Raise unless the step ``v <- v + rates v`` contracts. ``rates`` is the gain times J."""
    if not (np.isfinite(rates).all() and np.isfinite(noise).all()):
        raise UnsupportedError(
            f"The rule has a corner at {brief(point)}, or no finite derivative there."
        )
    eigenvalues = np.linalg.eigvals(rates)
    size = abs(eigenvalues).max()
    leading = eigenvalues[eigenvalues.real.argmax()]
    if leading.real > _SIGNIFICANT * size:
        raise UnsupportedError(
            f"The fixed point {brief(point)} is unstable: a saddle, or a top between basins.",
            "Choose a stable one with PerturbativeOU(about=...).",
        )
    if leading.real >= -_ROUNDING * size:
        if abs(leading.imag) > _SIGNIFICANT * size:
            raise flat_direction(point, "a pure rotation")
        raise flat_direction(point)
    growth = abs(1 + eigenvalues).max()
    if growth >= 1 and size > _ROUNDING:  # 1 + a tiny rate rounds to 1
        raise ConvergenceError(
            f"There is no stationary law about {brief(point)} at this gain: the mean ODE is "
            f"stable, but each real step multiplies a deviation by {growth:.6g}. Lower the gain."
        )
