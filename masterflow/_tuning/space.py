"""The settings among which `tune` searches, and their coordinates.

A `Box` gives one coordinate for each entry. So does a long list of numbers, whose coordinate takes
only their values. Each combination of the other choices is a *branch*, with a search of its own.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.projection import Box
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Floats
from masterflow._results.arguments import as_mapping, listed

# The manual states these limits.
_MOST_COORDINATES = 1_000  # SLSQP holds dense matrices
_MOST_BRANCHES = 10_000
_MOST_CHOICES = 1_000_000
_FEW_BESIDE_A_BOX = 16  # numbers in a list, up to which each is a branch
_FEW_ALONE = 1_000  # combinations, up to which all are tried where there is no Box

_LINEAR_SPAN = 8.0  # a linear range is resolved as finely as one of so many e-folds
_GRAIN = 1e-9  # of a coordinate; finer steps would soon be lost in rounding


class Point(NamedTuple):
    """The position in each list of choices, and the coordinates."""

    branch: tuple[int, ...]
    x: tuple[float, ...]


@attrs.frozen(eq=False, slots=False)
class Range:
    """Coordinates from 0 to `span`: ``log(value / low)`` where low > 0, and else linear."""

    low: Floats
    high: Floats
    choices: list[Any] | None = None  # increasing, if only those may be taken

    @np.errstate(all="ignore")
    def coordinates(self, value: Floats) -> Floats:
        """Those of a value."""
        linear = _LINEAR_SPAN * np.nan_to_num((value - self.low) / (self.high - self.low))
        return np.where(self.low > 0, np.log(value) - np.log(self.low), linear)

    @functools.cached_property
    def span(self) -> Floats:
        """The coordinates of `high`."""
        return self.coordinates(self.high)

    @functools.cached_property
    def sites(self) -> Floats:
        """The coordinates of the choices."""
        return self.coordinates(np.array(self.choices, float))

    def value(self, x: Floats) -> Any:
        """As the user's functions get it. A bound is met exactly."""
        if self.choices:
            return self.choices[abs(self.sites - x).argmin()]
        x = x.reshape(self.low.shape)
        linear = self.low + (self.high - self.low) * x / _LINEAR_SPAN
        value = np.where(self.low > 0, self.low * np.exp(x), linear)
        value = np.where(x < self.span, value.clip(self.low, self.high), self.high)
        return value if value.shape else value.item()


class Space:
    """From the argument ``parameters``, which it checks."""

    def __init__(self, parameters: Any) -> None:
        example = "{'rate': Box(low=1e-3, high=1), 'batch': [1, 4, 16]}"
        given = as_mapping(parameters, "parameters", example)
        if not given:
            raise invalid("parameters", f"name something to tune, as in {example}", given)
        self.names = list(given)
        self.ranges = {k: _as_range(x, k) for k, x in given.items() if isinstance(x, Box)}
        self.choices = {k: _as_choices(x, k) for k, x in given.items() if k not in self.ranges}
        self._listed = dict(self.choices)  # those that make the branches
        if self.ranges or self._count_branches() > _FEW_ALONE:
            for name, values in self.choices.items():
                if len(values) > _FEW_BESIDE_A_BOX and all(map(_is_number, values)):
                    ordered = sorted(set(self._listed.pop(name)))
                    low, high = (np.array(ordered[k], float) for k in (0, -1))
                    self.ranges[name] = Range(low, high, ordered)
        sizes = [x.low.size for x in self.ranges.values()]
        if sum(sizes) > _MOST_COORDINATES or self._count_branches() > _MOST_BRANCHES:
            raise UnsupportedError(
                f"The parameters have {sum(sizes):,} numbers and {self._count_branches():,} "
                f"combinations of choices. The limits are {_MOST_COORDINATES:,} and "
                f"{_MOST_BRANCHES:,}.",
                "Give fewer choices, or join a dozen knots of a schedule with np.interp.",
            )
        self.branches = list(itertools.product(*(range(len(x)) for x in self._listed.values())))
        self._owners = np.repeat(np.arange(len(sizes)), sizes)  # the range of each coordinate
        self.span = np.hstack([np.zeros(0), *(x.span.ravel() for x in self.ranges.values())])
        ranges = list(self.ranges.values())
        self._sites = {i: ranges[k].sites for i, k in enumerate(self._owners) if ranges[k].choices}
        self.is_continuous = np.isin(range(len(self.span)), list(self._sites), invert=True)
        self.sizes = np.repeat(sizes, sizes)  # of the range of each coordinate

    def _count_branches(self) -> int:
        return math.prod(map(len, self._listed.values()))

    def point(self, branch: tuple[int, ...], x: Floats) -> Point:
        """The nearest one that can be taken."""
        x = x.clip(0, self.span)
        x = np.where(x < _GRAIN, 0.0, np.where(x > self.span - _GRAIN, self.span, x))
        for i, sites in self._sites.items():
            x[i] = sites[abs(sites - x[i]).argmin()]
        return Point(branch, tuple(x.tolist()))

    def at_shares(self, branch: tuple[int, ...], shares: Floats) -> Point:
        """At a share of each range. The entries of a vector move together, as a constant gain."""
        return self.point(branch, shares[self._owners] * self.span)

    def spread(self, count: int) -> Floats:
        """So many shares of the ranges, which fill them evenly and begin at the centre."""
        if len(self.ranges) <= 1:
            evenly = np.linspace(0, 1, count + 1)
            return evenly[np.argsort(abs(evenly - 0.5), kind="stable"), None]
        sobol = scipy.stats.qmc.Sobol(len(self.ranges), scramble=False)
        return np.roll(sobol.random(count), -1, axis=0)

    def grain(self, point: Point) -> Floats:
        """For each coordinate, the least step that reaches other values on both sides."""
        grain = np.full(len(self.span), _GRAIN)
        for i, sites in self._sites.items():
            k = int(np.searchsorted(sites, point.x[i]))
            grain[i] = np.diff(sites[max(k - 1, 0) : k + 2]).max(initial=_GRAIN)
        return grain

    def beside(self, point: Point) -> Iterator[Point]:
        """Those with the next choice of one long list."""
        for i, sites in self._sites.items():
            k = int(np.searchsorted(sites, point.x[i]))
            for site in [*sites[:k][-1:], *sites[k + 1 :][:1]]:
                yield Point(point.branch, (*point.x[:i], float(site), *point.x[i + 1 :]))

    def is_within(self, ratio: float, first: Point, second: Point) -> bool:
        """Whether no value differs by more than that. A linear one counts from its lower bound."""
        is_logarithm = np.hstack([[], *(x.low.ravel() for x in self.ranges.values())]) > 0
        x = np.array([first.x, second.x])
        logarithms = np.where(is_logarithm, x, np.log(x + _GRAIN))
        return first.branch == second.branch and all(np.ptp(logarithms, axis=0) <= np.log(ratio))

    def values(self, point: Point) -> dict[str, Any]:
        """The parameters there."""
        x = np.array(point.x)
        found = {k: own[i] for (k, own), i in zip(self._listed.items(), point.branch, strict=True)}
        for k, (name, own) in enumerate(self.ranges.items()):
            found[name] = own.value(x[self._owners == k])
        return {name: found[name] for name in self.names}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _as_range(box: Box, name: str) -> Range:
    low, high = np.broadcast_arrays(box.low, box.high)
    if not (np.isfinite([low, high]).all() and low.size):
        requirement = "have finite bounds on both sides, as Box(low=1e-4, high=1) does"
        raise invalid(f"The range of {name!r}", requirement, box)
    return Range(low, high)


def _as_choices(given: Any, name: str) -> list[Any]:
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(x, Real) for x in given):
        low, high = map(brief, given)
        raise ModelError(
            f"For {name!r}, ({low}, {high}) could be a range or two choices. Write "
            f"Box(low={low}, high={high}) for the range, or [{low}, {high}] for the choices."
        )
    values = listed(given, _MOST_CHOICES + 1)
    if not 0 < len(values) <= _MOST_CHOICES:
        requirement = f"be a Box, or a list of 1 to {_MOST_CHOICES:,} choices"
        raise invalid(f"The parameter {name!r}", requirement, given)
    return values
