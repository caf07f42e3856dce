"""A model's start and step, as array programs of random numbers.

A member carries these values from step to step, in this order:

1. the state;
2. if an observable reads the data, the fields that it reads and the sources of the next step,
   which are then drawn one step ahead;
3. the memory of dependent data;
4. in a first passage, whether it is still inside, and the steps that it has taken there.
"""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from masterflow._backend.kernel import Ports
from masterflow._expression.arrays import reduce
from masterflow._expression.graph import Node, Program, apply, as_node, new_inputs
from masterflow._problem import Problem, Request
from masterflow._sources.sampler import RandomNumbers, Sampler
from masterflow._sources.stream import WarmUp, first_memory


class Carried(NamedTuple):
    """The graphs of the carried values."""

    first: list[Node]  # at step 0
    old: list[Node]  # before a step; these are inputs
    new: list[Node]  # after it


@attrs.frozen(eq=False)
class Programs:
    """In the order in which they run."""

    start: Program  # random numbers -> state, memory
    start_numbers: RandomNumbers
    warm_up: WarmUp | None  # of the memory
    opening: Program | None  # state, memory, the numbers of any step ahead -> carried values
    step: Program  # carried values, gains, random numbers -> carried values
    ports: Ports
    numbers: RandomNumbers
    lead: int  # the steps for which random numbers are drawn before step 0


def _stepped(problem: Problem, old: list[Node], gains: list[Node], q: list[Node]) -> list[Node]:
    """``project(s + gain * Q)``, without the arithmetic that a gain of 1 makes needless."""
    known = [1.0 if is_fast else x for is_fast, x in zip(problem.fast, gains, strict=False)]
    new = problem.stepped(old, known + gains[len(known) :], q)
    for k, part in enumerate(problem.state):
        if part in problem.added and q[k].name == "subtract" and q[k].operands[1] is old[k]:
            new[k] = q[k].operands[0]  # s + (x - s)
    return new


def _is_inside(request: Request, new: list[Node], old: list[Node]) -> Node:
    """Whether a step from ``old`` ends, finite, inside the open box of a first passage."""
    observed = (x.component for x in request.leaves if x.component >= request.state_size)
    watched = [*new, *(x.node for x in request.components(new, observed))]
    zeros = (reduce("add", x - x, range(len(x.shape))) for x in watched)  # NaN, unless finite
    is_finite = apply("equal", sum(zeros), 0.0)
    return apply("logical_and", is_finite, *request.stays_inside.inline(new + old))


def _frozen_at_exit(request: Request, carried: Carried) -> Carried:
    """With the two values of a first passage. A member that has left keeps its state."""
    inside, clock = new_inputs(2)
    count = request.graph.inputs
    first, old, new = (x[:count] for x in carried)
    frozen = [apply("where", inside, *x) for x in zip(new, old, strict=True)]
    stays = apply("logical_and", inside, _is_inside(request, new, old))
    return Carried(
        first=[*carried.first, _is_inside(request, first, first), as_node(0.0)],
        old=[*carried.old, inside, clock],
        new=[*frozen, *carried.new[count:], stays, clock + inside],
    )


def programs_of(
    problem: Problem, request: Request, extended: Callable[[Carried], Carried] | None = None
) -> Programs:
    """Those of one request. With ``extended``, the caller adds carried values of its own."""
    graph = problem.increment_graph
    seen = request.graph.new_inputs()  # the state, then the fields
    state = seen[: graph.given]
    gains = new_inputs(len(problem.schedules))
    sampler = Sampler(any_phase=request.verb == "stationary")
    samples = sampler.samples(graph, state)
    memory = [x.now for x in sampler.memory]
    next_memory = [x.next for x in sampler.memory]
    given = state + memory
    if request.fields:
        given += sampler.inputs
        used = sorted(graph.read_by(graph.program))
        first = sampler.spoiled(state) + request.fields.inline(state + samples)
        first += [samples[k] for k in used] + next_memory
        drawn = [Node("input", shape=x.shape) for x in samples]
        new = _stepped(problem, state, gains, graph.program.inline(state + drawn))
        ahead = Program.of(given, first).inline(new + memory + sampler.inputs)
        carried = Carried(first, seen + [drawn[k] for k in used] + memory, ahead)
    else:
        q = sampler.spoiled(sampler.shortened(graph.program.inline(state + samples)))
        carried = Carried(given, given, _stepped(problem, state, gains, q) + next_memory)
    if request.leaves:
        carried = _frozen_at_exit(request, carried)
    if extended:
        carried = extended(carried)

    starter = Sampler()
    start = problem.start_graph.program.inline(starter.samples(problem.start_graph, []))
    start += first_memory(sampler, starter)
    numbers = sampler.numbers
    size = sum(x.size for x in carried.old)
    return Programs(
        start=Program.of(starter.inputs, start),
        start_numbers=starter.numbers,
        warm_up=WarmUp(sampler) if sampler.lead else None,
        opening=None if carried.first is given else Program.of(given, carried.first),
        step=Program.of(carried.old + gains + sampler.inputs, carried.new),
        ports=Ports(size, len(gains), numbers.normals, numbers.uniforms, request.graph.sizes[0]),
        numbers=numbers,
        lead=sampler.lead + bool(request.fields),
    )
