"""Which arrays of a graph run along the N inputs, and their shapes when that axis is shorter."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression.arrays import Window
from masterflow._expression.graph import Node, Shape, walk


class Asymmetry(Exception):
    """A node that changes when the inputs are rotated. ``why`` follows "which"."""

    def __init__(self, node: Node, why: str) -> None:
        self.node, self.why = node, why


class Place(NamedTuple):
    """Where the long axis lies. After a reshape it may share an axis with others."""

    axis: int
    inner: int = 1  # its stride within that axis

    def stride(self, shape: Shape) -> int:
        """In the flat array."""
        return self.inner * math.prod(shape[self.axis + 1 :])


class LongAxis:
    """It spreads from the seeds to all arrays that meet them, and within each of the pairs."""

    def __init__(
        self,
        size: int,
        seeds: dict[Node, Place],
        outputs: Sequence[Node],
        pairs: Sequence[tuple[Node, Node]] = (),
    ) -> None:
        self.size, self.places = size, dict(seeds)
        nodes, known = list(walk(outputs)), 0
        while known < (known := len(self.places)):
            for node in nodes + nodes[::-1]:
                for target, place in list(self._implied(node)):
                    self._assign(target, place, node)
            for pair in pairs:
                for target, place in list(self._alike(*pair)):
                    self._assign(target, place, pair[1])

    def _assign(self, target: Node, place: Place, culprit: Node) -> None:
        if target.shape[place.axis] % (self.size * place.inner):
            raise Asymmetry(culprit, "joins or splits the entries")
        if self.places.setdefault(target, place) != place:
            raise Asymmetry(culprit, "runs along the inputs twice, as a matrix between them does")

    def _alike(self, *nodes: Node) -> Iterator[tuple[Node, Place]]:
        for place in (self.places[x] for x in nodes if x in self.places):
            yield from ((x, place) for x in nodes if x.shape)

    def _fitting(self, shape: Shape, strides: Sequence[int], stride: int) -> Place | None:
        """The axis of a window that sweeps the long axis of its source."""
        for axis, (length, step) in enumerate(zip(shape, strides, strict=True)):
            if step > 0 and not stride % step and not step * length % (stride * self.size):
                return Place(axis, stride // step)
        return None

    def _through(self, whole: Node, window: Window, part: Node) -> Iterator[tuple[Node, Place]]:
        if (place := self.places.get(whole)) and (
            own := self._fitting(part.shape, window.strides, place.stride(whole.shape))
        ):
            yield part, own
        if (place := self.places.get(part)) and (step := window.strides[place.axis]):
            strides = Window.whole(whole.shape).strides
            if not (own := self._fitting(whole.shape, strides, step * place.inner)) or step < 0:
                raise Asymmetry(part, "takes some of the entries, or changes their order")
            yield whole, own

    def _implied(self, node: Node) -> Iterator[tuple[Node, Place]]:
        operands = node.operands
        if node.name == "view":
            yield from self._through(operands[0], node.payload, node)
            yield from self._alike(node, *operands[1:])
        elif node.name == "write":
            yield from self._through(node, node.payload[0], operands[1])
            yield from self._alike(node, operands[0])
            yield from self._alike(*operands[1:])
        elif node.name == "reduce":
            kept = [k for k in range(len(operands[0].shape)) if k not in node.payload[1]]
            if (place := self.places.get(operands[0])) and place.axis in kept:
                yield node, place._replace(axis=kept.index(place.axis))
            if place := self.places.get(node):
                yield operands[0], place._replace(axis=kept[place.axis])
        elif node.name == "solve":
            yield from self._alike(node, operands[1])
        elif node.name != "call":
            yield from self._alike(node, *operands)

    def shape(self, node: Node, length: int) -> Shape:
        """With another length for the long axis."""
        place = self.places.get(node)
        return tuple(
            n // self.size * length if place and k == place.axis else n
            for k, n in enumerate(node.shape)
        )

    def around(self, node: Node) -> tuple[int, int]:
        """A node is (outer, long, inner), in C order."""
        inner = self.places[node].stride(node.shape)
        return node.size // (inner * self.size), inner

    def rows(self, node: Node, values: Any) -> Any:
        """The vectors in values that lie as a node does, as (vector, entry or coordinate)."""
        outer, inner = self.around(node)
        return values.reshape(outer, -1, inner).swapaxes(1, 2).reshape(outer * inner, -1)

    def window(self, whole: Node, window: Window, part: Node, length: int) -> Window:
        """A window that sweeps the long axis, when that has another length."""
        (_, inner), place = self.around(whole), self.places[part]
        counts = np.array([*part.shape, *(count for count, _ in window.jumps)])
        steps = np.array([*window.strides, *(step for _, step in window.jumps)])
        outer = np.rint(steps / (inner * self.size)).astype(int)
        outer[place.axis] = 0
        rest = steps - outer * inner * self.size
        counts[place.axis] = place.inner
        first, offset = divmod(window.offset, inner * self.size)
        reach = rest * (counts - 1)
        if offset + reach.clip(max=0).sum() < 0 or offset + reach.clip(min=0).sum() >= inner:
            raise Asymmetry(part, "shifts the entries against one another")
        new, rank = (outer * inner * length + rest).tolist(), len(part.shape)
        jumps = zip(counts[rank:].tolist(), new[rank:], strict=True)
        return Window(first * inner * length + offset, tuple(new[:rank]), tuple(jumps))
