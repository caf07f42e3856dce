"""A step on each array of the state, with memories: the mechanism of every optimiser."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.affine import substituted
from masterflow._expression.direct import Results, flattened
from masterflow._expression.dtypes import is_complex
from masterflow._expression.traced import Traced, as_traced, nodes_of, on_nodes, paired
from masterflow._expression.tracing import stand_ins, trace_call
from masterflow._model.draws import Draws
from masterflow._model.inputs import as_inexact
from masterflow._model.trees import beside
from masterflow._model.values import brief, invalid
from masterflow._model.wrappers import Parts, Wrapper
from masterflow._sources import StepCount

_OFFERED = ("state", "step")  # beside Q and the memories


def as_memory(start: Any, name: str) -> Any:
    """A number, or a function of the array."""
    if name in _OFFERED:
        raise ModelError(f"A memory may not be called {name!r}, which is on offer already.")
    if callable(start):
        return start
    if isinstance(start, Mapping) or np.ndim(start):
        requirement = "start at a number, or at a function of its array"
        raise invalid(
            f"The memory {name!r}", requirement, start, "Write lambda w: ... for an array."
        )
    return as_inexact(start, f"The memory {name!r}").item()


def first_value(memory: Any, name: str, array: Traced) -> Traced:
    """That of the part ``name``, from the start of its array."""
    if not callable(memory):
        return as_traced(np.full(array.shape, memory))
    label = f"The start of {name!r}"
    results = trace_call(functools.partial(_of_array, memory), label, {"array": array}, {})
    if list(results) != [()] or not results[()].size:
        raise ModelError(f"{label} must be one number or one array of numbers.")
    return results[()].inexact()


def _of_array(function: Callable[..., Any], /, array: Any) -> Any:
    return function(array)


def _as_tree(function: Callable[..., Any], /, **arguments: Any) -> dict[str, Any]:
    """What a step returns, as the tracer takes it."""
    returned = function(arguments.pop("its Q"), **arguments)
    match returned:
        case (q, Mapping() as memories):
            return {"Q": q, "memories": memories} if memories else {"Q": q}
        case tuple() if any(map(np.ndim, returned)):
            raise TypeError("it must return Q, or Q and a mapping such as {'m': m}")
    return {"Q": returned}


def _on_each_half(function: Callable[..., Any], taken: Parts) -> Results:
    """Our own steps treat a complex entry as two real ones."""
    if not is_complex([*taken.values()]):
        return flattened(_as_tree(function, **taken))
    real = _on_each_half(function, {name: x.real for name, x in taken.items()})
    imag = _on_each_half(function, {k: x if k == "step" else x.imag for k, x in taken.items()})
    return {path: paired(real[path], imag[path]) for path in real}


@attrs.frozen(eq=False, slots=False)
class Transform(Wrapper):
    """``function(Q, ...)`` on each array by itself."""

    function: Callable[..., Any]
    starts: Mapping[str, Any]  # of its memories
    is_ours: bool = True  # then it needs no check, and it forgets the step in the long run

    def __attrs_post_init__(self) -> None:
        if not callable(self.function):
            raise invalid(self._label, "be a function of Q, such as np.sign", self.function)
        self._taken  # noqa: B018  a wrong signature shows at once

    @property
    def memories(self) -> Mapping[str, Any]:
        return self.starts

    @property
    def _label(self) -> str:
        return f"The function {brief(self.function)} of {self.method}"

    @functools.cached_property
    def _taken(self) -> list[str]:
        """The names that the function takes, after Q."""
        offered = [*_OFFERED, *self.memories]
        arguments = []
        with contextlib.suppress(ValueError):  # one of NumPy's may have no signature
            arguments = [*inspect.signature(self.function).parameters.values()]
        if arguments and arguments[0].name in offered:
            raise ModelError(f"{self._label} must take Q first; it takes {arguments[0].name!r}.")
        for x in arguments[1:]:
            is_needed = x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
            if is_needed and x.name not in offered:
                raise ModelError(
                    f"{self._label} takes the argument {x.name!r}, but after Q the names on offer "
                    f"are {offered}. If it is a memory, give its start, as in {x.name}=0."
                )
        return [x.name for x in arguments[1:] if x.name in offered]

    def apply(self, q: Parts, state: Parts, offered: Parts, draws: Draws) -> dict[str, Any]:
        step = draws(StepCount(is_datum=not self.is_ours)) if "step" in self._taken else None
        # A check on these need not compute Q again for each array.
        inputs = q if self.is_ours else stand_ins(q)
        new: dict[str, Traced] = {}
        for part, x in inputs.items():
            given = {name: state[beside(part, name)] for name in self.memories}
            given |= {"state": state[part], "step": step}
            taken = {"its Q": x} | {name: given[name] for name in self._taken}
            if self.is_ours:
                results = _on_each_half(self.function, taken)
            else:
                label = f"{self._label}, on {part!r},"
                results = trace_call(functools.partial(_as_tree, self.function), label, taken, {})
            new |= self._checked(results, part, state)
        if self.is_ours:
            return new
        places = dict(zip(nodes_of(inputs.values()), nodes_of(q.values()), strict=True))
        nodes = substituted(nodes_of(new.values()), places)
        return dict(
            zip(new, on_nodes(nodes, (x.inexact().dtype for x in new.values())), strict=True)
        )

    def _checked(self, results: Mapping[Any, Traced], part: str, state: Parts) -> Parts:
        """By the part of the state that each belongs to."""
        parts = {("memories", name): beside(part, name) for name in self.memories} | {("Q",): part}
        if results.keys() != parts.keys():
            wanted = f"Q and a mapping with the keys {list(self.memories)}"
            found = [path[1] for path in results if path[0] == "memories"]
            given = f"the keys {found}" if found else "no memories"
            raise ModelError(
                f"{self._label} must return {wanted if self.memories else 'Q alone'}; it returned "
                f"{given if ('Q',) in results else 'a mapping for Q'}."
            )
        for path, name in parts.items():
            if results[path].shape != state[name].shape:
                what = "a Q" if name == part else "a value"
                raise ModelError(
                    f"{self._label} returned {what} of shape {results[path].shape} for {name!r}, "
                    f"which has shape {state[name].shape}. The two must be the same."
                )
        return {name: results[path] for path, name in parts.items()}
