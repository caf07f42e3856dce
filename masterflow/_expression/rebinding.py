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
from masterflow._expression.traced import Parameter, as_traced, has_traced


def _asarray(a: Any, dtype: Any = None) -> Any:
    a = as_traced(a)
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def _on_array(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(as_traced(a), *args, **kwargs)


def _replacements() -> dict[int, Callable[..., Any]]:
    """By the id of the function that each stands for."""
    ours: dict[Any, Any] = {
        np.asarray: _asarray,
        np.asanyarray: _asarray,
        np.array: lambda *a, **k: np.copy(_asarray(*a, **k)),
    }
    ours |= {x: functools.partial(_on_array, x) for x in (np.sum, np.mean, np.any, np.all)}
    if special := sys.modules.get("scipy.special"):
        own = functions.softmax, functions.log_softmax, functions.logsumexp
        ours |= {getattr(special, x.__name__): x for x in own}

    def either(theirs: Any, traced: Any) -> Callable[..., Any]:
        return lambda *a, **k: (traced if has_traced(a[:1]) else theirs)(*a, **k)

    return {id(theirs): either(theirs, traced) for theirs, traced in ours.items()}


class _Module:
    """NumPy or SciPy, as the copy sees it."""

    def __init__(self, module: types.ModuleType, rebind: Callable[[Any], Any]) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))


def rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    """The copy."""
    known = _replacements()

    def rebind(value: Any) -> Any:
        if id(value) in known:
            return known[id(value)]
        if isinstance(value, types.ModuleType):
            is_ours = value.__name__ in ("numpy", "scipy", "scipy.special")
            return _Module(value, rebind) if is_ours else value
        return value.view(Parameter) if type(value) is np.ndarray else value

    return copied(function, rebind)
