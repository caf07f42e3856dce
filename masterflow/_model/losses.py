"""From a loss to ``Q = -d loss / d state``, for each half of a complex part."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.affine import substituted
from masterflow._expression.direct import flattened
from masterflow._expression.dtypes import is_complex, joined
from masterflow._expression.graph import Node, Program
from masterflow._expression.guards import enforced, fallible
from masterflow._expression.memo import Memo
from masterflow._expression.numpy_reader import evaluate_arrays
from masterflow._expression.refusal import Untraceable
from masterflow._expression.ties import descent_of
from masterflow._expression.traced import Traced, as_traced, nodes_of, on_nodes, paired
from masterflow._expression.tracing import PROBES, Probe, stand_ins
from masterflow._model.functions import UserFunction, require_real
from masterflow._model.inputs import as_numbers
from masterflow._model.trees import halves, leaves_of, nested, path_of
from masterflow._model.types import States
from masterflow._numerics.arrays import Array, Floats

# For direct calls, once a trace has passed its checks. Each holds the tables that its loss reads.
_GRADIENTS = Memo(16, np.inf)


def descent(
    loss: UserFunction, offered: Mapping[str, Any], parts: Collection[str]
) -> dict[str, Traced]:
    """Q for each part, from traced arguments."""
    results = loss.trace_all(offered)
    if list(results) != [()] or results[()].size != 1:
        given = f"shape {results[()].shape}" if () in results else "a mapping"
        raise ModelError(
            f"{loss.label} must return one number, the loss of one datum; got {given}. Sum it."
        )
    value = require_real(results[()], loss.label).reshape(()).node
    try:
        slopes = descent_of(value, nodes_of(offered[part] for part in parts))
    except Untraceable as refusal:
        raise ModelError(
            f"{loss.label} cannot be differentiated, because it uses {refusal}. Write it with "
            "operations that compile, or give its gradient to mf.rule."
        ) from None
    kept = set(fallible(slopes))
    # A step of the loss that can fail must still fail, even if the gradient does not need it.
    lost = [x for x in fallible([value]) if x not in kept]
    if lost:
        slopes = enforced(slopes, lost)
    return dict(zip(parts, on_nodes(slopes, (offered[x].dtype for x in parts)), strict=True))


def _on_numbers(
    loss: UserFunction, offered: Mapping[str, Any], samples: Mapping[Node, Floats], parts: list[str]
) -> list[Floats]:
    """Q at one sample of the inputs. A loss is traced each time, since its globals may change."""
    values = [x[None] for x in samples.values()]
    slot: list[Program] = []
    with contextlib.suppress(Untraceable), np.errstate(all="ignore"):  # `descent` says why
        results = loss.trace_all(offered, checks=False)
        trace = Program.of(list(samples), nodes_of(results.values()))
        slot = _GRADIENTS.slot(trace, list(halves({x: offered[x] for x in parts})), list(results))
    if slot:
        q = evaluate_arrays(slot[0], values)
        if all(np.isfinite(x).all() for x in q):  # else a direct call may have an error to show
            return q
    slopes = nodes_of(descent(loss, offered, parts).values())
    program = Program.of(list(samples), enforced(slopes))
    slot[:] = [program]
    return evaluate_arrays(program, values)


def _as_argument(values: Array, is_state: bool) -> Traced:
    """An input, so that one gradient serves many calls; or else a constant.

    The graph takes its inputs to be finite, and knows the range of integers only from 0 up.
    """
    if is_complex(values):
        return paired(_as_argument(values.real, is_state), _as_argument(values.imag, is_state))
    is_whole = values.dtype.kind != "f"
    is_usual = values.size and (values >= 0 if is_whole else np.isfinite(values)).all()
    if not (is_state or is_usual):
        return Traced(values)
    atoms = 2 ** int(values.max()).bit_length() if is_whole else 0
    stack = functools.partial(np.broadcast_to, values.astype(float), (PROBES, *values.shape))
    return Traced(Node("input", (), Probe(stack, atoms=atoms), values.shape), values.dtype)


def descent_at(
    loss: UserFunction,
    given: Mapping[str, Any],
    parts: tuple[str, ...],
    parameters: Collection[str],
) -> States:
    """Q for one sample, as a rule returns it. Inside another rule, the arguments may be traced."""
    state = leaves_of({part: given[part] for part in parts})
    data = {name: x for name, x in given.items() if name not in (*parts, *parameters)}
    arrays: dict[str, Any] = {
        k: x if isinstance(x, Traced) else as_numbers(x, k, infinite=True, nan=True, real=False)
        for k, x in (state | data).items()
    }
    dtypes = [np.result_type(arrays[part].dtype, float) for part in state]
    arrays |= {part: arrays[part].astype(x) for part, x in zip(state, dtypes, strict=True)}
    fixed = {name: given[name] for name in parameters if name in given}
    q: list[Any]
    if any(isinstance(x, Traced) for x in flattened(given).values()):
        traced = {name: as_traced(x).copy() for name, x in arrays.items()}
        # The derivative is taken in fresh inputs, since the data may depend on a part.
        inputs = stand_ins({part: traced[part] for part in state})
        slopes = descent(loss, fixed | traced | inputs, list(state)).values()
        places = zip(nodes_of(inputs.values()), nodes_of(traced[x] for x in state), strict=True)
        q = on_nodes(substituted(nodes_of(slopes), dict(places)), dtypes)
    else:
        inputs = {name: _as_argument(x, name in state) for name, x in arrays.items()}
        pairs = zip(nodes_of(inputs.values()), halves(arrays).values(), strict=True)
        samples = {node: x.astype(float) for node, x in pairs if node.name == "input"}
        found = _on_numbers(loss, fixed | inputs, samples, list(state))
        q = [np.array(x[0])[()] for x in joined(found, dtypes)]
    tree = nested(dict(zip(map(path_of, state), q, strict=True)))
    return tree[parts[0]] if len(parts) == 1 else tree  # type: ignore[no-any-return]
