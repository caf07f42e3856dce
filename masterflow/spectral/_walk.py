"""A random walk as an operator for Oja's algorithm, sampled one edge at a time.

The generator is ``(G f)_i = sum_j rate_ij (f_j - f_i) - killing_i f_i``. A step draws the edge
{i, j} in proportion to ``rate_ij + rate_ji`` and pulls its two ends together:

    f_i += h s (f_j - f_i),    f_j -= h (1 - s) (f_j - f_i),    s = rate_ij / (rate_ij + rate_ji)

This is Laplacian sampling. A slow mode differs little along an edge, so it gets little noise.
With h <= 1 no step can overshoot, whatever the degrees. Killing is an edge to a row of zeros.
"""

import functools
import math
from typing import Any

import numpy as np
import scipy

from masterflow._backend.jit import INTEGER, WIDTH, MachineCode, Pointer, Routine, Value, new_module
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._numerics.chains.structure import alias_table
from masterflow.spectral._oja import Modes, Operator, Run, leading_modes

_DRAWN_AT_ONCE = 2**14
_AHEAD = 16  # steps by which rows are fetched early: a large block does not fit in the cache


@functools.cache
def pull() -> MachineCode:
    """``pull(block, ends, shares, h, count, width)`` takes a step for each edge, in place."""
    with Routine(new_module(), "pull", pointers=4, integers=2) as routine:
        (block, ends, shares, gain), (count, width) = routine.pointers, routine.integers

        def rows(edge: Value) -> list[Pointer]:
            return [block + (ends + edge * 2 + end).load(INTEGER) * width for end in (0, 1)]

        with routine.loop(count) as edge:
            with routine.when(edge + _AHEAD < count):
                for row in rows(edge + _AHEAD):
                    row.prefetch()
                    (row + (WIDTH - 1)).prefetch()
            i, j = rows(edge)
            h = gain.broadcast()
            of_i = h * (shares + edge).broadcast()
            with routine.loop(width, WIDTH) as column:
                f_i, f_j = (i + column).load(), (j + column).load()
                (i + column).store(f_i + of_i * (f_j - f_i))
                (j + column).store(f_j - (h - of_i) * (f_j - f_i))
    return MachineCode(routine)


class Edges:
    """The edges of a walk, and an alias table that draws one in constant time."""

    def __init__(self, rates: Any, killing: Floats) -> None:
        forward = scipy.sparse.triu(rates, 1, "csr")
        both = (forward + scipy.sparse.tril(rates, -1).T.tocsr()).tocoo()
        killed = np.flatnonzero(killing).astype(both.row.dtype)
        shares = forward[both.row, both.col] / both.data if both.nnz else []
        self.shares = np.append(shares, np.ones(len(killed)))
        self.ends = np.column_stack(
            [np.append(both.row, killed), np.append(both.col, np.full_like(killed, len(killing)))]
        )
        chances = np.append(both.data, killing[killed])
        del forward, both, shares
        self.keep, self.alias = alias_table(chances)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Integers, Floats]:
        """The ends and the shares s of random edges."""
        u = rng.random(count) * len(self.keep)
        slot = u.astype(np.intp)
        edge = np.where(u - slot < self.keep.take(slot), slot, self.alias.take(slot))
        return self.ends.take(edge, axis=0).astype(np.int64), self.shares.take(edge)


class Walk(Operator):
    """The generator of a walk, divided by its fastest rate of leaving, ``unit``.

    ``rates`` is a CSR matrix, which is taken over. If ``parts`` numbers the connected parts, the
    modes are sought among the functions with mean 0 on each.
    """

    def __init__(
        self,
        rates: Any,
        weights: Floats,
        *,
        killing: Floats | None = None,
        parts: Array | None = None,
        is_symmetric: bool = True,
    ) -> None:
        size = len(weights)
        rates.data[rates.indices == np.repeat(np.arange(size), np.diff(rates.indptr))] = 0
        rates.eliminate_zeros()
        self.rates, self.weights, self.is_symmetric = rates, weights, is_symmetric
        self.killing = np.zeros(size) if killing is None else killing
        self.leaving = rates.sum(axis=1) + self.killing
        self.unit, self.total = float(self.leaving.max()) or 1.0, float(self.leaving.sum())
        self.parts, self.dimension = parts, size
        if parts is not None:
            shares = weights / np.bincount(parts, weights)[parts]
            self._means = scipy.sparse.csr_array((shares, (parts, np.arange(size))))
            self.dimension -= self._means.shape[0]

    @functools.cached_property
    def edges(self) -> Edges:
        """Built only if a step is taken."""
        return Edges(self.rates, self.killing)

    def apply(self, block: Floats) -> Floats:
        image: Floats = self.rates @ block
        image -= self.leaving[:, None] * block
        image /= self.unit
        return image

    def orthonormal(self, block: Floats) -> Floats:
        if self.parts is not None:
            means: Any = self._means @ block
            block = block - (means if len(means) == 1 else means[self.parts])
        gram = (self.weights[:, None] * block).T @ block
        gram[np.diag_indices_from(gram)] *= 1 + 1e-13  # in case two columns have nearly merged
        return block @ np.linalg.inv(np.linalg.cholesky(gram).T)

    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        sweep = self.total / self.unit  # steps in a unit of time at h = 1
        if (gain := run.gain(done)) is None:
            # The gain starts to fall once the slowest mode has relaxed some tens of times.
            h = 0.5 / math.sqrt(1 + done / sweep * abs(values[0]) / 16)
            steps = sweep / h
        else:
            h = min(gain * self.total, 1.0)
            steps = min(sweep / max(h, 1e-300), max(sweep, done / 16))
        count, width = min(math.ceil(steps), most), block.shape[1]
        grounded = np.vstack([block, np.zeros(width)])
        for piece in pieces(count, _DRAWN_AT_ONCE):
            ends, shares = self.edges.draw(piece.stop - piece.start, run.rng)
            pull()(grounded, ends, shares, np.array([h]), len(shares), width)
        return grounded[:-1], count, h * count / sweep

    def smoothed(self, block: Floats) -> Floats:
        for _ in range(3):  # the noise sits in fast modes, and each step halves it
            block = block + self.apply(block) / 2
        return block

    def tolerance(self, values: Floats) -> Floats:
        return 0.02 * abs(values) + 1e-13


def _constant_modes(weights: Floats, parts: Array, count: int) -> Floats:
    """Eigenvectors with eigenvalue 1: a constant, then the largest parts against the rest."""
    largest = np.argsort(-np.bincount(parts), kind="stable")[: count - 1]
    columns = np.column_stack([np.ones(len(parts)), parts[:, None] == largest])
    root = np.sqrt(weights)[:, None]
    triangle = np.linalg.qr(root * columns, mode="r")
    return np.asarray(columns @ np.linalg.inv(triangle))


def walk_modes(flux: Any, run: Run, label: str) -> tuple[Modes, Floats, Array]:
    """The modes of ``P_ij = flux_ij / sum_j flux_ij``, with guards; its law; its connected parts.

    ``flux`` is a symmetric CSR matrix with no empty row, and is taken over. The values are
    eigenvalues minus 1, which keeps the digits of a slow mode.
    """
    degrees = flux.sum(axis=1)
    weights = degrees / degrees.sum()
    count, parts = scipy.sparse.csgraph.connected_components(flux, connection="strong")
    flux.data /= np.repeat(degrees, np.diff(flux.indptr))
    known = min(count, run.modes)
    zeros, constant = np.zeros(known), _constant_modes(weights, parts, known)
    if count > run.modes:
        run.note(
            "disconnected",
            f"There are {count:,} disconnected parts in {label}, each with an eigenvalue 1, so "
            f"{run.modes} modes single out only the largest. Ask for more modes, or pass one part.",
        )
    if count >= run.modes:
        return Modes(zeros, constant, zeros), weights, parts
    walk = Walk(flux, weights, parts=parts)
    found = leading_modes(walk, run.modes - count, run, label)
    if found.values[0] > -1e-12:
        run.note(
            "rounding",
            f"Parts of {label} are joined so weakly that rounding hides the distance of an "
            "eigenvalue from 1, and with it the timescale. Treat them as disconnected.",
        )
    _check_light_entries(walk, found.first(run.modes - count), run, label)
    modes = Modes(
        np.append(zeros, np.minimum(found.values, 0) * walk.unit),
        np.hstack([constant, found.vectors[:, : run.modes - count]]),
        np.append(zeros, found.residuals * walk.unit),
    )
    return modes, weights, parts


def _check_light_entries(walk: Walk, found: Modes, run: Run, label: str) -> None:
    """The residual is a weighted mean, and says nothing of entries with very little weight."""
    light = np.flatnonzero(walk.weights < 1e-3 / len(walk.weights))
    vectors, rates = found.vectors, walk.rates[light] / walk.unit
    own = (walk.leaving[light, None] / walk.unit + found.values) * vectors[light]
    misfit = abs(rates @ vectors - own) / (1 + rates @ abs(vectors) + abs(own))
    if count := np.count_nonzero((misfit > 0.1).any(axis=1)):
        run.note(
            "rare_states",
            f"The eigenvectors are not reliable at {count:,} entries of {label} that have very "
            "little stationary weight. The eigenvalues do not depend on them.",
        )
