import _thread
import json
import signal
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import masterflow as mf
from masterflow._backend import lane_kernel
from support import (
    NO_DATA,
    assert_mean,
    assert_within_errors,
    baird,
    coin,
    model_of,
    paths,
    relaxation,
    scalar_lms,
    simulation,
)


@pytest.mark.filterwarnings("ignore:A few members")
def test_bairds_counterexample():
    """Q is linear in w, so the mean follows the mean matrix. It grows to 335 in the last weight."""
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2
    step = np.eye(8) + 0.01 * features.T @ (0.99 * features[6] - features) / 7
    mean = np.linalg.matrix_power(step, 1000) @ [1, 1, 1, 1, 1, 1, 10, 1]
    assert round(mean[-1]) == 335
    assert_mean(baird().evolve(simulation(), steps=[1000]), "w", mean)


def test_lms_runs_in_discrete_time():
    """A step takes E v to 0.8 E v, and E v^2 to 0.72 E v^2 + 0.01.

    A Poisson clock would give the mean 0.368 for 0.328, and the variance 0.138 for 0.115.
    """
    mean = 0.8**5
    variance = 0.72**5 + 0.01 * (1 - 0.72**5) / (1 - 0.72) - mean**2
    observe = {"square": lambda v: (v - mean) ** 2}
    run = scalar_lms(0.05, 1.0).evolve(simulation(400_000), steps=[5], observe=observe)
    assert_mean(run, "v", mean)
    assert_within_errors(run.v_variance, variance, run.square_mean_stderr)


def test_the_seed_alone_fixes_the_bits():
    request = {"steps": [3, 200], "bins": {"w": 7}, "covariance": True}
    runs = [
        relaxation().evolve(simulation(10_001, threads=n, paths=10_001), **request)
        for n in (1, 2, 3)
    ]
    for run in runs[1:]:
        xr.testing.assert_equal(run, runs[0])
    assert len(np.unique(runs[0].w_paths[-1])) == 10_001
    assert_within_errors(runs[0].w_variance[-1], 1 / 19, np.sqrt(2 / 10_000) / 19)
    every_step = relaxation().evolve(simulation(10_001), steps=200).sel(step=[3, 200])
    xr.testing.assert_equal(every_step.w_variance, runs[0].w_variance)
    np.testing.assert_array_equal(paths(relaxation(), [3, 200], members=5), runs[0].w_paths[:, :5])
    assert relaxation().evolve(simulation(seed=1), steps=[3]).w_mean != runs[0].w_mean[0]


def test_a_drawn_seed_is_recorded():
    first, other = (relaxation().evolve(mf.MonteCarlo(members=9), steps=3) for _ in range(2))
    seed = json.loads(first.runs)[0]["seed"]
    xr.testing.assert_equal(
        relaxation().evolve(mf.MonteCarlo(members=9, seed=seed), steps=3), first
    )
    assert not first.equals(other)


def test_statistics_are_those_of_the_paths():
    model = relaxation(
        mf.Independent(x=mf.Normal(mean=[1e8, 0])), 0.3, mf.Uniform(low=[1e8, 0], high=[1e8 + 1, 1])
    )
    edges = {"w_0": 1e8 + np.array([-1, 0, 0.5, 1]), "w_1": [-0.5, 0, 0.2]}
    run = model.evolve(simulation(700, paths=700), steps=9, covariance=True, bins=edges)
    for step, w in zip(run.step, run.w_paths.values, strict=True):
        own = run.sel(step=step)
        np.testing.assert_allclose(own.w_mean, w.mean(axis=0), rtol=1e-13)
        np.testing.assert_allclose(own.covariance, np.cov((w - [1e8, 0]).T), atol=1e-8)
        np.testing.assert_allclose(own.w_mean_stderr, scipy.stats.sem(w), rtol=1e-7)
        counts = np.histogram2d(*w.T, list(edges.values()))[0]
        np.testing.assert_allclose(own.probability, counts / 700)
        np.testing.assert_allclose(own.outside, 1 - counts.sum() / 700)


def test_a_sweep_compiles_once():
    def run(gain, leak, std):
        rule = mf.rule(lambda w, x, *, leak: x - leak * np.tanh(w) ** 7).bind(leak=leak)
        return model_of(rule, mf.Independent(x=mf.Normal(std=std)), gain).evolve(
            simulation(9), steps=3
        )

    before = lane_kernel._compiled.cache_info().misses
    result = mf.sweep(run, {"gain": [0.1, 1.0], "leak": [0.0, 1.0, 2.0], "std": [1.0, 2.0]})
    assert lane_kernel._compiled.cache_info().misses == before + 1
    assert len(np.unique(result.w_variance.sel(step=3))) == 12


@pytest.mark.slow
def test_memory_does_not_grow_with_members_times_steps():
    tracemalloc.start()
    relaxation().evolve(simulation(100_000, threads=2), steps=300, bins={"w": [-1, 0, 1]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * (100_000 * 300 * 8)


def test_overflow_is_counted_and_nobody_is_dropped():
    with pytest.warns(mf.AccuracyWarning, match="inf or NaN at step|heavy") as caught:
        run = scalar_lms(1.0).evolve(
            simulation(500, paths=500), steps=1900, bins={"v": [-np.inf, np.inf]}
        )
    broken = ~np.isfinite(run.v_paths.values)
    step, member = np.argwhere(broken)[0]
    assert sum(f"step {step}, in member {member}:" in str(x.message) for x in caught) == 1
    np.testing.assert_array_equal([run.diverged, run.outside], [broken.mean(axis=1)] * 2)
    assert 0 < run.diverged[step] < run.diverged[-1]
    assert run.v_mean[step:].isnull().all()
    assert run.v_mean[:step].notnull().all()


def test_a_nan_is_located_between_recorded_steps():
    data = mf.Empirical({"x": [0.0, 1.0], "y": [1.0, 1.0]}, weights=[1, 20_000])
    model = model_of(mf.rules.nlms, data)
    with pytest.warns(mf.AccuracyWarning):
        step, member = np.argwhere(np.isnan(paths(model, 300, members=600)))[0]
    with pytest.warns(mf.AccuracyWarning, match=f"step {step}, in member {member}:"):
        model.evolve(simulation(600), steps=[300])


def test_a_wall_does_not_hide_a_nan():
    with pytest.warns(mf.AccuracyWarning, match="step 1, in member 0"):
        model_of(lambda w: w / w, projection=mf.Box(low=-1, high=1)).evolve(simulation(), steps=2)


def test_an_observable_that_is_nan_is_named():
    with pytest.warns(mf.AccuracyWarning, match="observable root"):
        relaxation().evolve(simulation(), steps=2, observe={"root": lambda w: np.sqrt(w)})


def test_running_mean_of_cauchy_samples():
    model = relaxation(mf.Independent(x=scipy.stats.cauchy()), mf.PowerLaw(1))
    with pytest.warns(mf.AccuracyWarning, match="A few members dominate"):
        run = model.evolve(simulation(), steps=[100], bins={"w": [-np.inf, -1, 0, 1, np.inf]})
    assert_within_errors(run.probability, 0.25, np.sqrt(0.25 * 0.75 / 4000))
    with pytest.warns(mf.AccuracyWarning, match="A few members dominate"):
        automatic = model.evolve(simulation(), steps=[100], bins={"w": 400}).isel(step=0)
    assert np.ptp(automatic.w.values) < 100
    for theory in (mf.FluidLimit(), mf.PerturbativeOU()):
        with pytest.raises(mf.UnsupportedError, match=r"infinite.*MonteCarlo"):
            model.evolve(theory, steps=100)


def test_ten_steps_of_a_tenth_reach_zero():
    model = model_of(lambda w: 1.0, NO_DATA, 0.1, -1)
    assert -1e-15 < paths(model, [10]).max() < 0
    assert model.evolve(simulation(), steps=[10], bins={"w": [-1, 0, 1]}).probability[0, 1] == 1
    assert model.first_passage(simulation(), leaves={"w": (-2, 0)}, steps=20).passage_mean == 10


WALK = model_of(lambda w, x: x, coin([1, -1], [2 / 3, 1 / 3]), 0.1, 0.1)


def test_gamblers_ruin():
    request = {"leaves": {"w": (0, 0.4)}, "steps": 200, "observe": {"won": lambda w: w > 0.2}}
    run = WALK.first_passage(simulation(40_000, threads=2, paths=3), **request)
    assert_mean(run, "passage", 17 / 5)
    assert_mean(run, "won", 8 / 15)
    inside = np.diag([2 / 3] * 2, 1) + np.diag([1 / 3] * 2, -1)
    survival = np.array([np.linalg.matrix_power(inside, n)[0].sum() for n in range(8)])
    assert_within_errors(run.survival[:8], survival, np.sqrt(survival * (1 - survival) / 40_000))
    assert (run.passage_probability, run.censored) == (1, 0)
    xr.testing.assert_equal(
        run, WALK.first_passage(simulation(40_000, threads=1, paths=3), **request)
    )


def test_passage_times_are_those_of_the_paths():
    model = relaxation(initial=[0, 0.1])
    observe = {"radius": lambda w: np.linalg.norm(w)}
    radius = np.linalg.norm(paths(model, 3000, members=100), axis=-1)
    times = (radius >= 0.7).argmax(axis=0)
    run = model.first_passage(
        simulation(100), leaves={"radius": (-1, 0.7)}, steps=[3000], observe=observe
    )
    np.testing.assert_allclose(
        [run.passage_mean, run.passage_variance], [times.mean(), times.var(ddof=1)]
    )
    np.testing.assert_allclose(run.radius_mean, radius[times, np.arange(100)].mean())


def test_censored_passages_have_no_mean():
    with pytest.warns(mf.AccuracyWarning, match="still inside after 1 steps"):
        run = WALK.first_passage(simulation(), leaves={"w": (0, 0.4)}, steps=1)
    assert np.isnan([run.passage_mean, run.passage_variance]).all()
    assert run.censored + run.passage_probability == pytest.approx(1)
    assert run.w_mean == pytest.approx(0)
    with pytest.raises(mf.UnsupportedError, match="needs `steps`"):
        WALK.first_passage(simulation(), leaves={"w": (0, 0.4)})


def test_a_start_outside_has_left_and_a_nan_has_not():
    outside = WALK.first_passage(simulation(), leaves={"w": (0.1, 1)}, steps=5)
    assert outside.passage_mean == outside.passage_mean_uncertainty == 0
    with pytest.warns(mf.AccuracyWarning, match="step 1, in member 0"):
        run = model_of(lambda w: w / w).first_passage(simulation(), leaves={"w": (-1, 1)}, steps=5)
    assert np.isnan([run.passage_mean, run.passage_probability]).all()


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_ctrl_c_stops_a_run_that_would_take_days(threads):
    before = threading.active_count()
    timer = threading.Timer(0.5, _thread.interrupt_main)
    # A process that was started in the background inherits an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        relaxation().evolve(simulation(threads=threads), steps=[10**12])
    timer.join()
    signal.signal(signal.SIGINT, previous)
    assert threading.active_count() <= before + 1  # tqdm keeps one monitor


@pytest.mark.parametrize("progress", [True, False])
def test_progress_bar(progress, capsys):
    relaxation().evolve(simulation(progress=progress), steps=10)
    assert ("100%" in capsys.readouterr().err) == progress
