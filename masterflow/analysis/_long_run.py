"""The noise and the bias about a fixed point, in the limit of small gain."""

from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import History, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.mean_field import MeanField
from masterflow._expansion.coloured import FOR_ANSWERS
from masterflow._expansion.next_term import MARGIN, square_root
from masterflow._numerics.arrays import Floats
from masterflow._problem import TOLERATED, Diagnostic, Problem
from masterflow._problem.law import ROUNDING
from masterflow._reductions.momentum import at_zero_velocity
from masterflow._sources.sources import Chain, Cycle

_SMALL = 1e-3  # the share of a relaxation in one step, at which differences are taken
_FORGETTING = 1e-10  # in each step, so that the sum over a periodic chain has a limit


class LongRun:
    """For the overdamped form of the ``whole`` problem."""

    def __init__(self, model: Linearisation, point: Floats, whole: Problem) -> None:
        self.model = model
        self.point = point
        self.whole = whole
        problem, size = model.problem, len(point)
        self._needed = problem.increment_graph.needed.values()
        is_markov = any(isinstance(x, Chain) for x in self._needed)
        self.error = 2 * model.error + ROUNDING  # of a variance, as a share of it
        self._rates = -_FORGETTING * np.eye(size)
        if has_history(problem) or (is_markov and whole.momentum):
            self._lags: History | GreenKubo = History(
                problem.recorded_graph, FOR_ANSWERS, is_once=True
            )
            noise = self._lags.noise(point, np.ones(size), self._rates)
            self.diffusion = noise.covariance
            # The variances are linear in D, with weights that are near those of J^-1 D J^-T.
            inverse = np.linalg.pinv(model.jacobian(point[None])[0])
            for turn in (np.eye(size), inverse):
                own, errors = (
                    (turn @ x @ turn.T).diagonal(0, -2, -1)
                    for x in (noise.covariance, noise.errors)
                )
                shares = np.hypot.reduce(errors) / np.where(own, abs(own), np.inf)
                self.error = max(self.error, MARGIN * shares.max())
        else:
            self._lags = GreenKubo(model, point)
            self.diffusion = self._lags.diffusion()

    def check(self) -> Iterator[Diagnostic]:
        """Whether a record is too short for the sum over the lags, or repeats."""
        if isinstance(self._lags, History) and self.error > TOLERATED:
            message = (
                f"The data's record is short, so the covariances may be off by {self.error:.0%}."
            )
            yield Diagnostic("uncertain", message)
        for source in self._needed:
            if isinstance(source, Cycle):
                yield Diagnostic(
                    "periodic_data",
                    "These figures take the Trajectory for a sample of an endless signal. Once the "
                    f"state remembers across its {source.size:,} rows, which repeat, the true "
                    "spread is smaller.",
                )

    def force(self, gains: Floats, covariance: Floats) -> Floats:
        """As `GreenKubo.force`."""
        if isinstance(self._lags, GreenKubo):
            return self._lags.force(gains, covariance)
        point, mean = self.point, self.model.first.mean
        small = (
            _SMALL
            / abs(np.linalg.eigvals(gains[:, None] * self.model.jacobian(point[None])[0])).max()
        )
        force = self._lagged_force(self._lags, small * gains)
        steps = square_root(small * covariance).T
        bends = mean(point + steps) + mean(point - steps) - 2 * mean(point[None])
        return np.asarray((force + bends.sum(axis=0) / 2) / small)

    def _lagged_force(self, history: History, gains: Floats) -> Floats:
        """``E[dQ/ds h]``, where h is how far past data have moved the state."""
        momentum = self.whole.momentum
        if not momentum:
            return history.force(self.point, gains, self._rates)
        # A velocity delays each push, so h is that of the whole state.
        is_velocity = self.whole.is_velocity
        point = at_zero_velocity(self.whole, self.point)
        gains = at_zero_velocity(self.whole, gains) + is_velocity
        jacobian = MeanField(self.whole, point, 1).jacobian(point)
        rates = gains[:, None] * jacobian * is_velocity - _FORGETTING * np.diag(~is_velocity)
        history = attrs.evolve(history, graph=self.whole.recorded_graph)
        force = history.force(point, gains, rates)
        passed_on = jacobian[:, is_velocity] @ momentum.at_rest(force[is_velocity])
        return np.asarray((force + passed_on)[~is_velocity])
