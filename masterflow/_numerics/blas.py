"""Linear algebra whose bits do not depend on the machine's number of cores."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, and only a loaded one is found

    return ThreadpoolController()


_LOCK = threading.Lock()
_USERS: list[Any] = []  # for each, the one limit that they share


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS splits a sum among its threads, so their number changes the rounding.

    The limit is the whole process's, so it is lifted only when the last of our threads is done.
    """
    with _LOCK:
        _USERS.append(_USERS[0] if _USERS else _libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _LOCK:
            limit = _USERS.pop()
            if not _USERS:
                limit.restore_original_limits()
