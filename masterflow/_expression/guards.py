"""Where NumPy would raise an error, as for an index out of range, the graph gives NaN.

A comparison would swallow a NaN that was merely read. So a ``guard`` node holds a safe value and a
test, and `enforced` spoils all results if any test on their way fails. Tests that cannot fail are
left out. Linear algebra and untraced calls give NaN themselves, and are tested only if compared.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from masterflow._expression.arrays import ON_MATRICES, Window, elementwise, reduce, view
from masterflow._expression.graph import TESTS, Node, apply, walk
from masterflow._expression.ranges import certain_range

_both = functools.partial(apply, "logical_and")


def guarded(value: Node, is_valid: Node) -> Node:
    """The value, or 0 where the test fails."""
    safe = elementwise("where", is_valid, value, 0.0)
    return Node("guard", (safe, is_valid), None, safe.shape)


def checked_index(index: Node, count: int) -> Node:
    """Within ``range(count)``; a negative index counts from the end."""
    if index.name == "constant" or not index.size:
        numbers = np.asarray(index.payload)
        if ((numbers < -count) | (numbers >= count)).any():
            raise IndexError(f"an index is out of range for {count} entries")
        wrapped = numbers % count
        return Node("constant", (), wrapped if index.shape else float(wrapped), index.shape)
    low, high = certain_range(index)
    if low < 0:
        index = apply("where", apply("less", index, 0.0), index + count, index)
    if -count <= low and high < count:
        return index
    return guarded(index, _both(apply("less", -1.0, index), apply("less", index, count)))


def _all(test: Node) -> Node:
    return reduce("logical_and", test, range(len(test.shape)))


def _has_no_nan(node: Node) -> Node:
    return _all(apply("equal", node, node))


def _has_succeeded(node: Node) -> Node:
    """The test of a node that can fail."""
    if node.name == "guard":
        return _all(node.operands[1])
    if node.name == "call":  # its last result says so
        last = Window(node.shape[-1] - 1, Window.whole(node.shape).strides[:-1])
        return _all(view(node, node.shape[:-1], last))
    # NumPy's linear algebra raises no error for a NaN that it is given.
    was_given_numbers = functools.reduce(_both, map(_has_no_nan, node.operands))
    return apply("logical_or", _has_no_nan(node), 1.0 - was_given_numbers)


def fallible(outputs: Sequence[Node], feeds: Mapping[Node, list[Node]] | None = None) -> list[Node]:
    """The guards on the way to some nodes, and the other failures that a test would swallow.

    ``feeds`` holds what enters each input that is a signal.
    """
    nodes = list(walk(outputs))
    tested = [x.operands[0] for x in nodes if x.name == "where"]
    tested += [operand for x in nodes if x.name in TESTS for operand in x.operands]
    hidden = list(walk(tested))
    for node in hidden:  # which grows
        if feeds and node in feeds:
            hidden += walk(feeds[node])
    guards = [x for x in nodes if x.name == "guard"]
    return guards + [x for x in hidden if x.name in ("guard", *ON_MATRICES, "call")]


def enforced(outputs: Sequence[Node], checked: Sequence[Node] | None = None) -> list[Node]:
    """The outputs, or NaN if a checked node fails. By default those are the `fallible` ones."""
    nodes = dict.fromkeys(fallible(outputs) if checked is None else checked)
    if not nodes:
        return list(outputs)
    has_succeeded = functools.reduce(_both, map(_has_succeeded, nodes))
    return [apply("where", has_succeeded, x, math.nan) for x in outputs]
