"""The matrices of a rule on Gaussian data, read from its graph and rotated to the input's modes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._expression import arrays
from masterflow._expression.affine import affine_map, exceeds
from masterflow._expression.graph import Node, as_node, rebuilt
from masterflow._expression.inner_products import along, fields_of, size_of, varying_axes
from masterflow._expression.structure import degrees
from masterflow._moments.affine_rule import AffineRule, FieldForm, Sources, zeros_for
from masterflow._moments.gaussian_data import MAX_FIELDS, as_gaussian
from masterflow._moments.teachers import Teacher, linearised_teacher
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix, dense, factorised, product, sparse

FEW_COMPONENTS = 32  # these are carried whole, and never rotated; found by trial
_ROTATION_ERROR = 1e-13  # an entry below this share of the largest is rounding
_DENSE = 1.5  # entries in a row; a diagonal matrix has 1


@attrs.frozen(eq=False)
class GaussianRule:
    """``Q = P s + sum over r of (U[r] z) (z . V[r] s)``, with a 1 appended to both z and s."""

    plain: Matrix  # P
    directions: list[Matrix]  # U
    fields: list[Matrix]  # V
    batch: int
    teacher: Teacher | None
    coordinates: Any  # those of any teacher, and a 1, as rows along z
    basis: Matrix | None = None  # s holds the state's coordinates in its columns

    @classmethod
    def of(cls, rule: AffineRule) -> "GaussianRule | None":
        """None if the rule has another form."""
        if rule.chains:
            return None
        sources = rule.read_by(rule.q)
        if found := cls._read(rule, rule.q, sources, None):
            return found
        teacher = linearised_teacher(rule.q, rule.state, sources)
        if not teacher or exceeds(1, teacher.outputs, [*rule.state, teacher.coordinates[-1]]):
            return None  # in the second case, a label multiplies the state
        return cls._read(rule, teacher.outputs, teacher.sources, teacher)

    @classmethod
    def _read(
        cls, rule: AffineRule, q: list[Node], sources: Sources, teacher: Teacher | None
    ) -> "GaussianRule | None":
        found = as_gaussian(q, sources, 1)
        if not found:
            return None
        q, normals = found
        q, labels = _with_labels_as_fields(q, rule.state, normals)
        fields = fields_of(q, rule.state + labels, normals)
        form = FieldForm(q, rule.state, fields)
        if (
            size_of(fields) > MAX_FIELDS
            or exceeds(1, fields + form.cut, normals)
            or exceeds(1, form.cut, [*rule.state, *form.free.values()])
        ):
            return None
        plain = form.fixed_part(zeros_for(normals))
        # Added noise is the direction of a field that is always 1. Its mean is in P.
        noise = affine_map(form.rest, normals)[:, :-1]
        size, count = noise.shape
        noise.resize(size, count + 1)
        pairs = [(noise, scipy.sparse.csr_array(([1.0], ([count], [size]))))]
        for direction, slope, offset in form.terms():
            field = affine_map([*slope, offset], normals).T
            pairs.append((affine_map(direction, normals), sparse(field)))
        coordinates = teacher and dense(affine_map([*teacher.coordinates, as_node(1.0)], normals))
        whole = cls(plain, *_merged(pairs), rule.problem.batch, teacher, coordinates)
        return whole._in_eigenbasis(rule.state, normals)

    def couplings_at_rest(self) -> list[Matrix] | None:
        """The matrices ``U[r] U[q]'``, if no other noise correlates the stationary weights.

        The rest is made of the vectors ``U[r] V[q] m``. These vanish at the stationary mean m if
        no error is left that the inputs could explain, as in least squares.
        """
        if self.teacher or self.basis is not None or self.plain.shape[0] <= FEW_COMPONENTS:
            return None
        drift = sum(map(product, self.directions, self.fields), self.plain)
        try:
            mean = factorised(drift[:, :-1])(-dense(drift[:, [-1]]).ravel())
        except RuntimeError:  # it is singular, so the mean depends on the start
            return None
        point = np.append(mean, 1.0)
        for w in itertools.starmap(product, itertools.product(self.directions, self.fields)):
            if not (abs(w @ point) <= _ROTATION_ERROR * (abs(w) @ abs(point))).all():
                return None
        return [product(u, v.T) for u, v in itertools.product(self.directions, repeat=2)]

    @property
    def _entry_count(self) -> int:
        return sum(x.nnz for x in self.directions + self.fields)

    def _in_eigenbasis(self, state: list[Node], normals: list[Node]) -> "GaussianRule":
        """Rotated by the singular vectors of the first dense block of a U, if that empties it."""
        for matrix, (part, rows), (_, columns) in itertools.product(
            self.directions, _spans(state), _spans(normals)
        ):
            block = matrix[rows, columns]
            used_rows, used_columns = map(np.unique, block.nonzero())
            longest = max(len(used_rows), len(used_columns))
            if len(used_rows) > FEW_COMPONENTS and block.nnz > _DENSE * longest:
                left, _, right = np.linalg.svd(dense(block[used_rows][:, used_columns]))
                # The inputs lie along the axis of the part in which these rows differ most.
                axis = np.ptp(np.unravel_index(used_rows, part.shape), axis=1).argmax()
                basis = _on_each(state, left, int(axis) - len(part.shape))
                turned = self._rotated(basis, _on_each(normals, right.T, -1))
                return turned if 2 * turned._entry_count <= self._entry_count else self
        return self

    def _rotated(self, basis: Matrix, inner: Matrix) -> "GaussianRule":
        """With s and z in the columns of these two orthogonal matrices."""
        return attrs.evolve(
            self,
            plain=rotated(self.plain, basis, basis),
            directions=[rotated(x, basis, inner) for x in self.directions],
            fields=[rotated(x, inner, basis) for x in self.fields],
            coordinates=self.teacher and self.coordinates @ _padded(inner, inner.shape[0] + 1),
            basis=basis,
        )


def _with_labels_as_fields(
    q: list[Node], state: list[Node], normals: list[Node]
) -> tuple[list[Node], list[Node]]:
    """Of two random factors without the state, such as ``y * x``, the smaller is a field too."""
    in_state = degrees(q, state)
    in_data = degrees(q, normals)
    labels: list[Node] = []

    def change(node: Node, copy: Node) -> Node:
        if node.name != "multiply" or in_state[node] or not all(in_data[x] for x in node.operands):
            return copy
        label, other = sorted(copy.operands, key=lambda x: along(x, sorted(varying_axes(x))).size)
        axes = sorted(varying_axes(label))
        labels.append(along(label, axes) * 1.0)  # a node that nothing else reads
        return arrays.placed(labels[-1], node.shape, axes) * other

    return rebuilt(q, change), labels


def _merged(pairs: list[tuple[Matrix, Matrix]]) -> tuple[list[Matrix], list[Matrix]]:
    """One field for each direction, so that ``y x - (w.x) x`` cancels before it is squared."""
    directions: list[Matrix] = []
    fields: list[Matrix] = []
    for direction, field in pairs:
        if not (direction.nnz and field.nnz):
            continue
        direction.sort_indices()
        for k, known in enumerate(directions):
            ratio = direction.data[0] / known.data[0]
            is_alike = (direction.astype(bool) != known.astype(bool)).nnz == 0
            if is_alike and np.allclose(direction.data, ratio * known.data, rtol=1e-15, atol=0):
                fields[k] = fields[k] + ratio * field
                break
        else:
            directions.append(direction)
            fields.append(field)
    return directions, fields


def _spans(nodes: list[Node]) -> Iterable[tuple[Node, slice]]:
    """Each with its place, when their entries are laid end to end."""
    ends = itertools.accumulate(x.size for x in nodes)
    return [(x, slice(end - x.size, end)) for x, end in zip(nodes, ends, strict=True)]


def _on_each(nodes: Sequence[Node], basis: Floats, axis: int) -> Matrix:
    """A basis for one axis of each array that has such an axis, by preference this one."""
    identity = scipy.sparse.eye_array
    blocks = []
    for node in nodes:
        fitting = [k for k in range(-len(node.shape), 0) if node.shape[k] == len(basis)]
        block: Matrix = identity(node.size)
        if fitting:
            span = math.prod(node.shape[axis if axis in fitting else fitting[-1] :])
            block = scipy.sparse.kron(basis, identity(span // len(basis)), "csr")
            block = scipy.sparse.kron(identity(node.size // span), block, "csr")
        blocks.append(block)
    return sparse(scipy.sparse.block_diag(blocks))


def _padded(basis: Matrix, size: int) -> Matrix:
    return scipy.sparse.block_diag([basis, scipy.sparse.eye_array(size - basis.shape[0])])


def rotated(matrix: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """``left' matrix right``, less its rounding. Any further row and column stay as they are."""
    rows, columns = matrix.shape
    new = product(product(_padded(left, rows).T, matrix), _padded(right, columns)).tocoo()
    is_inner = (new.row < left.shape[0]) & (new.col < right.shape[0])
    least = _ROTATION_ERROR * abs(new.data).max(where=is_inner, initial=0.0)
    new.data[is_inner & (abs(new.data) < least)] = 0.0
    return sparse(new)
