"""Momentum, as the graph of a rule shows it.

Some parts v with the gain 1 are a *velocity* if they are a stable linear filter of a push g, and
the parts w that read them move by nothing else::

    v <- v + K v + g(w, x),        Q_w = C v + c g(w, x)

Here K and C are constant, and c is a number for each part. That covers Polyak's heavy ball, with
or without damping, Nesterov's method, and filters side by side or in series.
"""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import affine_map, exceeds, substituted
from masterflow._expression.arrays import filled
from masterflow._expression.graph import Node, kinds_of, rebuilt, walk
from masterflow._expression.operations import OPERATIONS
from masterflow._numerics.arrays import Floats, Integers
from masterflow._sources import RandomGraph

_MOST_COUPLED = 2_000  # components of a velocity whose K is not diagonal, and so is held whole
_ELEMENTWISE = ("add", "subtract", "negative", "multiply", "divide")


@attrs.frozen(eq=False)
class Momentum:
    """The velocity of a model."""

    parts: tuple[int, ...]  # by their place in the state
    rates: Floats  # K; or its diagonal, if that is all

    def at_rest(self, push: Any) -> Any:
        """``-K^-1 g``: the velocity that a steady push keeps up. Both are (..., component)."""
        if self.rates.ndim == 1:
            return push / -self.rates
        return push @ np.linalg.inv(-self.rates).T

    def decayed(self, velocities: Floats, steps: Integers) -> Floats:
        """``(1 + K)**n v``, for each velocity v with its own number of steps n."""
        if self.rates.ndim == 1:
            return velocities * (1 + self.rates) ** steps[:, None]
        step = np.eye(len(self.rates)) + self.rates
        return np.asarray(np.matvec([np.linalg.matrix_power(step, n) for n in steps], velocities))


def readers(outputs: Sequence[Node], inputs: Sequence[Node]) -> set[Node]:
    """The nodes that depend on any of these inputs."""
    found = set(inputs)
    for node in walk(outputs):
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _unguarded(_: Node, node: Node) -> Node:
    """``where(test, x, nan)`` is x, wherever the rule is defined."""
    last = node.operands[-1] if node.name == "where" else node
    is_guard = node.name == "where" and last.is_number and math.isnan(last.payload)
    return node.operands[1] if is_guard else node


def _pushes(q: list[Node], moving: set[Node], varying: set[Node]) -> list[Floats]:
    """Each Q at v = 0, in two trials, where random numbers stand in for its terms.

    However two sums are spelt, their trials are in proportion only if the sums are.
    """
    rng = np.random.default_rng(0)
    kinds = kinds_of(q)
    trials: dict[int, Any] = {}
    for node, kind in kinds.items():
        if kind in trials:
            continue
        operands = [trials[kinds[x]] for x in node.operands]
        if node.is_number:
            trials[kind] = np.full(2, float(node.payload))
        elif node.name in _ELEMENTWISE:
            trials[kind] = OPERATIONS[node.name].numpy(*operands)
        elif node in moving:  # a view or a sum of v
            trials[kind] = sum(operands, np.zeros(2))
        elif node in varying:
            trials[kind] = 1 + rng.random(2)
        else:
            trials[kind] = np.full(2, 1 + rng.random())
    return [trials[kinds[x]] for x in q]


def _in_proportion(own: Floats, push: Floats) -> bool:
    return math.isclose(own[0] * push[1], own[1] * push[0]) and bool(push.any() or not own.any())


@np.errstate(all="ignore")
def momentum_in(graph: RandomGraph, parts: Sequence[int]) -> Momentum | None:
    """If these parts of a graph's state, which have the gain 1, are a velocity."""
    inputs = graph.program.new_inputs()
    q = rebuilt(graph.program.inline(inputs), _unguarded)
    v = [inputs[k] for k in parts]
    moving = readers(q, v)
    varying = readers(q, inputs)
    # The terms through which the other parts and the data enter what reads v.
    terms = {x for node in moving for x in node.operands if x in varying and x not in moving}
    terms |= {q[k] for k in parts if q[k] not in moving}
    moved = [k for k in range(len(q)) if q[k] in moving and k not in parts]
    if not moved or exceeds(1, [q[k] for k in (*parts, *moved)], [*v, *terms]):
        return None
    for k in parts:
        is_read = not readers(q, [inputs[k]]).isdisjoint(q[:k] + q[k + 1 :])
        if not is_read or any(k in feed.last_use for feed in graph.feeds.values()):
            return None
    pushes = _pushes(q, moving, varying)
    if not all(any(_in_proportion(pushes[w], pushes[k]) for k in parts) for w in moved):
        return None
    try:
        unpushed = substituted([q[k] for k in parts], {x: filled(x, 0.0) for x in terms})
        matrix = affine_map(unpushed, v)[:, :-1]
    except UnsupportedError:  # too large to write out
        return None
    rates = eigenvalues = matrix.diagonal()
    if matrix.nnz > np.count_nonzero(rates):
        if len(rates) > _MOST_COUPLED or not np.isfinite(matrix.data).all():
            return None
        rates = matrix.toarray()
        eigenvalues = np.linalg.eigvals(rates)
    return Momentum(tuple(parts), rates) if abs(1 + eigenvalues).max() < 1 else None
