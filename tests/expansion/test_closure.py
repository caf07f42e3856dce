"""PerturbativeOU.evolve beyond order 0, over long runs, and with Markov data."""

import itertools

import numpy as np
import pytest
import scipy.stats

import masterflow as mf
from support import (
    NO_DATA,
    approximate,
    assert_mean,
    coin,
    defective,
    heavy_ball,
    model_of,
    relaxation,
    scalar_lms,
    simulation,
    skewed,
    temporal_difference,
    three_states,
    warns,
)

pytestmark = approximate


def last(model, order, steps, **request):
    return model.evolve(
        mf.PerturbativeOU(order=order, cross_check=False), steps=[steps], **request
    ).isel(step=0)


def three_cumulants(model, order, steps):
    run = last(model, order, steps, observe={"cube": lambda w: w**3})
    mean = run.w_mean.item()
    variance = run.w_variance.item()
    return np.array([mean, variance, run.cube_mean - 3 * mean * variance - mean**3])


@pytest.mark.slow
def test_the_skewed_rule_at_constant_and_annealed_gain():
    """The references iterate the backward operator, by Chebyshev collocation."""
    found = three_cumulants(skewed(0.05, 1), 4, 20)
    np.testing.assert_allclose(found, [0.24862359547, 0.0085164114855, 0.00011002006139], atol=1e-8)
    found = three_cumulants(skewed(mf.PowerLaw(0.3, exponent=0.6), 1), 4, 200)
    exact = [-0.0011948674664, 0.0036134673404, 3.8268112349e-08]
    np.testing.assert_allclose(found, exact, atol=1e-9)


@pytest.mark.parametrize(("order", "rate"), [(0, 1), (1, 3), (2, 3), (4, 4)])
def test_the_error_falls_with_the_gain(order, rate):
    def error(steps):
        """Against the sum over all sequences of data."""
        states = np.ones(1)
        weights = np.ones(1)
        for _ in range(steps):
            states = np.add.outer(states - 0.5 / steps * np.exp(states), [0.25 / steps, 1 / steps])
            states = states.ravel()
            weights = np.outer(weights, [2 / 3, 1 / 3]).ravel()
        return abs(last(skewed(0.5 / steps, 1), order, steps).w_mean - states @ weights)

    assert np.log2(error(10) / error(20)) == pytest.approx(rate, abs=0.45)


def test_a_defective_rule_whose_moments_close():
    """Against all 3**10 sequences of data."""
    u = v = np.ones((1, 1))
    x, y = np.array([[1, 0, -1], [0, 1, -1]])
    for _ in range(10):
        u = (u + 0.1 * (v + v**2 + x * (1 + v) - u)).reshape(-1, 1)
        v = (v + 0.1 * (y - v)).reshape(-1, 1)
    run = last(defective(initial=[1, 1]), 2, 10, covariance=True)
    assert run.w_mean[0] == pytest.approx(u.mean(), rel=1e-9)
    np.testing.assert_allclose(run.covariance, np.cov(u.T, v.T, ddof=0), rtol=1e-9)


def lms_squares(gains, power):
    """E v**2 after each step of `scalar_lms` from v = 1, for inputs with the variance `power`."""
    squares = [1.0]
    for a in gains:
        squares.append((1 - 2 * a * power + 3 * (a * power) ** 2) * squares[-1] + a**2 * power)
    return np.array(squares)


@pytest.mark.parametrize(
    ("rate", "exponent"),
    [
        pytest.param(2, 1, marks=pytest.mark.slow),
        pytest.param(0.25, 1, marks=pytest.mark.slow),
        (0.5, 0.75),
    ],
)
def test_annealed_lms(rate, exponent):
    model = scalar_lms(mf.PowerLaw(rate, exponent=exponent, offset=10), 1, input_std=1)
    run = model.evolve(mf.PerturbativeOU(order=2), steps=[990, 9990], observe={"q": lambda v: v**2})
    exact = lms_squares(rate / np.arange(10, 10_000) ** exponent, 1)
    np.testing.assert_allclose(run.q_mean, exact[[990, 9990]], rtol=1e-9)


def test_lms_in_discrete_time_and_past_its_fourth_moment():
    run = last(scalar_lms(0.05, 1), 2, 5)
    exact = [0.8**5, lms_squares([0.05] * 5, 4)[-1] - 0.8**10]
    np.testing.assert_allclose([run.v_mean, run.v_variance], exact, rtol=1e-9)
    run = last(scalar_lms(0.15, 1), 2, 3000, observe={"q": lambda v: v**2})
    assert (run.q_mean, run.q_variance) == (pytest.approx(0.75), np.inf)


class Spiky(mf.Schedule):
    def __call__(self, step):
        return 0.3 if step == 2500 else 2e-3 / (1 + step // 1000)


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(Spiky(), marks=pytest.mark.slow),
        mf.PowerLaw(0.4, offset=3),
        pytest.param(mf.Constant(0.003), marks=pytest.mark.slow),
    ],
)
def test_long_windows_follow_the_plain_recursion(schedule):
    mean = 1.0
    variance = 0.0
    expected = []
    for a in map(schedule, range(20_000)):
        slope = np.exp(mean)
        mean += a * (1 - slope)
        variance = (1 - a * slope) ** 2 * variance + a * a / 2
        expected.append([mean, variance])
    run = skewed(schedule, 1).evolve(mf.PerturbativeOU(), steps=20_000)
    found = np.transpose([run.w_mean, run.w_variance])[1:]
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.slow
def test_a_decay_keeps_its_relative_accuracy():
    run = last(model_of(lambda w: -np.sinh(w), NO_DATA, 0.001, 1e-9), 0, 200_000)
    assert run.w_mean == pytest.approx(1e-9 * 0.999**200_000, rel=1e-8, abs=0)


@pytest.mark.slow
def test_two_time_scales():
    def rule(theta, u, x):
        return {"theta": x[0] - u, "u": theta - u + x[1]}

    gains = {"theta": mf.PowerLaw(1, offset=10), "u": mf.PowerLaw(1, exponent=0.6, offset=10)}
    data = mf.Independent(x=mf.Normal(std=[1, 1]))
    run = last(model_of(mf.rule(rule, state=gains), data, gains), 0, 10**6)
    found = [run[f"{part}_variance"] / gain(10**6) for part, gain in gains.items()]
    np.testing.assert_allclose(found, [2, 0.5], rtol=0.02)


@pytest.mark.slow
def test_random_start_gains_per_part_and_bins_agree_with_simulation():
    rule = mf.rule(lambda a, b, x: {"a": x - np.exp(a), "b": a * a - b}, state=("a", "b"))
    gains = {"a": mf.PowerLaw(0.1, exponent=0.3), "b": mf.Constant(0.2)}
    data = mf.Independent(x=scipy.stats.gamma(4, scale=0.25))
    model = model_of(rule, data, gains, {"a": mf.Normal(mean=0.5, std=0.15), "b": 1})
    request = {"steps": [3, 30], "bins": {"a": np.linspace(-0.3, 0.8, 12)}}
    theory = model.evolve(mf.PerturbativeOU(order=3), **request)
    run = model.evolve(simulation(200_000), **request)
    assert_mean(run, "a", theory.a_mean.values)
    assert_mean(run, "b", theory.b_mean.values)
    np.testing.assert_allclose(
        theory.probability, run.probability, atol=4 * np.sqrt(0.25 / 200_000)
    )


@pytest.mark.slow
def test_a_fast_part_and_a_minibatch():
    assert last(heavy_ball(), 2, 2000).w_variance == pytest.approx(19 / 37)
    model = scalar_lms(0.05)
    run = last(model.replace(rule=model.rule.minibatch(4)), 2, 500)
    assert run.v_variance == pytest.approx(0.05**2 / (1 - 0.8**2 - 2 * 0.2**2 / 4))


@pytest.mark.parametrize("order", [2, 4])
def test_a_split_between_wells_is_noticed(order):
    with pytest.warns(mf.AccuracyWarning):
        last(model_of(lambda w, x: w - w**3 + x, gain=0.01), order, 600)


def test_markov_diffusion_and_bias():
    """The fractions solve Poisson's equation for the chain."""
    first = three_states(1e-3).stationary(mf.PerturbativeOU())
    second = three_states(1e-3).stationary(mf.PerturbativeOU(order=1))
    assert first.w_mean == pytest.approx(0, abs=1e-15)
    found = [first.w_variance, second.w_variance, second.w_mean]
    np.testing.assert_allclose(found, 1e-3 * np.array([7 / 18, 7 / 18, -7 / 12]), rtol=1e-8)
    with pytest.raises(mf.UnsupportedError, match="orders 0 and 1"):
        three_states(1e-3).stationary(mf.PerturbativeOU(order=2))
    # The stationary law, by Chebyshev collocation for each state of the chain.
    run = last(three_states(0.05), 1, 400)
    np.testing.assert_allclose(
        [run.w_mean, run.w_variance], [-0.02734897375, 0.019297216586], rtol=0.003
    )


@pytest.mark.slow
def test_td_learning():
    """The rule is affine, so the references follow from two moments for each state of the chain."""
    run = last(temporal_difference(mf.PowerLaw(1 / 1.275, offset=20)), 0, 200_000)
    assert 200_000 * run.w_variance == pytest.approx(3.4919, rel=1e-3)
    first_order = mf.PerturbativeOU(order=1)
    law = temporal_difference(0.01).stationary(first_order)
    assert law.w_mean - 20 / 51 == pytest.approx(0.0190, rel=0.05)
    with warns("remember"):
        temporal_difference(0.1).stationary(first_order)
    assert last(temporal_difference(0.1), 1, 2000).w_mean - 20 / 51 == pytest.approx(
        0.1488, abs=5e-5
    )


def test_the_first_steps_on_a_chain_from_a_given_state():
    model = temporal_difference(0.1, 1, start=1)
    ends = []
    weights = []
    for states in itertools.product([0, 1], repeat=4):
        w = 1.0
        moves = list(itertools.pairwise([1, *states]))
        for move in moves:
            w += 0.1 * model.rule.function(w, *move)
        ends.append(w)
        weights.append(np.prod([0.9 if a == b else 0.1 for a, b in moves]))
    run = last(model, 0, 4)
    expected = np.average(ends, weights=weights), np.cov(ends, aweights=weights, ddof=0)
    np.testing.assert_allclose([run.w_mean, run.w_variance], expected)


@pytest.mark.slow
def test_a_chain_beside_independent_noise_with_transient_states():
    chain = mf.MarkovChain([[0, 1, 0], [0, 0.8, 0.2], [0, 0.2, 0.8]], initial=0)
    data = mf.Independent(chain, z=mf.Normal()).derive(x=lambda current, z: 2 * current + z)
    law = relaxation(data, 0.001).stationary(mf.PerturbativeOU(order=1))
    np.testing.assert_allclose([law.w_mean, law.w_variance], [3, 0.001 * (1 + 1.6 / 0.4) / 2])


def test_limits_and_recorded_data():
    with pytest.raises(mf.UnsupportedError, match="past the limit"):
        last(model_of(lambda w, x: x - np.tanh(w), coin([-1, 1]), initial=np.zeros(30)), 4, 1)
    with pytest.raises(mf.UnsupportedError, match="recorded order"):
        last(relaxation(mf.Trajectory({"x": [1, 2]})), 1, 1)


def switching(slopes, gain, stay=0.98, start=None):
    chain = mf.MarkovChain([[stay, 1 - stay], [1 - stay, stay]], initial=start)
    data = chain.derive(a=lambda current: slopes[current], x=lambda current: 1 - 2 * current)
    return model_of(lambda w, a, x: x - a * w, data, gain)


@pytest.mark.parametrize(("gain", "message"), [(0.002, "mean square"), (0.0006, "may be off")])
def test_a_slope_that_persists_inflates_the_variance(gain, message):
    with warns(message):
        switching([6, -4], gain).stationary(mf.PerturbativeOU(order=1))


@pytest.mark.parametrize("order", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_laws_that_are_far_from_one_gaussian(order):
    bins = {"w": [-0.5, 0.5]}
    two_points = relaxation(gain=0.01, initial=mf.Discrete([-1, 1]))
    with warns("far from Gaussian"):
        last(two_points, order, 10, bins=bins)
    assert last(two_points, order, 1000, bins=bins).probability == pytest.approx(1)
    with warns("remember"):
        last(switching([1, 1], 0.05, 0.999, 0), order, 2000, bins=bins)
    wells = model_of(
        lambda w, x: 0.1 * x + w - w**3, gain=0.01, initial=mf.Normal(mean=0.5, std=0.2)
    )
    with warns("may be off"):
        run = wells.evolve(mf.PerturbativeOU(order=order), steps=[1000])
    tipped = scipy.stats.norm.sf(2.5)  # those that start beyond the ridge
    assert run.w_variance_uncertainty > 4 * tipped


@pytest.mark.slow
def test_an_observable_that_the_data_make_infinite():
    model = relaxation(mf.Independent(x=scipy.stats.t(3)))
    with warns("heavy a tail"):
        last(model, 0, 100, observe={"q": lambda w: w**4})
