"""Which arrays of a graph run along the N inputs, and their shapes when that axis is shorter.

We call that axis *long*, and so any array that has it. In C order a long array is
(outer, N, inner), so it holds outer * inner vectors of N entries.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import LAPACK, Window
from masterflow._expression.graph import Node, Shape, walk
from masterflow._numerics.arrays import Floats

MAX_CONSTANTS = 64  # independent constant vectors; the manual states this limit


@attrs.define(eq=False)
class Asymmetry(Exception):
    """A node that changes when the inputs are rotated."""

    node: Node
    why: str  # it follows "which"


class AxisPlace(NamedTuple):
    """Where the long axis lies. After a reshape it may share an axis with others."""

    axis: int
    inner: int = 1  # its stride within that axis


Implied = Iterator[tuple[Node, AxisPlace]]  # nodes that must be long, with the place of that axis


class LongAxis:
    """The `places` of the long axis in a graph, inferred as a compiler infers types.

    The ``seeds`` are known to be long. Each operation relates the axes of its operands to those of
    its result, so the places spread forwards and backwards, until no new one is found. An axis that
    merely has the same ``size`` is not long.
    """

    def __init__(self, size: int, seeds: dict[Node, AxisPlace], outputs: Sequence[Node]) -> None:
        self.size = size
        self.places = dict(seeds)
        nodes = list(walk(outputs))
        known = 0
        while known < len(self.places):
            known = len(self.places)
            for node in nodes + nodes[::-1]:
                self._spread(node)

    def count(self, node: Node) -> int:
        """The number of vectors in a long node."""
        return node.size // self.size

    def around(self, node: Node) -> tuple[int, int]:
        """The lengths outer and inner of a long node."""
        place = self.places[node]
        inner = place.inner * math.prod(node.shape[place.axis + 1 :])
        return self.count(node) // inner, inner

    def shape(self, node: Node, length: int) -> Shape:
        """That of any node, if the long axis had this length."""
        shape = list(node.shape)
        if place := self.places.get(node):
            shape[place.axis] = shape[place.axis] // self.size * length
        return tuple(shape)

    def rows(self, node: Node, values: Any) -> Any:
        """The vectors in values that lie as a node does, as (vector, entry or coordinate)."""
        outer, inner = self.around(node)
        return values.reshape(outer, -1, inner).swapaxes(1, 2).reshape(outer * inner, -1)

    def operation(self, node: Node, operands: list[Node], length: int) -> Node:
        """That of a node, on operands whose long axis has this length."""
        shape = self.shape(node, length)
        match node:
            case Node("view", [source, *_], window):
                if source in self.places:
                    window = self._window(source, window, node, length)
                return arrays.view(operands[0], shape, window, *operands[1:])
            case Node("write", [_, values, *_], [window, adds]):
                window = self._window(node, window, values, length)
                return arrays.write(operands[0], operands[1], window, *operands[2:], adds=adds)
            case Node("reduce", _, [operation, axes]):
                return arrays.reduce(operation, operands[0], axes)
        return Node(node.name, tuple(operands), node.payload, shape)

    def require_alike(self, node: Node) -> None:
        """A long node has to treat all its entries alike, and each by itself."""
        rank = len(node.shape)
        mixed_axes = {"concatenate": node.payload, "solve": rank - 2}
        mixed_axes |= dict.fromkeys(arrays.ON_ROWS, rank - 1)
        if self.places[node].axis == mixed_axes.get(node.name):
            raise Asymmetry(node, "joins or mixes the entries")
        if node.name == "write":
            place = self.places.get(node.operands[1])
            if not (place and node.payload[0].strides[place.axis]):
                raise Asymmetry(node, "writes to single entries")

    def entries(self, node: Node) -> tuple[Floats, tuple[Any, ...]]:
        """For a view of single entries, ``u[i] = u . e_i``: the unit vectors, and an index.

        That picks the view from the inner products, as (outer, unit vector, inner).
        """
        source, *indices = node.operands
        outer, inner = self.around(source)
        positions = np.broadcast_to(node.payload.positions(node.shape), self.shape(node, 1))
        row, entry, column = np.unravel_index(positions, (outer, self.size, inner))
        picked, entry = np.unique(entry, return_inverse=True)
        if indices or len(picked) > MAX_CONSTANTS:
            raise Asymmetry(node, "reads single entries")
        return 1.0 * (picked[:, None] == np.arange(self.size)), (row, entry, column)

    def _window(self, whole: Node, window: Window, part: Node, length: int) -> Window:
        """The window through which ``part`` sweeps the long axis of ``whole``, at another length.

        Write the offset and each stride as ``outer * (N * inner) + rest``. With the new length in
        place of N, they reach the same vectors. That needs each entry of the part to stay at its
        own index along the long axis, so the rests must not lead out of the range of inner.
        """
        inner = self.around(whole)[1]
        place = self.places[part]
        axes = [*zip(part.shape, window.strides, strict=True), *window.jumps]
        counts, strides = np.transpose(axes)
        outer = np.rint(strides / (inner * self.size)).astype(int)
        outer[place.axis] = 0
        rest = strides - outer * inner * self.size
        first, offset = divmod(window.offset, inner * self.size)

        counts[place.axis] = place.inner  # leaves out the sweep itself
        reach = rest * (counts - 1)
        if offset + reach.clip(max=0).sum() < 0 or offset + reach.clip(min=0).sum() >= inner:
            raise Asymmetry(part, "shifts the entries against one another")

        new = (outer * inner * length + rest).tolist()
        rank = len(part.shape)
        jumps = zip(counts[rank:].tolist(), new[rank:], strict=True)
        return Window(first * inner * length + offset, tuple(new[:rank]), tuple(jumps))

    def _spread(self, node: Node) -> None:
        """Note the places that one operation implies."""
        for target, place in self._implied(node):
            if target.shape[place.axis] % (self.size * place.inner):
                raise Asymmetry(node, "joins or splits the entries")
            if self.places.setdefault(target, place) != place:
                raise Asymmetry(node, "runs along the inputs twice, as a matrix between them does")

    def _implied(self, node: Node) -> Implied:
        match node:
            case Node("view", [source, *indices], window):
                yield from self._through(source, window, node)
                yield from self._alike(node, *indices)
            case Node("write", [target, values, *indices], [window, _]):
                yield from self._through(node, window, values)
                yield from self._alike(node, target)
                yield from self._alike(values, *indices)
            case Node("reduce", [source], [_, axes]):
                kept = [k for k in range(len(source.shape)) if k not in axes]
                place = self.places.get(source)
                if place and place.axis in kept:
                    yield node, place._replace(axis=kept.index(place.axis))
                if place := self.places.get(node):
                    yield source, place._replace(axis=kept[place.axis])
            case Node("solve", [_, right_side]):
                yield from self._alike(node, right_side)
            case _ if node.name not in ("call", *LAPACK):
                yield from self._alike(node, *node.operands)

    def _alike(self, *nodes: Node) -> Implied:
        """Nodes with the same axes, or scalars, which broadcast."""
        for place in [self.places[x] for x in nodes if x in self.places]:
            yield from ((x, place) for x in nodes if x.shape)

    def _through(self, whole: Node, window: Window, part: Node) -> Implied:
        """An array, and a window on it.

        A window that does not sweep a long array reads single entries, and is not long. One that
        repeats along the long axis says nothing about the array.
        """
        if whole in self.places:
            found = self._sweeping(part.shape, window.strides, self.around(whole)[1])
            if found:
                yield part, found
        place = self.places.get(part)
        if place and window.strides[place.axis]:
            stride = window.strides[place.axis] * place.inner
            found = self._sweeping(whole.shape, Window.whole(whole.shape).strides, stride)
            if not found or stride < 0:
                raise Asymmetry(part, "takes some of the entries, or changes their order")
            yield whole, found

    def _sweeping(self, shape: Shape, strides: Shape, stride: int) -> AxisPlace | None:
        """The axis that passes N entries which lie ``stride`` apart in a flat array, if any."""
        for axis, (length, step) in enumerate(zip(shape, strides, strict=True)):
            if step > 0 and not stride % step and not step * length % (stride * self.size):
                return AxisPlace(axis, stride // step)
        return None
