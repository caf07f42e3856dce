"""Rewrite a program so that it shows where it jumps or bends as some of its inputs vary.

Afterwards, every such place is a zero of a *form* inside ``sign(form)``, or a whole value of one
inside ``floor`` and its kin. Forms are as simple as can be: ``sign(x * (e - x * w))`` has the two
forms x and ``e - x * w``.
"""

import functools
from collections.abc import Collection, Mapping, Sequence

from masterflow._expression.graph import Node, Program, apply, as_node, new_inputs
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.structure import dependencies, mask_of

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_ROUNDINGS = ("floor", "trunc", "rint")
_SAME_SIGN = ("tanh", "arctan", "expm1")


def specialised(program: Program, known: Mapping[int, float]) -> Program:
    """With some inputs fixed, and without the branches that are then never taken."""
    inputs = new_inputs(program.inputs)
    nodes = [as_node(known[k]) if k in known else node for k, node in enumerate(inputs)]
    for _, (name, positions, payload) in program.body():
        operands = tuple(nodes[k] for k in positions)
        if name == "where" and operands[0].is_number:
            nodes.append(operands[1 if operands[0].payload != 0 else 2])
        elif name == "lookup" and operands[0].is_number:
            nodes.append(as_node(payload[0][int(operands[0].payload), payload[1]]))
        else:
            nodes.append(
                apply(name, *operands) if name in OPERATIONS else Node(name, operands, payload)
            )
    return Program.of(inputs, [nodes[k] for k in program.outputs])


def in_sign_form(program: Program, varying: Collection[int]) -> Program:
    """The same function, with each test of the inputs ``varying`` reading the signs of forms."""

    @functools.cache
    def sign(node: Node) -> Node:
        name, operands = node.name, node.operands
        if name == "sign" or node.is_truth_value:
            return node
        if name in ("multiply", "negative"):
            return apply(name, *map(sign, operands))
        if name == "divide":
            return apply("sign", sign(operands[0]) / sign(operands[1]))
        if name == "where":
            return apply(name, operands[0], *map(sign, operands[1:]))
        return sign(operands[0]) if name in _SAME_SIGN else apply("sign", node)

    @functools.cache
    def order(a: Node, b: Node) -> Node:
        """The sign of ``a - b``."""
        if a.name == "where":
            return apply("where", a.operands[0], *(order(x, b) for x in a.operands[1:]))
        if b.name == "where" or (a.is_number and not b.is_number):
            return -order(b, a)
        return sign(a if b.is_number and b.payload == 0 else a - b)

    def rewritten(name: str, operands: tuple[Node, ...]) -> Node | None:
        if name == "sign":
            return sign(operands[0])
        if name in _COMPARISONS:
            return apply(name, order(*operands), 0.0)
        if name == "absolute":
            return apply("where", apply("less", sign(*operands), 0.0), -operands[0], operands[0])
        if name in ("maximum", "minimum"):
            side, (a, b) = order(*operands), operands[:: 1 if name == "maximum" else -1]
            otherwise = apply("where", apply("less_equal", side, 0.0), b, side)  # or NaN
            return apply("where", apply("less", 0.0, side), a, otherwise)
        return None

    moving, wanted = dependencies(program, through_jumps=False), mask_of(varying)
    nodes = new_inputs(program.inputs)
    for _, (name, positions, payload) in program.body():
        operands = tuple(nodes[k] for k in positions)
        new = rewritten(name, operands) if any(moving[k] & wanted for k in positions) else None
        nodes.append(Node(name, operands, payload) if new is None else new)
    return Program.of(nodes[: program.inputs], [nodes[k] for k in program.outputs])


def switches(program: Program, varying: Collection[int]) -> list[int]:
    """The positions of the signs and roundings that those inputs move, once `in_sign_form`."""
    moving, wanted = dependencies(program, through_jumps=False), mask_of(varying)
    steps = ((k, x.operands[0]) for k, x in program.body() if x.name in ("sign", *_ROUNDINGS))
    return [position for position, form in steps if moving[form] & wanted]


def continued(
    program: Program, state: Sequence[float], blurring: Collection[int]
) -> Program | None:
    """With each test of the first inputs decided as at ``state``: what a Taylor series there sums.

    Tests that also read the inputs ``blurring`` are left alone. None if there are no others.
    """
    program = in_sign_form(program, own := range(len(state)))
    masks = dependencies(program)
    if not (decided := {k for k in switches(program, own) if not masks[k] & mask_of(blurring)}):
        return None
    nodes = new_inputs(program.inputs)
    there = [*map(as_node, state), *nodes[len(state) :]]
    for position, (name, operands, payload) in program.body():
        there.append(Node(name, tuple(there[k] for k in operands), payload))
        here = Node(name, tuple(nodes[k] for k in operands), payload)
        nodes.append(there[-1] if position in decided else here)
    return Program.of(nodes[: program.inputs], [nodes[k] for k in program.outputs])
