"""Rewrite a scalar program so that it shows where it jumps or bends as some of its inputs vary.

Afterwards, every such place is a zero of a *form* inside ``sign(form)``, or a whole value of one
inside a rounding such as ``floor``. Forms are as simple as can be: ``sign(x * (e - x * w))`` has
the two forms x and ``e - x * w``.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from masterflow._expression.graph import Node, Program, apply, as_node, new_inputs
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.structure import dependencies, mask_of


def _rewritten(
    program: Program, inputs: list[Node], change: Callable[[int, Node], Node]
) -> Program:
    """``change`` takes each position, and its node on the changed operands."""
    nodes: list[Node] = []
    for position, (name, operands, payload) in enumerate(program.instructions):
        if name == "input":
            node = inputs[position]
        else:
            node = Node(name, tuple(nodes[k] for k in operands), payload)
        nodes.append(change(position, node))
    return Program.of(inputs, [nodes[k] for k in program.outputs])


def specialised(program: Program, known: Mapping[int, float]) -> Program:
    """With some inputs fixed, and without the branches that are then never taken."""

    def simplified(position: int, node: Node) -> Node:
        match node:
            case Node("where", [test, if_true, if_false]) if test.is_number:
                return if_true if test.payload else if_false
            case Node("lookup", [row], [table, column]) if row.is_number:
                return as_node(table[int(row.payload), column])
            case Node(name, operands) if name in OPERATIONS:
                return apply(name, *operands)
        return as_node(known.get(position, node))

    return _rewritten(program, new_inputs(program.inputs), simplified)


def in_sign_form(program: Program, varying: Collection[int]) -> Program:
    """The same function, with each test of the inputs ``varying`` reading the signs of forms."""

    @functools.cache
    def sign(node: Node) -> Node:
        match node:
            case _ if node.name == "sign" or node.is_truth_value:
                return node
            case Node("multiply" | "negative", operands):
                return apply(node.name, *map(sign, operands))
            case Node("divide", [a, b]):
                return apply("sign", sign(a) / sign(b))
            case Node("where", [test, a, b]):
                return apply("where", test, sign(a), sign(b))
            case Node("tanh" | "arctan" | "expm1", [x]):
                return sign(x)
        return apply("sign", node)

    @functools.cache
    def order(a: Node, b: Node) -> Node:
        """The sign of ``a - b``."""
        if a.name == "where":
            test, if_true, if_false = a.operands
            return apply("where", test, order(if_true, b), order(if_false, b))
        if b.name == "where" or (a.is_number and not b.is_number):
            return -order(b, a)
        return sign(a if b.is_number and b.payload == 0 else a - b)

    def by_side(side: Node, above: Node, below: Node) -> Node:
        below_or_nan = apply("where", apply("less_equal", side, 0.0), below, side)
        return apply("where", apply("less", 0.0, side), above, below_or_nan)

    masks = dependencies(program, through_jumps=False)
    wanted = mask_of(varying)

    def with_signs(position: int, node: Node) -> Node:
        if any(masks[k] & wanted for k in program.instructions[position].operands):
            match node.name, node.operands:
                case "sign", [x]:
                    return sign(x)
                case "less" | "less_equal" | "equal" | "not_equal", [a, b]:
                    return apply(node.name, order(a, b), 0.0)
                case "absolute", [x]:
                    return apply("where", apply("less", sign(x), 0.0), -x, x)
                case "maximum", [a, b]:
                    return by_side(order(a, b), a, b)
                case "minimum", [a, b]:
                    return by_side(order(a, b), b, a)
        return node

    return _rewritten(program, new_inputs(program.inputs), with_signs)


def switches(program: Program, varying: Collection[int]) -> list[int]:
    """The positions of the signs and roundings that those inputs move, once `in_sign_form`."""
    masks = dependencies(program, through_jumps=False)
    wanted = mask_of(varying)
    return [
        position
        for position, (name, operands, _) in program.body()
        if name in ("sign", "floor", "trunc", "rint") and masks[operands[0]] & wanted
    ]


def continued(
    program: Program, state: Sequence[float], blurring: Collection[int]
) -> Program | None:
    """With each test of the first inputs decided as at ``state``: what a Taylor series there sums.

    Tests that also read the inputs ``blurring`` are left alone. None if there are no others.
    """
    own = range(len(state))
    program = in_sign_form(program, own)
    masks = dependencies(program)
    decided = {k for k in switches(program, own) if not masks[k] & mask_of(blurring)}
    if not decided:
        return None
    inputs = new_inputs(program.inputs)
    _, at_state = program.nodes([*map(as_node, state), *inputs[len(state) :]])
    return _rewritten(program, inputs, lambda k, node: at_state[k] if k in decided else node)
