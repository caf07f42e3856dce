"""The arguments of a model that take one value for all parts of the state, or one for each."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any

import pandas as pd

from masterflow._errors import ModelError
from masterflow._expression.direct import flattened, spelt
from masterflow._model.inputs import as_inexact
from masterflow._model.labels import dimensions_of
from masterflow._model.projection import Projection
from masterflow._model.scipy_laws import as_distribution, is_distribution
from masterflow._model.trees import leaves_of, name_of, nested, path_of, paths_by_name, under
from masterflow._model.values import invalid

_SEVERAL = "A rule with several parts names them in rule(state=...)."


def per_part(
    value: Any,
    name: str,
    convert: Callable[[Any, str], Any],
    parts: Collection[str],
    optional: bool = False,
) -> Any:
    """Convert one value, or each in a tree of them. If ``optional``, None will do."""
    if isinstance(value, pd.Series) and len(parts) > 1 and set(value.index) == set(parts):
        value = value.to_dict()
    if not isinstance(value, Mapping):
        return None if optional and value is None else convert(value, name)
    return MappingProxyType(
        {key: per_part(x, f"{name}[{key!r}]", convert, (), optional) for key, x in value.items()}
    )


def starts_of(initial: Any, parts: Collection[str], arguments: Collection[str]) -> dict[str, Any]:
    """The start of each leaf. ``arguments`` are those of the rule that no data field fills."""
    if not isinstance(initial, Mapping):
        return dict.fromkeys(parts, initial)
    if len(parts) == 1 and not set(parts) <= set(initial) <= set(arguments):
        return leaves_of(dict.fromkeys(parts, initial))
    if set(initial) != set(parts):
        raise ModelError(
            f"initial has the keys {list(initial)}, but the parts of the state are {list(parts)}. "
            + _SEVERAL
        )
    return leaves_of({part: initial[part] for part in parts})


def as_given(starts: dict[str, Any], given: Any) -> Any:
    """The way back: the starts of the leaves, read-only and nested as the user's were."""
    if not isinstance(given, Mapping):
        return next(iter(starts.values()))
    tree = nested({path_of(name): x for name, x in starts.items()})
    if tree.keys() != given.keys():  # the one part was not named
        (tree,) = tree.values()
    return per_part(tree, "initial", lambda x, _: x, ())


def by_leaf(
    value: Any, name: str, leaves: Collection[str], optional: bool = False
) -> dict[str, Any]:
    """What `per_part` gave, for each leaf that has a value. The narrowest name decides."""
    known = paths_by_name(leaves)
    parts = tuple(dict.fromkeys(path_of(x)[0] for x in leaves))
    if not isinstance(value, Mapping):
        value = dict.fromkeys(parts, value)
    given = {path: x for path, x in flattened(value).items() if not isinstance(x, Mapping)}
    is_bare = len(parts) == 1 and not all(name_of(path) in known for path in given)
    named = {}
    for path, x in given.items():
        own = name_of(parts + path)
        own = own if is_bare and own in known else name_of(path)
        if own not in known:
            raise ModelError(
                f"{spelt((name, *path))} is given, but the parts of the state are {list(known)}. "
                + _SEVERAL
            )
        named[own] = x
    found: dict[str, Any] = {}
    for own in sorted(named, key=lambda own: len(known[own])):
        found |= dict.fromkeys(under([own], leaves, name), named[own])
    if not optional and (lacking := [x for x in leaves if x not in found]):
        raise ModelError(
            f"{name} has the keys {list(value)}, and no value for {spelt(path_of(lacking[0]))}. "
            f"Give one value for all, or one for each: the parts of the state are {list(leaves)}."
        )
    return {x: found[x] for x in leaves if found.get(x) is not None}


def as_start(value: Any, name: str) -> Any:
    """An array or a distribution. A labelled array keeps its labels."""
    if value is None:
        raise ModelError(f"{name} is None. Give it an array or, in a tree, leave its key out.")
    if isinstance(value, list | tuple) and any(isinstance(x, Mapping) for x in value):
        raise ModelError(
            f"{name} is a list, but a tree is made of mappings. Use dict(enumerate(...))."
        )
    start = as_distribution(value, name) if is_distribution(value) else as_inexact(value, name)
    if 0 in start.shape:
        raise ModelError(f"{name} must hold at least one number; got shape {start.shape}.")
    return value.copy() if dimensions_of(value) else start


def as_projection(value: Any, name: str) -> Projection:
    """Walls, or a circle."""
    if not isinstance(value, Projection):
        raise invalid(name, "be a Box, such as Box(low=0), or Periodic()", value)
    return value
