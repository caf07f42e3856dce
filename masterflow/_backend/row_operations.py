"""Routines that work through the rows of matrices, in place: solves, Cholesky factors and scans.

Each is called as ``routine(matrices, count, rows, width)``. For linear algebra the width is a
whole number of vectors, and a matrix that NumPy would reject gives NaN. The algorithms are those
of Golub and Van Loan (2013), chapters 3 and 4.
"""

import math
from typing import Any

from masterflow._backend.jit import ONE_LANE, WIDTH, Pointer, Routine, Value
from masterflow._backend.nests import operate


def _entry(row: Pointer, column: Value) -> Value:
    return (row + column).load(ONE_LANE)


def _vectors_from(routine: Routine, column: Value) -> Any:
    """A loop along a row, from the vector that holds this column."""
    return routine.loop(routine.integers[2], WIDTH, start=column & -WIDTH)


def _subtract(routine: Routine, row: Pointer, factor: Value, other: Pointer, start: Value) -> None:
    """``row -= factor * other``, from the vector that holds the column ``start``."""
    minus = (-factor).spread(WIDTH)
    with _vectors_from(routine, start) as j:
        (row + j).store(minus.fma((other + j).load(), (row + j).load()))


def _eliminate(routine: Routine, matrix: Pointer, rows: Value, width: Value) -> None:
    """Gaussian elimination with partial pivoting, of [A | B] to [U | C] with U upper triangular."""
    with routine.loop(rows) as k:
        pivot_row = matrix + k * width
        best = {"row": k, "size": abs(_entry(pivot_row, k))}
        with routine.loop(rows, start=k + 1, carried=best) as i:
            size = abs(_entry(matrix + i * width, k))
            (is_larger,) = (size > best["size"]).lanes()
            best["row"] = is_larger.select(i, best["row"])
            best["size"] = is_larger.select(size, best["size"])

        best_row = matrix + best["row"] * width
        with _vectors_from(routine, k) as j:  # swap the two
            upper = (pivot_row + j).load()
            (pivot_row + j).store((best_row + j).load())
            (best_row + j).store(upper)

        pivot = _entry(pivot_row, k)
        pivot = pivot.equal(0.0).select(math.nan, pivot)
        (pivot_row + k).store(pivot)
        with routine.loop(rows, start=k + 1) as i:
            row = matrix + i * width
            _subtract(routine, row, _entry(row, k) / pivot, pivot_row, k + 1)


def _back_substitute(routine: Routine, matrix: Pointer, rows: Value, width: Value) -> None:
    """From [U | C] to [U | X], where U X = C."""
    with routine.loop(rows) as done:
        k = rows - 1 - done
        solved = matrix + k * width
        with routine.loop(width, start=rows) as j:
            (solved + j).store(_entry(solved, j) / _entry(solved, k))
        with routine.loop(k) as i:
            row = matrix + i * width
            first_vector = (rows + (WIDTH - 1)) & -WIDTH  # an earlier one would reach into U
            factor = _entry(row, k)
            with routine.loop(first_vector, start=rows) as j:
                (row + j).store(_entry(row, j) - factor * _entry(solved, j))
            _subtract(routine, row, factor, solved, first_vector)


def _cholesky(routine: Routine, matrix: Pointer, rows: Value, width: Value) -> None:
    """The upper triangle becomes U, where the matrix is ``U.T @ U``. A failure spoils its end."""
    with routine.loop(rows) as k:
        row = matrix + k * width
        square = _entry(row, k)
        root = (square > 0.0).select(square, math.nan).intrinsic("sqrt")
        with _vectors_from(routine, k) as j:
            (row + j).store((row + j).load() / root.spread(WIDTH))
        with routine.loop(rows, start=k + 1) as i:
            _subtract(routine, matrix + i * width, _entry(row, i), row, i)


def _scan(routine: Routine, matrix: Pointer, rows: Value, width: Value, operation: str) -> None:
    """Each row becomes its running sum, or the like for another operation."""
    with routine.loop(rows) as i:
        row = matrix + i * width
        running = {"total": row.load(ONE_LANE)}
        with routine.loop(width, start=1, carried=running) as j:
            running["total"] = operate(operation, [running["total"], _entry(row, j)])
            (row + j).store(running["total"])


def row_routine(module: Any, name: str, operation: str | None) -> Routine:
    """For the node of this name: a solve, a Cholesky factor, or a scan by an operation."""
    with Routine(module, name, pointers=1, integers=3) as routine:
        count, rows, width = routine.integers
        with routine.loop(count) as k:
            arguments = routine, routine.pointers[0] + k * rows * width, rows, width
            if operation:
                _scan(*arguments, operation)
            elif name == "cholesky":
                _cholesky(*arguments)
            else:
                _eliminate(*arguments)
                _back_substitute(*arguments)
    return routine
