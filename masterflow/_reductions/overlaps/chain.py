"""The chain of overlaps, as a `Problem` of its own.

Stack the vectors of the state as the rows of W, and let the rows of E be an orthonormal basis of
the constant vectors. The state of the chain is R = W E', and the Gram matrix P = T T' of what is
left, W - R E. In a basis that begins with E, the coordinates of W are (R, T, 0). The rule's own
graph gives the coordinates (D_R, D_T, D_rest) of a step, and then, at every finite N,

    R' = R + D_R,        P' = (T + D_T) (T + D_T)' + D_rest D_rest'.
"""

from typing import Any

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.traced import Traced
from masterflow._model.draws import Draws
from masterflow._model.increment import state_input
from masterflow._model.layout import Layout
from masterflow._model.schedules import Changes, Constant, Schedule, constant_rate
from masterflow._numerics.arrays import Integers
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Extent, Law, Problem, Request
from masterflow._reductions.overlaps.coordinates import Blocks, Coordinates
from masterflow._reductions.overlaps.rows import (
    CONSTANTS,
    NULL,
    OVERLAPS,
    RESIDUAL,
    packed,
    rows_of,
    stacked,
    with_white,
)
from masterflow._reductions.overlaps.start import require_resolved, start_of
from masterflow._reductions.overlaps.symmetry import Symmetry
from masterflow._sources.sources import DelayLine, Filter

_TOLERANCE = 1e-3  # averages over the overlaps are dear, and theory errs by 1 / N anyway


def _factor(gram: Any, is_sampled: bool) -> Any:
    """Cholesky's, where a pivot that is only rounding gives a null column.

    Theory needs that to happen smoothly. A simulation needs equal units to keep equal bits, since
    on a plateau any difference grows.
    """
    rest, columns = gram, []
    for k in range(len(gram)):
        if is_sampled:
            is_left = np.diagonal(rest) > NULL * np.diagonal(gram)[k:]
            pivot = np.where(is_left[0], rest[0, 0], np.inf)
            column = np.where(is_left, rest[:, 0], 0) * (1 / np.sqrt(pivot))
        else:
            null = np.sqrt((NULL * gram[k, k]) ** 2 + 1e-120)
            square = (np.maximum(rest[0, 0], 0) / null) ** 2
            column = rest[:, 0] * (square / (1 + square) / np.sqrt(null * np.sqrt(1 + square)))
        rest = rest[1:, 1:] - np.outer(column[1:], column[1:])
        columns.append(np.concatenate([np.zeros(k), column]))
    return np.stack(columns, axis=1)


def _scale(problem: Problem, steps: Integers | None) -> float:
    """The chain's own gain: near the largest slow one, and a power of two, so that it cancels."""
    last = 0 if steps is None else max(int(steps[-1]) - 1, 0)
    gains = problem.gains(checkpoints(np.array([last]), 24))[:, : len(problem.rates)]
    largest = gains[:, np.logical_not(problem.fast)].max(initial=0.0) or 1.0
    return float(min(2 ** np.round(np.log2(largest)), 0.5))


@attrs.frozen(eq=False)
class Chain:
    """The reduced problem and request, and where each of the user's components lies in them."""

    problem: Problem
    request: Request
    places: Integers  # -1 for those of large parts

    def lifted(self, law: Law) -> Law:
        """From a law of the chain, that of the user's kept components."""
        if law.histogram and self.request.axes:
            law = law.binned(self.request)
        extent = law.extent and Extent(law.extent.low[self.places], law.extent.high[self.places])
        law = attrs.evolve(law, extent=extent, histogram=None)
        return law.narrowed(self.request).noting(components=self.problem.size)


def _with_gains(
    problem: Problem, request: Request, start: dict[str, Traced]
) -> tuple[dict[str, Schedule], dict[str, Any], dict[str, Any]]:
    """The chain's schedules and state; and the gain of each of the user's parts, over the chain's.

    A step is quadratic in the gain, so one that varies joins the start, as a part of the state.
    """
    scale, rng = _scale(problem, request.steps), np.random.default_rng(0)
    schedules: dict[str, Schedule] = dict.fromkeys(start, Constant(scale))
    carriers = [f"<gain {problem.schedules.index(x)}>" for x in problem.schedules]
    for name, schedule in zip(carriers, problem.schedules, strict=True):
        if constant_rate(schedule) is None:
            start[name] = Traced(schedule._gains(np.zeros(1, int))[0])
            last = 2**53 if request.steps is None else max(int(request.steps[-1]) - 1, 0)
            schedules[name] = Changes(schedule, last)
    state: dict[str, Any] = {name: state_input(x, rng) for name, x in start.items()}
    gains = (
        state.get(name, constant_rate(x) or 0.0) / scale
        for name, x in zip(carriers, problem.schedules, strict=True)
    )
    return schedules, state, dict(zip(problem.state, gains, strict=True))


def _step(
    symmetry: Symmetry, state: dict[str, Any], factor: Any, speeds: dict[str, Any], draws: Draws
) -> tuple[Coordinates, Blocks, dict[str, Traced]]:
    """With fresh data: D in each block, and the steps of the small parts; over the chain's gain."""
    problem, rows, bases = symmetry.problem, rows_of(symmetry.large), {CONSTANTS: symmetry.basis}
    coordinates = with_white(symmetry.axis, symmetry.white, bases, symmetry.large, draws)
    for count, (name, own) in enumerate(rows.items(), 1):
        blocks = {block: factor[own, x] for block, x in list(rows.items())[:count]}
        blocks |= {CONSTANTS: state[OVERLAPS][own]} if OVERLAPS in state else {}
        coordinates.give(symmetry.state[name], blocks)
    q = dict(zip(symmetry.state, symmetry.q, strict=True))
    for name in (small := [x for x in q if x not in rows]):
        coordinates.give(symmetry.state[name], state[name].node)
    for node, k in symmetry.drawn.items():
        source = problem.increment_graph.sources[k]
        if isinstance(source, DelayLine | Filter):
            coordinates.give(node, draws.add(source, problem.probes[len(q) + k], node.shape))
        elif node not in symmetry.white:
            coordinates.give(node, draws(source, node.shape).node)
        if node in symmetry.feeds:
            draws.feeds[draws.nodes[-1]] = [*map(coordinates.number, symmetry.feeds[node])]
    moves = [{k: speeds[x] * y for k, y in coordinates.rows(q[x]).items()} for x in rows]
    others = {name: speeds[name] * Traced(coordinates.number(q[name])) for name in small}
    return coordinates, stacked(moves, symmetry.large), others


def chain_of(problem: Problem, request: Request, is_sampled: bool) -> Chain:
    """For a simulation, or for theory."""
    symmetry, start_draws, draws = Symmetry.of(problem, request), Draws(), Draws()
    start, scale = start_of(symmetry, start_draws), _scale(problem, request.steps)
    require_resolved(symmetry)
    schedules, state, speeds = _with_gains(problem, request, start)
    lower, rows = np.tri(sum(symmetry.large.values()), dtype=int), rows_of(symmetry.large)
    lower[np.tril_indices(len(lower))] = np.arange(state[RESIDUAL].size)
    factor = _factor(gram := state[RESIDUAL][np.maximum(lower, lower.T)], is_sampled)

    # Theory needs two data of a minibatch of B: the mean of D D' is that of
    # D_1 D_1' / B + D_1 D_2' (1 - 1 / B), and at a small gain its noise is that of the other terms.
    batch = 1 if is_sampled or any(problem.fast) else problem.batch
    symmetry = symmetry.of_one_datum(request) if batch > 1 else symmetry
    coordinates, step, q = _step(symmetry, state, factor, speeds, draws)
    other = _step(symmetry, state, factor, speeds, draws)[1] if batch > 1 else step
    midway = {k: scale / 2 / batch * x for k, x in step.items() if k != CONSTANTS}
    for block in midway.keys() & rows:
        midway[block] += factor[:, rows[block]]
        midway[block] += scale / 2 * (1 - 1 / batch) * other[block] if batch > 1 else 0
    half = coordinates.summed({block: step[block] @ x.T for block, x in midway.items()})
    # Rounding can make P indefinite, which a long simulation must not let grow.
    mended = (factor @ factor.T - gram) / scale if is_sampled else 0
    q |= packed(symmetry, step.get(CONSTANTS), half + np.transpose(half) + mended)
    nodes = [x.node for x in state.values()]
    graph = draws.graph(nodes, [Traced(q.get(name, 1.0)) for name in state])

    layout = Layout({name: x.shape for name, x in state.items()})
    quantities = Layout(layout.shapes | {name: x.shape for name, x in symmetry.observed.items()})
    places = np.full(request.quantities.size, -1)
    for name in request.quantities.shapes.keys() & quantities.shapes:
        places[request.quantities.slices[name]] = np.r_[quantities.slices[name]]
    walls, is_small = np.outer([-np.inf, np.inf], np.ones(layout.size)), places[: problem.size] >= 0
    walls[:, : is_small.sum()] = problem.low[is_small], problem.high[is_small]
    nothing = Program.of(nodes + draws.nodes, [])
    reduced = attrs.evolve(
        problem,
        layout=layout,
        schedules=tuple(schedules.values()),
        averages=(),
        added=(),
        fields={},
        datum_graph=nothing,
        summand_datum=nothing,
        start_graph=start_draws.graph([], start.values()),
        increment_graph=graph,
        summand_graph=graph,
        batch=batch,
        low=walls[0],
        high=walls[1],
        state=state,
        probes=tuple(x.payload for x in nodes + draws.nodes),
        tolerance=_TOLERANCE,
    )
    observed = {name: coordinates.number(x) for name, x in symmetry.observed.items()}
    return Chain(reduced, _asked(request, quantities, places, nodes, draws, observed), places)


def _asked(
    request: Request,
    quantities: Layout,
    places: Integers,
    state: list[Node],
    draws: Draws,
    observed: dict[str, Node],
) -> Request:
    """An observable that reads the data becomes a field of its own."""
    fields = {k: x for k, x in observed.items() if not set(inputs_of([x])) <= set(state)}
    read = {name: Node("input", shape=x.shape) for name, x in fields.items()}
    datum = draws.graph(state, map(Traced, fields.values())) if fields else None
    return attrs.evolve(
        request,
        quantities=quantities,
        graph=Program.of(state + list(read.values()), (observed | read).values()),
        fields=Program.of(state + draws.nodes, fields.values()) if fields else None,
        lone_datum=datum,
        field_names=tuple(fields),
        columns=places[request.kept][places[request.kept] >= 0],
        axes=_moved(request.axes, places),
        leaves=_moved(request.leaves, places),
    )


def _moved(items: tuple[Any, ...], places: Integers) -> tuple[Any, ...]:
    """Bins or bounds, on the components of the chain."""
    if any(places[x.component] < 0 for x in items):
        raise UnsupportedError(
            "OrderParameters has no single entries of a large part, for bins or bounds.",
            "Name an observable, such as an overlap.",
        )
    return tuple(attrs.evolve(x, component=int(places[x.component])) for x in items)
