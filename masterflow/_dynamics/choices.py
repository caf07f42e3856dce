"""Tests of the state that no continuous datum blurs, such as a greedy choice.

Where none of them ties, each is a constant, and the rule is smooth in a piece of the state space.
"""

import numpy as np

from masterflow._averaging import few_nodes
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Program
from masterflow._expression.operations import Form
from masterflow._expression.scalars import in_scalars, whole_of
from masterflow._expression.structure import dependencies, form_of, mask_of, non_stepwise_inputs
from masterflow._expression.switches import in_sign_form
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Feature, Problem, features
from masterflow._sources import Record
from masterflow._sources.random_map import RandomMap


def has_choices(problem: Problem) -> bool:
    """Whether the rule jumps, but has a slope between its jumps.

    The rows of a record stand for continuous data, whose jumps add up to a slope of their own.
    """
    graph = problem.summand_graph
    has_slope = min(non_stepwise_inputs(graph.program), default=np.inf) < graph.given
    if not (has_slope and features(problem, [Feature.JUMP])):
        return False
    return not any(isinstance(x, Record) for x in problem.summand.sources)


def tie(point: Floats) -> UnsupportedError:
    """The refusal of a fixed point at which the rule jumps."""
    return UnsupportedError(
        f"A test of the state ties at {brief(point)}, as where two actions are equally good. The "
        "rule jumps there, so it has no linearisation.",
        "Use MonteCarlo.",
    )


def _outcomes(function: RandomMap) -> RandomMap:
    """The last values that the state moves by steps alone. A tie between two losers moves none."""
    whole = whole_of(function.program)
    program = whole or in_sign_form(function.program, function.continuous)
    owners = function.owners if whole else range(program.inputs)
    state = mask_of({owners[k] for k in range(function.variables)})
    data = mask_of({owners[k] for k in function.continuous})
    read = dependencies(program)
    moving = dependencies(program, through_jumps=False)
    blurred: set[int] = set()
    stepwise = set()
    used = set(program.outputs)
    for k, x in program.body():
        is_blurred = form_of(x) is Form.JUMP and any(moving[j] & data for j in x.operands)
        if (is_blurred and read[k] & state) or blurred.intersection(x.operands):
            blurred.add(k)
        if read[k] & state and not (moving[k] & state or k in blurred):
            stepwise.add(k)
        else:
            used.update(x.operands)
    inputs, nodes = program.nodes()
    last = Program.of(inputs, [nodes[k] for k in sorted(stepwise & used)])
    return RandomMap(in_scalars(last) if whole else last, function.sources)


def chooses_otherwise(problem: Problem, point: Floats, offsets: Floats) -> Array:
    """For each offset, as (offset, component): whether it changes a choice, for any datum."""
    function = _outcomes(problem.summand)
    values = function.values(np.vstack([point, point + offsets]), few_nodes(function, 2).nodes)
    is_same = np.isclose(values[:, 1:], values[:, :1], rtol=1e-9, atol=0, equal_nan=True)
    return np.asarray(~is_same.all(axis=(0, 2)))
