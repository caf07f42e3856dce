"""A user's function of one sample, whose arguments are found by name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from masterflow._errors import ModelError
from masterflow._expression.graph import walk
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import trace_call
from masterflow._model.values import brief


class LargeIntegers(Traced):
    """A field that floats would round. Its exact value is itself plus ``residue``, if known."""

    def __init__(self, rounded: Traced, residue: Traced | None) -> None:
        super().__init__(rounded, rounded.dtype)
        self.residue = residue


def _with_residues(function: Callable[..., Any], names: list[str], /, **arguments: Any) -> Any:
    for name in names:
        if isinstance(residue := arguments.pop(f"{name} residue"), Traced):
            refuse(f"integers in {name!r} that floats would round; convert it if they may")
        arguments[name] = arguments[name] + residue
    return function(**arguments)


@attrs.frozen(eq=False, slots=False)
class UserFunction:
    """A function, and the words by which messages name it."""

    function: Callable[..., Any]
    label: str

    def __attrs_post_init__(self) -> None:
        self.arguments()

    def arguments(self) -> dict[str, inspect.Parameter]:
        """The arguments, by name."""
        try:
            arguments = inspect.signature(self.function).parameters.values()
        except (TypeError, ValueError):
            arguments = None
        if arguments is None or any(
            x.kind in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL) for x in arguments
        ):
            raise ModelError(
                f"{self.label} must be a function with named arguments, such as "
                f"lambda w: np.abs(w); got {brief(self.function)}."
            )
        return {x.name: x for x in arguments if x.kind is not x.VAR_KEYWORD}

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The offered values that the function takes. An argument with a default may go without."""
        arguments = self.arguments()
        for name, argument in arguments.items():
            if name not in offered and argument.default is argument.empty:
                raise ModelError(
                    f"{self.label} takes the argument {name!r}, but the names on offer are "
                    f"{list(offered)}. Rename the argument, or supply that name."
                )
        return {name: offered[name] for name in arguments if name in offered}

    def trace_all(self, offered: Mapping[str, Any]) -> dict[str | None, Traced]:
        """Call it on traced arrays; any other value on offer is a parameter."""
        given = self.select(offered)
        arrays = {name: x for name, x in given.items() if isinstance(x, Traced)}
        parameters = {name: x for name, x in given.items() if name not in arrays}
        large = {name: x.residue for name, x in arrays.items() if isinstance(x, LargeIntegers)}
        exact = {name: x for name, x in large.items() if x is not None}
        function = (
            functools.partial(_with_residues, self.function, list(exact))
            if exact
            else self.function
        )
        arrays |= {f"{name} residue": x for name, x in exact.items()}
        results = trace_call(function, self.label, arrays, parameters)
        is_untraced = (
            any(x.name == "call" for result in results.values() for x in walk([result.node]))
            if large
            else False
        )
        if is_untraced and (rounded := [name for name in large if name not in exact]):
            raise ModelError(
                f"{self.label} takes {rounded[0]!r}, whose integers pass 2**53 and were rounded. "
                "Compute it in this function or, if rounding does no harm, derive it as a float."
            )
        return results

    def trace(self, offered: Mapping[str, Any]) -> Traced:
        """Call a function that returns one array."""
        results = self.trace_all(offered)
        if list(results) != [None] or not results[None].size:
            raise ModelError(f"{self.label} must return one number or one array of numbers.")
        return results[None]
