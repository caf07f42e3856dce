"""The NumPy reader: a scalar program on a batch of samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._cost import NUMPY_CALL, NUMPY_ENTRY, spend
from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats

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
