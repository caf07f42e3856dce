"""Direct calls of a user's function, in which narrow numbers are wide and no integer overflows."""

import contextlib
import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from masterflow._expression.copying import copied

Path = tuple[Any, ...]  # the keys that lead to a value in nested mappings
Results = dict[Path, Any]  # a function that returns no mapping has the one path ()

# The functions whose result can be far larger than their integer operands.
_GROWING = {
    *(np.add, np.subtract, np.multiply, np.power, np.square, np.left_shift),
    *(np.matmul, np.vecdot, np.dot, np.vdot, np.inner, np.outer, np.einsum, np.tensordot),
}
_LARGEST = 2.0**63 * (1 - 1e-15)  # of an int64, less the rounding of an estimate in floats
_HAS_OVERFLOWED = contextvars.ContextVar[bool]("has_overflowed")


def _unmasked(x: Any) -> Any:
    is_masked = isinstance(x, np.ma.MaskedArray) and x.mask.any()
    return np.where(x.mask, np.nan, x.data) if is_masked else x


def flattened(tree: Any) -> Results:
    """The value at the end of each path. It may be an empty mapping."""
    if not (isinstance(tree, Mapping) and tree):
        return {(): tree}
    return {(key, *path): x for key, own in tree.items() for path, x in flattened(own).items()}


def spelt(path: Path) -> str:
    """As in code: ``p['hidden']['w']``."""
    return "".join(f"[{key!r}]" if k else str(key) for k, key in enumerate(path))


def as_results(returned: Any) -> Results:
    """What a user's function returned, by path. What is masked becomes NaN."""
    return {path: _unmasked(x) for path, x in flattened(returned).items()}


def _is_whole(value: Any) -> bool:
    return type(value) is int or (hasattr(value, "dtype") and value.dtype.kind in "iuO")


def _plain(value: Any, dtype: Any = None) -> Any:
    """With its integers as ordinary arrays, of this type if one is given."""
    if isinstance(value, list | tuple):
        return type(value)(_plain(x, dtype) for x in value)
    is_converted = isinstance(value, Unbounded) or (dtype and _is_whole(value))
    return np.asarray(value, dtype) if is_converted else value


def _unbounded(value: Any) -> Any:
    return np.asarray(value).view(Unbounded) if _is_whole(value) else value


def _shifted(a: Any, b: Any) -> Any:
    return a * 2.0**b


def _without_overflow(kind: Any, function: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """A call of NumPy's function ``kind``, or of one of its methods."""
    options = {name: _plain(x) for name, x in options.items()}
    outputs = options.pop("out", None)
    try:
        result = function(*_plain(inputs), **options)
    except (TypeError, OverflowError):  # NumPy has no exp of Python's integers
        result = function(*_plain(inputs, float), **options)
    if kind in _GROWING and np.asarray(result).dtype.kind in "iu":
        in_floats = _shifted if kind is np.left_shift else function
        if abs(in_floats(*_plain(inputs, float), **options)).max(initial=0) >= _LARGEST:
            _HAS_OVERFLOWED.set(True)
            result = np.asarray(function(*_plain(inputs, object), **options), object)
    if outputs is not None and np.ndim(outputs[0]):
        np.copyto(outputs[0], result, casting="same_kind")
    return _unbounded(result)


class Unbounded(np.ndarray[Any, Any]):
    """Integers that turn into Python's, which have no limit, where NumPy's would wrap round."""

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        return _without_overflow(ufunc, getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _GROWING:
            return _without_overflow(function, function, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _unbounded(super().__getitem__(key))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())


class DirectCall:
    """Two copies of a function: ``plain``, and a slow one on `Unbounded` integers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = copied(function)
        self._exact = copied(function, lambda x: _unbounded(x) if type(x) is np.ndarray else x)
        self._reads_integers = self._exact is not function

    def overflowing(self, arguments: Mapping[str, Any]) -> Results | None:
        """If an integer overflows in this call, the results that it should give; or else None."""
        if self._reads_integers or any(map(_is_whole, arguments.values())):
            context = contextvars.copy_context()
            with contextlib.suppress(Exception):  # the plain call will show a true fault
                given = {name: _unbounded(x.copy()) for name, x in arguments.items()}
                results = as_results(context.run(self._exact, **given))
                if _HAS_OVERFLOWED in context:
                    arrays = {key: np.asarray(x) for key, x in results.items()}
                    return {
                        k: x.astype(float) if x.dtype == object else x for k, x in arrays.items()
                    }
        return None
