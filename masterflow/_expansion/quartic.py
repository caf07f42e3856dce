"""The law at a flat minimum in one dimension.

Where the drift is ``-c v^3``, it is proportional to ``exp(-c v^4 / (2 gain D))``, so its width goes
as the fourth root of the gain.
"""

import functools
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import JumpMoments, average
from masterflow._dynamics.linearisation import Linearisation
from masterflow._errors import UnsupportedError
from masterflow._expansion.truncation import Truncation
from masterflow._expression.graph import Node, Program
from masterflow._numerics.arrays import Floats
from masterflow._numerics.quantiles import BULK_LEVELS, bulk
from masterflow._problem import Extent, Histogram, Law, Request, Uncertainty
from masterflow._sources import Continuous
from masterflow._sources.random_map import RandomMap

# These were found by trial.
_BINNED_POINTS = 2**20  # for quantiles, and for bins on observables
_RAREST = 1e-4  # level, beyond which lie a hundred of those points
_NEWTON_STEPS = 4
_NEGLIGIBLE = 1e-3  # a lower term of the drift over the cubic one, at one width
_REACH = 0.7  # the widths at which the true drift and noise are compared with the law's
_FLATTER = 100  # past this relative error of the drift there, the cubic term is only rounding


@np.errstate(all="ignore")
def quartic_law(
    model: Linearisation, request: Request, truncation: Truncation, near: Floats, noise: Floats
) -> Law | None:
    """The law, if the drift about a flat point is cubic and restoring. ``noise`` is gain^2 D."""
    if len(near) > 1:
        return None
    gain = model.problem.gains_at(0)[0]
    drift = JumpMoments(model.problem.summand, [3], near[None])
    point = near.copy()
    # A triple root is known to a third of the digits, but the inflection to all of them.
    for _ in range(_NEWTON_STEPS):
        terms = np.pad(drift.at(point[None])[0][0, 0], (0, 3))[:4]
        if not terms[3] < 0:
            return None
        point -= terms[2] / (3 * terms[3])
    width = (2 * noise.item() / (gain * -terms[3])) ** 0.25
    *lower, cubic = abs(terms) * width ** np.arange(4)
    if not width > 0 or max(lower) > _NEGLIGIBLE * cubic:
        return None
    ends = point + _REACH * width * np.array([[-1.0], [1.0]])
    drift_error = abs(model.first.mean(ends)[:, 0] / (_REACH**3 * cubic) - [1, -1]).max()
    if not drift_error < _FLATTER:
        return None
    if request.lags is not None:
        raise UnsupportedError("At a quartic minimum the series takes no `lags`.") from None
    if np.minimum(request.levels, 1 - request.levels).min(initial=1) < _RAREST:
        raise UnsupportedError(
            f"At a quartic minimum the series has no quantiles within {_RAREST:g} of 0 or 1."
        ) from None
    if truncation.order:
        raise UnsupportedError(
            f"At a quartic minimum there is only order {2 if truncation.jumps else 0}; got "
            f"{truncation.jumps or truncation.order}.",
            "Use PerturbativeOU().",
        ) from None

    diffusion = model.diffusion(np.vstack([point, ends]))[:, 0, 0]
    rate = gain * cubic / width
    error = drift_error + abs(diffusion / diffusion[0] - 1).max() + 2 * rate
    law = _read_out(request, scipy.stats.gennorm(4, point.item(), width))
    law = attrs.evolve(law, relaxation=max(1 / rate, 1.0))
    law = law.noting(exponent=0.25, quadrature_error=model.error)
    return law.uncertain_by(Uncertainty.relative(law, error))


def _read_out(request: Request, law: Any) -> Law:
    """The quantities under one of SciPy's distributions of the state."""
    state = [Node("input")]
    program = Program.of(state, state + request.observables.inline(state))
    source = Continuous(law.ppf, law.isf, law.cdf, law.sf)
    no_state = np.zeros((1, 0))
    quantities = average(RandomMap(program, (source,)), 2, no_state)
    variance = quantities.covariance(no_state, diagonal=True)

    @functools.cache
    def values() -> Floats:
        return request.measure(law.ppf((np.arange(_BINNED_POINTS) + 0.5) / _BINNED_POINTS)[None])

    def quantiles(levels: Floats) -> Floats:
        return np.quantile(values(), levels, axis=1, method="inverted_cdf")[None]

    def histogram(request: Request) -> Histogram:
        if [axis.component for axis in request.axes] == [0]:
            cells = np.diff(law.cdf(request.axes[0].edges))
            return Histogram(np.append(cells, max(1 - cells.sum(), 0.0))[None])
        counts = request.histogram(values()[None])
        return Histogram(counts / _BINNED_POINTS, error=4 / _BINNED_POINTS)

    return Law(
        mean=quantities.mean(no_state),
        variance=variance,
        diverged=np.zeros(1),
        covariance=variance[:, :1, None] if request.covariance else None,
        histogram=histogram,
        quantiles=quantiles(request.levels) if request.quantiles else None,
        extent=Extent(*bulk(quantiles(BULK_LEVELS))) if request.wants_extent else None,
    ).noting(*quantities.check("the observables over the law"))
