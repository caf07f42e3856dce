"""Where moments begin to grow, against the eigenvalues of their map written out."""

import functools
import itertools

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import NOISE, coin, model_of, warns

EXACT = mf.ExactMoments()
SLOW = pytest.mark.slow


def limit_of(slopes, transition, degree=2):
    """The slope of a step is that of the state which the chain leaves."""

    def growth(gain):
        steps = np.eye(slopes.shape[1]) + gain * slopes
        powers = [functools.reduce(np.kron, [x] * degree) for x in steps]
        whole = np.kron(transition.T, np.eye(len(powers[0]))) @ scipy.linalg.block_diag(*powers)
        return abs(np.linalg.eigvals(whole)).max() - 1 - 1e-10

    gains = np.geomspace(1e-2, 10, 40)
    first = next(k for k, x in enumerate(gains) if growth(x) > 0)
    return scipy.optimize.brentq(growth, gains[first - 1], gains[first])


def least_squares(rows):
    return -np.einsum("ki,kj->kij", rows, rows)


def model_for(slopes, data):
    rule = mf.rule(lambda w, current, *, slopes: slopes[current] @ w).bind(slopes=slopes)
    return model_of(rule, data, 0.01, np.arange(slopes.shape[1]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=SLOW) for k in range(1, 6))])
@pytest.mark.parametrize("kind", [pytest.param("more weights than rows", marks=SLOW), "consensus"])
def test_a_direction_that_nothing_moves(kind, seed):
    rng = np.random.default_rng(seed)
    slopes = least_squares(rng.normal(size=(3, 5)))
    if kind == "consensus":
        slopes = rng.random((3, 4, 4))
        slopes -= slopes.sum(axis=2)[..., None] * np.eye(4)
    model = model_for(slopes, mf.Independent(current=mf.Discrete(range(3))))
    expected = limit_of(slopes, np.full((3, 3), 1 / 3))
    # Two eigenvalues meet at 1, which costs the reference half of its digits too.
    assert mf.analysis.stability_limit(model) == pytest.approx(expected, rel=1e-6)
    assert np.isfinite(model.replace(schedule=expected / 2).stationary(EXACT).w_variance).all()


@pytest.mark.parametrize("stay", [0, 0.1])
@pytest.mark.parametrize(
    "rows",
    [
        [[0, 1], [2, 1], [1, 0]],
        pytest.param([[1, 0], [0, -1], [1, -1]], marks=SLOW),
        pytest.param([[-1, -1], [1, 2], [-2, -2]], marks=SLOW),
        pytest.param([[2, 0], [-2, 2], [2, -2]], marks=SLOW),
    ],
)
def test_a_chain_that_cycles(rows, stay):
    transition = (1 - stay) * np.roll(np.eye(3), 1, 1) + stay * np.eye(3)
    slopes = least_squares(np.array(rows, float))
    model, expected = model_for(slopes, mf.MarkovChain(transition)), limit_of(slopes, transition)
    assert mf.analysis.stability_limit(model) == pytest.approx(expected, rel=1e-7)
    with warns("without bound"):
        assert np.isinf(model.replace(schedule=1.05 * expected).stationary(EXACT).w_variance).all()


@SLOW
def test_a_large_table_with_more_weights_than_rows():
    """A rotation into the span of the rows leaves a model with no such direction."""
    rows = np.random.default_rng(0).normal(size=(20, 50))
    wide, square = (
        model_of(mf.rules.lms, mf.Empirical({"x": x, "y": np.ones(20)}), 0.01, 0 * x[0])
        for x in (rows, np.linalg.qr(rows.T).R.T)
    )
    limits = [mf.analysis.stability_limit(x).item() for x in (wide, square)]
    assert limits[0] == pytest.approx(limits[1], rel=1e-7)
    assert wide.stationary(EXACT).w_variance.max() < 1e-10


@SLOW
def test_polynomial_regression_is_not_too_ill_conditioned():
    rows = np.vander(np.linspace(0, 0.3, 12), 6)
    model = model_of(mf.rules.lms, mf.Empirical({"x": rows, "y": np.ones(12)}), 0.01, 0 * rows[0])
    expected = limit_of(least_squares(rows), np.full((12, 12), 1 / 12))
    assert mf.analysis.stability_limit(model) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("data", [NOISE, mf.Independent(u=mf.Normal()).filtered("u", name="x")])
def test_a_slow_random_walk_has_no_stationary_law(data):
    with warns("without bound"):
        law = model_of(lambda w, x: x, data, 1e-3, mf.Normal(std=100)).stationary(EXACT)
    assert law.w_variance == np.inf
    with pytest.raises(mf.ConvergenceError, match="drifts"):
        model_of(lambda w, x: 1e-3 + 0 * x, data, 1e-3, 1e5).stationary(EXACT)


def test_fourth_moments_on_a_chain_and_with_a_minibatch():
    slopes = least_squares(np.array([[1.0, 2], [1, -0.5]]))
    transition = np.array([[0.7, 0.3], [0.6, 0.4]])
    on_chain = model_for(slopes, mf.MarkovChain(transition))
    expected = limit_of(slopes, transition, 4)
    assert mf.analysis.stability_limit(on_chain, moment=4) == pytest.approx(expected, rel=1e-7)
    single = model_for(slopes, mf.Independent(current=mf.Discrete(range(2))))
    pairs = np.mean(list(itertools.product(slopes, repeat=2)), axis=1)
    limit = mf.analysis.stability_limit(single.replace(rule=single.rule.minibatch(2)), moment=4)
    assert limit == pytest.approx(limit_of(pairs, np.full((4, 4), 1 / 4), 4), rel=1e-7)


def test_a_fourth_moment_reads_only_the_slope_of_a_rule_with_linear_algebra():
    def rule(w, x):
        return np.linalg.solve(np.eye(1), x - np.sin(w) - x * w**2 / 2)

    with warns("linearisation"):  # whose slope is -1
        limit = mf.analysis.stability_limit(model_of(rule, coin([-1, 1]), 0.1, [0]), moment=4)
    assert limit == pytest.approx(2)


def test_added_noise_needs_no_fourth_moment():
    data = mf.Independent(x=mf.Discrete([-1, 1]), e=scipy.stats.t(3))
    model = model_of(lambda w, x, e: x * (e - x * w), data)
    assert mf.analysis.stability_limit(model, moment=4) == pytest.approx(2)


def test_added_coloured_noise_does_not_move_the_limit_of_the_fourth_moment():
    data = mf.Independent(x=mf.Normal(), u=mf.Normal()).filtered("u", a=[1, -0.5], name="e")
    model = model_of(lambda w, x, e: e - x**2 * w, data)
    # With the moments 1, 3, 15 and 105 of x**2, this is the root of E (1 - a x**2)**4 = 1.
    expected = scipy.optimize.brentq(lambda a: -4 + 18 * a - 60 * a**2 + 105 * a**3, 0.1, 1)
    assert mf.analysis.stability_limit(model, moment=4) == pytest.approx(expected, rel=1e-7)
