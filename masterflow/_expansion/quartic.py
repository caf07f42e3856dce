"""The law at a flat minimum in one dimension.

Where the drift is ``-c v^3``, it is proportional to ``exp(-c v^4 / (2 gain D))``, so its width goes
as the fourth root of the gain.
"""

from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import JumpMoments, average
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expression.graph import Node, Program
from masterflow._numerics.arrays import Floats
from masterflow._problem import Histogram, Law, Request, Uncertainty
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Continuous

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
    law = _read_out(request, scipy.stats.gennorm(4, point.item(), width)).noting(exponent=0.25)
    share = stray + abs(spread[1:] / spread[0] - 1).max() + 2 * gain * cubic / width
    law = attrs.evolve(law, relaxation=max(width / (gain * cubic), 1.0))
    return law.uncertain_by(Uncertainty.relative(law, share))


def _read_out(request: Request, law: Any) -> Law:
    state, nothing = [Node("input")], np.zeros((1, 0))
    program = Program.of(state, state + request.observables.inline(state))
    source = Continuous(law.ppf, law.isf, law.cdf, law.sf)
    quantities = average(RandomMap(program, (source,)), 2, nothing)
    variance = quantities.covariance(nothing, diagonal=True)

    def histogram(request: Request) -> Histogram:
        if [axis.component for axis in request.axes] == [0]:
            cells = np.diff(law.cdf(request.axes[0].edges))
            return Histogram(np.append(cells, max(1 - cells.sum(), 0.0))[None])
        states = law.ppf((np.arange(_BINNED_POINTS) + 0.5) / _BINNED_POINTS)
        counts = request.histogram(request.measure(states[None, None]))
        return Histogram(counts / _BINNED_POINTS, error=4 / _BINNED_POINTS)

    return Law(
        mean=quantities.mean(nothing),
        variance=variance,
        diverged=np.zeros(1),
        covariance=variance[:, :1, None] if request.covariance else None,
        histogram=histogram,
    ).noting(*quantities.check("the observables over the law"))
