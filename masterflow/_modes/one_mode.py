"""The scalar graph of one mode, for one datum: a model whose long axis is cut to one entry.

A sum over the modes becomes a product with the mark `across`, as a mean over a minibatch is one
with a `Minibatch`. Constant vectors become inputs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression import arrays
from masterflow._expression.graph import (
    Node,
    Program,
    as_node,
    inputs_of,
    new_inputs,
    rebuilt,
    walk,
)
from masterflow._expression.inner_products import factored
from masterflow._expression.numpy_reader import split_rows
from masterflow._expression.scalars import in_scalars
from masterflow._expression.text import formula
from masterflow._expression.traced import Traced
from masterflow._modes.eigenbasis import eigenbasis, rotated
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._reductions.overlaps.long_axis import Asymmetry, AxisPlace, LongAxis
from masterflow._reductions.overlaps.symmetry import white_sources
from masterflow._sources import Gaussian, Minibatch, RandomGraph, StepCount, is_dependent

_MOST_SCALARS = 50_000  # in the graph of one mode


class OneMode:
    """It raises `UnsupportedError` for a model that has no such graph.

    It takes the graph that `Problem.marked` gives.
    """

    def __init__(self, problem: Problem, request: Request, graph: RandomGraph) -> None:
        inputs = graph.program.new_inputs()
        state = inputs[: graph.given]
        outputs = graph.program.inline(inputs)
        datum = dict(zip(problem.fields, outputs[len(state) :], strict=True))
        seen = state + [datum[name] for name in request.field_names]
        outputs = factored([*datum.values(), *outputs[: len(state)], *request.graph.inline(seen)])
        datum = dict(zip(datum, outputs, strict=False))
        outputs = outputs[len(datum) :]
        sources: dict[Node, Any] = dict(zip(inputs[graph.given :], graph.sources, strict=True))

        longest = max(state, key=lambda x: max(x.shape, default=0))
        if longest.size <= 1:
            raise UnsupportedError("DeterministicEquivalent needs a part with many entries.")
        self.size, position = max((n, k) for k, n in enumerate(longest.shape))
        self.basis: Floats | None = None  # the modes are its columns; by default, the entries
        self._names = dict(zip(problem.state, state, strict=True)) | datum
        self._marks = [[node] for node, x in sources.items() if isinstance(x, Minibatch)]
        self._by_mode: dict[Node, Floats] = {}
        self._across = Node("input")
        self._origins: dict[Node, Node] = {}  # the array in which each scalar arose

        def axis_of(outputs: list[Node]) -> LongAxis:
            steps = [x + q for x, q in zip(state, outputs, strict=False)]  # they share the axis
            return LongAxis(self.size, {longest: AxisPlace(position)}, outputs + steps)

        normals = [node for node, x in sources.items() if isinstance(x, Gaussian)]
        with self.naming_the_term():
            if found := eigenbasis(outputs, datum.values(), normals, self.size):
                self.basis = found.basis
                self._by_mode = found.by_mode
                sources[found.white] = Gaussian()
                outputs = rotated(found.outputs, axis_of(found.outputs), found.basis)
            self._axis = axis = axis_of(outputs)
            read = set(inputs_of(outputs))
            sources = {node: x for node, x in sources.items() if node in read}
            white = white_sources(axis, sources)
            if not white:
                raise UnsupportedError(
                    f"DeterministicEquivalent needs a Gaussian input of {self.size:,} entries."
                )
            for node, source in sources.items():
                if is_dependent(source) and not isinstance(source, StepCount):
                    raise Asymmetry(node, "depends on earlier data")
            for node in outputs[len(state) :]:
                if node in axis.places:
                    raise Asymmetry(node, "has an entry for each input")
            self._scalars = self._unrolled([*state, *sources], outputs)

        def scalars(nodes: Sequence[Node]) -> list[Node]:
            return [x for node in nodes for x in self._scalars[node]]

        # The state's large parts come first. They have a row for each unit.
        order = sorted(range(len(state)), key=lambda k: state[k] not in axis.places)
        components = list(problem.layout.split(np.arange(problem.size)).values())
        large = [axis.rows(state[k], components[k]) for k in order if state[k] in axis.places]
        self.large = np.vstack(large)  # the components, as (row, mode)
        self.small = np.setdiff1d(np.arange(problem.size), self.large, assume_unique=True)
        self.state = scalars([state[k] for k in order])
        self.q = scalars([outputs[k] for k in order])
        self.observed = scalars(outputs[len(state) :])
        self.white = scalars(list(white))
        self.sources = {
            x: own for node, own in sources.items() if node not in white for x in scalars([node])
        }
        self.constants = {self._scalars[node][0]: x for node, x in self._by_mode.items()}
        (self.across,) = self._scalars[self._across]

    @contextlib.contextmanager
    def naming_the_term(self) -> Iterator[None]:
        """Turn an `Asymmetry` into a refusal in the user's names."""
        try:
            yield
        except Asymmetry as found:
            term = self._text(self._origins.get(found.node, found.node))
            dense = "" if self.basis is None else " That needs a diagonal covariance, at least."
            raise UnsupportedError(
                f"DeterministicEquivalent cannot treat the term {term}, which {found.why}.{dense} "
                "A rule must read Gaussian inputs through inner products, and move along them. "
                "Give each unit a row, and a bias a part of its own."
            ) from None

    def _text(self, term: Node) -> str:
        """Without the marks of minibatches. A source is named by the first field that reads it."""

        def unmarked(_: Node, node: Node) -> Node:
            is_marked = node.name == "multiply" and inputs_of(node.operands[1:]) in self._marks
            return node.operands[0] if is_marked else node

        if not term.operands:
            term = next((x for x in self._names.values() if term in inputs_of([x])), term)
        return formula(rebuilt([term], unmarked)[0], self._names)

    def _unrolled(self, inputs: list[Node], outputs: list[Node]) -> dict[Node, list[Node]]:
        """The scalars of each array."""
        cut = {x: Node("input", shape=self._axis.shape(x, 1)) for x in inputs}
        cut |= {x: x for x in self._by_mode}
        for node in walk(outputs):
            if node not in cut:
                cut[node] = self._cut(node, [cut[x] for x in node.operands])
        cut |= {x: x for x in [*self._by_mode, self._across]}
        given = [cut[x] for x in [*inputs, *self._by_mode, self._across]]
        named = {k: x for k, x in cut.items() if x.name != "constant" or k in outputs}
        if sum(x.size for x in named.values()) > _MOST_SCALARS:
            raise UnsupportedError(
                f"One mode of this model takes over {_MOST_SCALARS:,} operations, the limit for "
                "DeterministicEquivalent."
            )
        program = in_scalars(Program.of(given, named.values()), np.inf)
        flat = np.array([program.inline(new_inputs(program.inputs))], object)
        pieces = split_rows(flat, [x.shape for x in named.values()])
        scalars = {node: list(x.flat) for node, x in zip(named, pieces, strict=True)}
        for node, own in scalars.items():
            self._origins |= {x: node for x in walk(own, self._origins) if x not in self._origins}
        return scalars

    def _cut(self, node: Node, operands: list[Node]) -> Node:
        """A node, on operands whose long axis has the length 1."""
        axis = self._axis
        place = axis.places.get(node)
        reads_long = not axis.places.keys().isdisjoint(node.operands)
        if node.name in arrays.ON_MATRICES:
            raise Asymmetry(node, "solves or factors a matrix")
        if not (place or reads_long):
            return node.on(operands) if operands else node
        if node.name == "call":
            raise Asymmetry(node, "cannot be traced (MonteCarlo says why)")
        if node.name == "constant":
            vectors = [self._constant(x) for x in axis.rows(node, node.payload)]
            return Traced(vectors).reshape(axis.shape(node, 1)).node
        is_view = node.name == "view" and node.operands[0] in axis.places
        if is_view and not (place and node.payload.strides[place.axis]):  # it picks single entries
            units, index = axis.entries(node)
            rows: Any = Traced(operands[0]).reshape(axis.around(node.operands[0])[0], 1, -1)
            terms = rows * Traced([[self._constant(x)] for x in units])
            return Traced((terms * Traced(self._across))[index]).node
        if place:
            axis.require_alike(node)
            return axis.operation(node, operands, 1)
        if node.name != "reduce" or node.payload[0] != "add":
            raise Asymmetry(node, "is no inner product")
        return axis.operation(node, operands, 1) * self._across

    def _constant(self, vector: Floats) -> Traced:
        """The entry of a constant vector. Equal ones share an input, and so their memory."""
        if (vector == vector[0]).all():
            return Traced(as_node(vector[0]))
        known = (node for node, x in self._by_mode.items() if np.array_equal(x, vector))
        node = next(known, Node("input"))
        self._by_mode[node] = vector
        return Traced(node)
