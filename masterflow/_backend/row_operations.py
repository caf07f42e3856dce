"""Routines that work through the rows of matrices, in place.

Each is called as ``routine(matrices, count, rows, width)``. For linear algebra the width is a
whole number of vectors, and a matrix that NumPy would reject gives NaN.
"""

import math
from typing import Any

from masterflow._backend.jit import WIDTH, Pointer, Routine, Value, reals
from masterflow._backend.nests import operate

_ONE = reals(1)


def _subtract(routine: Routine, row: Pointer, factor: Value, other: Pointer, start: Value) -> None:
    """``row -= factor * other``, from the vector that holds the column ``start``."""
    minus = (-factor).spread(WIDTH)
    with routine.loop(routine.integers[2], WIDTH, start=start & -WIDTH) as j:
        (row + j).store(minus.intrinsic("fmuladd", (other + j).load(), (row + j).load()))


def _divide(routine: Routine, row: Pointer, divisor: Value, start: Value) -> None:
    with routine.loop(routine.integers[2], WIDTH, start=start & -WIDTH) as j:
        (row + j).store((row + j).load() / divisor.spread(WIDTH))


def _solve(routine: Routine, matrix: Pointer, rows: Value, width: Value) -> None:
    """Gaussian elimination with partial pivoting, of [A | B] to [U | X]."""
    with routine.loop(rows) as k:
        own = matrix + k * width
        best = {"row": k, "size": abs((own + k).load(_ONE))}
        with routine.loop(rows, start=k + 1, carried=best) as i:
            size = abs((matrix + i * width + k).load(_ONE))
            (wins,) = (size > best["size"]).lanes()
            best.update(row=wins.select(i, best["row"]), size=wins.select(size, best["size"]))
        other = matrix + best["row"] * width
        with routine.loop(width, WIDTH, start=k & -WIDTH) as j:
            first, second = (own + j).load(), (other + j).load()
            (own + j).store(second)
            (other + j).store(first)
        pivot = (own + k).load(_ONE)
        (own + k).store(pivot := pivot.equal(0.0).select(math.nan, pivot))
        with routine.loop(rows, start=k + 1) as i:
            row = matrix + i * width
            _subtract(routine, row, (row + k).load(_ONE) / pivot, own, k + 1)
    with routine.loop(rows) as done:  # one entry at a time, since a vector would reach into U
        own = matrix + (k := rows - 1 - done) * width
        with routine.loop(width, start=rows) as j:
            (own + j).store((own + j).load(_ONE) / (own + k).load(_ONE))
        with routine.loop(k) as i:
            row, whole = matrix + i * width, rows + (WIDTH - 1) & -WIDTH
            factor = (row + k).load(_ONE)
            with routine.loop(whole, start=rows) as j:
                (row + j).store((row + j).load(_ONE) - factor * (own + j).load(_ONE))
            _subtract(routine, row, factor, own, whole)


def _cholesky(routine: Routine, matrix: Pointer, rows: Value, width: Value) -> None:
    """The upper triangle becomes U, where the matrix is ``U.T @ U``. A failure spoils its end."""
    with routine.loop(rows) as k:
        own = matrix + k * width
        square = (own + k).load(_ONE)
        _divide(routine, own, (square > 0.0).select(square, math.nan).intrinsic("sqrt"), k)
        with routine.loop(rows, start=k + 1) as i:
            _subtract(routine, matrix + i * width, (own + i).load(_ONE), own, i)


def _scan(routine: Routine, matrix: Pointer, rows: Value, width: Value, operation: str) -> None:
    with routine.loop(rows) as i:
        row = matrix + i * width
        running = {"total": row.load(_ONE)}
        with routine.loop(width, start=1, carried=running) as j:
            running["total"] = operate(operation, [running["total"], (row + j).load(_ONE)])
            (row + j).store(running["total"])


def row_routine(module: Any, name: str, operation: str | None) -> Routine:
    """For the node of this name: a solve, a Cholesky factor, or a scan by an operation."""
    with Routine(module, module.get_unique_name(name), pointers=1, integers=3) as routine:
        (matrices,), (count, rows, width) = routine.pointers, routine.integers
        with routine.loop(count) as k:
            own = routine, matrices + k * rows * width, rows, width
            if operation:
                _scan(*own, operation)
            else:
                (_solve if name == "solve" else _cholesky)(*own)
    return routine
