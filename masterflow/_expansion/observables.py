"""The observables of a request, each as a function of the components that it reads."""

import attrs
import numpy as np

from masterflow._averaging import state_degree
from masterflow._expression.graph import Program, new_inputs
from masterflow._expression.structure import used_inputs
from masterflow._numerics.arrays import Floats
from masterflow._problem import Request
from masterflow._sources.random_map import RandomMap


@attrs.frozen(eq=False)
class StateFunction:
    """An observable as a function of just the components that it reads."""

    name: str
    here: slice  # among the quantities
    reads: list[int]
    function: RandomMap
    degree: float  # as a polynomial; inf if it is none


def observables(request: Request) -> list[StateFunction]:
    """Those of a request."""
    state = new_inputs(request.state_size)
    nodes = state + request.observables.inline(state)
    found = []
    for name, here in request.quantities.slices.items():
        if here.start >= len(state):
            reads = sorted(used_inputs(Program.of(state, nodes[here]))) or [0]
            function = RandomMap(Program.of([state[k] for k in reads], nodes[here]), ())
            found.append(StateFunction(name, here, reads, function, state_degree(function)))
    return found


def degrees_of(request: Request) -> Floats:
    """For each component of the quantities, its degree in the state."""
    degrees = np.ones(request.quantities.size)
    for observable in observables(request):
        degrees[observable.here] = observable.degree
    return degrees


def degree_needed(request: Request) -> float:
    """The highest degree of a cumulant that enters the answer."""
    return np.inf if request.needs_shape else 2 * degrees_of(request).max()
