"""Run a function on any `concurrent.futures.Executor`, with its lambdas and its warnings.

Long work shows its progress.
"""

import contextlib
import functools
import math
import pickle
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, ParamSpec, TypeVar

import attrs
from tqdm import tqdm

from masterflow._errors import HELD_WARNINGS, warn, within_memory
from masterflow._model.values import invalid, packed
from masterflow._stop import REACTION_SECONDS, Stop

# How many tasks are under way at once. These are rules of thumb.
_FEWEST_TASKS = 4
_MOST_TASKS = 1024
_BYTES_UNDER_WAY = 2**29

_SECONDS_BEFORE_BAR = 2.0  # as the manual promises
_BARS: list[str] = []  # those that are open, shown or not
_STOPWATCH = threading.Lock()  # held by the one call that counts the seconds
P = ParamSpec("P")
T = TypeVar("T")


def is_in_task() -> bool:
    """Whether this code was handed to an executor."""
    return HELD_WARNINGS.get() is not None


def as_executor(value: Any, name: str) -> Any:
    """An executor, or None."""
    if not isinstance(value, Executor | None):
        raise invalid(
            name,
            "be a concurrent.futures.Executor, such as ProcessPoolExecutor(), or "
            "client.get_executor() for Dask",
            value,
        )
    return value


def _is_interactive() -> bool:
    """Whether output goes to a terminal or a notebook, and not to a log."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(label: str, unit: str, shown: bool | None, total: int = 0) -> Iterator[Any]:
    """By default it appears once the wait is long. A log gets its first and last line, if asked."""
    bar = tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=not total,
        mininterval=1.0 if _is_interactive() else math.inf,
        maxinterval=math.inf,
        leave=bool(shown),
        disable=is_in_task() or not _is_interactive() if shown is None else not shown,
        delay=0 if shown else _SECONDS_BEFORE_BAR,
    )
    _BARS.append(label)
    try:
        with bar:
            yield bar
    finally:
        _BARS.remove(label)


def _count_seconds(done: threading.Event) -> None:
    """A bar cannot do this, since tqdm draws only when work is reported to it."""
    seconds = 0
    width = 0
    while not done.wait(1.0):
        seconds += 1
        if not _BARS and seconds >= _SECONDS_BEFORE_BAR:
            width = sys.stderr.write(f"\rmasterflow: working, {seconds} s")
            sys.stderr.flush()
    if width:
        sys.stderr.write(f"\r{'':{width}}\r")


@contextlib.contextmanager
def _stopwatch() -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if not is_in_task() and _is_interactive() and _STOPWATCH.acquire(blocking=False):
            cleanup.callback(_STOPWATCH.release)
            done = threading.Event()
            thread = cleanup.enter_context(ThreadPoolExecutor(1))
            cleanup.callback(done.set)
            thread.submit(_count_seconds, done)
        yield


def watched(function: Callable[P, T]) -> Callable[P, T]:
    """A verb or a tool. Work that has no bar of its own shows a count of seconds."""
    return _stopwatch()(within_memory(function))


class _Parcel:
    """A value that is packed only if it leaves the process, and opened only where it is used."""

    def __init__(self, value: Any, data: bytes = b"") -> None:
        self.value = value
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        self.data = self.data or packed(self.value)
        return _Parcel, (None, self.data)

    def open(self, unpack: Callable[[bytes], Any]) -> Any:
        return unpack(self.data) if self.value is None else self.value


_unpack_once = functools.lru_cache(maxsize=1)(pickle.loads)  # all tasks of a job share their work


@attrs.frozen
class _Failure:
    """A task's exception, in a form that can leave the process.

    A ProcessPoolExecutor cannot send a class that a function defined. Worse, the whole pool breaks
    on an exception whose ``__init__`` does not take its ``args``.
    """

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        kind = type(error)
        trace = "".join(traceback.format_exception(error))
        # Its own way, as for an OSError; its attributes; or, if they do not travel, its text.
        forms: Any = error, (kind, error.args, vars(error)), (kind, [str(error)], {})
        for form in forms:
            with contextlib.suppress(Exception):
                data = packed(form)
                if str(_revived(data, trace).error) == str(error):
                    return _revived, (data, trace)
        return _revived, (packed(RuntimeError(f"{kind.__name__}: {error}")), trace)


def _revived(data: bytes, trace: str) -> _Failure:
    error = pickle.loads(data)
    if isinstance(error, tuple):
        kind, arguments, attributes = error
        error = kind.__new__(kind)
        error.args = arguments
        error.__setstate__(attributes)
    error.__cause__ = RuntimeError(f"On the worker:\n{trace}")
    return _Failure(error)


def _task(work: _Parcel, item: _Parcel, stop: Stop | None, name: str) -> tuple[Any, list[Warning]]:
    """``name`` is unique, since Dask would take equal tasks for one, though they may be random."""
    held: list[Warning] = []
    token = HELD_WARNINGS.set(held)
    try:
        with stop.heeded() if stop else contextlib.nullcontext():
            return work.open(_unpack_once)(item.open(pickle.loads)), held
    except Exception as error:
        return _Failure(error), []
    finally:
        HELD_WARNINGS.reset(token)


def outcome(future: Future[Any], place: str = "") -> Any:
    """The result of a task, after its warnings are issued here, each followed by ``place``."""
    result, held = future.result()
    if isinstance(result, _Failure):
        raise result.error
    for warning in held:
        warn(f"{warning}{place}", type(warning))
    return result


def as_finished(
    executor: Executor,
    work: Callable[[Any], Any],
    items: Sequence[Any],
    *,
    most: int = _MOST_TASKS,
    result_bytes: int = 0,
    stops_itself: bool = False,
) -> Generator[tuple[int, Future[Any]]]:
    """The position and the future of each ``work(item)``, as it ends.

    Tasks start only so far ahead of the oldest, which bounds the memory that they hold. Closing
    cancels those that wait, and interrupts those that run, unless the work ``stops_itself``.
    """
    parcel = _Parcel(work)
    sent = 0
    running: dict[Future[Any], int] = {}  # with their positions
    stop = None if stops_itself else Stop()
    try:
        while running or sent < len(items):
            room = max(_BYTES_UNDER_WAY // (len(parcel.data) + result_bytes + 1), _FEWEST_TASKS)
            oldest = next(iter(running.values()), sent)
            if sent < min(len(items), oldest + room, oldest + most):
                item = _Parcel(items[sent])
                running[executor.submit(_task, parcel, item, stop, uuid.uuid4().hex)] = sent
                sent += 1
            else:
                done, _ = wait(running, REACTION_SECONDS, FIRST_COMPLETED)  # or Ctrl-C is unheard
                for future in sorted(done, key=running.__getitem__):
                    yield running.pop(future), future
    finally:
        for future in running:
            future.cancel()
        if stop and running:
            stop.set()


def in_turn(
    executor: Executor | None,
    work: Callable[[Any], Any],
    items: Sequence[Any],
    place: Callable[[Any], str] = lambda _: "",
) -> Generator[tuple[int, Callable[[], Any]]]:
    """For each item, as its turn comes, its position and a call that gives ``work(item)``.

    The warnings that come back from an executor are followed by ``place(item)``.
    """
    if executor is None or is_in_task():  # a task must not wait for its own pool
        yield from enumerate(functools.partial(work, item) for item in items)
        return
    with contextlib.closing(as_finished(executor, work, items)) as tasks:
        for k, future in tasks:
            yield k, functools.partial(outcome, future, place(items[k]))
