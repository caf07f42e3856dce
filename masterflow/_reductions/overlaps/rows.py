"""The vectors of a model as the rows of one matrix, in blocks of coordinates."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from masterflow._expression.graph import Node
from masterflow._expression.traced import Traced
from masterflow._model.draws import Draws
from masterflow._numerics.arrays import Floats
from masterflow._reductions.overlaps.coordinates import Blocks, Coordinates
from masterflow._reductions.overlaps.long_axis import LongAxis
from masterflow._reductions.overlaps.symmetry import Symmetry
from masterflow._reductions.overlaps.white import white_vectors

CONSTANTS = "the constants"
OVERLAPS, RESIDUAL = "<overlaps>", "<residual>"  # no argument of a rule can have these names
NULL = 1e-12  # a pivot below this share of its diagonal entry is rounding


def rows_of(counts: Mapping[Any, int]) -> dict[Any, slice]:
    """Where each lies, in a stack of so many rows of each."""
    ends = itertools.pairwise([0, *itertools.accumulate(counts.values())])
    return {key: slice(*own) for key, own in zip(counts, ends, strict=True)}


def with_white(
    axis: LongAxis,
    white: Mapping[Node, int],
    bases: Mapping[str, Floats],
    lengths: Mapping[str, int],
    draws: Draws,
) -> Coordinates:
    """Coordinates in which these sources are known."""
    known = {block: len(x) for block, x in bases.items()} | dict(lengths)
    blocks, metric = (
        white_vectors(draws, sum(white.values()), axis.size, known) if white else ({}, {})
    )
    coordinates = Coordinates(axis, bases, {k: x.shape[1] for k, x in blocks.items()})
    coordinates.metric = metric
    for node, rows in rows_of(white).items():
        coordinates.give(node, {block: x[rows] for block, x in blocks.items()})
    return coordinates


def stacked(parts: list[Blocks], counts: Mapping[str, int]) -> Blocks:
    """All the rows, in each block that any part has."""
    widths = {block: x.shape[1] for own in parts for block, x in own.items()}
    pairs = list(zip(parts, counts.values(), strict=True))
    return {
        block: np.concatenate([own.get(block, np.zeros((rows, width))) for own, rows in pairs])
        for block, width in widths.items()
    }


def packed(symmetry: Symmetry, overlaps: Any, gram: Any) -> dict[str, Traced]:
    """R and the lower triangle of P, as parts of the chain's state."""
    rows, count = sum(symmetry.large.values()), len(symmetry.basis)
    parts = {RESIDUAL: Traced(np.broadcast_to(gram, (rows, rows)))[np.tril_indices(rows)]}
    if count:
        parts[OVERLAPS] = Traced(np.zeros((rows, count)) if overlaps is None else overlaps)
    return parts
