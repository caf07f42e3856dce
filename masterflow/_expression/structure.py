"""What can be read off a graph without running it: dependencies, degrees, kinks and jumps."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from masterflow._expression.graph import Instruction, Node, Program, inputs_of, operation_of, walk
from masterflow._expression.operations import OPERATIONS, Form

_FORMS: dict[str, Form | None] = {name: x.form for name, x in OPERATIONS.items()}
_FORMS |= {"lookup": Form.JUMP, "argsort": Form.JUMP, "sort": Form.KINK}
_FORMS |= dict.fromkeys(["solve", "cholesky", "det", "slogdet"], Form.SMOOTH)
_FORMS |= dict.fromkeys(["call", "svd", "eigh", "qr"])  # they have no slope, and may jump unseen


def form_of(node: Node | Instruction) -> Form | None:
    """The form of an operation; None if nothing is known of it, as of an untraced call."""
    operation = operation_of(node)
    if operation == "multiply" and node.name != operation:
        return Form.SMOOTH  # a product along an axis is taken for no polynomial
    return _FORMS.get(operation, Form.SUM)  # the other primitives only move entries


def is_transparent(program: Program) -> bool:
    """Whether the form of each operation is known, and so is its slope."""
    return all(map(form_of, program.instructions))


def coefficients(node: Node | Instruction) -> tuple[Any, ...]:
    """The operands in which a node is no polynomial."""
    match node.name:
        case "view" | "divide":
            return node.operands[1:]
        case "write":
            return node.operands[2:]
        case "where" | "choose" | "solve":
            return node.operands[:1]
    return () if form_of(node) in (Form.SUM, Form.PRODUCT) else node.operands


def _degree(node: Node | Instruction, found: Any) -> Any:
    """From the degrees that were ``found`` for its operands, if its coefficients are constant."""
    own = [found[x] for x in node.operands]
    return sum(own) if node.name == "multiply" else max(own, default=0)


def degree(program: Program, variables: Collection[int]) -> int:
    """An upper bound on the outputs' total degree in those variables that enter polynomially."""
    found = [int(k in variables) for k in range(program.inputs)]
    for _, instruction in program.body():
        found.append(_degree(instruction, found))
    return max((found[k] for k in program.outputs), default=0)


def degrees(outputs: Iterable[Node], variables: Iterable[Node]) -> dict[Node, float]:
    """A bound on each node's total degree, with operands first; inf where it is no polynomial."""
    variables = set(variables)
    found: dict[Node, float] = {}
    for node in walk(outputs, variables):
        if node in variables:
            found[node] = 1
        elif any(found[x] for x in coefficients(node)):
            found[node] = math.inf
        else:
            found[node] = _degree(node, found)
    return found


def functions_of(inputs: Collection[Node], outputs: Sequence[Node]) -> list[Node]:
    """The last nodes before the outputs that read some of these inputs, and no other."""
    own = degrees(outputs, inputs)
    others = degrees(outputs, [x for x in inputs_of(outputs) if x not in inputs])
    alone = {x for x in own if own[x] and not others[x]}
    return [x for x in walk(outputs, alone) if x in alone]


def mask_of(inputs: Iterable[int]) -> int:
    """Inputs as the bits of an integer."""
    return sum(1 << k for k in inputs)


def _union(masks: list[int], positions: Iterable[int]) -> int:
    mask = 0
    for k in positions:
        mask |= masks[k]
    return mask


def dependencies(program: Program, *, through_jumps: bool = True) -> list[int]:
    """For each position, the mask of the inputs on which it depends, or depends continuously."""
    masks = [1 << k for k in range(program.inputs)]
    for _, instruction in program.body():
        operands = instruction.operands
        if not through_jumps:
            match form_of(instruction):
                case Form.JUMP:
                    operands = ()
                case Form.SELECTION:
                    operands = operands[1:]
        masks.append(_union(masks, operands))
    return masks


def _inputs_at(masks: list[int], positions: Iterable[int]) -> set[int]:
    mask = _union(masks, positions)
    return {k for k in range(mask.bit_length()) if mask >> k & 1}


def used_inputs(program: Program) -> set[int]:
    """The inputs on which some output depends."""
    return {k for k in program.last_use if k < program.inputs}


def non_stepwise_inputs(program: Program) -> set[int]:
    """The inputs that move an output continuously, and not only by steps."""
    return _inputs_at(dependencies(program, through_jumps=False), program.outputs)


def inputs_through(program: Program, form: Form | None) -> set[int]:
    """The inputs that pass through an operation of this form (None: an unknown one)."""
    positions = [k for k, x in program.body() if form_of(x) is form]
    if form is Form.JUMP:  # a selection jumps with its test
        positions += [x.operands[0] for x in program.instructions if x.name in ("where", "choose")]
    return _inputs_at(dependencies(program), positions)


def non_polynomial_inputs(program: Program) -> set[int]:
    """The inputs in which the outputs are not polynomials."""
    positions = (k for x in program.instructions for k in coefficients(x))
    return _inputs_at(dependencies(program), positions)


def is_affine_in(program: Program, inputs: set[int]) -> bool:
    """Whether the outputs are, in all of these inputs together."""
    return not inputs & non_polynomial_inputs(program) and degree(program, inputs) <= 1
