"""Bounds on the values of a graph, by interval arithmetic. One interval holds a whole array."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from masterflow._expression.graph import Node, Program, walk
from masterflow._expression.operations import OPERATIONS

Range = tuple[float, float]
ANY = (-math.inf, math.inf)
_MONOTONE = {
    *("add", "subtract", "negative", "maximum", "minimum", "logaddexp"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "tanh", "expit", "erf", "erfc"),
    *("arctan", "arcsin", "arccos", "sign", "floor", "trunc", "rint"),
}  # in each operand


def _at_corners(name: str, operands: list[Range]) -> Range:
    values = OPERATIONS[name].numpy(*np.transpose([*itertools.product(*operands)]))
    if name == "multiply":
        values = np.where(np.isnan(values), 0.0, values)  # 0 times any number
    elif name in ("add", "subtract", "divide"):
        values = values[~np.isnan(values)]  # another corner is at least as far out
    return ANY if np.isnan(values).any() or not values.size else (values.min(), values.max())


def _range(node: Node, operands: list[Range]) -> Range:
    name = node.name
    if name == "constant":
        return float(np.min(node.payload)), float(np.max(node.payload))
    if name in OPERATIONS and OPERATIONS[name].is_test:
        return 0.0, 1.0
    if name in ("sin", "cos"):
        return -1.0, 1.0
    if name == "absolute" or (name == "multiply" and node.operands[0] is node.operands[1]):
        sizes = np.abs([np.clip(0, *operands[0]), *operands[0]]) ** len(operands)
        return sizes.min(), sizes.max()
    has_no_pole = name == "divide" and not operands[1][0] <= 0 <= operands[1][1]
    if name in _MONOTONE or name == "multiply" or has_no_pole:
        return _at_corners(name, operands)
    if name == "reduce" and node.payload[0] == "add":
        terms = node.operands[0].size / node.size
        return terms * operands[0][0], terms * operands[0][1]
    if name in ("view", "guard") or (name == "reduce" and node.payload[0] != "multiply"):
        return operands[0]
    if name in ("where", "choose", "concatenate"):
        options = operands[name != "concatenate" :]
        return min(x[0] for x in options), max(x[1] for x in options)
    return ANY


@np.errstate(all="ignore")
def ranges(program: Program, given: Sequence[Range]) -> list[Range]:
    """Those of the outputs, from those of the first inputs. The others may have any value."""
    inputs = program.nodes()[0]
    outputs = program.inline(inputs)
    found = dict.fromkeys(inputs, ANY) | dict(zip(inputs, given, strict=False))
    for node in walk(outputs, set(inputs)):
        if node not in found:
            low, high = _range(node, [found[x] for x in node.operands])
            found[node] = (low, high) if low <= high else ANY
    return [found[x] for x in outputs]
