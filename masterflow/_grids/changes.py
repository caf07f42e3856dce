"""How far two answers to one request are apart."""

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Request, Uncertainty

TOLERABLE = 5e-3  # a larger relative change between grids is worth a finer one


@attrs.frozen
class Change:
    """The largest relative change.

    An observable's variance is a high moment that few ask for, so it only counts as ``minor``, at a
    tenth of its size.
    """

    size: float = 0.0
    subject: str = ""
    minor: float = 0.0
    shape: float = 0.0  # of a density or a survival curve
    gap: Uncertainty | None = None  # figure by figure

    def __bool__(self) -> bool:
        return bool(self.subject)

    def times(self, factor: float) -> "Change":
        """Scaled, as the sum of all further changes is."""
        gap = self.gap and factor * self.gap
        return attrs.evolve(self, size=factor * self.size, shape=factor * self.shape, gap=gap)

    def uncertainty(self, law: Law) -> Uncertainty:
        """With a margin. One figure may stand still by accident, so each shares in the largest."""
        if self.gap is None:
            return Uncertainty.relative(law, self.size)
        return 2 * self.gap + Uncertainty.relative(law, min(self.size, TOLERABLE) / 2)

    @np.errstate(all="ignore")
    def unsettled(self, law: Law) -> dict[str, Floats]:
        """Inf for each moment that still changes with the width of the grid."""
        gap = self.gap or Uncertainty.relative(law, self.size)
        shares = {"mean": gap.mean / np.sqrt(law.variance), "variance": gap.variance / law.variance}
        return {name: np.where(x > TOLERABLE, np.inf, np.nan) for name, x in shares.items()}


def _largest(difference: Floats, scale: Floats | float) -> Floats:
    """For each column. What is not finite on both grids has its own warning."""
    return np.asarray(np.fmax.reduce(abs(difference) / (scale + 1e-300), initial=0.0))


@np.errstate(all="ignore")
def change(request: Request, old: Law, new: Law, *, moments: bool = True) -> Change:
    """Means count in standard deviations, and densities by their peak."""
    gap = Uncertainty.between(old, new)
    if request.verb == "evolve" and request.steps is not None and not request.steps[0]:
        if len(request.steps) == 1:
            return Change(gap=gap)
        old, new = old.rows(slice(1, None)), new.rows(slice(1, None))
    size, labels = request.state_size, request.quantities.labels
    variance = np.maximum(abs(old.variance), abs(new.variance))
    variance = np.maximum(variance, 1e-4 * np.fmax.reduce(variance))
    variance = variance + (1e-7 * new.mean) ** 2 + 1e-24
    means = _largest(new.mean - old.mean, np.sqrt(variance))
    spreads = _largest(new.variance - old.variance, variance)
    sizes = {f"the mean of {label}": x for label, x in zip(labels, means, strict=True)}
    variances = {f"the variance of {label}": x for label, x in zip(labels, spreads, strict=True)}
    sizes |= dict([*variances.items()][:size])
    minor = {name: x / 10 for name, x in [*variances.items()][size:]}
    if old.covariance is not None and new.covariance is not None:
        scale = np.sqrt(variance[:, :size, None] * variance[:, None, :size])
        sizes["the covariance"] = _largest(new.covariance - old.covariance, scale).max()
    if not moments:
        sizes, minor = {}, {}
    if old.mass is not None and new.mass is not None:
        volumes = request.volumes.ravel()
        moved = np.maximum(abs(new.mass - old.mass) - 1e-9, 0.0)
        peaks = (abs(new.mass[:, :-1]) / volumes).max(axis=1, keepdims=True)
        sizes["the density"] = max(
            moved.sum(axis=1).max(), _largest(moved[:, :-1] / volumes, peaks).max()
        )
    if old.passage and new.passage:
        before, after = old.passage, new.passage
        sizes = {name: x / 3 for name, x in sizes.items()}  # a thin layer at the exit decides those
        sizes["the passage time"] = np.nan_to_num(
            abs(before.mean - after.mean) / max(after.mean, 1.0)
        ) * (before.mean != after.mean)
        sizes["the probability of leaving"] = abs(before.probability - after.probability)
        if before.survival is not None and after.survival is not None:
            sizes["the survival"] = abs(before.survival - after.survival).max()
    every = sizes | minor
    subject = max(every, key=lambda name: every[name], default="")
    major, lesser = (float(max(x.values(), default=0)) for x in (sizes, minor))
    shape = max(sizes.get(name, 0.0) for name in ("the density", "the survival"))
    return Change(major, subject, lesser, float(shape), gap)
