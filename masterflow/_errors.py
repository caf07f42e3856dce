"""The errors and warnings of the package."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
# The warnings of a task, which nobody would see on a worker.
HELD_WARNINGS: ContextVar[list[Warning] | None] = ContextVar("held", default=None)
# The frames of these packages, such as those of decorators, lie between ours and the user's.
_NOT_THE_USER = ("masterflow", "numpy", "contextlib", "functools")


class MasterflowError(Exception):
    """Base of every error that masterflow raises on purpose.

    Examples
    --------
    >>> issubclass(mf.ModelError, mf.MasterflowError)
    True
    """


class ModelError(MasterflowError, ValueError):
    """The parts of a model do not fit together, or a value is invalid.

    Examples
    --------
    >>> try:
    ...     mf.Constant(-0.1)
    ... except mf.ModelError as error:
    ...     print(error)
    rate must be a finite number, at least 0; got -0.1.
    """


class UnsupportedError(MasterflowError):
    """The method cannot treat the model, or a size is past a stated limit.

    Parameters
    ----------
    reasons
        Every cause, one sentence each. They are kept in the attribute ``reasons``.
    remedy
        What would work.

    Examples
    --------
    >>> mf.UnsupportedError(["The data are dependent."], "Use MonteCarlo.").reasons
    ('The data are dependent.',)
    """

    def __init__(self, reasons: str | Iterable[str], remedy: str = "") -> None:
        self.reasons = (reasons,) if isinstance(reasons, str) else tuple(reasons)
        super().__init__(self.reasons, remedy)

    def __str__(self) -> str:
        return " ".join([*self.reasons, self.args[1]]).strip()


class ConvergenceError(MasterflowError, RuntimeError):
    """The method was tried and failed, or there is no stationary law.

    Examples
    --------
    >>> runaway = mf.Ensemble(mf.rule(lambda w: 1.0), mf.Independent(), mf.Constant(0.1), initial=0)
    >>> try:
    ...     runaway.stationary(mf.FluidLimit())
    ... except mf.ConvergenceError as error:
    ...     print("no fixed point" in str(error))
    True
    """


class AccuracyWarning(UserWarning):
    """An answer comes with a caveat, such as diverged members or a heavy tail.

    Examples
    --------
    >>> import warnings
    >>> warnings.simplefilter("error", mf.AccuracyWarning)  # stop at the first doubt
    """


class PerformanceWarning(UserWarning):
    """A function runs uncompiled. The message names the operation that caused it.

    Examples
    --------
    >>> import warnings
    >>> warnings.simplefilter("ignore", mf.PerformanceWarning)  # slow is fine
    """


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the user's line. A check returns a `Diagnostic` instead."""
    # A filter on this very category is the user's. A wider one may be another thread's.
    is_filtered = any(
        kind is category and action in ("ignore", "error") and (not text or text.match(message))
        for action, text, kind, *_ in list(warnings.filters)
    )
    held = HELD_WARNINGS.get()
    if held is not None and not is_filtered:
        held.append(category(message))
        return
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def within_memory(function: Callable[P, T]) -> Callable[P, T]:
    """Limits are checked first, but a machine may have less memory than they allow."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return function(*arguments, **named)
        except MemoryError as error:
            cause = str(error) or "An allocation failed"
        raise UnsupportedError(  # outside the handler, whose frames hold the large arrays
            f"This needs more memory than there is. {cause.rstrip('.')}.",
            "Make the model or the request smaller.",
        )

    return guarded
