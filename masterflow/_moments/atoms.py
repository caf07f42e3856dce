"""The data of one step as weighted atoms: the moves of a chain, times nodes for fresh data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._averaging import Expectation, as_chain
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Node, Program
from masterflow._moments.affine_rule import AffineRule
from masterflow._numerics.arrays import Floats, Integers, ranks
from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import closed_classes
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.matrices import MAX_ENTRIES
from masterflow._problem import Diagnostic
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Chain, Cycle, Finite, RandomGraph, Source

MAX_MOVES = 1_000_000  # of all chains together, through one minibatch
SCRAMBLES = 4  # the independent parts of a sampled quadrature
_FAR = 1e3  # so far from the start, the slope of Q matters more than its constant


def require_entries(count: float, subject: str) -> None:
    """Refuse before the memory is taken."""
    if count > MAX_ENTRIES:
        raise UnsupportedError(
            f"{subject} would hold {count:,.0f} numbers, past the limit of {MAX_ENTRIES:,}."
        )


def _require_moves(count: int) -> None:
    if count > MAX_MOVES:
        raise UnsupportedError(
            f"In one step the chains of the data can take over {MAX_MOVES:,} paths, the limit."
        )


@attrs.frozen(eq=False, slots=False)
class Moves:
    """The ways in which all chains together get through a step. No chain is one with one state."""

    origins: Integers
    targets: Integers
    chances: Floats  # given the origin
    values: Floats  # (move, entry of the chains' sources)
    initial: Floats

    @classmethod
    def of(cls, chains: dict[Node, Chain | Cycle]) -> "Moves":
        """An array of one chain holds consecutive transitions."""
        origins = targets = np.zeros(1, int)
        chances, values = np.ones(1), np.zeros((1, 0))
        initial: Any = np.ones(1)
        for node, source in chains.items():
            matrix, law = (chain := as_chain(source)).transition, chain.initial
            _require_moves(len(origins) * chain.size)
            moves, current = np.divmod(np.arange(len(origins) * matrix.shape[0]), matrix.shape[0])
            origins, targets = (x[moves] * matrix.shape[0] for x in (origins, targets))
            origins, chances, values = origins + current, chances[moves], values[moves]
            for _ in range(node.size):
                _require_moves((counts := np.diff(matrix.indptr)[current]).sum())
                require_entries(counts.sum() * values.shape[1], "The paths of the data")
                moves = np.repeat(np.arange(len(counts)), counts)
                taken = matrix.indptr[current][moves] + ranks(counts)
                origins, targets, current = origins[moves], targets[moves], matrix.indices[taken]
                chances = chances[moves] * matrix.data[taken]
                values = np.column_stack([values[moves], taken])
            targets = targets + current
            initial = np.kron(initial, chain.stationary if law is None else law)
        return cls(origins, targets, chances, values, initial)

    @property
    def states(self) -> int:
        """Their number."""
        return len(self.initial)

    @functools.cached_property
    def transition(self) -> scipy.sparse.csr_array:
        """Entry [i, j] is the chance of going from i to j."""
        places = self.origins, self.targets
        return scipy.sparse.csr_array((self.chances, places), (self.states, self.states))

    @functools.cached_property
    def classes(self) -> list[Integers]:
        """The closed classes that can be reached."""
        return closed_classes(self.transition, np.flatnonzero(self.initial))

    @functools.cached_property
    def long_run(self) -> Floats:
        """The share of the time in each state. Classes of unknown weight count alike."""
        law = np.zeros(self.states)
        for own in self.classes:
            share = self.initial[own].sum() if self.is_long_run_known else 1.0
            law[own] = (share or 1.0) * stationary_law(self.transition[own][:, own])
        return np.asarray(law / law.sum())

    @property
    def is_long_run_known(self) -> bool:
        """Whether `long_run` has the right weight for each class."""
        held = sum(self.initial[own].sum() for own in self.classes)
        return len(self.classes) == 1 or held > 1 - 1e-14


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
        sources: dict[Node, Source],
        power: int,
        given: Sequence[Node] = (),
        points: Floats | None = None,
    ) -> "Nodes":
        """For products of up to ``power`` outputs, at some values of any given inputs."""
        finite = [x for node, x in sources.items() if isinstance(x, Finite) and not node.shape]
        if len(finite) == len(sources) and math.prod(x.size for x in finite) <= MAX_MOVES:
            nodes, weights = quadratures.tensor(
                [quadratures.atoms(x.probabilities) for x in finite]
            )
            return cls(nodes.T, weights)
        graph = RandomGraph(Program.of([*given, *sources], outputs), tuple(sources.values()))
        average = Expectation(
            RandomMap.of(graph), power, np.zeros((1, 0)) if points is None else points
        )
        (nodes, weights), found = average.choice.quadrature, average.check("a term over the data")
        return cls(nodes.T, weights, average.error, average.choice.is_sampled, tuple(found))

    def part(self, k: int | None) -> "Nodes":
        """One of the independent parts of sampled nodes; or else all."""
        if k is None or not self.is_sampled:
            return self
        values, weights = (np.array_split(x, SCRAMBLES)[k] for x in (self.values, self.weights))
        return attrs.evolve(self, values=values, weights=weights / weights.sum())


@attrs.frozen(eq=False, slots=False)
class Atoms:
    """Each move with each node in turn."""

    inputs: list[Node]  # the chains' sources, then the fresh ones
    moves: Moves
    nodes: Nodes

    @classmethod
    def of(
        cls,
        rule: AffineRule,
        moves: Moves | None,
        outputs: Sequence[Node],
        power: int,
        near: Floats,
    ) -> "Atoms":
        """For outputs of a rule's inputs, near one state. Without moves they read no chain."""
        chains, moves = (rule.chains, moves) if moves else ({}, Moves.of({}))
        read = rule.read_by(outputs).items()
        fresh = {k: x for k, x in read if isinstance(x, Source) and k not in rule.chains}
        spread = (1 + abs(near)) * np.random.default_rng(0).normal(size=len(near))
        some = moves.values[np.unique(np.linspace(0, len(moves.values) - 1, 4).astype(int))]
        points = [[*s, *x] for s in (near, near + spread, near + _FAR * spread) for x in some]
        nodes = Nodes.of(outputs, fresh, power, [*rule.state, *chains], np.array(points))
        return cls([*chains, *fresh], moves, nodes)

    def __len__(self) -> int:
        return len(self.moves.chances) * len(self.nodes.weights)

    def with_nodes(self, piece: slice) -> "Atoms":
        """Each move with some of the nodes, which keep their weights."""
        nodes = attrs.evolve(
            self.nodes, values=self.nodes.values[piece], weights=self.nodes.weights[piece]
        )
        return attrs.evolve(self, nodes=nodes)

    @functools.cached_property
    def move(self) -> Integers:
        """That of each atom."""
        return np.arange(len(self)) // len(self.nodes.weights)

    @functools.cached_property
    def values(self) -> Floats:
        """As (atom, entry of the inputs)."""
        require_entries(len(self) * sum(x.size for x in self.inputs), "The atoms of the data")
        fresh = np.tile(self.nodes.values, (len(self.moves.chances), 1))
        return np.hstack([self.moves.values[self.move], fresh])

    @property
    def weights(self) -> Floats:
        """The chance of each, given the state that it leaves."""
        return np.outer(self.moves.chances, self.nodes.weights).ravel()
