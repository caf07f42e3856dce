"""Autocovariances from the hierarchy of monomials, for any data and any observable.

For a quantity f, the means of ``m(n + k) f(n)`` over the monomials m obey the same equations in k
as the means of m do in n. They begin at k = 1, from stationary moments of a higher degree, since
f may read the datum of the step in between.
"""

import attrs
import numpy as np
import scipy

from masterflow._cost import PYTHON_CALL, spend
from masterflow._errors import UnsupportedError
from masterflow._moments.hierarchy import TERMS_PER_MOMENT, Hierarchy, monomials, require_moments
from masterflow._moments.polynomials import PolynomialStep, plus, times, variable
from masterflow._moments.relaxation import NEUTRAL
from masterflow._numerics.arrays import Floats
from masterflow._numerics.chains.stepping import power_of
from masterflow._problem import Law, Request, Uncertainty
from masterflow._problem.lags import with_autocovariance
from masterflow._propagators.exact_moments.readout import AMPLIFIED, with_quadrature_errors

_STEPS = 40  # implicit ones, each of which gains some digits; as many as `settle` may take


def _at_rest(hierarchy: Hierarchy, gains: Floats) -> Floats:
    """The unknowns in the long run."""
    degree = int(hierarchy.degrees.max())
    if any(hierarchy.growth(gains, k + 1) > NEUTRAL for k in range(degree)):
        raise UnsupportedError(
            f"A moment of degree {degree} grows without bound, so there is no autocovariance.",
            "See analysis.stability_limit for the largest gain.",
        )
    if not degree:
        return hierarchy.start(is_settled=True)
    steps = hierarchy.towards_rest(gains, degree)
    return [next(steps) for _ in range(_STEPS)][-1]


def with_lags(law: Law, step: PolynomialStep, request: Request) -> Law:
    """For the law of the kept components. One with an infinite variance has NaN past lag 0."""
    assert request.lags is not None
    lags = request.lags
    gains = step.rule.problem.gains(np.zeros(1, int))[0]
    quantities = monomials(step.size, 1) + step.observed
    origin = np.pad(step.origin, (0, len(step.observed)))
    means = law.mean[0] - origin[request.kept]
    deviations = [plus(quantities[k], {0: -x}) for k, x in zip(request.kept, means, strict=True)]
    is_lost = np.isinf(law.variance[0] + law.variance[0, request.partners])
    deviations = [{0: 1.0} if lost else x for x, lost in zip(deviations, is_lost, strict=True)]
    reads_data = any(x >= variable(step.size) for own in deviations for x in own)
    is_affine = all(step.degree(x) <= 1 for x in deviations)
    if step.rule.problem.batch > 1 and (reads_data or not is_affine):
        raise UnsupportedError(
            "With a minibatch, `lags` needs observables that are affine and read no data."
        )
    later = Hierarchy(step, [*deviations, {0: 1.0}])  # never with an empty readout
    stepped = later.after_a_step(gains)
    terms = sum(map(len, deviations)) * sum(map(len, stepped))
    require_moments(terms // TERMS_PER_MOMENT)
    spend(PYTHON_CALL * terms / 2)
    wanted = [times(x, x) for x in deviations] + [times(x, y) for y in deviations for x in stepped]
    higher = Hierarchy(step, wanted)

    def solved(later: Hierarchy, higher: Hierarchy) -> Law:
        now = _at_rest(higher, gains)
        sums = (higher.arrivals @ now).reshape(len(wanted), -1)  # by the state of the chain
        variance = sums[: len(deviations)].sum(axis=1)
        weighted = sums[len(deviations) :].reshape(len(deviations), -1).T
        readout = later.readout.toarray()[:-1].T
        power = power_of(later.change(gains) + scipy.sparse.eye_array(len(readout)))
        own = attrs.evolve(law, variance=variance[None])
        return with_autocovariance(own, lags, request.partners, readout, weighted, power, start=1)

    found = solved(later, higher)
    rounding = Uncertainty.between(found, solved(later.nudged(), higher.nudged())).autocovariance
    undefined = np.where(lags == 0, np.inf, np.nan)[:, None]
    assert found.autocovariance is not None
    law = attrs.evolve(law, autocovariance=np.where(is_lost, undefined, found.autocovariance))
    rounding = np.where(is_lost, np.inf, rounding)
    law = law.uncertain_by(
        Uncertainty(0 * law.mean, 0 * law.mean, autocovariance=AMPLIFIED * rounding)
    )
    return with_quadrature_errors(law, step.quadratures)
