"""Data measures: the law of the named fields x(n) that drive a rule."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, within_memory
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Distribution, as_distribution
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_count, as_reals, as_weights, tolerance_of
from masterflow._model.labels import (
    Dimension,
    aligned,
    in_order,
    is_labelled,
    oriented,
    permutation,
    square,
)
from masterflow._model.sources import Chain, Cycle, Draws, Table, draw_row
from masterflow._model.tables import as_table, distinct
from masterflow._model.tabulation import Tabulation, fingerprints, tabulate
from masterflow._model.values import Declared, brief, keywords, read_only
from masterflow._numerics.arrays import Array, Floats


class DataMeasure(Declared, abc.ABC):
    """The law of the data: named fields, which a rule takes as arguments.

    A subclass writes `define`, and so works with every propagator.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal()).derive(y=lambda x: 2 * x)
    >>> data.fields
    ('x', 'y')
    """

    @abc.abstractmethod
    def define(self) -> DataMeasure:
        """The same law, built from other measures. It is called often, and must not be random."""

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields."""
        return self._definition().fields

    def _definition(self) -> DataMeasure:
        if not isinstance(measure := self.define(), DataMeasure) or measure is self:
            raise ModelError(
                f"{type(self).__name__}.define must return another DataMeasure, such as "
                f"Independent(x=Normal()).derive(...); got {brief(measure)}."
            )
        return measure

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        """One datum, as a function of sources."""
        return self._definition()._draw(draws)

    def derive(self, **functions: Callable[..., Any]) -> DataMeasure:
        """Add fields that are functions of the others.

        On finite data a function is tabulated once, so it may be any Python at no cost in speed.

        Parameters
        ----------
        **functions
            For each new field, a function of one sample, which takes fields by name. It may take
            the fields that are derived before it.

        Examples
        --------
        >>> features = np.eye(2)
        >>> chain = mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]])
        >>> chain.derive(phi=lambda current: features[current]).fields
        ('current', 'following', 'phi')
        """
        measure = self
        for name, function in functions.items():
            fields = distinct([*measure.fields, name])
            formula = UserFunction(function, f"The derived field {name!r}")
            tabulation = tabulate(formula, measure._draw(draws := Draws()), draws)
            measure = _Derived(measure, fields, formula, tabulation)
        return measure


class _BuiltIn(DataMeasure):
    """A measure that holds its fields, and writes `_draw`."""

    fields: tuple[str, ...] = ()

    def define(self) -> DataMeasure:
        """A built-in measure is its own definition."""
        return self


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Independent(_BuiltIn):
    """Fields, and whole measures, that are independent of one another.

    Parameters
    ----------
    *measures
        Measures whose fields are all taken over.
    **distributions
        For each further field, its distribution. It is drawn afresh at each step.

    Examples
    --------
    >>> mf.Independent(x=mf.Normal(std=2), noise=mf.Uniform(low=-1)).fields
    ('x', 'noise')
    """

    measures: tuple[DataMeasure, ...]
    distributions: Mapping[str, Distribution]
    fields: tuple[str, ...]

    def __init__(self, /, *measures: DataMeasure, **distributions: Any) -> None:
        for measure in measures:
            if not isinstance(measure, DataMeasure):
                raise ModelError(
                    f"Got {brief(measure)} where a DataMeasure belongs. A distribution needs a "
                    "name: Independent(x=Normal())."
                )
        named = {k: as_distribution(x, f"The field {k!r}") for k, x in distributions.items()}
        fields = distinct([*(name for measure in measures for name in measure.fields), *named])
        self.__attrs_init__(measures, MappingProxyType(named), fields)

    def __repr__(self) -> str:
        given = [*map(repr, self.measures), keywords(self.distributions)]
        return f"Independent({', '.join(filter(None, given))})"

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        fields = {name: x for measure in self.measures for name, x in measure._draw(draws).items()}
        draws.note_fields({name: x._axes for name, x in self.distributions.items()})
        return fields | {name: x._draw(draws) for name, x in self.distributions.items()}


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Empirical(_BuiltIn):
    """Rows of a table, drawn with replacement.

    Parameters
    ----------
    table
        A mapping of arrays (rows first), a DataFrame or a Dataset. Each column is a field.
    weights
        The relative chance of each row. By default all are equal.

    Examples
    --------
    >>> mf.Empirical({"x": [[1, 0], [1, 1], [1, 2]], "y": [0.1, 0.9, 2.1]}).fields
    ('x', 'y')
    """

    table: Mapping[str, Array]
    weights: Floats | None
    fields: tuple[str, ...] = attrs.field(repr=False)

    def __init__(self, table: Any, *, weights: ArrayLike | None = None) -> None:
        columns, chances, vars(self)["_labels"] = as_table(table, weights)
        self.__attrs_init__(columns, chances, tuple(columns))

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields(vars(self)["_labels"])
        return draw_row(draws, dict(self.table), self.weights)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Trajectory(_BuiltIn):
    """Rows of a table in their recorded order, from a random start, wrapping round.

    Parameters
    ----------
    table
        As for `Empirical`.

    Examples
    --------
    >>> series = np.sin(np.arange(100))
    >>> mf.Trajectory({"x": series[:-1], "y": series[1:]}).fields
    ('x', 'y')
    """

    table: Mapping[str, Array]
    fields: tuple[str, ...] = attrs.field(repr=False)

    def __init__(self, table: Any) -> None:
        columns, _, vars(self)["_labels"] = as_table(table)
        self.__attrs_init__(columns, tuple(columns))

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields(vars(self)["_labels"])
        table = Table(dict(self.table))
        return table.row(draws(Cycle(len(table))))


@within_memory
def _as_transition(given: Any) -> Any:
    """A read-only CSR matrix whose rows sum to 1, with no stored zero."""
    matrix: Any = given if scipy.sparse.issparse(given) else as_reals(given, "transition")
    if matrix.dtype.kind == "c":
        raise ModelError("transition must hold probabilities; got complex numbers.")
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] > 0:
        raise ModelError(f"transition must be a square matrix; got shape {matrix.shape}.")
    matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if (as_reals(matrix.data, "transition") < 0).any():
        raise ModelError(f"transition must hold probabilities; got {matrix.data.min()}.")
    sums = matrix.sum(axis=1)
    if (wrong := np.flatnonzero(abs(sums - 1) > tolerance_of(given, len(sums)))).size:
        raise ModelError(
            f"Each row of transition must sum to 1; row {wrong[0]} sums to {sums[wrong[0]]:.12g}. "
            "Entry [i, j] is the probability of going from i to j."
        )
    matrix.data = read_only(matrix.data / np.repeat(sums, np.diff(matrix.indptr)))
    return matrix


def _number_of(state: Any, labels: Any) -> Any:
    """A state that is given by its label, as its number."""
    if not is_labelled(labels) or not labels.is_unique or not labels.isin([state]).any():
        return state
    number = labels.get_loc(state)
    if state != number and state in range(len(labels)):
        raise ModelError(
            f"initial={state} may be the label of state {number}, or the number of the state that "
            f"is labelled {labels[state]}. Give probabilities, as a Series with those labels."
        )
    return number


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class MarkovChain(_BuiltIn):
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
    _source: Chain = attrs.field(repr=False)

    @within_memory
    def __init__(
        self,
        transition: Any,
        *,
        initial: ArrayLike | None = None,
        fields: Iterable[str] = ("current", "following"),
    ) -> None:

        if isinstance(fields, str) or len(names := distinct(fields)) != 2:
            raise ModelError(f"fields must be two names, for X(n) and X(n + 1); got {fields!r}.")
        transition = oriented(transition, [names[0], "from"], [names[1], "to"])
        transition, axis = square(transition, "transition")
        numbers = (
            Dimension(None, pd.RangeIndex(len(axis.labels))) if is_labelled(axis.labels) else axis
        )
        if permutation(axis.labels, numbers.labels) is not None:  # the labels are the states
            transition, axis = in_order(transition, numbers, "", ""), numbers
        matrix = _as_transition(transition)
        states, law = matrix.shape[0], None
        vars(self)["_axes"] = (axis,)
        if initial is not None and np.ndim(initial) == 0:
            initial = _number_of(initial, axis.labels)
            if as_count(initial, "initial") >= states:
                raise ModelError(f"initial must be a state below {states}; got {brief(initial)}.")
            initial = np.arange(states) == initial
        if initial is not None:
            order = Dimension(None, pd.RangeIndex(states) if axis.labels is None else axis.labels)
            initial = aligned(initial, "initial", (order,), "transition")
            law = as_weights(initial, "initial", states, normalised=True)
        source = Chain(matrix.nnz, transition=matrix, initial=law)
        if law is None and len(source.classes) > 1:
            raise ModelError(
                f"This chain has {len(source.classes)} closed classes of states, so it has no "
                "single stationary law to start from. Give `initial`: a state, or probabilities."
            )
        as_given = matrix if scipy.sparse.issparse(transition) else read_only(matrix.toarray())
        self.__attrs_init__(as_given, law, names, source)

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields({self.fields[0]: self._axes})
        ends = self._source.origins, self._source.transition.indices.astype(np.int64)
        return Table(dict(zip(self.fields, ends, strict=True))).row(draws(self._source))


@attrs.frozen(slots=False, eq=False, repr=False)
class _Derived(_BuiltIn):
    """A measure with one more field."""

    base: DataMeasure
    fields: tuple[str, ...]
    function: UserFunction
    tabulation: Tabulation | None

    def __repr__(self) -> str:
        return f"{self.base!r}.derive({keywords({self.fields[-1]: self.function.function})})"

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        first = len(draws.nodes)
        fields = self.base._draw(draws)
        if self.tabulation is None:
            return fields | {self.fields[-1]: self.function.trace(fields)}
        draws.checks[self.tabulation] = self._check
        return fields | {self.fields[-1]: self.tabulation.read(fields, draws.nodes[first:])}

    def _check(self) -> str:
        """A complaint, if the function would no longer give its table."""
        assert self.tabulation
        if fingerprints(self.function.function) >= self.tabulation.fingerprints:
            return ""
        with contextlib.suppress(ModelError):
            now = tabulate(self.function, self.base._draw(draws := Draws()), draws)
            if now and np.array_equal(now.values, self.tabulation.values):
                return ""
        return (
            f"{self.function.label} was tabulated by derive, and something that it reads has "
            "changed since. It keeps the old values. Call derive again for the new ones."
        )
