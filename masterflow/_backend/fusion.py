"""Which nodes of an array graph are written to memory, and which share a loop.

A *root* is a node whose value is kept. Every other node is computed inside the loop of each root
that needs it, so no temporary array is written for it.
"""

import heapq
from collections import defaultdict
from typing import Any

import attrs

from masterflow._backend.lowering import CONTRACTED, DEEPEST
from masterflow._expression.graph import Node, walk
from masterflow._expression.operations import OPERATIONS

IN_PLACE = ("write", "scan", "solve", "cholesky")  # these change a copy of their first operand
_FUSED = {*OPERATIONS, *CONTRACTED, "quotient", "view"}
_CHEAP = ("add", "subtract", "multiply", "negative")  # one of these costs less than a load


@attrs.frozen(eq=False)
class Pass:
    """Roots that are computed together, the other nodes in their loop, and the roots they read."""

    roots: list[Node]
    inner: list[Node]
    reads: list[Node]


def _pass(own: list[Node], roots: set[Node]) -> Pass:
    needed = list(walk((x for root in own for x in root.operands), roots))
    return Pass(own, [x for x in needed if x not in roots], [x for x in needed if x in roots])


def _loop_of(root: Node) -> Any:
    """Roots with the same answer can share a loop."""
    if root.name == "reduce":
        return root.operands[0].shape, root.payload[1]
    return root.shape if root.shape and root.name in (*_FUSED, "copy") else root


def _scheduled(nodes: list[Node], roots: set[Node], outputs: list[Node]) -> list[Pass]:
    """Scalars come first, so that more loops are ready together. What overwrites comes last."""
    last = set()
    for node in outputs:
        last.add(node)
        while node.name == "write":
            last.add(node := node.operands[0])
    todo = {x: k for k, x in enumerate(nodes) if x in roots and x.operands}
    waits = {x: {own for own in _pass([x], roots).reads if own in todo} for x in todo}
    readers, ready = defaultdict(list), defaultdict(list)
    queue: list[tuple[int, int]] = []

    def release(x: Node) -> None:
        is_loop = bool(x.shape) or x.name == "reduce"
        heapq.heappush(queue, (is_loop * (3 if x in last else 1 + (x.name in IN_PLACE)), todo[x]))
        ready[_loop_of(x), x in last].append(x)

    for x, own in waits.items():
        for operand in own:
            readers[operand].append(x)
        if not own:
            release(x)
    passes = []
    while queue:
        first = nodes[heapq.heappop(queue)[1]]
        if first in ready[key := (_loop_of(first), first in last)]:
            passes.append(_pass(together := ready.pop(key), roots))
            for root in together:
                for x in readers[root]:
                    waits[x].remove(root)
                    if not waits[x]:
                        release(x)
    return passes


def fused(outputs: list[Node]) -> list[Pass]:
    """The passes that compute the outputs, in order."""
    nodes, roots, depth = list(walk(outputs)), set(outputs), dict[Node, int]()
    for node in nodes:
        depth[node] = 1 + max((depth[x] for x in node.operands if x not in roots), default=0)
        if node.name not in _FUSED or not node.shape or depth[node] > DEEPEST:
            roots.add(node)
        if node.name in ("view", *IN_PLACE):  # the values of a write may come from its target
            roots.update(node.operands[: 1 + (node.name == "write")])
    # What several loops would compute is computed once, before them.
    loops = defaultdict[Node, set[Any]](set)
    for own in _scheduled(nodes, roots, outputs):
        for root in own.roots:
            loops[root].add(own)
    for node in reversed(nodes):
        is_free = node.name == "view" or (
            node.name in _CHEAP and all(x in roots or x.name == "view" for x in node.operands)
        )
        if len(loops[node]) > 1 and not is_free:
            roots.add(node)
            loops[node] = {node}
        for x in node.operands:
            if x not in roots:
                loops[x] |= loops[node]
    return _scheduled(nodes, roots, outputs)
