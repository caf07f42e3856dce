"""Functions that turn their argument into a plain array, and so never ask a traced one.

While it is traced, a user's function runs as a copy in which their names mean ours. In the same way
a datum may index an array that it reads.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from masterflow._expression import functions
from masterflow._expression.copying import copied
from masterflow._expression.traced import as_traced, has_traced


class Parameter(np.ndarray[Any, Any]):
    """A constant array while a function is traced: a plain array that a datum can index."""

    def __array_wrap__(self, array: Any, context: Any = None, is_scalar: bool = False, /) -> Any:
        return array[()] if is_scalar else array.view(Parameter)  # a sum stays a number

    def __getitem__(self, key: Any) -> Any:
        return as_traced(np.asarray(self))[key] if has_traced(key) else super().__getitem__(key)


def _asarray(a: Any, dtype: Any = None) -> Any:
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def _on_traced(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """``ours`` if the first argument holds something traced, such as a list of traced numbers."""

    def either(*args: Any, **kwargs: Any) -> Any:
        if has_traced(args[:1]):
            return ours(as_traced(args[0]), *args[1:], **kwargs)
        return theirs(*args, **kwargs)

    return either


class _Module:
    """NumPy or SciPy, as the copy sees it."""

    def __init__(self, module: types.ModuleType, rebind: Callable[[Any], Any]) -> None:
        self._module = module
        self._rebind = rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))


@functools.cache
def _replacements(special: types.ModuleType | None) -> dict[int, Callable[..., Any]]:
    """By the id of the library's function."""
    ours: dict[Any, Any] = {x: x for x in (np.sum, np.mean, np.any, np.all)}
    ours[np.asarray] = ours[np.asanyarray] = _asarray
    ours[np.array] = lambda *args, **kwargs: np.copy(_asarray(*args, **kwargs))
    if special:  # else it is not loaded, and a function cannot have named it
        for x in (functions.softmax, functions.log_softmax, functions.logsumexp):
            ours[getattr(special, x.__name__)] = x
    return {id(theirs): _on_traced(theirs, x) for theirs, x in ours.items()}


def rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    """The copy."""
    by_id = _replacements(sys.modules.get("scipy.special"))

    def rebind(value: Any) -> Any:
        match value:
            case types.ModuleType(__name__="numpy" | "scipy" | "scipy.special"):
                return _Module(value, rebind)
        return value.view(Parameter) if type(value) is np.ndarray else by_id.get(id(value), value)

    return copied(function, rebind)
