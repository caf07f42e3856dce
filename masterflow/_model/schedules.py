"""Schedules: the gain at each step."""

# mypy knows only converters that are plain functions, and no attrs.Converter.
# mypy: disable-error-code="misc"

import abc
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.symbols import stand_in, symbols_in
from masterflow._model.inputs import as_array, as_count, as_real, as_reals
from masterflow._model.labels import dimensions_of, is_labelled
from masterflow._model.values import Declared, brief, checked, invalid
from masterflow._numerics.arrays import Array, Floats, Integers

_OneOrMany = TypeVar("_OneOrMany", float, Array)
_REAL = checked(as_real)


class Schedule(Declared, abc.ABC):
    """The gain as a function of the step, which counts from 0.

    A subclass writes ``__call__``, which the library calls with one Python integer at a time.

    Examples
    --------
    >>> class SearchThenConverge(mf.Schedule):
    ...     def __call__(self, step):
    ...         return 0.1 if step < 100 else 10 / step
    >>> SearchThenConverge()(1000)
    0.01
    """

    @abc.abstractmethod
    def __call__(self, step: int) -> float:
        """The gain that takes the state from ``step`` to ``step + 1``."""

    def _gains(self, steps: Integers) -> Floats:
        """The gains at many steps."""
        name = repr(self)
        return np.array([as_real(self(n), f"{name}({n})") for n in steps.tolist()])

    def _require(self, steps: int) -> None:
        """Refuse a run that would outlast the schedule."""


def _like(step: _OneOrMany, gain: Any) -> _OneOrMany:
    """A plain number for one step."""
    return cast("_OneOrMany", gain if np.ndim(step) else np.asarray(gain).item())


def _as_rate(rate: float) -> float:
    return rate if symbols_in(rate) else as_real(rate, "rate")


class _Vectorised(Schedule):
    """A schedule whose formula takes an array of steps too."""

    def _gains(self, steps: Integers) -> Floats:
        if type(self).__module__ != __name__:  # a user's subclass makes no such promise
            return super()._gains(steps)
        return np.asarray(self(cast("int", steps)), float)


@attrs.frozen(slots=False, repr=False)
class Constant(_Vectorised):
    """The same gain at every step.

    Parameters
    ----------
    rate
        The gain; for `masterflow.symbolic`, it may be a SymPy expression.

    Examples
    --------
    >>> mf.Constant(0.05)(7)
    0.05
    """

    rate: float = attrs.field(converter=_as_rate)

    def _gains(self, steps: Integers) -> Floats:
        if symbols_in(self.rate):
            return np.full(len(steps), stand_in(self.rate))
        return super()._gains(steps)

    def __call__(self, step: _OneOrMany) -> _OneOrMany:
        """The gain at a step, or at an array of steps."""
        return _like(step, np.full(np.shape(step), self.rate))


@attrs.frozen(slots=False, repr=False)
class PowerLaw(_Vectorised):
    """The gain ``rate / (n + offset)**exponent``.

    Parameters
    ----------
    rate, exponent
        Numbers that are at least 0.
    offset
        A number above 0.

    Examples
    --------
    >>> mf.PowerLaw(2.0, offset=10)(0)
    0.2
    """

    rate: float = attrs.field(converter=_REAL)
    exponent: float = attrs.field(default=1.0, kw_only=True, converter=_REAL)
    offset: float = attrs.field(
        default=1.0, kw_only=True, converter=checked(as_real, positive=True)
    )

    def __call__(self, step: _OneOrMany) -> _OneOrMany:
        """The gain at a step, or at an array of steps."""
        return _like(step, self.rate / np.add(step, self.offset) ** self.exponent)


@attrs.frozen(slots=False, repr=False)
class Staircase(_Vectorised):
    """The gain ``rate * factor**(n // every)``.

    Parameters
    ----------
    rate
        The first gain.
    every
        The number of steps on each stair.
    factor
        The ratio of each gain to the one before.

    Examples
    --------
    >>> mf.Staircase(0.1, every=100)(250)
    0.025
    """

    rate: float = attrs.field(converter=_REAL)
    every: int = attrs.field(kw_only=True, converter=checked(as_count, least=1))
    factor: float = attrs.field(default=0.5, kw_only=True, converter=_REAL)

    def __call__(self, step: _OneOrMany) -> _OneOrMany:
        """The gain at a step, or at an array of steps."""
        with np.errstate(over="ignore"):
            gain = self.rate * self.factor ** np.floor_divide(step, self.every)
        if not np.isfinite(gain).all():
            raise ModelError(f"{self!r} overflows by step {np.max(step)}; use a factor below 1.")
        return _like(step, gain)


@attrs.frozen(slots=False, repr=False)
class Cosine(_Vectorised):
    """A linear warm-up, ``rate * (n + 1) / warmup``, then half a cosine from ``rate`` to ``final``.

    Parameters
    ----------
    rate
        The gain at the end of the warm-up.
    steps
        The step at which the gain reaches ``final``, where it stays. It counts the warm-up too.
    warmup
        A number of steps, below ``steps``.
    final
        The last gain.

    References
    ----------
    I. Loshchilov and F. Hutter, SGDR: stochastic gradient descent with warm restarts, ICLR (2017).

    Examples
    --------
    >>> mf.Cosine(0.4, steps=6, warmup=2)(np.arange(8)).round(3)
    array([0.2  , 0.4  , 0.4  , 0.341, 0.2  , 0.059, 0.   , 0.   ])
    """

    rate: float = attrs.field(converter=_REAL)
    steps: int = attrs.field(kw_only=True, converter=checked(as_count))
    warmup: int = attrs.field(default=0, kw_only=True, converter=checked(as_count))
    final: float = attrs.field(default=0.0, kw_only=True, converter=_REAL)

    def __attrs_post_init__(self) -> None:
        if self.steps <= self.warmup:
            raise ModelError(
                f"steps counts the warm-up too, so it must be above warmup={self.warmup}; got "
                f"{self.steps}."
            )

    def __call__(self, step: _OneOrMany) -> _OneOrMany:
        """The gain at a step, or at an array of steps."""
        n = np.asarray(step, float)
        done = np.minimum((n - self.warmup) / (self.steps - self.warmup), 1)
        falling = self.final + (self.rate - self.final) * (1 + np.cos(np.pi * done)) / 2
        rising = self.rate * (n + 1) / max(self.warmup, 1)
        return _like(step, np.where(n < self.warmup, rising, falling))


@attrs.frozen(slots=False, repr=False)
class _Function(Schedule):
    """A user's function of the step."""

    function: Callable[[int], Any]

    def __repr__(self) -> str:
        return brief(self.function)

    def __call__(self, step: Any) -> Any:
        return self.function(step)


@attrs.frozen(slots=False, eq=False, repr=False)
class _Listed(_Vectorised):
    """A user's array of gains."""

    gains: Floats

    def __repr__(self) -> str:
        return brief(self.gains)

    def __call__(self, step: Any) -> Any:
        self._require(np.max(step, initial=0) + 1)
        return self.gains[step]

    def _require(self, steps: int) -> None:
        if steps > len(self.gains):
            raise ModelError(
                f"The schedule is an array of {len(self.gains):,} gains, one for each step, and "
                f"{steps:,} steps are asked for. Give a longer array or a function of the step. "
                "For one gain per component, use rule.preconditioned."
            )


@attrs.frozen(slots=False, repr=False)
class Averaging(_Vectorised):
    """The gain that turns ``Q = w - average`` into the mean of w(start), ..., w(n - 1).

    With a ``decay``, it makes the exponential moving average that begins at w(start).
    """

    start: int
    decay: float | None

    def __call__(self, step: Any) -> Any:
        """The gain at a step, or at an array of steps."""
        if self.decay is None:
            return 1 / np.maximum(step - self.start + 1, 1)
        follows = np.less_equal(step, self.start) & (self.start > 0)  # at 0 the two are equal
        return np.where(follows, 1.0, 1 - self.decay)


@attrs.frozen(slots=False, repr=False)
class Changes(_Vectorised):
    """With Q = 1, a part that holds the gain of another schedule, up to its ``last`` step."""

    held: Schedule
    last: int

    def values(self, steps: Integers) -> Floats:
        """Those of the part."""
        return self.held._gains(np.minimum(steps, self.last))

    def __call__(self, step: Any) -> Any:
        return self.values(step + 1) - self.values(step)


def as_schedule(value: Any, name: str) -> Schedule:
    """From a number, a function of the step or an array of gains."""
    if isinstance(value, Schedule):
        return value
    if symbols_in(value):
        return Constant(value)
    if callable(value):
        try:
            first = value(0)
        except Exception as error:
            raise ModelError(
                f"{name} must give the gain for one step n, from n = 0 on; but {brief(value)}(0) "
                f"raised {type(error).__name__}: {error}"
            ) from error
        as_real(first, f"{name}(0)")
        return _Function(value)
    array = as_array(value, name)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size:
        raise invalid(
            name,
            "be a number, a function of the step, an array with one gain for each step, or a "
            "Schedule such as PowerLaw(0.1)",
            value,
        )
    if not array.ndim:
        return Constant(as_real(array, name))
    for _, labels in dimensions_of(value):
        if is_labelled(labels):
            advice = "Give its values alone, or a dict for one schedule per part."
            raise invalid(
                f"The labels of {name}", "be the steps 0, 1, 2, ...", list(labels), advice
            )
    gains = as_reals(array, name)
    as_real(gains.min(), f"{name}[{gains.argmin()}]")  # none may be negative
    return _Listed(gains)


def constant_rate(schedule: Schedule) -> float | None:
    """The gain, if it is known never to change. A user's subclass may change it in any way."""
    if type(schedule) is Constant:
        return schedule.rate
    if type(schedule) is PowerLaw and schedule.exponent == 0:
        return schedule.rate
    if type(schedule) is Staircase and schedule.factor == 1:
        return schedule.rate
    if type(schedule) is Averaging and schedule.decay is not None and not schedule.start:
        return 1 - schedule.decay
    return None
