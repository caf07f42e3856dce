"""From the graph of one sample to that of many, along a new first axis."""

from collections.abc import Mapping, Sequence

from masterflow._expression.arrays import Window, broadcast, concatenate, placed, view, write
from masterflow._expression.graph import Node, walk


def batched(outputs: Sequence[Node], stacks: Mapping[Node, Node], count: int) -> list[Node]:
    """The outputs, as (count, ...), when some nodes are replaced by stacks of ``count``."""
    done = dict(stacks)

    def stack(node: Node) -> Node:
        return done[node] if node in done else broadcast(node, (count, *node.shape))

    def spread(node: Node, shape: tuple[int, ...]) -> Node:
        """For an operand that may be a scalar beside arrays."""
        if node.shape:
            return stack(node)
        return placed(done[node], shape, [0]) if node in done else node

    for node in walk(outputs, stacks):
        if node in done or not any(x in done for x in node.operands):
            continue
        name, payload, shape = node.name, node.payload, (count, *node.shape)
        first, *others = node.operands
        if name == "view":
            lead = first.size * (first in done)
            window = Window(payload.offset, (lead, *payload.strides), payload.jumps)
            new = view(done.get(first, first), shape, window, *(spread(x, shape) for x in others))
        elif name == "write":
            (window, adds), values = payload, stack(others[0])
            window = Window(window.offset, (first.size, *window.strides), window.jumps)
            indices = (spread(x, values.shape) for x in others[1:])
            new = write(stack(first), values, window, *indices, adds=adds)
        elif name == "concatenate":
            new = concatenate([*map(stack, node.operands)], payload + 1)
        elif name == "reduce":
            new = Node(name, (stack(first),), (payload[0], tuple(k + 1 for k in payload[1])), shape)
        elif name in ("scan", "solve", "cholesky", "call"):
            new = Node(name, tuple(map(stack, node.operands)), payload, shape)
        else:
            new = Node(name, tuple(spread(x, shape) for x in node.operands), payload, shape)
        done[node] = new
    return [*map(stack, outputs)]
