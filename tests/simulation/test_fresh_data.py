"""An observable of independent data is averaged over many, and keeps its meaning."""

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import assert_within_errors, relaxation, simulation

STEPS = [2_000]
SPREAD = 1 / 19  # the variance of w by then
ERROR = {"f": lambda w, x: (x - w) ** 2}


def test_the_mean_is_sharper_and_the_variance_is_that_of_one_datum():
    run = relaxation().evolve(simulation(2000), steps=STEPS, observe=ERROR)
    # x - w is normal, so its square has the mean s and the variance 2 s^2.
    assert_within_errors(run.f_mean, 1 + SPREAD, run.f_mean_stderr)
    assert_within_errors(run.f_variance, 2 * (1 + SPREAD) ** 2, run.f_variance_uncertainty / 2)
    assert run.f_mean_stderr < np.sqrt(run.f_variance / 2000) / 5


@pytest.mark.slow
def test_the_standard_errors_are_the_scatter_between_seeds():
    runs = [
        relaxation().evolve(simulation(64, seed=k), steps=STEPS, observe=ERROR) for k in range(50)
    ]
    runs = xr.concat(runs, "seed")
    for scatter, claimed in [
        (runs.f_mean.std(), runs.f_mean_stderr.mean()),
        (runs.f_variance.std(), runs.f_variance_uncertainty.mean() / 2),
    ]:
        assert abs(scatter / claimed - 1) < 3.5 / np.sqrt(2 * 50)


def test_paths_and_bins_see_the_datum_that_the_step_uses():
    edges = np.linspace(-3, 3, 7)
    run = relaxation().evolve(
        simulation(64, paths=64),
        steps=[2_000, 2_001],
        observe={"f": lambda x: x},
        bins={"f": edges},
    )
    w, later = run.w_paths.values
    x = run.f_paths.values[0]
    np.testing.assert_allclose(later, w + 0.1 * (x - w), atol=1e-14)
    np.testing.assert_allclose(run.probability[0], np.histogram(x, edges)[0] / 64)


def test_the_weights_do_not_depend_on_what_is_observed():
    plain, observed = (
        relaxation().evolve(simulation(64), steps=STEPS, observe=x) for x in ({}, ERROR)
    )
    xr.testing.assert_equal(plain.w_mean, observed.w_mean)


def test_data_with_a_memory_are_not_drawn_afresh():
    data = mf.Independent(z=mf.Normal()).filtered("z", b=[0.6], a=[1, -0.8], name="x")
    run = relaxation(data).evolve(simulation(), steps=[300], observe={"f": lambda w, x: w * x})
    # E w x = a sum over k of (1 - a)^k 0.8^(k + 1); with fresh data it would be 0.
    assert_within_errors(run.f_mean, 0.08 / (1 - 0.72), run.f_mean_stderr)
