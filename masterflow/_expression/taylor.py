"""The Taylor reader: all derivatives of a program up to some order, to rounding error."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._expression.graph import Instruction, Program
from masterflow._expression.numpy_reader import perform, run
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.series.taylor_arithmetic import Monomials, Series, value_of

_NUDGE = 2.0**-40  # of a component's size: past rounding, but far within any curvature
_DIRECTIONS = 3  # one alone would miss the corner of abs(u * v)
_AGREEMENT = 1e-7  # between the sides of a kink, relative to the coefficient


def _is_tied(instruction: Instruction, values: list[Any]) -> Any:
    """Which samples lie exactly on a kink or a jump."""
    if instruction.name == "side":
        return False
    if instruction.name in ("floor", "trunc", "rint"):
        return values[0] % 1 == (0.5 if instruction.name == "rint" else 0.0)
    return values[0] == (values[1] if len(values) > 1 else 0.0)


def _branch_series(
    program: Program, inputs: Sequence[Any], basis: Monomials, samples: int, slopes: Floats
) -> tuple[Floats, Array]:
    """The series of the branch that each sample is on, and whether it is between two."""
    is_tied = np.zeros(samples, bool)

    def step(instruction: Instruction, operands: list[Any]) -> Any:
        values = [value_of(operand) for operand in operands]
        if any(isinstance(operand, Series) for operand in operands):
            assert instruction.name != "call", "an untraced function has no Taylor series"
            operation = OPERATIONS.get(instruction.name)
            if operation and operation.form in (Form.KINK, Form.JUMP):
                is_tied[...] |= _is_tied(instruction, values)
            if operation and operation.taylor:
                series = operation.taylor(*operands)
                passes = basis.order * (6 if operation.form is Form.SMOOTH else 1.5)
                spend(in_numpy(10, 0) + in_numpy(passes, samples * basis.count))
                return series
        return perform(instruction, values)

    values = list(inputs)
    for k, own in enumerate(slopes):
        values[k] = Series.constant(basis, values[k], samples)
        if basis.order:
            values[k].coefficients[1 : basis.variables + 1] = np.reshape(own, (-1, 1))
    coefficients = np.zeros((len(program.outputs), basis.count, samples))
    for row, output in enumerate(run(program, values, step)):
        if isinstance(output, Series):
            coefficients[row] = output.coefficients
        else:
            coefficients[row, 0] = output
    return coefficients, is_tied


def nudged(points: Floats, multiple: float = 1.0, direction: int = 0) -> Floats:
    """Points, as (..., component), moved off any kink that they lie on."""
    rng = np.random.default_rng(direction)
    offset = rng.uniform(1, 2, points.shape[-1]) * rng.choice([-1, 1], points.shape[-1])
    return np.asarray(points + multiple * _NUDGE * offset * np.where(points, abs(points), 1.0))


@np.errstate(all="ignore")
def _common_limit(beside: Callable[[float, int], Floats]) -> Floats:
    """The limit of the coefficients from all sides; NaN for each that has none."""
    sides = list(itertools.product(range(_DIRECTIONS), (1, -1)))
    near, far = (np.array([beside(sign * x, k) for k, sign in sides]) for x in (1, 2))
    limits, change = 2 * near - far, abs(far - near)
    # One that vanishes in the limit shrinks towards it. One that blows up does the opposite.
    is_bounded = (abs(near) <= abs(far) * (1 + _AGREEMENT)).all(axis=0) | (
        change <= 1e-3 * abs(near)
    ).all(axis=0)
    size = abs(near).max(axis=0)
    is_small = size <= 1e-9 * size.max(axis=1, keepdims=True, where=is_bounded, initial=0)
    is_alike = np.ptp(limits, axis=0) <= _AGREEMENT * size + 10 * change.max(axis=0)
    limit = np.where(size <= 10 * change.max(axis=0), 0.0, limits.mean(axis=0))
    has_limit = (is_bounded & is_alike) | is_small
    has_limit[:, 1:] &= has_limit[:, :1]  # a jump has no slope
    return np.where(has_limit, limit, np.nan)


def expand(
    program: Program,
    inputs: Sequence[Any],
    basis: Monomials,
    samples: int,
    direction: Floats | None = None,
) -> Floats:
    """Taylor coefficients in the first ``basis.variables`` inputs, as (output, term, sample).

    With a ``direction``, the one variable is the distance along it. Beside a kink or a jump the
    coefficients are those of the branch that the sample is on. Exactly on one, or where the chain
    rule meets inf times 0, each is its limit from all sides, or NaN if the sides disagree.
    """
    slopes = np.eye(basis.variables) if direction is None else direction
    coefficients, is_tied = _branch_series(program, inputs, basis, samples, slopes)
    is_finite = np.isfinite(coefficients)
    is_odd = (is_tied | ~is_finite.all(axis=(0, 1))) & is_finite[:, 0].all(axis=0)
    if basis.order and is_odd.any():
        rows = np.array([np.broadcast_to(x, samples)[is_odd] for x in inputs])
        state, rest = np.split(rows, [len(slopes)])

        def beside(multiple: float, k: int) -> Floats:
            moved = [*nudged(state.T, multiple, k).T, *rest]
            return _branch_series(program, moved, basis, state.shape[1], slopes)[0]

        coefficients[:, 1:, is_odd] = _common_limit(beside)[:, 1:]
    return coefficients
