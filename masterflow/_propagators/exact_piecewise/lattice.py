"""The points that whole jumps can reach, numbered along each axis."""

import math
from fractions import Fraction

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.commensurate import common_unit, simple_fraction
from masterflow._problem.request import ON_THE_EDGE

_LARGEST = 2**50  # whole numbers up to here are exact as floats, with room for a sum


@attrs.frozen(eq=False)
class LatticeAxis:
    """The points ``offset + k * unit``. Point number n has ``k, which offset = divmod(n, count)``.

    There is one offset for each start or wall that whole jumps do not lead to from another.
    """

    unit: float
    offsets: Floats  # increasing, below `unit`
    denominator: int  # makes both whole, so that three steps of 0.1 are 0.3; or else it is 0

    @classmethod
    def through(cls, points: Floats, jumps: Floats, label: str) -> "LatticeAxis":
        """The coarsest one that holds these jumps, and those of the points that are finite."""
        found = common_unit(jumps)
        if found is None:
            sizes = ", ".join(f"{x:.6g}" for x in np.unique(abs(jumps[jumps != 0]))[:6])
            raise UnsupportedError(
                f"There is no lattice: {label} jumps by amounts such as {sizes}, which are not "
                "modest multiples of one unit.",
            )
        unit = simple_fraction(found or 1.0)
        # Of the points that share an offset, the nearest to 0 has the most digits of it.
        points = points[np.argsort(abs(points))[: np.isfinite(points).sum()]]
        phases = (points / float(unit) + ON_THE_EDGE) % 1
        order = np.argsort(phases, kind="stable")
        groups = np.flatnonzero(np.diff(phases[order], prepend=-1) > ON_THE_EDGE)
        chosen = map(simple_fraction, points[np.minimum.reduceat(order, groups)].tolist())
        offsets = [x - unit * math.floor(x / unit + Fraction(ON_THE_EDGE)) for x in chosen]
        denominator = math.lcm(*(x.denominator for x in (unit, *offsets)))
        return cls(
            float(unit), np.array(offsets, float), denominator if denominator < _LARGEST else 0
        )

    def position(self, number: Integers) -> Floats:
        """Where points lie."""
        k, which = np.divmod(number, len(self.offsets))
        scale = float(self.denominator)
        if not scale:
            return np.asarray(self.offsets[which] + k * self.unit)
        whole = np.rint(self.offsets * scale)[which] + k * np.rint(self.unit * scale)
        return np.asarray(whole / scale)

    def number(self, position: Floats, *, upwards: bool = False) -> Integers:
        """The last point at or below a position, or the first at or above it."""
        margin = (-2 if upwards else 2) * ON_THE_EDGE * self.unit
        farthest = _LARGEST * self.unit
        k, rest = np.divmod(np.clip(position + margin, -farthest, farthest), self.unit)
        ends = np.append(self.offsets, self.offsets[0] + self.unit)
        below = np.searchsorted(ends, rest, side="right") - 1
        return np.asarray(k.astype(np.int64) * len(self.offsets) + below + upwards)
