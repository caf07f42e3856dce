"""Direct calls of a user's function in which no integer overflows."""

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from masterflow._expression.copying import copied

_GROWING: set[Any] = {np.add, np.subtract, np.multiply, np.power, np.square, np.matmul, np.vecdot}
_GROWING |= {np.dot, np.vdot, np.inner, np.outer, np.einsum, np.tensordot, np.left_shift}
_OVERFLOWS: ContextVar[list[Any]] = ContextVar("overflows")
_LARGEST = 2.0**63 * (1 - 1e-15)


def _as_kind(value: Any, kind: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_as_kind(x, kind) for x in value)
    if isinstance(value, Unbounded):
        value = np.asarray(value)
    is_whole = getattr(value, "dtype", np.dtype(float)).kind in "iuO" or type(value) is int
    return np.asarray(value).astype(kind) if kind and is_whole else value


def _guarded(value: Any) -> Any:
    if type(value) is int or getattr(value, "dtype", np.dtype(float)).kind in "iuO":
        return np.asarray(value).view(Unbounded)
    return value


class Unbounded(np.ndarray[Any, Any]):
    """Integers that turn into Python's, which have no limit, where NumPy's would wrap round."""

    def _apply(self, key: Any, function: Any, inputs: Any, options: dict[str, Any]) -> Any:
        options = {name: _as_kind(x, None) for name, x in options.items()}
        outputs = options.pop("out", None)
        try:
            result = function(*_as_kind(inputs, None), **options)
        except (TypeError, OverflowError):  # NumPy has no exp of Python's integers
            result = function(*_as_kind(inputs, float), **options)
        if key in _GROWING and np.asarray(result).dtype.kind in "iu":
            is_shift = key is np.left_shift
            rough = (np.ldexp if is_shift else function)(
                *(_as_kind(x, None if is_shift and k else float) for k, x in enumerate(inputs)),
                **options,
            )
            if abs(rough).max(initial=0) >= _LARGEST:
                _OVERFLOWS.get().append(key)
                result = np.asarray(function(*_as_kind(inputs, object), **options), object)
        if outputs is not None and np.ndim(outputs[0]):
            np.copyto(outputs[0], result, casting="same_kind")
        return _guarded(result) if isinstance(result, np.ndarray | np.generic | int) else result

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        return self._apply(ufunc, getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _GROWING:
            return self._apply(function, function, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _guarded(super().__getitem__(key))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())


def _as_unbounded(value: Any) -> Any:
    return _guarded(value) if type(value) is np.ndarray else value


class Direct:
    """A function that reads narrow numbers as wide ones."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = copied(function)
        self._unbounded = copied(function, _as_unbounded)
        self._reads_integers = self._unbounded is not function

    def overflowing(self, arguments: Mapping[str, Any]) -> Any:
        """If an integer overflows in this call, the results that it should give; or else None."""
        if self._reads_integers or any(x.dtype.kind in "iu" for x in arguments.values()):
            token = _OVERFLOWS.set(overflows := list[Any]())
            with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
                stack.callback(_OVERFLOWS.reset, token)
                returned = self._unbounded(**{k: _guarded(x.copy()) for k, x in arguments.items()})
                parts = returned if isinstance(returned, Mapping) else {None: returned}
                return {key: _plain(x) for key, x in parts.items()} if overflows else None
        return None


def _plain(value: Any) -> Any:
    array = np.asanyarray(value)
    return np.asarray(array, float) if array.dtype == object else array
