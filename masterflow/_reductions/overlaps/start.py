"""The law of the overlaps at step 0."""

import contextlib

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import probe
from masterflow._model.draws import Draws
from masterflow._reductions.overlaps.long_axis import Asymmetry, LongAxis
from masterflow._reductions.overlaps.rows import (
    CONSTANTS,
    NULL,
    packed,
    stacked,
    with_white,
)
from masterflow._reductions.overlaps.symmetry import MAX_WHITE, Symmetry, basis_of, constants_in
from masterflow._sources.sources import Gaussian


def start_of(symmetry: Symmetry, draws: Draws) -> dict[str, Traced]:
    """A Gaussian start is reduced as a step is. Any other is drawn whole, once."""
    graph, size, basis = symmetry.problem.start_graph, symmetry.axis.size, symmetry.basis
    sources = dict(zip(graph.program.nodes()[0], graph.sources, strict=True))
    parts = dict(zip(symmetry.state, graph.program.inline(list(sources)), strict=True))
    large = {name: parts.pop(name) for name in symmetry.large}
    with contextlib.suppress(Asymmetry):
        seeds = {x: symmetry.axis.places[symmetry.state[name]] for name, x in large.items()}
        axis = LongAxis(size, seeds, list(seeds))
        white = {x: x.size // size for x in sources if x in axis.places}
        further = basis_of(constants_in(axis, list(large.values())).constants, basis)
        is_white = all(isinstance(sources[x], Gaussian) for x in white)
        if is_white and sum(white.values()) <= MAX_WHITE and len(basis) + len(further) < size:
            bases = {CONSTANTS: basis, "those of the start": further}
            coordinates = with_white(axis, white, bases, {}, draws)
            for node, source in sources.items():
                if node not in white:
                    coordinates.give(node, draws(source, node.shape).node)  # type: ignore[arg-type]
            blocks = stacked([*map(coordinates.rows, large.values())], symmetry.large)
            overlaps = blocks.pop(CONSTANTS, None)
            small = {name: Traced(coordinates.number(x)) for name, x in parts.items()}
            gram = coordinates.summed({block: x @ x.T for block, x in blocks.items()})
            return small | packed(symmetry, overlaps, gram)
    drawn = [draws(source, node.shape).node for node, source in sources.items()]  # type: ignore[arg-type]
    whole = dict(zip(symmetry.state, map(Traced, graph.program.inline(drawn)), strict=True))
    rows = [symmetry.axis.rows(symmetry.state[x], whole.pop(x)) for x in symmetry.large]
    overlaps = (vectors := np.concatenate(rows)) @ basis.T
    rest = vectors - overlaps @ basis
    return whole | packed(symmetry, overlaps, rest @ rest.T)


def require_resolved(symmetry: Symmetry) -> None:
    """A Gram matrix squares small differences, and these may decide when a plateau ends."""
    problem, rows = symmetry.problem, []
    for name in (x for x in symmetry.large if x not in [a.name for a in problem.averages]):
        start = probe([problem.state[name].node])[0][0]
        rows.append(symmetry.axis.rows(symmetry.state[name], start))
    vectors = np.vstack(rows)
    rest = vectors - vectors @ symmetry.basis.T @ symmetry.basis
    pivots = abs(np.linalg.qr(rest.T).R.diagonal())
    is_there = pivots > 1e-13 * np.linalg.norm(vectors, axis=1)
    if (is_there & (pivots**2 < 100 * NULL * np.sum(rest**2, axis=1))).any():
        raise UnsupportedError(
            "Beside the constant vectors, those of the start are dependent to 1e-5, but not "
            "exactly. Their overlaps cannot hold so small a difference.",
            "Start them further apart.",
        )
