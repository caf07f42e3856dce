"""The first look at all of the space, which finds where descents should start.

Of a long list of numbers only some *anchors* are scanned. Once those are tuned, each other choice
is tried at coordinates that are interpolated between them.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._tuning.space import Branch, Point, Space

Objective = Callable[[list[Point]], Floats]

# These were found by trial.
_SCANNED = 16  # points along one range; twice as many for each further one
_MOST_SCANNED = 256
_CROWDING = 6  # the power of the shares in a second scan, which looks near the bounds
_HOLLOWS = 3  # of one branch, from which descents start
_ANCHORS = 12


class Scan:
    """`points` are all that it has looked at."""

    def __init__(self, space: Space) -> None:
        self._space = space
        count = min(_SCANNED * 2 ** max(len(space.ranges) - 1, 0), _MOST_SCANNED)
        self.shares = _spread(count, len(space.ranges))
        self.spacing = count ** (-1 / self.shares.shape[1])
        self._weights = [*map(_anchor_weights, space.choices.values())]
        self.points: dict[Point, None] = {}

    def hollows(self, objective: Objective) -> list[Point]:
        """If all of a branch diverges, it is looked at again, closer to the bounds."""
        space = self._space
        anchors = [sorted({k for x in own for k in x}) for own in self._weights]
        branches = list(itertools.product(*anchors)) if space.ranges else space.branches
        crowded = np.vstack([self.shares**_CROWDING, 1 - self.shares**_CROWDING])
        found: list[Point] = []
        for shares in (self.shares, crowded):
            grids = {b: [space.at_shares(b, x) for x in shares] for b in branches}
            points = list(itertools.chain(*grids.values()))
            self.points |= dict.fromkeys(points)
            values = objective(points).reshape(len(grids), len(shares))
            for grid, own in zip(grids.values(), values, strict=True):
                found += [grid[k] for k in _lowest_around(shares, own, 1.5 * self.spacing)]
            branches = [b for b, own in zip(grids, values, strict=True) if np.isinf(own).all()]
        return list(dict.fromkeys(found))

    def between(self, tuned: Mapping[Branch, Point]) -> Iterator[Point]:
        """One for each other branch, unless its anchors all diverge."""
        for branch in self._space.branches:
            hats = [own[k] for own, k in zip(self._weights, branch, strict=True)]
            corners = [x for x in itertools.product(*hats) if x in tuned]
            if corners and branch not in tuned:
                weights = [math.prod(map(operator.getitem, hats, x)) for x in corners]
                x = np.average([tuned[x].x for x in corners], axis=0, weights=weights)
                yield self._space.point(branch, x)


def _spread(count: int, ranges: int) -> Floats:
    """Shares of the ranges, which fill them evenly and begin at the centre."""
    if not ranges:
        return np.zeros((1, 1))
    if ranges == 1:
        evenly = np.linspace(0, 1, count + 1)
        return evenly[np.argsort(abs(evenly - 0.5), kind="stable"), None]
    return np.roll(scipy.stats.qmc.Sobol(ranges, scramble=False).random(count), -1, axis=0)


def _lowest_around(shares: Floats, values: Floats, radius: float) -> list[int]:
    """The lowest few of the finite points that have no lower or earlier equal one nearby."""
    order = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    is_near = abs(shares[order, None] - shares[order]).max(axis=2) < radius
    return [int(k) for k in order[~np.tril(is_near, -1).any(axis=1)][:_HOLLOWS]]


def _anchor_weights(choices: list[Any]) -> list[dict[int, float]]:
    """For each choice, the weights of linear interpolation, by the positions of its anchors."""
    are_numbers = all(isinstance(x, Real) and math.isfinite(x) for x in choices)
    if len(choices) <= _ANCHORS or not are_numbers:
        return [{k: 1.0} for k in range(len(choices))]
    places = np.array(choices, float)
    if places.min() > 0:
        places = np.log(places)
    evenly = np.linspace(places.min(), places.max(), _ANCHORS)
    anchors = list(dict.fromkeys(abs(places[:, None] - evenly).argmin(axis=0).tolist()))
    hats = np.array([np.interp(places, places[anchors], x) for x in np.eye(len(anchors))])
    return [{k: x for k, x in zip(anchors, own, strict=True) if x} for own in hats.T]
