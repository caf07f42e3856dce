"""A program as routines that compute it for one tile of members, a few operations at a time."""

from typing import Any, NamedTuple

import attrs

from masterflow._backend import vector_maths
from masterflow._backend.jit import WIDTH, Pointer, Routine, Value, gather
from masterflow._expression.graph import Instruction
from masterflow._expression.operations import OPERATIONS, Form

TILE = 128  # members that advance together
_STAGE_COST = 96  # short loops compile in linear time, and overlap better in the processor


class Column(NamedTuple):
    """The payload of a lookup in a `Blueprint`."""

    table: int
    width: int
    column: int
    is_large: bool


@attrs.frozen
class Blueprint:
    """A program without its numbers: payloads are positions in the arrays that hold them.

    Its inputs are carried rows, gains, then random numbers.
    """

    carried: int
    gains: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


def _stages(blueprint: Blueprint) -> list[list[int]]:
    """Cut the computing instructions into runs of similar cost."""
    stages: list[list[int]] = [[]]
    cost, seen = 0, set()
    for position, (name, operands, payload) in enumerate(blueprint.instructions):
        if operands:
            is_long = name in OPERATIONS and OPERATIONS[name].form is Form.SMOOTH
            own_cost = _STAGE_COST if is_long else max(len(operands) - 1, 1)
            # Reads of a large table miss the cache. In a loop of their own, many wait at once.
            is_far = name == "lookup" and payload.is_large and (payload.table, operands) not in seen
            if is_far:
                seen.add((payload.table, operands))
            if (is_far or cost + own_cost > _STAGE_COST) and stages[-1]:
                stages.append([])
                cost = 0
            stages[-1].append(position)
            cost += own_cost
    return stages


def _stage_routine(
    module: Any,
    blueprint: Blueprint,
    stage: list[int],
    spills: dict[int, int],
    stores: list[tuple[int, int]],
) -> Routine:
    """Compute a stage for one tile, and write each (row, position) of ``stores``."""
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
                if k < blueprint.carried:
                    return (old + m + k * TILE).load()
                if k < blueprint.carried + blueprint.gains:
                    return (gains + (k - blueprint.carried)).broadcast()
                return (draws + m + (k - blueprint.carried - blueprint.gains) * TILE).load()

            rows_of: dict[int, list[int]] = {}
            for row, k in stores:
                rows_of.setdefault(k, []).append(row)
            for k in stage:
                name, operands, payload = blueprint.instructions[k]
                if name == "lookup":
                    table, width, column, _ = payload
                    if (key := (table, operands[0])) not in rows:
                        rows[key] = (tables + table).follow().rows(fetch(operands[0]), width)
                    values[k] = gather([row + column for row in rows[key]])
                else:
                    values[k] = OPERATIONS[name].lanes(vector_maths, *map(fetch, operands))
                if k in spills:
                    (spilled + m + spills[k] * TILE).store(values[k])
                for row in rows_of.pop(k, []):
                    (new + m + row * TILE).store(values[k])
            for k, copies in rows_of.items():
                for row in copies:
                    (new + m + row * TILE).store(fetch(k))
    return routine


def stage_routines(module: Any, blueprint: Blueprint) -> tuple[list[Routine], int]:
    """The stages, and the number of rows through which they pass values on.

    Each is called as ``stage(old, new, draws, spilled, gains, constants, tables, members)``.
    """
    stages = _stages(blueprint)
    stage_of = {k: number for number, stage in enumerate(stages) for k in stage}
    reads = ((k, x) for k in stage_of for x in blueprint.instructions[k].operands)
    crossing = {x for k, x in reads if stage_of.get(x, stage_of[k]) != stage_of[k]}
    spills = {k: row for row, k in enumerate(sorted(crossing))}
    stores: list[list[tuple[int, int]]] = [[] for _ in stages]
    for row, k in enumerate(blueprint.outputs):
        stores[stage_of.get(k, 0)].append((row, k))
    pairs = zip(stages, stores, strict=True)
    routines = [_stage_routine(module, blueprint, stage, spills, rows) for stage, rows in pairs]
    return routines, len(spills)
