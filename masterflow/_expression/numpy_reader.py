"""The NumPy reader of an array graph. Every value has a first axis of samples.

An axis along which a value repeats keeps the length 1, and a product of such values is not written
out if it is only summed. So a matrix product costs what it does in NumPy.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._cost import NUMPY_CALL, NUMPY_ENTRY, PRODUCT, in_numpy, spend
from masterflow._expression.arrays import Window
from masterflow._expression.graph import Instruction, Program, Shape
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats, pieces

_NUMBERS_AT_ONCE = 2**21  # in the largest array
_LARGE = 2**14  # numbers in a product that is worth the search for a matrix product


class _Product(tuple[Floats, Floats]):
    """Two factors, neither of which has the shape of their product."""


def _plain(value: Any) -> Any:
    return value[0] * value[1] if isinstance(value, _Product) else value


def _full(value: Any, shape: Shape, samples: int = 0) -> Floats:
    value = _plain(value)
    shape = (samples or len(value), *shape)
    return value if value.shape == shape else np.broadcast_to(value, shape)


def _lifted(value: Any, shape: Shape) -> Any:
    """A scalar, with axes of length 1 beside arrays."""
    is_scalar = not isinstance(value, _Product) and value.ndim == 1
    return value.reshape(-1, *[1] * len(shape)) if is_scalar else value


def _multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(b, _Product) else (a, b)
    b = _plain(b)
    if isinstance(a, _Product):  # it joins the factor that stays smaller
        sizes = [np.broadcast(factor, b).size for factor in a]
        if sizes[k := int(np.argmin(sizes))] < np.broadcast(*a, b).size:
            return _Product((a[k] * b, a[1 - k]))
    a = _plain(a)
    is_outer = a.shape != b.shape and np.broadcast(a, b).size > max(a.size, b.size, _LARGE)
    return _Product((a, b)) if is_outer else a * b


def _reduce(operation: str, axes: Shape, value: Any, shape: Shape) -> Any:
    axes = tuple(k + 1 for k in axes)
    if operation == "add" and isinstance(value, _Product):
        lengths = np.broadcast_shapes(value[0].shape, value[1].shape)
        labels = [[k for k, n in enumerate(x.shape) if n > 1] for x in value]
        kept = [k for k in range(len(lengths)) if k not in axes]
        factors: Any = value[0].squeeze(), labels[0], value[1].squeeze(), labels[1]
        total = np.einsum(*factors, [k for k in kept if lengths[k] > 1], optimize=True)
        repeats = math.prod(shape[k - 1] // lengths[k] for k in axes)
        return repeats * total.reshape([lengths[k] for k in kept])
    ufunc = np.maximum if operation == "shift" else getattr(np, operation)
    return np.asarray(ufunc.reduce(_full(value, shape), axis=axes), float)


def _addresses(window: Window, shape: Shape, indices: list[Any], size: int, samples: int) -> Any:
    """Into a flat array of this many samples, each of this size."""
    total = window.positions(shape) + _lifted(size * np.arange(samples), shape)
    for (_, stride), index in zip(window.jumps, indices, strict=True):
        total = total + stride * _lifted(_plain(index), shape).astype(np.intp)
    return total


def _view(window: Window, shape: Shape, source: Floats, indices: list[Any]) -> Any:
    flat = np.ascontiguousarray(source)
    if indices:
        return flat.take(_addresses(window, shape, indices, flat[0].size, len(flat)))
    lengths = [n if stride else 1 for n, stride in zip(shape, window.strides, strict=True)]
    strides = [8 * stride for stride in (flat[0].size, *window.strides)]
    return np.ndarray((len(flat), *lengths), float, flat, 8 * window.offset, strides)


def _stacked(function: Callable[..., Any], *arrays: Floats) -> Floats:
    """NaN for the samples at which NumPy's linear algebra fails."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.asarray(function(*arrays))
    if len(arrays[0]) == 1:
        return np.nan * arrays[-1]
    halves = zip(*(np.array_split(x, 2) for x in arrays), strict=True)
    return np.concatenate([_stacked(function, *half) for half in halves])


def _perform(name: str, payload: Any, shape: Shape, values: list[Any], shapes: list[Shape]) -> Any:
    if name == "constant":
        return np.asarray(payload, float)[None]
    if name == "guard":
        return values[0]
    if name in OPERATIONS:
        values = [_lifted(x, shape) for x in values]
        if name == "multiply":
            return _multiply(*values)
        if name == "negative" and isinstance(values[0], _Product):
            return _Product((-values[0][0], values[0][1]))
        return OPERATIONS[name].numpy(*map(_plain, values))
    if name == "reduce":
        return _reduce(payload[0], payload[1], values[0], shapes[0])
    if name == "view":
        return _view(payload, shape, _full(values[0], shapes[0]), values[1:])
    values = [*map(_plain, values)]
    samples = max(map(len, values), default=1)
    full = [_full(x, own, samples) for x, own in zip(values, shapes, strict=True)]
    if name == "write":
        (window, adds), result = payload, full[0].copy()
        where = _addresses(window, shapes[1], values[2:], result[0].size, samples)
        put: Any = np.add.at if adds else np.put
        put(result.reshape(-1), _full(where, shapes[1]).ravel(), full[1].ravel())
        return result
    if name == "concatenate":
        return np.concatenate(full, payload + 1)
    if name == "scan":
        return getattr(np, payload).accumulate(full[0], -1)
    if name == "call":
        count = samples * math.prod(shape[:-1])
        rows = np.hstack([np.empty((count, 0)), *(x.reshape(count, -1) for x in full)])
        return payload.on_rows(rows).reshape(samples, *shape)
    return _stacked(getattr(np.linalg, name), *full)


def _cost(name: str, operands: list[Any], result: Any) -> float:
    """Of one instruction."""
    if isinstance(result, _Product) or name == "constant" or (name == "view" and not operands[1:]):
        return 0.0
    if name == "reduce" and isinstance(operands[0], _Product):
        return PRODUCT * np.broadcast(*operands[0]).size + in_numpy(30, 0)
    is_smooth = name in OPERATIONS and OPERATIONS[name].form is Form.SMOOTH
    entries = np.size(_plain(operands[0]) if name == "reduce" else result)
    return float(NUMPY_ENTRY * entries * (4 if is_smooth else 1))


def _largest(program: Program) -> int:
    """The most numbers that one sample puts in an array."""
    own = (
        math.prod(program.shapes[position])
        for position, (name, _, payload) in program.body()
        if name not in ("constant", "view", "multiply") or (name == "view" and payload.jumps)
    )
    return max(1, *program.sizes, *own)


def evaluate_arrays(program: Program, inputs: list[Floats]) -> list[Floats]:
    """The outputs, for inputs whose first axis has one length, or the length 1."""
    spend(in_numpy(4 * len(program.instructions), 0))
    values: list[Any] = list(inputs)
    with np.errstate(all="ignore"):  # callers look for inf and NaN, and say what they mean
        for position, (name, operands, payload) in program.body():
            own, shapes = ([x[k] for k in operands] for x in (values, program.shapes))
            values.append(_perform(name, payload, program.shapes[position], own, shapes))
            spend(_cost(name, own, values[-1]))
            for k in operands:
                if program.last_use[k] == position:
                    values[k] = None
        return [_full(values[k], program.shapes[k]) for k in program.outputs]


def split_rows(rows: Floats, shapes: Sequence[Shape]) -> list[Floats]:
    """From arrays that lie side by side, as (sample, scalar)."""
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    pairs = zip(ends, shapes, strict=True)
    return [rows[:, a:b].reshape(len(rows), *shape) for (a, b), shape in pairs]


def evaluate_rows(program: Program, rows: Floats) -> Floats:
    """From all the inputs side by side, as (sample, scalar), to all the outputs side by side."""
    results = np.empty((len(rows), program.sizes[1]))
    for piece in pieces(len(rows), _NUMBERS_AT_ONCE // _largest(program)):
        start = 0
        for output in evaluate_arrays(
            program, split_rows(rows[piece], program.shapes[: program.inputs])
        ):
            flat = output.reshape(len(output), -1)
            results[piece, start : (start := start + flat.shape[1])] = flat
    return results


_MANY = 1_000  # numbers, which cost more than the call that handles them


def perform(instruction: Instruction, operands: list[Any]) -> Any:
    """One instruction, on arrays that broadcast."""
    name, _, payload = instruction
    if operation := OPERATIONS.get(name):
        result = operation.numpy(*operands)
        if (size := getattr(result, "size", 0)) > _MANY:
            spend(NUMPY_ENTRY * size * (4 if operation.form is Form.SMOOTH else 1))
        return result
    if name == "constant":
        return np.float64(payload)
    if name == "lookup":
        table, column = payload
        return table[np.asarray(operands[0]).astype(np.intp), column]
    if name == "item":
        return operands[0][payload]
    batch = np.broadcast_shapes(*map(np.shape, operands))
    rows = np.empty((*batch, len(operands)))
    for k, operand in enumerate(operands):
        rows[..., k] = operand
    return payload.on_rows(rows.reshape(math.prod(batch), len(operands))).T.reshape(-1, *batch)


def run(
    program: Program, inputs: Sequence[Any] | Array, step: Callable[[Instruction, list[Any]], Any]
) -> list[Any]:
    """Take ``step`` through a program, dropping each value after its last use."""
    assert len(inputs) == program.inputs
    values, last_use = list(inputs), program.last_use
    with np.errstate(all="ignore"):  # callers look for inf and NaN, and say what they mean
        for position, instruction in program.body():
            values.append(step(instruction, [values[k] for k in instruction.operands]))
            for k in instruction.operands:
                if last_use[k] == position:
                    values[k] = None
    return [values[k] for k in program.outputs]


def evaluate(program: Program, inputs: Sequence[Any] | Array, shape: tuple[int, ...]) -> Floats:
    """The outputs, as (output, *shape), for float inputs that broadcast to ``shape``."""
    outputs = np.empty((len(program.outputs), *shape))
    for row, value in enumerate(run(program, inputs, perform)):
        outputs[row] = value
    spend(NUMPY_CALL * 3 * len(program.instructions) + NUMPY_ENTRY * outputs.size)
    return outputs
