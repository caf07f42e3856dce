"""An observable f(s, x) of independent data, averaged over K fresh data for each member.

The datum that a step is about to use is independent of the state, so any other serves as well. A
member gives the mean m and the mean squared deviation v of its K values. Then ``E f = E m`` and
``Var f = Var m + E v``, and the noise of the data in the mean has fallen by the root of K.
"""

from __future__ import annotations

import attrs
import numpy as np

from masterflow._backend.streams import padded, seed_streams
from masterflow._cost import in_numpy
from masterflow._expression.arrays import reshape
from masterflow._expression.graph import Node, Program
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._problem import Problem, Request
from masterflow._simulation.simulator import sample_cost
from masterflow._sources.sampler import Memory, Sampler
from masterflow._sources.sources import RandomGraph, is_dependent
from masterflow._sources.stream import Stream

_MOST_DATA = 10_000  # their noise is then 1% of that of one datum
_CALLS, _BLOCK = 60, 256  # into NumPy at each recorded step, for a block of about so many members
_OWN_STREAMS = 2**62  # the number of the first; those of the steps begin at 0


def _independent_observables(request: Request) -> tuple[RandomGraph, list[int]]:
    """The observables that read data, but none with a memory; and their numbers."""
    assert request.lone_datum
    datum = request.lone_datum
    inputs = datum.program.nodes()[0]
    observed = request.graph.inline(inputs[: datum.given] + datum.program.inline(inputs))
    numbers = []
    for k, node in enumerate(observed):
        sources = [datum.sources[j] for j in datum.read_by(Program.of(inputs, [node]))]
        if sources and not any(map(is_dependent, sources)):
            numbers.append(k)
    return attrs.evolve(datum, program=Program.of(inputs, [observed[k] for k in numbers])), numbers


def _running_moments(graph: RandomGraph) -> Stream:
    """Welford's recursion. It carries the state, the count, the means and the summed squares."""
    sampler, inputs = Sampler(), graph.program.nodes()[0]
    for k in graph.read_by(graph.program):
        source, shape = graph.drawn[k]
        inputs[graph.given + k] = reshape(Traced(sampler(source, shape)).node, shape)
    count = Node("input")
    means, squares = [], []
    for value in graph.program.inline(inputs):
        mean, square = Node("input", shape=value.shape), Node("input", shape=value.shape)
        new_mean = mean + (value - mean) / (count + 1)
        means.append((mean, new_mean))
        squares.append((square, square + (value - mean) * (value - new_mean)))
    carried = [*((x, x) for x in inputs[: graph.given]), (count, count + 1), *means, *squares]
    sampler.memory += [Memory(now, new, lambda _: 0.0, False) for now, new in carried]
    return Stream(sampler, [], [new for _, new in carried])


@attrs.frozen(eq=False)
class FreshData:
    """For the ``columns`` among the kept components, with ``count`` data a member and row."""

    columns: Integers
    count: int
    cost: float  # for one member and row
    is_all: bool  # whether no other observable reads the data
    _stream: Stream

    @classmethod
    def of(cls, problem: Problem, request: Request) -> FreshData | None:
        """With as many data as cost what the steps do. That is within twice the best number."""
        if not request.fields or request.wants_extent:
            return None
        graph, numbers = _independent_observables(request)
        if not numbers:
            return None
        stepping = request.last_step * sample_cost(problem.increment_graph) / request.rows
        copying = in_numpy(_CALLS, 0) / _BLOCK + in_numpy(4, _BLOCK * problem.size) / _BLOCK
        count = int(min((stepping - copying) / sample_cost(graph), _MOST_DATA))
        if count < 2:
            return None
        owners = request.quantities.owners[request.kept] - len(problem.state)
        columns = np.flatnonzero(np.isin(owners, numbers))
        cost = copying + count * sample_cost(graph)
        is_all = len(numbers) == sum(request.reads_data)
        return cls(columns, count, cost, is_all, _running_moments(graph))

    def streams(self, seed: int, members: slice) -> Array:
        """Apart from those of the steps, which stay as they would be without any fresh data."""
        count = padded(members.stop - members.start)
        return seed_streams(seed, _OWN_STREAMS + members.start, count)

    def moments(self, states: Floats, streams: Array, row: int) -> Floats:
        """M and v as (statistic, column, member), for states as (component, member)."""
        size, members = states.shape
        carried = np.zeros((members, size + 1 + 2 * len(self.columns)))
        carried[:, :size] = states.T
        self._stream.run(carried, streams, range(row * self.count, (row + 1) * self.count))
        means, squares = np.split(carried[:, size + 1 :].T, 2)
        return np.array([means, squares / self.count])
