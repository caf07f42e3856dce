"""Data measures: the law of the named fields x(n) that drive a rule."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType

import attrs
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError, within_memory
from masterflow._expression.dtypes import narrowed
from masterflow._expression.graph import Program, Shape
from masterflow._expression.guards import enforced
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws, Table, draw_row, signal_of
from masterflow._model.functions import LargeIntegers, UserFunction
from masterflow._model.inputs import (
    MAX_INPUT,
    as_count,
    as_optional_count,
    as_reals,
    as_seed,
)
from masterflow._model.labels import (
    Dimensions,
    is_labelled,
)
from masterflow._model.scipy_laws import as_distribution
from masterflow._model.tables import as_table, distinct
from masterflow._model.tabulation import Tabulation, fingerprints, tabulate
from masterflow._model.types import Formula, SciPyDistribution, TableLike
from masterflow._model.values import Declared, brief, keywords
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.filters import lattice_of
from masterflow._sources.sampler import FORGOTTEN
from masterflow._sources.sources import Cycle, DelayLine, Filter, Shuffle, StepCount
from masterflow._sources.stream import stretches_of
from masterflow._storing import storable

MAX_MEMORY = 10**7  # data that a signal remembers; each member runs through them before step 0
_ON_THE_CIRCLE = 1e-12  # a pole at 1 is found only to rounding
_Maker = Callable[[Shape, bool], DelayLine | Filter]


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

    def derive(self, **functions: Formula) -> DataMeasure:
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

    def filtered(
        self, field: str, *, b: ArrayLike = (1,), a: ArrayLike = (1,), name: str
    ) -> DataMeasure:
        """Add the field y, where ``sum(a[k] * y(n - k)) = sum(b[k] * u(n - k))``.

        That is `scipy.signal.lfilter` along time. It starts in its stationary law. It starts from
        zeros if u depends on a `Clock`, a `ControlledChain`, or a record or chain with a set start.

        Parameters
        ----------
        field
            The name of u. An array is filtered entry by entry.
        b, a
            The coefficients. The filter must be stable.
        name
            That of y.

        Examples
        --------
        >>> pulse = mf.Clock().derive(u=lambda n: n == 0)
        >>> pulse.filtered("u", a=[1, -0.5], name="y").sample(4).y.values
        array([1.   , 0.5  , 0.25 , 0.125])
        """
        b, a = _as_coefficients(b, "b"), _as_coefficients(a, "a")
        if not a[0]:
            raise ModelError(f"a[0] multiplies y(n), and must not be 0; got a={brief(a)}.")
        lattice = lattice_of(b, a)
        radii = abs(np.linalg.eigvals(lattice.rotation[:-1, :-1]) if lattice else np.roots(a))
        if (radius := radii.max(initial=0.0)) >= 1 - _ON_THE_CIRCLE:
            raise ModelError(
                f"The filter with a={brief(a)} is unstable: it has a pole of size {radius:.6g}, "
                "and all must be below 1. For y(n) = 0.9 y(n - 1) + u(n), give a=[1, -0.9]."
            )
        make = functools.partial(
            Filter, b=b / a[0], a=a / a[0], lattice=lattice, radii=radii.astype(float)
        )
        return self._with_signal(
            field, name, make, f"filtered({field!r}, b={brief(b)}, a={brief(a)}"
        )

    def delay_line(self, field: str, *, taps: int, name: str) -> DataMeasure:
        """Add the field ``(u(n), u(n - 1), ..., u(n - taps + 1))``. It starts as for `filtered`.

        Parameters
        ----------
        field
            The name of u. For an array, the taps are a new first axis.
        taps
            The number of values.
        name
            That of the new field.

        Examples
        --------
        >>> mf.Clock().delay_line("n", taps=2, name="x").sample(3).x.values.tolist()
        [[0, 0], [1, 0], [2, 1]]
        """
        taps = as_count(taps, "taps", least=1)
        make = functools.partial(DelayLine, taps=taps)
        return self._with_signal(field, name, make, f"delay_line({field!r}, taps={taps}")

    def _with_signal(self, field: str, name: str, make: _Maker, call: str) -> DataMeasure:
        if field not in self.fields:
            raise ModelError(f"field must be one of {list(self.fields)}; got {brief(field)}.")
        if not (isinstance(name, str) and name):
            raise ModelError(f"name must be that of the new field, such as 'x'; got {brief(name)}.")
        if (memory := make((), True).memory(FORGOTTEN)) > MAX_MEMORY:
            raise UnsupportedError(
                f"{call}) remembers {memory:,} data, past the limit of {MAX_MEMORY:,}.",
                "Write so slow a signal as a part of the state.",
            )
        if isinstance(self._draw(Draws())[field], LargeIntegers):
            raise ModelError(
                f"The integers in {field!r} pass 2**53. Derive floats from them first."
            )
        return _WithSignal(self, distinct([*self.fields, name]), field, make, call)

    @within_memory
    def sample(self, steps: int, *, seed: int | None = None) -> xr.Dataset:
        """One stretch of the data, as one member would see it, along the dimension ``step``.

        Parameters
        ----------
        steps
            The number of data.
        seed
            A whole number. By default one is drawn, and kept as the attribute ``seed``.

        Examples
        --------
        >>> mf.Trajectory({"x": [5, 6, 7]}, start=0).sample(4).x.values
        array([5, 6, 7, 5])
        """
        steps, seed = as_count(steps, "steps"), as_seed(seed, "seed")
        seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
        fields = self._draw(draws := Draws(state={}))
        if draws.symbols:
            raise UnsupportedError("These data hold symbols.", "Give them numbers.")
        if (size := steps * sum(x.size for x in fields.values())) > MAX_INPUT:
            raise UnsupportedError(f"{size:,} numbers are past the limit of {MAX_INPUT:,}.")
        program = Program.of(draws.nodes, [enforced([x.node])[0] for x in fields.values()])
        graph = attrs.evolve(draws.graph([], []), program=program)
        labels = dict(draws.axes)
        result = xr.Dataset(attrs={"seed": str(seed) if seed >= 2**63 else seed})
        for (name, x), (values,) in zip(
            fields.items(), stretches_of(graph, 1, steps, seed), strict=True
        ):
            if not isinstance(x, LargeIntegers):
                values = narrowed(values, x.dtype)
            result[name] = _along_steps(name, values, labels.get(f"the field {name!r}", ()))
        return storable(result if "step" in fields else result.assign_coords(step=np.arange(steps)))


def _as_coefficients(given: ArrayLike, name: str) -> Floats:
    values = np.atleast_1d(as_reals(given, name))
    if values.ndim > 1 or not values.size:
        raise ModelError(f"{name} must be a sequence of coefficients; got shape {values.shape}.")
    return values


def _along_steps(name: str, values: Array, axes: Dimensions) -> xr.DataArray:
    """With the labels of the field's own axes, where it has any."""
    dims = [f"{name}_dim_{k}" for k in range(values.ndim - 1)]
    coords = {
        dim: x.labels.to_flat_index().rename(dim)
        for dim, x in zip(dims, axes, strict=False)
        if is_labelled(x.labels)
    }
    return xr.DataArray(values, coords, ("step", *dims))


class BuiltIn(DataMeasure):
    """A measure that holds its fields, and writes `_draw`."""

    fields: tuple[str, ...] = ()

    def define(self) -> DataMeasure:
        """A built-in measure is its own definition."""
        return self


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Independent(BuiltIn):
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

    def __init__(
        self, /, *measures: DataMeasure, **distributions: Distribution | SciPyDistribution
    ) -> None:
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
class Empirical(BuiltIn):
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

    def __init__(self, table: TableLike, *, weights: ArrayLike | None = None) -> None:
        columns, chances, vars(self)["_labels"] = as_table(table, weights)
        self.__attrs_init__(columns, chances, tuple(columns))

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields(vars(self)["_labels"])
        return draw_row(draws, dict(self.table), self.weights)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Trajectory(BuiltIn):
    """Rows of a table in their recorded order, wrapping round.

    Parameters
    ----------
    table
        As for `Empirical`.
    start
        The position of the row that every member reads first. By default each has a random one.

    Examples
    --------
    >>> series = np.sin(np.arange(100))
    >>> mf.Trajectory({"x": series[:-1], "y": series[1:]}).fields
    ('x', 'y')
    """

    table: Mapping[str, Array]
    fields: tuple[str, ...] = attrs.field(repr=False)
    start: int | None = None

    def __init__(self, table: TableLike, *, start: int | None = None) -> None:
        columns, _, vars(self)["_labels"] = as_table(table)
        start, rows = as_optional_count(start, "start"), len(next(iter(columns.values())))
        if start is not None and start >= rows:
            raise ModelError(f"start must be the position of a row, below {rows:,}; got {start:,}.")
        self.__attrs_init__(columns, tuple(columns), start)

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields(vars(self)["_labels"])
        table = Table(dict(self.table))
        return table.row(draws(Cycle(len(table), start=self.start)))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Reshuffled(BuiltIn):
    """Rows of a table without replacement. Each member has a fresh order in every epoch.

    A minibatch takes the next rows, across the end of an epoch too.

    Parameters
    ----------
    table
        As for `Empirical`.

    Examples
    --------
    >>> epochs = mf.Reshuffled({"x": [1, 2, 3]}).sample(6).x.values.reshape(2, 3)
    >>> np.sort(epochs).tolist()
    [[1, 2, 3], [1, 2, 3]]
    """

    table: Mapping[str, Array]
    fields: tuple[str, ...] = attrs.field(repr=False)

    def __init__(self, table: TableLike) -> None:
        columns, _, vars(self)["_labels"] = as_table(table)
        self.__attrs_init__(columns, tuple(columns))

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        draws.note_fields(vars(self)["_labels"])
        table = Table(dict(self.table))
        return table.row(draws(Shuffle(len(table))))


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class Clock(BuiltIn):
    """The number n of the step, from 0: for change points and drifting targets.

    It counts steps, so all the data of a minibatch see the same n.

    Parameters
    ----------
    field
        Its name.

    Examples
    --------
    >>> data = mf.Independent(mf.Clock(), z=mf.Normal()).derive(target=lambda n: 2.0 * (n >= 2))
    >>> data.sample(4).target.values
    array([0., 0., 2., 2.])
    """

    field: str = "n"
    fields: tuple[str, ...] = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.field, str) and self.field):
            raise ModelError(f"field must be a name, such as 'n'; got {brief(self.field)}.")
        vars(self)["fields"] = (self.field,)

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        return {self.field: draws(StepCount())}


@attrs.frozen(slots=False, eq=False, repr=False)
class _WithSignal(BuiltIn):
    """A measure with a filter or a delay line on one of its fields."""

    base: DataMeasure
    fields: tuple[str, ...] = attrs.field()
    feed: str
    make: _Maker
    call: str

    def __repr__(self) -> str:
        return f"{self.base!r}.{self.call}, name={self.fields[-1]!r})"

    def _draw(self, draws: Draws) -> dict[str, Traced]:
        fields = self.base._draw(draws)
        return fields | {self.fields[-1]: signal_of(draws, fields[self.feed], self.make)}


@attrs.frozen(slots=False, eq=False, repr=False)
class _Derived(BuiltIn):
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
