"""Labels that are no polynomial in a Gaussian input, such as ``sign(teacher @ x)``.

A label reads the normal numbers z through a few coordinates u. Write it as ``c + C u + L r``, with
r of unit covariance and uncorrelated with u. Normal numbers in place of r then give all the second
moments. The third and fourth differ only within (u, r, 1), by a small tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from masterflow._expression.affine import affine_map, degrees, substituted
from masterflow._expression.graph import Node, Program, inputs_of, walk
from masterflow._expression.inner_products import bottlenecks, in_order, size_of
from masterflow._expression.numpy_reader import evaluate_rows, split_rows
from masterflow._expression.traced import Traced
from masterflow._moments.atoms import Nodes
from masterflow._numerics.arrays import Floats
from masterflow._sources.sources import Gaussian, Signal, Source, is_dependent

_FEW_FIELDS = 4  # that all the labels read; their quadrature converges in no more dimensions
_NULL = 1e-13  # a share of a label's variance that is rounding


class Teacher(NamedTuple):
    """Some outputs, with Gaussian labels."""

    outputs: list[Node]
    sources: dict[Node, Source | Signal]
    coordinates: list[Node]  # u and r, as functions of the normal sources
    excess: Floats  # the true fourth moments of (u, r, 1), less the Gaussian ones
    nodes: Nodes  # by which they were found


def _gaussian_moments(count: int) -> Floats:
    """The fourth moments of so many normal numbers and a 1, by Isserlis's theorem."""
    unit, one = np.eye(count + 1), np.eye(count + 1)[-1]
    pairs = sum(np.einsum(x, unit, unit) for x in ("ab,cd", "ac,bd", "ad,bc"))
    return np.asarray(pairs - 2 * np.einsum("a,b,c,d", one, one, one, one))


def _joined(nodes: Sequence[Node]) -> Any:
    return np.concatenate([Traced(x).reshape(-1) for x in nodes])


def _replacing(nodes: Sequence[Node], flat: Any) -> dict[Node, Node]:
    parts: Any = split_rows(flat[None], [x.shape for x in nodes])
    return {x: part[0].node for x, part in zip(nodes, parts, strict=True)}


def linearised_teacher(
    outputs: Sequence[Node], state: Sequence[Node], sources: Mapping[Node, Source | Signal]
) -> Teacher | None:
    """None if there is no such label, or no grid can average it."""
    normals = [node for node, x in sources.items() if isinstance(x, Gaussian)]
    others = {node: x for node, x in sources.items() if node not in normals}
    if any(map(is_dependent, sources.values())):
        return None
    gaussian, moving, mixed = (degrees(outputs, x) for x in (normals, state, others))
    cuts = bottlenecks(
        outputs, set(sources), lambda x: gaussian[x] == 1 and not (moving[x] or mixed[x])
    )
    narrow = {
        x
        for x, cut in cuts.items()
        if gaussian[x] > 1 and not moving[x] and max(size_of(cut), x.size) <= _FEW_FIELDS
    }
    labels = [x for x in walk(outputs, narrow) if x in narrow]
    read = in_order(labels, cuts)
    own: dict[Node, Any] = {x: others[x] for x in read if x in others}
    if not labels or size_of(read) > _FEW_FIELDS or own.keys() & inputs_of(outputs, labels):
        return None

    fields = [x for x in read if x not in own]
    matrix = affine_map(fields, normals).toarray()
    # With a triangular factor, each field brings in one more coordinate, and is split along that.
    basis, triangle, order = scipy.linalg.qr(matrix[:, :-1].T, mode="economic", pivoting=True)
    rank = np.sum(abs(triangle.diagonal()) > _NULL * abs(triangle[0, 0]))
    basis, factor = basis[:, :rank], triangle[:rank, np.argsort(order)].T
    u = Traced(Node("input", shape=basis.shape[1:]))
    h: Any = Traced([sum(x * u[k] for k, x in enumerate(row) if x) for row in factor])
    both = _joined([u.node, *substituted(labels, _replacing(fields, h + matrix[:, -1]))])
    own[u.node] = Gaussian()
    nodes = Nodes.of([both.node], own, 4)
    if nodes.is_sampled:
        return None
    values, weights = evaluate_rows(Program.of(list(own), [both.node]), nodes.values), nodes.weights
    plain = np.column_stack([values[:, : u.size], np.ones(len(values))])
    line = np.linalg.solve(plain.T * weights @ plain, plain.T * weights @ values[:, u.size :])
    rest = values[:, u.size :] - plain @ line
    sizes = np.sqrt(weights @ values[:, u.size :] ** 2) + 1e-300
    variances, axes = np.linalg.eigh((rest / sizes).T * weights @ (rest / sizes))
    axes, widths = axes[:, variances > _NULL], np.sqrt(variances[variances > _NULL])
    if not len(widths):
        return None
    true = np.column_stack([plain[:, :-1], rest / sizes @ axes / widths, plain[:, -1]])
    squares = (true[:, :, None] * true[:, None]).reshape(len(true), -1)
    excess = (squares.T * weights @ squares).reshape(true.shape[1:] * 4)
    excess -= _gaussian_moments(true.shape[1] - 1)

    blocks = split_rows(basis.T, [(x.size,) for x in normals])
    along: Any = sum(rows @ Traced(x).reshape(-1) for rows, x in zip(blocks, normals, strict=True))
    r = Traced(Node("input", shape=widths.shape))
    label = line[:-1].T @ along + sizes[:, None] * axes * widths @ r + line[-1]
    kept = {node: x for node, x in sources.items() if node not in own} | {r.node: Gaussian()}
    new = substituted(outputs, _replacing(labels, label))
    return Teacher(new, kept, [along.node, r.node], excess, nodes)
