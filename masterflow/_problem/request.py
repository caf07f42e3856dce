"""What a propagator is asked for."""

import functools
import itertools
import math
from typing import Any, Literal

import attrs
import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.batch import evaluate
from masterflow._expression.graph import Node, Program
from masterflow._expression.traced import Traced
from masterflow._model.layout import Layout
from masterflow._numerics.arrays import Array, Floats, Integers

Verb = Literal["evolve", "stationary", "first_passage"]

# A point within this share of a step's size from an edge or a bound is on it: ten steps of 0.1
# from -1 have to reach 0.
ON_THE_EDGE = 1e-9
MAX_RECORDED = 100_000_000  # numbers in one result
_SPARSER = (
    "Give `steps` as a sparser sequence, such as [10, 1000, 10**6], ask for fewer bins, or set "
    "covariance=False."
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

    def holds(self, value: Any, step: Any) -> Any:
        """The exit test: whether a value, reached by this signed step, is inside and on no bound.

        Both are arrays, or traced.
        """
        ahead = value + ON_THE_EDGE * step
        above = ahead > self.low if np.isfinite(self.low) else True
        return above & (ahead < self.high) if np.isfinite(self.high) else above


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Request:
    """A question about the quantities: the parts of the state, then the observables."""

    verb: Verb
    quantities: Layout
    observables: Program  # state -> the observables' components
    steps: Integers | None = None  # increasing
    covariance: bool = False
    axes: tuple[Axis, ...] = ()
    leaves: tuple[Interval, ...] = ()
    wants_extent: bool = False  # bins will be chosen from the answer

    @property
    def rows(self) -> int:
        """The number of laws that are asked for."""
        return len(self.steps) if self.verb == "evolve" and self.steps is not None else 1

    @property
    def is_binned(self) -> bool:
        """Whether there are bins, or will be."""
        return bool(self.axes) or self.wants_extent

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along each axis."""
        return tuple(len(axis.edges) - 1 for axis in self.axes)

    @property
    def volumes(self) -> Floats:
        """That of each cell."""
        return np.asarray(
            functools.reduce(np.multiply.outer, (np.diff(x.edges) for x in self.axes))
        )

    @property
    def slots(self) -> int:
        """The length of a histogram: all cells, then a slot for what is outside; 0 if unbinned."""
        return math.prod(self.cells) + 1 if self.axes else 0

    def measure(self, states: Floats) -> Floats:
        """All components, from states as (..., component, sample)."""
        if not self.observables.outputs:
            return states
        rows = np.moveaxis(states, -2, 0)
        observed = evaluate(self.observables, rows, rows.shape[1:])
        return np.concatenate([states, np.moveaxis(observed, 0, -2)], axis=-2)

    def is_inside(self, states: Floats, step: float) -> Array:
        """Whether states, as (component, sample), are within `leaves`, for steps of this size."""
        inside = np.ones(states.shape[1], bool)
        values = self.measure(states) if self.leaves else states
        for interval, signed in itertools.product(self.leaves, {step, -step}):
            own = values[interval.component]
            inside &= np.isfinite(own) & interval.holds(own, signed)
        return inside

    def stays_inside(self, new: list[Node], old: list[Node]) -> Node:
        """The graph of whether the step from ``old`` to ``new`` ends within `leaves`."""
        now, before = (Traced(state + self.observables.inline(state)) for state in (new, old))
        inside = Traced(True)
        for interval in self.leaves:
            own = now[interval.component]
            inside = inside & interval.holds(own, own - before[interval.component])
        return inside.flat[0]

    def slots_of(self, values: Floats) -> Integers:
        """The slot of each sample, as (row, sample), from values as (row, component, sample)."""
        inside = np.isfinite(values[:, : self.observables.inputs]).all(axis=1)
        slot = np.zeros(inside.shape, np.int64)
        for axis, cells in zip(self.axes, self.cells, strict=True):
            cell = np.searchsorted(axis.thresholds, values[:, axis.component], side="right") - 1
            slot, inside = slot * cells + cell, inside & (cell >= 0) & (cell < cells)
        return np.where(inside, slot, self.slots - 1)

    def histogram(self, values: Floats, weights: Floats | None = None) -> Array:
        """Each slot's count or weight, as (row, slot), from values as (row, component, sample)."""
        rows, slots = len(values), self.slots
        if not slots:
            return np.zeros((rows, 0), np.int64)
        flat = self.slots_of(values) + slots * np.arange(rows)[:, None]
        each = None if weights is None else np.broadcast_to(weights, flat.shape).ravel()
        return np.bincount(flat.ravel(), each, minlength=rows * slots).reshape(rows, slots)
