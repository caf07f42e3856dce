"""Labels that are no polynomial in a Gaussian input, such as ``sign(teacher @ x)``.

A label reads the normal numbers z through a few coordinates u. Write it as ``c + C u + L r``, with
r of unit covariance and uncorrelated with u. Normal numbers in place of r then give all the second
moments. The third and fourth differ only within (u, r, 1), by a small tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from masterflow._expression.affine import affine_map, substituted
from masterflow._expression.graph import Node, inputs_of, walk
from masterflow._expression.inner_products import bottlenecks, in_order, size_of
from masterflow._expression.structure import degrees
from masterflow._expression.traced import Traced
from masterflow._moments.affine_rule import Sources
from masterflow._moments.atoms import Nodes, law_of
from masterflow._moments.gaussian_data import slices_for, sorted_sources
from masterflow._numerics.arrays import Floats
from masterflow._sources import Gaussian, is_dependent

_FEW_FIELDS = 4  # that all the labels read; their quadrature converges in no more dimensions
_NULL = 1e-13  # a share of a label's variance that is rounding


class Teacher(NamedTuple):
    """Some outputs, with Gaussian labels."""

    outputs: list[Node]
    sources: Sources
    coordinates: list[Node]  # u and r, as functions of the normal sources
    excess: Floats  # the true fourth moments of (u, r, 1), less the Gaussian ones
    nodes: Nodes  # by which they were found


def _labels(
    outputs: Sequence[Node], state: Sequence[Node], normals: list[Node], others: Sources
) -> tuple[list[Node], list[Node]]:
    """The last non-linear functions of a few random numbers, and the nodes that hold those."""
    in_normals = degrees(outputs, normals)
    in_state = degrees(outputs, state)
    in_rest = degrees(outputs, [*state, *others])
    cuts = bottlenecks(
        outputs, {*normals, *others}, lambda x: in_normals[x] == 1 and not in_rest[x]
    )
    found = {
        x
        for x, cut in cuts.items()
        if in_normals[x] > 1 and not in_state[x] and max(size_of(cut), x.size) <= _FEW_FIELDS
    }
    labels = [x for x in walk(outputs, found) if x in found]
    return labels, in_order(labels, cuts)


def _excess(values: Floats, weights: Floats) -> Floats:
    """The fourth moments of white numbers and a last 1, less those of Isserlis's theorem."""
    unit = np.eye(values.shape[1])
    squares = (values[:, :, None] * values[:, None]).reshape(len(values), -1)
    excess: Floats = (squares.T * weights @ squares).reshape(unit.shape * 2)
    excess[-1, -1, -1, -1] += 2  # the three pairings count the constant three times
    return excess - sum(np.einsum(x, unit, unit) for x in ("ab,cd", "ac,bd", "ad,bc"))


def linearised_teacher(
    outputs: Sequence[Node], state: Sequence[Node], sources: Sources
) -> Teacher | None:
    """None if there is no such label, or no grid can average it."""
    if any(map(is_dependent, sources.values())):
        return None
    normals, others = sorted_sources(sources)
    labels, read = _labels(outputs, state, normals, others)
    noises = {x: others[x] for x in read if x in others}
    if not labels or size_of(read) > _FEW_FIELDS or noises.keys() & inputs_of(outputs, labels):
        return None

    # With a triangular factor, each field brings in one more coordinate, and is split along that.
    fields = [x for x in read if x not in noises]
    matrix = affine_map(fields, normals).toarray()
    basis, triangle, order = scipy.linalg.qr(matrix[:, :-1].T, mode="economic", pivoting=True)
    rank = int(np.sum(abs(triangle.diagonal()) > _NULL * abs(triangle[0, 0])))
    u = Traced(Node("input", shape=(rank,)))
    rows = triangle[:rank, np.argsort(order)].T
    centred: Any = Traced([sum(x * u[k] for k, x in enumerate(row) if x) for row in rows])
    of_u = substituted(labels, slices_for(fields, centred + matrix[:, -1]))
    law = law_of([u.node, *of_u], noises | {u.node: Gaussian()}, 4)
    if law.is_sampled:
        return None

    # The regression of the labels on (u, 1), and the principal axes of its residuals.
    weights = law.weights
    values = law.values[:, rank:]
    regressors = np.insert(law.values[:, :rank], rank, 1.0, axis=1)
    weighted = regressors.T * weights
    line = np.linalg.solve(weighted @ regressors, weighted @ values)
    sizes = np.sqrt(weights @ values**2) + 1e-300
    residuals = (values - regressors @ line) / sizes
    variances, axes = np.linalg.eigh(residuals.T * weights @ residuals)
    axes = axes[:, variances > _NULL]
    widths = np.sqrt(variances[variances > _NULL])
    if not len(widths):
        return None
    white = np.hstack([regressors[:, :-1], residuals @ axes / widths, regressors[:, -1:]])

    z = np.concatenate([Traced(x).reshape(-1) for x in normals])
    along: Any = basis[:, :rank].T @ z
    r = Traced(Node("input", shape=widths.shape))
    linear = line[:-1].T @ along + sizes[:, None] * axes * widths @ r + line[-1]
    kept = {node: x for node, x in sources.items() if node not in noises} | {r.node: Gaussian()}
    new = substituted(outputs, slices_for(labels, linear))
    return Teacher(new, kept, [along.node, r.node], _excess(white, weights), law)
