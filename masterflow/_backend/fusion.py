"""Loop fusion: which nodes of an array graph are written to memory, and which share a loop.

NumPy writes a temporary array for each operation in ``w + gain * (y - w @ x) * x``. Here it takes
two *passes* over the arrays, one for the sum and one for the result.

A *root* is a node whose value is kept. Every other node is computed inside the loop of each root
that needs it. Roots of one shape that do not wait for one another share a pass. So does a sum over
a vector that the step puts out, which is taken while that vector is written.
"""

import graphlib
import heapq
from collections import defaultdict
from typing import Any

import attrs

from masterflow._backend.lowering import CONTRACTED, DEEPEST, WRITES, write_chain
from masterflow._expression.arrays import LAPACK
from masterflow._expression.graph import Node, walk
from masterflow._expression.operations import OPERATIONS

IN_PLACE = (*WRITES, "scan", "solve", "cholesky")  # these change a copy of their first operand
CALLED = (*LAPACK, "sort", "argsort")  # routines, which read whole arrays
_FUSIBLE = {*OPERATIONS, *CONTRACTED, "quotient", "view", "copy"}
_CHEAP = ("add", "subtract", "multiply", "negative")  # one of these costs less than a load


@attrs.frozen(eq=False)
class Pass:
    """Roots that are computed together, the other nodes in their loop, and the roots they read."""

    roots: list[Node]
    inner: list[Node]
    reads: list[Node]


def _pass(together: list[Node], roots: set[Node]) -> Pass:
    needed = list(walk((x for root in together for x in root.operands), roots))
    return Pass(together, [x for x in needed if x not in roots], [x for x in needed if x in roots])


def _loop_of(root: Node) -> Any:
    """Roots with the same answer can share a loop."""
    if root.name == "reduce":
        return root.operands[0].shape, root.payload[1]
    return root.shape if root.shape and root.name in _FUSIBLE else root


def _scheduled(nodes: list[Node], roots: set[Node], outputs: list[Node]) -> list[Pass]:
    """List scheduling: the most urgent root that is ready goes next, with all that can join it."""
    final = {x for output in outputs for x in write_chain(output)}

    results = {x.operands[0] for x in outputs if x.name == "copy" and len(x.shape) == 1}
    loops = {root: _loop_of(root) for root in roots}
    for root in roots:
        is_total = root.name == "reduce" and len(root.operands[0].shape) == 1
        if is_total and any(x in results and x.operands for x in _pass([root], roots).inner):
            loops[root] = root.operands[0].shape
            final.add(root)

    def rank(root: Node) -> int:
        """Scalars come first, so that more loops are ready together. What overwrites comes last."""
        if not root.shape and root.name != "reduce":
            return 0
        if root in final:
            return 3
        return 2 if root.name in IN_PLACE else 1

    position = {x: k for k, x in enumerate(nodes) if x in roots and x.operands}
    sorter = graphlib.TopologicalSorter(
        {root: [x for x in _pass([root], roots).reads if x.operands] for root in position}
    )
    sorter.prepare()
    queue: list[tuple[int, int]] = []
    ready = defaultdict(list)  # by the loop that they can share
    passes = []
    while sorter.is_active():
        for root in sorter.get_ready():
            heapq.heappush(queue, (rank(root), position[root]))
            ready[loops[root], root in final].append(root)
        first = nodes[heapq.heappop(queue)[1]]
        loop = loops[first], first in final
        if first in ready[loop]:  # else it has joined an earlier pass
            passes.append(_pass(ready[loop], roots))
            sorter.done(*ready.pop(loop))
    return passes


def fused(outputs: list[Node]) -> list[Pass]:
    """The passes that compute the outputs, in order."""
    nodes = list(walk(outputs))

    # Some values must be kept in any case.
    roots = set(outputs)
    depth: dict[Node, int] = {}
    for node in nodes:
        depth[node] = 1 + max((depth[x] for x in node.operands if x not in roots), default=0)
        if node.name not in _FUSIBLE or not node.shape or depth[node] > DEEPEST:
            roots.add(node)
        if node.name == "view" or node.name in IN_PLACE:
            roots.add(node.operands[0])
        if node.name in (*CALLED, "matmul"):
            roots.update(node.operands)
        if node.name == "write":  # its values may come from its target
            roots.add(node.operands[1])

    # What several loops would compute is computed once, before them, unless it is cheap.
    loops = defaultdict[Node, set[Any]](set)  # in which each node is computed
    for own in _scheduled(nodes, roots, outputs):
        for root in own.roots:
            loops[root].add(own)
    for node in reversed(nodes):
        is_cheap = node.name == "view" or (
            node.name in _CHEAP and all(x in roots or x.name == "view" for x in node.operands)
        )
        if len(loops[node]) > 1 and not is_cheap:
            roots.add(node)
            loops[node] = {node}
        for x in node.operands:
            if x not in roots:
                loops[x] |= loops[node]
    return _scheduled(nodes, roots, outputs)
