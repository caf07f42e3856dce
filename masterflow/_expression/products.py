"""NumPy's products and linear algebra, in terms of the primitives."""

import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.dtypes import BOOL
from masterflow._expression.graph import Node
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced, as_traced, traceable

Labels = Sequence[Hashable]


def _contract(terms: Sequence[tuple[Traced, Labels]], kept: Labels) -> Traced:
    """The product of arrays whose axes have labels, summed over those that are not kept."""
    while len(terms) > 2:  # the pair with the smallest product comes first
        lengths = {k: n for x, own in terms for k, n in zip(own, x.shape, strict=True) if n != 1}
        _, i, j = min(
            (np.prod([lengths.get(k, 1.0) for k in {*a[1], *b[1]}]), i, j)
            for j, b in enumerate(terms)
            for i, a in enumerate(terms[:j])
        )
        others = [x for k, x in enumerate(terms) if k not in (i, j)]
        needed = {*kept, *(k for _, own in others for k in own)}
        labels = [k for k in dict.fromkeys([*terms[i][1], *terms[j][1]]) if k in needed]
        terms = [(_contract([terms[i], terms[j]], labels), labels), *others]
    labels = list(dict.fromkeys([*kept, *(k for _, own in terms for k in own)]))
    lengths = dict.fromkeys(labels, 1)
    for x, own in terms:
        for label, n in zip(own, x.shape, strict=True):
            (lengths[label],) = np.broadcast_shapes((lengths[label],), (n,))
    # A sum of one term is no sum, so an outer product stays elementwise.
    labels = [k for k in labels if k in kept or lengths[k] != 1]
    shape, factors = tuple(lengths[k] for k in labels), []
    for x, own in terms:
        axes = [(labels.index(k), n) for k, n in zip(own, x.shape, strict=True) if k in labels]
        node = arrays.reshape(x.node, tuple(n for _, n in axes))
        factors.append(arrays.placed(node, shape, (k for k, _ in axes)))
    dtype = traceable(np.result_type(*(x.dtype for x, _ in terms)))
    product = arrays.elementwise("multiply", *factors) if len(factors) > 1 else factors[0]
    summed = range(len(kept), len(labels))
    return Traced(arrays.reduce("logical_or" if dtype == BOOL else "add", product, summed), dtype)


def _stacked(a: Any, first: str, b: Any, second: str, result: str) -> Traced:
    """A product on the last axes, with the others broadcast."""
    pairs = [(as_traced(a), first), (as_traced(b), second)]
    leads = [range(len(own) - x.ndim, 0) for x, own in pairs]
    terms = [(x, [*lead, *own]) for (x, own), lead in zip(pairs, leads, strict=True)]
    return _contract(terms, [*max(leads, key=len), *result])


def matmul(a: Any, b: Any) -> Traced:
    """As in NumPy."""
    row, column = "i" * (np.ndim(a) > 1), "k" * (np.ndim(b) > 1)
    return _stacked(a, row + "j", b, "j" + column, row + column)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    """As in NumPy."""
    a, b = as_traced(a), as_traced(b)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(*map(np.atleast_1d, pairs), strict=True):
        second[j] = first[i]
    kept = [k for k in first + second if (k in first) != (k in second)]
    return _contract([(a, first), (b, second)], kept)


def dot(a: Any, b: Any) -> Traced:
    """As in NumPy."""
    return tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


def einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Traced:
    """As in NumPy, for subscripts that are text."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(k for k in string.ascii_letters if inputs.count(k) == 1))

    def labels(text: str, unnamed: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        return [*before, *range(-unnamed * bool(dots), 0), *after]

    pairs = list(zip(map(as_traced, operands), inputs.split(","), strict=True))
    unnamed = [x.ndim - len(text.replace("...", "")) for x, text in pairs]
    terms = [(x, labels(text, n)) for (x, text), n in zip(pairs, unnamed, strict=True)]
    if len(terms) == 1 and set(labels(output, unnamed[0])) == set(terms[0][1]):
        return terms[0][0].viewed(lambda x: np.einsum(subscripts, x))
    return _contract(terms, labels(output, max(unnamed)))


def kron(a: Any, b: Any) -> Traced:
    """As in NumPy."""
    rank = max(np.ndim(a), np.ndim(b))
    first, second = ((1,) * (rank - np.ndim(x)) + np.shape(x) for x in (a, b))
    terms = [
        (as_traced(a).reshape(first), range(0, 2 * rank, 2)),
        (as_traced(b).reshape(second), range(1, 2 * rank, 2)),
    ]
    return _contract(terms, range(2 * rank)).reshape(np.multiply(first, second).astype(int))


def cross(a: Any, b: Any) -> Any:
    """As in NumPy, along the last axis."""
    a, b = as_traced(a), as_traced(b)
    if a.shape[-1:] + b.shape[-1:] != (3, 3):
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def convolve(a: Any, v: Any, mode: str = "full") -> Traced:
    """As in NumPy. The ends are sums of fewer terms, so a NaN reaches no further than there."""
    a, v = sorted((as_traced(x).reshape(-1) for x in (v, a)), key=len)[::-1]
    n, length = len(v), len(a)
    before, after = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode]
    windows = np.lib.stride_tricks.sliding_window_view
    terms = windows(np.pad(a, (before, after)), n) * v[::-1]
    if before:
        terms = np.where(
            windows(np.pad(np.ones(length), (before, after)), n), terms, terms.dtype.type(0)
        )
    return terms.sum(axis=1).astype(terms.dtype)  # type: ignore[no-any-return]


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    """As in NumPy."""
    if len(a) < len(v):
        return correlate(v, a, mode)[::-1]
    return convolve(a, as_traced(v)[::-1], mode)


def solve(a: Any, b: Any) -> Traced:
    """As in NumPy. A singular matrix gives inf or NaN."""
    a, b = as_traced(a), as_traced(b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    nodes = tuple(arrays.broadcast(x.node, lead + x.shape[-2:]) for x in (a, b))
    return Traced(Node("solve", nodes, None, nodes[1].shape))


def cholesky(a: Traced, *, upper: bool = False) -> Any:
    """As in NumPy. A matrix that is not positive definite gives NaN."""
    return cholesky(a.mT).mT if upper else Traced(Node("cholesky", (a.node,), None, a.shape))


def matrix_power(a: Any, n: int) -> Any:
    """As in NumPy."""
    if n < 1:
        refuse(f"the power {n} of a matrix")
    half = matrix_power(a @ a, n // 2) if n > 1 else None
    return a if half is None else half @ a if n % 2 else half


PRODUCTS: dict[Any, Any] = {
    getattr(np, x.__name__): x
    for x in (matmul, tensordot, dot, einsum, kron, cross, convolve, correlate)
}
PRODUCTS |= {getattr(np.linalg, x.__name__): x for x in (solve, cholesky, matrix_power)}
PRODUCTS |= {
    np.inner: lambda a, b: tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    np.outer: lambda a, b: tensordot(np.ravel(a), np.ravel(b), 0),
    np.vdot: lambda a, b: matmul(np.ravel(a), np.ravel(b)),
    np.vecdot: lambda a, b: _stacked(a, "j", b, "j", ""),
    getattr(np, "matvec", None): lambda a, b: _stacked(a, "ij", b, "j", "i"),
    getattr(np, "vecmat", None): lambda a, b: _stacked(a, "j", b, "jk", "k"),
    np.linalg.inv: lambda a: solve(a, np.eye(a.shape[-1])),
}
