import json
import sys

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from masterflow._simulation.halves import Halves
from support import (
    NO_DATA,
    NOISE,
    assert_mean,
    assert_within_errors,
    coin,
    heavy_ball,
    model_of,
    relaxation,
    scalar_lms,
    simulation,
    warns,
)

SQUARE = {"square": lambda w: w**2}


def test_heavy_ball():
    law = heavy_ball().stationary(simulation(), observe=SQUARE)
    assert_within_errors(law.w_variance, 19 / 37, law.square_mean_stderr)
    assert law.covariance.sel(component="w", other_component="w") == pytest.approx(law.w_variance)


def test_synaptic_plasticity():
    """y = w - 1 goes to y + 0.1 or to 0.9 y - 0.1. So the moments of y close, power by power."""
    model = model_of(lambda w, x: np.where(x, 1.0, -w), coin([True, False]))
    law = model.stationary(simulation(), observe={"central": lambda w: (w - 1) ** np.array([2, 3])})
    assert_mean(law, "w", 1)
    assert_mean(law, "central", [2 / 19, 6 / 271])


@pytest.mark.slow
def test_reflected_walk_is_geometric():
    model = model_of(lambda w, x: x, coin([1, -1], [0.3, 0.7]), projection=mf.Box(low=0))
    observe = {"at": lambda w: abs(w - np.arange(5) / 10) < 0.01}
    law = model.stationary(simulation(), observe=observe, bins={"w": np.arange(6) / 10})
    assert_mean(law, "w", 0.075)
    assert_within_errors(
        law.probability, 4 / 7 * (3 / 7) ** np.arange(5), law.at_mean_stderr.values
    )
    with pytest.raises(mf.UnsupportedError, match="projection"):
        model.stationary(mf.PerturbativeOU())


def delay_line(gain):
    @mf.rule(state=("v", "previous"))
    def rule(v, previous, u, e):
        x = np.array([u, previous])
        return {"v": x * (e - x @ v), "previous": u - previous}

    data = mf.Independent(u=mf.Normal(), e=mf.Normal())
    gains = {"v": mf.Constant(gain), "previous": mf.Constant(1)}
    return model_of(rule, data, gains, {"v": [0, 0], "previous": 0})


def exact_delay_line_error(gain):
    """E v.v, from the matrix E v v^T given the last input.

    That is a polynomial of degree 4 in the input, so six Gauss nodes average its recursion exactly.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(6)
    weights /= weights.sum()
    x = np.stack(np.meshgrid(nodes, nodes, indexing="ij"), axis=-1)  # (input, previous, tap)
    outer = x[..., None] * x[..., None, :]
    step = np.eye(2) - gain * outer
    second = np.zeros((len(nodes), 2, 2))
    for _ in range(500):
        second = np.average(step @ second @ step + gain**2 * outer, axis=1, weights=weights)
    return weights @ np.trace(second, axis1=1, axis2=2)


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.1, 0.2])
def test_delay_line_differs_from_independence_theory(gain):
    independent = gain / (1 - 2 * gain)
    law = delay_line(gain).stationary(simulation(20_000), observe={"error": lambda v: v @ v})
    assert_mean(law, "error", exact_delay_line_error(gain))
    assert abs(law.error_mean - independent) > 4 * law.error_mean_stderr


@pytest.mark.parametrize(
    "observe", [None, pytest.param({"error": lambda v: v @ v}, marks=pytest.mark.slow)]
)
def test_delay_line_without_a_fourth_moment_warns(observe):
    with pytest.warns(mf.AccuracyWarning, match="A few members dominate"):
        delay_line(0.3).stationary(simulation(), observe=observe)


@pytest.mark.slow
def test_theory_does_not_pretend_to_know_the_delay_line():
    with pytest.raises(mf.UnsupportedError, match="a fast part is noisy"):
        delay_line(0.1).stationary(mf.PerturbativeOU())
    with warns("may be off"):
        delay_line(0.1).evolve(mf.PerturbativeOU(), steps=100)


def test_lms_with_infinite_variance_and_with_no_law():
    with pytest.warns(mf.AccuracyWarning, match="A few members dominate"):
        law = scalar_lms(0.25).stationary(simulation(), bins={"v": [-np.inf, 0, np.inf]})
    np.testing.assert_allclose(law.probability, 0.5, atol=4 * 0.5 / np.sqrt(4000))
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        scalar_lms(1.0).stationary(simulation())


@pytest.mark.slow
def test_standard_errors_are_honest():
    laws = [
        relaxation(gain=0.02, initial=5.0).stationary(simulation(100, seed=seed))
        for seed in range(40)
    ]
    z = np.array([law.w_mean / law.w_mean_stderr for law in laws])
    assert abs(z.mean()) < 4 / np.sqrt(40)
    assert abs(z.std() - 1) < 4 / np.sqrt(2 * 40)


@pytest.mark.parametrize(("initial", "members"), [(100.0, 500), (0.0, 500), (0.0, 10)])
def test_burn_in_follows_a_slow_relaxation(initial, members):
    law = relaxation(gain=1e-4, initial=initial).stationary(simulation(members), observe=SQUARE)
    assert abs(law.square_mean - 1e-4 / (2 - 1e-4)) < 4 * law.square_mean_stderr
    assert json.loads(law.runs)[0]["burn_in"] > 5e4


@pytest.mark.parametrize("members", [4, 1000])
def test_a_given_burn_in_is_checked(members):
    model = relaxation(gain=0.01, initial=10.0)
    with pytest.warns(mf.AccuracyWarning, match="still drifts"):
        model.stationary(simulation(members, burn_in=100))
    assert_mean(model.stationary(simulation(members, burn_in=2000)), "w", 0)


@pytest.mark.parametrize("period", [2, 3, 7, 8])
def test_periodic_chains_are_averaged_over_time(period):
    model = model_of(lambda w: np.where(w > period - 1.5, -w, 1.0), NO_DATA, 1)
    law = model.stationary(simulation(9), bins={"w": np.arange(period + 1)})
    np.testing.assert_allclose(law.probability, 1 / period)


def test_reducible_chains_give_the_mixture():
    model = model_of(lambda w, x: x * (abs(w - 2) < 1.5), coin([1, -1], [2 / 3, 1 / 3]), 1, 1)
    assert_mean(model.stationary(simulation()), "w", 4 * 8 / 15)


def test_wells_that_do_not_mix_are_flagged():
    with pytest.warns(mf.AccuracyWarning, match="keep their places|local=True"):
        model_of(lambda w, x: w - w**3 + 0.3 * x).stationary(simulation(200))


def test_convergence_without_noise():
    law = model_of(lambda w: np.array([0, 3]) - w, NO_DATA, 0.01, [1, 0]).stationary(simulation(9))
    np.testing.assert_allclose(law.w_mean, [0, 3], atol=1e-12)


@pytest.mark.parametrize("function", [lambda w, x: x, lambda w, x: 1.0])
def test_no_law_for_a_walk_or_a_drift(function, monkeypatch):
    monkeypatch.setattr(sys.modules["masterflow._simulation.stationary"], "LONGEST", 420 * 2**6)
    with pytest.raises(mf.ConvergenceError, match="still drifts or spreads"):
        model_of(function).stationary(simulation(300))


def test_threads_do_not_change_the_bits():
    one, two = (relaxation().stationary(simulation(700, threads=n), bins={"w": 9}) for n in (1, 2))
    xr.testing.assert_equal(one, two)


def regimes(chance):
    chain = mf.MarkovChain([[1 - chance, chance], [chance, 1 - chance]], initial=0)
    return model_of(
        lambda w, x, current: x + current / 10 - w, mf.Independent(chain, x=mf.Normal())
    )


def test_the_burn_in_outlasts_the_start_of_a_slow_chain():
    assert_mean(regimes(2e-5).stationary(simulation(128)), "w", 0.05)
    with warns("forget its start"):
        regimes(1e-9).stationary(simulation(128))


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.02, 0.025, 0.035])
def test_bursts_that_last_many_steps_count_as_a_heavy_tail(gain):
    data = NOISE.filtered("x", a=[1, -0.7], name="u").delay_line("u", taps=16, name="v")
    model = model_of(lambda w, v: (0.1 - w @ v) * v, data, gain, np.zeros(16))
    with warns("gain may be too large"):
        model.stationary(simulation(500), observe={"e": lambda w, v: (w @ v) ** 2}, keep=())


@pytest.mark.parametrize("steps", [None, [100]])
def test_an_impulse_that_no_member_meets_warns_if_it_matters(steps):
    def ask(size):
        impulse = mf.Discrete([1, size], probabilities=[1 - 1e-9, 1e-9])
        model = model_of(lambda w, x, k: k * x - w, mf.Independent(x=mf.Normal(), k=impulse))
        return (
            model.evolve(simulation(100), steps=steps) if steps else model.stationary(simulation())
        )

    assert ask(100).w_variance.item() < 0.1
    with warns("too seldom"):
        ask(1e5)


def test_few_members_show_that_many_components_still_spread():
    """A random walk, in which no single component of 32 members passes its test."""
    walks = np.random.default_rng(0).normal(size=(30, 4000, 32)).cumsum(axis=0)
    windows = walks[10:].reshape(2, 10, 4000, 32)
    halves = Halves(windows.mean(axis=1), windows.var(axis=1), np.ones(4000))
    assert halves.drifts(1e-5)
