"""A model as the moment equations read it: one datum's Q, and observables, on shared inputs."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._expression.affine import HUGE, affine_map, first_above, substituted
from masterflow._expression.arrays import constant, filled
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.inner_products import factored
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._sources import Chain, Cycle, DelayLine, Filter, RandomGraph, Signal, Source

Sources = dict[Node, Source | Signal]


def zeros_for(nodes: Iterable[Node]) -> dict[Node, Node]:
    """The substitution of 0 for each."""
    return {x: filled(x, 0.0) for x in nodes}


def inputs_for(nodes: Iterable[Node]) -> dict[Node, Node]:
    """The substitution of a new input for each."""
    return {x: Node("input", shape=x.shape) for x in nodes}


def unit_weights(node: Node) -> Iterator[Node]:
    """For each of its entries, a constant of its shape that is 1 there and 0 elsewhere."""
    return (constant(np.eye(1, node.size, k).reshape(node.shape)) for k in range(node.size))


@attrs.frozen(eq=False, slots=False)
class AffineRule:
    """A step takes the mean of ``problem.batch`` independent copies of Q."""

    problem: Problem
    state: list[Node]
    sources: Sources
    q: list[Node]
    observed: list[Node]

    @classmethod
    def of(cls, problem: Problem, request: Request | None = None) -> "AffineRule":
        """With the observables of a request."""
        graph = problem.summand_graph
        inputs = graph.program.new_inputs()
        state = inputs[: graph.given]
        observed = []
        if request:
            datum = dict(zip(problem.fields, problem.summand_datum.inline(inputs), strict=True))
            observed = request.graph.inline(state + [datum[name] for name in request.field_names])
        sources = dict(zip(inputs[graph.given :], graph.sources, strict=True))
        q = factored(graph.program.inline(inputs))
        return cls(problem, state, sources, q, factored(observed))

    @functools.cached_property
    def graph(self) -> RandomGraph:
        """Of Q and the observables."""
        program = Program.of([*self.state, *self.sources], self.q + self.observed)
        return attrs.evolve(self.problem.summand_graph, program=program)

    @functools.cached_property
    def _needed(self) -> Sources:
        nodes = list(self.sources)
        return {nodes[k]: x for k, x in self.graph.needed.items()}

    @property
    def signals(self) -> dict[Node, DelayLine | Filter]:
        """The delay lines and filters that matter, each after those that feed it."""
        return {node: x for node, x in self._needed.items() if isinstance(x, DelayLine | Filter)}

    @property
    def chains(self) -> dict[Node, Chain | Cycle]:
        """The chains and trajectories that matter."""
        return {node: x for node, x in self._needed.items() if isinstance(x, Chain | Cycle)}

    def read_by(self, outputs: Sequence[Node]) -> Sources:
        """The sources on which some nodes depend directly."""
        read = set(inputs_of(outputs))
        return {node: x for node, x in self.sources.items() if node in read}

    def formula(self, term: Node) -> str:
        """As text, in the user's names."""
        return self.problem.formula(term, [*self.state, *self.sources])

    def linearised(self, point: Floats) -> "AffineRule":
        """With ``dQ/ds`` at a point, times the state, in place of Q."""
        weights = [Node("input", shape=x.shape) for x in self.q]
        parts = map(constant, self.problem.layout.split(point).values())
        at_point = dict(zip(self.state, parts, strict=True))
        # A gradient is linear in its weights, so a second gradient transposes it.
        backward = substituted(gradient(self.q, weights, self.state), at_point)
        forward = substituted(gradient(backward, self.state, weights), zeros_for(weights))
        return attrs.evolve(self, q=factored(forward))


class FieldForm:
    """``Q = P s + rest(x) + sum over r of u[r](x) h[r](s, x)``, where P is not random.

    The scalars h[r] are the *fields*, such as the residual ``y - w @ x``, and the vectors u[r] are
    their *directions*. ``cut`` is Q with the inputs ``free`` in place of the fields.
    """

    def __init__(self, q: list[Node], state: list[Node], fields: list[Node]) -> None:
        self._state = state
        self.free = inputs_for(fields)
        self.cut = substituted(q, self.free)
        self._origin = zeros_for([*state, *self.free.values()])
        self.rest = substituted(self.cut, self._origin)

    def fixed_part(self, datum: dict[Node, Node]) -> Any:
        """The sparse matrix ``[P, rest(datum)]``."""
        return affine_map(substituted(self.cut, zeros_for(self.free.values()) | datum), self._state)

    def terms(self) -> Iterator[tuple[list[Node], list[Node], Node]]:
        """For each r, as functions of the data: u[r], the gradient of h[r], and h[r] at s = 0."""
        for field, free in self.free.items():
            for k, unit in enumerate(unit_weights(field)):
                pushed = substituted(self.cut, self._origin | {free: unit * HUGE})
                direction = [(a - b) / HUGE for a, b in zip(pushed, self.rest, strict=True)]
                entry = Traced(field).reshape(-1)[k].node
                slope = gradient([field], [unit], self._state)
                *slope, entry = substituted([*slope, entry], self._origin)
                yield direction, slope, entry


def why_open(problem: Problem, request: Request | None = None) -> Iterator[str]:
    """The terms that keep the moment equations from closing."""
    graph = problem.increment_graph
    inputs = graph.program.new_inputs()
    state = inputs[: graph.given]
    term = first_above(1, graph.program.inline(inputs), state)
    if term is not None and term.name == "call":
        yield f"{term.payload.why_uncompiled} So its moment equations cannot be read."
    elif term is not None:
        yield (
            f"The moment equations do not close: the term {problem.formula(term, inputs)} of the "
            "rule is not affine in the state."
        )
    if request:
        fields = request.fields.inline(inputs) if request.fields else []
        names = list(request.quantities.shapes)[graph.given :]
        for name, node in zip(names, request.graph.inline(state + fields), strict=True):
            term = first_above(2, [node], state)
            if term is not None:
                yield (
                    f"The term {problem.formula(term, inputs)} of the observable {name!r} is no "
                    "polynomial of degree 2 in the state."
                )


def start_of(problem: Problem) -> tuple[list[Node], Sources]:
    """The parts of the first state, and the sources that they read."""
    graph = problem.start_graph
    inputs = graph.program.new_inputs()
    return graph.program.inline(inputs), dict(zip(inputs, graph.sources, strict=True))
