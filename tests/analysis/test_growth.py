"""Simulated growth rates, against exact ones and plain loops."""

import numpy as np
import pytest
import scipy
import xarray as xr
from local_models import (
    FEATURES,
    TRANSITIONS,
    coloured_line,
    product_valley,
    trace_learning,
    white_growth,
    white_lms,
)

import masterflow as mf
from masterflow.analysis import stability_limit, tail_index
from support import baird, heavy_ball, scalar_lms

SLOW = pytest.mark.slow


def assert_covers(root, truth, rel):
    assert abs(root - truth) <= root.uncertainty <= rel * truth


def test_the_almost_sure_limit_of_ten_weights(tmp_path):
    limit = stability_limit(white_lms(0.1, 10), moment=0)
    assert_covers(limit, white_growth(10, 0), 0.01)
    limit.to_netcdf(tmp_path / "limit.nc")
    xr.testing.assert_identical(xr.load_dataarray(tmp_path / "limit.nc"), limit)


@pytest.mark.parametrize(
    ("gain", "index"), [(0.17, 1.4916), pytest.param(0.15, 4.54139, marks=SLOW)]
)
def test_the_tail_index_of_ten_weights(gain, index):
    assert white_growth(10, index) == pytest.approx(gain, rel=1e-5)
    assert_covers(tail_index(white_lms(gain, 10)), index, 0.03)


@SLOW
def test_the_index_is_2_at_the_exact_limit_of_the_variance():
    """With unequal inputs, some of them slow or silent; a minibatch; and momentum."""
    model = white_lms(0.1, 8, np.array([1, 1, 0.8, 0.5, 0.3, 0.05, 1e-3, 0]))
    model = model.replace(rule=model.rule.minibatch(2).with_momentum(0.5))
    gain = stability_limit(model).item()
    assert_covers(tail_index(model.replace(schedule=gain)), 2, 0.1)


def test_exact_roots_have_an_uncertainty_too():
    assert_covers(stability_limit(scalar_lms(0.1)), 1 / 6, 1e-5)
    assert tail_index(scalar_lms(0.1)).uncertainty < 1e-3


def test_a_sampled_average_enters_the_uncertainty_of_an_exact_limit():
    """NLMS with white inputs multiplies E |v|^2 by 1 - (2 a - a^2) / size."""
    model = white_lms(0.1, 12).replace(rule=mf.rule(lambda w, x: -(w @ x) * x / (x @ x)))
    with pytest.warns(mf.AccuracyWarning, match="did not converge"):
        assert_covers(stability_limit(model), 2, 0.02)


def test_noise_that_is_only_added_leaves_the_limit_of_the_mean():
    assert_covers(stability_limit(heavy_ball(), moment=0), 3.8, 0.01)


def test_a_mean_that_grows_has_no_stable_gain():
    assert stability_limit(baird(), moment=0) == 0
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        tail_index(baird())


def test_a_light_tail_is_refused():
    with pytest.raises(mf.UnsupportedError, match="too rare"):
        tail_index(white_lms(0.02, 10))


def test_a_direction_that_no_step_reads_is_left_out():
    """This is LMS with one weight."""
    data = mf.Independent(u=mf.Normal(), y=mf.Normal()).derive(x=lambda u: u * np.array([0.6, 0.8]))
    model = mf.Ensemble(mf.rules.lms, data, 0.1, initial=np.zeros(2))
    assert_covers(stability_limit(model, moment=0), 2.4212, 0.02)


def test_a_direction_that_is_seldom_visited_is_covered():
    rows = mf.Independent(i=mf.Discrete([0, 1], probabilities=[0.99999, 1e-5]), y=mf.Normal())
    data = rows.derive(x=lambda i: np.diag([1.0, 2])[i])
    with pytest.warns(mf.AccuracyWarning, match="may be off"):
        limit = stability_limit(mf.Ensemble(mf.rules.lms, data, 0.1, initial=[0, 0]), moment=0)
    assert abs(limit - 0.5) <= limit.uncertainty * (1 + 1e-6)


def test_an_index_that_rare_outliers_decide_is_refused():
    sizes = mf.Discrete([1, 100], probabilities=[1 - 1e-6, 1e-6])
    data = mf.Independent(u=mf.Normal(std=np.ones(2)), s=sizes, y=mf.Normal())
    model = mf.Ensemble(mf.rules.lms, data.derive(x=lambda u, s: u * s), 0.45, initial=[0, 0])
    with pytest.raises(mf.UnsupportedError, match="too rare"):
        tail_index(model)


def test_the_linearisation_on_a_noisy_valley_has_only_a_limit_of_the_mean():
    model = product_valley(0.1, 0.1, (1, 1))
    for tool in stability_limit, tail_index:
        with pytest.raises(mf.UnsupportedError, match="valley of minima"):
            tool(model)
    with pytest.warns(mf.AccuracyWarning, match="linearisation"):
        assert stability_limit(model, moment="mean") == pytest.approx(1)
    with pytest.warns(mf.AccuracyWarning, match="linearisation"):
        assert stability_limit(product_valley(0.1, 0, (1, 1))) == pytest.approx(1)


def growth_of_runs(step, size, runs, steps):
    """The mean and standard error of the growth of log |v|, after as many steps of burn-in."""
    v = np.random.default_rng(1).normal(size=(runs, size))
    total = np.zeros(runs)
    for n in range(2 * steps):
        v = step(n, v)
        length = np.linalg.norm(v, axis=1)
        v /= length[:, None]
        total += np.log(length) * (n >= steps)
    return total.mean(), total.std() / runs**0.5


def assert_changes_sign(limit, growth):
    assert limit.uncertainty < 0.05 * limit
    below, error = growth(0.92 * limit.item())
    assert below < -4 * error
    above, error = growth(1.08 * limit.item())
    assert above > 4 * error


@SLOW
def test_a_long_coloured_delay_line():
    taps, runs, steps = 256, 48, 20_000
    noise = np.random.default_rng(0).normal(size=(runs, 2 * steps + taps))
    signal = scipy.signal.lfilter([0.6], [1, -0.8], noise)

    def growth(gain):
        def step(n, v):
            x = signal[:, n : n + taps]
            return v - gain * x * np.vecdot(x, v)[:, None]

        return growth_of_runs(step, taps, runs, steps)

    assert_changes_sign(stability_limit(coloured_line(1e-3, taps), moment=0), growth)


@SLOW
def test_an_eligibility_trace():
    def growth(gain, runs=200):
        rng = np.random.default_rng(0)
        state = np.zeros(runs, int)
        z = np.zeros((runs, 2))

        def step(_, v):
            following = (rng.random((runs, 1)) > TRANSITIONS[state].cumsum(axis=1)[:, :2]).sum(1)
            z[:] = 0.63 * z + FEATURES[state]
            error = np.vecdot(0.9 * FEATURES[following] - FEATURES[state], v)
            state[:] = following
            return v + gain * error[:, None] * z

        return growth_of_runs(step, 2, runs, 1000)

    assert_changes_sign(stability_limit(trace_learning(0.1), moment=0), growth)
