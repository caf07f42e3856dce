"""The state of the chain of overlaps: how it is held, and its law at step 0.

Stack the vectors of the model's state as the rows of W, and let the rows of E be an orthonormal
basis of the constant vectors. The chain holds the small parts of the model, and

    R = W E',        P = (W - R E) (W - R E)'.

These are the *overlaps* with the constants, and the Gram matrix of the *residual*. The usual
Q = W W' is R R' + P. Near a teacher P is small, and Q would lose it in rounding.
"""

import contextlib
from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import probe
from masterflow._model.draws import Draws
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.coordinates import Coordinates, dry_run
from masterflow._reductions.overlaps.long_axis import Asymmetry, LongAxis
from masterflow._reductions.overlaps.symmetry import (
    MAX_WHITE,
    ROUNDING,
    Symmetry,
    basis_of,
    white_sources,
)
from masterflow._reductions.overlaps.white import draw_white

Parts = dict[str, Any]  # traced arrays, by name

# No argument of a rule can have these names.
OVERLAPS = "<overlaps>"  # the part that holds R, if there are constant vectors
RESIDUAL = "<residual>"  # the part that holds the lower triangle of P
CONSTANTS = "the constants"  # the block of coordinates along E

_NULL_PIVOT = 1e-12  # a pivot below this share of its diagonal entry is rounding
_LEAST_PIVOT = 100 * _NULL_PIVOT  # at the start: the square of an angle of 1e-5
_TINY = 1e-120  # keeps a vector of length 0 from giving 0 / 0


def packed(overlaps: Any, gram: Any, vectors: int, constants: int) -> Parts:
    """R and P, or their steps, as parts of the chain's state. Either may be the number 0."""
    parts = {RESIDUAL: Traced(np.broadcast_to(gram, (vectors, vectors)))[np.tril_indices(vectors)]}
    if constants:
        parts[OVERLAPS] = Traced(np.broadcast_to(overlaps, (vectors, constants)))
    return parts


def gram_of(state: Parts, vectors: int) -> Any:
    """P, from its lower triangle."""
    index = np.zeros((vectors, vectors), int)
    index[np.tril_indices(vectors)] = np.arange(state[RESIDUAL].size)
    return state[RESIDUAL][np.maximum(index, index.T)]


def cholesky(gram: Any, is_sampled: bool) -> Any:
    """The lower triangular T with T T' = P, where P may be singular.

    Each column is that of the Schur complement, over the root of its pivot p. A pivot that is only
    rounding, below a small n, gives a null column.

    A simulation cuts sharply, and clears the rows that are used up. Equal units then keep equal
    bits, as they must, since on a plateau any difference grows. Theory takes derivatives, so in
    place of 1 / sqrt(p) it has the smooth p**2 / (p**2 + n**2) ** (5 / 4).
    """
    rest = gram
    columns = []
    for k in range(len(gram)):
        if is_sampled:
            is_left = np.diagonal(rest) > _NULL_PIVOT * np.diagonal(gram)[k:]
            pivot = np.where(is_left[0], rest[0, 0], np.inf)
            column = np.where(is_left, rest[:, 0], 0) * (1 / np.sqrt(pivot))
        else:
            null = np.sqrt((_NULL_PIVOT * gram[k, k]) ** 2 + _TINY)
            square = (np.maximum(rest[0, 0], 0) / null) ** 2
            column = rest[:, 0] * (square / (1 + square) / np.sqrt(null * np.sqrt(1 + square)))
        rest = rest[1:, 1:] - np.outer(column[1:], column[1:])
        columns.append(np.concatenate([np.zeros(k), column]))
    return np.stack(columns, axis=1)


def start_of(symmetry: Symmetry, basis: Floats, draws: Draws) -> Parts:
    """The chain's state at step 0. A start that is not Gaussian is drawn whole, once."""
    with contextlib.suppress(Asymmetry):
        if start := _gaussian_start(symmetry, basis, draws):
            return start
    graph: Any = symmetry.problem.start_graph
    drawn = [draws(source, shape).node for source, shape in graph.drawn]
    parts = dict(zip(symmetry.state, map(Traced, graph.program.inline(drawn)), strict=True))
    vectors = _stacked(symmetry, {name: parts.pop(name) for name in symmetry.large})
    overlaps = vectors @ basis.T
    residual = vectors - overlaps @ basis
    return parts | packed(overlaps, residual @ residual.T, *overlaps.shape)


def _gaussian_start(symmetry: Symmetry, basis: Floats, draws: Draws) -> Parts | None:
    """A start that is made of white and constant vectors is read in coordinates, as a step is.

    None if it has too many of either.
    """
    graph = symmetry.problem.start_graph
    inputs = graph.program.new_inputs()
    sources: dict[Any, Any] = dict(zip(inputs, graph.sources, strict=True))
    outputs = graph.program.inline(inputs)
    parts = dict(zip(symmetry.state, outputs, strict=True))
    seeds = {parts[name]: symmetry.axis.places[symmetry.state[name]] for name in symmetry.large}
    axis = LongAxis(symmetry.axis.size, seeds, outputs)
    white = white_sources(axis, sources)
    further = basis_of(dry_run(axis, outputs).constants, basis)
    if sum(white.values()) > MAX_WHITE or len(basis) + len(further) >= axis.size:
        return None

    bases = {CONSTANTS: basis, "those of the start": further}
    coordinates = Coordinates(axis, bases)
    if white:
        draw_white(coordinates, white, {block: len(x) for block, x in bases.items()}, draws)
    for node, source in sources.items():
        if node not in white:
            coordinates.give_number(node, draws(source, node.shape).node)
    blocks = coordinates.rows([parts.pop(name) for name in symmetry.large])
    overlaps = blocks.pop(CONSTANTS, 0.0)
    gram = coordinates.summed({block: x @ x.T for block, x in blocks.items()})
    small = {name: Traced(coordinates.number(x)) for name, x in parts.items()}
    return small | packed(overlaps, gram, symmetry.vectors, len(basis))


def _stacked(symmetry: Symmetry, parts: Parts) -> Any:
    """W, from the values of large parts."""
    return np.concatenate([symmetry.axis.rows(symmetry.state[k], x) for k, x in parts.items()])


def require_resolved(symmetry: Symmetry, basis: Floats) -> None:
    """Refuse a start whose vectors are nearly dependent, but not exactly.

    A Gram matrix squares small differences, and these may decide when a plateau ends.
    """
    problem = symmetry.problem
    averages = [x.name for x in problem.averages]
    names = [name for name in symmetry.large if name not in averages]
    vectors = _stacked(symmetry, {name: probe([problem.state[name].node])[0][0] for name in names})
    residual = vectors - vectors @ basis.T @ basis
    distances = abs(np.linalg.qr(residual.T).R.diagonal())  # from the span of the earlier ones
    is_independent = distances > ROUNDING * np.linalg.norm(vectors, axis=1)
    is_lost = distances**2 < _LEAST_PIVOT * np.sum(residual**2, axis=1)
    if (is_independent & is_lost).any():
        raise UnsupportedError(
            "Beside the constant vectors, those of the start are dependent to 1e-5, but not "
            "exactly. Their overlaps cannot hold so small a difference.",
            "Start them further apart.",
        )
