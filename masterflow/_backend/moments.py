"""Means and sums of squared deviations that merge without cancellation."""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import numpy as np

from masterflow._backend.jit import REAL, REALS, WIDTH, MachineCode, Routine, new_module, reals
from masterflow._numerics.arrays import Floats

_RUN = 32 * WIDTH  # samples that are multiplied at a time


@functools.cache
def _compiled_products() -> MachineCode:
    with Routine(new_module(), "products", pointers=2, integers=3) as routine:
        (rows, products), (sets, size, count) = routine.pointers, routine.integers
        with (
            routine.loop(sets) as k,
            routine.loop(count, _RUN) as start,
            routine.loop(size) as i,
            routine.loop(i + 1) as j,
        ):
            x, y = (rows + (k * size + row) * count + start for row in (i, j))
            sums = [i.like(0.0, REALS)] * 4  # four chains keep the multipliers busy
            for n, m in enumerate(range(0, _RUN, WIDTH)):
                sums[n % 4] = (x + m).load().intrinsic("fmuladd", (y + m).load(), sums[n % 4])
            lower, upper = (products + (k * size + a) * size + b for a, b in ((i, j), (j, i)))
            total = lower.load(REAL) + (sums[0] + sums[1] + (sums[2] + sums[3])).total()
            lower.store(total)
            upper.store(total)
    return MachineCode(routine)


def _products(rows: Floats) -> Floats:
    """``rows @ rows.mT``. BLAS would round it in a way that depends on its number of threads."""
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
    """The sums of the powers 2 to 4 of ``x - by``, from those of x."""
    return (
        squares - by * (2 * total - count * by),
        cubes - by * (3 * squares - by * (3 * total - count * by)),
        fourths - by * (4 * cubes - by * (6 * squares - by * (4 * total - count * by))),
    )


@attrs.frozen(eq=False)
class Moments:
    """The first two moments of ``count`` samples.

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
        count, shifted = samples.shape[-1], samples - samples[..., :1]
        shift = shifted.sum(axis=-1) / count
        squares = np.einsum("...n,...n->...", shifted, shifted) - count * shift**2
        head = shifted[..., :crossed, :] - shift[..., :crossed, None]
        return cls(count, samples[..., 0] + shift, np.maximum(squares, 0.0), _products(head))

    def __add__(self, other: Moments) -> Moments:
        """The moments of both sets of samples, by Chan, Golub and LeVeque's formula."""
        count, gap = self.count + other.count, other.mean - self.mean
        weight, head = self.count * other.count / count, gap[..., : self.products.shape[-1]]
        mean = self.mean + gap * (other.count / count)
        products = self.products + other.products + weight * head[..., :, None] * head[..., None, :]
        higher = None
        if self.higher is not None and other.higher is not None:
            first = recentred(self.count, 0, self.squares, *self.higher, by=mean - self.mean)
            second = recentred(other.count, 0, other.squares, *other.higher, by=mean - other.mean)
            higher = np.add(first[1:], second[1:])
        squares = self.squares + other.squares + weight * gap**2
        return Moments(count, mean, squares, products, higher)

    def entries(self, chosen: Any) -> Moments:
        """Some entries on the last axis, which must hold all of those with cross terms."""
        higher = None if self.higher is None else self.higher[..., chosen]
        own = self.mean[..., chosen], self.squares[..., chosen]
        return Moments(self.count, *own, self.products, higher)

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
        """The standard error of the variance, if the samples are independent."""
        if self.higher is None:
            return np.nan * self.mean
        n, fourth = self.count, np.nan_to_num(self.higher[1], nan=np.inf, posinf=np.inf)
        excess = np.fmax(fourth / n - self.variance**2 * (n - 3) / self._degrees_of_freedom, 0.0)
        return np.sqrt(np.where(np.isinf(fourth), np.inf, excess) / n)


@functools.cache
def _compiled_powers() -> MachineCode:
    with Routine(new_module(), "powers", pointers=2, integers=2) as routine:
        (values, sums), (members, size) = routine.pointers, routine.integers
        whole = size & -WIDTH
        for width, start, stop in ((WIDTH, routine.integer(0), whole), (1, whole, size)):
            with routine.loop(stop, width, start=start) as k:
                origin = (values + k).load(reals(width))
                own = dict.fromkeys(("count", "total", 2, 3, 4), origin.like(0.0))
                with routine.loop(members, carried=own) as m:
                    own["total"] += (values + m * size + k).load(reals(width)) - origin
                    own["count"] += 1.0
                shift = own["total"] / own["count"]
                with routine.loop(members, carried=own) as m:
                    deviation = (values + m * size + k).load(reals(width)) - origin - shift
                    own[2] += (square := deviation * deviation)
                    own[3] += square * deviation
                    own[4] += square * square
                for row, value in enumerate([origin + shift, own[2], own[3], own[4]]):
                    (sums + size * row + k).store(value)
    return MachineCode(routine)


def moments_by_member(values: Floats) -> Moments:
    """From values as (record, row, member), with vectors along the rows."""
    records, rows, members = values.shape
    sums = np.empty((4, records, rows))
    _compiled_powers()(
        np.ascontiguousarray(values.transpose(2, 0, 1)), sums, members, records * rows
    )
    return Moments(members, sums[0], sums[1], np.empty((records, 0, 0)), sums[2:])
