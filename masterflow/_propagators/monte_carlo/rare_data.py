"""Values of finite data that an ensemble is too small to meet, and whether they matter."""

import math
from collections.abc import Iterator

import numpy as np

from masterflow._expression.array_batch import evaluate_rows
from masterflow._expression.tracing import PROBES
from masterflow._model.sources import Finite
from masterflow._problem import TOLERATED, Diagnostic, Problem

_SEEN, _TRIED = 3, 16  # draws of an atom that would show it; rare atoms on which Q is tried


@np.errstate(all="ignore")
def check_atoms(problem: Problem, updates: float) -> Iterator[Diagnostic]:
    """Whether data that hardly ever come in so many updates would add a tenth to the noise."""
    graph, unseen = problem.increment_graph, []
    for k, source in graph.needed.items():
        if isinstance(source, Finite) and (weights := source.weights) is not None:
            first = sum(map(math.prod, graph.program.shapes[: graph.given + k]))
            columns = first + np.arange(math.prod(graph.drawn[k][1]))
            draws = weights * len(columns) * updates
            if 0 < draws[draws < _SEEN].sum() <= _SEEN:
                unseen.append((columns, weights, np.flatnonzero((draws > 0) & (draws < _SEEN))))
    if not unseen:
        return
    usual = np.hstack([x.values.reshape(PROBES, -1) for x in problem.probes])
    usual[:, : problem.size] = usual[0, : problem.size]
    for columns, weights, rare in unseen:  # probes take all atoms alike
        own = usual[:, columns]
        usual[:, columns] = np.where(np.isin(own, rare), weights.argmax(), own)
    for columns, weights, rare in unseen:
        tried = rare[np.unique(np.linspace(0, len(rare) - 1, _TRIED).astype(int))]
        odd, chance = np.tile(usual, (len(tried), 1)), weights[rare].sum()
        odd[:, columns[0]] = tried.repeat(PROBES)
        before, after = (np.sum(evaluate_rows(graph.program, x) ** 2, axis=1) for x in (usual, odd))
        added = np.average(after, weights=weights[tried].repeat(PROBES)) - before.mean()
        if chance * len(columns) * added > TOLERATED * before.mean():
            yield Diagnostic(
                "rare_data",
                f"Some data come with a chance of {chance:.2g}, too seldom for this ensemble, but "
                "make such large steps that they add to the variances. Raise `members`.",
            )
