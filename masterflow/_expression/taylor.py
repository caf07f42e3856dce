"""The Taylor reader: all derivatives of a scalar program up to some order, to rounding error."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import perform
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.series.taylor_arithmetic import Monomials, TaylorSeries, value_of

_NUDGE = 2.0**-40  # of a component's size: past rounding, but far within any curvature
_DIRECTIONS = 3  # one alone would miss the corner of abs(u * v)
# These four were found by trial. Each is relative to a coefficient, unless it says otherwise.
_AGREEMENT = 1e-7  # between the sides of a kink
_SETTLED = 1e-3  # the change between two nudges, of a coefficient that does not blow up
_NEGLIGIBLE = 1e-9  # beside the largest coefficient of the same output
_MARGIN = 10  # on the change between two nudges, as the error of a limit
# Rough prices of an operation on series: calls of NumPy, and passes over them for each order.
_CALLS = 10
_SMOOTH_PASSES = 6
_PLAIN_PASSES = 1.5


def _is_tied(name: str, a: Any, b: Any = 0.0) -> Any:
    """Which samples lie exactly on the kink or the jump of an operation."""
    match name:
        case "side":
            return False
        case "floor" | "trunc":
            return a % 1 == 0
        case "rint":
            return a % 1 == 0.5
    return a == b


def _branch_series(
    program: Program, inputs: Sequence[Any], basis: Monomials, samples: int, slopes: Floats
) -> tuple[Floats, Array]:
    """The series of the branch that each sample is on, and whether it is between two."""
    is_tied = np.zeros(samples, bool)

    def step(program: Program, position: int, operands: list[Any]) -> Any:
        name = program.instructions[position].name
        operation = OPERATIONS.get(name)
        values = [*map(value_of, operands)]
        if any(isinstance(operand, TaylorSeries) for operand in operands):
            assert name != "call", "an untraced function has no Taylor series"
            if operation and operation.form in (Form.KINK, Form.JUMP):
                is_tied[...] |= _is_tied(name, *values)
            if operation and operation.taylor:
                passes = _SMOOTH_PASSES if operation.form is Form.SMOOTH else _PLAIN_PASSES
                spend(in_numpy(_CALLS, 0) + in_numpy(basis.order * passes, samples * basis.count))
                return operation.taylor(*operands)
        return perform(program, position, values)

    values = list(inputs)
    for k, own in enumerate(slopes):
        values[k] = TaylorSeries.constant(basis, values[k], samples)
        if basis.order:
            values[k].coefficients[1 : basis.variables + 1] = np.reshape(own, (-1, 1))
    coefficients = np.zeros((len(program.outputs), basis.count, samples))
    for row, output in zip(coefficients, program.run(values, step), strict=True):
        if isinstance(output, TaylorSeries):
            row[:] = output.coefficients
        else:
            row[0] = output
    return coefficients, is_tied


def nudged(points: Floats, multiple: float = 1.0, direction: int = 0) -> Floats:
    """Points, as (..., component), moved off any kink that they lie on."""
    rng = np.random.default_rng(direction)
    offset = rng.uniform(1, 2, points.shape[-1]) * rng.choice([-1, 1], points.shape[-1])
    return np.asarray(points + multiple * _NUDGE * offset * np.where(points, abs(points), 1.0))


@np.errstate(all="ignore")
def _common_limit(near: Floats, far: Floats) -> Floats:
    """The limit of each coefficient from all sides, or NaN if it has none.

    They are given as (side, output, term, sample), at one nudge and at two. So Richardson's
    extrapolation gives the limit ``2 near - far`` on each side.
    """
    limits = 2 * near - far
    change = abs(far - near)
    error = _MARGIN * change.max(axis=0)
    size = abs(near).max(axis=0)
    # One that vanishes in the limit shrinks towards it. One that blows up does the opposite.
    shrinks = (abs(near) <= abs(far) * (1 + _AGREEMENT)).all(axis=0)
    is_bounded = shrinks | (change <= _SETTLED * abs(near)).all(axis=0)
    is_small = size <= _NEGLIGIBLE * size.max(axis=1, keepdims=True, where=is_bounded, initial=0)
    is_alike = np.ptp(limits, axis=0) <= _AGREEMENT * size + error
    has_limit = (is_bounded & is_alike) | is_small
    has_limit &= has_limit[:, :1]  # a jump has no slope
    return np.where(has_limit, np.where(size <= error, 0.0, limits.mean(axis=0)), np.nan)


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
    is_singular = (is_tied | ~is_finite.all(axis=(0, 1))) & is_finite[:, 0].all(axis=0)
    if basis.order and is_singular.any():
        rows = np.array([np.broadcast_to(x, samples)[is_singular] for x in inputs])
        state, rest = np.split(rows, [len(slopes)])

        def at_nudges(count: int) -> Floats:
            sides = []
            for k, sign in itertools.product(range(_DIRECTIONS), (1, -1)):
                moved = [*nudged(state.T, sign * count, k).T, *rest]
                sides.append(_branch_series(program, moved, basis, state.shape[1], slopes)[0])
            return np.array(sides)

        coefficients[:, 1:, is_singular] = _common_limit(at_nudges(1), at_nudges(2))[:, 1:]
    return coefficients
