"""The scale against which each figure is judged."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._dynamics.mean_field import start_point
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Law, Problem, Request, Uncertainty

_OVERSHOOTS = 30  # a diffusion does not resolve one step at an exit, and does not claim to
_OF_THE_WAY, _OF_THE_PLACE = 1e-7, 1e-10  # shares that may be rounding, after many steps


class Figure(NamedTuple):
    """One number of a result. ``share`` is its uncertainty over its scale."""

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
    deviation, and that of an observable's the larger of its size and its standard deviation.
    """

    problem: Problem
    request: Request

    @functools.cached_property
    def is_part(self) -> Array:
        """For each kept component."""
        return np.asarray(self.request.kept < self.problem.size)

    @functools.cached_property
    def targets(self) -> Array:
        """Whether the user asked for the mean and the variance, as (statistic, component)."""
        has_others = self.request.leaves or not self.is_part.all()
        parts = self.is_part & (self.request.names_parts or not has_others)
        return np.array([parts | ~self.is_part, parts])

    @functools.cached_property
    @np.errstate(all="ignore")
    def _start(self) -> Floats:
        values = self.request.measure(start_point(self.problem)[:, None])
        return np.asarray(values[self.request.kept, 0])

    def _path(self, law: Law) -> tuple[Floats, Floats]:
        """The range of each mean, from the start on; and its largest size."""
        path = np.vstack([self._start, law.mean])
        path = np.where(np.isfinite(path), path, np.nan)
        way, place = np.fmax.reduce(path) - np.fmin.reduce(path), np.fmax.reduce(abs(path))
        return np.nan_to_num(way), np.nan_to_num(place)

    @np.errstate(all="ignore")
    def rounding(self, law: Law) -> Floats:
        """A distance that the floating-point steps so far do not resolve, as (row, component)."""
        path = np.vstack([self._start, law.mean])
        path = np.where(np.isfinite(path), path, np.nan)
        high, low = np.nan_to_num([np.fmax.accumulate(path), np.fmin.accumulate(path)])[:, 1:]
        return np.asarray(
            _OF_THE_WAY * (high - low) + _OF_THE_PLACE * np.maximum(high, -low) + 1e-150
        )

    def _variance(self, law: Law, seen: Floats | float, own: Uncertainty | None) -> Floats:
        """Where the pilot has ``seen`` a spread, its only floor is rounding."""
        assert law.uncertainty
        variance = abs(law.uncertainty.variance if law.ignores_noise else law.variance)
        variance = np.nan_to_num(np.where(np.isnan(variance), seen, variance), posinf=0)
        rounding = self.rounding(law)
        unresolved = np.maximum(law.resolution * self._path(law)[1], rounding)
        variance = np.maximum(variance, np.where(seen > rounding**2, rounding, unresolved) ** 2)
        if law.passage and own:
            variance = np.maximum(variance, np.nan_to_num(_OVERSHOOTS * own.variance, posinf=0))
            variance = np.maximum(variance, np.nan_to_num(_OVERSHOOTS * own.mean, posinf=0) ** 2)
        return np.asarray(variance)

    def worst_figure(self, law: Law, seen: Floats | float, own: Uncertainty | None) -> Figure:
        """Of those that the method estimates. ``own`` is its uncertainty before any check."""
        is_judged = np.full((2, len(self.is_part)), True)
        if law.ignores_noise:  # only its path; observables stand for parts that are not kept
            is_judged[0] = self.is_part | (self.is_part.sum() < self.problem.size)
            is_judged[1] = False
        return self._worst(law, seen, own, is_judged, 0.0)

    def worst_target(self, law: Law, seen: Floats | float) -> Figure:
        """Of those that are not lost. One with no estimate is the worst, as a censored time is."""
        if errors := law.uncertainty:
            finite = errors.combined(errors, lambda x, _: np.where(np.isinf(x), 0.0, x))
            law = attrs.evolve(law, uncertainty=finite)
        return self._worst(law, seen, None, self.targets, np.inf)

    def lost_targets(self, law: Law) -> int:
        """The number of those that may be off by any amount."""
        if not (errors := law.uncertainty):
            return 0
        is_lost = np.isinf([errors.mean, errors.variance]) & np.isfinite([law.mean, law.variance])
        has_time = law.passage and np.isfinite(law.passage.mean)
        time = bool(has_time and np.isinf(errors.passage))
        return int(np.sum(is_lost & self.targets[:, None])) + time

    @np.errstate(all="ignore")
    def _worst(
        self,
        law: Law,
        seen: Floats | float,
        own: Uncertainty | None,
        is_judged: Array,
        unknown: float,
    ) -> Figure:
        request = self.request
        if not (errors := law.uncertainty):
            return Figure(unknown)
        variance = self._variance(law, seen, own)
        if law.mean_stderr is not None:  # where all members agree, an unmet event sets the scale
            is_judged = is_judged[:, None] & (law.variance != 0)
        spread = np.sqrt(variance)
        spread = np.where(self.is_part, spread, np.maximum(spread, abs(law.mean)))
        if law.ignores_noise and not unknown:
            spread = np.maximum(spread, self._path(law)[0])
        figures = {
            "mean": (law.mean, errors.mean, spread),
            "variance": (law.variance, errors.variance, variance),
        }
        candidates = [Figure(0.0)]
        for is_wanted, (name, (values, error, scale)) in zip(
            is_judged, figures.items(), strict=True
        ):
            shares = np.nan_to_num(error / scale, nan=unknown, posinf=np.inf)
            shares = np.where(np.isfinite(values) & is_wanted, shares, 0.0)
            if shares.any():
                row, k = np.unravel_index(shares.argmax(), shares.shape)
                subject = f"The {name} of {request.quantities.label(int(request.kept[k]))}"
                if request.verb == "evolve" and request.steps is not None:
                    subject += f" at step {request.steps[row]}"
                candidates.append(Figure(shares[row, k], subject, values[row, k], error[row, k]))
        if law.passage and not np.isinf(time := law.passage.mean):
            share = np.nan_to_num(
                errors.passage / np.maximum(time, 1.0), nan=unknown, posinf=np.inf
            )
            candidates.append(Figure(share, "The mean passage time", time, errors.passage))
        if law.mean_stderr is None and not law.ignores_noise:  # a sample's fall with its size
            candidates += _probabilities(law, errors)
        return max(candidates, key=lambda x: x.share)


def _probabilities(law: Law, errors: Uncertainty) -> Iterator[Figure]:
    """Their scale is 1. The bins count together, by the mass that may lie in the wrong cell."""
    if law.mass is not None and law.mass.size:
        moved = np.nan_to_num(errors.mass + 0 * law.mass).clip(max=1).sum(axis=1).max() / 2
        yield Figure(moved, "The probability in the bins", np.nan, min(moved, 1.0))
    if law.passage and (inside := law.passage.survival) is not None:
        doubt = np.nan_to_num(errors.survival + 0 * inside).clip(max=1)
        yield Figure(doubt.max(), "The survival", inside[doubt.argmax()], doubt.max())
