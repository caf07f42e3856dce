"""From the graph of one sample to that of many, along a new first axis."""

from collections.abc import Mapping, Sequence

from masterflow._expression.arrays import ON_MATRICES, ON_ROWS, broadcast, placed, view, write
from masterflow._expression.graph import Node, Shape, walk


def batched(outputs: Sequence[Node], stacks: Mapping[Node, Node], count: int) -> list[Node]:
    """The outputs, as (count, ...), when some nodes are replaced by stacks of ``count``."""
    done = dict(stacks)

    def stack(node: Node) -> Node:
        return done[node] if node in done else broadcast(node, (count, *node.shape))

    def spread(node: Node, shape: Shape) -> Node:
        """For an operand that may be a scalar beside arrays."""
        if node.shape:
            return stack(node)
        return placed(done[node], shape, [0]) if node in done else node

    def batch_of(node: Node) -> Node:
        shape = (count, *node.shape)
        payload = node.payload
        match node:
            case Node("view", [source, *indices], window):
                stride = source.size if source in done else 0
                window = window._replace(strides=(stride, *window.strides))
                indices = [spread(x, shape) for x in indices]
                return view(done.get(source, source), shape, window, *indices)
            case Node("write", [target, values, *indices], [window, adds]):
                window = window._replace(strides=(target.size, *window.strides))
                values = stack(values)
                indices = [spread(x, values.shape) for x in indices]
                return write(stack(target), values, window, *indices, adds=adds)
            case Node("concatenate"):
                payload += 1
            case Node("reduce", _, [operation, axes]):
                payload = operation, tuple(k + 1 for k in axes)
            case Node(name) if name not in (*ON_ROWS, *ON_MATRICES, "call"):
                return Node(name, tuple(spread(x, shape) for x in node.operands), payload, shape)
        return Node(node.name, tuple(map(stack, node.operands)), payload, shape)

    for node in walk(outputs, stacks):
        if node not in done and any(x in done for x in node.operands):
            done[node] = batch_of(node)
    return [*map(stack, outputs)]
