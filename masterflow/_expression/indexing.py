"""NumPy's views and indices, as windows on an array.

NumPy itself works out each view, on a *ghost*: an array of bytes that has the same layout and is
never read. So a view here shares its memory exactly where NumPy's does.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._expression import arrays
from masterflow._expression.graph import Node, Shape
from masterflow._expression.guards import checked_index
from masterflow._expression.refusal import refuse
from masterflow._numerics.arrays import Array


@attrs.define(eq=False)
class Memory:
    """What an array and its views share. A write replaces the node."""

    node: Node
    ghost: Array
    is_shared: bool = False  # with an array that is not traced

    @classmethod
    def of(cls, node: Node) -> "Memory":
        """Of a new array, in C order."""
        return cls(node, np.empty(node.shape, np.int8))


@attrs.frozen
class Pick:
    """An axis that is indexed by a node."""

    index: Node
    count: int
    stride: int


@attrs.frozen(eq=False)
class Place:
    """Some entries of a memory."""

    memory: Memory
    ghost: Array
    picks: tuple[Pick, ...] = ()

    def _window(self) -> tuple[Any, ...]:
        offset = self.ghost.ctypes.data - self.memory.ghost.ctypes.data
        jumps = tuple((x.count, x.stride) for x in self.picks)
        return arrays.Window(offset, self.ghost.strides, jumps), *(x.index for x in self.picks)

    def read(self) -> Node:
        """Their values now."""
        if self.ghost is self.memory.ghost:
            return self.memory.node
        return arrays.view(self.memory.node, self.ghost.shape, *self._window())

    def write(self, values: Node, *, adds: bool = False) -> None:
        """The values are broadcast, after any leading axes of length 1 are dropped."""
        shape, memory = self.ghost.shape, self.memory
        if memory.is_shared:
            refuse("a write to an array that a library has read as a plain one; write to a copy")
        values = arrays.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
        values = arrays.broadcast(values, shape)
        memory.node = arrays.write(memory.node, values, *self._window(), adds=adds)

    def viewed(self, function: Callable[[Array], Any]) -> "Place | None":
        """After one of NumPy's functions; None if that has to copy."""
        ghost = function(self.ghost)
        is_view = np.may_share_memory(ghost, self.ghost) or not ghost.size
        return attrs.evolve(self, ghost=ghost) if is_view else None

    def indexed(self, key: tuple[Any, ...]) -> tuple["Place", bool]:
        """For an index whose arrays are nodes of integers; and whether NumPy gives a view."""
        shapes = [x.shape for x in key if isinstance(x, Node)]
        is_basic = not any(shapes)
        key = key if any(x is Ellipsis for x in key) else (*key, ...)
        advanced = [k for k, x in enumerate(key) if isinstance(x, Node)]
        ghost = self.ghost[tuple(slice(None) if isinstance(x, Node) else x for x in key)]
        skipped = ghost.ndim - len(key)  # the further axes that the ellipsis stands for
        axes = [k + skipped * any(x is Ellipsis for x in key[:k]) for k in advanced]
        found = [
            Pick(checked_index(key[k], ghost.shape[axis]), ghost.shape[axis], ghost.strides[axis])
            for k, axis in zip(advanced, axes, strict=True)
        ]
        ghost = ghost[*(0 if axis in axes else slice(None) for axis in range(ghost.ndim)), ...]
        if not is_basic:  # the axes of the indices stay in place if those are adjacent
            common: Shape = np.broadcast_shapes(*shapes)
            first = axes[0] if advanced[-1] - advanced[0] < len(advanced) else 0
            shape = (*ghost.shape[:first], *common, *ghost.shape[first:])
            own = range(first, first + len(common))
            ghost = np.broadcast_to(np.expand_dims(ghost, tuple(own)), shape)
            found = [
                attrs.evolve(x, index=arrays.placed(arrays.broadcast(x.index, common), shape, own))
                for x in found
            ]
        return Place(self.memory, ghost, (*self.picks, *found)), is_basic
