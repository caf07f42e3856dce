"""What a propagator answers."""

import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.cells import cell_errors
from masterflow._problem.diagnostic import Diagnostic
from masterflow._problem.request import Request

TOLERATED = 0.1  # theory warns of an uncertainty past this share of its scale
ROUNDING = 1e-12  # the relative error of some thousands of operations, each good to 1e-16
FAR = 6  # standard errors, which chance passes once in a billion times
_FLAT = 0.8  # the width of two of them over that of `FAR`; where there is a density, it is 1/3
# The arrays of a law, or of its uncertainty, whose last axis is the component.
_BY_COMPONENT = "mean", "variance", "quantiles", "slack", "autocovariance", "mean_stderr", "paths"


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
        ends[~np.isfinite(ends)] = np.nan
        sublattices = {k: sublattice for x in extents for k, sublattice in x.sublattices.items()}
        return cls(np.fmin.reduce(ends[:, 0]), np.fmax.reduce(ends[:, 1]), sublattices)


@attrs.frozen(eq=False)
class Uncertainty:
    """How far a law's figures may be from those of the recursion. NaN is no estimate.

    Each has the shape of its figure, or is one number for all of it.
    """

    mean: Floats  # (row, component)
    variance: Floats
    passage: float = 0.0  # of its mean time
    passage_variance: float = 0.0
    passage_probability: float = 0.0
    survival: Floats | float = 0.0
    diverged: Floats | float = 0.0
    mass: Floats | float = 0.0
    covariance: Floats | float = 0.0  # beyond what those of the means and variances imply
    quantiles: Floats | float = 0.0
    autocovariance: Floats | float = 0.0

    @classmethod
    def everywhere(cls, law: "Law", amount: float) -> "Uncertainty":
        """The same for all figures."""
        moments = np.full(law.mean.shape, amount)
        return cls(moments, moments, *[amount] * 9)

    @classmethod
    @np.errstate(invalid="ignore")
    def between(cls, first: "Law", second: "Law") -> "Uncertainty":
        """The distances between two answers to one request, in the figures that both have."""
        distances: dict[str, Any] = {}
        for name, a in first.figures.items():
            b = second.figures.get(name)
            if b is not None and np.shape(a) == np.shape(b):
                is_same = (a == b) | (np.isnan(a) & np.isnan(b))
                gap = np.where(is_same, 0.0, abs(a - b))
                distances[name] = np.nan_to_num(gap, nan=np.inf, posinf=np.inf)
        return cls(**distances)

    @classmethod
    def relative(cls, law: "Law", share: Any) -> "Uncertainty":
        """A share of each figure, but for a mean of its standard deviation; with their rounding."""
        figures = law.figures
        figures.pop("covariance", None)
        sizes = {name: np.nan_to_num(np.abs(x), posinf=0.0) for name, x in figures.items()}
        share = np.minimum(share + ROUNDING, 1e100)
        errors = {name: np.max(share, initial=0.0) * x for name, x in sizes.items()}
        errors["mean"] = share * np.sqrt(sizes["variance"]) + ROUNDING * sizes["mean"]
        errors["variance"] = share * sizes["variance"]
        errors["diverged"] = 0.0
        if law.quantiles is not None:  # a share of their range
            span = np.ptp(np.nan_to_num(law.quantiles, posinf=0, neginf=0), axis=1)
            errors["quantiles"] = (share * span)[:, None] + ROUNDING * sizes["quantiles"]
        if law.autocovariance is not None:  # it may pass through 0
            largest = np.maximum.accumulate(sizes["autocovariance"][:, ::-1], axis=1)[:, ::-1]
            errors["autocovariance"] = np.max(share) * largest
        return cls(**errors)

    def combined(self, other: "Uncertainty", how: Callable[[Any, Any], Any]) -> "Uncertainty":
        """Figure by figure."""
        own = attrs.astuple(self, recurse=False)
        return Uncertainty(*map(how, own, attrs.astuple(other, recurse=False)))

    def __add__(self, other: "Uncertainty") -> "Uncertainty":
        return self.combined(other, operator.add)

    def __rmul__(self, factor: float) -> "Uncertainty":
        return self.combined(self, lambda x, _: factor * x)


class Histogram(NamedTuple):
    """The mass in bins, as (row, slot); and the error of reading it off the law."""

    mass: Floats
    diagnostics: Sequence[Diagnostic] = ()
    error: Floats | float = 0.0


@attrs.frozen(eq=False, kw_only=True)
class Law:
    """The law of the quantities. Each array has one row for each recorded step, or a single row."""

    mean: Floats  # (row, component)
    variance: Floats  # (row, component)
    diverged: Floats  # (row,); with a passage, at the requested steps
    covariance: Floats | None = None  # (row, state component, state component)
    mass: Floats | None = None  # (row, slot), as in `Request.slots`
    quantiles: Floats | None = None  # (row, level, component), at `Request.levels`
    # (row, side, level, component): how far below and above those the truth may be, as far as their
    # reading goes. That is the spacing of a grid's points, or `FAR` standard errors of a sample.
    slack: Floats | None = None
    autocovariance: Floats | None = None  # (row, lag, component)
    mean_stderr: Floats | None = None  # (row, component)
    paths: Floats | None = None  # (row, member, component)
    leaked: Floats | None = None  # as `diverged`
    extent: Extent | None = None
    passage: Passage | None = None
    uncertainty: Uncertainty | None = None
    dropped: Floats | None = None  # (row, 2): the skewness and kurtosis that a series leaves out
    relaxation: float = np.nan  # the steps in which a stationary law forgets a disturbance
    work: float = 0.0  # the counted seconds that it took
    resolution: float = 1e-7  # a spread below this share of a quantity's size may be rounding
    ignores_noise: bool = False  # by design, so that only its path is judged
    sees_one_well: bool = False  # it knows nothing of wells that it does not reach
    states: Floats | None = None  # (row, member, state component): a few of a sample
    ignores_start: bool = False  # the user chose the basin of a stationary law
    # With `Request.wants_extent`: the mass in bins that are chosen later, without solving again.
    histogram: Callable[[Request], Histogram] | None = None
    # Whether a lattice has sites at a jump of the rule, where a simulation's rounding decides.
    has_ties: Callable[[], bool] | None = None
    diagnostics: tuple[Diagnostic, ...] = ()
    details: dict[str, Any] = attrs.Factory(dict)  # what was chosen on the way, such as the seed

    @property
    def errors(self) -> Uncertainty:
        """Its uncertainty; NaN if the method has no estimate."""
        return self.uncertainty or Uncertainty.everywhere(self, np.nan)

    @property
    def figures(self) -> dict[str, Any]:
        """Those that it has, by their names in `Uncertainty`."""
        names = "mean", "variance", "diverged", "mass", "covariance", "quantiles", "autocovariance"
        figures = {name: getattr(self, name) for name in names}
        if passage := self.passage:
            figures["passage"] = passage.mean
            figures["passage_variance"] = passage.variance
            figures["passage_probability"] = passage.probability
            figures["survival"] = passage.survival
        return {name: x for name, x in figures.items() if x is not None}

    @property
    def is_flat(self) -> Array:
        """For a sample's quantiles: whether the uncertainty spans a gap, which no member is in."""
        assert self.slack is not None
        far = self.slack.max(axis=1)
        return np.asarray((self.errors.quantiles >= _FLAT * far) & (far > 0) & np.isfinite(far))

    @np.errstate(all="ignore")
    def covariance_errors(self) -> Floats:
        """``max(r_i, r_j) s_i s_j``, for the spreads s and the relative errors r of the variances.

        Two equally likely values have a sharp variance, but no sharp covariance with anything
        else. So the error of the mean counts too.
        """
        errors = self.errors
        assert self.covariance is not None
        size = self.covariance.shape[1]
        variance = abs(self.variance[:, :size])
        own = errors.variance[:, :size]
        doubt = np.maximum(own, np.sqrt(variance) * errors.mean[:, :size])
        spread = np.sqrt(variance + doubt)
        share = np.where(np.isinf(spread), 1.0, doubt / (spread**2 + 1e-300))
        worse = np.maximum(share[:, :, None], share[:, None])
        implied = np.fmax(worse * spread[:, :, None] * spread[:, None], errors.covariance)
        implied[:, range(size), range(size)] = own
        return np.asarray(implied)

    def rows(self, chosen: slice | Integers) -> "Law":
        """Some of the rows."""
        fields = attrs.asdict(self, recurse=False).items()
        arrays: dict[str, Any] = {k: x[chosen] for k, x in fields if isinstance(x, np.ndarray)}
        if errors := self.uncertainty:
            arrays["uncertainty"] = errors.combined(
                errors, lambda x, _: x[chosen] if np.ndim(x) else x
            )
        return attrs.evolve(self, **arrays)

    def has(self, codes: Set[str]) -> bool:
        """Whether a diagnostic has one of these."""
        return any(x.code in codes for x in self.diagnostics)

    def narrowed(self, request: Request) -> "Law":
        """With only the kept components."""
        if self.mean.shape[1] == len(request.kept):
            return self
        kept = request.kept
        crossed = kept[: request.crossed]

        def kept_of(source: Law | Uncertainty) -> dict[str, Any]:
            arrays: dict[str, Any] = {name: getattr(source, name, 0) for name in _BY_COMPONENT}
            return {name: x[..., kept] for name, x in arrays.items() if np.ndim(x)}

        own = kept_of(self)
        if self.covariance is not None:
            own["covariance"] = self.covariance[:, crossed[:, None], crossed]
        if errors := self.uncertainty:
            cross: Any = errors.covariance
            own["uncertainty"] = attrs.evolve(
                errors,
                **kept_of(errors),
                covariance=cross[:, crossed[:, None], crossed] if np.ndim(cross) else cross,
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

    def at_least(self, **errors: Any) -> "Law":
        """With uncertainties no smaller than these, by their names. NaN changes nothing."""
        own = self.errors
        wider = {name: np.fmax(getattr(own, name), x) for name, x in errors.items()}
        return attrs.evolve(self, uncertainty=attrs.evolve(own, **wider))

    def unbounded(self) -> "Law":
        """With figures that may be off by any amount."""
        return attrs.evolve(self, uncertainty=Uncertainty.everywhere(self, np.inf))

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
        mass, diagnostics, error = self.histogram(request)
        law = attrs.evolve(self, mass=mass, histogram=None).noting(*diagnostics)
        errors = self.uncertainty
        if not errors:
            return law
        binned = [axis.component for axis in request.axes]
        moments = np.array([self.mean, self.variance, errors.mean, errors.variance])[..., binned]
        dropped = np.zeros((len(mass), 2)) if self.dropped is None else self.dropped
        implied = cell_errors(mass, [axis.edges for axis in request.axes], moments, dropped)
        return law.at_least(mass=error + implied)
