"""`tune`, against closed forms, plain recursions and grids."""

import json
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import best_settings as cases
import numpy as np
import pytest
import xarray as xr
from best_settings import KNOTS, RATES, SPECTRUM, joined, least_squares, risk
from scipy.optimize import minimize_scalar
from scipy.stats import norm

import masterflow as mf
from support import NO_DATA, relaxation, simulation, warns

GAINS = {"rate": mf.Box(low=1e-3, high=10)}


def square(w):
    return w**2


def from_three(rate):
    return relaxation(gain=rate, initial=3.0)


def mean_square(rate, steps=20):
    """Of `from_three`."""
    left = (1 - rate) ** (2 * steps)
    return 9 * left + rate / (2 - rate) * (1 - left)


BEST = minimize_scalar(mean_square, bounds=(0.01, 1), options={"xatol": 1e-9})


def plain_risk(gains):
    """The recursion of each weight's mean square, for least squares."""
    squares = np.ones(200)
    for a in gains:
        noise = a**2 * SPECTRUM * (1 + SPECTRUM @ squares)
        squares = squares * (1 - 2 * a * SPECTRUM + 2 * (a * SPECTRUM) ** 2) + noise
    return SPECTRUM @ squares


def landscape(function, parameters, **options):
    """Tune a plain function. The state becomes its value in one step."""

    def build(**values):
        return mf.Ensemble(mf.rule(lambda w: function(**values) - w), NO_DATA, 1.0, initial=0.0)

    return mf.tune(build, parameters, objective=lambda w: w, steps=1, propagator=simulation(1))


def assert_best(best, rate, objective):
    assert best.rate.item() == pytest.approx(rate, rel=0.03)
    assert best.objective_mean.item() == pytest.approx(objective, rel=1e-3)


# Known optima.


@pytest.mark.parametrize(("low", "high"), [(1e-3, 2), (1e-12, 1e6), (0, 1000), (0.085, 50)])
def test_a_constant_gain_in_a_range_that_mostly_diverges(low, high):
    best = mf.tune(least_squares, {"rate": mf.Box(low=low, high=high)}, objective=risk, steps=500)
    assert_best(best, 0.088576, 1.215022)
    assert best.objective_mean.item() == pytest.approx(plain_risk([best.rate.item()] * 500))
    assert best.method == "ExactMoments"
    assert np.isposinf(best.trial_objective).any()
    assert best.trial_objective.min() == pytest.approx(best.objective_mean.item())


@pytest.mark.slow
@pytest.mark.parametrize("box", [KNOTS, mf.Box(low=np.zeros(12), high=1)])
def test_the_knots_of_a_schedule(box):
    best = mf.tune(
        lambda knots: least_squares(joined(knots, 500)), {"knots": box}, objective=risk, steps=500
    )
    # From L-BFGS on `plain_risk`.
    knots = [0.146, 0.157, 0.153, 0.149, 0.142, 0.133, 0.122, 0.108, 0.092, 0.072, 0.044, 0.021]
    np.testing.assert_allclose(best.knots, knots, atol=0.003)
    assert best.objective_mean.item() == pytest.approx(0.992090, rel=1e-3)
    assert best.objective_mean.item() == pytest.approx(plain_risk(joined(best.knots.values, 500)))
    assert best.trial_knots.dims == ("trial", "knots_dim_0")


def test_a_sweep_of_tunings_gives_the_gain_at_each_batch_size(tmp_path):
    def best_at(batch):
        def build(rate):
            return least_squares(rate, batch)

        return mf.tune(build, {"rate": RATES}, objective=risk, steps=1024 // batch)

    best = mf.sweep(best_at, {"batch": [1, 4, 16, 64]})
    np.testing.assert_allclose(best.rate, [0.07973, 0.3031, 0.9373, 1.529], rtol=0.03)
    np.testing.assert_allclose(
        best.objective_mean, [0.724959, 0.745829, 0.849939, 1.320042], rtol=1e-3
    )
    best.to_netcdf(tmp_path / "best.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "best.nc"), best)


@pytest.mark.parametrize("batches", [[64, 1, 16], range(1, 30)])
def test_the_batch_size_with_its_gain(batches):
    parameters = {"rate": RATES, "batch": batches}
    best = mf.tune(least_squares, parameters, objective=risk, steps=lambda batch: 1024 // batch)
    assert best.batch.item() == 1
    assert best.batch.dtype.kind == "i"
    assert_best(best, 0.07973, 0.724959)


@pytest.mark.parametrize("box", [mf.Box(low=1e-5, high=1), mf.Box(low=0, high=10)])
def test_tracking_in_the_stationary_law(box):
    taps = mf.Normal(std=np.ones(8))
    data = mf.Independent(x=taps, walk=taps, noise=mf.Normal(std=0.1))

    def build(rate):
        rule = mf.rule(lambda w, x, walk, noise: rate * (noise - w @ x) * x - 0.001 * walk)
        return mf.Ensemble(rule, data, 1.0, initial=np.zeros(8))

    # The least of 8 (0.01 a**2 + 1e-6) / (2 a - 10 a**2).
    assert_best(mf.tune(build, {"rate": box}, objective=lambda w: w @ w), 0.0095125, 8.40999e-4)


@pytest.mark.slow
def test_a_long_list_with_a_sawtooth():
    """Whole steps waste some data, so each count of steps has a hollow of its own."""
    data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal())

    def build(rate, batch):
        return mf.Ensemble(mf.rules.lms.minibatch(batch), data, rate, initial=np.ones(10))

    a, b = np.meshgrid(np.geomspace(1e-3, 0.99, 5000), np.arange(1, 301))
    kept = 1 - 2 * a + a**2 * (1 + 11 / b)  # of the square error, in a step
    level = 10 * a**2 / b / (1 - kept)
    errors = np.where(kept < 1, level + (10 - level) * np.fmin(kept, 1) ** (1000 // b), np.inf)
    parameters = GAINS | {"batch": range(1, 301)}
    best = mf.tune(build, parameters, objective=lambda w: w @ w, steps=lambda batch: 1000 // batch)
    assert best.batch == b.flat[errors.argmin()]
    assert_best(best, a.flat[errors.argmin()], errors.min())


def test_the_best_gain_without_noise_lies_one_percent_from_the_edge():
    curvatures = np.array([1, 0.01])

    def build(rate):
        return mf.Ensemble(mf.rule(lambda w: -curvatures * w), NO_DATA, rate, initial=np.ones(2))

    rates = np.linspace(1.9, 2, 100_001)
    errors = ((1 - np.outer(rates, curvatures)) ** 2000).sum(axis=1)
    best = mf.tune(build, GAINS, objective=lambda w: w @ w, steps=1000)
    assert best.objective_mean.item() == pytest.approx(errors.min(), rel=1e-3)


# The search itself.


def test_a_curved_valley():
    box = mf.Box(low=-2, high=3)
    best = landscape(lambda a, b: 1 + (1 - a) ** 2 + 100 * (b - a**2) ** 2, {"a": box, "b": box})
    assert best.objective_mean.item() == pytest.approx(1, rel=1e-3)


def test_the_deeper_of_two_hollows_though_the_scan_is_lower_in_the_other():
    best = landscape(
        lambda a: min((a - 0.25) ** 2 - 1, 300 * (a - 0.78) ** 2 - 1.2),
        {"a": mf.Box(low=0, high=1)},
    )
    assert best.a.item() == pytest.approx(0.78, abs=1e-3)


def test_a_large_constant_in_the_objective_does_not_blunt_the_search():
    best = landscape(lambda rate: 1e4 + rate / 0.3 + 0.3 / rate, GAINS)
    assert best.rate.item() == pytest.approx(0.3, rel=0.03)


def test_a_flat_objective_warns():
    with pytest.warns(mf.AccuracyWarning, match="arbitrary"):
        landscape(lambda rate: 1.0, GAINS)


def test_choices_of_any_kind_are_labelled_and_saved(tmp_path):
    parameters = {
        "kind": ["a", "b"],
        "function": [np.cos, np.sin],
        "row": np.array([[1.0, 2.0], [0.0, 1.0]]),
        "fixed": mf.Box(low=0.5, high=0.5),
    }
    best = landscape(
        lambda kind, function, row, fixed: (kind == "a") + function(fixed) + row.sum(), parameters
    )
    assert (best.kind.item(), best.function.item(), best.fixed.item()) == ("b", "sin", 0.5)
    assert best.row.values.tolist() == [0, 1]
    assert best.sizes["trial"] == 8
    best.to_netcdf(tmp_path / "best.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "best.nc"), best)


def test_a_parameter_for_the_steps_alone():
    def overshoot():
        return mf.Ensemble(mf.rule(lambda w: 1.0), NO_DATA, 1.0, initial=-37)

    best = mf.tune(overshoot, {"n": range(60)}, objective=square, steps=lambda n: n)
    assert best.n.item() == 37


@pytest.mark.parametrize(("low", "high", "bound"), [(0.3, 1.7, 0.3), (0, 0.07, 0.07)])
def test_a_scalar_on_a_bound_warns(low, high, bound):
    with pytest.warns(mf.AccuracyWarning, match="a bound of its range.*on_a_bound"):
        best = mf.tune(from_three, {"rate": mf.Box(low=low, high=high)}, objective=square, steps=20)
    assert best.rate.item() == bound
    assert mf.analysis.diagnostics(best).code.tolist() == ["on_a_bound"]


@pytest.mark.parametrize("propagator", [mf.Auto(), simulation(64), mf.ExactMoments()])
@pytest.mark.parametrize("steps", [2000, None])
def test_if_every_point_diverges_it_says_so(propagator, steps):
    box = {"rate": mf.Box(low=3, high=10)}
    with pytest.raises(mf.ConvergenceError, match="Every point diverges") as caught:
        mf.tune(from_three, box, objective=square, steps=steps, propagator=propagator)
    assert np.isposinf(caught.value.finished.trial_objective).all()


# Simulation.


def test_the_reported_objective_is_not_biased_by_the_search():
    """Each of many choices that do not matter sees other noise, so the least trial is low."""
    data = mf.Independent(x=mf.Normal(std=np.ones(12)))

    def build(k):
        return mf.Ensemble(mf.rule(lambda w, x: x[k] - w), data, 1.0, initial=0.0)

    found = [
        mf.tune(build, {"k": range(12)}, objective=lambda w: w, steps=1, propagator=method)
        for method in (simulation(32, seed=seed) for seed in range(16))
    ]
    stderr = (32 * len(found)) ** -0.5
    assert abs(np.mean([x.objective_mean for x in found])) < 3 * stderr
    assert np.mean([x.trial_objective.min() for x in found]) < -4 * stderr


def test_all_points_share_their_random_numbers_and_only_the_best_get_all_members():
    best = mf.tune(from_three, GAINS, objective=square, steps=20, propagator=simulation(10_000))
    assert best.rate.item() == pytest.approx(BEST.x, rel=0.03)
    assert abs(best.objective_mean - BEST.fun) < 1.5 * best.objective_mean_uncertainty
    finest = best.isel(trial=best.trial_propagator == "MonteCarlo(members=10000)")
    assert 0 < finest.sizes["trial"] < best.sizes["trial"] / 3
    errors = finest.trial_objective / mean_square(finest.trial_rate)
    assert errors.std() < 0.2 * (2 / 10_000) ** 0.5


@pytest.mark.parametrize("seed", range(3))
def test_a_chance_that_the_first_members_never_meet(seed):
    def chance(rate):
        """That w is within 0.002 of 0."""
        mean = 3 * (1 - rate) ** 20
        law = norm(mean, np.sqrt(mean_square(rate) - mean**2))
        return law.cdf(0.002) - law.cdf(-0.002)

    options = {"steps": 20, "propagator": simulation(200_000, seed=seed)}
    box = {"rate": mf.Box(low=1e-6, high=1.5)}
    best = mf.tune(from_three, box, objective=lambda w: -1.0 * (abs(w) < 0.002), **options)
    highest = chance(np.geomspace(0.01, 1, 1000)).max()
    assert chance(best.rate.item()) > highest - 1.5 * best.objective_mean_uncertainty
    assert best.objective_mean_uncertainty < 0.1 * highest


@pytest.mark.parametrize("seed", range(2))
def test_a_schedule_is_taken_back_from_the_edge_as_a_whole(seed):
    data = mf.Independent(x=mf.Normal(std=np.ones(5)))
    rule = mf.gradient_descent(lambda w, x: ((w @ x) ** 2 - x[0] ** 2) ** 2 / 4)

    def build(knots):
        return mf.Ensemble(rule, data, joined(knots, 50), initial=np.full(5, 0.3))

    def error(w):
        return (abs(w[0]) - 1) ** 2 + w[1:] @ w[1:]

    box = {"knots": mf.Box(low=np.full(3, 1e-4), high=1)}
    with warns("keeps clear"):
        best = mf.tune(build, box, objective=error, steps=50, propagator=simulation(seed=seed))
    assert best.objective_mean + best.objective_mean_uncertainty < 0.8 * error(np.full(5, 0.3))


@pytest.mark.filterwarnings("ignore:.*heavy_tail]$")  # of the variance, in the larger sample
def test_a_gain_at_which_rare_members_blow_up_is_not_returned():
    data = mf.Independent(x=mf.Normal(std=np.ones(5))).derive(y=lambda x: x[0])
    rule = mf.gradient_descent(lambda w, x, y: ((w * w) @ x - y) ** 2 / 2)

    def build(rate):
        return mf.Ensemble(rule, data, rate, initial=np.full(5, 0.3))

    def error(w):
        return np.sum((w * w - np.eye(5)[0]) ** 2)

    with warns("keeps clear"):
        best = mf.tune(build, GAINS, objective=error, steps=200, propagator=simulation(1000))
    run = build(best.rate.item()).evolve(
        simulation(20_000, seed=1), steps=[200], observe={"e": error}, keep=()
    )
    assert best.rate > 0.05
    assert run.diverged == 0
    assert abs(run.e_mean - best.objective_mean) < 1.5 * best.objective_mean_uncertainty


@pytest.mark.slow
def test_adams_rate_and_warm_up_against_a_fine_grid():
    build = cases.network()
    best = mf.tune(build, cases.ADAM, objective=cases.network_loss, steps=300)
    assert best.method == "MonteCarlo"

    def loss(rate, warm_up, members=256, seed=1):
        observe = {"loss": cases.network_loss}
        model = build(rate, warm_up)
        run = model.evolve(simulation(members, seed=seed), steps=[300], observe=observe, keep=())
        return run.loss_mean.squeeze()

    grid = {"rate": np.geomspace(0.02, 0.2, 9), "warm_up": np.geomspace(2, 200, 6)}
    coarse = mf.sweep(loss, grid)
    lowest = coarse[coarse.argmin(...)]
    of_grid = loss(lowest.rate.item(), lowest.warm_up.item(), 8192, seed=2)
    of_best = loss(best.rate.item(), best.warm_up.item(), 8192, seed=2)
    assert of_best < of_grid + best.objective_mean_uncertainty
    assert abs(of_best - best.objective_mean) < 1.5 * best.objective_mean_uncertainty


@pytest.mark.slow
def test_a_simulation_confirms_the_schedule_of_a_deterministic_equivalent():
    build, error = cases.logistic()
    options = {"objective": error, "steps": 2000, "propagator": mf.DeterministicEquivalent()}
    constant = mf.tune(build, GAINS, **options)
    free = mf.tune(lambda knots: build(joined(knots, 2000)), {"knots": KNOTS}, **options)
    runs = [
        build(gain).evolve(simulation(200), steps=[2000], observe={"e": error}, keep=())
        for gain in (constant.rate.item(), joined(free.knots.values, 2000))
    ]
    for run, best in zip(runs, (constant, free), strict=True):
        reach = run.e_mean_uncertainty + best.objective_mean_uncertainty
        assert abs(run.e_mean - best.objective_mean) < reach
    assert runs[1].e_mean + 5 * runs[1].e_mean_uncertainty < runs[0].e_mean


@pytest.mark.slow
def test_a_simulation_that_cannot_reach_the_best_gain_refuses():
    """The stationary variance falls with the gain, down to the bound."""
    options = {"objective": square, "propagator": simulation(128)}
    with pytest.raises(mf.ConvergenceError, match=r"cannot answer.*still drifts") as caught:
        mf.tune(from_three, {"rate": mf.Box(low=1e-7, high=1)}, **options)
    assert caught.value.finished.trial_objective.min() > 10 * 1e-7 / 2


# The choice of a method.


def test_auto_refuses_a_search_that_is_too_dear():
    def build(rate):
        return relaxation(gain=rate).replace(rule=mf.rule(lambda w, x: x - w).adam())

    with pytest.raises(mf.UnsupportedError, match="too dear for MonteCarlo"):
        mf.tune(build, GAINS, objective=square, steps=10**6, propagator=mf.Auto(seconds=0.2))


def test_a_theory_that_refuses_some_choices_gives_way_to_simulation():
    def build(rate, is_signed):
        rule = mf.rule(lambda w, x: x - w)
        return relaxation(gain=rate, initial=3.0).replace(rule=rule.signed() if is_signed else rule)

    best = mf.tune(build, GAINS | {"is_signed": [False, True]}, objective=square, steps=20)
    assert best.method == "MonteCarlo"
    assert not best.is_signed
    assert abs(best.objective_mean - BEST.fun) < 1.5 * best.objective_mean_uncertainty
    assert json.loads(best.runs)[0]["tried"][0].startswith("ExactMoments()")


def test_a_theory_that_fails_its_check_at_the_winner_gives_way_to_simulation(monkeypatch):
    solve = mf.ExactMoments._solve

    def wrong_at_high_gains(self, problem, request):
        law = solve(self, problem, request)
        law.mean[:] /= 100 if 0.5 < problem.rates[0] < 1 else 1
        return law

    monkeypatch.setattr(mf.ExactMoments, "_solve", wrong_at_high_gains)
    best = mf.tune(from_three, GAINS, objective=square, steps=20)
    assert best.method == "MonteCarlo"
    assert best.rate.item() == pytest.approx(BEST.x, rel=0.03)
    assert "dropped" in json.loads(best.runs)[0]["tried"][0]


def test_a_named_theory_is_kept_and_its_uncertainty_reaches_the_truth():
    box = {"rate": mf.Box(low=0.01, high=0.3)}
    with warns("not borne out"):
        best = mf.tune(from_three, box, objective=square, steps=20, propagator=mf.FluidLimit())
    assert best.method == "FluidLimit"
    assert abs(best.objective_mean - mean_square(best.rate)) < best.objective_mean_uncertainty


def test_the_warnings_of_a_users_propagator_at_losing_points_are_dropped():
    class Doubtful(mf.Propagator):
        members = 300  # which do not make it one of our simulations

        def evolve(self, recursion, steps):
            gain = recursion.gains(0).item()
            if gain > 0.5:
                warnings.warn("too fast", mf.AccuracyWarning, stacklevel=1)
            yield mf.extend.Points(np.array([[gain - 0.2]]))

    best = mf.tune(from_three, GAINS, objective=lambda w: 1 + w**2, steps=1, propagator=Doubtful())
    assert best.rate.item() == pytest.approx(0.2, rel=0.03)


# Running it.


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, pytest.param(ProcessPoolExecutor, marks=pytest.mark.slow)]
)
def test_an_executor_changes_no_bit(pool):
    options = {"objective": lambda w: w**2, "steps": 20, "propagator": simulation(200)}
    with pool(2) as executor:
        shared = mf.tune(lambda rate: from_three(rate), GAINS, executor=executor, **options)
    xr.testing.assert_identical(shared, mf.tune(from_three, GAINS, **options))


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interruption_keeps_the_trials(kind):
    calls = iter(range(8))

    def build(rate):
        if next(calls, None) is None:
            raise kind
        return from_three(rate)

    with pytest.raises(kind) as caught:
        mf.tune(build, GAINS, objective=square, steps=20, propagator=mf.ExactMoments())
    kept = caught.value.finished
    assert kept.sizes["trial"] == 7
    assert caught.value.returned[3] == ({"rate": kept.trial_rate[3]}, kept.trial_objective[3])
    np.testing.assert_allclose(kept.trial_objective, mean_square(kept.trial_rate))


def test_it_shows_progress(capsys):
    mf.tune(from_three, {"rate": [0.1, 0.2]}, objective=square, steps=20, progress=True)
    assert "tune: 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters": {"rate": mf.Box(low=0)}}, "finite bounds"),
        ({"parameters": {"rate": mf.Box(low=[0, 0], high=[1, np.inf])}}, "finite bounds"),
        ({"parameters": {"rate": (0.1, 2)}}, r"Box\(low=0.1, high=2\).*\[0.1, 2\]"),
        ({"parameters": {"rate": []}}, "a Box, or a list"),
        ({"parameters": {"rate": 0.1}}, "a Box, or a list"),
        ({"parameters": {"rate": {"low": 0, "high": 1}}}, "a Box, or a list"),
        ({"parameters": {}}, "something to tune"),
        ({"parameters": {"gain": [0.1]}}, r"build\(rate\) cannot be called.*gain"),
        ({"parameters": GAINS | {"batch": [1]}}, "no argument 'batch'"),
        ({"objective": lambda w: w * np.ones(2)}, r"one number.*\(2,\)"),
        ({"objective": "w"}, "must be a function"),
        ({"steps": [10, 20]}, "whole number"),
        ({"steps": lambda batch: 10}, r"steps\(batch\) cannot be called"),
        ({"build": lambda rate: rate}, "must return an Ensemble"),
        ({"build": from_three(0.1)}, "must be a function"),
        ({"build": lambda trial: from_three(trial), "parameters": {"trial": [1]}}, "two things"),
        ({"propagator": "MonteCarlo"}, "be a Propagator"),
        ({"executor": 2}, "Executor"),
    ],
)
def test_bad_input_is_refused_before_any_work(changes, message, monkeypatch):
    monkeypatch.setattr("masterflow._tune.Tuning", None)
    given = {"build": from_three, "parameters": GAINS, "objective": square, "steps": 20}
    with pytest.raises(mf.ModelError, match=message):
        mf.tune(**given | changes)


@pytest.mark.parametrize("rate", [mf.Box(low=np.zeros(1001), high=1), range(10**12)])
def test_a_search_that_is_too_large_is_refused_at_once(rate):
    with pytest.raises(mf.UnsupportedError, match="the limit"):
        mf.tune(from_three, {"rate": rate}, objective=square)
