"""The mean path's way down into a valley of minima, which takes about ``1 / gain`` steps."""

import contextlib
import itertools
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._averaging import state_degree
from masterflow._dynamics.equilibria import Equilibria
from masterflow._dynamics.flow import BlowUp, flow
from masterflow._dynamics.linearisation import Linearisation, start_moments
from masterflow._dynamics.lyapunov import relaxation_time
from masterflow._dynamics.mean_field import MeanField
from masterflow._dynamics.validity import check_fast_part
from masterflow._errors import ConvergenceError
from masterflow._expansion.shape import start_shape
from masterflow._expansion.transient import transient
from masterflow._expansion.truncation import Truncation
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats
from masterflow._problem import Feature, Problem, Request, features
from masterflow._reductions.slow_manifold import Slow, SlowManifold
from masterflow._simulation.raised_gain import slow_parts, with_raised_gain
from masterflow._sources import is_dependent

MOST_COMPONENTS = 100

# These were found by trial. Lengths are shares of the size of the state.
MOST_SOLVER_STEPS = 1_000
LONGEST = 20_000  # steps of a descent; one that is longer is scaled from a higher gain
_SMALL_STEP = 0.01  # which relaxes the stiffest mode by at most this in a step
_TOLERANCE = 1e-4  # of the drift in a descent
_STILL = 1e-9  # a drift, over that which the Jacobian gives across the whole state
_LANDED = 1e-3  # the distance from the valley at which the descent is over
_RELAXATIONS = 12  # after which the rest of it is forgotten
_LOOKS = 24  # at its width
_SCATTERED = 0.06  # a width; a saddle that is five standard deviations away makes about this


class Valley(NamedTuple):
    """Where the mean path comes to rest."""

    manifold: SlowManifold
    landing: Slow
    descent: int  # the steps that it takes
    settled: int  # and after which only the slow drift is left


def _rests(field: MeanField, state: Floats) -> bool:
    length = field.length(state, field.scale / 100)
    pull = (abs(field.slope_beside(state)) @ length / length).max()
    return bool(abs(field.drift(state) / length).max() <= _STILL * pull)


@np.errstate(all="ignore")
def valley_of(problem: Problem, last: int) -> Valley | None:
    """The one that is reached well before this step, if the theory takes the model."""
    is_plain = problem.is_steady and 1 < problem.size <= MOST_COMPONENTS
    if not is_plain or any(map(is_dependent, problem.increment_graph.needed.values())):
        return None
    gains = problem.gains_at(0)
    refused = Feature.JUMP, Feature.ADAPTIVE_STEP
    if not gains.all() or features(problem, refused) or state_degree(problem.summand) <= 1:
        return None
    with contextlib.suppress(ConvergenceError, BlowUp):
        start = start_moments(problem)[0]
        model = Linearisation(problem, start)
        field = model.field
        times = [0.0]
        path = [start]
        solvers = flow(field, start, lambda _: gains, last, 1e-8, 1e-10)
        for count, solver in enumerate(itertools.islice(solvers, MOST_SOLVER_STEPS)):
            times.append(solver.t)
            path.append(solver.y.copy())
            if not count % 16 and _rests(field, path[-1]):
                break
        if not _rests(field, path[-1]):
            return None
        model.refine(path[-1][None])
        point = path[-1]
        found = Equilibria(field, gains / gains.max(), start).classify(point)
        is_valley = found.is_stable and not found.flat and 0 < found.symmetries < problem.size
        if not is_valley or check_fast_part(field, point):
            return None
        manifold = SlowManifold(model, point, found.symmetries)
        frame = manifold.frame(point)
        (landing,) = manifold.at(manifold.landed(point[None], frame), frame)
        is_away = np.max(abs(path - point) / manifold.length, axis=1) > _LANDED
        descent = int(np.max(np.array(times[1:])[is_away[:-1]], initial=-1) + 1)
        settled = descent + int(_RELAXATIONS * relaxation_time(landing.rates))
        return Valley(manifold, landing, descent, settled) if settled < last else None
    return None


class Landed(NamedTuple):
    """What the descent leaves along the valley."""

    mean: Floats
    covariance: Floats
    mean_error: Floats  # as a covariance
    covariance_error: Floats
    shape: Floats  # the skewness and kurtosis of a random start, which a valley need not forget


def after_descent(problem: Problem, valley: Valley) -> Landed | None:
    """None if the members spread so far on the way, as by a saddle, that some land elsewhere."""
    landing = valley.landing
    # All that noise and finite steps add on the way is in proportion to the gain.
    rates = np.sort(abs(np.linalg.eigvals(landing.rates)))
    fastest = rates[-1 - sum(~slow_parts(problem)[problem.layout.owners])]
    factor = max(min(valley.descent / LONGEST, _SMALL_STEP / fastest), 1.0)
    if problem.start.used:
        factor = 1.0
    steps = np.unique(np.ceil(np.linspace(0, valley.descent / factor, _LOOKS)).astype(np.int64))
    graph = Program.of(problem.state_nodes, [])
    plain = Request(
        verb="evolve", quantities=problem.layout, graph=graph, steps=steps, covariance=True
    )
    raised = with_raised_gain(problem, factor) if factor > 1 else problem
    law = transient(attrs.evolve(raised, tolerance=_TOLERANCE), plain, Truncation.of(0, plain))
    widths = np.sqrt(law.variance / factor / valley.manifold.length**2).max(axis=1)
    if not widths.max() <= max(_SCATTERED, 2 * widths[-1]):
        return None
    law = law.rows(slice(-1, None))
    assert law.covariance is not None
    projector = landing.projector
    covariance = law.covariance[0] / factor
    # The noise and the drift of the valley itself are counted from step 0.
    early = projector @ covariance @ projector.T - valley.descent * landing.diffusion
    shift = law.errors.mean[0] / factor + valley.descent * abs(landing.drift) / 2
    start = start_moments(problem)
    shape = start_shape(problem, *start)
    length = valley.manifold.length
    shift += _TOLERANCE / factor * abs(start[0] - landing.point)
    shift += length * np.sum(start[1].diagonal() / length**2)  # a spread lands on a bend
    spread = law.errors.variance[0] / factor + 4 * _LANDED * covariance.diagonal()
    mean = landing.point + projector @ (law.mean[0] - landing.point) / factor
    mean_error, covariance_error = (projector * x @ projector.T for x in (shift**2, spread))
    return Landed(mean, early, mean_error, covariance_error, shape)
