"""Which route an average takes, and what it will cost."""

import math
from collections.abc import Sequence

from masterflow._averaging.expectation import Expectation
from masterflow._averaging.integrand import require_moments
from masterflow._averaging.split_expectation import SplitExpectation
from masterflow._backend.kernel import work_of
from masterflow._cost import NUMPY_ENTRY, PYTHON_CALL
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.operations import Form
from masterflow._expression.scalars import Whole, whole_of
from masterflow._expression.switches import in_sign_form, switches
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem
from masterflow._sources import Finite
from masterflow._sources.random_map import RandomMap, Reads

FEW_SOURCES = 3  # past this, splitting at mere corners costs more than Sobol points

# For the estimate of a cost.
_GRID_NODES = 40.0  # for one curved source, typically
_SAMPLED_NODES = 2**17  # the most that a grid has, or Sobol points
_SUMMED_ATOMS = 2**22  # the most that are summed one by one
_SPLITTING = 20  # the factor by which splitting at each jump is dearer; found by trial


def average(
    function: RandomMap, power: int, points: Floats, derivatives: Sequence[int] = ()
) -> Expectation:
    """For products of up to ``power`` outputs, converged at ``points``, with their derivatives.

    The power k needs ``derivatives[k - 1]`` of them. The nodes are the same for every state, unless
    the state moves a place at which the map jumps or bends.
    """
    if whole_of(function.program):
        if any(derivatives) and Reads(state=True, data=True) in function.tests:
            raise UnsupportedError(
                f"The rule jumps with the state, and has {Whole.reason}. The derivative of its "
                "mean cannot be found."
            )
    elif _state_moves_a_switch(function):
        sources = function.continuous.keys()
        jumps = sources & structure.inputs_through(function.program, Form.JUMP)
        if any(derivatives) or jumps or len(sources) <= FEW_SOURCES:
            require_moments(function, power, points)
            return SplitExpectation(function, power, points)
    return Expectation(function, power, points, derivatives)


def _state_moves_a_switch(function: RandomMap) -> bool:
    program = in_sign_form(function.program, function.continuous)
    masks = structure.dependencies(program)
    given = structure.mask_of(range(function.given))
    return any(masks[k] & given for k in switches(program, function.continuous))


def average_cost(problem: Problem, power: int = 2) -> float:
    """Roughly the seconds of one average of a power of Q. This is quick at any size of model."""
    graph = problem.summand_graph
    program = graph.program
    non_polynomial = structure.non_polynomial_inputs(program)
    atoms = 1.0
    polynomial = curved = 0
    # Exponents stop at 4 so that nothing overflows; the nodes are limited below in any case.
    for k, source in graph.needed.items():
        count = math.prod(graph.drawn[k][1])
        if isinstance(source, Finite):
            atoms *= float(source.size) ** min(count, 4)
        elif graph.given + k in non_polynomial:
            curved += count
        else:
            polynomial += count
    nodes = atoms * (2.0 * polynomial + 1) ** min(power, 4) * _GRID_NODES ** min(curved, 4)
    nodes = min(nodes, max(_SAMPLED_NODES, min(atoms, _SUMMED_ATOMS)))
    if curved and structure.inputs_through(program, Form.JUMP) & set(range(graph.given)):
        nodes *= _SPLITTING
    return nodes * (NUMPY_ENTRY * work_of(program) + PYTHON_CALL * len(program.calls))
