"""From a loss to ``Q = -d loss / d state``."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.affine import substituted
from masterflow._expression.guards import enforced, fallible
from masterflow._expression.refusal import Untraceable
from masterflow._expression.ties import descent_of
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
        slopes = descent_of(value, [offered[part].node for part in parts])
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
    return dict(zip(parts, map(Traced, slopes), strict=True))


def descent_at(
    loss: UserFunction,
    given: Mapping[str, Any],
    parts: tuple[str, ...],
    parameters: Collection[str],
) -> States:
    """Q for one sample, as a rule returns it. Inside another rule, the arguments may be traced."""
    arrays = {
        name: x if isinstance(x, Traced) else Traced(as_numbers(x, name, infinite=True, nan=True))
        for name, x in given.items()
        if name not in parameters or isinstance(x, Traced)
    }
    state = {part: arrays[part].astype(float) for part in parts}
    # The derivative is taken in fresh inputs, since the data or other parts may depend on a part.
    inputs = {part: stand_in_for(x) for part, x in state.items()}
    q = descent(loss, {**given, **arrays, **inputs}, parts)
    places = {inputs[part].node: state[part].node for part in parts}
    nodes = substituted([x.node for x in q.values()], places)
    if any(isinstance(x, Traced) for x in given.values()):
        values: list[Any] = [*map(Traced, nodes)]
    else:
        values = [np.array(x[0])[()] for x in probe(enforced(nodes))]
    return values[0] if len(parts) == 1 else dict(zip(parts, values, strict=True))
