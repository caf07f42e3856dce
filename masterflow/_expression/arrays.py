"""The few primitives in which all of NumPy's array functions are written.

===========  ==========================================  ==========================
name         operands                                    payload
===========  ==========================================  ==========================
view         source, indices...                          `Window`
write        target, values, indices...                  (`Window`, whether it adds)
reduce       source                                      (operation, axes)
scan         source; along its last axis                 operation
sort         source; along its last axis
argsort      source; along its last axis                 (its kind, a direct call's)
concatenate  pieces...                                   axis
solve        matrices, right-hand sides; both stacked
cholesky     matrices, stacked
svd, eigh,   matrices, stacked; see `factorisations`     an option
qr, det,
slogdet
guard        index, whether it is in range
===========  ==========================================  ==========================

Slices, transposes, broadcasts and gathers are all views. A matrix product is the sum of a product
of two views, so the size of a graph does not depend on those of its arrays.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression.graph import Node, Shape, apply, as_node

Jumps = tuple[tuple[int, int], ...]
LAPACK = ("svd", "eigh", "qr", "det", "slogdet")
ON_MATRICES = ("solve", "cholesky", *LAPACK)  # each entry reads a whole matrix, and they can fail
ON_ROWS = ("scan", "sort", "argsort")
_REMEMBERED = 4096  # results of work on shapes alone, which a trace does again and again
_FIRST_ENTRIES = 99  # of an array; they nearly always show at once that it is not uniform


class Window(NamedTuple):
    """Entry i lies at ``offset + strides @ i + sum(index[k][i] * stride[k])`` of a flat array.

    ``jumps`` holds (count, stride) for each index, which is a whole number from 0 below its count.
    """

    offset: int
    strides: Shape
    jumps: Jumps = ()

    @classmethod
    @functools.lru_cache(_REMEMBERED)
    def whole(cls, shape: Shape) -> "Window":
        """All of an array, in C order. An axis of length 1 always has the stride 0."""
        strides = (math.prod(shape[k + 1 :]) if n > 1 else 0 for k, n in enumerate(shape))
        return cls(0, tuple(strides))

    def unrepeated(self, shape: Shape) -> Shape:
        """Its shape, with the length 1 for each axis along which it only repeats."""
        return tuple(n if stride else 1 for n, stride in zip(shape, self.strides, strict=True))

    def positions(self, shape: Shape) -> Any:
        """Where its entries lie if all indices are 0, in the `unrepeated` shape."""
        grids = zip(np.indices(self.unrepeated(shape), sparse=True), self.strides, strict=True)
        return sum((grid * stride for grid, stride in grids), np.array(self.offset))


def constant(values: Any) -> Node:
    """Numbers, or `Symbolic` ones. An array of one repeated number is a view of that."""
    values = np.asarray(values)
    if values.dtype == object:
        return Node("constant", (), values if values.ndim else values.item(), values.shape)
    if not values.ndim:
        return as_node(values[()])
    # A writable array may change before the graph is run.
    numbers = np.array(values, float, order="C", copy=values.flags.writeable or None)
    bits = numbers.reshape(-1).view(np.int64)  # which tell 0 from -0, and NaN equals NaN
    if bits.size and (bits[:_FIRST_ENTRIES] == bits[0]).all() and (bits == bits[0]).all():
        return broadcast(as_node(numbers.flat[0]), numbers.shape)
    return Node("constant", (), numbers, numbers.shape)


def filled(node: Node, value: float) -> Node:
    """A constant of its shape."""
    return broadcast(as_node(value), node.shape)


def uniform(node: Node) -> Node:
    """The scalar of which a node is a broadcast; or else the node."""
    match node:
        case Node("view", [Node(shape=()) as scalar]):
            return scalar
    return node


common_shape = functools.lru_cache(_REMEMBERED)(np.broadcast_shapes)


@functools.lru_cache(_REMEMBERED)
def _composed(inner_shape: Shape, inner: Window, shape: Shape, window: Window) -> Window | None:
    """A window on a view, as one on its source; None if its entries are not evenly spaced there.

    A flat position in the view is a number whose digits are the indices along the view's axes. Each
    axis of the window moves those digits by fixed amounts. So long as no digit carries, the
    position in the source then moves by a fixed stride too.
    """
    lengths: list[int] = []
    strides: list[int] = []
    for length, stride in zip(inner_shape, inner.strides, strict=True):
        if lengths and strides[-1] == stride * length:  # two axes that act as one
            lengths[-1] *= length
            strides[-1] = stride
        elif length > 1:
            lengths.append(length)
            strides.append(stride)
    units = np.array(Window.whole(tuple(lengths)).strides, int)
    axes = np.array([*zip(shape, window.strides, strict=True), *window.jumps], int).reshape(-1, 2)
    counts, steps = np.hsplit(axes, 2)
    start = window.offset // units % lengths
    moves = (window.offset + np.where(counts > 1, steps, 0)) // units % lengths - start
    reach = moves * (counts - 1)
    lowest = start + np.minimum(reach, 0).sum(axis=0)
    highest = start + np.maximum(reach, 0).sum(axis=0)
    if (lowest < 0).any() or (highest >= lengths).any():
        return None
    new = (moves @ strides).astype(int).tolist()
    jumps = zip([count for count, _ in window.jumps], new[len(shape) :], strict=True)
    offset = inner.offset + int(start @ strides)
    return Window(offset, tuple(new[: len(shape)]), (*inner.jumps, *jumps))


def _tidy(shape: Shape, window: Window, indices: Iterable[Node]) -> tuple[Window, list[Node]]:
    """Equal windows get equal payloads, and an index that is a number joins the offset."""
    if not window.jumps and 1 not in shape:
        return window, []
    offset = window.offset
    jumps = []
    kept = []
    for jump, index in zip(window.jumps, map(uniform, indices), strict=True):
        if index.is_number:
            offset += int(index.payload) * jump[1]
        else:
            jumps.append(jump)
            kept.append(index)
    strides = tuple(stride if n > 1 else 0 for n, stride in zip(shape, window.strides, strict=True))
    return Window(offset, strides, tuple(jumps)), kept


def view(source: Node, shape: Shape, window: Window, *indices: Node) -> Node:
    """The entries in a window. Each index is a scalar, or has the new shape."""
    if 0 in shape:
        return constant(np.zeros(shape))
    window, own = _tidy(shape, window, indices)
    if shape == source.shape and window == Window.whole(shape):
        return source
    composed = source.name == "view" and _composed(source.shape, source.payload, shape, window)
    if composed:
        base, *earlier = source.operands
        earlier = [view(x, shape, window, *own) if x.shape else x for x in earlier]
        return view(base, shape, composed, *earlier, *own)
    if source.name == "constant" and not shape and not own:
        number = source.payload.flat[window.offset]
        return Node("constant", payload=number if source.payload.dtype == object else float(number))
    return Node("view", (source, *own), window, shape)


def reshape(node: Node, shape: Shape) -> Node:
    """In C order."""
    return view(node, shape, Window.whole(shape))


def placed(node: Node, shape: Shape, axes: Iterable[int]) -> Node:
    """With its axes at these places in a shape, and repeated along the others."""
    strides = [0] * len(shape)
    for axis, stride in zip(axes, Window.whole(node.shape).strides, strict=True):
        strides[axis] += stride
    return view(node, shape, Window(0, tuple(strides)))


def broadcast(node: Node, shape: Shape) -> Node:
    """By NumPy's rule."""
    if node.shape == shape:
        return node
    if common_shape(node.shape, shape) != shape:
        raise ValueError(f"cannot broadcast the shape {node.shape} to {shape}")
    return placed(node, shape, range(len(shape) - len(node.shape), len(shape)))


def elementwise(function: Any, *operands: Node | float) -> Node:
    """An operation, or a function that is made of them, on nodes that broadcast."""
    nodes = [*map(as_node, operands)]
    shape = common_shape(*(x.shape for x in nodes))
    if 0 in shape:
        return constant(np.zeros(shape))
    own = [broadcast(x, shape) if x.shape else x for x in map(uniform, nodes)]
    return broadcast(apply(function, *own) if isinstance(function, str) else function(*own), shape)


def write(target: Node, values: Node, window: Window, *indices: Node, adds: bool = False) -> Node:
    """The target, with values put in a window or added there. Of repeated places, the last wins."""
    if not values.size:
        return target
    window, own = _tidy(values.shape, window, indices)
    if values.size == target.size and window == Window.whole(values.shape) and not adds:
        return reshape(values, target.shape)
    return Node("write", (target, values, *own), (window, adds), target.shape)


IDENTITIES = {
    "add": 0.0,
    "multiply": 1.0,
    "logical_or": 0.0,
    "logical_and": 1.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "shift": -math.inf,
}


def reduce(operation: str, node: Node, axes: Iterable[int]) -> Node:
    """Over some axes, which are dropped."""
    axes = tuple(sorted(axes))
    shape = tuple(n for k, n in enumerate(node.shape) if k not in axes)
    if not node.size:
        return constant(np.full(shape, IDENTITIES[operation]))
    if math.prod(shape) == node.size and operation != "shift":
        return reshape(node, shape)
    return Node("reduce", (node,), (operation, axes), shape)


def concatenate(pieces: Sequence[Node], axis: int = 0) -> Node:
    """Along an axis that they all have."""
    others = {x.shape[:axis] + x.shape[axis + 1 :] for x in pieces}
    if len(others) != 1:
        raise ValueError(f"cannot join the shapes {[x.shape for x in pieces]}")
    shape = list(pieces[0].shape)
    shape[axis] = sum(x.shape[axis] for x in pieces)
    full = tuple(x for x in pieces if x.size)
    if len(full) < 2:
        return full[0] if full else constant(np.zeros(shape))
    return Node("concatenate", full, axis, tuple(shape))


def pieces_of(joined: Node) -> Iterator[tuple[Node, Window]]:
    """Each piece of a concatenation, and where it lies."""
    offset, strides, _ = Window.whole(joined.shape)
    for piece in joined.operands:
        yield piece, Window(offset, strides)
        offset += piece.shape[joined.payload] * strides[joined.payload]


def rows(table: Any, index: Node) -> Node:
    """``table[index]``, for an index that is known to be in range."""
    source = constant(table)
    stride, *rest = Window.whole(source.shape).strides
    shape = index.shape + source.shape[1:]
    rank = len(index.shape)
    window = Window(0, (*[0] * rank, *rest), ((source.shape[0], stride),))
    return view(source, shape, window, placed(index, shape, range(rank)))
