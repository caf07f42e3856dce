"""How far two answers to one request are apart."""

from typing import Any

import attrs
import numpy as np

from masterflow._grids.basins import Basins
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Uncertainty

TOLERABLE = 5e-3  # a larger relative change between grids is worth a finer one
# These keep what hardly matters from driving the refinement, and were found by trial.
_MINOR = 0.1  # the weight of an observable's variance, a quantile and an autocovariance
_AT_THE_EXIT = 1 / 3  # the weight of the moments on leaving, which a thin layer decides
_LEAST_VARIANCE = 1e-4  # as a share of the largest at any step
_LEAST_SPREAD = 1e-7  # as a share of the mean
_LEAST_MASS = 1e-9  # that moves in or out of a bin


@attrs.frozen
class Change:
    """The largest relative changes between two grids."""

    size: float = 0.0  # of all but the variances of observables
    minor: float = 0.0  # of those
    shape: float = 0.0  # of a density or a survival curve
    gap: Uncertainty | None = None  # figure by figure; None if `size` is only a guess

    @property
    def is_notable(self) -> bool:
        """Whether any figure changes by more than is tolerable."""
        return max(self.size, self.minor) > TOLERABLE

    def times(self, factor: float) -> "Change":
        """Scaled, as the sum of all further changes is."""
        gap = self.gap and factor * self.gap
        return Change(factor * self.size, self.minor, factor * self.shape, gap)

    def uncertainty(self, law: Law) -> Uncertainty:
        """With a margin. One figure may stand still by accident, so each shares in the largest."""
        if self.gap is None:
            return Uncertainty.relative(law, self.size)
        return 2 * self.gap + Uncertainty.relative(law, min(self.size, TOLERABLE) / 2)

    @np.errstate(all="ignore")
    def with_infinite_moments(self, law: Law) -> Law:
        """The law with the uncertainty inf for each moment that changes notably."""
        gap = self.gap or self.uncertainty(law)
        return law.at_least(
            mean=np.where(gap.mean / np.sqrt(law.variance) > TOLERABLE, np.inf, np.nan),
            variance=np.where(gap.variance / law.variance > TOLERABLE, np.inf, np.nan),
        )


def _largest(difference: Any, scale: Floats | float) -> float:
    """What is not finite on both grids has its own warning."""
    return float(np.fmax.reduce(abs(difference) / (scale + 1e-300), axis=None, initial=0.0))


def _of_moments(old: Law, new: Law, size: int) -> tuple[float, float]:
    """In standard deviations: `Change.size` and `Change.minor`, for a state of this size."""
    variance = np.maximum(abs(old.variance), abs(new.variance))
    variance = np.maximum(variance, _LEAST_VARIANCE * np.fmax.reduce(variance, initial=0.0))
    variance += (_LEAST_SPREAD * new.mean) ** 2 + 1e-24
    spread = np.sqrt(variance)
    growth = new.variance - old.variance
    sizes = [_largest(new.mean - old.mean, spread), _largest(growth[:, :size], variance[:, :size])]
    if old.covariance is not None and new.covariance is not None:
        scale = spread[:, :size, None] * spread[:, None, :size]
        sizes.append(_largest(new.covariance - old.covariance, scale))
    return max(sizes), _MINOR * _largest(growth[:, size:], variance[:, size:])


@np.errstate(all="ignore")
def change(basins: Basins, old: Law, new: Law, *, moments: bool = True) -> Change:
    """A density counts by the mass that moves, and beside its peak."""
    gap = Uncertainty.between(old, new)
    request = basins.request
    if basins.records_start:  # the start may be a spike, or have corners
        old = old.rows(slice(1, None))
        new = new.rows(slice(1, None))
    size, minor = _of_moments(old, new, request.state_size) if moments else (0.0, 0.0)
    if old.quantiles is not None and new.quantiles is not None:
        moved = new.quantiles - old.quantiles
        size = max(size, _MINOR * _largest(moved, np.ptp(new.quantiles, axis=1, keepdims=True)))
    if new.autocovariance is not None and moments:
        variance = np.maximum(new.variance, new.variance[:, request.quantities.partners])
        size = max(size, _MINOR * _largest(gap.autocovariance, variance[:, None]))
    shape = np.max(gap.survival)
    if old.mass is not None and new.mass is not None:
        moved = np.maximum(abs(new.mass - old.mass) - _LEAST_MASS, 0.0)
        volumes = request.volumes.ravel()
        peaks = (abs(new.mass[:, :-1]) / volumes).max(axis=1, keepdims=True)
        shape = moved.sum(axis=1).max(initial=_largest(moved[:, :-1] / volumes, peaks))
    if new.passage:
        time = _largest(gap.passage, max(new.passage.mean, 1.0))
        size = max(_AT_THE_EXIT * size, time, gap.passage_probability)
    return Change(float(max(size, shape)), minor, float(shape), gap)
