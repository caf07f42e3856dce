"""A look for blow-ups that are too rare for a sample to meet.

Where Q grows faster than the state, a step from far out overshoots, and the next one more. Noise
takes a member there exponentially seldom, so a slightly higher gain makes that much more common.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._problem import Diagnostic, Law, Problem, Request
from masterflow._simulation.simulator import Simulator, sample_cost
from masterflow._simulation.wells import with_raised_gain

_SECONDS = 0.05
_RAISED = 1.2  # times the gain; on a cubic rule, blow-ups then come some hundred times as often
_FEWEST, _MOST = 16, 1_024  # members
_WATCHED = 3  # times the burn-in
_EVIDENT = 3  # blow-ups; fewer put the rate at the true gain below about 1e-8 a step


@np.errstate(all="ignore")
def check_blow_ups(problem: Problem, request: Request, law: Law) -> Iterator[Diagnostic]:
    """For a stationary law. Members that diverge on the way there say nothing of its noise."""
    graph = problem.increment_graph
    burn_in = int(10 * np.nan_to_num(law.relaxation, posinf=2**58) + 100)
    members = int(min(_SECONDS / ((1 + _WATCHED) * burn_in * sample_cost(graph)), _MOST))
    if members < _FEWEST or not graph.needed or graph.program.calls:
        return
    raised = with_raised_gain(problem, _RAISED)
    simulator = Simulator(raised, attrs.evolve(request, axes=(), covariance=False), 0)
    steps = np.array([burn_in, (1 + _WATCHED) * burn_in])
    visits = simulator.visit(simulator.start(slice(0, members)), steps, lambda _: None)
    states = np.concatenate([*visits])[:, : problem.size]
    settled, left = np.isfinite(states).all(axis=1).sum(axis=1)
    if (lost := settled - left) >= _EVIDENT:
        yield Diagnostic(
            "metastable",
            f"At {_RAISED:g} times the gain, noise made {lost} of {settled} members "
            f"diverge within {_WATCHED * burn_in:,} steps. At this gain that is rarer, but "
            "there may be no stationary law, so the uncertainty is inf. The figures are those "
            "before any blow-up, which local=True asks for; first_passage says how long they hold.",
        )
