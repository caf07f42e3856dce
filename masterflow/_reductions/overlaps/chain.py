"""The chain of overlaps, as a `Problem` of its own (Saad and Solla 1995, but at finite N).

Its state is R and P, as `state` defines them. Factor P = T T'. In an orthonormal basis that begins
with E and goes on through the residual, the vectors W of the model have the coordinates (R, T, 0).
The data are white in that basis too. So the rule's own graph gives the coordinates (D_R, D_T,
D_rest) of its step, and then, exactly and at every N,

    R(n + 1) = R + D_R,        P(n + 1) = (T + D_T) (T + D_T)' + D_rest D_rest'.

A `Problem` has the form s + a Q. With one gain a for all parts, and D = a S, the chain's Q is

    Q_R = S_R,        Q_P = H + H',        H = S_T (T + a S_T / 2)' + a S_rest S_rest' / 2.

The last term is the one that the plain mean ODE lacks: S_rest S_rest' is of order N.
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
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Extent, Law, Problem, Request
from masterflow._reductions import Reduction
from masterflow._reductions.overlaps.clock import without_clocks
from masterflow._reductions.overlaps.coordinates import Blocks, Coordinates, rows_of
from masterflow._reductions.overlaps.state import (
    CONSTANTS,
    OVERLAPS,
    Parts,
    cholesky,
    gram_of,
    packed,
    require_resolved,
    start_of,
)
from masterflow._reductions.overlaps.symmetry import Symmetry, constant_basis, white_sources
from masterflow._reductions.overlaps.white import draw_white
from masterflow._sources import DelayLine, Filter, StepCount

_TOLERANCE = 1e-3  # averages over the overlaps are dear, and theory errs by 1 / N anyway
_LARGEST_GAIN = 0.5  # the next power of two is 1, which would mark the chain's parts as fast
_SAMPLED_GAINS = 24  # steps at which a schedule is read for its size; a rough one will do
_FOREVER = 2**53  # steps; the last that a float can count


@attrs.frozen(eq=False)
class OverlapChain(Reduction):
    """Its quantities are the user's, with R and P in place of the large parts."""

    places: Integers  # where each of the user's components lies in them; -1 in a large part

    def lifted(self, law: Law) -> Law:
        """The user's kept components are among the chain's, so they are just picked out."""
        if law.histogram and self.request.axes:
            law = law.binned(self.request)
        extent = law.extent and Extent(law.extent.low[self.places], law.extent.high[self.places])
        law = attrs.evolve(law, extent=extent, histogram=None)
        return law.narrowed(self.request).noting(components=self.problem.size)


def chain_of(problem: Problem, request: Request, is_sampled: bool) -> Reduction:
    """The chain of overlaps, for a simulation or else for theory. It raises `UnsupportedError`."""
    symmetry = Symmetry.of(problem, request)
    basis = constant_basis(symmetry)
    require_resolved(symmetry, basis)
    start_draws = Draws()
    start = start_of(symmetry, basis, start_draws)

    gain = _common_gain(problem, request)
    carried = _carried_gains(problem, request)
    start |= {name: Traced(x.values(np.zeros(1, int))[0]) for name, x in carried.items()}
    rng = np.random.default_rng(0)
    state = {name: state_input(x, rng) for name, x in start.items()}
    speeds = _speeds(problem, state, gain)

    # Theory takes a minibatch one datum at a time, unless fast parts feel its noise in full.
    batch = 1 if is_sampled or any(problem.fast) else problem.batch
    if batch > 1:
        symmetry = _of_one_datum(problem, request)
    draws = Draws()
    q, observed = _step(symmetry, basis, state, speeds, gain, batch, is_sampled, draws)
    if not is_sampled:
        clocks = [
            x
            for x, own in zip(draws.nodes, draws.sources, strict=True)
            if isinstance(own, StepCount)
        ]
        outputs = [*(Traced(x).node for x in q.values()), *observed.values()]
        outputs, parts = without_clocks(outputs, clocks, request.last_step)
        observed = dict(zip(observed, outputs[len(q) :], strict=True))
        q = dict(zip(q, outputs, strict=False))
        for name, (part, schedule) in parts.items():
            state[name] = part
            carried[name] = schedule
            start[name] = Traced(schedule.held(0))

    nodes = [x.node for x in state.values()]
    graph = draws.graph(nodes, [Traced(q.get(name, 1.0)) for name in state])  # 1 for a gain
    layout = Layout({name: x.shape for name, x in state.items()})
    quantities = Layout(layout.shapes | {name: x.shape for name, x in observed.items()})
    places = np.full(request.quantities.size, -1)
    for name in request.quantities.shapes.keys() & quantities.shapes:
        places[request.quantities.slices[name]] = np.r_[quantities.slices[name]]
    is_small = places[: problem.size] >= 0
    unwalled = (0, layout.size - is_small.sum())  # the small parts come first
    no_fields = Program.of(nodes + draws.nodes, [])
    reduced = attrs.evolve(
        problem,
        layout=layout,
        schedules=tuple(carried.get(name, Constant(gain)) for name in state),
        averages=(),
        added=(),
        fields={},
        datum_graph=no_fields,
        summand_datum=no_fields,
        start_graph=start_draws.graph([], start.values()),
        increment_graph=graph,
        summand_graph=graph,
        batch=batch,
        low=np.pad(problem.low[is_small], unwalled, constant_values=-np.inf),
        high=np.pad(problem.high[is_small], unwalled, constant_values=np.inf),
        state=state,
        probes=tuple(x.payload for x in nodes + draws.nodes),
        tolerance=_TOLERANCE,
    )
    asked = _request_on_chain(request, quantities, places, nodes, observed, draws)
    return OverlapChain(reduced, asked, places)


# The step.


def _step(
    symmetry: Symmetry,
    basis: Floats,
    state: Parts,
    speeds: Parts,
    gain: float,
    batch: int,
    is_sampled: bool,
    draws: Draws,
) -> tuple[Parts, dict[str, Node]]:
    """The chain's Q for each part, and the observables.

    With a ``batch`` of B, this is the term of one datum in the mean over a minibatch. For that
    mean, E S S' = E S_1 S_1' / B + E S_1 S_2' (1 - 1 / B), so two data are enough. The second term
    vanishes in the rest, where two white vectors are uncorrelated. At a small gain the noise of
    S S' does not count beside that of S_T T'.
    """
    gram = gram_of(state, symmetry.vectors)
    factor = cholesky(gram, is_sampled)
    coordinates = _with_fresh_data(symmetry, basis, state, factor, draws)
    step = _step_of_vectors(symmetry, coordinates, speeds)
    overlaps = step.pop(CONSTANTS, 0.0)
    if batch > 1:
        second_datum = _with_fresh_data(symmetry, basis, state, factor, draws)
        second = _step_of_vectors(symmetry, second_datum, speeds)

    columns = rows_of(symmetry.large)
    products = {}
    for block, own in step.items():
        midpoint = gain / 2 / batch * own
        if block in columns:
            midpoint += factor[:, columns[block]]
            if batch > 1:
                midpoint += gain / 2 * (1 - 1 / batch) * second[block]
        products[block] = own @ midpoint.T
    half = coordinates.summed(products)
    residual = half + np.transpose(half)
    if is_sampled:  # rounding can make P indefinite; to step from T T' keeps that from growing
        residual = residual + (factor @ factor.T - gram) / gain

    q = {
        name: speeds[name] * Traced(coordinates.number(symmetry.q[name])) for name in symmetry.small
    }
    observed = {name: coordinates.number(x) for name, x in symmetry.observed.items()}
    return q | packed(overlaps, residual, symmetry.vectors, len(basis)), observed


def _with_fresh_data(
    symmetry: Symmetry, basis: Floats, state: Parts, factor: Any, draws: Draws
) -> Coordinates:
    """The coordinates (R, T, 0) of the state, and those of newly drawn data.

    The columns of T fall into one block for each large part. Since T is triangular, a part is 0 in
    the blocks of later ones: the weights do not see the directions that only their velocity has.
    """
    coordinates = Coordinates(symmetry.axis, {CONSTANTS: basis})
    white = white_sources(symmetry.axis, symmetry.sources)
    draw_white(coordinates, white, {CONSTANTS: len(basis)} | symmetry.large, draws)

    rows = rows_of(symmetry.large)
    for name, own in rows.items():
        blocks = {block: factor[own, x] for block, x in rows.items() if x.start <= own.start}
        if len(basis):
            blocks[CONSTANTS] = state[OVERLAPS][own]
        coordinates.give_rows(symmetry.state[name], blocks)
    for name in symmetry.small:
        coordinates.give_number(symmetry.state[name], state[name].node)

    for node, source in symmetry.sources.items():
        if node in white:
            continue
        if isinstance(source, DelayLine | Filter):
            samples = symmetry.problem.probes[symmetry.inputs.index(node)]
            drawn = draws.add(source, samples, node.shape)
        else:
            drawn = draws(source, node.shape).node
        coordinates.give_number(node, drawn)
        if node in symmetry.feeds:
            draws.feeds[drawn] = [coordinates.number(x) for x in symmetry.feeds[node]]
    return coordinates


def _step_of_vectors(symmetry: Symmetry, coordinates: Coordinates, speeds: Parts) -> Blocks:
    """S, as (vector, coordinate) in each block."""
    q = coordinates.rows([symmetry.q[name] for name in symmetry.large])
    by_row = np.concatenate([np.broadcast_to(speeds[k], (n, 1)) for k, n in symmetry.large.items()])
    return {block: by_row * x for block, x in q.items()}


def _of_one_datum(problem: Problem, request: Request) -> Symmetry:
    """For a rule that is the mean over a minibatch."""
    single = attrs.evolve(
        problem, increment_graph=problem.summand_graph, datum_graph=problem.summand_datum
    )
    fields = request.fields and single.fields_program(request.field_names)
    return Symmetry.of(single, attrs.evolve(request, fields=fields))


# The gains. A step of P is quadratic in them, so they have to enter the chain's Q.


def _common_gain(problem: Problem, request: Request) -> float:
    """The a of the chain: near the largest slow gain, and a power of two, so that it cancels."""
    last = max(request.last_step - 1, 0)
    gains = problem.gains(checkpoints(np.array([last]), _SAMPLED_GAINS))[:, : len(problem.rates)]
    largest = gains[:, np.logical_not(problem.fast)].max(initial=0.0) or 1.0
    return float(min(2 ** np.round(np.log2(largest)), _LARGEST_GAIN))


def _carrier(problem: Problem, schedule: Schedule) -> str:
    """The name of the part of the chain that holds a varying gain. Equal schedules share one."""
    return f"<gain {problem.schedules.index(schedule)}>"


def _carried_gains(problem: Problem, request: Request) -> dict[str, Changes]:
    """The schedules of those parts."""
    last = _FOREVER if request.steps is None else max(request.last_step - 1, 0)
    varying = [x for x in problem.schedules if constant_rate(x) is None]
    return {_carrier(problem, x): Changes(x, last) for x in varying}


def _speeds(problem: Problem, state: Parts, gain: float) -> Parts:
    """The gain of each of the user's parts, over that of the chain."""
    return {
        name: state.get(_carrier(problem, schedule), constant_rate(schedule) or 0.0) / gain
        for name, schedule in zip(problem.state, problem.schedules, strict=True)
    }


# The request.


def _request_on_chain(
    request: Request,
    quantities: Layout,
    places: Integers,
    state: list[Node],
    observed: dict[str, Node],
    draws: Draws,
) -> Request:
    """The same question about the chain. An observable that reads the data becomes a field."""
    axes = _moved(request.axes, places)
    leaves = _moved(request.leaves, places)
    columns = places[request.kept]
    if (columns < 0).any():
        raise UnsupportedError("OrderParameters cannot keep a large part. Leave it out of `keep`.")
    fields = {name: x for name, x in observed.items() if not set(inputs_of([x])) <= set(state)}
    read = {name: Node("input", shape=x.shape) for name, x in fields.items()}
    return attrs.evolve(
        request,
        quantities=quantities,
        graph=Program.of([*state, *read.values()], (observed | read).values()),
        fields=Program.of(state + draws.nodes, fields.values()) if fields else None,
        lone_datum=draws.graph(state, map(Traced, fields.values())) if fields else None,
        field_names=tuple(fields),
        columns=columns,
        axes=axes,
        leaves=leaves,
    )


def _moved(items: tuple[Any, ...], places: Integers) -> tuple[Any, ...]:
    """Bins or bounds, on the components of the chain."""
    if any(places[x.component] < 0 for x in items):
        raise UnsupportedError(
            "OrderParameters has no single entries of a large part, for bins or bounds.",
            "Name an observable, such as an overlap.",
        )
    return tuple(attrs.evolve(x, component=int(places[x.component])) for x in items)
