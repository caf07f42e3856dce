"""Dependent data in a form that theory can average over.

Signals have no formula for their law, so one long seeded record stands in for them and for what
feeds them. Noise that is only added, or that blurs a jump, is still integrated. A chain that the
state steers is averaged exactly, over its stationary law at that state.
"""

import math
from typing import Any

import attrs
import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import Window, constant, rows, view
from masterflow._expression.batching import batched
from masterflow._expression.graph import Node, Program
from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through, is_affine_in
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import read_only
from masterflow._sources import (
    Chain,
    Continuous,
    Controlled,
    Cycle,
    DelayLine,
    Dependent,
    Filter,
    Finite,
    Flat,
    Gaussian,
    RandomGraph,
    Record,
    Shuffle,
    Signal,
    StepCount,
    is_dependent,
)
from masterflow._sources.conditioned import conditioned
from masterflow._sources.markov import law_of
from masterflow._sources.record_error import STRETCHES, record_error
from masterflow._sources.stream import stretches_of

MAX_STEERED = 64  # states; each average solves for their law, once for each transition
_SEED = 1957  # any will do; the record is the same in every call
_STANDARD_ERRORS = 2.5  # with one independent datum in each memory time
_FEWEST_ROWS = 2**12  # for an error of a few percent
_MOST_ROWS = 2**20
_MOST_NUMBERS = 2**23  # in a record: 64 MB
_ADDITIONS = 2**23  # in one average over a record
_ONCE = 8  # times as much for an affine rule, which is averaged only once


def _record(data: RandomGraph, size: int, measured: list[float]) -> Record:
    """Its error is what the memory of its signals implies, or any larger one that was measured."""
    memory = sum(
        source.memory(0.1) * math.prod(source.shape) / data.feeds[k].sizes[1]
        for k, source in enumerate(data.sources)
        if isinstance(source, DelayLine | Filter)
    )
    memory = max(math.ceil(memory), 1)
    periods = [x.size / math.prod(n) for x, n in data.drawn if isinstance(x, Cycle | Shuffle)]
    error = max([_STANDARD_ERRORS * math.sqrt(memory / size), *measured])
    return Record(size, remembered=memory, period=max(periods, default=math.inf), error=error)


def needs_record(graph: RandomGraph) -> bool:
    """Whether it reads a signal that is fed, or a minibatch of dependent data."""
    return any(
        isinstance(source, DelayLine | Filter)
        or (isinstance(source, Chain | Cycle | Shuffle) and math.prod(graph.drawn[k][1]) > 1)
        for k, source in graph.needed.items()
    )


def why_unaveraged(graph: RandomGraph) -> str:
    """What keeps the data from having a law that theory can find, if anything does."""
    dependent = {k: x for k, x in graph.needed.items() if is_dependent(x)}
    sizes = [x.size for x in dependent.values() if isinstance(x, Cycle) and x.start is not None]
    if math.lcm(*sizes) < math.prod(sizes):
        return "Trajectories with set starts keep in step. Join them into one table."
    for k, source in dependent.items():
        if isinstance(source, StepCount):
            return (
                "Q depends on the step, through a Clock, adam or `step`, so it has no one average."
            )
        if isinstance(source, Chain) and len(source.classes) > 1 and needs_record(graph):
            return "The chain can end up in several closed classes, so its signals have no one law."
        if isinstance(source, Controlled) and (len(dependent) > 1 or graph.drawn[k][1]):
            return (
                "Theory takes a ControlledChain one datum at a time, with no minibatch, filter, "
                "delay line or other dependent data."
            )
        if isinstance(source, Controlled) and len(source.initial) > MAX_STEERED:
            return f"Theory takes a ControlledChain of at most {MAX_STEERED} states."
    return ""


def _data_alone(
    graph: RandomGraph, chosen: list[int], columns: list[int], watched: list[int]
) -> RandomGraph:
    """From the chosen sources to the values of some of them, and one value of each watched one."""
    inputs = graph.program.new_inputs()
    drawn = [inputs[graph.given + k] for k in chosen]
    feeds = {
        place: Program.of(drawn, graph.feeds[k].inline(inputs))
        for place, k in enumerate(chosen)
        if k in graph.feeds
    }
    own = (graph.sources[k] for k in chosen)
    sources = tuple(x.in_the_long_run() if isinstance(x, Dependent) else x for x in own)
    outputs = [inputs[graph.given + k] for k in columns]
    outputs += [Traced(inputs[graph.given + k]).reshape(-1)[0].node for k in watched]
    return RandomGraph(Program.of(drawn, outputs), sources, feeds)


def _affordable_rows(graph: RandomGraph, width: int) -> int:
    program = graph.program
    if program.calls:
        return _FEWEST_ROWS
    work = _ADDITIONS * (_ONCE if is_affine_in(program, set(range(graph.given))) else 1)
    most = min(work / (work_of(program) + width), _MOST_NUMBERS / width)
    return 1 << int(math.log2(np.clip(most, _FEWEST_ROWS, _MOST_ROWS)))


def _period(data: RandomGraph) -> int:
    """The steps that hold all that can happen, if a Trajectory is all that is random; or 0."""
    match [(x, math.prod(shape)) for x, shape in data.drawn if not isinstance(x, Signal)]:
        case [(Cycle(size=size, start=start), n)] if start is not None or math.gcd(size, n) == 1:
            return size // math.gcd(size, n)
    return 0


def _integrated(graph: RandomGraph) -> tuple[list[int], bool]:
    """The continuous sources that need no record; and whether they blur a jump."""
    needed = graph.needed
    fed = set().union(*(graph.read_by(graph.feeds[k]) for k in needed if k in graph.feeds))
    unfed = [k for k, x in needed.items() if isinstance(x, Continuous) and k not in fed]
    tested = inputs_through(graph.program, Form.JUMP)
    blurring = [k for k in unfed if graph.given + k in tested]
    if blurring and not tested.isdisjoint(range(graph.given)):
        return blurring, True
    added: list[int] = []
    for k in unfed:  # one node gives their mean, so long as the outputs stay affine in them all
        inputs = {graph.given + j for j in (*added, k)}
        if isinstance(needed[k], Gaussian | Flat) and is_affine_in(graph.program, inputs):
            added.append(k)
    return added, False


def recorded(graph: RandomGraph) -> RandomGraph:
    """The same function of stationary data, with at most one source in place of all signals."""
    if reason := why_unaveraged(graph):
        raise UnsupportedError(reason)
    if not needs_record(graph):
        return graph
    needed = graph.needed
    free, is_split = _integrated(graph)
    chosen = [k for k in needed if k not in free]
    columns = sorted(graph.read_by(graph.program).intersection(chosen))
    watched = [k for k in chosen if not isinstance(needed[k], Signal)]
    data = _data_alone(graph, chosen, columns, watched)
    width = data.program.sizes[1] - len(watched)
    size = _period(data)
    if size and size * width <= _MOST_NUMBERS:
        tables = stretches_of(data, 1, size, _SEED)
        record = Cycle(size)
    else:
        size = _FEWEST_ROWS if is_split else _affordable_rows(graph, width)
        tables = stretches_of(data, STRETCHES, size // STRETCHES, _SEED)
        draws = zip(watched, tables[len(columns) :], strict=True)
        measured = [record_error(graph, k, drawn) for k, drawn in draws]
        record = attrs.evolve(_record(data, size, measured), gives_mean=not conditioned(graph))
    inputs = graph.program.new_inputs()
    row = Node("input")
    values = list(inputs)
    for k, table in zip(columns, tables, strict=False):
        values[graph.given + k] = rows(read_only(table.reshape(size, *table.shape[2:])), row)
    kept = [*inputs[: graph.given], *(inputs[graph.given + k] for k in free), row]
    program = Program.of(kept, graph.program.inline(values))
    return RandomGraph(program, (*(needed[k] for k in free), record))


def weighted(graph: RandomGraph) -> RandomGraph:
    """With all transitions of a controlled chain alike, and their true chances in the outputs.

    Only the mean of the outputs stays right, with its derivatives.
    """
    for k, chain in graph.needed.items():
        if isinstance(chain, Controlled):
            assert chain.row
            inputs = graph.program.new_inputs()
            states = len(chain.initial)
            current = Node("input")
            row = chain.row.inline([current, *graph.feeds[k].inline(inputs)])
            matrix: Any = Traced(*batched(row, {current: constant(np.arange(states))}, states))
            matrix = matrix / matrix.sum(axis=1, keepdims=True)
            chances = (chain.size * law_of(matrix)[:, None] * matrix).reshape(-1).node
            weight = view(chances, (), Window(0, (), ((chain.size, 1),)), inputs[graph.given + k])
            outputs = [x * weight for x in graph.program.inline(inputs)]
            sources = tuple(Finite(x.size) if x is chain else x for x in graph.sources)
            return RandomGraph(Program.of(inputs, outputs), sources)
    return graph
