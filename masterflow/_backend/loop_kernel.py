"""The kernel for large rules: one member at a time, with fused loops along its arrays.

A member goes through all steps before the next starts, so that its state stays in the cache. Only
short steps that carry more than the state, as with Markov data, are taken by members in turn.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._backend.jit import (
    INTEGER,
    WIDTH,
    MachineCode,
    Pointer,
    Routine,
    Value,
    new_module,
    reals,
)
from masterflow._backend.kernel import Kernel, Leg, Ports, work_of
from masterflow._backend.lowering import lowered
from masterflow._backend.moments import Moments, moments_by_member
from masterflow._backend.passes import Workspace, compute
from masterflow._backend.streams import STREAM_ROWS, member_routine
from masterflow._cost import ADDITION
from masterflow._expression.graph import Instruction, Program, Shape
from masterflow._numerics.arrays import Floats, Integers

_DRAWN_TOGETHER = 512  # random numbers; enough to fill vectors, and few enough for the cache
_LATENCY = 8  # additions that take as long as one node does, however small
_SHORT_STEP, _ABREAST = 2_000, 16  # additions; members
_Form = tuple[int, tuple[Instruction, ...], tuple[int, ...], tuple[Shape, ...]]  # of a Program


@attrs.frozen
class _Design:
    """All that the machine code depends on."""

    ports: Ports
    step: _Form
    readout: _Form | None
    is_fed: bool
    abreast: int  # members that take each step in turn


def _split(array: Pointer, shapes: list[Shape]) -> list[Pointer]:
    """The addresses of arrays that follow one another."""
    return [array + k for k in itertools.accumulate(map(math.prod, shapes[:-1]), initial=0)][
        : len(shapes)
    ]


def _leading(shapes: list[Shape], scalars: int) -> list[Shape]:
    """The first arrays, which hold so many scalars."""
    return shapes[: [*itertools.accumulate(map(math.prod, shapes), initial=0)].index(scalars)]


def _inputs(array: Pointer, shapes: list[Shape]) -> list[Value]:
    pairs = zip(_split(array, shapes), shapes, strict=True)
    return [x if shape else x.load(reals(1)) for x, shape in pairs]


def _copy(targets: list[Pointer], values: list[Value], shapes: list[Shape]) -> None:
    for target, value, shape in zip(targets, values, shapes, strict=False):
        if isinstance(value, Pointer):
            target.copy_from(value, math.prod(shape))
        else:
            target.store(value)


@functools.lru_cache(maxsize=64)
def _compiled(design: _Design) -> tuple[MachineCode, int]:
    ports, step, module = design.ports, Program(*design.step), new_module()
    given = list(step.shapes[: step.inputs])
    held = _leading(given, ports.carried)
    parts, first_drawn = _leading(held, ports.recorded), len(held) + ports.gains
    normal = _leading(given[first_drawn:], ports.normals)
    uniform = _leading(given[first_drawn + len(normal) :], ports.uniforms)
    together = max(_DRAWN_TOGETHER // max(ports.draws, 1), 1)
    draw = None if design.is_fed else member_routine(module, ports.normals, ports.uniforms)
    with Routine(module, "advance", pointers=9, integers=6) as routine:
        carried, randomness, gains, slots, records, _, *fixed = routine.pointers
        members, first_step, steps, tallied, _, kept = routine.integers
        space, stride = Workspace(routine, *fixed), members + (WIDTH - 1) & -WIDTH
        shapes = [step.shapes[k] for k in step.outputs]
        sizes = [*map(math.prod, shapes), together * ports.normals, together * ports.uniforms]
        arrays = [space.new(size + 3 * WIDTH) for size in sizes]
        room = space.size  # for one member; those abreast of it follow
        space.new(room * (design.abreast - 1))
        words = [space.new(together * (ports.normals // 2 + 1) + 3 * WIDTH) for _ in range(2)]
        scalars: dict[int, Value] = {}  # a lone member's stay in registers

        @contextlib.contextmanager
        def each_member() -> Iterator[tuple[Value, list[Pointer], Pointer, Pointer]]:
            """Its number, the homes of its carried values, and its normals and uniforms."""
            if design.abreast == 1:
                yield leader, arrays[:-2], arrays[-2], arrays[-1]
                return
            with routine.loop((members - leader).at_most(design.abreast)) as k:
                *homes, z, u = (x + k * room for x in arrays)
                yield leader + k, homes, z, u

        def values(homes: list[Pointer]) -> list[Value]:
            own = enumerate(zip(homes, shapes, strict=True))
            return [scalars.get(k) or (x if shape else x.load(reals(1))) for k, (x, shape) in own]

        def record(state: list[Value], row: Value) -> None:
            """The state; or its readout, if that is to be tallied."""
            with routine.when(tallied.equal(0)):
                _copy(_split(records + row * ports.recorded, parts), state, parts)
            if design.readout:
                readout = Program(*design.readout)
                read = [readout.shapes[k] for k in readout.outputs]
                with routine.when(tallied.not_equal(0)):
                    places = _split(records + row * readout.sizes[1], read)
                    for k, value in compute(space, readout, state, places).items():
                        places[k].store(value)

        with routine.loop(members, design.abreast) as leader:
            with each_member() as (member, homes, _, _):
                start = _inputs(carried + member * ports.carried, held)
                _copy(homes, start, held)
            if design.abreast == 1:
                scalars.update((k, x) for k, x in enumerate(start) if not held[k])
            with routine.loop(steps, together, carried=scalars) as first:
                count = (steps - first).at_most(together)
                if draw:
                    with each_member() as (member, _, z, u):
                        place = stride, first_step + first, count
                        routine.call(draw, randomness + member, z, u, *words, *place)
                with (
                    routine.loop(count, carried=scalars) as later,
                    each_member() as (member, homes, z, u),
                ):
                    n, z, u = first + later, z + later * ports.normals, u + later * ports.uniforms
                    if not draw:
                        z = randomness + (member * steps + n) * ports.draws
                        u = z + ports.normals
                    inputs = values(homes)
                    inputs[len(held) : len(held)] = [
                        *_inputs(gains + n * ports.gains, [()] * ports.gains),
                        *_inputs(z, normal),
                        *_inputs(u, uniform),
                    ]
                    for k, value in compute(space, step, inputs, homes).items():
                        if k in scalars:
                            scalars[k] = value
                        else:
                            homes[k].store(value)
                    slot = (slots + n).load(INTEGER)
                    with routine.when(slot.not_equal(-1)):
                        record(values(homes)[: len(parts)], member * kept + slot)
            with each_member() as (member, homes, _, _):
                _copy(_split(carried + member * ports.carried, held), values(homes), held)
    return MachineCode(routine), space.size


class LoopKernel(Kernel):
    """Its programs are on arrays."""

    by_member = True

    def __init__(
        self,
        program: Program,
        ports: Ports,
        readout: Program | None = None,
        *,
        is_fed: bool = False,
    ) -> None:
        super().__init__()
        step = lowered(program, len(program.outputs))
        reader = self._form(lowered(readout, 0)) if readout else None
        self._read = readout.sizes[1] if readout else 0
        work = work_of(step) + _LATENCY * len(step.instructions)
        # A short step of a Markov chain mostly waits for memory. Several members can wait at once.
        waits = ports.carried > ports.recorded and work < _SHORT_STEP
        self._design = _Design(ports, self._form(step), reader, is_fed, _ABREAST if waits else 1)
        self.cost = ADDITION * work + self._misses
        nodes = len(step.instructions) + (len(readout.instructions) if readout else 0)
        self.compile_cost = 0.1 + 1e-3 * nodes

    def _form(self, program: Program) -> _Form:
        return program.inputs, self._without_numbers(program), program.outputs, program.shapes

    def _compile(self) -> tuple[MachineCode, int]:
        return _compiled(self._design)

    def _records(self, leg: Leg, width: int, tallied: int) -> Floats:
        """As (record, row, member)."""
        members = leg.carried.shape[1]
        if self._design.is_fed:
            fed = leg.randomness[..., :members].transpose(2, 0, 1)
            leg = leg._replace(randomness=np.ascontiguousarray(fed))
        else:
            assert leg.randomness.shape == (STREAM_ROWS, members + -members % WIDTH)
        records = np.empty((members, len(leg.keep), width))
        self._run(leg, records, np.zeros((0, 0), int), tallied)
        return records.transpose(1, 2, 0)

    def advance(self, leg: Leg) -> Floats:
        return self._records(leg, self._design.ports.recorded, 0)

    def tally(self, leg: Leg, members: int, cells: int) -> tuple[Moments, Integers]:
        values = self._records(leg, self._read, members)
        counts = np.zeros((len(values), cells), np.int64)
        if cells:
            np.add.at(counts, (np.arange(len(values))[:, None], values[:, 0].astype(int)), 1)
        return moments_by_member(values).entries(slice(1, None)), counts
