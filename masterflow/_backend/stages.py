"""A scalar program as routines that compute it for one tile of members.

The program is cut into *stages* of a few operations, and each stage is a loop over the tile. Short
loops compile in linear time, and their rounds overlap better in the processor. A value that a
later stage needs is *spilled*: it is stored in a row of the scratch.
"""

from collections import defaultdict
from typing import Any

from masterflow._backend import vector_maths
from masterflow._backend.jit import WIDTH, Pointer, Routine, Value, gather
from masterflow._backend.kernel import Ports, Template, is_smooth
from masterflow._expression.operations import OPERATIONS

# These were found by trial.
TILE = 128  # members that advance together
_STAGE_WORK = 96  # additions in a stage; a smooth function has a stage to itself


def _stages(program: Template) -> list[list[int]]:
    """The positions of the computing instructions, in runs of similar work."""
    stages: list[list[int]] = [[]]
    work = 0
    fetched_rows = set()
    for position, (name, operands, payload) in program.body():
        if not operands:
            continue
        own_work = _STAGE_WORK if is_smooth(name) else max(len(operands) - 1, 1)
        is_full = work + own_work > _STAGE_WORK
        # A new row of a large table misses the cache. At the start of a stage, many wait at once.
        if name == "lookup" and payload.is_large and (payload.table, operands) not in fetched_rows:
            fetched_rows.add((payload.table, operands))
            is_full = True
        if is_full and stages[-1]:
            stages.append([])
            work = 0
        stages[-1].append(position)
        work += own_work
    return stages


def stage_routines(module: Any, program: Template, ports: Ports) -> tuple[list[Routine], int]:
    """The stages, and the number of rows into which they spill.

    Each is called as ``stage(old, new, draws, spilled, gains, numbers, tables, members)``. It reads
    carried values from ``old``, and writes those outputs that it computes to their rows of ``new``.
    """
    instructions = program.instructions
    stages = _stages(program)
    stage_of = {k: number for number, stage in enumerate(stages) for k in stage}
    needed_later = {
        operand
        for k, number in stage_of.items()
        for operand in instructions[k].operands
        if stage_of.get(operand, number) != number
    }
    spill_row = {k: row for row, k in enumerate(sorted(needed_later))}
    output_rows = defaultdict(list)
    for row, k in enumerate(program.outputs):
        output_rows[k].append(row)
    stages[0] += [k for k in output_rows if k not in stage_of]  # inputs and constants are copied
    first_draw = ports.carried + ports.gains

    def stage_routine(stage: list[int]) -> Routine:
        values: dict[int, Value] = {}
        table_rows: dict[Any, list[Pointer]] = {}  # an address for each lane

        def fetch(k: int) -> Value:
            if k in values:
                return values[k]
            if k in spill_row:
                return (spilled + m + spill_row[k] * TILE).load()
            if instructions[k].name == "constant":
                return (numbers + int(instructions[k].payload)).broadcast()
            if k < ports.carried:
                return (old + m + k * TILE).load()
            if k < first_draw:
                return (gains + (k - ports.carried)).broadcast()
            return (draws + m + (k - first_draw) * TILE).load()

        def computed(k: int) -> Any:
            name, operands, payload = instructions[k]
            if name != "lookup":
                return OPERATIONS[name].lanes(vector_maths, *map(fetch, operands))
            key = payload.table, operands
            if key not in table_rows:
                table = (tables + int(payload.table)).follow()
                table_rows[key] = [table + i * payload.width for i in fetch(*operands).as_indices()]
            return gather([row + payload.column for row in table_rows[key]])

        with Routine(module, "stage", pointers=7, integers=1) as routine:
            old, new, draws, spilled, gains, numbers, tables = routine.pointers
            with routine.loop(routine.integers[0], WIDTH) as m:
                for k in stage:
                    values[k] = computed(k) if k in stage_of else fetch(k)
                    if k in spill_row:
                        (spilled + m + spill_row[k] * TILE).store(values[k])
                    for row in output_rows[k]:
                        (new + m + row * TILE).store(values[k])
        return routine

    return [stage_routine(stage) for stage in stages], len(spill_row)
