"""Weighted samples whose number and weights differ from point to point."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from masterflow._numerics.arrays import Floats, Integers, padded
from masterflow._numerics.cubature.quadratures import Quadrature


class Samples(NamedTuple):
    """Each sample belongs to one point, its owner."""

    owner: Integers
    rows: Floats  # (variable, sample)
    weights: Floats

    @classmethod
    def join(cls, parts: "list[Samples]") -> "Samples":
        """One after another."""
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    def take(self, index: Integers, factor: Floats | float = 1.0) -> "Samples":
        """Some of them, perhaps repeated, with their weights multiplied."""
        return Samples(self.owner[index], self.rows.take(index, 1), self.weights[index] * factor)

    def times(self, variables: Sequence[int], quadrature: Quadrature) -> "Samples":
        """Each sample with each node of a quadrature for these variables."""
        nodes, weights = quadrature
        rows = self.rows.repeat(len(weights), axis=1)
        rows[variables] = np.tile(nodes, len(self.owner))
        products = np.outer(self.weights, weights).ravel()
        return Samples(self.owner.repeat(len(weights)), rows, products)

    def table(self, points: slice) -> tuple[Floats, Floats]:
        """Rows as (variable, point, sample) and weights as (point, sample), padded with 0.

        The samples must be in the order of their owners, which count from the first of ``points``.
        """
        count = points.stop - points.start
        rows = padded(self.owner, self.rows, count, 0.0)
        return rows, padded(self.owner, self.weights, count, 0.0)


@np.errstate(all="ignore")
def power_means(batches: Iterable[tuple[slice, Samples]], power: int) -> Floats:
    """``E f^k`` and then ``E |f^k|``, each as (k - 1, output, point), for k up to ``power``."""
    found = []
    for points, (owner, values, weights) in batches:
        terms = np.array([values**k * weights for k in range(1, power + 1)])
        firsts = np.flatnonzero(np.diff(owner, prepend=-1))
        sums = np.zeros((2, power, len(values), points.stop - points.start))
        sums[..., owner[firsts]] = [np.add.reduceat(x, firsts, -1) for x in (terms, abs(terms))]
        found.append(sums)
    return np.concatenate(found, axis=-1)
