"""A model whose inputs may be rotated: its long vectors, and the constant ones among them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.inner_products import factored
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._reductions.overlaps.coordinates import MAX_CONSTANTS, Coordinates
from masterflow._reductions.overlaps.long_axis import Asymmetry, LongAxis, Place
from masterflow._reductions.overlaps.spikes import with_spikes_apart
from masterflow._sources.sources import Gaussian

MAX_ROWS, MAX_WHITE = 64, 1_024  # vectors in the state, and white ones in a step
_ROUNDING = 1e-13  # the share of a vector that may lie outside a basis which spans it


def basis_of(vectors: Sequence[Floats], beside: Floats) -> Floats:
    """Orthonormal rows that, with those ``beside``, span these."""
    rows = np.vstack([beside[:0], *vectors])
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    rows = rows / np.where(norms > 0, norms, 1.0)
    for _ in range(2):
        rows = rows - rows @ beside.T @ beside
    basis, triangle, _ = scipy.linalg.qr(rows.T, mode="economic", pivoting=True)
    basis = basis[:, : np.sum(abs(triangle.diagonal()) > _ROUNDING)]
    return np.linalg.qr(basis - beside.T @ (beside @ basis))[0].T


def constants_in(axis: LongAxis, outputs: Sequence[Node]) -> Coordinates:
    """A dry run, which lists the constant vectors and raises any `Asymmetry`."""
    scout = Coordinates(axis, None, {"any": 1})
    for node in inputs_of(outputs):
        is_long = node in axis.places
        scout.give(node, {"any": np.zeros(node.size // axis.size)} if is_long else node)
    for node in outputs:
        scout.rows(node) if node in axis.places else scout.number(node)
    return scout


@attrs.frozen(eq=False, slots=False)
class Symmetry:
    """Q, the observables and the feeds of signals, on the inputs of the model's graph."""

    problem: Problem
    inputs: list[Node]
    q: list[Node]
    observed: dict[str, Node]
    feeds: dict[Node, list[Node]]
    drawn: dict[Node, int]  # the sources that matter, with their numbers

    @classmethod
    def of(cls, problem: Problem, request: Request | None = None) -> "Symmetry":
        """With the observables of a request."""
        graph, inputs = problem.increment_graph, problem.increment_graph.program.nodes()[0]
        size = max((n for shape in problem.layout.shapes.values() for n in shape), default=1)
        if size == 1:
            raise UnsupportedError("OrderParameters needs a part of the state with many entries.")
        q, observed = graph.program.inline(inputs), dict[str, Node]()
        if request:
            fields = request.fields.inline(inputs) if request.fields else []
            names = list(request.quantities.shapes)[graph.given :]
            nodes = request.graph.inline(inputs[: graph.given] + fields)
            observed = dict(zip(names, nodes, strict=True))
        outputs = with_spikes_apart(factored([*q, *observed.values()]), size)
        needed = attrs.evolve(graph, program=Program.of(inputs, outputs)).needed
        drawn = {inputs[graph.given + k]: k for k in needed}
        feeds = {x: graph.feeds[k].inline(inputs) for x, k in drawn.items() if k in graph.feeds}
        observed = dict(zip(observed, outputs[len(q) :], strict=True))
        return cls(problem, inputs, outputs[: len(q)], observed, feeds, drawn)

    def of_one_datum(self, request: Request) -> "Symmetry":
        """For a rule that is the mean over a minibatch. It keeps the basis."""
        problem = self.problem
        problem = attrs.evolve(
            problem, increment_graph=problem.summand_graph, datum_graph=problem.summand_datum
        )
        fields = request.fields and problem.fields_program(request.field_names)
        single = Symmetry.of(problem, attrs.evolve(request, fields=fields))
        vars(single)["basis"] = self.basis
        return single

    @property
    def state(self) -> dict[str, Node]:
        """The input for each part."""
        return dict(zip(self.problem.state, self.inputs, strict=False))

    @contextlib.contextmanager
    def _naming_the_term(self) -> Iterator[None]:
        try:
            yield
        except Asymmetry as found:
            term = self.problem.formula(found.node, self.inputs)
            raise UnsupportedError(
                f"OrderParameters cannot reduce the term {term}, which {found.why}. It needs "
                "white Gaussian inputs, seen only through inner products, so that they may be "
                "rotated. Give each unit a row, and a bias a part of its own."
            ) from None

    @functools.cached_property
    def axis(self) -> LongAxis:
        """The longest of any part."""
        seed = max(self.state.values(), key=lambda x: max(x.shape, default=0))
        pairs = list(zip(self.state.values(), self.q, strict=True))
        size, axis = max((n, k) for k, n in enumerate(seed.shape))
        with self._naming_the_term():
            return LongAxis(size, {seed: Place(axis)}, [*self.q, *self.observed.values()], pairs)

    @functools.cached_property
    def large(self) -> dict[str, int]:
        """The number of vectors in each part that has the long axis."""
        parts = ((name, x) for name, x in self.state.items() if x in self.axis.places)
        return {name: x.size // self.axis.size for name, x in parts}

    @functools.cached_property
    def white(self) -> dict[Node, int]:
        """The same for the sources."""
        return {x: x.size // self.axis.size for x in self.drawn if x in self.axis.places}

    @functools.cached_property
    def basis(self) -> Floats:
        """Of the constant vectors. It is refused here if the model does not reduce."""
        axis, state = self.axis, set(self.state.values())
        with self._naming_the_term():
            for node in self.white:
                if not isinstance(self.problem.increment_graph.sources[self.drawn[node]], Gaussian):
                    raise Asymmetry(node, "is random, but not made of independent normal numbers")
            for node in inputs_of(x for own in self.feeds.values() for x in own):
                if node in axis.places:
                    raise Asymmetry(node, "feeds a filter, a delay line or a chain")
            for node in self.observed.values():
                if node in axis.places:
                    raise Asymmetry(node, "is an observable with an entry for each input")
            scout = constants_in(axis, [*self.q, *self.observed.values()])
            # An entry of the state means something only if the model itself singles it out.
            picks = {k: x for k, x in scout.entries.items() if state.intersection(inputs_of([k]))}
            given = [x for x in scout.constants if not any(x is y for y in picks.values())]
            self._require_few(sum(map(len, given)), 100 * MAX_CONSTANTS, "constant vectors")
            basis = basis_of(given, np.zeros((0, axis.size)))
            for node, units in picks.items():
                if len(basis_of([units], basis)):
                    raise Asymmetry(node, "reads single entries of the state")
        self._require_few(len(basis), MAX_CONSTANTS, "independent constant vectors")
        self._require_few(rows := sum(self.large.values()), MAX_ROWS, "vectors in its state")
        self._require_few(sum(self.white.values()), MAX_WHITE, "white vectors in a step")
        if not self.white:
            raise UnsupportedError(f"The model has no white Gaussian input of {axis.size} entries.")
        if len(basis) + rows >= axis.size:
            raise UnsupportedError(
                f"The state and the constant vectors span all {axis.size} inputs, so there is "
                "nothing to reduce."
            )
        return basis

    @staticmethod
    def _require_few(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise UnsupportedError(
                f"The model has {count:,} {what}, past the limit of {limit:,} for OrderParameters."
            )
