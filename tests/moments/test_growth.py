"""Where second moments begin to grow, against the eigenvalues of their map written out."""

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import NOISE, model_of, warns

EXACT = mf.ExactMoments()


def limit_of(slopes, transition):
    """The slope of a step is that of the state which the chain leaves."""

    def growth(gain):
        steps = np.eye(slopes.shape[1]) + gain * slopes
        squares = scipy.linalg.block_diag(*(np.kron(x, x) for x in steps))
        whole = np.kron(transition.T, np.eye(steps[0].size)) @ squares
        return abs(np.linalg.eigvals(whole)).max() - 1 - 1e-10

    gains = np.geomspace(1e-2, 10, 40)
    first = next(k for k, x in enumerate(gains) if growth(x) > 0)
    return scipy.optimize.brentq(growth, gains[first - 1], gains[first])


def least_squares(rows):
    return -np.einsum("ki,kj->kij", rows, rows)


def model_for(slopes, data):
    rule = mf.rule(lambda w, current, *, slopes: slopes[current] @ w).bind(slopes=slopes)
    return model_of(rule, data, 0.01, np.arange(slopes.shape[1]))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["more weights than rows", "consensus"])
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
        [[1, 0], [0, -1], [1, -1]],
        [[-1, -1], [1, 2], [-2, -2]],
        [[2, 0], [-2, 2], [2, -2]],
    ],
)
def test_a_chain_that_cycles(rows, stay):
    transition = (1 - stay) * np.roll(np.eye(3), 1, 1) + stay * np.eye(3)
    slopes = least_squares(np.array(rows, float))
    model, expected = model_for(slopes, mf.MarkovChain(transition)), limit_of(slopes, transition)
    assert mf.analysis.stability_limit(model) == pytest.approx(expected, rel=1e-7)
    with warns("without bound"):
        assert np.isinf(model.replace(schedule=1.05 * expected).stationary(EXACT).w_variance).all()


@pytest.mark.slow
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
