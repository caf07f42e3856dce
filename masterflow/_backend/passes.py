"""An array graph as machine code for one member: its passes in order, and their memory.

Each root of `fusion` needs an array. An output has one already, its *home*, which may still hold
an input. A root is computed there if it can be, and else in the scratch, where an array is used
again after the last pass that reads it. So a step mostly updates the state in place.
"""

import functools
import math
from collections import defaultdict

from masterflow._backend.fusion import CALLED, IN_PLACE, Pass, fused
from masterflow._backend.jit import ONE_LANE, WIDTH, Pointer, Routine, Value
from masterflow._backend.lapack import factorise, multiply
from masterflow._backend.loop_plan import Target
from masterflow._backend.lowering import WRITES, write_chain
from masterflow._backend.merge_sort import sort_rows
from masterflow._backend.nests import Nest, operate
from masterflow._backend.row_operations import row_routine
from masterflow._backend.streams import padded
from masterflow._expression.arrays import LAPACK, Window, pieces_of
from masterflow._expression.graph import Node, Program, Shape

_GAP = 3 * WIDTH  # after each array; it keeps arrays of 2**k entries out of one set of the cache


def value_at(address: Pointer, shape: Shape) -> Value:
    """An array is its address, and a scalar is loaded."""
    return address if shape else address.load(ONE_LANE)


class Workspace:
    """A routine's numbers and tables, and its scratch, which is handed out in whole vectors."""

    def __init__(
        self, routine: Routine, numbers: Pointer, tables: Pointer, scratch: Pointer
    ) -> None:
        self.routine = routine
        self.row_routine = functools.cache(functools.partial(row_routine, routine.function.module))
        self.size = 0  # of the scratch that is taken
        self._numbers = numbers
        self._tables = tables
        self._scratch = scratch

    def new(self, size: int) -> Pointer:
        """Room for an array."""
        array = self._scratch + self.size
        self.size += padded(size) + _GAP
        return array

    def constant(self, node: Node) -> Value:
        """The value of a constant of a `Template`."""
        position: int = node.payload
        if node.shape:
            return (self._tables + position).follow()
        return (self._numbers + position).load(ONE_LANE)


class _PassWriter:
    """Writes the passes that compute the keys of ``homes``, and adds each root to ``known``."""

    def __init__(
        self, space: Workspace, known: dict[Node, Value], homes: dict[Node, Pointer]
    ) -> None:
        self.space = space
        self.known = known
        self.homes = homes
        self.passes = fused(list(homes))
        self.now = 0  # the number of the pass that is being written
        self.last_read = {x: k for k, own in enumerate(self.passes) for x in own.reads}
        self.last_read |= dict.fromkeys(homes, len(self.passes))
        self.content = {array: x for x, array in known.items()}  # the node that an array holds
        self.temporaries: set[Value] = set()  # the arrays that were taken from the scratch
        self.free: dict[int, list[Pointer]] = defaultdict(list)  # of those, by size
        self.destination = dict(homes)  # also of the writes that lead to an output
        for output, home in homes.items():
            for node in write_chain(output):
                self.destination.setdefault(node, home)

    def write(self) -> None:
        for own in self.passes:
            for x in own.reads:
                if x not in self.known:
                    self.known[x] = self.space.constant(x)
            self._write_pass(own)
            for x in own.reads:
                array = self.known[x]
                is_dead = self.last_read[x] == self.now and self.content.get(array) is x
                if is_dead and isinstance(array, Pointer) and array in self.temporaries:
                    self.free[x.size].append(array)
            self.now += 1

    def _may_overwrite(self, array: Value, protected: set[Node]) -> bool:
        """Whether no later pass reads it.

        This pass may, but only at the entry that it writes. It reads other entries of the
        ``protected`` nodes.
        """
        held = self.content.get(array)
        return held is None or (self.last_read.get(held, 0) <= self.now and held not in protected)

    def _array_for(self, root: Node, protected: set[Node]) -> Pointer:
        """Its home, or else a temporary array."""
        array = self.homes.get(root)
        if not (array and self._may_overwrite(array, protected)):
            free = self.free[root.size]
            array = free.pop() if free else self.space.new(root.size)
            self.temporaries.add(array)
        self.content[array] = root
        return array

    def _nest(
        self, shape: Shape, *targets: Target, summed: Shape = (), in_order: bool = False
    ) -> None:
        Nest(self.known, shape, targets, summed, in_order).write(self.space.routine)

    def _write_pass(self, own: Pass) -> None:
        first = own.roots[0]
        if not first.shape and first.name not in ("view", "reduce", "write"):
            self.known[first] = operate(first.name, [self.known[x] for x in first.operands])
            return
        if first.name in IN_PLACE:
            arrays = {first: self._changed(first, own)}
        elif first.name in CALLED:
            arrays = {first: self._called(first, own)}
        else:
            arrays = self._filled(own)
        for root, array in arrays.items():
            self.known[root] = value_at(array, root.shape)

    def _filled(self, own: Pass) -> dict[Node, Pointer]:
        """The array of each root, after loops that write all of its entries."""
        first = min(own.roots, key=lambda x: x.name != "reduce")
        stored = [x for x in own.roots if x.name != "reduce"]
        if first.name == "concatenate" or not stored:
            protected = set(own.reads)
        else:
            protected = {x.operands[0] for x in own.inner + own.roots if x.name == "view"}
        arrays = {root: self._array_for(root, protected) for root in own.roots}
        whole = Window.whole(first.shape)
        stores = [Target(x, arrays[x], Window.whole(x.shape)) for x in stored]
        if first.name == "reduce":
            shape = first.operands[0].shape
            summed = first.payload[1]
            kept = iter(whole.strides)
            window = Window(0, tuple(0 if k in summed else next(kept) for k in range(len(shape))))
            totals = (x for x in own.roots if x not in stored)
            sums = (Target(x.operands[0], arrays[x], window, x.payload[0]) for x in totals)
            self._nest(shape, *sums, *stores, summed=summed)
        elif first.name == "concatenate":
            for piece, window in pieces_of(first):
                self._nest(piece.shape, Target(piece, arrays[first], window))
        else:
            self._nest(first.shape, *stores)
        return arrays

    def _called(self, root: Node, own: Pass) -> Pointer:
        """The array of a root that a routine fills."""
        array = self._array_for(root, set(own.reads))
        write = factorise if root.name in LAPACK else sort_rows
        write(self.space.routine, self.space.new, root, array, self.known[root.operands[0]])
        return array

    def _changed(self, root: Node, own: Pass) -> Pointer:
        """The array of a root that changes its first operand. That is copied only if it must be."""
        source, *others = root.operands
        array = self.known[source]
        protected = {*others, *(x for node in own.inner for x in node.operands)}
        is_ours = array in self.temporaries or array is self.destination.get(root)
        if isinstance(array, Pointer) and is_ours and self._may_overwrite(array, protected):
            self.content[array] = root
        else:
            array = self._array_for(root, set(own.reads))
            self._nest(root.shape, Target(source, array, Window.whole(root.shape)))

        if root.name == "write":
            window, adds = root.payload
            values, *indices = others
            target = Target(values, array, window, "add" if adds else "", tuple(indices))
            self._nest(values.shape, target, in_order=True)
        elif root.name == "matmul":
            multiply(self.space.routine, root, array, *(self.known[x] for x in others))
        else:
            *stack, rows, width = (1, *root.shape)  # a vector is one row
            operation = self.space.row_routine(root.name, root.payload)
            self.space.routine.call(operation, array, math.prod(stack), rows, width)
        return array


def compute(
    space: Workspace, program: Program, inputs: list[Value], homes: list[Pointer]
) -> dict[int, Value]:
    """Put each output that is an array in its home, which may be an input. Returns the scalars."""
    input_nodes, nodes = program.nodes()
    known = dict(zip(input_nodes, inputs, strict=True))
    outputs: dict[Node, Pointer] = {}
    for k, home in zip(program.outputs, homes, strict=True):
        # Each home gets a root of its own, which shares the loop of the value that it copies.
        node = nodes[k]
        is_in_place = node.name in WRITES or known.get(node) is home
        if node in outputs or not is_in_place:
            node = Node("copy", (node,), None, node.shape)
        outputs[node] = home
    _PassWriter(space, known, outputs).write()
    for node, home in outputs.items():
        array = known[node]
        if isinstance(array, Pointer) and array is not home:
            home.copy_from(array, node.size)
    return {k: known[node] for k, node in enumerate(outputs) if not node.shape}
