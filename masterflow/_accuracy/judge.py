"""From a method's law to one that says how good it is. `Auto` and the verbs share this."""

import contextlib
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._accuracy.blow_up import check_blow_ups
from masterflow._accuracy.cross_check import CrossCheck
from masterflow._accuracy.other_wells import check_other_wells, is_affine
from masterflow._accuracy.pilot import SECONDS, Pilot
from masterflow._accuracy.scales import Figure, Scales
from masterflow._cost import OutOfWork, counted
from masterflow._errors import MasterflowError
from masterflow._numerics.arrays import Floats, Integers
from masterflow._order_parameters import OrderParameters
from masterflow._problem import (
    TOLERATED,
    Diagnostic,
    Law,
    Problem,
    Propagator,
    Request,
    Uncertainty,
)
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.master_equation import MasterEquation
from masterflow._simulation.sampling import Sampling
from masterflow.extend._points import solve_by_points

EXACT = ExactMoments | ExactPiecewise | MasterEquation  # their laws are the recursion's own


class Verdict(NamedTuple):
    """A law of the kept components, its worst target, and whether the pilot contradicts it."""

    law: Law
    target: Figure
    is_refuted: bool = False


def inner(method: Propagator) -> Propagator:
    """The one that does the work."""
    return method.method if isinstance(method, OrderParameters) else method


def solve(method: Propagator, problem: Problem, request: Request) -> Law:
    """Its own answer, unchecked."""
    with counted() as meter:
        if request.verb in method._verbs:
            law = method._solve(problem, request)
        else:
            law = solve_by_points(method, problem, request)
    law = attrs.evolve(law, work=meter.spent)
    return law.binned(request) if law.histogram and request.axes else law


def judge(method: Propagator, law: Law, pilot: Pilot) -> Verdict:
    """Check it, and warn if a figure that was not sampled may be off by a tenth of its scale."""
    problem, request = pilot.problem, pilot.request
    scales, whole, law = Scales(problem, request), law, law.narrowed(request)
    if isinstance(inner(method), Sampling):
        target = scales.worst_target(law, law.variance)
        return Verdict(with_ways_out(law, ways_out(law, pilot)), target)

    def solve_at(steps: Integers) -> Law | None:
        early = attrs.evolve(request, steps=steps, covariance=False, axes=(), wants_extent=False)
        with contextlib.suppress(MasterflowError, OutOfWork), counted(max(whole.work, SECONDS)):
            return solve(method, problem, early).narrowed(request)
        return None

    own, is_refuted = law.uncertainty, False
    seen: Floats | float = np.nan
    found: list[Diagnostic] = []
    if all(getattr(x, "cross_check", False) for x in (method, inner(method))):
        pilot = pilot.started_at(whole.mean[0, : problem.size]) if law.ignores_start else pilot
        check = CrossCheck(whole, pilot, scales, isinstance(method, EXACT), solve_at)
        check.run()
        law, is_refuted, seen = check.law, check.is_refuted, _seen(pilot)
        found = ways_out(law, pilot)
    worst, target = scales.worst_figure(law, seen, own), scales.worst_target(law, seen)
    law = with_ways_out(law, found)
    if worst.share > TOLERATED:
        law = law.noting(Diagnostic("uncertain", str(worst)))
    return Verdict(law, target, is_refuted)


def ways_out(law: Law, pilot: Pilot) -> list[Diagnostic]:
    """The ways out of a stationary law that its method cannot see.

    Not for overlaps: most that are far from the true ones belong to no weights.
    """
    problem, request = pilot.problem, pilot.request
    is_local = request.verb == "stationary" and law.sees_one_well and not law.ignores_start
    is_beside_the_point = law.ignores_noise or law.has({"diverged"})
    if not is_local or is_beside_the_point or pilot.chain or pilot.failure or is_affine(problem):
        return []
    wells = () if law.has({"several_basins"}) else check_other_wells(problem, request, law)
    return [*wells, *check_blow_ups(problem, request, law)]


def with_ways_out(law: Law, found: list[Diagnostic]) -> Law:
    """If members blow up in the end, there is no stationary law for the figures to be near."""
    if any(x.code == "metastable" for x in found):
        unbounded = np.full_like(law.mean, np.inf)
        law = attrs.evolve(law, uncertainty=Uncertainty(unbounded, unbounded))
    return law.noting(*found)


def _seen(pilot: Pilot) -> Floats | float:
    """The pilot's variances, for each row of the request: at the next step that it has, if any."""
    if not pilot.witnesses:
        return np.nan
    sample = pilot.witnesses[0]
    variance, visited = pilot.law_of(sample).variance, sample.request.steps
    if pilot.request.verb != "evolve":
        return variance
    assert visited is not None
    return variance[np.searchsorted(visited[:-1], pilot.request.steps)]  # type: ignore[arg-type]
