"""NumPy's functions on traced arrays, in terms of the primitives and of one another."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from masterflow._expression import arrays
from masterflow._expression.dtypes import BOOL, INTEGER
from masterflow._expression.graph import Node
from masterflow._expression.products import PRODUCTS
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced, as_traced, traceable

_FEW_RIVALS = 32  # among these, argmax compares pairs, which theory can follow


def _reduce(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    a = as_traced(a)
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    if name.startswith("logical"):
        a = a.astype(bool)
    dtype = INTEGER if a.dtype == BOOL and name in ("add", "multiply") else a.dtype
    result = Traced(arrays.reduce(name, a.node, axes), traceable(dtype))
    return result.viewed(lambda x: np.expand_dims(x, axes)) if keepdims else result


def _scan(name: str, a: Traced, axis: int | None = None) -> Any:
    if axis is None:
        return _scan(name, a.ravel(), 0)
    node = a.swapaxes(axis, -1).node
    dtype = INTEGER if a.dtype == BOOL and name in ("add", "multiply") else a.dtype
    return Traced(Node("scan", (node,), name, node.shape) if a.size else node, dtype).swapaxes(
        axis, -1
    )


def _by_ufunc(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        if ufunc not in (np.add, np.multiply, np.maximum, np.minimum) or dtype:
            refuse(f"a reduction by {ufunc.__name__}")
        return function(ufunc.__name__, a, axis, **options)

    return method


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return ufunc(as_traced(a).reshape(np.shape(a) + (1,) * np.ndim(b)), b)


def _add_at(ufunc: np.ufunc, a: Any, key: Any, values: Any) -> None:
    if ufunc is not np.add or not isinstance(a, Traced) or a.dtype.kind != "f":
        refuse(f"{ufunc.__name__}.at on this array")
    a.at(key)[0].write(Traced(values).node, adds=True)


def _argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The first of the largest; as in NumPy, a NaN is larger than any number."""
    rows: Any = np.ravel(a) if axis is None else np.moveaxis(a, axis, 0)
    if len(rows) > _FEW_RIVALS:
        numbers = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
        is_best = (rows == rows.max(axis=0)) | (rows != rows)
        index = _where(is_best, numbers, len(rows) - 1).min(axis=0)
    else:
        best, index = rows[0], Traced(np.zeros(rows.shape[1:], int))
        for k in range(1, len(rows)):
            index = _where((best >= rows[k]) | (best != best), index, k)
            best = np.maximum(best, rows[k])
    return index.reshape(a.max(axis, keepdims=True).shape) if keepdims else index


def _where(condition: Any, *options: Any) -> Traced:
    if len(options) != 2:
        refuse("np.where with one argument, whose result has no fixed shape")
    dtype = np.result_type(*(x if type(x) in (int, float) else Traced(x).dtype for x in options))
    nodes = (Traced(x).node for x in (condition, *options))
    return Traced(arrays.elementwise("where", *nodes), traceable(dtype))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = Traced(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    if a.dtype == INTEGER and decimals >= 0:
        return a.copy()
    rounded = np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale
    return rounded.astype(a.dtype)


def scale_of(square: Traced) -> Any:
    """A power of two near ``1 / sqrt(square)``, even if that has overflowed. It has no slope."""
    return Traced(arrays.elementwise("scale", square.node))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """``|s x| / s``, with an s at which the powers neither overflow nor vanish."""
    x = x.astype(float)
    is_vector = x.ndim == 1 or isinstance(axis, int)
    is_euclidean = ord in (None, 2 if is_vector else "fro")
    if not is_euclidean and (not is_vector or ord <= 0):
        refuse(f"the norm with ord={ord!r}")

    def over_axis(name: str, terms: Any) -> Any:
        return _reduce(name, terms, axis, keepdims=keepdims)

    if ord in (1, np.inf):
        return over_axis("add" if ord == 1 else "maximum", abs(x))
    if is_euclidean:
        scale = scale_of(over_axis("add", x * x))
    else:  # a high power needs more than the rough scale of a square that has overflowed
        largest = over_axis("shift", abs(x)) + 2.0**-1000  # so that the scale is finite at 0
        rough = scale_of(largest**2)
        scale = rough * scale_of((rough * largest) ** 2)
    x = x * (scale if keepdims or axis is None else np.expand_dims(scale, axis))
    if is_euclidean:
        return np.sqrt(over_axis("add", x * x)) / scale
    return over_axis("add", abs(x) ** ord) ** (1 / ord) / scale


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(a, axis=axis, keepdims=keepdims)
    return total / (a.size // total.size)


def _variance(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum((a - _mean(a, axis, keepdims=True)) ** 2, axis=axis, keepdims=keepdims)
    return total / max(a.size // total.size - ddof, 0)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    filled = Traced(fill_value).astype(dtype or as_traced(a).dtype)
    own = np.shape(a) if shape is None else np.broadcast_shapes(shape)
    return Traced(arrays.broadcast(filled.node, own), filled.dtype)


def _concatenate(pieces: Any, axis: int | None = 0) -> Traced:
    own = [as_traced(x).reshape(-1) if axis is None else as_traced(x) for x in pieces]
    node = arrays.concatenate([x.node for x in own], normalize_axis_index(axis or 0, own[0].ndim))
    return Traced(node, traceable(np.result_type(*(x.dtype for x in own))))


def _stack(pieces: Any, axis: int = 0) -> Traced:
    return _concatenate([np.expand_dims(x, axis) for x in map(as_traced, pieces)], axis)


def _hstack(pieces: Any) -> Traced:
    own = [np.atleast_1d(x) for x in map(as_traced, pieces)]
    return _concatenate(own, int(own[0].ndim > 1))


def _block(pieces: Any, rank: int = 0) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def widest(x: Any) -> int:
        return max(map(widest, x)) if isinstance(x, list) else np.ndim(x)

    rank = rank or max(depth(pieces), widest(pieces))
    if not isinstance(pieces, list):
        return as_traced(pieces).reshape((1,) * (rank - np.ndim(pieces)) + np.shape(pieces))
    return _concatenate([_block(x, rank) for x in pieces], -depth(pieces))


def _along(a: Any, axis: int, key: Any) -> Any:
    return as_traced(a)[(slice(None),) * normalize_axis_index(axis, np.ndim(a)) + (key,)]


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for count, own in np.broadcast(shift, axis):
        cut = -count % max(a.shape[own], 1)
        a = _concatenate([_along(a, own, slice(cut, None)), _along(a, own, slice(cut))], own)
    return a


def _split(a: Any, sections: Any, axis: int = 0) -> list[Any]:
    ends = np.cumsum([0, *map(len, np.array_split(np.empty(a.shape[axis], bool), sections))])
    return [_along(a, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    edge = _along(a, axis, slice(1)).shape
    ends = (
        (x if np.ndim(x) else np.broadcast_to(x, edge))
        for x in (prepend, a, append)
        if x is not None
    )
    a = _concatenate(ends, axis) if n else a
    for _ in range(n):
        later, earlier = _along(a, axis, slice(1, None)), _along(a, axis, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


def _pad(a: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return _rearranged(np.pad, a, pad_width, mode)
    if mode != "constant" or np.ndim(constant_values):
        refuse("this kind of padding")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (a.ndim, 2)).tolist()):
        shapes = ((*a.shape[:axis], n, *a.shape[axis + 1 :]) for n in widths)
        before, after = (_full_like(a, constant_values, shape=x) for x in shapes)
        a = _concatenate([before, a, after], axis)
    return a


def _rearranged(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy moves the entries' numbers, and those then pick the entries."""
    return a.reshape(-1)[function(np.arange(a.size).reshape(a.shape), *args, **kwargs)]


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    return (_along(np.ravel(a), 0, indices) if axis is None else _along(a, axis, indices)).copy()


def _take_along_axis(a: Any, indices: Any, axis: int = -1) -> Any:
    key = list(np.indices(np.shape(a), sparse=True))
    key[axis] = indices
    return as_traced(a)[tuple(key)]


def _triangle(is_lower: bool, m: Any, k: int = 0) -> Traced:
    mask = np.tri(m.shape[-2], m.shape[-1], k - (not is_lower), bool) == is_lower
    return _where(mask, m, m.dtype.type(0))


def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return v.diagonal(k)
    size = len(v) + abs(k)
    matrix = _full_like(v, 0, shape=(size, size))
    matrix.reshape(-1)[max(k, -k * size) :: size + 1][: len(v)] = v
    return matrix


def _fill_diagonal(a: Any, val: Any) -> None:
    if not isinstance(a, Traced) or a.ndim != 2:
        refuse("fill_diagonal on this array")
    a.viewed(np.diagonal)[...] = val


def _viewing(function: Callable[..., Any], a: Traced, *args: Any, **kwargs: Any) -> Traced:
    return a.viewed(lambda x: function(x, *args, **kwargs))


def _ravel(a: Traced, order: str = "C") -> Traced:
    is_view = a.place.ghost.flags["F" if order == "F" else "C"]
    return a.reshape(-1, order=order) if is_view else a.flatten(order)


def _log_total(x: Traced, largest: Traced, axis: Any) -> Any:
    """``log(sum(exp(x - largest)))``, which is finite even if the largest entry is not."""
    gaps: Any = Traced(arrays.elementwise("gap", x.node, largest.node))
    return np.log(np.exp(gaps).sum(axis, keepdims=True))


def softmax(x: Any, axis: Any = None) -> Any:
    """As in SciPy."""
    x = as_traced(x).astype(float)
    weights = np.exp(x - _reduce("shift", x, axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    """As in SciPy."""
    x = as_traced(x).astype(float)
    largest = _reduce("shift", x, axis, keepdims=True)
    return x - largest - _log_total(x, largest, axis)


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As in SciPy."""
    a = as_traced(a).astype(float)
    largest = _reduce("shift", a, axis, keepdims=True)
    total = _log_total(a, largest, axis) + largest
    return total if keepdims else total.squeeze(axis)


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = np.finfo(float).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    infinite = _where(x > 0, high, _where(x < 0, low, nan))
    return _where(np.isfinite(x), x, infinite) if x.dtype.kind == "f" else x.copy()


_REDUCTIONS = {np.sum: "add", np.prod: "multiply", np.all: "logical_and", np.any: "logical_or"}
_REDUCTIONS |= {np.max: "maximum", np.amax: "maximum", np.min: "minimum", np.amin: "minimum"}
_VIEWS: list[Any] = [np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.squeeze]
_VIEWS += [np.expand_dims, np.atleast_1d, np.atleast_2d, np.broadcast_to, np.diagonal]
_VIEWS += [np.flip, np.fliplr, np.flipud, np.lib.stride_tricks.sliding_window_view]

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **PRODUCTS,
    **{function: functools.partial(_reduce, name) for function, name in _REDUCTIONS.items()},
    **{x: functools.partial(_viewing, x) for x in _VIEWS},
    **{x: functools.partial(_rearranged, x) for x in (np.tile, np.repeat, np.delete)},
    "reduce": _by_ufunc(_reduce),
    "accumulate": _by_ufunc(_scan),
    "outer": _outer,
    "at": _add_at,
    np.cumsum: functools.partial(_scan, "add"),
    np.cumprod: functools.partial(_scan, "multiply"),
    np.count_nonzero: lambda a, *args, **kwargs: np.sum(a != 0, *args, **kwargs),
    np.trace: lambda a, *args, **kwargs: a.diagonal(*args, **kwargs).sum(axis=-1),
    np.mean: _mean,
    np.var: _variance,
    np.std: lambda *args, **kwargs: np.sqrt(_variance(*args, **kwargs)),
    np.linalg.norm: _norm,
    np.argmax: _argmax,
    np.argmin: lambda a, *args, **kwargs: _argmax(-a.astype(float), *args, **kwargs),
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
    np.ravel: _ravel,
    np.copy: lambda a: a.copy(),
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.hstack: _hstack,
    np.vstack: lambda pieces: _concatenate([np.atleast_2d(x) for x in map(as_traced, pieces)]),
    np.column_stack: lambda pieces: _concatenate(
        [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_traced, pieces)], 1
    ),
    np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
    np.block: _block,
    np.split: _split,
    np.array_split: _split,
    np.roll: _roll,
    np.diff: _diff,
    np.pad: _pad,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.tril: functools.partial(_triangle, True),
    np.triu: functools.partial(_triangle, False),
    np.diag: _diag,
    np.fill_diagonal: _fill_diagonal,
    np.full_like: _full_like,
    np.zeros_like: lambda a, *args, **kwargs: _full_like(a, 0.0, *args, **kwargs),
    np.empty_like: lambda a, *args, **kwargs: _full_like(a, 0.0, *args, **kwargs),
    np.ones_like: lambda a, *args, **kwargs: _full_like(a, 1.0, *args, **kwargs),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}
