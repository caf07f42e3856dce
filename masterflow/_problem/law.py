"""What a propagator answers."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem.diagnostic import Diagnostic
from masterflow._problem.request import Request


@attrs.frozen(eq=False)
class Passage:
    """The law of the first step at which the state is outside an open box."""

    mean: float
    variance: float
    probability: float
    survival: Floats | None = None  # at the requested steps
    mean_stderr: float | None = None


@attrs.frozen
class Sublattice:
    """Lattice sites at ``site + k * spacing``. One step occupies just those ``period`` apart."""

    site: float
    spacing: float
    period: float


@attrs.frozen(eq=False)
class Extent:
    """For each component, a range that holds nearly all the mass at all recorded steps."""

    low: Floats
    high: Floats
    sublattices: dict[int, Sublattice] = attrs.Factory(dict)  # by component

    @classmethod
    def union(cls, extents: "list[Extent]") -> "Extent":
        """NaN where none has a finite range."""
        ends = np.array([[x.low, x.high] for x in extents])
        low, high = np.where(np.isfinite(ends), ends, np.nan).swapaxes(0, 1)
        sublattices = {k: sublattice for x in extents for k, sublattice in x.sublattices.items()}
        return cls(np.fmin.reduce(low), np.fmax.reduce(high), sublattices)


@attrs.frozen(eq=False, kw_only=True)
class Law:
    """The law of the quantities. Each array has one row for each recorded step, or a single row."""

    mean: Floats  # (row, component)
    variance: Floats  # (row, component)
    diverged: Floats  # (row,); with a passage, at the requested steps
    covariance: Floats | None = None  # (row, state component, state component)
    mass: Floats | None = None  # (row, slot), as in `Request.slots`
    mean_stderr: Floats | None = None  # (row, component)
    paths: Floats | None = None  # (row, member, component)
    leaked: Floats | None = None  # as `diverged`
    extent: Extent | None = None
    passage: Passage | None = None
    # With `Request.wants_extent`: the mass in bins that are chosen later, without solving again.
    histogram: Callable[[Request], tuple[Floats, list[Diagnostic]]] | None = None
    diagnostics: tuple[Diagnostic, ...] = ()
    details: dict[str, Any] = attrs.Factory(dict)  # what was chosen on the way, such as the seed

    def rows(self, chosen: slice) -> "Law":
        """Some of the rows."""
        fields = attrs.asdict(self, recurse=False).items()
        arrays: dict[str, Any] = {k: x[chosen] for k, x in fields if isinstance(x, np.ndarray)}
        return attrs.evolve(self, **arrays)

    def noting(self, *diagnostics: Diagnostic, **details: Any) -> "Law":
        """The same law, with more diagnostics and details."""
        found = self.diagnostics + diagnostics
        return attrs.evolve(self, diagnostics=found, details=self.details | details)

    def masked(self) -> "Law":
        """With NaN for the moments of the rows in which any member has diverged."""
        unknown = np.where(self.diverged > 0, np.nan, 0.0)
        moments = {x: getattr(self, x) for x in ("mean", "variance", "covariance", "mean_stderr")}
        return attrs.evolve(
            self, **{k: (x.T + unknown).T for k, x in moments.items() if x is not None}
        )

    def binned(self, request: Request) -> "Law":
        """With the mass in the bins of a request, from `histogram`."""
        assert self.histogram
        mass, diagnostics = self.histogram(request)
        return attrs.evolve(self, mass=mass, histogram=None).noting(*diagnostics)
