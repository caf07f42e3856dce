"""The order in which NumPy lays out a result: ``2 * m.T`` is not in C order.

That decides whether a later `ravel` is a view, and so where a write to it goes. NumPy itself shows
the order, when the same function is called on arrays of zeros.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from masterflow._expression.graph import Node
from masterflow._expression.indexing import Strided


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for x in value for leaf in _leaves(x)]
    return [value]


def _zeros(value: Any) -> Any:
    match value:
        case list() | tuple():
            return type(value)(map(_zeros, value))
        case Strided():
            return np.zeros_like(value.place.layout, value.dtype)
        case Node():
            return 0.0
    return value


def in_order_of(result: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of ``function(*args, **kwargs)``, with its axes in memory as NumPy has them."""
    if not isinstance(result, Strided) or result.place.layout.ndim < 2:
        return result
    may_be_permuted = function is operator.getitem
    for x in _leaves(args):
        if isinstance(x, Strided):
            if x.place.buffer is result.place.buffer:  # a view has its order already
                return result
            x = x.place.layout
        may_be_permuted |= isinstance(x, np.ndarray) and not x.flags.c_contiguous
    if may_be_permuted:
        # Zeros are no matrix to solve with, and floats no index. C order is then the best guess.
        failures = np.linalg.LinAlgError, IndexError, TypeError
        with contextlib.suppress(*failures), np.errstate(all="ignore"):
            example = function(*_zeros(args), **{name: _zeros(x) for name, x in kwargs.items()})
            order = np.argsort(-np.abs(example.strides), kind="stable")
            return np.transpose(result, order).copy().transpose(np.argsort(order))  # type: ignore[call-overload]
    return result
