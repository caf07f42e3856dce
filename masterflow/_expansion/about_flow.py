"""How far the members are from the mean flow: the noise and the lag that the ODE ignores."""

from collections.abc import Callable

import attrs
import numpy as np

from masterflow._dynamics.green_kubo import GreenKubo
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.mean_field import MeanField, start_point
from masterflow._errors import UnsupportedError
from masterflow._expansion.next_term import (
    MARGIN,
    Correction,
    Probes,
    observed,
    piled_up,
    relaxation_time,
    with_rival_basin,
)
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import between, checkpoints
from masterflow._problem import Feature, Law, Request, Uncertainty, features

_FOR_EVER = 2**50  # steps


class _Flow:
    """A model along its flow, at a few steps."""

    def __init__(self, field: MeanField) -> None:
        self.field, self.problem, self.probes = field, field.problem, Probes(field)
        is_dependent = features(self.problem) & {Feature.MARKOV_DATA, Feature.RECORDED_DATA}
        self.model = (
            Linearisation(self.problem, start_point(self.problem)) if is_dependent else None
        )

    def step(self, state: Floats, gains: Floats) -> tuple[Floats, Floats, Floats]:
        """The rates of a step; the shift by which it leaves the flow; and its noise."""
        (drift,), (noise,), _, _ = self.probes.moments(state[None], gains)
        rates = gains[:, None] * self.field.slope_beside(state)
        drift, shift = gains * self.field.average.mean(state[None])[0], 0 * state
        if self.model and np.isfinite(rates).all():
            green_kubo = GreenKubo(self.model, state)
            noise = green_kubo.forgetful(gains, rates)
            shift = gains * green_kubo.force(gains, 0 * rates)
        # A drift into a wall holds the members within noise / drift of it.
        push = abs(drift - (moving := self.problem.projected(drift, state)))
        held = np.where(push > 0, np.minimum(push**2 / noise.diagonal(), 0.5), 0)
        rates = (1 - 2 * held[:, None]) * rates - np.diag(held)
        is_flow = np.less(self.problem.layout.owners, len(self.problem.rates))  # not an average
        return rates, shift - is_flow * (rates @ moving) / 2, noise

    def errors(self, request: Request, steps: Integers, states: Floats) -> tuple[Floats, Floats]:
        """As (step, statistic, component); and the rates at the last step."""
        problem = self.problem
        gains = problem.gains(np.minimum(steps, max(steps[-1] - 1, 0)))[:, problem.layout.owners]
        rates, lags, noises = map(np.array, zip(*map(self.step, states, gains), strict=True))
        lags, covariances = piled_up(steps, rates, lags, noises)
        if request.verb == "stationary":
            covariances[0] = covariances[1]
        defects = [*map(self.probes.defect, states, covariances, gains)]
        shifts, spreads = (np.array([getattr(x, k) for x in defects]) for k in ("shift", "spread"))
        shifts, spreads = piled_up(steps, rates, shifts, spreads)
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
            own[:, : len(state)] = bias, MARGIN * width**2 + extra
            errors.append(own)
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf), rates[-1]


@np.errstate(all="ignore")
def with_ignored_noise(
    law: Law, field: MeanField, request: Request, path: Callable[[Integers], Floats]
) -> Law:
    """The flow's answer with its uncertainty. ``path`` gives its states at other steps."""
    problem, steps = field.problem, request.steps
    if problem.size > MAX_COMPONENTS or Feature.SEVERAL_CHAINS in features(problem):
        return law
    try:
        flow = _Flow(field)
        if steps is None:
            state = law.mean[0, : problem.size]
            errors, rates = flow.errors(request, np.array([0, _FOR_EVER]), np.array([state, state]))
            law = attrs.evolve(law, relaxation=relaxation_time(rates)).uncertain_by(
                Uncertainty(*errors[1, :, None])
            )
            return with_rival_basin(law, request, flow.probes, state)
        checked = checkpoints(steps, flow.probes.affordable // (2 if flow.model else 1))
        states = path(checked)
        is_finite = np.isfinite(states).all(axis=1)
        errors, _ = flow.errors(request, checked[is_finite], states[is_finite])
    except UnsupportedError:  # the noise has no variance, or no average
        return law
    return law.uncertain_by(Uncertainty(*between(steps, checked[is_finite], errors).swapaxes(0, 1)))
