"""Share blocks of members among threads, with a progress bar and a prompt stop."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from masterflow._numerics.arrays import pieces

Item = TypeVar("Item")
Result = TypeVar("Result")
_SECONDS_BEFORE_BAR = 2.0


def blocks_of(members: int) -> list[slice]:
    """The cut depends on the number of members alone, so sums are rounded alike on any threads."""
    rounded = 2 ** (members.bit_length() - 1)
    return list(pieces(members, max(min(rounded // 2, 256), min(rounded // 8, 8192), 16)))


class Workers:
    """A context in which `map` runs work. Leaving it, by Ctrl-C too, stops that work."""

    def __init__(self, threads: int, progress: bool | None) -> None:
        self._threads, self._stop, self._lock = threads, threading.Event(), threading.Lock()
        self._pool = ThreadPoolExecutor(threads)
        self._bar = tqdm(
            desc="MonteCarlo",
            total=0,
            unit=" updates",
            unit_scale=True,
            mininterval=1.0,
            leave=bool(progress),
            disable=progress is not None and not progress,
            delay=0 if progress else _SECONDS_BEFORE_BAR,
        )

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        self._bar.close()

    def expect(self, updates: int) -> None:
        """Lengthen the bar."""
        self._bar.total = (self._bar.total or 0) + int(updates)

    def tick(self, updates: int) -> None:
        """Called by the work between its pieces."""
        if self._stop.is_set():
            raise CancelledError
        with self._lock:
            self._bar.update(updates)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """The results in order. Only a few are held at a time."""

        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):  # diverged members are counted, and warned of once
                return work(item)

        if self._threads == 1:
            yield from map(quietly, items)
            return
        running: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            running.append(self._pool.submit(quietly, item))
            if len(running) > 2 * self._threads:
                yield _result(running.popleft())
        while running:
            yield _result(running.popleft())


def _result(future: Future[Result]) -> Result:
    while not wait([future], timeout=0.1).done:  # a wait without end can be deaf to Ctrl-C
        pass
    return future.result()
