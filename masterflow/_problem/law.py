"""What a propagator answers."""

from collections.abc import Callable, Set
from typing import Any

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem.diagnostic import Diagnostic
from masterflow._problem.request import Request

TOLERATED = 0.1  # theory warns of an uncertainty past this share of its scale
ROUNDING = 1e-12  # the relative error of a long chain of exact operations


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


@attrs.frozen(eq=False)
class Uncertainty:
    """How far a law's figures may be from those of the recursion. NaN is no estimate."""

    mean: Floats  # (row, component)
    variance: Floats
    passage: float = 0.0  # of its mean time

    @classmethod
    @np.errstate(invalid="ignore")
    def between(cls, first: "Law", second: "Law") -> "Uncertainty":
        """The distances between two answers to one request."""

        def distance(a: Any, b: Any) -> Any:
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            return np.nan_to_num(np.where(is_same, 0.0, abs(a - b)), nan=np.inf, posinf=np.inf)

        times = (x.passage.mean if x.passage else 0.0 for x in (first, second))
        spreads = distance(first.variance, second.variance)
        return cls(distance(first.mean, second.mean), spreads, float(distance(*times)))

    @classmethod
    def relative(cls, law: "Law", share: Any) -> "Uncertainty":
        """A share of each standard deviation, variance and passage time; with their rounding."""
        time: Any = law.passage.mean if law.passage else 0.0
        mean, variance, time = (
            np.nan_to_num(np.abs(x), posinf=0.0) for x in (law.mean, law.variance, time)
        )
        share = np.minimum(share + ROUNDING, 1e100)
        shift = share * np.sqrt(variance) + ROUNDING * mean
        return cls(shift, share * variance, float(np.max(share) * time))

    def __add__(self, other: "Uncertainty") -> "Uncertainty":
        passage = self.passage + other.passage
        return Uncertainty(self.mean + other.mean, self.variance + other.variance, passage)

    def __rmul__(self, factor: float) -> "Uncertainty":
        return Uncertainty(factor * self.mean, factor * self.variance, factor * self.passage)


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
    uncertainty: Uncertainty | None = None
    relaxation: float = np.nan  # the steps in which a stationary law forgets a disturbance
    work: float = 0.0  # the counted seconds that it took
    resolution: float = 1e-7  # a spread below this share of a quantity's size may be rounding
    ignores_noise: bool = False  # by design, so that only its path is judged
    sees_one_well: bool = False  # a stationary law knows nothing of wells that it does not reach
    ignores_start: bool = False  # the user chose the basin of a stationary law
    # With `Request.wants_extent`: the mass in bins that are chosen later, without solving again.
    histogram: Callable[[Request], tuple[Floats, list[Diagnostic]]] | None = None
    # Whether a lattice has sites at a jump of the rule, where a simulation's rounding decides.
    has_ties: Callable[[], bool] | None = None
    diagnostics: tuple[Diagnostic, ...] = ()
    details: dict[str, Any] = attrs.Factory(dict)  # what was chosen on the way, such as the seed

    def rows(self, chosen: slice | Integers) -> "Law":
        """Some of the rows."""
        fields = attrs.asdict(self, recurse=False).items()
        arrays: dict[str, Any] = {k: x[chosen] for k, x in fields if isinstance(x, np.ndarray)}
        if errors := self.uncertainty:
            own = errors.mean[chosen], errors.variance[chosen]
            arrays["uncertainty"] = Uncertainty(*own, errors.passage)
        return attrs.evolve(self, **arrays)

    def has(self, codes: Set[str]) -> bool:
        """Whether a diagnostic has one of these."""
        return any(x.code in codes for x in self.diagnostics)

    def narrowed(self, request: Request) -> "Law":
        """With only the kept components."""
        if self.mean.shape[1] == len(request.kept):
            return self
        kept, crossed, errors = request.kept, request.kept[: request.crossed], self.uncertainty
        own = {x: getattr(self, x) for x in ("mean", "variance", "mean_stderr", "paths")}
        own = {name: x[..., kept] for name, x in own.items() if x is not None}
        if self.covariance is not None:
            own["covariance"] = self.covariance[:, crossed[:, None], crossed]
        if errors:
            own["uncertainty"] = Uncertainty(
                errors.mean[:, kept], errors.variance[:, kept], errors.passage
            )
        return attrs.evolve(self, **own)

    def noting(self, *diagnostics: Diagnostic, **details: Any) -> "Law":
        """The same law, with more diagnostics and details."""
        found = self.diagnostics + diagnostics
        return attrs.evolve(self, diagnostics=found, details=self.details | details)

    def uncertain_by(self, *errors: Uncertainty) -> "Law":
        """With these added to its uncertainty."""
        total = self.uncertainty or Uncertainty.relative(self, 0.0)
        return attrs.evolve(self, uncertainty=sum(errors, total))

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
