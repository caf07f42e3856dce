"""The plan of one pass over arrays: its loops, the axis of its vectors, and its unrolling.

For ``c[i, j] = sum_k a[i, k] * b[k, j]`` the vectors run along j, where neighbours lie side by side
in memory. The loops over i and j are unrolled, so that a small block of c stays in registers
during the loop over k, and each load serves several sums. Goto and van de Geijn (2008) describe
this register blocking.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from masterflow._backend.jit import WIDTH, Pointer, Value, has_wide_registers
from masterflow._backend.kernel import is_smooth
from masterflow._expression.arrays import Window
from masterflow._expression.graph import Node, Shape, walk

# These were found by trial.
_MOST_INSTRUCTIONS = 200  # in an unrolled loop; more would only take longer to compile
_SMOOTH_INSTRUCTIONS = 30  # in an exponential and its like
_MOST_COPIES = 4  # along one axis; so many sums hide the latency of an addition
_ACROSS_LANES = 8  # instructions that take as long as gathering a vector, or summing its lanes

# Vectors of sums that fill half of the registers: 32 of 8 lanes with AVX-512, else 16 of 4.
_WIDE_SUMS = 16
_NARROW_SUMS = 4
_NARROW_ROWS = 6  # of a product of matrices, whose sums of one vector each leave four registers


class Target(NamedTuple):
    """A node that a pass computes, and the window of an array into which it goes."""

    node: Node
    array: Pointer
    window: Window
    operation: str = ""  # that joins the terms of a reduction, or else the old entry and the new
    indices: tuple[Node, ...] = ()  # of the window's jumps


class LoopPlan:
    """How to compute the targets for every entry of a shape, from values that are ``known``.

    The ``summed`` axes are reduced. With ``in_order`` an entry of the target may be hit twice, and
    so the entries are written in C order.

    Attributes
    ----------
    windows
        Through which each loaded node is read.
    varies
        The axes along which each node does.
    lengths
        Of the axes that have a loop.
    along
        The axis of the vectors, or None.
    order
        Of the loops, from the outermost in.
    copies
        How often each loop is unrolled.
    """

    def __init__(
        self,
        known: Mapping[Node, Value],
        shape: Shape,
        targets: Sequence[Target],
        summed: Shape,
        in_order: bool,
    ) -> None:
        self.known = known
        self.targets = targets
        self.summed = summed
        self.windows: dict[Node, Window] = {}
        self.varies: dict[Node, set[int]] = {}
        self._trace(shape)
        self.lengths = self._merged(shape)
        self.varies = {x: axes & set(self.lengths) for x, axes in self.varies.items()}
        self.along = self._last_axis() if in_order else self._cheapest_axis()
        self.order = sorted(self.lengths, key=lambda k: (k in summed, k == self.along))
        self.copies = self._unrolling()

    def operands(self, node: Node) -> tuple[Node, ...]:
        """Those that are computed in the loops. Of a view, these are its indices."""
        if node in self.known:
            return ()
        return node.operands[1:] if node.name == "view" else node.operands

    def _trace(self, shape: Shape) -> None:
        """Fill `windows` and `varies`."""
        results = [x for target in self.targets for x in (target.node, *target.indices)]
        nodes = list(walk(results, self.known))
        used = {*results, *(x for node in nodes for x in self.operands(node))}
        for node in nodes:
            if node not in used:  # it is only the source of a view
                continue
            axes = set().union(*(self.varies[x] for x in self.operands(node)))
            if node in self.known:
                window = Window.whole(shape) if node.shape else None
            else:
                window = node.payload if node.name == "view" else None
            if window:
                self.windows[node] = window
                axes.update(k for k, stride in enumerate(window.strides) if stride)
            self.varies[node] = axes

    def _accesses(self) -> list[tuple[Window, Sequence[Node]]]:
        """The window and the indices of each load and each store."""
        loads = [(window, self.operands(x)) for x, window in self.windows.items()]
        return [*loads, *((x.window, x.indices) for x in self.targets)]

    def _is_scattered(self, indices: Sequence[Node], axis: int) -> bool:
        return any(axis in self.varies[x] for x in indices)

    def _merged(self, shape: Shape) -> dict[int, int]:
        """An axis joins the next if every window runs on evenly from one to the other."""
        lengths = {k: n for k, n in enumerate(shape) if n > 1}
        for outer, inner in itertools.pairwise(list(lengths)):
            is_even = all(
                x.strides[outer] == x.strides[inner] * shape[inner] for x, _ in self._accesses()
            )
            if is_even and (outer in self.summed) == (inner in self.summed):
                lengths[inner] *= lengths.pop(outer)
        return lengths

    def _last_axis(self) -> int | None:
        """The innermost one, unless two lanes of a vector along it could hit the same entry."""
        (target,) = self.targets
        last = max(self.lengths, default=None)
        if last is None or self._is_scattered(target.indices, last):
            return None
        return last if target.window.strides[last] else None

    def _instructions(self) -> int:
        """For one vector."""
        computed = (x for x in self.varies if x not in self.known)
        return 1 + sum(_SMOOTH_INSTRUCTIONS if is_smooth(x.name) else 1 for x in computed)

    def _cheapest_axis(self) -> int | None:
        def instructions_per_entry(axis: int) -> float:
            gathers = sum(
                abs(window.strides[axis]) > 1 or self._is_scattered(indices, axis)
                for window, indices in self._accesses()
            )
            vectors = math.ceil(self.lengths[axis] / WIDTH)
            total: float = vectors * (self._instructions() + _ACROSS_LANES * gathers)
            if axis in self.summed:  # the lanes are summed once, after all the other summed axes
                others = (n for k, n in self.lengths.items() if k in self.summed and k != axis)
                total += _ACROSS_LANES / math.prod(others)
            return total / self.lengths[axis]

        return min(reversed(self.lengths), key=instructions_per_entry, default=None)

    def _is_matrix_product(self, columns: int, rows: int) -> bool:
        """Whether many rows read the same vectors."""
        is_shared = not any({columns, rows} <= self.varies[x] for x in self.windows)
        return is_shared and self.lengths[rows] >= _NARROW_ROWS

    def _unrolling(self) -> dict[int, int]:
        """The innermost loop is unrolled. For a sum, so are one or two of the loops around it."""
        axes = self.order[-1:]
        room = _MOST_COPIES
        if self.summed:
            kept = [k for k in reversed(self.order) if k not in self.summed]
            axes = kept[: 2 if self.along in kept else 1] + [k for k in axes if k in self.summed]
            room = (_WIDE_SUMS if has_wide_registers() else _NARROW_SUMS) // len(self.targets)
        most = _MOST_COPIES
        if len(axes) == 3 and not has_wide_registers() and self._is_matrix_product(*axes[:2]):
            # Each vector that is loaded then serves all rows, and the loads keep up with the sums.
            axes = axes[1:]
            room = most = _NARROW_ROWS // len(self.targets)
        room = min(room, _MOST_INSTRUCTIONS // self._instructions())
        copies = dict.fromkeys(self.lengths, 1)
        for axis in axes:
            rounds = math.ceil(self.lengths[axis] / self.lanes(axis))
            copies[axis] = max(min(most, room, rounds), 1)
            room //= copies[axis]
        return copies

    def lanes(self, axis: int) -> int:
        """The entries along an axis that one instruction handles."""
        return WIDTH if axis == self.along else 1
