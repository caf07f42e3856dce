"""The entries of a covariance that are carried, as one flat vector."""

import functools
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np
import scipy

from masterflow._moments.atoms import require_entries
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.matrices import Matrix, block_labels, blocks_of, dense, fastest, sparse

Map = Callable[[Floats], Floats]
Pairs = Sequence[tuple[Matrix, Matrix | None]]
_MOST_COUPLINGS = 1e8  # between the entries of blocks; each takes 12 bytes


@attrs.frozen(eq=False, slots=False)
class Entries:
    """All of them, row by row. Any first axis of an array is the state of a chain."""

    size: int

    def __attrs_post_init__(self) -> None:
        require_entries(len(self), "The covariance")

    def __len__(self) -> int:
        return self.size**2

    def square(self, flat: Floats) -> Floats:
        """As matrices. Entries that are not carried are 0."""
        return flat.reshape(*flat.shape[:-1], self.size, self.size)

    def of(self, matrix: Matrix) -> Floats:
        """Those of a matrix."""
        return dense(matrix).ravel()

    def of_diagonal(self, variances: Floats) -> Floats:
        """Those of a diagonal matrix."""
        return self.of(scipy.sparse.diags_array(variances, format="csr"))

    def outer(self, a: Floats, b: Floats) -> Floats:
        """Those of ``a b'``."""
        return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)

    def symmetric(self, flat: Floats) -> Floats:
        """Those of ``(S + S') / 2``."""
        return (flat + self.square(flat).mT.reshape(flat.shape)) / 2

    def diagonal(self, flat: Floats) -> Floats:
        """The variances."""
        return flat[..., :: self.size + 1]

    def sandwich(self, pairs: Pairs) -> Map:
        """The map from S to the sum of ``left S right'``, where None is the identity."""
        factors = [(fastest(a), None if b is None else fastest(b.T)) for a, b in pairs]

        def apply(flat: Floats) -> Floats:
            is_stack = flat.size > len(self)  # sparse matrices multiply no stacks
            squares = self.square(flat if is_stack else flat.ravel())
            total = np.zeros(squares.shape)
            for left, right in factors:
                image = (dense(left) if is_stack else left) @ squares
                if right is not None:
                    image = image @ (dense(right) if is_stack else right)
                total += image
            return total.reshape(flat.shape)

        return apply

    def blocks(self, flat: Floats) -> Iterable[Floats]:
        """Stacks of the square matrices that they form."""
        return [self.square(flat)]


@attrs.frozen(eq=False, slots=False)
class BlockEntries(Entries):
    """Those within diagonal blocks, which close on themselves when no matrix couples two blocks."""

    rows: Integers
    columns: Integers

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _transposed(self) -> Integers:
        return np.lexsort((self.rows, self.columns))

    def square(self, flat: Floats) -> Floats:
        return dense(scipy.sparse.csr_array((flat, (self.rows, self.columns))))

    def of(self, matrix: Matrix) -> Floats:
        return dense(matrix[self.rows, self.columns])

    def outer(self, a: Floats, b: Floats) -> Floats:
        return a * b if len(self) == self.size else a.take(self.rows, -1) * b.take(self.columns, -1)

    def symmetric(self, flat: Floats) -> Floats:
        return flat if len(self) == self.size else (flat + flat.take(self._transposed, -1)) / 2

    def diagonal(self, flat: Floats) -> Floats:
        return flat.compress(self.rows == self.columns, -1)

    def sandwich(self, pairs: Pairs) -> Map:
        """Entry (k, m) of S adds ``left[i, k] right[j, m]`` times itself to entry (i, j)."""
        total: Matrix = 0
        for left, right in pairs:
            right = scipy.sparse.eye_array(self.size) if right is None else right
            by_rows = sparse(left)[self.rows][:, self.rows]
            total += by_rows * sparse(right)[self.columns][:, self.columns]
        if len(self) == self.size:
            return functools.partial(np.multiply, total.diagonal())
        return lambda flat: (total @ flat.ravel()).reshape(flat.shape)

    def blocks(self, flat: Floats) -> Iterable[Floats]:
        return blocks_of(scipy.sparse.csr_array((flat.ravel(), (self.rows, self.columns))))


def fewest_entries(matrices: Sequence[Matrix]) -> Entries:
    """Those within the blocks that all these matrices keep, if a step is cheaper on them."""
    labels = block_labels(*matrices)
    size = len(labels)
    # A sparse product is taken to be 8 times as slow as a dense one, for each multiplication.
    if np.sum(np.bincount(labels) ** 4.0) >= min(size**3 / 8, _MOST_COUPLINGS):
        return Entries(size)
    members = scipy.sparse.csr_array((np.ones(size), (labels, np.arange(size))))
    rows, columns = sparse(members.T @ members).sorted_indices().nonzero()
    return BlockEntries(size, rows.astype(int), columns.astype(int))
