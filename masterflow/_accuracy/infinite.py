"""Moments that are infinite, though a sample or a quadrature gives a number for them."""

import attrs
import numpy as np

from masterflow._accuracy.pilot import Pilot
from masterflow._dynamics.mean_field import start_point
from masterflow._expansion.next_term import offsets
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._expression.ranges import ANY, ranges
from masterflow._numerics.arrays import Array
from masterflow._numerics.paths import between, checkpoints
from masterflow._problem import Law, Problem, Request
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.tails import heavy_tail

_PROBES, _LARGEST = 2**13, 64  # of a Gaussian; and those of them that give the index of a tail
_ROWS = 6
_INFINITE = "The data, or a pole, give {} so heavy a tail that its mean or variance is infinite."
_MARGIN = 1.25  # on that index, which is two of its standard errors


@np.errstate(all="ignore")
def _from_the_data(problem: Problem, request: Request) -> Array:
    """Those of a tail that the rule passes on, as (statistic, row, component)."""
    start, rng = start_point(problem), np.random.default_rng(0)
    # The start itself may be special, as 0 is under noise that multiplies the state.
    states = start + 0.1 * (abs(start) + 1) * rng.normal(size=(4, problem.size))
    states = np.clip(np.nan_to_num(states), problem.low, problem.high)
    steps = np.ones(1) if request.verb != "evolve" else np.asarray(request.steps)
    found = np.zeros((2, len(steps), len(request.kept)), bool)
    for of_start in (False, True)[: 1 + (request.verb == "evolve")]:
        if (rare := RareData(problem, request, of_start)).has_tails:
            effects = rare.effects(states, 0)
            has_come = (steps > 0)[:, None] | effects.is_direct.any(axis=0) | of_start
            found |= rare.infinite(effects)[:, None] & has_come
    return found


@np.errstate(all="ignore")
def _at_poles(whole: Law, problem: Problem, request: Request) -> Array:
    """Those of observables, under a Gaussian with a theory's means and variances."""
    graph, size = request.without_data.graph, problem.size
    found = np.zeros((2, *whole.mean.shape), bool)
    may_divide = any(x.name in ("divide", "power") for _, x in graph.body())
    if not may_divide or size > MAX_COMPONENTS or np.isfinite(ranges(graph, [ANY])).all():
        return found
    ignored = whole.uncertainty.variance if whole.ignores_noise and whole.uncertainty else 0.0
    rows = checkpoints(np.array([len(whole.mean) - 1]), _ROWS)
    indices = []
    for mean, variance in zip(whole.mean[rows], (whole.variance + ignored)[rows], strict=True):
        states = mean[:size] + offsets(np.diag(variance[:size]), _PROBES)
        values = request.without_data.measure(np.clip(states, problem.low, problem.high).T)
        top = np.sort(np.nan_to_num(abs(values - np.median(values, axis=1)[:, None])))[
            :, -_LARGEST:
        ]
        indices.append(1 / np.log(top[:, 1:] / top[:, :1]).mean(axis=1))  # Hill's estimate
    has_spread = (whole.variance + ignored)[:, :size].any(axis=1, keepdims=True)
    for power in 1, 2:
        is_heavy = np.array(indices) < _MARGIN * power
        found[power - 1] = between(np.arange(len(whole.mean)), rows, is_heavy) & has_spread
    return found


def with_infinite_moments(law: Law, pilot: Pilot, density: Law | None = None) -> Law:
    """For a law of the kept components. ``density`` is the whole law, if a quadrature read it."""
    problem, request = pilot.problem, pilot.request
    if pilot.infinite is None:
        pilot.infinite = _from_the_data(problem, request)
    is_lost = pilot.infinite
    if density and not pilot.chain and density.mean.shape[1] == request.quantities.size:
        is_lost = is_lost | _at_poles(density, problem, request)[..., request.kept]
    if not is_lost.any():
        return law
    mean, variance = np.where(is_lost, np.inf, np.nan)
    found = [*heavy_tail(request, is_lost, _INFINITE)]
    if law.ignores_noise:  # as for all its figures but the path
        found = [attrs.evolve(x, is_quiet=True) for x in found]
    if any(x.code == "heavy_tail" and not x.is_quiet for x in law.diagnostics):
        found = []
    return law.at_least(mean=mean, variance=variance).noting(*found)
