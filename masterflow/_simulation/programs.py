"""A model's start and step, as array programs of random numbers.

The carried values are the state, then the memory of dependent data. If an observable reads the
data, they are drawn one step ahead: the fields that it reads, and the sources, come between those
two. For a first passage two more values follow: whether the member is still inside, and its steps
so far. Leaving freezes its state.
"""

import attrs

from masterflow._backend.kernel import Ports
from masterflow._expression.arrays import reduce
from masterflow._expression.graph import Node, Program, apply, as_node
from masterflow._problem import Problem, Request
from masterflow._sources.sampler import RandomNumbers, Sampler
from masterflow._sources.stream import WarmUp, first_memory


@attrs.frozen(eq=False)
class Programs:
    """In the order in which they run."""

    start: Program  # random numbers -> state, memory
    start_numbers: RandomNumbers
    warm_up: WarmUp | None  # of the memory
    opening: Program | None  # state, memory, the numbers of any step ahead -> carried values
    step: Program  # as a `Kernel` takes it
    ports: Ports
    numbers: RandomNumbers


def _is_inside(request: Request, new: list[Node], old: list[Node]) -> Node:
    """Whether a step from ``old`` ends, finite, inside the open box of a first passage."""
    observed = (x.component for x in request.leaves if x.component >= request.state_size)
    watched = [*new, *(x.node for x in request.components(new, observed))]
    zeros = (reduce("add", x - x, range(len(x.shape))) for x in watched)
    is_finite = apply("equal", sum(zeros), 0.0)
    return apply("logical_and", is_finite, *request.stays_inside.inline(new + old))


def _stepped(problem: Problem, old: list[Node], gains: list[Node], q: list[Node]) -> list[Node]:
    ones = [1.0 if is_fast else x for is_fast, x in zip(problem.fast, gains, strict=False)]
    new = problem.stepped(old, ones + gains[len(ones) :], q)
    for k, part in enumerate(problem.state):
        if part in problem.added and q[k].name == "subtract" and q[k].operands[1] is old[k]:
            new[k] = q[k].operands[0]
    return new


def programs_of(problem: Problem, request: Request) -> Programs:
    """For one request."""
    graph, seen = problem.increment_graph, request.graph.nodes()[0]
    old, gains = seen[: graph.given], [Node("input") for _ in problem.schedules]
    sampler, start_sampler = Sampler(any_phase=request.verb == "stationary"), Sampler()
    if request.fields:
        # The sources are drawn for some state: the first, or that after a step.
        state = [Node("input", shape=x.shape) for x in old]
        samples, used = sampler.samples(graph, state), sorted(graph.read_by(graph.program))
        drawn = [Node("input", shape=x.shape) for x in samples]
        memory = [x.now for x in sampler.memory]
        outputs = sampler.spoiled(state) + request.fields.inline(state + samples)
        outputs += [samples[k] for k in used] + [x.next for x in sampler.memory]
        ahead = Program.of(state + memory + sampler.inputs, outputs)
        new = _stepped(problem, old, gains, graph.program.inline(old + drawn))
        carried = seen + [drawn[k] for k in used] + memory
        outputs = ahead.inline(new + memory + sampler.inputs)
        given = old + memory + sampler.inputs
        first = ahead.inline(given)
    else:
        q = sampler.shortened(graph.program.inline(old + sampler.samples(graph, old)))
        new = _stepped(problem, old, gains, sampler.spoiled(q))
        carried = old + [x.now for x in sampler.memory]
        outputs = new + [x.next for x in sampler.memory]
        given, first = list(carried), list(carried)
    if request.leaves:
        inside, time, new = Node("input"), Node("input"), outputs[: len(seen)]
        outputs[: len(seen)] = [apply("where", inside, *x) for x in zip(new, seen, strict=True)]
        outputs += [apply("logical_and", inside, _is_inside(request, new, seen)), time + inside]
        carried += [inside, time]
        first += [_is_inside(request, first[: len(seen)], first[: len(seen)]), as_node(0.0)]
    start = problem.start_graph.program.inline(start_sampler.samples(problem.start_graph, []))
    start += first_memory(sampler, start_sampler)
    numbers, size = sampler.numbers, sum(x.size for x in carried)
    return Programs(
        start=Program.of(start_sampler.inputs, start),
        start_numbers=start_sampler.numbers,
        warm_up=WarmUp(sampler) if sampler.lead else None,
        opening=Program.of(given, first) if request.fields or request.leaves else None,
        step=Program.of(carried + gains + sampler.inputs, outputs),
        ports=Ports(size, len(gains), numbers.normals, numbers.uniforms, request.graph.sizes[0]),
        numbers=numbers,
    )
