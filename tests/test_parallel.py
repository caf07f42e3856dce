"""Sweeps and ensembles on threads, on spawned processes and on a Dask cluster."""

import _thread
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from support import NOISE, model_of, relaxation, scalar_lms, simulation, temporal_difference


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    elif request.param == "threads":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool


def assert_same_bits(ask, executor, **options):
    alone, shared = (ask(simulation(1001, executor=x, **options)) for x in (None, executor))
    xr.testing.assert_identical(alone, shared)
    xr.testing.assert_equal(alone, ask(simulation(1001, threads=1, **options)))


def test_every_verb_gives_the_same_bits(executor):
    model, observe = temporal_difference(0.1), {"square": lambda w: w * w}
    for ask in (
        lambda by: model.evolve(by, steps=40, observe=observe, bins={"square": 7}),
        lambda by: model.stationary(by, observe=observe),
        lambda by: model.first_passage(by, leaves={"w": (-1, 0.2)}, steps=[10, 5000]),
    ):
        assert_same_bits(ask, executor, paths=2)


def test_a_member_that_diverges_on_a_worker_is_reported(executor):
    with pytest.warns(mf.AccuracyWarning, match="inf or NaN at step"):
        scalar_lms(3.0).evolve(simulation(600, executor=executor), steps=[2000])
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        scalar_lms(3.0).stationary(simulation(600, executor=executor))


@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
def test_b8_a_rule_that_reads_a_dict_and_calls_scipy(executor):
    settings = {"leak": 0.5}
    rule = mf.rule(lambda w, x: scipy.stats.norm.cdf(x) - settings["leak"] * w)

    def model(rate):
        return mf.Ensemble(rule, mf.Independent(x=mf.Normal()), mf.Constant(rate), initial=0)

    def run(rate):
        return model(rate).evolve(mf.MonteCarlo(members=40, seed=0), steps=3)

    serial = mf.sweep(run, {"rate": [0.1, 0.2, 0.4]})
    xr.testing.assert_identical(mf.sweep(run, {"rate": [0.1, 0.2, 0.4]}, executor=executor), serial)
    shared = model(0.2).evolve(simulation(40, executor=executor), steps=3)
    np.testing.assert_array_equal(shared.w_mean, serial.w_mean.sel(rate=0.2))


@pytest.mark.parametrize("is_serial", [False, True])
def test_failed_points_are_named_and_finished_ones_kept(executor, is_serial):
    def root(a, b):
        if a == 2:
            raise KeyError(b)
        return a * b

    with pytest.raises(KeyError, match="10") as caught:
        mf.sweep(root, {"a": [1, 2, 3], "b": [10, 20]}, executor=None if is_serial else executor)
    notes = " ".join(caught.value.__notes__)
    assert all(text in notes for text in ("a=2, b=10", "a=2, b=20: KeyError", "4 of 6"))
    np.testing.assert_array_equal(caught.value.finished, [[10, 20], [np.nan, np.nan], [30, 60]])


def test_ctrl_c_keeps_the_finished_datasets():
    def run(rate):
        if rate == 0.2:
            raise KeyboardInterrupt
        return relaxation(gain=rate).stationary(mf.PerturbativeOU())

    with pytest.raises(KeyboardInterrupt) as caught:
        mf.sweep(run, {"rate": [0.1, 0.2, 0.3]})
    np.testing.assert_allclose(caught.value.finished.w_variance, [0.05, np.nan, np.nan])
    assert caught.value.finished.masterflow_schema == 1


def test_warnings_come_back_with_their_point(executor):
    def run(rate, is_quiet):
        rule, data = mf.rule(lambda w, x: w + x), mf.Independent(x=mf.Normal())
        model = mf.Ensemble(rule, data, mf.Constant(rate), initial=1)
        with warnings.catch_warnings():
            if is_quiet:
                warnings.simplefilter("ignore", mf.AccuracyWarning)
            return model.evolve(mf.MonteCarlo(seed=0, members=50), steps=[2000])

    with pytest.warns(mf.AccuracyWarning) as caught:
        mf.sweep(run, {"rate": [1.0], "is_quiet": [False]}, executor=executor)
    assert ["inf or NaN" in str(x.message) and "rate=1.0" in str(x.message) for x in caught] == [
        True
    ]
    mf.sweep(run, {"rate": [1.0], "is_quiet": [True]}, executor=executor)


def test_equal_points_are_each_run(executor):
    draws = mf.sweep(lambda k: np.random.default_rng().random(), {"k": [0, 0]}, executor=executor)
    assert draws[0] != draws[1]


def test_one_executor_for_a_sweep_and_its_ensembles(executor):
    method, model = simulation(600, executor=executor), relaxation()
    result = mf.sweep(
        lambda n: model.evolve(method, steps=[n]), {"n": [3, 3, 3]}, executor=executor
    )
    np.testing.assert_array_equal(result.w_mean[0], model.evolve(method, steps=[3]).w_mean)
    assert pickle.loads(pickle.dumps(method)) == simulation(600)


@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
def test_a_killed_worker_changes_no_bit(client, tmp_path):
    home, mark = os.getpid(), tmp_path / "killed"

    def rule(w, x):
        if os.getpid() != home and w > 0.5 and not mark.exists():  # in the middle of a block
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return float(x) - w

    model = model_of(rule, NOISE)
    shared = model.evolve(simulation(1024, executor=client.get_executor()), steps=20)
    assert mark.exists()
    xr.testing.assert_identical(shared, model.evolve(simulation(1024), steps=20))
    client.wait_for_workers(2, timeout=120)


def test_another_threads_random_numbers_are_not_blamed_on_the_rule():
    def rule(w, x):
        time.sleep(0.001)  # lets the other thread in
        return x - w

    def draw():
        while not done.wait(0.0005):
            random.random()

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            run = model_of(rule, initial=1).evolve(mf.PerturbativeOU(), steps=[1])
        finally:
            done.set()
    assert run.w_mean == pytest.approx(0.9)


def test_a_sweep_shows_progress(capsys):
    mf.sweep(lambda a: a, {"a": [1, 2, 3]}, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_a_client_is_no_executor(client):
    with pytest.raises(mf.ModelError, match=r"client.get_executor\(\)"):
        mf.MonteCarlo(executor=client)
    with pytest.raises(mf.ModelError, match="got 2"):
        mf.sweep(lambda a: a, {"a": [1]}, executor=2)


@pytest.mark.parametrize("values", [range(10**9), itertools.count(), range(1001)])
def test_a_huge_sweep_is_refused_at_once(values):
    with pytest.raises(mf.UnsupportedError, match="1,000,000"):
        mf.sweep(lambda a, b: a, {"a": values, "b": range(1000)})


def test_an_error_comes_back_as_its_own_class(executor):
    class OwnError(Exception):
        def __init__(self, place, value):
            super().__init__(f"{value} at {place}")
            self.value = value

    def point(a):
        raise OwnError("the start", a)

    with pytest.raises(OwnError, match="7 at the start") as caught:
        mf.sweep(point, {"a": [7]}, executor=executor)
    assert caught.value.value == 7

    def nested(a):
        if a:
            raise ExceptionGroup("several", [OwnError("the end", a)])
        return a

    with pytest.raises(Exception, match="several") as caught:
        mf.sweep(nested, {"a": [1, 0]}, executor=executor)
    assert caught.value.finished[1] == 0


def test_ctrl_c_stops_the_workers(executor, tmp_path):
    """Without that, the pool would be busy for years."""

    def point(kind):
        (tmp_path / kind).touch()
        try:
            while kind == "loop":
                time.sleep(0.01)
            if kind != "quick":
                scalar_lms(0.01).evolve(simulation(64), steps=[10**13])
        finally:
            (tmp_path / kind).write_text("ended")
        return 1.0

    def interrupt():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        time.sleep(2)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        mf.sweep(point, {"kind": ["quick", "loop", "simulation", "queued"]}, executor=executor)
    np.testing.assert_array_equal(caught.value.finished, [1, np.nan, np.nan, np.nan])

    deadline = time.monotonic() + 60
    while not all(x.read_text() for x in tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert mf.sweep(lambda k: k, {"k": range(20)}, executor=executor).sum() == 190
