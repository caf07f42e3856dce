"""Two ways in which the Jacobian at a fixed point misleads, however small the gain."""

import numpy as np

from masterflow._averaging import average, sobol_nodes, state_degree
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature import gaussian
from masterflow._problem import Diagnostic
from masterflow._sources.sources import is_dependent


def _spread_of_fast_parts(field: MeanField, point: Floats) -> Floats:
    """Offsets, in opposite pairs, with the covariance that they have while the others stand."""
    is_fast = np.array(field.problem.fast)[field.problem.layout.owners]
    block = np.ix_(is_fast, is_fast)
    step = (np.eye(len(point)) + field.jacobian(point))[block]
    try:
        noise = average(field.problem.summand, 2, point[None]).covariance(point[None])[0][block]
    except UnsupportedError:  # an infinite variance, for which any width will do
        noise = np.eye(len(step))
    if not (np.isfinite(step).all() and np.isfinite(noise).all()):
        return np.zeros((2, len(point)))
    if abs(np.linalg.eigvals(step)).max() < 1 - 1e-9:
        noise = discrete_covariance(step - np.eye(len(step)), noise)
    offsets = np.zeros((8, len(point)))
    normal = np.random.default_rng(0).normal(size=(8, len(step)))
    root = gaussian.factor((noise + noise.T) / (2 * field.problem.batch))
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
    drift, slopes = field.average.mean(points), field.average.jacobian(points)
    size = abs(slopes).mean(axis=0)
    force = size @ (abs(point) + offsets.std(axis=0))
    rounding = 1e-9 * field.average.mean(points[:1], absolute=True)[0]
    is_fine = (abs(drift[1:].mean(axis=0) - drift[0]) <= 0.01 * force + rounding).all() and (
        abs(slopes[1:].mean(axis=0) - slopes[0]) <= 0.1 * size + 1e-9 * size.max()
    ).all()
    if any(map(is_dependent, problem.increment_graph.needed.values())):
        q = problem.summand.values(points, sobol_nodes(problem.summand, 64).nodes)
        scatter = (q[:, 1:] - q[:, :1]).std(axis=2).max(axis=1)
        is_fine &= (scatter <= 0.01 * force + rounding).all()
    message = (
        f"At {brief(point)} a fast part is noisy, and Q is not on average what it is at that "
        "part's mean, so the linearisation there does not describe the model."
    )
    return [] if is_fine else [Diagnostic("noisy_fast_part", message)]


@np.errstate(all="ignore")
def check_corner(field: MeanField, point: Floats) -> list[Diagnostic]:
    """Whether the mean of Q has a corner at the point, as where a `max` is tied.

    There the second difference is in proportion to the distance, and not to its square.
    """
    if state_degree(field.problem.summand) < np.inf:
        return []
    offsets = np.random.default_rng(0).normal(size=(2, len(point)))
    offsets *= 1e-6 * field.length(point, field.scale)
    points = point + np.multiply.outer([0, 1, -1, 10, -10], offsets)
    centre, up, down, far_up, far_down = (field.average.mean(x) for x in points)
    bend, far_bend = abs(up + down - 2 * centre), abs(far_up + far_down - 2 * centre)
    least = 1e-3 * abs(up - down) + 1e-10 * field.average.mean(point[None], absolute=True)
    is_bent = ((bend > least) & (abs(10 * bend - far_bend) < 0.3 * far_bend)).any()
    if not is_bent and np.isfinite(field.jacobian(point)).all():
        return []
    message = (
        f"The mean of Q has a corner at {brief(point)}, as where a maximum is "
        "tied, so it has no Jacobian there."
    )
    return [Diagnostic("corner", message)]
