"""A smooth density for a state that moves in equal steps. Edges may fall between its sites."""

import attrs
import numpy as np

from masterflow._expression.operations import Form
from masterflow._expression.structure import inputs_through, non_stepwise_inputs
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem, Request, Uncertainty

_SPACING = 2  # steps; a sign rule occupies every second site
_UNEVEN = 4  # times the grain: the share of a cell of an observable that is at stake; by trial


def _misplaced(mass: Floats, request: Request, spacing: Floats, grain: Floats) -> Floats:
    """The mass that each slot may gain or lose: that of one site, for each axis."""
    total = np.zeros(mass.shape)
    for k, axis in enumerate(request.axes, 1):
        if axis.component >= len(spacing):  # an observable, whose sites are not evenly spaced
            total += _UNEVEN * grain * mass
            continue
        sites = np.diff(axis.edges) / spacing[axis.component]  # in each cell
        at_stake = mass.copy()
        if len(sites) > 1 and np.allclose(sites, sites.round()):
            # What a cell gains at one edge it loses at the other, so only the slope is left.
            cells = mass[:, :-1].reshape(-1, *request.cells)
            at_stake[:, :-1] = abs(np.gradient(cells, axis=k)).reshape(len(mass), -1)
        total += at_stake / sites.min()
    return total


def with_grain(law: Law, problem: Problem, request: Request) -> Law:
    """For a whole law. A cell, or an observable that jumps, may gain or lose one site's mass."""
    has_jump = bool(inputs_through(request.graph, Form.JUMP))
    is_felt = request.axes or request.quantiles or request.lags is not None or has_jump
    if not is_felt or non_stepwise_inputs(problem.increment_graph.program):
        return law
    spacing = _SPACING * problem.typical_step
    spread = np.sqrt(law.variance[:, : problem.size])
    # The distance between sites, in standard deviations.
    grain = np.nan_to_num(spacing / spread, posinf=0).max(axis=1, keepdims=True).clip(max=1)
    may_jump = has_jump & (np.arange(law.mean.shape[1]) >= problem.size)
    shift = may_jump * grain * np.sqrt(abs(law.variance)) / 2
    # If an observable is 0 or c, then c = mean + variance / mean.
    jump = abs(law.mean) + np.nan_to_num(law.variance / abs(law.mean), posinf=0)
    mass = 0.0 if law.mass is None else _misplaced(abs(law.mass), request, spacing, grain)
    errors = Uncertainty(shift, shift * jump, mass=mass)
    if law.quantiles is not None:  # one may move to the next site
        width = np.sqrt(abs(law.variance)) + np.ptp(law.quantiles, axis=1) / 2
        moved = grain * width
        moved[:, : problem.size] = spacing * (spread > 0)
        errors = attrs.evolve(errors, quantiles=moved[:, None])
    if law.autocovariance is not None:  # even and odd sites take turns for ever
        turns = grain**2 * abs(law.variance) / 4
        errors = attrs.evolve(errors, autocovariance=turns[:, None])
    return law.uncertain_by(errors)
