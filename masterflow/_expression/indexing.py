"""NumPy's views and indices, as windows on an array.

NumPy itself works out each view, on a *layout*: an array of bytes that has the same shape and order
in memory, and is never read. So a view here shares its memory exactly where NumPy's does.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._expression import arrays
from masterflow._expression.dtypes import DType
from masterflow._expression.graph import Node
from masterflow._expression.guards import checked_index
from masterflow._expression.refusal import refuse
from masterflow._numerics.arrays import Array


@attrs.define(eq=False)
class Buffer:
    """The memory that an array and its views share. A write replaces the node."""

    node: Node
    layout: Array
    is_shared: bool = False  # with an array that is not traced


@attrs.frozen(eq=False)
class View:
    """Some entries of a buffer. Each index is a node, with one of the jumps of a `Window`."""

    buffer: Buffer
    layout: Array
    jumps: arrays.Jumps = ()
    indices: tuple[Node, ...] = ()

    @classmethod
    def of(cls, node: Node) -> "View":
        """All of a new array, in C order."""
        layout = np.empty(node.shape, np.int8)
        return cls(Buffer(node, layout), layout)

    def _window(self) -> arrays.Window:
        offset = self.layout.ctypes.data - self.buffer.layout.ctypes.data
        return arrays.Window(offset, self.layout.strides, self.jumps)

    def read(self) -> Node:
        """Their values now."""
        if self.layout is self.buffer.layout:
            return self.buffer.node
        return arrays.view(self.buffer.node, self.layout.shape, self._window(), *self.indices)

    def write(self, values: Node, *, adds: bool = False) -> None:
        """The values are broadcast, after any leading axes of length 1 are dropped."""
        buffer = self.buffer
        if buffer.is_shared:
            refuse("a write to an array that a library has read as a plain one; write to a copy")
        spare = max(len(values.shape) - self.layout.ndim, 0)
        values = arrays.broadcast(arrays.reshape(values, values.shape[spare:]), self.layout.shape)
        buffer.node = arrays.write(buffer.node, values, self._window(), *self.indices, adds=adds)

    def after(self, function: Callable[[Array], Any]) -> "View | None":
        """One of NumPy's functions; None if that has to copy."""
        layout = function(self.layout)
        is_view = np.may_share_memory(layout, self.layout) or not layout.size
        return attrs.evolve(self, layout=layout) if is_view else None

    def indexed(self, key: list[Any]) -> "View":
        """By NumPy's rules, for an index whose integers and arrays are nodes."""
        if ... not in key:
            key = [*key, ...]
        layout = self.layout[tuple(slice(None) if isinstance(x, Node) else x for x in key)]
        advanced = [k for k, x in enumerate(key) if isinstance(x, Node)]
        # Past the ellipsis, the axes count from the end.
        axes = [k if k < key.index(...) else k + layout.ndim - len(key) for k in advanced]
        jumps = tuple((layout.shape[axis], layout.strides[axis]) for axis in axes)
        indices = [checked_index(key[k], n) for k, (n, _) in zip(advanced, jumps, strict=True)]
        layout = layout[*(0 if axis in axes else slice(None) for axis in range(layout.ndim)), ...]
        common = arrays.common_shape(*(x.shape for x in indices))
        if common:  # its axes stay in place if the indices are adjacent, and else come first
            first = axes[0] if advanced[-1] - advanced[0] < len(advanced) else 0
            shape = (*layout.shape[:first], *common, *layout.shape[first:])
            own = tuple(range(first, first + len(common)))
            layout = np.broadcast_to(np.expand_dims(layout, own), shape)
            indices = [arrays.placed(arrays.broadcast(x, common), shape, own) for x in indices]
        return View(self.buffer, layout, self.jumps + jumps, (*self.indices, *indices))


class Strided:
    """What lies in a view. ``dtype`` is what a direct call would have."""

    place: View
    dtype: DType
