"""Approximations that are far off say so, by enough, and name what would do better."""

import json
import math

import calibration
import numpy as np
import pytest
import xarray as xr
from accuracy.covering import escape_time

import masterflow as mf
from support import NOISE, coin, model_of, relaxation, simulation, warns

OU = mf.PerturbativeOU()
KM = mf.KramersMoyal()
SQUARE = {"observe": {"square": lambda w: w @ w}}


def lms(size, gain, normalised=False):
    data = mf.Independent(x=mf.Normal(mean=np.zeros(size)), e=mf.Normal())
    return model_of(
        lambda w, x, e: (e - w @ x) * x / (x @ x if normalised else 1), data, gain, np.zeros(size)
    )


def escape(std, method):
    model = model_of(lambda w, x: w - w**3 + std * x, initial=-1)
    return model.first_passage(method, leaves={"w": (-np.inf, 0)})


def assert_covers_closely(result, name, true, most=5):
    """The uncertainty is at least the error, and not absurdly more."""
    error = abs(result[name] - true)
    assert np.all(error <= result[f"{name}_uncertainty"])
    assert np.all(result[f"{name}_uncertainty"] <= most * error)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "true"), [(lms(30, 0.02), 15 / 34), (lms(5, 0.5, True), 5 / 9)])
def test_adaptive_filters_at_a_working_gain(model, true):
    with warns("may be off by .* MonteCarlo would do better"):
        assert_covers_closely(model.stationary(OU, **SQUARE), "square_mean", true)


def test_a_small_gain_is_quiet_and_still_covered():
    assert_covers_closely(lms(30, 0.001).stationary(OU, **SQUARE), "square_mean", 0.03 / 1.968)


def test_noise_picks_the_sign_of_an_eigenvector():
    data = mf.Independent(x=mf.Normal(std=[1, 0.5]))
    oja = model_of(lambda w, x: (w @ x) * (x - (w @ x) * w), data, 0.01, [0.05, 1])
    with warns("another basin"):
        law = oja.stationary(OU).isel(w_dim_0=0)
    assert_covers_closely(law, "w_mean", 0)  # in the end it takes either sign as often
    assert_covers_closely(law, "w_variance", 1)


@pytest.mark.slow
def test_the_continuous_clock_far_from_equilibrium():
    with warns("variance of w at step 50"):
        run = relaxation(gain=0.01, initial=10).evolve(KM, steps=[50])
    assert_covers_closely(run, "w_variance", 0.01 / 1.99 * (1 - 0.99**100))


def test_a_diffusion_does_not_know_that_the_steps_explode():
    with warns("became inf or NaN"):
        law = relaxation(gain=2.5).stationary(mf.KramersMoyal(diffusion="central"))
    assert law.w_variance_uncertainty == np.inf


@pytest.mark.parametrize(
    ("std", "advice"), [(1, "MasterEquation or MonteCarlo"), (0.45, "Splitting")]
)
def test_escape_times(std, advice):
    with warns(f"mean passage time.*{advice}"):
        assert_covers_closely(escape(std, KM), "passage_mean", escape_time(0.1, std))


def test_a_refusal_names_no_method_that_is_far_off():
    with pytest.raises(mf.UnsupportedError, match="Splitting can") as refusal:
        escape(0.45, mf.MasterEquation())
    assert "KramersMoyal" not in str(refusal.value)
    with pytest.raises(mf.UnsupportedError, match="ExactPiecewise or MonteCarlo can"):
        model_of(lambda w, x: np.sign(x - w), coin([-1, 1])).stationary(OU)


@pytest.mark.slow
def test_a_few_members_that_diverge_are_seen_by_the_cross_check_alone():
    data = mf.Independent(x=mf.Normal(), e=mf.Normal(std=0.5))
    model = model_of(lambda w, x, e: (e - w * x) ** 3 * x, data, 0.03, 1)
    with warns("became inf or NaN"):
        checked = model.evolve(OU, steps=[500])
    with warns("may be off"):
        alone = model.evolve(mf.PerturbativeOU(cross_check=False), steps=[500])
    assert "diverged" not in mf.analysis.diagnostics(alone).code.tolist()
    xr.testing.assert_equal(checked[["w_mean", "w_variance"]], alone[["w_mean", "w_variance"]])


def test_a_sign_rule_on_skewed_atoms():
    atoms = coin([-0.264, 1.412, 6.236], [0.9, 0.08, 0.02])
    model = model_of(lambda w, x: np.sign(x - w), atoms, 0.011, -0.0163)
    with warns("ExactPiecewise or MonteCarlo would do better"):
        law = model.stationary(KM)
    assert_covers_closely(
        law, "w_variance", model.stationary(mf.ExactPiecewise()).w_variance.item()
    )


@pytest.mark.parametrize("rule", [lambda w, x: x - np.sinh(w), lambda w, x: x - math.sinh(w)])
def test_results_repeat_whether_or_not_the_rule_compiles(rule):
    model = model_of(rule, coin([-1, 1]), 0.6, 2)
    with warns("may be off"):
        first, second = (model.evolve(OU, steps=[1, 8]) for _ in range(2))
    xr.testing.assert_identical(first, second)


@pytest.mark.slow
def test_compare_sweep_and_netcdf_carry_them(tmp_path):
    methods = [simulation(), OU, mf.FluidLimit(), mf.MasterEquation()]
    runs = mf.sweep(
        lambda gain: mf.compare(relaxation(gain=gain).stationary, methods), {"gain": [0.02, 0.05]}
    )
    runs.to_netcdf(tmp_path / "runs.nc")
    runs = xr.load_dataset(tmp_path / "runs.nc")
    assert (
        abs(runs.w_variance - runs.gain / (2 - runs.gain)) <= 2 * runs.w_variance_uncertainty
    ).all()
    sampled = runs.sel(propagator="MonteCarlo")
    np.testing.assert_allclose(sampled.w_mean_uncertainty, 2 * sampled.w_mean_stderr)
    assert json.loads(runs.runs)[1]["settings"]["cross_check"] is True


def test_a_users_propagator_has_no_estimate():
    class Still(mf.Propagator):
        def stationary(self, recursion):
            return mf.extend.Points([[0.0]])

    law = relaxation(NOISE).stationary(Still())
    assert law.w_mean_uncertainty.isnull()
    assert law.w_variance_uncertainty.isnull()


def test_the_band_is_the_uncertainty():
    run = relaxation(initial=1).evolve(mf.FluidLimit(), steps=20)
    (band,) = mf.plot.learning_curve(run, "w").collections
    top = band.get_paths()[0].vertices[:, 1]
    assert np.isin(run.w_mean + run.w_mean_uncertainty, top).all()
    assert abs(run.w_mean - 0.9**run.step).max() <= run.w_mean_uncertainty.max()


def test_cross_check_is_true_or_false():
    with pytest.raises(mf.ModelError, match="True or False; got 'no'"):
        mf.FluidLimit(cross_check="no")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4, 8, 11, 14, 19, 28, 34])
def test_a_slice_of_the_campaign(seed):
    answers = calibration.answered(calibration.trial((0, seed), numbers=4e6))
    assert len(answers) > 1
    assert not answers.far.any()
    assert answers.covered.mean() >= 0.95


@pytest.mark.parametrize("members", [4, 8, 30, 200])
def test_the_variance_of_a_few_members_is_covered(members):
    data = mf.Independent(x=mf.Normal(std=np.ones(2000)))
    run = relaxation(data, 1, np.zeros(2000)).evolve(simulation(members), steps=[1])
    covered = (abs(run.w_variance - 1) <= run.w_variance_uncertainty).mean()
    assert 0.95 - 3 * np.sqrt(0.05 * 0.95 / 2000) < covered < 0.995
