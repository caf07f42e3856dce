"""The gradient of a loss at a tie: the mean of those just above and just below it.

The chain rule gives that for a lone `abs` or `maximum`. But ``sign(w) * abs(w)`` has the slope 1 at
0 only if both factors take w to be on the same side. So:

1. Each value is traced back to its *roots*: the state, or the last nodes that mix entries, such as
   a matrix product. The tests of values with the same roots form a *family*.
2. A family opens a *piece* of the graph, which ends where all paths from it meet again: at its
   post-dominator.
3. Each piece is copied for the two sides. In a copy, a tie is decided by the direction in which the
   tested value moves as the roots rise, or fall.
4. The gradient passes through both copies, with the weight 1/2 each.

Where the piece jumps, or one side has no finite slope, there is no such mean. The gradient is then
that of the branch that the code takes.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import attrs
import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import elementwise, filled
from masterflow._expression.gradient import SINGULAR, Adjoint, Differentiation, Shares, gradient_by
from masterflow._expression.graph import Node, apply, as_node, kinds_of, operation_of, walk
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.slopes import KINKS, ZERO, backward
from masterflow._expression.traced import Traced

_JUMPS = ("sign", "less", "less_equal", "equal", "not_equal")
_ROUNDING = 1e-9  # the relative gap between two branches that counts as no jump; by trial
_STEEPEST = (
    1e150  # a slope past this is infinite, or the capped one of a root; its square is finite
)

Kinds = dict[Node, int]
Roots = dict[Node, frozenset[int]]  # the kinds of the roots that move each node


def _is_root(node: Node) -> bool:
    """Whether it starts a new value, as a matrix product does. Others pass their operands' on."""
    if node.name == "reduce":
        return operation_of(node) != "add" or node.operands[0].name == "multiply"
    return node.name not in OPERATIONS and node.name != "view"


def _deciding(order: list[Node]) -> set[Node]:
    """The nodes that reach the loss other than through an index, whose tie NumPy decides."""
    found = {order[-1]}
    for node in reversed(order):
        if node in found:
            found.update(node.operands[: {"view": 1, "write": 2}.get(node.name)])
    return found


def _families(
    order: list[Node], kinds: Kinds, by: Differentiation
) -> tuple[Roots, list[list[Node]]]:
    """The roots of each node, and the families that the chain rule alone would get wrong."""
    roots: Roots = {}
    rivals: dict[int, frozenset[int]] = {}  # for a maximum over an axis, its entries' roots
    families = defaultdict(list)
    deciding = _deciding(order)
    for node in order:
        roots[node] = frozenset([kinds[node]])
        if node in by.inputs:
            continue
        below = frozenset().union(*(roots[x] for x in node.operands if by.moves(x)))
        if not _is_root(node):
            roots[node] = below
        if node.name == "reduce" and operation_of(node) in KINKS:
            rivals[kinds[node]] = below
        if below and node.name in KINKS + _JUMPS and node in deciding:
            families[below].append(node)
    kept = []
    for own, tests in families.items():
        is_lone = tests[0].name in KINKS and len({kinds[x] for x in tests}) == 1
        # A winner ties with the maximum wherever it is, so that is no corner.
        finds_winner = any(own & rivals[root] for root in own if root in rivals)
        if not (is_lone or finds_winner):
            kept.append(tests)
    return roots, kept


def _ends(
    order: list[Node], kinds: Kinds, by: Differentiation, roots: Roots, families: list[list[Node]]
) -> dict[Node, Node]:
    """For each test, the first node through which all paths from its family and a root go.

    The post-dominators are found as by Cooper, Harvey and Kennedy (2001).
    """
    position = {node: k for k, node in enumerate(order)}.__getitem__
    dominator: dict[Node, Node] = {}  # the first node on all paths to the loss

    def meeting(a: Node, b: Node) -> Node:
        while a is not b:
            a, b = sorted((a, b), key=position)
            a = dominator[a]
        return a

    alike = defaultdict(list)
    for node in reversed(order):
        alike[kinds[node]].append(node)
        if node not in by.inputs:
            for x in node.operands:
                dominator[x] = meeting(dominator.get(x, node), node)
    ends: dict[Node, Node] = {}
    for tests in families:
        meetings = (functools.reduce(meeting, tests + alike[root]) for root in roots[tests[0]])
        end = min(meetings, key=position)
        while not by.moves(end):
            end = dominator[end]
        ends |= dict.fromkeys(tests, end)
    return ends


@attrs.frozen
class _Side:
    """The copies of the pieces, as the roots rise (the sign 1) or fall (-1)."""

    sign: int
    by: Differentiation
    kinds: Kinds
    copies: dict[Node, Node] = attrs.Factory(dict)
    _tangents: dict[Node, Node] = attrs.Factory(dict)

    def _tangent(self, value: Node) -> Node:
        """How it moves with its roots. Their entries move at unlike speeds, so that they part."""
        known = self._tangents
        pending = [value]
        while pending:
            node = pending.pop()
            if node in known:
                continue
            moving = {k: x for k, x in enumerate(node.operands) if self.by.moves(x)}
            lacking = [x for x in moving.values() if x not in known]
            if not self.by.moves(node):
                known[node] = filled(node, 0.0)
            elif _is_root(node):
                speeds = np.random.default_rng(self.kinds[node]).uniform(1, 2, node.shape)
                known[node] = arrays.constant(self.sign * speeds)
            elif lacking:
                pending += [node, *lacking]
            elif node.name in ("view", "reduce"):  # these are linear
                known[node] = node.on([known[moving[0]], *node.operands[1:]])
            else:  # a pointwise slope is the same forward as backward
                terms = (backward(node, known[x], self.by.tie)[k] for k, x in moving.items())
                known[node] = sum((x for x in terms if x is not None), filled(node, 0.0))
        return known[value]

    def decided(self, test: Node, a: Node, b: Node = ZERO) -> Node:
        """A test on the copies of its operands, with a tie broken as those move."""
        lead = apply("side", elementwise("subtract", self._tangent(a), self._tangent(b)))
        # It compares the originals, so that theory meets no new place where Q may jump.
        first, second = (*test.operands, ZERO)[:2]
        is_tied = apply("equal", first, second)
        if test.name in _JUMPS:
            broken = lead if test.name == "sign" else apply(test.name, lead, 0.0)
            return apply("where", is_tied, broken, test)
        order = apply("less", second, first) - apply("less", first, second)
        lead = apply("where", is_tied, lead, order)
        if test.name == "absolute":
            return lead * a
        if_above = a if test.name == "maximum" else b
        if_below = b if test.name == "maximum" else a
        otherwise = apply("where", apply("less", lead, 0.0), if_below, 0.5 * (a + b))
        return apply("where", apply("less", 0.0, lead), if_above, otherwise)


def _is_at_most(a: Node, b: Node | float) -> Node:
    """A test that matters only at a tie. It fails for NaN."""
    return apply("less_equal", apply("side", a - b), 0.0)


class _Pieces:
    """The pieces of a loss, with their copies."""

    def __init__(self, loss: Node, by: Differentiation) -> None:
        order = [*walk([loss], by.inputs)]
        kinds = kinds_of([loss])
        self.by = by
        self.roots, families = _families(order, kinds, by)
        self.tests = _ends(order, kinds, by, self.roots, families)  # with the end of each
        self.sides = [_Side(sign, by, kinds) for sign in (1, -1)]
        self.inside: dict[Node, set[Node]] = {}  # the nodes of pieces, with the ends still to come
        self.ends: set[Node] = set()
        for node in order:
            awaited = {self.tests[node]} if node in self.tests else set()
            awaited.update(*(self.inside.get(x, ()) for x in node.operands))
            if not awaited:
                continue
            for side in self.sides:
                copy = node.on(side.copies[x] if x in self.inside else x for x in node.operands)
                kinds[copy] = kinds[node]
                side.copies[node] = (
                    side.decided(node, *copy.operands) if node in self.tests else copy
                )
            if awaited == {node}:
                self.ends.add(node)
            else:
                self.inside[node] = awaited - {node}

    def _piece(self, end: Node) -> tuple[list[Node], dict[Node, None]]:
        """Its nodes, with the branches back to their roots; and the nodes that enter it."""
        nodes = [end]
        seen = {end}
        inlets: dict[Node, None] = {}
        for node in nodes:  # which grows
            for x in node.operands:
                is_branch = self.by.moves(x) and not _is_root(x) and x not in self.ends
                if not (x in self.inside or is_branch):
                    inlets[x] = None
                elif x not in seen:
                    seen.add(x)
                    nodes.append(x)
        return nodes, inlets

    def shares(self, end: Node, adjoint: Adjoint) -> Shares:
        """From the gradient by the end of a piece to those by the nodes that enter it."""
        nodes, inlets = self._piece(end)
        names = {x.name for x in nodes}
        pulled_back = functools.partial(self.by.pulled_back, ends=inlets)
        half = Adjoint(adjoint.g * 0.5, adjoint.used)
        seeds = [(side.copies[end], half) for side in self.sides]
        if names.intersection(_JUMPS):
            gaps = [copy - end for copy, _ in seeds]
            is_continuous = _is_at_most(
                gaps[0] * gaps[0] + gaps[1] * gaps[1], _ROUNDING**2 * end * end
            )
            # A jump may only happen to be 0 here. Then the sides differ in their gradients by the
            # values that are not tested.
            tested = frozenset().union(*(self.roots[x] for x in nodes if x in self.tests))
            others = [x for x in inlets if self.by.moves(x) and not self.roots[x] <= tested]
            totals = [pulled_back([seed]) for seed in seeds if others]
            for x in others:
                above = Traced(gradient_by(x, totals[0]))
                below = Traced(gradient_by(x, totals[1]))
                gap = np.square(above - below).sum().node
                size = np.square(above + below).sum().node
                agrees = _is_at_most(gap, _ROUNDING**2 * size)
                is_continuous = apply("logical_and", is_continuous, agrees)
            seeds = [(copy, half.where(is_continuous)) for copy, _ in seeds]
            seeds.append((end, adjoint.where(1.0 - is_continuous)))
        means = pulled_back(seeds)
        if names & SINGULAR:
            taken = pulled_back([(end, adjoint)])
            for x, mean in means.items():
                is_finite = _is_at_most(mean.g * mean.g, _STEEPEST**2)
                literal = taken.get(x, Adjoint(filled(x, 0.0), filled(x, 0.0)))
                means[x] = mean.where(is_finite).plus(literal.where(1.0 - is_finite))
        return means.items()


def descent_of(loss: Node, inputs: Sequence[Node]) -> list[Node]:
    """Minus the gradient of a scalar, by each input."""
    by = Differentiation(inputs)
    totals = {}
    if by.moves(loss):
        pieces = _Pieces(loss, by)
        seed = loss, Adjoint(as_node(-1.0))
        totals = by.pulled_back([seed], by.inputs, pieces.ends, pieces.shares)
    return [gradient_by(x, totals) for x in inputs]
