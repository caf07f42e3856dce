"""A `Clock` for theory on the chain: each function of the step becomes a part, as a gain does."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from masterflow._expression.affine import substituted
from masterflow._expression.graph import Node, Program, inputs_of, kinds_of, rebuilt
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.structure import functions_of
from masterflow._expression.traced import Traced
from masterflow._model.increment import state_input
from masterflow._model.schedules import Changes, Schedule
from masterflow._numerics.arrays import Floats, Integers


@attrs.frozen(slots=False, eq=False, repr=False)
class _Function(Schedule):
    """A number that a program finds from the step, which each of its inputs is."""

    program: Program

    def _gains(self, steps: Integers) -> Floats:
        rows = np.repeat(1.0 * steps[:, None], self.program.inputs, axis=1)
        return evaluate_rows(self.program, rows)[:, 0]

    def __call__(self, step: int) -> float:
        return float(self._gains(np.array([step]))[0])


def without_clocks(
    outputs: Sequence[Node], clocks: Sequence[Node], last: int
) -> tuple[list[Node], dict[str, tuple[Traced, Changes]]]:
    """The same outputs, of new parts; and the input and the schedule of each, up to a last step."""

    def blended(_: Node, node: Node) -> Node:
        """A choice by the step is no jump in the state."""
        if node.name != "where" or not clocks:
            return node
        test, first, second = node.operands
        read = set(inputs_of([test]))
        if not (read and read <= set(clocks)) or set(inputs_of([node])) <= set(clocks):
            return node
        share = Traced(test) != 0
        return Traced(only_if(share, first) + only_if(~share, second)).node

    def only_if(share: Traced, x: Node) -> Any:
        """A guard's NaN must not be multiplied by 0."""
        is_known = set(inputs_of([x])) <= set(clocks)
        return np.where(share, Traced(x), 0.0) if is_known else share * Traced(x)

    outputs = rebuilt(outputs, blended)
    rng = np.random.default_rng(0)
    parts: dict[str, tuple[Traced, Changes]] = {}
    functions = functions_of(clocks, outputs)
    kinds = kinds_of(functions)  # equal ones share their parts
    values = {}
    for kind, node in {kinds[x]: x for x in functions}.items():
        entries = []
        for k in range(node.size):
            entry = Traced(node).reshape(-1)[k].node
            function = _Function(Program.of(clocks, [entry]))
            entries.append(state_input(Traced(function(0)), rng))
            parts[f"<clock {len(parts)}>"] = entries[-1], Changes(function, last)
        values[kind] = Traced(entries).reshape(node.shape).node
    return substituted(outputs, {x: values[kinds[x]] for x in functions}), parts
