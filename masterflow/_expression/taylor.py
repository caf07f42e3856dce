"""The Taylor reader: all derivatives of a program up to some order, to rounding error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._expression.batch import perform, run
from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series.taylor_arithmetic import Monomials, Series, value_of


def _expand_instruction(instruction: Instruction, operands: list[Any]) -> Any:
    if any(isinstance(operand, Series) for operand in operands):
        assert instruction.name != "call", "an untraced function has no Taylor series"
        operation = OPERATIONS.get(instruction.name)
        if operation and operation.taylor:
            return operation.taylor(*operands)
    return perform(instruction, [value_of(operand) for operand in operands])


def expand(
    program: Program,
    inputs: Sequence[Any],
    basis: Monomials,
    samples: int,
    direction: Floats | None = None,
) -> Floats:
    """Taylor coefficients in the first ``basis.variables`` inputs, as (output, term, sample).

    With a ``direction``, the one variable is the distance along it. At a kink or a jump the
    coefficients are those of the branch that the sample is on. Whether their average means anything
    is for the caller to decide.
    """
    values = list(inputs)
    for k, slopes in enumerate(np.eye(basis.variables) if direction is None else direction):
        values[k] = Series.constant(basis, values[k], samples)
        if basis.order:
            values[k].coefficients[1 : basis.variables + 1] = np.reshape(slopes, (-1, 1))
    coefficients = np.zeros((len(program.outputs), basis.count, samples))
    for row, output in enumerate(run(program, values, _expand_instruction)):
        if isinstance(output, Series):
            coefficients[row] = output.coefficients
        else:
            coefficients[row, 0] = output
    return coefficients
