"""One pass over arrays as a nest of loops, written to a `LoopPlan`.

One round of an unrolled nest handles several *points*, each of which is one entry or one vector.
A node is computed once for all points that agree on the axes along which it varies, and outside
the loops over the other axes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from masterflow._backend import vector_maths
from masterflow._backend.jit import WIDTH, Pointer, Routine, Value, gather, reals
from masterflow._backend.loop_plan import LoopPlan, Target
from masterflow._expression.arrays import IDENTITIES, Window
from masterflow._expression.graph import Node
from masterflow._expression.operations import OPERATIONS


class Coordinate(NamedTuple):
    """The entries ``counter + offset + range(width)`` along an axis; the counter is a loop's."""

    counter: Value | None
    offset: int
    width: int
    copy: int  # its number among those that are unrolled


Point = dict[int, Coordinate]  # by axis


class Access(NamedTuple):
    """Where a vector lies: at one address for each lane, or side by side from a single address."""

    addresses: list[Pointer]
    width: int
    is_reversed: bool = False

    def _oriented(self, value: Value) -> Value:
        return value.shuffled(reversed(range(self.width))) if self.is_reversed else value

    def load(self) -> Value:
        """Read it."""
        if len(self.addresses) > 1:
            return gather(self.addresses)
        return self._oriented(self.addresses[0].load(reals(self.width)))

    def store(self, value: Value) -> None:
        """Write it."""
        pieces = value.lanes() if len(self.addresses) > 1 else [self._oriented(value)]
        for address, piece in zip(self.addresses, pieces, strict=True):
            address.store(piece)


def operate(name: str, operands: list[Value]) -> Value:
    """An elementwise node, on vectors of one width. `lowering` makes those with three operands."""
    match name, operands:
        case "copy", [a]:
            return a
        case "ab + c", [a, b, c]:
            return a.fma(b, c)
        case "ab - c", [a, b, c]:
            return a.fma(b, -c)
        case "c - ab", [a, b, c]:
            return (-a).fma(b, c)
        case "quotient", [a, b, reciprocal]:
            # Markstein's (1990) correction restores the last bit of a / b. It is NaN at inf.
            rough = a * reciprocal
            fine = rough.fma(-b, a).fma(reciprocal, rough)
            return ((fine < rough) | (fine > rough)).select(fine, rough)
    result: Value = OPERATIONS[name].lanes(vector_maths, *operands)
    return result


class Nest(LoopPlan):
    """A plan that can write its code."""

    def write(self, routine: Routine) -> None:
        """Append the loops to a routine."""
        self.routine = routine
        self.values: dict[Any, Value] = {}  # computed so far, by node and point
        self.sums: dict[Any, Value] = {}  # that the loops carry, by target, copy and point
        self.totals = [x for x in self.targets if self.summed and x.operation]
        self._loops([k for k in self.order if k not in self.summed], [{}], self._body)

    def _loops(
        self, axes: list[int], points: list[Point], body: Callable[[list[Point]], None]
    ) -> None:
        """Take the points through the further axes, and give those of each round to ``body``."""
        if not axes:
            body(points)
            return
        for point, node in itertools.product(points, self.varies):
            if self.varies[node] <= set(point):  # so it need not be computed inside
                self._value(node, point)
        outside = self.values
        axis, *inner = axes
        length = self.lengths[axis]
        width = self.lanes(axis)
        step = width * self.copies[axis]

        def one_round(counter: Value | None, start: int, stop: int) -> None:
            self.values = dict(outside)
            offsets = enumerate(range(start, stop, width))
            copies = [Coordinate(counter, k, min(width, stop - k), copy) for copy, k in offsets]
            self._loops(inner, [point | {axis: x} for point in points for x in copies], body)

        looped = length - length % step if length > step else 0
        if looped:
            with self.routine.loop(looped, step, carried=self.sums) as counter:
                one_round(counter, 0, step)
        if looped < length:
            one_round(None, looped, length)
        self.values = outside

    def _width(self, point: Point) -> int:
        return point[self.along].width if self.along in point else 1

    def _access(
        self, array: Value, window: Window, indices: Sequence[Node], point: Point
    ) -> Access:
        """Where a window lies at a point."""
        assert isinstance(array, Pointer)
        scattered = []  # the indices that differ from lane to lane, with their strides
        for node, (_, stride) in zip(indices, window.jumps, strict=True):
            index = self._value(node, point)
            if index.width == 1:
                array += index.lanes()[0].as_integer() * stride
            else:
                scattered.append((index, stride))
        offset = window.offset
        for axis, x in point.items():
            offset += x.offset * window.strides[axis]
            if x.counter and window.strides[axis]:
                array += x.counter * window.strides[axis]

        width = self._width(point)
        step = window.strides[self.along] if self.along in point else 0  # from lane to lane
        if step == 1 and not scattered:
            return Access([array + offset], width)
        if step == -1 and not scattered:
            return Access([array + (offset - width + 1)], width, is_reversed=True)
        addresses = [array + (offset + step * lane) for lane in range(width)]
        for index, stride in scattered:
            lanes = zip(addresses, index.lanes(), strict=True)
            addresses = [address + k.as_integer() * stride for address, k in lanes]
        return Access(addresses, width)

    def _value(self, node: Node, point: Point) -> Value:
        """A vector; or a single lane, if the node does not vary along the vectors' axis."""
        point = {k: x for k, x in point.items() if k in self.varies[node]}
        key = node, *point.items()
        if key in self.values:
            return self.values[key]
        if node in self.known or node.name == "view":
            source = node if node in self.known else node.operands[0]
            value = self.known[source]
            if source.shape:
                value = self._access(value, self.windows[node], self.operands(node), point).load()
        else:
            operands = [self._value(x, point) for x in node.operands]
            width = max(x.width for x in operands)
            value = operate(node.name, [x.spread(width) for x in operands])
        self.values[key] = value
        return value

    def _body(self, points: list[Point]) -> None:
        if not self.summed:
            self._store(points)
            return
        pairs = itertools.product(points, self.totals)
        for (point, target), value in zip(pairs, self._reduced(points), strict=True):
            self._access(target.array, target.window, target.indices, point).store(value)

    def _store(self, points: list[Point]) -> None:
        """All values come before any store, since a target may be an array that is read."""
        pairs = list(itertools.product(points, (x for x in self.targets if x not in self.totals)))
        values = [self._value(x.node, point).spread(self._width(point)) for point, x in pairs]
        for (point, target), value in zip(pairs, values, strict=True):
            access = self._access(target.array, target.window, target.indices, point)
            if target.operation:
                value = operate(target.operation, [access.load(), value])
            access.store(value)

    def _reduced(self, points: list[Point]) -> list[Value]:
        """For each point and target, the reduction over the summed axes.

        Each copy of the innermost loop has a sum of its own, so that they need not wait in line.
        """
        axes = [k for k in self.order if k in self.summed]
        copies = range(self.copies[axes[-1]] if axes else 1)
        for point, target, copy in itertools.product(points, self.totals, copies):
            kind = reals(WIDTH if self.along in axes else self._width(point))
            identity = target.array.like(IDENTITIES[target.operation], kind)
            self.sums[target, copy, *point.values()] = identity

        def add_terms(inner_points: list[Point]) -> None:
            for point, target in itertools.product(inner_points, self.totals):
                kept = (x for axis, x in point.items() if axis not in axes)
                key = target, point[axes[-1]].copy if axes else 0, *kept
                self.sums[key] = self._with_term(self.sums[key], target, point)
            self._store(inner_points)

        self._loops(axes, points, add_terms)
        totals = []
        for point, target in itertools.product(points, self.totals):
            terms = [self.sums.pop((target, copy, *point.values())) for copy in copies]
            while len(terms) > 1:  # in pairs
                terms = [*terms[2:], operate(target.operation, terms[:2])]
            (total,) = terms
            while self.along in axes and total.width > 1:  # and then the lanes, half with half
                half = total.width // 2
                halves = [total.shuffled(range(k, k + half)) for k in (0, half)]
                total = operate(target.operation, halves)
            totals.append(total)
        return totals

    def _with_term(self, total: Value, target: Target, point: Point) -> Value:
        """A running reduction, with the term at one more point."""
        term = target.node
        width = self._width(point)

        def padded(node: Node) -> Value:
            """The lanes past the end of a row hold the identity."""
            value = self._value(node, point).spread(width)
            if width == total.width:
                return value
            lanes = (min(k, width) for k in range(total.width))
            return value.shuffled(lanes, IDENTITIES[target.operation])

        if target.operation == "add" and term.name == "multiply" and term not in self.known:
            a, b = term.operands
            return padded(a).fma(padded(b), total)
        return operate(target.operation, [total, padded(term)])
