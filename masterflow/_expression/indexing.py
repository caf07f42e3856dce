"""Indexing by a datum, as in ``w[current]``. An index that is out of range gives NaN."""

from typing import Any

import numpy as np

from masterflow._expression.graph import Node, apply, as_node, lookup
from masterflow._numerics.arrays import Array

as_nodes = np.frompyfunc(as_node, 1, 1)


def _options(shape: tuple[int, ...], key: tuple[Any, ...]) -> tuple[Node, Array]:
    """Number the values that the nodes in ``key`` can take together.

    Returns the number as a node (NaN if out of range), and for each number the flat positions
    that ``key`` then selects. NumPy finds those, so its rules for mixed indices hold.
    """
    axes_used = [0 if k is None else np.ndim(k) if np.asarray(k).dtype == bool else 1 for k in key]
    axis, lengths, number = 0, {}, as_node(0.0)
    for place, (entry, used) in enumerate(zip(key, axes_used, strict=True)):
        if isinstance(entry, Node):
            length = lengths[place] = shape[axis]
            index = apply("where", apply("less", entry, 0.0), entry + length, entry)
            inside = apply("logical_and", apply("less", -1.0, index), apply("less", index, length))
            number = number * length + apply("where", inside, index, np.nan)
        axis += len(shape) - sum(axes_used) + 1 if entry is Ellipsis else used
    positions = np.arange(np.prod(shape)).reshape(shape)
    selected = []
    for values in np.ndindex(*lengths.values()):
        given = dict(zip(lengths, values, strict=True))
        selected.append(positions[tuple(given.get(place, k) for place, k in enumerate(key))])
    return number, np.array(selected)


def read(array: Array, key: tuple[Any, ...]) -> Array:
    """``array[key]`` as an array of nodes; ``array`` holds nodes or numbers."""
    number, selected = _options(array.shape, key)
    options = array.ravel()[selected.reshape(len(selected), -1)]
    if array.dtype == object:
        nodes = [apply("choose", number, *column) for column in options.T]
    else:
        table = np.vstack([options, np.full(options.shape[1], np.nan)])
        nodes = lookup(table, apply("where", apply("equal", number, number), number, len(options)))
        if array.dtype == bool:
            nodes = [apply("not_equal", node, 0.0) for node in nodes]
    return np.array(nodes, object).reshape(selected.shape[1:])


def write(array: Array, key: tuple[Any, ...], values: Array) -> None:
    """``array[key] = values``, for arrays of nodes."""
    number, selected = _options(array.shape, key)
    values = np.broadcast_to(values, selected.shape[1:]).flatten()
    for option, positions in enumerate(selected.reshape(len(selected), -1)):
        is_chosen = apply("equal", number, option)
        for position, value in zip(positions, values, strict=True):
            array.flat[position] = apply("where", is_chosen, value, array.flat[position])
    if not array.flat[0].is_truth_value:
        array.flat[0] = apply("where", apply("equal", number, number), array.flat[0], np.nan)
