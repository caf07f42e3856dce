"""Turn a call of a user's function into nodes, and check those against the function itself."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import pickle
import random
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.batch import evaluate
from masterflow._expression.graph import ON_NEW_NODE, Node, Program, inputs_of
from masterflow._expression.integers import overflowing
from masterflow._expression.opaque import Opaque, as_results, identical
from masterflow._expression.traced import REFUSALS, Parameter, Traced, Untraceable, refuse
from masterflow._numerics.arrays import Array, Floats

PROBES = 8  # samples on which a trace is checked; the first is one that a run could really meet
MAX_OPERATIONS = 20_000  # past this, compiling costs more than it saves


@attrs.frozen(eq=False)
class Probe:
    """The payload of an input node: sample values for it."""

    values: Floats
    is_state: bool = False


def new_input(values: Floats, *, is_state: bool = False) -> Node:
    """An input node with `PROBES` sample values."""
    return Node("input", payload=Probe(values, is_state))


def probe(nodes: Sequence[Node]) -> Floats:
    """The nodes' values on the samples, as (node, sample)."""
    inputs = inputs_of(nodes)
    return evaluate(Program.of(inputs, nodes), [x.payload.values for x in inputs], (PROBES,))


def trace_call(
    function: Callable[..., Any],
    label: str,
    arguments: Mapping[str, Traced],
    parameters: Mapping[str, Any],
) -> dict[str | None, Traced]:
    """The results of ``function(**arguments, **parameters)``, as nodes.

    If the function cannot be traced, or its trace gives other numbers than it does, the nodes
    come from a ``call`` of the function itself.
    """
    bound = functools.partial(function, **parameters)
    with np.errstate(all="ignore"):
        expected = _call_on_probes(bound, label, arguments)
        first = expected[0]
        try:
            results = contextvars.copy_context().run(_trace, function, arguments, parameters)
            _check(results, expected)
        except Untraceable as refusal:
            results = _call_opaquely(bound, label, arguments, first, refusal)
    for key, result in results.items():
        dtypes = (sample[key].dtype for sample in expected.values() if key in sample)
        results[key] = _as_dtype(result, np.result_type(*dtypes))
    return results


def _as_dtype(result: Traced, dtype: np.dtype[Any]) -> Traced:
    nodes = [x * 1.0 if x.is_truth_value and dtype.kind != "b" else x for x in result.flat]
    kind = {"b": bool, "i": np.int64, "u": np.int64}.get(dtype.kind, float)
    return Traced(np.array(nodes, object).reshape(result.shape), kind)


def _call_on_probes(
    function: functools.partial[Any], label: str, arguments: Mapping[str, Traced]
) -> dict[int, dict[str | None, Array]]:
    """Direct results, by the number of the sample. Only the first sample has to work."""
    named = arguments.items()
    samples = {name: probe(x.flat).T.reshape(PROBES, *x.shape).astype(x.dtype) for name, x in named}

    def call(k: int) -> dict[str | None, Array]:
        sample = {name: values[k].copy() for name, values in samples.items()}
        returned = overflowing(function, sample) or function(**sample)
        results = {key: np.array(x) for key, x in as_results(returned).items()}
        if any(x.dtype.kind not in "biuf" for x in results.values()):
            raise TypeError(f"it must return real numbers, not {returned!r}")
        return results

    random_state = _random_state(function)
    try:
        expected, again = {0: call(0)}, call(0)
    except Exception as error:
        shapes = ", ".join(f"{name} of shape {x.shape}" for name, x in arguments.items())
        raise ModelError(
            f"{label} failed on one sample ({shapes}): {type(error).__name__}: {error}"
        ) from error
    for k in range(1, PROBES):
        try:
            expected[k] = call(k)
        except Exception:  # the other samples may lie outside the function's domain
            continue
        if not identical(expected[k], call(k)):
            again = {}
    has_drawn = _random_state(function) != random_state and _draws_itself(
        function, lambda: [call(k) for k in expected]
    )
    if has_drawn or not identical(expected[0], again):
        raise ModelError(
            f"{label} draws random numbers, or gave two results for the same arguments. Declare "
            "its randomness as a data field, such as Independent(noise=Normal()), and its memory "
            "as a part of the state."
        )
    return expected


def _draws_itself(function: functools.partial[Any], calls: Callable[[], Any]) -> bool:
    """Other threads, such as Dask's, use the generators too; but not in step with these calls."""

    def draws(action: Callable[[], Any]) -> bool:
        before = _random_state(function)
        action()
        return _random_state(function) != before

    return all(draws(calls) for _ in range(4)) and not all(
        draws(lambda: time.sleep(0.02)) for _ in range(2)
    )


def _random_state(function: functools.partial[Any]) -> bytes:
    """The global generators, and those that a function names. It may use them only now and then."""
    named = list(function.keywords.values())
    if inspect.isfunction(function.func):
        with contextlib.suppress(ValueError):  # a variable of the closure has no value yet
            outer = inspect.getclosurevars(function.func)
            named += [*outer.globals.values(), *outer.nonlocals.values()]
    own = [x for x in named if isinstance(x, np.random.Generator | np.random.RandomState)]
    return pickle.dumps([np.random.get_state(), random.getstate(), own])  # noqa: NPY002


def _trace(
    function: Callable[..., Any], arguments: Mapping[str, Traced], parameters: Mapping[str, Any]
) -> dict[str | None, Traced]:
    operations = itertools.count(1)

    def count() -> None:
        if next(operations) > MAX_OPERATIONS:
            refuse(f"more than {MAX_OPERATIONS:,} scalar operations; try other brackets")

    refusals: list[Untraceable] = []
    REFUSALS.set(refusals)
    ON_NEW_NODE.set(count)
    given = {name: x.copy() for name, x in arguments.items()} | {
        name: x.view(Parameter) if isinstance(x, np.ndarray) else x
        for name, x in parameters.items()
    }
    try:
        results = {key: Traced(x) for key, x in as_results(function(**given)).items()}
    except Exception as error:  # the direct call worked, so the fault is the tracer's
        cause = refusals[0] if refusals else Untraceable("an operation that is not traced")
        raise Untraceable(f"{cause}{_failing_line(error, function)}", cause.condition) from error
    if refusals:
        raise refusals[0]
    return results


def _failing_line(error: Exception, function: Callable[..., Any]) -> str:
    """The line of the user's file at which tracing stopped, and the call that it made."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    lines = traceback.extract_tb(error.__traceback__)[1:]
    own = [k for k, frame in enumerate(frames) if frame.f_globals is frames[0].f_globals]
    if not own:
        return ""
    line, callees = lines[own[-1]], frames[own[-1] + 1 :]
    if line.line:
        return f" (line {line.lineno}: {line.line})"
    return f" (in a call of {callees[0].f_code.co_name})" if callees else ""


def _check(results: dict[str | None, Traced], expected: dict[int, dict[str | None, Array]]) -> None:
    mismatch = Untraceable("something whose trace gives other numbers than a direct call")
    shapes = {key: x.shape for key, x in results.items()}
    if any({key: x.shape for key, x in sample.items()} != shapes for sample in expected.values()):
        raise mismatch
    for key, result in results.items():
        direct = np.array([sample[key].ravel() for sample in expected.values()], float).T
        rounding = 1e-9 * np.max(abs(direct), where=np.isfinite(direct), initial=0.0)
        traced = probe(result.flat)[:, list(expected)]
        if not np.allclose(traced, direct, rtol=1e-9, atol=rounding, equal_nan=True):
            raise mismatch


def _reads_state(argument: Traced) -> bool:
    return any(x.payload.is_state for x in inputs_of(argument.flat))


def _call_opaquely(
    function: Callable[..., Any],
    label: str,
    arguments: Mapping[str, Traced],
    example: dict[str | None, Array],
    refusal: Untraceable,
) -> dict[str | None, Traced]:
    opaque = Opaque(
        function,
        label,
        arguments={name: (x.shape, x.dtype) for name, x in arguments.items()},
        results={key: x.shape for key, x in example.items()},
        reason=str(refusal),
        branches_on_state=any(x.payload.is_state for x in inputs_of(refusal.condition)),
        from_state=np.repeat(
            [*map(_reads_state, arguments.values())], [x.size for x in arguments.values()]
        ).astype(bool),
    )
    call = Node("call", tuple(node for x in arguments.values() for node in x.flat), opaque)
    items = (Node("item", (call,), k) for k in itertools.count())
    flat = {key: [*itertools.islice(items, x.size)] for key, x in example.items()}
    return {key: Traced(np.array(flat[key], object).reshape(x.shape)) for key, x in example.items()}
