"""Reverse-mode differentiation, from an array graph to another (Griewank and Walther, 2008).

The chain rule fails where it meets 0 times inf. That happens in two ways.

- An entry that is not used, as in a branch that is not taken, has the gradient 0 but may have any
  slope. So each gradient carries a mask of the entries that are used, and other slopes count as 0.
- A root has an infinite slope at 0, where a sum of squares has none. So that slope is capped, which
  gives any norm the gradient 0 at 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.arrays import elementwise, filled
from masterflow._expression.graph import Node, apply, as_node, fold, operation_of, walk
from masterflow._expression.slopes import SLOPES, ZERO, backward, is_flat, through_view, times
from masterflow._expression.traced import Traced

_BELOW_ANY_ROOT = 1e-200  # lost in rounding, beside the square root of any positive float
_LINEAR = {"add", "subtract", "negative", "multiply", "divide", "view", "reduce", "concatenate"}
# The operations whose value or slope can be inf or NaN at moderate operands.
SINGULAR = {
    *("divide", "power", "sqrt", "log", "log1p", "log2", "log10", "arcsin", "arccos"),
    *("exp", "expm1", "arctan2", *arrays.ON_MATRICES, "call"),
}
_ALL = as_node(1.0)  # the mask of a node whose entries are all known to be used


def _total(node: Node) -> Node:
    return arrays.reduce("add", node, range(len(node.shape)))


class Adjoint(NamedTuple):
    """The gradient g by a node. It is 0 wherever the mask ``used`` is."""

    g: Node
    used: Node = _ALL

    def plus(self, other: Adjoint | None) -> Adjoint:
        """From two uses of one node."""
        if other is None:
            return self
        g = elementwise("add", other.g, self.g)
        if _ALL in (self.used, other.used):
            return Adjoint(g)
        return Adjoint(g, elementwise("add", self.used, other.used))

    def where(self, mask: Node) -> Adjoint:
        """Its share in some entries."""
        return Adjoint(*(elementwise("where", mask, x, ZERO) for x in self))


Shares = Iterable[tuple[Node, Adjoint]]


def _lazily(rule: Callable[[Node, list[bool]], bool]) -> Callable[[Node], bool]:
    """A `fold` that goes on as the graph grows."""
    known: dict[Node, bool] = {}

    def holds(node: Node) -> bool:
        if node not in known:
            known.update(fold([node], rule, known))
        return known[node]

    return holds


def _may_be_infinite(node: Node, operands: list[bool]) -> bool:
    """The state and the sources are finite, and so, in practice, are their products."""
    match node:
        case Node("constant"):
            return not np.isfinite(np.asarray(node.payload, float).sum())
        case Node("divide", [_, Node(is_number=True)]):
            return any(operands)
    return node.is_square or node.name in SINGULAR or (any(operands) and not node.is_truth_value)


def _unrepeated(node: Node) -> Node:
    """With the length 1 along the axes over which it is broadcast."""
    match node:
        case Node("view", [source], window):
            return arrays.view(source, window.unrepeated(node.shape), window)
    return node


def _masked(slope: Node, used: Node) -> Node:
    """0 where no entry uses it. A broadcast stays one, so that a matrix product does too."""
    slope = _unrepeated(slope)
    uses = Traced(_unrepeated(used))
    repeated = tuple(k for k in range(uses.ndim) if not slope.shape or slope.shape[k] == 1)
    return elementwise("where", uses.sum(repeated, keepdims=True).node, slope, 0.0)


def _masks(node: Node, used: Node, tie: float) -> Sequence[Any]:
    """Those of the operands. They travel back as gradients do, where no slope enters."""
    selects = operation_of(node) in ("where", "maximum", "minimum", "write", "sort")
    if node.name == "absolute" or (used is _ALL and not selects):
        return [used] * len(node.operands)
    everywhere = filled(node, 1.0)
    used = everywhere if used is _ALL else used
    match node.name:
        case name if name in arrays.ON_MATRICES:
            uses = Traced(used).sum((-2, -1), keepdims=True)
            return [np.broadcast_to(uses, x.shape) for x in node.operands]
        case "reduce" | "scan":  # it reads what a sum would
            payload = "add" if node.name == "scan" else ("add", node.payload[1])
            (read,) = backward(Node(node.name, node.operands, payload, node.shape), used, tie)
            if selects:
                (winners,) = backward(node, everywhere, tie)
                return [np.where(Traced(read), winners, 0.0)]
            return [read]
    return backward(node, used, tie)


def _through_view(view: Node, adjoint: Adjoint, total: Adjoint | None) -> Adjoint:
    """The adjoint of a view's source, with any ``total`` so far."""
    g_so_far, used_so_far = total or (None, None)
    g = through_view(view, adjoint.g, g_so_far)
    if used_so_far is _ALL:
        return Adjoint(g)
    used = arrays.broadcast(adjoint.used, view.shape)
    if adjoint.used is _ALL and through_view(view, used).name != "write":  # it sees all entries
        return Adjoint(g)
    return Adjoint(g, through_view(view, used, used_so_far))


class Differentiation:
    """By some inputs. ``tie`` is the share of each side at a corner: 1/2, or NaN."""

    def __init__(self, inputs: Iterable[Node], tie: float = 0.5) -> None:
        self.inputs = set(inputs)
        self.tie = tie
        self.moves = _lazily(self._moves)
        self._is_curved = _lazily(self._curves)
        self._may_be_infinite = _lazily(_may_be_infinite)

    def _moves(self, node: Node, operands: list[bool]) -> bool:
        """Whether a node has a slope in the inputs."""
        values = operands[1:] if node.name == "where" else operands
        return node in self.inputs or (any(values) and not is_flat(node))

    def _curves(self, node: Node, operands: list[bool]) -> bool:
        """Whether it is not linear in them."""
        if node in self.inputs or not self.moves(node):
            return False
        is_product = node.name == "multiply" and all(map(self.moves, node.operands))
        return is_product or node.name not in _LINEAR or any(operands)

    def _slopes(self, node: Node) -> Sequence[Any]:
        """Those in `SLOPES`, but capped for a root that may be a norm."""
        if not math.isnan(self.tie):
            match node.name, node.operands:
                case "sqrt", [x] if self._is_curved(x):
                    return [0.5 / (node + _BELOW_ANY_ROOT)]
                case "power", [x, p] if p.is_number and 0 < p.payload < 1 and self._is_curved(x):
                    return [p / (apply("power", x, 1.0 - p) + _BELOW_ANY_ROOT)]
        return SLOPES[node.name](node, *node.operands)

    def _shares(self, node: Node, adjoint: Adjoint) -> Shares:
        """What a node passes to its operands."""
        g, used = adjoint
        if node.name in SLOPES:
            for x, slope in zip(node.operands, self._slopes(node), strict=False):
                if used is not _ALL and isinstance(slope, Node) and self._may_be_infinite(slope):
                    slope = _masked(slope, used)
                yield x, Adjoint(times(g, slope), used)
            return
        # These multiply by something that may be NaN.
        has_slopes = node.name in ("absolute", "reduce", "scan", *arrays.ON_MATRICES)
        has_slopes &= operation_of(node) != "add"
        shares = backward(node, g, self.tie)
        for x, share, mask in zip(
            node.operands, shares, _masks(node, used, self.tie), strict=False
        ):
            if share is not None:
                own = Adjoint(Traced(share).node, Traced(mask).node)
                if own.used is not _ALL and has_slopes and self._may_be_infinite(node):
                    own = Adjoint(own.g).where(own.used)
                yield x, own

    def pulled_back(
        self,
        seeds: Sequence[tuple[Node, Adjoint]],
        ends: Collection[Node],
        shortcuts: Collection[Node] = (),
        shortcut: Any = None,
    ) -> dict[Node, Adjoint]:
        """From the gradients by some nodes to those by earlier ones, the ``ends``.

        At the nodes ``shortcuts``, ``shortcut(node, adjoint)`` gives the shares of earlier ones.
        """
        totals: dict[Node, Adjoint] = {}

        def collect(node: Node, adjoint: Adjoint) -> None:
            if not self.moves(node):
                return
            if adjoint.g.shape != node.shape:  # a scalar beside arrays
                adjoint = Adjoint(*map(_total, adjoint))
            # A view is passed at once, so that each use of a broadcast is one matrix product.
            if node.name == "view" and node not in ends and node not in shortcuts:
                source = node.operands[0]
                collect(source, _through_view(node, adjoint, totals.pop(source, None)))
            else:
                totals[node] = adjoint.plus(totals.get(node))

        for node, adjoint in seeds:
            collect(node, adjoint)
        for node in reversed([*walk(dict(seeds), ends)]):
            if node in totals and node not in ends:
                rule = shortcut if node in shortcuts else self._shares
                for x, share in rule(node, totals.pop(node)):
                    collect(x, share)
        return totals


def gradient_by(node: Node, totals: Mapping[Node, Adjoint]) -> Node:
    """It is 0 for a node that was not reached."""
    return totals[node].g if node in totals else filled(node, 0.0)


def gradient(
    outputs: Sequence[Node], weights: Sequence[Node], inputs: Sequence[Node], *, tie: float = 0.5
) -> list[Node]:
    """That of ``sum(weights * outputs)`` by each input. The weights count as constants.

    Each corner is taken by itself: its two sides count equally or, if ``tie`` is NaN, give NaN.
    """
    seeds = [*zip(outputs, map(Adjoint, weights), strict=True)]
    totals = Differentiation(inputs, tie).pulled_back(seeds, set(inputs))
    return [gradient_by(x, totals) for x in inputs]
