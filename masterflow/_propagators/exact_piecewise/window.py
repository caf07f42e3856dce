"""The part of the lattice that is kept."""

import attrs
import numpy as np

from masterflow._numerics.arrays import Array, Floats


def negligible(sites: int) -> float:
    """The mass that may be held at the edge. While it costs little, the tails are kept too."""
    return 1e-100 if sites < 2_000 else 1e-16


@attrs.define
class Window:
    """``ends`` holds the low ends, then the high ones. Those that the user gave never move."""

    ends: Floats
    is_free: Array

    @classmethod
    def of(cls, bounds: Floats) -> "Window":
        """From bounds as (end, component), which are infinite where none was given."""
        return cls(bounds.ravel(), np.isinf(bounds.ravel()))

    @property
    def low(self) -> Floats:
        """The low ends."""
        return self.ends[: len(self.ends) // 2]

    @property
    def high(self) -> Floats:
        """The high ends."""
        return self.ends[len(self.ends) // 2 :]

    def covering(self, low: Floats, high: Floats) -> "Window":
        """With its free ends at these."""
        return Window(np.where(self.is_free, np.append(low, high), self.ends), self.is_free)

    def grow(self, sides: Array, stride: Floats) -> bool:
        """Move these sides outwards, if they are free. Returns whether any did move."""
        share = 1 / (1 + np.count_nonzero(stride))
        step = np.maximum(share * (self.high - self.low), stride)
        self.ends = self.ends + np.append(-step, step) * (sides & self.is_free)
        return bool((sides & self.is_free).any())
