"""Graphs that are polynomials in some of their nodes: their degree, and their matrices."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import broadcast
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Instruction, Node, Program, as_node, rebuilt, walk
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.operations import Form
from masterflow._expression.structure import form_of
from masterflow._numerics.arrays import pieces
from masterflow._numerics.matrices import MAX_ENTRIES

# A power of two, so scaling by it is exact. Beside it, any constant term is lost in rounding.
HUGE = 2.0**200


def coefficients(node: Node) -> tuple[Node, ...]:
    """The operands in which a node is no polynomial."""
    form = form_of(Instruction(node.name, (), node.payload))
    if node.name in ("view", "write"):
        return node.operands[1 + (node.name == "write") :]
    if form is Form.QUOTIENT:
        return node.operands[1:]
    if form is Form.SELECTION or node.name == "solve":
        return node.operands[:1]
    return () if form in (Form.SUM, Form.PRODUCT) else node.operands


def degrees(outputs: Sequence[Node], variables: Collection[Node]) -> dict[Node, float]:
    """A bound on each node's total degree, with operands first; inf where it is no polynomial."""
    found: dict[Node, float] = {}
    for node in walk(outputs, variables := set(variables)):
        if node in variables:
            found[node] = 1
        elif any(found[x] for x in coefficients(node)):
            found[node] = math.inf
        else:
            own = [0, *(found[x] for x in node.operands)]
            found[node] = sum(own) if node.name == "multiply" else max(own)
    return found


def first_above(degree: float, outputs: Sequence[Node], variables: Collection[Node]) -> Node | None:
    """The first node that is no polynomial of this degree, if there is one."""
    return next((x for x, own in degrees(outputs, variables).items() if own > degree), None)


def exceeds(degree: float, outputs: Sequence[Node], variables: Collection[Node]) -> bool:
    """Whether there is such a node."""
    return first_above(degree, outputs, variables) is not None


def filled(node: Node, value: float) -> Node:
    """A constant of its shape."""
    return broadcast(as_node(value), node.shape)


def substituted(outputs: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """With some nodes replaced."""
    return rebuilt(list(outputs), lambda node, copy: values.get(node, copy))


def reverse_program(outputs: Sequence[Node], inputs: Sequence[Node], *others: Node) -> Program:
    """For affine outputs: from their weights, then the other inputs, to the gradient."""
    weights = [Node("input", shape=x.shape) for x in outputs]
    slopes = substituted(gradient(outputs, weights, inputs), {x: filled(x, 0.0) for x in inputs})
    return Program.of([*weights, *others], slopes)


@np.errstate(all="ignore")
def affine_map(outputs: Sequence[Node], inputs: Sequence[Node]) -> Any:
    """The sparse matrix ``[J, b]`` of outputs that are ``J inputs + b``.

    Most rows of a large map read one entry of each input. Probes whose entries are 1, and their own
    positions, show its weight and its place. Any other entry differs from that place in some bit,
    so a probe for each bit shows it, however small it is. Such rows are found one by one.
    """
    spend(in_numpy(500, 0))
    program, rng = Program.of(inputs, outputs), np.random.default_rng(0)
    width, height = program.sizes
    offset = evaluate_rows(program, np.zeros((1, width)))[0]
    start, is_plain = 0, np.ones(height, bool)
    entries: list[tuple[Any, ...]] = []
    for size in (x.size for x in inputs):
        probes, own, places = np.zeros((2, width)), slice(start, start + size), np.arange(size)
        probes[:, own] = np.ones(size), places
        weight, moment = (evaluate_rows(program, HUGE * probes) - offset) / HUGE
        place = np.nan_to_num(moment / weight).clip(0, size - 1).round().astype(int)
        for bit in range((size - 1).bit_length()):
            probes[:, own] = (1 + rng.random(size)) * (places >> bit & 1 != [[0], [1]])
            others = evaluate_rows(program, HUGE * probes)[place >> bit & 1, np.arange(height)]
            is_plain &= others == offset
        entries.append((weight, np.arange(height), start + place))
        start += size
    entries = [tuple(x[is_plain] for x in own) for own in entries]
    if len(others := np.flatnonzero(~is_plain)) * width > MAX_ENTRIES:
        raise UnsupportedError(
            f"This needs a dense matrix of {len(others):,} by {width:,}, past the limit of "
            f"{MAX_ENTRIES:,} entries."
        )
    reverse = reverse_program(outputs, inputs) if len(others) else program
    for piece in pieces(len(others), 2**21 // (height + width)):
        rows = evaluate_rows(reverse, 1.0 * (others[piece, None] == np.arange(height)))
        row, place = np.nonzero(rows)
        entries.append((rows[row, place], others[piece][row], place))
    entries.append((offset, np.arange(height), np.full(height, width)))
    values, row, column = (np.concatenate(x) for x in zip(*entries, strict=True))
    matrix = scipy.sparse.csr_array((values, (row, column)), (height, width + 1))
    matrix.eliminate_zeros()
    return matrix
