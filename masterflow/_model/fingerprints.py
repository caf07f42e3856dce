"""Whether what a function reads has changed, found without calling it."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from masterflow._expression.copying import is_library, names_in
from masterflow._model.values import packed


def fingerprints(function: Callable[..., Any]) -> frozenset[bytes]:
    """Digests of the values outside a function that it can read, as far as they show.

    There is one for each value, so that a function's own memory, such as a cache, can be left out.
    """
    digests = set()
    visited = set()
    pending: list[Any] = [function]
    while pending:
        value = pending.pop()
        if inspect.ismodule(value) or (callable(value) and id(value) in visited):
            continue
        visited.add(id(value))
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            pending += [value.__func__, value.__self__]
        elif not inspect.isfunction(value):
            with contextlib.suppress(Exception):  # such as an open file
                # With its place in the walk, or two values could be swapped unseen.
                digests.add(hashlib.sha256(packed((len(pending), value))).digest())
        elif not is_library(value.__globals__.get("__name__")):
            pending += _read_by(value)
    return frozenset(digests)


def _read_by(function: Any) -> list[Any]:
    """Its defaults, its closure, the globals that it names, and such names in their modules."""
    names = sorted(names_in(function.__code__))
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    found += [function.__globals__[x] for x in names if x in function.__globals__]
    spaces = [vars(x) for x in found if inspect.ismodule(x) or inspect.isclass(x)]
    return found + [space[x] for space in spaces for x in names if x in space]
