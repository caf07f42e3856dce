"""What a propagator is asked for."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Node, Program, inputs_of
from masterflow._expression.numpy_reader import evaluate, evaluate_rows
from masterflow._expression.scalars import in_scalars
from masterflow._expression.traced import Traced
from masterflow._model.layout import Layout
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._sources import RandomGraph

Verb = Literal["evolve", "stationary", "first_passage"]

# A point within this share of a step's size from an edge or a bound is on it: ten steps of 0.1
# from -1 have to reach 0.
ON_THE_EDGE = 1e-9
QUARTILES = (0.25, 0.75)
MAX_RECORDED = 100_000_000  # numbers in one result
_FEW_COMPONENTS = 16  # NumPy is slow along so short an axis, and takes them one by one
_SPARSER = (
    "Give `steps` as a sparser sequence, such as [10, 1000, 10**6], keep fewer parts, ask for "
    "fewer bins, quantiles or lags, or set covariance=False."
)


def require_room(numbers: int, remedy: str = _SPARSER) -> None:
    """Refuse a result that is too large, before any memory is taken."""
    if numbers > MAX_RECORDED:
        raise UnsupportedError(
            f"The result would hold {numbers:,} numbers, past the limit of {MAX_RECORDED:,}.",
            remedy,
        )


@attrs.frozen(eq=False, slots=False)
class Axis:
    """The cells ``[lower, upper)`` of one component."""

    name: str
    component: int
    edges: Floats
    typical_step: float

    @functools.cached_property
    def thresholds(self) -> Floats:
        """The edges, lowered so that a point which rounding left just short of one is on it."""
        return self.edges - ON_THE_EDGE * min(self.typical_step, np.diff(self.edges).min())


@attrs.frozen(eq=False)
class Interval:
    """The open interval in which one component stays until the first passage."""

    component: int
    low: float
    high: float

    def arc(self, low: float, high: float) -> tuple[float, ...]:
        """Its ends on the circle of a phase. It has none if it is all of that."""
        if self.low <= low and self.high >= high:
            return ()
        return max(self.low, low), min(self.high, high)

    def holds(self, value: Any, step: Any) -> Any:
        """The exit test: whether a value, reached by this signed step, is inside and on no bound.

        Both are arrays, or traced.
        """
        ahead = value + ON_THE_EDGE * step
        inside: Any = True
        if np.isfinite(self.low):
            inside = ahead > self.low
        if np.isfinite(self.high):
            inside = inside & (ahead < self.high)
        return inside


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Request:
    """A question about the quantities: the parts of the state, then the observables."""

    verb: Verb
    quantities: Layout
    graph: Program  # parts, the fields that are read -> observables
    fields: Program | None = None  # parts, the model's sources -> those fields
    lone_datum: RandomGraph | None = None  # the same, from the sources of just one datum
    field_names: tuple[str, ...] = ()
    steps: Integers | None = None  # increasing
    covariance: bool = False
    axes: tuple[Axis, ...] = ()
    leaves: tuple[Interval, ...] = ()
    wants_extent: bool = False  # bins will be chosen from the answer
    columns: Integers | None = None  # the components that are wanted, increasing; by default all
    is_local: bool = False  # the stationary law of the well that the start leads to
    names_parts: bool = False  # the user chose the kept parts
    is_trial: bool = False  # one point of a search, which checks only its winner
    quantiles: tuple[float, ...] = ()  # their levels, increasing
    lags: Integers | None = None  # of the autocovariances, increasing

    @functools.cached_property
    def levels(self) -> Floats:
        """Those of a law's quantiles: the user's, and the quartiles that give them a scale."""
        return np.union1d(self.quantiles, QUARTILES if self.quantiles else ())

    @functools.cached_property
    def is_asked(self) -> Array:
        """For each of the `levels`, whether it is the user's."""
        return np.isin(self.levels, self.quantiles)

    @functools.cached_property
    def observables(self) -> Program:
        """From the components of the state to those of the observables."""
        return in_scalars(self.graph)

    @functools.cached_property
    def reads_data(self) -> list[bool]:
        """For each observable."""
        inputs = self.graph.new_inputs()
        fields = set(inputs[len(self.quantities.shapes) - len(self.graph.outputs) :])
        return [not fields.isdisjoint(inputs_of([x])) for x in self.graph.inline(inputs)]

    @functools.cached_property
    def without_data(self) -> "Request":
        """With zeros for the observables that read the data."""
        if not self.fields:
            return self
        inputs = self.graph.new_inputs()
        pairs = zip(self.graph.inline(inputs), self.reads_data, strict=True)
        outputs = [constant(np.zeros(x.shape)) if reads else x for x, reads in pairs]
        graph = Program.of(inputs[: -len(self.fields.outputs)], outputs)
        return attrs.evolve(self, graph=graph, fields=None, lone_datum=None, field_names=())

    @functools.cached_property
    def of_state(self) -> "Request":
        """With all of the state kept, and no observable."""
        return attrs.evolve(self.without_data, columns=np.arange(self.state_size))

    @property
    def state_size(self) -> int:
        """The number of components that are no observables."""
        return self.quantities.size - self.graph.sizes[1]

    @functools.cached_property
    def kept(self) -> Integers:
        """As `columns`. A simulation records just these, and theory drops the others at the end."""
        return np.arange(self.quantities.size) if self.columns is None else self.columns

    @functools.cached_property
    def partners(self) -> Integers:
        """The place among the kept components of each one's other half; or its own place."""
        others = self.quantities.partners[self.kept]
        places = np.searchsorted(self.kept, others)
        return np.where(np.isin(others, self.kept), places, np.arange(len(others)))

    @property
    def crossed(self) -> int:
        """The number of kept components whose covariance is wanted. They come first."""
        return int(np.searchsorted(self.kept, self.state_size)) if self.covariance else 0

    @functools.cached_property
    def reported(self) -> Layout:
        """The quantities that are kept."""
        slices = self.quantities.slices
        shapes = self.quantities.shapes
        return Layout({name: x for name, x in shapes.items() if slices[name].start in self.kept})

    def narrowed(self, values: Floats) -> Floats:
        """The kept components of values as (..., component, sample)."""
        return values if self.columns is None else values[..., self.columns, :]

    @property
    def rows(self) -> int:
        """The number of laws that are asked for."""
        return len(self.steps) if self.verb == "evolve" and self.steps is not None else 1

    @property
    def last_step(self) -> int:
        """0 if no steps are asked for."""
        return 0 if self.steps is None else int(self.steps[-1])

    @property
    def is_binned(self) -> bool:
        """Whether there are bins, or will be."""
        return bool(self.axes) or self.wants_extent

    @property
    def needs_shape(self) -> bool:
        """Whether it asks for more of the law than its moments."""
        return self.is_binned or bool(self.quantiles)

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along each axis."""
        return tuple(len(axis.edges) - 1 for axis in self.axes)

    @property
    def volumes(self) -> Floats:
        """That of each cell."""
        widths = [np.diff(x.edges) for x in self.axes]
        return np.asarray(functools.reduce(np.multiply.outer, widths))

    @property
    def numbers(self) -> int:
        """Those in an answer, but for its bins."""
        each = 1 + len(self.quantiles) + (0 if self.lags is None else len(self.lags))
        return self.rows * (each * len(self.kept) + self.crossed**2)

    @property
    def slots(self) -> int:
        """The length of a histogram: all cells, then a slot for what is outside; 0 if unbinned."""
        return math.prod(self.cells) + 1 if self.axes else 0

    def measure(self, states: Floats) -> Floats:
        """All components, from states as (..., component, sample).

        Any fields that are read follow the state. If they are left out, they count as NaN.
        """
        if not self.graph.outputs:
            return states
        if missing := self.graph.sizes[0] - states.shape[-2]:
            unknown = np.full((*states.shape[:-2], missing, states.shape[-1]), np.nan)
            states = np.concatenate([states, unknown], axis=-2)
        if self.graph.sizes[0] > _FEW_COMPONENTS:
            rows = evaluate_rows(self.graph, states.mT.reshape(-1, self.graph.sizes[0]))
            observed = rows.reshape(*states.mT.shape[:-1], self.graph.sizes[1]).mT
        else:
            rows = np.moveaxis(states, -2, 0)
            observed = np.moveaxis(evaluate(self.observables, rows, rows.shape[1:]), 0, -2)
        return np.concatenate([states[..., : self.state_size, :], observed], axis=-2)

    def is_inside(self, states: Floats, step: float) -> Array:
        """Whether states, as (component, sample), are within `leaves`, for steps of this size."""
        inside = np.ones(states.shape[1], bool)
        values = self.measure(states) if self.leaves else states
        for interval, signed in itertools.product(self.leaves, {step, -step}):
            own = values[interval.component]
            inside &= np.isfinite(own) & interval.holds(own, signed)
        return inside

    def arrays(self, state: list[Node]) -> list[Node]:
        """The graphs of the quantities, from the inputs of `graph`."""
        parts = len(self.quantities.shapes) - len(self.graph.outputs)
        return state[:parts] + self.graph.inline(state)

    def components(self, state: list[Node], chosen: Iterable[int]) -> list[Traced]:
        """As `arrays`, for some components."""
        arrays = self.arrays(state)
        starts = np.cumsum([0, *(x.size for x in arrays)])
        components = []
        for k in chosen:
            own = np.searchsorted(starts, k, side="right") - 1
            components.append(Traced(arrays[own]).reshape(-1)[int(k - starts[own])])
        return components

    @functools.cached_property
    def stays_inside(self) -> Program:
        """From the parts after a step, and those before it, to whether it ends within `leaves`."""
        new = self.graph.new_inputs()
        old = self.graph.new_inputs()
        bounded = [x.component for x in self.leaves]
        now = self.components(new, bounded)
        before = self.components(old, bounded)
        inside = Traced(True)
        for interval, own, earlier in zip(self.leaves, now, before, strict=True):
            inside = inside & interval.holds(own, own - earlier)
        return Program.of(new + old, [inside.node])

    def slots_of(self, values: Floats) -> Integers:
        """The slot of each sample, as (row, sample), from values as (row, component, sample)."""
        inside = np.isfinite(values[:, : self.state_size]).all(axis=1)
        slot = np.zeros(inside.shape, np.int64)
        for axis, cells in zip(self.axes, self.cells, strict=True):
            cell = np.searchsorted(axis.thresholds, values[:, axis.component], side="right") - 1
            slot = slot * cells + cell
            inside &= (cell >= 0) & (cell < cells)
        return np.where(inside, slot, self.slots - 1)

    def histogram(self, values: Floats, weights: Floats | None = None) -> Array:
        """Each slot's count or weight, as (row, slot), from values as (row, component, sample)."""
        rows = len(values)
        slots = self.slots
        if not slots:
            return np.zeros((rows, 0), np.int64)
        flat = self.slots_of(values) + slots * np.arange(rows)[:, None]
        each = None if weights is None else np.broadcast_to(weights, flat.shape).ravel()
        return np.bincount(flat.ravel(), each, minlength=rows * slots).reshape(rows, slots)
