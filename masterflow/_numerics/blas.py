"""Linear algebra whose bits do not depend on the machine's number of cores."""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, and only a loaded one is found

    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS splits a sum among its threads, so their number changes the rounding."""
    with _libraries().limit(limits=1, user_api="blas"):
        yield
