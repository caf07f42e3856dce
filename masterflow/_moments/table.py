"""The moment equations for data that are a list of atoms, independent or on a Markov chain.

For atom k, ``Q = A s + U[k]' V[k] s + b[k]``, where V[k] has one row for each field. So a step of
least squares on n rows costs n d**2.
"""

from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._expression.affine import HUGE, reverse_program, substituted
from masterflow._expression.graph import Node, Program
from masterflow._expression.inner_products import fields_of, size_of
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Atoms, require_entries
from masterflow._moments.entries import Entries
from masterflow._moments.equations import Equations, Moments
from masterflow._numerics.arrays import Floats, Integers, padded, pieces

_NUMBERS_AT_ONCE = 2**17
_BLOCK = 16  # columns that LAPACK reflects at once
_MANY_NUMBERS = 4_096  # in a table whose passes cost more than their calls


@attrs.frozen(eq=False)
class _Terms:
    """Those of the atoms."""

    move: Integers
    weights: Floats
    directions: Floats  # U, as (atom, field, component)
    fields: Floats  # V, likewise
    offsets: Floats  # b

    @np.errstate(all="ignore")
    def targets(self) -> Floats | None:
        """The numbers c with ``b = c U``, as in least squares, if there are many atoms."""
        if self.directions.shape[1] != 1 or self.offsets.size < _MANY_NUMBERS:
            return None
        u, b = self.directions[:, 0], self.offsets
        c = np.nan_to_num(np.vecdot(u, b) / np.vecdot(u, u))
        rows = pieces(len(c), _NUMBERS_AT_ONCE // u.shape[1])
        return c if all(np.allclose(c[k, None] * u[k], b[k], 2e-15, 0) for k in rows) else None


class _Reader:
    """Finds A, and the terms of any of the atoms."""

    def __init__(self, rule: AffineRule, atoms: Atoms) -> None:
        self.size = size = size_of(rule.state)
        fields = fields_of(rule.q, rule.state, atoms.inputs)
        fields = fields if size_of(fields) <= size else list(dict.fromkeys(rule.q))
        self.rank = size_of(fields)
        free = [Node("input", shape=x.shape) for x in fields]
        cut = substituted(rule.q, dict(zip(fields, free, strict=True)))
        self._outer = Program.of([*rule.state, *free, *atoms.inputs], cut)
        self._reverse = reverse_program(fields, rule.state, *atoms.inputs)
        self._whole = Program.of([*rule.state, *atoms.inputs], rule.q)
        states = np.vstack([np.zeros(size + self.rank), HUGE * np.eye(size, size + self.rank)])
        datum = atoms.with_nodes(slice(1)).values[0]
        values = evaluate_rows(self._outer, np.hstack([states, np.tile(datum, (size + 1, 1))]))
        self.plain = (values[1:] - values[0]).T / HUGE

    def terms(self, atoms: Atoms) -> _Terms:
        """Those of these atoms."""
        size, rank = self.size, self.rank
        require_entries(len(atoms) * max(rank, 1) * size, "The slopes of the rule over the data")
        directions, slopes = np.empty((2, len(atoms), rank, size))
        offsets = np.empty((len(atoms), size))
        for own in pieces(len(atoms), _NUMBERS_AT_ONCE // (size + rank + atoms.values.shape[1])):
            data = atoms.values[own]
            rest = _at(self._outer, np.zeros(size + rank), data)
            for k, unit in enumerate(np.eye(rank)):
                pushed = _at(self._outer, np.append(np.zeros(size), HUGE * unit), data)
                directions[own, k] = (pushed - rest) / HUGE
                slopes[own, k] = _at(self._reverse, unit, data)
            offsets[own] = _at(self._whole, np.zeros(size), data)
        if not all(np.isfinite(x).all() for x in (self.plain, directions, slopes, offsets)):
            raise UnsupportedError("Q is inf or NaN for some data, so the state has no moments.")
        return _Terms(atoms.move, atoms.weights, directions, slopes, offsets)

    def compressed(self, atoms: Atoms) -> _Terms:
        """Terms of fewer atoms, whose slope and offset have the same two moments for each move.

        The triangle R of the rows ``sqrt(weight) (1, slope, offset)`` holds their mean in its first
        row, and a root of their covariance below. It is updated for one piece of rows at a time.
        """
        size, moves = self.size, len(atoms.moves.chances)
        width = size * (size + 1)
        weights = atoms.nodes.weights
        if 4 * width * size > len(weights) * self.rank or (weights <= 0).any():
            return self.terms(atoms)
        spend(in_numpy(6, len(atoms) * width) + 4 * PRODUCT * len(atoms) * width**2)
        lapack: Any = scipy.linalg.lapack
        origin = None  # the first atom's terms, so that a constant term has exactly no spread
        triangle: Any = np.zeros((moves, width + 1, width + 1))
        for own in pieces(len(weights), max(_NUMBERS_AT_ONCE // (moves * width), 2 * width)):
            terms = self.terms(atoms.with_nodes(own))
            slopes = (terms.directions.mT @ terms.fields).reshape(len(terms.move), -1)
            flat = np.hstack([slopes, terms.offsets]).reshape(moves, -1, width)
            origin = flat[:, :1].copy() if origin is None else origin
            rows = np.insert(flat - origin, 0, 1.0, axis=2) * np.sqrt(weights[own, None])
            for k in range(moves):
                triangle[k] = lapack.dtpqrt(0, min(width, _BLOCK), triangle[k], rows[k])[0]
        triangle = triangle / triangle[:, :1, :1]
        mean = origin + triangle[:, :1, 1:]
        root = np.sqrt(width) * triangle[:, 1:, 1:]
        points = np.concatenate([mean + root, mean - root], axis=1).reshape(-1, width)
        matrices = points[:, :-size].reshape(-1, size, size)
        move = np.repeat(np.arange(moves), 2 * width)
        identities = np.broadcast_to(np.eye(size), matrices.shape)
        shares = atoms.moves.chances[move] * weights.sum() / (2 * width)
        return _Terms(move, shares, identities, matrices, points[:, -size:])


def _at(program: Program, given: Floats, data: Floats) -> Floats:
    """At one value of its first inputs, for each datum."""
    return evaluate_rows(program, np.hstack([np.tile(given, (len(data), 1)), data]))


def _images(seen: Floats, fields: Floats, directions: Floats, added: Floats | float) -> Floats:
    """``(V S V' + added) U`` for each atom, from ``V S``. Only a single field has ``added``."""
    if fields.shape[1] == 1:
        return np.asarray((np.vecdot(seen, fields) + added)[..., None] * directions)
    return np.asarray(seen @ fields.mT @ directions)


class _Groups:
    """The atoms that leave each state of the chain, or reach it."""

    def __init__(self, states: Integers, count: int) -> None:
        order, self._count = np.argsort(states, kind="stable"), count
        table = padded(states[order], order, count, -1).astype(int)
        self._table, self._is_real = table, (table >= 0)[:, :, None, None]
        self._back = np.argsort(table.ravel())[-len(states) :]

    def gathered(self, values: Floats) -> Floats:
        """From (atom, row, column) to (state, row of any atom, column), with zeros to fill up."""
        own = values if self._count == 1 else values[self._table] * self._is_real
        return own.reshape(self._count, -1, values.shape[-1])

    def scattered(self, values: Floats, shape: tuple[int, ...]) -> Floats:
        """And back."""
        own = values.reshape(self._table.size, *shape[1:])
        return own if self._count == 1 else own[self._back]


class TableEquations(Equations):
    """For Markov data they are those of a jump linear system (Hu and Syed, 2019)."""

    def __init__(self, rule: AffineRule, atoms: Atoms) -> None:
        self.moves, self._batch = atoms.moves, rule.problem.batch
        states, size = self.moves.states, size_of(rule.state)
        require_entries(states * size**2, "The covariances, one for each state of the data,")
        self.entries = Entries(size)
        reader = _Reader(rule, atoms)
        self._plain = reader.plain
        self._terms = terms = reader.compressed(atoms)
        self._origins, targets = self.moves.origins[terms.move], self.moves.targets[terms.move]
        self._leaving, self._reaching = _Groups(self._origins, states), _Groups(targets, states)
        self._sum: Any = scipy.sparse.csr_array(
            (terms.weights, (targets, np.arange(len(targets)))), (states, len(targets))
        )
        self._sum = self._sum.toarray() if states == 1 else self._sum
        self._fields = self._leaving.gathered(terms.fields)
        self._weighted = self._reaching.gathered(terms.directions * terms.weights[:, None, None]).mT
        shares = (self.moves.long_run[self._origins] * terms.weights)[:, None, None]
        self._pieces = list(pieces(len(shares), _NUMBERS_AT_ONCE // max(terms.fields[0].size, 1)))
        self.slope = self._plain + sum(
            np.tensordot(shares[k] * terms.directions[k], terms.fields[k], axes=([0, 1], [0, 1]))
            for k in self._pieces
        )
        self._targets = terms.targets() if states == 1 else None
        numbers = terms.fields.size + states * size**2
        self._cost = in_numpy(50, 0) + in_numpy(3, numbers) + 3 * PRODUCT * numbers * size

    def _mixed(self, values: Floats) -> Floats:
        """As (state, ...), carried along the chain."""
        if self.moves.states == 1:
            return values
        flat = self.moves.transition.T @ values.reshape(len(values), -1)
        return np.asarray(flat.reshape(values.shape))

    def _pushes(self, vectors: Floats) -> Floats:
        """Each atom's slope, times the vector of the state that it leaves, or a single one."""
        if vectors.ndim == 1:
            fields, plain = self._terms.fields @ vectors, self._plain @ vectors
        else:
            shape = *self._terms.fields.shape[:2], 1
            fields = self._leaving.scattered(self._fields @ vectors[:, :, None], shape)[..., 0]
            plain = (vectors @ self._plain.T)[self._origins]
        pushes: Floats = np.einsum("kf,kfc->kc", fields, self._terms.directions)
        pushes += plain
        return pushes

    def drift(self, first: Floats, gains: Floats) -> Floats:
        spend(self._cost / 4)
        return np.asarray(self._mixed(first) - first + gains * (self._sum @ self._pushes(first)))

    def step(self, now: Moments, gains: Floats) -> Moments:
        if self._targets is not None:
            return self._step_by_residuals(now, gains)
        change, source = self.forcing(now, gains, follows=True)
        source += self.spread(now.second, gains)
        source += now.second
        if self.moves.states == 1:
            return Moments(now.mean + change[0], now.shares, now.first, source)
        shares, shift = now.shares @ self.moves.transition, (now.first + change).sum(axis=0)
        first = now.first + change - np.outer(shares, shift)
        return Moments(now.mean + shift, shares, first, source)

    def _step_by_residuals(self, now: Moments, gains: Floats) -> Moments:
        """With ``Q = A s + r U``, the squared residuals r share the products of the spread."""
        residuals = self._fields[0] @ now.mean + self._targets
        random = gains * (self._weighted[0] @ residuals)
        second = self.spread(now.second, gains, residuals[:, None] ** 2)
        second -= np.outer(random / self._batch, random).ravel()
        mean = now.mean + (random + gains * (self._plain @ now.mean))
        return now._replace(mean=mean, second=now.second + second)

    def spread(self, second: Floats, gains: Floats, added: Floats | float = 0.0) -> Floats:
        spend(self._cost)
        terms, (squares,) = self._terms, self.entries.blocks(second)
        mixed = self._mixed(squares)
        pull = self._plain @ mixed  # E[slope S]
        twice = pull @ self._plain.T  # E[slope S slope']
        if terms.fields.size:
            if self.moves.states == 1:
                random = self.slope @ squares - pull
                noise = self._noise_in_pieces(squares[0], added)
            else:
                seen = self._leaving.scattered(self._fields @ squares, terms.fields.shape)
                random = self._weighted @ self._reaching.gathered(seen)
                images = _images(seen, terms.fields, terms.directions, added)
                noise = self._weighted @ self._reaching.gathered(images)
            crossed = random @ self._plain.T
            twice += crossed + crossed.mT + noise
            pull += random
        if self._batch > 1:
            twice = (twice + (self._batch - 1) * self.slope @ squares @ self.slope.T) / self._batch
        half = gains[:, None] * (pull + twice * (gains / 2))
        return np.asarray((mixed - squares + half + half.mT).reshape(second.shape))

    def _noise_in_pieces(self, square: Floats, added: Floats | float) -> Floats:
        """``E[U' (V S V' + added) U]`` for independent data, which may be a long table."""
        terms, total = self._terms, np.zeros(square.shape)
        rank, size = terms.fields.shape[1:]
        for k in self._pieces:
            fields = terms.fields[k]
            seen = (fields.reshape(-1, size) @ square).reshape(fields.shape)
            own = added[k] if isinstance(added, np.ndarray) else added
            images = _images(seen, fields, terms.directions[k], own)
            total += self._weighted[0, :, k.start * rank : k.stop * rank] @ images.reshape(-1, size)
        return total

    def forcing(self, now: Moments, gains: Floats, follows: bool = False) -> tuple[Floats, Floats]:
        """With ``follows``, the new second moments are taken about the new mean."""
        spend(self._cost)
        q = self._pushes(now.mean)
        q += self._terms.offsets
        if self.moves.states == 1:
            q -= (mean := self._sum @ q)
            source = (q.T * self._sum) @ q / self._batch + (0 if follows else mean.T * mean)
            return gains * mean, (source * gains * gains[:, None]).reshape(1, -1)
        jumps, shares = gains * q, now.shares[self._origins, None]
        change = self._sum @ (shares * jumps) + self.drift(now.first, gains)
        jumps -= (now.first + change).sum(axis=0) if follows else 0
        partners = shares * jumps / 2 + now.first[self._origins] + gains * self._pushes(now.first)
        pair = partners * self._terms.weights[:, None], jumps
        left, right = (self._reaching.gathered(x[:, None]) for x in pair)
        half = left.mT @ right
        return change, (half + half.mT).reshape(now.second.shape)
