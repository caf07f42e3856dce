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
from masterflow._numerics.blas import one_blas_thread
from masterflow._tasks import as_finished, is_in_task, outcome, progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")
Tick = Callable[[int], None]  # work calls it between its pieces, with the member-steps done

_SURELY_SLOW = 10**11  # member-steps; the bar need not wait to see that these take minutes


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
    """The result and its cost. Overflows are quiet, since diverged members are warned of later."""
    with np.errstate(all="ignore"), one_blas_thread(), counted_apart(limit) as meter:
        return work(item, tick), meter.spent


class Workers(contextlib.ExitStack):
    """A context in which `map` runs work. Leaving it, by Ctrl-C too, stops that work."""

    def __init__(
        self,
        threads: int,
        executor: Executor | None,
        progress: bool | None,
        result_bytes: int,
        label: str = "",
    ) -> None:
        super().__init__()
        self._threads = threads
        self._executor = executor
        self._result_bytes = result_bytes
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._bar = self.enter_context(progress_bar(label, "updates", progress))
        self._pool = self.enter_context(ThreadPoolExecutor(threads))
        self.callback(self._stop.set)  # on leaving, this comes before the wait for the pool

    def tick(self, updates: int) -> None:
        """Count member-steps that are done. They may be more than were foreseen."""
        if self._stop.is_set():
            raise CancelledError
        with self._lock:
            self._bar.total = max(self._bar.total, self._bar.n + updates)
            self._bar.update(updates)

    def map(
        self, work: Callable[[Item, Tick], Result], items: Sequence[Item], updates: float
    ) -> Iterator[Result]:
        """The results in order, for work of so many member-steps. Few are held at a time.

        Their costs are counted in that order too, so work runs out alike on any workers.
        """
        self._bar.total += int(updates)
        if updates > _SURELY_SLOW and not self._bar.disable:
            self._bar.delay = 0
            self._bar.refresh()
        tick = (lambda _: None) if self._executor else self.tick
        task = functools.partial(_task, work, tick, seconds_left())
        for result, cost in self._in_order(task, items):
            if self._executor:
                self.tick(int(updates / len(items)))
            yield result
            spend(cost)

    def _in_order(self, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        if self._executor:
            tasks = as_finished(self._executor, task, items, result_bytes=self._result_bytes)
        elif self._threads > 1:
            most = 2 * self._threads + 1
            tasks = as_finished(self._pool, task, items, most=most, stops_itself=True)
        else:
            yield from map(task, items)
            return
        self.callback(tasks.close)
        finished = {}
        turn = 0
        for position, future in tasks:
            finished[position] = future
            while turn in finished:
                yield outcome(finished.pop(turn))
                turn += 1
