"""Markov chains, as sources whose atoms are transitions."""

import functools
from collections.abc import Callable
from typing import Any, Self

import attrs
import numpy as np
import scipy

from masterflow._cost import counted_apart
from masterflow._expression.arrays import rows
from masterflow._expression.graph import Node, Program, Shape
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Floats, Integers, pieces, read_only
from masterflow._numerics.chains.mixing import mixing_time
from masterflow._numerics.chains.stationary import stationary_law
from masterflow._numerics.chains.structure import alias_table, closed_classes
from masterflow._sources.dependent import Dependent
from masterflow._sources.independent import Finite, columns_of, through_aliases
from masterflow._sources.lags import Transitions
from masterflow._sources.sampler import SUM_TOLERANCE, Memory, Sampler, in_turn

_MOST_FROZEN = 25_000_000  # transitions of a controlled chain that are written out: 300 MB

Move = Callable[[Node, Node], list[Node]]  # a state, a uniform number -> a transition, its end


def _walk(sampler: Sampler, shape: Shape, move: Move, start: Floats, is_stationary: bool) -> Any:
    """Consecutive transitions, from a state with the law ``start``."""
    current = now = Node("input")
    transitions = []
    for u in in_turn(Traced(sampler.uniform(shape)).reshape(-1), "a chain"):
        transition, current = move(current, u.node)
        transitions.append(Traced(transition))
    sampler.memory.append(Memory(now, current, Finite(len(start), start).sample, is_stationary))
    return np.stack(transitions) if shape else transitions[0]


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Chain(Finite, Dependent):
    """A chain with a fixed matrix: atom k is the k-th stored entry of that CSR matrix."""

    transition: Any
    initial: Floats | None  # None: the stationary law

    @functools.cached_property
    def origins(self) -> Integers:
        """The state from which each transition leaves."""
        return np.repeat(np.arange(self.transition.shape[0]), np.diff(self.transition.indptr))

    @functools.cached_property
    def classes(self) -> list[Integers]:
        """The closed classes of states that the chain can reach."""
        states = np.arange(self.transition.shape[0])
        start = states if self.initial is None else states[self.initial > 0]
        return closed_classes(self.transition, start)

    @functools.cached_property
    def stationary(self) -> Floats:
        """The stationary law of the states, if there is one closed class."""
        (states,) = self.classes
        law = np.zeros(self.transition.shape[0])
        with counted_apart():  # a second call finds it done, and must count the same
            law[states] = stationary_law(self.transition[states][:, states])
        return law

    @functools.cached_property
    def probabilities(self) -> Floats:
        """``pi_i P_ij``: the share of the time that each transition takes in the long run."""
        return np.asarray(self.stationary[self.origins] * self.transition.data)

    @property
    def is_stationary(self) -> bool:
        return self.initial is None

    def in_the_long_run(self) -> Self:
        chain = attrs.evolve(self, initial=None)
        vars(chain)["stationary"] = self.stationary  # of the class that this start leads to
        return chain

    def memory(self, tolerance: float) -> int:
        return mixing_time(self.transition, None, tolerance)

    def settling(self, tolerance: float) -> int:
        """The data after which it has forgotten its own start."""
        if self.initial is None:
            return 0
        return mixing_time(self.transition, self.initial[None], tolerance)

    def lags(self, *_: object) -> Transitions:
        matrix = self.transition
        return Transitions(
            self.origins, matrix.indices, matrix.data, self.stationary, *self.classes
        )

    def sample(self, sampler: Sampler, shape: Shape = (), *feed: Node) -> Any:
        """The alias method within the row of the current state, at a cost that ignores its size."""
        matrix = self.transition
        starts = matrix.indptr[:-1]
        counts = np.diff(matrix.indptr)
        aliases = np.column_stack([np.ones(self.size), np.arange(self.size)])
        highest = np.maximum.reduceat(matrix.data, starts)
        is_uneven = highest > np.minimum.reduceat(matrix.data, starts)
        for start, count in zip(starts[is_uneven], counts[is_uneven], strict=True):
            keep, alias = alias_table(matrix.data[start : start + count])
            aliases[start : start + count] = np.column_stack([keep, start + alias])
        aliases = read_only(aliases)
        extents = read_only(np.column_stack([starts, counts]).astype(float))
        targets = read_only(matrix.indices.astype(float))

        def move(current: Node, u: Node) -> list[Node]:
            first, choices = columns_of(extents, current)
            transition = through_aliases(aliases, u * choices, first)
            following = rows(targets, transition)
            sampler.ends[transition] = [(self.origins, current), (targets, following)]
            return [transition, following]

        law = self.stationary if self.initial is None else self.initial
        return _walk(sampler, shape, move, law, self.is_stationary)


def law_of(matrix: Any) -> Any:
    """The stationary law of a small dense matrix, traced or not, with one closed class."""
    states = len(matrix)
    return np.linalg.solve((np.eye(states) - matrix + 1).T, np.ones(states))


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Controlled(Finite, Dependent):
    """A chain that the state steers: the move from i to j is atom ``i * states + j``."""

    initial: Floats
    row: Program | None  # i, the parts that it is fed -> the law of j; None outside a model

    def rows_at(self, states: Integers, fed: Floats) -> Floats:
        """Rows of its matrix; each for its own values of the parts, or all for the same."""
        assert self.row
        fed = np.broadcast_to(fed, (len(states), fed.shape[-1]))
        laws = evaluate_rows(self.row, np.column_stack([states, fed]))
        return np.asarray(laws / laws.sum(axis=1, keepdims=True))

    def frozen(self, fed: Floats) -> "Chain | Controlled":
        """The chain at one value of the parts; or itself, if that is too large or not finite."""
        states = np.arange(len(self.initial))
        blocks = []
        entries = 0
        for own in pieces(len(states), 2**20 // len(states)):
            blocks.append(scipy.sparse.csr_array(self.rows_at(states[own], fed)))
            entries += blocks[-1].nnz
            if entries > _MOST_FROZEN or not np.isfinite(blocks[-1].data).all():
                return self
        return Chain(entries, transition=scipy.sparse.vstack(blocks, "csr"), initial=self.initial)

    def lags(self, rows: Integers, fed: Floats) -> Transitions:
        states = np.arange(len(self.initial))
        matrix = self.rows_at(states, fed)
        origins, targets = np.divmod(np.arange(self.size), len(states))
        return Transitions(origins, targets, matrix.ravel(), np.maximum(law_of(matrix), 0), states)

    def sample(self, sampler: Sampler, shape: Shape = (), *feed: Node) -> Any:
        def move(current: Node, u: Node) -> list[Node]:
            assert self.row
            row: Any = Traced(*self.row.inline([current, *feed]))
            below = np.cumsum(row)
            sampler.tests.append(((abs(below[-1] - 1) <= SUM_TOLERANCE) & (row.min() >= 0)).node)
            following = np.sum(below[:-1] <= Traced(u) * below[-1]).astype(float).node
            return [current * len(row) + following, following]

        return _walk(sampler, shape, move, self.initial, False)
