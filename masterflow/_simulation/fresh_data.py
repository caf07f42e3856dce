"""An observable f(s, x) of independent data, averaged over K fresh data for each member.

The datum that a step is about to use is independent of the state, so any other serves as well. A
member gives the mean m and the mean squared deviation v of its K values. Then

    E f = E m,    Var f = Var m + E v,

and the noise of the data in the mean has fallen by the root of K.
"""

import itertools
from collections.abc import Callable

import attrs
import numpy as np

from masterflow._backend.streams import padded, seed_streams
from masterflow._cost import NUMPY_ENTRY, in_numpy
from masterflow._expression.arrays import reshape
from masterflow._expression.graph import Node, Program
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._simulation.simulator import sample_cost
from masterflow._sources import RandomGraph, is_dependent
from masterflow._sources.sampler import Memory, Sampler
from masterflow._sources.stream import Stream

_MOST_DATA = 10_000  # their noise is then 1% of that of one datum
_FEWER_IN_A_TRIAL = 8  # times; found by trial
_OVERHEAD = in_numpy(64, 0) / 256  # seconds a member: about 64 calls serve a block of 256
_FIRST_STREAM = 2**62  # far from those of the steps, which begin at 0 and so stay as they are


@attrs.frozen(eq=False)
class FreshData:
    """For the ``columns`` among the kept components, with K = ``count``."""

    columns: Integers
    count: int
    cost: float  # the seconds for one member at one recorded step
    is_all: bool  # whether no other observable reads the data
    _welford: Stream

    def for_members(self, seed: int, members: slice) -> Callable[[Floats], Floats]:
        """A function that gives them new data at each call.

        It takes states as (component, member), and gives m and v as (statistic, column, member).
        """
        count = members.stop - members.start
        streams = seed_streams(seed, _FIRST_STREAM + members.start, padded(count))
        drawn = itertools.count(0, self.count)
        width = 2 * len(self.columns)

        def moments(states: Floats) -> Floats:
            carried = np.hstack([states.T, np.zeros((count, 1 + width))])
            first = next(drawn)
            self._welford.run(carried, streams, range(first, first + self.count))
            means, squares = np.split(carried.T[-width:], 2)
            return np.array([means, squares / self.count])

        return moments


def fresh_data(problem: Problem, request: Request) -> FreshData | None:
    """With as many data as cost what the steps do. That is within twice the best number."""
    datum = request.lone_datum
    if not (request.fields and datum) or request.wants_extent:
        return None
    inputs = datum.program.new_inputs()
    observed = request.graph.inline(inputs[: datum.given] + datum.program.inline(inputs))
    chosen = {}  # the observables that read data, but none with a memory
    for number, node in enumerate(observed, len(problem.state)):
        sources = [datum.sources[k] for k in datum.read_by(Program.of(inputs, [node]))]
        if sources and not any(map(is_dependent, sources)):
            chosen[number] = node
    graph = attrs.evolve(datum, program=Program.of(inputs, chosen.values()))
    stepping = request.last_step * sample_cost(problem.increment_graph) / request.rows
    if request.is_trial:  # all trials see the same data, whose noise then hardly moves the best
        stepping /= _FEWER_IN_A_TRIAL
    copying = _OVERHEAD + 4 * NUMPY_ENTRY * problem.size
    count = int(min((stepping - copying) / sample_cost(graph), _MOST_DATA))
    if not chosen or count < 2:
        return None
    return FreshData(
        columns=np.flatnonzero(np.isin(request.quantities.owners[request.kept], [*chosen])),
        count=count,
        cost=copying + count * sample_cost(graph),
        is_all=len(chosen) == sum(request.reads_data),
        welford=_welford(graph),
    )


def _welford(graph: RandomGraph) -> Stream:
    """Welford's (1962) recursion. It carries the state, the count, the means and the squares."""
    sampler = Sampler()
    inputs = graph.program.new_inputs()
    for k in graph.read_by(graph.program):
        source, shape = graph.drawn[k]
        inputs[graph.given + k] = reshape(Traced(sampler(source, shape)).node, shape)
    count = Node("input")
    updates = {x: x for x in inputs[: graph.given]} | {count: count + 1}
    squares = {}
    for value in graph.program.inline(inputs):
        mean = Node("input", shape=value.shape)
        square = Node("input", shape=value.shape)
        updates[mean] = mean + (value - mean) / (count + 1)
        squares[square] = square + (value - mean) * (value - updates[mean])
    updates |= squares
    sampler.memory += [Memory(old, new, lambda _: 0.0, False) for old, new in updates.items()]
    return Stream(sampler, [], [*updates.values()])
