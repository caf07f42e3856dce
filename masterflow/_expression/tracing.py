"""Turn a call of a user's function into nodes, and check those against the function itself."""

import contextlib
import contextvars
import functools
import itertools
import pickle
import random
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.exceptions import ComplexWarning

from masterflow._errors import ModelError
from masterflow._expression.arrays import filled
from masterflow._expression.complex_calls import keeping_imaginary_parts, watched
from masterflow._expression.copying import copied, is_library, reached
from masterflow._expression.direct import DirectCall, Path, Results, as_results
from masterflow._expression.dtypes import (
    COMPLEX,
    REAL,
    WIDE,
    DType,
    is_complex,
    joined,
    narrowed_each,
    seen_as,
)
from masterflow._expression.graph import ON_NEW_NODE, Node, Program, inputs_of, rebuilt
from masterflow._expression.guards import enforced
from masterflow._expression.numpy_reader import evaluate_arrays, split_rows
from masterflow._expression.opaque import Opaque
from masterflow._expression.rebinding import rebound
from masterflow._expression.refusal import REFUSALS, Unordered, Untraceable, refuse
from masterflow._expression.traced import Traced, as_traced, nodes_of, on_nodes
from masterflow._numerics.arrays import Floats

PROBES = 8  # samples on which a trace is checked; the first is one that a run could really meet
MAX_OPERATIONS = 60_000  # nodes; a Python loop that makes more takes too long to compile
_ROUNDING = 2e-9  # between a trace and a direct call, relative to the largest result; by trial
_IDLE = 0.04  # seconds, and only before a refusal; long enough for a busy thread to draw
_ROUNDS = 5  # of calls; another thread seldom uses a generator during each of so many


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


def _reads_state(*nodes: Node) -> bool:
    return any(x.payload.is_state for x in inputs_of(nodes))


def stand_ins(values: Mapping[str, Traced]) -> dict[str, Traced]:
    """New inputs with the same samples."""
    nodes = nodes_of(values.values())
    inputs = (
        Node("input", (), Probe(samples.view, _reads_state(x)), x.shape)
        for x, samples in zip(nodes, probe(nodes), strict=True)
    )
    return dict(zip(values, on_nodes(inputs, (x.dtype for x in values.values())), strict=True))


@np.errstate(all="ignore")
def trace_call(
    function: Callable[..., Any],
    label: str,
    arguments: Mapping[str, Traced],
    parameters: Mapping[str, Any],
) -> dict[Path, Traced]:
    """The results of ``function(**arguments, **parameters)``, as nodes.

    If the function cannot be traced, or its trace gives other numbers than it does, the nodes
    come from a ``call`` of the function itself.
    """
    bound = functools.partial(function, **parameters)
    expected = _call_on_probes(bound, label, arguments)
    try:
        results = _traced_or_called(bound, label, arguments, expected)
    except Unordered as refusal:
        raise ModelError(
            f"{label} puts complex numbers in order, with {refusal}, but they have none. Take "
            "their abs, real or imag first."
        ) from None
    for key, result in results.items():
        if result.dtype == REAL:
            result.dtype = seen_as(_type_of(key, expected))
    return results


def _traced_or_called(
    function: Callable[..., Any],
    label: str,
    arguments: Mapping[str, Traced],
    expected: dict[int, Results],
) -> Results:
    try:
        results = unchecked_trace(function, arguments)
        if not _agrees(results, expected):
            raise Untraceable("something whose trace gives other numbers than a direct call")
    except Unordered:
        raise
    except Untraceable as refusal:
        _require_complex_sense(function, label, arguments)
        return _call_opaquely(function, label, arguments, expected, refusal)
    return results


def _type_of(key: Path, expected: dict[int, Results]) -> DType:
    """The type that holds this result of all the samples."""
    return np.result_type(*(sample[key].dtype for sample in expected.values() if key in sample))


def _shapes(results: Results) -> Results:
    return {key: x.shape for key, x in results.items()}


def _are_identical(first: Results, second: Results) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(x, second[key]) or np.array_equal(x, second[key], equal_nan=True)  # slower
        for key, x in first.items()
    )


def _watch_generators(function: Callable[..., Any]) -> Callable[[], bytes]:
    """A way to read the states of the global generators, and of those that a function can reach."""
    kinds = np.random.Generator, np.random.RandomState, random.Random
    own = [x for x in reached(function) if type(x) in kinds]
    return lambda: pickle.dumps([own, np.random.get_state(), random.getstate()])  # noqa: NPY002


def _others_draw(generators: Callable[[], bytes]) -> bool:
    """Whether the generators move while this thread waits, as Dask's threads make them do."""
    before = generators()
    time.sleep(_IDLE)
    return generators() != before


def _samples(arguments: Mapping[str, Traced]) -> dict[str, Any]:
    """Of each argument, as a direct call gets them."""
    values = joined(probe(nodes_of(arguments.values())), (x.dtype for x in arguments.values()))
    pairs = zip(arguments.items(), values, strict=True)
    return {name: narrowed_each(own, x.dtype) for (name, x), own in pairs}


def _require_complex_sense(
    function: Callable[..., Any], label: str, arguments: Mapping[str, Traced]
) -> None:
    """For a function that is not traced: it must neither order complex numbers nor drop a half."""
    samples = _samples(arguments)
    plain = copied(function)
    ways = [lambda x: x, watched] if is_complex([*arguments.values()]) else [lambda x: x]
    with keeping_imaginary_parts(label):
        for way, k in itertools.product(ways, range(PROBES)):
            try:
                plain(**{name: way(own[k].copy()) for name, own in samples.items()})
            except (ComplexWarning, Unordered):
                raise
            except Exception:  # it may lie outside the function's domain
                continue


def _call_on_probes(
    function: Callable[..., Any], label: str, arguments: Mapping[str, Traced]
) -> dict[int, Results]:
    """Direct results, by the number of the sample. Only the first sample has to work.

    A trace would freeze a random number. One that seldom matters shows in its generator alone.
    """
    samples = _samples(arguments)
    direct = DirectCall(function)

    def call(k: int) -> Results:
        try:
            sample = {name: own[k].copy() for name, own in samples.items()}
            returned = direct.overflowing(sample) or as_results(direct.plain(**sample))
            results = {key: np.array(x) for key, x in returned.items()}
            if any(x.dtype.kind not in WIDE for x in results.values()):
                given = returned.get((), returned)
                raise TypeError(f"it must return complex or real numbers, not {given!r}")
        except Exception as error:
            shapes = ", ".join(f"{name} of shape {x.shape}" for name, x in arguments.items())
            raise ModelError(
                f"{label} failed on one sample ({shapes}): {type(error).__name__}: {error}"
            ) from error
        return results

    generators = _watch_generators(function)
    for _ in range(_ROUNDS):
        before = generators()
        expected = {0: call(0)}
        for k in range(1, PROBES):
            with contextlib.suppress(ModelError):  # it may lie outside the function's domain
                expected[k] = call(k)
        # Backwards, so that a memory of the last call shows, and so does a cycle of any length.
        if not all(_are_identical(expected[k], call(k)) for k in reversed(expected)):
            break
        if generators() == before:
            return expected
    else:
        if _others_draw(generators):
            return expected
    raise ModelError(
        f"{label} draws random numbers, or gave two results for the same arguments. Declare "
        "its randomness as a data field, such as Independent(noise=Normal()), and its memory "
        "as a part of the state."
    )


def unchecked_trace(function: Callable[..., Any], arguments: Mapping[str, Traced]) -> Results:
    """The results as nodes; or `Untraceable`."""
    return contextvars.copy_context().run(_trace, function, arguments)


def _trace(function: Callable[..., Any], arguments: Mapping[str, Traced]) -> Results:
    """It sets context variables, so it runs in a context of its own."""
    operations = itertools.count(1)

    def count() -> None:
        if next(operations) > MAX_OPERATIONS:
            refuse(f"more than {MAX_OPERATIONS:,} operations; use whole arrays, and no loop")

    refusals: list[Untraceable] = []
    REFUSALS.set(refusals)
    ON_NEW_NODE.set(count)
    given = {name: x.copy() for name, x in arguments.items()}
    try:
        results = {
            k: as_traced(x).copy() for k, x in as_results(rebound(function)(**given)).items()
        }
    except Exception as error:  # the direct call worked, so the fault is the tracer's
        cause = refusals[0] if refusals else Untraceable("an operation that is not traced")
        raise type(cause)(_blame(str(cause), error), cause.condition) from error
    if refusals:
        raise refusals[0]
    return results


def _blame(cause: str, error: Exception) -> str:
    """What stopped the trace, as the user wrote it: not what a library then did inside."""
    lines = traceback.extract_tb(error.__traceback__)
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    own = [k for k, module in enumerate(modules) if not is_library(module)]
    if not own:
        return cause
    line, *inner = lines[own[-1] :]
    place = f" (line {line.lineno}: {line.line})" if line.line else ""
    if inner:
        package = modules[-len(inner)].partition(".")[0]
        if package not in ("masterflow", "numpy"):
            return f"the function {inner[0].name} of {package}{place}"
        place = place or f" (in a call of {inner[0].name})"
    return cause + place


def _as_in_numpy(_: Node, node: Node) -> Node:
    """A direct call lets a norm overflow, and may put equal entries in any order."""
    if node.name == "argsort":
        return Node("argsort", node.operands, node.payload[::-1], node.shape)
    return filled(node, 1.0) if node.name == "scale" else node


def _agrees(results: Results, expected: dict[int, Results]) -> bool:
    """Whether a trace gives the results of the direct calls."""
    if any(_shapes(sample) != _shapes(results) for sample in expected.values()):
        return False
    nodes = rebuilt(nodes_of(results.values()), _as_in_numpy)
    values = joined(probe(enforced(nodes)), (x.dtype for x in results.values()))
    for key, traced in zip(results, values, strict=True):
        direct = {k: sample[key] * 1.0 for k, sample in expected.items()}
        size = max(np.max(abs(x), where=np.isfinite(x), initial=0.0) for x in direct.values())
        for k, x in direct.items():  # one by one, which saves copies of a large state
            if not np.allclose(traced[k], x, rtol=0, atol=_ROUNDING * size, equal_nan=True):
                return False
    return True


def _call_opaquely(
    function: Callable[..., Any],
    label: str,
    arguments: Mapping[str, Traced],
    expected: dict[int, Results],
    refusal: Untraceable,
) -> Results:
    """The results, like those of the direct calls, as parts of one ``call`` node."""
    nodes = tuple(nodes_of(arguments.values()))
    shapes = _shapes(expected[0])
    dtypes = {key: np.result_type(_type_of(key, expected), REAL) for key in shapes}
    opaque = Opaque(
        function,
        label,
        arguments={name: x.dtype for name, x in arguments.items()},
        shapes=[x.shape for x in nodes],
        results=shapes,
        complex_results=frozenset(key for key, x in dtypes.items() if x == COMPLEX),
        reason=str(refusal),
        branches_on_state=_reads_state(*refusal.condition),
        from_state=np.repeat([*map(_reads_state, nodes)], [x.size for x in nodes]).astype(bool),
    )
    call = Traced(Node("call", nodes, opaque, (opaque.width,)))
    halves = (x[0].node for x in split_rows(call[None], opaque.halves))
    return dict(zip(shapes, on_nodes(halves, dtypes.values()), strict=True))
