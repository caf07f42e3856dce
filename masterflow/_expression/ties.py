"""The gradient of a loss at a tie: the mean of those just above and just below it.

The chain rule gives that for a lone `abs` or `maximum`. But ``sign(w) * abs(w)`` has the slope 1 at
0 only if both factors take w to be on the same side. So the tests of one value form a *family*. The
piece of the graph from a family to where its paths meet again is copied for each side. In a copy a
tie is decided by the direction in which the tested value moves as the family's roots rise, or fall.

Where the piece jumps, or one side has no finite slope, there is no such mean. The gradient is then
that of the branch that the code takes.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import elementwise
from masterflow._expression.gradient import SINGULAR, Adjoint, Differentiation
from masterflow._expression.graph import Node, apply, as_node, kinds_of, walk
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.slopes import KINKS, backward, zeros
from masterflow._expression.traced import Traced

_TESTS = (*KINKS, "sign", "less", "less_equal", "equal", "not_equal")
_ZERO = as_node(0.0)
_ROUNDING = 1e-9  # the relative gap between two branches that counts as no jump
_STEEPEST = 1e150  # a slope past this is infinite, or the capped one of a root


def _is_root(node: Node) -> bool:
    """Whether it starts a new value, as a matrix product does. Others pass their operands' on."""
    if node.name == "reduce":
        return bool(node.payload[0] != "add" or node.operands[0].name == "multiply")
    return node.name not in OPERATIONS and node.name != "view"


def _deciding(order: list[Node]) -> set[Node]:
    """The nodes that reach the loss other than through an index, whose tie NumPy decides."""
    found = {order[-1]}
    for node in reversed(order):
        if node in found:
            found.update(node.operands[: {"view": 1, "write": 2}.get(node.name)])
    return found


class _Corners:
    """The families of a loss, and the two copies of the pieces that they open."""

    def __init__(self, loss: Node, by: Differentiation) -> None:
        self.by = by
        self.order = list(walk([loss], by.inputs))
        self.kinds = kinds_of([loss])
        self.roots: dict[Node, frozenset[int]] = {}  # the kinds of those that move each node
        self.inside: set[Node] = set()  # of a piece, but not its end
        self.ends: list[Node] = []
        self.copies: dict[int, dict[Node, Node]] = {1: {}, -1: {}}
        self._tangents: dict[int, dict[Node, Node]] = {1: {}, -1: {}}
        self.end_of = end_of = self._ends()
        awaited: dict[Node, set[Node]] = {}  # the ends of the pieces that hold a node
        for node in self.order:
            own = {end_of[node]} if node in end_of else set()
            own = own.union(*(awaited.get(x, ()) for x in node.operands))
            if not own:
                continue
            for side in self.copies:
                self._copy(node, side, is_test=node in end_of)
            awaited[node] = own - {node}
            if awaited[node]:
                self.inside.add(node)
            else:
                self.ends.append(node)

    def _families(self) -> Iterator[tuple[list[Node], frozenset[int]]]:
        """The tests whose values have the same kinds of root, but for a lone kink."""
        roots = self.roots
        rivals: dict[int, frozenset[int]] = {}  # for a maximum over an axis, its entries' roots
        families = defaultdict(list)
        deciding = _deciding(self.order)
        for node in self.order:
            if node in self.by.inputs:
                roots[node] = frozenset([self.kinds[node]])
                continue
            below = frozenset().union(*(roots[x] for x in node.operands if self.by.moves(x)))
            roots[node] = frozenset([self.kinds[node]]) if _is_root(node) else below
            if node.name == "reduce" and node.payload[0] in KINKS:
                rivals[self.kinds[node]] = below
            if below and node.name in _TESTS and node in deciding:
                families[below].append(node)
        for own, tests in families.items():
            is_lone = tests[0].name in KINKS and len({self.kinds[x] for x in tests}) == 1
            # A winner ties with the maximum wherever it is, so that is no corner.
            finds_winner = any(own & rivals[root] for root in own if root in rivals)
            if not (is_lone or finds_winner):
                yield tests, own

    def _ends(self) -> dict[Node, Node]:
        """For each test, the first node through which all paths from its family and a root go."""
        position = {node: k for k, node in enumerate(self.order)}
        gate: dict[Node, Node] = {}  # the post-dominator: the first node on all paths to the loss

        def meeting(a: Node, b: Node) -> Node:
            while a is not b:
                a, b = sorted((a, b), key=position.__getitem__)
                a = gate[a]
            return a

        alike = defaultdict(list)
        for node in reversed(self.order):
            alike[self.kinds[node]].append(node)
            for x in () if node in self.by.inputs else node.operands:
                gate[x] = meeting(gate.get(x, node), node)
        ends: dict[Node, Node] = {}
        for tests, roots in self._families():
            meetings = (functools.reduce(meeting, tests + alike[root]) for root in roots)
            end = min(meetings, key=position.__getitem__)
            while not self.by.moves(end):
                end = gate[end]
            ends |= dict.fromkeys(tests, end)
        return ends

    def _tangent(self, value: Node, side: int) -> Node:
        """How it moves with its roots. Their entries move at unlike speeds, so that they part."""
        known = self._tangents[side]
        pending = [value]
        while pending:
            node = pending.pop()
            if node in known:
                continue
            moving = {k: x for k, x in enumerate(node.operands) if self.by.moves(x)}
            if not self.by.moves(node):
                known[node] = zeros(node.shape)
            elif _is_root(node):
                speeds = np.random.default_rng(self.kinds[node]).uniform(1, 2, node.shape)
                known[node] = arrays.constant(side * speeds)
            elif lacking := [x for x in moving.values() if x not in known]:
                pending += [node, *lacking]
            elif node.name in ("view", "reduce"):  # these are linear
                operands = (known[moving[0]], *node.operands[1:])
                known[node] = Node(node.name, operands, node.payload, node.shape)
            else:  # a pointwise slope is the same forward as backward
                terms = (backward(node, known[x], self.by.tie)[k] for k, x in moving.items())
                known[node] = sum((x for x in terms if x is not None), zeros(node.shape))
        return known[value]

    def _copy(self, node: Node, side: int, *, is_test: bool) -> None:
        copies = self.copies[side]
        operands = tuple(copies[x] if x in self.inside else x for x in node.operands)
        copies[node] = Node(node.name, operands, node.payload, node.shape)
        self.kinds[copies[node]] = self.kinds[node]
        if is_test:
            copies[node] = self._decided(node, side, *operands)

    def _decided(self, test: Node, side: int, a: Node, b: Node = _ZERO) -> Node:
        """A test on the copies of its operands, with a tie broken as those move."""
        speed = elementwise("subtract", self._tangent(a, side), self._tangent(b, side))
        lead = apply("side", speed)
        # It compares the originals, so that theory meets no new place where Q may jump.
        first, second = (*test.operands, _ZERO)[:2]
        is_tied = apply("equal", first, second)
        if test.name not in KINKS:
            broken = lead if test.name == "sign" else apply(test.name, lead, 0.0)
            return apply("where", is_tied, broken, test)
        order = apply("less", second, first) - apply("less", first, second)
        lead = apply("where", is_tied, lead, order)
        if test.name == "absolute":
            return lead * a
        if_above, if_below = (a, b) if test.name == "maximum" else (b, a)
        otherwise = apply("where", apply("less", lead, 0.0), if_below, 0.5 * (a + b))
        return apply("where", apply("less", 0.0, lead), if_above, otherwise)

    def _piece(self, end: Node) -> tuple[list[Node], dict[Node, None]]:
        """Its nodes, with the branches back to their roots; and the nodes that enter it."""
        nodes, seen = [end], {end}
        inlets: dict[Node, None] = {}
        for node in nodes:
            for x in node.operands:
                is_branch = self.by.moves(x) and not _is_root(x) and x not in self.ends
                if not (x in self.inside or is_branch):
                    inlets[x] = None
                elif x not in seen:
                    seen.add(x)
                    nodes.append(x)
        return nodes, inlets

    def _agreements(
        self, sides: list[Node], adjoint: Adjoint, inlets: dict[Node, None], others: list[Node]
    ) -> Iterator[Node]:
        """Whether both sides have one gradient by each of the values that are not tested.

        If not, the piece jumps by an amount that only happens to be 0 here.
        """
        if not others:
            return
        above, below = (self.by.pulled_back([(x, adjoint)], inlets) for x in sides)
        for x in others:
            a, b = (Traced(own[x].g if x in own else zeros(x.shape)) for own in (above, below))
            gap, size = (Traced(np.sum(np.square(own))).node for own in (a - b, a + b))
            yield _is_at_most(gap, _ROUNDING**2 * size)

    def shares(self, end: Node, adjoint: Adjoint) -> Iterator[tuple[Node, Adjoint]]:
        """From the gradient by the end of a piece to those by the nodes that enter it."""
        nodes, inlets = self._piece(end)
        sides = [copies[end] for copies in self.copies.values()]
        half = Adjoint(adjoint.g * 0.5, adjoint.used)
        seeds = [(x, half) for x in sides]
        if any(x.name in _TESTS and x.name not in KINKS for x in nodes):
            above, below = (x - end for x in sides)
            is_continuous = _is_at_most(above * above + below * below, _ROUNDING**2 * end * end)
            tests = (x for x in nodes if x in self.end_of)
            tested = frozenset().union(*(self.roots[x] for x in tests))
            others = [x for x in inlets if self.by.moves(x) and not self.roots[x] <= tested]
            for agrees in self._agreements(sides, half, inlets, others):
                is_continuous = apply("logical_and", is_continuous, agrees)
            seeds = [(x, half.where(is_continuous)) for x in sides]
            seeds.append((end, adjoint.where(1.0 - is_continuous)))
        means = self.by.pulled_back(seeds, inlets)
        if SINGULAR.isdisjoint(x.name for x in nodes):
            yield from means.items()
            return
        taken = self.by.pulled_back([(end, adjoint)], inlets)
        for x, mean in means.items():
            is_finite = _is_at_most(mean.g * mean.g, as_node(_STEEPEST**2))
            literal = taken.get(x, Adjoint(zeros(x.shape), zeros(x.shape)))
            yield x, mean.where(is_finite).plus(literal.where(1.0 - is_finite))


def _is_at_most(a: Node, b: Node) -> Node:
    """A test that matters only at a tie. It fails for NaN."""
    return apply("less_equal", apply("side", a - b), 0.0)


def descent_of(loss: Node, inputs: Sequence[Node]) -> list[Node]:
    """Minus the gradient of a scalar, by each input."""
    by = Differentiation(inputs)
    totals = {}
    if by.moves(loss):
        corners = _Corners(loss, by)
        shortcuts = {end: functools.partial(corners.shares, end) for end in corners.ends}
        totals = by.pulled_back([(loss, Adjoint(as_node(-1.0)))], by.inputs, shortcuts)
    return [totals[x].g if x in totals else zeros(x.shape) for x in inputs]
