"""A model as the recursion that it stands for."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from masterflow._expression.text import formula
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import stand_in_for
from masterflow._model.draws import Draws
from masterflow._model.increment import trace_increment
from masterflow._model.measures import DataMeasure
from masterflow._model.optimisers import Optimiser
from masterflow._model.rules import UpdateRule
from masterflow._model.values import brief
from masterflow._model.wrappers import Magnified, Wrapper
from masterflow._problem import Problem
from masterflow._sources.sources import StepCount


def _symbols(rule: UpdateRule) -> dict[str, str]:
    return {part: f"Q_{part}" if rule.state[1:] else "Q" for part in rule.state}


def _stages(rule: UpdateRule, data: DataMeasure, state: Mapping[str, Traced]) -> Iterator[str]:
    """Q for one datum, and then what each wrapper makes of it."""
    draws, symbols, own = Draws(), _symbols(rule), {part: state[part] for part in rule.state}
    first, _, offered = trace_increment(rule._with(_stages=()), own, data, draws)
    q, known = {part: stand_in_for(x) for part, x in own.items()}, len(draws.nodes)

    def text(value: Any, **further: Any) -> str:
        named = {**state, **offered, **{symbols[k]: x for k, x in q.items()}, **further}
        names = {name: x.node for name, x in named.items() if isinstance(x, Traced)}
        for node, source in zip(draws.nodes[known:], draws.sources[known:], strict=True):
            names["n" if isinstance(source, StepCount) else "random"] = node
        return formula(Traced(value).node, names)

    if rule._is_loss:
        yield f"loss = {text(rule._user_function.trace(offered))}"
    for part, symbol in symbols.items():
        yield f"{symbol} = {f'-d loss / d {part}' if rule._is_loss else text(first[part])}"
    for stage in rule._stages:
        if isinstance(stage, Wrapper):
            yield f"{symbols[stage.part]} = {text(stage.apply(q[stage.part], offered, draws))}"
        elif isinstance(stage, Optimiser):
            new = stage.apply(q, state, draws)
            memory = {part: x for part, x in new.items() if part not in q}
            yield from (f"{part} <- {text(x)}" for part, x in memory.items())
            yield from (f"{x} = {text(new[part], **memory)}" for part, x in symbols.items())
        elif isinstance(stage, Magnified):
            far = ", ".join(f"{stage.factor:g} * {part}" for part in stage.parts)
            yield from (f"{symbols[k]} = {symbols[k]}({far}) / {stage.factor:g}" for k in own)
        else:
            yield from (f"{x} = mean of {x} over {stage} data" for x in symbols.values())


def recursion(
    problem: Problem, rule: UpdateRule, data: DataMeasure, initial: Mapping[str, object]
) -> str:
    """One step, as assignments in the user's names. Shapes are left out."""
    lines = list(_stages(rule, data, problem.state))
    updates = zip(_symbols(rule).items(), problem.schedules, problem.rates, strict=False)
    for (part, symbol), schedule, rate in updates:
        step = f"{part} + {f'{schedule!r}(n)' if rate is None else rate} * {symbol}"
        own = problem.layout.slices[part]
        has_walls = np.isfinite([problem.low[own], problem.high[own]]).any()
        lines.append(f"{part} <- {f'clip({step})' if has_walls else step}")
    for x in problem.averages:
        decay = f", with decay {x.decay}" * (x.decay is not None)
        lines.append(f"{x.name} = mean of {x.part} from step {x.start}{decay}")
    starts = ", ".join(f"{part} = {brief(x)}" for part, x in initial.items())
    return "\n".join([*lines, f"data: {data!r}", f"start: {starts}"])
