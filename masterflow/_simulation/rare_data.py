"""Values of the data that an ensemble is too small to meet, and whether they matter."""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._expression.array_batch import evaluate_rows
from masterflow._expression.tracing import PROBES
from masterflow._model.sources import Chain, Continuous, Controlled, Finite, RandomGraph, Shuffle
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import TOLERATED, Diagnostic, Problem, Request

_SEEN, _TRIED = 3, 16  # draws of a value that would show it; rare atoms on which Q is tried
_FEW_DRAWS = 100  # with fewer, the standard errors are as wide as any one row could make them
_MARGIN = 10  # a value that is expected 30 times is as good as never missed


def _outlying_rows(graph: RandomGraph, size: int) -> Integers:
    """The longest and the shortest rows of the tables that have so many."""
    rows = []
    for position, (name, _, table) in graph.program.body():
        if name == "constant" and graph.program.shapes[position][:1] == (size,):
            flat = np.asarray(table, float).reshape(size, -1)
            lengths = np.einsum("ij,ij->i", flat, flat)
            rows += [lengths.argmax(), lengths.argmin()]
    return np.array(rows, np.int64)


def _rare_atoms(graph: RandomGraph, source: Finite, draws: float) -> tuple[Floats, Floats]:
    """Some that so many draws may miss, and the chance that each stands for."""
    chances = source.probabilities
    rare = np.flatnonzero(chances * draws < _SEEN)
    if not len(rare):
        return np.zeros(0), np.zeros(0)
    if (total := chances[rare].sum()) * draws <= _SEEN and len(rare) < source.size:
        tried = rare[np.unique(np.linspace(0, len(rare) - 1, _TRIED).astype(int))]
        return 1.0 * tried, chances[tried] * total / chances[tried].sum()
    # Many of them are met, so only one that is unlike the others matters.
    tried = np.unique(_outlying_rows(graph, source.size))
    tried = tried[chances[tried] * max(draws, _FEW_DRAWS) < _SEEN]
    return 1.0 * tried, chances[tried]


def _far_tails(source: Continuous, draws: float) -> tuple[Floats, Floats]:
    """Likewise, for a continuous law."""
    chances = min(_SEEN / draws, 0.01) * np.geomspace(1, 1e-6, 4)
    return np.append(source.quantile(chances), source.upper_quantile(chances)), np.tile(chances, 2)


@np.errstate(all="ignore")
def _missed_chance(graph: RandomGraph, usual: Floats, samples: float, numbers: list[int]) -> float:
    """That of values of these sources which would add a tenth to the mean square of the outputs.

    ``usual`` holds ordinary inputs, as (probe, scalar). The graph is sampled so many times.
    """
    unseen = []
    for k in numbers if samples else ():
        source, shape = graph.drawn[k]
        first = sum(map(math.prod, graph.program.shapes[: graph.given + k]))
        columns = first + np.arange(math.prod(shape))
        if isinstance(source, Continuous):
            values, chances = _far_tails(source, len(columns) * samples)
        else:
            assert isinstance(source, Finite)
            values, chances = _rare_atoms(graph, source, len(columns) * samples)
            if len(values):  # probes take all atoms alike
                own = usual[:, columns]
                is_rare = source.probabilities[own.astype(int)] * len(columns) * samples < _SEEN
                is_rare &= source.weights is not None or np.isin(own, values)
                usual[:, columns] = np.where(is_rare, source.probabilities.argmax(), own)
        if len(values):
            unseen.append((columns, values, chances))
    for columns, values, chances in unseen:
        odd = np.tile(usual, (len(values), 1))
        odd[:, columns[0]] = values.repeat(PROBES)
        before, after = (np.sum(evaluate_rows(graph.program, x) ** 2, axis=1) for x in (usual, odd))
        added = chances @ (after.reshape(-1, PROBES).mean(axis=1) - before.mean())
        if len(columns) * added > TOLERATED * before.mean():
            return float(chances.sum())
    return 0.0


def _at_the_start(problem: Problem) -> Floats:
    usual = np.hstack([x.values.reshape(PROBES, -1) for x in problem.probes])
    usual[:, : problem.size] = usual[0, : problem.size]
    return usual


def check_atoms(problem: Problem, updates: float) -> Iterator[Diagnostic]:
    """Whether atoms or rows that hardly ever come in so many updates would add to the noise."""
    graph = problem.increment_graph
    numbers = [k for k, x in graph.needed.items() if type(x) in (Finite, Shuffle)]
    if numbers and (chance := _missed_chance(graph, _at_the_start(problem), updates, numbers)):
        yield Diagnostic(
            "rare_data",
            f"Some data come with a chance of {chance:.2g}, too seldom for this ensemble, but "
            "make such large steps that they add to the variances. Raise `members`.",
        )


def may_miss_data(problem: Problem, request: Request, members: int, remembered: float) -> bool:
    """Whether a sample may be too narrow, for lack of any rare datum or start."""
    step, start = problem.increment_graph, problem.start_graph
    cases = [(step, _at_the_start(problem), members * remembered)]
    if request.fields:
        cases.append((attrs.evolve(step, program=request.fields), _at_the_start(problem), members))
    if start.sources:
        rng = np.random.default_rng(0)
        starts = [x.quantile(rng.random((PROBES, math.prod(n)))) for x, n in start.drawn]  # type: ignore[union-attr]
        cases.append((start, np.hstack(starts), members))
    for graph, usual, samples in cases:
        numbers = [k for k, x in graph.needed.items() if _has_one_law(x)]
        if _missed_chance(graph, usual, samples / _MARGIN, numbers):
            return True
    return False


def _has_one_law(source: object) -> bool:
    if isinstance(source, Chain):
        return len(source.classes) == 1
    return isinstance(source, Continuous | Finite) and not isinstance(source, Controlled)
