"""The data of one step as weighted atoms: the moves of a chain, times nodes for fresh data."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Expectation, as_chain
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Node, Program
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._moments.affine_rule import AffineRule
from masterflow._numerics.arrays import Floats, Integers, ranks
from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import closed_classes
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.matrices import MAX_ENTRIES
from masterflow._problem import Diagnostic
from masterflow._sources import Chain, Cycle, Finite, RandomGraph
from masterflow._sources.random_map import RandomMap

MAX_MOVES = 1_000_000  # of all chains together, through one minibatch
SCRAMBLES = 4  # the independent parts of a sampled quadrature, as `Expectation` makes them
EXACT = 1e-9  # the relative error at which `Expectation` stops refining; it counts as none
_FAR = 1e3  # so far from the start, the slope of Q matters more than its constant
_ROUNDING = 1e-14  # of a chance
_NOTHING = np.zeros((1, 0))  # one row of no inputs


def require_entries(count: float, subject: str) -> None:
    """Refuse before the memory is taken."""
    if count > MAX_ENTRIES:
        raise UnsupportedError(
            f"{subject} would hold {count:,.0f} numbers, past the limit of {MAX_ENTRIES:,}."
        )


def require_finite(*arrays: Floats) -> None:
    """For terms of Q at the atoms."""
    if not all(np.isfinite(x).all() for x in arrays):
        raise UnsupportedError("Q is inf or NaN for some data, so the state has no moments.")


def _require_moves(count: int) -> None:
    if count > MAX_MOVES:
        raise UnsupportedError(
            f"In one step the chains of the data can take over {MAX_MOVES:,} paths, the limit."
        )


@attrs.frozen(eq=False, slots=False)
class Moves:
    """The paths by which all chains together get through a step."""

    origins: Integers
    targets: Integers
    chances: Floats  # given the origin
    values: Floats  # (move, entry of the chains' sources)
    initial: Floats  # the law of the state at step 0

    @classmethod
    def of(cls, chains: dict[Node, Chain | Cycle]) -> "Moves":
        """An array of one chain holds consecutive transitions. No chain has just one state."""
        moves = cls(np.zeros(1, int), np.zeros(1, int), np.ones(1), _NOTHING, np.ones(1))
        for node, source in chains.items():
            moves = moves._joined(as_chain(source), node.size)
        return moves

    def _joined(self, chain: Chain, length: int) -> "Moves":
        """Each of these moves with each path of so many transitions of another chain."""
        matrix = chain.transition
        states = matrix.shape[0]
        _require_moves(len(self.chances) * chain.size)
        move, first = np.divmod(np.arange(len(self.chances) * states), states)
        last = first
        chances = self.chances[move]
        values = self.values[move]
        for _ in range(length):
            counts = np.diff(matrix.indptr)[last]
            _require_moves(counts.sum())
            require_entries(counts.sum() * values.shape[1], "The paths of the data")
            taken = matrix.indptr[last].repeat(counts) + ranks(counts)
            move = move.repeat(counts)
            first = first.repeat(counts)
            last = matrix.indices[taken]
            chances = chances.repeat(counts) * matrix.data[taken]
            values = np.column_stack([values.repeat(counts, axis=0), taken])
        law = chain.stationary if chain.initial is None else chain.initial
        initial: Any = np.kron(self.initial, law)
        origins = self.origins[move] * states + first
        return Moves(origins, self.targets[move] * states + last, chances, values, initial)

    @property
    def states(self) -> int:
        """Their number."""
        return len(self.initial)

    def matrix(self, weights: Floats) -> scipy.sparse.csr_array:
        """Entry [i, j] sums the weights of the moves from state i to state j."""
        return scipy.sparse.csr_array((weights, (self.origins, self.targets)), (self.states,) * 2)

    @functools.cached_property
    def transition(self) -> scipy.sparse.csr_array:
        """The `matrix` of the chances."""
        return self.matrix(self.chances)

    @functools.cached_property
    def _classes(self) -> list[Integers]:
        return closed_classes(self.transition, np.flatnonzero(self.initial))

    @property
    def is_long_run_known(self) -> bool:
        """Whether `long_run` has the right weight for each closed class."""
        held = sum(self.initial[states].sum() for states in self._classes)
        return len(self._classes) == 1 or held > 1 - _ROUNDING

    @functools.cached_property
    def long_run(self) -> Floats:
        """The share of the time in each state. Classes of unknown weight count alike."""
        law = np.zeros(self.states)
        for states in self._classes:
            share = self.initial[states].sum() if self.is_long_run_known else 1.0
            law[states] = (share or 1.0) * stationary_law(self.transition[states][:, states])
        return np.asarray(law / law.sum())

    @property
    def is_stationary(self) -> bool:
        """Whether the chain starts as it is in the long run."""
        return np.allclose(self.initial, self.long_run, 0, _ROUNDING)


@attrs.frozen(eq=False)
class Nodes:
    """A quadrature for fresh sources."""

    values: Floats  # (node, entry of the sources)
    weights: Floats
    error: float = 0.0  # relative
    is_sampled: bool = False
    diagnostics: tuple[Diagnostic, ...] = ()

    @classmethod
    def of(
        cls,
        outputs: Sequence[Node],
        sources: Mapping[Node, Any],
        power: int,
        given: Sequence[Node] = (),
        points: Floats = _NOTHING,
    ) -> "Nodes":
        """For products of up to ``power`` outputs, at some values of any given inputs."""
        finite = [x for node, x in sources.items() if isinstance(x, Finite) and not node.shape]
        if len(finite) == len(sources) and math.prod(x.size for x in finite) <= MAX_MOVES:
            rows = quadratures.tensor([quadratures.atoms(x.probabilities) for x in finite])
            return cls(rows.nodes.T, rows.weights)
        graph = RandomGraph(Program.of([*given, *sources], outputs), tuple(sources.values()))
        average = Expectation(RandomMap.of(graph), power, points)
        nodes, weights = average.choice.quadrature
        found = tuple(average.check("a term over the data"))
        return cls(nodes.T, weights, average.error, average.choice.is_sampled, found)


def law_of(outputs: Sequence[Node], sources: Mapping[Node, Any], power: int) -> Nodes:
    """A quadrature whose values are those of the outputs, for moments up to a power."""
    nodes = Nodes.of(outputs, sources, power)
    values = evaluate_rows(Program.of(list(sources), outputs), nodes.values)
    return attrs.evolve(nodes, values=values)


@attrs.frozen(eq=False, slots=False)
class DataAtoms:
    """Each move with each node in turn."""

    inputs: list[Node]  # the chains' sources, then the fresh ones
    moves: Moves
    nodes: Nodes

    @classmethod
    def of(
        cls, rule: AffineRule, moves: Moves, outputs: Sequence[Node], power: int, near: Floats
    ) -> "DataAtoms":
        """For outputs of a rule's inputs. The quadrature is chosen near one state, and far off."""
        chains = list(rule.chains) if moves.values.size else []
        fresh = {node: x for node, x in rule.read_by(outputs).items() if node not in chains}
        spread = (1 + abs(near)) * np.random.default_rng(0).normal(size=len(near))
        some = moves.values[np.unique(np.linspace(0, len(moves.values) - 1, 4).astype(int))]
        points = [np.append(near + k * spread, x) for k in (0, 1, _FAR) for x in some]
        nodes = Nodes.of(outputs, fresh, power, rule.state + chains, np.array(points))
        return cls([*chains, *fresh], moves, nodes)

    def __len__(self) -> int:
        return len(self.moves.chances) * len(self.nodes.weights)

    def with_nodes(self, piece: slice, factor: float = 1.0) -> "DataAtoms":
        """Each move with some of the nodes, whose weights are multiplied by a factor."""
        nodes = Nodes(self.nodes.values[piece], factor * self.nodes.weights[piece])
        return attrs.evolve(self, nodes=nodes)

    def scramble(self, k: int | None) -> "DataAtoms":
        """With just one of the independent parts of sampled nodes; or else with all."""
        if k is None or not self.nodes.is_sampled:
            return self
        length = len(self.nodes.weights) // SCRAMBLES
        piece = slice(k * length, (k + 1) * length)
        return self.with_nodes(piece, 1 / self.nodes.weights[piece].sum())

    @property
    def move(self) -> Integers:
        """That of each atom."""
        return np.arange(len(self)) // len(self.nodes.weights)

    @property
    def values(self) -> Floats:
        """As (atom, entry of the inputs)."""
        require_entries(len(self) * sum(x.size for x in self.inputs), "The atoms of the data")
        fresh = np.tile(self.nodes.values, (len(self.moves.chances), 1))
        return np.hstack([self.moves.values[self.move], fresh])

    @property
    def weights(self) -> Floats:
        """The chance of each, given the state that it leaves."""
        return np.outer(self.moves.chances, self.nodes.weights).ravel()
