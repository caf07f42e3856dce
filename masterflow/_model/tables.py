"""Users' tables, as read-only columns."""

from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from masterflow._errors import ModelError, within_memory
from masterflow._model.inputs import as_array, as_numbers, as_weights
from masterflow._model.labels import (
    UNLABELLED,
    Dimension,
    Dimensions,
    aligned,
    dimensions_of,
    is_reordered,
    merged,
    oriented,
)
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats

ROW_NAMES = ("row", "sample", "observation", "member", "step", "time")  # of a dimension
FEATURE_NAMES = ("feature", "component", "column", "variable")


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """The names of fields, of which none may come twice."""
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ModelError(f"The field {repeated[0]!r} is given twice; give each field its own name.")
    return tuple(counts)


def _as_column(name: str, values: Any, labels: Any) -> Array:
    column = as_array(values, f"Column {name!r}")
    if column.dtype.kind not in "biuf" or not (column.ndim and column.size):
        raise ModelError(
            f"Column {name!r} must hold real numbers, in one or more rows of one shape; got "
            f"{brief(np.ravel(column)[:3])}. Convert it, or leave it out."
        )
    if (bad := np.argwhere(~np.isfinite(column))).size:
        row = bad[0, 0]
        label = "" if labels is None or labels[row] == row else f" (label {labels[row]})"
        raise ModelError(
            f"Column {name!r} has {column[tuple(bad[0])]} in row {row}{label}, counting from 0. "
            "Fill that cell or drop the row."
        )
    return as_numbers(column, name)


def _row_name(arrays: list[Any]) -> set[Any]:
    """The named dimension that all have; of several, that which is called a row, or comes first."""
    dims = [x.dims for x in arrays if hasattr(x, "dims")]
    if not dims:
        return set()
    shared = [dim for dim in dims[0] if all(dim in own for own in dims)]
    likely = [x for x in shared if x in ROW_NAMES] or [x for x in shared if x not in FEATURE_NAMES]
    if len(likely := likely or shared) == 1:
        return set(likely)
    if len({own[:1] for own in dims}) > 1:
        raise ModelError(f"Every column must start with the dimension of rows; got {dims}.")
    return set(dims[0][:1])


class Columns(NamedTuple):
    """A table, its weights, and the labels of each column's further dimensions."""

    arrays: Mapping[str, Array]
    weights: Floats | None
    axes: dict[str, Dimensions]


@within_memory
def as_table(table: Any, weights: Any = None) -> Columns:
    """From a mapping of arrays, a DataFrame or a Dataset. Weights are matched to rows by label."""
    if not isinstance(table, Mapping | pd.DataFrame) or not len(table.keys()):
        raise ModelError(
            "table must have named columns, as in {'x': inputs, 'y': targets}, a DataFrame or a "
            f"Dataset; got {brief(table)}."
        )
    names, values = distinct(map(str, table.keys())), [x for _, x in table.items()]
    row = _row_name([*values, weights])
    given = {name: oriented(x, row) for name, x in zip(names, values, strict=True)}
    rows = merged(*(dimensions_of(x)[:1] for x in given.values()))
    to = tuple(Dimension(None, x.labels) for x in rows)

    columns = {}
    for name, x in given.items():
        (own,) = dimensions_of(x)[:1] or (UNLABELLED,)
        # The order of rows may matter, as in a Trajectory, and then neither column's is right.
        if to and is_reordered(own.labels, to[0].labels):
            raise ModelError(
                f"The columns have different indices: {brief(own.labels.tolist())} in {name!r}, "
                f"but {brief(to[0].labels.tolist())} in another. Match rows by label with "
                "pd.DataFrame(table) or xr.align, or by position with to_numpy()."
            )
        x = aligned(x, f"column {name!r}", to, "the table", from_first=True)
        columns[name] = _as_column(name, x, own.labels)
    if len(set((lengths := {name: len(x) for name, x in columns.items()}).values())) > 1:
        raise ModelError(f"All columns must have the same number of rows; got {lengths}.")
    if weights is not None:
        weights = aligned(weights, "weights", to, "the table")
        weights = as_weights(weights, "weights", lengths[names[0]], normalised=False)
    axes = {name: dimensions_of(x)[1:] for name, x in given.items()}
    return Columns(MappingProxyType(columns), weights, axes)
