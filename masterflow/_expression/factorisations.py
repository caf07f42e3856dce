"""Factorisations and determinants of stacked matrices, as in `numpy.linalg`.

LAPACK holds a matrix by columns, so the operand of each node is the transpose. Its value is one
row for each matrix, in which the transposes of all results lie end to end.
"""

import math
from collections import namedtuple
from typing import Any

import numpy as np

from masterflow._expression.graph import Node, Shape
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced

SVDResult = namedtuple("SVDResult", "U S Vh")
EighResult = namedtuple("EighResult", "eigenvalues eigenvectors")
QRResult = namedtuple("QRResult", "Q R")
SlogdetResult = namedtuple("SlogdetResult", "sign logabsdet")


def _results(name: str, a: Traced, option: Any, *shapes: Shape) -> list[Any]:
    """Those of a new node. Each has one of these shapes, for each matrix."""
    stack = a.shape[:-2]
    width = sum(map(math.prod, shapes))
    if not a.size:
        refuse(f"{name} of an empty matrix")
    rows = Traced(Node(name, (a.mT.node,), option, (*stack, 1, width)))[..., 0, :]
    results = []
    for shape in shapes:
        own = rows[..., : math.prod(shape)].reshape(stack + shape[::-1])
        rows = rows[..., math.prod(shape) :]
        results.append((own.mT if len(shape) == 2 else own).copy())
    return results


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The payload is LAPACK's letter for all vectors, some or none."""
    if hermitian:
        refuse("svd with hermitian=True; use eigh")
    m, n = a.shape[-2:]
    k = min(m, n)
    if not compute_uv:
        return _results("svd", a, "N", (k,))[0]
    if full_matrices:
        return SVDResult(*_results("svd", a, "A", (m, m), (k,), (n, n)))
    return SVDResult(*_results("svd", a, "S", (m, k), (k,), (k, n)))


def _eigh(a: Any, UPLO: str = "L") -> Any:
    """The payload names the triangle that is read."""
    n = a.shape[-1]
    return EighResult(*_results("eigh", a, UPLO.upper(), (n,), (n, n)))


def _qr(a: Any, mode: str = "reduced") -> Any:
    """The payload is the number of columns of Q."""
    if mode == "r":
        return _qr(a).R
    if mode not in ("reduced", "complete"):
        refuse(f"qr with the mode {mode!r}")
    m, n = a.shape[-2:]
    k = m if mode == "complete" else min(m, n)
    q, r = _results("qr", a, k, (m, k), (k, n))
    return QRResult(q, np.triu(r))  # LAPACK leaves its reflectors below the diagonal


FACTORISATIONS = {
    np.linalg.svd: svd,
    np.linalg.svdvals: lambda x: svd(x, compute_uv=False),
    np.linalg.eigh: _eigh,
    np.linalg.eigvalsh: lambda *args, **kwargs: _eigh(*args, **kwargs).eigenvalues,
    np.linalg.qr: _qr,
    np.linalg.det: lambda a: _results("det", a, None, ())[0],
    np.linalg.slogdet: lambda a: SlogdetResult(*_results("slogdet", a, None, (), ())),
}
