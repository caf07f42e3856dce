"""The settings among which `tune` searches, and their coordinates.

A `Box` gives one coordinate for each entry. Each combination of choices is a *branch*.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.projection import Box
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Floats
from masterflow._results.arguments import as_mapping, listed

GRAIN = 1e-9  # of a coordinate; finer steps would soon be lost in rounding
_LINEAR_SPAN = 8.0  # a linear range is resolved as finely as one of so many e-folds
# The manual states these limits.
_MOST_COORDINATES = 1_000  # SLSQP holds dense matrices
_MOST_BRANCHES = 10_000  # each takes a trial

Branch = tuple[int, ...]  # the position in each list of choices


class Point(NamedTuple):
    """The choices, and the coordinates."""

    branch: Branch
    x: tuple[float, ...]


@attrs.frozen(eq=False, slots=False)
class Range:
    """Coordinates from 0 to `span`: ``log(value / low)`` where low > 0, and else linear."""

    low: Floats
    high: Floats

    @functools.cached_property
    @np.errstate(all="ignore")
    def span(self) -> Floats:
        """The coordinates of `high`."""
        linear = _LINEAR_SPAN * (self.high > self.low)
        return np.where(self.low > 0, np.log(self.high) - np.log(self.low), linear)

    def value(self, x: Floats) -> Any:
        """As the user's functions get it. A bound is met exactly."""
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
        sizes = [x.low.size for x in self.ranges.values()]
        counts = [len(x) for x in self.choices.values()]
        if sum(sizes) > _MOST_COORDINATES:
            raise UnsupportedError(
                f"The ranges hold {sum(sizes):,} numbers, past the limit of {_MOST_COORDINATES:,}.",
                "Join a dozen knots of a schedule with np.interp.",
            )
        if math.prod(counts) > _MOST_BRANCHES:
            raise UnsupportedError(
                f"The choices of {list(self.choices)} have more than {_MOST_BRANCHES:,} "
                "combinations, which is the limit, since each is tried.",
                "Give fewer; or give a Box, and round its value in `build`.",
            )
        self.branches = list(itertools.product(*map(range, counts)))
        self.span = np.hstack([[], *(x.span.ravel() for x in self.ranges.values())])
        self.sizes = np.repeat(sizes, sizes)  # of the range of each coordinate
        self._owners = np.repeat(np.arange(len(sizes)), sizes)

    def point(self, branch: Branch, x: Floats) -> Point:
        """The nearest one within the bounds."""
        x = np.where(x < GRAIN, 0.0, np.where(x > self.span - GRAIN, self.span, x))
        return Point(branch, tuple(x.tolist()))

    def at_shares(self, branch: Branch, shares: Floats | float) -> Point:
        """At a share of each range. The entries of a vector move together, as a constant gain."""
        return self.point(branch, np.resize(shares, len(self.ranges))[self._owners] * self.span)

    def values(self, point: Point) -> dict[str, Any]:
        """The parameters there."""
        x = np.array(point.x)
        found = {k: own[i] for (k, own), i in zip(self.choices.items(), point.branch, strict=True)}
        for k, (name, own) in enumerate(self.ranges.items()):
            found[name] = own.value(x[self._owners == k])
        return {name: found[name] for name in self.names}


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
    values = listed(given, _MOST_BRANCHES + 1)
    if not values or isinstance(given, Mapping):
        raise invalid(f"The parameter {name!r}", "be a Box, or a list of choices", given)
    return values
