"""Where two of the user's arrays meet, their labels and named dimensions are matched.

An index of 0, 1, 2, ... is no labels, except beside another order of the same numbers.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from masterflow._errors import ModelError
from masterflow._model.inputs import as_array
from masterflow._model.values import brief
from masterflow._numerics.arrays import Integers


class Dimension(NamedTuple):
    """One axis of an array. Either field may be None."""

    name: Hashable
    labels: Any  # a pandas Index


Dimensions = tuple[Dimension, ...]
UNLABELLED = Dimension(None, None)


def dimensions_of(value: Any) -> Dimensions:
    """Those of a Series, a DataFrame or a DataArray; none for anything else."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return tuple(Dimension(index.name, index) for index in value.axes)
    if not (hasattr(value, "indexes") and hasattr(value, "shape")):
        return ()
    # xarray calls an unnamed axis dim_0, dim_1, ...
    names = [None if dim == f"dim_{k}" else dim for k, dim in enumerate(value.dims)]
    return tuple(map(Dimension, names, map(value.indexes.get, value.dims)))


def is_labelled(labels: Any) -> bool:
    """Whether an index says more than the positions do."""
    return labels is not None and not labels.equals(pd.RangeIndex(len(labels)))


def permutation(labels: Any, wanted: Any) -> Integers | None:
    """The positions that put labels in the wanted order; None if they are not the same labels."""
    if labels is None or wanted is None or len(labels) != len(wanted):
        return None
    if labels.equals(wanted):
        return np.arange(len(labels))
    own = labels.to_flat_index()
    other = wanted.to_flat_index()
    if not own.isin(other).all():
        # A file's header is text, even where its first column holds the same labels as numbers.
        own = own.map(str)
        other = other.map(str)
    if not (own.is_unique and other.is_unique):
        return None
    order: Integers = own.get_indexer(other)
    return order if order.min() >= 0 else None


def is_reordered(labels: Any, other: Any) -> bool:
    """Whether two indices hold the same labels in different orders."""
    order = permutation(labels, other)
    return order is not None and bool((np.diff(order) < 0).any())


def _transposed(value: Any, ranks: list[int]) -> Any:
    """With its dimensions sorted by their ranks."""
    if ranks == sorted(ranks):
        return value
    if isinstance(value, pd.DataFrame):
        return value.T
    return value.transpose(*(value.dims[k] for k in np.argsort(ranks, kind="stable")))


def oriented(value: Any, first: Collection[Hashable], last: Collection[Hashable] = ()) -> Any:
    """With the dimensions of these names first, and last."""
    return _transposed(value, [(x.name in last) - (x.name in first) for x in dimensions_of(value)])


def in_order(value: Any, axes: Collection[int], wanted: Any, name: str, other: str) -> Any:
    """A value with some axes in the order of the labels ``wanted``, which are those of ``other``.

    Where either has no labels, they are matched by position.
    """
    for axis, (_, labels) in enumerate(dimensions_of(value)):
        if axis not in axes:
            continue
        order = permutation(labels, wanted)
        if order is not None:
            is_pandas = isinstance(value, pd.Series | pd.DataFrame)
            value = value.take(order, axis) if is_pandas else value.isel({value.dims[axis]: order})
        elif is_labelled(labels) and is_labelled(wanted):
            extra = labels[~labels.isin(wanted)].tolist()
            lacking = wanted[~wanted.isin(labels)].tolist()
            cause = f"only {name} has {brief(extra)}, and only {other} has {brief(lacking)}"
            if not (extra or lacking):
                repeated = [*labels[labels.duplicated()], *wanted[wanted.duplicated()]]
                cause = f"{brief(repeated)} are repeated"
            raise ModelError(
                f"The labels of {name} do not match those of {other}: {cause}. Give both the "
                "same labels, or match by position with to_numpy()."
            )
    return value


def aligned(value: Any, name: str, to: Dimensions, other: str) -> Any:
    """A value in the order of the dimensions ``to``, which are those of ``other``.

    Dimensions pair up by name if all those of one array have a namesake in the other. Otherwise
    they pair up from the last, as NumPy broadcasts.
    """
    names = [x.name for x in dimensions_of(value)]
    wanted = [x.name for x in to]
    if not names or not to:
        return value
    shared = [x for x in wanted if x is not None and names.count(x) == wanted.count(x) == 1]
    is_by_name = len(shared) == min(len(names), len(to))
    if is_by_name:
        value = _transposed(value, [shared.index(x) if x in shared else -1 for x in names])
        to = tuple(x for x in to if x.name in shared)
    for axis, partner in zip(reversed(range(len(names))), reversed(to), strict=False):
        own = dimensions_of(value)[axis].name
        if own != partner.name and (own in shared or partner.name in shared):
            raise ModelError(
                f"{name} has the dimensions {names}, and {other} has {wanted}. Give them the same "
                "names, or match by position with to_numpy()."
            )
        value = in_order(value, [axis], partner.labels, name, other)
    if is_by_name and shared != wanted[-len(shared) :]:  # NumPy would pair it with other axes
        lacking = [k for k, x in enumerate(wanted) if x not in shared]
        return np.expand_dims(as_array(value, name), lacking)
    return value


def merged(*each: Dimensions) -> Dimensions:
    """The names and labels of arrays that broadcast, each from the first that has any."""
    columns = itertools.zip_longest(*(x[::-1] for x in each), fillvalue=UNLABELLED)
    return tuple(
        Dimension(
            next((x.name for x in column if x.name is not None), None),
            max((x.labels for x in column), key=lambda x: (is_labelled(x), x is not None)),
        )
        for column in columns
    )[::-1]


def together(**pair: Any) -> tuple[Any, Any, Dimensions]:
    """Two arrays that broadcast, in the order of the one with more axes; and their dimensions."""
    lead, other = sorted(pair, key=lambda name: -len(dimensions_of(pair[name])))
    axes = dimensions_of(pair[lead])
    pair[other] = aligned(pair[other], other, axes, lead)
    first, second = pair.values()
    return first, second, merged(axes, dimensions_of(pair[other]))


def square(matrix: Any, name: str) -> tuple[Any, Dimension]:
    """A matrix with its columns in the order of its rows, and their labels."""
    if len(dimensions_of(matrix)) != 2:
        return matrix, UNLABELLED
    (_, rows), (_, columns) = dimensions_of(matrix)
    matrix = in_order(matrix, [1], rows, f"the columns of {name}", "its rows")
    # Labels of the columns that do not match are an error, unless the rows have none.
    takes_columns = is_labelled(columns) and permutation(columns, rows) is None
    return matrix, Dimension(None, columns if takes_columns else rows)


def require_one_order(arrays: Iterable[tuple[str, Dimensions]]) -> None:
    """A rule sees plain arrays, so those with the same labels must have them in the same order."""
    # An array may be listed twice, and is not to be compared with itself.
    distinct = {id(axes): (name, axes) for name, axes in arrays if axes}
    for (name, own), (other, theirs) in itertools.combinations(distinct.values(), 2):
        shared = {x.name for x in own} & {x.name for x in theirs} - {None}
        order = [x.name for x in own if x.name in shared]
        their_order = [x.name for x in theirs if x.name in shared]
        for a, b in itertools.product(own, theirs):
            if is_reordered(a.labels, b.labels):
                order = a.labels.tolist()
                their_order = b.labels.tolist()
        if order != their_order:
            raise ModelError(
                f"The order is {brief(order)} in {name}, but {brief(their_order)} in {other}, and "
                "the rule matches them by position. Put them in one order, with reindex or "
                "transpose; or drop the labels with to_numpy()."
            )
