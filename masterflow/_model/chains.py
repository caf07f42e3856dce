"""Data from finite Markov chains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError, within_memory
from masterflow._expression.direct import flattened
from masterflow._expression.graph import Node, Program
from masterflow._expression.guards import enforced
from masterflow._expression.traced import Traced, nodes_of
from masterflow._expression.tracing import PROBES, Probe, probe
from masterflow._model.draws import Draws, Fields, row_of
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_count, as_reals, as_weights, tolerance_of
from masterflow._model.labels import (
    Dimension,
    Dimensions,
    in_order,
    is_labelled,
    oriented,
    permutation,
    square,
)
from masterflow._model.measures import BuiltIn
from masterflow._model.tables import distinct
from masterflow._model.types import Formula, MatrixLike
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Floats, read_only
from masterflow._sources import Chain, Controlled
from masterflow._sources.sampler import SUM_TOLERANCE

MAX_CONTROLLED = 2**20  # states; the number of a transition must be exact as a float


def _as_transition(given: Any) -> Any:
    """A read-only CSR matrix whose rows sum to 1, with no stored zero."""
    matrix: Any = given if scipy.sparse.issparse(given) else as_reals(given, "transition")
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] > 0:
        raise ModelError(f"transition must be a square matrix; got shape {matrix.shape}.")
    matrix = scipy.sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix.data = as_reals(matrix.data, "transition")
    if (matrix.data < 0).any():
        raise invalid("transition", "hold probabilities", matrix.data.min())
    sums = matrix.sum(axis=1)
    is_wrong = abs(sums - 1) > tolerance_of(given, len(sums))
    if is_wrong.any():
        row = is_wrong.argmax()
        raise ModelError(
            f"Each row of transition must sum to 1; row {row} sums to {sums[row]:.12g}. Entry "
            "[i, j] is the probability of going from i to j."
        )
    matrix.data = read_only(matrix.data / np.repeat(sums, np.diff(matrix.indptr)))
    return matrix


def _as_ends(fields: Iterable[str]) -> tuple[str, ...]:
    names = () if isinstance(fields, str) else distinct(fields)
    if len(names) != 2:
        raise invalid("fields", "be two names, for X(n) and X(n + 1)", fields)
    return names


def _as_initial(initial: Any, states: pd.Index) -> Floats:
    """The law of X(0), from probabilities, or from one state's label or number."""
    count = len(states)
    if not np.ndim(initial):
        if is_labelled(states) and states.is_unique and states.isin([initial]).any():
            number = states.get_loc(initial)
            if initial != number and initial in range(count):
                raise ModelError(
                    f"initial={initial} may be the label of state {number}, or the number of the "
                    f"state that is labelled {states[initial]}. Give probabilities, as a Series "
                    "with those labels."
                )
            initial = number
        if as_count(initial, "initial") >= count:
            raise invalid("initial", f"be a state below {count}", initial)
        initial = np.arange(count) == initial
    initial = in_order(initial, [0], states, "initial", "transition")
    return as_weights(initial, "initial", count, normalised=True)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class MarkovChain(BuiltIn):
    """A finite Markov chain. Step n sees the states X(n) and X(n + 1), as integers.

    Parameters
    ----------
    transition
        A dense or sparse matrix; entry [i, j] is the probability of going from i to j. Labelled
        columns are put in the order of the rows, by which the states are numbered.
    initial
        The state X(0), by number or by label, or its probabilities. By default the chain starts in
        its stationary law.
    fields
        The names of X(n) and X(n + 1).

    Examples
    --------
    >>> mf.MarkovChain([[0.9, 0.1], [0.2, 0.8]], initial=0).fields
    ('current', 'following')
    """

    transition: Any
    initial: Floats | None
    fields: tuple[str, ...]
    _source: Chain
    _axes: Dimensions  # the labels of the states

    @within_memory
    def __init__(
        self,
        transition: MatrixLike,
        *,
        initial: ArrayLike | None = None,
        fields: Iterable[str] = ("current", "following"),
    ) -> None:
        names = _as_ends(fields)
        transition = oriented(transition, [names[0], "from"], [names[1], "to"])
        transition, axis = square(transition, "transition")
        if is_labelled(axis.labels):
            numbers = pd.RangeIndex(len(axis.labels))
            if permutation(axis.labels, numbers) is not None:  # the labels are the states
                transition = in_order(transition, [0, 1], numbers, "transition", "its states")
                axis = Dimension(None, numbers)
        matrix = _as_transition(transition)
        states = pd.RangeIndex(matrix.shape[0]) if axis.labels is None else axis.labels
        law = None if initial is None else _as_initial(initial, states)
        source = Chain(matrix.nnz, transition=matrix, initial=law)
        if law is None and len(source.classes) > 1:
            raise ModelError(
                f"This chain has {len(source.classes)} closed classes of states, so it has no "
                "single stationary law to start from. Give `initial`: a state, or probabilities."
            )
        as_given = matrix if scipy.sparse.issparse(transition) else read_only(matrix.toarray())
        self.__attrs_init__(as_given, law, names, source, (axis,))

    def _draw(self, draws: Draws) -> Fields:
        draws.note_fields({self.fields[0]: self._axes})
        ends = self._source.origins, self._source.transition.indices.astype(np.int64)
        return row_of(dict(zip(self.fields, ends, strict=True)), draws(self._source))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class ControlledChain(BuiltIn):
    """A finite chain whose transitions depend on the state, as under a policy that is learnt.

    Step n sees X(n) and X(n + 1), as integers, where X(n + 1) is drawn with the state s(n).

    Parameters
    ----------
    transition
        A function of ``current`` and of parts of the state, by name. It returns the probabilities
        of the following state. A member for which they are none becomes NaN.
    states
        Their number.
    initial
        The state X(0), or its probabilities.
    fields
        The names of X(n) and X(n + 1). The function may take the first in place of ``current``.

    Examples
    --------
    >>> def policy(current, w):
    ...     p = 1 / (1 + np.exp(-w))
    ...     return np.array([1 - p, p])
    >>> mf.ControlledChain(policy, states=2).fields
    ('current', 'following')
    """

    transition: Formula
    states: int
    initial: Floats
    fields: tuple[str, ...]
    _function: UserFunction

    @within_memory
    def __init__(
        self,
        transition: Formula,
        *,
        states: int,
        initial: ArrayLike = 0,
        fields: Iterable[str] = ("current", "following"),
    ) -> None:
        function = UserFunction(transition, f"The transition {brief(transition)}")
        states = as_count(states, "states", least=1)
        if states > MAX_CONTROLLED:
            raise UnsupportedError(f"{states:,} states are past the limit of {MAX_CONTROLLED:,}.")
        law = _as_initial(initial, pd.RangeIndex(states))
        self.__attrs_init__(transition, states, law, _as_ends(fields), function)

    def _draw(self, draws: Draws) -> Fields:
        row, parts = (None, []) if draws.state is None else self._row(draws.state)
        atom = draws(Controlled(self.states**2, initial=self.initial, row=row))
        draws.feeds[atom.node] = parts
        # The atom is current * states + following. The half keeps rounding away from the floor.
        current = np.floor((atom + 0.5) * (1 / self.states))
        # The clip changes nothing, but shows that an index is in range.
        following = np.clip(atom - self.states * current, 0, self.states - 1)
        ends = Traced(current, np.int64), Traced(following, np.int64)
        return dict(zip(self.fields, ends, strict=True))

    def _row(self, state: Mapping[str, Traced]) -> tuple[Program, list[Node]]:
        """The function, traced; and the parts that it takes."""
        function = self._function
        samples = (self.initial.argmax() + np.arange(float(PROBES))) % self.states
        current = Traced(Node("input", (), Probe(samples.view, atoms=self.states)), np.int64)
        offered = {**state, "current": current, self.fields[0]: current}
        try:
            taken = flattened(function.select(offered)).values()
        except ModelError:
            if state:
                raise
            raise ModelError(
                f"{function.label} reads the state, so these data exist only in an Ensemble. "
                "Observe their fields there, with MonteCarlo(paths=1)."
            ) from None
        read = nodes_of(x for x in taken if isinstance(x, Traced) and x is not current)
        parts = list(dict.fromkeys(read))
        row = function.trace_real(offered)
        first = probe([row.node])[0][0]
        is_law = first.min() >= 0 and abs(first.sum() - 1) <= SUM_TOLERANCE
        if first.shape != (self.states,) or not is_law:
            raise ModelError(
                f"{function.label} must return {self.states} probabilities that sum to 1; at the "
                f"start it gives {brief(first)}."
            )
        return Program.of([current.node, *parts], enforced([row.node])), parts
