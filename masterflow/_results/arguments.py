"""Check the arguments of the verbs, and put them as a request."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import xarray as xr

from masterflow._accuracy import advising
from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._expression.graph import Program, inputs_of
from masterflow._expression.guards import enforced
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import stand_ins
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import EXACT_INTEGERS, as_count, as_interval, as_numbers
from masterflow._model.layout import Layout
from masterflow._model.trees import halves, paths_by_name, under, whole_of, wholes
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Integers
from masterflow._problem import Interval, Problem, Propagator, Request, Verb, require_room
from masterflow._sources import StepCount

Observables = Mapping[str, Callable[..., Any]]


def as_instance(value: Any, name: str, kind: type, example: str) -> Any:
    """An object of one class."""
    if not isinstance(value, kind):
        raise invalid(name, f"be a {kind.__name__}, such as {example}", value)
    return value


def as_mapping(value: Any, name: str, example: str) -> Mapping[str, Any]:
    """A mapping whose keys are names; None is an empty one."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise invalid(name, f"be a mapping by name, such as {example}", value)
    return value


def listed(values: Any, most: int) -> list[Any]:
    """The first so many; none, for a lone value."""
    if isinstance(values, str) or not np.iterable(values):
        return []
    plain = values.values if isinstance(values, xr.DataArray) else values
    return list(itertools.islice(plain, most))


def as_steps(steps: Any, name: str = "steps") -> Integers:
    """A count or a sequence, as increasing steps."""
    if isinstance(steps, range):
        require_room(len(steps))
    given = as_numbers(steps, name)
    if not given.ndim:
        last = as_count(steps, name)
        require_room(last)
        return np.arange(last + 1)
    is_step = (given >= 0) & (given <= EXACT_INTEGERS) & (given % 1 == 0)
    if given.ndim > 1 or not given.size or not is_step.all():
        raise invalid(
            name,
            "be a count, or a sequence of whole numbers from 0 on",
            given,
            "Round them with astype(int)." if (given % 1).any() else "",
        )
    return np.unique(given.astype(np.int64))


def as_levels(quantiles: Any) -> tuple[float, ...]:
    """Those of the quantiles, increasing."""
    if quantiles is None:
        return ()
    levels = as_numbers(quantiles, "quantiles").astype(float)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise invalid("quantiles", "be levels between 0 and 1, such as [0.1, 0.5, 0.9]", quantiles)
    return tuple(np.unique(levels).tolist())


def as_kept(keep: Any, parts: list[str]) -> list[str]:
    """The parts that ``keep`` names."""
    names = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    known = list(paths_by_name(parts))
    if not all(isinstance(x, str) and x in known for x in names):
        raise invalid(
            "keep",
            f"name parts of the state, from {known}, or be () for the observables alone",
            keep,
        )
    return under(names, parts, "keep")


def _traced(problem: Problem, observe: Any) -> tuple[dict[str, Traced], dict[str, Traced]]:
    """The halves of the observables, and stand-ins for those of the data fields that they take."""
    observed = {}
    fields: dict[str, Traced] = {}
    state = wholes(problem.state)
    names = [*map(whole_of, problem.fields)]
    datum = functools.cache(lambda: wholes(problem.datum()))
    for name, given in as_mapping(observe, "observe", "{'error': lambda w: w**2}").items():
        if name in paths_by_name(state) or name in problem.state:
            raise ModelError(
                f"The observable {name!r} has the name of a part of the state; rename it."
            )
        function = UserFunction(given, f"The observable {name!r}")
        function.select(dict.fromkeys([*state, *names]))
        # An argument that has a default keeps it, even if a field has its name.
        arguments = function.arguments.items()
        taken = [k for k, x in arguments if k in names and x.default is x.empty]
        fields |= stand_ins({k: datum()[k] for k in taken if k not in fields})
        observed[name] = function.trace(state | {k: fields[k] for k in taken})
    return halves(observed), halves(fields)


def _require_exits(problem: Problem, intervals: Iterable[Interval], has_steps: bool) -> None:
    """Refuse bounds on a phase that cannot mean what they say, since it is wrapped first."""
    has_exit = has_steps
    for interval in intervals:
        k = interval.component
        if k >= problem.size or not problem.is_phase[k]:
            has_exit = True
            continue
        circle = float(problem.low[k]), float(problem.high[k])
        if arc := interval.arc(*circle):
            has_exit = True
            ends = interval.low, interval.high
            if arc[0] >= arc[1] or any(np.isfinite(x) and x not in arc for x in ends):
                raise ModelError(
                    f"leaves has the bounds {ends} for {problem.layout.label(k)}, which Periodic "
                    f"keeps within {circle}. Give Periodic a low and a high that enclose them."
                )
    if not has_exit:
        raise ConvergenceError(
            "leaves holds the whole circle of Periodic, so the phase never leaves. To time a cycle "
            "slip, leave the projection out."
        )


def parse_request(
    problem: Problem, verb: Verb, observe: Any, leaves: Any, kept: list[str], **settings: Any
) -> Request:
    """The request, as yet without bins. ``settings`` are further fields of it."""
    observed, fields = _traced(problem, observe)
    outputs = [enforced([x.node])[0] for x in observed.values()]
    needed = set(inputs_of(outputs))
    read = {name: x for name, x in fields.items() if x.node in needed}
    quantities = Layout(problem.layout.shapes | {name: x.shape for name, x in observed.items()})
    is_kept = np.array([name in kept or name in observed for name in quantities.shapes])
    if not is_kept.any() and (settings.get("quantiles") or settings.get("lags") is not None):
        raise ModelError("`quantiles` and `lags` need an observable or a kept part; got neither.")
    halved = [x for x in itertools.compress(quantities.shapes, is_kept) if whole_of(x) != x]
    if halved and settings.get("quantiles"):
        raise ModelError(
            f"{whole_of(halved[0])!r} is complex, and so has no quantiles. Observe its real part "
            "or its size instead; `keep` leaves out a complex part of the state."
        )
    box = as_mapping(leaves, "leaves", "{'w': (-1, 1)}")
    if verb == "first_passage" and not box:
        raise ModelError(
            f"leaves must bound at least one quantity, as in {{'w': (-1, 1)}}; got {leaves}."
        )
    intervals = tuple(
        Interval(quantities.position(name, "leaves"), *as_interval(ends, f"leaves[{name!r}]"))
        for name, ends in box.items()
    )
    if intervals:
        _require_exits(problem, intervals, settings.get("steps") is not None)
    return Request(
        verb=verb,
        quantities=quantities,
        graph=Program.of(problem.state_nodes + [x.node for x in read.values()], outputs),
        fields=problem.fields_program(read) if read else None,
        lone_datum=problem.lone_datum(read) if read else None,
        field_names=tuple(read),
        columns=None if is_kept.all() else np.flatnonzero(is_kept[quantities.owners]),
        leaves=intervals,
        **settings,
    )


def require_support(propagator: Propagator, problem: Problem, request: Request) -> None:
    """Refuse with every reason, and with the methods that can answer."""
    reasons = propagator._refusals(problem, request)
    if request.verb == "stationary":
        _require_steady(problem, request, reasons)
    if reasons:
        with advising(propagator, problem, request):
            raise UnsupportedError(reasons)


def _require_steady(problem: Problem, request: Request, reasons: list[str]) -> None:
    """Refuse a stationary law if the step, or what is observed, depends on n for ever.

    The refusal also gives the propagator's own ``reasons``.
    """
    graph = problem.increment_graph
    observed = attrs.evolve(graph, program=request.fields or graph.program)
    sources = [*graph.needed.values(), *observed.needed.values()]
    if not problem.is_steady:
        late = "an averaged part (an average that begins after step 0, or has no decay)"
        cause = "a gain that varies" if None in problem.rates else late
    elif any(isinstance(x, StepCount) and x.is_datum for x in sources):
        cause = "a `step` in transformed or a Clock"
    else:
        return
    raise UnsupportedError(
        [f"A model with {cause} has no stationary law.", *reasons],
        "Use evolve, with MonteCarlo for one.",
    )
