"""Derivatives at kinks, and where the chain rule meets inf times 0."""

import math

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import coin, model_of, warns

COIN = coin([-1, 1])


def eigenvalues(function, initial=0.0):
    points = mf.analysis.fixed_points(model_of(function, COIN, 0.01, initial), guesses=initial)
    return points.eigenvalue_real.values[0]


@pytest.mark.parametrize(
    "square",
    [
        lambda w: abs(w) ** 2,
        pytest.param(lambda w: np.linalg.norm(np.stack([w, 0 * w])) ** 2, marks=pytest.mark.slow),
        pytest.param(
            lambda w: np.maximum(w, 0) ** 2 + np.minimum(w, 0) ** 2, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.parametrize("verb", ["stationary", pytest.param("evolve", marks=pytest.mark.slow)])
def test_a_smooth_rule_that_is_written_with_kinks(square, verb):
    def variance(square):
        model = model_of(lambda w, x: x - w - 30 * w * square(w), COIN, 0.002)
        request = {"steps": [300]} if verb == "evolve" else {}
        return getattr(model, verb)(mf.PerturbativeOU(order=2), **request).w_variance.item()

    assert variance(square) == pytest.approx(variance(lambda w: w**2), rel=1e-6)
    if verb == "stationary":  # the series in the gain a is (a / 2) (1 + a / 2 - 3 * 30 a / 2)
        assert variance(square) == pytest.approx(0.001 * (1 + 0.001 - 0.09))


@pytest.mark.parametrize(
    ("function", "initial"),
    [
        (lambda w, x: x + w - 2 * np.maximum(w, 0) - 2 * np.minimum(w, 0), 0.0),
        (lambda w, x: x - w - w * abs(w), 0.0),
        (lambda w, x: x - w - w * np.linalg.norm(w), [0.0, 0.0]),
        (lambda w, x: x - w - w * abs(w) ** 0.5, 0.0),
        (lambda w, x: x - np.maximum(w, 1) - np.minimum(w, 1) + 2, 1.0),
    ],
)
def test_the_slope_at_a_kink_that_cancels(function, initial):
    np.testing.assert_allclose(eigenvalues(function, initial), -1, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x - w - np.maximum(w, 0),
        lambda w, x: x - w + abs(w) / 2,
        lambda w, x: x - w + math.fabs(w) / 2,
        lambda w, x: x - w + np.sqrt(w * w) / 2,
    ],
)
def test_a_real_corner_is_called_one(function):
    model = model_of(function, COIN, 0.01)
    with warns("corner"):
        points = mf.analysis.fixed_points(model)
    assert points.kind.values.tolist() == ["corner"]
    assert points.eigenvalue_real.isnull().all()
    for tool in (mf.analysis.asymptotics, mf.analysis.stability_limit):
        with pytest.raises(mf.UnsupportedError, match="corner"):
            tool(model)
    with warns("corner"):
        model.evolve(mf.PerturbativeOU(), steps=[100])
    assert model.replace(initial=1).stationary(mf.FluidLimit()).w_mean == pytest.approx(0, abs=1e-9)


def test_a_corner_that_repels_on_one_side_is_unstable():
    with warns("corner"):
        points = mf.analysis.fixed_points(model_of(lambda w, x: x - w + 2 * abs(w), COIN))
    assert not points.stable.any()


def test_a_path_may_start_on_a_kink():
    model = model_of(lambda w, x: 1 + x / 10 - np.maximum(w, 0), COIN, 0.01)
    run = model.evolve(mf.PerturbativeOU(), steps=[500])
    assert run.w_variance == pytest.approx(1e-4 / 1.99 * (1 - 0.99**1000))


@pytest.mark.parametrize(
    "sigmoid",
    [
        lambda z: 1 / (1 + np.exp(z)),
        pytest.param(lambda z: (1 + np.exp(z)) ** -1, marks=pytest.mark.slow),
        pytest.param(lambda z: np.exp(-np.log1p(np.exp(z))), marks=pytest.mark.slow),
        pytest.param(lambda z: (1 - np.tanh(z / 2)) / 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "outlier",
    [2000, pytest.param(400, marks=pytest.mark.slow), pytest.param(250, marks=pytest.mark.slow)],
)
def test_a_sigmoid_that_overflows_is_flat(sigmoid, outlier):
    def law(sigmoid):
        data = mf.Empirical({"x": [1, 2, -1, outlier], "y": [1, -1, -1, 1]})
        model = model_of(lambda w, x, y: y * x * sigmoid(y * w * x) - 0.1 * (w - 3), data, 0.002, 1)
        found = model.stationary(mf.PerturbativeOU(order=2))
        return found.w_mean, found.w_variance

    np.testing.assert_allclose(law(sigmoid), law(lambda z: scipy.special.expit(-z)), rtol=1e-9)


def test_a_quotient_of_large_numbers_keeps_its_slope():
    assert eigenvalues(
        lambda w, x: x + np.exp(400 * w) / (1 + np.exp(400 * w)) - w, 1.0
    ) == pytest.approx(-1)
