"""Functions that turn their argument into a plain array, and so never ask a traced one.

While it is traced, a user's function runs as a copy in which their names mean ours. Nothing that
another thread can see is changed. In the same way a datum may index an array that it names.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from masterflow._expression import functions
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
        np.array: lambda *a, **k: _asarray(*a, **k).copy(),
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


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    """The copy. The user's own functions that it names are copied too."""
    known = _replacements()

    def rebind(value: Any) -> Any:
        if id(value) in known:
            return known[id(value)]
        if type(value) is np.ndarray:
            return value.view(Parameter)
        if isinstance(value, types.ModuleType):
            is_ours = value.__name__ in ("numpy", "scipy", "scipy.special")
            return _Module(value, rebind) if is_ours else value
        if not isinstance(value, types.FunctionType) or "-packages" in value.__code__.co_filename:
            return value
        space, cells = dict(value.__globals__), [types.CellType() for _ in value.__closure__ or ()]
        copy = types.FunctionType(value.__code__, space, closure=tuple(cells))
        copy.__kwdefaults__ = value.__kwdefaults__
        copy.__dict__ = vars(value)
        known[id(value)] = copy
        copy.__defaults__ = tuple(map(rebind, value.__defaults__ or ()))
        space.update({name: rebind(space[name]) for name in _names(value.__code__) & set(space)})
        for new, old in zip(cells, value.__closure__ or (), strict=True):
            if old != types.CellType():  # it has a value
                new.cell_contents = rebind(old.cell_contents)
        return copy

    return rebind(function)  # type: ignore[no-any-return]
