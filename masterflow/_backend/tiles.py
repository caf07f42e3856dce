"""The fixed routines of the lane kernel, which copy, sum and count the rows of a tile of members.

For a row x it sums ``(x - origin)**k`` for k = 1 to 4, in each lane apart. The origin is the value
of the first member, so the deviations are as small as the spread, wherever the mean lies.
"""

import functools
from typing import Any

import numpy as np

from masterflow._backend.jit import INTEGER, REAL, WIDTH, MachineCode, Routine, new_module
from masterflow._backend.moments import Moments, recentred
from masterflow._backend.stages import TILE
from masterflow._numerics.arrays import Floats

SUMS = 5 * WIDTH  # numbers for one row: a vector of the origin, and one for each of four powers


def copy_routine(module: Any) -> Routine:
    """``copy(source, target, source_stride, target_stride, rows, members)``."""
    with Routine(module, "copy", pointers=2, integers=4) as routine:
        source, target = routine.pointers
        source_stride, target_stride, rows, members = routine.integers
        with routine.loop(rows) as row, routine.loop(members, WIDTH) as m:
            (target + row * target_stride + m).store((source + row * source_stride + m).load())
    return routine


def count_routine(module: Any) -> Routine:
    """``count(cells, counts, members)`` adds 1 to the count of each member's cell."""
    with Routine(module, "count", pointers=2, integers=1) as routine:
        cells, counts = routine.pointers
        with routine.loop(routine.integers[0]) as m:
            count = counts + (cells + m).load(REAL).as_integer()
            count.store(count.load(INTEGER) + 1)
    return routine


def sum_routine(module: Any) -> Routine:
    """``sum(values, sums, rows, members, tile)`` adds a tile to each row's `SUMS`.

    The padding in the last vector is overwritten with the origin, so that it adds nothing.
    """
    with Routine(module, "sum", pointers=2, integers=3) as routine:
        values, sums = routine.pointers
        rows, members, tile = routine.integers
        with routine.loop(rows) as row:
            x = values + row * TILE
            place = sums + row * SUMS
            with routine.when(tile.equal(0)):
                place.store(x.broadcast())
            with routine.loop((0 - members) & (WIDTH - 1)) as m:
                (x + members + m).store(place.load(REAL))
            origin = place.load()
            powers = {k: (place + k * WIDTH).load() for k in (1, 2, 3, 4)}
            with routine.loop(members, WIDTH, carried=powers) as m:
                deviation = (x + m).load() - origin
                square = deviation * deviation
                powers[1] += deviation
                powers[2] += square
                powers[3] = square.fma(deviation, powers[3])
                powers[4] = square.fma(square, powers[4])
            for k, value in powers.items():
                (place + k * WIDTH).store(value)
    return routine


def moments_of(sums: Floats, members: int) -> Moments:
    """From `SUMS` as (record, row, number)."""
    vectors = sums.reshape(*sums.shape[:2], SUMS // WIDTH, WIDTH)
    total, *powers = np.einsum("rskl->krs", vectors[..., 1:, :], order="C")  # over the lanes
    shift = total / members
    squares, *higher = recentred(members, total, *powers, by=shift)
    products = np.empty((len(sums), 0, 0))
    return Moments(
        members, sums[..., 0] + shift, np.maximum(squares, 0.0), products, np.array(higher)
    )


@functools.cache
def _compiled_sums() -> MachineCode:
    """``sums(values, sums, rows, stride, members)`` goes through all tiles of each row."""
    module = new_module()
    add_up = sum_routine(module)
    with Routine(module, "sums", pointers=2, integers=3) as routine:
        values, sums = routine.pointers
        rows, stride, members = routine.integers
        with routine.loop(rows) as row, routine.loop(members, TILE) as tile:
            count = (members - tile).at_most(TILE)
            routine.call(add_up, values + row * stride + tile, sums + row * SUMS, 1, count, tile)
    return MachineCode(routine)


def moments_by_tile(values: Floats) -> Moments:
    """From values as (record, row, member), rounded just as the lane kernel would sum them."""
    records, rows, members = values.shape
    padded = np.empty((records, rows, members + WIDTH))
    padded[..., :members] = values
    sums = np.zeros((records, rows, SUMS))
    _compiled_sums()(padded, sums, records * rows, members + WIDTH, members)
    return moments_of(sums, members)
