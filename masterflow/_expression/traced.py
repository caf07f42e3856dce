"""An array that records what NumPy does to it, through the protocols of NEP 13 and NEP 18.

A `Complex` array is a pair of real ones, its *halves*. So no graph holds a complex number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.dtypes import (
    BOOL,
    COMPLEX,
    INTEGER,
    REAL,
    WIDE,
    DType,
    is_complex,
    seen,
    widened,
)
from masterflow._expression.graph import Node, Shape, apply, as_node
from masterflow._expression.guards import guarded
from masterflow._expression.indexing import Strided, View
from masterflow._expression.memory_order import in_order_of
from masterflow._expression.ranges import certain_range
from masterflow._expression.refusal import refuse, require_order
from masterflow._expression.ufuncs import ON_TRUTH_VALUES, UFUNCS, for_types
from masterflow._numerics.arrays import Array

# The methods that are NumPy's function of the same name. It applies a ufunc to an array of objects
# by calling such a method of each.
_METHODS = {
    *("all", "any", "argmax", "argmin", "clip", "cumprod", "cumsum", "diagonal", "dot", "max"),
    *("mean", "min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes"),
    *("argsort", "take", "trace", "var", *UFUNCS),
}
_MASK = "an index that is a mask of data; use np.where"
_ONLY_REAL = "complex numbers where only real ones are traced"


def traceable(dtype: Any) -> DType:
    """The wide type of its kind."""
    dtype = np.dtype(dtype)
    return WIDE[dtype.kind] if dtype.kind in WIDE else refuse(f"numbers of the type {dtype}")


def _fits(value: Traced, narrow: DType) -> bool:
    """Whether a narrow type would leave a value as a wide one does. Rounding may be meant."""
    low, high = (0, 1) if value.dtype == BOOL else certain_range(value.node)
    if narrow.kind in "fc":
        return value.dtype != REAL and max(-low, high) <= 2 ** np.finfo(narrow).nmant
    return np.iinfo(narrow).min <= low and high <= np.iinfo(narrow).max


def _as_truth_value(value: Traced) -> Traced:
    """One that an untraced function has so far given as such. Any other number fails."""
    if value.dtype == BOOL:
        return value
    node = value.node
    return Traced(guarded(node, apply("equal", node, node * node)), BOOL)


def has_traced(value: Any) -> bool:
    """However it is nested. An array of objects is taken to hold some."""
    if isinstance(value, list | tuple):
        return any(map(has_traced, value))
    return isinstance(value, Traced | Node) or getattr(value, "dtype", None) == np.dtype("O")


def _converted(values: Any) -> tuple[Node, DType]:
    match values:
        case Node():
            return values, REAL
        case Traced():
            return values.node, values.dtype
        case _ if not has_traced(values):
            numbers = widened(np.asarray(values))
            if numbers.dtype.kind not in WIDE:
                refuse(f"a value of the type {type(values).__name__}")
            if numbers.dtype == COMPLEX:
                refuse(_ONLY_REAL)
            return arrays.constant(numbers), numbers.dtype
        case np.ndarray(ndim=0):
            return _converted(values.item())
    nodes, dtypes = zip(*map(_converted, values), strict=True)
    rows = [arrays.reshape(x, (1, *x.shape)) for x in nodes]
    return arrays.concatenate(rows), np.result_type(*dtypes)


def _elementwise(ufunc: np.ufunc, *inputs: Any) -> Traced:
    operands = [*map(as_traced, inputs)]
    if any(isinstance(x, Complex) for x in operands):
        formula = Complex.formulas.get(ufunc) or refuse(f"{ufunc.__name__} of a complex number")
        return formula(*operands)
    if ufunc.__name__ in ON_TRUTH_VALUES and all(seen(x.dtype) == BOOL for x in operands):
        if ufunc is np.add and any(x.dtype != BOOL for x in operands):
            refuse("a sum of untraced values that may be truth values or numbers; use | or astype")
        if ufunc is not np.multiply:  # which is the same for both
            operands = [*map(_as_truth_value, operands)]
    # Python's own numbers adapt to the type of the array that they meet.
    given = (
        type(x) if type(x) in (int, float) else y.dtype
        for x, y in zip(inputs, operands, strict=True)
    )
    dtype = traceable(ufunc.resolve_dtypes((*given, None))[-1])
    nodes = [x.node for x in operands]
    operation = for_types(ufunc.__name__, nodes[-1], [x.dtype for x in operands], dtype)
    return Traced(arrays.elementwise(operation, *nodes), dtype)


class Traced(Strided, np.lib.mixins.NDArrayOperatorsMixin):
    """An array whose value is a node. Methods that are not described are as for any array."""

    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}  # NumPy's, and the methods of ufuncs

    def __init__(self, values: Any, dtype: Any = None) -> None:
        if not isinstance(values, View):
            node, self.dtype = _converted(values)
            values = View.of(node)
        self.place = values
        if dtype is not None:
            self.dtype = np.dtype(dtype)

    @property
    def node(self) -> Node:
        """Its value now."""
        return self.place.read()

    @property
    def shape(self) -> Shape:
        """As for an array."""
        return self.place.layout.shape

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(np.transpose, doc="The transpose.")
    mT = property(np.matrix_transpose, doc="That of each matrix in a stack.")
    real = property(lambda self: self.halves[0])
    imag = property(np.zeros_like, doc="Zeros, for a real array.")

    @property
    def halves(self) -> tuple[Any, ...]:
        """The real arrays of which it is made."""
        return (self,)

    def conjugate(self) -> Traced:
        """As for an array."""
        return self

    def conj(self) -> Traced:
        """As for an array."""
        return self.conjugate()

    def viewed(self, function: Callable[[Array], Any]) -> Traced:
        """After a function that only changes the layout. It is a view if NumPy's would be."""
        place = self.place.after(function) or self.copy().place.after(function)
        if place is None and self.size == 1:  # NumPy made a scalar of it
            return self.copy()
        return Traced(place or refuse("a rearrangement that is not in C order"), self.dtype)

    def copy(self) -> Traced:
        """As for an array."""
        return by_halves(Traced, self)

    def flatten(self, order: Any = "C") -> Traced:
        """As for an array."""
        return self.reshape(-1, order=order).copy()

    def reshape(self, *shape: Any, order: Any = "C") -> Traced:
        """As for an array."""
        if order == "F":
            return self.transpose().reshape(np.ravel(shape)[::-1]).transpose()
        if order != "C":
            refuse(f"the order {order!r}")
        return self.viewed(lambda x: x.reshape(*shape))

    def transpose(self, *axes: Any) -> Traced:
        """As for an array."""
        return self.viewed(lambda x: x.transpose(*axes))

    def astype(self, dtype: Any) -> Traced:
        """As for an array."""
        node = self.node
        wide = traceable(dtype)
        if wide != dtype and not _fits(self, np.dtype(dtype)):
            refuse(f"a conversion to {np.dtype(dtype)}")
        if wide == COMPLEX:
            return in_order_of(paired(self, 0.0), np.copy, self)  # type: ignore[no-any-return]
        if wide == BOOL and self.dtype != BOOL:
            node = arrays.elementwise("not_equal", node, 0.0)
        elif wide == INTEGER and self.dtype == REAL:
            node = arrays.elementwise(lambda x: apply("trunc", x) + 0.0, node)  # never -0
        return in_order_of(Traced(node, wide), np.copy, self)  # type: ignore[no-any-return]

    def inexact(self) -> Traced:
        """A copy in floats; or a complex one."""
        return self.astype(COMPLEX if self.dtype == COMPLEX else REAL)

    def fill(self, value: Any) -> None:
        """As for an array."""
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        """As for an array."""
        self[...] = np.sort(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and hasattr(np, name):
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"the array attribute {name!r} is not traced")

    def __len__(self) -> int:
        return len(self.place.layout)

    def __iter__(self) -> Iterator[Traced]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        entries = index_of(key)
        place = self.place.indexed(entries)
        is_basic = not any(isinstance(x, Node) and x.shape for x in entries)
        if is_basic and place.layout.ndim:
            return Traced(place, self.dtype)
        return in_order_of(Traced(place.read(), self.dtype), operator.getitem, self, key)  # type: ignore[no-any-return]

    def __setitem__(self, key: Any, values: Any) -> None:
        new: Any = Traced(values).astype(self.dtype)
        if isinstance(key, Traced) and seen(key.dtype) == BOOL and key.shape == self.shape:
            if new.size > 1:
                refuse(_MASK)
            new = np.where(_as_truth_value(key), new, self)
            key = ...
        self.place.indexed(index_of(key)).write(new.node)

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
        for index in np.ndindex(self.shape):
            entries[index] = self[index]
        # NumPy would share the memory, so from now on a write to either is refused.
        entries.flags.writeable = bool(copy)
        self.place.buffer.is_shared |= not copy and self.ndim > 0
        return entries

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        require_order(ufunc, inputs)
        if method != "__call__":
            function = self.functions.get(method) or refuse(
                f"the function {ufunc.__name__}.{method}"
            )
            result = function(ufunc, *inputs, **options)
        elif ufunc in self.functions:
            result = self.functions[ufunc](*inputs, **options)
        elif options or ufunc.nout > 1:
            refuse(f"the function {ufunc.__name__}")
        else:
            result = _elementwise(ufunc, *inputs)
        if isinstance(out, Traced) and out.ndim:  # `a += b` rebinds a scalar, but fills an array
            out[...] = result
            return out
        if not isinstance(out, Traced | None):
            refuse("an update in place of a plain array; write a = a + b, or use np.zeros_like")
        return in_order_of(result, getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        require_order(function, args)
        if function not in self.functions:
            refuse(f"the function {function.__module__}.{function.__name__}")
        return in_order_of(self.functions[function](*args, **kwargs), function, *args, **kwargs)


class Complex(Traced):
    """Two real arrays of one shape, whose memory it shares. It has no `node`."""

    formulas: ClassVar[dict[np.ufunc, Callable[..., Traced]]] = {}

    def __init__(self, real: Traced, imag: Traced) -> None:
        self._halves = real, imag
        self.place = real.place
        self.dtype = COMPLEX

    node = property(lambda _: refuse(_ONLY_REAL))
    halves = property(lambda self: self._halves)
    imag = property(lambda self: self._halves[1])

    def conjugate(self) -> Traced:
        """As for an array."""
        return np.conjugate(self)  # type: ignore[return-value]

    def viewed(self, function: Callable[[Array], Any]) -> Traced:
        """As for a real one."""
        return by_halves(lambda x: x.viewed(function), self)

    def astype(self, dtype: Any) -> Traced:
        """As for an array."""
        if np.dtype(dtype) == BOOL:
            return self != 0  # type: ignore[no-any-return]
        if np.dtype(dtype) != COMPLEX:
            refuse(f"a conversion to {np.dtype(dtype)}")
        return by_halves(lambda x: x.astype(float), self)

    def __getitem__(self, key: Any) -> Traced:
        return by_halves(lambda x: x[key], self)

    def __setitem__(self, key: Any, values: Any) -> None:
        new = as_traced(values).copy()  # it may be a view of the half that is written first
        self.real[key] = new.real
        self.imag[key] = new.imag

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        entries = super().__array__(dtype, copy)
        self.imag.place.buffer.is_shared |= self.place.buffer.is_shared
        return entries


def paired(real: Any, imag: Any) -> Complex:
    """A new array ``real + i imag``."""
    nodes = Traced(real).node, Traced(imag).node
    shape = arrays.common_shape(*(x.shape for x in nodes))
    return Complex(*(Traced(arrays.broadcast(x, shape)) for x in nodes))


def by_halves(function: Callable[..., Any], *values: Any) -> Traced:
    """A real function of the values; if any is complex, of their real and imaginary parts."""
    if not is_complex(values):
        return function(*values)  # type: ignore[no-any-return]
    pairs = [x if isinstance(x, Complex) else paired(x, 0.0) for x in map(as_traced, values)]
    return Complex(function(*(x.real for x in pairs)), function(*(x.imag for x in pairs)))


def nodes_of(values: Iterable[Traced]) -> list[Node]:
    """Those of all their halves."""
    return [half.node for x in values for half in x.halves]


def on_nodes(nodes: Iterable[Node], dtypes: Iterable[DType]) -> list[Traced]:
    """The way back from `nodes_of`, to arrays of these types."""
    rest = iter(nodes)
    return [
        paired(next(rest), next(rest)) if x == COMPLEX else Traced(next(rest), x) for x in dtypes
    ]


def _half(value: Any, side: str) -> Any:
    """The ``real`` or the ``imag`` of nested values."""
    if isinstance(value, Traced):
        return getattr(value, side)
    if not has_traced(value):
        return getattr(np.asarray(value), side)
    if isinstance(value, np.ndarray):
        return _half(value.tolist(), side)
    return [_half(x, side) for x in value]


def as_traced(value: Any) -> Traced:
    """As `numpy.asarray`: an array that is traced already keeps its memory."""
    if isinstance(value, Traced):
        return value
    return (
        paired(_half(value, "real"), _half(value, "imag")) if is_complex(value) else Traced(value)
    )


def index_of(key: Any) -> list[Any]:
    """The entries of an index, with nodes for its integers."""
    entries = key if isinstance(key, tuple) else [key]
    return [x for entry in entries for x in _index_entries(entry)]


def _index_entries(entry: Any) -> list[Any]:
    if entry is None or entry is ... or isinstance(entry, slice):
        return [entry]
    if type(entry) is int:
        return [as_node(entry)]
    if not has_traced(entry) and np.ndim(entry) and np.asarray(entry).dtype == bool:
        return [*map(arrays.constant, np.nonzero(entry))]
    node, dtype = _converted(entry)
    if seen(dtype) == BOOL and node.size:
        refuse(_MASK)
    if (
        dtype == REAL and node.size
    ):  # a direct call has worked, so it came from an untraced function
        return [guarded(node, apply("equal", node, apply("floor", node)))]
    return [node]
