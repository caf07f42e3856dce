"""A model as the recursion that it stands for."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from masterflow._expression.dtypes import is_complex
from masterflow._expression.text import formula
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import stand_ins
from masterflow._model.draws import Draws
from masterflow._model.increment import trace_increment
from masterflow._model.measures import DataMeasure
from masterflow._model.rules import UpdateRule
from masterflow._model.trees import whole_of, wholes
from masterflow._model.values import brief
from masterflow._model.wrappers import Magnified, Wrapper
from masterflow._problem import Problem
from masterflow._sources import StepCount


def _symbols(leaves: Collection[str]) -> dict[str, str]:
    """What each one's Q is called."""
    return {part: f"Q_{part}" if len(leaves) > 1 else "Q" for part in leaves}


def _stages(rule: UpdateRule, data: DataMeasure, state: Mapping[str, Traced]) -> Iterator[str]:
    """Q for one datum, and then what each wrapper makes of it."""
    declared = {part: state[part] for part in rule._own(state)}
    symbols = _symbols(declared)
    draws = Draws()
    first, _, offered = trace_increment(rule._with(_stages=()), declared, data, draws)
    if is_complex([*offered.values(), *state.values()]):  # in real terms it would fill a page
        yield f"{', '.join(symbols.values())} = {rule!r}"
        return
    of_data = len(draws.nodes)  # any later draws are the wrappers' own
    q = stand_ins(declared)

    def text(value: Any, **further: Any) -> str:
        named = {**state, **offered, **{symbols[k]: x for k, x in q.items()}, **further}
        names = {name: x.node for name, x in named.items() if isinstance(x, Traced)}
        for node, source in zip(draws.nodes[of_data:], draws.sources[of_data:], strict=True):
            names["n" if isinstance(source, StepCount) else "random"] = node
        return formula(Traced(value).node, names)

    if rule._is_loss:
        yield f"loss = {text(rule._user_function.trace(offered))}"
    for part, symbol in symbols.items():
        yield f"{symbol} = {f'-d loss / d {part}' if rule._is_loss else text(first[part])}"
    for stage in rule._stages:
        if isinstance(stage, Wrapper):
            chosen = stage.chosen(q)
            new = stage.apply({part: q[part] for part in chosen}, state, offered, draws)
            memory = {part: x for part, x in new.items() if part not in q}
            yield from (f"{part} <- {text(x)}" for part, x in memory.items())
            yield from (f"{symbols[part]} = {text(new[part], **memory)}" for part in chosen)
        elif isinstance(stage, Magnified):
            far = ", ".join(f"{stage.factor:g} * {part}" for part in stage.parts)
            yield from (f"{x} = {x}({far}) / {stage.factor:g}" for x in symbols.values())
        else:  # the size of a minibatch
            yield from (f"{x} = mean of {x} over {stage} data" for x in symbols.values())


def recursion(
    problem: Problem, rule: UpdateRule, data: DataMeasure, initial: Mapping[str, object]
) -> str:
    """One step, as assignments in the user's names. Shapes are left out."""
    lines = list(_stages(rule, data, wholes(problem.state)))
    for part, symbol in _symbols(initial).items():
        k = [*map(whole_of, problem.state)].index(part)
        gain = f"{problem.schedules[k]!r}(n)" if problem.rates[k] is None else problem.rates[k]
        step = f"{part} + {gain} * {symbol}"
        own = problem.layout.owners == k
        if np.isfinite([problem.low[own], problem.high[own]]).any():
            step = f"wrap({step})" if part in problem.phases else f"clip({step})"
        lines.append(f"{part} <- {step}")
    for x in problem.averages:
        decay = "" if x.decay is None else f", with decay {x.decay}"
        lines.append(f"{x.name} = mean of {x.part} from step {x.start}{decay}")
    starts = ", ".join(f"{part} = {brief(x)}" for part, x in initial.items())
    return "\n".join([*lines, f"data: {data!r}", f"start: {starts}"])
