"""The overdamped limit: at a small gain, a velocity keeps up with its push.

A velocity v follows ``v <- v + K v + g``, where the push g depends on the slow parts and the data.
It comes to rest at ``-K^-1 g``, which takes its place in Q. For the heavy ball that divides Q by
``1 - decay``. The mean field is then exact, and so is the noise summed over all lags.
"""

from collections.abc import Iterable
from typing import TypeVar

import attrs
import numpy as np

from masterflow._expression.affine import substituted
from masterflow._expression.arrays import filled
from masterflow._expression.graph import Program
from masterflow._expression.traced import Traced
from masterflow._model.layout import Layout
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Problem
from masterflow._sources import RandomGraph

T = TypeVar("T")


def overdamped(problem: Problem) -> Problem:
    """The problem without its velocity; or itself, if it has none."""
    momentum = problem.momentum
    if not momentum:
        return problem
    velocity = Layout({name: problem.layout.shapes[name] for name in problem.velocities})

    def others(by_part: Iterable[T]) -> tuple[T, ...]:
        """All but those of the velocity. Sources, which follow the parts, stay."""
        return tuple(x for k, x in enumerate(by_part) if k not in momentum.parts)

    def without_velocity(program: Program) -> Program:
        """For a program that does not depend on it."""
        inputs = program.new_inputs()
        at_zero = [filled(x, 0.0) if k in momentum.parts else x for k, x in enumerate(inputs)]
        return Program.of(others(inputs), program.inline(at_zero))

    def settled(graph: RandomGraph) -> RandomGraph:
        """Q of the slow parts, at v = -K^-1 g. The push g is the velocity's own Q at v = 0."""
        inputs = graph.program.new_inputs()
        q = graph.program.inline(inputs)
        v = [inputs[k] for k in momentum.parts]
        pushes = substituted([q[k] for k in momentum.parts], {x: filled(x, 0.0) for x in v})
        rest = momentum.at_rest(np.concatenate([Traced(x).reshape(-1) for x in pushes]))
        values = [Traced(x).node for x in velocity.split(rest).values()]
        outputs = substituted(others(q), dict(zip(v, values, strict=True)))
        feeds = {k: without_velocity(x) for k, x in graph.feeds.items()}
        return RandomGraph(Program.of(others(inputs), outputs), graph.sources, feeds)

    increment = settled(problem.increment_graph)
    start = problem.start_graph
    draws = start.program.new_inputs()
    return attrs.evolve(
        problem,
        layout=problem.slow_layout,
        schedules=others(problem.schedules),
        added=tuple(x for x in problem.added if x not in velocity.shapes),
        datum_graph=without_velocity(problem.datum_graph),
        summand_datum=without_velocity(problem.summand_datum),
        start_graph=attrs.evolve(
            start, program=Program.of(draws, others(start.program.inline(draws)))
        ),
        increment_graph=increment,
        summand_graph=settled(problem.summand_graph) if problem.batch > 1 else increment,
        low=problem.low[~problem.is_velocity],
        high=problem.high[~problem.is_velocity],
        state=dict(others(problem.state.items())),
        probes=others(problem.probes),
    )


def with_velocity(
    problem: Problem, states: Floats, pushes: Floats, start: Floats, steps: Integers
) -> Floats:
    """The way back: the velocity at these steps, if the present push had acted all along.

        v(n) = rest + (1 + K)**n (v(0) - rest),        rest = -K^-1 g.

    ``states`` and ``pushes`` are (step, component), with v = 0. ``start`` is the whole start.
    """
    assert problem.momentum
    own = problem.is_velocity
    rest = problem.momentum.at_rest(pushes[:, own])
    whole = states.copy()
    whole[:, own] = rest + problem.momentum.decayed(start[own] - rest, steps)
    return whole


def at_zero_velocity(problem: Problem, slow: Floats) -> Floats:
    """Whole states, from those of the `overdamped` problem, as (..., component)."""
    states = np.zeros((*slow.shape[:-1], problem.size))
    states[..., ~problem.is_velocity] = slow
    return states
