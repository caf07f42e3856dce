"""What work costs, in seconds of one ordinary core.

Work is counted and never timed, so the same call makes the same choices on any machine. A method
states its cost from these prices before it starts, and its inner loops `spend` them as they run.
tests/benchmarks/auto.py compares the count with the clock.
"""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import attrs

ADDITION = 1e-10  # in machine code; `work_of` counts a program in these
DRAW = 2.5e-9  # a random number
CACHE_MISS = 4e-8  # a row of a large table
QUANTILE = 5e-7  # a sample through a quantile function of SciPy
PYTHON_CALL = 1e-5  # of a user's function that was not traced
NUMPY_CALL = 1.5e-6
NUMPY_ENTRY = 1.5e-9  # each number that such a call handles
PRODUCT = 6e-11  # a multiplication inside a product or a factorisation of dense matrices


def in_numpy(calls: float, numbers: float) -> float:
    """The cost of calls into NumPy, each on so many numbers."""
    return calls * (NUMPY_CALL + NUMPY_ENTRY * numbers)


def on_a_grid(factor: float, components: int) -> float:
    """The growth of work, by a factor for each further axis. Past 100 it might overflow a float."""
    return float(factor ** min(components - 1, 100))


class OutOfWork(BaseException):
    """Like Ctrl-C, it passes through the handlers of a method that has other ways to try."""


@attrs.define
class Meter:
    """The seconds that some work may take, and those that it has taken."""

    limit: float
    spent: float = 0.0

    @property
    def left(self) -> float:
        """Until the limit."""
        return self.limit - self.spent


_METER: ContextVar[Meter | None] = ContextVar("meter", default=None)


def spend(seconds: float) -> None:
    """Count work. Past the limit of the present meter it raises `OutOfWork`."""
    if meter := _METER.get():
        meter.spent += float(seconds)
        if meter.left < 0:
            raise OutOfWork


def seconds_left() -> float:
    """On the present meter."""
    meter = _METER.get()
    return meter.left if meter else math.inf


@contextlib.contextmanager
def counted_apart(limit: float = math.inf) -> Iterator[Meter]:
    """Work that no outer meter sees: a task on a worker, or what is cached between calls."""
    meter = Meter(limit)
    token = _METER.set(meter)
    try:
        yield meter
    finally:
        _METER.reset(token)


@contextlib.contextmanager
def counted(limit: float = math.inf) -> Iterator[Meter]:
    """Work with a limit of its own, which counts on any outer meter too."""
    outer = _METER.get()
    with counted_apart(min(limit, seconds_left())) as meter:
        try:
            yield meter
        except OutOfWork:
            meter.spent = max(meter.limit, 0.0)  # the piece that passed the limit was never done
            raise
        finally:
            if outer:
                outer.spent += meter.spent
