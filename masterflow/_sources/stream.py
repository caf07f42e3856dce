"""The data alone, step after step."""

import functools

import numpy as np

from masterflow._backend.choice import advance_in_numpy, kernel_for
from masterflow._backend.kernel import Kernel, KernelCall, Ports, work_of
from masterflow._backend.streams import padded, seed_streams
from masterflow._cost import in_numpy, spend
from masterflow._expression.graph import Node, Program
from masterflow._expression.numpy_reader import evaluate_rows, split_rows
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._sources import RandomGraph
from masterflow._sources.sampler import Sampler

# In one call of a kernel, so that Ctrl-C is heard.
_ADDITIONS_AT_ONCE = 2**28
_DRAWN_AT_ONCE = 2**18


class Stream:
    """Iterates a program from (recorded values, memory, random numbers) to the first two."""

    def __init__(self, sampler: Sampler, recorded: list[Node], memory: list[Node]) -> None:
        carried = [Node("input", shape=x.shape) for x in recorded] + [x.now for x in sampler.memory]
        self.program = Program.of(carried + sampler.inputs, recorded + memory)
        self.numbers = sampler.numbers
        sizes = [x.size for x in carried]
        counts = self.numbers.normals, self.numbers.uniforms
        self.ports = Ports(sum(sizes), 0, *counts, sum(sizes[: len(recorded)]))
        self._kernels: dict[bool, Kernel | None] = {}

    def run(self, rows: Floats, streams: Array, steps: range) -> Floats:
        """Advance ``rows``, as (member, carried). Returns the records, as (member, step, row)."""
        count = len(rows)
        is_fed = bool(self.numbers.quantiles)
        is_few = count < streams.shape[1] // 2
        if is_few not in self._kernels:
            self._kernels[is_few] = kernel_for(self.program, self.ports, None, count, is_fed)
        kernel = self._kernels[is_few]
        uncompiled = functools.partial(advance_in_numpy, self.program, self.ports)
        each = self.numbers.cost + (kernel.cost if kernel else 0.0)
        spend(count * len(steps) * each + in_numpy(40, 0) + in_numpy(4, rows.size))
        carried = np.array(rows.T, order="F")
        if kernel and not kernel.by_member:
            carried = carried.take(np.arange(streams.shape[1]), axis=1, mode="wrap")
        length = int(_ADDITIONS_AT_ONCE / (count * (work_of(self.program) + 1)))
        length = min(length, _DRAWN_AT_ONCE // (streams.shape[1] * self.ports.draws + 1))
        records = np.empty((count, len(steps), self.ports.recorded))
        for piece in pieces(len(steps), max(length, 1)):
            own = steps[piece]
            numbers = self.numbers.draw(streams, own) if is_fed or not kernel else streams
            keep = np.arange(len(own) if self.ports.recorded else 0)
            call = KernelCall(carried, numbers, np.empty((len(own), 0)), own.start, keep)
            found = kernel.advance(call) if kernel else uncompiled(call)
            if len(keep):
                records[:, piece] = found[..., :count].transpose(2, 0, 1)
        rows[:] = carried.T[:count]
        return records


class WarmUp(Stream):
    """The steps before step 0, in which only stationary data move."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(
            sampler, [], [x.next if x.is_stationary else x.now for x in sampler.memory]
        )
        self.steps = sampler.lead

    def __call__(self, memory: Floats, streams: Array) -> None:
        """In place, on the memory as (member, row)."""
        self.run(memory, streams, range(self.steps))


def first_memory(sampler: Sampler, start: Sampler) -> list[Node]:
    """That of one sampler before any warm-up, from the random numbers of another."""
    return [Traced(x.first(start)).astype(float).node for x in sampler.memory]


def stretches_of(graph: RandomGraph, members: int, steps: int, seed: int) -> list[Floats]:
    """Each output of a graph that has no given inputs, as (member, step, ...)."""
    sampler = Sampler()
    start = Sampler()
    outputs = graph.program.inline(sampler.samples(graph, []))
    streams = seed_streams(seed, 0, padded(members))
    first = first_memory(sampler, start)
    numbers = start.numbers.draw(streams, range(1))[0].T[:members]
    memory = evaluate_rows(Program.of(start.inputs, first), numbers)
    if sampler.lead:
        WarmUp(sampler)(memory, streams)
    outputs = sampler.spoiled(outputs)
    stream = Stream(sampler, outputs, [x.next for x in sampler.memory])
    rows = np.hstack([np.zeros((members, stream.ports.recorded)), memory])
    records = stream.run(rows, streams, range(sampler.lead, sampler.lead + steps))
    arrays = split_rows(
        records.reshape(members * steps, stream.ports.recorded), [x.shape for x in outputs]
    )
    return [x.reshape(members, steps, *x.shape[1:]) for x in arrays]
