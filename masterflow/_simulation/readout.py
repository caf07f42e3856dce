"""What is measured at a recorded step, as a program that the kernel can run."""

import numpy as np

from masterflow._expression.arrays import rows
from masterflow._expression.graph import Node, Program, apply, as_node
from masterflow._numerics.arrays import Floats
from masterflow._problem import Request


def readout(request: Request) -> Program:
    """From a finite state to its slot, as in `Request.slots_of`, then the kept quantities."""
    state = request.graph.new_inputs()
    values = dict(zip(request.quantities.shapes, request.arrays(state), strict=True))
    binned = request.components(state, (axis.component for axis in request.axes))
    slot = as_node(0.0)
    is_inside = as_node(True)
    for axis, cells, value in zip(request.axes, request.cells, binned, strict=True):
        cell = _count_up_to(axis.thresholds, value.node) - 1
        slot = slot * cells + cell
        is_inside = apply(
            "logical_and",
            apply("logical_and", is_inside, apply("less", -1, cell)),
            apply("less", cell, cells),
        )
    slot = apply("where", is_inside, slot, request.slots - 1)
    return Program.of(state, [slot, *(values[name] for name in request.reported.shapes)])


@np.errstate(all="ignore")  # edges may be as large as floats go
def _count_up_to(edges: Floats, x: Node) -> Node:
    """How many edges are at most x; 0 or less for NaN.

    It guesses the nearest edge as if all were evenly spaced. Then it bisects over as wide a range
    as that guess can be off, which is a single step if they are.
    """
    finite = np.flatnonzero(np.isfinite(edges))
    first = finite[0] if len(finite) else 0
    last = len(edges) - 1
    origin = np.nan_to_num(edges[first])
    density = (len(finite) - 1) / (edges[finite].max(initial=origin) - origin)
    if not 0 < density < np.inf:
        density = 1.0
    guesses = np.clip(np.floor((edges - origin) * density + (first + 0.5)), 0, last)
    errors = np.arange(len(edges)) - guesses
    least = int(errors.min())
    halvings = int(np.ptp(errors) + 1).bit_length()
    table = np.concatenate([np.full(-least, -np.inf), edges, np.full(2**halvings, np.nan)])
    guess = apply("floor", (x - origin) * density + (first + 0.5))
    count = apply("where", apply("less", 0, guess), apply("minimum", guess, last), 0.0)
    for step in 2 ** np.arange(halvings)[::-1]:
        edge = rows(table, count + (step - 1))
        count = apply("where", apply("less_equal", edge, x), count + step, count)
    return count + least
