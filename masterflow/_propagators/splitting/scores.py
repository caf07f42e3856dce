"""The scores that lead to the exits, and those of the scouts that look for what they miss."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression.graph import Node, Program
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._problem import Interval, Problem, Request

# Each of these costs a run of its own. The values were found by trial.
_FEW_BOUNDS = 4  # that get a score each
_FEW_COMPONENTS = 4  # along each of which scouts go
_MOST_SAMPLES = 256  # states, from which the widest directions of a well are found


class Score(NamedTuple):
    """One entry of a program's output. It answers for the exits at which it is the largest entry.

    The program takes the parts of the state, and perhaps the fields that observables read.
    """

    program: Program
    entry: int = 0

    def of(self, inputs: list[Node]) -> Traced:
        """Its graph. Any further inputs are ignored."""
        (entries,) = self.program.inline(inputs[: self.program.inputs])
        return Traced(entries).reshape(-1)[self.entry]

    def entries(self, seen: Floats) -> Floats:
        """All of them as (member, entry), from `Block.seen`."""
        return evaluate_rows(self.program, seen[: self.program.sizes[0]].T)


def _ways_out(problem: Problem, interval: Interval) -> list[float]:
    """The bounds that a quantity can reach."""
    k = interval.component
    ends = interval.low, interval.high
    if k >= problem.size:
        return [x for x in ends if np.isfinite(x)]
    if problem.is_phase[k]:
        return list(interval.arc(problem.low[k], problem.high[k]))
    return [x for x in ends if np.isfinite(x) and problem.low[k] <= x <= problem.high[k]]


def nearness_scores(problem: Problem, request: Request, well: Floats) -> Iterator[list[Score]]:
    """Sets to try in turn. The nearness to a bound is 0 at the median of the well, and 1 on it.

    First comes a score for each of a few bounds, since a joint one follows just one way out. Then
    comes the joint one, which serves a state that swings from side to side as it grows. Only
    that will do for a phase, which may leave by one bound and land beside the other.
    """
    reachable = [(x.component, bound) for x in request.leaves for bound in _ways_out(problem, x)]
    if not reachable:
        return
    components, bounds = map(np.array, zip(*reachable, strict=True))
    values = request.measure(well)[components]
    centres = np.median(values, axis=1)
    gaps = bounds - centres
    inputs = request.graph.new_inputs()
    nearness: Any = (np.stack(request.components(inputs, components)) - centres) / gaps
    if 1 < len(bounds) <= _FEW_BOUNDS and not np.isin(components, problem.is_phase.nonzero()).any():
        nearest_first = np.argsort(-values.std(axis=1) / abs(gaps), kind="stable")
        yield [Score(Program.of(inputs, [nearness.node]), k) for k in nearest_first.tolist()]
    yield [Score(Program.of(inputs, [nearness.max().node]))]


def scout_scores(problem: Problem, well: Floats) -> list[Score]:
    """Both ways along each axis of the well's states, or the widest two of many; and outwards."""
    well = problem.near(well, well[:, :1])
    centre = well.mean(axis=1)
    if problem.size <= _FEW_COMPONENTS:
        directions = np.eye(problem.size)
    else:
        directions = np.linalg.svd(well.T[:_MOST_SAMPLES] - centre, full_matrices=False).Vh[:2]
    state: Any = np.concatenate([x.reshape(-1) for x in problem.state.values()])
    offsets = problem.near(state[:, None], centre[:, None])[:, 0] - centre
    scores = [offsets @ x for x in (*directions, *-directions)]
    if problem.size > 1:
        spread = well.std(axis=1)
        scores.append(np.sum((offsets * np.where(spread > 0, 1 / spread, 0.0)) ** 2))
    return [Score(Program.of(problem.state_nodes, [x.node])) for x in scores]
