"""The quantities under laws that are masses on finitely many states."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._problem import Extent, Histogram, Law, Passage, Request

Row = tuple[Floats, float]  # the law at one step, and the mass that the edge held in that step

_LEVELS = np.array([1e-5, 0.025, 0.975, 1 - 1e-5])  # of the quantiles that place automatic bins
_LONGEST_TAIL = 0.75  # that those bins cover, as a share of the central 95%; by trial
_MOST_KEPT = 2**25  # masses and values that wait for those bins; with more, solving again is better
_NUMBERS_AT_ONCE = 2**21  # rows times values: 16 MB


class PointMasses:
    """A reader for states given as (component, state)."""

    def __init__(self, request: Request, states: Floats) -> None:
        self.request = request
        self.values = request.measure(states)
        self._binning: Any = self._slots(request) if request.axes else None
        self._orders = np.argsort(self.values) if request.wants_extent else None

    def _slots(self, request: Request) -> Any:
        """The sparse matrix (state, slot) that puts each state in its bin."""
        (slots,) = request.slots_of(self.values[None])
        entries = np.ones(len(slots)), slots, np.arange(len(slots) + 1)
        return scipy.sparse.csr_array(entries, (len(slots), request.slots))

    def batches(self, rows: Iterator[Row]) -> Iterator[tuple[Floats, ...]]:
        """The masses and what is held, for as many rows at a time as are worth reading together."""
        while some := list(itertools.islice(rows, _NUMBERS_AT_ONCE // self.values.size + 1)):
            yield tuple(map(np.array, zip(*some, strict=True)))

    @np.errstate(all="ignore")
    def law(self, masses: Floats, leaked: Floats | None = None) -> Law:
        """For masses as (row, state). Any mass on an infinite value makes its moments NaN."""
        request = self.request
        is_finite = np.isfinite(self.values)
        values = np.where(is_finite, self.values, 0.0)
        mean = masses @ values.T
        deviations = values - mean[..., None]
        weighted = deviations * masses[:, None]
        variance = np.vecdot(weighted, deviations)
        state = slice(request.state_size)
        if not is_finite.all():
            is_spoilt = abs(masses) @ ~is_finite.T > 0
            mean[is_spoilt] = variance[is_spoilt] = np.nan

        def histogram(binned: Request) -> Histogram:
            return Histogram(masses @ self._slots(binned))

        is_kept = request.wants_extent and request.rows * self.values.size <= _MOST_KEPT
        return Law(
            mean=mean,
            variance=variance,
            diverged=np.zeros(len(masses)),
            leaked=leaked,
            covariance=weighted[:, state] @ deviations[:, state].mT if request.covariance else None,
            mass=masses @ self._binning if request.axes else None,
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
            reach = np.where(high > low, _LONGEST_TAIL * (high - low), np.inf)
            ends.append(
                [np.maximum(least, low - reach).min(), np.minimum(most, high + reach).max()]
            )
        return Extent(*np.transpose(ends))


def joined(laws: list[Law]) -> Law:
    """The rows of several laws, one after another."""
    rows: dict[str, Any] = {
        name: np.concatenate([getattr(law, name) for law in laws])
        for name, x in attrs.asdict(laws[0], recurse=False).items()
        if isinstance(x, np.ndarray)
    }
    extents = [law.extent for law in laws if law.extent]
    histograms = [law.histogram for law in laws if law.histogram]
    if len(histograms) == len(laws):
        rows["histogram"] = lambda x: Histogram(np.vstack([read(x).mass for read in histograms]))
    else:
        rows["histogram"] = None
    return attrs.evolve(laws[0], **rows, extent=Extent.union(extents) if extents else None)


def with_passage(
    law: Law, passage: Passage, held: float, curve: Iterable[tuple[Any, float]]
) -> Law:
    """The law on leaving, with that of the time.

    ``curve`` gives the survival and the held mass at each requested step, if there are any.
    """
    leaked = np.array([held])
    if rows := list(curve):
        survival, leaked = np.transpose(rows)
        passage = attrs.evolve(passage, survival=survival)
    return attrs.evolve(law, passage=passage, leaked=leaked, diverged=np.zeros(len(leaked)))


def recorded_steps(request: Request) -> list[int]:
    """The requested steps, of which there may be none."""
    return [] if request.steps is None else request.steps.tolist()
