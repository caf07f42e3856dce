"""Rough prices in seconds of one core. They are counted and never timed, so choices repeat."""

import math

import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._model.sources import Finite
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request

ADDITION = 1e-10  # compiled
DRAW, PYTHON_CALL = 20, 100_000  # in additions, as measured side by side
_IN_NUMPY = 3e-9  # one operation on one sample
_MOST_NODES = 2**17


def step_cost(problem: Problem) -> float:
    """Of one member's step in a simulation."""
    graph = problem.increment_graph
    draws = sum(math.prod(graph.drawn[k][1]) for k in graph.needed)
    calls = PYTHON_CALL * len(graph.program.calls) * problem.batch
    return ADDITION * (work_of(graph.program) + DRAW * draws + calls + 10)


def average_cost(problem: Problem, power: int = 2) -> float:
    """Of one average of a power of Q over the data."""
    function, program = problem.summand, problem.summand_graph.program
    atoms = math.prod(float(x.size) for x in function.used.values() if isinstance(x, Finite))
    smooth = len(function.continuous.keys() & function.non_polynomial)
    plain = (2.0 * (len(function.continuous) - smooth) + 1) ** min(power, 4)
    nodes = min(atoms * plain * 40.0 ** min(smooth, 4), max(_MOST_NODES, min(atoms, 2**22)))
    nodes *= 20 if (True, True) in function.tests else 1  # it is split at each jump
    return nodes * (_IN_NUMPY * work_of(program) + ADDITION * PYTHON_CALL * len(program.calls))


def slowest_gain(problem: Problem) -> float:
    """The least first gain that is not 0. It sets the time to relax."""
    return float(min((x for x in problem.gains(np.zeros(1, int))[0] if x), default=1.0))


def last_step(request: Request) -> int:
    """0 if no steps are asked for."""
    return 0 if request.steps is None else int(request.steps[-1])
