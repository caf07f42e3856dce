"""A model as the recursion that it stands for."""

from collections.abc import Mapping

import attrs
import numpy as np

from masterflow._model.measures import DataMeasure
from masterflow._model.values import brief
from masterflow._problem import Problem


def recursion(problem: Problem, data: DataMeasure, initial: Mapping[str, object]) -> str:
    """One line for each part, in the user's names. Shapes are left out."""
    program, lines = problem.summand_graph.program, []
    inputs, single = program.nodes()[0], attrs.evolve(problem, datum_graph=problem.summand_datum)
    steps = zip(problem.state, problem.schedules, program.inline(inputs), strict=True)
    for k, (part, schedule, node) in enumerate(steps):
        rate, q = problem.rates[k] if k < len(problem.rates) else None, single.formula(node, inputs)
        gain = f"{schedule!r}(n) * " if rate is None else f"{rate} * " * (rate != 1)
        step = f"{part} + {gain}{f'mean over {problem.batch} data of ' * (problem.batch > 1)}({q})"
        own = problem.layout.slices[part]
        has_walls = np.isfinite([problem.low[own], problem.high[own]]).any()
        lines.append(f"{part} <- {f'clip({step})' if has_walls else step}")
    starts = ", ".join(f"{part} = {brief(x)}" for part, x in initial.items())
    return "\n".join([*lines, f"data: {data!r}", f"start: {starts}"])
