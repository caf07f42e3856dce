"""Means and sums of powers of deviations, which merge without cancellation.

For samples x with the mean m, ``squares = sum (x - m)**2``. Two sets of n and n' samples merge by
the formula of Chan, Golub and LeVeque (1983):

    squares + squares' + (m - m')**2 n n' / (n + n')

No sum here uses BLAS, whose rounding depends on its number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import numpy as np

from masterflow._backend.jit import (
    REAL,
    REALS,
    WIDTH,
    MachineCode,
    Routine,
    Value,
    new_module,
    reals,
)
from masterflow._numerics.arrays import Floats

_RUN = 32 * WIDTH  # samples that are multiplied at a time; found by trial


def _pairwise_sum(terms: list[Value]) -> Value:
    """Of 2**k terms."""
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0]


@functools.cache
def _compiled_products() -> MachineCode:
    """``products(rows, products, sets, size, count)``, where `_RUN` divides the count."""
    with Routine(new_module(), "products", pointers=2, integers=3) as routine:
        rows, products = routine.pointers
        sets, size, count = routine.integers
        with (
            routine.loop(sets) as k,
            routine.loop(count, _RUN) as start,
            routine.loop(size) as i,
            routine.loop(i + 1) as j,
        ):
            row_i = k * size + i
            row_j = k * size + j
            x = rows + row_i * count + start
            y = rows + row_j * count + start
            sums = [i.like(0.0, REALS)] * 4  # four chains keep the multipliers busy
            for n, m in enumerate(range(0, _RUN, WIDTH)):
                sums[n % 4] = (x + m).load().fma((y + m).load(), sums[n % 4])
            entry = products + row_i * size + j
            total = entry.load(REAL) + _pairwise_sum(_pairwise_sum(sums).lanes())
            entry.store(total)
            (products + row_j * size + i).store(total)
    return MachineCode(routine)


def _products(rows: Floats) -> Floats:
    """``rows @ rows.mT``."""
    *shape, size, count = rows.shape
    products = np.zeros((*shape, size, size))
    if size:
        padded = np.zeros((*shape, size, count + -count % _RUN))
        padded[..., :count] = rows
        _compiled_products()(padded, products, math.prod(shape), size, padded.shape[-1])
    return products


def recentred(
    count: int, total: Any, squares: Floats, cubes: Floats, fourths: Floats, *, by: Floats
) -> tuple[Floats, Floats, Floats]:
    """The sums of the powers 2 to 4 of ``x - by``, from those of x, by the binomial theorem."""
    return (
        squares - by * (2 * total - count * by),
        cubes - by * (3 * squares - by * (3 * total - count * by)),
        fourths - by * (4 * cubes - by * (6 * squares - by * (4 * total - count * by))),
    )


@attrs.frozen(eq=False)
class Moments:
    """The mean of ``count`` samples, and sums of powers of their deviations from it.

    ``products`` holds the cross terms among the first few entries on the last axis of ``mean``.
    """

    count: int
    mean: Floats
    squares: Floats
    products: Floats
    higher: Floats | None = None  # the summed cubes and fourth powers, for the error of a variance

    @classmethod
    def of(cls, samples: Floats, crossed: int = 0) -> Moments:
        """From samples as (..., entry, sample), with cross terms among ``crossed`` entries."""
        # Deviations from one of the samples are as small as the spread, wherever the mean lies.
        shifted = samples - samples[..., :1]
        count = samples.shape[-1]
        shift = shifted.sum(axis=-1) / count
        squares = np.einsum("...n,...n->...", shifted, shifted) - count * shift**2
        head = shifted[..., :crossed, :] - shift[..., :crossed, None]
        return cls(count, samples[..., 0] + shift, np.maximum(squares, 0.0), _products(head))

    def __add__(self, other: Moments) -> Moments:
        """The moments of both sets of samples."""
        count = self.count + other.count
        weight = self.count * other.count / count
        gap = other.mean - self.mean
        mean = self.mean + gap * (other.count / count)
        squares = self.squares + other.squares + weight * gap**2
        head = gap[..., : self.products.shape[-1]]
        products = self.products + other.products + weight * head[..., :, None] * head[..., None, :]
        higher = None
        if self.higher is not None and other.higher is not None:
            first = recentred(self.count, 0, self.squares, *self.higher, by=mean - self.mean)
            second = recentred(other.count, 0, other.squares, *other.higher, by=mean - other.mean)
            higher = np.add(first[1:], second[1:])
        return Moments(count, mean, squares, products, higher)

    def entries(self, chosen: Any) -> Moments:
        """Some entries on the last axis, which must hold all of those with cross terms."""
        higher = None if self.higher is None else self.higher[..., chosen]
        return attrs.evolve(
            self, mean=self.mean[..., chosen], squares=self.squares[..., chosen], higher=higher
        )

    @property
    def _degrees_of_freedom(self) -> float:
        return self.count - 1 or np.nan

    @property
    def variance(self) -> Floats:
        """The unbiased estimate; NaN for one sample."""
        return self.squares / self._degrees_of_freedom

    @property
    def covariance(self) -> Floats:
        """The unbiased estimate; NaN for one sample."""
        return self.products / self._degrees_of_freedom

    @property
    def stderr(self) -> Floats:
        """The standard error of the mean, if the samples are independent."""
        return np.sqrt(self.variance / self.count)

    @property
    def variance_stderr(self) -> Floats:
        """The standard error of the variance, if the samples are independent.

        Its square is ``(m4 - variance**2 (n - 3) / (n - 1)) / n``, with the fourth moment m4.
        """
        if self.higher is None:
            return np.nan * self.mean
        n = self.count
        fourth = np.nan_to_num(self.higher[1], nan=np.inf, posinf=np.inf)  # it may have overflowed
        excess = np.fmax(fourth / n - self.variance**2 * (n - 3) / self._degrees_of_freedom, 0.0)
        return np.sqrt(np.where(np.isinf(fourth), np.inf, excess) / n)


@functools.cache
def _compiled_powers() -> MachineCode:
    """``powers(values, sums, members, size)`` gives the mean, then the sums of powers 2 to 4.

    A first pass over the members finds the mean, and a second sums the deviations from it.
    """
    with Routine(new_module(), "powers", pointers=2, integers=2) as routine:
        values, sums = routine.pointers
        members, size = routine.integers
        whole = size & -WIDTH  # entries in whole vectors; the rest go one by one
        for width, start, stop in ((WIDTH, size.like(0), whole), (1, whole, size)):
            kind = reals(width)
            with routine.loop(stop, width, start=start) as k:
                origin = (values + k).load(kind)
                powers = dict.fromkeys(range(5), origin.like(0.0))  # the sum of each power
                with routine.loop(members, carried=powers) as m:
                    powers[1] += (values + m * size + k).load(kind) - origin
                    powers[0] += 1.0
                shift = powers[1] / powers[0]
                with routine.loop(members, carried=powers) as m:
                    deviation = (values + m * size + k).load(kind) - origin - shift
                    square = deviation * deviation
                    powers[2] += square
                    powers[3] += square * deviation
                    powers[4] += square * square
                for row, value in enumerate([origin + shift, powers[2], powers[3], powers[4]]):
                    (sums + size * row + k).store(value)
    return MachineCode(routine)


def moments_by_member(values: Floats) -> Moments:
    """From values as (record, row, member), with vectors along the rows."""
    records, rows, members = values.shape
    sums = np.empty((4, records, rows))
    by_member = np.ascontiguousarray(values.transpose(2, 0, 1))
    _compiled_powers()(by_member, sums, members, records * rows)
    return Moments(members, sums[0], sums[1], np.empty((records, 0, 0)), sums[2:])
