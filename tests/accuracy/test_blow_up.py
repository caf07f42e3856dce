"""Members that overshoot and diverge, too seldom for a sample to meet them."""

import numpy as np
import pytest
from accuracy.covering import SAMPLE, assert_covers, codes, outlying_table, wells
from scipy import stats

import masterflow as mf
from support import coin, model_of, warns

pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")


@pytest.mark.parametrize("method", [SAMPLE, mf.Auto(), mf.PerturbativeOU(), mf.KramersMoyal()])
def test_members_that_diverge_unseen(method):
    """A NumPy loop over 1e7 members gives 2.9e-4."""
    model = model_of(lambda w, x: 1.9 * x - w**3, gain=0.25)
    run = model.evolve(method, steps=[100])
    assert_covers(run, "diverged", 2.9e-4)
    assert run.diverged_uncertainty <= (0.004 if "Monte" in run.method else 1)


@pytest.mark.parametrize("method", [SAMPLE, mf.PerturbativeOU(), mf.FluidLimit()])
def test_one_outlier_that_makes_members_diverge(method):
    """From w = 30 the steps of this rule overshoot for ever."""
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": outlying_table()}), 0.01)
    run = model.evolve(method, steps=[0, 20])
    assert run.w_mean_uncertainty.values[1] == np.inf
    assert run.w_mean_uncertainty.values[0] < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.FluidLimit(), mf.PerturbativeOU()])
def test_moments_that_a_few_overshooting_members_carry(method):
    noise = stats.lognorm(1.1, loc=np.full(30, -1.83))
    model = model_of(lambda w, x: w - w**3 + x, mf.Independent(x=noise), 0.9, np.zeros(30))
    first = 0.9 * noise.rvs((20_000, 30), random_state=np.random.default_rng(0))
    least = np.var(1.9 * first - 0.9 * first**3)  # a sample lacks the far tail, and so falls short
    run = model.evolve(method, steps=[2, 5]).sel(step=2)
    assert (run.w_variance + run.w_variance_uncertainty > least).all()


def test_the_steps_before_an_overshoot_keep_their_moments():
    run = wells(1.4, 1.2).replace(initial=0.0).evolve(SAMPLE, steps=[1, 4])
    assert_covers(run.sel(step=1), "w_variance", (1.2 * 1.4) ** 2, 0.5)
    assert np.isinf(run.w_variance_uncertainty.sel(step=4))


@pytest.mark.slow
def test_a_later_explosion_does_not_hide_an_early_error():
    model = model_of(lambda w, x: x - w - w**3, mf.Independent(x=mf.Normal(std=1.5)), 1.6, 0.0)
    run = model.evolve(mf.KramersMoyal(), steps=[1, 4])
    assert_covers(run.sel(step=1), "w_variance", (1.6 * 1.5) ** 2, 10)


@pytest.mark.slow
def test_a_blow_up_is_found_where_data_are_too_dear_for_the_pilot():
    data = mf.Independent(x=stats.t(6, loc=np.zeros(5)))
    model = model_of(lambda w, x: w - w**3 + x, data, 0.87, np.full(5, 0.1))
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        model.stationary(SAMPLE)
    assert np.isinf(model.stationary(mf.PerturbativeOU()).w_mean_uncertainty).all()


@pytest.mark.slow
def test_a_grid_that_a_heavy_tail_has_spoilt_does_not_hide_the_blow_ups():
    # One datum in 300,000 is past 400, and from there the cubic overshoots for good.
    model = model_of(lambda w, x: x - w - w**3, mf.Independent(x=stats.t(2)), 0.04, 0.1)
    run = model.evolve(mf.MasterEquation(), steps=[9, 27, 107])
    assert np.isinf(run.w_mean_uncertainty).all()


def test_a_missed_outlier_in_the_step_before_it_overshoots_for_good():
    rows = np.append(np.random.default_rng(0).normal(size=50_000), 250)
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.2, 0.0)
    first = 0.2 * rows
    truth = np.var(0.8 * first - 0.2 * first**3) + np.var(first)
    run = model.evolve(SAMPLE, steps=[2, 5, 20]).sel(step=2)
    assert run.w_variance < 1e-3 * truth
    assert_covers(run, "w_variance", truth)


@pytest.mark.slow
def test_a_blow_up_that_the_sample_does_not_meet_is_reported():
    data = mf.Independent(x=mf.Normal(std=np.ones(3)))
    gain = 0.2
    rng = np.random.default_rng(0)
    w = np.zeros(100_000)
    with np.errstate(all="ignore"):
        for _ in range(500):
            w += gain * (2.4 * rng.normal(size=w.size) - w**3)
    assert 0 < np.isnan(w).sum() < 50
    model = model_of(lambda w, x: 2.4 * x - w**3, data, gain, np.zeros(3))
    with warns("steps overshoot"):
        law = model.stationary(mf.MonteCarlo(members=32, seed=0))
    assert np.isinf([law.w_mean_uncertainty, law.w_variance_uncertainty]).all()
    with warns("steps overshoot"):
        law = model.replace(schedule=mf.Constant(0.9 * gain)).stationary()
    assert np.isfinite(law.w_variance).all()
    assert np.isinf([law.w_mean_uncertainty, law.w_variance_uncertainty]).all()
    assert not codes(model.replace(schedule=mf.Constant(gain / 2)).stationary())


def test_a_start_that_would_overshoot_at_a_higher_gain_is_no_blow_up():
    model = model_of(lambda w, x: x - w - w**3, coin([-0.1, 0.1]), 0.1, 4.2)
    assert not codes(model.stationary(mf.MonteCarlo(seed=0)))


@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
@pytest.mark.parametrize("read", [np.positive, pytest.param(float, marks=pytest.mark.slow)])
def test_rare_jumps_to_where_steps_overshoot_are_reported(read):
    """Past |w| = 4 each step of this rule is larger than the last, and z**2 has no bound."""
    rule = mf.rule(lambda w, z: z**2 - 1 - w - read(w) * w * w)
    model = mf.Ensemble(rule, mf.Independent(z=mf.Normal()), mf.Constant(0.12), initial=0)
    with pytest.warns(mf.AccuracyWarning, match="its steps overshoot"):
        model.stationary(mf.MasterEquation())


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.MasterEquation(), mf.Auto()])
def test_a_rule_that_is_no_polynomial_can_overshoot_too(method):
    """Steps grow once |w| > (2 - gain) / (2 gain), and z**2 has no bound."""
    rule = mf.rule(lambda w, z: z**2 - 1 - w - 2 * w * abs(w))
    model = mf.Ensemble(rule, mf.Independent(z=mf.Normal()), 0.17, initial=0)
    with warns("its steps overshoot"):
        assert model.stationary(method).w_variance_uncertainty == np.inf
