"""How far the members are from the mean flow: the noise and the lag that the ODE ignores.

The members are roughly a Gaussian about the flow. Its covariance obeys ``S <- M S M' + D``, where
``M = I + gain * J`` and D is the noise of a step. Its mean lags by ``l <- M l + e``, where e is the
gap between a mean step and the flow. That Gaussian has its own `Correction` in turn.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import ALONG_A_PATH, History, Noise, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import relaxation_time
from masterflow._dynamics.mean_field import MeanField, start_point
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import sampling_errors, start_memory
from masterflow._expansion.mean_path import gains_along
from masterflow._expansion.next_term import (
    MARGIN,
    Correction,
    accumulated,
    in_the_tails,
    observed,
    response,
)
from masterflow._expansion.probes import Probes
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.paths import between
from masterflow._problem import Feature, Law, Problem, Request, Uncertainty, features
from masterflow._sources.lags import FOR_EVER

_SAME_RECORD = 2.0  # standard deviations by which all members stray, if they read the same rows
_MOST_EXTRA = 3  # variances that a correction adds for observables; found by trial


class _Flow:
    """A model along its flow, at a few steps."""

    def __init__(self, field: MeanField) -> None:
        self.field = field
        self.problem = problem = field.problem
        is_markov = Feature.MARKOV_DATA in features(problem)
        is_coloured = has_history(problem) or (is_markov and bool(problem.momentum))
        self.probes = Probes(field, with_history=is_coloured)
        self.history = History(problem.recorded_graph, ALONG_A_PATH) if is_coloured else None
        self.markov_model = None
        if is_markov and not is_coloured:
            self.markov_model = Linearisation(problem, start_point(problem))

    def step(
        self, state: Floats, gains: Floats, move: Floats | None
    ) -> tuple[Floats, Floats, Floats, Noise | None]:
        """``gain * J``, e and D at a state; and the `Noise`, if the data have a history.

        With momentum the flow is not that of the drift, and ``move`` is its change in this step.
        """
        problem = self.problem
        noise = self.probes.moments(state[None], gains)[1][0]
        rates = gains[:, None] * self.field.slope_beside(state)
        drift = gains * self.field.average.mean(state[None])[0]
        bias = 0 * state
        coloured = None
        if self.markov_model and np.isfinite(rates).all():
            green_kubo = GreenKubo(self.markov_model, state)
            noise = green_kubo.forgetful(gains, rates)
            bias = gains * green_kubo.force(gains, 0 * rates)
        if self.history:
            coloured = self.history.noise(state, gains, np.nan_to_num(rates))
            noise = coloured.covariance

        # A drift into a wall holds the members within noise / drift of it.
        free = problem.projected(drift, state)
        push = abs(drift - free)
        held = np.where(push > 0, np.minimum(push**2 / noise.diagonal(), 0.5), 0)
        rates = (1 - 2 * held[:, None]) * rates - np.diag(held)

        lag = -rates @ free / 2 if move is None else free - move
        is_average = np.greater_equal(problem.layout.owners, len(problem.rates))
        lag[is_average] = 0  # those are summed step by step
        return rates, bias + lag, noise, coloured

    def errors(
        self, request: Request, steps: Integers, states: Floats, moves: Any, spread: Floats | None
    ) -> tuple[Floats, Floats]:
        """As (step, statistic, component); and ``gain * J`` at the last step."""
        gains = gains_along(self.problem, steps)
        *found, coloured = zip(*map(self.step, states, gains, moves), strict=True)
        rates, gaps, noises = map(np.array, found)
        lags, covariances = propagated_moments(steps, rates, gaps, noises, spread)
        if request.steps is None:  # a stationary law has always been there
            covariances[0] = covariances[1]
        if self.history:
            lags += np.copysign(self._sampling(request, steps, states[0], rates, coloured), lags)
        defects = map(self.probes.defect, states, covariances, gains)
        defects_at_walls = [attrs.evolve(x, rates=y) for x, y in zip(defects, rates, strict=True)]
        gaussians = zip(accumulated(steps, defects_at_walls), lags, strict=True)
        errors = [_distances(self.problem, request, *x) for x in gaussians]
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf), rates[-1]

    def _sampling(
        self, request: Request, steps: Integers, start: Floats, rates: Floats, noises: Any
    ) -> Floats:
        """The lag that the record of the data may hide. It has a margin of its own."""
        assert self.history
        memory = 0.0
        if request.steps is not None:
            memory = start_memory(self.problem.increment_graph, self.history, start)
        errors = sampling_errors(steps, rates, noises, memory, self.history.imbalance(start))[0]
        return np.asarray(errors * (_SAME_RECORD if memory == FOR_EVER else 1) / MARGIN)


def _distances(problem: Problem, request: Request, gaussian: Correction, lag: Floats) -> Floats:
    """From the figures of one state to those of the Gaussian about it: (statistic, component)."""
    state = gaussian.mean
    variance = gaussian.variance
    bias, extra = gaussian.of_state()
    # A wall within reach of the noise moves the mean by up to a width.
    room = np.minimum(state - problem.low, problem.high - state)
    bias += MARGIN * abs(lag) + np.sqrt(variance) * np.nan_to_num(np.exp(-(room**2) / variance / 2))
    errors = np.zeros((2, request.quantities.size))
    if request.graph.outputs:
        stretch = np.sqrt(1 + np.minimum(np.nan_to_num(extra / variance), _MOST_EXTRA))
        root = stretch[:, None] * gaussian.root
        shift = np.copysign(bias, lag + gaussian.shift)
        figures = functools.partial(observed, request)
        errors = response(figures, state, 0 * root, [shift], root, MARGIN)
        rarity, event, per_kurtosis = in_the_tails(request, state, root)
        errors += rarity * per_kurtosis * (1 + gaussian.kurtosis) * event ** [[0], [1]]
    errors[:, : len(state)] = bias, MARGIN * variance + extra
    return errors


def _states_and_moves(
    problem: Problem, path: Callable[[Integers], Floats], steps: Integers
) -> tuple[Floats, Any]:
    """The flow at some steps; and, with momentum, its change in the step that leaves each."""
    if not (problem.momentum and steps[-1]):
        return path(steps), np.full(len(steps), None)
    leaving = np.minimum(steps, steps[-1] - 1)  # the last row repeats the step before it
    known, places = np.unique([steps, leaving, leaving + 1], return_inverse=True)
    states, before, after = path(known)[places.reshape(3, -1)]
    return states, after - before


@np.errstate(all="ignore")
def with_ignored_noise(
    law: Law,
    field: MeanField,
    request: Request,
    path: Callable[[Integers], Floats],
    spread: Floats | None,
) -> Law:
    """The flow's answer with its uncertainty.

    ``path`` gives its states at other steps, and ``spread`` is the covariance of the start.
    """
    problem = field.problem
    if problem.size > MAX_COMPONENTS or Feature.SEVERAL_CHAINS in features(problem):
        return law
    try:
        flow = _Flow(field)
        if request.steps is None:
            states = law.mean[[0, 0], : problem.size]
            errors, rates = flow.errors(
                request, np.array([0, FOR_EVER]), states, [None] * 2, spread
            )
            law = attrs.evolve(law, relaxation=relaxation_time(rates))
            errors = errors[1:]
        else:
            checked = flow.probes.checkpoints(request.steps, 2 if flow.markov_model else 1)
            states, moves = _states_and_moves(problem, path, checked)
            alive = np.isfinite(states).all(axis=1)
            errors, _ = flow.errors(request, checked[alive], states[alive], moves[alive], spread)
            errors = between(request.steps, checked[alive], errors)
    except (UnsupportedError, np.linalg.LinAlgError):  # the noise has no variance, or no average
        return law
    return law.uncertain_by(Uncertainty(*errors.swapaxes(0, 1)))
