"""The types of numbers. There are four: truth values, integers that never wrap, floats and complex.

What an untraced function returns has no fixed type: it may be 0 for all samples that were tried,
and 0.5 for the next. So it counts as a float, whose dtype notes the type that was *seen*. That only
decides how a whole number is handed to the next function, which may index with it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from masterflow._numerics.arrays import Array, Floats

DType = np.dtype[Any]
BOOL = np.dtype(bool)
INTEGER = np.dtype(np.int64)
REAL = np.dtype(float)
COMPLEX = np.dtype(complex)
WIDE: dict[str, DType] = {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": REAL, "c": COMPLEX}


def widened(value: Any) -> Any:
    """An array, a scalar or a table of NumPy's other number types, in ours. Else the value."""
    if isinstance(value, pd.DataFrame) or hasattr(type(value), "data_vars"):  # or a Dataset
        table = value
        for name, column in value.items():
            wide = widened(column)
            if wide is not column:
                table = value.copy(deep=False) if table is value else table
                table[name] = wide
        return table
    dtype = getattr(value, "dtype", None) if hasattr(type(value), "astype") else None
    if isinstance(value, pd.Series) and hasattr(dtype, "numpy_dtype"):  # it may have gaps
        nullable: Any = {"i": "Int64", "u": "Int64", "f": "Float64"}.get(value.dtype.kind)
        return value.astype(nullable) if nullable and "64" not in value.dtype.name else value
    if not isinstance(dtype, np.dtype) or _wide(dtype) == dtype:
        return value
    is_huge = dtype == np.uint64 and value.size and value.max() > np.iinfo(INTEGER).max
    return value.astype(REAL if is_huge else _wide(dtype))


def _wide(dtype: DType) -> DType:
    if dtype.names:
        return np.dtype([(x, _wide(dtype[x].base), dtype[x].shape) for x in dtype.names])
    return WIDE.get(dtype.kind, dtype)


def is_complex(value: Any) -> bool:
    """Whether it has the complex type or, however it is nested, holds something that has."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return is_complex([*np.ravel(value)]) if kind == "O" else kind == "c" or type(value) is complex


def complex_from(real: Any, imag: Any) -> Array:
    """Not as ``real + 1j * imag``, in which an infinite half would spoil the other."""
    return np.stack([real, imag], axis=-1).astype(float, order="C").view(complex)[..., 0]


def joined(halves: Iterable[Floats], dtypes: Iterable[DType]) -> list[Array]:
    """An array for each type. A complex one takes two halves."""
    rest = iter(halves)
    return [complex_from(next(rest), next(rest)) if x == COMPLEX else next(rest) for x in dtypes]


def seen_as(dtype: DType) -> DType:
    """The type of a value that has so far had this one."""
    return REAL if dtype.kind == "f" else np.dtype(float, metadata={"seen": WIDE[dtype.kind]})


def seen(dtype: DType) -> DType:
    """The type that such a value has had; for any other, its own."""
    kind: DType = dtype.metadata.get("seen", dtype) if dtype.metadata else dtype
    return kind


@np.errstate(invalid="ignore")
def narrowed(values: Floats, dtype: DType) -> Array:
    """A copy in the type that was seen, if nothing is lost."""
    kind = seen(dtype)
    converted = values.astype(kind)
    return converted if kind.kind in "fc" or np.array_equal(converted, values) else values.copy()


def narrowed_each(samples: Floats, dtype: DType) -> Any:
    """As `narrowed`, for each sample by itself."""
    together = narrowed(samples, dtype)
    return together if together.dtype == seen(dtype) else [narrowed(x, dtype) for x in samples]
