"""Where a grid lies. Its cells are even where the law is, and grow in proportion far from it."""

import enum
import math
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats


class End(enum.Enum):
    """What an end of an axis is."""

    FREE = enum.auto()  # chosen here
    BOUND = enum.auto()  # chosen by the user
    WALL = enum.auto()  # of the model's Box
    EXIT = enum.auto()  # of `leaves`


class Core(NamedTuple):
    """A stretch in which features have this width."""

    low: float
    high: float
    width: float


@attrs.frozen(eq=False)
class Axis:
    """Cells are even in ``t``, where dt/dx sums ``1 / hypot(width, distance)`` over the cores."""

    cores: tuple[Core, ...]
    ends: tuple[float, float]
    kinds: tuple[End, End]
    limits: tuple[float, float]  # the walls or exits, past which no end may grow
    limit_kinds: tuple[End, End]
    cells: int = 0

    @property
    def is_open(self) -> list[bool]:
        """Which ends are no part of the question."""
        return [kind in (End.FREE, End.BOUND) for kind in self.kinds]

    def index(self, x: Floats) -> Floats:
        """The coordinate t."""
        total = np.zeros(np.shape(x))
        for low, high, width in self.cores:
            within = np.clip(x, low, high)
            total += (within - low) / width + np.arcsinh((x - within) / width)
        return total

    def position(self, t: Floats) -> Floats:
        """The inverse of `index`, from a table and Newton's method."""
        far = np.sinh(np.linspace(-60, 60, 961))
        table = np.unique([end + core.width * far for core in self.cores for end in core[:2]])
        x = np.interp(t, self.index(table), table)
        for _ in range(4):
            slope = sum(
                1 / np.hypot(width, x - np.clip(x, low, high)) for low, high, width in self.cores
            )
            x -= (self.index(x) - t) / slope
        return np.asarray(x)

    @property
    def length(self) -> float:
        """In t."""
        return float(np.ptp(self.index(np.array(self.ends))))

    def points(self, shares: Floats) -> Floats:
        """Those at shares of the way, in t, from the low end to the high one."""
        inner = self.position(self.index(np.array(self.ends[0])) + shares * self.length)
        return np.select([abs(shares) < 1e-12, abs(shares - 1) < 1e-12], self.ends, inner)

    def widened(self, length: float, moves: Array) -> "Axis":
        """With whole cells added at one end or both, so that the others stay as they are."""
        extra = math.ceil(length * self.cells / self.length)
        wanted = self.points(np.array([0.0, 1.0]) + moves * np.array([-extra, extra]) / self.cells)
        low, high = np.clip(wanted, *self.limits)
        first = self.kinds[0] if low == wanted[0] else self.limit_kinds[0]
        second = self.kinds[1] if high == wanted[1] else self.limit_kinds[1]
        wider = attrs.evolve(self, ends=(low, high), kinds=(first, second))
        return attrs.evolve(wider, cells=round(self.cells * wider.length / self.length))


Domain = list[Axis]
