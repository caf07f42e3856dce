"""Events that no member has met. Among n members, their chance may still be about 3 / n."""

import attrs
import numpy as np

from masterflow._expression.ranges import ranges
from masterflow._expression.structure import dependencies, mask_of
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request
from masterflow._sources.sources import Continuous, Cycle, Finite, RandomGraph

UNMET = 3.0  # expected events, of which none comes one time in twenty


def binomial_error(share: Floats | float, members: int) -> Floats:
    """Of the share of independent members that have met an event."""
    return np.asarray(np.hypot(2 * np.sqrt(share * (1 - share) / members), UNMET / members))


def _random_inputs(graph: RandomGraph) -> int:
    """Those that differ between members, as the bits of an integer."""
    mask = 0
    for k, source in enumerate(graph.sources):
        is_set = isinstance(source, Cycle) and source.start is not None
        is_random = isinstance(source, Continuous) or (
            isinstance(source, Finite) and source.size > 1 and not is_set
        )
        if k in graph.feeds:
            is_random |= any(_reads(attrs.evolve(graph, program=graph.feeds[k]), mask))
        mask |= is_random << (graph.given + k)
    return mask


def _reads(graph: RandomGraph, inputs: int) -> list[bool]:
    """For each output."""
    masks = dependencies(graph.program)
    return [bool(masks[k] & inputs) for k in graph.program.outputs]


def is_random(problem: Problem, request: Request) -> Array:
    """Whether members can differ in each component, as (at step 0 or later, component)."""
    graph, start = problem.increment_graph, problem.start_graph
    data = _random_inputs(graph)
    parts = first = np.array(_reads(start, _random_inputs(start)))
    for _ in parts:  # randomness passes from part to part
        parts = parts | _reads(graph, data | mask_of(np.flatnonzero(parts).tolist()))
    fields = _reads(attrs.evolve(graph, program=request.fields), data) if request.fields else []
    masks, found = dependencies(request.graph), []
    for own in first, parts:
        inputs = mask_of(np.flatnonzero([*own, *fields]).tolist())
        found.append([*own, *(bool(masks[k] & inputs) for k in request.graph.outputs)])
    return np.array(found)[:, request.quantities.owners]


def bounds_of(problem: Problem, request: Request) -> Floats:
    """Between which each component stays, as far as its formula shows; as (end, component)."""
    parts = [(problem.low[x].min(), problem.high[x].max()) for x in problem.layout.slices.values()]
    if request.fields:
        parts += ranges(request.fields, parts)
    observed = np.reshape(ranges(request.graph, parts), (-1, 2))
    owners = request.quantities.owners[problem.size :] - len(problem.state)
    return np.hstack([[problem.low, problem.high], observed[owners].T])
