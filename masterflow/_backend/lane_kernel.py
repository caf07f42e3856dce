"""The kernel for small rules: a scalar program, vectorised across members.

Members go through all steps a tile at a time, so that their state stays in the first-level cache.
"""

import functools

import attrs
import numpy as np

from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Routine, aligned_zeros, new_module
from masterflow._backend.kernel import Kernel, Leg, Ports, work_of
from masterflow._backend.moments import Moments
from masterflow._backend.stages import TILE, Blueprint, Column, stage_routines
from masterflow._backend.streams import STREAM_ROWS, draw_routine
from masterflow._backend.tiles import SUMS, copy_routine, count_routine, moments_of, sum_routine
from masterflow._cost import ADDITION
from masterflow._expression.graph import Instruction, Program
from masterflow._numerics.arrays import Floats, Integers


@attrs.frozen
class _Design:
    """All that the machine code depends on."""

    ports: Ports
    step: Blueprint
    readout: Blueprint | None
    direct: int  # carried rows that are tallied before those of the readout
    is_fed: bool


@functools.lru_cache(maxsize=64)
def _compiled(design: _Design) -> tuple[MachineCode, int]:
    ports, module = design.ports, new_module()
    stages, spill_rows = stage_routines(module, design.step)
    copy = copy_routine(module)
    draw = None if design.is_fed else draw_routine(module, ports.normals, ports.uniforms)
    read_rows = len(design.readout.outputs) if design.readout else 0
    if design.readout:
        readers, more_rows = stage_routines(module, design.readout)
        spill_rows = max(spill_rows, more_rows)
        add_up, count_cells = sum_routine(module), count_routine(module)
    with Routine(module, "advance", pointers=9, integers=6) as routine:
        carried, randomness, gains, slots, records, counts, constants, tables, scratch = (
            routine.pointers
        )
        members, first_step, steps, tallied, cells, _ = routine.integers
        # The carried values alternate between two buffers, so that all are updated together.
        buffer = len(design.step.outputs) * TILE
        stream = scratch + 2 * buffer
        draws = stream + STREAM_ROWS * TILE
        read = draws + ports.draws * TILE
        spilled = read + read_rows * TILE
        with routine.loop(members, TILE) as tile:
            count = (members - tile).at_most(TILE)
            routine.call(copy, carried + tile, scratch, members, TILE, ports.carried, count)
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
                slot = (slots + n).load(INTEGER)
                with routine.when(slot.not_equal(-1) & tallied.equal(0)):
                    record = records + slot * members * ports.recorded + tile
                    routine.call(copy, new, record, TILE, members, ports.recorded, count)
                if design.readout:
                    with routine.when(slot.not_equal(-1) & tallied.not_equal(0)):
                        for stage in readers:
                            routine.call(stage, new, read, *inputs)
                        real = (tallied - tile).at_most(TILE)
                        sums = records + slot * (design.direct + read_rows - 1) * SUMS
                        routine.call(add_up, new, sums, design.direct, real, tile)
                        sums += design.direct * SUMS
                        routine.call(add_up, read + TILE, sums, read_rows - 1, real, tile)
                        with routine.when(cells.not_equal(0)):
                            routine.call(count_cells, read, counts + slot * cells, real)
            last = scratch + (steps & 1) * buffer
            routine.call(copy, last, carried + tile, TILE, members, ports.carried, count)
            if draw:
                routine.call(copy, stream, randomness + tile, TILE, members, STREAM_ROWS, count)
    rows = 2 * len(design.step.outputs) + STREAM_ROWS + ports.draws + read_rows + spill_rows
    return MachineCode(routine), rows * TILE


class LaneKernel(Kernel):
    """Its programs are in scalars, and its members come in whole vectors."""

    by_member = False

    def __init__(
        self,
        program: Program,
        ports: Ports,
        readout: Program | None = None,
        *,
        is_fed: bool = False,
    ) -> None:
        super().__init__()
        step = self._blueprint(program, ports.carried, ports.gains, program.outputs)
        reader, direct = None, 0
        if readout:  # the state need not be copied to be summed
            slot, *values = readout.outputs
            direct = ports.recorded * (values[: ports.recorded] == list(range(ports.recorded)))
            reader = self._blueprint(readout, ports.recorded, 0, (slot, *values[direct:]))
        self._design = _Design(ports, step, reader, direct, is_fed)
        self.cost = ADDITION * (work_of(program) + 5) + self._misses
        scalars = len(program.instructions) + (len(readout.instructions) if readout else 0)
        self.compile_cost = 0.06 + 3e-4 * scalars

    def _blueprint(
        self, program: Program, carried: int, gains: int, outputs: tuple[int, ...]
    ) -> Blueprint:
        instructions = list(self._without_numbers(program))
        for k, (name, operands, payload) in program.body():
            if name == "lookup":
                table, column = payload
                place = Column(self._table(table), table.shape[1], column, table.nbytes > 2**20)
                instructions[k] = Instruction(name, operands, place)
        return Blueprint(carried, gains, tuple(instructions), outputs)

    def _compile(self) -> tuple[MachineCode, int]:
        return _compiled(self._design)

    def advance(self, leg: Leg) -> Floats:
        assert leg.carried.shape[1] == leg.randomness.shape[-1]
        assert leg.carried.shape[1] % WIDTH == 0
        records = np.empty((len(leg.keep), self._design.ports.recorded, leg.carried.shape[1]))
        self._run(leg, records, np.zeros((0, 0), int), 0)
        return records

    def tally(self, leg: Leg, members: int, cells: int) -> tuple[Moments, Integers]:
        assert 0 <= leg.carried.shape[1] - members < WIDTH
        rows = self._design.direct + len(self._design.readout.outputs) - 1
        sums = aligned_zeros(len(leg.keep) * rows * SUMS).reshape(len(leg.keep), rows, SUMS)
        counts = np.zeros((len(leg.keep), cells), np.int64)
        self._run(leg, sums, counts, members)
        return moments_of(sums, members), counts
