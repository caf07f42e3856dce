"""The delay that a state builds for itself, as a queue of stale gradients does.

Members with the same data start a hair apart in one component. The difference then passes from
component to component, and the delay is the steps for which it goes on reaching new ones.
"""

import numpy as np

from masterflow._problem import Problem, Request
from masterflow._simulation.simulator import Simulator

_HAIR = 1e-6  # of a component's size: far above rounding, and too small to leave a rule's domain


@np.errstate(all="ignore")
def delay_of_state(problem: Problem, request: Request, most: int) -> int:
    """From either end of each part, as a queue may run either way; but no more than ``most``."""
    if problem.size == 1:
        return 0
    ends = np.unique([[x.start, x.stop - 1] for x in problem.layout.slices.values()])
    simulator = Simulator(problem, request, 0)
    block = simulator.start(slice(0, 1)).select(np.zeros(1 + len(ends), int))
    moved = ends, 1 + np.arange(len(ends))  # the first member stays
    block.state[moved] += _HAIR * (abs(block.state[moved]) + problem.typical_step[ends])
    reached = block.state != block.state[:, :1]
    for step in range(most + 1):
        simulator.advance(block, 1)
        differs = block.state != block.state[:, :1]
        if not (differs & ~reached).any():
            return step if step > 1 else 0  # components that all meet at once hold nothing back
        reached |= differs
    return most
