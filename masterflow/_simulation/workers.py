"""Share blocks of members among threads or an executor, with a progress bar and a prompt stop."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from masterflow._cost import counted_apart, seconds_left, spend
from masterflow._tasks import as_finished, is_in_task, outcome, progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")
Tick = Callable[[int], None]  # work calls it between its pieces, with the member-steps done


_SURELY_SLOW = 10**11  # updates; the bar need not wait to see that these take minutes


def default_threads() -> int:
    """One for each core that the process may use, but no more than OMP_NUM_THREADS."""
    if is_in_task():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return min(cores or 1, int(asked))
    return cores or 1


def _task(
    work: Callable[[Item, Tick], Result], tick: Tick, limit: float, item: Item
) -> tuple[Result, float]:
    """The result and its cost. Diverged members are counted, and warned of once."""
    with np.errstate(all="ignore"), counted_apart(limit) as meter:
        return work(item, tick), meter.spent


class Workers:
    """A context in which `map` runs work. Leaving it, by Ctrl-C too, stops that work."""

    def __init__(
        self,
        threads: int,
        executor: Executor | None,
        progress: bool | None,
        result_bytes: int,
        label: str = "",
    ) -> None:
        self._threads, self._executor, self._result_bytes = threads, executor, result_bytes
        self._stop, self._lock = threading.Event(), threading.Lock()
        self.done = 0  # member-steps
        self._cleanup = contextlib.ExitStack()
        self._bar = self._cleanup.enter_context(progress_bar(label, "updates", progress))
        self._pool = self._cleanup.enter_context(ThreadPoolExecutor(threads))

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._cleanup.close()

    def tick(self, updates: int) -> None:
        """Work is done. It may be more than was foreseen."""
        if self._stop.is_set():
            raise CancelledError
        with self._lock:
            self.done += updates
            self._bar.total = max(self._bar.total, self._bar.n + updates)
            self._bar.update(updates)

    def map(
        self, work: Callable[[Item, Tick], Result], items: Sequence[Item], updates: int
    ) -> Iterator[Result]:
        """The results in order, for work of so many member-steps. Few are held at a time.

        Their costs are counted in that order too, so work runs out alike on any workers.
        """
        tick = (lambda _: None) if self._executor else self.tick
        task = functools.partial(_task, work, tick, seconds_left())
        for result, cost in self._in_order(task, items, updates):
            yield result
            spend(cost)

    def _in_order(
        self, task: Callable[[Item], Result], items: Sequence[Item], updates: int
    ) -> Iterator[Result]:
        self._bar.total += int(updates)
        if updates > _SURELY_SLOW and not self._bar.disable:
            self._bar.delay = 0
            self._bar.refresh()
        if self._executor:
            tasks = as_finished(self._executor, task, items, result_bytes=self._result_bytes)
        elif self._threads > 1:
            most = 2 * self._threads + 1
            tasks = as_finished(self._pool, task, items, most=most, stops_itself=True)
        else:
            yield from map(task, items)
            return
        early, turn = {}, 0
        for position, future in self._cleanup.enter_context(contextlib.closing(tasks)):
            early[position] = future
            if self._executor:
                self.tick(updates // len(items))
            while turn in early:
                yield outcome(early.pop(turn))
                turn += 1
