"""Moments that a heavy tail or a pole makes infinite."""

import numpy as np
import pytest
from accuracy.covering import METHODS, SAMPLE, assert_covers, codes, slow
from scipy import stats

import masterflow as mf
from support import model_of, relaxation

pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")


@pytest.mark.parametrize("method", [slow(mf.Auto()), *METHODS[1:]], ids=repr)
def test_a_pole_in_the_bulk(method):
    observe = {"f": lambda w: 1 / abs(w), "g": lambda w: 1 / (1 + w**2)}
    run = relaxation(initial=1e-3).evolve(method, steps=[100], observe=observe)
    assert run.f_mean_uncertainty == np.inf
    assert np.isfinite(run.g_mean_uncertainty)
    assert np.isfinite(run.w_variance_uncertainty)


@pytest.mark.parametrize("seed", range(3))
def test_a_variance_that_the_data_make_infinite(seed):
    observe = {"f": lambda w: np.tanh(w), "g": lambda w: w**2}
    model = relaxation(mf.Independent(x=stats.t(2)))
    run = model.evolve(mf.MonteCarlo(seed=seed), steps=[0, 50], observe=observe)
    assert run.w_variance_uncertainty.values.tolist() == [0, np.inf]
    assert run.g_mean_uncertainty.values.tolist() == [0, np.inf]
    assert np.isfinite(run.f_variance_uncertainty).all()


def test_a_rule_that_clips_a_heavy_tail_has_all_moments():
    model = model_of(lambda w, x: np.clip(x - w, -1, 1), mf.Independent(x=stats.cauchy()))
    run = model.evolve(SAMPLE, steps=[50])
    assert run.w_variance_uncertainty < 0.15 * run.w_variance
    assert not codes(run)


@pytest.mark.slow
def test_a_mean_that_a_few_members_dominate():
    data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal(std=0.5))
    model = mf.Ensemble(mf.rules.lms, data, 0.2, initial=np.ones(10))
    asked = {"steps": [500], "observe": {"f": lambda w: w @ w / 2}}
    square = 10.0
    for _ in range(500):
        square = (1 - 0.4 + 12 * 0.04) * square + 0.04 * 0.25 * 10
    assert_covers(model.evolve(mf.MonteCarlo(members=4000, seed=0), **asked), "f_mean", square / 2)
    assert model.evolve(**asked).f_mean.item() == pytest.approx(square / 2, rel=1e-9)
