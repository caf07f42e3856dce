"""Progress; and work on threads, on spawned processes and on a Dask cluster."""

import _thread
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from masterflow import _tasks
from support import (
    NOISE,
    model_of,
    relaxation,
    scalar_lms,
    simulation,
    temporal_difference,
)


@pytest.fixture(scope="module")
def client():
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class PicklingPool(ThreadPoolExecutor):
    """Copies tasks and results as a pool of processes does, but starts at once."""

    def submit(self, *call):
        function, *arguments = pickle.loads(pickle.dumps(call))
        return super().submit(lambda: pickle.loads(pickle.dumps(function(*arguments))))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("threads", marks=pytest.mark.slow),
        "pickling",
        pytest.param("processes", marks=pytest.mark.slow),
        pytest.param("dask", marks=pytest.mark.slow),
    ],
)
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    elif request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool
    else:
        with (PicklingPool if request.param == "pickling" else ThreadPoolExecutor)(2) as pool:
            yield pool


def assert_same_bits(ask, executor, **options):
    alone = ask(simulation(1001, **options))
    xr.testing.assert_identical(alone, ask(simulation(1001, executor=executor, **options)))
    xr.testing.assert_equal(alone, ask(simulation(1001, threads=1, **options)))


@pytest.mark.parametrize("is_terminal", [pytest.param(True, marks=pytest.mark.slow), False])
def test_long_work_shows_on_a_terminal_and_not_in_a_log(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(_tasks, "_SECONDS_BEFORE_BAR", 0)
    _tasks.watched(time.sleep)(1.2 if is_terminal else 0)
    assert ("working" in capsys.readouterr().err) == is_terminal
    relaxation().evolve(mf.MonteCarlo(), steps=1)
    assert ("MonteCarlo" in capsys.readouterr().err) == is_terminal


def test_every_verb_gives_the_same_bits(executor):
    model = temporal_difference(0.1)
    observe = {"square": lambda w: w * w}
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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
def test_a_rule_that_reads_a_dict_and_calls_scipy(executor):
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


def test_warnings_come_back_with_their_point(executor):
    def run(rate, is_quiet):
        rule = mf.rule(lambda w, x: w + x)
        data = mf.Independent(x=mf.Normal())
        model = mf.Ensemble(rule, data, mf.Constant(rate), initial=1)
        with warnings.catch_warnings():
            if is_quiet:
                warnings.simplefilter("ignore", mf.AccuracyWarning)
            return model.evolve(mf.MonteCarlo(seed=0, members=50), steps=[2000])

    with pytest.warns(mf.AccuracyWarning) as caught:
        mf.sweep(run, {"rate": [1.0], "is_quiet": [False]}, executor=executor)
    (message,) = (str(x.message) for x in caught)
    assert "inf or NaN" in message
    assert "rate=1.0" in message
    mf.sweep(run, {"rate": [1.0], "is_quiet": [True]}, executor=executor)


def test_equal_points_are_each_run(executor):
    draws = mf.sweep(lambda k: np.random.default_rng().random(), {"k": [0, 0]}, executor=executor)
    assert draws[0] != draws[1]


def test_one_executor_for_a_sweep_and_its_ensembles(executor):
    method = simulation(600, executor=executor)
    model = relaxation()
    result = mf.sweep(
        lambda n: model.evolve(method, steps=[n]), {"n": [3, 3, 3]}, executor=executor
    )
    np.testing.assert_array_equal(result.w_mean[0], model.evolve(method, steps=[3]).w_mean)
    assert pickle.loads(pickle.dumps(method)) == simulation(600)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
def test_a_killed_worker_changes_no_bit(client, tmp_path):
    home = os.getpid()
    mark = tmp_path / "killed"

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


@pytest.mark.slow
def test_a_client_is_no_executor(client):
    with pytest.raises(mf.ModelError, match=r"client.get_executor\(\)"):
        mf.MonteCarlo(executor=client)
    with pytest.raises(mf.ModelError, match="got 2"):
        mf.sweep(lambda a: a, {"a": [1]}, executor=2)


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


def test_an_error_with_what_cannot_be_pickled_keeps_its_class(executor):
    def point(a):
        error = ValueError("locked")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(ValueError, match="locked"):
        mf.sweep(point, {"a": [1]}, executor=executor)


@pytest.mark.slow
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
