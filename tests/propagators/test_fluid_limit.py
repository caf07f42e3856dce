import math

import numpy as np
import pytest
import scipy.integrate
import scipy.special

import masterflow as mf
from support import (
    NO_DATA,
    approximate,
    baird,
    coin,
    coloured_noise,
    model_of,
    relaxation,
    warns,
)

pytestmark = approximate

ODE = mf.FluidLimit(cross_check=False)
SLOW = pytest.mark.slow


def test_logistic_growth_on_the_summed_gain():
    run = model_of(
        lambda w, x: x**2 * w * (1 - w), gain=mf.PowerLaw(2, offset=10), initial=0.01
    ).evolve(ODE, steps=300)
    time = np.cumsum([0, *(2 / (np.arange(300) + 10))])
    np.testing.assert_allclose(run.w_mean, 1 / (1 + 99 * np.exp(-time)), rtol=1e-6)
    assert not run.w_variance.any()


@pytest.mark.slow
def test_bairds_counterexample_grows_at_its_eigenvalue():
    w = baird().evolve(ODE, steps=[10_000, 10_100]).w_mean[:, -1]
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2
    growth = np.linalg.eigvals(features.T @ (0.99 * features[6] - features) / 7).real.max()
    assert np.log(w[1] / w[0].item()) == pytest.approx(growth, rel=1e-5)


def test_a_stiff_flow():
    matrix = np.array([[-1, 1], [1e8 / 2, -1e8]])
    run = model_of(lambda w: matrix @ w, NO_DATA, 0.01, [1, 1]).evolve(ODE, steps=[500])
    np.testing.assert_allclose(run.w_mean[0], np.exp(-2.5) * np.array([1, 0.5]), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "exact", "end"),
    [
        pytest.param(lambda w: w**2, lambda t: 1 / (1 - t), 1.0, marks=SLOW),
        pytest.param(lambda w: np.exp(w - 1), lambda t: 1 - np.log(1 - t), 1.0, marks=SLOW),
        (lambda w: -1 / w / 2, lambda t: np.sqrt(1 - t), 1.0),
        (lambda w: -1 + 0 * np.log(w), lambda t: 1 - t, 1.0),
        pytest.param(lambda w: 300 * w, lambda t: np.exp(300 * t), 1.15, marks=SLOW),
    ],
)
def test_a_blow_up_is_reported(function, exact, end):
    with warns("blows up"):
        run = model_of(function, NO_DATA, 0.3, 1).evolve(ODE, steps=9)
    np.testing.assert_allclose(run.w_mean[:4], exact(run.ode_time[:4]), rtol=1e-5)
    np.testing.assert_array_equal([run.diverged, run.w_mean.isnull()], [run.ode_time > end] * 2)


@pytest.mark.parametrize(
    "second",
    [
        mf.Constant(0.03),
        mf.PowerLaw(0.5, exponent=0.6),
        pytest.param(mf.Staircase(0.2, every=7), marks=SLOW),
    ],
)
def test_each_part_has_its_own_clock(second):
    rule = mf.rule(lambda a, b: {"a": -a, "b": -b}, state=("a", "b"))
    run = model_of(rule, NO_DATA, {"a": mf.Constant(0.01), "b": second}, 1).evolve(ODE, steps=100)
    np.testing.assert_allclose(run.a_mean, np.exp(-0.01 * run.step), rtol=1e-5)
    np.testing.assert_allclose(
        run.b_mean, np.exp(-np.cumsum([0, *map(second, range(100))])), rtol=1e-5
    )


def test_markov_data_are_averaged_over_their_stationary_law():
    chain = mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]])
    phi = [1, 2]
    reward = [1, 0]

    def td(w, current, following):  # lists: not traced
        return (reward[current] + (0.5 * phi[following] - phi[current]) * w) * phi[current]

    assert model_of(td, chain).stationary(ODE).w_mean == pytest.approx(0.5 / 1.275, rel=1e-9)
    split = mf.MarkovChain(np.eye(2), initial=[0.5, 0.5])
    with pytest.raises(mf.UnsupportedError, match="closed class"):
        model_of(td, split).evolve(ODE, steps=1)


def test_walls_hold_and_release_the_flow():
    model = model_of(
        lambda w: np.array([w[1] - 1, 1.0]), NO_DATA, 0.1, [0.25, 0], projection=mf.Box(low=0)
    )
    np.testing.assert_allclose(model.evolve(ODE, steps=[8, 30]).w_mean[:, 0], [0, 2], atol=1e-6)
    assert relaxation(initial=2, projection=mf.Box(low=1)).stationary(ODE).w_mean == 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=SLOW) for x in range(1, 10))])
def test_the_flow_comes_to_rest_on_walls(seed):
    rng = np.random.default_rng(seed)
    target = rng.uniform(-3, 3, 4)
    start = rng.uniform(-1, 1, 4)
    rate = 10 ** rng.uniform(-1, 3, 4)
    walls = mf.Box(low=-1, high=1)
    model = model_of(lambda w: rate * (target - w), NO_DATA, 1 / 16, start, projection=walls)
    free = target + (start - target) * np.exp(-np.outer([1, 24, 10**6], rate) / 16)
    run = model.evolve(ODE, steps=[1, 24, 10**6])
    np.testing.assert_allclose(run.w_mean, free.clip(-1, 1), atol=1e-6)
    np.testing.assert_allclose(model.stationary(ODE).w_mean, target.clip(-1, 1), atol=1e-9)


@pytest.mark.parametrize(
    ("function", "initial", "rest"),
    [
        (lambda w, x: w - w**3 + x, -0.01, -1),
        (lambda w, x: w - w**3 + x, 1e6, 1),
        (lambda w, x: 1e-12 * (3 - w), 0, 3),
        (lambda w, x: x - (w - 2) ** 3, 5, 2),
        pytest.param(lambda w, x: np.clip(x + 2 - w, -1, 1), 9, 2, marks=SLOW),
        (lambda w, x: scipy.special.erf(x + 2 - w), 0, 2),
        (lambda w, x: (1 - w.sum()) * np.ones(2), [1, -2], [2, -1]),
        (lambda w, x: (1 - w) * [1, 1e-9], [0, 0], [1, 1]),
    ],
)
def test_stationary_is_the_fixed_point_that_is_reached(function, initial, rest):
    law = model_of(function, initial=initial).stationary(ODE)
    np.testing.assert_allclose(law.w_mean, rest, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "initial", "fate"),
    [
        pytest.param(lambda w: w, 1, "blows up", marks=SLOW),
        (lambda w: 1 - scipy.special.expit(w), 0, "drifts away"),
        pytest.param(
            lambda w: np.array([w[1], -w[0]]) + w * (1 - w @ w), [0.1, 0], "limit cycle", marks=SLOW
        ),
    ],
)
def test_no_fixed_point(function, initial, fate):
    with pytest.raises(mf.ConvergenceError, match=f"no fixed point.*{fate}"):
        model_of(function, initial=initial).stationary(ODE)


def test_a_rare_event_in_the_data_is_found():
    law = model_of(lambda w, x: 1e6 * (x > 4.5) - w).stationary(ODE)
    assert law.w_mean == pytest.approx(1e6 * math.erfc(4.5 / 2**0.5) / 2, rel=1e-9)


def test_refusals():
    with pytest.raises(mf.UnsupportedError, match=r"fast part.*MonteCarlo"):
        coloured_noise().evolve(ODE, steps=1)
    with pytest.raises(mf.ConvergenceError, match="not finite"):
        model_of(lambda w, x: x / x, coin([0, 1])).evolve(ODE, steps=1)


@pytest.mark.slow
def test_a_narrow_bump_is_not_stepped_over():
    def kernel(x):
        return np.maximum(1 - ((x - 0.3) / 0.2) ** 2, 0)

    def average(f):
        return scipy.integrate.quad(lambda x: f(x) * kernel(x) * np.exp(-x * x / 2), 0.1, 0.5)[0]

    law = model_of(lambda w, x: kernel(x) * (1 + x - w)).stationary(ODE)
    assert law.w_mean == pytest.approx(1 + average(lambda x: x) / average(lambda x: 1), rel=1e-4)
    edge = model_of(lambda w, x: np.maximum(x - 0.99, 0) / 0.01 - w, mf.Independent(x=mf.Uniform()))
    assert edge.stationary(ODE).w_mean == pytest.approx(0.005, rel=1e-3)


@pytest.mark.parametrize(
    "start", [pytest.param(1e-4, marks=SLOW), pytest.param(-1e-9, marks=SLOW), 1e-14]
)
def test_the_flow_leaves_an_unstable_point_however_near_it_starts(start):
    model = model_of(lambda w: np.array([1000 - w[0], w[1] - w[1] ** 3]), initial=[1000, start])
    np.testing.assert_allclose(model.stationary(ODE).w_mean, [1000, np.sign(start)])
    exact = start / np.sqrt(start**2 + np.exp(-2 * 20))
    assert model.evolve(ODE, steps=[200]).w_mean[0, 1] == pytest.approx(exact, rel=1e-4)


def test_a_saddle_is_reached_along_its_stable_direction():
    model = model_of(lambda w: np.array([-w[0], w[1] - w[1] ** 3]), initial=[1, 0])
    np.testing.assert_allclose(model.stationary(ODE).w_mean, 0, atol=1e-12)


def test_a_python_branch_on_the_state_is_refused():
    with pytest.raises(mf.UnsupportedError, match="Python `if`"):
        model_of(lambda w, x: 1.0 if x > w else -1.0).evolve(ODE, steps=100)
