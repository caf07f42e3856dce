"""Rewrite an array graph so that loops along its arrays do less work.

`lowered` applies these rewrites, in this order.

1. A step ``old + gain * q`` that changes few entries of a table writes just those.
2. A view of elementwise work becomes that work on views: ``(a + b)[i]`` is ``a[i] + b[i]``.
3. An array over a scalar is multiplied by the reciprocal, and ``x + 0`` and ``x * 1`` become x.
   Linear algebra gets the layout that `row_operations` needs.
   Products of matrices get that of `matmul`.
4. ``a * b + c`` becomes one instruction or call, where the change in rounding can decide nothing.
"""

import functools
import math
from collections import Counter
from collections.abc import Container

import numpy as np

from masterflow._backend.jit import WIDTH
from masterflow._backend.matmul import accumulated, as_matmul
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

CONTRACTED = ("ab + c", "ab - c", "c - ab")  # the names of the nodes of rewrite 4
WRITES = ("write", "matmul")  # these may change an array of the state where it lies
DEEPEST = 48  # operations within one another; Python's stack allows recursion through so many

# These were found by trial.
_LONG = 64  # entries, which pay for a reciprocal, or for code that is particular to a 0 or a 1
_SPARSE = 1 / 8  # a step that changes at most this share of an array changes it in place

_TINY = 1e-300  # the reciprocal of a divisor below this is near overflow
_HUGE = 1e300  # and above this, near underflow
_RESCALE = 2.0**100  # lifts any divisor but 0 above `_TINY`, without rounding

Entries = tuple[Shape, Window, tuple[Node, ...]]  # of an array: a view's shape, window and indices


def write_chain(node: Node) -> list[Node]:
    """The node, what it writes into, and so on, down to the first that is no write."""
    chain = [node]
    while chain[-1].name in WRITES:
        chain.append(chain[-1].operands[0])
    return chain


def _uses(outputs: list[Node]) -> Counter[Node]:
    return Counter([*outputs, *(x for node in walk(outputs) for x in node.operands)])


def _only_at(node: Node, entries: Entries, whole: Container[Node] = ()) -> Node:
    """A view of a node, with elementwise work done only on the entries that are seen.

    The nodes in ``whole`` are needed in full anyway.
    """
    shape, window, indices = entries
    views: dict[Node, Node] = {}

    def viewed(x: Node, depth: int) -> Node:
        if x.shape and x not in views:
            if x.name in OPERATIONS and depth < DEEPEST and x not in whole:
                views[x] = elementwise(x.name, *(viewed(y, depth + 1) for y in x.operands))
            else:
                views[x] = view(x, shape, window, *indices)
        return views.get(x, x)

    return viewed(node, 0)


def _is_zero(node: Node) -> bool:
    return uniform(node).is_number and uniform(node).payload == 0


def _unscaled(q: Node) -> Node:
    """An array without its scalar factors, which leave its zeros where they are.

    A factor that is inf or NaN spoils the other entries too, so the member still diverges.
    """
    while True:
        match q:
            case (
                Node("negative", [array])
                | Node("multiply" | "divide", [array, Node(shape=())])
                | Node("multiply", [Node(shape=()), array])
            ):
                q = array
            case Node("where", [Node(shape=()), array, Node(is_number=True, payload=other)]) if (
                math.isnan(other)
            ):
                q = array  # the guard of an index is a factor of 1 or NaN
            case _:
                return q


def _one_hot(q: Node) -> list[Entries]:
    """The one entry of ``np.arange(n) == index``, or of a choice between it and 0; else none."""
    mask = q.operands[0] if q.name == "where" and _is_zero(q.operands[2]) else q
    match mask:
        case Node(
            "equal",
            [Node("constant") as numbers, Node(shape=()) as index]
            | [Node(shape=()) as index, Node("constant") as numbers],
        ) if mask.shape and np.array_equal(np.ravel(numbers.payload), np.arange(mask.size)):
            # An index that matches nothing looks at a false entry.
            within = apply("minimum", apply("floor", index), mask.size - 1)
            safe = apply("where", apply("less", 0, index), within, 0.0)
            return [((), Window(0, (), ((mask.size, 1),)), (safe,))]
    return []


def _with_sparse_steps(state: list[Node], outputs: list[Node]) -> tuple[list[Node], list[Node]]:
    """The outputs after rewrite 1, and new inputs, the *blanks*.

    A rule may build q by writes into ``np.zeros``. To fill that array would touch every entry, so
    it becomes a blank: an array that is carried, and whose output wipes the writes again.
    """
    outputs = list(outputs)
    blanks: dict[Node, Node] = {}  # by the first write into each
    for k, old in enumerate(state):
        new = outputs[k]
        if not (new.name == "add" and new.shape and new.operands[0] is old):
            continue
        *writes, base = write_chain(_unscaled(new.operands[1]))
        if not writes:
            changed = _one_hot(base)
        elif _is_zero(base):
            changed = [(x.operands[1].shape, x.payload[0], x.operands[2:]) for x in writes]
        else:
            continue
        if not changed or sum(math.prod(shape) for shape, *_ in changed) > _SPARSE * old.size:
            continue

        outputs[k] = old
        for entries in changed:
            _, window, indices = entries
            outputs[k] = write(outputs[k], _only_at(new, entries), window, *indices)
        if writes and writes[-1] not in blanks:
            blanks[writes[-1]] = Node("input", shape=old.shape)
            wiped = writes[0]
            for shape, window, indices in changed:
                wiped = write(wiped, broadcast(as_node(0.0), shape), window, *indices)
            outputs.append(wiped)

    def on_blank(node: Node, copy: Node) -> Node:
        return copy.on([blanks[node], *copy.operands[1:]]) if node in blanks else copy

    return rebuilt(outputs, on_blank), list(blanks.values())


def _with_views_first(outputs: list[Node]) -> list[Node]:
    """Rewrite 2."""
    uses = _uses(outputs)
    shared: set[Node] = set()

    def narrowed(node: Node, copy: Node) -> Node:
        if copy.name == "view":
            source = copy.operands[0]
            if source.shape and copy.size <= source.size:
                copy = _only_at(source, (copy.shape, copy.payload, copy.operands[1:]), shared)
        elif copy.name == "guard":
            copy = copy.operands[0]
        if uses[node] > 1:
            shared.add(copy)
        return copy

    return rebuilt(outputs, narrowed)


def _has_ties(state: list[Node], outputs: list[Node]) -> bool:
    """Whether the last bit of a result could decide a test or a floor, now or at a later step."""
    inexact = set(state)
    for node in walk(outputs):
        if node.name == "divide" or not inexact.isdisjoint(node.operands):
            inexact.add(node)
    return any(x.name in OPERATIONS and OPERATIONS[x.name].form is Form.JUMP for x in inexact)


def _quotient(a: Node, b: Node, has_ties: bool) -> Node:
    """An array over a scalar, from its reciprocal. A "quotient" node restores the last bit."""
    if b.is_number and _TINY < abs(b.payload) < _HUGE:
        is_power_of_two = abs(math.frexp(b.payload)[0]) == 0.5
        if is_power_of_two or not has_ties:
            return a * (1.0 / b)
    else:
        scale = apply("where", apply("less", apply("absolute", b), _TINY), _RESCALE, 1.0)
        a *= scale
        b *= scale
    return Node("quotient", (a, b, 1.0 / b), None, a.shape)


def _factorised(name: str, *blocks: Node) -> tuple[Node, Shape]:
    """Matrices side by side, in rows of whole vectors, after a row operation; and their strides."""
    leading = blocks[0].shape[:-1]
    padding = broadcast(as_node(0.0), (*leading, -sum(x.shape[-1] for x in blocks) % WIDTH))
    joined = concatenate([*blocks, padding], len(leading))
    return Node(name, (joined,), None, joined.shape), Window.whole(joined.shape).strides


def _cholesky(a: Node) -> Node:
    """The lower factor, from the upper factor of the transpose."""
    *stack, row, column = range(len(a.shape))
    upper, strides = _factorised("cholesky", placed(a, a.shape, [*stack, column, row]))
    n, width = upper.shape[-2:]
    lower = view(upper, a.shape, Window(0, (*strides[:-2], 1, width)))
    # After a failure the last entry is NaN, which spoils all the others.
    last = view(upper, a.shape, Window((n - 1) * (width + 1), (*strides[:-2], 0, 0)))
    return elementwise("where", constant(np.tri(n)), lower, as_node(0.0)) + (last - last)


def _cheaper(node: Node, has_ties: bool) -> Node:
    """Rewrite 3, of one node."""
    match node:
        case Node("divide", [a, Node(shape=()) as b]) if node.size >= _LONG:
            return _quotient(a, b, has_ties)
        case Node("add" | "multiply", [a, Node(is_number=True) as b] | [b, a]) if (
            node.size >= _LONG and b.is_number and b.payload == IDENTITIES[node.name]
        ):
            return a
        case Node("solve", [a, b]):
            solved, strides = _factorised("solve", a, b)
            return view(solved, node.shape, Window(node.shape[-2], strides))
        case Node("cholesky", [a]):
            return _cholesky(a)
        case Node("reduce", _, ["add", _]):
            return as_matmul(node, _only_at)
    return node


def multiply_add(a: Node, b: Node) -> Node:
    """``a + b``, for a caller to whom the rounding of a product in it does not matter."""
    for product, term in ((a, b), (b, a)):
        if product.name == "multiply" and product.shape:
            return Node("ab + c", (*product.operands, term), None, product.shape)
    return a + b


def _contracted(outputs: list[Node]) -> list[Node]:
    """Rewrite 4, where nothing but more sums and products are done to the result.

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
        name = "ab + c" if node.name == "add" else ("ab - c", "c - ab")[k]
        return Node(name, (*copy.operands[k].operands, copy.operands[1 - k]), None, node.shape)

    return rebuilt(outputs, contract)


def lowered(program: Program, carried: int) -> Program:
    """The same function. Its first ``carried`` inputs are replaced by its outputs at each step.

    It may have more outputs, and as many more inputs at the end, which start at 0 and are carried.
    """
    inputs, nodes = program.nodes()
    state = inputs[:carried]
    outputs, blanks = _with_sparse_steps(state, [nodes[k] for k in program.outputs])
    has_ties = _has_ties(state, outputs)
    outputs = rebuilt(_with_views_first(outputs), lambda _, node: _cheaper(node, has_ties))
    if state and not has_ties:
        outputs = rebuilt(outputs, functools.partial(accumulated, uses=_uses(outputs)))
        outputs = _contracted(outputs)
    return Program.of(inputs + blanks, outputs)
