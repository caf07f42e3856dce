"""The types of numbers. There are three: truth values, integers that never wrap, and floats.

What an untraced function returns has no fixed type: it may be 0 for all samples that were tried,
and 0.5 for the next. So it counts as a float, whose dtype notes the type that was *seen*. That only
decides how a whole number is handed to the next function, which may index with it.
"""

from typing import Any

import numpy as np
import pandas as pd

from masterflow._numerics.arrays import Array, Floats

BOOL, INTEGER, REAL = np.dtype(bool), np.dtype(np.int64), np.dtype(float)
WIDE: dict[str, np.dtype[Any]] = {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": REAL}


def widened(value: Any) -> Any:
    """An array, a scalar or a table of NumPy's other number types, in ours. Else the value."""
    if isinstance(value, pd.DataFrame):
        narrow = {k: widened(x).dtype for k, x in value.items() if widened(x) is not x}
        return value.astype(narrow) if narrow else value
    is_array = isinstance(value, np.generic) or hasattr(type(value), "astype")
    dtype = getattr(value, "dtype", None) if is_array else None
    if not isinstance(dtype, np.dtype) or WIDE.get(dtype.kind, dtype) == dtype:
        return value
    if dtype == np.uint64 and value.size and value.max() > np.iinfo(INTEGER).max:
        return value.astype(REAL)
    return value.astype(WIDE[dtype.kind])


def seen_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of a value that has so far had this one."""
    return REAL if dtype.kind == "f" else np.dtype(float, metadata={"seen": WIDE[dtype.kind]})


def seen(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that such a value has had; for any other, its own."""
    kind: np.dtype[Any] = dtype.metadata.get("seen", dtype) if dtype.metadata else dtype
    return kind


def narrowed(values: Floats, dtype: np.dtype[Any]) -> Array:
    """A copy in the type that was seen, if nothing is lost."""
    kind = seen(dtype)
    with np.errstate(invalid="ignore"):
        converted = values.astype(kind)
    return converted if kind == REAL or np.array_equal(converted, values) else values.copy()


def narrowed_each(samples: Floats, dtype: np.dtype[Any]) -> Any:
    """As `narrowed`, for each sample by itself."""
    together = narrowed(samples, dtype)
    return together if together.dtype == seen(dtype) else [narrowed(x, dtype) for x in samples]
