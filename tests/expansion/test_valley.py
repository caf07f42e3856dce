"""The drift along a valley of minima, against closed forms and simulation."""

import numpy as np
import pytest
import xarray as xr
from local_models import product_valley, random_valley

import masterflow as mf
from support import approximate, model_of, simulation, warns

THEORY = mf.PerturbativeOU(cross_check=False)
GAP = {"gap": lambda w: w[0] ** 2 - w[1] ** 2}


def test_the_default_call_is_right_and_quiet():
    run = product_valley(1e-4, 1).evolve(steps=[10**8], observe=GAP)
    # The residual has the variance 1 / (1 - gain * h / 2), where h = u^2 + v^2 is 3.2 on average.
    assert run.method == "PerturbativeOU"
    assert abs(run.gap_mean - 3.75 * np.exp(-1.00016)) <= run.gap_mean_uncertainty < 1e-3


@approximate
def test_it_keeps_the_first_effect_of_finite_steps():
    run = product_valley(0.01, 0.5).evolve(mf.PerturbativeOU(), steps=[40_000], observe=GAP)
    assert run.gap_mean.item() == pytest.approx(1.3577, abs=3 * 0.0006)  # by a NumPy loop
    assert run.gap_mean_uncertainty < 0.014


@approximate
def test_a_long_descent_at_a_tiny_gain():
    """The mean flow conserves u^2 - v^2."""
    times = np.array([0, 0.5, 1, 30])
    steps = (times * 1e14).astype(np.int64)
    run = product_valley(1e-7, 1, (2, 1)).evolve(THEORY, steps=steps, observe=GAP)
    assert (abs(run.gap_mean - 3 * np.exp(-times)) <= run.gap_mean_uncertainty).all()
    assert run.gap_mean_uncertainty.max() < 1e-3


@approximate
@pytest.mark.parametrize("seed", [1, *(pytest.param(k, marks=pytest.mark.slow) for k in (0, 3, 4))])
def test_every_figure_covers_a_simulation(seed, tmp_path):
    model, observe = random_valley(seed, 0.005)
    request = {"steps": [0, 20, 12_000, 40_000], "observe": observe, "quantiles": [0.1, 0.5]}
    request |= {"covariance": True, "bins": {"size": 6}}
    runs = mf.compare(model.evolve, {"theory": THEORY, "true": simulation(2000)}, **request)
    law, true = (runs.isel(propagator=k) for k in range(2))
    for name in law:
        if f"{name}_uncertainty" in law:
            allowed = law[f"{name}_uncertainty"] + 2 * true[f"{name}_uncertainty"] + 1e-12
            assert (abs(law[name] - true[name]) <= allowed).all(), name
    assert (law.w_variance_uncertainty[-1] < 0.3 * law.w_variance[-1]).all()
    runs.to_netcdf(tmp_path / "runs.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "runs.nc"), runs)


def test_noise_along_a_ring_is_followed_only_while_the_law_is_narrow():
    """The angle diffuses, with the variance gain**2 * steps."""
    data = mf.Independent(x=mf.Normal(std=np.ones(2)))
    ring = model_of(lambda w, x: (1 - w @ w) * w + x, data, 1e-5, [1, 0])
    with warns("spread the members along the valley"):
        run = ring.evolve(THEORY, steps=[10**8, 10**11])
    early = run.isel(step=0)
    true = [np.exp(-0.005), 0], [(1 - np.exp(-0.01)) ** 2 / 2, (1 - np.exp(-0.02)) / 2]
    assert (abs(early.w_mean - true[0]) <= early.w_mean_uncertainty).all()
    assert (abs(early.w_variance - true[1]) <= early.w_variance_uncertainty).all()
    assert early.w_variance_uncertainty[1] < 0.1 * early.w_variance[1]
    assert np.isinf(run.w_mean_uncertainty[1]).all()


@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_a_start_beside_a_saddle_is_not_taken_to_land_in_one_place():
    data = mf.Independent(x=mf.Normal(std=np.ones(2)))
    rule = mf.gradient_descent(lambda w, x: (w[0] * w[1] - 1) ** 2 / 2 + 0.1 * x.sum() * w.sum())
    model = mf.Ensemble(rule, data, 1e-3, initial=[0.002, 0.002])
    run = model.evolve(mf.PerturbativeOU(), steps=[50_000])
    true = model.evolve(simulation(500), steps=[50_000])
    assert (true.w_mean < 0.7).all()
    assert (abs(run.w_mean - true.w_mean) <= run.w_mean_uncertainty).all()


@approximate
def test_the_default_call_follows_it_with_bins():
    run = product_valley(1e-5, 1).evolve(steps=[10**10], observe=GAP, bins={"gap": [1, 1.37, 1.39]})
    np.testing.assert_allclose(run.probability, [[0, 1]], atol=1e-9)


@approximate
def test_a_valley_on_an_axis():
    """With v = 0 on it, u^2 falls as exp(-gain^2 n)."""
    rule = mf.gradient_descent(lambda w, x: (w[0] * w[1] - x) ** 2 / 2)
    run = model_of(rule, gain=1e-5, initial=[2, 0.3]).evolve(THEORY, steps=[10**10], observe=GAP)
    assert abs(run.gap_mean - 3.91 / np.e) <= run.gap_mean_uncertainty < 0.01
