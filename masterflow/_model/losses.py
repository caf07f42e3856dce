"""From a loss to ``Q = -d loss / d state``."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.gradient import gradient
from masterflow._expression.graph import Program, as_node, walk
from masterflow._expression.guards import enforced
from masterflow._expression.refusal import Untraceable
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import probe, stand_in_for
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_numbers
from masterflow._model.types import States


def descent(
    loss: UserFunction, offered: Mapping[str, Any], parts: Collection[str]
) -> dict[str, Traced]:
    """Q for each part, from traced arguments."""
    results = loss.trace_all(offered)
    if list(results) != [None] or results[None].size != 1:
        given = f"shape {results[None].shape}" if None in results else "a mapping"
        raise ModelError(
            f"{loss.label} must return one number, the loss of one datum; got {given}. Sum it."
        )
    value = results[None].reshape(()).node
    try:
        slopes = gradient([value], [as_node(-1.0)], [offered[part].node for part in parts])
    except Untraceable as refusal:
        raise ModelError(
            f"{loss.label} cannot be differentiated, because it uses {refusal}. Write it with "
            "operations that compile, or give its gradient to mf.rule."
        ) from None
    kept = set(walk(slopes))
    if lost := [x for x in walk([value]) if x.name == "guard" and x not in kept]:
        slopes = enforced(slopes + lost)
    return dict(zip(parts, map(Traced, slopes), strict=False))


def descent_at(
    loss: UserFunction,
    given: Mapping[str, Any],
    parts: tuple[str, ...],
    parameters: Collection[str],
) -> States:
    """Q for one sample, as a rule returns it. Inside another rule, the arguments may be traced."""
    arrays = {
        name: x if isinstance(x, Traced) else Traced(as_numbers(x, name, infinite=True))
        for name, x in given.items()
        if name not in parameters or isinstance(x, Traced)
    }
    arrays |= {part: arrays[part].astype(float) for part in parts}
    inputs = {name: stand_in_for(x) for name, x in arrays.items()}
    q = descent(loss, {**given, **inputs}, parts)
    program = Program.of([x.node for x in inputs.values()], [x.node for x in q.values()])
    nodes = program.inline([x.node for x in arrays.values()])
    if any(isinstance(x, Traced) for x in given.values()):
        values: list[Any] = [*map(Traced, nodes)]
    else:
        values = [np.array(x[0])[()] for x in probe(nodes)]
    return values[0] if len(parts) == 1 else dict(zip(parts, values, strict=True))
