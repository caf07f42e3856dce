"""The kernel for small rules: a scalar program, with one member in each lane of a vector.

Members go through all steps a *tile* at a time, so that their state stays in the first-level
cache. The generated code is::

    for each tile of members:
        copy its carried values and its streams into the scratch
        for each step:
            draw the random numbers, or copy those that were fed
            run the stages of the step
            if the step is kept: record the state, or record or tally the readout
        copy the carried values and the streams back

Each row of the scratch holds one scalar for all members of the tile.
"""

import functools

import attrs
import numpy as np

from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Routine, aligned_zeros, new_module
from masterflow._backend.kernel import NOT_KEPT, READ, Design, Kernel, KernelCall, Ports, work_of
from masterflow._backend.moments import Moments
from masterflow._backend.stages import TILE, stage_routines
from masterflow._backend.streams import STREAM_ROWS, draw_routine
from masterflow._backend.tiles import SUMS, copy_routine, count_routine, moments_of, sum_routine
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats, Integers

# These are rough figures for an ordinary core.
_STEP_WORK = 5  # additions that take as long as a step does, however short its program
_COMPILE_START = 0.06  # seconds
_COMPILE_INSTRUCTION = 3e-4  # seconds


@functools.lru_cache(maxsize=64)
def _compiled(design: Design) -> tuple[MachineCode, int]:
    ports, step, readout, is_fed = design
    module = new_module()
    stages, spill_rows = stage_routines(module, step, ports)
    copy = copy_routine(module)
    draw = None if is_fed else draw_routine(module, ports.normals, ports.uniforms)
    read_rows = 0
    if readout:
        # If the readout starts with the state, those rows are summed where they lie.
        cell, *quantities = readout.outputs
        starts_with_state = quantities[: ports.recorded] == list(range(ports.recorded))
        state_rows = ports.recorded if starts_with_state else 0
        readout = attrs.evolve(readout, outputs=(cell, *quantities[state_rows:]))
        read_rows = len(readout.outputs)
        readers, more_rows = stage_routines(module, readout, ports)
        spill_rows = max(spill_rows, more_rows)
        add_up = sum_routine(module)
        count_cells = count_routine(module)

    with Routine(module, "advance", pointers=9, integers=6) as routine:
        carried, randomness, gains, slots, records, counts, numbers, tables, scratch = (
            routine.pointers
        )
        members, first_step, steps, tallied, cells, _ = routine.integers
        # The carried values alternate between two buffers, so that all are updated together.
        buffer = len(step.outputs) * TILE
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
                old = scratch + (n & 1) * buffer
                new = scratch + ((n + 1) & 1) * buffer
                inputs = draws, spilled, gains + n * ports.gains, numbers, tables, count
                for stage in stages:
                    routine.call(stage, old, new, *inputs)

                slot = (slots + n).load(INTEGER)
                is_kept = slot.not_equal(NOT_KEPT)
                with routine.when(is_kept & tallied.equal(0)):
                    record = records + slot * members * ports.recorded + tile
                    routine.call(copy, new, record, TILE, members, ports.recorded, count)
                if readout:
                    with routine.when(is_kept & tallied.not_equal(0)):
                        for stage in readers:
                            routine.call(stage, new, read, *inputs)
                    with routine.when(is_kept & tallied.equal(READ)):
                        record = records + slot * members * (1 + len(quantities)) + tile
                        for source, rows in (
                            (read, 1),
                            (new, state_rows),
                            (read + TILE, read_rows - 1),
                        ):
                            routine.call(copy, source, record, TILE, members, rows, count)
                            record += members * rows
                    with routine.when(is_kept & tallied.not_equal(0) & tallied.not_equal(READ)):
                        unpadded = (tallied - tile).at_most(TILE)
                        sums = records + slot * len(quantities) * SUMS
                        routine.call(add_up, new, sums, state_rows, unpadded, tile)
                        sums += state_rows * SUMS
                        routine.call(add_up, read + TILE, sums, read_rows - 1, unpadded, tile)
                        with routine.when(cells.not_equal(0)):
                            routine.call(count_cells, read, counts + slot * cells, unpadded)

            last = scratch + (steps & 1) * buffer
            routine.call(copy, last, carried + tile, TILE, members, ports.carried, count)
            if draw:
                routine.call(copy, stream, randomness + tile, TILE, members, STREAM_ROWS, count)
    rows = 2 * len(step.outputs) + STREAM_ROWS + ports.draws + read_rows + spill_rows
    return MachineCode(routine), rows * TILE


class LaneKernel(Kernel):
    """Its programs are in scalars, and its members are padded to fill whole vectors."""

    by_member = False

    def __init__(
        self, step: Program, ports: Ports, readout: Program | None = None, *, is_fed: bool = False
    ) -> None:
        super().__init__(step, ports, readout, is_fed, work_of(step) + _STEP_WORK)
        instructions = sum(len(x.instructions) for x in (step, readout) if x)
        self.compile_cost = _COMPILE_START + _COMPILE_INSTRUCTION * instructions

    def _compile(self) -> tuple[MachineCode, int]:
        return _compiled(self._design)

    def _records(self, call: KernelCall, rows: int, tallied: int) -> Floats:
        lanes = call.carried.shape[1]
        assert lanes == call.randomness.shape[-1]
        assert lanes % WIDTH == 0
        records = np.empty((len(call.keep), rows, lanes))
        self._run(call, records, np.zeros((0, 0), int), tallied)
        return records

    def tally(self, call: KernelCall, members: int, cells: int) -> tuple[Moments, Integers]:
        assert self._design.readout
        assert 0 <= call.carried.shape[1] - members < WIDTH
        kept = len(call.keep)
        rows = len(self._design.readout.outputs) - 1
        sums = aligned_zeros(kept * rows * SUMS).reshape(kept, rows, SUMS)
        counts = np.zeros((kept, cells), np.int64)
        self._run(call, sums, counts, members)
        return moments_of(sums, members), counts
