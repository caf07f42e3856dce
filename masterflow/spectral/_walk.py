"""A random walk as an operator for Oja's algorithm, sampled one edge at a time.

The generator is ``(G f)_i = sum_j rate_ij (f_j - f_i) - killing_i f_i``. A step draws the edge
{i, j} in proportion to ``rate_ij + rate_ji`` and pulls its two ends together:

    f_i += h s (f_j - f_i),    f_j -= h (1 - s) (f_j - f_i),    s = rate_ij / (rate_ij + rate_ji)

This is Laplacian sampling. A slow mode differs little along an edge, so it gets little noise.
With h <= 1 no step can overshoot, whatever the degrees. Killing is an edge to one further state,
where f is 0.
"""

import functools
import math
from typing import Any

import numpy as np
import scipy

from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Pointer, Routine, Value, new_module
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._numerics.chains.structure import alias_table
from masterflow.spectral._oja import TINY, Modes, Operator, Run, leading_modes

ROUNDING = 1e-13  # a few hundred times that of one operation
UNRESOLVED = 1e-12  # a difference of eigenvalues that rounding may hide
_EDGES_AT_ONCE = 2**14  # a few hundred kilobytes, which stay in the cache until they are used
_PREFETCH = 16  # steps by which rows are fetched early: a large block does not fit in the cache

# These are rules of thumb.
_FIRST_GAIN = 0.5
_RELAXATIONS = 16  # of the slowest mode, after which the gain starts to fall
_HELD_GAIN = 1 / 16  # the user's gain is held for at most this share of the steps so far
_RATE_TOLERANCE = 0.02  # relative to a mode's rate of decay
_LIGHT = 1e-3  # an entry's weight, as a share of the average weight
_MISFIT = 0.1  # the relative error of G f = value f, at such an entry


@functools.cache
def pull() -> MachineCode:
    """``pull(block, ends, shares, h, count, width)`` takes a step for each edge, in place."""
    with Routine(new_module(), "pull", pointers=4, integers=2) as routine:
        block, ends, shares, gain = routine.pointers
        count, width = routine.integers

        def rows(edge: Value) -> list[Pointer]:
            return [block + (ends + edge * 2 + end).load(INTEGER) * width for end in (0, 1)]

        with routine.loop(count) as edge:
            with routine.when(edge + _PREFETCH < count):
                for row in rows(edge + _PREFETCH):
                    row.prefetch()
                    (row + (WIDTH - 1)).prefetch()
            i, j = rows(edge)
            h = gain.broadcast()
            h_s = h * (shares + edge).broadcast()
            with routine.loop(width, WIDTH) as column:
                f_i = (i + column).load()
                f_j = (j + column).load()
                (i + column).store(f_i + h_s * (f_j - f_i))
                (j + column).store(f_j - (h - h_s) * (f_j - f_i))
    return MachineCode(routine)


class Edges:
    """The edges of a walk, and an alias table that draws one in constant time (Walker, 1977)."""

    def __init__(self, rates: Any, killing: Floats) -> None:
        # The diagonal, which the rates leave empty, stands for the edges to the further state.
        forward = scipy.sparse.triu(rates, 1, "csr") + scipy.sparse.diags_array(killing)
        both = (forward + scipy.sparse.tril(rates, -1).T.tocsr()).tocoo()
        i, j = both.coords
        self.shares = forward[i, j] / both.data
        self.ends = np.column_stack([i, np.where(i == j, len(killing), j)])
        chances = both.data
        del forward, both, i, j  # they are as large as the graph
        self.keep, self.alias = alias_table(chances)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Integers, Floats]:
        """The ends and the shares s of random edges."""
        u = rng.random(count) * len(self.keep)
        slot = u.astype(np.intp)
        edge = np.where(u - slot < self.keep.take(slot), slot, self.alias.take(slot))
        return self.ends.take(edge, axis=0).astype(np.int64), self.shares.take(edge)


class Walk(Operator):
    """The generator G of a walk, divided by its fastest rate of leaving, ``unit``.

    ``rates`` is a CSR matrix, which is taken over. ``is_symmetric`` says whether G is self-adjoint
    for the weights.
    """

    def __init__(self, rates: Any, weights: Floats, killing: Floats, is_symmetric: bool) -> None:
        rates.data[np.equal(*rates.tocoo(copy=False).coords)] = 0  # to stay is no move
        rates.eliminate_zeros()
        self.rates = rates
        self.weights = weights
        self.killing = killing
        self.is_symmetric = is_symmetric
        self.dimension = len(weights)
        self.leaving = rates.sum(axis=1) + killing
        self.unit = float(self.leaving.max()) or 1.0
        self.total = self.leaving.sum()

    @functools.cached_property
    def edges(self) -> Edges:
        """Built only if a step is taken."""
        return Edges(self.rates, self.killing)

    def apply(self, block: Floats) -> Floats:
        """The exact product. It is formed in place, since a block may fill the memory."""
        image: Floats = self.rates @ block
        image -= self.leaving[:, None] * block
        image /= self.unit
        return image

    def orthonormal(self, block: Floats) -> Floats:
        gram = (self.weights[:, None] * block).T @ block
        gram[np.diag_indices_from(gram)] *= 1 + ROUNDING  # in case two columns have nearly merged
        return block @ np.linalg.inv(np.linalg.cholesky(gram).T)

    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        sweep = self.total / self.unit  # the steps in a unit of time, at h = 1
        gain = run.gain(done)
        if gain is None:
            h = _FIRST_GAIN / math.sqrt(1 + done / sweep * abs(values[0]) / _RELAXATIONS)
            steps = sweep / h
        else:
            h = min(gain * self.total, 1.0)
            steps = min(sweep / max(h, TINY), max(sweep, _HELD_GAIN * done))
        count = min(math.ceil(steps), most)
        width = block.shape[1]
        block = np.vstack([block, np.zeros(width)])  # the further state
        for piece in pieces(count, _EDGES_AT_ONCE):
            ends, shares = self.edges.draw(piece.stop - piece.start, run.rng)
            pull()(block, ends, shares, np.array([h]), len(shares), width)
        return block[:-1], count, h * count / sweep

    def ritz_modes(self, block: Floats) -> Modes:
        image = self.apply(block)
        projected = (self.weights[:, None] * block).T @ image
        if self.is_symmetric:
            values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        else:
            values, rotation = np.linalg.eig(projected)
        order = np.argsort(-values.real, kind="stable")
        values = values.real[order]
        rotation = (rotation.real + rotation.imag)[:, order]  # a complex pair gives its real plane
        block = block @ rotation
        image = image @ rotation
        image -= values * block
        return Modes(values, block, np.sqrt(self.weights @ image**2))

    def smoothed(self, block: Floats) -> Floats:
        for _ in range(3):  # the noise sits in fast modes, and each step halves it
            block = block + self.apply(block) / 2
        return block

    def tolerance(self, values: Floats) -> Floats:
        return _RATE_TOLERANCE * abs(values) + ROUNDING


class _CentredWalk(Walk):
    """A reversible walk, among the functions with the mean 0 on each of its connected parts."""

    def __init__(self, rates: Any, weights: Floats, parts: Array) -> None:
        super().__init__(rates, weights, np.zeros(len(weights)), is_symmetric=True)
        shares = weights / np.bincount(parts, weights)[parts]
        self._averaging = scipy.sparse.csr_array((shares, (parts, np.arange(len(parts)))))
        self._parts = parts if parts.any() else 0  # a single mean is broadcast, with no copy
        self.dimension -= self._averaging.shape[0]

    def orthonormal(self, block: Floats) -> Floats:
        means: Any = self._averaging @ block
        return super().orthonormal(block - means[self._parts])


def largest_parts(parts: Array, count: int) -> Array:
    """The numbers of the ``count`` parts that have most nodes."""
    return np.argsort(-np.bincount(parts), kind="stable")[:count]


def _constant_modes(weights: Floats, parts: Array, count: int) -> Floats:
    """Eigenvectors with eigenvalue 1: a constant, then the largest parts against the rest."""
    indicators = parts[:, None] == largest_parts(parts, count - 1)
    columns = np.column_stack([np.ones(len(parts)), indicators])
    triangle = np.linalg.qr(np.sqrt(weights)[:, None] * columns, mode="r")
    return np.asarray(columns @ np.linalg.inv(triangle))


def walk_modes(flux: Any, run: Run, label: str) -> tuple[Modes, Floats, Array]:
    """The modes of ``P_ij = flux_ij / sum_j flux_ij``, its law, and the part of each node.

    ``flux`` is a symmetric CSR matrix with no empty row, and is taken over. The values are
    eigenvalues minus 1, which keeps the digits of a slow mode.
    """
    degrees = flux.sum(axis=1)
    weights = degrees / degrees.sum()
    count, parts = scipy.sparse.csgraph.connected_components(flux, connection="strong")
    if count > run.modes:
        run.note(
            "disconnected",
            f"There are {count:,} disconnected parts in {label}, each with an eigenvalue 1, so "
            f"{run.modes} modes single out only the largest. Ask for more modes, or pass one part.",
        )
    zeros = np.zeros(min(count, run.modes))
    constant = _constant_modes(weights, parts, len(zeros))
    if count >= run.modes:
        return Modes(zeros, constant, zeros), weights, parts
    flux.data /= np.repeat(degrees, np.diff(flux.indptr))
    walk = _CentredWalk(flux, weights, parts)
    values, vectors, residuals, spare = leading_modes(walk, run.modes - count, run, label)
    if values[0] > -UNRESOLVED:
        run.note(
            "rounding",
            f"Parts of {label} are joined so weakly that rounding hides the distance of an "
            "eigenvalue from 1, and with it the timescale. Treat them as disconnected.",
        )
    if unreliable := _unreliable_entries(walk, values, vectors):
        run.note(
            "rare_states",
            f"The eigenvectors are not reliable at {unreliable:,} entries of {label} that have "
            "very little stationary weight. The eigenvalues do not depend on them.",
        )
    modes = Modes(
        np.append(zeros, values.clip(max=0) * walk.unit),
        np.hstack([constant, vectors]),
        np.append(zeros, residuals * walk.unit),
        spare.clip(max=0) * walk.unit,
    )
    return modes, weights, parts


def _unreliable_entries(walk: Walk, values: Floats, vectors: Floats) -> int:
    """The residual is a weighted mean, and says nothing of entries with very little weight."""
    light = np.flatnonzero(walk.weights < _LIGHT / len(vectors))
    rates = walk.rates[light] / walk.unit
    own = (walk.leaving[light, None] / walk.unit + values) * vectors[light]
    misfit = abs(rates @ vectors - own) / (1 + rates @ abs(vectors) + abs(own))
    return int((misfit > _MISFIT).any(axis=1).sum())
