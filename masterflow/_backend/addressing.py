"""Give a kernel the address of the entry that ``w[i]`` reads or changes.

The graph selects among all the entries of w, which suits theory. But a step of tabular TD or
Q-learning would then cost as much as the whole table.
"""

from typing import NamedTuple

import numpy as np

from masterflow._expression.graph import Node, Program, apply, lookup, new_inputs

_FEWEST = 12  # among fewer entries, selecting is faster than addressing lane by lane


class Span(NamedTuple):
    """Entry k of a table is the carried row ``first + k * stride``."""

    first: int
    stride: int


def _span(rows: list[int]) -> Span | None:
    is_even = len(rows) >= _FEWEST and min(rows) >= 0 and len(set(np.diff(rows))) == 1
    return Span(rows[0], rows[1] - rows[0]) if is_even else None


def _checked(index: Node, count: int) -> tuple[Node, Node]:
    """Whether there is such an entry, and an index that is safe even if there is not."""
    is_within = apply("logical_and", apply("less", -1, index), apply("less", index, count))
    exists = apply("logical_and", is_within, apply("equal", apply("floor", index), index))
    return exists, apply("where", exists, index, 0.0)


def _is_guard(node: Node) -> bool:
    """``where(i == i, x, NaN)``, by which an index out of range spoils the first entry."""
    if node.name != "where":
        return False
    test, _, otherwise = node.operands
    is_nan = otherwise.is_number and otherwise.payload != otherwise.payload
    return is_nan and test.name == "equal" and test.operands[0] is test.operands[1]


def _switched(q: Node) -> tuple[Node, float, Node] | None:
    """(i, k, v), if q is v where i equals the number k, and 0 elsewhere."""
    pairs = [q.operands, q.operands[::-1]] if q.name == "multiply" else []
    if q.name == "where" and q.operands[2].is_number and q.operands[2].payload == 0:
        pairs = [q.operands[:2]]
    for test, value in pairs:
        if test.name == "equal":
            for index, number in (test.operands, test.operands[::-1]):
                if number.is_number:
                    return index, number.payload, value
    return None


def _single_changes(old: list[Node], new: list[Node]) -> list[tuple[Span, Node, Node]]:
    """Tables in which a step adds to one entry: their span, the index and the amount.

    Their rows in ``new`` are set to those of ``old``.
    """
    tables: dict[tuple[Node, Node, Node], list[tuple[float, int, Node | None]]] = {}
    for row, (before, after) in enumerate(zip(old, new, strict=False)):
        if after.name == "add" and after.operands[0] is before:
            if (step := after.operands[1]).name != "multiply":
                continue
            gain, q = step.operands
            guard = q.operands[0] if _is_guard(q) else None
            if gain.name == "input" and (
                found := _switched(q.operands[1] if guard is not None else q)
            ):
                index, number, value = found
                tables.setdefault((index, gain, value), []).append((number, row, guard))
    changes = []
    for (index, gain, value), entries in tables.items():
        numbers, rows, (guard, *others) = map(list, zip(*entries, strict=True))
        is_plain = all(x is None for x in others) and (guard is None or guard.operands[0] is index)
        if is_plain and numbers == list(range(len(rows))) and (span := _span(rows)):
            exists, safe = _checked(index, len(rows))
            amount = apply("where", exists, gain * value, 0.0)
            changes.append(
                (span, safe, amount if guard is None else apply("where", guard, amount, np.nan))
            )
            for row in rows:
                new[row] = old[row]
    return changes


def addressed(program: Program, carried: int) -> tuple[Program, tuple[Span, ...]]:
    """The same step with ``pick`` nodes, and the tables in which it changes a single entry.

    A ``pick`` reads the entry of the `Span` in its payload. The rows of a changed table pass
    through the new program untouched, and its index and amount follow the other outputs.
    """
    nodes = new_inputs(program.inputs)
    for _, (name, operands, payload) in program.body():
        node = Node(name, tuple(nodes[k] for k in operands), payload)
        if name == "choose" and len(options := node.operands[1:]) >= _FEWEST:
            exists, safe = _checked(node.operands[0], len(options))
            if span := _span([k if k < carried else -1 for k in operands[1:]]):
                node = apply("where", exists, Node("pick", (safe,), span), np.nan)
            elif all(option.is_number for option in options):
                (entry,) = lookup(np.array([[x.payload] for x in options]), safe)
                node = apply("where", exists, entry, np.nan)
        nodes.append(node)
    outputs = [nodes[k] for k in program.outputs]
    changes = _single_changes(nodes[:carried], outputs)
    outputs += [node for _, *pair in changes for node in pair]
    return Program.of(nodes[: program.inputs], outputs), tuple(span for span, *_ in changes)
