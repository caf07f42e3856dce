"""A rule and its wrappers, traced on the state and the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.direct import spelt
from masterflow._expression.dtypes import is_complex
from masterflow._expression.graph import Node
from masterflow._expression.symbols import symbols_in
from masterflow._expression.traced import Traced, as_traced, by_halves, nodes_of
from masterflow._expression.tracing import PROBES, Probe, probe
from masterflow._model.draws import Draws
from masterflow._model.functions import LargeIntegers
from masterflow._model.inputs import as_formulas
from masterflow._model.labels import dimensions_of
from masterflow._model.losses import descent
from masterflow._model.measures import DataMeasure
from masterflow._model.rules import UpdateRule
from masterflow._model.trees import matched, path_of, paths_by_name
from masterflow._model.wrappers import Magnified, Wrapper
from masterflow._sources import Minibatch

Parts = dict[str, Traced]


class Increment(NamedTuple):
    """As functions of the state and of sources."""

    q: Parts
    datum: Parts  # of a minibatch, the first
    offered: dict[str, Any]  # the names that a further wrapper may use


def state_input(start: Traced, rng: np.random.Generator) -> Traced:
    """An input whose samples are starts, and points near them: w = 0 alone would check little."""
    if is_complex(start):
        return by_halves(lambda x: state_input(x, rng), start)
    samples = probe([start.node])[0].copy()
    moved = samples[PROBES // 2 :]
    moved += (4 * rng.random(moved.shape) - 2) * np.where(moved, abs(moved) / 4, 1.0)
    return Traced(Node("input", (), Probe(samples.view, is_state=True), start.shape))


def _like(part: Traced, q: Any) -> Traced:
    """Q in floats. That of a complex part is complex."""
    return as_traced(q).astype(complex) if is_complex(part) else as_traced(q).inexact()


def trace_increment(
    rule: UpdateRule,
    state: Parts,
    data: DataMeasure,
    draws: Draws,
    minibatches: list[tuple[int, list[Node]]] | None = None,
    *,
    is_marked: bool = False,
) -> Increment:
    """Q for the user's parts, and for those that optimisers add.

    A list of ``minibatches`` is given the size of each, and the mean of Q over it. With
    ``is_marked`` there is one datum, and a `Minibatch` for each mean. One of size 1 ends the rule.
    """
    if shared := [name for name in paths_by_name(state) if name in data.fields]:
        raise ModelError(f"{shared[0]!r} is both a part of the state and a data field; rename one.")
    own = rule._own(state)
    parameters = rule._bound()
    if shared := [name for name in own if name in parameters]:
        raise ModelError(f"{shared[0]!r} is both a leaf of the state and a parameter; rename one.")
    for name, value in parameters.items():
        draws.axes.append((f"the parameter {name!r}", dimensions_of(value)))
        if symbols_in(value):
            parameters[name] = draws.constants(as_formulas(value, name))

    def marked(found: Increment, size: int) -> Increment:
        mark = Traced(draws.add(Minibatch(1, data=size), Probe(lambda: np.ones(PROBES)), ()))
        return found._replace(q={part: x * mark for part, x in found.q.items()})

    def through(stages: int, state: Parts) -> Increment:
        """After that many stages."""
        if not stages:
            draws.state = state
            found = _unwrapped(rule, state, data._draw(draws), parameters)
            return marked(found, 1) if is_marked else found
        stage = rule._stages[stages - 1]
        if isinstance(stage, Wrapper):
            q, datum, offered = through(stages - 1, state)
            chosen = {part: q[part] for part in stage.chosen(own)}
            for part, x in stage.apply(chosen, state, offered, draws).items():
                q[part] = _like(state[part], x) if part in own else x - state[part]
            return Increment(q, datum, offered)
        if isinstance(stage, Magnified):
            parts = [part for part in stage.parts if part in state]
            far = {part: state[part] * stage.factor for part in parts}
            q, datum, offered = through(stages - 1, state | far)
            near = {part: q[part] / stage.factor for part in parts if part in q}
            return Increment(q | near, datum, offered | state)
        if is_marked:
            return marked(through(stages - 1, state), stage)
        first = len(draws.nodes)
        q, datum, _ = through(stages - 1, state)
        if stage == 1:
            return Increment(q, datum, state | parameters)
        stacks = draws.stacked(first, stage, [*q.values(), *datum.values()])
        mean = {part: x.sum(axis=0) / stage for part, x in zip(q, stacks, strict=False)}
        datum = {name: x[0] for name, x in zip(datum, stacks[len(q) :], strict=True)}
        if minibatches is not None:
            minibatches.append((stage, nodes_of(mean.values())))
        return Increment(mean, datum, state | parameters)

    found = through(len(rule._stages), state)
    return found._replace(q={part: found.q[part] for part in state})


def _unwrapped(
    rule: UpdateRule, state: Parts, datum: Parts, parameters: Mapping[str, Any]
) -> Increment:
    function = rule._user_function
    offered = {**state, **datum, **parameters}
    own = rule._own(state)
    seen: dict[str, Any] = {part: state[part] for part in own} | datum | dict(parameters)
    if rule._is_loss:
        q = descent(function, seen, own)
    else:
        several = f"{{part: Q}} for the parts {list(rule.state)}"
        form = several if len(rule.state) > 1 else "a Q in the form of the state"
        q = matched(function.trace_all(seen), own, f"{function.label} must return {form}")
    for part in own:
        if q[part].shape != state[part].shape:
            raise ModelError(
                f"{function.label} returned a Q of shape {q[part].shape} for "
                f"{spelt(path_of(part))!r}, whose initial value has shape {state[part].shape}. "
                "The two must have the same shape."
            )
    exact = {name: x for name, x in datum.items() if not isinstance(x, LargeIntegers)}
    return Increment({part: _like(state[part], x) for part, x in q.items()}, exact, offered)
