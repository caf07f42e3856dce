"""The compiled reader: a program iterated in machine code, vectorised across members.

The program maps (carried values, gains, normals, uniforms) to new carried values. Members go
through all steps a tile at a time, so that their state stays in the first-level cache. Numbers
and tables are inputs of the code, which depends on the program's shape alone.
"""

import functools
import threading
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._backend.addressing import Span, addressed
from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Routine, new_module
from masterflow._backend.moments import Moments
from masterflow._backend.stages import TILE, Blueprint, Column, stage_routines
from masterflow._backend.streams import STREAM_ROWS, draw_routine
from masterflow._backend.tiles import (
    SUMS,
    add_routine,
    copy_routine,
    count_routine,
    moments_of,
    sum_routine,
)
from masterflow._expression.graph import Instruction, Program
from masterflow._numerics.arrays import Array, Floats, Integers

_COMPILING = threading.Lock()


@attrs.frozen
class Ports:
    """How many inputs of each kind a program has, and how many carried values are recorded."""

    carried: int
    gains: int
    normals: int
    uniforms: int
    recorded: int

    @property
    def draws(self) -> int:
        """Random numbers a step."""
        return self.normals + self.uniforms


class Leg(NamedTuple):
    """Steps to take, one for each row of ``gains``."""

    carried: Floats  # (row, member), with a multiple of `WIDTH` members; changed in place
    randomness: Array  # their streams or, for a fed kernel, their draws
    gains: Floats
    first_step: int
    keep: Integers  # the positions of the steps after which to record


@attrs.frozen
class _Design:
    """All that the machine code depends on."""

    ports: Ports
    step: Blueprint
    changed: tuple[Span, ...]
    readout: Blueprint | None
    is_fed: bool


@functools.lru_cache(maxsize=64)
def compile_design(design: _Design) -> tuple[MachineCode, int]:
    """The code that advances members through steps, and the rows of scratch that it needs."""
    ports, module = design.ports, new_module()
    stages, spill_rows = stage_routines(module, design.step)
    copy, add = copy_routine(module), add_routine(module) if design.changed else None
    draw = None if design.is_fed else draw_routine(module, ports.normals, ports.uniforms)
    read_rows = len(design.readout.outputs) if design.readout else 0
    if design.readout:
        readers, more_rows = stage_routines(module, design.readout)
        spill_rows = max(spill_rows, more_rows)
        add_up, count_cells = sum_routine(module), count_routine(module)
    with Routine(module, "advance", pointers=9, integers=5) as routine:
        carried, randomness, gains, slots, records, counts, constants, tables, scratch = (
            routine.pointers
        )
        members, first_step, steps, tallied, cells = routine.integers
        # The carried values alternate between two buffers, so that all are updated together.
        buffer = len(design.step.outputs) * TILE
        stream = scratch + 2 * buffer
        draws = stream + STREAM_ROWS * TILE
        read = draws + ports.draws * TILE
        spilled = read + read_rows * TILE
        with routine.loop(members, TILE) as tile:
            count = (members - tile < TILE).select(members - tile, TILE)
            for start in (scratch, scratch + buffer)[: 2 if add else 1]:
                routine.call(copy, carried + tile, start, members, TILE, ports.carried, count)
            if draw:
                routine.call(copy, randomness + tile, stream, members, TILE, STREAM_ROWS, count)
            with routine.loop(steps) as n:
                if draw:
                    routine.call(draw, stream, draws, TILE, count, first_step + n)
                else:
                    fed = randomness + n * members * ports.draws + tile
                    routine.call(copy, fed, draws, members, TILE, ports.draws, count)
                old, new = scratch + (n & 1) * buffer, scratch + (n + 1 & 1) * buffer
                inputs = draws, spilled, gains + n * ports.gains, constants, tables, count
                for stage in stages:
                    routine.call(stage, old, new, *inputs)
                for k, (first, stride) in enumerate(design.changed):
                    assert add
                    table, change = first * TILE, new + (ports.carried + 2 * k) * TILE
                    routine.call(add, old + table, new + table, change, stride, count)
                slot = (slots + n).load(INTEGER)
                with routine.when(slot.not_equal(-1) & tallied.equal(0)):
                    record = records + slot * members * ports.recorded + tile
                    routine.call(copy, new, record, TILE, members, ports.recorded, count)
                if design.readout:
                    with routine.when(slot.not_equal(-1) & tallied.not_equal(0)):
                        for stage in readers:
                            routine.call(stage, new, read, *inputs)
                        real = (tallied - tile < TILE).select(tallied - tile, TILE)
                        sums = records + slot * (ports.recorded + read_rows - 1) * SUMS
                        routine.call(add_up, new, sums, ports.recorded, real, tile)
                        sums += ports.recorded * SUMS
                        routine.call(add_up, read + TILE, sums, read_rows - 1, real, tile)
                        with routine.when(cells.not_equal(0)):
                            routine.call(count_cells, read, counts + slot * cells, real)
            last = scratch + (steps & 1) * buffer
            routine.call(copy, last, carried + tile, TILE, members, ports.carried, count)
            if draw:
                routine.call(copy, stream, randomness + tile, TILE, members, STREAM_ROWS, count)
    rows = 2 * len(design.step.outputs) + STREAM_ROWS + ports.draws + read_rows + spill_rows
    return MachineCode(routine), rows


class Kernel:
    """A program without calls, to be compiled. With ``is_fed`` the caller gives the random numbers.

    ``readout`` maps the recorded rows to the number of a cell, then to observables.
    """

    def __init__(
        self,
        program: Program,
        ports: Ports,
        readout: Program | None = None,
        *,
        is_fed: bool = False,
    ) -> None:
        program, changed = addressed(program, ports.carried)
        constants: list[float] = []
        tables: dict[int, tuple[int, Floats]] = {}

        def without_numbers(program: Program) -> tuple[Instruction, ...]:
            instructions = []
            for name, operands, payload in program.instructions:
                if name == "constant":
                    constants.append(payload)
                    payload = len(constants) - 1
                elif name == "lookup":
                    table, column = payload
                    number, _ = tables.setdefault(id(table), (len(tables), table))
                    payload = Column(number, table.shape[1], column, table.nbytes > 2**20)
                instructions.append(Instruction(name, operands, payload))
            return tuple(instructions)

        # With a changed table both buffers start full, so a row that stays need not be copied.
        rows = enumerate(program.outputs)
        outputs = tuple(None if changed and k == row else k for row, k in rows)
        step = Blueprint(ports.carried, ports.gains, without_numbers(program), outputs)
        reader = None
        if readout:
            reader = Blueprint(ports.recorded, 0, without_numbers(readout), readout.outputs)
        self._design = _Design(ports, step, changed, reader, is_fed)
        self._constants, self._tables = np.array(constants, float), [x for _, x in tables.values()]
        self.operations = len(program.instructions) - program.inputs

    @functools.cached_property
    def _code(self) -> tuple[MachineCode, int]:
        with _COMPILING:  # else each thread would compile it
            return compile_design(self._design)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def advance(self, leg: Leg) -> Floats:
        """Take the steps, and return the recorded rows, as (record, row, member)."""
        records = np.empty((len(leg.keep), self._design.ports.recorded, leg.carried.shape[1]))
        self._run(leg, records, np.zeros((0, 0), int), 0)
        return records

    def tally(self, leg: Leg, members: int, cells: int) -> tuple[Moments, Integers]:
        """As `advance`, but return only moments and counts, over the first ``members`` members.

        The moments are those of the recorded rows, then of the observables.
        """
        assert self._design.readout
        assert 0 <= leg.carried.shape[1] - members < WIDTH
        rows = self._design.ports.recorded + len(self._design.readout.outputs) - 1
        sums = _aligned_zeros(len(leg.keep) * rows * SUMS).reshape(len(leg.keep), rows, SUMS)
        counts = np.zeros((len(leg.keep), cells), np.int64)
        self._run(leg, sums, counts, members)
        return moments_of(sums, members), counts

    def _run(self, leg: Leg, records: Floats, counts: Integers, tallied: int) -> None:
        carried, randomness, gains, first_step, keep = leg
        (code, scratch_rows), members, steps = self._code, carried.shape[1], len(gains)
        assert members % WIDTH == 0
        assert randomness.shape[-1] == members
        assert all(array.flags.c_contiguous for array in (carried, randomness, gains))
        slots = np.full(steps, -1, np.int64)
        slots[keep] = np.arange(len(keep))
        addresses = np.array([table.ctypes.data for table in self._tables], np.uint64)
        arrays = carried, randomness, gains, slots, records, counts, self._constants, addresses
        scratch = _aligned_zeros(scratch_rows * TILE)
        code(*arrays, scratch, members, first_step, steps, tallied, counts.shape[1])


def _aligned_zeros(size: int) -> Floats:
    """They start on a cache line."""
    room = np.zeros(size + 8)
    return room[-room.ctypes.data % 64 // 8 :][:size]
