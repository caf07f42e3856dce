"""Run a function on any `concurrent.futures.Executor`, with its lambdas and its warnings.

Long work shows its progress.
"""

import contextlib
import functools
import math
import pickle
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, ParamSpec, TypeVar

from tqdm import tqdm

from masterflow._errors import HELD, ModelError, warn, within_memory
from masterflow._model.values import brief, packed
from masterflow._stop import Stop

_MOST_TASKS, _FEWEST_TASKS, _BYTES_UNDER_WAY = 1024, 4, 2**29
_SECONDS_BEFORE_BAR = 2.0
_BARS: list[str] = []  # those that are open, shown or not
_CLOCK = threading.Lock()  # held by the call that counts the seconds
P = ParamSpec("P")
T = TypeVar("T")


def is_in_task() -> bool:
    """Whether this code was handed to an executor."""
    return HELD.get() is not None


def as_executor(value: Any, name: str) -> Any:
    """An executor, or None."""
    if not isinstance(value, Executor | None):
        raise ModelError(
            f"{name} must be a concurrent.futures.Executor, such as ProcessPoolExecutor(), or "
            f"client.get_executor() for Dask; got {brief(value)}."
        )
    return value


def _is_watched() -> bool:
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
        mininterval=1.0 if _is_watched() else math.inf,
        maxinterval=math.inf,
        leave=bool(shown),
        disable=is_in_task() or not _is_watched() if shown is None else not shown,
        delay=0 if shown else _SECONDS_BEFORE_BAR,
    )
    _BARS.append(label)
    try:
        with bar:
            yield bar
    finally:
        _BARS.remove(label)


def _count_seconds(done: threading.Event) -> None:
    start, width = time.monotonic(), 0
    while not done.wait(1.0):
        if not _BARS and (seconds := time.monotonic() - start) > _SECONDS_BEFORE_BAR:
            width = sys.stderr.write(f"\rmasterflow: working, {seconds:.0f} s")
            sys.stderr.flush()
    sys.stderr.write(f"\r{'':{width}}\r" * bool(width))


def watched(function: Callable[P, T]) -> Callable[P, T]:
    """A verb or a tool. Work that has no bar of its own still shows that it is under way."""
    function = within_memory(function)

    @functools.wraps(function)
    def shown(*arguments: P.args, **named: P.kwargs) -> T:
        if is_in_task() or not _is_watched() or not _CLOCK.acquire(blocking=False):
            return function(*arguments, **named)
        clock = threading.Thread(
            target=_count_seconds, args=[done := threading.Event()], daemon=True
        )
        try:
            clock.start()
            return function(*arguments, **named)
        finally:
            done.set()
            _CLOCK.release()
            clock.join()

    return shown


class _Parcel:
    """A value that is packed only if it leaves the process, and opened only where it is used."""

    def __init__(self, value: Any, data: bytes = b"") -> None:
        self.value, self.data = value, data

    def __reduce__(self) -> tuple[Any, ...]:
        self.data = self.data or packed(self.value)
        return _Parcel, (None, self.data)

    def open(self, unpack: Callable[[bytes], Any]) -> Any:
        return unpack(self.data) if self.value is None else self.value


_unpack_once = functools.lru_cache(maxsize=1)(pickle.loads)  # all tasks of a job share their work


class _Failure:
    """A task's exception, which leaves the process as its class and its attributes.

    Plain pickling would lose a script's own class, and fails if ``__init__`` has other arguments.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        kind = type(error)
        # Its own way, as for an OSError; its attributes; or, if they do not travel, its text.
        for form in (error, (kind, error.args, vars(error)), (kind, (str(error),), {})):
            with contextlib.suppress(Exception):
                if str(_revived(data := packed(form), trace).error) == str(error):
                    return _revived, (data, trace)
        return _revived, (packed(RuntimeError(f"{kind.__name__}: {error}")), trace)


def _revived(data: bytes, trace: str) -> _Failure:
    error = pickle.loads(data)
    if isinstance(error, tuple):
        kind, arguments, attributes = error
        error = kind.__new__(kind)
        error.args = arguments
        vars(error).update(attributes)
    error.__cause__ = RuntimeError(f"On the worker:\n{trace}")
    return _Failure(error)


def _task(work: _Parcel, item: _Parcel, stop: Stop | None, name: str) -> tuple[Any, list[Warning]]:
    """``name`` is unique, since Dask would take equal tasks for one, though they may be random."""
    token = HELD.set(held := list[Warning]())
    try:
        with stop.heeded() if stop else contextlib.nullcontext():
            return work.open(_unpack_once)(item.open(pickle.loads)), held
    except Exception as error:
        return _Failure(error), []
    finally:
        HELD.reset(token)


def outcome(future: Future[Any], place: str = "") -> Any:
    """The result of a task, after its warnings are issued here, each followed by ``place``."""
    result, held = future.result()
    if isinstance(result, _Failure):
        raise result.error
    for warning in held:
        warn(f"{warning} {place}".strip(), type(warning))
    return result


def as_finished(
    executor: Executor,
    work: Callable[[Any], Any],
    items: Sequence[Any],
    *,
    most: int = _MOST_TASKS,
    result_bytes: int = 0,
    stops_itself: bool = False,
) -> Generator[tuple[int, Future[Any]], None, None]:
    """The position and the future of each ``work(item)``, as it ends.

    Tasks start only so far ahead of the oldest, which bounds the memory that they hold. Closing
    cancels those that wait, and interrupts those that run, unless the work ``stops_itself``.
    """
    parcel, sent = _Parcel(work), 0
    running: dict[Future[Any], int] = {}
    stop = None if stops_itself else Stop()
    try:
        while running or sent < len(items):
            room = max(_BYTES_UNDER_WAY // (len(parcel.data) + result_bytes + 1), _FEWEST_TASKS)
            if sent < min(len(items), next(iter(running.values()), sent) + min(room, most)):
                item = _Parcel(items[sent])
                future = executor.submit(_task, parcel, item, stop, uuid.uuid4().hex)
                running[future] = sent
                sent += 1
                continue
            # A wait without end can be deaf to Ctrl-C.
            for future in sorted(wait(running, 0.1, FIRST_COMPLETED).done, key=running.__getitem__):
                yield running.pop(future), future
    finally:
        for future in running:
            future.cancel()
        if stop and running:
            stop.set()
