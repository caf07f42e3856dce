"""Where a graph sees large arrays only through a few inner products, the *fields*.

A perceptron reads its weights through ``w @ x``. Cut at that node, its graph is a small function
of the field, times a direction. That holds however the rule was written or differentiated.
"""

import functools
from collections.abc import Callable, Collection, Sequence

from masterflow._expression import arrays
from masterflow._expression.affine import coefficients, degrees
from masterflow._expression.arrays import Window, elementwise
from masterflow._expression.graph import Node, as_node, rebuilt, walk

Cut = frozenset[Node]
_ARITHMETIC = ("add", "subtract", "negative", "multiply", "divide")
_MOST_TERMS = 16  # of a sum that is multiplied out


def _is_plain_view(node: Node) -> bool:
    return node.name == "view" and len(node.operands) == 1


def varying_axes(node: Node) -> set[int]:
    """Those along which a node does not merely repeat."""
    steps = node.payload.strides if _is_plain_view(node) else [n > 1 for n in node.shape]
    return {k for k, step in enumerate(steps) if step}


def along(node: Node, axes: Sequence[int]) -> Node:
    """Its first slice across all other axes. A scalar stays one."""
    if not node.shape:
        return node
    strides = Window.whole(node.shape).strides
    shape = tuple(node.shape[k] for k in axes)
    return arrays.view(node, shape, Window(0, tuple(strides[k] for k in axes)))


def _terms(node: Node, outer: Collection[Node], seen: Callable[[Node], Node]) -> list[list[Node]]:
    """As a sum of products, as far as it holds an outer product. ``seen`` applies earlier views."""
    name, operands = node.name, node.operands
    if not node.shape or (node not in outer and name != "multiply"):
        return [[seen(node) if node.shape else node]]
    if name == "view":
        return _terms(operands[0], outer, lambda x: seen(arrays.view(x, node.shape, node.payload)))
    first = _terms(operands[0], outer, seen)
    if name == "divide":
        return [[*x, 1.0 / operands[1]] for x in first]
    second = _terms(operands[-1], outer, seen)
    if name == "multiply":
        is_long = len(first) * len(second) > _MOST_TERMS
        return [[seen(node)]] if is_long else [a + b for a in first for b in second]
    second = second if name == "add" else [[as_node(-1.0), *x] for x in second]
    return second if name == "negative" else first + second


def _summed(factors: list[Node], shape: tuple[int, ...], axes: tuple[int, ...]) -> Node:
    """The sum of a product, with the factors that are constant along the axes outside it."""
    product = functools.partial(functools.reduce, functools.partial(elementwise, "multiply"))
    kept = [k for k in range(len(shape)) if k not in axes]
    inside = [x for x in factors if varying_axes(x).intersection(axes)]
    own = sorted(set(axes).union(*map(varying_axes, inside)))
    terms = product([along(x, own) for x in inside] or [as_node(1.0)])
    terms = arrays.broadcast(terms, tuple(shape[k] for k in own))
    total = arrays.reduce("add", terms, map(own.index, axes))
    places = (kept.index(k) for k in own if k not in axes)
    total = arrays.placed(total, tuple(shape[k] for k in kept), places)
    return as_node(product([total, *(along(x, kept) for x in factors if x not in inside)]))


def factored(outputs: Sequence[Node]) -> list[Node]:
    """The same outputs, with ``outer(x, x) @ w`` and its like written as ``x * (x @ w)``."""
    outer: set[Node] = set()

    def note(node: Node) -> None:
        if node.name == "multiply":
            a, b = map(varying_axes, node.operands)
            if a - b and b - a:
                outer.add(node)
        is_open = _is_plain_view(node) or node.name in _ARITHMETIC
        if is_open and not any(x.shape for x in coefficients(node)):
            outer.update([node] * any(x in outer for x in node.operands))

    def change(_: Node, node: Node) -> Node:
        if node.name == "reduce" and node.payload[0] == "add":
            (summand,), axes = node.operands, node.payload[1]
            terms = _terms(summand, outer, lambda x: x)
            movable = (x for own in terms for x in own if not x.is_number)
            if any(varying_axes(x).isdisjoint(axes) for x in movable):
                sums = (_summed(own, summand.shape, axes) for own in terms)
                node = functools.reduce(functools.partial(elementwise, "add"), sums)
                for x in walk([node], {x for own in terms for x in own}):
                    note(x)
        note(node)
        return node

    return rebuilt(list(outputs), change)


def size_of(cut: Collection[Node]) -> int:
    """The number of scalars in some nodes."""
    return sum(x.size for x in cut)


def _narrower(node: Node, cuts: list[Cut]) -> Cut:
    """Of equals the later one, which has more of a residual in it."""
    earlier = frozenset().union(*cuts)
    return frozenset([node]) if node.size <= size_of(earlier) else earlier


def bottlenecks(
    outputs: Sequence[Node], sources: Collection[Node], allows: Callable[[Node], bool]
) -> dict[Node, Cut]:
    """For each node that reads the sources, few allowed nodes through which alone it does."""
    cuts: dict[Node, Cut] = {}
    for node in walk(outputs):
        if node in sources:
            cuts[node] = frozenset([node])
        elif own := [cuts[x] for x in node.operands if x in cuts]:
            cuts[node] = _narrower(node, own) if allows(node) else frozenset().union(*own)
    return cuts


def in_order(outputs: Sequence[Node], cuts: dict[Node, Cut]) -> list[Node]:
    """The nodes in the cuts of all outputs."""
    chosen = frozenset().union(*(cuts.get(x, ()) for x in outputs))
    return [x for x in walk(outputs) if x in chosen]


def fields_of(
    outputs: Sequence[Node], state: Collection[Node], data: Collection[Node]
) -> list[Node]:
    """For outputs that are affine in the state: few nodes, past which its slope is not random."""
    through, is_random = bottlenecks(outputs, set(state), lambda _: True), degrees(outputs, data)
    cuts: dict[Node, Cut] = {}
    for node in through:
        moving = [x for x in node.operands if x in through]
        factors = node.operands if node.name == "multiply" else coefficients(node)
        if not any(is_random[x] for x in factors if x not in through):
            cuts[node] = _narrower(node, [cuts[x] for x in moving])
        elif node.name == "write" and node.payload[1]:  # it adds to its target
            target, values = node.operands[:2]
            own = [cuts.get(target, frozenset()), through.get(values, frozenset())]
            cuts[node] = _narrower(node, own)
        else:
            cuts[node] = through[node]
    return in_order(outputs, cuts)
