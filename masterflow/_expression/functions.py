"""NumPy's functions on traced arrays, in terms of the primitives and of one another.

Each has the name, the arguments and the meaning of NumPy's, as far as its arguments go.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from masterflow._expression import arrays
from masterflow._expression.complex_maths import angle, scale_of, squared
from masterflow._expression.dtypes import BOOL, INTEGER, is_complex
from masterflow._expression.factorisations import FACTORISATIONS
from masterflow._expression.fourier import FOURIER
from masterflow._expression.graph import Node
from masterflow._expression.products import PRODUCTS, by_name, with_rank
from masterflow._expression.refusal import refuse
from masterflow._expression.sorting import FEW_RIVALS, SORTING
from masterflow._expression.traced import Traced, as_traced, by_halves, index_of, traceable

_TINY = 2.0**-1000  # near the least float, and added to a norm so that its scale is finite at 0


def _total_type(name: str, a: Traced) -> Any:
    """A sum or a product of truth values counts them."""
    return INTEGER if a.dtype == BOOL and name in ("add", "multiply") else traceable(a.dtype)


def _reduce(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    a = as_traced(a)
    if name == "add" and is_complex(a):
        return by_halves(partial(_reduce, name, axis=axis, keepdims=keepdims), a)
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    if name.startswith("logical"):
        a = a.astype(bool)
    result = Traced(arrays.reduce(name, a.node, axes), _total_type(name, a))
    return result.viewed(lambda x: np.expand_dims(x, axes)) if keepdims else result


def _scan(name: str, a: Traced, axis: int | None = None) -> Any:
    if axis is None:
        return _scan(name, a.ravel(), 0)
    if name == "add" and is_complex(a):
        return by_halves(partial(_scan, name, axis=axis), a)
    node = a.swapaxes(axis, -1).node
    if a.size:
        node = Node("scan", (node,), name, node.shape)
    return Traced(node, _total_type(name, a)).swapaxes(axis, -1)


def _by_ufunc(
    function: Any, ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, **options: Any
) -> Any:
    if ufunc.__name__ not in ("add", "multiply", "maximum", "minimum") or dtype:
        refuse(f"a reduction by {ufunc.__name__}")
    return function(ufunc.__name__, a, axis, **options)


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return ufunc(as_traced(a)[..., *[None] * np.ndim(b)], b)


def _add_at(ufunc: np.ufunc, a: Any, key: Any, values: Any) -> None:
    if ufunc is not np.add or not isinstance(a, Traced) or a.dtype.kind not in "fc":
        refuse(f"{ufunc.__name__}.at on this array")
    for half, terms in zip(a.halves, as_traced(values).astype(a.dtype).halves, strict=True):
        half.place.indexed(index_of(key)).write(terms.node, adds=True)


def _argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The first of the largest; as in NumPy, a NaN is larger than any number."""
    rows: Any = np.ravel(a) if axis is None else np.moveaxis(a, axis, 0)
    if len(rows) > FEW_RIVALS:
        numbers = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
        is_best = (rows == rows.max(axis=0)) | (rows != rows)
        index = _where(is_best, numbers, len(rows) - 1).min(axis=0)
    else:
        best = rows[0]
        index = Traced(np.zeros(best.shape, int))
        for k in range(1, len(rows)):
            index = _where((best >= rows[k]) | (best != best), index, k)
            best = np.maximum(best, rows[k])
    return index.reshape(a.max(axis, keepdims=True).shape) if keepdims else index


def _where(condition: Any, *options: Any) -> Traced:
    if len(options) != 2:
        refuse("np.where with one argument, whose result has no fixed shape")
    if is_complex(condition):
        condition = as_traced(condition) != 0
    if is_complex(options):
        return by_halves(partial(_where, condition), *options)
    # Python's own numbers adapt to the type of the array that they meet.
    dtype = np.result_type(*(x if type(x) in (int, float) else Traced(x).dtype for x in options))
    nodes = (Traced(x).node for x in (condition, *options))
    return Traced(arrays.elementwise("where", *nodes), traceable(dtype))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    a = Traced(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype == INTEGER and decimals >= 0:
        return a.copy()
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale
    return rounded.astype(a.dtype)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """``|s x| / s``, with an s at which the powers neither overflow nor vanish."""
    x = x.inexact()
    is_vector = x.ndim == 1 or isinstance(axis, int)
    is_euclidean = ord in (None, 2 if is_vector else "fro")
    if not is_euclidean and (not is_vector or ord <= 0):
        refuse(f"the norm with ord={ord!r}")
    over_axis: Any = partial(_reduce, axis=axis, keepdims=keepdims)
    if ord in (1, np.inf):
        return over_axis("add" if ord == 1 else "maximum", abs(x))
    if is_euclidean:
        scale = scale_of(over_axis("add", squared(x)))
    else:  # a high power needs more than the rough scale of a square that has overflowed
        largest = over_axis("shift", abs(x)) + _TINY
        rough = scale_of(largest**2)
        scale = rough * scale_of((rough * largest) ** 2)
    x = x * (scale if keepdims or axis is None else np.expand_dims(scale, axis))
    if is_euclidean:
        return np.sqrt(over_axis("add", squared(x))) / scale
    return over_axis("add", abs(x) ** ord) ** (1 / ord) / scale


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(a, axis=axis, keepdims=keepdims)
    return total / (a.size // total.size)


def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum(squared(a - _mean(a, axis, keepdims=True)), axis=axis, keepdims=keepdims)
    return total / max(a.size // total.size - ddof, 0)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    filled = as_traced(fill_value).astype(dtype or as_traced(a).dtype)
    own = np.shape(a) if shape is None else np.broadcast_shapes(shape)
    return by_halves(lambda x: Traced(arrays.broadcast(x.node, own), x.dtype), filled)


def _like(value: float, a: Any, *args: Any, **kwargs: Any) -> Traced:
    return _full_like(a, value, *args, **kwargs)


def _concatenate(pieces: Any, axis: int | None = 0) -> Traced:
    own = [as_traced(x).reshape(-1) if axis is None else as_traced(x) for x in pieces]
    if is_complex(own):
        return by_halves(lambda *halves: _concatenate(halves, axis or 0), *own)
    node = arrays.concatenate([x.node for x in own], normalize_axis_index(axis or 0, own[0].ndim))
    return Traced(node, traceable(np.result_type(*(x.dtype for x in own))))


def _stack(pieces: Any, axis: int = 0) -> Traced:
    return _concatenate([np.expand_dims(x, axis) for x in map(as_traced, pieces)], axis)


def _hstack(pieces: Any) -> Traced:
    own = [with_rank(x, 1) for x in pieces]
    return _concatenate(own, 1 if own[0].ndim > 1 else 0)


def _block(pieces: Any, rank: int = 0) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def widest(x: Any) -> int:
        return max(map(widest, x)) if isinstance(x, list) else np.ndim(x)

    rank = rank or max(depth(pieces), widest(pieces))
    if not isinstance(pieces, list):
        return with_rank(pieces, rank)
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
        margins = [_full_like(a, constant_values, shape=x) for x in shapes]
        a = _concatenate([margins[0], a, margins[1]], axis)
    return a


def _rearranged(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy moves the entries' numbers, and those then pick the entries."""
    return a.reshape(-1)[function(np.arange(a.size).reshape(a.shape), *args, **kwargs)]


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    return _along(np.ravel(a) if axis is None else a, axis or 0, indices).copy()


def _take_along_axis(a: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return _take(a, indices)
    key = list(np.indices(np.shape(a), sparse=True))
    key[axis] = indices
    return as_traced(a)[tuple(key)]


def _triangle(function: Any, m: Any, k: int = 0) -> Traced:
    return _where(function(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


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
    is_view = a.place.layout.flags["F" if order == "F" else "C"]
    return a.reshape(-1, order=order) if is_view else a.flatten(order)


def _log_total(x: Traced, largest: Traced, axis: Any) -> Any:
    """``log(sum(exp(x - largest)))``, which is finite even if the largest entry is not."""
    gaps: Any = Traced(arrays.elementwise("gap", x.node, largest.node))
    return np.log(np.exp(gaps).sum(axis, keepdims=True))


def softmax(x: Any, axis: Any = None) -> Any:
    """As in SciPy."""
    x = x.astype(float)
    weights = np.exp(x - _reduce("shift", x, axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    """As in SciPy."""
    x = x.astype(float)
    largest = _reduce("shift", x, axis, keepdims=True)
    return x - largest - _log_total(x, largest, axis)


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As in SciPy."""
    a = a.astype(float)
    largest = _reduce("shift", a, axis, keepdims=True)
    total = _log_total(a, largest, axis) + largest
    return total if keepdims else total.squeeze(axis)


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if is_complex(x):
        return by_halves(partial(_nan_to_num, nan=nan, posinf=posinf, neginf=neginf), x)
    largest = np.finfo(float).max
    high = largest if posinf is None else posinf
    low = -largest if neginf is None else neginf
    infinite = _where(x > 0, high, _where(x < 0, low, nan))
    return _where(np.isfinite(x), x, infinite) if x.dtype.kind == "f" else x.copy()


_REDUCTIONS = {
    np.sum: "add",
    np.prod: "multiply",
    np.all: "logical_and",
    np.any: "logical_or",
    np.max: "maximum",
    np.amax: "maximum",
    np.min: "minimum",
    np.amin: "minimum",
}
_VIEWS: Any = (
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.squeeze, np.expand_dims),
    *(np.atleast_1d, np.atleast_2d, np.broadcast_to, np.diagonal, np.flip, np.fliplr, np.flipud),
    np.lib.stride_tricks.sliding_window_view,
)
# NumPy's own code for these uses only the attributes and methods of its argument.
_GENERIC: Any = (
    *(np.shape, np.ndim, np.size, np.reshape, np.split, np.array_split),
    *(np.real, np.imag, np.iscomplexobj),
)

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **PRODUCTS,
    **FACTORISATIONS,
    **SORTING,
    **FOURIER,
    **by_name(np, _mean, _var, _argmax, _where, _clip, _round, _nan_to_num, _ravel, _full_like),
    **by_name(np, _concatenate, _stack, _hstack, _block, _roll, _diff, _pad, angle),
    **by_name(np, _take, _take_along_axis, _diag, _fill_diagonal),
    **{x: x.__wrapped__ for x in _GENERIC},
    **{x: partial(_reduce, name) for x, name in _REDUCTIONS.items()},
    **{x: partial(_viewing, x) for x in _VIEWS},
    **{x: partial(_rearranged, x) for x in (np.tile, np.repeat, np.delete)},
    **{x: partial(_rearranged, x) for x in (np.fft.fftshift, np.fft.ifftshift)},
    **{x: partial(_triangle, x) for x in (np.tril, np.triu)},
    "reduce": partial(_by_ufunc, _reduce),
    "accumulate": partial(_by_ufunc, _scan),
    "outer": _outer,
    "at": _add_at,
    np.cumsum: partial(_scan, "add"),
    np.cumprod: partial(_scan, "multiply"),
    np.count_nonzero: lambda a, *args, **kwargs: np.sum(a != 0, *args, **kwargs),
    np.trace: lambda a, *args, **kwargs: a.diagonal(*args, **kwargs).sum(axis=-1),
    np.std: lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
    np.linalg.norm: _norm,
    np.argmin: lambda a, *args, **kwargs: _argmax(-a.astype(float), *args, **kwargs),
    np.around: _round,
    np.copy: Traced.copy,
    np.vstack: lambda pieces: _concatenate([with_rank(x, 2) for x in pieces]),
    np.column_stack: lambda pieces: _concatenate(
        [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_traced, pieces)], 1
    ),
    np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
    np.zeros_like: partial(_like, 0.0),
    np.empty_like: partial(_like, 0.0),
    np.ones_like: partial(_like, 1.0),
}
