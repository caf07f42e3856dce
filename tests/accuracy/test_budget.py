"""What `Auto` works for, and when it stops. Its seconds are counted, so none of this is timed."""

import json
import os

import numpy as np
import pytest
import threadpoolctl
import xarray as xr

import masterflow as mf
from masterflow._simulation.workers import default_threads
from support import model_of, relaxation, simulation, warns

LOSS = {"f": lambda w: 5 + np.sum(np.log(np.cosh(w)))}


def saturating(size=4, gain=0.2):
    data = mf.Independent(x=mf.Normal(std=np.ones(size)))
    return model_of(lambda w, x: np.tanh(x - w), data, gain, np.ones(size))


def record(result):
    return json.loads(result.runs)[0]


def share(result):
    return (result.w_variance_uncertainty / result.w_variance).max()


@pytest.mark.slow
def test_the_parts_are_targets_if_keep_names_them_or_nothing_else_is_asked():
    model = saturating()
    auto = mf.Auto(rtol=0.005)
    loss_alone = model.evolve(auto, steps=[30], observe=LOSS)
    assert loss_alone.f_mean_uncertainty <= 0.005 * loss_alone.f_mean
    assert share(loss_alone) > 0.01
    assert share(model.evolve(auto, steps=[30], observe=LOSS, keep="w")) <= 0.005
    assert share(model.evolve(auto, steps=[30])) <= 0.005


def test_it_stops_at_its_aim():
    run = saturating().evolve(steps=[30])
    assert 0.007 < share(run) <= 0.01
    assert (run.method, record(run)["budget"]) == ("MonteCarlo", 3)
    assert record(run)["work"] < 1


@pytest.mark.slow
def test_it_stops_after_three_seconds_unless_a_target_is_past_five_percent():
    near, far = (saturating(20).evolve(steps=[x]) for x in (1_000, 12_000))
    assert 0.01 < share(near) <= 0.05
    assert 2.5 < record(near)["work"] < 3.1
    assert 0.04 < share(far) <= 0.05
    assert 4 < record(far)["work"] < 30


def test_seconds_get_no_extension():
    with warns(r"short of 10%,.* more `seconds`"):
        run = saturating(20).evolve(mf.Auto(seconds=0.3), steps=[3_000])
    assert record(run)["work"] <= 1.1 * record(run)["budget"] == 1.1 * 0.3


def test_what_cannot_fit_is_refused_at_once():
    model = model_of(mf.rule(lambda w, x: np.sign(x) - w).adam())
    with pytest.raises(mf.UnsupportedError, match="give Auto more `seconds`"):
        model.evolve(steps=[10**12])


@pytest.mark.parametrize("setting", [{"seconds": 0}, {"seconds": "3"}, {"rtol": -1}])
def test_bad_settings(setting):
    with pytest.raises(mf.ModelError, match=next(iter(setting))):
        mf.Auto(**setting)


def test_a_method_that_runs_out_of_memory_loses(monkeypatch):
    monkeypatch.setattr(mf.ExactMoments, "_solve", lambda *_: np.empty(2**55))
    law = relaxation().stationary()
    assert "ExactMoments(): It ran out of memory." in record(law)["tried"]
    assert law.w_variance == pytest.approx(1 / 19, rel=0.02)


def test_the_method_is_named_in_a_word():
    assert relaxation().stationary().method == "ExactMoments"
    assert relaxation().stationary(mf.PerturbativeOU()).method == "PerturbativeOU"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity on this system")
def test_threads_by_default(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for cores, asked, expected in [(4, None, 4), (1, None, 1), (4, "1", 1), (2, "8", 2)]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: set(range(cores)))
        if asked:
            monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert default_threads() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "question"),
    [
        ("evolve", {"steps": [10, 300], "observe": {"f": lambda w, x: (x - w) @ w}, "keep": "w"}),
        ("stationary", {}),
        ("first_passage", {"observe": LOSS, "leaves": {"f": (5.05, np.inf)}}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*short of rtol")
def test_the_same_bits_on_one_thread_and_on_two(monkeypatch, verb, question):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    runs = []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        runs.append(getattr(saturating(), verb)(mf.Auto(rtol=0.004, seconds=1.5), **question))
    xr.testing.assert_identical(*runs)


@pytest.mark.slow
def test_the_threads_of_blas_change_no_bit_and_are_given_back():
    import scipy.linalg  # noqa: F401  so that the limits reach its BLAS too

    mixing = np.random.default_rng(0).normal(size=(200, 200)) / 20
    covariance = mixing @ mixing.T
    runs = []
    for threads in (1, 2):
        with threadpoolctl.threadpool_limits(threads):
            before = threadpoolctl.threadpool_info()
            data = mf.Independent(
                x=mf.MultivariateNormal(mean=0, covariance=covariance), y=mf.Normal()
            )
            runs.append(mf.Ensemble(mf.rules.lms, data, 0.005, initial=np.ones(200)).stationary())
            assert threadpoolctl.threadpool_info() == before
    assert runs[0].method == "ExactMoments"
    xr.testing.assert_identical(*runs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*heavy_tail")
def test_an_event_that_the_first_members_miss_is_not_taken_for_impossible():
    model = saturating(20, 0.1)
    event = {"p": lambda w: w[0] > 0.4}
    true = model.evolve(simulation(100_000), steps=[200], observe=event, keep=()).p_mean.item()
    for seed in range(4):  # the pilot has some 64 members, and the chance is about 1 in 80
        run = model.evolve(mf.Auto(seed=seed, rtol=0.08), steps=[20_000], observe=event)
        assert abs(run.p_mean - true) < 2 * run.p_mean_uncertainty


@pytest.mark.slow
def test_a_survival_curve_gets_its_members_where_the_mean_time_is_out_of_reach():
    data = mf.Independent(x=mf.Normal(std=np.ones(3)))
    model = model_of(lambda w, x: x - 0.05, data, 0.1, np.zeros(3))
    with warns("still inside"):
        run = model.first_passage(leaves={"w_0": (-np.inf, 1)}, steps=200)
    walks = np.random.default_rng(0).normal(-0.005, 0.1, (40_000, 200)).cumsum(axis=1)
    true = np.mean(walks.max(axis=1) < 1)
    assert abs(run.survival[-1] - true) < 4 * np.sqrt(true * (1 - true) / 3_000)


@pytest.mark.slow
def test_a_theory_without_a_rival_is_tried_though_it_states_too_high_a_cost():
    data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal(std=0.3))
    model = model_of(mf.rules.lms.signed(), data, 3e-6, np.ones(10))
    # Each weight is pulled back at the rate 2 / (pi sigma), and jumps by 1.
    assert model.stationary().w_variance.values == pytest.approx(3e-6 * np.pi * 0.3 / 4, rel=0.01)


def test_nothing_need_be_kept():
    assert not saturating().evolve(steps=10, keep=()).diverged.any()


@pytest.mark.slow
def test_a_longer_budget_does_not_enlarge_the_first_splitting():
    """Its cost is a guess, so one that grew with the budget could overrun every budget."""
    data = mf.Independent(x=mf.Normal(std=np.ones(3)))
    model = model_of(lambda w, x: x - w, data, 0.005, np.zeros(3))
    runs = [
        model.first_passage(mf.Auto(rtol=0.5, seconds=seconds), leaves={"w_0": (-np.inf, 0.35)})
        for seconds in (12, 3000)
    ]
    assert runs[0].method == "Splitting"
    assert runs[0].passage_mean == runs[1].passage_mean
