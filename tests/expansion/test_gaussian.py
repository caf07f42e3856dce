"""PerturbativeOU at order 0."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats

import masterflow as mf
from support import (
    NO_DATA,
    approximate,
    assert_mean,
    baird,
    coin,
    heavy_ball,
    model_of,
    relaxation,
    scalar_lms,
    simulation,
    warns,
)

pytestmark = approximate

OU = mf.PerturbativeOU(cross_check=False)
PAIR = mf.Independent(x=mf.Normal(std=[1, 1]))


def test_the_lyapunov_equation_is_not_transposed():
    model = model_of(lambda w, x: np.array([[-1, 4], [0, -2]]) @ w + x, PAIR, 0.001, [1, 1])
    expected = np.array([[11 / 6, 1 / 3], [1 / 3, 1 / 4]])
    np.testing.assert_allclose(model.stationary(OU).covariance, 0.001 * expected, rtol=1e-10)
    late = model.evolve(OU, steps=[15_000], covariance=True).covariance[0]
    np.testing.assert_allclose(late, 0.001 * expected, rtol=0.003)


def test_evolve_is_the_recursion_along_the_discrete_path():
    mean = 1.0
    variance = 0.0
    for n in range(50):
        a = 0.1 / (n + 1) ** 0.6
        variance = (1 - a * np.exp(mean)) ** 2 * variance + a**2 / 2
        mean += a * (1 - np.exp(mean))
    model = model_of(
        lambda w, x: x - np.exp(w),
        coin([0.5, 2], [2 / 3, 1 / 3]),
        mf.PowerLaw(0.1, exponent=0.6),
        1,
    )
    run = model.evolve(OU, steps=[50])
    np.testing.assert_allclose([run.w_mean[0], run.w_variance[0]], [mean, variance], rtol=1e-12)


def test_the_noise_is_the_covariance_of_q():
    run = scalar_lms(0.05, 1.0).evolve(OU, steps=1)
    assert run.v_variance[1] == pytest.approx(0.05**2 * (4 + 2 * 16))


@pytest.mark.slow
def test_bairds_mean_is_exact():
    run = baird().evolve(OU, steps=[1000])
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2
    step = np.eye(8) + 0.01 * features.T @ (0.99 * features[6] - features) / 7
    exact = np.linalg.matrix_power(step, 1000) @ [1, 1, 1, 1, 1, 1, 10, 1]
    np.testing.assert_allclose(run.w_mean[0], exact, atol=5e-5)


def test_a_fast_part_takes_the_discrete_equation():
    assert heavy_ball().stationary(OU).w_variance == pytest.approx(19 / 37, rel=1e-10)
    with pytest.raises(mf.ConvergenceError, match="Lower the gain"):
        heavy_ball(3.9).stationary(OU)


def test_two_constant_gains():
    rule = mf.rule(lambda a, b, x: {"a": x[0] - b, "b": a - b + x[1]}, state=("a", "b"))
    law = model_of(rule, PAIR, {"a": mf.Constant(0.01), "b": mf.Constant(0.05)}).stationary(OU)
    gains = np.diag([0.01, 0.05])
    expected = scipy.linalg.solve_continuous_lyapunov(gains @ [[0, -1], [1, -1]], -(gains**2))
    np.testing.assert_allclose(law.covariance, expected, rtol=1e-10)


@pytest.mark.slow
def test_gaussian_lms_with_twenty_weights():
    covariance = 0.5 ** abs(np.subtract.outer(*[np.arange(20)] * 2))
    data = mf.Independent(
        x=mf.MultivariateNormal(mean=0, covariance=covariance), e=mf.Normal(std=3)
    )
    model = model_of(mf.rules.lms, data.derive(y=lambda x, e: x.sum() + e), 0.002, np.zeros(20))
    law = model.stationary(OU, observe={"error": lambda w: (w - 1) @ (w - 1)})
    np.testing.assert_allclose(law.covariance, 0.009 * np.eye(20), atol=1e-12)
    np.testing.assert_allclose(
        [law.error_mean, law.error_variance], [20 * 0.009, 40 * 0.009**2], rtol=1e-7
    )


@pytest.mark.parametrize("tanh", [np.tanh, pytest.param(math.tanh, marks=pytest.mark.slow)])
def test_a_smooth_rule_traced_or_not(tanh):
    def average(f):
        return scipy.integrate.quad(lambda x: f(np.tanh(x)) * scipy.stats.norm.pdf(x), -12, 12)[0]

    law = model_of(lambda w, x: tanh(x + 1 - w), gain=0.01).stationary(OU)
    expected = 0.01 * average(lambda t: t**2) / (2 * average(lambda t: 1 - t**2))
    np.testing.assert_allclose([law.w_mean, law.w_variance], [1, expected], rtol=1e-7)


def nlms(size):
    data = mf.Independent(x=mf.Normal(std=np.ones(size)), y=mf.Normal())
    return model_of(mf.rules.nlms, data, 0.5, np.zeros(size))


@pytest.mark.slow
def test_nlms_in_five_dimensions_and_in_two():
    assert nlms(5).stationary(OU).w_variance.sum() == pytest.approx(5 / 12, rel=0.01)
    law = nlms(5).stationary(simulation(), observe={"error": lambda w: w @ w})
    assert_mean(law, "error", 5 / 9)
    with warns("may be infinite"):
        nlms(2).stationary(OU)


def test_heavy_tails_are_refused_only_where_they_matter():
    student = mf.Independent(x=scipy.stats.t(2))
    assert relaxation(student, initial=1).stationary(mf.FluidLimit()).w_mean == pytest.approx(
        0, abs=1e-9
    )
    with pytest.raises(mf.UnsupportedError, match=r"variance.*infinite"):
        relaxation(student).stationary(OU)
    robust = model_of(
        lambda w, x: (x - w) / (1 + (x - w) ** 2), mf.Independent(x=scipy.stats.cauchy())
    )
    assert robust.stationary(OU).w_variance == pytest.approx(0.1 * (1 / 8) / (2 / 4), rel=1e-7)


def test_observables_and_bins_of_the_gaussian():
    model = relaxation(PAIR, 0.5, [0, 0])  # variance 1/4
    observe = {"growth": lambda w: np.exp(w[0]), "total": lambda w: w.sum()}
    law = model.stationary(OU, observe=observe, bins={"w_0": [-np.inf, 0.5, 5, 6]})
    np.testing.assert_allclose(
        [law.growth_mean, law.total_variance], [np.exp(1 / 8), 0.5], rtol=1e-8
    )
    tails = scipy.stats.norm.sf([-np.inf, 1, 10, 12])
    np.testing.assert_allclose(law.probability, -np.diff(tails), rtol=1e-6)
    joint = model.stationary(OU, observe=observe, bins={"total": [0, np.inf], "w_0": [0, np.inf]})
    assert joint.probability.item() == pytest.approx(3 / 8, abs=1e-3)


def test_random_start_and_average_agree_with_simulation():
    model = relaxation(gain=mf.PowerLaw(0.5, exponent=0.6), initial=mf.Uniform(high=4)).averaged(
        start=3
    )
    request = {"steps": [0, 2, 40], "observe": {"square": lambda w_average: w_average**2}}
    with warns("far from Gaussian.*step 0"):
        theory = model.evolve(OU, **request)
    run = model.evolve(simulation(40_000), **request)
    for name in ("w", "w_average", "square"):
        assert_mean(run, name, theory[f"{name}_mean"].values)


WELLS = model_of(lambda w, x: w - w**3 + x, gain=0.01)


def test_about_chooses_the_well():
    law = WELLS.stationary(mf.PerturbativeOU(about=-0.8))
    np.testing.assert_allclose([law.w_mean, law.w_variance], [-1, 0.01 / 4])
    with pytest.raises(mf.ModelError, match="shapes"):
        WELLS.stationary(mf.PerturbativeOU(about=[1, 1]))
    with pytest.raises(mf.ConvergenceError, match="no fixed point near"):
        model_of(lambda w: 1 + w**2).stationary(mf.PerturbativeOU(about=0.5))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (WELLS, "unstable"),
        (WELLS.replace(initial=mf.Normal()), "several fixed points"),
        (model_of(lambda w, x: x - w.sum() * np.ones(2), initial=[1, 0]), "flat direction"),
        (model_of(lambda w, x: x - w**3, PAIR, initial=[1, 1]), "flat direction"),
        (
            model_of(lambda w, x: np.sign(x - w), mf.Independent(x=mf.Discrete([-1, 1]))),
            "not smooth",
        ),
        (model_of(lambda w, x: np.sign(-x * x * w), initial=1), "not smooth"),
        (model_of(lambda w, x: 1.0 if x > w else -1.0), "Python `if`"),
        pytest.param(
            model_of(lambda w, x: math.copysign(1, x - w) - w),
            "not be smooth|not smooth",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_refusals_say_why(model, cause):
    with pytest.raises(mf.UnsupportedError, match=f"({cause}).*MonteCarlo"):
        model.stationary(OU)


def test_warnings_where_the_gaussian_is_wrong():
    with warns("may be off"):
        WELLS.evolve(OU, steps=1000)
    with warns("mean square"):
        scalar_lms(0.17).stationary(OU)
    with warns("mean square"):
        scalar_lms(0.17).evolve(OU, steps=100)
    with warns("variance of v, 0.08, may be off"):  # the truth is 2; the limit is 1/6
        assert scalar_lms(0.16).stationary(OU).v_variance == pytest.approx(0.08)
    with warns("may be off"):
        relaxation(gain=1.9).stationary(OU)
    with warns("inf or NaN by step"):
        run = model_of(lambda w: w**2, NO_DATA, 1, 1).evolve(OU, steps=20)
    assert run.diverged.values.tolist() == run.w_mean.isnull().values.tolist()


@pytest.mark.slow
def test_a_smooth_rule_with_linear_algebra_may_be_sampled():
    """Q = tanh(sum of x) - w, through a solve. The sum of the data has variance 1."""
    data = mf.Independent(x=mf.Normal(mean=np.zeros(16), std=0.25))

    @mf.rule
    def rule(w, x):
        matrix = np.eye(2) + np.outer(w, w)
        return np.linalg.solve(matrix, matrix @ (np.tanh(x.sum() + 1e-9 * w) - w))

    result = mf.Ensemble(rule, data, 0.01, initial=[0, 0]).stationary(mf.PerturbativeOU())
    exact = scipy.stats.norm.expect(lambda x: np.tanh(x) ** 2) * 0.01 / 2
    assert np.all(abs(result.w_variance - exact) <= result.w_variance_uncertainty)
    np.testing.assert_allclose(result.w_variance, exact, rtol=0.01)
