"""The NumPy reader: a program's values on many samples at once.

The axes of the samples come before a value's own. A program of arrays has one such axis, and one of
scalars may have several that broadcast. A scalar constant has none.

An axis along which a value repeats keeps the length 1, and an outer product is not written out if
it is only summed. So a matrix product costs what it does in NumPy.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from masterflow._cost import NUMPY_CALL, NUMPY_ENTRY, PRODUCT, spend
from masterflow._expression.arrays import LAPACK, Window
from masterflow._expression.graph import Program, Shape
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Floats, pieces

NUMBERS_AT_ONCE = 2**21  # in the largest array: 16 MB
_LARGE_PRODUCT = 2**14  # numbers, past which einsum's search for a matrix product pays; by trial
_UNCOUNTED = round(
    NUMPY_CALL / NUMPY_ENTRY
)  # numbers, which cost less than the call that handles them
# Rough prices, from timing. The first is in passes over an array, and the others in calls of NumPy.
_SMOOTH_PASSES = 4
_CALLS_PER_SCALAR = 3
_CALLS_PER_ARRAY = 4
_CALLS_PER_EINSUM = 30


# A factorisation of an m by n matrix takes as long as so many times m n min(m, n) multiplications
# in a product, and a fixed number beside. From timing.
_LAPACK_PRODUCTS = {"svd": 40, "eigh": 20, "qr": 5, "det": 2, "slogdet": 2}
_LAPACK_START = 2_000


def products_in(name: str, shape: Shape) -> float:
    """The work of LAPACK on a stack of matrices."""
    *stack, m, n = shape
    return math.prod(stack) * _LAPACK_PRODUCTS[name] * (m * n * min(m, n) + _LAPACK_START)


class _OuterProduct(tuple[Floats, Floats]):
    """Two factors, neither of which has the shape of their product."""


def _plain(value: Any) -> Any:
    return value[0] * value[1] if isinstance(value, _OuterProduct) else value


def _full(value: Any, shape: Shape, samples: int = 0) -> Floats:
    """As (sample, *shape); by default with the samples that it has."""
    array = np.atleast_1d(_plain(value))
    shape = (samples or len(array), *shape)
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _beside(value: Any, shape: Shape) -> Any:
    """A scalar gets axes of length 1, so that it broadcasts with arrays of this shape."""
    is_scalar = getattr(value, "ndim", 0) == 1
    return value.reshape(-1, *[1] * len(shape)) if is_scalar else value


def _counted(array: Any) -> Any:
    spend(NUMPY_ENTRY * array.size)
    return array


def _multiply(a: Any, b: Any) -> Any:
    if isinstance(b, _OuterProduct) and not isinstance(a, _OuterProduct):
        return _multiply(b, a)
    b = _plain(b)
    if isinstance(a, _OuterProduct):  # b joins the factor that then stays smaller
        joined, other = sorted(a, key=lambda factor: np.broadcast(factor, b).size)
        if np.broadcast(joined, b).size < np.broadcast(*a, b).size:
            return _OuterProduct((joined * b, other))
    a = _plain(a)
    is_outer = a.shape != b.shape and np.broadcast(a, b).size > max(a.size, b.size, _LARGE_PRODUCT)
    return _OuterProduct((a, b)) if is_outer else a * b


def _elementwise(name: str, operands: list[Any], shape: Shape) -> Any:
    operands = [_beside(x, shape) for x in operands]
    match name, operands:
        case "multiply", _:
            return _multiply(*operands)
        case "negative", [_OuterProduct([a, b])]:
            return _OuterProduct((-a, b))
    return OPERATIONS[name].numpy(*map(_plain, operands))


def _reduce(operation: str, axes: Shape, value: Any, shape: Shape) -> Any:
    axes = tuple(k + 1 for k in axes)
    if operation != "add" or not isinstance(value, _OuterProduct):
        ufunc = np.maximum if operation == "shift" else getattr(np, operation)
        return np.asarray(ufunc.reduce(_full(_counted(_plain(value)), shape), axes), float)
    product = np.broadcast(*value)
    spend(PRODUCT * product.size + _CALLS_PER_EINSUM * NUMPY_CALL)
    kept = {k: n for k, n in enumerate(product.shape) if k not in axes}
    terms: list[Any] = []
    for factor in value:  # with axes of length 1, einsum would not call BLAS
        terms += [factor.squeeze(), [k for k, n in enumerate(factor.shape) if n > 1]]
    total = np.einsum(*terms, [k for k in kept if kept[k] > 1], optimize=True)
    repeats = math.prod(shape[k - 1] // product.shape[k] for k in axes)
    return repeats * total.reshape([*kept.values()])


def _addresses(window: Window, shape: Shape, indices: Sequence[Any], array: Floats) -> Any:
    """Those of a window's entries in an array of samples, once that is flat."""
    total = window.positions(shape) + _beside(array[0].size * np.arange(len(array)), shape)
    for (_, stride), index in zip(window.jumps, indices, strict=True):
        total = total + stride * _beside(_plain(index), shape).astype(np.intp)
    return total


def _view(window: Window, shape: Shape, value: Any, whole: Shape, indices: Sequence[Any]) -> Any:
    if isinstance(value, _OuterProduct) and not indices:
        old = list(zip(whole, Window.whole(whole).strides, strict=True))
        new = list(zip(shape, window.strides, strict=True))
        if sorted(old) == sorted(new):  # a transpose, as in the gradient by a matrix
            order = np.argsort(Window.whole(whole).strides)[np.argsort(np.argsort(window.strides))]
            return _OuterProduct(x.transpose(0, *order + 1) for x in value)
    source = np.ascontiguousarray(_full(value, whole))
    if indices:
        return _counted(source.take(_addresses(window, shape, indices, source)))
    size = source.itemsize
    strides = [size * stride for stride in (math.prod(whole), *window.strides)]
    lengths = (len(source), *window.unrepeated(shape))
    return np.ndarray(lengths, float, source, size * window.offset, strides)


def _by_lapack(name: str, option: Any, transposed: Floats) -> Floats:
    """The results in a row for each matrix, as `factorisations` lays them out."""
    is_finite = np.isfinite(transposed).all(axis=(-2, -1), keepdims=True)
    a = np.where(is_finite, transposed, 0.0).mT  # LAPACK may never return from an inf
    spend(PRODUCT * products_in(name, a.shape))
    found: Any
    match name:
        case "svd":
            found = np.linalg.svd(a, full_matrices=option == "A", compute_uv=option != "N")
        case "eigh":
            found = np.linalg.eigh(a, option)
        case "qr":
            found = np.linalg.qr(a, "complete" if option == a.shape[-2] else "reduced")
        case _:
            found = getattr(np.linalg, name)(a)
    results = found if isinstance(found, tuple) else [found]
    rows = [(x.mT if x.ndim == a.ndim else x).reshape(*a.shape[:-2], 1, -1) for x in results]
    return np.where(is_finite, np.concatenate(rows, -1), np.nan)


def _factorised(function: Callable[..., Any], shape: Shape, *arrays: Floats) -> Any:
    """NaN for the samples at which NumPy's linear algebra fails, which bisection finds."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return function(*arrays)
    if len(arrays[0]) == 1:
        return np.full((1, *shape), np.nan)
    halves = zip(*(np.array_split(x, 2) for x in arrays), strict=True)
    return np.concatenate([_factorised(function, shape, *half) for half in halves])


def _call_on_scalars(function: Any, operands: list[Any]) -> Any:
    """As (result, *samples), for the items to pick from."""
    samples = np.broadcast_shapes(*map(np.shape, operands))
    rows = np.empty((math.prod(samples), len(operands)))
    for column, operand in zip(rows.T, operands, strict=True):
        column.reshape(samples)[...] = operand
    results = function.on_rows(rows).T
    return results.reshape(len(results), *samples)


def _on_whole_arrays(
    name: str, payload: Any, shape: Shape, operands: list[Any], shapes: list[Shape]
) -> Any:
    """The primitives whose operands have to be written out, for the same samples."""
    operands = [np.atleast_1d(_plain(x)) for x in operands]
    samples = max(map(len, operands), default=1)
    full = [_full(x, own, samples) for x, own in zip(operands, shapes, strict=True)]
    match name:
        case "write":
            window, adds = payload
            result = full[0].copy()
            addresses = _full(_addresses(window, shapes[1], operands[2:], result), shapes[1])
            put: Any = np.add.at if adds else np.put
            put(result.reshape(-1), addresses.ravel(), full[1].ravel())
            return result
        case "concatenate":
            return np.concatenate(full, payload + 1)
        case "scan":
            return getattr(np, payload).accumulate(full[0], -1)
        case "sort":
            return np.sort(full[0])
        case "argsort":
            return np.argsort(full[0], kind=payload[0]).astype(float)
        case _ if name in LAPACK:
            return _factorised(functools.partial(_by_lapack, name, payload), shape, *full)
        case "call":
            rows = side_by_side(full, samples * math.prod(shape[:-1]))
            return payload.on_rows(rows).reshape(samples, *shape)
    return _factorised(getattr(np.linalg, name), shape, *full)


def perform(program: Program, position: int, operands: list[Any]) -> Any:
    """The value of one instruction."""
    name, read, payload = program.instructions[position]
    shape = program.shapes[position]
    if operation := OPERATIONS.get(name):
        result = _elementwise(name, operands, shape) if shape else operation.numpy(*operands)
        if getattr(result, "size", 0) > _UNCOUNTED:
            spend(
                NUMPY_ENTRY * result.size * (_SMOOTH_PASSES if operation.form is Form.SMOOTH else 1)
            )
        return result
    match name:
        case "constant":
            return np.asarray(payload, float)[None] if shape else np.float64(payload)
        case "guard":
            return operands[0]
        case "item":
            return operands[0][payload]
        case "lookup":
            table, column = payload
            return table[np.asarray(operands[0]).astype(np.intp), column]
        case "call" if not shape:
            return _call_on_scalars(payload, operands)
    shapes = [program.shapes[k] for k in read]
    match name:
        case "view":
            return _view(payload, shape, operands[0], shapes[0], operands[1:])
        case "reduce":
            return _reduce(payload[0], payload[1], operands[0], shapes[0])
    return _counted(_on_whole_arrays(name, payload, shape, operands, shapes))


def evaluate(program: Program, inputs: Iterable[Any], shape: Shape) -> Floats:
    """Scalar outputs, as (output, *shape), for float inputs that broadcast to ``shape``."""
    outputs = np.empty((len(program.outputs), *shape))
    for row, value in enumerate(program.run(inputs, perform)):
        outputs[row] = value
    spend(_CALLS_PER_SCALAR * NUMPY_CALL * len(program.instructions) + NUMPY_ENTRY * outputs.size)
    return outputs


@np.errstate(all="ignore")
def evaluate_arrays(program: Program, inputs: list[Floats]) -> list[Floats]:
    """The outputs, for inputs whose first axis has one length, or the length 1."""
    spend(_CALLS_PER_ARRAY * NUMPY_CALL * len(program.instructions))
    outputs = program.run(inputs, perform)
    return [_full(x, program.shapes[k]) for x, k in zip(outputs, program.outputs, strict=True)]


def side_by_side(arrays: Iterable[Any], rows: int) -> Any:
    """Some arrays, or none, as one of the shape (row, scalar)."""
    return np.hstack([np.empty((rows, 0)), *(x.reshape(rows, -1) for x in arrays)])


def split_rows(rows: Any, shapes: Sequence[Shape]) -> list[Any]:
    """Views of the arrays that lie side by side in one of the shape (sample, scalar)."""
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    pairs = zip(ends, shapes, strict=True)
    return [rows[:, a:b].reshape(len(rows), *shape) for (a, b), shape in pairs]


def _largest(program: Program) -> int:
    """The most numbers that one sample puts in an array."""
    own = (
        math.prod(program.shapes[position])
        for position, (name, _, payload) in program.body()
        if name not in ("constant", "view", "multiply") or (name == "view" and payload.jumps)
    )
    return max(1, *program.sizes, *own)


def evaluate_rows(program: Program, rows: Floats) -> Floats:
    """From all the inputs side by side, as (sample, scalar), to all the outputs side by side."""
    results = np.empty((len(rows), program.sizes[1]))
    targets = split_rows(results, [program.shapes[k] for k in program.outputs])
    for piece in pieces(len(rows), NUMBERS_AT_ONCE // _largest(program)):
        inputs = split_rows(rows[piece], program.shapes[: program.inputs])
        for target, output in zip(targets, evaluate_arrays(program, inputs), strict=True):
            target[piece] = output
    return results
