"""Rewrite an array graph so that loops along its arrays do less work."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from masterflow._backend.jit import WIDTH
from masterflow._expression.arrays import (
    IDENTITIES,
    Window,
    broadcast,
    concatenate,
    constant,
    elementwise,
    placed,
    uniform,
    view,
    write,
)
from masterflow._expression.graph import Node, Program, Shape, apply, as_node, rebuilt, walk
from masterflow._expression.operations import OPERATIONS, Form

DEEPEST = 48  # operations within one another, which are followed by recursion
CONTRACTED = ("ab + c", "ab - c", "c - ab")
_LONG = 64  # entries, which pay for a reciprocal, or for code that is particular to a 0 or a 1
_SPARSE = 8  # a step that changes less than this share of an array changes it in place
Entries = tuple[Shape, Window, tuple[Node, ...]]  # as for a view


def _uses(outputs: list[Node]) -> Counter[Node]:
    return Counter([*outputs, *(x for node in walk(outputs) for x in node.operands)])


def _only_at(node: Node, entries: Entries, may_enter: Callable[[Node], bool]) -> Node:
    """A view of a node, with elementwise work done only on the entries that are seen."""
    shape, window, indices = entries
    done: dict[Node, Node] = {}

    def seen(x: Node, depth: int) -> Node:
        if x.shape and x not in done:
            if x.name in OPERATIONS and depth < DEEPEST and may_enter(x):
                done[x] = elementwise(x.name, *(seen(own, depth + 1) for own in x.operands))
            else:
                done[x] = view(x, shape, window, *indices)
        return done.get(x, x)

    return seen(node, 0)


def _one_hot(mask: Node) -> list[Entries] | None:
    """For ``np.arange(n) == index``. An index that matches nothing looks at a false entry."""
    for numbers, index in (mask.operands, mask.operands[::-1]) if mask.name == "equal" else ():
        is_range = numbers.name == "constant" and numbers.shape and not index.shape
        if is_range and np.array_equal(numbers.payload.ravel(), np.arange(mask.size)):
            within = apply("minimum", apply("floor", index), mask.size - 1)
            safe = apply("where", apply("less", 0, index), within, 0.0)
            return [((), Window(0, (), ((mask.size, 1),)), (safe,))]
    return None


def _is_zero(node: Node) -> bool:
    return uniform(node).is_number and uniform(node).payload == 0


def _support(q: Node) -> tuple[list[Entries], list[Node]] | None:
    """The entries outside which an array is 0, if they are known; and the writes that fill them.

    A scalar factor that is inf or NaN spoils these entries too, so the member still diverges.
    """
    while q.name in ("negative", "multiply", "divide", "where"):
        first, *others = q.operands
        if q.name == "where" and first.shape:
            found = _one_hot(first) if _is_zero(others[1]) else None
            return (found, []) if found else None
        if q.name == "where":  # a guard
            if not (others[1].is_number and math.isnan(others[1].payload)):
                return None
            first, others = others[0], []
        elif q.name == "multiply" and not first.shape:
            first, others = others[0], [first]
        if any(x.shape for x in others):
            return None
        q = first
    if found := _one_hot(q):
        return found, []
    writes = []
    while q.name == "write":
        writes.append(q)
        q = q.operands[0]
    entries = [(x.operands[1].shape, x.payload[0], x.operands[2:]) for x in writes]
    return (entries, writes) if writes and _is_zero(q) else None


def _sparse_steps(inputs: list[Node], outputs: list[Node]) -> list[Node]:
    """Where ``old + gain * q`` changes few entries, write just those. Returns new inputs.

    Each of those is an array of zeros in which q is built. Its output wipes it again.
    """
    blanks: dict[Node, Node] = {}  # by the first write into each
    for k, (old, new) in enumerate(list(zip(inputs, outputs, strict=False))):
        is_step = new.name == "add" and new.shape and new.operands[0] is old
        if not (is_step and (found := _support(new.operands[1]))):
            continue
        entries, writes = found
        if _SPARSE * sum(math.prod(shape) for shape, *_ in entries) > old.size:
            continue
        outputs[k] = old
        for own in entries:
            outputs[k] = write(outputs[k], _only_at(new, own, lambda _: True), own[1], *own[2])
        if writes and writes[-1] not in blanks:
            blanks[writes[-1]], wiped = Node("input", shape=old.shape), writes[0]
            for shape, window, indices in entries:
                wiped = write(wiped, broadcast(as_node(0.0), shape), window, *indices)
            outputs.append(wiped)

    def on_blank(node: Node, copy: Node) -> Node:
        if node not in blanks:
            return copy
        return Node("write", (blanks[node], *copy.operands[1:]), copy.payload, copy.shape)

    outputs[:] = rebuilt(outputs, on_blank)
    return list(blanks.values())


def _has_ties(state: list[Node], outputs: list[Node]) -> bool:
    """Whether the last bit of a result could decide a test or a floor, now or at a later step."""
    reached = set(state)
    for node in walk(outputs):
        if node.name == "divide" or not reached.isdisjoint(node.operands):
            reached.add(node)
    return any(x.name in OPERATIONS and OPERATIONS[x.name].form is Form.JUMP for x in reached)


def _quotient(a: Node, b: Node, has_ties: bool) -> Node:
    """An array over a scalar, from its reciprocal, which must not overflow."""
    if b.is_number and 1e-300 < abs(b.payload) < 1e300:
        if abs(math.frexp(b.payload)[0]) == 0.5 or not has_ties:
            return a * (1.0 / b)
    else:
        scale = apply("where", apply("less", apply("absolute", b), 1e-300), 2.0**100, 1.0)
        a, b = a * scale, b * scale
    return Node("quotient", (a, b, 1.0 / b), None, a.shape)


def _contracted(outputs: list[Node]) -> list[Node]:
    """``a * b + c`` in one instruction, where nothing but more of the kind is done to it.

    Elsewhere the product must be rounded, or the root of ``square - x * x`` could be NaN.
    """
    others = (node for node in walk(outputs) if node.name not in ("add", "subtract", "multiply"))
    rounded = set(walk(x for node in others for x in node.operands))
    uses = _uses(outputs)

    def contract(node: Node, copy: Node) -> Node:
        products = [k for k, x in enumerate(node.operands) if x.name == "multiply"]
        if node in rounded or node.name not in ("add", "subtract") or len(products) != 1:
            return copy  # two products are rounded alike, which keeps a matrix symmetric
        (k,) = products
        if uses[node.operands[k]] > 1 or node.operands[k].shape != node.shape:
            return copy
        (a, b), c = copy.operands[k].operands, copy.operands[1 - k]
        name = CONTRACTED[(node.name == "subtract") * (1 + k)]
        return Node(name, (a, b, c), None, node.shape)

    return rebuilt(outputs, contract)


def _factorised(name: str, *blocks: Node) -> tuple[Node, Shape]:
    """Matrices side by side, in rows of whole vectors, after a routine; and their strides."""
    *lead, _ = blocks[0].shape
    padding = broadcast(as_node(0.0), (*lead, -sum(x.shape[-1] for x in blocks) % WIDTH))
    joined = concatenate([*blocks, padding], len(lead))
    return Node(name, (joined,), None, joined.shape), Window.whole(joined.shape).strides


def _cholesky(a: Node) -> Node:
    *lead, row, column = range(len(a.shape))
    upper, strides = _factorised("cholesky", placed(a, a.shape, [*lead, column, row]))
    n, width = upper.shape[-2:]
    lower = view(upper, a.shape, Window(0, (*strides[:-2], 1, width)))
    last = view(upper, a.shape, Window((n - 1) * (width + 1), (*strides[:-2], 0, 0)))
    return elementwise("where", constant(np.tri(n)), lower, as_node(0.0)) + (last - last)


def lowered(program: Program, carried: int) -> Program:
    """The same function. Its first ``carried`` inputs are replaced by its outputs at each step.

    It may have more outputs, and as many more inputs at the end, which start at 0 and are carried.
    """
    inputs, nodes = program.nodes()
    outputs = [nodes[k] for k in program.outputs]
    blanks = _sparse_steps(inputs[:carried], outputs)
    uses = _uses(outputs)
    shared: set[Node] = set()
    has_ties = _has_ties(inputs[:carried], outputs)

    def narrow(node: Node, copy: Node) -> Node:
        if copy.name == "view" and copy.size <= copy.operands[0].size and copy.operands[0].shape:
            entries = copy.shape, copy.payload, copy.operands[1:]
            copy = _only_at(copy.operands[0], entries, lambda x: x not in shared)
        elif copy.name == "guard":
            copy = copy.operands[0]
        if uses[node] > 1:
            shared.add(copy)
        return copy

    def replace(_: Node, node: Node) -> Node:
        if node.name == "divide" and node.size >= _LONG and not node.operands[1].shape:
            return _quotient(node.operands[0], node.operands[1], has_ties)
        if node.name in ("add", "multiply") and node.size >= _LONG:
            for x, other in (node.operands, node.operands[::-1]):
                if other.is_number and other.payload == IDENTITIES[node.name]:
                    return x
        if node.name == "solve":
            solved, strides = _factorised("solve", *node.operands)
            return view(solved, node.shape, Window(node.shape[-2], strides))
        return _cholesky(*node.operands) if node.name == "cholesky" else node

    outputs = rebuilt(rebuilt(outputs, narrow), replace)
    return Program.of(inputs + blanks, outputs if has_ties or not carried else _contracted(outputs))
