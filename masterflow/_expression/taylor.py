"""The Taylor reader: all derivatives of a program up to some order, to rounding error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._expression.batch import perform, run
from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import Monomials, Series, value_of


def _expand_instruction(instruction: Instruction, operands: list[Any]) -> Any:
    if any(isinstance(operand, Series) for operand in operands):
        assert instruction.name != "call", "an untraced function has no Taylor series"
        operation = OPERATIONS.get(instruction.name)
        if operation and operation.taylor:
            return operation.taylor(*operands)
    return perform(instruction, [value_of(operand) for operand in operands])


def expand(program: Program, inputs: Sequence[Any], basis: Monomials, samples: int) -> Floats:
    """Taylor coefficients in the first ``basis.variables`` inputs, as (output, term, sample).

    At a kink or a jump they are those of the branch that the sample is on. Whether their average
    means anything is for the caller to decide.
    """
    values = list(inputs)
    for k in range(basis.variables):
        values[k] = Series.constant(basis, values[k], samples)
        if basis.order:
            values[k].coefficients[basis.position[k,]] = 1.0
    return compose(program, values, basis, samples)


def compose(program: Program, inputs: Sequence[Any], basis: Monomials, samples: int) -> Floats:
    """The outputs' coefficients, as (output, term, sample), for inputs that may be series."""
    coefficients = np.zeros((len(program.outputs), len(basis.terms), samples))
    for row, output in enumerate(run(program, inputs, _expand_instruction)):
        if isinstance(output, Series):
            coefficients[row] = output.coefficients
        else:
            coefficients[row, 0] = output
    return coefficients
