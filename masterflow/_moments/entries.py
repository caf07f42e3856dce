"""The entries of a covariance that are carried, as one flat vector."""

import functools
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import scipy

from masterflow._moments.atoms import require_entries
from masterflow._numerics.arrays import Floats, Integers, ranks
from masterflow._numerics.matrices import Matrix, dense, fastest, sparse

Map = Callable[[Floats], Floats]


@attrs.frozen(eq=False, slots=False)
class Entries:
    """All of them, row by row. Any first axes of an array are the states of a chain."""

    size: int

    def __attrs_post_init__(self) -> None:
        require_entries(len(self), "The covariance")

    def __len__(self) -> int:
        return self.size**2

    def _square(self, flat: Floats) -> Floats:
        return flat.reshape(*flat.shape[:-1], self.size, self.size)

    def of(self, matrix: Matrix) -> Floats:
        """Those of a matrix."""
        return dense(matrix).ravel()

    def holds(self, matrix: Matrix) -> bool:
        """Whether all entries of a matrix that are not 0 are carried."""
        return True

    def outer(self, a: Floats, b: Floats) -> Floats:
        """Of ``a b'``."""
        return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)

    def symmetric(self, flat: Floats) -> Floats:
        """Of ``(S + S') / 2``."""
        return (flat + self._square(flat).mT.reshape(flat.shape)) / 2

    def diagonal(self, flat: Floats) -> Floats:
        """The variances."""
        return flat[..., :: self.size + 1]

    def sandwich(self, pairs: Sequence[tuple[Matrix, Matrix | None]]) -> Map:
        """From S to the sum of ``left S right'``, where None is the identity."""
        own = [(fastest(a), None if b is None else fastest(b)) for a, b in pairs]

        def apply(flat: Floats) -> Floats:
            is_one = flat.size == len(self)
            squares = flat.reshape(self.size, self.size) if is_one else self._square(flat)
            total = np.zeros(squares.shape)
            for left, right in own:
                image = (left if is_one else dense(left)) @ squares
                total += image if right is None else image @ (right if is_one else dense(right)).T
            return total.reshape(flat.shape)

        return apply

    def blocks(self, flat: Floats) -> list[Floats]:
        """Stacks of the square matrices that they form."""
        return [self._square(flat)]


@attrs.frozen(eq=False, slots=False)
class BlockEntries(Entries):
    """Those within diagonal blocks, which close on themselves when no matrix couples two blocks."""

    labels: Integers  # the block of each component

    def __len__(self) -> int:
        return int(self._widths.sum())

    @functools.cached_property
    def _widths(self) -> Integers:
        return np.bincount(self.labels)[self.labels]

    @functools.cached_property
    def _places(self) -> tuple[Integers, Integers]:
        """The row and the column of each."""
        order, sizes = np.argsort(self.labels, kind="stable"), np.bincount(self.labels)
        rows = np.repeat(np.arange(self.size), self._widths)
        return rows, order[(np.cumsum(sizes) - sizes)[self.labels[rows]] + ranks(self._widths)]

    def _position(self, rows: Integers, columns: Integers) -> Integers:
        keys = self._places[0] * self.size + self._places[1]
        return np.searchsorted(keys, rows.astype(np.int64) * self.size + columns)

    @functools.cached_property
    def _mirror(self) -> Integers:
        return self._position(*self._places[::-1])

    def of(self, matrix: Matrix) -> Floats:
        return dense(matrix[self._places])

    def holds(self, matrix: Matrix) -> bool:
        rows, columns = matrix.nonzero()
        return bool((self.labels[rows] == self.labels[columns]).all())

    def outer(self, a: Floats, b: Floats) -> Floats:
        rows, columns = self._places
        return a * b if len(rows) == self.size else a.take(rows, -1) * b.take(columns, -1)

    def symmetric(self, flat: Floats) -> Floats:
        return flat if flat.shape[-1] == self.size else (flat + flat.take(self._mirror, -1)) / 2

    def diagonal(self, flat: Floats) -> Floats:
        return flat.compress(np.equal(*self._places), -1)

    def sandwich(self, pairs: Sequence[tuple[Matrix, Matrix | None]]) -> Map:
        rows, columns = self._places
        total: Matrix = scipy.sparse.csr_array((len(self), len(self)))
        for a, b in pairs:
            left = sparse(a)[rows]
            right = sparse(scipy.sparse.eye_array(self.size) if b is None else b)[columns]
            widths = np.diff(right.indptr)
            entry = np.repeat(np.arange(len(rows)), counts := np.diff(left.indptr) * widths)
            k, m = np.divmod(ranks(counts), widths[entry])
            k, m = k + left.indptr[entry], m + right.indptr[entry]
            places = entry, self._position(left.indices[k], right.indices[m])
            total += scipy.sparse.csr_array((left.data[k] * right.data[m], places), total.shape)
        if len(rows) == self.size:
            return functools.partial(np.multiply, total.diagonal())
        return lambda flat: (total @ flat.ravel()).reshape(flat.shape)

    def blocks(self, flat: Floats) -> list[Floats]:
        rows = self._places[0]
        order = np.argsort(self.labels[rows], kind="stable")
        own = ((order[self._widths[rows[order]] == k], k) for k in np.unique(self._widths))
        return [flat[..., places].reshape(-1, k, k) for places, k in own]
