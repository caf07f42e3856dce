"""An allowance of work, in seconds of one core. They are counted, and never timed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_LEFT: ContextVar[list[float] | None] = ContextVar("left", default=None)


class OutOfWork(BaseException):
    """Like Ctrl-C, it passes through the handlers of a method that has other ways to try."""


def spend(calls: float, numbers: float) -> None:
    """Count calls into NumPy, each on so many numbers."""
    if left := _LEFT.get():
        left[0] -= calls * (1.5e-6 + 2e-9 * numbers)
        if left[0] < 0:
            raise OutOfWork


@contextlib.contextmanager
def allowance(seconds: float) -> Iterator[list[float]]:
    """Its one entry is what is left."""
    token = _LEFT.set(left := [seconds])
    try:
        yield left
    finally:
        _LEFT.reset(token)
