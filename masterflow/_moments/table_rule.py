"""The matrices of a rule at each atom of the data, read from its graph."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._expression.affine import substituted
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Program
from masterflow._expression.inner_products import fields_of, size_of
from masterflow._expression.numpy_reader import evaluate_rows, split_rows
from masterflow._moments.affine_rule import AffineRule, FieldForm, zeros_for
from masterflow._moments.atoms import DataAtoms, require_entries, require_finite
from masterflow._numerics.arrays import Floats, Integers, pieces

NUMBERS_AT_ONCE = 2**17  # they stay in the cache
_BLOCK = 16  # columns that LAPACK reflects at once


@attrs.frozen(eq=False)
class TableRule:
    """For atom k, ``Q = P s + U[k]' V[k] s + b[k]``, where V[k] has one row for each field.

    Least squares has one field, so a step on n rows costs n d**2.
    """

    move: Integers  # that of each atom
    weights: Floats
    plain: Floats  # P
    directions: Floats  # U, as (atom, field, component)
    fields: Floats  # V, likewise
    offsets: Floats  # b

    @classmethod
    def of(cls, rule: AffineRule, atoms: DataAtoms) -> "TableRule":
        """With fewer atoms that give the same equations, where that makes a step cheaper."""
        size = size_of(rule.state)
        fields = fields_of(rule.q, rule.state, atoms.inputs)
        if size_of(fields) > size:
            fields = list(dict.fromkeys(rule.q))
        rank = size_of(fields)
        form = FieldForm(rule.q, rule.state, fields)
        terms = list(form.terms())
        directions = Program.of(atoms.inputs, [x for direction, _, _ in terms for x in direction])
        slopes = Program.of(atoms.inputs, [x for _, slope, _ in terms for x in slope])
        offsets = Program.of(atoms.inputs, substituted(rule.q, zeros_for(rule.state)))
        first = split_rows(atoms.with_nodes(slice(1)).values, [x.shape for x in atoms.inputs])
        datum = {node: constant(x[0]) for node, x in zip(atoms.inputs, first, strict=True)}
        plain = form.fixed_part(datum)[:, :-1].toarray()

        def at(some: DataAtoms) -> TableRule:
            require_entries(len(some) * max(rank, 1) * size, "The slopes of the rule over the data")
            data = some.values
            shape = len(some), rank, size
            u = evaluate_rows(directions, data).reshape(shape)
            v = evaluate_rows(slopes, data).reshape(shape)
            b = evaluate_rows(offsets, data)
            require_finite(plain, u, v, b)
            return cls(some.move, some.weights, plain, u, v, b)

        # Compressed, each move has 2 d (d + 1) atoms of d fields. That must halve the work.
        weights = atoms.nodes.weights
        if 4 * size**2 * (size + 1) > len(weights) * rank or (weights <= 0).any():
            return at(atoms)
        return _compressed(at, atoms, plain)

    def q(self, state: Floats) -> Floats:
        """As (atom, component)."""
        q: Floats = np.einsum("kf,kfc->kc", self.fields @ state, self.directions)
        q += self.plain @ state
        q += self.offsets
        return q


def _compressed(at: Callable[[DataAtoms], TableRule], atoms: DataAtoms, plain: Floats) -> TableRule:
    """Atoms whose slope and offset have the same two moments as these, for each move.

    The triangle R of the rows ``sqrt(weight) (1, slope, offset)`` holds their mean in its first
    row, and a root of their covariance below. It is updated for one piece of rows at a time. The
    new atoms lie on either side of the mean, along the rows of that root.
    """
    size = len(plain)
    moves = len(atoms.moves.chances)
    weights = atoms.nodes.weights
    width = size * (size + 1)
    spend(in_numpy(6, len(atoms) * width) + 4 * PRODUCT * len(atoms) * width**2)

    def flat(piece: slice) -> Floats:
        rule = at(atoms.with_nodes(piece))
        slopes = (rule.directions.mT @ rule.fields).reshape(-1, size**2)
        return np.hstack([slopes, rule.offsets]).reshape(moves, -1, width)

    lapack: Any = scipy.linalg.lapack
    origin = flat(slice(1))  # so that a constant term has exactly no spread
    triangle = np.zeros((moves, width + 1, width + 1))
    for piece in pieces(len(weights), max(NUMBERS_AT_ONCE // (moves * width), 2 * width)):
        rows = np.insert(flat(piece) - origin, 0, 1.0, axis=2) * np.sqrt(weights[piece, None])
        for k in range(moves):
            triangle[k] = lapack.dtpqrt(0, min(width, _BLOCK), triangle[k], rows[k])[0]
    triangle = triangle / triangle[:, :1, :1]
    mean = origin + triangle[:, :1, 1:]
    root = np.sqrt(width) * triangle[:, 1:, 1:]
    points = np.concatenate([mean + root, mean - root], axis=1).reshape(-1, width)
    slopes = points[:, :-size].reshape(-1, size, size)
    move = np.repeat(np.arange(moves), 2 * width)
    shares = atoms.moves.chances[move] * weights.sum() / (2 * width)
    identities = np.broadcast_to(np.eye(size), slopes.shape)
    return TableRule(move, shares, plain, identities, slopes, points[:, -size:])
