"""Where NumPy would raise an error, as for an index out of range, the graph gives NaN.

A comparison would swallow a NaN that was merely read. So a ``guard`` node holds a safe value and a
test, and `enforced` spoils all results if any test on their way fails. Tests that cannot fail are
left out. Linear algebra and untraced calls give NaN themselves, and are tested only if compared.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from masterflow._expression.arrays import Window, elementwise, reduce, view
from masterflow._expression.graph import Node, Shape, apply, walk
from masterflow._expression.operations import OPERATIONS

UNKNOWN = -math.inf, math.inf  # such a value may also be NaN
_MONOTONE = {"add", "subtract", "multiply", "negative", "maximum", "minimum"}
_MONOTONE |= {"floor", "trunc", "rint", "sign"}
_TESTS = {name for name, operation in OPERATIONS.items() if operation.is_test}
_both = functools.partial(apply, "logical_and")


def _own_range(node: Node, ranges: list[tuple[float, float]]) -> Sequence[float]:
    """Values between which those of a node lie."""
    name, payload = node.name, node.payload
    if name == "constant":
        return np.min(payload, initial=math.inf), np.max(payload, initial=-math.inf)
    if name == "input":
        return (0, payload.atoms - 1) if payload and payload.atoms else UNKNOWN
    if name in _TESTS:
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


def whole(value: Node) -> Node:
    """A float that has to serve as an integer."""
    return guarded(value, apply("equal", value, apply("floor", value)))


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


def _all(test: Node) -> Node:
    return reduce("logical_and", test, range(len(test.shape)))


def _has_no_nan(node: Node) -> Node:
    return _all(apply("equal", node, node))


def _is_sound(node: Node) -> Node:
    """The test of a node that can fail."""
    if node.name == "guard":
        return _all(node.operands[1])
    if node.name == "call":  # its last result says so
        return _all(view(node, node.shape[:-1], _last_column(node.shape)))
    # NumPy raises no error for a NaN that it is given.
    was_given = functools.reduce(_both, map(_has_no_nan, node.operands))
    return apply("logical_or", _has_no_nan(node), 1.0 - was_given)


def _last_column(shape: Shape) -> Window:
    return Window(shape[-1] - 1, Window.whole(shape).strides[:-1])


def fallible(outputs: Sequence[Node], feeds: Mapping[Node, list[Node]] | None = None) -> list[Node]:
    """The guards on the way to some nodes, and the other failures that a test would swallow.

    ``feeds`` holds what enters each input that is a signal.
    """
    nodes = list(walk(outputs))
    tested = [x.operands[0] for x in nodes if x.name == "where"]
    tested += [own for x in nodes if x.name in _TESTS for own in x.operands]
    hidden = list(walk(tested))
    for node in hidden:  # which grows
        if feeds and node in feeds:
            hidden += walk(feeds[node])
    guards = [x for x in nodes if x.name == "guard"]
    return guards + [x for x in hidden if x.name in ("guard", "solve", "cholesky", "call")]


def enforced(outputs: Sequence[Node], checked: Sequence[Node] | None = None) -> list[Node]:
    """The outputs, or NaN if a checked node fails. By default those are the `fallible` ones."""
    if not (nodes := dict.fromkeys(fallible(outputs) if checked is None else checked)):
        return list(outputs)
    is_sound = functools.reduce(_both, map(_is_sound, nodes))
    return [apply("where", is_sound, x, math.nan) for x in outputs]
