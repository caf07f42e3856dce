"""One random stream for each member of an ensemble.

The generator is Doty-Humphrey's SFC64, bit for bit as in NumPy. Member m starts from block m of
NumPy's Philox (Salmon et al., 2011), so its numbers depend on the seed and on m, and nothing else.

A word of 64 bits gives one uniform number. Two words give a pair of normal numbers, by the
transform of Box and Muller (1958):

    sqrt(-2 log u) * (cos(2 pi v), sin(2 pi v))

A step draws its normals first, then its uniforms. If it needs an odd number of normals, each
even step leaves a spare one for the next. `draw_routine` draws one step for many members, and
`member_routine` many steps for one member. They give the same numbers.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from masterflow._backend import vector_maths
from masterflow._backend.jit import (
    INTEGER,
    REAL,
    WIDTH,
    WORDS,
    MachineCode,
    Pointer,
    Routine,
    Value,
    new_module,
)
from masterflow._numerics.arrays import Array, Floats

_STATE_WORDS = 4  # of SFC64
STREAM_ROWS = _STATE_WORDS + 1  # the last is the spare normal
OVERRUN = 3 * WIDTH  # numbers that `member_routine` may write past the end of an array
_LAG = 3 * WIDTH  # pairs; a vector cannot be loaded at once from words that were just stored
_INTERLEAVED = [lane + side * WIDTH for lane in range(WIDTH) for side in (0, 1)]  # of two vectors


def padded(members: int) -> int:
    """The number of streams for so many members: the next that fills whole vectors."""
    return members + -members % WIDTH


def seed_streams(seed: int, first: int, count: int) -> Array:
    """The streams of members ``first`` to ``first + count - 1``, one a column."""
    streams = np.zeros((STREAM_ROWS, count), np.uint64)
    philox = np.random.Philox(seed)
    philox.advance(first)
    streams[:3] = philox.random_raw((count, 4)).T[:3]
    streams[3] = 1  # the counter
    return streams


def _next_word(state: dict[int, Value]) -> Value:
    """Advance SFC64."""
    a, b, c, counter = state.values()
    word = a + b + counter
    state[0] = b ^ (b >> 11)
    state[1] = c + (c << 3)
    state[2] = ((c << 24) | (c >> 40)) + word
    state[3] = counter + 1
    return word


@contextlib.contextmanager
def _generator(stream: Pointer, stride: Value | int, kind: Any) -> Iterator[dict[int, Value]]:
    """Its four words, which lie ``stride`` apart, and are put back afterwards."""
    state = {row: (stream + stride * row).load(kind) for row in range(_STATE_WORDS)}
    yield state
    for row, value in state.items():
        (stream + stride * row).store(value)


def _unit(word: Value) -> Value:
    """The top 52 bits as a number in the open interval (0, 1)."""
    from_one_to_two = ((word >> 12) | (0x3FF << 52)).as_real()
    return from_one_to_two - (1 - 2.0**-53)


def _squared_radius(word: Value) -> Value:
    """The first half of Box and Muller's transform."""
    return -2.0 * vector_maths.log_of_normal(_unit(word))


def _normal_pair(squared_radius: Value, word: Value) -> tuple[Value, Value]:
    """The second half. The angle covers a quarter turn, and the two lowest bits choose which."""
    radius = (squared_radius.intrinsic("sqrt").as_bits() ^ (word << 63)).as_real()
    sine, cosine = vector_maths.sin_and_cos_near_zero((_unit(word) - 0.5) * (math.pi / 2))
    swap = word.has_bit(1)
    return radius * swap.select(sine, cosine), radius * swap.select(cosine, sine)


def _pair_routine(module: Any) -> Routine:
    """``pair(stream, first, second, stride, members)`` fills two rows with normals."""
    with Routine(module, "normal_pair", pointers=3, integers=2) as routine:
        stream, first, second = routine.pointers
        stride, members = routine.integers
        with routine.loop(members, WIDTH) as m, _generator(stream + m, stride, WORDS) as state:
            (first + m).store(_next_word(state))
            (second + m).store(_next_word(state))
        with routine.loop(members, WIDTH) as m:  # short loops pipeline better than a long one
            (first + m).store(_squared_radius((first + m).load(WORDS)))
        with routine.loop(members, WIDTH) as m:
            one, other = _normal_pair((first + m).load(), (second + m).load(WORDS))
            (first + m).store(one)
            (second + m).store(other)
    return routine


def draw_routine(module: Any, normals: int, uniforms: int) -> Routine:
    """``draw(stream, out, stride, members, step)`` fills a step's rows: normals, then uniforms."""
    pair = _pair_routine(module) if normals else None
    with Routine(module, "draw", pointers=2, integers=3) as routine:
        stream, out = routine.pointers
        stride, members, step = routine.integers
        spare = stream + stride * _STATE_WORDS
        waiting = step & (normals % 2)  # 1 if the last step has left a spare normal
        if pair:
            with routine.loop(normals - 1, 2, start=waiting) as row:
                first = out + row * stride
                routine.call(pair, stream, first, first + stride, stride, members)
        if pair and normals % 2:
            with routine.when(waiting.equal(0)):
                routine.call(pair, stream, out + stride * (normals - 1), spare, stride, members)
            with routine.when(waiting.equal(1)), routine.loop(members, WIDTH) as m:
                (out + m).store((spare + m).load())
        with (
            routine.loop(uniforms) as row,
            routine.loop(members, WIDTH) as m,
            _generator(stream + m, stride, WORDS) as state,
        ):
            (out + (row + normals) * stride + m).store(_unit(_next_word(state)))
    return routine


def member_routine(module: Any, normals: int, uniforms: int) -> Routine:
    """``draw(stream, z, u, radial, angular, stride, step, steps)`` draws for one member.

    The normals of all steps go to z, and the uniforms to u. The next two arrays are scratch, for
    the words of each pair. All four need room for an `OVERRUN`.
    """
    with Routine(module, "draw", pointers=5, integers=3) as routine:
        stream, z, u, radial, angular = routine.pointers
        stride, step, steps = routine.integers
        spare = stream + stride * _STATE_WORDS
        waiting = step & (normals % 2)

        def pairs_before(n: Value) -> Value:
            return (n * normals + 1 - waiting) >> 1

        def fill(start: Value | int, stop: Value | int, *arrays: Pointer) -> None:
            """Deal the next words out to the arrays."""
            with routine.loop(stop, start=start, carried=state) as k:
                for array in arrays:
                    (array + k).store(_next_word(state))

        pairs = pairs_before(steps)
        z.store(spare.load(REAL))
        with _generator(stream, stride, INTEGER) as state:
            if normals and uniforms:  # their words alternate in the stream
                with routine.loop(steps, carried=state) as n:
                    fill(pairs_before(n), pairs_before(n + 1), radial, angular)
                    fill(n * uniforms, (n + 1) * uniforms, u)
            else:
                fill(0, steps * uniforms, u)
            # Words come one by one from the integer units, while the vector units transform
            # earlier ones. So three stages share one loop, each some way behind the last.
            if normals:
                with routine.loop(pairs + 2 * _LAG, WIDTH, carried=state) as m:
                    if not uniforms:
                        fill(m, (m + WIDTH).at_most(pairs), radial, angular)
                    k = m - _LAG
                    with routine.when(k < pairs):  # unsigned, so also k >= 0
                        (radial + k).store(_squared_radius((radial + k).load(WORDS)))
                    k = m - 2 * _LAG
                    with routine.when(k < pairs):
                        one, other = _normal_pair((radial + k).load(), (angular + k).load(WORDS))
                        (z + waiting + 2 * k).store(one.shuffled(_INTERLEAVED, other))
        with routine.loop(steps * uniforms, WIDTH) as k:
            (u + k).store(_unit((u + k).load(WORDS)))
        if normals:
            with routine.when(((step + steps) & (normals % 2)).equal(1)):
                spare.store((z + steps * normals).load(REAL))
    return routine


@functools.lru_cache(maxsize=32)
def _compiled_fill(normals: int, uniforms: int) -> MachineCode:
    """``fill(stream, out, members, first_step, steps)``."""
    module = new_module()
    draw_step = draw_routine(module, normals, uniforms)
    with Routine(module, "fill", pointers=2, integers=3) as routine:
        stream, out = routine.pointers
        members, first_step, steps = routine.integers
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
