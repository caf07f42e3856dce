"""Spectra and risk-sensitive costs of given and of recorded chains."""

import bisect

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import masterflow as mf

spectrum = mf.spectral.markov_spectrum
risk = mf.spectral.risk_sensitive_cost
THREE = np.array([[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0, 0.5, 0.5]])
CYCLIC = np.array([[0.2, 0.7, 0.1], [0.1, 0.2, 0.7], [0.7, 0.1, 0.2]])


def queue(buffer, up=1 / 3):
    P = up * np.eye(buffer + 1, k=1) + (1 - up) * np.eye(buffer + 1, k=-1)
    return P + np.diag(1 - P.sum(axis=1))


def path_of(P, steps, seed=0):
    thresholds = np.cumsum(P, axis=1)[:, :-1].tolist()
    states = [0]
    for u in np.random.default_rng(seed).random(steps).tolist():
        states.append(bisect.bisect_left(thresholds[states[-1]], u))
    return np.array(states)


def growth_of(P, costs, theta):
    """Lambda: the logarithm of the spectral radius of exp(theta c) P, by a dense solve."""
    return np.log(abs(np.linalg.eigvals(np.exp(theta * np.array(costs))[:, None] * P)).max())


def slope_of(P, costs, theta):
    return (growth_of(P, costs, theta + 1e-5) - growth_of(P, costs, theta - 1e-5)) / 2e-5


def test_the_path_on_three_nodes():
    result = spectrum(mf.MarkovChain([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]), modes=3)
    assert_allclose(result.eigenvalue, [1, 0, -1], atol=1e-12)
    assert_allclose(result.eigenvector.sel(mode=0), [1, 1, 1])
    assert_allclose(result.eigenvector.sel(mode=1), np.sqrt(2) * np.array([1, 0, -1]), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_queue_has_cosine_eigenvalues(form):
    P = queue(29, 0.45)
    result = spectrum(mf.MarkovChain(form(P)), modes=3, seed=0)
    values = 2 * np.sqrt(0.45 * 0.55) * np.cos(np.pi * np.array([1, 2]) / 30)
    assert_allclose(result.timescale, [np.inf, *(-1 / np.log(values))], rtol=0.01)
    f = result.eigenvector.values
    assert_allclose(P @ f, result.eigenvalue.values * f, atol=0.02)


def test_a_slow_mode_keeps_its_digits():
    chain = mf.MarkovChain([[1 - 1e-10, 1e-10], [3e-10, 1 - 3e-10]])
    assert spectrum(chain, modes=2).timescale[1] == pytest.approx(2.5e9, rel=1e-6)


def test_trajectories_give_the_spectrum_of_their_counts():
    paths = [path_of(queue(14, 0.48), 20_000, seed) for seed in (0, 1)]
    counts = np.zeros((15, 15))
    for path in paths:
        np.add.at(counts, (path[:-1], path[1:]), 1)
    values = scipy.linalg.eigvalsh(counts + counts.T, np.diag((counts + counts.T).sum(axis=1)))
    assert_allclose(spectrum(paths, modes=3, seed=0).eigenvalue, values[:-4:-1], atol=2e-4)


@pytest.mark.parametrize(
    "names", [["dry", "light", "wet"], [(0, 1), (0, 2), (1, 0)], [3, 70, 10**9], [1, "a", 2.5]]
)
def test_any_hashable_states(names):
    path = path_of(THREE, 5_000)
    result = spectrum([names[i] for i in path], modes=2)
    assert sorted(map(str, result.state.values)) == sorted(map(str, names))
    assert_allclose(result.eigenvalue, spectrum(path, modes=2).eigenvalue)


def test_states_that_never_occur_are_left_out():
    path = pd.Categorical(path_of(THREE, 5_000), categories=range(5))
    assert spectrum(path, modes=2).state.values.tolist() == [0, 1, 2]
    result = spectrum(mf.MarkovChain([[0.9, 0.1, 0], [0.1, 0.9, 0], [1, 0, 0]]), modes=2)
    assert_allclose(result.eigenvalue, [1, 0.8])
    assert_allclose(result.eigenvector.sel(mode=1), [1, -1, np.nan])


def test_a_slow_escape_that_is_left_out_warns():
    with pytest.warns(mf.AccuracyWarning, match="only for a while"):
        spectrum(mf.MarkovChain([[0.9, 0.1, 0], [0.1, 0.9, 0], [0.01, 0, 0.99]]), modes=2)


@pytest.mark.parametrize("chain", [mf.MarkovChain(CYCLIC), path_of(CYCLIC, 2_000)])
def test_irreversible_data_warns(chain):
    with pytest.warns(mf.AccuracyWarning, match="not reversible"):
        spectrum(chain, modes=2)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([0], "too short"),
        ([0, 1], "too short"),
        ([[0, 1, 0], [1]], "Trajectory 1"),
        ([0, 1, np.nan, 0], "position 2"),
        (["a", None, "b", "a"], "position 1"),
        (THREE, "MarkovChain"),
        ([0, 0, 0, 0], "1 states"),
        (3, "got 3"),
    ],
)
def test_bad_trajectories(chain, message):
    with pytest.raises(mf.ModelError, match=message):
        spectrum(chain, modes=2)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    ("P", "cost", "theta", "tolerance"),
    [
        (THREE, [0, 1, 2], 0.5, 0.008),
        (queue(19), lambda x: x == 0, 0.5, 0.008),
        (queue(19), np.arange(20), -0.2, 0.004),
        (CYCLIC, {0: 0, 1: 1, 2: 2}, 0.5, 0.008),
    ],
    ids=["three states", "empty queue", "short queue", "cyclic"],
)
def test_growth_rate(P, cost, theta, tolerance, recorded):
    growth = growth_of(P, [cost(x) if callable(cost) else cost[x] for x in range(len(P))], theta)
    result = risk(path_of(P, 100_000) if recorded else mf.MarkovChain(P), cost, theta=theta, seed=0)
    assert result.growth_rate == pytest.approx(growth, abs=tolerance if recorded else 2e-4)


@pytest.mark.parametrize(
    ("chain", "slack"), [(mf.MarkovChain(THREE), 1e-4), (path_of(THREE, 10**5), 1)]
)
def test_slope_and_rate_function(chain, slack):
    costs = [0, 1, 2]
    theta = scipy.optimize.brentq(lambda x: slope_of(THREE, costs, x) - 1.5, 0, 1)
    legendre = 1.5 * theta - growth_of(THREE, costs, theta)
    result = risk(chain, costs, theta=[0, theta, 0.5], seed=0)
    assert_allclose(result.growth_slope, [1, 1.5, slope_of(THREE, costs, 0.5)], atol=0.02 * slack)
    assert_allclose(result.rate_function[:2], [0, legendre], atol=0.005 * slack)


@pytest.mark.slow
def test_a_large_chain_that_is_not_reversible():
    rng = np.random.default_rng(0)
    P = rng.random((40, 40)) ** 8 + 3 * np.roll(np.eye(40), 1, axis=1)
    P /= P.sum(axis=1, keepdims=True)
    cost = rng.random(40)
    result = risk(mf.MarkovChain(P), cost, theta=[-1, 2], seed=0)
    assert_allclose(result.growth_rate, [growth_of(P, cost, x) for x in (-1, 2)], atol=1e-3)
    slopes = [slope_of(P, cost, x) for x in (-1, 2)]
    assert_allclose(result.growth_slope, slopes, atol=5e-3)


@pytest.mark.parametrize(
    "buffer",
    [9, pytest.param(19, marks=pytest.mark.slow), pytest.param(39, marks=pytest.mark.slow)],
)
def test_an_unbounded_queue_warns(buffer):
    growth = growth_of(queue(buffer), range(buffer + 1), 0.1)
    with pytest.warns(mf.AccuracyWarning, match="twisted law"):
        result = risk(mf.MarkovChain(queue(buffer)), lambda x: x, theta=0.1, seed=0)
    assert result.growth_rate == pytest.approx(growth, abs=1e-3)


def test_a_recorded_unbounded_queue_warns():
    with pytest.warns(mf.AccuracyWarning, match="fewer than 50 times"):
        risk(path_of(queue(19), 100_000), lambda x: x, theta=0.1, seed=0)


@pytest.mark.parametrize(
    ("cost", "theta", "message"),
    [
        ([0, 1], 1, "shape"),
        ([0, 1, np.nan], 1, "cost"),
        ({0: 1}, 1, r"\[1, 2\]"),
        ([0, 1, 2], np.nan, "theta"),
        ([0, 1, 2], [], "theta"),
    ],
)
def test_bad_costs(cost, theta, message):
    with pytest.raises(mf.ModelError, match=message):
        risk(mf.MarkovChain(THREE), cost, theta=theta)


def test_an_exponent_that_would_overflow_is_refused():
    with pytest.raises(mf.UnsupportedError, match="2000"):
        risk(mf.MarkovChain(THREE), [0, 1, 2], theta=1000)


RARE = np.hstack([np.full((20, 1), 1e-6), np.full((20, 19), (1 - 1e-6) / 19)])


@pytest.mark.filterwarnings("ignore:.*twisted law sits on")
@pytest.mark.parametrize(
    ("transition", "cost", "theta"),
    [
        ([[0.9, 0.1, 0], [0, 0.5, 0.5], [1, 0, 0]], [0, 0, 1000], 0.1),
        (np.roll(np.eye(4), 1, 1), [0, 1, 0, -1], 50),
        pytest.param(RARE, np.eye(20)[0], 1, marks=pytest.mark.slow),
        (0.9 * np.roll(np.eye(12), 1, 1) + 0.1 * np.eye(12), np.arange(12) / 12, 3),
    ],
)
def test_extreme_and_tiny_growth_rates_against_a_high_power(transition, cost, theta):
    def growth(at):
        power = np.exp(at * np.array(cost))[:, None] * transition
        total = 0
        for k in range(1, 61):  # the 2**60th power, by squaring
            power = power @ power
            total += np.log(power.max()) / 2**k
            power /= power.max()
        return total

    value = growth(theta)
    slope = (growth(theta + 1e-5) - growth(theta - 1e-5)) / 2e-5
    found = mf.spectral.risk_sensitive_cost(mf.MarkovChain(transition), cost, theta=theta, seed=1)
    assert found.growth_rate.item() == pytest.approx(value, rel=1e-4, abs=1e-11)
    assert found.rate_function.item() == pytest.approx(theta * slope - value, rel=1e-3, abs=1e-8)


def test_short_trajectories_from_one_start_warn():
    paths = np.zeros((40, 200), int)
    paths[:8, 100:] = 1
    with pytest.warns(mf.AccuracyWarning, match="too short to be in equilibrium"):
        mf.spectral.markov_spectrum(paths, modes=2)


def test_a_slow_mode_that_alternates_is_named():
    def flip(eigenvalue):
        return eigenvalue * np.eye(2) + (1 - eigenvalue) / 2

    chain = mf.MarkovChain(np.kron(flip(0.6), flip(-0.9)))
    with pytest.warns(mf.AccuracyWarning, match="eigenvalue -0.9 .*alternating_mode"):
        found = mf.spectral.markov_spectrum(chain, modes=2)
    np.testing.assert_allclose(found.eigenvalue, [1, 0.6])
    np.testing.assert_allclose(mf.spectral.markov_spectrum(chain, modes=4).eigenvalue[-1], -0.9)
    walk = np.cumsum(np.random.default_rng(0).choice([-1, 1, 75, -75], 100_000)) % 300
    with pytest.warns(mf.AccuracyWarning) as caught:
        mf.spectral.markov_spectrum(walk, modes=2, steps=10_000, seed=0)
    assert any("eigenvalue -1 " in str(x.message) for x in caught)
