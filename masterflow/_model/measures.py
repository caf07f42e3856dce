"""Data measures: the law of the named fields x(n) that drive a rule."""

from __future__ import annotations

import abc
import secrets
from collections.abc import Callable, Mapping
from types import MappingProxyType

import attrs
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, within_memory
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Distribution
from masterflow._model.draws import Draws, Fields, draw_row, length_of, row_of
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import (
    as_count,
    as_optional_count,
    as_seed,
)
from masterflow._model.labels import (
    Dimensions,
    is_labelled,
)
from masterflow._model.scipy_laws import as_distribution
from masterflow._model.signals import as_coefficients, signal_field, stable_filter
from masterflow._model.tables import as_table, distinct
from masterflow._model.tabulation import derived_field
from masterflow._model.types import Formula, SciPyDistribution, TableLike
from masterflow._model.values import Declared, brief, invalid, keywords
from masterflow._numerics.arrays import Array, Floats
from masterflow._sources import Cycle, DelayLine, Filter, Shuffle, StepCount
from masterflow._storing import storable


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
        measure = self.define()
        if not isinstance(measure, DataMeasure) or measure is self:
            requirement = "return another DataMeasure, such as Independent(x=Normal()).derive(...)"
            raise invalid(f"{type(self).__name__}.define", requirement, measure)
        return measure

    def _draw(self, draws: Draws) -> Fields:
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
            read = derived_field(
                UserFunction(function, f"The derived field {name!r}"), measure._draw
            )
            measure = _Extended(measure, fields, f"derive({name}={brief(function)})", read)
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
            The coefficients, which may be complex. The filter must be stable.
        name
            That of y.

        Examples
        --------
        >>> pulse = mf.Clock().derive(u=lambda n: n == 0)
        >>> pulse.filtered("u", a=[1, -0.5], name="y").sample(4).y.values
        array([1.   , 0.5  , 0.25 , 0.125])
        """
        b = as_coefficients(b, "b")
        a = as_coefficients(a, "a")
        call = f"filtered({field!r}, b={brief(b)}, a={brief(a)}, name={name!r})"
        return self._with_signal(field, stable_filter(b, a), name, call)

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
        call = f"delay_line({field!r}, taps={taps}, name={name!r})"
        return self._with_signal(field, DelayLine((), True, taps), name, call)

    def _with_signal(
        self, field: str, kind: DelayLine | Filter, name: str, call: str
    ) -> DataMeasure:
        if field not in self.fields:
            raise invalid("field", f"be one of {list(self.fields)}", field)
        read = signal_field(self._draw, field, kind, call)
        return _Extended(self, distinct([*self.fields, _as_name(name, "name")]), call, read)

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
        steps = as_count(steps, "steps")
        seed = as_seed(seed, "seed")
        if seed is None:
            seed = secrets.randbits(31)
        draws = Draws(state={})
        fields = self._draw(draws)
        result = xr.Dataset(attrs={"seed": str(seed) if seed >= 2**63 else seed})  # as netCDF can
        for name, values in draws.stretch(fields, steps, seed).items():
            dims = [f"{name}_dim_{k}" for k in range(values.ndim - 1)]
            result[name] = ("step", *dims), values
            axes = dict(draws.axes).get(f"the field {name!r}", ())
            for dim, (_, labels) in zip(dims, axes, strict=False):
                if is_labelled(labels):
                    result.coords[dim] = labels.to_flat_index().rename(dim)
        return storable(result if "step" in fields else result.assign_coords(step=np.arange(steps)))


def _as_name(value: str, name: str) -> str:
    if not (isinstance(value, str) and value):
        raise invalid(name, "be a name for the new field, such as 'x'", value)
    return value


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

    def _draw(self, draws: Draws) -> Fields:
        fields = {name: x for measure in self.measures for name, x in measure._draw(draws).items()}
        draws.note_fields({name: x._axes for name, x in self.distributions.items()})
        return fields | {name: x._draw(draws) for name, x in self.distributions.items()}


@attrs.frozen(slots=False, eq=False, repr=False)
class _Rows(BuiltIn):
    """A measure whose datum is a row of a table."""

    table: Mapping[str, Array]
    _axes: Mapping[str, Dimensions]
    fields: tuple[str, ...] = attrs.field(init=False, repr=False)

    @fields.default
    def _columns(self) -> tuple[str, ...]:
        return tuple(self.table)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Empirical(_Rows):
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

    weights: Floats | None

    def __init__(self, table: TableLike, *, weights: ArrayLike | None = None) -> None:
        self.__attrs_init__(*as_table(table, weights))

    def _draw(self, draws: Draws) -> Fields:
        draws.note_fields(self._axes)
        return draw_row(draws, self.table, self.weights)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Trajectory(_Rows):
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

    start: int | None

    def __init__(self, table: TableLike, *, start: int | None = None) -> None:
        columns, axes, _ = as_table(table)
        start = as_optional_count(start, "start")
        rows = length_of(columns)
        if start is not None and start >= rows:
            raise invalid("start", f"be the position of a row, below {rows:,}", start)
        self.__attrs_init__(columns, axes, start)

    def _draw(self, draws: Draws) -> Fields:
        draws.note_fields(self._axes)
        return row_of(self.table, draws(Cycle(length_of(self.table), start=self.start)))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Reshuffled(_Rows):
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

    def __init__(self, table: TableLike) -> None:
        columns, axes, _ = as_table(table)
        self.__attrs_init__(columns, axes)

    def _draw(self, draws: Draws) -> Fields:
        draws.note_fields(self._axes)
        return row_of(self.table, draws(Shuffle(length_of(self.table))))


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

    @fields.default
    def _one_field(self) -> tuple[str, ...]:
        return (_as_name(self.field, "field"),)

    def _draw(self, draws: Draws) -> Fields:
        return {self.field: draws(StepCount())}


@attrs.frozen(slots=False, eq=False, repr=False)
class _Extended(BuiltIn):
    """A measure with one more field: derived, filtered or delayed."""

    base: DataMeasure
    fields: tuple[str, ...]
    call: str  # that made it
    read: Callable[[Fields, Draws], Traced]

    def __repr__(self) -> str:
        return f"{self.base!r}.{self.call}"

    def _draw(self, draws: Draws) -> Fields:
        fields = self.base._draw(draws)
        return fields | {self.fields[-1]: self.read(fields, draws)}
