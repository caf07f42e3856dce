"""From the declared pieces of a model to its `Problem`."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.affine import exceeds
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.symbols import symbols_in
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws
from masterflow._model.increment import state_input, trace_increment
from masterflow._model.labels import Dimensions, require_one_order
from masterflow._model.layout import Layout
from masterflow._model.measures import DataMeasure
from masterflow._model.projection import Box
from masterflow._model.rules import UpdateRule
from masterflow._model.schedules import Averaging, Constant, Schedule
from masterflow._model.transforms import first_value
from masterflow._numerics.arrays import Floats
from masterflow._problem.problem import Average, Problem
from masterflow._sources import RandomGraph, Shuffle, is_dependent
from masterflow._sources.long_run import needs_record


class _Step(NamedTuple):
    """A rule, traced."""

    q: RandomGraph
    inputs: list[Node]
    datum: dict[str, Traced]
    fields: Program  # of the datum
    copies: int  # Q is the mean of so many copies of the rule without its last minibatch; or 0


def _copies(q: list[Node], parts: list[Node], minibatches: list[tuple[int, list[Node]]]) -> int:
    """The size of the last minibatch, if Q is affine in its mean and adds no noise; or 0."""
    if not minibatches:
        return 0
    size, means = minibatches[-1]
    is_linear = set(inputs_of(q, set(means))) <= {*means, *parts} and not exceeds(1, q, means)
    return size if is_linear else 0


def _walls(layout: Layout, boxes: Mapping[str, Box]) -> tuple[Floats, Floats]:
    low = np.full(layout.size, -np.inf)
    high = np.full(layout.size, np.inf)
    for part, box in boxes.items():
        own = box._aligned(layout.axes.get(part, ()))
        try:
            layout.split(low)[part][...] = own.low
            layout.split(high)[part][...] = own.high
        except ValueError:
            raise ModelError(
                f"{box!r} does not fit {part!r}, which has shape {layout.shapes[part]}. Give "
                "bounds of that shape, or numbers."
            ) from None
    return low, high


def trace_problem(
    rule: UpdateRule,
    data: DataMeasure,
    schedules: Mapping[str, Schedule],
    initial: Mapping[str, Floats | Distribution],
    boxes: Mapping[str, Box],
    averages: tuple[Average, ...],
    axes: Mapping[str, Dimensions],
) -> Problem:
    """Trace a model, and so check that its pieces fit."""
    start_draws = Draws()
    rng = np.random.default_rng(0)
    start = {
        part: x._draw(start_draws) * 1.0 if isinstance(x, Distribution) else Traced(x)
        for part, x in initial.items()
    }
    added = rule._added(initial)
    start |= {name: first_value(x, name, start[part]) for name, (part, x) in added.items()}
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
        copies = _copies([x.node for x in q.values()], parts, minibatches)
        q |= of_averages
        symbols.update(draws.symbols)
        labelled.extend(draws.axes)
        checks.update(draws.checks)
        inputs = parts + draws.nodes
        fields = Program.of(inputs, [x.node for x in datum.values()])
        return _Step(draws.graph(parts, q.values()), inputs, datum, fields, copies)

    def lone_datum(names: Iterable[str]) -> RandomGraph:
        draws = Draws({part: state[part] for part in declared})
        datum = data._draw(draws)
        return draws.graph(parts, [datum[name] for name in names])

    def marked() -> RandomGraph:
        draws = Draws()
        own = {part: state[part] for part in declared}
        q, datum, _ = trace_increment(rule, own, data, draws, is_marked=True)
        return draws.graph(parts, [*q.values(), *of_averages.values(), *datum.values()])

    parts = [x.node for x in state.values()]
    of_averages = {x.name: state[x.part] - state[x.name] for x in averages}
    whole = trace(rule)
    require_one_order(labelled)
    layout = Layout({part: value.shape for part, value in state.items()}, axes, tuple(labelled))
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
    all_schedules = [*schedules.values(), *[Constant(1)] * len(added)]
    all_schedules += [Averaging(average.start, average.decay) for average in averages]
    low, high = _walls(layout, boxes)
    return Problem(
        layout=layout,
        schedules=tuple(all_schedules),
        averages=averages,
        added=tuple(added),
        fields={name: x.dtype for name, x in whole.datum.items()},
        datum_graph=whole.fields,
        lone_datum=lone_datum,
        start_graph=start_draws.graph([], start.values()),
        increment_graph=whole.q,
        summand_graph=summand.q,
        summand_datum=summand.fields,
        batch=batch,
        marked=marked,
        low=low,
        high=high,
        state=state,
        symbols=symbols,
        checks=tuple(checks.values()),
        probes=tuple(x.payload for x in whole.inputs),
    )
