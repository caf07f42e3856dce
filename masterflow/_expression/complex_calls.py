"""Direct calls on complex numbers, in which NumPy would drop their imaginary parts or order them.

A trace does neither. But it may stop at something else first, and the function is then called.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.exceptions import ComplexWarning

from masterflow._errors import ModelError
from masterflow._expression.refusal import require_order

_FILTERS = threading.RLock()  # of warnings, which all threads share


@contextlib.contextmanager
def keeping_imaginary_parts(label: str) -> Iterator[None]:
    """With an error in place of NumPy's warning."""
    try:
        with _FILTERS, warnings.catch_warnings(action="error", category=ComplexWarning):
            yield
    except ComplexWarning as warning:
        raise ModelError(
            f"{label} drops an imaginary part. Write .real if that is meant. Otherwise use a "
            "complex array, or a complex start."
        ) from warning


def watched(value: Any) -> Any:
    """A number or an array as one that raises `Unordered`; anything else as it is."""
    is_numeric = isinstance(value, np.ndarray | np.inexact) and value.dtype.kind in "fc"
    return np.asarray(value).view(_Watched) if is_numeric else value


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return np.asarray(value) if isinstance(value, _Watched) else value


class _Watched(np.ndarray[Any, Any]):
    """What is computed from it is watched too, since that may be complex."""

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        require_order(ufunc, inputs)
        options = {name: _plain(x) for name, x in options.items()}
        return watched(getattr(ufunc, method)(*_plain(inputs), **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        require_order(function, args)
        return watched(super().__array_function__(function, types, args, kwargs))

    def __getitem__(self, key: Any) -> Any:
        return watched(super().__getitem__(key))
