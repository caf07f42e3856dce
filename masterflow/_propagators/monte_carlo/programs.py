"""A model's start and step, as array programs of random numbers, and the kernel that suits them.

The carried values are the state, then the memory of dependent data. For a first passage two more
follow: whether the member is still inside, and its steps so far. Leaving freezes its state.
"""

import math

from masterflow._backend.kernel import Kernel, Ports
from masterflow._backend.lane_kernel import LaneKernel
from masterflow._backend.loop_kernel import LoopKernel
from masterflow._expression.arrays import reduce
from masterflow._expression.graph import Node, Program, apply, as_node
from masterflow._expression.scalars import in_scalars, scalar_count
from masterflow._expression.tracing import MAX_OPERATIONS
from masterflow._model.sources import Finite
from masterflow._problem import Problem, Request
from masterflow._propagators.monte_carlo.sampling import Sampler

_MOST_SCALARS = 3 * MAX_OPERATIONS  # that are compiled, with the sampling and the update
_MOST_NODES = 4_000  # that the loop kernel compiles; each is a loop or a part of one
_SHORT = 20  # entries in the average array, up to which vectors across members are faster
_TINY = 60  # scalars, up to which one member is moved faster without loops
_FEW_MEMBERS = 4  # these leave most lanes idle


def _is_inside(request: Request, new: list[Node], old: list[Node]) -> Node:
    """Whether a step from ``old`` ends, finite, inside the open box of a first passage."""
    observed = (x.component for x in request.leaves if x.component >= request.state_size)
    watched = [*new, *(x.node for x in request.components(new, observed))]
    zeros = (reduce("add", x - x, range(len(x.shape))) for x in watched)
    is_finite = apply("equal", sum(zeros), 0.0)
    return apply("logical_and", is_finite, *request.stays_inside.inline(new + old))


def step_program(problem: Problem, request: Request, sampler: Sampler) -> tuple[Program, Ports]:
    """As a `Kernel` takes it."""
    graph, old = problem.increment_graph, request.graph.nodes()[0]
    gains = [Node("input") for _ in problem.schedules]
    q = sampler.shortened(graph.program.inline([*old, *(sampler(*x) for x in graph.drawn)]))
    ones = [1.0 if is_fast else x for is_fast, x in zip(problem.fast, gains, strict=False)]
    new = problem.stepped(old, ones + gains[len(ones) :], q)
    carried, outputs = old + sampler.memory, new + sampler.next_memory
    if request.leaves:
        inside, time = Node("input"), Node("input")
        outputs[: len(old)] = [apply("where", inside, *x) for x in zip(new, old, strict=True)]
        outputs += [apply("logical_and", inside, _is_inside(request, new, old)), time + inside]
        carried += [inside, time]
    ports = Ports(sum(x.size for x in carried), len(gains), *sampler.counts, problem.size)
    return Program.of(carried + gains + sampler.normals + sampler.uniforms, outputs), ports


def start_program(
    problem: Problem, request: Request, sampler: Sampler, memory: list[Finite]
) -> Program:
    """From random numbers to the first carried values."""
    graph = problem.start_graph
    state = graph.program.inline([sampler(*x) for x in graph.drawn])
    outputs = [*state, *map(sampler, memory)]
    if request.leaves:
        outputs += [_is_inside(request, state, state), as_node(0.0)]
    return Program.of(sampler.normals + sampler.uniforms, outputs)


def kernel_for(
    step: Program, ports: Ports, readout: Program | None, members: int, is_fed: bool
) -> Kernel | None:
    """The faster one; None if the programs call Python, or are too long to compile."""
    programs = [step, readout] if readout else [step]
    if any(x.calls for x in programs):
        return None
    nodes = sum(len(x.instructions) for x in programs)
    scalars = sum(scalar_count(x) + x.sizes[1] for x in programs)
    prefers_loops = members < _FEW_MEMBERS or scalars > min(_SHORT * nodes, _MOST_SCALARS)
    if prefers_loops and nodes <= _MOST_NODES:
        if scalars <= _TINY:  # scalars stay in registers from step to step, and arrays do not
            written = [in_scalars(x, math.inf) for x in programs]
            if not any(x.name == "lookup" for own in written for x in own.instructions):
                step, readout = written[0], written[-1] if readout else None
        return LoopKernel(step, ports, readout, is_fed=is_fed)
    if scalars > _MOST_SCALARS:
        return None
    reader = in_scalars(readout, math.inf) if readout else None
    return LaneKernel(in_scalars(step, math.inf), ports, reader, is_fed=is_fed)
