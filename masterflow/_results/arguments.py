"""Check the arguments of the verbs, and put them as a request."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.graph import Program, inputs_of
from masterflow._expression.guards import enforced
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import stand_in_for
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_count, as_interval, as_numbers
from masterflow._model.layout import Layout
from masterflow._model.values import brief
from masterflow._numerics.arrays import Integers
from masterflow._problem import Interval, Problem, Request, Verb, require_room

Observables = Mapping[str, Callable[..., Any]]


def as_mapping(value: Any, name: str, example: str) -> Mapping[str, Any]:
    """A mapping whose keys are names; None is an empty one."""
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise ModelError(
            f"{name} must be a mapping by name, such as {example}; got {brief(value)}."
        )
    return value


def as_steps(steps: Any) -> Integers:
    """A count or a sequence, as increasing steps."""
    if isinstance(steps, range):
        require_room(len(steps))
    given = as_numbers(steps, "steps")
    if not given.ndim:
        require_room(last := as_count(steps, "steps"))
        return np.arange(last + 1)
    if (
        given.ndim > 1
        or not given.size
        or given.min() < 0
        or given.max() > 2**53
        or (given % 1).any()
    ):
        raise ModelError(
            f"steps must be a count, or a sequence of whole numbers from 0 on; got {brief(given)}. "
            "Round them with astype(int)."
        )
    return np.unique(given.astype(np.int64))


def as_kept(keep: Any, parts: Iterable[str]) -> list[str]:
    """The parts that ``keep`` names, in their own order."""
    parts = list(parts)
    names = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    if keep is not None and not all(isinstance(x, str) and x in parts for x in names):
        raise ModelError(
            f"keep must name parts of the state, from {parts}, or be () for the observables "
            f"alone; got {brief(keep)}."
        )
    return [x for x in parts if keep is None or x in names]


def parse_request(
    problem: Problem,
    verb: Verb,
    observe: Any,
    covariance: bool,
    steps: Any,
    leaves: Any,
    kept: list[str],
) -> Request:
    """The request, as yet without bins."""
    observed, read = {}, dict[str, Traced]()
    datum = functools.cache(problem.datum)
    for name, function in as_mapping(observe, "observe", "{'error': lambda w: w**2}").items():
        if name in problem.state:
            raise ModelError(
                f"The observable {name!r} has the name of a part of the state; rename it."
            )
        function = UserFunction(function, f"The observable {name!r}")
        function.select(dict.fromkeys([*problem.state, *problem.fields]))
        # An argument that has a default keeps it, even if a field has its name.
        wanted = [k for k, x in function.arguments().items() if x.default is x.empty]
        fields = [k for k in wanted if k in problem.fields]
        read |= {k: stand_in_for(datum()[k]) for k in fields if k not in read}
        observed[name] = function.trace(problem.state | {k: read[k] for k in fields})
    outputs = [enforced([x.node])[0] for x in observed.values()]
    needed = set(inputs_of(outputs))
    read = {name: x for name, x in read.items() if x.node in needed}
    quantities = Layout(problem.layout.shapes | {name: x.shape for name, x in observed.items()})
    is_kept = np.array([name in kept or name in observed for name in quantities.shapes])
    box = as_mapping(leaves, "leaves", "{'w': (-1, 1)}")
    if verb == "first_passage" and not box:
        raise ModelError(
            f"leaves must bound at least one quantity, as in {{'w': (-1, 1)}}; got {leaves}."
        )
    return Request(
        verb=verb,
        quantities=quantities,
        graph=Program.of(problem.state_nodes + [x.node for x in read.values()], outputs),
        fields=problem.fields_program(read) if read else None,
        lone_datum=problem.lone_datum(read) if read else None,
        field_names=tuple(read),
        columns=None if is_kept.all() else np.flatnonzero(is_kept[quantities.owners]),
        steps=None if steps is None else as_steps(steps),
        covariance=bool(covariance and kept),
        leaves=tuple(
            Interval(quantities.position(name, "leaves"), *as_interval(ends, f"leaves[{name!r}]"))
            for name, ends in box.items()
        ),
    )
