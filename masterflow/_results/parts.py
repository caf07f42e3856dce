"""The arguments of a model that take one value for all parts of the state, or one for each."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import pandas as pd

from masterflow._errors import ModelError
from masterflow._model.inputs import as_reals
from masterflow._model.labels import dimensions_of
from masterflow._model.projection import Box
from masterflow._model.scipy_laws import as_distribution, is_distribution
from masterflow._results.arguments import as_instance


def per_part(
    value: Any,
    name: str,
    convert: Callable[[Any, str], Any],
    parts: Sequence[str],
    optional: bool = False,
) -> Any:
    """Convert one value, or a mapping of them by part. If ``optional``, None or a gap will do."""
    if isinstance(value, pd.Series) and len(parts) > 1 and set(value.index) == set(parts):
        value = value.to_dict()
    if not isinstance(value, Mapping):
        return None if optional and value is None else convert(value, name)
    given = {part: x for part, x in value.items() if not (optional and x is None)}
    if not set(given) <= set(parts) or (not optional and len(given) < len(parts)):
        raise ModelError(
            f"{name} has the keys {list(given)}, but the parts of the state are {list(parts)}. A "
            "rule with several parts names them in rule(state=...)."
        )
    return MappingProxyType({part: convert(x, f"{name}[{part!r}]") for part, x in given.items()})


def by_part(value: Any, parts: Sequence[str]) -> dict[str, Any]:
    """What `per_part` gave, for each part that has a value, in the order of the parts."""
    if isinstance(value, Mapping):
        return {part: value[part] for part in parts if part in value}
    return {} if value is None else dict.fromkeys(parts, value)


def as_start(value: Any, name: str) -> Any:
    """An array or a distribution. A labelled array keeps its labels."""
    start = as_distribution(value, name) if is_distribution(value) else as_reals(value, name)
    if 0 in start.shape:
        raise ModelError(f"{name} must hold at least one number; got shape {start.shape}.")
    return value.copy() if dimensions_of(value) else start


def as_box(value: Any, name: str) -> Any:
    """A projection."""
    return as_instance(value, name, Box, "Box(low=0)")
