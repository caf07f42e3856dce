"""Bounds on the values of a graph, by interval arithmetic (Moore, 1966).

One interval holds all entries of an array.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._expression.graph import TESTS, Node, Program, fold, operation_of
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._expression.structure import form_of

Range = tuple[float, float]
ANY = (-math.inf, math.inf)

# In each operand, so the extremes lie at corners of the operands' box.
_MONOTONE = {
    *("add", "subtract", "multiply", "negative", "maximum", "minimum", "logaddexp"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "tanh", "expit", "erf", "erfc"),
    *("arctan", "arcsin", "arccos", "sign", "floor", "trunc", "rint"),
}


def _at_corners(name: str, operands: list[Range]) -> Sequence[float]:
    values: list[float] = OPERATIONS[name].numpy(*np.transpose([*itertools.product(*operands)]))
    if name == "multiply":  # 0 times any number
        return [0.0 if math.isnan(x) else x for x in values]
    if name in ("add", "subtract", "divide"):  # beside inf - inf, a corner is at least as far out
        return [x for x in values if not math.isnan(x)]
    return values


def _extremes(node: Node, operands: list[Range]) -> Any:
    """Values between which those of a node lie."""
    operation = operation_of(node)
    match node.name:
        case "constant" if node.size:
            return np.min(node.payload), np.max(node.payload)
        case "input" if node.payload and node.payload.atoms:
            return 0, node.payload.atoms - 1
        case name if name in TESTS:
            return 0, 1
        case "argsort":
            return 0, node.shape[-1] - 1
        case "arctan2":
            return -math.pi, math.pi
        case "sin" | "cos":
            return -1, 1
        case name if name == "absolute" or node.is_square:
            return np.abs([np.clip(0, *operands[0]), *operands[0]]) ** len(operands)
        case name if name in _MONOTONE:
            return _at_corners(name, operands)
        case "divide" if not operands[1][0] <= 0 <= operands[1][1]:
            return _at_corners("divide", operands)
        case "reduce" if operation == "add":
            return [x * node.operands[0].size / node.size for x in operands[0]]
        case "scan" if operation == "add":
            return _at_corners("multiply", [operands[0], (1, node.shape[-1])])
        case "view" | "guard" | "sort" | "reduce" if operation != "multiply":
            return operands[0]
        case "write" if not node.payload[1]:
            return operands[0] + operands[1]
        case "where" | "choose":
            return sum(operands[1:], ())
        case "concatenate":
            return sum(operands, ())
    return ANY


@np.errstate(all="ignore")
def _range(node: Node, operands: list[Range]) -> Range:
    """That of a node's entries, as far as they are numbers."""
    values = np.array(_extremes(node, operands), float)
    return (values.min(), values.max()) if values.size and not np.isnan(values).any() else ANY


def range_of(node: Node) -> Range:
    """For any values of the inputs."""
    return fold([node], _range)[node]


def ranges_of(nodes: Sequence[Node]) -> dict[Node, Range]:
    """Those of the nodes and of all that they need, for any values of the inputs."""
    return fold(nodes, _range)


def ranges(program: Program, given: Sequence[Range]) -> list[Range]:
    """Those of the outputs, from those of the first inputs. The others may have any value."""
    inputs, nodes = program.nodes()
    found = fold(nodes, _range, dict(zip(inputs, given, strict=False)))
    return [found[nodes[k]] for k in program.outputs]


def _certain_range(node: Node, operands: list[Range]) -> Range:
    passes_nan_on = node.name not in (*TESTS, "view", "guard", "write", "where", "argsort")
    is_rounded = form_of(node) in (Form.SMOOTH, Form.QUOTIENT)  # the kernels may differ from NumPy
    if is_rounded or (passes_nan_on and ANY in operands):
        return ANY
    found = _range(node, operands)
    return found if np.isfinite(found).all() else ANY


def certain_range(node: Node) -> Range:
    """Finite bounds that an index can rely on; or `ANY`, and then the value may also be NaN."""
    return fold([node], _certain_range)[node]
