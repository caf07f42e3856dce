"""Quantiles of very many values, in little memory.

Values are kept as they are while they are few, and the quantiles are then the sample's own. After
that, each run of neighbouring ranks is replaced by its middle value, with the run's length as its
weight. Among n values the rank of the true quantile at the level p scatters by

    sigma = sqrt(n p (1 - p)),

so runs are a small share of sigma near each level, and grow with the distance from it. Summaries
are joined in tiers, as by Munro and Paterson (1980), so a value passes through few of them.
"""

import functools
import itertools
from typing import NamedTuple, Self

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._numerics.quantiles import first_reaching, lowered
from masterflow._problem.law import FAR

MOST_POINTS = 512  # about so many are held for each cell, in a tier of a large sketch
_FEWEST_POINTS = 256  # fewer are not worth a summary
_NUMBERS = 2**21  # in a tier, and in one sort: 16 MB
_RUN = 0.1  # times 2 sigma; each tier then adds 0.3% to the variance of a quantile
_AT_AN_ATOM = 3.5  # standard errors, which chance passes once in 4,000 times
_LONGER_SIDE = 0.4  # the longer of two spacings of r ranks is worth r + 0.4 sqrt(r); by trial


class _Points(NamedTuple):
    """Values that stand for so many each. Those of tier 0 stand for themselves."""

    values: Floats  # (cell, point)
    weights: Floats  # (point,)
    tier: int


def _run_ends(count: int, levels: Floats) -> Floats:
    """From 0 to the count. Runs have odd lengths, so their middles do not lean to one side."""
    borders = count * np.concatenate([[0], (levels[1:] + levels[:-1]) / 2, [1]])
    reach = int(np.arcsinh(count) / _RUN)
    offsets = 2 * np.sinh(_RUN * np.arange(-reach, reach + 1))
    p = levels[:, None]
    ranks = count * p + offsets * np.sqrt(count * p * (1 - p) + 1)
    ends = np.unique(np.clip(ranks, borders[:-1, None], borders[1:, None]).round())
    ends -= (ends - np.arange(len(ends))) % 2
    return np.union1d(ends, [0, count])


def _at_ranks(group: list[_Points], ranks: Floats) -> Floats:
    """The least values that reach these, as (cell, rank). NaN comes last."""
    weights = np.concatenate([x.weights for x in group])
    cells = len(group[0].values)
    ranks = np.broadcast_to(ranks, (cells, ranks.shape[-1]))
    found = np.empty(ranks.shape)
    for own in pieces(cells, _NUMBERS // len(weights)):
        values = np.concatenate([x.values[own] for x in group], axis=1)
        if weights.max() == 1:
            values = np.sort(np.ascontiguousarray(values))
            places = np.ceil(ranks[own]).clip(1, len(weights)).astype(int) - 1
        else:
            order = values.argsort()
            places = first_reaching(np.cumsum(weights[order], axis=1), ranks[own])
            places = np.take_along_axis(order, places, 1)
        found[own] = np.take_along_axis(values, places, 1)
    return found


def _summary(group: list[_Points], levels: Floats) -> _Points:
    ends = _run_ends(int(sum(x.weights.sum() for x in group)), levels)
    return _Points(_at_ranks(group, (ends[1:] + ends[:-1]) / 2), np.diff(ends), group[0].tier + 1)


@attrs.frozen(eq=False, slots=False)
class Sketch:
    """Equally many values for each *cell*: one component at one step."""

    levels: Floats
    points: list[_Points]  # by increasing tier
    unknown: Integers  # (cell,): the values that are NaN
    room: int  # the points that a tier may have

    @classmethod
    def of(cls, values: Floats, levels: Floats, cells: int) -> Self:
        """From values as (..., sample), for some of so many cells."""
        values = np.array(values, order="C").reshape(-1, values.shape[-1])
        raw = _Points(values, np.ones(values.shape[1]), 0)
        room = max(_NUMBERS // cells, _FEWEST_POINTS)
        return cls(levels, [], np.isnan(values).sum(axis=1), room)._with([raw])

    @classmethod
    def joined(cls, sketches: list[Self]) -> Self:
        """Those that `of` has made for consecutive cells."""
        first = sketches[0]
        values = np.concatenate([x.points[0].values for x in sketches])
        unknown = np.concatenate([x.unknown for x in sketches])
        return cls(first.levels, [first.points[0]._replace(values=values)], unknown, first.room)

    def __add__(self, other: Self) -> Self:
        return attrs.evolve(self, unknown=self.unknown + other.unknown)._with(other.points)

    def _with(self, more: list[_Points]) -> Self:
        """A tier that overflows becomes one summary in the next."""
        points = [*self.points, *more]
        tier = 0
        while any(x.tier >= tier for x in points):
            group = [x for x in points if x.tier == tier]
            if sum(len(x.weights) for x in group) > self.room and (len(group) > 1 or not tier):
                points = [x for x in points if x.tier != tier] + [_summary(group, self.levels)]
            tier += 1
        return attrs.evolve(self, points=sorted(points, key=lambda x: x.tier))

    @functools.cached_property
    def count(self) -> float:
        """The values of each cell."""
        return float(sum(x.weights.sum() for x in self.points))

    @functools.cached_property
    def _final(self) -> list[_Points]:
        """Values of equal weight are much quicker to sort, so they are summarised first."""
        tiers = [[*x] for _, x in itertools.groupby(self.points, lambda x: x.tier)]
        if len(tiers) > 1 and not tiers[0][0].tier:
            tiers[0] = [_summary(tiers[0], self.levels)]
        return [*itertools.chain(*tiers)]

    @np.errstate(invalid="ignore")
    def read(self, noise: Floats | float = 0.0) -> Array:
        """The quantiles; then the ends of their 95% intervals; then those at `FAR` standard errors.

        Beside an atom a miss would be a whole gap wide, so there the interval is longer.
        They are (5, cell, level). ``noise`` is the standard error of the share below a quantile, if
        it is more than that of independent values. An unknown value may lie on either side, and an
        end that the sample does not reach is infinite.
        """
        count = self.count
        p = self.levels
        unknown = self.unknown[:, None]
        sigma = np.maximum(np.sqrt(count * p * (1 - p)), count * noise) + 0 * unknown
        near = np.maximum(2 * sigma - _LONGER_SIDE * np.sqrt(2 * sigma), 1)
        far = FAR * sigma + FAR**2 / 3 * sigma**2 / (count * p * (1 - p))  # Bernstein's bound
        ends = [x for reach in (near, far, _AT_AN_ATOM * sigma) for x in (-reach - unknown, reach)]
        ranks = count * lowered(p) + np.array([0 * sigma - unknown / 2, *ends])
        values = _at_ranks(self._final, np.hstack([*ranks]))
        values = np.array(np.hsplit(values, len(ranks)))
        values[np.isnan(values) | (ranks > count - unknown)] = np.inf
        values[ranks <= 0] = -np.inf
        values[0, unknown >= count * np.minimum(p, 1 - p)] = np.nan
        is_atom = (values[1:3] == values[0]) & np.isfinite(values[5:])
        values[1:3] = np.where(is_atom, values[5:], values[1:3])
        return values[:5]
