"""The points that whole jumps can reach, numbered along each axis."""

import math
from fractions import Fraction

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.commensurate import common_unit, simple_fraction

_SAME = 1e-9  # of a unit


@attrs.frozen(eq=False)
class Line:
    """The points ``offset + k * unit``. Point number n has ``k, which offset = divmod(n, count)``.

    There is one offset for each start or wall that whole jumps do not lead to from another.
    """

    unit: float
    offsets: Floats  # increasing, below `unit`
    denominator: float  # makes both whole if it can, so that three steps of 0.1 are 0.3

    @classmethod
    def through(cls, points: Floats, jumps: Floats, label: str) -> "Line":
        """The coarsest one that holds these points and jumps."""
        if (found := common_unit(jumps)) is None:
            sizes = ", ".join(f"{x:.6g}" for x in np.unique(abs(jumps[jumps != 0]))[:6])
            raise UnsupportedError(
                f"There is no lattice: {label} jumps by amounts such as {sizes}, which are not "
                "modest multiples of one unit.",
            )
        unit = simple_fraction(found or 1.0)
        points = points[np.argsort(abs(points))]
        phases = (points / float(unit) + _SAME) % 1
        order = np.argsort(phases, kind="stable")
        groups = np.flatnonzero(np.diff(phases[order], prepend=-1) > _SAME)
        offsets = [simple_fraction(x) for x in points[np.minimum.reduceat(order, groups)].tolist()]
        offsets = [x - unit * math.floor(x / unit + Fraction(_SAME)) for x in offsets]
        denominator = math.lcm(*(x.denominator for x in (unit, *offsets)))
        return cls(float(unit), np.array(offsets, float), denominator if denominator < 2**50 else 0)

    def position(self, number: Integers) -> Floats:
        """Where points lie."""
        k, which = np.divmod(number, len(self.offsets))
        if not (scale := self.denominator):
            return np.asarray(self.offsets[which] + k * self.unit)
        return np.asarray(
            (np.rint(self.offsets * scale)[which] + k * np.rint(self.unit * scale)) / scale
        )

    def number(self, position: Floats | float, *, upwards: bool = False) -> Integers:
        """The last point at or below a position, or the first at or above it."""
        margin = (-2 if upwards else 2) * _SAME * self.unit
        farthest = 1e15 * self.unit
        k, rest = np.divmod(np.clip(position + margin, -farthest, farthest), self.unit)
        ends = np.append(self.offsets, self.offsets[0] + self.unit)
        below = np.searchsorted(ends, rest, side="right") - 1
        return np.asarray(k.astype(np.int64) * len(self.offsets) + below + upwards)
