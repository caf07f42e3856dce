"""Reverse-mode differentiation, from an array graph to another.

The chain rule fails where it meets 0 times inf. That happens in two ways.

- An entry that is not used, as in a branch that is not taken, has the gradient 0 but may have any
  slope. So each gradient carries a mask of the entries that are used, and other slopes count as 0.
- A root has an infinite slope at 0, where a sum of squares has none. So that slope is capped, which
  gives any norm the gradient 0 at 0.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import elementwise
from masterflow._expression.graph import Node, apply, as_node, walk
from masterflow._expression.slopes import SLOPES, backward, is_flat, through_view, times, zeros
from masterflow._expression.traced import Traced

_BELOW_ANY_ROOT = 1e-200  # lost in rounding, beside the square root of any positive float
_LINEAR = {"add", "subtract", "negative", "multiply", "divide", "view", "reduce", "concatenate"}
# The operations whose value or slope can be inf or NaN at moderate operands.
SINGULAR = {"divide", "power", "sqrt", "log", "log1p", "log2", "log10", "arcsin", "arccos"}
SINGULAR |= {"exp", "expm1", "solve", "cholesky", "call"}


class Adjoint(NamedTuple):
    """The gradient by a node. It is 0 wherever ``used`` is; None means that all entries are."""

    g: Node
    used: Node | None = None

    def plus(self, other: "Adjoint | None") -> "Adjoint":
        """From two uses of one node."""
        if other is None:
            return self
        g = elementwise("add", other.g, self.g)
        if self.used is None or other.used is None:
            return Adjoint(g)
        return Adjoint(g, elementwise("add", self.used, other.used))

    def summed(self) -> "Adjoint":
        """Over all its entries."""
        used = None if self.used is None else Traced(self.used).sum().node
        return Adjoint(Traced(self.g).sum().node, used)

    def where(self, mask: Node) -> "Adjoint":
        """Its share in some entries."""
        used = as_node(1.0) if self.used is None else self.used
        return Adjoint(*(elementwise("where", mask, x, as_node(0.0)) for x in (self.g, used)))


Shares = Iterable[tuple[Node, Adjoint]]


def _property(rule: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """A cached test of nodes, which may ask itself about their operands without recursion."""
    known: dict[Node, bool] = {}

    def holds(node: Node) -> bool:
        for x in walk([node], known):
            if x not in known:
                known[x] = rule(x)
        return known[node]

    return holds


def _unrepeated(node: Node) -> Node:
    """With the length 1 along the axes over which it is broadcast."""
    if node.name != "view" or node.payload.jumps:
        return node
    shape = (n if stride else 1 for n, stride in zip(node.shape, node.payload.strides, strict=True))
    return arrays.view(node.operands[0], tuple(shape), node.payload)


def _masked(slope: Node, used: Node) -> Node:
    """0 where no entry uses it. A broadcast stays one, so that a matrix product does too."""
    slope = _unrepeated(slope)
    used = _unrepeated(used)
    lengths = slope.shape or (1,) * len(used.shape)
    uses: Any = Traced(used)
    uses = uses.sum(tuple(k for k in range(uses.ndim) if lengths[k] == 1), keepdims=True)
    return elementwise("where", uses.node, slope, as_node(0.0))


def _selects(node: Node) -> bool:
    """Whether it may leave entries of an operand unused."""
    operation = node.payload[0] if node.name == "reduce" else node.name
    return operation in ("where", "maximum", "minimum", "write")


def _has_slopes(node: Node) -> bool:
    """Of one that is not in `SLOPES`: whether it multiplies by something that may be NaN."""
    is_sum = node.name == "reduce" and node.payload[0] == "add"
    return node.name in ("absolute", "reduce", "scan", "solve", "cholesky") and not is_sum


class Differentiation:
    """By some inputs. ``tie`` is the share of each side at a corner: 1/2, or NaN."""

    def __init__(self, inputs: Iterable[Node], tie: float = 0.5) -> None:
        self.inputs = set(inputs)
        self.tie = tie
        self.moves = _property(self._moves)
        self._is_curved = _property(self._curves)
        self._may_be_infinite = _property(self._overflows)

    def _moves(self, node: Node) -> bool:
        operands = node.operands[1:] if node.name == "where" else node.operands
        return node in self.inputs or (not is_flat(node) and any(map(self.moves, operands)))

    def _curves(self, node: Node) -> bool:
        if node in self.inputs or not self.moves(node):
            return False
        is_product = node.name == "multiply" and all(map(self.moves, node.operands))
        return is_product or node.name not in _LINEAR or any(map(self._is_curved, node.operands))

    def _overflows(self, node: Node) -> bool:
        """The state and the sources are finite, and so, in practice, are their products."""
        if node.name == "constant":
            values = np.asarray(node.payload)
            return values.dtype != object and not np.isfinite(values.sum())
        is_square = node.name == "multiply" and node.operands[0] is node.operands[1]
        is_ratio = node.name == "divide" and node.operands[1].is_number
        if is_square or (node.name in SINGULAR and not is_ratio):
            return True
        return not node.is_truth_value and any(map(self._may_be_infinite, node.operands))

    def _slopes(self, node: Node) -> Sequence[Any]:
        slopes = SLOPES[node.name](node, *node.operands)
        base, exponent = node.operands[0], node.operands[-1]
        if math.isnan(self.tie) or not self._is_curved(base):
            return slopes
        if node.name == "sqrt":
            return [0.5 / (node + _BELOW_ANY_ROOT)]
        if node.name == "power" and exponent.is_number and 0 < exponent.payload < 1:
            return [exponent / (apply("power", base, 1.0 - exponent) + _BELOW_ANY_ROOT)]
        return slopes

    def _shares(self, node: Node, adjoint: Adjoint) -> Iterator[tuple[Node, Adjoint]]:
        """What a node passes to its operands."""
        g, used = adjoint
        if node.name in SLOPES:
            for x, slope in zip(node.operands, self._slopes(node), strict=False):
                if used is not None and isinstance(slope, Node) and self._may_be_infinite(slope):
                    slope = _masked(slope, used)
                yield x, Adjoint(times(g, slope), used)
            return
        shares = backward(node, g, self.tie)
        masks = self._uses(node, used)
        for x, share, mask in zip(node.operands, shares, masks, strict=False):
            if share is None:
                continue
            own = Adjoint(Traced(share).node, None if mask is None else Traced(mask).node)
            if own.used is not None and _has_slopes(node) and self._may_be_infinite(node):
                own = Adjoint(own.g).where(own.used)
            yield x, own

    def _uses(self, node: Node, used: Node | None) -> Sequence[Any]:
        """The masks of the operands. They travel back as gradients do, where no slope enters."""
        if used is None and not _selects(node):
            return [None] * len(node.operands)
        if node.name in ("solve", "cholesky"):  # each entry reads the whole matrix
            uses = Traced(used).sum((-2, -1), keepdims=True)
            return [np.broadcast_to(uses, x.shape) for x in node.operands]
        if node.name == "absolute":
            return [used]
        everywhere = arrays.broadcast(as_node(1.0), node.shape)
        used = everywhere if used is None else used
        if node.name not in ("reduce", "scan"):
            return backward(node, used, self.tie)
        payload = "add" if node.name == "scan" else ("add", node.payload[1])
        (read,) = backward(Node(node.name, node.operands, payload, node.shape), used, self.tie)
        if not _selects(node):
            return [read]
        (winners,) = backward(node, everywhere, self.tie)
        return [np.where(Traced(read), winners, 0.0)]

    def pulled_back(
        self,
        seeds: Sequence[tuple[Node, Adjoint]],
        ends: Collection[Node],
        shortcuts: Mapping[Node, Callable[[Adjoint], Shares]] | None = None,
    ) -> dict[Node, Adjoint]:
        """From the gradients by some nodes to those by earlier ones, the ``ends``.

        A shortcut takes the place of the chain rule at its node.
        """
        totals: dict[Node, Adjoint] = {}
        shortcuts = shortcuts or {}

        def collect(node: Node, adjoint: Adjoint) -> None:
            if not self.moves(node):
                return
            if adjoint.g.shape != node.shape:  # a scalar beside arrays
                adjoint = adjoint.summed()
            # A view is passed at once, so that each use of a broadcast is one matrix product.
            if node.name == "view" and node not in ends and node not in shortcuts:
                source = node.operands[0]
                collect(source, _through_view(node, adjoint, totals.pop(source, None)))
            else:
                totals[node] = adjoint.plus(totals.get(node))

        for node, adjoint in seeds:
            collect(node, adjoint)
        for node in reversed(list(walk((node for node, _ in seeds), ends))):
            if node in totals and node not in ends:
                rule = shortcuts.get(node, functools.partial(self._shares, node))
                for x, share in rule(totals.pop(node)):
                    collect(x, share)
        return totals


def _through_view(view: Node, adjoint: Adjoint, total: Adjoint | None) -> Adjoint:
    g = through_view(view, adjoint.g, None if total is None else total.g)
    if total is not None and total.used is None:
        return Adjoint(g)
    used = arrays.broadcast(as_node(1.0) if adjoint.used is None else adjoint.used, view.shape)
    if adjoint.used is None and through_view(view, used, None).name != "write":  # it sees all
        return Adjoint(g)
    return Adjoint(g, through_view(view, used, None if total is None else total.used))


def gradient(
    outputs: Sequence[Node], weights: Sequence[Node], inputs: Sequence[Node], *, tie: float = 0.5
) -> list[Node]:
    """That of ``sum(weights * outputs)`` by each input. The weights count as constants.

    Each corner is taken by itself: its two sides count equally or, if ``tie`` is NaN, give NaN.
    """
    seeds = [(node, Adjoint(weight)) for node, weight in zip(outputs, weights, strict=True)]
    totals = Differentiation(inputs, tie).pulled_back(seeds, set(inputs))
    return [totals[x].g if x in totals else zeros(x.shape) for x in inputs]
