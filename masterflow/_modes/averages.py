"""The averages I, G and H over one datum, as functions of a *point*: B, and the numbers in c.

With B = L L' and h = L z, they are the Hermite coefficients of c,

    I = E c,        G = E[c z'] L^-1,        H = L^-T E[c (z z' - 1)] L^-1.

A quadrature is dear, and the point moves slowly. So a step takes them from an `Expansion`.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.structure import degrees
from masterflow._modes.quadrature import DatumNodes
from masterflow._modes.shares import shares, ties
from masterflow._modes.stein import Stein
from masterflow._numerics.arrays import Floats

_NULL_PIVOT = 1e-13  # a pivot below this share of its diagonal entry is rounding
_APART = 1e-9  # and one above this is none
_ROUNDING = 1e-14  # of a quadrature
# These were found by trial.
STEP = 0.02  # of the point, for its slopes: wide enough to pass some nodes where c jumps
_COARSE = 3e-3  # the error of half the nodes, relative to c, at which there are enough
_FADING = 0.8  # of that error, from one expansion to the next
_OF_A_REACH = 10  # times the tolerance, since a twin doubts its effect by far more
_WORK = 2**16  # nodes times points, at most


class Expansion(NamedTuple):
    """``values + slopes @ (other point - point)``, for each member. H is held as it is."""

    point: Floats  # (member, coordinate)
    values: Floats  # (member, c, entry of I, G and H)
    slopes: Floats  # (member, c, entry of I and G, coordinate)
    factor: Floats  # L
    sizes: Floats  # (member, c, 2): those of c and of E c z
    noise: Floats  # the errors of E c and E c z, with half the nodes
    bend: Floats  # (member,): the relative change of G, for a relative change of B
    sway: Floats  # (member,): and that across the scatter of the numbers

    def at(self, point: Floats) -> Floats:
        """I and G."""
        change = np.matvec(self.slopes, (point - self.point)[:, None])
        return np.asarray(self.values[..., : change.shape[-1]] + change)


@np.errstate(all="ignore")
def cholesky(matrices: Floats, null: float = _NULL_PIVOT) -> Floats:
    """L for a stack that may be singular.

    The order of the pivots is fixed, so that L and the errors of a quadrature vary smoothly.
    """
    rest = matrices.copy()
    factor = np.zeros(rest.shape)
    for k in range(rest.shape[-1]):
        pivot = rest[..., k, k]
        is_null = pivot <= null * abs(matrices[..., k, k])
        column = rest[..., k:, k] / np.sqrt(np.where(is_null, np.inf, pivot))[..., None]
        factor[..., k:, k] = column
        rest[..., k:, k:] -= column[..., None] * column[..., None, :]
    return factor


def whitening(factor: Floats) -> Floats:
    """L^-1, with a row of zeros for each null direction."""
    is_null = factor.diagonal(0, -2, -1)[..., None] == 0
    unit = np.eye(factor.shape[-1])
    return np.asarray(
        np.linalg.solve(np.where(np.isfinite(factor), factor, unit) + is_null * unit, unit)
        * ~is_null
    )


class Averages:
    """Those that a `Stein` lists."""

    def __init__(self, stein: Stein, sources: Mapping[Node, Any]) -> None:
        self._stein = stein
        self.functions = list(dict.fromkeys(c for c, _ in stein.averages))
        signed = [c for key in stein.shares for c in (key.c, *key.signals)]
        read = set(inputs_of(self.functions + signed))
        self.numbers = [x for x in stein.numbers if x in read]
        self.count = n = len(stein.fields)
        given = [*stein.fields, *self.numbers]
        drawn = {node: x for node, x in sources.items() if node in read}
        pooled = [x for own in stein.shares.values() for x in own]
        self._program = Program.of([*given, *drawn, *pooled], self.functions)
        self._signed = Program.of([*given, *drawn], signed)
        self.nodes = DatumNodes(self.functions + signed, list(stein.fields), given, drawn)
        self.level = 0  # of the quadrature; it only grows
        self._noise: Floats | float = 0.0  # of late, relative to c
        self._were_apart = np.zeros(n, bool)  # each field, from the span of the earlier ones
        self.pairs = np.triu_indices(n)
        self.size = len(self.pairs[0]) + len(self.numbers)  # of a point

        self._with_slope = np.isin(
            range(len(self.functions)),
            [self.functions.index(c) for c, index in stein.averages if len(index) == 1],
        )
        self._leeway = np.array([_OF_A_REACH if c in pooled else 1.0 for c in self.functions])
        degree = degrees(self.functions, stein.fields)
        self.is_affine = self.nodes.is_exact and not self.numbers and not signed
        self.is_affine &= all(
            degree[c] + len(index) <= 2 for c, index in stein.averages if len(index) < 2
        )

        # Where c is the difference of two fields, B cancels in it.
        means = [c for c, index in stein.averages if len(index) == 1]
        self.keeps_digits = all(len(stein.fields.keys() & inputs_of([c])) <= 1 for c in means)

        # The point moves by STEP along each entry of L^-1 B L^-T.
        moves = np.zeros((len(self.pairs[0]), n, n))
        moves[range(len(moves)), *self.pairs] = moves[range(len(moves)), *self.pairs[::-1]] = STEP
        moves = np.pad(moves, [(1, len(self.numbers)), (0, 0), (0, 0)])
        self._turns = np.linalg.cholesky(np.eye(n) + moves)

    def places(self) -> dict[Node, tuple[int, ...]]:
        """Where each input of the graph lies, in the `Expansion`'s values or in its slopes."""
        n = self.count
        row = {c: k for k, c in enumerate(self.functions)}
        found: dict[Node, tuple[int, ...]] = {}
        for (c, index), node in self._stein.averages.items():
            found[node] = row[c], functools.reduce(lambda k, a: k * n + a + 1, index, 0)
        for (c, number), node in self._stein.slopes.items():
            found[node] = row[c], 0, len(self.pairs[0]) + self.numbers.index(number)
        return found

    def square(self, point: Floats) -> Floats:
        """B, from the first coordinates of points."""
        matrix = np.zeros((*point.shape[:-1], self.count, self.count))
        own = point[..., : len(self.pairs[0])]
        matrix[..., *self.pairs] = matrix[..., *self.pairs[::-1]] = own
        return matrix

    @np.errstate(all="ignore")
    def expansion(self, point: Floats, unshifted: Floats, leaders: int) -> Expansion:
        """At each member's point. Those after the ``leaders`` borrow the slopes of the first."""
        n = self.count
        entries = len(self.pairs[0])
        products = self.square(point)
        # A unit that meets its teacher keeps a trace of its own, or nothing would hold it there.
        # Units that have always been equal get none, since any difference between them would grow.
        self._were_apart = self._were_apart | (cholesky(products[0], _APART).diagonal() > 0)
        trace = np.diag(self._were_apart) * (0 if self.is_affine else 10 * _NULL_PIVOT)
        factor = cholesky(products * (1 + trace))
        inverse = whitening(factor)
        numbers = point[:, entries:]
        scatter = np.nan_to_num(abs(point - unshifted)).max(axis=0)[entries:]
        steps = STEP * abs(numbers[:leaders]) + scatter / 4
        steps[steps == 0] = 1e-6
        moved = numbers[:leaders, None] + np.eye(1 + self.size)[:, 1 + entries :] * steps[:, None]

        # All nodes at the point; half as many there, and one step along each coordinate.
        while True:
            fine, sizes = self._hermite(factor[:, None], numbers[:, None], self.level + 1, 2)
            coarse, _ = self._hermite(factor[:leaders, None] @ self._turns, moved, self.level, 1)
            gap = self._lengths(coarse[0, 0] - fine[0, 0, :, : n + 1])
            noise = np.nan_to_num(gap / sizes[0], posinf=0)
            has_room = 2 * self.nodes.count(self.level) * (self.size + 3) <= _WORK
            if self.nodes.is_exact or not (has_room and noise.max(initial=0) > _COARSE):
                break
            self.level += 1
        self._noise = np.maximum(noise, _FADING * self._noise)  # one gap may be small by chance

        mean, first, second = np.split(fine[:, 0], [1, n + 1], axis=-1)
        second = inverse.mT[:, None] @ second.reshape(*mean.shape[:2], n, n) @ inverse[:, None]
        values = np.concatenate([mean, first @ inverse, second.reshape(*mean.shape[:2], n * n)], -1)

        coarse[..., 1:] = coarse[..., 1:] @ np.linalg.inv(self._turns)
        changes = np.moveaxis(coarse[:, 1:] - coarse[:, :1], 1, -1)  # (member, c, entry, step)
        by_entry = inverse[:, self.pairs[0], :, None] * inverse[:, self.pairs[1], None, :]
        by_entry = (by_entry + by_entry.mT * (1 - np.eye(n)))[..., *self.pairs] / STEP
        slopes = np.empty((len(point), *changes.shape[1:]))
        slopes[..., :entries] = changes[..., :entries] @ by_entry[:, None]
        slopes[..., entries:] = changes[..., entries:] / steps[:, None, None]
        slopes[:, :, 1:] = inverse.mT[:, None] @ slopes[:, :, 1:]

        # G is small beside c where noise dominates, and is judged against itself.
        lengths = self._lengths(fine[:, 0, :, : n + 1])[..., 1]
        turned = self._lengths(np.moveaxis(changes[0], -1, 0))[..., 1]
        whole = lengths.sum(axis=1) + 1e-300
        return Expansion(
            point=np.hstack([(factor @ factor.mT)[:, *self.pairs], numbers]),
            values=values,
            slopes=np.nan_to_num(slopes, posinf=0, neginf=0),
            factor=factor,
            sizes=np.stack([sizes[..., 0], lengths], axis=-1),
            noise=(self._noise + _ROUNDING) * sizes,
            bend=turned[:entries].max(axis=0, initial=0).sum() / (STEP * whole),
            sway=(scatter / steps[0]) @ turned[entries:].sum(axis=1) / whole,
        )

    def _lengths(self, hermite: Floats) -> Floats:
        """From E c and E c z along the last axis, their sizes; 0 for a G that is not read."""
        slope = np.where(self._with_slope, np.hypot.reduce(hermite[..., 1:], -1, initial=0), 0)
        return np.stack([abs(hermite[..., 0]), slope], axis=-1)

    def error_of(self, earlier: Expansion, later: Expansion, tolerance: Floats) -> Floats:
        """That of one expansion at the other's point, over what is allowed, for each member."""
        gap = later.at(later.point) - earlier.at(later.point)
        gap[..., 1:] = gap[..., 1:] @ later.factor
        allowed = np.outer(tolerance, self._leeway)[..., None] * later.sizes + 1e-300
        shares = (self._lengths(gap) - later.noise) / allowed
        return np.asarray(shares.max(axis=(1, 2), initial=0.0))

    def _hermite(
        self, factors: Floats, numbers: Floats, level: int, order: int
    ) -> tuple[Floats, Floats]:
        """E c, E c z and perhaps E c (z z' - 1), as (member, point, c, entry); and the size of c.

        Each member has nodes of its own, so that twins show the error of the quadrature too.
        """
        z, inputs, weights = self.nodes.at(factors, numbers, level)
        shape = weights.shape  # (member, point, node)
        signed = iter(evaluate(self._signed, inputs, shape))
        for key in self._stein.shares:
            c = next(signed)
            signals = [next(signed) for _ in key.signals]
            signals += [c * row[:, None] for row in z.swapaxes(0, 1) if key.is_long]
            inputs += shares(c, np.reshape(signals, (-1, *shape)), weights, key.batch)
            if not key.is_long:
                inputs += ties(c, weights, key.batch)
        values = np.moveaxis(evaluate(self._program, inputs, shape), 0, 2)
        basis = [np.ones((len(z), 1, z.shape[-1])), z]
        if order == 2:
            squares = z[:, :, None] * z[:, None] - np.eye(self.count)[..., None]
            basis.append(squares.reshape(len(z), -1, z.shape[-1]))
        hermite = np.concatenate(basis, axis=1)
        spend(
            in_numpy(100, 0) + in_numpy(3, values.size) + PRODUCT * values.size * hermite.shape[1]
        )
        size = np.matvec(abs(values[:, 0]), weights[:, 0])
        return values @ (hermite[:, None] * weights[:, :, None]).mT, size[..., None]
