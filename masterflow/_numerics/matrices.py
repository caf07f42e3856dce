"""Matrices that are sparse where that pays, and the diagonal blocks into which they fall."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._cost import NUMPY_ENTRY, in_numpy, spend
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._numerics.arrays import Floats, Integers

Matrix = Any  # a NumPy array, or a sparse one
MAX_ENTRIES = 30_000_000  # of one array: 240 MB
# So small or so full a matrix is faster dense; found by trial.
_FEW_ENTRIES = 4_096
_FILLED = 0.05
_MOST_DENSE = 500  # rows of a sparse block whose eigenvalues are all found, in under a second
_MOST_SPIKES = 16  # found by trial
_NULL = 1e-13  # a singular value below this share of the largest is rounding


def _is_sparse(matrix: Matrix) -> bool:
    return scipy.sparse.issparse(matrix)


def factorised(matrix: Any, pivot: float | None = None) -> Callable[[Floats], Floats]:
    """The solver of a sparse system, by SuperLU. Its work is counted.

    With ``pivot``, a diagonal entry is taken if it has that share of its column's largest. Where
    the pattern is nearly symmetric, as on a grid, that makes much less fill.
    """
    spend(in_numpy(100, matrix.nnz))  # the fill is known only afterwards
    is_on_diagonal = pivot is not None
    order: Any = "MMD_AT_PLUS_A" if is_on_diagonal else None
    options = {"SymmetricMode": is_on_diagonal}
    factors = scipy.sparse.linalg.splu(matrix.tocsc(), order, pivot, options=options)
    spend(NUMPY_ENTRY * factors.nnz * (20 + factors.nnz / matrix.shape[0] / 10))

    def solve(right: Floats) -> Floats:
        spend(in_numpy(20, 0) + 2 * NUMPY_ENTRY * factors.nnz * right.size / len(right))
        return np.asarray(factors.solve(right))

    return solve


def dense(matrix: Matrix) -> Floats:
    """As a NumPy array."""
    return np.asarray(matrix.toarray() if _is_sparse(matrix) else matrix)


def sparse(matrix: Matrix) -> Any:
    """By rows, and with no stored zero."""
    own = scipy.sparse.csr_array(matrix)
    own.eliminate_zeros()
    return own


def fastest(matrix: Matrix) -> Matrix:
    """In the form whose products are quickest."""
    size = matrix.shape[0] * matrix.shape[1]
    count = matrix.nnz if _is_sparse(matrix) else np.count_nonzero(matrix)
    return dense(matrix) if size <= _FEW_ENTRIES or count > _FILLED * size else sparse(matrix)


def multiplier(matrix: Matrix) -> Callable[[Floats], Floats]:
    """Its product with a vector. A diagonal one takes a single pass."""
    own = fastest(matrix)
    if not _is_sparse(own) or not np.array_equal(*own.nonzero()):
        return lambda vector: np.asarray(own @ vector)
    diagonal = own.diagonal()
    count = len(diagonal)

    def apply(vector: Floats) -> Floats:
        image = np.empty(own.shape[0])
        np.multiply(diagonal, vector[:count], out=image[:count])
        image[count:] = 0.0
        return image

    return apply


def product(a: Matrix, b: Matrix) -> Any:
    """Sparse; refused if it would be too large."""
    a = sparse(a)
    b = sparse(b)
    terms = np.bincount(a.indices, minlength=a.shape[1]) @ np.diff(b.indptr).astype(float)
    if min(terms, a.shape[0] * b.shape[1]) > MAX_ENTRIES:
        raise UnsupportedError(
            f"This needs a dense matrix of {a.shape[0]:,} by {b.shape[1]:,}, past the limit of "
            f"{MAX_ENTRIES:,} entries."
        )
    is_sparse = terms < _FILLED * a.shape[0] * b.shape[1]  # even if a factor is one full column
    return sparse(a @ b if is_sparse else fastest(a) @ fastest(b))


def block_labels(*matrices: Matrix) -> Integers:
    """The number of each component's block, in the finest partition that all matrices keep."""
    pattern: Matrix = sum(abs(sparse(x)) for x in matrices)
    return np.asarray(scipy.sparse.csgraph.connected_components(pattern, directed=False)[1], int)


def blocks_of(matrix: Matrix) -> Iterator[Floats]:
    """Its diagonal blocks, in one stack for each size."""
    labels = block_labels(matrix)
    sizes = np.bincount(labels)[labels]
    order = np.argsort(labels, kind="stable")
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        rows, columns = np.broadcast_arrays(members[:, :, None], members[:, None, :])
        yield dense(matrix[rows.ravel(), columns.ravel()]).reshape(rows.shape)


def log_radius(change: Matrix) -> float:
    """The logarithm of the spectral radius of ``I + change``, with all digits of a small change."""
    if not _is_sparse(change) or np.bincount(block_labels(change)).max() <= _MOST_DENSE:
        rates = np.concatenate([np.linalg.eigvals(x).ravel() for x in blocks_of(change)])
    else:
        start = np.ones(change.shape[0])
        whole = change + scipy.sparse.diags_array(start)
        try:
            rates = scipy.sparse.linalg.eigs(whole, 4, v0=start, ncv=80, maxiter=300)[0] - 1
        except scipy.sparse.linalg.ArpackNoConvergence:
            raise ConvergenceError("The largest eigenvalue of a step could not be found.") from None
    return float(np.log1p(max(np.max(2 * rates.real + np.abs(rates) ** 2), 1e-16 - 1)) / 2)


def slowest_rate(change: Matrix) -> tuple[float, bool]:
    """About the least singular value that is not 0, and whether any is 0, whatever the units."""
    longest = 1.0
    is_singular = False
    for blocks in blocks_of(change):
        rows = columns = np.ones((1, 1, 1))
        for _ in range(8):  # the equilibration of Ruiz (2001)
            scaled = abs(blocks) * rows * columns
            rows = rows / _root_of_largest(scaled, 2)
            columns = columns / _root_of_largest(scaled, 1)
        left, values, right = np.linalg.svd(blocks * rows * columns)
        is_null = values <= _NULL * values[:, :1]
        inverse = (right.mT / np.where(is_null, np.inf, values)[:, None]) @ left.mT
        longest = max(longest, abs(inverse * columns.mT * rows.mT).sum(axis=2).max())
        is_singular |= bool(is_null.any())
    return 1 / longest, is_singular


def _root_of_largest(sizes: Floats, axis: int) -> Any:
    largest = sizes.max(axis, keepdims=True)
    return np.sqrt(np.where(largest > 0, largest, 1.0))


def most_spikes(size: int) -> int:
    """The rank that still counts as low."""
    return min(size // 4, _MOST_SPIKES)


def spikes_of(matrix: Floats) -> tuple[float, Floats, Floats] | None:
    """c, U and V with ``matrix = c I + U V'``, where U has a few orthonormal columns; or None."""
    size = len(matrix)
    most = most_spikes(size)
    probes = 2 * most + 1
    # Most eigenvalues of so large a corner are c too.
    level = float(np.median(np.linalg.eigvals(matrix[:probes, :probes]).real))
    rest = matrix - level * np.eye(size)
    # The range of the rest is found from its images of random vectors.
    images = rest @ np.random.default_rng(0).normal(size=(size, probes))
    basis = np.linalg.svd(images, full_matrices=False).U
    left, values, right = np.linalg.svd(basis.T @ rest, full_matrices=False)
    rounding = 1e-12 * abs(level)
    rank = min(int(np.sum(values > rounding * size**0.5)), most)
    left = basis @ left[:, :rank]
    right = right[:rank].T * values[:rank]
    return (level, left, right) if abs(rest - left @ right.T).max() < rounding else None


def stacked(rows: Iterable[Matrix], width: int) -> Any:
    """Sparse rows one below another, of which there may be none."""
    return scipy.sparse.vstack([scipy.sparse.csr_array((0, width)), *map(sparse, rows)], "csr")
