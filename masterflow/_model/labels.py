"""Where two of the user's arrays meet, their labels and named dimensions are matched.

An index of 0, 1, 2, ... is no labels, except beside another order of the same numbers.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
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
    if not _is_xarray(value):
        return ()
    names = [None if dim == f"dim_{k}" else dim for k, dim in enumerate(value.dims)]
    return tuple(map(Dimension, names, map(value.indexes.get, value.dims)))


def _is_xarray(value: Any) -> bool:
    return hasattr(value, "indexes") and hasattr(value, "isel") and hasattr(value, "shape")


def is_labelled(labels: Any) -> bool:
    """Whether an index says more than the positions do."""
    return labels is not None and not labels.equals(pd.RangeIndex(len(labels)))


def permutation(labels: Any, wanted: Any) -> Integers | None:
    """The positions that put labels in the wanted order; None if they are not the same labels."""
    if labels is None or wanted is None or len(labels) != len(wanted):
        return None
    if labels.equals(wanted):
        return np.arange(len(labels))
    # A file's header is text, even where its first column holds the same labels as numbers.
    flat = labels.to_flat_index(), wanted.to_flat_index()
    for own, other in (flat, [x.map(str) for x in flat]):
        if own.is_unique and other.is_unique and (order := own.get_indexer(other)).min() >= 0:
            return np.asarray(order)
    return None


def is_reordered(labels: Any, other: Any) -> bool:
    """Whether two indices hold the same labels in different orders."""
    return (order := permutation(labels, other)) is not None and bool((np.diff(order) < 0).any())


def _transposed(value: Any, order: Sequence[int]) -> Any:
    if _is_xarray(value):
        return value.transpose(*(value.dims[k] for k in order))
    return value if list(order) == sorted(order) else value.T


def oriented(value: Any, first: Collection[Hashable], last: Collection[Hashable] = ()) -> Any:
    """With the dimensions of these names first, and last."""
    names = [x.name for x in dimensions_of(value)]
    ranks = [(name in last) - (name in first) for name in names]
    return _transposed(value, np.argsort(ranks, kind="stable").tolist()) if names else value


def _reordered(value: Any, axis: int, wanted: Any, name: str, other: str) -> Any:
    labels = dimensions_of(value)[axis].labels
    if (order := permutation(labels, wanted)) is not None:
        return (
            value.isel({value.dims[axis]: order})
            if _is_xarray(value)
            else value.take(order, axis=axis)
        )
    if is_labelled(labels) and is_labelled(wanted):
        extra, lacking = (a[~a.isin(b)].tolist() for a, b in ((labels, wanted), (wanted, labels)))
        repeated = [*labels[labels.duplicated()], *wanted[wanted.duplicated()]]
        cause = f"only {name} has {brief(extra)}, and only {other} has {brief(lacking)}"
        raise ModelError(
            f"The labels of {name} do not match those of {other}: "
            f"{cause if extra or lacking else f'{brief(repeated)} are repeated'}. Give both the "
            "same labels, or match by position with to_numpy()."
        )
    return value


def aligned(value: Any, name: str, to: Dimensions, other: str, *, from_first: bool = False) -> Any:
    """A value in the order of the dimensions ``to``, which are those of ``other``.

    Dimensions pair up by name if they can, and otherwise from the last, as NumPy broadcasts.
    """
    names, wanted = [x.name for x in dimensions_of(value)], [x.name for x in to]
    if not names or not to:
        return value
    shared = [x for x in names if x is not None and names.count(x) == wanted.count(x) == 1]
    if len(shared) == len(names):
        value = _transposed(value, np.argsort([wanted.index(x) for x in names]).tolist())
        for axis, place in enumerate(places := sorted(map(wanted.index, names))):
            value = _reordered(value, axis, to[place].labels, name, other)
        if from_first or places == list(range(len(to)))[-len(places) :]:
            return value
        return np.expand_dims(as_array(value, name), [k for k in range(len(to)) if k not in places])
    if len(shared) == len(to):
        rest = [k for k, x in enumerate(names) if x not in shared]
        own = [names.index(x) for x in wanted]
        value = _transposed(value, own + rest if from_first else rest + own)
    axes = range(min(len(names), len(to))) if from_first else range(-min(len(names), len(to)), 0)
    for axis in axes:
        own_name = dimensions_of(value)[axis].name
        if own_name != wanted[axis] and (own_name in shared or wanted[axis] in shared):
            raise ModelError(
                f"{name} has the dimensions {names}, and {other} has {wanted}. Give them the same "
                "names, or match by position with to_numpy()."
            )
        value = _reordered(value, axis % len(names), to[axis].labels, name, other)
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
    """Two arrays that broadcast, in the order of the larger; and their dimensions."""
    lead, other = sorted(pair, key=lambda name: -len(dimensions_of(pair[name])))
    pair[other] = aligned(pair[other], other, dimensions_of(pair[lead]), lead)
    first, second = pair.values()
    return first, second, merged(dimensions_of(pair[lead]), dimensions_of(pair[other]))


def square(matrix: Any, name: str) -> tuple[Any, Dimension]:
    """A matrix with its columns in the order of its rows, and their labels."""
    if len(dimensions_of(matrix)) != 2:
        return matrix, UNLABELLED
    rows, columns = (x.labels for x in dimensions_of(matrix))
    matrix = _reordered(matrix, 1, rows, f"the columns of {name}", "its rows")
    is_unnamed = not is_labelled(rows) and permutation(columns, rows) is None
    return matrix, Dimension(None, columns if is_unnamed and is_labelled(columns) else rows)


def in_order(matrix: Any, dimension: Dimension, name: str, other: str) -> Any:
    """A `square` matrix with both axes in the order of a dimension."""
    for axis in range(len(dimensions_of(matrix))):
        matrix = _reordered(matrix, axis, dimension.labels, name, other)
    return matrix


def require_one_order(arrays: Iterable[tuple[str, Dimensions]]) -> None:
    """A rule sees plain arrays, so those with the same labels must have them in the same order."""
    distinct = {id(dimensions): (name, dimensions) for name, dimensions in arrays if dimensions}
    for (name, own), (other, theirs) in itertools.combinations(distinct.values(), 2):
        names = [
            [x.name for x in a if x.name in {y.name for y in b} - {None}]
            for a, b in ((own, theirs), (theirs, own))
        ]
        clashes = [names] * (names[0] != names[1])
        for a, b in itertools.product(own, theirs):
            if is_reordered(a.labels, b.labels):
                clashes.append([a.labels.tolist(), b.labels.tolist()])
        if clashes:
            raise ModelError(
                f"The order is {brief(clashes[0][0])} in {name}, but {brief(clashes[0][1])} in "
                f"{other}, and the rule matches them by position. Put them in one order, with "
                "reindex or transpose; or drop the labels with to_numpy()."
            )
