"""States as users give them: ``about=``, ``points=`` and ``guesses=``."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._model.layout import Layout
from masterflow._model.values import as_reals
from masterflow._numerics.arrays import Array


def as_states(
    layout: Layout, given: Any, name: str, convert: Callable[[Any, str], Array] = as_reals
) -> Array:
    """States as (point, component), from one state or a stack, whole or part by part."""
    shapes = layout.shapes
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
    if not isinstance(about, Mapping):
        about = convert(about, "about")
        if about.shape in ((layout.size,), (1, layout.size)):
            return np.ravel(about)
        about = dict.fromkeys(layout.shapes, about)
    shapes = layout.shapes
    parts = {k: x if np.ndim(x) else np.full(shapes.get(k, ()), x) for k, x in about.items()}
    state, *others = as_states(layout, parts, "about", convert)
    if others:
        raise ModelError(f"about must be a state, with the shapes {layout.shapes}; got several.")
    return np.asarray(state)
