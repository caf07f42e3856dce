"""The kernel for large rules: one member at a time, with fused loops along its arrays.

A member goes through all steps before the next starts, so that its state stays in the cache. The
generated code is::

    for each member:
        copy its carried values to their homes in the scratch
        for each run of steps:
            draw the random numbers of the whole run
            for each step:
                compute the step
                if the step is kept: record the state, or its readout
        copy the carried values back

A short step on Markov data mostly waits for memory. There a group of members take each step in
turn, so that they wait together.

In this code an array is its address, and a scalar is a vector of one lane.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Pointer, Routine, Value, new_module
from masterflow._backend.kernel import (
    NOT_KEPT,
    Design,
    Kernel,
    KernelCall,
    Ports,
    counts_of,
    work_of,
)
from masterflow._backend.lowering import lowered
from masterflow._backend.moments import Moments, moments_by_member
from masterflow._backend.passes import Workspace, compute, value_at
from masterflow._backend.streams import OVERRUN, STREAM_ROWS, member_routine, padded
from masterflow._expression.graph import Program, Shape
from masterflow._numerics.arrays import Floats, Integers

# These were found by trial.
_DRAWN_TOGETHER = 512  # random numbers; enough to fill vectors, and few enough for the cache
_SHORT_STEP = 2_000  # additions, below which a step on Markov data is taken in turn
_GROUP = 16  # members that take such a step in turn

# These are rough figures for an ordinary core.
_NODE_WORK = 8  # additions that take as long as one node does, however small
_COMPILE_START = 0.1  # seconds
_COMPILE_NODE = 1e-3  # seconds


def _work(step: Program) -> float:
    """In additions."""
    return work_of(step) + _NODE_WORK * len(step.instructions)


def _starts(shapes: list[Shape]) -> list[int]:
    """Where each of some consecutive arrays starts, and then where the last ends."""
    return list(itertools.accumulate(map(math.prod, shapes), initial=0))


def _leading(shapes: list[Shape], scalars: int) -> list[Shape]:
    """The first arrays, which hold so many scalars."""
    return shapes[: _starts(shapes).index(scalars)]


def _addresses(first: Pointer, shapes: list[Shape]) -> list[Pointer]:
    """Of consecutive arrays."""
    return [first + k for k in _starts(shapes)[:-1]]


def _values(first: Pointer, shapes: list[Shape]) -> list[Value]:
    """Of consecutive arrays."""
    return list(map(value_at, _addresses(first, shapes), shapes))


def _copy(targets: list[Pointer], values: list[Value], shapes: list[Shape]) -> None:
    """As many values as there are shapes."""
    for target, value, shape in zip(targets, values, shapes, strict=False):
        if isinstance(value, Pointer):
            target.copy_from(value, math.prod(shape))
        else:
            target.store(value)


@functools.lru_cache(maxsize=64)
def _compiled(design: Design) -> tuple[MachineCode, int]:
    ports, step, readout, is_fed = design
    # The shapes of each kind of input. The step may carry blanks too, which `lowered` has added.
    inputs = list(step.shapes[: step.inputs])
    held = _leading(inputs, ports.carried)
    recorded = _leading(held, ports.recorded)
    drawn = inputs[len(held) + ports.gains :]
    normals = _leading(drawn, ports.normals)
    uniforms = _leading(drawn[len(normals) :], ports.uniforms)
    outputs = [step.shapes[k] for k in step.outputs]

    has_memory = ports.carried > ports.recorded
    group = _GROUP if has_memory and _work(step) < _SHORT_STEP else 1
    run = max(_DRAWN_TOGETHER // max(ports.draws, 1), 1)  # steps
    module = new_module()
    draw = None if is_fed else member_routine(module, ports.normals, ports.uniforms)

    with Routine(module, "advance", pointers=9, integers=6) as routine:
        carried, randomness, gains, slots, records, _, *workspace = routine.pointers
        members, first_step, steps, tallied, _, kept = routine.integers
        stream_stride = (members + (WIDTH - 1)) & -WIDTH
        space = Workspace(routine, *workspace)
        sizes = [*map(math.prod, outputs), run * ports.normals, run * ports.uniforms]
        arrays = [space.new(size + OVERRUN) for size in sizes]
        room = space.size  # for one member; the rest of its group follow
        space.new(room * (group - 1))
        words = [space.new(run * (ports.normals // 2 + 1) + OVERRUN) for _ in range(2)]
        registers: dict[int, Value] = {}  # a lone member's scalars, which need no home

        @contextlib.contextmanager
        def each_member() -> Iterator[tuple[Value, list[Pointer]]]:
            """Its number; and the homes of its carried values, of its normals and its uniforms."""
            if group == 1:
                yield leader, arrays
            else:
                with routine.loop((members - leader).at_most(group)) as k:
                    own = [x + k * room for x in arrays]
                    yield leader + k, own

        def current(homes: list[Pointer]) -> list[Value]:
            """A member's carried values."""
            return [registers.get(k, x) for k, x in enumerate(map(value_at, homes, outputs))]

        def take_step(n: Value, homes: list[Pointer], z: Pointer, u: Pointer) -> None:
            given = current(homes)
            given[len(held) : len(held)] = [  # blanks stay at the end
                *_values(gains + n * ports.gains, [()] * ports.gains),
                *_values(z, normals),
                *_values(u, uniforms),
            ]
            for k, scalar in compute(space, step, given, homes).items():
                if k in registers:
                    registers[k] = scalar
                else:
                    homes[k].store(scalar)

        def record(state: list[Value], row: Value) -> None:
            with routine.when(tallied.equal(0)):
                _copy(_addresses(records + row * ports.recorded, recorded), state, recorded)
            if readout:
                with routine.when(tallied.not_equal(0)):
                    shapes = [readout.shapes[k] for k in readout.outputs]
                    places = _addresses(records + row * readout.sizes[1], shapes)
                    for k, scalar in compute(space, readout, state, places).items():
                        places[k].store(scalar)

        with routine.loop(members, group) as leader:
            with each_member() as (member, homes):
                start = _values(carried + member * ports.carried, held)
                _copy(homes, start, held)
            if group == 1:
                registers.update((k, x) for k, x in enumerate(start) if not held[k])

            with routine.loop(steps, run, carried=registers) as first:
                count = (steps - first).at_most(run)
                if draw:
                    with each_member() as (member, (*_, z, u)):
                        integers = stream_stride, first_step + first, count
                        routine.call(draw, randomness + member, z, u, *words, *integers)
                with (
                    routine.loop(count, carried=registers) as later,
                    each_member() as (member, (*homes, z, u)),
                ):
                    n = first + later
                    if draw:
                        z += later * ports.normals
                        u += later * ports.uniforms
                    else:
                        z = randomness + (member * steps + n) * ports.draws
                        u = z + ports.normals
                    take_step(n, homes, z, u)
                    slot = (slots + n).load(INTEGER)
                    with routine.when(slot.not_equal(NOT_KEPT)):
                        record(current(homes)[: len(recorded)], member * kept + slot)

            with each_member() as (member, homes):
                _copy(_addresses(carried + member * ports.carried, held), current(homes), held)
    return MachineCode(routine), space.size


class LoopKernel(Kernel):
    """Its programs are on arrays."""

    by_member = True

    def __init__(
        self, step: Program, ports: Ports, readout: Program | None = None, *, is_fed: bool = False
    ) -> None:
        step = lowered(step, carried=len(step.outputs))
        super().__init__(step, ports, readout and lowered(readout, carried=0), is_fed, _work(step))
        nodes = sum(len(x.instructions) for x in (step, readout) if x)
        self.compile_cost = _COMPILE_START + _COMPILE_NODE * nodes

    def _compile(self) -> tuple[MachineCode, int]:
        return _compiled(self._design)

    def _records(self, call: KernelCall, rows: int, tallied: int) -> Floats:
        members = call.carried.shape[1]
        if self._design.is_fed:
            by_member = call.randomness[..., :members].transpose(2, 0, 1)
            call = call._replace(randomness=np.ascontiguousarray(by_member))
        else:
            assert call.randomness.shape == (STREAM_ROWS, padded(members))
        records = np.empty((members, len(call.keep), rows))
        self._run(call, records, np.zeros((0, 0), int), tallied)
        return records.transpose(1, 2, 0)

    def tally(self, call: KernelCall, members: int, cells: int) -> tuple[Moments, Integers]:
        values = self.read(call)
        return moments_by_member(values).entries(slice(1, None)), counts_of(values, cells)
