"""The noise and the bias about a fixed point, in the limit of small gain."""

import functools
from collections.abc import Iterator

import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import History, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._expansion.coloured import FOR_ANSWERS
from masterflow._expansion.next_term import MARGIN, square_root
from masterflow._model.optimisers import Momentum
from masterflow._numerics.arrays import Floats
from masterflow._problem import TOLERATED, Diagnostic
from masterflow._problem.law import ROUNDING
from masterflow._sources.sources import Chain, Cycle

_SMALL = 1e-3  # the share of a relaxation in one step, at which differences are taken
_FORGETTING = 1e-10  # in each step, so that the sum over a periodic chain has a limit


class LongRun:
    """For a model whose momentum, if it had any, is at rest."""

    def __init__(self, model: Linearisation, point: Floats, momentum: Momentum | None) -> None:
        self.model, self.point, self.momentum = model, point, momentum
        problem, size = model.problem, len(point)
        self._needed = problem.increment_graph.needed.values()
        is_markov = any(isinstance(x, Chain) for x in self._needed)
        self.error = 2 * model.error + ROUNDING  # of a variance, as a share of it
        self._rates = -_FORGETTING * np.eye(size)
        if has_history(problem) or (is_markov and momentum):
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
        lagged = functools.partial(self._lags.force, point, small * gains)
        force = lagged(self._rates)
        if self.momentum:  # after k steps, a push has moved the state by 1 - decay**k of its all
            decay = self.momentum.decay
            force -= decay ** (1 + self.momentum.nesterov) * lagged(
                (decay - 1) * np.eye(len(point))
            )
        steps = square_root(small * covariance).T
        bends = mean(point + steps) + mean(point - steps) - 2 * mean(point[None])
        return np.asarray((force + bends.sum(axis=0) / 2) / small)
