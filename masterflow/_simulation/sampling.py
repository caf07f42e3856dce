"""What the methods that simulate share: a seed, and workers."""

from concurrent.futures import Executor
from typing import cast

import attrs
import numpy as np

from masterflow._errors import PerformanceWarning, warn
from masterflow._model.inputs import as_optional_count, as_seed
from masterflow._problem import Diagnostic, Law, Propagator
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.workers import Workers, default_threads
from masterflow._tasks import as_executor, is_in_task

# Without the cause, which quotes the user's source, and so differs on a worker.
_UNCOMPILED = Diagnostic("uncompiled", "The rule or an observable ran uncompiled.", is_quiet=True)


class Sampling(Propagator):
    """A method with a seed, which shares its work among threads or an executor."""

    seed: int | np.random.Generator | None
    threads: int | None
    executor: Executor | None
    progress: bool | None

    def __attrs_post_init__(self) -> None:
        self._convert(as_seed, "seed")
        self._convert(as_optional_count, "threads", least=1)
        self._convert(as_executor, "executor")

    def __getstate__(self) -> bytes:
        """An executor cannot be pickled, and stays behind."""
        return Propagator.__getstate__(attrs.evolve(self, executor=None))  # type: ignore[misc]

    def _warn_if_slow(self, simulator: Simulator) -> None:
        """Before the run, since that is of no use after the wait."""
        cause = simulator.why_slow()
        if cause and not (simulator.request.wants_extent or simulator.request.is_trial):
            warn(f"{cause} [{type(self).__name__}: uncompiled]", PerformanceWarning)

    def _workers(self, simulator: Simulator, result_bytes: int = 0) -> Workers:
        # Python functions gain nothing from threads, and need not be safe in them.
        threads = 1 if simulator.calls_python else self.threads or default_threads()
        executor = None if is_in_task() else self.executor  # a task must not wait for its own pool
        return Workers(threads, executor, self.progress, result_bytes, type(self).__name__)


def entropy(seed: int | np.random.Generator | None) -> int:
    """The seed, or a fresh one."""
    return cast("int", np.random.SeedSequence(as_seed(seed, "seed")).entropy)


def with_origin(law: Law, simulator: Simulator) -> Law:
    """With the record of how it was simulated."""
    found = [_UNCOMPILED] if simulator.why_slow() else []
    return law.noting(*found, seed=simulator.seed, compiled=simulator.is_compiled)
