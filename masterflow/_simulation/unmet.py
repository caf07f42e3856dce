"""Events that no member has met.

Among n members their chance may still be about 3 / n: the rule of three (Hanley and Lippman-Hand,
1983). That holds only for what is random at all, which the graph shows.
"""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from masterflow._expression.graph import Program
from masterflow._expression.ranges import ranges
from masterflow._expression.structure import dependencies, mask_of
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request
from masterflow._sources import Continuous, Cycle, Finite, RandomGraph

UNMET = 3.0  # expected events, of which none comes one time in twenty
WIDER = 1.5  # on a standard deviation, for a tail that is heavier than a Gaussian's; a choice
_FURTHER = np.geomspace(0.7, 7, 16)  # times a state's distance; a chance past the last is nothing
_ABRUPT = 4  # times the changes on either side; a smooth function's change far less
_DOUBLED = 2.0 ** np.arange(1, 11)  # times the spread of the states; up to a thousand


def binomial_error(share: Floats | float, members: int) -> Floats:
    """Of the share of independent members that have met an event."""
    return np.asarray(np.hypot(2 * np.sqrt(share * (1 - share) / members), UNMET / members))


def _reads(program: Program, is_marked: ArrayLike) -> list[bool]:
    """For each output, whether it depends on a marked input."""
    masks = dependencies(program)
    marked = mask_of(np.flatnonzero(is_marked).tolist())
    return [bool(masks[k] & marked) for k in program.outputs]


def _random_sources(graph: RandomGraph, any_phase: bool) -> list[bool]:
    """For each source, whether it differs between members."""
    found = [False] * graph.given
    for k, source in enumerate(graph.sources):
        match source:
            case Cycle() if source.start is not None and not any_phase:
                found.append(False)
            case Finite():
                found.append(source.size > 1)
            case Continuous():
                found.append(True)
            case _:
                found.append(k in graph.feeds and any(_reads(graph.feeds[k], found)))
    return found[graph.given :]


def is_random(problem: Problem, request: Request, any_phase: bool = False) -> Array:
    """Whether members can differ in each component, as (at step 0 or later, component).

    With ``any_phase`` they start anywhere in a record, as those of a time average do.
    """
    graph = problem.increment_graph
    data = _random_sources(graph, any_phase)
    first = _reads(problem.start_graph.program, _random_sources(problem.start_graph, False))
    later = np.array(first)
    for _ in first:  # randomness passes from part to part
        later |= _reads(graph.program, [*later, *data])
    found = []
    for parts in first, later:
        fields = _reads(request.fields, [*parts, *data]) if request.fields else []
        found.append([*parts, *_reads(request.graph, [*parts, *fields])])
    return np.array(found)[:, request.quantities.owners]


def bounds_of(problem: Problem, request: Request) -> Floats:
    """Between which each kept component stays, as far as its formula shows; as (end, component)."""
    parts = [(problem.low[x].min(), problem.high[x].max()) for x in problem.layout.slices.values()]
    if request.fields:
        parts += ranges(request.fields, parts)
    observed = np.reshape(ranges(request.graph, parts), (-1, 2))
    owners = request.quantities.owners[problem.size :] - len(problem.state)
    return np.hstack([[problem.low, problem.high], observed[owners].T])[:, request.kept]


def unmet_jumps(problem: Problem, request: Request, states: Floats, most: float) -> Floats:
    """What a jump beyond the members may add to each mean and variance, as (statistic, component).

    An angle has such a jump. It is sought on the lines from the centre through these states, as
    (member, component). Its chance is that of a wider Gaussian, but at most ``most``.
    """
    states = problem.near(states.T, states[:1].T).T
    centre = states.mean(axis=0)
    deviations = np.vstack([states - centre, centre - states])
    lines = problem.project(centre + _FURTHER[:, None, None] * deviations)
    values = request.narrowed(request.measure(lines.mT))  # (factor, component, line)
    changes = np.nan_to_num(abs(np.diff(values, axis=0)), posinf=0)
    is_jump = changes[1:-1] > _ABRUPT * np.maximum(changes[:-2], changes[2:])
    # The farthest of the states lies about so many standard deviations out.
    farthest = -scipy.special.ndtri(1 / (2 * len(deviations)))
    chances = np.minimum(scipy.special.ndtr(-farthest * _FURTHER[1:-2] / WIDER), most)
    jumps = np.where(is_jump, changes[1:-1], 0.0).max(axis=-1)
    return np.array([(chances[:, None] * jumps**k).max(axis=0) for k in (1, 2)])


def nearest_change(
    problem: Problem, request: Request, states: Floats, values: Floats, is_sought: Array
) -> Floats:
    """How far the sought components move from their values, once states lie wide enough to tell.

    The states are (row, member, component), and the others (row, kept component).
    """
    centre = states.mean(axis=1, keepdims=True)
    deviations = np.hstack([states - centre, centre - states])
    is_sought = is_sought & np.any(deviations, axis=(1, 2))[:, None]
    change = np.zeros(values.shape)
    for factor in _DOUBLED:
        if is_sought.any():
            wider = np.clip(centre + factor * deviations, problem.low, problem.high)
            moved = abs(request.narrowed(request.measure(wider.mT)) - values[..., None])
            change += is_sought * np.nan_to_num(np.fmax.reduce(moved, axis=-1))
            is_sought &= change == 0
    return change
