"""How far the members are from the mean flow: the noise and the lag that the ODE ignores."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.history import History, Noise, has_history
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import relaxation_time
from masterflow._dynamics.mean_field import MeanField, start_point
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import (
    ALONG_A_PATH,
    sampling_errors,
    start_memory,
    stationary_errors,
)
from masterflow._expansion.dropped import in_the_tails
from masterflow._expansion.next_term import MARGIN, Correction, Probes, observed
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.doubling import propagated_moments
from masterflow._numerics.paths import between
from masterflow._problem import Feature, Law, Request, Uncertainty, features
from masterflow._sources.lags import FOR_EVER

_UNLUCKY = 2.0  # standard deviations by which all members stray, if they read the same record


class _Flow:
    """A model along its flow, at a few steps."""

    def __init__(self, field: MeanField, spread: Floats | None) -> None:
        self.field, self.spread, problem = field, spread, field.problem
        is_markov = Feature.MARKOV_DATA in features(problem)
        is_coloured = has_history(problem) or (is_markov and bool(problem.momentum))
        self.problem, self.probes = problem, Probes(field, with_history=is_coloured)
        self.history = History(problem.recorded_graph, ALONG_A_PATH) if is_coloured else None
        is_plain = is_markov and not is_coloured
        self.model = Linearisation(problem, start_point(problem)) if is_plain else None

    def step(
        self, state: Floats, gains: Floats, following: Floats | None
    ) -> tuple[Floats, Floats, Floats, Noise | None]:
        """The rates of a step; the shift by which it leaves the flow; and its noise.

        With momentum, the flow is not that of the drift, and goes to the ``following`` state.
        """
        (drift,), (noise,), _, _ = self.probes.moments(state[None], gains)
        coloured = None
        rates = gains[:, None] * self.field.slope_beside(state)
        drift, shift = gains * self.field.average.mean(state[None])[0], 0 * state
        if self.model and np.isfinite(rates).all():
            green_kubo = GreenKubo(self.model, state)
            noise = green_kubo.forgetful(gains, rates)
            shift = gains * green_kubo.force(gains, 0 * rates)
        if self.history:
            coloured = self.history.noise(state, gains, np.nan_to_num(rates))
            noise = coloured.covariance
        # A drift into a wall holds the members within noise / drift of it.
        push = abs(drift - (moving := self.problem.projected(drift, state)))
        held = np.where(push > 0, np.minimum(push**2 / noise.diagonal(), 0.5), 0)
        rates = (1 - 2 * held[:, None]) * rates - np.diag(held)
        is_flow = np.less(self.problem.layout.owners, len(self.problem.rates))  # not an average
        lag = -(rates @ moving) / 2 if following is None else state + moving - following
        return rates, shift + is_flow * lag, noise, coloured

    def errors(
        self, request: Request, steps: Integers, states: Floats, following: Any = None
    ) -> tuple[Floats, Floats]:
        """As (step, statistic, component); and the rates at the last step."""
        problem = self.problem
        gains = problem.gains(np.minimum(steps, max(steps[-1] - 1, 0)))[:, problem.layout.owners]
        following = [None] * len(steps) if following is None else following
        *found, coloured = zip(*map(self.step, states, gains, following), strict=True)
        rates, lags, noises = map(np.array, found)
        lags, covariances = propagated_moments(steps, rates, lags, noises, self.spread)
        if request.verb == "stationary":
            covariances[0] = covariances[1]
        defects = [*map(self.probes.defect, states, covariances, gains)]
        shifts, spreads = (np.array([getattr(x, k) for x in defects]) for k in ("shift", "spread"))
        shifts, spreads = propagated_moments(steps, rates, shifts, spreads)
        if self.history:
            if request.verb == "stationary":
                sampling = np.array([stationary_errors(rates[-1], coloured[-1])[0]] * 2)
            else:
                memory = start_memory(problem.increment_graph, self.history, states[0])
                share = self.history.imbalance(states[0])
                sampling = sampling_errors(steps, rates, list(coloured), memory, share)[0]
                sampling *= _UNLUCKY if memory == FOR_EVER else 1
            lags += np.copysign(sampling / MARGIN, lags)
        errors = []
        for state, covariance, lag, *rest in zip(
            states, covariances, lags, shifts, spreads, defects, strict=True
        ):
            bias, extra = Correction(state, covariance, *rest).of_state()
            width = np.sqrt(abs(covariance.diagonal()))
            room = np.minimum(state - problem.low, problem.high - state)
            bias = (
                bias + MARGIN * abs(lag) + width * np.nan_to_num(np.exp(-((room / width) ** 2) / 2))
            )
            stretch = np.sqrt(1 + np.minimum(np.nan_to_num(extra / width**2), 3))
            covariance = covariance * np.outer(stretch, stretch)
            here = request.measure(state[:, None])[:, 0]
            spread = observed(request, state, covariance)
            moved = request.measure((state + np.where(lag + rest[0] < 0, -bias, bias))[:, None])[
                :, 0
            ]
            own = np.array([MARGIN * abs(spread[0] - here) + abs(moved - here), MARGIN * spread[1]])
            if request.graph.outputs:
                rarity, event, shift = in_the_tails(request, state, covariance)
                own += rarity * shift * (1 + rest[-1].kurtosis.max()) * event ** [[0], [1]]
            own[:, : len(state)] = bias, MARGIN * width**2 + extra
            errors.append(own)
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf), rates[-1]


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
    problem, steps = field.problem, request.steps
    if problem.size > MAX_COMPONENTS or Feature.SEVERAL_CHAINS in features(problem):
        return law
    try:
        flow = _Flow(field, spread)
        if steps is None:
            state = law.mean[0, : problem.size]
            errors, rates = flow.errors(request, np.array([0, FOR_EVER]), np.array([state, state]))
            law = attrs.evolve(law, relaxation=relaxation_time(rates))
            return law.uncertain_by(Uncertainty(*errors[1, :, None]))
        checked = flow.probes.checkpoints(steps, 2 if flow.model else 1)
        if problem.momentum and steps[-1]:  # the last row repeats the step before it
            leaving = np.minimum(checked, steps[-1] - 1)
            states = path(known := np.unique([checked, leaving, leaving + 1]))
            states, before, after = states[np.searchsorted(known, [checked, leaving, leaving + 1])]
            following = states + after - before
        else:
            states, following = path(checked), None
        is_finite = np.isfinite(states).all(axis=1)
        following = None if following is None else following[is_finite]
        errors, _ = flow.errors(request, checked[is_finite], states[is_finite], following)
    except (UnsupportedError, np.linalg.LinAlgError):  # the noise has no variance, or no average
        return law
    return law.uncertain_by(Uncertainty(*between(steps, checked[is_finite], errors).swapaxes(0, 1)))
