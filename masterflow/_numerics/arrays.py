"""Names for array types, and the array idioms that several layers need."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def pieces(total: int, size: int) -> Iterator[slice]:
    """Cut ``range(total)`` into consecutive slices of at most ``size`` (and at least one) items."""
    size = max(size, 1)
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def ranks(counts: Integers) -> Integers:
    """``0, ..., count - 1`` for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def padded(owner: Integers, values: Array, rows: int, filler: float) -> Array:
    """A table with one row for each owner, from values as (..., item) with sorted owners."""
    counts = np.bincount(owner, minlength=rows)
    table = np.full((*values.shape[:-1], rows, counts.max(initial=0)), filler)
    table[..., owner, ranks(counts)] = values
    return table


def read_only(array: Any) -> Array:
    """A copy that cannot be written to."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy
