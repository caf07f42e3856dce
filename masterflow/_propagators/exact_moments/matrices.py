"""The answer from the equations for a mean and a covariance matrix."""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._dynamics.mean_field import start_point
from masterflow._errors import UnsupportedError
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import SCRAMBLES, DataAtoms, Moves, Nodes
from masterflow._moments.equations import CentralMoments, Equations
from masterflow._moments.gaussian import GaussianEquations
from masterflow._moments.gaussian_rule import GaussianRule, rotated
from masterflow._moments.hierarchy import LAST_BITS
from masterflow._moments.observables import Observables
from masterflow._moments.relaxation import NEUTRAL, ConstantGains
from masterflow._moments.start import start_moments
from masterflow._moments.table import table_equations
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.matrices import product
from masterflow._problem import Law, Problem, Request, Uncertainty, followed
from masterflow._propagators.exact_moments.long_run import settle, unbounded, unknown_rest
from masterflow._propagators.exact_moments.readout import AMPLIFIED, Readout, with_quadrature_errors

_STUDENT = 3.2  # the two-sided 5% point, for the scatter of four scrambles
# Numbers of components for which some extra work is still cheap:
MOST_FOR_VARIANCE = 200  # the whole covariance, just for the variance of an affine observable
_MOST_SOLVED_AGAIN = 40  # further solves, for the rounding and for the stable components


def by_matrices(rule: AffineRule, moves: Moves, request: Request) -> Law:
    """Sampled averages are repeated on their independent parts, whose scatter gives the error."""
    problem = rule.problem
    near = start_point(problem)
    data = GaussianRule.of(rule) or DataAtoms.of(rule, moves, rule.q, 2, near)

    def readout_for(scramble: int | None) -> Readout:
        observables = Observables(rule, moves, near, scramble)
        hessians = [x[:, :-1] for x in observables.forms]
        if isinstance(data, DataAtoms):
            equations = table_equations(rule, data.scramble(scramble))
            return Readout(equations, observables, hessians, request)
        if data.basis is not None:
            hessians = [rotated(x, data.basis, data.basis) for x in hessians]
        couplings = None
        if request.covariance and _is_at_rest(problem, request) and not len(observables.affine):
            couplings = data.couplings_at_rest()
        needs_all_entries = (
            (request.covariance and couplings is None)
            or request.lags is not None
            or (data.basis is not None and (request.kept < len(near)).any())
            or (len(observables.affine) and len(near) <= MOST_FOR_VARIANCE)
        )
        equations = GaussianEquations(
            data, None if needs_all_entries else hessians + (couplings or [])
        )
        return Readout(equations, observables, hessians, request)

    def solve(readout: Readout, nudge: Floats | float = 1.0) -> Law:
        if request.steps is None:
            return _stationary(readout, start, nudge * problem.gains_at(0))
        law = readout.law(_evolve(problem, readout.equations, start, request.steps, nudge))
        return law.uncertain_by(readout.rounding(law, request.steps))

    readout = readout_for(None)
    start, used = _start(problem, readout.equations)
    law = solve(readout)
    slope = readout.equations.slope
    if len(near) <= _MOST_SOLVED_AGAIN and abs(slope - slope.T).max() > 1e-9 * abs(slope).max():
        # Only an asymmetric slope amplifies rounding. Gains that differ in the last bits show it.
        again = solve(readout, 1 + LAST_BITS * np.resize([1, -1, 2], len(near)))
        law = law.uncertain_by(AMPLIFIED * Uncertainty.between(law, again))
    averaged = data if isinstance(data, DataAtoms) else data.teacher
    averages = ([averaged.nodes] if averaged else []) + readout.observables.quadratures
    sampled = [x for x in averages if x.is_sampled]
    if sampled:
        gaps = [Uncertainty.between(law, solve(readout_for(k))) for k in range(SCRAMBLES)]
        scatter = Uncertainty(*np.hypot.reduce([(x.mean, x.variance) for x in gaps]))
        law = law.uncertain_by(_STUDENT / (SCRAMBLES * (SCRAMBLES - 1)) ** 0.5 * scatter)
    return with_quadrature_errors(law, averages + used, sampled)


def _is_at_rest(problem: Problem, request: Request) -> bool:
    """Whether the law is stationary, with no frozen part and no correlations from the start."""
    is_moving = bool(problem.gains_at(0).all())
    return request.steps is None and is_moving and not problem.start_graph.sources


def _start(problem: Problem, equations: Equations) -> tuple[CentralMoments, list[Nodes]]:
    """With any quadrature that it took."""
    mean, left, right, used = start_moments(problem, equations.basis)
    shares = equations.moves.initial
    second = np.outer(shares, equations.entries.of(product(left, right.T)))
    return CentralMoments(mean, shares, np.zeros((len(shares), len(mean))), second), used


def _evolve(
    problem: Problem,
    equations: Equations,
    now: CentralMoments,
    steps: Integers,
    nudge: Floats | float,
) -> Iterator[CentralMoments]:
    wanted = set(steps.tolist())
    held = None
    if 0 in wanted:
        yield now
    for piece in followed(int(steps[-1]), 16, "ExactMoments"):
        schedule = problem.gains(np.arange(piece.start, piece.stop)).tolist()
        for reached, gains in enumerate(schedule, piece.start + 1):
            if gains != held:
                held = gains
                step = equations.stepper(nudge * np.take(gains, problem.layout.owners))
            now = step(now)
            if reached in wanted:
                yield now


def _stationary(readout: Readout, start: CentralMoments, gains: Floats) -> Law:
    """Unstable components are held where they began, and become inf at the end."""
    equations = readout.equations
    whole = ConstantGains(equations, gains)
    if whole.has_neutral and not equations.moves.is_stationary:
        raise unknown_rest()

    def read(now: CentralMoments) -> tuple[Floats, Floats]:
        return now.mean, equations.entries.diagonal(now.second).sum(axis=0)

    is_free = abs(whole.change).sum(axis=1) == 0
    has_variance = has_mean = whole.square_growth() < 0
    is_stable = np.full(len(gains), has_variance)
    if not has_variance and len(gains) <= _MOST_SOLVED_AGAIN and equations.basis is None:
        is_stable = whole.stable_components()
        has_variance = has_mean = bool(is_stable.all())
    stable = whole if has_variance else ConstantGains(equations, gains * is_stable)
    last, before, is_growing = settle(stable.towards_rest(start, 2), read, is_free, whole.rounding)
    if not has_variance:
        with contextlib.suppress(UnsupportedError):
            has_mean = whole.mean_growth() < NEUTRAL
        if has_mean:
            # The noise of one step is the scale beside which a change of the mean is only rounding.
            scaled = start._replace(second=equations.stepper(gains)(start).second)
            means, earlier_means, _ = settle(whole.towards_rest(scaled, 1), read, is_free)
            last = means._replace(second=last.second)
            before = earlier_means._replace(second=before.second)
    law = readout.at_rest(last, gains)
    change = Uncertainty.between(law, readout.at_rest(before, gains))
    law = law.uncertain_by(change, readout.rounding(law, np.ones(1) / whole.rate))
    law = attrs.evolve(law, resolution=min(30 * whole.rounding**0.5, 1e-3))
    is_lost = is_growing | ~is_stable
    if not is_lost.any():
        return law
    law = attrs.evolve(law, autocovariance=None)
    law = readout.with_infinities(law, is_lost, has_mean, change if has_variance else None)
    return law.noting(unbounded(has_mean))
