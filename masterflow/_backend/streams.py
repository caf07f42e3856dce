"""One random stream for each member of an ensemble.

The generator is Doty-Humphrey's SFC64, bit for bit as in NumPy. Member m starts from block m of
NumPy's Philox, so its numbers depend on the seed and on m, and on nothing else.
"""

import functools
import math
from typing import Any

import numpy as np

from masterflow._backend import vector_maths
from masterflow._backend.jit import WIDTH, WORDS, MachineCode, Pointer, Routine, Value, new_module
from masterflow._numerics.arrays import Array, Floats

STREAM_ROWS = 5  # the generator's four words, then the unused half of a pair of normals


def seed_streams(seed: int, first: int, count: int) -> Array:
    """The streams of members ``first`` to ``first + count - 1``, one a column."""
    streams = np.zeros((STREAM_ROWS, count), np.uint64)
    philox = np.random.Philox(seed)
    philox.advance(first)
    streams[:3] = philox.random_raw((count, 4)).T[:3]
    streams[3] = 1
    return streams


def next_words(stream: Pointer, stride: Value, count: int) -> list[Value]:
    """Advance SFC64, whose words lie ``stride`` apart, and return its next outputs."""
    a, b, c, counter = ((stream + stride * row).load(WORDS) for row in range(4))
    words = []
    for _ in range(count):
        word = a + b + counter
        a, b, c, counter = b ^ b >> 11, c + (c << 3), (c << 24 | c >> 40) + word, counter + 1
        words.append(word)
    for row, value in enumerate((a, b, c, counter)):
        (stream + stride * row).store(value)
    return words


def _unit(word: Value) -> Value:
    """The top 52 bits as a number in the open interval (0, 1)."""
    return (word >> 12 | 0x3FF << 52).as_real() - (1 - 2.0**-53)


def _normal_pair(module: Any) -> Routine:
    """Box and Muller's transform, in three short loops, which pipeline better than a long one."""
    with Routine(module, "normal_pair", pointers=3, integers=2) as routine:
        (stream, first, second), (stride, members) = routine.pointers, routine.integers
        with routine.loop(members, WIDTH) as m:
            radial, angular = next_words(stream + m, stride, 2)
            (first + m).store(_unit(radial))
            (second + m).store(angular)
        with routine.loop(members, WIDTH) as m:
            (first + m).store(-2.0 * vector_maths.log_of_normal((first + m).load()))
        with routine.loop(members, WIDTH) as m:
            # The angle covers a quarter turn, and two spare bits choose which quarter.
            word = (second + m).load(WORDS)
            radius = ((first + m).load().intrinsic("sqrt").as_bits() ^ word << 63).as_real()
            sine, cosine = vector_maths.sin_and_cos_near_zero((_unit(word) - 0.5) * (math.pi / 2))
            swap = word.has_bit(1)
            (first + m).store(radius * swap.select(sine, cosine))
            (second + m).store(radius * swap.select(cosine, sine))
    return routine


def draw_routine(module: Any, normals: int, uniforms: int) -> Routine:
    """``draw(stream, out, stride, members, step)`` fills a step's rows: normals, then uniforms."""
    pair = _normal_pair(module) if normals else None
    with Routine(module, "draw", pointers=2, integers=3) as routine:
        (stream, out), (stride, members, step) = routine.pointers, routine.integers
        if pair:
            with routine.loop(normals - 1, 2) as row:
                first = out + row * stride
                routine.call(pair, stream, first, first + stride, stride, members)
        if pair and normals % 2:  # one pair serves two steps
            last, spare = out + stride * (normals - 1), stream + stride * 4
            with routine.when((step & 1).equal(0)):
                routine.call(pair, stream, last, spare, stride, members)
            with routine.when((step & 1).equal(1)), routine.loop(members, WIDTH) as m:
                (last + m).store((spare + m).load())
        with routine.loop(uniforms) as row, routine.loop(members, WIDTH) as m:
            (word,) = next_words(stream + m, stride, 1)
            (out + (row + normals) * stride + m).store(_unit(word))
    return routine


@functools.lru_cache(maxsize=32)
def _compiled_fill(normals: int, uniforms: int) -> MachineCode:
    module = new_module()
    draw_step = draw_routine(module, normals, uniforms)
    with Routine(module, "fill", pointers=2, integers=3) as routine:
        (stream, out), (members, first_step, steps) = routine.pointers, routine.integers
        with routine.loop(steps) as n:
            rows = out + n * members * (normals + uniforms)
            routine.call(draw_step, stream, rows, members, members, first_step + n)
    return MachineCode(routine)


def draw(streams: Array, normals: int, uniforms: int, steps: range) -> Floats:
    """Advance the streams, and return what a kernel would draw, as (step, row, member).

    The number of streams is a multiple of `WIDTH`.
    """
    members = streams.shape[1]
    assert members % WIDTH == 0
    assert streams.flags.c_contiguous
    out = np.empty((len(steps), normals + uniforms, members))
    if out.size:
        _compiled_fill(normals, uniforms)(streams, out, members, steps.start, len(steps))
    return out
