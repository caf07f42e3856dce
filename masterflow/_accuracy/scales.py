"""The scale against which each figure is judged. Its *share* is its uncertainty over that scale."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._accuracy.moments import moments_of
from masterflow._dynamics.mean_field import start_point
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import TOLERATED, Law, Problem, Request, Uncertainty
from masterflow._problem.request import QUARTILES

# The least scale at an exit, over the method's own error there. A diffusion does not resolve the
# last step, and does not claim to. By trial.
_OVERSHOOTS = 30
# What rounding may add up to in many steps, as shares of a path's range and of its size. By trial.
_OF_THE_RANGE = 1e-7
_OF_THE_SIZE = 1e-10
_TINY = 1e-150  # its square is still a floating-point number


class Figure(NamedTuple):
    """One number of a result."""

    share: float
    subject: str = "The answer"
    value: float = np.nan
    error: float = np.nan

    def __str__(self) -> str:
        amount = f"{self.error:.2g}" if np.isfinite(self.error) else "any amount"
        value = "" if np.isnan(self.value) else f", {self.value:.4g},"
        return f"{self.subject}{value} may be off by {amount}."


@attrs.frozen(eq=False, slots=False)
class Scales:
    """For laws of the kept components.

    A variance and a passage time are their own scales. That of a part's mean is its standard
    deviation, and that of an observable's the larger of its size and its standard deviation. That
    of a probability is 1. A quantile has the interquartile range in place of the standard
    deviation, and an autocovariance has the variance.

    ``sampled`` is always the variance of any members that have been run.
    The halves of a complex number share their scales, so one that is nearly 0 costs no work.
    """

    problem: Problem
    request: Request

    @functools.cached_property
    def is_part(self) -> Array:
        """For each kept component."""
        return self.request.kept < self.problem.size

    @functools.cached_property
    def targets(self) -> Array:
        """Whether the user asked for the mean and the variance, as (statistic, 1, component)."""
        has_others = self.request.leaves or not self.is_part.all()
        parts = self.is_part & (self.request.names_parts or not has_others)
        return np.array([[parts | ~self.is_part], [parts]])

    @functools.cached_property
    def _start(self) -> Floats:
        return self.request.measure(start_point(self.problem)[:, None])[self.request.kept].T

    def _path(self, law: Law) -> tuple[Floats, Floats]:
        """The range of each mean from the start up to each row, and its largest size."""
        path = np.vstack([self._start, law.mean])
        path[np.isinf(path)] = np.nan
        high, low = np.nan_to_num([np.fmax.accumulate(path), np.fmin.accumulate(path)])[:, 1:]
        return high - low, np.maximum(high, -low)

    def rounding(self, law: Law) -> Floats:
        """A distance that the floating-point steps so far do not resolve, as (row, component)."""
        extent, size = self._path(law)
        return _OF_THE_RANGE * extent + _OF_THE_SIZE * size + _TINY

    def _of_moments(self, law: Law, sampled: Floats | float) -> Floats:
        """Where the members have a spread, the only floor is rounding."""
        variance = abs(law.errors.variance if law.ignores_noise else law.variance)
        variance = np.nan_to_num(np.where(np.isnan(variance), sampled, variance), posinf=0)
        rounding = self.rounding(law)
        unresolved = np.where(sampled > rounding**2, 0, law.resolution * self._path(law)[1][-1])
        variance = np.maximum(variance, np.maximum(rounding, unresolved) ** 2)
        size = np.where(self.is_part, 0, abs(law.mean))
        other = self.request.partners
        variance = variance / 2 + variance[:, other] / 2
        size = np.hypot(size, size[:, other]) / np.sqrt(2)
        return np.array([np.maximum(np.sqrt(variance), size), variance])

    def worst_figure(self, law: Law, sampled: Floats | float, unchecked: Uncertainty) -> Figure:
        """Of those that a theory estimates. ``unchecked`` is its own uncertainty."""
        scales = self._of_moments(law, sampled)
        if law.passage:
            mean, variance = np.nan_to_num(_OVERSHOOTS * moments_of(unchecked), posinf=0)
            floor = np.maximum(mean**2, variance)
            scales = np.maximum(scales, [np.sqrt(floor), floor])
        is_judged = np.full(self.targets.shape, True)
        if law.ignores_noise:  # only its path; observables stand for parts that are not kept
            scales[0] = np.maximum(scales[0], self._path(law)[0][-1])
            is_judged[0] = self.is_part | (self.is_part.sum() < self.problem.size)
            is_judged[1] = False
        if "valley" in law.details:  # what it nearly conserves has no variance at this order
            scales[1] = np.maximum(scales[1], ~self.is_part * (TOLERATED * law.mean) ** 2)
        figures = self._figures(law, law.errors, scales, is_judged, unknown=0.0)
        return max(figures, key=lambda x: x.share)

    def worst_target(self, law: Law, sampled: Floats | float) -> Figure:
        """Of those that are not lost. One with no estimate is the worst, as a censored time is."""
        errors = law.errors
        errors = errors.combined(errors, lambda x, _: np.where(np.isinf(x), 0.0, x))
        if law.mean_stderr is not None and law.quantiles is not None:
            # A level that lies beyond the members needs more of them.
            is_beyond = np.isinf(law.errors.quantiles) & (law.diverged == 0)[:, None, None]
            doubts = np.where(is_beyond, np.ptp(law.quantiles, axis=1)[:, None], errors.quantiles)
            errors = attrs.evolve(errors, quantiles=doubts)
        # Where all members of a sample agree, the scale is that of an event that none has met.
        is_judged = self.targets & ((law.variance != 0) | (law.mean_stderr is None))
        scales = self._of_moments(law, sampled)
        figures = self._figures(law, errors, scales, is_judged, unknown=np.inf)
        return max(figures, key=lambda x: x.share)

    def lost_targets(self, law: Law) -> int:
        """The number of those that may be off by any amount."""
        errors = law.errors
        is_lost = np.isinf(moments_of(errors)) & np.isfinite(moments_of(law)) & self.targets
        has_time = law.passage and np.isfinite(law.passage.mean)
        has_lost_quantile = law.mean_stderr is None and np.isinf(errors.quantiles).any()
        return (
            int(is_lost.sum())
            + bool(has_lost_quantile)
            + bool(has_time and np.isinf(errors.passage))
        )

    def _figures(
        self, law: Law, errors: Uncertainty, scales: Floats, is_judged: Array, unknown: float
    ) -> Iterator[Figure]:
        """The worst of each kind. One that has no estimate gets the share ``unknown``."""
        yield Figure(0.0)
        request = self.request

        def worst(
            names: list[str], values: Floats, amounts: Any, scale: Floats, where: Array
        ) -> Figure:
            """Of figures as (row, name, component)."""
            amounts = np.broadcast_to(amounts, values.shape)
            shares = np.nan_to_num(amounts / scale, nan=unknown, posinf=np.inf)
            shares = np.where(np.isfinite(values) & where, shares, 0.0)
            if not shares.any():
                return Figure(0.0)
            place = np.unravel_index(shares.argmax(), shares.shape)
            row, name, k = place
            subject = f"The {names[name]} of {request.quantities.label(int(request.kept[k]))}"
            if request.verb == "evolve" and request.steps is not None:
                subject += f" at step {request.steps[row]}"
            return Figure(shares[place], subject, values[place], amounts[place])

        moments = moments_of(law), moments_of(errors), scales, is_judged
        yield worst(["mean", "variance"], *(x.swapaxes(0, 1) for x in moments))
        variance = scales[1][:, None]
        where = is_judged[0][:, None]
        if law.quantiles is not None:
            first, third = law.quantiles[:, np.isin(request.levels, QUARTILES)].swapaxes(0, 1)
            # Where one value has half the mass, the standard deviation stands in.
            spread = np.where(third - first > self.rounding(law), third - first, np.sqrt(scales[1]))
            scale = np.maximum(spread[:, None], np.where(self.is_part, 0, abs(law.quantiles)))
            names = [f"{x:g} quantile" for x in request.levels]
            yield worst(
                names, law.quantiles, errors.quantiles, scale, where & request.is_asked[:, None]
            )
        if law.autocovariance is not None and request.lags is not None:
            names = [f"autocovariance at lag {x}" for x in request.lags]
            yield worst(names, law.autocovariance, errors.autocovariance, variance, where)
        if law.passage and not np.isinf(law.passage.mean):
            share = errors.passage / np.maximum(law.passage.mean, 1.0)
            share = np.nan_to_num(share, nan=unknown, posinf=np.inf)
            yield Figure(share, "The mean passage time", law.passage.mean, errors.passage)
        if law.mean_stderr is not None or law.ignores_noise:
            return  # a sample's probabilities are judged by its size, and the ODE's not at all
        if law.mass is not None and law.mass.size:  # by the mass that may lie in the wrong cell
            moved = np.nan_to_num(errors.mass + 0 * law.mass).clip(max=1).sum(axis=1).max() / 2
            yield Figure(moved, "The probability in the bins", np.nan, min(moved, 1.0))
        if law.passage and law.passage.survival is not None:
            doubt = np.nan_to_num(errors.survival + 0 * law.passage.survival).clip(max=1)
            value = law.passage.survival[doubt.argmax()]
            yield Figure(doubt.max(), "The survival", value, doubt.max())
