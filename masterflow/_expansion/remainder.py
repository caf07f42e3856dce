"""How far the series is from its sum, from the first `Correction` at a few checked steps.

Means gain a power of the gain at each odd order, and variances at each even one. Let p be the
parameter of the series. Of the Gaussian's error, order j leaves the share ``(2 p)**((j + 1) // 2)``
in a mean or a skewness, and ``(2 p)**(j // 2)`` in a variance or a kurtosis.
"""

import attrs
import numpy as np

from masterflow._expansion.next_term import (
    MOST_KURTOSIS,
    Correction,
    in_the_tails,
    observed,
    offsets,
)
from masterflow._expansion.observables import degrees_of
from masterflow._expansion.probes import PROBES
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import between
from masterflow._problem import Law, Request, Uncertainty

EXACT = 1_000  # as an order: that of moments which close
_NOTABLE = 5e-3  # a smaller term may grow by accident, and does no harm; found by trial
_GROWING = 2  # the cumulants of a law that is still growing are up to twice those of a settled one


def next_term(sizes: Floats) -> Floats:
    """From the relative sizes of a series' terms, as (row, term), that of the next.

    Each is smaller than the last by one power of the gain. Where they grow, it is the last.
    """
    if sizes.shape[1] < 2:
        return np.zeros(len(sizes))
    before, last = np.nan_to_num(sizes[:, -2:], nan=1e100, posinf=1e100).T
    return np.asarray(last * np.minimum(last / np.maximum(before, _NOTABLE), 1.0))


def in_pairs(sizes: Floats) -> Floats:
    """The last two whole powers of the gain, from sizes by order: odd orders often vanish."""
    rows, count = sizes.shape
    if count == 1:
        return sizes
    padded = np.hstack([np.ones((rows, 2)), np.zeros((rows, max(3 - count, 0))), sizes[:, 1:]])
    return np.asarray(padded[:, -4:].reshape(rows, 2, 2).max(axis=2))


@np.errstate(all="ignore")
def along_steps(
    law: Law, steps: Integers, checked: Integers, errors: Floats, sizes: Floats
) -> Uncertainty:
    """At all steps, from the errors (step, statistic, component) and variances at checked ones.

    An error is carried as a share of the width or the variance, which may fall by decades.
    """

    def scales(variance: Floats) -> Floats:
        return np.stack([np.sqrt(abs(variance)), abs(variance)], axis=1)

    shares = between(steps, checked, np.where(errors != 0, errors / scales(sizes), 0.0))
    # Where the error is as large as the figure, it is no share of that.
    found = np.where(shares < 1, shares * scales(law.variance), between(steps, checked, errors))
    return Uncertainty(*found.swapaxes(0, 1))


def _shares_left(parameter: float, order: int) -> Floats:
    """Of the Gaussian's error in an odd cumulant, and in an even one."""
    return np.power(min(parameter, 1.0), [(order + 1) // 2, order // 2])


def _errors(
    request: Request, degrees: Floats, correction: Correction, order: int, shape_order: int
) -> Floats:
    """Those of one law, as (statistic, component)."""
    parameter = 2 * correction.parameter
    left = np.zeros(2) if order == EXACT else _shares_left(parameter, order)
    errors = np.zeros((2, len(degrees)))
    if request.graph.outputs:
        moments, shape = correction.of_observables(request)
        # The mean of a polynomial needs the moments up to its degree, and its variance twice that.
        known_degree = shape_order + 2 if order == EXACT else 2
        shape *= np.outer([1, 2], degrees) > known_degree
        errors = moments * left[1] + shape * _shares_left(parameter, shape_order)[1]
    errors[:, : request.state_size] = left[:, None] * correction.of_state()
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def _dropped(correction: Correction, order: int) -> Floats:
    """The skewness and the kurtosis that a series of this order leaves out."""
    skewness = correction.skewness.max()
    parameter = max(2 * correction.parameter, skewness**2, correction.kurtosis)
    dropped = _GROWING * _shares_left(parameter, order) * [skewness, correction.kurtosis]
    return np.asarray(np.nan_to_num(dropped, nan=MOST_KURTOSIS, posinf=MOST_KURTOSIS))


def _nonlinear_share(request: Request, gaussian: Correction) -> Floats:
    """Of each quantity's spread. Only that share feels the shape of the law."""
    v = offsets(gaussian.covariance, PROBES)
    values, ahead, behind = request.measure((gaussian.mean + np.array([v, v / 2, -v / 2])).mT)
    residual = values - (ahead - behind)
    return np.asarray(np.nan_to_num(residual.std(axis=1) / values.std(axis=1), nan=1.0))


def _distance(shape: Floats) -> Floats:
    """A bound on the root of the chi-squared divergence of a law from its Gaussian, as (row, 1).

    ``shape`` is the skewness and the kurtosis. By Cauchy and Schwarz, the mean of any function is
    off by at most its spread times this.
    """
    return np.asarray(shape @ np.array([[6], [24]]) ** -0.5)


def _of_rare_events(law: Law, size: int, degrees: Floats, tails: Floats) -> Uncertainty:
    """For observables that are no polynomials, from `in_the_tails` as (row, 3, component)."""
    assert law.uncertainty
    assert law.dropped is not None

    def largest(shares: Floats) -> Floats:
        return np.asarray(np.nan_to_num(shares[:, :size], posinf=0).max(axis=1, keepdims=True))

    rarity, event, shift = tails.swapaxes(0, 1)
    skewness, kurtosis = law.dropped.T[..., None]
    width = np.sqrt(abs(law.variance))
    # The errors of the state's means and variances move the tails too.
    distance = _distance(law.dropped) + largest(law.uncertainty.mean / width)
    distance += largest(law.uncertainty.variance / width**2) / np.sqrt(2)
    error = np.isinf(degrees) * rarity * (distance * width + (kurtosis + skewness**2) * shift)
    return Uncertainty(np.nan_to_num(error), np.nan_to_num(error * event))


@np.errstate(all="ignore")
def with_remainder(
    law: Law,
    request: Request,
    checked: Integers,
    corrections: list[Correction],
    order: int,
    shape_order: int,
    of_clock: Floats | float = 0.0,
    of_start: Floats | None = None,
) -> Law:
    """The law with the errors of its series, from the corrections at the checked steps.

    Its means and variances are right through ``order``, and its shape through ``shape_order``.
    ``of_clock`` holds further errors at the checked steps. ``of_start`` is the skewness and the
    kurtosis that a random start leaves in each row.
    """
    degrees = degrees_of(request)
    errors = np.array([_errors(request, degrees, x, order, shape_order) for x in corrections])
    if request.steps is None:
        steps = checked
        law = law.uncertain_by(Uncertainty(*errors.swapaxes(0, 1)))
    else:
        steps = request.steps
        variances = np.array([observed(request, x.mean, x.root)[1] for x in corrections])
        law = law.uncertain_by(along_steps(law, steps, checked, errors + of_clock, variances))

    dropped = between(steps, checked, np.array([_dropped(x, shape_order) for x in corrections]))
    law = attrs.evolve(law, dropped=dropped if of_start is None else dropped + of_start)
    if np.isinf(degrees).any():
        tails = np.array([in_the_tails(request, x.mean, x.root) for x in corrections])
        rare = _of_rare_events(law, request.state_size, degrees, between(steps, checked, tails))
        law = law.uncertain_by(rare)
    if of_start is None:
        return law
    nonlinear = np.max([_nonlinear_share(request, x) for x in corrections], axis=0)
    share = np.minimum(2 * nonlinear, 1) * _distance(of_start)
    variance = abs(law.variance)
    errors = share * [(degrees > 2) * np.sqrt(variance), (degrees > 1) * 4 * variance]
    return law.uncertain_by(Uncertainty(*np.nan_to_num(errors)))
