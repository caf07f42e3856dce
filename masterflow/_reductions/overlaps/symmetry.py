"""A model whose inputs may be rotated: its long vectors, and the constant ones among them.

Rotate the vectors of the state, the white Gaussian data and the constant vectors, all together. The
law of the data does not change. If Q turns with them, and the observables stay as they are, then
the model sees its vectors only through their inner products.

`Symmetry.of` finds the vectors, and `constant_basis` checks these conditions.
"""

import contextlib
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import scipy

from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.inner_products import factored
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem, Request
from masterflow._reductions.overlaps.coordinates import dry_run
from masterflow._reductions.overlaps.long_axis import MAX_CONSTANTS, Asymmetry, AxisPlace, LongAxis
from masterflow._reductions.overlaps.spikes import with_spikes_apart
from masterflow._sources import Gaussian, Signal, Source

# The manual states these two limits.
MAX_ROWS = 64  # vectors in the state
MAX_WHITE = 1_024  # white vectors in a step
_MAX_LISTED = 100 * MAX_CONSTANTS  # constant vectors, dependent ones too; it bounds the work of QR
ROUNDING = 1e-13  # the share of a vector outside a basis that spans it: some hundred times epsilon


@attrs.frozen(eq=False)
class Symmetry:
    """The graphs of a model, on one set of inputs, with their long axis."""

    problem: Problem
    axis: LongAxis
    inputs: list[Node]  # the parts, then all sources
    state: dict[str, Node]  # the input for each part
    large: dict[str, int]  # the parts that are long, with their numbers of vectors
    sources: dict[Node, Source | Signal]  # those that are read
    feeds: dict[Node, list[Node]]  # what a source follows, if it is a signal or a controlled chain
    q: dict[str, Node]
    observed: dict[str, Node]

    @classmethod
    def of(cls, problem: Problem, request: Request | None = None) -> "Symmetry":
        """With the observables of a request. The long axis is the longest of any part."""
        graph = problem.increment_graph
        inputs = graph.program.new_inputs()
        state = dict(zip(problem.state, inputs, strict=False))
        longest = max(state.values(), key=lambda x: max(x.shape, default=0))
        if longest.size <= 1:
            raise UnsupportedError("OrderParameters needs a part of the state with many entries.")
        size, position = max((n, k) for k, n in enumerate(longest.shape))

        outputs = graph.program.inline(inputs)
        names = []
        if request:
            fields = request.fields.inline(inputs) if request.fields else []
            outputs += request.graph.inline([*state.values(), *fields])
            names = list(request.quantities.shapes)[graph.given :]
        outputs = with_spikes_apart(factored(outputs), size)
        q = dict(zip(state, outputs, strict=False))
        observed = dict(zip(names, outputs[graph.given :], strict=True))

        random = inputs[graph.given :]
        needed = attrs.evolve(graph, program=Program.of(inputs, outputs)).needed
        sources = {random[k]: source for k, source in needed.items()}
        feeds = {random[k]: graph.feeds[k].inline(inputs) for k in needed if k in graph.feeds}

        steps = [state[name] + q[name] for name in state]  # these give a part and its Q one axis
        with _naming_the_term(problem, inputs):
            axis = LongAxis(size, {longest: AxisPlace(position)}, outputs + steps)
        large = {name: axis.count(x) for name, x in state.items() if x in axis.places}
        return cls(problem, axis, inputs, state, large, sources, feeds, q, observed)

    @property
    def small(self) -> list[str]:
        """The parts that are not long."""
        return [name for name in self.state if name not in self.large]

    @property
    def vectors(self) -> int:
        """The number of vectors in the state."""
        return sum(self.large.values())


@contextlib.contextmanager
def _naming_the_term(problem: Problem, inputs: list[Node]) -> Iterator[None]:
    """Turn an `Asymmetry` into a refusal in the user's names."""
    try:
        yield
    except Asymmetry as found:
        raise UnsupportedError(
            f"OrderParameters cannot reduce the term {problem.formula(found.node, inputs)}, which "
            f"{found.why}. It needs white Gaussian inputs, seen only through inner products, so "
            "that they may be rotated. Give each unit a row, and a bias a part of its own."
        ) from None


def white_sources(axis: LongAxis, sources: dict[Node, Source | Signal]) -> dict[Node, int]:
    """The long sources, with their numbers of vectors. They have to be Gaussian."""
    white = {x: axis.count(x) for x in sources if x in axis.places}
    for node in white:
        if not isinstance(sources[node], Gaussian):
            raise Asymmetry(node, "is random, but not made of independent normal numbers")
    return white


def basis_of(vectors: Sequence[Floats], beside: Floats) -> Floats:
    """Orthonormal rows that, with the orthonormal rows ``beside``, span these stacks of vectors."""
    rows = np.vstack([beside[:0], *vectors])
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    rows = rows / np.where(norms > 0, norms, 1.0)
    for _ in range(2):  # the second pass of Gram-Schmidt removes the rounding of the first
        rows = rows - rows @ beside.T @ beside
    basis, triangle, _ = scipy.linalg.qr(rows.T, mode="economic", pivoting=True)
    basis = basis[:, : np.sum(abs(triangle.diagonal()) > ROUNDING)]
    # A column that came from a small remainder has had its rounding magnified.
    return np.linalg.qr(basis - beside.T @ (beside @ basis)).Q.T


def constant_basis(symmetry: Symmetry) -> Floats:
    """E, whose orthonormal rows span the constant vectors. It refuses what does not reduce."""
    problem = symmetry.problem
    axis = symmetry.axis
    with _naming_the_term(problem, symmetry.inputs):
        white = white_sources(axis, symmetry.sources)
        for node in inputs_of(x for feed in symmetry.feeds.values() for x in feed):
            if node in axis.places:
                raise Asymmetry(node, "feeds a filter, a delay line or a chain")
        basis = _spanning_constants(symmetry)

    _require_few(len(basis), MAX_CONSTANTS, "independent constant vectors")
    _require_few(symmetry.vectors, MAX_ROWS, "vectors in its state")
    _require_few(sum(white.values()), MAX_WHITE, "white vectors in a step")
    if not white:
        raise UnsupportedError(f"The model has no white Gaussian input of {axis.size} entries.")
    if len(basis) + symmetry.vectors >= axis.size:
        raise UnsupportedError(
            f"The state and the constant vectors span all {axis.size} inputs, so there is "
            "nothing to reduce."
        )
    has_wall = problem.layout.split(np.isfinite([problem.low, problem.high]))
    if any(has_wall[name].any() for name in symmetry.large):
        raise UnsupportedError("A Box on a large part changes when the inputs are rotated.")
    return basis


def _spanning_constants(symmetry: Symmetry) -> Floats:
    """An entry of the state may be read only if the model itself singles out its direction."""
    found = dry_run(symmetry.axis, list(symmetry.q.values()))
    for node in symmetry.observed.values():
        found.number(node)
    state = set(symmetry.state.values())
    units = {node: x for node, x in found.units.items() if state.intersection(inputs_of([node]))}
    constants = [x for x in found.constants if not any(x is y for y in units.values())]
    _require_few(sum(map(len, constants)), _MAX_LISTED, "constant vectors")
    basis = basis_of(constants, np.zeros((0, symmetry.axis.size)))
    for node, own in units.items():
        if len(basis_of([own], basis)):
            raise Asymmetry(node, "reads single entries of the state")
    return basis


def _require_few(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(
            f"The model has {count:,} {what}, past the limit of {limit:,} for OrderParameters."
        )
