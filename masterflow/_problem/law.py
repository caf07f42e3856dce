"""What a propagator answers."""

from typing import Any

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats


@attrs.frozen(eq=False, kw_only=True)
class Passage:
    """The law of the first step at which the state is outside an open box."""

    mean: float
    variance: float
    probability: float
    survival: Floats | None = None  # at the requested steps
    mean_stderr: float | None = None


@attrs.frozen
class Comb:
    """Lattice sites at ``site + k * spacing``. One step occupies just those ``period`` apart."""

    site: float
    spacing: float
    period: float


@attrs.frozen(eq=False)
class Extent:
    """For each component, a range that holds nearly all the mass at all recorded steps."""

    low: Floats
    high: Floats
    combs: dict[int, Comb] = attrs.Factory(dict)  # by component

    @classmethod
    def union(cls, extents: "list[Extent]") -> "Extent":
        """NaN where none has a finite range."""
        ends = np.array([[x.low, x.high] for x in extents])
        low, high = np.where(np.isfinite(ends), ends, np.nan).swapaxes(0, 1)
        combs = {k: comb for x in extents for k, comb in x.combs.items()}
        return cls(np.fmin.reduce(low), np.fmax.reduce(high), combs)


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
    details: dict[str, Any] = attrs.Factory(dict)  # what was chosen on the way, such as the seed

    def rows(self, chosen: slice) -> "Law":
        """Some of the rows."""
        fields = attrs.asdict(self, recurse=False).items()
        arrays: dict[str, Any] = {k: x[chosen] for k, x in fields if isinstance(x, np.ndarray)}
        return attrs.evolve(self, **arrays)

    def noting(self, **details: Any) -> "Law":
        """The same law, with more details."""
        return attrs.evolve(self, details=details | self.details)
