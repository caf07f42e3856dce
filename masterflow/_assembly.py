"""From the declared pieces of a model to its `Problem`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.affine import exceeds
from masterflow._expression.dtypes import is_complex
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.symbols import symbols_in
from masterflow._expression.traced import Traced, as_traced, nodes_of
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws
from masterflow._model.increment import state_input, trace_increment
from masterflow._model.labels import Dimensions, require_one_order
from masterflow._model.layout import Layout
from masterflow._model.measures import DataMeasure
from masterflow._model.projection import Periodic, Projection, wrapped
from masterflow._model.rules import UpdateRule
from masterflow._model.schedules import Averaging, Constant, Schedule
from masterflow._model.transforms import first_value
from masterflow._model.trees import halves, whole_of
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem.problem import Average, Problem
from masterflow._sources import RandomGraph, Shuffle, is_dependent
from masterflow._sources.long_run import needs_record


class _Step(NamedTuple):
    """A rule, traced."""

    q: RandomGraph
    inputs: list[Node]
    datum: dict[str, Traced]  # by half
    fields: Program  # of the datum
    copies: int  # Q is the mean of so many copies of the rule without its last minibatch; or 0
    complex_parts: set[str]  # those whose Q is complex


def _copies(q: list[Node], parts: list[Node], minibatches: list[tuple[int, list[Node]]]) -> int:
    """The size of the last minibatch, if Q is affine in its mean and adds no noise; or 0."""
    if not minibatches:
        return 0
    size, means = minibatches[-1]
    is_linear = set(inputs_of(q, set(means))) <= {*means, *parts} and not exceeds(1, q, means)
    return size if is_linear else 0


def _bounds(projection: Projection, part: str, start: Traced, axes: Dimensions) -> Floats:
    """The low and the high ones, each in the shape of the part."""
    if is_complex(start):
        raise ModelError(
            f"{projection!r} needs a real part, but {part!r} is complex, from its start or its Q. "
            "Bound it in the rule, as in w / np.maximum(abs(w), 1); or take Q.real, or declare "
            "two real parts."
        )
    own = projection._aligned(axes)
    bounds = np.empty((2, *start.shape))
    try:
        bounds[0, ...] = own.low
        bounds[1, ...] = own.high
    except ValueError:
        raise ModelError(
            f"{projection!r} does not fit {part!r}, which has shape {start.shape}. Give bounds of "
            "that shape, or numbers."
        ) from None
    return bounds


def trace_problem(
    rule: UpdateRule,
    data: DataMeasure,
    schedules: Mapping[str, Schedule],
    initial: Mapping[str, Array | Distribution],
    projections: Mapping[str, Projection],
    averages: tuple[Average, ...],
    axes: Mapping[str, Dimensions],
    promoted: Collection[str] = (),
) -> Problem:
    """Trace a model, and so check that its pieces fit. The ``promoted`` parts start complex."""
    start_draws = Draws()
    rng = np.random.default_rng(0)
    start = {
        part: x._draw(start_draws) * 1.0 if isinstance(x, Distribution) else as_traced(x)
        for part, x in initial.items()
    }
    start |= {part: x.astype(complex) for part, x in start.items() if part in promoted}
    bounds = {k: _bounds(x, k, start[k], axes.get(k, ())) for k, x in projections.items()}
    phases = tuple(part for part, x in projections.items() if isinstance(x, Periodic))
    start |= {part: wrapped(start[part], *bounds[part]) for part in phases}
    bounds |= {x.name: bounds[x.part] for x in averages if x.part in phases}
    phases += tuple(x.name for x in averages if x.part in phases)
    added = rule._added(initial)
    for name, (part, memory) in added.items():
        value = first_value(memory, name, start[part])
        start[name] = value.astype(complex) if name in promoted else value
    declared = list(start)
    start |= {average.name: start[average.part] for average in averages}
    state = {part: state_input(value, rng) for part, value in start.items()}
    labelled = [(f"the part {part!r}", x) for part, x in axes.items()]
    labelled += [
        (f"the start of {k!r}", x._axes) for k, x in initial.items() if isinstance(x, Distribution)
    ]
    checks: dict[object, Callable[[], str]] = {}
    symbols = start_draws.symbols | symbols_in([getattr(x, "rate", 0) for x in schedules.values()])

    def trace(rule: UpdateRule) -> _Step:
        draws = Draws()
        minibatches: list[tuple[int, list[Node]]] = []
        q, datum, _ = trace_increment(
            rule, {k: state[k] for k in declared}, data, draws, minibatches
        )
        copies = _copies(nodes_of(q.values()), parts, minibatches)
        complex_parts = {part for part, x in q.items() if is_complex(x)}
        q |= of_averages
        symbols.update(draws.symbols)
        labelled.extend(draws.axes)
        checks.update(draws.checks)
        inputs = parts + draws.nodes
        fields = Program.of(inputs, nodes_of(datum.values()))
        graph = draws.graph(parts, q.values())
        return _Step(graph, inputs, halves(datum), fields, copies, complex_parts)

    def lone_datum(names: Iterable[str]) -> RandomGraph:
        draws = Draws({part: state[part] for part in declared})
        datum = halves(data._draw(draws))
        return draws.graph(parts, [datum[name] for name in names])

    def marked() -> RandomGraph:
        draws = Draws()
        own = {part: state[part] for part in declared}
        q, datum, _ = trace_increment(rule, own, data, draws, is_marked=True)
        return draws.graph(parts, [*q.values(), *of_averages.values(), *datum.values()])

    parts = nodes_of(state.values())
    of_averages = {x.name: state[x.part] - state[x.name] for x in averages}
    for name in of_averages.keys() & phases:  # it moves the short way round
        half_turn = np.ptp(bounds[name], axis=0) / 2
        of_averages[name] = wrapped(of_averages[name], -half_turn, half_turn)
    whole = trace(rule)
    if widened := {part for part in whole.complex_parts if not is_complex(state[part])}:
        pieces = rule, data, schedules, initial, projections, averages, axes
        return trace_problem(*pieces, {*promoted, *widened})
    require_one_order(labelled)
    real_state = halves(state)
    layout = Layout({part: x.shape for part, x in real_state.items()}, axes, tuple(labelled))
    summand = whole
    batch = 1
    if not any(is_dependent(x) and not isinstance(x, Shuffle) for x in whole.q.needed.values()):
        single = rule
        while summand.copies:
            batch *= summand.copies
            single = single._unbatched()
            summand = trace(single)
    if batch == 1 or needs_record(summand.q):  # a minibatch of reshuffled rows is left in each copy
        summand = whole
        batch = 1
    gains = {**schedules, **dict.fromkeys(added, Constant(1))}
    gains |= {x.name: Averaging(x.start, x.decay) for x in averages}
    walls = np.repeat([[-np.inf], [np.inf]], layout.size, axis=1)
    for part, own in bounds.items():
        walls[:, layout.slices[part]] = own.reshape(2, -1)
    return Problem(
        layout=layout,
        schedules=tuple(gains[whole_of(part)] for part in real_state),
        averages=tuple(
            attrs.evolve(x, part=k) for x in averages for k in real_state if whole_of(k) == x.part
        ),
        added=tuple(part for part in real_state if whole_of(part) in added),
        fields={name: x.dtype for name, x in whole.datum.items()},
        datum_graph=whole.fields,
        lone_datum=lone_datum,
        start_graph=start_draws.graph([], start.values()),
        increment_graph=whole.q,
        summand_graph=summand.q,
        summand_datum=summand.fields,
        batch=batch,
        marked=marked,
        low=walls[0],
        high=walls[1],
        phases=phases,
        state=real_state,
        symbols=symbols,
        checks=tuple(checks.values()),
        probes=tuple(x.payload for x in whole.inputs),
    )
