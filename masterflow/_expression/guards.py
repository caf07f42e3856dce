"""Where NumPy would raise an error, as for an index out of range, the graph gives NaN.

A comparison would swallow a NaN that was merely read. So a ``guard`` node holds a safe value and a
test, and `enforced` spoils all results if any test on their way fails. Tests that cannot fail are
left out.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from masterflow._expression.arrays import elementwise, reduce
from masterflow._expression.graph import Node, apply, walk
from masterflow._expression.operations import OPERATIONS

UNKNOWN = -math.inf, math.inf  # such a value may also be NaN
_MONOTONE = {"add", "subtract", "multiply", "negative", "maximum", "minimum"}
_MONOTONE |= {"floor", "trunc", "rint", "sign"}


def _own_range(node: Node, ranges: list[tuple[float, float]]) -> Sequence[float]:
    """Values between which those of a node lie."""
    name, payload = node.name, node.payload
    if name == "constant":
        return np.min(payload, initial=math.inf), np.max(payload, initial=-math.inf)
    if name == "input":
        return (0, payload.atoms - 1) if payload and payload.atoms else UNKNOWN
    if name in OPERATIONS and OPERATIONS[name].is_test:
        return 0, 1
    if name in ("view", "guard") or (name == "reduce" and payload[0] in ("maximum", "minimum")):
        return ranges[0]
    if name in ("where", "concatenate") or (name == "write" and not payload[1]):
        return [*itertools.chain(*ranges[name == "where" : 2 if name == "write" else None])]
    if UNKNOWN in ranges:
        return UNKNOWN
    if name in _MONOTONE:
        return [OPERATIONS[name].numpy(*ends) for ends in itertools.product(*ranges)]
    if name == "absolute":
        return 0, max(map(abs, ranges[0]))
    if name in ("reduce", "scan") and "add" in (payload, payload[0]):
        terms = node.operands[0].size // node.size if name == "reduce" else node.shape[-1]
        return *ranges[0], terms * ranges[0][0], terms * ranges[0][1]
    return UNKNOWN


def value_range(node: Node) -> tuple[float, float]:
    """Bounds on all its entries, or `UNKNOWN`."""
    ranges: dict[Node, tuple[float, float]] = {}
    for x in walk([node]):
        ends = np.array(_own_range(x, [ranges[k] for k in x.operands]), float)
        ranges[x] = (float(ends.min()), float(ends.max())) if np.isfinite(ends).all() else UNKNOWN
    return ranges[node]


def guarded(value: Node, is_valid: Node) -> Node:
    """The value, or 0 where the test fails."""
    safe = elementwise("where", is_valid, value, Node("constant", payload=0.0))
    return Node("guard", (safe, is_valid), None, safe.shape)


def checked_index(index: Node, count: int) -> Node:
    """Within ``range(count)``; a negative index counts from the end."""
    if index.name == "constant" or not index.size:
        numbers = np.asarray(index.payload)
        if ((numbers < -count) | (numbers >= count)).any():
            raise IndexError(f"an index is out of range for {count} entries")
        wrapped = numbers % count
        return Node("constant", (), wrapped if index.shape else float(wrapped), index.shape)
    low, high = value_range(index)
    if low < 0:
        index = apply("where", apply("less", index, 0.0), index + count, index)
    if -count <= low and high < count:
        return index
    is_inside = apply("logical_and", apply("less", -1.0, index), apply("less", index, count))
    return guarded(index, is_inside)


def enforced(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, or NaN if a guard on their way fails."""
    tests = [x.operands[1] for x in walk(outputs) if x.name == "guard"]
    tests = [reduce("logical_and", x, range(len(x.shape))) for x in dict.fromkeys(tests)]
    for test in tests[1:]:
        tests[0] = apply("logical_and", tests[0], test)
    return [apply("where", tests[0], x, math.nan) if tests else x for x in outputs]
