import json

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats

import masterflow as mf
from support import (
    approximate,
    clipped_well,
    coin,
    double_well,
    heavy_ball,
    lms_2d,
    model_of,
    relaxation,
    scalar_lms,
    signed,
    skewed,
    three_states,
    warns,
)

pytestmark = approximate

RAW = mf.KramersMoyal(cross_check=False)
CENTRAL = mf.KramersMoyal(diffusion="central", cross_check=False)
PAIR = mf.Independent(x=mf.Normal(std=[1, 1]))
EDGES = np.linspace(-2, 2, 201)
# The stationary covariance of `lms_2d`, as (c11, c12, c22): the fixed point of the closed recursion
# of its second moments, in rational arithmetic. The raw diffusion has the same.
LMS_COVARIANCE = {
    True: [0.010533245556, 0.00010972130788, 0.010752688172],
    False: [0.029507916786, 0.0036136881264, 0.012844508055],
}


def leens_4_21(gain):
    """Normalised, it is Student's law."""
    freedom = 1 + 2 / (12 * gain)
    return np.diff(scipy.stats.t(freedom, scale=(12 * freedom) ** -0.5).cdf(EDGES))


@pytest.mark.parametrize("gain", [0.05, pytest.param(0.1, marks=pytest.mark.slow)])
def test_the_stationary_density_of_lms(gain):
    law = scalar_lms(gain).stationary(RAW, bins={"v": EDGES})
    assert abs(law.probability - leens_4_21(gain)).sum() < 3e-4
    assert law.v_variance == pytest.approx(gain / (2 - 12 * gain), rel=5e-4)
    assert scalar_lms(gain).stationary(CENTRAL).v_variance == pytest.approx(
        gain / (2 - 8 * gain), rel=5e-4
    )


@pytest.mark.slow
def test_both_schemes_are_of_second_order():
    laws = [
        scalar_lms(0.05).stationary(mf.KramersMoyal(cells=n), bins={"v": EDGES}) for n in (200, 400)
    ]
    line = [abs(law.probability - leens_4_21(0.05)).sum() for law in laws]
    plane = [
        lms_2d().stationary(mf.KramersMoyal(cells=n)).w_variance[0] - LMS_COVARIANCE[True][0]
        for n in (90, 180)
    ]
    np.testing.assert_allclose(np.log2([line[0] / line[1], plane[0] / plane[1]]), 2, atol=0.2)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_the_continuous_clock(order):
    run = scalar_lms(0.05, 1).evolve(mf.KramersMoyal(order=order), steps=5)
    # The moments obey m1' = -0.2 m1 and m2' = 0.01 - 0.28 m2.
    exact = [np.exp(-1), (1 + 27 * np.exp(-1.4)) / 28 - np.exp(-2)]
    np.testing.assert_allclose([run.v_mean[-1], run.v_variance[-1]], exact, rtol=3e-4)
    assert (run.v_mean[0], run.v_variance[0]) == (1, 0)


@pytest.mark.slow
def test_the_continuous_clock_for_a_skewed_rule():
    """Against the matrix exponential of the backward operator, by Chebyshev collocation."""
    run = skewed(0.05, 1).evolve(mf.KramersMoyal(order=8), steps=[20])
    np.testing.assert_allclose(
        [run.w_mean[0], run.w_variance[0]], [0.25870631997, 0.0132586301], atol=1e-8
    )


@pytest.mark.slow
def test_higher_orders_are_series():
    model = scalar_lms(0.05)
    bins = {"v": EDGES}
    law = model.stationary(mf.KramersMoyal(order=4), observe={"fourth": lambda v: v**4}, bins=bins)
    np.testing.assert_allclose(
        [law.v_variance, law.fourth_mean / law.v_variance**2], [1 / 28, 123 / 35]
    )
    np.testing.assert_allclose(
        law.probability, model.stationary(mf.PerturbativeOU(order=2), bins=bins).probability
    )


@pytest.mark.slow
@pytest.mark.parametrize("commuting", LMS_COVARIANCE)
def test_lms_in_two_dimensions(commuting):
    exact = LMS_COVARIANCE[commuting]
    law = lms_2d(commuting=commuting).stationary(RAW, bins={"w_1": 9, "w_0": 7})
    np.testing.assert_allclose(law.covariance.values[np.triu_indices(2)], exact, rtol=5e-3)
    assert law.probability.shape == (9, 7)
    assert law.probability.min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("kick", [[1, 0], [1, 0.6]])
def test_noise_of_rank_one(kick):
    jacobian = np.array([[-1, 0], [1, -3]])
    model = model_of(lambda w, x: jacobian @ w + x * np.array(kick), gain=0.01, initial=[0, 0])
    exact = scipy.linalg.solve_continuous_lyapunov(jacobian, -0.01 * np.outer(kick, kick))
    with warns("may be off"):  # the drift must be upwinded
        law = model.stationary(mf.KramersMoyal(diffusion="central", cells=120))
    error = json.loads(law.runs)[0]["grid_error"]
    assert abs(law.covariance / exact - 1).max() < min(2 * error, 0.04)


def test_a_coarse_plane():
    law = lms_2d().stationary(mf.KramersMoyal(cells=80, cross_check=False))
    error = abs(law.covariance.values[np.triu_indices(2)] - LMS_COVARIANCE[True])
    assert error.max() < law.w_variance_uncertainty.max() < 0.1 * law.w_variance.min()


def test_a_point_start_stays_positive():
    run = model_of(lambda w, x: 10 * x - w, gain=0.001, initial=1).evolve(
        CENTRAL, steps=[1, 100], bins={"w": EDGES}
    )
    mean = np.exp(-0.1)  # of the Ornstein-Uhlenbeck process
    variance = 0.05 * (1 - mean**2)
    exact = np.diff(scipy.stats.norm.cdf(EDGES, mean, np.sqrt(variance)))
    np.testing.assert_allclose(run.probability[1], exact, atol=2e-5)
    np.testing.assert_allclose([run.w_mean[1], run.w_variance[1]], [mean, variance], rtol=1e-4)
    np.testing.assert_allclose(run.probability.sum("w"), 1)
    assert run.probability.min() >= 0


@pytest.mark.slow
def test_annealing_and_a_transient_in_the_plane():
    schedule = mf.PowerLaw(0.3, exponent=0.7)
    variance = 0.04
    for gain in map(schedule, range(5000)):
        variance = gain / 2 + (variance - gain / 2) * np.exp(-2 * gain)
    run = relaxation(gain=schedule, initial=mf.Normal(mean=1, std=0.2)).evolve(
        CENTRAL, steps=[5000]
    )
    assert run.w_variance == pytest.approx(variance, rel=1e-3)
    run = relaxation(PAIR, 0.1, [0.5, 0]).evolve(CENTRAL, steps=[10])
    np.testing.assert_allclose(run.w_mean[0], [0.5 / np.e, 0], atol=1e-3)
    np.testing.assert_allclose(run.w_variance, 0.05 * (1 - np.exp(-2)), rtol=5e-3)


@pytest.mark.parametrize("gain", [pytest.param(1 / 10, marks=pytest.mark.slow), 1 / 50])
def test_escape_from_a_clipped_well(gain):
    """T = 2 / a**2 times the integral of exp(U(y) - U(z)) over z < y and -1 < y < 0."""
    w = np.linspace(-4, 0, 40_001)
    drift = np.clip(2 * (w - w**3), -1, 1)
    potential = scipy.integrate.cumulative_trapezoid(-2 * drift / gain, w, initial=0)
    below = scipy.integrate.cumulative_trapezoid(np.exp(-potential), w, initial=0)
    time = 2 / gain**2 * np.trapezoid((np.exp(potential) * below)[30_000:], w[30_000:])
    passage = clipped_well(gain).first_passage(RAW, leaves={"w": (-np.inf, 0)})
    assert passage.passage_mean == pytest.approx(time, rel=2e-4)


@pytest.mark.slow
def test_survival_in_a_deep_well_and_free_diffusion():
    passage = clipped_well(1 / 25).first_passage(RAW, leaves={"w": (-np.inf, 0)}, steps=[0, 10**12])
    np.testing.assert_allclose(
        passage.survival, np.exp(-passage.step / passage.passage_mean), rtol=1e-3
    )
    free = model_of(lambda w, x: x).first_passage(RAW, leaves={"w": (-1, 3)})
    np.testing.assert_allclose(
        [free.passage_mean, free.passage_variance, free.w_variance], [300, 1e5, 3], rtol=1e-3
    )


@pytest.mark.slow
def test_a_deep_well_in_the_plane():
    model = model_of(lambda w, x: np.array([w[0] - w[0] ** 3, -w[1]]) + x, PAIR, 0.012, [-1, 0])
    plane = model.first_passage(CENTRAL, leaves={"w_0": (-np.inf, 0.5)}).passage_mean
    line = (
        double_well(0.012).first_passage(CENTRAL, leaves={"w": (-np.inf, 0.5)}).passage_mean.item()
    )
    assert line == pytest.approx(2 * np.pi / np.sqrt(2) * np.exp(0.5 / 0.012) / 0.012, rel=0.02)
    assert plane == pytest.approx(line, rel=5e-3)


@pytest.mark.slow
def test_wells_walls_and_sign_lms():
    assert double_well(0.005, 0.1).stationary(CENTRAL).w_mean == pytest.approx(1.045, abs=0.002)
    law = relaxation(projection=mf.Box(low=0)).stationary(CENTRAL)
    assert law.w_mean == pytest.approx(np.sqrt(0.1 / np.pi), rel=3e-4)
    v = np.linspace(0, 2, 4001)
    density = np.exp(-80 / np.pi * (v * np.arctan(2 * v) - np.log1p(4 * v**2) / 4))
    exact = np.trapezoid(v**2 * density) / np.trapezoid(density)
    assert signed(scalar_lms(0.05)).stationary(RAW).v_variance == pytest.approx(exact, rel=3e-4)


@pytest.mark.slow
def test_a_law_that_is_pressed_against_a_wall_warns():
    queue = model_of(lambda w, x: x, coin([1, -1], [0.3, 0.7]), projection=mf.Box(low=0))
    with warns("mean of w, 0.125, may be off by 0.05"):
        queue.stationary(RAW)  # 1 - exp(-0.8); its mean is 0.125, for 0.075
    with warns("may be off"):
        queue.evolve(CENTRAL, steps=[30])


@pytest.mark.slow
@pytest.mark.parametrize("propagator", [RAW, mf.MasterEquation()])
def test_a_start_outside_the_walls_warns(propagator):
    model = relaxation(mf.Independent(x=mf.Normal(mean=5)), initial=-3, projection=mf.Box(low=0))
    with pytest.raises(mf.AccuracyWarning, match="100% of the start lies outside"):
        model.evolve(propagator, steps=[10])
    assert model.stationary(propagator).w_mean == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize("propagator", [RAW, mf.MasterEquation()])
@pytest.mark.parametrize("initial", [pytest.param(-1, marks=pytest.mark.slow), 4])
def test_a_start_that_has_left(propagator, initial):
    run = relaxation(initial=initial).first_passage(propagator, leaves={"w": (-1, 1)}, steps=200)
    assert (run.passage_mean, run.survival.max(), run.w_mean) == (0, 0, initial)


@pytest.mark.parametrize("propagator", [RAW, mf.MasterEquation()])
def test_a_start_on_atoms_is_not_blurred(propagator):
    model = relaxation(initial=mf.Discrete([0.3, 1]))
    start = model.evolve(propagator, steps=[0, 20], bins={"w": [0, 0.31, 2]}).isel(step=0)
    np.testing.assert_allclose(start.probability, 0.5, rtol=1e-14)
    assert start.probability_uncertainty.max() < 1e-10


@pytest.mark.slow
def test_an_uncompiled_jump_is_announced_as_slow():
    model = model_of(lambda w, x: 1.0 if x > w else -1.0)
    with pytest.raises(mf.PerformanceWarning, match="millions"):
        model.evolve(RAW, steps=5)


@pytest.mark.slow
def test_the_heavy_tail_of_the_raw_diffusion_is_no_blow_up():
    """Steps overshoot past |w| = 4.5, which the diffusion reaches but the recursion does not."""
    law = double_well(0.1, 0.05).stationary(mf.KramersMoyal())
    assert law.w_mean_uncertainty < 0.2


def test_refusals():
    for model, cause in [(heavy_ball(), "fast part"), (three_states(0.1), "MarkovChain")]:
        with pytest.raises(mf.UnsupportedError, match=cause):
            model.stationary(RAW)
    with pytest.raises(mf.UnsupportedError, match="no first_passage"):
        relaxation().first_passage(mf.KramersMoyal(order=3), leaves={"w": (-1, 1)})
    for settings in ({"order": 1}, {"diffusion": "ito"}, {"order": 4, "cells": 99}):
        with pytest.raises(mf.ModelError):
            mf.KramersMoyal(**settings)


def test_a_point_where_nothing_moves_is_never_crossed():
    model = model_of(lambda w, x: w * (1 - w * w + x), mf.Independent(x=mf.Uniform(low=-1)), 0.05)
    start = mf.Discrete([0.5, -0.5], probabilities=[0.8, 0.2])
    law = model.replace(initial=start).stationary(RAW, bins={"w": [0, 9]})
    assert law.probability == pytest.approx(0.8)
    with pytest.warns(mf.AccuracyWarning) as caught:
        model.stationary(RAW)
    assert any("vanish together" in str(x.message) for x in caught)


def test_a_dead_region_absorbs():
    model = model_of(
        lambda w, x: (x - w) * (w > 0), mf.Independent(x=mf.Normal(mean=0.3)), initial=1
    )
    passage = model.first_passage(RAW, leaves={"w": (-np.inf, 1.2)})
    either = model.first_passage(RAW, leaves={"w": (0, 1.2)})
    assert passage.passage_mean == np.inf
    assert passage.passage_probability == pytest.approx(either.w_mean.item() / 1.2, rel=5e-3)


@pytest.mark.slow
def test_a_passage_that_is_not_certain():
    model = model_of(lambda w, x: x - 0.2)
    leaves = {"w": (-np.inf, 0.3)}
    passage = model.first_passage(CENTRAL, leaves=leaves)
    np.testing.assert_allclose(
        [passage.passage_probability, passage.passage_mean], [np.exp(-1.2), np.inf], rtol=1e-3
    )
    with pytest.raises(mf.UnsupportedError, match="never come"):
        model.first_passage(mf.MasterEquation(), leaves=leaves)


@pytest.mark.parametrize("method", [RAW, mf.MasterEquation()])
def test_a_grid_keeps_away_from_where_the_rule_is_undefined(method):
    model = model_of(lambda w, x: x - np.log(w), mf.Independent(x=mf.Uniform(low=-1)), 0.05, 1)
    assert model.stationary(method).w_mean == pytest.approx(1 + 0.05 / 12, abs=2e-4)


@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_the_survival_at_step_0_is_the_share_of_the_start_inside():
    model = relaxation(initial=mf.Normal(std=0.5))
    run = model.first_passage(mf.KramersMoyal(), leaves={"w": (-0.4, 0.4)}, steps=[0, 1])
    assert run.survival[0] == pytest.approx(scipy.special.erf(0.8 / 2**0.5), abs=2e-3)


@pytest.mark.filterwarnings("ignore:.*uncertain]$")
def test_large_jumps_between_wells_count_before_the_wells_balance():
    data = mf.Independent(x=scipy.stats.lognorm(1, loc=-np.exp(0.5)))
    model = mf.Ensemble(mf.rule(lambda w, x: w - w**3 + 1.5 * x), data, 0.006, initial=-0.6)
    law, true = (model.evolve(x, steps=[700]) for x in (mf.KramersMoyal(), mf.MasterEquation()))
    assert law.w_variance < 0.9 * true.w_variance
    assert abs(law.w_variance - true.w_variance) <= law.w_variance_uncertainty
    assert abs(law.w_mean - true.w_mean) <= law.w_mean_uncertainty
