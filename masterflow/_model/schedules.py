"""Schedules: the gain at each step."""

import abc
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.symbols import stand_in, symbols_in
from masterflow._model.inputs import as_count, as_real
from masterflow._model.values import Declared
from masterflow._numerics.arrays import Floats, Integers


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
    def __call__(self, step: Any) -> Any:
        """The gain that takes the state from ``step`` to ``step + 1``."""

    def _gains(self, steps: Integers) -> Floats:
        """The gains at many steps."""
        return np.array([as_real(self(n), f"{self!r}({n})") for n in steps.tolist()])


class _Vectorised(Schedule):
    """A schedule whose formula takes an array of steps too."""

    def _gains(self, steps: Integers) -> Floats:
        if type(self).__module__ != __name__:  # a user's subclass makes no such promise
            return super()._gains(steps)
        return np.asarray(self(steps), float)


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

    rate: float

    def __attrs_post_init__(self) -> None:
        if not symbols_in(self.rate):
            self._convert(as_real, "rate")

    def _gains(self, steps: Integers) -> Floats:
        if symbols_in(self.rate):
            return np.full(len(steps), stand_in(self.rate))
        return super()._gains(steps)

    def __call__(self, step: Any) -> Any:
        """The gain at a step, or at an array of steps."""
        return np.full(np.shape(step), self.rate) if np.ndim(step) else self.rate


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

    rate: float
    exponent: float = attrs.field(default=1.0, kw_only=True)
    offset: float = attrs.field(default=1.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self._convert(as_real, "rate", "exponent")
        self._convert(as_real, "offset", positive=True)

    def __call__(self, step: Any) -> Any:
        """The gain at a step, or at an array of steps."""
        gain = self.rate / np.add(step, self.offset) ** self.exponent
        return gain if np.ndim(step) else float(gain)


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

    rate: float
    every: int = attrs.field(kw_only=True)
    factor: float = attrs.field(default=0.5, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self._convert(as_real, "rate", "factor")
        self._convert(as_count, "every", least=1)

    def __call__(self, step: Any) -> Any:
        """The gain at a step, or at an array of steps."""
        with np.errstate(over="ignore"):
            gain = self.rate * self.factor ** np.floor_divide(step, self.every)
        if not np.isfinite(gain).all():
            raise ModelError(f"{self!r} overflows by step {np.max(step)}; use a factor below 1.")
        return gain if np.ndim(step) else float(gain)


@attrs.frozen(slots=False, repr=False)
class Averaging(_Vectorised):
    """The gain that turns ``Q = w - average`` into the mean of w(start), ..., w(n - 1)."""

    start: int

    def __call__(self, step: Any) -> Any:
        """The gain at a step, or at an array of steps."""
        return 1 / np.maximum(step - self.start + 1, 1)


def constant_rate(schedule: Schedule) -> float | None:
    """The gain, if it is known never to change."""
    if type(schedule) is Constant:
        return schedule.rate
    if type(schedule) is PowerLaw and schedule.exponent == 0:
        return schedule.rate
    if type(schedule) is Staircase and schedule.factor == 1:
        return schedule.rate
    return None
