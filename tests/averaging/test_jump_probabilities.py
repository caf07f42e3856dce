import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from scipy.special import ndtr

import masterflow as mf
from support import (
    CORRELATED,
    NOISE,
    approximate,
    assert_mean,
    coin,
    lms_2d,
    model_of,
    relaxation,
    scalar_lms,
    signed,
    simulation,
    sticky_signs,
)


def chances(model, point):
    law = mf.analysis.jump_probabilities(model, points=point)
    return dict(zip(map(tuple, law.jumps.values.tolist()), law.probability.values[0], strict=True))


def test_the_arcsine_law():
    assert chances(signed(scalar_lms(0.05)), 0.3)[1,] == pytest.approx(
        0.5 - math.atan(0.6) / math.pi, rel=1e-14
    )
    model = lms_2d().replace(rule=lms_2d().rule.signed().random_coordinate())
    w = np.array([0.3, -0.7])
    found = chances(model, w)
    # A coordinate is chosen half the time, and moves up if its x agrees in sign with e - x w.
    correlation = -(w @ CORRELATED) / np.sqrt(np.diag(CORRELATED) * (1 + w @ CORRELATED @ w))
    expected = (0.5 + np.arcsin(correlation) / np.pi) / 2
    np.testing.assert_allclose([found[1, 0], found[0, 1]], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("law", "point"),
    [
        (scipy.stats.norm(), 30),
        (scipy.stats.t(3), 1e9),
        (scipy.stats.laplace(), 500),
        (scipy.stats.gamma(0.5), 99),
    ],
)
def test_tiny_tails_keep_their_digits(law, point):
    model = signed(relaxation(mf.Independent(x=law)))
    assert chances(model, point)[1,] == pytest.approx(law.sf(point), rel=1e-11, abs=0)


def test_a_sum_of_normals_is_one_normal():
    model = model_of(lambda w, x: x.sum() > w, mf.Independent(x=mf.Normal(std=np.ones(9))))
    assert chances(model, 60)[1,] == pytest.approx(ndtr(-20), rel=1e-11, abs=0)


@pytest.mark.parametrize(
    ("rule", "jump", "exact"),
    [
        (lambda w, x: (x - w) ** 2 < 1e-4, 1, ndtr(0.34) - ndtr(0.32)),
        (lambda w, x: np.sign(x - w) * (abs(x - w) > 0.5), 0, ndtr(0.83) - ndtr(-0.17)),
        (lambda w, x: np.floor(x - w), 2, ndtr(3.33) - ndtr(2.33)),
        (lambda w, x: np.round(2 * (x - w)), -1, ndtr(0.08) - ndtr(-0.42)),
        (lambda w, x: np.sign(np.exp(x) - w), -1, ndtr(math.log(0.33))),
        (lambda w, x: np.sign(np.maximum(x - w, 0)), 0, ndtr(0.33)),
        (mf.rule(lambda w, x: math.erf(x) - w).signed(), -1, ndtr(scipy.special.erfinv(0.33))),
    ],
)
def test_switches_of_every_shape(rule, jump, exact):
    assert chances(model_of(rule), 0.33)[jump,] == pytest.approx(exact, rel=1e-10)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (scipy.stats.norm(1), scipy.stats.norm(0.5)),
        (scipy.stats.uniform(-1, 3), scipy.stats.laplace()),
    ],
)
def test_quadrature_splits_at_the_jumps(x, y):
    low, high = x.ppf([1e-16, 1 - 1e-16])
    exact = scipy.integrate.quad(lambda t: x.pdf(t) * y.cdf(0.7 * t), low, 0, epsabs=1e-13)[0]
    exact += scipy.integrate.quad(lambda t: x.pdf(t) * y.sf(0.7 * t), 0, high, epsabs=1e-13)[0]
    model = model_of(mf.rules.lms.signed(), mf.Independent(x=x, y=y))
    assert chances(model, 0.7)[1,] == pytest.approx(exact, rel=1e-9)


@pytest.mark.slow
def test_all_coordinates_agree_with_one_simulated_step():
    data = mf.Independent(x=mf.Normal(mean=[0.5, 0, 0], std=[1, 2, 1]), y=mf.Normal(std=2))
    model = model_of(mf.rules.lms.signed(), data, 1, [0.3, -0.2, 0.1])
    found = chances(model, model.initial)
    run = model.evolve(simulation(400_000), steps=[1], observe={"up": lambda w: np.all(w > 0.5)})
    assert_mean(run, "up", found[1, 1, 1])


def test_sobol_points_report_their_error():
    """Six uniform numbers sum to less than 2 with probability (2^6 - 6) / 6! (Irwin and Hall)."""
    model = model_of(lambda w, x: x.sum() > w, mf.Independent(x=mf.Uniform(high=np.ones(6))))
    with pytest.warns(mf.AccuracyWarning, match="quadrature"):
        law = mf.analysis.jump_probabilities(model, points=2)
    assert law.probability[0, 0] == pytest.approx(58 / 720, rel=3 * law.quadrature_error)


def test_finite_data_are_enumerated_even_through_an_if():
    model = model_of(lambda w, x: 2 if x > w else 0, coin([0, 1, 2], [0.2, 0.3, 0.5]))
    assert chances(model, 1) == pytest.approx({(0,): 0.5, (2,): 0.5})
    with pytest.raises(mf.UnsupportedError, match="cannot be traced"):
        chances(model.replace(data=NOISE), 1)
    with pytest.raises(mf.UnsupportedError, match="continuum"):
        chances(relaxation(), 1)


@pytest.mark.slow
def test_the_mean_flow_of_sign_lms():
    run = signed(scalar_lms(0.05, 1)).evolve(mf.FluidLimit(), steps=[30])
    time = scipy.integrate.quad(lambda v: np.pi / 2 / np.arctan(2 * v), run.v_mean.item(), 1)[0]
    assert time == pytest.approx(1.5, rel=1e-7)


@pytest.mark.slow
@approximate
def test_the_series_for_sign_lms_approaches_the_lattice():
    found = [
        signed(scalar_lms(0.05)).stationary(mf.PerturbativeOU(order=k)).v_variance.item()
        for k in (0, 2, 4)
    ]
    assert found[0] == pytest.approx(np.pi * 0.05 / 8, rel=1e-9)
    # On the lattice, the law follows from detailed balance with the arcsine law.
    v = 0.05 * np.arange(-60, 61)
    up = 0.5 - np.arctan(2 * v) / np.pi
    mass = np.cumprod(np.append(1, up[:-1] / (1 - up[1:])))
    errors = np.subtract(found, np.average(v**2, weights=mass))
    assert np.all(abs(np.diff(np.log(abs(errors)))) > 1.5)


@pytest.mark.slow
@approximate
def test_signs_of_markov_data():
    """E Q is +-q in either state, whose correlation is 0.8^lag; its slope in w is -2 pdf(1)."""
    q = 2 * ndtr(1) - 1
    expected = (1 + 8 * q**2) / (4 * scipy.stats.norm.pdf(1))
    law = sticky_signs(0.002).stationary(mf.PerturbativeOU())
    assert law.w_variance / 0.002 == pytest.approx(expected, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "slope", "weights"),
    [
        (mf.rules.lms.signed(), 2 / np.pi, 8),
        (lambda w, x, y: x * np.sign(y - w @ x), np.sqrt(2 / np.pi), 5),
    ],
)
def test_sign_rules_with_many_weights(rule, slope, weights):
    data = mf.Independent(x=mf.Normal(std=np.ones(weights)), y=mf.Normal())
    law = model_of(rule, data, 0.001, np.zeros(weights)).stationary(mf.PerturbativeOU())
    np.testing.assert_allclose(law.covariance * 2000 * slope, np.eye(weights), atol=1e-6)


@pytest.mark.slow
def test_a_clipped_error():
    law = model_of(lambda w, x: np.clip(x - w, -1, 1), gain=0.01).stationary(mf.PerturbativeOU())
    noise = 1 - 2 * scipy.stats.norm.pdf(1)
    assert law.w_variance == pytest.approx(0.005 * noise / (2 * ndtr(1) - 1), rel=1e-8)
