"""The pilot catches a wrong answer, accuses no right one, and treats every caller alike."""

import json

import attrs
import numpy as np
import pytest
import scipy
from accuracy.covering import codes

import masterflow as mf
from masterflow._cost import counted
from support import NOISE, clipped_well, coin, double_well, model_of, relaxation, warns

EXACT = mf.ExactMoments()
QUESTIONS = {"evolve": {"steps": [200]}, "stationary": {}}


def spoil(monkeypatch, kind, change):
    solve = kind._solve
    monkeypatch.setattr(kind, "_solve", lambda *given: change(solve(*given)))


@pytest.mark.parametrize("verb", QUESTIONS)
@pytest.mark.parametrize(
    "change",
    [
        lambda law: attrs.evolve(law, mean=law.mean + 0.05),
        lambda law: attrs.evolve(law, variance=1.2 * law.variance),
        lambda law: attrs.evolve(law, variance=0.8 * law.variance),
        lambda law: attrs.evolve(law, variance=1e50 * law.variance),
    ],
    ids=["shifted", "wide", "narrow", "absurd"],
)
def test_a_wrong_exact_method_is_caught(monkeypatch, verb, change):
    spoil(monkeypatch, mf.ExactMoments, change)
    ask = getattr(relaxation(), verb)
    with warns("contradicts"):
        named = ask(EXACT, **QUESTIONS[verb])
    assert abs(named.w_mean) <= named.w_mean_uncertainty
    assert abs(named.w_variance - 1 / 19) <= named.w_variance_uncertainty

    found = ask(**QUESTIONS[verb])
    assert found.method != "ExactMoments"
    assert any(x.endswith("dropped") for x in json.loads(found.runs)[0]["tried"])
    assert abs(found.w_variance - 1 / 19) <= 2 * found.w_variance_uncertainty < 0.02 / 19

    unchecked = ask(mf.ExactMoments(cross_check=False), **QUESTIONS[verb])
    assert unchecked.w_mean_uncertainty < 1e-9 * np.sqrt(unchecked.w_variance)
    assert unchecked.w_variance == named.w_variance


def test_a_wrong_passage_time_is_caught(monkeypatch):
    model = clipped_well(1 / 2)
    leaves = {"w": (-np.inf, 0)}
    true = model.first_passage(mf.ExactPiecewise(), leaves=leaves).passage_mean

    def halved(law):
        return attrs.evolve(law, passage=attrs.evolve(law.passage, mean=law.passage.mean / 2))

    spoil(monkeypatch, mf.ExactPiecewise, halved)
    with warns("contradicts"):
        named = model.first_passage(mf.ExactPiecewise(), leaves=leaves)
    assert true / 2 <= named.passage_mean_uncertainty < true
    assert model.first_passage(leaves=leaves).method != "ExactPiecewise"


def test_the_early_steps_of_a_long_run_are_checked(monkeypatch):
    spoil(monkeypatch, mf.ExactMoments, lambda law: attrs.evolve(law, variance=4 * law.variance))
    with warns("contradicts"):
        run = relaxation().evolve(EXACT, steps=[10**12])
    assert abs(run.w_variance - 1 / 19) <= run.w_variance_uncertainty


@pytest.mark.parametrize("method", [EXACT, mf.Auto()])
def test_a_pilot_that_misses_the_tail_raises_no_alarm(method):
    # For white Gaussian inputs, E|w|^2 grows by 1 - 2a + (N + 2) a^2, and gains N a^2 noise^2.
    square = 10.0
    for _ in range(500):
        square = 1.08 * square + 0.1
    data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal(std=0.5))
    model = mf.Ensemble(mf.rules.lms, data, 0.2, initial=np.ones(10))
    run = model.evolve(method, steps=[500], observe={"f": lambda w: w @ w / 2})
    assert run.f_mean == pytest.approx(square / 2, rel=1e-10)
    assert run.f_mean_uncertainty < 1e-9 * run.f_mean


@pytest.mark.slow
def test_two_equally_likely_values_raise_no_alarm():
    walk = model_of(lambda w, x: x, coin([-1, 1]), 1)
    for bound in range(24, 32):
        ruin = walk.first_passage(mf.ExactPiecewise(), leaves={"w": (-bound, bound)})
        assert ruin.passage_mean == pytest.approx(bound**2)
    run = relaxation(coin([0, 1])).evolve(steps=100, observe={"label": lambda x: x})
    assert (run.method, codes(run)) == ("ExactMoments", set())


@pytest.mark.slow
def test_the_check_of_early_steps_costs_no_more_than_the_answer():
    model = model_of(lambda w, x: np.tanh(x - w), gain=1e-6, initial=1)
    work = []
    for flag in (False, True):
        with counted() as meter:
            model.evolve(mf.MasterEquation(cross_check=flag), steps=[10**7])
        work.append(meter.spent)
    assert work[1] < 2 * work[0] + 0.4


def test_a_pilot_that_rounds_at_a_tie_raises_no_alarm():
    # Ten steps of 0.1 do not add up to 1 in floating point, so members miss the resting place.
    model = model_of(lambda w, x: x * np.sign(1 - w), coin([0, 1]))
    run = model.evolve(mf.ExactPiecewise(), steps=[200])
    assert run.w_mean == pytest.approx(1, abs=1e-9)
    assert not codes(run)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "cutoff"), [(4, 0.05), (6, 0.1), (6, 0.02)])
@pytest.mark.parametrize("verb", QUESTIONS)
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_the_variance_behind_a_sharp_filter_is_covered(order, cutoff, verb):
    b, a = scipy.signal.butter(order, cutoff)
    response = scipy.signal.lfilter(b, a, scipy.signal.unit_impulse(20_000))
    true = np.sum(scipy.signal.lfilter([0.05], [1, -0.95], response) ** 2)
    data = mf.Independent(z=mf.Normal()).filtered("z", b=b, a=a, name="x")
    ask = getattr(relaxation(data, 0.05), verb)
    steps = {"steps": [1000]} if verb == "evolve" else {}
    named = ask(EXACT, **steps)
    found = ask(mf.Auto(rtol=0.03), **steps)
    assert not abs(named.w_variance - true) > named.w_variance_uncertainty + 1e-7 * true
    assert found.w_variance == pytest.approx(true, rel=0.06)


@pytest.mark.slow
def test_no_floor_on_a_scale_hides_an_error():
    def rule(w, z):
        u = (w - 19) / 0.002
        return 0.002 * (z - u - 0.3 * u**3)

    # A plain loop over a million members gives 5.80e-10.
    model = model_of(rule, mf.Independent(z=mf.Normal()), mf.PowerLaw(0.01), 18.998)
    with warns("The variance of w at step 50"):
        run = model.evolve(mf.KramersMoyal(), steps=[50])
    assert abs(run.w_variance - 5.80e-10) <= run.w_variance_uncertainty
    assert model.evolve(steps=[50]).w_variance == pytest.approx(5.80e-10, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (relaxation(), set()),
        (relaxation(gain=2.5), {"mean_square_unstable"}),
        (
            model_of(
                lambda w, x: w - w**3 + x, mf.Independent(x=mf.Normal(std=[0.5] * 3)), 0.1, [-1] * 3
            ),
            {"several_basins"},
        ),
        (
            model_of(
                lambda w, x: x - np.sinh(w), mf.Independent(x=mf.Normal(std=[1] * 3)), 1e-6, [0] * 3
            ),
            set(),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_a_method_gets_the_same_diagnostics_from_auto_and_by_name(model, expected):
    found = model.stationary()
    chosen = json.loads(found.runs)[0]["chosen"].replace("members=", "seed=0, members=")
    named = model.stationary(eval(chosen, vars(mf)))
    assert codes(found) == codes(named) == expected


def test_a_users_propagator_may_ask_for_the_check():
    class Still(mf.Propagator):
        cross_check = True

        def stationary(self, recursion):
            return mf.extend.Points([[0.0]])

    with warns("The variance of w"):
        law = relaxation(NOISE).stationary(Still())
    assert 1 / 19 <= law.w_variance_uncertainty < 1.2 / 19


def test_a_well_that_a_named_simulation_never_visits_is_reported():
    model = double_well(0.01)
    with warns("can also rest in another basin"):
        model.stationary(mf.MonteCarlo(members=64, seed=0))
    law = model.stationary(
        mf.MonteCarlo(members=64, seed=0), observe={"f": lambda w: w**2}, keep=()
    )
    assert not codes(law)
