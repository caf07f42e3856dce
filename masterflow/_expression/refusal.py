"""How tracing stops at what the graph cannot express."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NoReturn

from masterflow._expression.dtypes import is_complex
from masterflow._expression.graph import Node

_ORDERINGS = {
    *("less", "less_equal", "greater", "greater_equal", "maximum", "minimum", "fmax", "fmin"),
    *("max", "min", "amax", "amin", "argmax", "argmin", "nanmax", "nanmin", "ptp", "clip"),
    *("sort", "argsort", "partition", "argpartition", "median", "searchsorted"),
}


class Untraceable(Exception):
    """A function did something that the graph cannot express. ``condition`` is what it tested."""

    def __init__(self, reason: str, condition: Iterable[Node] = ()) -> None:
        super().__init__(reason)
        self.condition = tuple(condition)


class Unordered(Untraceable):
    """A function put complex numbers in order. NumPy would go by their real parts."""


# Refusals are also collected here, since NumPy, or the user's own `except`, may swallow them.
REFUSALS: ContextVar[list[Untraceable] | None] = ContextVar("refusals", default=None)


def refuse(
    reason: str, condition: Iterable[Node] = (), kind: type[Untraceable] = Untraceable
) -> NoReturn:
    """Stop tracing."""
    refusal = kind(reason, condition)
    if (refusals := REFUSALS.get()) is not None:
        refusals.append(refusal)
    raise refusal


def require_order(function: Any, arguments: Any) -> None:
    """Stop if one of NumPy's functions would put complex numbers in order."""
    if function.__name__ in _ORDERINGS and is_complex(arguments):
        refuse(function.__name__, kind=Unordered)
