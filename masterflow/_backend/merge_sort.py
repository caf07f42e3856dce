"""A stable sort of each row, by merging runs that double in length (Knuth, 1998, section 5.2.4)."""

from collections.abc import Callable
from typing import Any

from masterflow._backend.jit import INTEGER, ONE_LANE, Pointer, Routine, Value
from masterflow._expression.graph import Node


def _merge(routine: Routine, row: Pointer, old: Pointer, new: Pointer, n: int, run: Value) -> None:
    """``old`` lists places in the row, in sorted runs. In ``new`` these are twice as long."""
    with routine.loop(n, run + run) as start:
        middle = (start + run).at_most(n)
        end = (middle + run).at_most(n)
        heads = {"left": start, "right": middle}
        with routine.loop(end, start=start, carried=heads) as k:
            i = (old + heads["left"]).load(INTEGER)
            j = (old + heads["right"].at_most(n - 1)).load(INTEGER)
            a = (row + i).load(ONE_LANE)
            b = (row + j).load(ONE_LANE)
            (is_in_order,) = ((a <= b) | b.not_equal(b)).lanes()  # NaN comes last
            takes_left = (heads["left"] < middle) & (is_in_order | heads["right"].equal(end))
            (new + k).store(takes_left.select(i, j))
            heads["left"] = takes_left.select(heads["left"] + 1, heads["left"])
            heads["right"] = takes_left.select(heads["right"], heads["right"] + 1)


def sort_rows(
    routine: Routine, room: Callable[[int], Pointer], node: Node, result: Pointer, source: Any
) -> None:
    """Write the code of a ``sort`` or an ``argsort``. ``room`` hands out scratch."""
    n = node.shape[-1]
    rounds = (n - 1).bit_length()
    lists = room(2 * n)  # the rounds write to its halves in turn
    with routine.loop(node.size, n) as first:
        row = source + first
        with routine.loop(n) as k:
            (lists + k).store(k)
        with routine.loop(rounds) as r:
            half = (r & 1) * n
            _merge(routine, row, lists + half, lists + (n - half), n, r.like(1) << r)
        with routine.loop(n) as k:
            place = (lists + rounds % 2 * n + k).load(INTEGER)
            entry = (row + place).load(ONE_LANE) if node.name == "sort" else place.as_number()
            (result + first + k).store(entry)
