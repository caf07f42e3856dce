"""A smooth density for a state that moves in equal steps. Edges may fall between its sites."""

import numpy as np

from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through, non_stepwise_inputs
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem, Request, Uncertainty

_SPACING = 2  # steps; a sign rule occupies every second site


def _misplaced(mass: Floats, request: Request, spacing: Floats, grain: Floats) -> Floats:
    """The mass that each slot may gain or lose."""
    total = np.zeros(mass.shape)
    for k, axis in enumerate(request.axes, 1):
        if axis.component >= len(spacing):  # an observable, whose sites are not evenly spaced
            total += 4 * grain * mass
            continue
        sites = np.diff(axis.edges) / spacing[axis.component]
        at_stake = mass.copy()
        if len(sites) > 1 and np.allclose(sites, sites.round()):
            # What a cell gains at one edge it loses at the other, so only the slope is left.
            cells = mass[:, :-1].reshape(-1, *request.cells)
            at_stake[:, :-1] = abs(np.gradient(cells, axis=k)).reshape(len(mass), -1)
        total += at_stake / sites.min()
    return total


@np.errstate(all="ignore")
def with_grain(law: Law, problem: Problem, request: Request) -> Law:
    """For a whole law. A cell, or an observable that jumps, may gain or lose one site's mass."""
    has_jump = bool(inputs_through(request.graph, Form.JUMP))
    if not (request.axes or has_jump) or non_stepwise_inputs(problem.increment_graph.program):
        return law
    size, spacing = problem.size, _SPACING * problem.typical_step
    grain = np.nan_to_num(spacing / np.sqrt(law.variance[:, :size]), posinf=0).clip(max=1)
    grain = grain.max(axis=1, keepdims=True)  # a site's width, in standard deviations
    mass: Floats | float = 0.0
    if request.axes and law.mass is not None:
        mass = _misplaced(abs(law.mass), request, spacing, grain)
    is_observed = has_jump & (np.arange(law.mean.shape[1]) >= size)
    shift = is_observed * grain * np.sqrt(abs(law.variance)) / 2
    event = abs(law.mean) + np.nan_to_num(law.variance / abs(law.mean), posinf=0)  # its size
    return law.uncertain_by(Uncertainty(shift, shift * event, mass=mass))
