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
from masterflow._expression.affine import filled
from masterflow._expression.copying import is_library
from masterflow._expression.dtypes import REAL, narrowed_each, seen_as
from masterflow._expression.graph import ON_NEW_NODE, Node, Program, inputs_of, rebuilt
from masterflow._expression.guards import enforced
from masterflow._expression.integers import Direct
from masterflow._expression.numpy_reader import evaluate_arrays
from masterflow._expression.opaque import Opaque, as_results, identical
from masterflow._expression.rebinding import rebound
from masterflow._expression.refusal import REFUSALS, Untraceable, refuse
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats

PROBES = 8  # samples on which a trace is checked; the first is one that a run could really meet
MAX_OPERATIONS = 60_000  # nodes; a Python loop that makes more takes too long to compile


@attrs.frozen(eq=False, slots=False)
class Probe:
    """The payload of an input node: a way to sample values for it, as (sample, ...)."""

    sample: Callable[[], Floats]
    is_state: bool = False
    atoms: int = 0  # if its values are the whole numbers below this

    @functools.cached_property
    def values(self) -> Floats:
        """Those of a large minibatch may never be needed."""
        return self.sample()


def probe(nodes: Sequence[Node]) -> list[Floats]:
    """The nodes' values on the samples, each as (sample, ...)."""
    inputs = inputs_of(nodes)
    values = evaluate_arrays(Program.of(inputs, nodes), [x.payload.values for x in inputs])
    return [np.broadcast_to(x, (PROBES, *x.shape[1:])) for x in values]


def stand_in_for(value: Traced) -> Traced:
    """A new input with the same samples."""
    samples = probe([value.node])[0]
    is_state = _reads_state(value)
    return Traced(Node("input", (), Probe(samples.view, is_state), value.shape), value.dtype)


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
            results = contextvars.copy_context().run(_trace, bound, arguments)
            _check(results, expected)
        except Untraceable as refusal:
            results = _call_opaquely(bound, label, arguments, first, refusal)
    for key, result in results.items():
        if result.dtype == REAL:
            dtypes = (sample[key].dtype for sample in expected.values() if key in sample)
            results[key] = Traced(result, seen_as(np.result_type(*dtypes)))
    return results


def _call_on_probes(
    function: functools.partial[Any], label: str, arguments: Mapping[str, Traced]
) -> dict[int, dict[str | None, Array]]:
    """Direct results, by the number of the sample. Only the first sample has to work."""
    named = arguments.items()
    values = probe([x.node for x in arguments.values()])
    samples = {k: narrowed_each(own, x.dtype) for (k, x), own in zip(named, values, strict=True)}
    direct = Direct(function)

    def call(k: int) -> dict[str | None, Array]:
        sample = {name: values[k].copy() for name, values in samples.items()}
        returned = direct.overflowing(sample) or direct.function(**sample)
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
    function: Callable[..., Any], arguments: Mapping[str, Traced]
) -> dict[str | None, Traced]:
    operations = itertools.count(1)

    def count() -> None:
        if next(operations) > MAX_OPERATIONS:
            refuse(f"more than {MAX_OPERATIONS:,} operations; use whole arrays, and no loop")

    refusals: list[Untraceable] = []
    REFUSALS.set(refusals)
    ON_NEW_NODE.set(count)
    given = {name: x.copy() for name, x in arguments.items()}
    try:
        results = {key: Traced(x) for key, x in as_results(rebound(function)(**given)).items()}
    except Exception as error:  # the direct call worked, so the fault is the tracer's
        cause = refusals[0] if refusals else Untraceable("an operation that is not traced")
        raise Untraceable(_blame(cause, error), cause.condition) from error
    if refusals:
        raise refusals[0]
    return results


def _blame(cause: Untraceable, error: Exception) -> str:
    """What stopped the trace, as the user wrote it: not what a library then did inside."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    own = [k for k, module in enumerate(modules) if not is_library(module)]
    if not own:
        return str(cause)
    last = own[-1]
    line = traceback.extract_tb(error.__traceback__)[last]
    place = f" (line {line.lineno}: {line.line})" if line.line else ""
    if last + 1 == len(frames):
        return f"{cause}{place}"
    callee = frames[last + 1].f_code.co_name
    package = modules[last + 1].partition(".")[0]
    if package not in ("masterflow", "numpy"):
        return f"the function {callee} of {package}{place}"
    return f"{cause}{place or f' (in a call of {callee})'}"


def _unscaled(_: Node, node: Node) -> Node:
    """A direct call lets a norm overflow."""
    return filled(node, 1.0) if node.name == "scale" else node


def _check(results: dict[str | None, Traced], expected: dict[int, dict[str | None, Array]]) -> None:
    mismatch = Untraceable("something whose trace gives other numbers than a direct call")
    shapes = {key: x.shape for key, x in results.items()}
    if any({key: x.shape for key, x in sample.items()} != shapes for sample in expected.values()):
        raise mismatch
    nodes = rebuilt([x.node for x in results.values()], _unscaled)
    for key, values in zip(results, probe(enforced(nodes)), strict=True):
        if all((values[k] == sample[key]).all() for k, sample in expected.items()):
            continue
        direct = np.array([sample[key] for sample in expected.values()], float)
        traced = values[list(expected)]
        is_finite = np.isfinite(direct)
        rounding = 1e-9 * np.max(abs(direct), where=is_finite, initial=0.0)
        is_same = (traced == direct) | (np.isnan(traced) & np.isnan(direct))
        if not np.all((abs(traced - direct) <= 2 * rounding) | is_same):
            raise mismatch


def _reads_state(argument: Traced) -> bool:
    return any(x.payload.is_state for x in inputs_of([argument.node]))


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
    ends = np.cumsum([0, *(x.size for x in example.values())]).tolist()
    call = Traced(Node("call", tuple(x.node for x in arguments.values()), opaque, (ends[-1] + 1,)))
    return {
        key: call[start : start + x.size].reshape(x.shape).copy()
        for (key, x), start in zip(example.items(), ends, strict=False)
    }
