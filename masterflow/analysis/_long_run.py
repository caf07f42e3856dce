"""The noise and the bias about a fixed point, in the limit of small gain, for any kind of data."""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import FOR_ANSWERS, History, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.mean_field import MeanField
from masterflow._expansion.next_term import MARGIN
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._problem import TOLERATED, Diagnostic, Problem
from masterflow._problem.law import ROUNDING
from masterflow._reductions.momentum import at_zero_velocity
from masterflow._sources import Chain, Cycle

# Both were found by trial.
_SMALL = 1e-3  # the share of a relaxation in one step, at which differences are taken
_FORGETTING = 1e-10  # in each step, so that the sum over a periodic chain has a limit


class LongRun(NamedTuple):
    """Green and Kubo's sums over all lags of the data."""

    diffusion: Floats
    force: Callable[[Floats, Floats], Floats]  # as `GreenKubo.force`
    error: float  # of a variance, as a share of it
    diagnostics: list[Diagnostic]


def long_run(model: Linearisation, point: Floats, whole: Problem) -> LongRun:
    """For a model that is the overdamped form of the ``whole`` problem."""
    problem = model.problem
    sources = problem.increment_graph.needed.values()
    error = 2 * model.error + ROUNDING
    is_markov = any(isinstance(x, Chain) for x in sources)
    if not (has_history(problem) or (is_markov and whole.momentum)):
        sums = GreenKubo(model, point)
        return LongRun(sums.diffusion(), sums.force, error, [])

    identity = np.eye(len(point))
    jacobian = model.jacobian(point[None])[0]
    history = History(problem.recorded_graph, FOR_ANSWERS, is_once=True)
    noise = history.noise(point, np.ones(len(point)), -_FORGETTING * identity)
    # The variances are linear in D, with weights that are near those of J^-1 D J^-T.
    for weights in (identity, np.linalg.pinv(jacobian)):
        variances = abs(np.vecdot(weights @ noise.covariance, weights))
        errors = np.hypot.reduce(np.vecdot(weights @ noise.errors, weights))
        error = max(error, MARGIN * np.max(errors / np.where(variances, variances, np.inf)))

    found = []
    if error > TOLERATED:
        message = f"The data's record is short, so the covariances may be off by {error:.0%}."
        found.append(Diagnostic("uncertain", message))
    for source in sources:
        if isinstance(source, Cycle):
            message = (
                "These figures take the Trajectory for a sample of an endless signal. Once the "
                f"state remembers across its {source.size:,} rows, which repeat, the true spread "
                "is smaller."
            )
            found.append(Diagnostic("periodic_data", message))

    def force(gains: Floats, covariance: Floats) -> Floats:
        """By differences at a small gain."""
        small = _SMALL / abs(np.linalg.eigvals(gains[:, None] * jacobian)).max()
        steps = square_root(small * covariance).T
        mean = model.first.mean
        bends = mean(point + steps) + mean(point - steps) - 2 * mean(point[None])
        lagged = _lagged_force(history, whole, point, small * gains)
        return np.asarray((lagged + bends.sum(axis=0) / 2) / small)

    return LongRun(noise.covariance, force, error, found)


def _lagged_force(history: History, whole: Problem, point: Floats, gains: Floats) -> Floats:
    """``E[dQ/ds h]``, where h is how far past data have moved the state."""
    is_velocity = whole.is_velocity
    rates = -_FORGETTING * np.diag(~is_velocity)
    if not whole.momentum:
        return history.force(point, gains, rates)
    # A velocity delays each push, so h is that of the whole state.
    point = at_zero_velocity(whole, point)
    gains = at_zero_velocity(whole, gains) + is_velocity
    jacobian = MeanField(whole, point, 1).jacobian(point)
    rates += gains[:, None] * jacobian * is_velocity
    force = attrs.evolve(history, graph=whole.recorded_graph).force(point, gains, rates)
    passed_on = jacobian[:, is_velocity] @ whole.momentum.at_rest(force[is_velocity])
    return np.asarray((force + passed_on)[~is_velocity])
