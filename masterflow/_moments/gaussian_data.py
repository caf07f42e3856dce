"""Gaussian data, whose averages need no nodes, and other data that two moments suffice for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._expression.affine import exceeds, substituted
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, as_node, inputs_of, walk
from masterflow._expression.inner_products import bottlenecks, in_order, size_of
from masterflow._expression.numpy_reader import split_rows
from masterflow._expression.structure import degrees
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import Sources, inputs_for, unit_weights, zeros_for
from masterflow._moments.atoms import EXACT, law_of
from masterflow._numerics.cubature.gaussian import factor
from masterflow._sources import Flat, Gaussian, is_dependent

MAX_FIELDS = 64  # the equations have terms for each pair of them


def sorted_sources(sources: Sources) -> tuple[list[Node], Sources]:
    """The standard normal ones, and the others."""
    normals = [node for node, x in sources.items() if isinstance(x, Gaussian)]
    return normals, {node: x for node, x in sources.items() if node not in normals}


def slices_for(nodes: Sequence[Node], flat: Any) -> dict[Node, Node]:
    """The substitution of consecutive slices of a traced vector for some nodes."""
    slices: Any = split_rows(flat[None], [x.shape for x in nodes])
    return {node: x[0].node for node, x in zip(nodes, slices, strict=True)}


def _noises(outputs: Sequence[Node], sources: Sources) -> list[Node]:
    """The last non-linear functions of these sources alone, or the sources themselves."""
    in_these = degrees(outputs, sources)
    in_others = degrees(outputs, [x for x in inputs_of(outputs) if x not in sources])
    found = {
        node
        for node in in_these
        if in_these[node]
        and not in_others[node]
        and (node in sources or exceeds(1, [node], [x for x in node.operands if in_these[x]]))
    }
    return [x for x in walk(outputs, found) if x in found]


def as_gaussian(
    outputs: Sequence[Node], sources: Sources, degree: int
) -> tuple[list[Node], list[Node]] | None:
    """The outputs and their standard normal inputs, of which there is at least one.

    Other data become Gaussian, with their own mean and covariance. The result is None unless the
    outputs are polynomials of the given degree in those data.
    """
    if any(map(is_dependent, sources.values())):
        return None
    normals, others = sorted_sources(sources)
    noises = _noises(outputs, others)
    if exceeds(degree, outputs, noises):
        return None
    # A uniform array that enters only as it is needs no quadrature, and may have any size.
    transformed = inputs_of([x for x in noises if x not in others])
    uniform = inputs_for(
        x for x in noises if isinstance(others.get(x), Flat) and x not in transformed
    )
    normals += uniform.values()
    new = {node: z * math.sqrt(1 / 12) + 0.5 for node, z in uniform.items()}
    if noises := [x for x in noises if x not in uniform]:
        if size_of(noises) > MAX_FIELDS:
            return None
        law = law_of(noises, {x: others[x] for x in inputs_of(noises)}, 2)
        if law.error > EXACT:
            return None
        mean = law.weights @ law.values
        deviations = law.values - mean
        root = factor(deviations.T * law.weights @ deviations)
        normals.append(Node("input", shape=mean.shape))
        new |= slices_for(noises, root @ Traced(normals[-1]) + mean)
    return substituted(outputs, new), normals or [Node("input")]


def gaussian_mean(node: Node, normals: Sequence[Node]) -> Node | None:
    """The graph of the mean of a scalar f that is quadratic in a few Gaussian fields h.

    It is ``f(0) + sum(grad(df/dh) . grad(h)) / 2``, with gradients in the normal inputs.
    """
    degree = degrees([node], normals)
    fields = in_order([node], bottlenecks([node], set(normals), lambda x: degree[x] == 1))
    if degree[node] > 2 or size_of(fields) > MAX_FIELDS:
        return None
    free = inputs_for(fields)
    slopes = gradient(substituted([node], free), [as_node(1.0)], list(free.values()))
    slopes = substituted(slopes, {x: h for h, x in free.items()})
    total: Any = Traced(node)
    for field, slope in zip(fields, slopes, strict=True):
        for unit in unit_weights(field):
            of_field = gradient([field], [unit], normals)
            for a, b in zip(of_field, gradient([slope], [unit], normals), strict=True):
                total = total + np.sum(Traced(a * b)) / 2
    return substituted([total.node], zeros_for(normals))[0]
