"""The compiled reader: a program iterated in machine code, vectorised across members.

The program maps (carried values, gains, normals, uniforms) to new carried values. Members go
through all steps a tile at a time, so that their state stays in the first-level cache. Numbers
and tables are inputs of the code, which depends on the program's shape alone.
"""

import functools
from typing import Any

import attrs
import numpy as np

from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.jit import (
    INTEGER,
    WIDTH,
    MachineCode,
    Pointer,
    Routine,
    Value,
    gather,
    new_module,
)
from masterflow._numerics.streams import STREAM_ROWS, draw_routine

TILE = 128  # members that advance together
_STAGE_COST = 96  # short loops compile in linear time, and overlap better in the processor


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


@attrs.frozen
class _Blueprint:
    """All that the machine code depends on. Payloads are positions in the arrays of numbers."""

    ports: Ports
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    is_fed: bool


def _stages(blueprint: _Blueprint) -> list[list[int]]:
    """Cut the computing instructions into runs of similar cost."""
    stages: list[list[int]] = [[]]
    cost = 0
    for position, (name, operands, _) in enumerate(blueprint.instructions):
        if operands:
            is_long = name != "lookup" and OPERATIONS[name].form is Form.SMOOTH
            own_cost = _STAGE_COST if is_long else max(len(operands) - 1, 1)
            if cost + own_cost > _STAGE_COST and stages[-1]:
                stages.append([])
                cost = 0
            stages[-1].append(position)
            cost += own_cost
    return stages


def _stage_routine(
    module: Any, blueprint: _Blueprint, stage: list[int], spills: dict[int, int], stores: list[int]
) -> Routine:
    """Compute a stage for one tile, and write the outputs whose numbers are in ``stores``."""
    ports = blueprint.ports
    with Routine(module, module.get_unique_name("stage"), pointers=7, integers=1) as routine:
        old, new, draws, spilled, gains, constants, tables = routine.pointers
        with routine.loop(routine.integers[0], WIDTH) as m:
            values: dict[int, Value] = {}
            rows: dict[tuple[int, int], list[Pointer]] = {}

            def fetch(k: int) -> Value:
                if k in values:
                    return values[k]
                if k in spills:
                    return (spilled + m + spills[k] * TILE).load()
                if blueprint.instructions[k].name == "constant":
                    return (constants + int(blueprint.instructions[k].payload)).broadcast()
                if k < ports.carried:
                    return (old + m + k * TILE).load()
                if k < ports.carried + ports.gains:
                    return (gains + (k - ports.carried)).broadcast()
                return (draws + m + (k - ports.carried - ports.gains) * TILE).load()

            rows_of: dict[int, list[int]] = {}
            for row in stores:
                rows_of.setdefault(blueprint.outputs[row], []).append(row)
            for k in stage:
                name, operands, payload = blueprint.instructions[k]
                if name == "lookup":
                    table, width, column = payload
                    if (key := (table, operands[0])) not in rows:
                        rows[key] = (tables + table).follow().rows(fetch(operands[0]), width)
                    values[k] = gather([row + column for row in rows[key]])
                else:
                    values[k] = OPERATIONS[name].lanes(*map(fetch, operands))
                if k in spills:
                    (spilled + m + spills[k] * TILE).store(values[k])
                for row in rows_of.pop(k, []):
                    (new + m + row * TILE).store(values[k])
            for k, copies in rows_of.items():
                for row in copies:
                    (new + m + row * TILE).store(fetch(k))
    return routine


def _step_routines(module: Any, blueprint: _Blueprint) -> tuple[list[Routine], int]:
    """The stages of one step, and the number of rows through which they pass values on."""
    stages = _stages(blueprint)
    stage_of = {k: number for number, stage in enumerate(stages) for k in stage}
    crossing = {
        operand
        for k, number in stage_of.items()
        for operand in blueprint.instructions[k].operands
        if stage_of.get(operand, number) != number
    }
    spills = {k: row for row, k in enumerate(sorted(crossing))}
    stores: list[list[int]] = [[] for _ in stages]
    for row, k in enumerate(blueprint.outputs):
        stores[stage_of.get(k, 0)].append(row)
    routines = [
        _stage_routine(module, blueprint, stage, spills, rows)
        for stage, rows in zip(stages, stores, strict=True)
    ]
    return routines, len(spills)


def _copy_routine(module: Any) -> Routine:
    """``copy(source, target, source_stride, target_stride, rows, members)``."""
    with Routine(module, "copy", pointers=2, integers=4) as routine:
        source, target = routine.pointers
        source_stride, target_stride, rows, members = routine.integers
        with routine.loop(rows) as row, routine.loop(members, WIDTH) as m:
            (target + row * target_stride + m).store((source + row * source_stride + m).load())
    return routine


@functools.lru_cache(maxsize=64)
def compile_blueprint(blueprint: _Blueprint) -> tuple[MachineCode, int]:
    """The code that advances members through steps, and the rows of scratch that it needs."""
    ports, module = blueprint.ports, new_module()
    stages, spill_rows = _step_routines(module, blueprint)
    copy = _copy_routine(module)
    draw = None if blueprint.is_fed else draw_routine(module, ports.normals, ports.uniforms)
    with Routine(module, "advance", pointers=8, integers=3) as routine:
        carried, randomness, gains, slots, records, constants, tables, scratch = routine.pointers
        members, first_step, steps = routine.integers
        # The carried values alternate between two buffers, so that all are updated together.
        buffer = ports.carried * TILE
        stream = scratch + 2 * buffer
        draws = stream + STREAM_ROWS * TILE
        spilled = draws + ports.draws * TILE
        with routine.loop(members, TILE) as tile:
            count = (members - tile < TILE).select(members - tile, TILE)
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
                gain = gains + n * ports.gains
                for stage in stages:
                    routine.call(stage, old, new, draws, spilled, gain, constants, tables, count)
                slot = (slots + n).load(INTEGER)
                with routine.when(slot.not_equal(-1)):
                    record = records + slot * members * ports.recorded + tile
                    routine.call(copy, new, record, TILE, members, ports.recorded, count)
            last = scratch + (steps & 1) * buffer
            routine.call(copy, last, carried + tile, TILE, members, ports.carried, count)
            if draw:
                routine.call(copy, stream, randomness + tile, TILE, members, STREAM_ROWS, count)
    return MachineCode(routine), 2 * ports.carried + STREAM_ROWS + ports.draws + spill_rows


class Kernel:
    """A program without calls, compiled. With ``is_fed`` the caller supplies the random numbers."""

    def __init__(self, program: Program, ports: Ports, *, is_fed: bool = False) -> None:
        constants: list[float] = []
        tables: dict[int, tuple[int, Floats]] = {}
        instructions = []
        for name, operands, payload in program.instructions:
            if name == "constant":
                constants.append(payload)
                payload = len(constants) - 1
            elif name == "lookup":
                table, column = payload
                number, _ = tables.setdefault(id(table), (len(tables), table))
                payload = (number, table.shape[1], column)
            instructions.append(Instruction(name, operands, payload))
        self._ports, self._constants = ports, np.array(constants, float)
        self._tables = [table for _, table in tables.values()]  # keeps the addresses valid
        self._addresses = np.array([table.ctypes.data for table in self._tables], np.uint64)
        blueprint = _Blueprint(ports, tuple(instructions), program.outputs, is_fed)
        self._code, self._scratch_rows = compile_blueprint(blueprint)

    def advance(
        self, carried: Floats, randomness: Array, gains: Floats, first_step: int, keep: Integers
    ) -> Floats:
        """Take one step for each row of ``gains``, in place.

        ``carried`` is (row, member), with a multiple of `WIDTH` members. ``randomness`` is their
        streams or, for a fed kernel, their draws. Returns the recorded rows after each step whose
        position in this call is in ``keep``, as (record, row, member).
        """
        members, steps = carried.shape[1], len(gains)
        assert members % WIDTH == 0
        assert randomness.shape[-1] == members
        assert all(array.flags.c_contiguous for array in (carried, randomness, gains))
        slots = np.full(steps, -1, np.int64)
        slots[keep] = np.arange(len(keep))
        records = np.empty((len(keep), self._ports.recorded, members))
        scratch = np.empty(self._scratch_rows * TILE + 8)
        aligned = scratch[-scratch.ctypes.data % 64 // 8 :]  # to a cache line
        arrays = carried, randomness, gains, slots, records, self._constants, self._addresses
        self._code(*arrays, aligned, members, first_step, steps)
        return records
