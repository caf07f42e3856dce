"""The law at a flat minimum in one dimension.

Where the drift is ``-c v^3``, it is proportional to ``exp(-c v^4 / (2 gain D))``, so its width goes
as the fourth root of the gain.
"""

from typing import Any

import numpy as np
import scipy

from masterflow._expansion.linearisation import Linearisation, warn_of_misfit
from masterflow._expression.graph import Node, Program
from masterflow._model.sources import Continuous
from masterflow._numerics.arrays import Floats
from masterflow._problem.expectation import Expectation
from masterflow._problem.jump_moments import JumpMoments
from masterflow._problem.law import Law
from masterflow._problem.problem import RandomMap
from masterflow._problem.request import Request

_BINNED_POINTS = 2**20  # for bins on observables


def quartic_law(
    model: Linearisation, request: Request, near: Floats, gain: float, noise: float
) -> Law | None:
    """The law, if the drift about a flat point is cubic and restoring. ``noise`` is gain^2 D."""
    drift, point = JumpMoments(model.problem.summand, [3], near[None]), near.copy()
    with np.errstate(all="ignore"):
        for _ in range(4):  # a triple root is known to a third of the digits, the inflection to all
            terms = np.pad(drift.at(point[None])[0][0, 0], (0, 3))[:4]
            if not terms[3] < 0:
                return None
            point -= terms[2] / (3 * terms[3])
    width = (2 * noise / (gain * -terms[3])) ** 0.25
    cubic = -terms[3] * width**3
    if not width > 0 or np.any(abs(terms[:3]) * width ** np.arange(3) > 1e-3 * cubic):
        return None
    ends = point + 0.7 * width * np.array([[-1.0], [1.0]])
    stray = abs(model.first.mean(ends)[:, 0] / (0.7**3 * cubic) - [1, -1]).max()
    if not stray < 100:  # the cubic term is rounding, and the minimum flatter still
        return None
    spread = model.diffusion(np.vstack([point, ends]))[:, 0, 0]
    if stray > 0.5 or abs(spread[1:] / spread[0] - 1).max() > 0.5 or gain * cubic > width / 2:
        warn_of_misfit("about the flat minimum")
    return _read_out(request, scipy.stats.gennorm(4, point.item(), width)).noting(exponent=0.25)


def _read_out(request: Request, law: Any) -> Law:
    state, nothing = [Node("input")], np.zeros((1, 0))
    program = Program.of(state, state + request.observables.inline(state))
    average = Expectation(
        RandomMap(program, (Continuous(law.ppf, law.isf, law.cdf, law.sf),)), 2, nothing
    )
    average.report("the observables over the law")
    variance = average.covariance(nothing, diagonal=True)
    if [axis.component for axis in request.axes] == [0]:
        cells = np.diff(law.cdf(request.axes[0].edges))
        mass = np.append(cells, max(1 - cells.sum(), 0.0))[None]
    else:
        count = _BINNED_POINTS if request.axes else 1
        states = law.ppf((np.arange(count) + 0.5) / count)
        mass = request.histogram(request.measure(states[None, None])) / count
    return Law(
        mean=average.mean(nothing),
        variance=variance,
        diverged=np.zeros(1),
        covariance=variance[:, :1, None] if request.covariance else None,
        mass=mass,
    )
