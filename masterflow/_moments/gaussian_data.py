"""Gaussian data, whose averages need no nodes, and other data that two moments suffice for."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from masterflow._expression import arrays
from masterflow._expression.affine import degrees, exceeds, filled, substituted
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, inputs_of, walk
from masterflow._expression.inner_products import bottlenecks, in_order, size_of
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.traced import Traced
from masterflow._moments.atoms import Nodes
from masterflow._numerics.cubature.gaussian import factor
from masterflow._sources.sources import Flat, Gaussian, Signal, Source, is_dependent

MAX_FIELDS = 64
_EXACT = 1e-9  # the relative error of a quadrature that counts as none


def _cores(outputs: Sequence[Node], others: Mapping[Node, object]) -> list[Node]:
    """The last non-linear functions of these sources alone, or the sources themselves."""
    reads, cores = degrees(outputs, others), list[Node]()
    is_mixed = degrees(outputs, [x for x in inputs_of(outputs) if x not in others])
    for node in (x for x in reads if reads[x] and not is_mixed[x]):
        if node in others or exceeds(1, [node], [x for x in node.operands if reads[x]]):
            cores.append(node)
    return [x for x in walk(outputs, set(cores)) if x in cores]


def as_gaussian(
    outputs: Sequence[Node], sources: Mapping[Node, Source | Signal], degree: int
) -> tuple[list[Node], list[Node]] | None:
    """Outputs, and their standard normal inputs, in which other data keep just two moments.

    None unless the outputs are polynomials of that degree in those data.
    """
    if any(map(is_dependent, sources.values())):
        return None
    normals = [node for node, x in sources.items() if isinstance(x, Gaussian)]
    others = {k: x for k, x in sources.items() if k not in normals and isinstance(x, Source)}
    cores = _cores(outputs, others)
    if exceeds(degree, outputs, cores):
        return None
    needed = set(inputs_of([x for x in cores if x not in others]))
    new: dict[Node, Node] = {}
    for node in cores:
        if isinstance(others.get(node), Flat) and node not in needed:
            normals.append(Node("input", shape=node.shape))
            new[node] = normals[-1] * math.sqrt(1 / 12) + 0.5
    if cores := [x for x in cores if x not in new]:
        if size_of(cores) > MAX_FIELDS:
            return None
        own = {x: others[x] for x in inputs_of(cores)}
        if (nodes := Nodes.of(cores, own, 2)).error > _EXACT:
            return None
        values = evaluate_rows(Program.of(list(own), cores), nodes.values)
        values -= (mean := nodes.weights @ values)
        normals.append(Node("input", shape=mean.shape))
        flat = Traced(factor(values.T * nodes.weights @ values) @ Traced(normals[-1]) + mean)
        for node in cores:
            new[node], flat = flat[: node.size].reshape(node.shape).node, flat[node.size :]
    return substituted(outputs, new), normals


def gaussian_mean(node: Node, normals: Sequence[Node]) -> Node | None:
    """The graph of the mean of a scalar that is quadratic in a few Gaussian fields h.

    It is ``f(0) + sum(grad(df/dh) . grad(h)) / 2``, with gradients in the normal inputs.
    """
    own = degrees([node], normals)
    fields = in_order([node], bottlenecks([node], set(normals), lambda x: own[x] == 1))
    if node.shape or own[node] > 2 or size_of(fields) > MAX_FIELDS:
        return None
    one, free = arrays.constant(1.0), {x: Node("input", shape=x.shape) for x in fields}
    slopes = gradient(substituted([node], free), [one], list(free.values()))
    total = node
    for h, slope in zip(fields, substituted(slopes, {x: h for h, x in free.items()}), strict=True):
        for unit in np.eye(h.size).reshape(h.size, *h.shape):
            pair = (gradient([x], [arrays.constant(unit)], normals) for x in (h, slope))
            for a, b in zip(*pair, strict=True):
                total = total + Traced(np.sum(Traced(a) * Traced(b)) / 2).node
    return substituted([total], {x: filled(x, 0.0) for x in normals})[0]
