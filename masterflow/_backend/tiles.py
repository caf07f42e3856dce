"""The fixed routines of a kernel, on the rows of one tile of members."""

import functools
from typing import Any

import numpy as np

from masterflow._backend.jit import INTEGER, REAL, WIDTH, MachineCode, Routine, new_module
from masterflow._backend.moments import Moments, recentred
from masterflow._backend.stages import TILE
from masterflow._numerics.arrays import Floats

SUMS = 5 * WIDTH  # vectors of the origin, and of the first four powers of deviations from it


def copy_routine(module: Any) -> Routine:
    """``copy(source, target, source_stride, target_stride, rows, members)``."""
    with Routine(module, "copy", pointers=2, integers=4) as routine:
        source, target = routine.pointers
        source_stride, target_stride, rows, members = routine.integers
        with routine.loop(rows) as row, routine.loop(members, WIDTH) as m:
            (target + row * target_stride + m).store((source + row * source_stride + m).load())
    return routine


def sum_routine(module: Any) -> Routine:
    """``sum(values, sums, rows, members, tile)`` adds a tile to each row's `SUMS`.

    The origin is the first member of tile 0, so deviations are as small as the spread. It
    overwrites the padding in the last vector.
    """
    with Routine(module, "sum", pointers=2, integers=3) as routine:
        (values, sums), (rows, members, tile) = routine.pointers, routine.integers
        with routine.loop(rows) as row:
            own, place = values + row * TILE, sums + row * SUMS
            with routine.when(tile.equal(0)):
                place.store(own.broadcast())

            def add_vectors(starts: Any) -> None:
                origin, total, squares, cubes, fourths = (
                    (place + k * WIDTH).load() for k in range(5)
                )
                for m in starts:
                    deviation = (own + m).load() - origin
                    square = deviation * deviation
                    total, squares = total + deviation, squares + square
                    cubes = square.intrinsic("fmuladd", deviation, cubes)
                    fourths = square.intrinsic("fmuladd", square, fourths)
                for k, value in enumerate((total, squares, cubes, fourths), 1):
                    (place + k * WIDTH).store(value)

            with routine.when(members.equal(TILE)):  # unrolled, so the sums stay in registers
                add_vectors(range(0, TILE, WIDTH))
            with routine.when(members < TILE):
                with routine.loop(0 - members & WIDTH - 1) as m:
                    (own + members + m).store(place.load(REAL))
                with routine.loop(members, WIDTH) as m:
                    add_vectors([m])
    return routine


def moments_of(sums: Floats, members: int) -> Moments:
    """From `SUMS` as (record, row, number)."""
    vectors = sums.reshape(*sums.shape[:2], SUMS // WIDTH, WIDTH)
    total, *powers = np.einsum("rskl->krs", vectors[..., 1:, :], order="C")
    squares, *higher = recentred(members, total, *powers, by=total / members)
    mean, products = sums[..., 0] + total / members, np.empty((len(sums), 0, 0))
    return Moments(members, mean, np.maximum(squares, 0.0), products, np.array(higher))


@functools.cache
def _compiled_sums() -> MachineCode:
    add_up = sum_routine(module := new_module())
    with Routine(module, "sums", pointers=2, integers=3) as routine:
        (values, sums), (rows, stride, members) = routine.pointers, routine.integers
        with routine.loop(rows) as row, routine.loop(members, TILE) as tile:
            count = (members - tile).at_most(TILE)
            routine.call(add_up, values + row * stride + tile, sums + row * SUMS, 1, count, tile)
    return MachineCode(routine)


def moments_by_tile(values: Floats) -> Moments:
    """From values as (record, row, member), rounded just as a kernel would sum them."""
    records, rows, members = values.shape
    padded, sums = np.empty((records, rows, members + WIDTH)), np.zeros((records, rows, SUMS))
    padded[..., :members] = values
    _compiled_sums()(padded, sums, records * rows, members + WIDTH, members)
    return moments_of(sums, members)


def count_routine(module: Any) -> Routine:
    """``count(cells, counts, members)`` adds 1 to the count of each member's cell."""
    with Routine(module, "count", pointers=2, integers=1) as routine:
        cells, counts = routine.pointers
        with routine.loop(routine.integers[0]) as m:
            count = counts + (cells + m).load(REAL).as_integer()
            count.store(count.load(INTEGER) + 1)
    return routine
