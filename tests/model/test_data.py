"""Distributions and measures give the law that was declared."""

import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import xarray as xr

import masterflow as mf
from support import assert_mean, assert_within_errors, paths, relaxation, simulation


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


def samples(data, count=20_000, shape=()):
    """With gain 1, the state after one step is the datum."""
    return paths(relaxation(data, 1, np.zeros(shape)), [1], members=count)[0]


@pytest.mark.parametrize(
    ("ours", "cdf"),
    [
        (mf.Normal(mean=3, std=2), scipy.stats.norm(3, 2).cdf),
        (mf.Uniform(low=-1, high=3), scipy.stats.uniform(-1, 4).cdf),
        *(
            slow(x, x.cdf)
            for x in (scipy.stats.norm(3, 2), scipy.stats.uniform(1, 2), scipy.stats.gamma(2))
        ),
        *(
            slow(x, x.cdf)
            for x in (scipy.stats.Normal(mu=3, sigma=2), scipy.stats.Uniform(a=1, b=4))
        ),
        *(slow(x, x.cdf) for x in (scipy.stats.truncate(scipy.stats.Normal(mu=1), 0, 2),)),
    ],
)
def test_continuous_distributions(ours, cdf):
    assert scipy.stats.kstest(samples(mf.Independent(x=ours)), cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"),
    [
        (mf.Discrete([0, 1, 5, 9], probabilities=[0.5, 0.3, 0.2, 0]), 1.3, 3.61),
        slow(scipy.stats.poisson(3, loc=1), 4, 3),
        slow(scipy.stats.Binomial(n=10, p=0.3), 3, 2.1),
        slow(scipy.stats.rv_discrete(values=([0.5, 2.0], [0.5, 0.5])), 1.25, 0.5625),
        slow(scipy.stats.laplace(1, 2), 1, 8),
        slow(scipy.stats.t(9), 0, 9 / 7),
        slow(scipy.stats.expon(scale=[1, 2]), [1, 2], [1, 4]),
    ],
)
def test_simulation_and_theory_see_the_same_moments(distribution, mean, variance):
    model = relaxation(mf.Independent(x=distribution), 1, np.zeros(np.shape(mean)))
    theory = model.evolve(mf.PerturbativeOU(), steps=[1]).isel(step=0)
    np.testing.assert_allclose(
        [theory.w_mean, theory.w_variance], [mean, variance], rtol=1e-8, atol=1e-12
    )
    run = model.evolve(
        simulation(20_000), steps=[1], observe={"square": lambda w: (w - np.array(mean)) ** 2}
    )
    assert_mean(run, "w", mean)
    assert_mean(run, "square", variance)


@pytest.mark.parametrize(
    "covariance", [slow([[1, 0.5], [0.5, 2]]), [[1, 2], [2, 4]], slow([[0, 0], [0, 1e-20]])]
)
def test_multivariate_normal(covariance):
    data = mf.Independent(x=mf.MultivariateNormal(mean=[0, 0], covariance=covariance))
    theory = relaxation(data, 1, [0, 0]).evolve(mf.PerturbativeOU(), steps=[1], covariance=True)
    np.testing.assert_allclose(theory.covariance[0], covariance, rtol=1e-12)
    stderr = np.sqrt(2 * np.outer(*[np.diag(covariance)] * 2) / 20_000)
    assert np.all(abs(np.cov(samples(data, shape=2).T) - covariance) <= 4 * stderr)


SPIKE = np.linspace(0, 1, 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    "covariance",
    [np.diag(SPIKE), np.eye(40) + np.outer(SPIKE, SPIKE), np.minimum.outer(SPIKE, SPIKE)],
    ids=["diagonal", "spiked", "dense"],
)
def test_a_large_multivariate_normal(covariance):
    data = mf.Independent(x=mf.MultivariateNormal(mean=0, covariance=covariance))
    found = np.cov(data.sample(20_000, seed=0).x.T)
    stderr = np.sqrt(2 * np.outer(np.diag(covariance), np.diag(covariance)) / 20_000)
    assert np.all(abs(found - covariance) <= 5 * stderr)  # the largest of 820 errors


@pytest.mark.parametrize("form", [dict, pd.DataFrame, lambda x: xr.Dataset(pd.DataFrame(x))])
def test_empirical_draws_whole_rows_by_weight(form):
    data = mf.Empirical(form({"a": [1, 2, 3], "b": [10.0, 20.0, 30.0]}), weights=[1, 0, 3])
    values, counts = np.unique(samples(data.derive(x=lambda a, b: a + b)), return_counts=True)
    assert values.tolist() == [11, 33]
    assert_within_errors(counts[0] / 20_000, 0.25, np.sqrt(0.25 * 0.75 / 20_000))


def test_trajectory_keeps_the_order_and_wraps():
    rows = paths(relaxation(mf.Trajectory({"x": range(5)}), 1), 12, members=200)[1:]
    assert np.all(np.diff(rows, axis=0) % 5 == 1)
    assert set(rows[0]) == set(range(5))


TRANSITION = np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.2, 0.1, 0.7]])


@pytest.mark.parametrize(
    "form", [slow(np.array), scipy.sparse.coo_array, slow(scipy.sparse.csr_matrix)]
)
@pytest.mark.parametrize("initial", [None, slow(1), slow([0.5, 0, 0.5])])
def test_markov_chain_follows_its_matrix(form, initial):
    chain = mf.MarkovChain(form(TRANSITION), initial=initial, fields=("i", "j"))
    pairs = paths(relaxation(chain.derive(x=lambda i, j: 3 * i + j), 1), 4, members=20_000)[1:]
    np.testing.assert_array_equal(pairs[1:] // 3, pairs[:-1] % 3)
    law = {None: np.linalg.matrix_power(TRANSITION, 500)[0], 1: np.eye(3)[1]}.get(
        initial if np.ndim(initial) == 0 else 9, np.array(initial)
    )
    for step in pairs.astype(int):
        expected = (law[:, None] * TRANSITION).ravel()
        assert_within_errors(
            np.bincount(step, minlength=9) / 20_000, expected, np.sqrt(expected / 20_000)
        )
        law = law @ TRANSITION


def test_derive_tabulates_finite_data_once():
    features = {0: 5.0, 1: 7.0, 2: 9.0}
    calls = []

    def feature(current):
        calls.append(current)
        return features[current]

    data = mf.Independent(mf.MarkovChain(TRANSITION), z=mf.Normal()).derive(x=feature)
    calls.clear()
    assert set(samples(data, 100)) == {5, 7, 9}
    assert not calls


def test_derive_tabulates_over_several_sources():
    table = np.arange(6.0).reshape(2, 3)
    data = mf.Independent(i=mf.Discrete([1, 0]), j=mf.Discrete([2, 0, 1]))
    data = data.derive(
        entry=lambda i, j: table[i, j], x=lambda entry, i, j: entry - 3 * i - j + 10 * entry
    )
    assert set(samples(data, 200)) == {0, 10, 20, 30, 40, 50}


@pytest.mark.parametrize("holder", ["array", slow("object"), slow("number")])
def test_a_stale_table_is_named(holder):
    table = np.zeros(3000)
    settings = types.SimpleNamespace(offset=0)
    shift = 0
    data = mf.Independent(k=mf.Discrete(range(3000)))
    model = relaxation(data.derive(x=lambda k: table[k] + settings.offset + shift))
    settings.unread = 1
    assert model.stationary(mf.FluidLimit()).w_mean == 0
    table[1234] = holder == "array"
    settings.offset = holder == "object"
    shift = holder == "number"
    with pytest.warns(mf.AccuracyWarning, match="'x' was tabulated"):
        assert model.stationary(mf.FluidLimit()).w_mean == 0
    with pytest.warns(mf.AccuracyWarning, match="fixed_points: stale_field"):
        mf.analysis.fixed_points(model)


def test_a_table_finds_its_sources_behind_those_of_another_measure():
    pair = mf.Independent(i=mf.Discrete([0, 1]), j=mf.Discrete([0, 1, 2]), z=mf.Normal())
    data = mf.Independent(mf.Empirical({"a": [5, 6]}), pair.derive(x=lambda i, j: 10 * i + j))
    drawn = data.sample(50, seed=0)
    np.testing.assert_array_equal(drawn.x, 10 * drawn.i + drawn.j)


def test_probabilities_typed_to_twelve_digits_are_accepted():
    thirds = mf.Discrete([-1, 0, 1], probabilities=[0.333333333333] * 3)
    assert thirds.probabilities.sum() == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mf.Discrete([-1, 1], probabilities=[0.5, 0.49999]), "sum to 1.*0.99999"),
        (lambda: mf.Discrete([-1, 1], probabilities=[1.5, -0.5]), "at least 0"),
        (lambda: mf.Discrete([-1, 1], probabilities=[1]), "2 numbers"),
        (lambda: mf.Discrete([]), "at least one"),
        (lambda: mf.Discrete(["a"]), "real number"),
        (lambda: mf.Discrete([1, np.nan]), r"nan at index \[1\]"),
        (lambda: mf.Normal(std=-1), "std.*-1"),
        (lambda: mf.Normal(mean=[0, 0], std=[1, 1, 1]), r"\(2,\).*\(3,\)"),
        (lambda: mf.Uniform(low=2), "low must not exceed"),
        (lambda: mf.MultivariateNormal(mean=0, covariance=[[1, 2], [2, 1]]), "semi-definite.*-1"),
        (
            lambda: mf.MultivariateNormal(mean=0, covariance=[[1e-20, 1e-9], [1e-9, 1]]),
            "semi-definite",
        ),
        (lambda: mf.MultivariateNormal(mean=0, covariance=[[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: mf.MultivariateNormal(mean=[0], covariance=np.eye(2)), r"\(d, d\)"),
        (lambda: mf.Independent(x=1.0), "'x' must be a distribution"),
        (lambda: mf.Independent(x=scipy.stats.t), "lacks its parameters"),
        (lambda: mf.Independent(x=scipy.stats.t(-1)), "does not allow"),
        (lambda: mf.Independent(x=scipy.stats.multivariate_normal([0, 0])), "MultivariateNormal"),
        (lambda: mf.Independent(mf.Normal()), "needs a name"),
        (lambda: mf.Independent(mf.Empirical({"x": [1]}), x=mf.Normal()), "twice"),
        (lambda: mf.Empirical({"x": [1, 2], "y": [0, np.nan]}), "'y' has nan in row 1"),
        (lambda: mf.Empirical({"y": [0, None]}), "'y' has nan in row 1"),
        (lambda: mf.Empirical({"y": np.ma.array([0, 1], mask=[1, 0])}), "'y' has nan in row 0"),
        (
            lambda: mf.Empirical(pd.DataFrame({"y": [1, None]}, ["a", "b"], dtype="Int64")),
            "label b",
        ),
        (lambda: mf.Empirical(pd.DataFrame({"y": ["1", "2"]})), "'y' must hold real numbers"),
        (lambda: mf.Trajectory({"x": [[1, np.inf]]}), "'x' has inf in row 0"),
        (lambda: mf.Empirical({"x": [1, 2], "y": [1]}), "same number of rows"),
        (lambda: mf.Empirical(np.eye(2)), "named columns"),
        (lambda: mf.Empirical({"x": [1, 2]}, weights=[0, 0]), "not all 0"),
        (lambda: mf.MarkovChain([[0.9, 0.2], [0.1, 0.8]]), "row 0 sums to 1.1"),
        (lambda: mf.MarkovChain([[1.5, -0.5], [0, 1]]), "-0.5"),
        (lambda: mf.Empirical({"x": pd.Series([1, 2]), "y": pd.Series([1, 2])[::-1]}), "indices"),
        (lambda: mf.MarkovChain([[0.5, 0.5]]), "square"),
        (lambda: mf.MarkovChain(np.eye(2)), "closed classes.*initial"),
        (lambda: mf.MarkovChain(np.eye(2), initial=2), "below 2"),
        (lambda: mf.Empirical({"x": [1, 0]}).derive(y=lambda x: 1 / x), "inf for x = 0"),
        (lambda: mf.Empirical({"x": [0.5, 0]}).derive(y=lambda x: 1 / x), "inf for row 1"),
        (lambda: mf.Independent(x=mf.Normal()).derive(y=lambda z: z), r"'z'.*\['x'\]"),
        (lambda: mf.Independent(x=mf.Normal()).derive(x=lambda x: x), "twice"),
    ],
)
def test_bad_data_are_explained(build, message):
    with pytest.raises(mf.ModelError, match=message):
        build()
