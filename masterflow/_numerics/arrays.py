"""Names for array types, and the one array idiom that every layer needs."""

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
