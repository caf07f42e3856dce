"""Calls of the BLAS and LAPACK that SciPy ships, from generated code.

The drivers are those that NumPy uses, so singular vectors and eigenvectors have the same signs.
Sizes of workspace are those of the LAPACK Users' Guide (Anderson et al., 1999).
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import scipy

from masterflow._backend import vector_maths
from masterflow._backend.jit import FORTRAN_INTEGER, ONE_LANE, Pointer, Routine, Value
from masterflow._backend.nests import operate
from masterflow._expression.graph import Node

Room = Callable[[int], Pointer]  # hands out scratch
_BLOCK = 64  # columns, at least as many as LAPACK's blocked algorithms take at a time

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def _call(routine: Routine, name: str, *arguments: Any) -> None:
    """SciPy exports each address in a capsule, for Cython."""
    library: Any = scipy.linalg.cython_blas if name == "dgemm" else scipy.linalg.cython_lapack
    capsule = library.__pyx_capi__[name]
    label = _capsule_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = _capsule_address(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)
    routine.call_library(f"scipy_cython_{name}", address, *arguments)


def multiply(routine: Routine, node: Node, c: Pointer, a: Value, b: Value, factor: Value) -> None:
    """Write the code of a ``matmul``. BLAS reads by columns, so it is asked for ``C' = B' A'``."""
    m, n, k, is_a_transposed, is_b_transposed = node.payload
    a_mode, a_stride = ("T", m) if is_a_transposed else ("N", k)
    b_mode, b_stride = ("T", k) if is_b_transposed else ("N", n)
    _call(routine, "dgemm", b_mode, a_mode, n, m, k, factor, b, b_stride, a, a_stride, 1.0, c, n)


def _svd(routine: Routine, room: Room, node: Node, a: Pointer, u: Pointer, info: Pointer) -> None:
    n, m = node.operands[0].shape[-2:]
    k = min(m, n)
    columns, rows = {"A": (m, n), "S": (k, k), "N": (0, 1)}[node.payload]  # of U, and of V'
    s = u + m * columns
    size = 4 * k * k + 7 * k + 2 * _BLOCK * (m + n)
    work = room(size), size, room(8 * k)
    _call(routine, "dgesdd", node.payload, m, n, a, m, s, u, m, s + k, rows, *work, info)


def _eigh(routine: Routine, room: Room, node: Node, a: Pointer, w: Pointer, info: Pointer) -> None:
    n = node.operands[0].shape[-1]
    size = 2 * n * n + (6 + _BLOCK) * n + 1
    work = room(size), size, room(5 * n + 3), 5 * n + 3
    _call(routine, "dsyevd", "V", node.payload, n, a, n, w, *work, info)
    (w + n).copy_from(a, n * n)


def _qr(routine: Routine, room: Room, node: Node, a: Pointer, q: Pointer, info: Pointer) -> None:
    n, m = node.operands[0].shape[-2:]
    k = node.payload
    size = _BLOCK * (m + n)
    work = room(min(m, n)), room(size), size  # the first holds the scales of the reflectors
    _call(routine, "dgeqrf", m, n, a, m, *work, info)
    with routine.loop(n) as column:
        (q + m * k + column * k).copy_from(a + column * m, k)  # R
    q.copy_from(a, m * min(m, n))
    _call(routine, "dorgqr", m, k, min(m, n), q, m, *work, info)


def _det(routine: Routine, room: Room, node: Node, a: Pointer, out: Pointer, info: Pointer) -> None:
    """From the diagonal of U in ``P A = L U``. A singular matrix is no failure."""
    n = node.operands[0].shape[-1]
    pivots = room(n)
    _call(routine, "dgetrf", n, n, a, n, pivots, room(1))
    total = {"sign": a.like(1.0, ONE_LANE), "log": a.like(0.0, ONE_LANE)}
    with routine.loop(n, carried=total) as k:
        entry = (a + k * (n + 1)).load(ONE_LANE)
        sign = operate("sign", [entry])
        total["sign"] *= pivots.fortran_integer(k).equal(k + 1).select(sign, -sign)
        total["log"] += vector_maths.log(abs(entry))
    sign = total["sign"] + 0.0  # never -0
    if node.name == "det":
        out.store(sign * vector_maths.exp(total["log"]))
    else:
        out.store(sign)
        (out + 1).store(total["log"])


def _is_finite(routine: Routine, array: Pointer, size: int) -> Value:
    total = {"zero": array.like(0.0, ONE_LANE)}
    with routine.loop(size, carried=total) as k:
        total["zero"] += 0.0 * (array + k).load(ONE_LANE)
    return total["zero"].equal(0.0).lanes()[0]


def factorise(routine: Routine, room: Room, node: Node, results: Pointer, matrices: Any) -> None:
    """Write the code of a node of `factorisations`. A matrix for which it fails gives NaN."""
    write = {"svd": _svd, "eigh": _eigh, "qr": _qr, "det": _det, "slogdet": _det}[node.name]
    size = math.prod(node.operands[0].shape[-2:])
    width = node.shape[-1]
    a = room(size)  # LAPACK overwrites it
    info = room(1)
    with routine.loop(node.size // width) as k:
        row = results + k * width
        a.copy_from(matrices + k * size, size)
        info.store(k.like(0, FORTRAN_INTEGER))
        is_finite = _is_finite(routine, a, size)
        with routine.when(is_finite):  # LAPACK may never return from an inf
            write(routine, room, node, a, row, info)
        has_failed = is_finite.equal(0) | info.fortran_integer(k.like(0)).not_equal(0)
        with routine.when(has_failed), routine.loop(width) as j:
            (row + j).store(row.like(math.nan, ONE_LANE))
