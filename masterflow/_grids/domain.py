"""Where a grid lies. Its cells are even where the law is, and grow in proportion far from it."""

import enum
import math
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._grids.bounds import OUTWARDS
from masterflow._numerics.arrays import Array, Floats, Integers

_FEWEST_CELLS = 4  # a cubic spline spans so many
_FAR = np.sinh(np.linspace(-60, 60, 961))  # widths from a core; the table behind `position`


class End(enum.IntEnum):
    """What an end of an axis is. The first two are open: they are no part of the question."""

    FREE = enum.auto()  # chosen here
    BOUND = enum.auto()  # chosen by the user, or where the rule stops being defined
    WALL = enum.auto()  # of the model's Box
    EXIT = enum.auto()  # of `leaves`
    SEAM = enum.auto()  # where the circle of a phase is cut


class Core(NamedTuple):
    """A stretch in which features have this width."""

    low: float
    high: float
    width: float


@attrs.frozen(eq=False)
class GridAxis:
    """Cells are even in t, where dt/dx sums ``1 / hypot(width, distance)`` over the cores."""

    cores: list[Core]
    ends: Floats
    kinds: Integers  # the `End` of each
    limits: Floats  # past which no end may move
    limit_kinds: Integers
    cells: int = 0

    @property
    def is_circle(self) -> bool:
        """Whether its two ends are one point."""
        return End.SEAM in self.kinds

    def index(self, x: Floats) -> Floats:
        """The coordinate t."""
        total = np.zeros(np.shape(x))
        for low, high, width in self.cores:
            within = np.clip(x, low, high)
            total += (within - low) / width + np.arcsinh((x - within) / width)
        return total

    def position(self, t: Floats) -> Floats:
        """The inverse of `index`, from a table and Newton's method."""
        table = np.unique([end + core.width * _FAR for core in self.cores for end in core[:2]])
        x = np.interp(t, self.index(table), table)
        for _ in range(4):
            slope = sum(
                1 / np.hypot(width, x - np.clip(x, low, high)) for low, high, width in self.cores
            )
            x -= (self.index(x) - t) / slope
        return np.asarray(x)

    @property
    def length(self) -> float:
        """In t, which is about in widths."""
        return float(np.ptp(self.index(self.ends)))

    def points(self, shares: Floats) -> Floats:
        """Those at shares of the way, in t, from the low end to the high one."""
        inner = self.position(self.index(self.ends[0]) + shares * self.length)
        return np.asarray(np.select([shares == 0, shares == 1], [*self.ends], inner))

    def ending_at(self, wanted: Floats) -> "GridAxis":
        """With these ends, as far as the limits allow."""
        ends = np.clip(wanted, *self.limits)
        kinds = np.where(ends == self.limits, self.limit_kinds, self.kinds)
        return attrs.evolve(self, ends=ends, kinds=kinds)

    def widened(self, length: float, moves: Array) -> "GridAxis":
        """With whole cells added at the ends that move, so that the others stay as they are."""
        share = math.ceil(length * self.cells / self.length) / self.cells
        wider = self.ending_at(self.points([0, 1] + moves * OUTWARDS * share))
        return attrs.evolve(wider, cells=round(self.cells * wider.length / self.length))


@attrs.frozen
class Domain:
    """An axis for each component. What has one value for each end is (component, end)."""

    axes: list[GridAxis]

    @property
    def cells(self) -> Integers:
        """Along each axis."""
        return np.array([axis.cells for axis in self.axes])

    @property
    def lengths(self) -> Floats:
        """Of the axes, in widths."""
        return np.array([axis.length for axis in self.axes])

    @property
    def ends(self) -> Floats:
        """Their positions."""
        return np.array([axis.ends for axis in self.axes])

    @property
    def kinds(self) -> Integers:
        """Of the ends."""
        return np.array([axis.kinds for axis in self.axes])

    @property
    def is_open(self) -> Array:
        """Which ends are no part of the question."""
        return self.kinds <= End.BOUND

    def with_cells(self, cells: Array) -> "Domain":
        """With about so many along each axis."""
        pairs = zip(self.axes, cells, strict=True)
        return Domain([attrs.evolve(axis, cells=max(round(n), _FEWEST_CELLS)) for axis, n in pairs])
