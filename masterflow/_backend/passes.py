"""An array graph as machine code for one member: its passes in order, and their memory."""

import functools
import math
from collections import defaultdict

from masterflow._backend.fusion import IN_PLACE, Pass, fused
from masterflow._backend.jit import WIDTH, Pointer, Routine, Value, reals
from masterflow._backend.nests import Nest, Target, operate
from masterflow._backend.row_operations import row_routine
from masterflow._expression.arrays import Window, pieces_of
from masterflow._expression.graph import Node, Program


class Workspace:
    """A routine's numbers and tables, and its scratch, which is handed out in whole vectors."""

    def __init__(
        self, routine: Routine, constants: Pointer, tables: Pointer, scratch: Pointer
    ) -> None:
        self.routine, self.constants, self.tables, self._scratch = (
            routine,
            constants,
            tables,
            scratch,
        )
        self.size = 0
        self.row_routine = functools.cache(functools.partial(row_routine, routine.function.module))

    def new(self, size: int) -> Pointer:
        """Room for an array. The gap keeps arrays of 2**k entries out of one set of the cache."""
        start, self.size = self.size, self.size + size + -size % WIDTH + 3 * WIDTH
        return self._scratch + start


class _Writer:
    """Writes the passes one after another. An array is free after the last pass that reads it."""

    def __init__(
        self, space: Workspace, known: dict[Node, Value], homes: dict[Node, Pointer]
    ) -> None:
        self.space, self.known, self.homes = space, known, homes
        self.passes = fused(list(homes))
        self.last_read = {x: k for k, own in enumerate(self.passes) for x in own.reads}
        self.last_read |= dict.fromkeys(homes, len(self.passes))
        self.tenant = {id(array): x for x, array in known.items()}
        self.owned: set[int] = set()  # the arrays that may be used again
        self.free: dict[int, list[Pointer]] = defaultdict(list)
        self.now = 0
        self.goals = dict(homes)  # with the writes on the way to each output
        for node, home in homes.items():
            while node.name == "write":
                self.goals.setdefault(node := node.operands[0], home)

    def run(self) -> None:
        for self.now, own in enumerate(self.passes):  # noqa: B020
            for x in own.reads:
                if x not in self.known:
                    self.known[x] = constant_of(self.space, x)
            self._write(own)
            for x in own.reads:
                array = self.known[x]
                is_done = self.last_read[x] == self.now and self.tenant.get(id(array)) is x
                if is_done and id(array) in self.owned and isinstance(array, Pointer):
                    self.free[x.size].append(array)

    def _is_vacant(self, array: Value, seen: set[Node]) -> bool:
        """The pass may still read it, at just the entry that it writes; so not as in ``seen``."""
        tenant = self.tenant.get(id(array))
        return tenant is None or (self.last_read.get(tenant, 0) <= self.now and tenant not in seen)

    def _place(self, node: Node, seen: set[Node]) -> Pointer:
        array = self.homes.get(node)
        if not (array and self._is_vacant(array, seen)):
            array = (
                self.free[node.size].pop() if self.free[node.size] else self.space.new(node.size)
            )
            self.owned.add(id(array))
        self.tenant[id(array)] = node
        return array

    def _write(self, own: Pass) -> None:
        first, nest = own.roots[0], functools.partial(Nest, self.space.routine, self.known)
        if not first.shape and first.name not in ("view", "reduce", "write"):
            self.known[first] = operate(first.name, [self.known[x] for x in first.operands])
            return
        if first.name in IN_PLACE:
            arrays = [self._change(first, own)]
        else:
            viewed = {x.operands[0] for x in own.inner + own.roots if x.name == "view"}
            is_elementwise = first.name not in ("reduce", "concatenate")
            arrays = [
                self._place(x, viewed if is_elementwise else set(own.reads)) for x in own.roots
            ]
        pairs, whole = list(zip(own.roots, arrays, strict=True)), Window.whole(first.shape)
        if first.name == "reduce":
            shape, axes, kept = first.operands[0].shape, first.payload[1], iter(whole.strides)
            window = Window(0, tuple(0 if k in axes else next(kept) for k in range(len(shape))))
            targets = [Target(x.operands[0], array, window, (), x.payload[0]) for x, array in pairs]
            nest(shape, targets, summed=axes)
        elif first.name == "concatenate":
            for piece, window in pieces_of(first):
                nest(piece.shape, [Target(piece, arrays[0], window)])
        elif first.name not in IN_PLACE:
            nest(first.shape, [Target(x, array, whole) for x, array in pairs])
        for x, array in pairs:
            self.known[x] = array if x.shape else array.load(reals(1))

    def _change(self, node: Node, own: Pass) -> Pointer:
        """In the array of its first operand, if nothing else needs that."""
        (source, *others), routine = node.operands, self.space.routine
        array, seen = self.known[source], {*others, *(x for own in own.inner for x in own.operands)}
        is_ours = id(array) in self.owned or array is self.goals.get(node)
        if isinstance(array, Pointer) and is_ours and self._is_vacant(array, seen):
            self.tenant[id(array)] = node
        else:
            array = self._place(node, set(own.reads))
            Nest(routine, self.known, node.shape, [Target(source, array, Window.whole(node.shape))])
        if node.name == "write":
            window, adds = node.payload
            target = Target(others[0], array, window, tuple(others[1:]), "add" * adds)
            Nest(routine, self.known, others[0].shape, [target], in_order=True)
        else:
            *lead, rows, width = (1, *node.shape)
            routine.call(
                self.space.row_routine(node.name, node.payload), array, math.prod(lead), rows, width
            )
        return array


def constant_of(space: Workspace, node: Node) -> Value:
    """Its payload is a position among the numbers, or among the tables."""
    position: int = node.payload
    if node.shape:
        return (space.tables + position).follow()
    return (space.constants + position).load(reals(1))


def compute(
    space: Workspace, program: Program, inputs: list[Value], homes: list[Pointer]
) -> dict[int, Value]:
    """Put each output that is an array in its home, which may be an input. Returns the others.

    Inputs are addresses for arrays, and single lanes for scalars.
    """
    given, nodes = program.nodes()
    known, outputs = dict(zip(given, inputs, strict=True)), dict[Node, Pointer]()
    for k, home in zip(program.outputs, homes, strict=True):
        is_own = nodes[k].name == "write" or known.get(nodes[k]) is home
        is_own &= nodes[k] not in outputs
        outputs[nodes[k] if is_own else Node("copy", (nodes[k],), None, nodes[k].shape)] = home
    _Writer(space, known, outputs).run()
    for node, home in outputs.items():
        if isinstance(array := known[node], Pointer) and array is not home:
            home.copy_from(array, node.size)
    return {k: known[node] for k, node in enumerate(outputs) if not node.shape}
