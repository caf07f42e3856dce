"""What can be read off a program without running it: degrees, kinks and jumps."""

from collections.abc import Collection

from masterflow._expression.graph import Instruction, Program
from masterflow._expression.operations import OPERATIONS, Form


def form_of(instruction: Instruction) -> Form | None:
    """The form of an operation; None for an untraced call, about which nothing is known."""
    name, _, payload = instruction
    if name in ("reduce", "scan"):  # a long product is taken for no polynomial
        name = payload if name == "scan" else payload[0]
        return Form.SMOOTH if name == "multiply" else OPERATIONS[name].form
    if name in OPERATIONS:
        return OPERATIONS[name].form
    others = {"lookup": Form.JUMP, "call": None, "solve": Form.SMOOTH, "cholesky": Form.SMOOTH}
    return others.get(name, Form.SUM)


def dependencies(program: Program, *, through_jumps: bool = True) -> list[int]:
    """For each position, the inputs that it depends on, as the bits of an integer."""
    masks = [1 << k for k in range(program.inputs)]
    for _, instruction in program.body():
        masks.append(0)
        form, operands = form_of(instruction), instruction.operands
        if not through_jumps and form in (Form.JUMP, Form.SELECTION):
            operands = operands[1:] if form is Form.SELECTION else ()
        for k in operands:
            masks[-1] |= masks[k]
    return masks


def mask_of(inputs: Collection[int]) -> int:
    """Inputs as the bits of an integer."""
    return sum(1 << k for k in inputs)


def _bits(mask: int) -> set[int]:
    return {k for k in range(mask.bit_length()) if mask >> k & 1}


def used_inputs(program: Program) -> set[int]:
    """The inputs on which some output depends."""
    return {k for k in program.last_use if k < program.inputs}


def non_stepwise_inputs(program: Program) -> set[int]:
    """The inputs that move an output continuously, and not only by steps."""
    masks = dependencies(program, through_jumps=False)
    return set().union(*map(_bits, {masks[k] for k in program.outputs}))


def inputs_through(program: Program, form: Form | None) -> set[int]:
    """The inputs that pass through an operation of this form (None: an untraced call)."""
    masks, found = dependencies(program), 0
    for position, instruction in program.body():
        if form_of(instruction) is form:
            found |= masks[position]
        elif form is Form.JUMP and form_of(instruction) is Form.SELECTION:
            found |= masks[instruction.operands[0]]
    return _bits(found)


def non_polynomial_inputs(program: Program) -> set[int]:
    """The inputs in which the outputs are not polynomials."""
    masks, found = dependencies(program), 0
    for position, instruction in program.body():
        form = form_of(instruction)
        if form is Form.QUOTIENT:
            found |= masks[instruction.operands[1]]
        elif form is Form.SELECTION:
            found |= masks[instruction.operands[0]]
        elif form not in (Form.SUM, Form.PRODUCT):
            found |= masks[position]
        elif instruction.name in ("view", "write"):
            for index in instruction.operands[1 + (instruction.name == "write") :]:
                found |= masks[index]
    return _bits(found)


def degree(program: Program, variables: Collection[int]) -> int:
    """An upper bound on the outputs' total degree in inputs that enter polynomially."""
    degrees = [int(k in variables) for k in range(program.inputs)]
    for _, instruction in program.body():
        operands = [degrees[k] for k in instruction.operands]
        is_product = form_of(instruction) is Form.PRODUCT
        degrees.append(sum(operands) if is_product else max(operands, default=0))
    return max((degrees[k] for k in program.outputs), default=0)
