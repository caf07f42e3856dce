"""The quantities under laws that are masses on finitely many states."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.quantiles import BULK_LEVELS, bulk, first_reaching, lowered, running_mass
from masterflow._problem import Extent, Histogram, Law, Passage, Request

Row = tuple[Floats, float]  # the law at one step, and the mass that the edge held in that step

RIPPLE = np.array([[0], [-1e-6], [1e-6]])  # by how much a grid may miss a level, with any cells
_MOST_KEPT = 2**25  # masses and values that wait for automatic bins; with more, it solves again
_NUMBERS_AT_ONCE = 2**21  # rows times values: 16 MB


class PointMasses:
    """A reader for states given as (component, state)."""

    def __init__(self, request: Request, states: Floats) -> None:
        self.request = request
        self.values = request.measure(states)
        self._binning: Any = self._slots(request) if request.axes else None
        self.blur: Floats | None = None  # how far each value may be from those that it stands for

    @functools.cached_property
    def _orders(self) -> Integers:
        return np.argsort(self.values)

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
        law = Law(
            mean=mean,
            variance=variance,
            diverged=np.zeros(len(masses)),
            leaked=leaked,
            covariance=weighted[:, state] @ deviations[:, state].mT if request.covariance else None,
            mass=masses @ self._binning if request.axes else None,
            histogram=histogram if is_kept else None,
        )
        if request.wants_extent:
            law = attrs.evolve(law, extent=Extent(*bulk(self._read(masses, BULK_LEVELS)[0])))
        return self._with_quantiles(law, masses) if request.quantiles else law

    def _read(self, masses: Floats, levels: Floats) -> tuple[Floats, Floats]:
        """The quantiles and their blur, as (row, level, component)."""
        spend(in_numpy(8, len(masses) * self.values.size))
        found = (x[first_reaching(running_mass(masses[:, x]), lowered(levels))] for x in self._orders)
        places = np.arange(len(self.values)), np.stack([*found], axis=-1)
        return self.values[places], np.zeros(1) if self.blur is None else self.blur[places]

    def _with_quantiles(self, law: Law, masses: Floats) -> Law:
        levels = self.request.levels + RIPPLE * (self.blur is not None)
        values, blur = np.broadcast_arrays(*self._read(masses, levels.ravel()))
        is_unknown = abs(masses) @ np.isnan(self.values).T > 0
        values = np.where(is_unknown[:, None], np.nan, values).reshape(len(masses), *levels.shape, -1)
        return with_slack(law, values, blur.reshape(values.shape)[:, :1])


def with_slack(law: Law, values: Floats, blur: Floats | float = 0.0) -> Law:
    """From quantiles at levels that are moved by `RIPPLE`, as (row, move, level, component)."""
    slack = np.where(values[:, 1:] == values[:, :1], 0.0, abs(values[:, 1:] - values[:, :1]))
    return attrs.evolve(law, quantiles=values[:, 0], slack=slack + blur)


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
