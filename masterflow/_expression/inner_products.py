"""Where a graph sees large arrays only through a few inner products, the *fields*.

A perceptron reads its weights through ``w @ x``. Cut at that node, its graph is a small function
of the field, times a direction. That holds however the rule was written or differentiated.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from masterflow._expression import arrays
from masterflow._expression.arrays import Window, elementwise
from masterflow._expression.graph import Node, Shape, as_node, rebuilt, walk
from masterflow._expression.structure import coefficients, degrees

Cut = frozenset[Node]
_ARITHMETIC = ("add", "subtract", "negative", "multiply", "divide")
_MOST_TERMS = 16  # of a sum that is multiplied out; they multiply with each factor


def _is_plain_view(node: Node) -> bool:
    return node.name == "view" and len(node.operands) == 1


def varying_axes(node: Node) -> set[int]:
    """Those along which a node does not merely repeat."""
    steps = node.payload.strides if _is_plain_view(node) else [n > 1 for n in node.shape]
    return {k for k, step in enumerate(steps) if step}


def _has_own_axis(node: Node, other: Node) -> bool:
    return not varying_axes(node) <= varying_axes(other)


def along(node: Node, axes: Sequence[int]) -> Node:
    """Its first slice across all other axes. A scalar stays one."""
    if not node.shape:
        return node
    strides = Window.whole(node.shape).strides
    shape = tuple(node.shape[k] for k in axes)
    return arrays.view(node, shape, Window(0, tuple(strides[k] for k in axes)))


def _terms(node: Node, outer: Collection[Node], seen: Callable[[Node], Node]) -> list[list[Node]]:
    """As a sum of products, as far as it holds an outer product. ``seen`` applies earlier views."""
    if not node.shape:
        return [[node]]
    if node not in outer and node.name != "multiply":
        return [[seen(node)]]
    terms = functools.partial(_terms, outer=outer, seen=seen)
    match node.name, node.operands:
        case "view", [source]:
            return _terms(source, outer, lambda x: seen(arrays.view(x, node.shape, node.payload)))
        case "divide", [a, b]:
            return [[*x, 1.0 / b] for x in terms(a)]
        case "add", [a, b]:
            return terms(a) + terms(b)
        case "multiply", operands:
            products = [a + b for a, b in itertools.product(*map(terms, operands))]
            return [[seen(node)]] if len(products) > _MOST_TERMS else products
    negated = [[as_node(-1.0), *x] for x in terms(node.operands[-1])]
    return negated if node.name == "negative" else terms(node.operands[0]) + negated


def _combined(operation: str, nodes: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(elementwise, operation), nodes)


def _summed(factors: list[Node], shape: Shape, axes: Shape) -> Node:
    """The sum of a product, with the factors that are constant along the axes outside it."""
    kept = [k for k in range(len(shape)) if k not in axes]
    inside = [x for x in factors if varying_axes(x).intersection(axes)]
    own = sorted(set(axes).union(*map(varying_axes, inside)))
    terms = _combined("multiply", [along(x, own) for x in inside] or [as_node(1.0)])
    terms = arrays.broadcast(terms, tuple(shape[k] for k in own))
    total = arrays.reduce("add", terms, map(own.index, axes))
    places = (kept.index(k) for k in own if k not in axes)
    total = arrays.placed(total, tuple(shape[k] for k in kept), places)
    return _combined("multiply", [total, *(along(x, kept) for x in factors if x not in inside)])


def factored(outputs: Sequence[Node]) -> list[Node]:
    """The same outputs, with ``outer(x, x) @ w`` and its like written as ``x * (x @ w)``."""
    outer: set[Node] = set()  # the outer products, and the arithmetic on them

    def note(node: Node) -> None:
        match node:
            case Node("multiply", [a, b]) if _has_own_axis(a, b) and _has_own_axis(b, a):
                outer.add(node)
        is_arithmetic = _is_plain_view(node) or node.name in _ARITHMETIC
        divides_by_array = any(x.shape for x in coefficients(node))
        if is_arithmetic and not divides_by_array and outer.intersection(node.operands):
            outer.add(node)

    def change(_: Node, node: Node) -> Node:
        match node:
            case Node("reduce", [summand], ["add", axes]):
                terms = _terms(summand, outer, lambda x: x)
                factors = {x for term in terms for x in term}
                if any(varying_axes(x).isdisjoint(axes) for x in factors if not x.is_number):
                    node = _combined("add", (_summed(x, summand.shape, axes) for x in terms))
                    for x in walk([node], factors):
                        note(x)
        note(node)
        return node

    return rebuilt(outputs, change)


def size_of(cut: Collection[Node]) -> int:
    """The number of scalars in some nodes."""
    return sum(x.size for x in cut)


def _narrower(node: Node, cuts: list[Cut]) -> Cut:
    """The node itself as a cut, or its operands' cuts; of equals the later, with more residual."""
    earlier = frozenset().union(*cuts)
    return frozenset([node]) if node.size <= size_of(earlier) else earlier


def bottlenecks(
    outputs: Sequence[Node], sources: Collection[Node], allows: Callable[[Node], bool]
) -> dict[Node, Cut]:
    """For each node that reads the sources, few allowed nodes through which alone it does."""
    cuts: dict[Node, Cut] = {}
    for node in walk(outputs):
        own = [cuts[x] for x in node.operands if x in cuts]
        if node in sources:
            cuts[node] = frozenset([node])
        elif own:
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
    through = bottlenecks(outputs, set(state), lambda _: True)
    is_random = degrees(outputs, data)
    cuts: dict[Node, Cut] = {}
    for node in through:
        factors = node.operands if node.name == "multiply" else coefficients(node)
        if not any(is_random[x] for x in factors if x not in through):
            cuts[node] = _narrower(node, [cuts[x] for x in node.operands if x in through])
        elif node.name == "write" and node.payload[1]:  # it adds to its target
            target, values = node.operands[:2]
            own = [cuts.get(target, frozenset()), through.get(values, frozenset())]
            cuts[node] = _narrower(node, own)
        else:
            cuts[node] = through[node]
    return in_order(outputs, cuts)
