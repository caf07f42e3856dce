"""An array that records what NumPy does to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from masterflow._expression import indexing
from masterflow._expression.graph import Node, apply
from masterflow._expression.ufuncs import UFUNCS
from masterflow._numerics.arrays import Array


class Untraceable(Exception):
    """A function did something that the graph cannot express. ``condition`` is what it tested."""

    def __init__(self, reason: str, condition: Iterable[Node] = ()) -> None:
        super().__init__(reason)
        self.condition = tuple(condition)


# Refusals are also collected here, since NumPy, or the user's own `except`, may swallow them.
REFUSALS: ContextVar[list[Untraceable] | None] = ContextVar("refusals", default=None)


def refuse(reason: str, condition: Iterable[Node] = ()) -> NoReturn:
    """Stop tracing."""
    refusal = Untraceable(reason, condition)
    if (refusals := REFUSALS.get()) is not None:
        refusals.append(refusal)
    raise refusal


def _unwrap(value: Any) -> Any:
    """Replace traced arrays, however nested, by arrays of nodes."""
    if isinstance(value, Traced):
        return value.nodes if value.ndim else value.nodes.item()
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray) and value.dtype == object:  # np.array([a, b]) of scalars
        return np.frompyfunc(_unwrap, 1, 1)(value)
    return value


_KEEP_INTEGERS = {"add", "subtract", "multiply", "negative"}
_KEEP_INTEGERS |= {"absolute", "maximum", "minimum", "sign"}


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) or getattr(value, "dtype", np.dtype(float)).kind == "i"


def _each(function: Callable[..., Node], *arrays: Any) -> Traced:
    return Traced(np.frompyfunc(function, len(arrays), 1)(*(Traced(x).nodes for x in arrays)))


def _refuse_sum_of_tests(operands: Iterable[Any]) -> None:
    """True + True is True, but ``np.sum([True, True])`` is 2, and the tracer sees both alike."""
    if all(any(node.is_truth_value for node in Traced(x).flat) for x in operands):
        refuse("a sum of truth values; write a | b, or count with 1.0 * a + b")


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of nodes. ``dtype`` is what a direct call would get, where that is known."""

    def __init__(self, values: Any, dtype: Any = float) -> None:
        self.dtype = np.dtype(dtype)
        if isinstance(values, Traced):
            self.nodes: Array = values.nodes
            return
        is_ready = isinstance(values, np.ndarray) and all(type(x) is Node for x in values.flat)
        if not is_ready:  # a ready array is kept, as it may be a view that is written to
            values = indexing.as_nodes(np.asarray(_unwrap(values), dtype=object))
        self.nodes = np.asarray(values, dtype=object)

    @property
    def shape(self) -> tuple[int, ...]:
        """As for an array."""
        return self.nodes.shape

    @property
    def flat(self) -> list[Node]:
        """The nodes, in C order."""
        return list(self.nodes.flat)

    ndim = property(lambda self: self.nodes.ndim)
    size = property(lambda self: self.nodes.size)
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(lambda self: self)
    all, any, argmax, argmin, clip = map(_method, (np.all, np.any, np.argmax, np.argmin, np.clip))
    cumsum, diagonal, dot, max, min = map(_method, (np.cumsum, np.diagonal, np.dot, np.max, np.min))
    mean, prod, ravel, repeat, std = map(_method, (np.mean, np.prod, np.ravel, np.repeat, np.std))
    squeeze, sum, swapaxes, trace = map(_method, (np.squeeze, np.sum, np.swapaxes, np.trace))
    var, conj, round = map(_method, (np.var, np.conjugate, np.round))

    def copy(self) -> Traced:
        """As for an array."""
        return Traced(self.nodes.copy(), self.dtype)

    def flatten(self, order: Any = "C") -> Traced:
        """As for an array."""
        return Traced(self.nodes.flatten(order))

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        """As for an array."""
        return Traced(self.nodes.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> Traced:
        """As for an array."""
        return Traced(self.nodes.transpose(*axes))

    def astype(self, dtype: Any) -> Traced:
        """As for an array."""
        if np.dtype(dtype) == bool:
            return Traced(np.not_equal(self, 0.0), bool)
        if np.dtype(dtype) == np.int64:
            return Traced(np.trunc(self), np.int64)
        if np.dtype(dtype) != float:
            refuse(f"a conversion to {np.dtype(dtype)}")
        return Traced(self * 1.0)

    def __getattr__(self, name: str) -> Any:
        """NumPy applies ``np.tanh`` to an array of objects by calling each one's ``tanh``."""
        if name in UFUNCS:
            return functools.partial(_each, UFUNCS[name], self)
        raise AttributeError(f"the array attribute {name!r} is not traced")

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Traced]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        key, is_traced = _index(key)
        nodes = indexing.read(self.nodes, key) if is_traced else self.nodes[key]
        return Traced(nodes, self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        key, is_traced = _index(key)
        if all(node.is_truth_value for node in self.flat):  # the array keeps its type
            values = Traced(values).astype(bool)
        elif self.dtype.kind == "i" or any(node.is_truth_value for node in Traced(values).flat):
            values = Traced(values).astype(np.int64 if self.dtype.kind == "i" else float)
        if is_traced:
            indexing.write(self.nodes, key, Traced(values).nodes)
        else:
            self.nodes[key] = _unwrap(Traced(values))

    def __bool__(self) -> bool:
        refuse("a Python `if`, `and`, `or`, `min` or `max` on a value; use np.where", self.flat)

    def __float__(self) -> float:
        refuse(
            "a conversion to a Python number, as in math.exp(x) or in filling an array from "
            "np.zeros; use NumPy's functions, and np.zeros_like or np.stack"
        )

    def __int__(self) -> int:
        refuse("a conversion to a Python integer; use astype(int)", self.flat)

    def __index__(self) -> int:
        refuse(
            "a datum as an index into a global array or list; pass that array as a parameter "
            "of the rule, or tabulate it with derive"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        name = ufunc.__name__
        if method == "outer" and not options:
            first, second = map(Traced, inputs)
            return ufunc(first.reshape(first.shape + (1,) * second.ndim), second)
        if method != "__call__" or options or name not in {*UFUNCS, "matmul"}:
            refuse(f"the function {name}" + ("" if method == "__call__" else f".{method}"))
        if name in ("add", "matmul"):
            _refuse_sum_of_tests(inputs)
        if name == "matmul":
            result = Traced(np.matmul(*(Traced(x).nodes for x in inputs)))
        else:
            result = _each(UFUNCS[name], *inputs)
        if name in _KEEP_INTEGERS and all(_is_whole(x) for x in inputs):
            result.dtype = np.dtype(np.int64)
        if isinstance(out, Traced) and out.ndim:  # `a += b` rebinds a scalar, but fills an array
            out[...] = result
            return out
        if out is not None and not isinstance(out, Traced):
            refuse("an update in place of a plain array; write a = a + b, or use np.zeros_like")
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _REWRITTEN:
            return _REWRITTEN[function](*args, **kwargs)
        if function not in _ON_OBJECTS:
            refuse(f"the function {function.__module__}.{function.__name__}")
        if function in (np.dot, np.vdot, np.inner, np.einsum, np.tensordot):
            _refuse_sum_of_tests(args[1:] if function is np.einsum else args[:2])
        result = function(*_unwrap(args), **{key: _unwrap(x) for key, x in kwargs.items()})
        is_many = isinstance(result, list | tuple)
        return type(result)(map(Traced, result)) if is_many else Traced(result)


class Parameter(np.ndarray[Any, Any]):
    """A rule's array parameter while it is traced: a plain array that a datum can index."""

    def __getitem__(self, key: Any) -> Any:
        nodes, is_traced = _index(key)
        if is_traced:
            return Traced(indexing.read(np.asarray(self), nodes))
        return super().__getitem__(key)


def _index(key: Any) -> tuple[tuple[Any, ...], bool]:
    """An index as a tuple with nodes for its traced entries, and whether there are any."""
    entries = key if isinstance(key, tuple) else (key,)
    traced = [entry for entry in entries if isinstance(entry, Traced)]
    if any(entry.ndim or entry.flat[0].is_truth_value for entry in traced):
        refuse("an index that is a mask or an array of data; use np.where, or one datum at a time")
    return _unwrap(entries), bool(traced)


def _fold(name: str) -> Callable[..., Traced]:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
        pairwise = np.frompyfunc(functools.partial(apply, name), 2, 1, identity=None)
        return Traced(pairwise.reduce(Traced(a).nodes, axis=axis, keepdims=keepdims))

    return reduce


def _argmax(a: Any, axis: int | None = None) -> Traced:
    """The first of the largest; as in NumPy, a NaN is larger than any number."""
    rows: Any = np.ravel(a) if axis is None else np.moveaxis(a, axis, 0)
    best, index = rows[0], Traced(np.zeros(rows.shape[1:]))
    for k in range(1, len(rows)):
        index = _where((best >= rows[k]) | (best != best), index, k)
        best = np.maximum(best, rows[k])
    return index


def _where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    return _each(UFUNCS["where"], condition, if_true, if_false)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    along = {"axis": axis, "keepdims": keepdims}
    is_vector = x.ndim == 1 or isinstance(axis, int)
    if ord in (None, 2 if is_vector else "fro"):
        return np.sqrt(np.sum(x * x, **along))
    if not is_vector or ord <= 0:
        refuse(f"the norm with ord={ord!r}")
    return np.max(abs(x), **along) if ord == np.inf else np.sum(abs(x) ** ord, **along) ** (1 / ord)


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(a, axis=axis, keepdims=keepdims)
    return total / (a.size // total.size)


def _variance(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum((a - _mean(a, axis, keepdims=True)) ** 2, axis=axis, keepdims=keepdims)
    return total / (a.size // total.size - ddof)


def _full_like(a: Traced, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    filled = np.broadcast_to(Traced(fill_value).nodes, a.shape if shape is None else shape)
    is_test = dtype is None and all(node.is_truth_value for node in a.flat)
    return Traced(filled.copy()).astype(bool if is_test else dtype or a.dtype)


# NumPy's own code runs on arrays of nodes wherever it only moves, adds and multiplies them.
_ON_OBJECTS = {
    *(np.dot, np.vdot, np.inner, np.outer, np.einsum, np.tensordot, np.kron, np.cross),
    *(np.sum, np.prod, np.trace, np.cumsum, np.diff),
    *(np.stack, np.hstack, np.vstack, np.column_stack, np.concatenate, np.append, np.block),
    *(np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims),
    *(np.atleast_1d, np.atleast_2d, np.broadcast_to, np.copy, np.split, np.delete),
    *(np.roll, np.flip, np.tile, np.repeat, np.diag, np.diagonal, np.tril, np.triu),
}
_REWRITTEN: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.linalg.norm: _norm,
    np.mean: _mean,
    np.var: _variance,
    np.std: lambda *args, **kwargs: np.sqrt(_variance(*args, **kwargs)),
    np.max: _fold("maximum"),
    np.amax: _fold("maximum"),
    np.min: _fold("minimum"),
    np.amin: _fold("minimum"),
    np.all: _fold("logical_and"),
    np.any: _fold("logical_or"),
    np.argmax: _argmax,
    np.argmin: lambda a, axis=None: _argmax(-a, axis),
    np.full_like: _full_like,
    np.zeros_like: lambda a, *args, **kwargs: _full_like(a, 0.0, *args, **kwargs),
    np.empty_like: lambda a, *args, **kwargs: _full_like(a, 0.0, *args, **kwargs),
    np.ones_like: lambda a, *args, **kwargs: _full_like(a, 1.0, *args, **kwargs),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: np.size(a.nodes, axis),
}
