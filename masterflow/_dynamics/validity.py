"""Two ways in which the Jacobian at a fixed point misleads, however small the gain."""

import numpy as np

from masterflow._averaging import average, sobol_nodes, state_degree
from masterflow._dynamics.choices import chooses_otherwise, has_choices, tie
from masterflow._dynamics.linearisation import MARGINAL
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature import gaussian
from masterflow._problem import Diagnostic
from masterflow._sources import is_dependent

# All of these were found by trial.
_PAIRS = 8  # of opposite offsets, that stand for the spread of the fast parts
_DATA = 64  # samples
_DRIFT_SHARE = 0.01  # by which that spread may change the drift
_SLOPE_SHARE = 0.1  # and a slope
_NEGLIGIBLE = 1e-9  # a share of Q, or of the largest slope
_PROBE = 1e-6  # the distance at which a corner is looked for, as a share of the state
_LEAST_BEND = 1e-3  # a second difference, as a share of the first
_LINEAR = 0.3  # the share by which it may miss being in proportion to the distance


def _spread_of_fast_parts(field: MeanField, point: Floats) -> Floats:
    """Offsets, in opposite pairs, with the covariance that they have while the others stand."""
    problem = field.problem
    is_fast = np.array(problem.fast)[problem.layout.owners]
    block = np.ix_(is_fast, is_fast)
    rates = field.jacobian(point)[block]
    try:
        noise = average(problem.summand, 2, point[None]).covariance(point[None])[0][block]
    except UnsupportedError:  # an infinite variance, for which any width will do
        noise = np.eye(len(rates))
    offsets = np.zeros((_PAIRS, len(point)))
    if np.isfinite([rates, noise]).all():
        if abs(1 + np.linalg.eigvals(rates)).max() < 1 - MARGINAL:
            noise = discrete_covariance(rates, noise)
        normal = np.random.default_rng(0).normal(size=(_PAIRS, len(rates)))
        root = gaussian.factor((noise + noise.T) / (2 * problem.batch))
        offsets[:, is_fast] = (normal / np.sqrt(np.mean(normal**2, axis=0))) @ root.T
    return np.vstack([offsets, -offsets])


@np.errstate(all="ignore")
def check_fast_part(field: MeanField, point: Floats) -> list[Diagnostic]:
    """Whether the mean of Q is not its value at the mean of a noisy fast part.

    That happens if Q curves across the part's spread, as with a delay line, or if it multiplies
    the part by dependent data that the part remembers, as with an eligibility trace.
    """
    problem = field.problem
    if not problem.has_other_fast_parts:
        return []
    offsets = _spread_of_fast_parts(field, point)
    points = np.vstack([point, point + offsets])
    drift = field.average.mean(points)
    slopes = field.average.jacobian(points)
    size = abs(slopes).mean(axis=0)
    force = size @ (abs(point) + offsets.std(axis=0))
    change = abs(drift[1:].mean(axis=0) - drift[0])
    if any(map(is_dependent, problem.increment_graph.needed.values())):
        q = problem.summand.values(points, sobol_nodes(problem.summand, _DATA).nodes)
        change = np.maximum(change, (q[:, 1:] - q[:, :1]).std(axis=2).max(axis=1))
    keeps_drift = change <= _DRIFT_SHARE * force + _NEGLIGIBLE * field.mean(point, absolute=True)
    turn = abs(slopes[1:].mean(axis=0) - slopes[0])
    if keeps_drift.all() and (turn <= _SLOPE_SHARE * size + _NEGLIGIBLE * size.max()).all():
        return []
    message = (
        f"At {brief(point)} a fast part is noisy, and Q is not on average what it is at that "
        "part's mean, so the linearisation there does not describe the model."
    )
    return [Diagnostic("noisy_fast_part", message)]


@np.errstate(all="ignore")
def check_corner(field: MeanField, point: Floats) -> list[Diagnostic]:
    """Whether the mean of Q has a corner at the point, as where a `max` is tied; or Q jumps.

    At a corner the second difference is in proportion to the distance, and not to its square.
    """
    if state_degree(field.problem.summand) < np.inf:
        return []
    offsets = np.random.default_rng(0).normal(size=(2, len(point)))
    offsets *= _PROBE * field.length(point, field.scale)
    around = 10 * np.vstack([offsets, -offsets])
    if has_choices(field.problem) and chooses_otherwise(field.problem, point, around).any():
        return [Diagnostic("corner", tie(point).reasons[0])]
    points = point + np.multiply.outer([0, 1, -1, 10, -10], offsets)
    centre, up, down, far_up, far_down = map(field.average.mean, points)
    bend = abs(up + down - 2 * centre)
    far_bend = abs(far_up + far_down - 2 * centre)
    least = _LEAST_BEND * abs(up - down) + _NEGLIGIBLE / 10 * field.mean(point, absolute=True)
    is_bent = ((bend > least) & (abs(10 * bend - far_bend) < _LINEAR * far_bend)).any()
    if not is_bent and np.isfinite(field.jacobian(point)).all():
        return []
    message = (
        f"The mean of Q has a corner at {brief(point)}, as where a maximum is "
        "tied, so it has no Jacobian there."
    )
    return [Diagnostic("corner", message)]
