"""A user's function of one sample, whose arguments are found by name."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from masterflow._errors import ModelError
from masterflow._expression.direct import Path, flattened, spelt
from masterflow._expression.dtypes import is_complex
from masterflow._expression.graph import Node, walk
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import Traced, nodes_of
from masterflow._expression.tracing import trace_call, unchecked_trace
from masterflow._model.trees import nested, with_branches
from masterflow._model.values import invalid


class LargeIntegers(Traced):
    """A field that floats would round. Its exact value is itself plus ``residue``, if known."""

    def __init__(self, rounded: Traced, residue: Traced | None) -> None:
        super().__init__(rounded, rounded.dtype)
        self.residue = residue


def require_real(value: Traced, label: str) -> Traced:
    """What a function returned, unless that is complex."""
    if is_complex(value):
        raise ModelError(
            f"{label} must be real, but it returns a complex number. Write abs(z)**2 for "
            "z * conj(z), or take .real."
        )
    return value


def _with_residue(function: Callable[..., Any], name: str, /, **arguments: Any) -> Any:
    """Call a function on the exact integers. Only a direct call can hold those."""
    residue = arguments.pop(f"{name} residue")
    if isinstance(residue, Traced):
        refuse(f"integers in {name!r} that floats would round; convert it if they may")
    arguments[name] = arguments[name] + residue
    return function(**arguments)


def _needs_last_digits(results: Iterable[Traced], numbers: set[Node]) -> bool:
    """Whether a remainder of these numbers is taken, or may be in a direct call."""
    nodes = [*walk(nodes_of(results))]
    floored = (x.operands[0] for x in nodes if x.name == "floor")
    quotients = [x for x in floored if x.name == "divide"]
    return any(x.name == "call" for x in nodes) or not numbers.isdisjoint(walk(quotients))


def _with_tree(function: Callable[..., Any], paths: list[Path], /, **arguments: Any) -> Any:
    """Call a function on a tree, whose leaves are given one by one."""
    leaves = {path: arguments.pop(spelt(path)) for path in paths}
    return function(**arguments, **nested(leaves))


@attrs.frozen(eq=False, slots=False)
class UserFunction:
    """A function, and the words by which messages name it. Its signature is checked at once."""

    function: Callable[..., Any]
    label: str

    def __attrs_post_init__(self) -> None:
        self.arguments  # noqa: B018

    @functools.cached_property
    def arguments(self) -> dict[str, inspect.Parameter]:
        """The arguments, by name."""
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            arguments = inspect.signature(self.function).parameters
            if not any(x.kind in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL) for x in arguments.values()):
                return {name: x for name, x in arguments.items() if x.kind is not x.VAR_KEYWORD}
        requirement = "be a function with named arguments, such as lambda w: np.abs(w)"
        raise invalid(self.label, requirement, self.function)

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The offered values that the function takes. An argument with a default may go without.

        Where leaves are offered, so are their trees.
        """
        offered = with_branches(offered)
        arguments = self.arguments
        for name, argument in arguments.items():
            if name not in offered and argument.default is argument.empty:
                raise ModelError(
                    f"{self.label} takes the argument {name!r}, but the names on offer are "
                    f"{list(offered)}. Rename the argument, or supply that name."
                )
        return {name: offered[name] for name in arguments if name in offered}

    def trace_all(self, offered: Mapping[str, Any], *, checks: bool = True) -> dict[Path, Traced]:
        """Call it on traced arrays and trees of them; any other value on offer is a parameter."""
        function = self.function
        arrays: dict[str, Traced] = {}
        parameters = {}
        rounded = []
        for name, x in self.select(offered).items():
            leaves = flattened({name: x})
            if not all(isinstance(leaf, Traced) for leaf in leaves.values()):
                parameters[name] = x
                continue
            arrays |= {spelt(path): leaf for path, leaf in leaves.items()}
            if isinstance(x, Mapping):
                function = functools.partial(_with_tree, function, list(leaves))
            if isinstance(x, LargeIntegers):
                if x.residue is None:
                    rounded.append(name)
                else:
                    arrays[f"{name} residue"] = x.residue
                    function = functools.partial(_with_residue, function, name)
        if not checks:
            return unchecked_trace(functools.partial(function, **parameters), arrays)
        results = trace_call(function, self.label, arrays, parameters)
        if rounded and _needs_last_digits(results.values(), {arrays[x].node for x in rounded}):
            raise ModelError(
                f"{self.label} takes {rounded[0]!r}, whose integers pass 2**53 and were rounded. "
                "Compute it in this function or, if rounding does no harm, derive it as a float."
            )
        return results

    def trace(self, offered: Mapping[str, Any]) -> Traced:
        """Call a function that returns one array."""
        results = self.trace_all(offered)
        if list(results) != [()] or not results[()].size:
            raise ModelError(f"{self.label} must return one number or one array of numbers.")
        return results[()]

    def trace_real(self, offered: Mapping[str, Any]) -> Traced:
        """Call a function that returns one real array."""
        return require_real(self.trace(offered), self.label).astype(float)
