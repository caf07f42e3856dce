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
from masterflow._problem import Extent, Histogram, Law, Passage, Request, Uncertainty

Row = tuple[Floats, float]  # the law at one step, and the mass that the edge held in that step

_MOST_KEPT = 2**25  # masses and values that wait for automatic bins; with more, it solves again
_NUMBERS_AT_ONCE = 2**21  # rows times values: 16 MB


class PointMasses:
    """A reader for states given as (component, state)."""

    def __init__(self, request: Request, states: Floats) -> None:
        self.request = request
        self.values = request.measure(states)
        self._binning: Any = self._slots(request) if request.axes else None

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
    def moments(self, masses: Floats, leaked: Floats | None = None) -> Law:
        """With any bins, for masses as (row, state). Any mass on an inf makes its moments NaN."""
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
        if not request.wants_extent:
            return law
        # Splines ring beyond the end of a law, by about their negative mass.
        ripple = -np.minimum(masses, 0).sum(axis=1, keepdims=True)
        levels = np.maximum(BULK_LEVELS, ripple.clip(max=BULK_LEVELS[1]))
        return attrs.evolve(law, extent=Extent(*bulk(self._all_quantiles(masses, levels))))

    def law(self, masses: Floats, leaked: Floats | None = None) -> Law:
        """As `moments`, with the quantiles of masses that lie just on the states."""
        law = self.moments(masses, leaked)
        if not self.request.quantiles:
            return law
        quantiles = self._all_quantiles(masses, self.request.levels)
        slack = np.zeros((len(masses), 2, *quantiles.shape[1:]))
        return attrs.evolve(law, quantiles=quantiles, slack=slack)

    def quantiles(self, component: int, masses: Floats, levels: Floats) -> Floats:
        """As (row, level). Any mass on a value that is NaN makes them NaN."""
        spend(in_numpy(6, masses.size))
        values = self.values[component]
        order = self._orders[component]
        below = running_mass(masses[:, order])
        places = order[first_reaching(below, lowered(levels))]
        is_spoilt = masses[:, np.isnan(values)].any(axis=1, keepdims=True)
        return np.where(is_spoilt & (not self.request.wants_extent), np.nan, values[places])

    def _all_quantiles(self, masses: Floats, levels: Floats) -> Floats:
        return np.dstack([self.quantiles(k, masses, levels) for k in range(len(self.values))])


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
        rows["histogram"] = lambda x: _joined_histograms([read(x) for read in histograms])
    else:
        rows["histogram"] = None
    if laws[0].uncertainty:
        errors: dict[str, Any] = {
            name: np.concatenate(
                [getattr(x.errors, name) + np.zeros(x.figures[name].shape) for x in laws]
            )
            for name in laws[0].figures
        }
        rows["uncertainty"] = Uncertainty(**errors)
    found = tuple(dict.fromkeys(x for law in laws for x in law.diagnostics))
    extent = Extent.union(extents) if extents else None
    return attrs.evolve(laws[0], **rows, extent=extent, diagnostics=found)


def _joined_histograms(parts: list[Histogram]) -> Histogram:
    errors = np.vstack([x.error + np.zeros(x.mass.shape) for x in parts])
    found = [diagnostic for x in parts for diagnostic in x.diagnostics]
    return Histogram(np.vstack([x.mass for x in parts]), found, errors)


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
