"""The quantities under laws that are masses on finitely many states."""

from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._problem.law import Extent, Histogram, Law
from masterflow._problem.request import Request

_LEVELS = np.array([1e-5, 0.025, 0.975, 1 - 1e-5])  # of the quantiles that place automatic bins
_MOST_KEPT = 2**25  # masses and values that wait for those bins; with more, solving again is better


class PointMasses:
    """A reader for states given as (component, state)."""

    def __init__(self, request: Request, states: Floats) -> None:
        self.request = request
        self.values = request.measure(states)
        self._binning: Any = self._slots(request) if request.axes else None
        self._orders = np.argsort(self.values, axis=1) if request.wants_extent else None

    def _slots(self, request: Request) -> Any:
        """A sparse (slot, state)."""
        count = self.values.shape[1]
        entries = np.ones(count), (request.slots_of(self.values[None])[0], np.arange(count))
        return scipy.sparse.csr_array(entries, (request.slots, count))

    def law(self, masses: Floats) -> Law:
        """For masses as (row, state)."""
        request, is_finite = self.request, np.isfinite(self.values)
        values, size = np.where(is_finite, self.values, 0.0), request.state_size
        mean = masses @ values.T
        with np.errstate(all="ignore"):
            squares = ((x - m[:, None]) ** 2 for x, m in zip(values, mean.T, strict=True))
            variance = np.transpose([np.vecdot(masses, square) for square in squares])
        covariance = None
        if request.covariance:
            deviations = values[:size] - mean[:, :size, None]
            covariance = (deviations * masses[:, None]) @ deviations.mT
        if not is_finite.all():
            is_spoilt = abs(masses) @ ~is_finite.T > 0
            mean[is_spoilt] = variance[is_spoilt] = np.nan

        def histogram(binned: Request) -> Histogram:
            return Histogram((self._slots(binned) @ masses.T).T)

        is_kept = request.wants_extent and request.rows * self.values.size <= _MOST_KEPT
        return Law(
            mean=mean,
            variance=variance,
            diverged=np.zeros(len(masses)),
            covariance=covariance,
            mass=(self._binning @ masses.T).T if request.axes else None,
            histogram=histogram if is_kept else None,
            extent=self._extent(masses),
        )

    def _extent(self, masses: Floats) -> Extent | None:
        if self._orders is None:
            return None
        ends = []
        for values, order in zip(self.values, self._orders, strict=True):
            below = np.cumsum(masses[:, order], axis=1)[..., None]
            least, low, high, most = values[order[(below > _LEVELS).argmax(axis=1)]].T
            reach = np.where(high > low, 0.75 * (high - low), np.inf)  # a tail must not take all
            ends.append(
                [np.maximum(least, low - reach).min(), np.minimum(most, high + reach).max()]
            )
        return Extent(*np.transpose(ends))


def joined(laws: list[Law]) -> Law:
    """The rows of several laws, one after another."""
    fields = attrs.asdict(laws[0], recurse=False)
    names = [name for name, x in fields.items() if isinstance(x, np.ndarray)]
    rows: dict[str, Any] = {x: np.concatenate([getattr(law, x) for law in laws]) for x in names}
    extents = [law.extent for law in laws if law.extent]

    def histogram(request: Request) -> Histogram:
        return Histogram(np.concatenate([x.histogram(request).mass for x in laws if x.histogram]))

    rows["histogram"] = histogram if all(law.histogram for law in laws) else None
    return attrs.evolve(laws[0], **rows, extent=Extent.union(extents) if extents else None)
