"""The moment equations for Gaussian data that enter through a few inner products.

With z standard normal, and a 1 appended to both z and s,

    Q = A s + sum over the fields r of (U[r] z) (z . V[r] s).

With ``W[r, q] = U[r] V[q]``, M = E s s', and c[r] and p[r] the last column of U[r] and the last row
of V[r], Isserlis's theorem gives

    E Q = (A + sum of W[r, r]) s,
    Cov Q = sum of W[r, q] M W[q, r]' + U[r] U[q]' tr(V[r] M V[q]') - 2 c[r] c[q]' p[r] M p[q].

In the eigenbasis of the input's covariance these matrices usually fall into one small block for
each mode. The diagonal blocks of M then close on themselves, at a cost linear in the dimension.
A label that is no polynomial adds a term of low rank to Cov Q; see `teachers`.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._cost import in_numpy, spend
from masterflow._expression import arrays
from masterflow._expression.affine import (
    HUGE,
    affine_map,
    degrees,
    exceeds,
    filled,
    substituted,
)
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, as_node, rebuilt
from masterflow._expression.inner_products import along, fields_of, size_of, varying_axes
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Moves
from masterflow._moments.entries import BlockEntries, Entries, Map
from masterflow._moments.equations import Equations, Moments
from masterflow._moments.gaussian_data import MAX_FIELDS, as_gaussian
from masterflow._moments.teachers import Teacher, linearised_teacher
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import (
    Matrix,
    block_labels,
    dense,
    fastest,
    multiplier,
    product,
    sparse,
    stacked,
)

_FEW_COMPONENTS = 32  # these are carried whole, and never rotated
_ROTATION_ERROR = 1e-13  # an entry below this share of the largest is rounding


def _with_seeds(
    q: list[Node], state: list[Node], normals: list[Node]
) -> tuple[list[Node], list[Node]]:
    """Of two random factors without the state, such as ``y * x``, the smaller is a field too."""
    moving, random, seeds = degrees(q, state), degrees(q, normals), list[Node]()

    def change(node: Node, copy: Node) -> Node:
        if node.name != "multiply" or moving[node] or not all(random[x] for x in node.operands):
            return copy
        cores = [(along(x, axes := sorted(varying_axes(x))), axes) for x in copy.operands]
        core, axes = cores[k := int(cores[1][0].size < cores[0][0].size)]
        seeds.append(core * 1.0)
        return arrays.placed(seeds[-1], node.shape, axes) * copy.operands[1 - k]

    return rebuilt(q, change), seeds


def rotated(matrix: Matrix, left: Matrix, right: Matrix) -> Any:
    """``left' matrix right``, less its rounding. Any further row and column stay as they are."""
    rows, columns = left.shape[0], right.shape[0]
    left, right = (
        scipy.sparse.block_diag([x, scipy.sparse.eye_array(n - x.shape[0])])
        for x, n in zip((left, right), matrix.shape, strict=True)
    )
    new = product(product(left.T, matrix), right).tocoo()
    is_inner = (new.row < rows) & (new.col < columns)
    least = _ROTATION_ERROR * abs(new.data).max(where=is_inner, initial=0.0)
    new.data[is_inner & (abs(new.data) < least)] = 0.0
    return sparse(new)


def _on_each(nodes: Sequence[Node], basis: Floats, axis: int) -> Any:
    """A basis for one axis of each array that has such an axis, by preference this one."""
    blocks = []
    for node in nodes:
        fitting = [k for k in range(-len(node.shape), 0) if node.shape[k] == len(basis)]
        k = axis if axis in fitting else max(fitting, default=None)
        after = math.prod(node.shape[k:]) // len(basis) if k else node.size
        own = scipy.sparse.kron(
            basis if k else np.ones((1, 1)), scipy.sparse.eye_array(after), "csr"
        )
        blocks.append(
            scipy.sparse.kron(scipy.sparse.eye_array(node.size // own.shape[0]), own, "csr")
        )
    return sparse(scipy.sparse.block_diag(blocks))


@attrs.frozen(eq=False)
class GaussianRule:
    """The matrices."""

    plain: Any
    directions: list[Any]
    fields: list[Any]
    batch: int
    basis: Any = None
    teacher: Teacher | None = None
    coordinates: Any = None  # those of the teacher and a 1, as rows along z

    @classmethod
    def of(cls, rule: AffineRule) -> "GaussianRule | None":
        """None if the rule has another form."""
        if rule.chains:
            return None
        if found := cls._of(rule, rule.q, sources := rule.read_by(rule.q), None):
            return found
        if not (teacher := linearised_teacher(rule.q, rule.state, sources)):
            return None
        if exceeds(1, teacher.outputs, [*rule.state, teacher.coordinates[-1]]):
            return None  # a label multiplies the state
        return cls._of(rule, teacher.outputs, teacher.sources, teacher)

    @classmethod
    def _of(
        cls, rule: AffineRule, q: list[Node], sources: Mapping[Node, Any], teacher: Teacher | None
    ) -> "GaussianRule | None":
        if not (found := as_gaussian(q, sources, 1)):
            return None
        state, normals = rule.state, found[1] or [Node("input")]
        q, seeds = _with_seeds(found[0], state, normals)
        fields = fields_of(q, state + seeds, normals)
        free = [Node("input", shape=x.shape) for x in fields]
        cut = substituted(q, dict(zip(fields, free, strict=True)))
        if size_of(fields) > MAX_FIELDS or exceeds(1, fields + cut, normals):
            return None
        if exceeds(1, cut, state + free):
            return None
        origin, none, calm = ({x: filled(x, 0.0) for x in own} for own in (state, free, normals))
        rest, size, count = substituted(cut, origin | none), size_of(state), size_of(normals)
        one = scipy.sparse.csr_array(([1.0], ([count], [size])), (count + 1, size + 1))
        pairs = [
            (
                product(
                    affine_map(rest, normals),
                    scipy.sparse.diags_array(1.0 * (np.arange(count + 1) < count)),
                ),
                one,
            )
        ]
        for field, stand_in in zip(fields, free, strict=True):
            constants = affine_map(substituted([field], origin), normals)
            for k, unit in enumerate(np.eye(field.size).reshape(field.size, *field.shape)):
                pushed = substituted(cut, origin | none | {stand_in: arrays.constant(HUGE * unit)})
                direction = [(a - b) / HUGE for a, b in zip(pushed, rest, strict=True)]
                slope = substituted(gradient([field], [arrays.constant(unit)], state), origin)
                own = scipy.sparse.vstack([affine_map(slope, normals), constants[[k]]]).T
                pairs.append((affine_map(direction, normals), sparse(own)))
        directions, forms = _merged(pairs)
        plain = affine_map(substituted(cut, none | calm), state)
        along_z = affine_map([*teacher.coordinates, as_node(1.0)], normals) if teacher else None
        whole = cls(plain, directions, forms, rule.problem.batch, None, teacher, along_z)
        return whole._in_eigenbasis(state, normals)

    def _in_eigenbasis(self, state: list[Node], normals: list[Node]) -> "GaussianRule":
        """Rotated by the singular vectors of the first dense direction, if that empties it."""
        parts, sources = (np.cumsum([0, *(x.size for x in own)]) for own in (state, normals))
        for matrix, part, source in itertools.product(
            self.directions, range(len(state)), range(len(normals))
        ):
            block = matrix[parts[part] : parts[part + 1], sources[source] : sources[source + 1]]
            rows, columns = map(np.unique, block.nonzero())
            if len(rows) > _FEW_COMPONENTS and block.nnz > 1.5 * max(len(rows), len(columns)):
                break
        else:
            return self
        places = np.unravel_index(rows, state[part].shape)
        axis = int(np.argmax([np.ptp(x) for x in places])) - len(places)
        left, _, right = np.linalg.svd(dense(block[rows][:, columns]))
        basis, inner = _on_each(state, left, axis), _on_each(normals, right.T, -1)
        directions = [rotated(x, basis, inner) for x in self.directions]
        fields = [rotated(x, inner, basis) for x in self.fields]
        if 2 * sum(x.nnz for x in directions + fields) > sum(
            x.nnz for x in self.directions + self.fields
        ):
            return self
        plain, along_z = rotated(self.plain, basis, basis), self.coordinates
        along_z = along_z @ scipy.sparse.block_diag([inner, [[1.0]]]) if self.teacher else None
        return GaussianRule(plain, directions, fields, self.batch, basis, self.teacher, along_z)


def _merged(pairs: list[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """One field for each direction, so that ``y x - (w.x) x`` cancels before it is squared."""
    directions: list[Any] = []
    fields: list[Any] = []
    for direction, field in (x for x in pairs if x[0].nnz and x[1].nnz):
        direction.sort_indices()
        for k, known in enumerate(directions):
            ratio = direction.data[0] / known.data[0]
            if (direction.astype(bool) != known.astype(bool)).nnz == 0 and (
                np.allclose(direction.data, ratio * known.data, rtol=1e-15, atol=0)
            ):
                fields[k] = fields[k] + ratio * field
                break
        else:
            directions.append(direction)
            fields.append(field)
    return directions, fields


class _Factors(NamedTuple):
    """What depends on the gains alone."""

    gain: Any
    noise: Any  # for each entry, the product of its two gains over the batch
    pulled: Map  # the change of a covariance, but for the terms that are fixed matrices


class GaussianEquations(Equations):
    """They carry the entries that some quadratic forms need; or, without forms, all."""

    def __init__(self, rule: GaussianRule, forms: Sequence[Matrix] | None) -> None:
        self.moves, self.basis, size = Moves.of({}), rule.basis, rule.plain.shape[0]
        u, v = rule.directions, rule.fields
        self._pairs = pairs = list(itertools.product(range(len(u)), repeat=2))
        images = {(r, q): product(u[r], v[q][:, :size]) for r, q in pairs}
        traces = {(r, q): product(v[r][:, :size].T, v[q][:, :size]) for r, q in pairs}
        self.slope = sum((images[r, r] for r in range(len(u))), rule.plain[:, :size])
        self.entries = entries = _entries([self.slope, *images.values(), *traces.values()], forms)
        self._pull = entries.sandwich([(self.slope, None)])
        crossed = [(images[r, q] / rule.batch, images[q, r]) for r, q in pairs if images[r, q].nnz]
        self._twice = entries.sandwich(
            [(self.slope, self.slope), *(x for x in crossed if x[1].nnz)]
        )
        # Each remaining term is a fixed matrix, times a number that the moments give.
        shapes, numbers = [], []
        for r, q in pairs:
            shapes += [product(u[r], u[q].T), -2 * product(u[r][:, [-1]], u[q][:, [-1]].T)]
            numbers += [traces[r, q], product(v[r][[-1], :size].T, v[q][[-1], :size])]
        self._used = [k for k, x in enumerate(shapes) if x.nnz]
        self._shapes, self._numbers = (
            fastest(stacked((entries.of(own[k])[None] for k in self._used), len(entries)))
            for own in (shapes, numbers)
        )
        self._last: tuple[Floats, _Factors] | None = None
        self._batch = rule.batch
        self._cost = in_numpy(25, 0) + in_numpy(8 * len(pairs), len(entries))  # of a step
        self._plain = multiplier(rule.plain) if rule.plain.nnz or not u else None
        self._directions, self._fields = ([*map(multiplier, own)] for own in (u, v))
        self._teacher = rule.teacher
        if rule.teacher:
            self._coordinates = dense(rule.coordinates)
            self._along = np.vstack([(x @ self._coordinates.T).T for x in u])

    def drift(self, first: Floats, gains: Floats) -> Floats:
        return np.asarray(gains * (self.slope @ first[0]))[None]

    def _factors(self, gains: Floats) -> _Factors:
        """Single numbers where they can be: a large step is bound by the arrays that it reads."""
        if self._last and self._last[0] is gains:
            return self._last[1]
        gain, once, twice = gains[0], 2 * gains[0], gains[0] ** 2
        if (gains != gain).any():
            outer, gain = self.entries.outer, gains
            once, twice = outer(gains, np.full(len(gains), 2.0)), outer(gains, gains)
        pulled: Map = functools.partial(self._pulled, once, twice)
        if len(self.entries) == len(gains):  # each variance feeds only itself
            pulled = functools.partial(np.multiply, pulled(np.ones(len(gains))))
        self._last = gains, _Factors(gain, twice / self._batch, pulled)
        return self._last[1]

    def _pulled(self, once: Any, twice: Any, second: Floats) -> Floats:
        return np.asarray(self._twice(second) * twice + self._pull(second) * once)

    def _shaped(self, numbers: Floats) -> Floats:
        is_single = len(numbers) == 1 and isinstance(self._shapes, np.ndarray)  # BLAS is slow at it
        return np.asarray(numbers[0] * self._shapes[0] if is_single else numbers @ self._shapes)

    def spread(self, second: Floats, gains: Floats) -> Floats:
        spend(self._cost)
        own = self._factors(gains)
        shaped = self._shaped(self._numbers @ second[0])
        return self.entries.symmetric(own.pulled(second) + shaped * own.noise)

    def _pushed(self, mean: Floats, own: _Factors, added: Floats | float) -> tuple[Floats, Floats]:
        """The mean step and its covariance, with the numbers that the spread adds."""
        point, outer = np.append(mean, 1.0), self.entries.outer
        fields = [x(point) for x in self._fields]
        numbers = np.ravel(
            [(fields[r] @ fields[q], fields[r][-1] * fields[q][-1]) for r, q in self._pairs]
        )
        images = {(r, q): self._directions[r](fields[q]) for r, q in self._pairs}
        terms = [images[r, r] for r in range(len(fields))]
        if self._plain:
            terms.append(self._plain(point))
        change = own.gain * sum(terms[1:], terms[0])
        source = self._shaped(numbers[self._used] + added)
        for r, q in self._pairs:
            source += outer(images[r, q], images[q, r])
        if self._teacher:
            seen = np.array(fields) @ self._coordinates.T
            mixing = np.einsum("abcd,rb,qd->raqc", self._teacher.excess, seen, seen)
            source += sum(map(outer, self._along, mixing.reshape(seen.size, -1) @ self._along))
        source *= own.noise
        return change, source

    def forcing(self, now: Moments, gains: Floats) -> tuple[Floats, Floats]:
        change, source = self._pushed(now.mean, self._factors(gains), 0.0)
        return change[None], (source + self.entries.outer(change, change))[None]

    def step(self, now: Moments, gains: Floats) -> Moments:
        spend(self._cost)
        own, second = self._factors(gains), now.second[0]
        mean, source = self._pushed(now.mean, own, self._numbers @ second)
        mean += now.mean
        source += own.pulled(second)
        source += second
        return now._replace(mean=mean, second=self.entries.symmetric(source)[None])


def _entries(matrices: list[Matrix], forms: Sequence[Matrix] | None) -> Entries:
    size = matrices[0].shape[0]
    if forms is None or size <= _FEW_COMPONENTS:
        return Entries(size)
    labels = block_labels(*matrices, *forms)
    is_cheaper = np.sum(np.bincount(labels) ** 4.0) < min(size**3 / 8, 1e8)
    return BlockEntries(size, labels) if is_cheaper else Entries(size)
