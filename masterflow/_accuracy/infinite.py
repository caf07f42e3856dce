"""Moments that are infinite, though a sample or a quadrature gives a number for them.

Masks are (statistic, row, component), for the means and the variances.
"""

import attrs
import numpy as np

from masterflow._accuracy.moments import full_variance, moments_of, widened
from masterflow._accuracy.pilot import Pilot
from masterflow._dynamics.mean_field import start_point
from masterflow._expansion.next_term import offsets
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._expression.graph import inputs_of
from masterflow._expression.ranges import ANY, ranges
from masterflow._numerics.arrays import Array
from masterflow._numerics.paths import between, checkpoints
from masterflow._problem import Law, Problem, Request
from masterflow._simulation.rare_data import RareData
from masterflow._simulation.tails import heavy_tail

_LARGEST = 64  # values that give the index of a tail, to an eighth
_MARGIN = 1.25  # on that index: two of its standard errors
# These were found by trial.
_PROBES = 2**13  # states of a Gaussian, among which those values are sought
_ROWS = 6  # of a law, at which that is done
_STATES = 4  # near the start, on which the tails of the data are tried
_NEAR = 0.1  # their distance from it, over its size plus 1

_INFINITE = "The data, or a pole, give {} so heavy a tail that its mean or variance is infinite."


def _from_the_data(problem: Problem, request: Request) -> Array:
    """Those of a tail of the data, or of the start, that the rule passes on."""
    # The start itself may be special, as 0 is under noise that multiplies the state.
    start = start_point(problem)
    noise = np.random.default_rng(0).normal(size=(_STATES, problem.size))
    states = np.nan_to_num(start + _NEAR * (abs(start) + 1) * noise).clip(problem.low, problem.high)
    is_run = request.verb == "evolve"
    has_stepped = np.asarray(request.steps)[:, None] > 0 if is_run else True
    found = np.zeros((2, request.rows, len(request.kept)), bool)
    for of_start in [False, True] if is_run else [False]:
        rare = RareData(problem, request, of_start)
        if rare.has_tails:
            effects = rare.effects(states, 0)
            has_come = has_stepped | effects.is_direct.any(axis=0) | of_start
            found |= rare.infinite(effects)[:, None] & has_come
    return found


def _at_poles(whole: Law, problem: Problem, request: Request) -> Array | bool:
    """Those of observables, under a Gaussian with a theory's means and variances.

    If P(|f| > r) ~ r**-k, the p-th moment needs k > p. Hill's (1975) estimate of 1 / k is the mean
    logarithm of the largest values, each over the least of them.
    """
    observed = request.without_data
    size = problem.size
    may_divide = any(x.name in ("divide", "power") for _, x in observed.graph.body())
    has_state = whole.mean.shape[1] == request.quantities.size and size <= MAX_COMPONENTS
    if not (may_divide and has_state) or np.isfinite(ranges(observed.graph, [ANY])).all():
        return False
    variance = full_variance(whole)[:, :size]
    rows = checkpoints(np.array([len(variance) - 1]), _ROWS)
    indices = []
    for row in rows:
        states = whole.mean[row, :size] + offsets(np.diag(variance[row]), _PROBES)
        values = observed.measure(states.clip(problem.low, problem.high).T)[request.kept]
        deviations = np.nan_to_num(abs(values - np.median(values, axis=1, keepdims=True)))
        top = np.sort(deviations)[:, -_LARGEST:]
        indices.append(1 / np.log(top[:, 1:] / top[:, :1]).mean(axis=1))
    found = [between(np.arange(len(variance)), rows, np.less(indices, _MARGIN * p)) for p in (1, 2)]
    return np.asarray(np.array(found) & variance.any(axis=1, keepdims=True))


def with_diverging_averages(law: Law, pilot: Pilot) -> Law:
    """For a theory whose quadrature fails at a pole of Q: the moments that a sample loses too."""
    if not law.has({"quadrature"}):
        return law
    _, nodes = pilot.problem.increment_graph.program.nodes()
    if not any(x.name == "divide" and inputs_of(x.operands[1:]) for x in nodes):
        return law  # a rare branch also upsets both, though its moments are finite
    for sample in pilot.samples:
        is_lost = np.isinf(moments_of(sample.law().errors)).any(axis=1, keepdims=True)
        law = widened(law, np.inf, is_lost & (law.variance != 0))
    return law


def with_infinite_moments(law: Law, whole: Law, pilot: Pilot) -> Law:
    """For the law of the kept components. A sample shows a pole by itself."""
    is_lost = pilot.once("infinite moments", lambda: _from_the_data(pilot.problem, pilot.request))
    if law.mean_stderr is None:
        is_lost = is_lost | _at_poles(whole, pilot.problem, pilot.request)
    if not is_lost.any():
        return law
    if not any(x.code == "heavy_tail" and not x.is_quiet for x in law.diagnostics):
        for found in heavy_tail(pilot.request, is_lost, _INFINITE):
            # The ODE warns only of its path.
            law = law.noting(attrs.evolve(found, is_quiet=found.is_quiet or law.ignores_noise))
    return widened(law, np.inf, is_lost)
