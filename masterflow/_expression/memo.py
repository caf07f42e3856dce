"""What was derived from a graph, kept for a later trace that comes out the same.

Functions are always traced again, and the key holds every number of the trace, so nothing is stale.
Gains, starts and counts of steps are no part of a step's graph, so a loop over them derives once.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs
import numpy as np

from masterflow._cost import counted, spend
from masterflow._expression.graph import Program, Symbolic

T = TypeVar("T")


class _NoSpelling(Exception):
    """A value is too large to be worth a key, or has more to it than its numbers show."""


class Memo:
    """It has room for so many ``entries``, each from arrays of at most so many bytes in all."""

    def __init__(self, entries: int, most_bytes: float) -> None:
        self._slots: Callable[[Hashable], list[Any]] = functools.lru_cache(entries)(lambda _: [])
        self._most_bytes = most_bytes

    def slot(self, *parts: Any) -> list[Any]:
        """A list that is the same whenever the parts are: programs, arrays and plain values."""
        try:
            return self._slots(_Speller(self._most_bytes).spelt(parts))
        except _NoSpelling:
            return []

    def recalled(self, derive: Callable[[], T], *parts: Any) -> T:
        """``derive()``, which reads only the parts. Its work counts each time, so calls repeat."""
        slot = self.slot(*parts)
        if slot:
            spend(slot[0][1])
        else:
            with counted() as meter:
                slot.append((derive(), meter.spent))
        found: T = slot[0][0]
        return found


@attrs.define
class _Speller:
    """Two spellings are equal only if the values are, to the last bit."""

    bytes_left: float

    def spelt(self, value: Any) -> Hashable:
        match value:
            case Symbolic():
                return repr(value), value.expression
            case float() | bool():
                return repr(value)  # which tells 0 from -0, and True from 1.0
            case np.ndarray():
                self.bytes_left -= value.nbytes
                if self.bytes_left < 0 or value.dtype == object or _may_change(value):
                    raise _NoSpelling
                return value.shape, value.dtype, hashlib.sha256(value.ravel().data).digest()
            case Program():
                if value.calls:  # an untraced function may read anything
                    raise _NoSpelling
                steps = (
                    self.spelt(x) if x.name in ("constant", "lookup") else x
                    for x in value.instructions
                )
                return value.inputs, tuple(steps), value.outputs, value.shapes
            case tuple() | list():
                return tuple(map(self.spelt, value))
            case dict():
                return self.spelt(list(value.items()))
            case _ if attrs.has(type(value)):
                return self.spelt([type(value), *attrs.astuple(value, recurse=False)])
            case Hashable():
                return value
        raise _NoSpelling


def _may_change(array: Any) -> bool:
    """A graph copies a writable array, but not a read-only view of one, as pandas gives."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return not array.flags.writeable and (owner.flags.writeable or not owner.flags.owndata)
