"""NumPy's products and linear algebra, in terms of the primitives. Each is as in NumPy."""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from masterflow._expression import arrays
from masterflow._expression.complex_maths import multilinear
from masterflow._expression.dtypes import BOOL, is_complex
from masterflow._expression.graph import Node
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced, as_traced, paired, traceable

Labels = Sequence[Any]  # one for each axis


def _contract(terms: Sequence[tuple[Traced, Labels]], kept: Labels) -> Traced:
    """The product of arrays whose axes have labels, summed over those that are not kept."""
    lengths: dict[Any, int] = {}
    for x, own in terms:
        for label, n in zip(own, x.shape, strict=True):
            (lengths[label],) = arrays.common_shape(lengths.get(label, 1), n)
    if len(terms) > 2:  # greedily: the pair with the smallest product comes first
        pairs = {
            (i, j): dict.fromkeys([*terms[i][1], *terms[j][1]])
            for i, j in itertools.combinations(range(len(terms)), 2)
        }
        pair = min(pairs, key=lambda pair: math.prod(lengths[k] for k in pairs[pair]))
        others = [x for k, x in enumerate(terms) if k not in pair]
        needed = set(kept).union(*(own for _, own in others))
        labels = [k for k in pairs[pair] if k in needed]
        return _contract([(_contract([terms[k] for k in pair], labels), labels), *others], kept)
    whole, axes_of = zip(*terms, strict=True)
    if is_complex(whole):
        total = multilinear(lambda *x: _contract([*zip(x, axes_of, strict=True)], kept), *whole)
        # NumPy's sums start from +0, which decides the side of a branch cut.
        return total if lengths.keys() <= set(kept) else paired(total.real, total.imag + 0.0)
    # A sum of one term is no sum, so an outer product stays elementwise.
    labels = [*kept, *(k for k, n in lengths.items() if k not in kept and n != 1)]
    shape = tuple(lengths[k] for k in labels)
    factors = []
    for x, own in terms:
        node = arrays.reshape(x.node, tuple(n for n in x.shape if n != 1))
        axes = (labels.index(k) for k, n in zip(own, x.shape, strict=True) if n != 1)
        factors.append(arrays.placed(node, shape, axes))
    dtype = traceable(np.result_type(*(x.dtype for x, _ in terms)))
    product = arrays.elementwise("multiply", *factors) if len(factors) > 1 else factors[0]
    summed = range(len(kept), len(labels))
    return Traced(arrays.reduce("logical_or" if dtype == BOOL else "add", product, summed), dtype)


def _labels(subscripts: str, unnamed: int) -> list[Any]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Traced:
    """For subscripts that are text."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(k for k in string.ascii_letters if inputs.count(k) == 1))
    terms = []
    most = 0
    for x, own in zip(map(as_traced, operands), inputs.split(","), strict=True):
        unnamed = x.ndim - len(own.replace("...", ""))
        terms.append((x, _labels(own, unnamed)))
        most = max(most, unnamed)
    kept = _labels(output, most)
    match terms:
        case [(x, labels)] if set(labels) == set(kept):  # a transpose or a diagonal
            return x.viewed(functools.partial(np.einsum, subscripts))
    return _contract(terms, kept)


def _matmul(a: Any, b: Any) -> Traced:
    a = as_traced(a)
    b = as_traced(b)
    rows = [*range(2 - a.ndim, 0), "i"] if a.ndim > 1 else []  # a stack counts from its end
    columns = ["k"] if b.ndim > 1 else []
    kept = [*range(2 - max(a.ndim, b.ndim), 0), *rows[-1:], *columns]
    return _contract([(a, [*rows, "j"]), (b, [*range(2 - b.ndim, 0), "j", *columns])], kept)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a = as_traced(a)
    b = as_traced(b)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first = [*range(a.ndim)]
    second = [*range(-b.ndim, 0)]
    for i, j in zip(*map(np.atleast_1d, pairs), strict=True):
        second[j] = first[i]
    kept = [k for k in first + second if (k in first) != (k in second)]
    return _contract([(a, first), (b, second)], kept)


def _dot(a: Any, b: Any) -> Traced:
    return _tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


def with_rank(a: Any, rank: int) -> Traced:
    """With leading axes of length 1, up to so many in all."""
    return as_traced(a).reshape((1,) * (rank - np.ndim(a)) + np.shape(a))


def _kron(a: Any, b: Any) -> Traced:
    a = with_rank(a, np.ndim(b))
    b = with_rank(b, a.ndim)
    axes = range(2 * a.ndim)  # those of a and b in turn
    product = _contract([(a, axes[::2]), (b, axes[1::2])], axes)
    return product.reshape(np.multiply(a.shape, b.shape).astype(int))


def _cross(a: Any, b: Any) -> Any:
    """Along the last axis."""
    a = as_traced(a)
    b = as_traced(b)
    i, j = ([1, 2, 0], [2, 0, 1]) if a.shape[-1] == b.shape[-1] == 3 else (0, 1)
    return a[..., i] * b[..., j] - a[..., j] * b[..., i]


def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    """The ends are sums of fewer terms, so a NaN reaches no further than in NumPy."""
    a = with_rank(a, 1)
    v = with_rank(v, 1)
    n = len(v)
    if n > len(a):
        return _convolve(v, a, mode)
    padding: Any = {"full": n - 1, "same": (n // 2, (n - 1) // 2), "valid": 0}[mode]
    terms = sliding_window_view(np.pad(a, padding), n) * v[::-1]
    if len(terms) + n - 1 > len(a):
        is_inside = sliding_window_view(np.pad(np.ones(len(a)), padding), n)
        terms = np.where(is_inside, terms, terms.dtype.type(0))
    return terms.sum(axis=1).astype(terms.dtype)


def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(a) < len(v):
        return _correlate(v, a, mode)[::-1].conj()
    return _convolve(a, as_traced(v)[::-1].conj(), mode)


def solve(a: Any, b: Any) -> Traced:
    """A singular matrix gives inf or NaN."""
    a = as_traced(a)
    b = as_traced(b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    if is_complex([a, b]):  # as a real system of twice the size
        x = solve(np.block([[a.real, -a.imag], [a.imag, a.real]]), np.block([[b.real], [b.imag]]))
        return paired(x[..., : a.shape[-1], :], x[..., a.shape[-1] :, :])
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    nodes = tuple(arrays.broadcast(x.node, stack + x.shape[-2:]) for x in (a, b))
    return Traced(Node("solve", nodes, None, nodes[1].shape))


def _cholesky(a: Traced, *, upper: bool = False) -> Any:
    """A matrix that is not positive definite gives NaN."""
    return _cholesky(a.mT).mT if upper else Traced(Node("cholesky", (a.node,), None, a.shape))


def _outer(a: Any, b: Any) -> Any:
    if is_complex([a, b]):  # the product of entries has NumPy's signs of zero
        return as_traced(a).reshape(-1, 1) * as_traced(b).reshape(-1)
    return _tensordot(np.ravel(a), np.ravel(b), 0)


def _conjugating(subscripts: str, a: Any, b: Any) -> Traced:
    return _einsum(subscripts, as_traced(a).conj(), b)


def _matrix_power(a: Any, n: int) -> Any:
    if n < 1:
        refuse(f"the power {n} of a matrix")
    if n == 1:
        return a
    even = _matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


def by_name(module: Any, *functions: Any) -> dict[Any, Any]:
    """Each function, under the one of a module that has its name."""
    return {getattr(module, x.__name__.lstrip("_")): x for x in functions}


PRODUCTS = {
    **by_name(np, _matmul, _tensordot, _dot, _einsum, _kron, _cross, _convolve, _correlate),
    **by_name(np.linalg, solve, _cholesky, _matrix_power),
    np.inner: lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    np.outer: _outer,
    np.vdot: lambda a, b: _matmul(np.ravel(a).conj(), np.ravel(b)),
    np.vecdot: functools.partial(_conjugating, "...j,...j"),
    getattr(np, "matvec", None): functools.partial(_einsum, "...ij,...j"),  # from NumPy 2.2
    getattr(np, "vecmat", None): functools.partial(_conjugating, "...j,...jk"),
    np.linalg.inv: lambda a: solve(a, np.eye(a.shape[-1])),
}
