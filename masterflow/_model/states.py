"""States as users give them: ``about=``, ``points=`` and ``guesses=``."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
import pandas as pd

from masterflow._errors import ModelError
from masterflow._expression.direct import flattened
from masterflow._model.inputs import as_array, as_inexact, as_reals
from masterflow._model.labels import Dimension, aligned, dimensions_of, merged, require_one_order
from masterflow._model.layout import Layout
from masterflow._model.trees import Leaf, halves, matched
from masterflow._numerics.arrays import Array

_Convert = Callable[[Any, str], Array]


def as_states(layout: Layout, given: Any, name: str, convert: _Convert = as_reals) -> Array:
    """States as (point, component), from one state or a stack, whole or part by part."""
    given = _by_half(layout, given, name)
    shapes = layout.shapes
    if not isinstance(given, Mapping):
        shapes = {name: next(iter(shapes.values())) if len(shapes) == 1 else (layout.size,)}
        given = {name: given}
    arrays = {part: convert(x, name) for part, x in given.items()}
    found = {part: x.shape for part, x in arrays.items()}
    stacks = [
        arrays[part].reshape(-1, math.prod(shape))
        for part, shape in shapes.items()
        if part in arrays and arrays[part].size and shape in (found[part], found[part][1:])
    ]
    lengths = set(map(len, stacks))
    if not len(stacks) == len(shapes) == len(arrays) or len(lengths - {1}) > 1:
        raise ModelError(
            f"{name} must be a state with the shapes {layout.shapes}, or a stack of such states "
            f"along a first axis; got {found}."
        )
    return np.hstack([np.broadcast_to(x, (max(lengths), x.shape[1])) for x in stacks])


def as_about(layout: Layout, about: Any, convert: _Convert = as_reals) -> Array:
    """One state, as a vector. A number fills a part, and a part's shape serves for all parts."""
    about = _by_half(layout, about, "about")
    if not isinstance(about, Mapping):
        about = convert(about, "about")
        if about.shape in ((layout.size,), (1, layout.size)):
            return np.ravel(about)
        about = dict.fromkeys(layout.shapes, about)
    parts = {
        part: x if np.ndim(x) else np.full(layout.shapes.get(part, ()), convert(x, "about"))
        for part, x in about.items()
    }
    states = as_states(layout, parts, "about", convert)
    if len(states) > 1:
        raise ModelError(f"about must be a state, with the shapes {layout.shapes}; got several.")
    return states.ravel()


def _by_half(layout: Layout, given: Any, name: str) -> Any:
    """As `_in_order`. A complex part may be given whole, or as its real components."""
    whole = attrs.evolve(layout, shapes=layout.whole_shapes)
    if isinstance(given, Mapping):
        is_split = given.keys() <= layout.shapes.keys()
    else:
        array = as_array(given, name)
        is_split = array.shape[-1:] == (layout.size,) and not np.iscomplexobj(array)
        is_split &= array.shape != (2,) or bool(dimensions_of(given))  # two points of a scalar
    if is_split or whole.size == layout.size:
        return _in_order(layout, given, name)
    parts = given if isinstance(given, Mapping) else dict.fromkeys(whole.shapes, given)
    parts = _in_order(whole, parts, name)
    return halves(
        {k: x if k in layout.shapes else as_inexact(x, name) + 0j for k, x in parts.items()}
    )


def _in_order(layout: Layout, given: Any, name: str) -> Any:
    """Labelled states, in the order of the model's components."""
    if isinstance(given, Mapping):
        is_tree = any(isinstance(k, Leaf) for k in layout.shapes)
        if is_tree and not given.keys() <= layout.shapes.keys():
            given = matched(flattened(given), layout.shapes, f"{name} must be a state")
        parts = {k: _part_in_order(layout, k, x, name) for k, x in given.items()}
        stacks = (x for k, x in parts.items() if np.ndim(x) > len(layout.shapes.get(k, ())))
        require_one_order((f"a part of {name}", dimensions_of(x)[:1]) for x in stacks)
        return parts
    for axis, (dim, labels) in enumerate(dimensions_of(given), 1):
        if dim == "component" or (labels is not None and labels.isin(layout.labels).any()):
            if axis < given.ndim:
                given = given.T
            components = Dimension("component", pd.Index(layout.labels))
            flat = as_array(aligned(given, name, (components,), "the state"), name)
            return layout.split(flat) if flat.shape[-1] == layout.size else flat
    part, *others = layout.shapes
    return given if others else _part_in_order(layout, part, given, name)


def _part_in_order(layout: Layout, part: str, given: Any, name: str) -> Any:
    """In the order of the part's own dimensions, or of those that a result gives it."""
    shape = layout.shapes.get(part)
    if not (shape and dimensions_of(given)):
        return given
    as_in_results = tuple(
        Dimension(f"{part}_dim_{k}", pd.RangeIndex(n)) for k, n in enumerate(shape)
    )
    given = aligned(given, name, merged(layout.axes.get(part, ()), as_in_results), "the state")
    require_one_order([(name, dimensions_of(given)[-len(shape) :]), *layout.others])
    return given
