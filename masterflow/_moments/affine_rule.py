"""A model as the moment equations read it: one datum's Q, and observables, on shared inputs."""

import functools
from collections.abc import Iterator, Sequence

import attrs

from masterflow._expression.affine import filled, first_above, substituted
from masterflow._expression.arrays import constant
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.inner_products import factored
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._sources.sources import Chain, Cycle, DelayLine, Filter, RandomGraph, Signal, Source


@attrs.frozen(eq=False, slots=False)
class AffineRule:
    """A step takes the mean of ``problem.batch`` independent copies of Q."""

    problem: Problem
    state: list[Node]
    sources: dict[Node, Source | Signal]
    q: list[Node]
    observed: list[Node]

    @classmethod
    def of(cls, problem: Problem, request: Request | None = None) -> "AffineRule":
        """With the observables of a request."""
        graph, inputs = problem.summand_graph, problem.summand_graph.program.nodes()[0]
        state, observed = inputs[: graph.given], []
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

    @property
    def has_signals(self) -> bool:
        """Whether it reads a filter or a delay line."""
        return any(isinstance(x, DelayLine | Filter) for x in self.graph.needed.values())

    @functools.cached_property
    def chains(self) -> dict[Node, Chain | Cycle]:
        """The chains and trajectories that matter."""
        nodes, needed = list(self.sources), self.graph.needed.items()
        return {nodes[k]: x for k, x in needed if isinstance(x, Chain | Cycle)}

    def read_by(self, outputs: Sequence[Node]) -> dict[Node, Source | Signal]:
        """The sources on which some nodes depend directly."""
        read = set(inputs_of(outputs))
        return {node: x for node, x in self.sources.items() if node in read}

    def linearised(self, point: Floats) -> "AffineRule":
        """With ``dQ/ds`` at a point, times the state, in place of Q."""
        weights = [Node("input", shape=x.shape) for x in self.q]
        at = zip(self.state, self.problem.layout.split(point).values(), strict=True)
        pulled = gradient(self.q, weights, self.state)
        pulled = substituted(pulled, {x: constant(value) for x, value in at})
        pushed = gradient(pulled, self.state, weights)
        zeros = {x: filled(x, 0.0) for x in weights}
        return attrs.evolve(self, q=factored(substituted(pushed, zeros)))


def why_open(problem: Problem, request: Request | None = None) -> Iterator[str]:
    """The terms that keep the moment equations from closing."""
    graph = problem.increment_graph
    inputs = graph.program.nodes()[0]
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
            if (term := first_above(2, [node], state)) is not None:
                yield (
                    f"The term {problem.formula(term, inputs)} of the observable {name!r} is no "
                    "polynomial of degree 2 in the state."
                )
