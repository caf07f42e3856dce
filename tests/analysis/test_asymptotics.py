import numpy as np
import pytest

import masterflow as mf
from masterflow.analysis._asymptotics import asymptotics
from masterflow.analysis._rates import convergence_rate
from support import (
    coloured_noise,
    double_well,
    model_of,
    oja,
    quartic,
    relaxation,
    scalar_lms,
    simulation,
    temporal_difference,
    three_states,
)

PAIR = mf.Independent(x=mf.Normal(std=[1, 1]))


def q_learning(rate):
    return model_of(lambda w, x: x + 0.9 * w - w, gain=mf.PowerLaw(rate, offset=rate))


def test_q_learning():
    slow, critical, fast = (asymptotics(q_learning(rate)) for rate in (1, 5, 10))
    np.testing.assert_allclose(
        [slow.critical_rate, slow.decay, critical.decay, fast.decay], [5, 0.2, 1, 1]
    )
    np.testing.assert_allclose(
        [x.covariance.item() for x in (slow, critical, fast)], [np.inf, np.inf, 100]
    )
    assert slow.averaged_covariance == pytest.approx(100)


@pytest.mark.slow
def test_q_learning_after_a_million_steps():
    run = q_learning(1).evolve(mf.PerturbativeOU(), steps=[10**6])
    gains = 1 / np.arange(10**6, 0, -1)  # from the last step back
    shrunk = np.cumprod(np.append(1, 1 - gains[:-1] / 10))  # by all later steps
    assert run.w_variance == pytest.approx(np.sum((gains * shrunk) ** 2), rel=1e-5)


def test_markov_noise_and_biases():
    # J is -1.275, so the covariance is D / J^2. The chain's correlation falls as 0.8^lag.
    features = np.array([[1], [2]])
    q = ([[1], [0]] + (features.T / 2 - features) * 20 / 51) * features  # as (current, following)
    weighted = q * [[0.45, 0.05], [0.05, 0.45]]
    instant = np.sum(weighted * q)
    lagged = weighted.sum(axis=0) @ (2 * weighted.sum(axis=1)) / (1 - 0.8)
    late = asymptotics(temporal_difference(mf.PowerLaw(1 / 1.275, offset=20)))
    assert late.location == pytest.approx(20 / 51)
    assert late.covariance == pytest.approx((instant + 2 * lagged) / 1.275**2)
    pairs = {"current": [0, 0, 1, 1], "following": [0, 1, 0, 1]}
    shuffled = temporal_difference(mf.PowerLaw(1 / 1.275)).replace(
        data=mf.Empirical(pairs, weights=[9, 1, 1, 9])
    )
    assert asymptotics(shuffled).covariance.item() == pytest.approx(instant / 1.275**2)
    small = temporal_difference(1e-4).stationary(mf.MasterEquation()).w_mean.item()
    assert late.bias == pytest.approx((small - 20 / 51) / 1e-4, rel=1e-3)
    late = asymptotics(three_states(0.01))
    np.testing.assert_allclose(
        [late.bias[0], late.covariance[0, 0], late.decay], [-7 / 12, 0.07 / 18, 0]
    )
    assert asymptotics(model_of(lambda w, x: x - w - (1 - np.cos(w)) / 2)).bias == pytest.approx(
        -1 / 8
    )


def test_two_time_scales():
    gains = {"theta": mf.PowerLaw(1, offset=10), "u": mf.PowerLaw(1, exponent=0.6, offset=10)}
    rule = mf.rule(lambda theta, u, x: {"theta": x[0] - u, "u": theta - u + x[1]}, state=gains)
    late = asymptotics(model_of(rule, PAIR, gains))
    np.testing.assert_allclose(late.covariance, [[2, 0], [0, 0.5]])
    np.testing.assert_allclose([*late.component_decay, late.critical_rate], [1, 0.6, 0.5])
    late = asymptotics(model_of(rule, PAIR, gains | {"theta": mf.PowerLaw(0.1)}))
    np.testing.assert_allclose(late.component_decay, 0.2)


def test_the_best_matrix_gain_does_as_well_as_averaging():
    jacobian = np.array([[-1, 4], [0, -2]])
    model = model_of(lambda w, x: jacobian @ w + x, PAIR, mf.PowerLaw(1), [0, 0])
    newton = asymptotics(model.replace(rule=model.rule.preconditioned(-np.linalg.inv(jacobian))))
    for covariance in (newton.covariance, asymptotics(model.averaged()).averaged_covariance):
        np.testing.assert_allclose(covariance, [[5, 1], [1, 0.25]])


def test_ojas_rotations_are_projected_out():
    def rule(m, x):
        return np.outer(x - m @ (x @ m), x @ m)

    data = mf.Independent(x=mf.Normal(std=np.sqrt([4, 3, 1])))
    late = asymptotics(model_of(rule, data, mf.PowerLaw(1), np.eye(3, 2) + 0.1))
    assert (late.symmetries, late.critical_rate) == (1, pytest.approx(0.25))
    assert np.trace(late.covariance) == pytest.approx(4 / 5 + 3 / 3)


@pytest.mark.slow
def test_the_critical_rate_of_the_ready_rule_of_oja():
    assert asymptotics(
        oja(np.diag([4.0, 3, 2, 1]), np.eye(4, 2) + 0.1)
    ).critical_rate == pytest.approx(1.5)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "exponent"), [(2, 1), (0.25, 1), (0.5, 0.6), (0.5, 1)])
def test_the_predicted_decay_is_the_simulated_one(rate, exponent):
    model = scalar_lms(mf.PowerLaw(rate, exponent=exponent, offset=10), 1, input_std=1)
    members = 4000
    steps = np.geomspace(1, 30_000, 40).round()
    error = model.evolve(simulation(members), steps=steps, observe={"q": lambda v: v**2}).q_mean
    if rate == 0.5 and exponent == 1:  # the start's share, and the noise's logarithm
        error = error / (10 + np.log(error.step / 10) / 4)
    stderr = 2 * np.sqrt(2 / members) / np.log(100)  # from the window's two ends alone
    fit = convergence_rate(error, window=(300, 30_000))
    assert fit.decay == pytest.approx(asymptotics(model).decay.item(), abs=3 * stderr)


def test_a_badly_scaled_regression_has_no_symmetry():
    x = np.column_stack([np.ones(21), np.arange(1990, 2011)])
    model = model_of(
        mf.rules.lms, mf.Empirical({"x": x, "y": np.cos(x[:, 1])}), mf.PowerLaw(2), [0, 0]
    )
    assert asymptotics(model).critical_rate == pytest.approx(
        21 / 2 / np.linalg.svd(x)[1][1] ** 2, rel=1e-3
    )


def test_a_slow_mode_spares_the_components_that_it_does_not_enter():
    late = asymptotics(
        model_of(lambda w, x: x - np.array([2, 0.1]) * w, PAIR, mf.PowerLaw(1), [0, 0])
    )
    np.testing.assert_allclose(
        [late.component_decay, np.diag(late.covariance)], [[1, 0.2], [1 / 3, np.inf]]
    )


def test_time_scales_that_the_leading_order_does_or_does_not_describe():
    def model(rule, exponent):
        gains = {"w": mf.PowerLaw(2), "v": mf.PowerLaw(1, exponent=exponent)}
        return model_of(mf.rule(rule, state=gains), PAIR, gains)

    assert (
        asymptotics(
            model(lambda w, v, x: {"w": x[0] + w - 2 * v, "v": w - v + x[1]}, 0.6)
        ).component_decay[0]
        == 1
    )
    for doubtful in (
        model(lambda w, v, x: {"w": x[0] + v * v - w, "v": x[1] - v}, 0.3),
        model(lambda w, v, x: {"w": x[0] - v - w, "v": x[0] - v}, 0.6),
    ):
        with pytest.warns(mf.AccuracyWarning, match="may be slower"):
            asymptotics(doubtful)
    for gain, message in [(3, "unstable"), (1, "2 times")]:
        with pytest.warns(mf.AccuracyWarning, match=message):
            asymptotics(relaxation(gain=gain))


def test_refusals_and_other_schedules():
    for model, cause in [
        (quartic(), "flat"),
        (coloured_noise(), "fast part"),
        (double_well(0.1).replace(initial=0), "source"),
    ]:
        with pytest.raises(mf.UnsupportedError, match=cause):
            asymptotics(model)
    assert asymptotics(double_well(0.1), about=0.9).location == pytest.approx(1)
    with pytest.warns(mf.AccuracyWarning, match="NaN"):
        late = asymptotics(relaxation(gain=mf.Staircase(0.1, every=9)))
    assert np.isnan(late.decay) & np.isnan(late.covariance) & (late.critical_rate == 0.5)
