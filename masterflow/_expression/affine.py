"""Graphs that are polynomials in some of their nodes, and the matrices of affine ones."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._cost import NUMPY_CALL, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import filled
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, rebuilt
from masterflow._expression.numpy_reader import NUMBERS_AT_ONCE, evaluate_rows
from masterflow._expression.structure import degrees
from masterflow._numerics.arrays import pieces
from masterflow._numerics.matrices import MAX_ENTRIES

# A power of two, so scaling by it is exact. Beside it, any constant term is lost in rounding.
HUGE = 2.0**200
_CALLS_PER_MAP = 500  # of NumPy, to build the programs and the sparse matrix; a rough price


def first_above(degree: float, outputs: Sequence[Node], variables: Collection[Node]) -> Node | None:
    """The first node that is no polynomial of this degree, if there is one."""
    return next((x for x, own in degrees(outputs, variables).items() if own > degree), None)


def exceeds(degree: float, outputs: Sequence[Node], variables: Collection[Node]) -> bool:
    """Whether there is such a node."""
    return first_above(degree, outputs, variables) is not None


def substituted(outputs: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """With some nodes replaced."""
    return rebuilt(outputs, values.get)


def reverse_program(outputs: Sequence[Node], inputs: Sequence[Node], *others: Node) -> Program:
    """For affine outputs: from their weights, then the other inputs, to the gradient."""
    weights = [Node("input", shape=x.shape) for x in outputs]
    slopes = substituted(gradient(outputs, weights, inputs), {x: filled(x, 0.0) for x in inputs})
    return Program.of([*weights, *others], slopes)


@np.errstate(all="ignore")
def affine_map(outputs: Sequence[Node], inputs: Sequence[Node]) -> Any:
    """The sparse matrix ``[J, b]`` of outputs that are ``J inputs + b``.

    Most rows of a large map read one entry of each input. If a row has the weight c at the place k,
    the probes ``x_i = 1`` and ``x_i = i`` give c and c k. Any other entry differs from k in some
    bit, so a probe on the places that differ in each bit shows it, however small it is. The rows
    that have other entries are found one by one, as gradients.
    """
    spend(_CALLS_PER_MAP * NUMPY_CALL)
    program = Program.of(inputs, outputs)
    width, height = program.sizes
    rng = np.random.default_rng(0)  # random weights, so that no two entries cancel
    rows = np.arange(height)
    offset = evaluate_rows(program, np.zeros((1, width)))[0]
    is_single = np.ones(height, bool)
    singles = []
    start = 0
    for node in inputs:
        places = np.arange(node.size)
        probes = np.zeros((2, width))
        own = probes[:, start : start + node.size]
        own[:] = HUGE * places ** [[0], [1]]
        weight, moment = (evaluate_rows(program, probes) - offset) / HUGE
        place = np.nan_to_num(moment / weight).clip(0, node.size - 1).round().astype(int)
        for bit in range((node.size - 1).bit_length()):
            own[:] = HUGE * (1 + rng.random(node.size)) * (places >> bit & 1 != [[0], [1]])
            is_single &= evaluate_rows(program, probes)[place >> bit & 1, rows] == offset
        singles.append((weight, start + place))
        start += node.size
    entries = [(weight[is_single], rows[is_single], place[is_single]) for weight, place in singles]
    entries.append((offset, rows, np.full(height, width)))

    dense = rows[~is_single]
    if len(dense) * width > MAX_ENTRIES:
        raise UnsupportedError(
            f"This needs a dense matrix of {len(dense):,} by {width:,}, past the limit of "
            f"{MAX_ENTRIES:,} entries."
        )
    if len(dense):
        reverse = reverse_program(outputs, inputs)
        for piece in pieces(len(dense), NUMBERS_AT_ONCE // (height + width)):
            block = evaluate_rows(reverse, 1.0 * (dense[piece, None] == rows))
            row, column = np.nonzero(block)
            entries.append((block[row, column], dense[piece][row], column))
    values, row, column = map(np.concatenate, zip(*entries, strict=True))
    matrix = scipy.sparse.csr_array((values, (row, column)), (height, width + 1))
    matrix.eliminate_zeros()
    return matrix
