"""The expression graph, and programs: graphs put in order for a reader to run through.

A node is an array, and a scalar is one of shape (). Beside the entries of `OPERATIONS`, and the
primitives of `arrays`, there are five kinds of node. Only scalar graphs have lookups and items.

========  ============================================  ====================
name      value                                         payload
========  ============================================  ====================
input     given by the reader's caller                  what the maker likes
constant  a number                                      the number
lookup    ``table[operand, column]``                    (table, column)
call      all results of a function that is not traced  `Opaque`
item      one result of a call                          its position
========  ============================================  ====================
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np

from masterflow._expression.operations import OPERATIONS

Shape = tuple[int, ...]
T = TypeVar("T")

# Called for each new node while a user's function is traced, so that a huge one can be stopped.
ON_NEW_NODE: ContextVar[Callable[[], None] | None] = ContextVar("on_new_node", default=None)

_COMPARED_ENTRIES = 64  # of an array of constants, by `kinds_of`; all would be slow for a table


class Symbolic(float):
    """The payload of a constant that is a SymPy expression, or a kernel's blank.

    The float only stands in for it.
    """

    expression: Any

    def __new__(cls, stand_in: float, expression: Any = None) -> Symbolic:
        value = super().__new__(cls, stand_in)
        value.expression = expression
        return value


def _operator(name: str, *, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


class Node:
    """One array or scalar. Nodes are compared by identity, and their arithmetic is `apply`."""

    __slots__ = ("name", "operands", "payload", "shape")
    __match_args__ = ("name", "operands", "payload")

    def __init__(
        self, name: str, operands: tuple[Node, ...] = (), payload: Any = None, shape: Shape = ()
    ) -> None:
        self.name = name
        self.operands = operands
        self.payload = payload
        self.shape = shape
        if count := ON_NEW_NODE.get():
            count()

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __radd__ = _operator("add", reflected=True)
    __rsub__ = _operator("subtract", reflected=True)
    __rmul__ = _operator("multiply", reflected=True)
    __rtruediv__ = _operator("divide", reflected=True)

    def __neg__(self) -> Node:
        return apply("negative", self)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value")

    def on(self, operands: Iterable[Node]) -> Node:
        """The same operation, on other operands of the same shapes."""
        return Node(self.name, tuple(operands), self.payload, self.shape)

    @property
    def is_number(self) -> bool:
        """Whether it is a scalar constant, and not a symbol."""
        return self.name == "constant" and not self.shape and not isinstance(self.payload, Symbolic)

    @property
    def is_square(self) -> bool:
        """Whether it is the product of a node with itself."""
        return self.name == "multiply" and self.operands[0] is self.operands[1]

    @property
    def size(self) -> int:
        """The number of its entries."""
        return math.prod(self.shape)

    @property
    def is_truth_value(self) -> bool:
        """Whether NumPy would hold this value as a bool."""
        if self.name in ("where", "choose"):
            return all(option.is_truth_value for option in self.operands[1:])
        return self.name in TESTS or (self.name == "constant" and isinstance(self.payload, bool))


TESTS = {name for name, operation in OPERATIONS.items() if operation.is_test}


def operation_of(node: Node | Instruction) -> Any:
    """For a reduction or a scan, the name of the operation that it repeats; else its own name."""
    if node.name == "reduce":
        return node.payload[0]
    return node.payload if node.name == "scan" else node.name


def new_inputs(count: int) -> list[Node]:
    """Scalar input nodes."""
    return [Node("input") for _ in range(count)]


def as_node(value: Any) -> Node:
    """A node as it is, or a number as a constant."""
    if isinstance(value, Node):
        return value
    is_bool = isinstance(value, bool | np.bool_)
    return Node("constant", payload=bool(value) if is_bool else float(value))


def apply(name: str, *operands: Any) -> Node:
    """The node for an entry of `OPERATIONS`. Its operands are scalars, or have one shape.

    Only an operation on constants alone is folded. ``0 * x`` would hide a NaN, and a graph whose
    shape does not depend on its numbers lets a whole sweep share one kernel.
    """
    nodes = tuple(map(as_node, operands))
    if not all(node.is_number for node in nodes):
        return Node(name, nodes, None, max(node.shape for node in nodes))
    with np.errstate(all="ignore"):
        value = OPERATIONS[name].numpy(*(np.float64(node.payload) for node in nodes))
    return as_node(bool(value) if name in TESTS else value)


def walk(outputs: Iterable[Node], stop: Container[Node] = ()) -> Iterator[Node]:
    """Every node that the outputs need, once, after its operands; no further back than ``stop``."""
    seen: set[Node] = set()
    pending = [(node, False) for node in outputs][::-1]
    while pending:  # a long sum is too deep for recursion
        node, operands_done = pending.pop()
        if operands_done:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if node not in stop:
                pending.extend((operand, False) for operand in reversed(node.operands))


def fold(
    outputs: Iterable[Node],
    rule: Callable[[Node, list[T]], T],
    given: Mapping[Node, T] = MappingProxyType({}),
) -> dict[Node, T]:
    """A value for each node of the `walk`: the given one, or ``rule(node, those of operands)``."""
    found: dict[Node, T] = {}
    for node in walk(outputs, given):
        if node in given:
            found[node] = given[node]
        else:
            found[node] = rule(node, [found[x] for x in node.operands])
    return found


def rebuilt(outputs: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """The outputs after a change, which takes each node and its copy on the changed operands."""

    def changed(node: Node, operands: list[Node]) -> Node:
        return change(node, node if tuple(operands) == node.operands else node.on(operands))

    new = fold(outputs, changed)
    return [new[x] for x in outputs]


def kinds_of(outputs: Iterable[Node]) -> dict[Node, int]:
    """A number for each node, the same for those that are spelt alike (value numbering)."""
    numbers: dict[object, int] = {}

    def kind(node: Node, operands: list[int]) -> int:
        if node.name in ("add", "multiply"):
            operands.sort()
        payload = node.payload
        if isinstance(payload, np.ndarray):
            payload = payload.flat[:: payload.size // _COMPARED_ENTRIES + 1].tobytes()
        is_unique = node.name in ("input", "lookup")
        key = node if is_unique else (node.name, *operands, payload, node.shape)
        return numbers.setdefault(key, len(numbers))

    return fold(outputs, kind)


def inputs_of(outputs: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The input nodes, and the nodes of ``stop``, on which the outputs depend."""
    return [node for node in walk(outputs, stop) if node.name == "input" or node in stop]


class Instruction(NamedTuple):
    """A node whose operands are positions in a program."""

    name: str
    operands: tuple[int, ...]
    payload: Any


@attrs.frozen(eq=False, slots=False)
class Program:
    """A function of nodes. The first ``inputs`` instructions are its inputs."""

    inputs: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    shapes: tuple[Shape, ...]  # at each position
    arrays: Program | None = None  # the program of which this one is the scalars

    @classmethod
    def of(cls, inputs: Sequence[Node], outputs: Iterable[Node]) -> Program:
        """Order the nodes between inputs and outputs, computing each repeated one once."""
        outputs = list(outputs)
        instructions = [Instruction("input", (), None)] * len(inputs)
        shapes = [node.shape for node in inputs]
        known: dict[object, int] = {}

        def place(node: Node, operands: list[int]) -> int:
            assert node.name != "input", "the outputs need an input that was not given"
            instruction = Instruction(node.name, tuple(operands), node.payload)
            is_unique = node.name in ("constant", "lookup", "call")
            key = node if is_unique else (instruction, node.shape)
            position = known.setdefault(key, len(instructions))
            if position == len(instructions):
                instructions.append(instruction)
                shapes.append(node.shape)
            return position

        positions = fold(outputs, place, {node: k for k, node in enumerate(inputs)})
        results = tuple(positions[node] for node in outputs)
        return cls(len(inputs), tuple(instructions), results, tuple(shapes))

    def body(self) -> Iterator[tuple[int, Instruction]]:
        """The instructions after the inputs, with their positions."""
        return enumerate(self.instructions[self.inputs :], self.inputs)

    @np.errstate(all="ignore")  # callers look for inf and NaN, and say what they mean
    def run(
        self, inputs: Iterable[Any], step: Callable[[Program, int, list[Any]], Any]
    ) -> list[Any]:
        """The outputs, if ``step(program, position, operands)`` gives each value.

        Each value is dropped after its last use.
        """
        values = list(inputs)
        assert len(values) == self.inputs
        last_use = self.last_use
        for position, instruction in self.body():
            operands = instruction.operands
            values.append(step(self, position, [values[k] for k in operands]))
            for k in operands:
                if last_use[k] == position:
                    values[k] = None
        return [values[k] for k in self.outputs]

    def inline(self, inputs: Sequence[Node]) -> list[Node]:
        """The outputs as new nodes, computed from other inputs."""
        _, nodes = self.nodes(inputs)
        return [nodes[k] for k in self.outputs]

    def new_inputs(self) -> list[Node]:
        """Input nodes of the shapes that it takes."""
        return [Node("input", shape=shape) for shape in self.shapes[: self.inputs]]

    def nodes(self, inputs: Sequence[Node] | None = None) -> tuple[list[Node], list[Node]]:
        """The inputs, which by default are new ones, and a new node for each position."""
        if inputs is None:
            inputs = self.new_inputs()
        nodes = list(inputs)
        assert len(nodes) == self.inputs
        for position, (name, operands, payload) in self.body():
            own = tuple(nodes[k] for k in operands)
            nodes.append(Node(name, own, payload, self.shapes[position]))
        return list(inputs), nodes

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """For each position, that of the last instruction to read it; outputs are read last."""
        last = {k: position for position, step in self.body() for k in step.operands}
        return last | dict.fromkeys(self.outputs, len(self.instructions))

    @functools.cached_property
    def calls(self) -> list[Any]:
        """The `Opaque` functions that it calls."""
        return [step.payload for step in self.instructions if step.name == "call"]

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """The numbers of scalars in all the inputs, and in all the outputs."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return sum(sizes[: self.inputs]), sum(sizes[k] for k in self.outputs)
