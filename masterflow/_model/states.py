"""States as users give them: ``about=``, ``points=`` and ``guesses=``."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from masterflow._errors import ModelError
from masterflow._model.inputs import as_array, as_reals
from masterflow._model.labels import Dimension, aligned, dimensions_of, merged, require_one_order
from masterflow._model.layout import Layout
from masterflow._numerics.arrays import Array


def _in_order(layout: Layout, given: Any, name: str) -> Any:
    """Labelled states, in the order of the model's components."""
    if isinstance(given, Mapping):
        parts = {k: _part_in_order(layout, k, x, name) for k, x in given.items()}
        stacked = (x for k, x in parts.items() if np.ndim(x) > len(layout.shapes.get(k, ())))
        require_one_order((f"a part of {name}", dimensions_of(x)[:1]) for x in stacked)
        return parts
    components = Dimension("component", pd.Index(layout.labels))
    for axis, own in enumerate(dimensions := dimensions_of(given)):
        is_named = own.labels is not None and own.labels.isin(layout.labels).any()
        if own.name == "component" or is_named:
            given = given.T if axis < len(dimensions) - 1 else given
            flat = as_array(aligned(given, name, (components,), "the state"), name)
            return layout.split(flat) if flat.shape[-1] == layout.size else flat
    (part, *others) = layout.shapes
    return given if others else _part_in_order(layout, part, given, name)


def _part_in_order(layout: Layout, part: str, given: Any, name: str) -> Any:
    if not dimensions_of(given) or not (rank := len(layout.shapes.get(part, ()))):
        return given
    automatic = tuple(
        Dimension(f"{part}_dim_{k}", pd.RangeIndex(n)) for k, n in enumerate(layout.shapes[part])
    )
    given = aligned(given, name, merged(layout.axes.get(part, ()), automatic), "the state")
    require_one_order([(name, dimensions_of(given)[-rank:]), *layout.others])
    return given


def as_states(
    layout: Layout, given: Any, name: str, convert: Callable[[Any, str], Array] = as_reals
) -> Array:
    """States as (point, component), from one state or a stack, whole or part by part."""
    shapes, given = layout.shapes, _in_order(layout, given, name)
    if not isinstance(given, Mapping):
        shapes = {name: next(iter(shapes.values())) if len(shapes) == 1 else (layout.size,)}
        given = {name: given}
    arrays = {part: convert(x, name) for part, x in given.items()}
    stacks = []
    for part, shape in shapes.items():
        array = arrays.get(part, np.zeros(0))
        if array.size and shape in (array.shape, array.shape[1:]):
            stacks.append(array.reshape(-1, math.prod(shape)))
    lengths = {len(stack) for stack in stacks}
    if not len(stacks) == len(shapes) == len(arrays) or len(lengths - {1}) > 1:
        raise ModelError(
            f"{name} must be a state with the shapes {layout.shapes}, or a stack of such states "
            f"along a first axis; got { ({part: x.shape for part, x in arrays.items()}) }."
        )
    return np.hstack([np.broadcast_to(x, (max(lengths), x.shape[1])) for x in stacks])


def as_about(layout: Layout, about: Any, convert: Callable[[Any, str], Array] = as_reals) -> Array:
    """One state, as a vector. A number fills a part, and a part's shape serves for all parts."""
    if not isinstance(about := _in_order(layout, about, "about"), Mapping):
        about = convert(about, "about")
        if about.shape in ((layout.size,), (1, layout.size)):
            return np.ravel(about)
        about = dict.fromkeys(layout.shapes, about)
    shapes = layout.shapes
    parts = {
        k: x if np.ndim(x) else np.full(shapes.get(k, ()), convert(x, "about"))
        for k, x in about.items()
    }
    state, *others = as_states(layout, parts, "about", convert)
    if others:
        raise ModelError(f"about must be a state, with the shapes {layout.shapes}; got several.")
    return np.asarray(state)
