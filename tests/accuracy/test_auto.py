"""`Auto` picks well, says what it did, and says when it fell short."""

import json

import numpy as np
import pytest
import xarray as xr
from accuracy.covering import escape_time, slow

import masterflow as mf
from support import NOISE, clipped_well, double_well, model_of, relaxation, warns

BELOW_ZERO = {"w": (-np.inf, 0)}


def chosen(result):
    assert result.propagator == "Auto"
    return json.loads(result.runs)[0]["chosen"]


def lms(std, noise, gain, start):
    data = mf.Independent(x=mf.Normal(std=std), y=mf.Normal(std=noise))
    return mf.Ensemble(mf.rules.lms, data, gain, initial=np.full(len(std), start))


def test_an_exact_method_where_there_is_one():
    law = lms(np.ones(30), 1, 0.02, 0.0).stationary(observe={"error": lambda w: w @ w})
    assert (chosen(law), law.error_mean) == ("ExactMoments()", pytest.approx(0.6 / 1.36))


@pytest.mark.slow
def test_exact_moments_for_a_thousand_weights():
    spectrum = np.arange(1, 1001) ** -1.5
    squares = np.ones(1000)
    for _ in range(10_000):  # E w**2 for Gaussian inputs, by Isserlis's theorem
        kicks = 2 * spectrum * squares + spectrum @ squares + 0.1**2
        squares += spectrum * (0.2**2 * kicks - 2 * 0.2 * squares)
    risk = {"risk": lambda w: spectrum @ w**2}
    run = lms(spectrum**0.5, 0.1, 0.2, 1.0).evolve(steps=[10_000], observe=risk)
    assert (chosen(run), run.risk_mean) == ("ExactMoments()", pytest.approx(spectrum @ squares))


@pytest.mark.parametrize("sites", [10, 50])
def test_a_lattice_for_a_rare_escape(sites):
    w = np.arange(-2 * sites, 0) / sites
    climbs = [0.0]  # the mean time from each site to the next, in a chain of births and deaths
    for up in (1 + np.clip(2 * (w - w**3), -1, 1)) / 2:
        climbs.append((1 + (1 - up) * climbs[-1]) / up)
    found = clipped_well(1 / sites).first_passage(leaves=BELOW_ZERO)
    assert chosen(found) == "ExactPiecewise()"
    assert found.passage_mean == pytest.approx(sum(climbs[-sites:]))


@pytest.mark.parametrize(("gain", "noise"), [(0.1, 1), slow(0.1, 0.45), slow(0.05, 0.5)])
def test_rare_escapes(gain, noise):
    model = model_of(lambda w, x: w - w**3 + noise * x, NOISE, gain, -1)
    found = model.first_passage(mf.Auto(rtol=0.1), leaves=BELOW_ZERO)
    assert found.passage_mean == pytest.approx(escape_time(gain, noise), rel=0.1)


def test_a_series_where_simulation_would_be_dear():
    model = model_of(
        lambda w, x: x - np.sinh(w), mf.Independent(x=mf.Normal(std=np.ones(3))), 1e-6, np.zeros(3)
    )
    law = model.stationary()
    assert chosen(law).startswith("PerturbativeOU")
    np.testing.assert_allclose(law.w_variance, 5e-7, rtol=1e-4)


def test_a_simulation_grows_to_the_tolerance_and_repeats():
    model = double_well(0.3).replace(data=mf.Independent(x=mf.Uniform(low=-1)))
    request = {"steps": [20]}
    exact = model.evolve(mf.MasterEquation(), **request)
    runs = [model.evolve(mf.Auto(rtol=x), **request) for x in (0.1, 0.02, 0.02)]
    assert all(chosen(x).startswith("MonteCarlo") for x in runs)
    assert runs[1].w_variance_uncertainty < 0.02 * exact.w_variance < runs[0].w_variance_uncertainty
    np.testing.assert_allclose(runs[1].w_variance, exact.w_variance, rtol=0.02)
    xr.testing.assert_identical(*runs[1:])


def test_order_parameters_where_the_weights_are_not_wanted():
    size = 20_000
    rule = mf.rule(lambda w, x: (np.tanh(x[0]) - np.tanh(w @ x)) * x)
    model = model_of(rule, mf.Independent(x=mf.Normal(std=np.ones(size))), 1 / size, np.zeros(size))
    run = model.evolve(mf.Auto(rtol=0.1), steps=[size], observe={"R": lambda w: w[0]}, keep=())
    assert chosen(run).startswith("OrderParameters")


def test_bins_go_to_a_method_that_takes_them():
    law = relaxation().stationary(bins={"w": 20})
    assert "ExactMoments" not in chosen(law)
    assert law.outside < 2 / 1025  # the range of 1,024 members would miss as much, on average


@pytest.mark.slow
def test_it_warns_when_it_falls_short():
    model = model_of(mf.rule(lambda w, x: x - w).adam())
    with warns("short of rtol=1e-05"):
        model.evolve(mf.Auto(rtol=1e-5, seconds=0.5), steps=[50])


def test_it_reports_a_divergence():
    with warns("diverged"):
        assert double_well(1.5).evolve(steps=[200]).diverged > 0.5
    with warns("without bound"):
        assert relaxation(gain=2.5).stationary().w_variance == np.inf


def test_each_method_gives_its_reason():
    model = relaxation(gain=mf.PowerLaw(0.1)).averaged()
    with pytest.raises(mf.UnsupportedError) as refusal:
        model.first_passage(leaves={"w": (-1, 1)})
    kinds = [x for x in mf.Propagator.__subclasses__() if x.__name__ in mf.__all__]
    for name in {x.__name__ for x in kinds} - {"Auto"} | {"MonteCarlo", "Splitting"}:
        assert name in str(refusal.value)


def test_a_generator_is_a_seed():
    first, second = (mf.MonteCarlo(seed=np.random.default_rng(5)) for _ in range(2))
    assert first == second != mf.MonteCarlo(seed=np.random.default_rng(6))
    assert mf.Auto(seed=np.random.default_rng(5)).seed == first.seed


@pytest.mark.slow
def test_a_well_that_simulation_never_visits_is_reported():
    data = mf.Independent(x=mf.Normal(std=np.full(3, 0.5)))
    with warns("can also rest in another basin"):
        model_of(lambda w, x: w - w**3 + x, data, 0.1, -np.ones(3)).stationary(mf.Auto(rtol=0.1))
    law = model_of(lambda w, x: np.tanh(x - w), data, 0.02, np.zeros(3)).stationary(
        mf.Auto(rtol=0.1)
    )
    assert mf.analysis.diagnostics(law).empty
    still = model_of(lambda w: np.cos(w), mf.Independent()).stationary()
    assert still.w_mean == pytest.approx(np.pi / 2)


def test_a_grid_of_hundreds_of_axes_is_priced_without_overflow():
    model = model_of(lambda w, x: x - np.tanh(w), initial=np.zeros(450))
    run = model.evolve(mf.Auto(rtol=0.2), steps=[1])
    assert abs(run.w_variance[0, 0] - 0.01) <= 2 * run.w_variance_uncertainty[0, 0] < 0.005
