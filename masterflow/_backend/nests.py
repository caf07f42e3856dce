"""One pass over arrays as a nest of loops, with vectors along one axis and tiles in registers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from masterflow._backend import vector_maths
from masterflow._backend.jit import (
    WIDTH,
    Pointer,
    Routine,
    Value,
    gather,
    has_wide_registers,
    reals,
)
from masterflow._backend.lowering import CONTRACTED
from masterflow._expression.arrays import IDENTITIES, Window
from masterflow._expression.graph import Node, Shape, walk
from masterflow._expression.operations import OPERATIONS, Form

_BODY = 200  # instructions in an unrolled loop; more would only take longer to compile
_DEAR = 30  # instructions in an exponential and its like
_UNROLLED = 4  # copies along one axis; so many sums hide the latency of an addition
_ACROSS = 8  # the cost, in loads, of gathering a vector or of summing its lanes


class Coordinate(NamedTuple):
    """The entries ``counter + offset + range(width)`` along an axis; the counter is a loop's."""

    counter: Value | None
    offset: int
    width: int
    copy: int  # its number among those that are unrolled


Point = dict[int, Coordinate]  # by axis


class Target(NamedTuple):
    """Where a pass puts a node, and the operation, if any, that joins it with others there."""

    node: Node
    array: Pointer
    window: Window
    indices: tuple[Node, ...] = ()
    operation: str = ""


def operate(name: str, operands: list[Value]) -> Value:
    """An elementwise node, on vectors of one width."""
    if name == "copy":
        return operands[0]
    if name in CONTRACTED:
        a, b, c = operands
        return (-a if name == "c - ab" else a).intrinsic(
            "fmuladd", b, -c if name == "ab - c" else c
        )
    if name == "quotient":  # Markstein's correction restores the last bit; it is NaN at inf
        a, b, reciprocal = operands
        rough = a * reciprocal
        fine = rough.intrinsic("fmuladd", -b, a).intrinsic("fmuladd", reciprocal, rough)
        return ((fine < rough) | (fine > rough)).select(fine, rough)
    result: Value = OPERATIONS[name].lanes(vector_maths, *operands)
    return result


class Nest:
    """Computes its targets for every entry of a shape, from values that are ``known``.

    Those are addresses for arrays, and single lanes for scalars. The ``summed`` axes are reduced.
    With ``in_order``, targets may be hit twice, and so are written in C order.
    """

    def __init__(
        self,
        routine: Routine,
        known: Mapping[Node, Value],
        shape: Shape,
        targets: list[Target],
        *,
        summed: Shape = (),
        in_order: bool = False,
    ) -> None:
        self.routine, self.known, self.targets, self.summed = routine, known, targets, summed
        self.values: dict[Any, Value] = {}
        self.sums: dict[Any, Value] = {}
        self.windows: dict[Node, Window] = {}  # of the nodes that are loaded
        self.varies: dict[Node, set[int]] = {}  # the axes along which each node does
        self._read(shape)
        self.lengths = self._merged(shape)
        self.varies = {x: axes & set(self.lengths) for x, axes in self.varies.items()}
        self.along = self._in_order_axis() if in_order else self._cheapest_axis()
        order = sorted(self.lengths, key=lambda k: (k in summed, k == self.along))
        self.copies = self._tile(order[-1:] if in_order else order)
        kept = [k for k in order if k not in summed]
        self._nest(kept, [{}], functools.partial(self._finish, order[len(kept) :]))

    def _operands(self, node: Node) -> tuple[Node, ...]:
        return () if node in self.known else node.operands[node.name == "view" :]

    def _read(self, shape: Shape) -> None:
        tops = [x for target in self.targets for x in (target.node, *target.indices)]
        for node in walk(tops, self.known):
            if node in self.known and node.shape != shape:  # a scalar, or the source of a view
                self.varies[node] = set()
                continue
            if node in self.known or node.name == "view":
                self.windows[node] = Window.whole(shape) if node in self.known else node.payload
            strides = self.windows[node].strides if node in self.windows else ()
            own = {k for k, stride in enumerate(strides) if stride}
            self.varies[node] = own.union(*(self.varies[x] for x in self._operands(node)))
        used = {*tops, *(x for node in self.varies for x in self._operands(node))}
        self.windows = {x: window for x, window in self.windows.items() if x in used}
        self.varies = {x: axes for x, axes in self.varies.items() if x in used}

    def _accesses(self) -> Iterator[tuple[Window, set[int]]]:
        """Each window, with the axes along which its indices vary."""
        loads = ((window, self._operands(x)) for x, window in self.windows.items())
        for window, indices in (*loads, *((x.window, x.indices) for x in self.targets)):
            yield window, set().union(*(self.varies[x] for x in indices))

    def _merged(self, shape: Shape) -> dict[int, int]:
        """An axis joins the next if every window runs on evenly from one to the other."""
        lengths = {k: n for k, n in enumerate(shape) if n > 1}
        for outer, inner in itertools.pairwise(list(lengths)):
            if (outer in self.summed) == (inner in self.summed) and all(
                x.strides[outer] == x.strides[inner] * shape[inner] for x, _ in self._accesses()
            ):
                lengths[inner] *= lengths.pop(outer)
        return lengths

    def _in_order_axis(self) -> int | None:
        last, (target,) = max(self.lengths, default=None), self.targets
        is_scattered = any(last in self.varies[x] for x in target.indices)
        return None if last is None or is_scattered or not target.window.strides[last] else last

    def _cost(self) -> int:
        """Instructions for one vector."""
        names = (x.name for x in self.varies if x not in self.known)
        forms = (OPERATIONS[name].form if name in OPERATIONS else None for name in names)
        return 1 + sum(_DEAR if form is Form.SMOOTH else 1 for form in forms)

    def _cheapest_axis(self) -> int | None:
        def cost(k: int) -> float:
            uneven = sum(abs(x.strides[k]) > 1 or k in axes for x, axes in self._accesses())
            total = -(-self.lengths[k] // WIDTH) * (self._cost() + _ACROSS * uneven)
            terms = math.prod(n for j, n in self.lengths.items() if j in self.summed and j != k)
            return (total + _ACROSS * (k in self.summed) / terms) / self.lengths[k]

        return min(reversed(self.lengths), key=cost, default=None)

    def _tile(self, order: list[int]) -> dict[int, int]:
        """The copies along each axis. A sum wants many, so that each load serves several."""
        room = min(_BODY // self._cost(), (16 if has_wide_registers() else 4) // len(self.targets))
        kept = [k for k in order if k not in self.summed]
        if self.summed:
            axes = [*kept[::-1][: 1 + (self.along in kept)], *order[len(kept) :][-1:]]
        else:
            axes, room = order[-1:], min(_BODY // self._cost(), _UNROLLED)
        copies = dict.fromkeys(self.lengths, 1)
        for k in axes:
            vectors = -(-self.lengths[k] // (WIDTH if k == self.along else 1))
            copies[k] = max(min(_UNROLLED, room, vectors), 1)
            room //= copies[k]
        return copies

    def _nest(
        self, axes: list[int], points: list[Point], body: Callable[[list[Point]], None]
    ) -> None:
        """Take the points through the further axes, and give each tile to ``body``."""
        if not axes:
            body(points)
            return
        for point, (node, varies) in itertools.product(points, self.varies.items()):
            if varies <= set(point):  # so it need not be computed inside
                self._value(node, point)
        axis, length, outside = axes[0], self.lengths[axes[0]], self.values
        width = WIDTH if axis == self.along else 1
        step = width * self.copies[axis]

        def tile(index: Value | None, start: int, stop: int) -> None:
            self.values = dict(outside)
            firsts = enumerate(range(start, stop, width))
            own = [Coordinate(index, k, min(width, stop - k), copy) for copy, k in firsts]
            self._nest(axes[1:], [point | {axis: x} for point in points for x in own], body)

        if looped := length - length % step if length > step else 0:
            with self.routine.loop(looped, step, carried=self.sums) as index:
                tile(index, 0, step)
        if looped < length:
            tile(None, looped, length)
        self.values = outside

    def _addresses(
        self, array: Value, window: Window, indices: tuple[Node, ...], point: Point
    ) -> tuple[list[Pointer], int]:
        """One for each lane, and 1; or the lowest alone, and a width, negative if they descend."""
        assert isinstance(array, Pointer)
        offset, width, stride = window.offset, 1, 0
        jumps = [
            (self._value(x, point), own) for x, (_, own) in zip(indices, window.jumps, strict=True)
        ]
        for value, own in jumps:
            if value.width == 1:
                array += value.lanes()[0].as_integer() * own
        for axis, x in point.items():
            if own := window.strides[axis]:
                array += x.counter * own if x.counter else 0
                offset += x.offset * own
                if axis == self.along:
                    width, stride = x.width, own
        jumps = [(value, own) for value, own in jumps if value.width > 1]
        if not jumps and (abs(stride) == 1 or width == 1):
            is_descending = stride < 0 and width > 1
            return [
                array + (offset - (width - 1) * is_descending)
            ], -width if is_descending else width
        lanes = [
            array + (offset + stride * k) for k in range(jumps[0][0].width if jumps else width)
        ]
        for value, own in jumps:
            lanes = [x + k.as_integer() * own for x, k in zip(lanes, value.lanes(), strict=True)]
        return lanes, 1

    def _load(self, addresses: list[Pointer], width: int) -> Value:
        if len(addresses) > 1:
            return gather(addresses)
        value = addresses[0].load(reals(abs(width)))
        return value.shuffled(range(-width)[::-1]) if width < 0 else value

    def _value(self, node: Node, point: Point) -> Value:
        """A vector; or a single lane, if the node does not vary along the vectors' axis."""
        if node in self.known and not node.shape:
            return self.known[node]
        point = {k: x for k, x in point.items() if k in self.varies[node]}
        if (key := (node, *point.items())) in self.values:
            return self.values[key]
        if node not in self.windows:
            operands = [self._value(x, point) for x in node.operands]
            width = max(x.width for x in operands)
            value = operate(node.name, [x.spread(width) for x in operands])
        elif (source := node if node in self.known else node.operands[0]).shape:
            own = self.known[source], self.windows[node], self._operands(node)
            value = self._load(*self._addresses(*own, point))
        else:
            value = self.known[source]
        return self.values.setdefault(key, value)

    def _width(self, point: Point) -> int:
        return point[self.along].width if self.along in point else 1

    def _finish(self, summed: list[int], points: list[Point]) -> None:
        """All values come before any store, since a target may be an array that is read."""
        pairs = list(itertools.product(points, self.targets))
        if self.summed:
            values = self._reduced(summed, points)
        else:
            values = [self._value(x.node, point).spread(self._width(point)) for point, x in pairs]
        for (point, x), value in zip(pairs, values, strict=True):
            addresses, width = self._addresses(x.array, x.window, x.indices, point)
            if x.operation and not self.summed:
                value = operate(x.operation, [self._load(addresses, width), value])
            if len(addresses) > 1:
                for address, lane in zip(addresses, value.lanes(), strict=True):
                    address.store(lane)
            else:
                addresses[0].store(value.shuffled(range(-width)[::-1]) if width < 0 else value)

    def _reduced(self, axes: list[int], points: list[Point]) -> list[Value]:
        """For each point and target, the reduction over some axes."""
        copies = range(self.copies[axes[-1]] if axes else 1)
        keys = [(tuple(point.values()), k) for point in points for k in range(len(self.targets))]
        for point, (k, target), copy in itertools.product(points, enumerate(self.targets), copies):
            width = WIDTH if self.along in axes else self._width(point)
            start = self.routine.integer(0).like(IDENTITIES[target.operation], reals(width))
            self.sums[tuple(point.values()), k, copy] = start

        def add(tile: list[Point]) -> None:
            for point, (k, target) in itertools.product(tile, enumerate(self.targets)):
                kept = tuple(x for axis, x in point.items() if axis not in axes)
                key = kept, k, point[axes[-1]].copy if axes else 0
                self.sums[key] = self._joined(self.sums[key], target, point)

        self._nest(axes, points, add)
        totals = []
        for key in keys:
            name, terms = self.targets[key[1]].operation, [self.sums.pop((*key, k)) for k in copies]
            while len(terms) > 1:
                terms = [*terms[2:], operate(name, terms[:2])]
            total = terms[0]
            while self.along in axes and (half := total.width // 2):
                total = operate(name, [total.shuffled(range(k, k + half)) for k in (0, half)])
            totals.append(total)
        return totals

    def _joined(self, total: Value, target: Target, point: Point) -> Value:
        """With one more term. The lanes past the end of a row hold the identity."""
        node, width = target.node, self._width(point)

        def padded(x: Node) -> Value:
            value, lanes = self._value(x, point).spread(width), range(total.width)
            if width == total.width:
                return value
            return value.shuffled((min(k, width) for k in lanes), IDENTITIES[target.operation])

        if target.operation == "add" and node.name == "multiply" and node not in self.known:
            return padded(node.operands[0]).intrinsic("fmuladd", padded(node.operands[1]), total)
        return operate(target.operation, [total, padded(node)])
