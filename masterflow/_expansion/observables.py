"""The observables of a request, each as a function of the components that it reads."""

import attrs
import numpy as np

from masterflow._averaging import state_degree
from masterflow._expression.graph import Program, new_inputs
from masterflow._expression.structure import used_inputs
from masterflow._problem import Request
from masterflow._sources.random_map import RandomMap


@attrs.frozen(eq=False, slots=False)
class Observable:
    """An observable as a function of just the components that it reads."""

    name: str
    here: slice  # among the quantities
    reads: list[int]
    function: RandomMap

    @property
    def degree(self) -> float:
        """Its degree as a polynomial; inf if it is none."""
        return state_degree(self.function)


def observables(request: Request) -> list[Observable]:
    """Those of a request."""
    state = new_inputs(request.state_size)
    nodes, found = state + request.observables.inline(state), []
    for name, here in request.quantities.slices.items():
        if here.start >= len(state):
            reads = sorted(used_inputs(Program.of(state, nodes[here]))) or [0]
            program = Program.of([state[k] for k in reads], nodes[here])
            found.append(Observable(name, here, reads, RandomMap(program, ())))
    return found


def cumulants_needed(request: Request, order: int) -> int:
    """The highest degree of a cumulant that enters the answer."""
    degrees = [2, np.inf if request.is_binned else 2, *(2 * x.degree for x in observables(request))]
    return int(min(max(degrees), order + 2))
