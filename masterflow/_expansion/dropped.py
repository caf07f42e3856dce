"""The skewness and kurtosis that a series drops, and what they do in the tails.

An observable that only a rare state moves, such as the chance of a large weight, is decided where
the Gaussian is worst and where the probes of `next_term` do not reach.
"""

import attrs
import numpy as np

from masterflow._expansion.next_term import Correction, observed_values, offsets
from masterflow._expansion.observables import observables
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import between
from masterflow._problem import Law, Request, Uncertainty

_MARGIN = 2  # the cumulants of a law that is still growing are up to twice those of a settled one
_RARE = 100  # the kurtosis of an event with the chance 1%
_WIDTHS = np.array([2.0, 4.0, 16.0])  # of wider Gaussians, which stand for a heavier tail


def _dropped(correction: Correction, order: int) -> Floats:
    """Each power of the gain that is kept makes them smaller by the parameter of the series."""
    shape = np.array([correction.defect.skewness.max(), correction.defect.kurtosis.max()])
    small = min(max(2 * correction.parameter, shape[0] ** 2, shape[1]), 1.0)
    kept = np.array([(order + 1) // 2, order // 2])
    return np.asarray(np.nan_to_num(_MARGIN * shape * small**kept, nan=1e3, posinf=1e3))


def in_the_tails(request: Request, mean: Floats, covariance: Floats) -> Floats:
    """Three numbers for each component, under a Gaussian.

    They are how nearly it is a rare event, from 0 to 1; the size of that event; and the shift of
    its mean for each unit of kurtosis. A share q of a Gaussian that is r times as wide adds the
    kurtosis ``3 q (r**2 - 1)**2``.
    """
    usual = observed_values(request, mean, covariance)
    centre = np.median(usual, axis=1, keepdims=True)
    squares = (usual - centre) ** 2
    kurtosis = np.mean(squares**2, axis=1) / np.mean(squares, axis=1) ** 2
    rarity = np.nan_to_num(np.minimum(kurtosis / _RARE, 1) ** 2, nan=1.0)
    wider = [observed_values(request, mean, r**2 * covariance) for r in _WIDTHS]
    moves = np.nan_to_num(abs(wider - centre), posinf=0)
    moves[-1] *= ~moves[-2].any(axis=-1, keepdims=True)  # the widest only finds what no other does
    shifts = moves.mean(axis=-1) / (3 * (_WIDTHS[:, None] ** 2 - 1) ** 2)
    first = moves[moves.any(axis=-1).argmax(axis=0), np.arange(len(centre))]
    size = np.nan_to_num(np.sum(first**2, axis=1) / first.sum(axis=1))
    return np.array([rarity, size, shifts.max(axis=0)])


def _curved(request: Request, mean: Floats, covariance: Floats) -> Floats:
    """The share of each component's spread that is not linear, and so feels the law's shape."""
    ways = offsets(covariance)
    values, ahead, behind = (request.measure((mean + k * ways).T) for k in (1, 0.5, -0.5))
    residual = values - (ahead - behind)
    return np.asarray(np.nan_to_num(residual.std(axis=1) / values.std(axis=1), nan=1.0))


@np.errstate(all="ignore")
def with_dropped(
    law: Law,
    request: Request,
    checked: Integers,
    corrections: list[Correction],
    order: int,
    of_start: Floats | float = 0.0,
) -> Law:
    """For a series whose shape is right through ``order``, with corrections at the checked steps.

    ``of_start`` is the skewness and the kurtosis that a random start leaves in each row.
    """
    steps = checked if request.steps is None else request.steps
    dropped = between(steps, checked, np.array([_dropped(x, order) for x in corrections]))
    law = attrs.evolve(law, dropped=(dropped := dropped + of_start))
    degrees = np.zeros(request.quantities.size)
    for observable in observables(request):
        degrees[observable.here] = observable.degree
    if degrees.max() < 2 or not law.uncertainty:
        return law
    size, spread = request.state_size, np.sqrt(abs(law.variance))
    # By Cauchy and Schwarz, a mean is off by at most its spread times the root of chi-squared.
    skewness, kurtosis = (np.zeros(dropped.shape) + of_start).T[..., None]
    chi = skewness / 6**0.5 + kurtosis / 24**0.5
    mean, variance = (degrees > 2) * chi * spread, 4 * (degrees > 1) * chi * spread**2
    if np.any(of_start):
        curved = np.array([_curved(request, x.mean, x.covariance) for x in corrections])
        mean, variance = np.minimum(2 * curved.max(axis=0), 1) * np.array([mean, variance])
    if np.isinf(degrees).any():
        found = np.array([in_the_tails(request, x.mean, x.covariance) for x in corrections])
        rarity, event, shift = between(steps, checked, found).swapaxes(0, 1)
        skewness, kurtosis = dropped.T[..., None]
        bias, stretch = (
            np.nan_to_num(x / spread**k, posinf=0)[:, :size].max(axis=1, keepdims=True)
            for k, x in enumerate([law.uncertainty.mean, law.uncertainty.variance], 1)
        )
        chi = bias + stretch / 2**0.5 + skewness / 6**0.5 + kurtosis / 24**0.5
        rare = np.isinf(degrees) * rarity * (chi * spread + (kurtosis + skewness**2) * shift)
        mean, variance = mean + rare, variance + rare * event
    return law.uncertain_by(Uncertainty(np.nan_to_num(mean), np.nan_to_num(variance)))
