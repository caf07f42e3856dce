"""Autocovariances about a fixed point: a fluctuation decays as a disturbance does (Onsager, 1931).

With the rates A of a step and the covariance S, ``C(k) = (1 + A)**k S``. That needs independent
data, and holds for quantities that are affine in the state.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._expansion.next_term import TINY, Correction, offsets
from masterflow._expansion.observables import degrees_of
from masterflow._expansion.probes import PROBES, Probes
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stepping import power_of
from masterflow._problem import Law, Problem, Request, Uncertainty
from masterflow._problem.lags import with_autocovariance
from masterflow._sources import is_dependent

_MARGIN = 2  # on the effect of the next order; found by trial


def reasons_against_lags(name: str, problem: Problem, request: Request) -> Iterator[str]:
    """Those that lie in the model or the observables."""
    if any(map(is_dependent, problem.increment_graph.needed.values())):
        yield f"{name} takes `lags` for independent data only."
    if degrees_of(request).max() > 1:
        yield f"{name} takes `lags` only if each observable is affine in the state."


def with_regression(
    law: Law, request: Request, probes: Probes, covariance: Floats, correction: Correction
) -> Law:
    """Its error is from the next order: the mean slope under the law, and the covariance's term."""
    assert request.lags is not None
    lags = request.lags
    point = correction.mean
    size = len(point)
    gradients = (request.measure(point[:, None] + np.eye(size)) - request.measure(point[:, None])).T

    def regression(rates: Floats, covariance: Floats) -> Law:
        own = attrs.evolve(law, variance=np.vecdot(gradients.T, gradients.T @ covariance)[None])
        advance = power_of(np.eye(size) + rates)
        partners = request.quantities.partners
        return with_autocovariance(own, lags, partners, gradients, covariance @ gradients, advance)

    rates = correction.rates
    found = regression(rates, covariance)
    # A higher order leaves only a share of the correction, as it does in the variances.
    left = law.errors.variance[0, :size] / (_MARGIN * abs(correction.spread.diagonal()) + TINY)
    others = [regression(rates, covariance + min(left.max(), 1.0) * correction.spread)]
    if not probes.is_affine:
        gains = probes.problem.gains_at(0)
        points = point + correction.shift + offsets(covariance, PROBES)
        slope = np.mean([probes.field.slope_beside(x) for x in points], axis=0)
        others.append(regression(gains[:, None] * slope, covariance))
        # The curvature of the drift passes a fluctuation on to its square, and back.
        slower = 1 - min(correction.curvature**2, 0.5)
        others.append(regression(slower * rates, covariance))
    errors = np.array([Uncertainty.between(found, x).autocovariance for x in others]).sum(axis=0)
    errors = np.maximum.accumulate(errors[:, ::-1], axis=1)[:, ::-1]  # each passes through 0
    return attrs.evolve(law, autocovariance=found.autocovariance).at_least(
        autocovariance=_MARGIN * errors
    )
