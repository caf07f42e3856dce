"""The quantiles of a sample, some of whose members may have diverged."""

import attrs
import numpy as np

from masterflow._cost import NUMPY_ENTRY
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Law, Problem, Request
from masterflow._problem.law import ROUNDING
from masterflow._simulation.sketch import Sketch

SORTING = 6 * NUMPY_ENTRY  # seconds for each value that goes into a sketch
_DIRECTIONS = 64  # in which states are sent far out; a quantity of either sign shows both
_FAR_OUT = (1e20, 1e40)  # sizes of such states, whose low powers are still finite


@np.errstate(all="ignore")
def lost_values(problem: Problem, request: Request) -> Floats:
    """What stands for each kept component of a member that has diverged.

    That is inf or -inf if it grows to that side whichever way the state goes, as a loss does.
    Otherwise it is NaN: not even its sign is known.
    """
    rows = np.random.default_rng(0).normal(size=(request.graph.sizes[0], _DIRECTIONS))
    values = []
    for size in _FAR_OUT:
        state = problem.project(size * rows[: problem.size].T).T
        values.append(request.narrowed(request.measure(np.vstack([state, rows[problem.size :]]))))
    near, far = values
    rises = ((far > near) | (far == np.inf)).all(axis=1)
    falls = ((far < near) | (far == -np.inf)).all(axis=1)
    return np.select([rises, falls], [np.inf, -np.inf], np.nan)


@np.errstate(invalid="ignore")
def with_quantiles(
    law: Law, sketch: Sketch, can_differ: Array, bounds: Floats, noise: Floats | float = 0.0
) -> Law:
    """The cells of the sketch are (row, component), as ``can_differ`` is."""
    found = sketch.read(noise).reshape(5, *law.mean.shape, -1).mT
    quantiles = found[0]
    distances = np.nan_to_num(abs(found[1:].clip(*bounds) - quantiles), nan=np.inf, posinf=np.inf)
    distances = np.where(can_differ[:, None], distances, 0.0) * (1 + ROUNDING)  # up to an atom
    law = attrs.evolve(law, quantiles=quantiles, slack=distances[2:].swapaxes(0, 1))
    return law.at_least(quantiles=distances[:2].max(axis=0))
