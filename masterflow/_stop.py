"""Ctrl-C for the tasks of an executor, which has no way to stop one that runs."""

import atexit
import contextlib
import ctypes
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

REACTION_SECONDS = 0.1  # between two looks for Ctrl-C; a person hardly notices so short a delay


class _Interrupt(BaseException):
    """Not a KeyboardInterrupt, which would end a worker of Dask."""


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """At its next line of Python. None withdraws what is pending."""
    exception = kind and ctypes.py_object(kind)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


class Stop:
    """A signal to the tasks of one job. Other processes on this machine see it as an empty file."""

    def __init__(self) -> None:
        self._name = f"masterflow-stop-{uuid.uuid4().hex}"
        self._is_set = False
        self._has_travelled = False

    def __getstate__(self) -> dict[str, Any]:
        self._has_travelled = True
        return vars(self)

    @property
    def _file(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)

    def set(self) -> None:
        """Stop the tasks that run, and any that start later."""
        self._is_set = True
        if self._has_travelled:
            self._file.touch()
            atexit.register(self._file.unlink, missing_ok=True)

    def _is_given(self) -> bool:
        return self._is_set or (self._has_travelled and self._file.exists())

    @contextlib.contextmanager
    def heeded(self) -> Iterator[None]:
        """Work in this context is interrupted by the signal, with a CancelledError."""
        if self._is_given():
            raise CancelledError
        worker = threading.get_ident()
        done = threading.Event()
        deciding = threading.Lock()  # so that no interrupt reaches the worker's next task

        def watch() -> None:
            while not done.wait(REACTION_SECONDS):
                with deciding:
                    if not done.is_set() and self._is_given():
                        _raise_in(worker, _Interrupt)
                        return

        try:
            try:
                threading.Thread(target=watch, daemon=True).start()
                yield
            finally:
                with deciding:
                    done.set()
                    _raise_in(worker, None)
        except _Interrupt:
            raise CancelledError from None
