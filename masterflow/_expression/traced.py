"""An array that records what NumPy does to it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.dtypes import BOOL, INTEGER, REAL, WIDE, seen, widened
from masterflow._expression.graph import Node, Shape, apply, as_node
from masterflow._expression.guards import UNKNOWN, guarded, value_range, whole
from masterflow._expression.indexing import Memory, Place
from masterflow._expression.refusal import refuse
from masterflow._expression.ufuncs import ON_INTEGERS, ON_TRUTH_VALUES, UFUNCS
from masterflow._numerics.arrays import Array

T = TypeVar("T")
_EXACT = 2.0**53  # every integer below it is a float
_SIGNED_ZERO = ("negative", "multiply", "floor_divide", "sign")  # an integer has no -0


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def traceable(dtype: Any) -> np.dtype[Any]:
    """The wide type of its kind."""
    if (kind := np.dtype(dtype).kind) not in WIDE:
        refuse(f"numbers of the type {np.dtype(dtype)}")
    return WIDE[kind]


def _holds(dtype: np.dtype[Any], value: Traced) -> bool:
    """Whether a narrow type would leave a value as a wide one does. Rounding may be meant."""
    low, high = (0, 1) if value.dtype == BOOL else value_range(value.node)
    if dtype.kind == "f":
        return value.dtype != REAL and max(-low, high) <= 2 ** np.finfo(dtype).nmant
    return np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max


def _as_seen(value: Traced, use: Any) -> Traced:
    """One that an untraced function has so far given as a truth value, for a use that needs one."""
    if value.dtype == BOOL or use is np.multiply:
        return value
    if use is np.add:
        refuse("a sum of untraced values that may be truth values or numbers; use | or astype")
    node = value.node
    return Traced(guarded(node, apply("equal", node, node * node)), BOOL)


def has_traced(value: Any) -> bool:
    """However it is nested. An array of objects is taken to hold some."""
    if isinstance(value, list | tuple):
        return any(map(has_traced, value))
    return isinstance(value, Traced | Node) or getattr(value, "dtype", None) == np.dtype("O")


def _converted(values: Any) -> tuple[Node, np.dtype[Any]]:
    if isinstance(values, Node):
        return values, REAL
    if isinstance(values, Traced):
        return values.node, values.dtype
    if not has_traced(values):
        numbers = widened(np.asarray(values))
        if numbers.dtype.kind not in "biuf":
            refuse(f"a value of the type {type(values).__name__}")
        return arrays.constant(numbers), numbers.dtype
    if isinstance(values, np.ndarray) and not values.ndim:
        return _converted(values.item())
    nodes, dtypes = zip(*map(_converted, values), strict=True)
    rows = [arrays.reshape(x, (1, *x.shape)) for x in nodes]
    return arrays.concatenate(rows), np.result_type(*dtypes)


def _exactly(x: Node) -> Node:
    """An integer whose last digits matter."""
    if (ends := value_range(x)) == UNKNOWN:
        return guarded(x, apply("less", apply("absolute", x), _EXACT))
    if max(map(abs, ends)) >= _EXACT:
        refuse("the last digits of an integer that may pass 2**53")
    return x


def _operation(name: str, operands: list[Traced], dtype: np.dtype[Any]) -> Callable[..., Node]:
    """What a ufunc does to nodes, for these types."""
    is_whole = all(x.dtype.kind != "f" for x in operands)
    if name in ON_INTEGERS:
        divisor = arrays.uniform(operands[1].node)
        if is_whole:
            return lambda a, b: ON_INTEGERS[name](_exactly(a), _exactly(b))
        if divisor.is_number and math.frexp(divisor.payload)[0] == 0.5:  # then nothing is rounded
            return lambda a, b: ON_INTEGERS[name](a, b) + (a - a)
    if dtype == INTEGER and name == "power" and value_range(operands[1].node)[0] < 0:
        refuse("a power of integers whose exponent may be negative")
    name = ON_TRUTH_VALUES.get(name, name) if dtype == BOOL else name
    if name not in UFUNCS or (dtype == INTEGER and name == "reciprocal"):
        refuse(f"the function {name}")
    if dtype == INTEGER and name in _SIGNED_ZERO:
        return lambda *nodes: UFUNCS[name](*nodes) + 0.0
    return UFUNCS[name]


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array whose value is a node. ``dtype`` is what a direct call would have."""

    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}  # NumPy's, and the methods of ufuncs

    def __init__(self, values: Any, dtype: Any = None) -> None:
        if isinstance(values, Place):
            self.place, own = values, REAL
        else:
            node, own = _converted(values)
            self.place = Place(memory := Memory.of(node), memory.ghost)
        self.dtype: np.dtype[Any] = own if dtype is None else np.dtype(dtype)

    @property
    def node(self) -> Node:
        """Its value now."""
        return self.place.read()

    @property
    def shape(self) -> Shape:
        """As for an array."""
        return self.place.ghost.shape

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(lambda self: self)
    all, any, argmax, argmin, clip = map(_method, (np.all, np.any, np.argmax, np.argmin, np.clip))
    cumsum, diagonal, dot, max, min = map(_method, (np.cumsum, np.diagonal, np.dot, np.max, np.min))
    mean, prod, ravel, repeat, std = map(_method, (np.mean, np.prod, np.ravel, np.repeat, np.std))
    squeeze, sum, swapaxes, trace = map(_method, (np.squeeze, np.sum, np.swapaxes, np.trace))
    var, cumprod, round, take = map(_method, (np.var, np.cumprod, np.round, np.take))
    conj = conjugate = _method(lambda self: self)

    def viewed(self, function: Callable[[Array], Any]) -> Traced:
        """After a function that only changes the layout. It is a view if NumPy's would be."""
        place = self.place.viewed(function) or self.copy().place.viewed(function)
        if place is None and self.size == 1:  # NumPy made a scalar of it
            return self.copy()
        return Traced(place or refuse("a rearrangement that is not in C order"), self.dtype)

    def copy(self) -> Traced:
        """As for an array."""
        return Traced(self.node, self.dtype)

    def flatten(self, order: Any = "C") -> Traced:
        """As for an array."""
        return self.reshape(-1, order=order).copy()

    def reshape(self, *shape: Any, order: Any = "C") -> Traced:
        """As for an array."""
        if order == "F":
            return self.T.reshape(np.ravel(shape)[::-1]).T  # type: ignore[no-any-return]
        if order != "C":
            refuse(f"the order {order!r}")
        return self.viewed(lambda x: x.reshape(*shape))

    def transpose(self, *axes: Any) -> Traced:
        """As for an array."""
        return self.viewed(lambda x: x.transpose(*axes))

    def astype(self, dtype: Any) -> Traced:
        """As for an array."""
        node, kind = self.node, traceable(dtype)
        if kind != np.dtype(dtype) and not _holds(np.dtype(dtype), self):
            refuse(f"a conversion to {np.dtype(dtype)}")
        if kind == BOOL and self.dtype != BOOL:
            node = arrays.elementwise("not_equal", node, as_node(0.0))
        elif kind == INTEGER and self.dtype.kind == "f":
            node = arrays.elementwise(lambda x: apply("trunc", x) + 0.0, node)
        return _in_order_of(Traced(node, kind), np.copy, self)

    def fill(self, value: Any) -> None:
        """As for an array."""
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        """NumPy applies ``np.tanh`` to an array of objects by calling each one's ``tanh``."""
        if name in UFUNCS and hasattr(np, name):
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"the array attribute {name!r} is not traced")

    def __len__(self) -> int:
        return len(self.place.ghost)

    def __iter__(self) -> Iterator[Traced]:
        return (self[k] for k in range(len(self)))

    def at(self, key: Any) -> tuple[Place, bool]:
        """The entries that an index means, and whether NumPy gives a view of them."""
        entries = key if isinstance(key, tuple) else (key,)
        return self.place.indexed(tuple(x for entry in entries for x in _index(entry)))

    def __getitem__(self, key: Any) -> Traced:
        place, is_view = self.at(key)
        if is_view:
            return Traced(place if place.ghost.ndim else place.read(), self.dtype)
        return _in_order_of(Traced(place.read(), self.dtype), operator.getitem, self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        new = Traced(values).astype(self.dtype)
        if isinstance(key, Traced) and seen(key.dtype) == BOOL and key.shape == self.shape:
            if new.size > 1:
                refuse("an index that is a mask of data; use np.where")
            key, new = ..., np.where(_as_seen(key, np.where), new, self)  # type: ignore[assignment]
        self.at(key)[0].write(new.node)

    def __bool__(self) -> bool:
        refuse("a Python `if`, `and`, `or`, `min` or `max` on a value; use np.where", [self.node])

    def __float__(self) -> float:
        refuse(
            "a conversion to a Python number, as in math.exp(x) or in filling an array from "
            "np.zeros; use NumPy's functions, and np.zeros_like or np.stack"
        )

    def __int__(self) -> int:
        refuse("a conversion to a Python integer; use astype(int)", [self.node])

    def __index__(self) -> int:
        refuse(
            "a datum as the bound of a slice, as a shift, or as an index into a list or into an "
            "array that is made there; index the state, a parameter or a global NumPy array, as in "
            "w[i + np.arange(3)], or use derive"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """For NumPy's loops over objects, in which truth values would add up to at most 1."""
        if self.dtype == BOOL:
            refuse("truth values in a list; use np.stack, or multiply them by 1.0")
        entries = np.empty(self.shape, object)
        for place in np.ndindex(self.shape):
            entries[place] = self[place]
        # NumPy would share the memory, so from now on a write to either is refused.
        entries.flags.writeable = bool(copy)
        self.place.memory.is_shared |= not copy and self.ndim > 0
        return entries

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        if rewritten := self.functions.get(ufunc if method == "__call__" else method):
            result = rewritten(*[ufunc] * (method != "__call__"), *inputs, **options)
        elif method != "__call__" or options or ufunc.nout > 1:
            refuse(f"the function {ufunc.__name__}" + f".{method}" * (method != "__call__"))
        else:
            operands = [Traced(x) for x in inputs]
            if ufunc.__name__ in ON_TRUTH_VALUES and all(seen(x.dtype) == BOOL for x in operands):
                operands = [_as_seen(x, ufunc) for x in operands]
            # Python's own numbers adapt to the type of the array that they meet.
            given = (
                type(x) if type(x) in (int, float) else y.dtype
                for x, y in zip(inputs, operands, strict=True)
            )
            dtype = traceable(ufunc.resolve_dtypes((*given, None))[-1])
            operation = _operation(ufunc.__name__, operands, dtype)
            result = Traced(arrays.elementwise(operation, *(x.node for x in operands)), dtype)
        if isinstance(out, Traced) and out.ndim:  # `a += b` rebinds a scalar, but fills an array
            out[...] = result
            return out
        if out is not None and not isinstance(out, Traced):
            refuse("an update in place of a plain array; write a = a + b, or use np.zeros_like")
        return _in_order_of(result, getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in self.functions:
            refuse(f"the function {function.__module__}.{function.__name__}")
        return _in_order_of(self.functions[function](*args, **kwargs), function, *args, **kwargs)


def _in_order_of(result: T, function: Callable[..., Any], *args: Any, **kwargs: Any) -> T:
    """With its axes in memory as NumPy lays out ``function(*args)``: ``2 * m.T`` is not in C order.

    That decides whether a later `ravel` is a view. NumPy itself shows it, on arrays of zeros.
    """
    if not isinstance(result, Traced) or result.ndim < 2:
        return result
    given = list(_leaves(args))
    if any(isinstance(x, Traced) and x.place.memory is result.place.memory for x in given):
        return result
    layouts = (x.place.ghost if isinstance(x, Traced) else x for x in given)
    if function is not operator.getitem and all(
        x.flags.c_contiguous for x in layouts if isinstance(x, np.ndarray)
    ):
        return result
    # Zeros are no matrix to solve with, and floats no index. C order is then the best guess.
    with (
        contextlib.suppress(np.linalg.LinAlgError, IndexError, TypeError),
        np.errstate(all="ignore"),
    ):
        strides = function(*_blank(args), **{k: _blank(x) for k, x in kwargs.items()}).strides
        order = np.argsort(-np.abs(strides), kind="stable")
        return cast(T, result.transpose(order).copy().transpose(np.argsort(order)))
    return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for x in value:
            yield from _leaves(x)
    else:
        yield value


def _blank(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_blank, value))
    if isinstance(value, Traced):
        return np.zeros_like(value.place.ghost, value.dtype)
    return 0.0 if isinstance(value, Node) else value


def as_traced(value: Any) -> Traced:
    """As `numpy.asarray`: an array that is traced already keeps its memory."""
    return value if isinstance(value, Traced) else Traced(value)


def _index(entry: Any) -> list[Any]:
    """One entry of an index, with nodes for its integers."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return [entry]
    if not has_traced(entry) and (mask := np.asarray(entry)).dtype == bool and mask.ndim:
        return [arrays.constant(x) for x in mask.nonzero()]
    if type(entry) is int:
        return [as_node(entry)]
    if seen((index := Traced(entry)).dtype) == BOOL and index.size:
        refuse("an index that is a mask of data; use np.where")
    # A direct call has worked, so a float is an integer that came from an untraced function.
    return [whole(index.node) if index.dtype == REAL and index.size else index.node]


class Parameter(np.ndarray[Any, Any]):
    """A constant array while a function is traced: a plain array that a datum can index."""

    def __array_wrap__(self, array: Any, context: Any = None, is_scalar: bool = False, /) -> Any:
        return array[()] if is_scalar else array.view(Parameter)  # a sum stays a number

    def __getitem__(self, key: Any) -> Any:
        return Traced(np.asarray(self))[key] if has_traced(key) else super().__getitem__(key)
