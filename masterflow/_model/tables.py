"""Users' tables, as read-only columns."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from masterflow._errors import ModelError, within_memory
from masterflow._expression.dtypes import WIDE
from masterflow._model.inputs import as_array, as_numbers, as_weights
from masterflow._model.labels import (
    UNLABELLED,
    Dimensions,
    dimensions_of,
    in_order,
    is_labelled,
    is_reordered,
    merged,
    oriented,
)
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Array, Floats

# The names of dimensions by which rows are told from features.
ROW_NAMES = ("row", "sample", "observation", "member", "step", "time")
FEATURE_NAMES = ("feature", "component", "column", "variable")


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """The names of fields, of which none may come twice."""
    counts = Counter(names)
    for name, count in counts.items():
        if count > 1:
            raise ModelError(f"The field {name!r} is given twice; give each field its own name.")
    return tuple(counts)


class Columns(NamedTuple):
    """A table, the labels of each column's further dimensions, and the chance of each row."""

    arrays: Mapping[str, Array]
    axes: dict[str, Dimensions]
    weights: Floats | None


@within_memory
def as_table(table: Any, weights: Any = None) -> Columns:
    """From a mapping of arrays, a DataFrame or a Dataset. Weights are matched to rows by label."""
    if not isinstance(table, Mapping | pd.DataFrame) or not len(table.keys()):
        example = "as in {'x': inputs, 'y': targets}, a DataFrame or a Dataset"
        raise invalid("table", f"have named columns, {example}", table)
    names = distinct(map(str, table.keys()))
    values = [x for _, x in table.items()]
    row_name = _row_dimension([*values, weights])
    given = {name: oriented(x, row_name) for name, x in zip(names, values, strict=True)}
    (rows,) = merged((UNLABELLED,), *(dimensions_of(x)[:1] for x in given.values()))
    columns = {name: _as_column(x, name, rows.labels) for name, x in given.items()}
    lengths = {name: len(x) for name, x in columns.items()}
    if len(set(lengths.values())) > 1:
        raise invalid("All columns", "have the same number of rows", lengths)
    if weights is not None:
        weights = in_order(weights, [0], rows.labels, "weights", "the table")
        weights = as_weights(weights, "weights", lengths[names[0]], normalised=False)
    axes = {name: dimensions_of(x)[1:] for name, x in given.items()}
    return Columns(MappingProxyType(columns), axes, weights)


def _row_dimension(arrays: list[Any]) -> list[Hashable]:
    """The name of the rows of some DataArrays, in a list that is empty if there are none.

    It is the dimension that all have; of several, that which is called a row, or comes first.
    """
    dims = [x.dims for x in arrays if hasattr(x, "dims")]
    if not dims:
        return []
    shared = [dim for dim in dims[0] if all(dim in own for own in dims)]
    called_rows = [x for x in shared if x in ROW_NAMES]
    likely = called_rows or [x for x in shared if x not in FEATURE_NAMES] or shared
    if len(likely) == 1:
        return likely
    if len({own[:1] for own in dims}) > 1:
        raise ModelError(f"Every column must start with the dimension of rows; got {dims}.")
    return list(dims[0][:1])


def _as_column(values: Any, name: str, rows: Any) -> Array:
    """Finite numbers, whose labels agree with those of the table's ``rows``."""
    (_, labels), *_ = dimensions_of(values) or [UNLABELLED]
    # The order of rows may matter, as in a Trajectory, and then neither column's is right.
    if is_reordered(labels, rows):
        raise ModelError(
            f"The columns have different indices: {brief(labels.tolist())} in {name!r}, but "
            f"{brief(rows.tolist())} in another. Match rows by label with pd.DataFrame(table) or "
            "xr.align, or by position with to_numpy()."
        )
    title = f"Column {name!r}"
    column = as_array(in_order(values, [0], rows, f"column {name!r}", "the table"), title)
    if column.dtype.kind not in WIDE or not (column.ndim and column.size):
        requirement = "hold real numbers or complex ones, in one or more rows of one shape"
        raise invalid(title, requirement, np.ravel(column)[:3], "Convert it, or leave it out.")
    is_bad = ~np.isfinite(column)
    if is_bad.any():
        row = np.argwhere(is_bad)[0, 0]
        label = f" (label {labels[row]})" if is_labelled(labels) else ""
        raise ModelError(
            f"{title} has {column[is_bad][0]} in row {row}{label}, counting from 0. Fill that "
            "cell or drop the row."
        )
    return as_numbers(column, title, real=False)
