"""Small-gain theory for momentum, filters, delay lines, trajectories and controlled chains."""

import warnings

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import approximate, assert_mean, assert_within_errors, simulation, warns

OU = mf.PerturbativeOU(cross_check=False)
FLUID = mf.FluidLimit(cross_check=False)
RELAX = mf.rule(lambda w, x: x - w)
COLOURED = mf.Independent(u=mf.Normal()).filtered("u", a=[1, -0.5], name="x")
ERROR = {"error": lambda w, x, y: (y - w @ x) ** 2}


@pytest.fixture(autouse=True)
def short_records(monkeypatch):
    """They keep these tests quick, and the uncertainties have to follow."""
    monkeypatch.setattr("masterflow._sources.long_run._MOST_ROWS", 2**15)


def assert_covered(result, name, true, within=np.inf):
    stated = result[f"{name}_uncertainty"]
    assert (abs(result[name] - true) <= stated).all()
    assert (stated <= within).all()


@pytest.fixture(scope="module")
def equaliser():
    symbols = mf.Independent(s=mf.Discrete([-1, 1]), e=mf.Normal(std=0.03))
    received = symbols.filtered("s", b=[0.22, 1, 0.22], name="r").derive(u=lambda r, e: r + e)
    data = received.delay_line("u", taps=11, name="x").delay_line("s", taps=8, name="sent")
    return mf.Ensemble(mf.rules.lms, data.derive(y=lambda sent: sent[-1]), 0.075, initial=[0] * 11)


EQUALISED = {"steps": [0, 50, 100, 500], "observe": ERROR, "keep": ()}
# From a separate simulation, with its standard errors.
CURVE = np.array([1, 0.03455, 0.003917, 0.002860])
CURVE_ERROR = np.array([1e-12, 1e-4, 1e-5, 7e-6])


@pytest.mark.filterwarnings("ignore:.*heavy_tail")
@pytest.mark.slow
def test_simulation_of_an_equaliser(equaliser):
    run = equaliser.evolve(simulation(40_000), **EQUALISED)
    assert_within_errors(run.error_mean, CURVE, np.hypot(run.error_mean_stderr, CURVE_ERROR))


@pytest.mark.slow
@pytest.mark.parametrize("theory", [mf.PerturbativeOU(), mf.FluidLimit()])
def test_theory_of_an_equaliser_learns_and_warns(equaliser, theory):
    with warns("may be off"):
        run = equaliser.evolve(theory, **EQUALISED | {"keep": None})
    assert_covered(run, "error_mean", CURVE)
    assert (np.diff(run.error_mean) < 0).all()
    assert run.error_mean[-1] < 0.003


def traced_td(schedule):
    chain = mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]]).derive(phi=lambda current: 1 + current)

    def rule(w, current, following, phi, trace):
        return (1 - current + (0.5 * (1 + following) - phi) * w) * trace

    data = chain.filtered("phi", a=(1, -0.4), name="trace")
    return mf.Ensemble(mf.rule(rule), data, schedule, initial=0)


@pytest.mark.slow
def test_td_with_an_eligibility_trace():
    """The mean and the variance come from a separate simulation."""
    model = traced_td(0.01)
    law = model.stationary(simulation())
    assert_within_errors(law.w_mean, 0.456, law.w_mean_stderr + 0.0005 / 4)
    assert_within_errors(law.w_variance, 0.0413, law.w_variance_uncertainty / 2 + 0.00005 / 4)
    with warns("may be off"):
        theory = model.stationary(mf.PerturbativeOU())
    assert_covered(theory, "w_mean", 0.456)
    assert_covered(theory, "w_variance", 0.0413)
    assert_covered(mf.analysis.fixed_points(model), "location", 8 / 19, within=0.05)


def test_coloured_noise_has_the_variance_of_its_spectrum():
    model = mf.Ensemble(RELAX, COLOURED, 0.05, initial=0)
    keep = 0.95
    true = 0.05**2 / 0.75 / (1 - keep**2) * (1 + 0.5 * keep) / (1 - 0.5 * keep)
    with warns("may be off"):  # so short a record leaves the mean in doubt
        assert_covered(model.stationary(OU), "w_variance", true, within=0.2 * true)
    late = mf.analysis.asymptotics(model.replace(schedule=mf.PowerLaw(1)))
    assert_covered(late, "averaged_covariance", 4, within=0.4)


@approximate
def test_coloured_noise_from_the_first_step():
    run = mf.Ensemble(RELAX, COLOURED, 0.05, initial=1).evolve(OU, steps=[1, 2, 10, 70])
    responses = [0.05 * 0.95 ** np.arange(n) for n in run.step.values]
    true = np.array(
        [x @ scipy.linalg.toeplitz(0.5 ** np.arange(len(x))) @ x / 0.75 for x in responses]
    )
    assert_covered(run, "w_variance", true, within=0.25 * true)
    assert_covered(run, "w_mean", 0.95**run.step)


@pytest.mark.slow
def test_added_noise_is_not_sampled_so_a_system_is_identified_exactly():
    data = mf.Independent(COLOURED.delay_line("x", taps=2, name="line"), e=mf.Normal())
    rule = mf.rule(lambda w, line, e: (([1, -2] - w) @ line + e) * line)
    law = mf.Ensemble(rule, data, 0.001, initial=[0, 0]).stationary(OU)
    np.testing.assert_allclose(law.w_mean, [1, -2], rtol=1e-10)
    np.testing.assert_allclose(law.covariance, 0.0005 * np.eye(2), atol=2e-6)


@pytest.mark.parametrize("momentum", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_short_trajectory_is_followed_in_each_phase(momentum):
    data = mf.Independent(mf.Trajectory({"t": [1.0, 0, 0, 3, 1]}), z=mf.Normal(std=0.1))
    rule = mf.rule(lambda w, t, z: t + z - w)
    model = mf.Ensemble(rule.with_momentum(0.5) if momentum else rule, data, 0.02, initial=0)
    true = model.evolve(simulation(20_000), steps=[1, 7, 23, 1000])
    run = model.evolve(OU, steps=true.step.values)
    assert_within_errors(run.w_variance, true.w_variance, true.w_variance_uncertainty / 2)
    assert model.stationary(OU).w_variance == pytest.approx(run.w_variance[-1].item())


def test_a_trajectory_with_a_set_start():
    model = mf.Ensemble(RELAX, mf.Trajectory({"x": [0, 1, 1]}, start=1), 0.25, initial=0)
    signed = model.replace(rule=mf.rule(lambda w, x: 2 * x - 1))
    assert signed.evolve(mf.ExactPiecewise(), steps=3).w_mean.values.tolist() == [
        0,
        0.25,
        0.5,
        0.25,
    ]
    with pytest.raises(mf.UnsupportedError, match="same rows"):
        model.evolve(OU, steps=3)
    with warns("repeat"):
        mf.analysis.asymptotics(model)


def steered(schedule):
    """The chain rises with the chance (1 + tanh w) / 8, and falls with the chance 1 / 4."""

    def transition(current, w):
        up = np.where(current, 0.75, (1 + np.tanh(w)) / 8)
        return np.array([1 - up, up])

    chain = mf.ControlledChain(transition, states=2)
    return mf.Ensemble(mf.rule(lambda w, current: 3 * current - 1 - w), chain, schedule, initial=1)


@pytest.mark.slow
def test_a_controlled_chain_has_the_slope_of_its_own_law():
    """E Q = 3 p - 1 - w with p = (1 + tanh w) / (3 + tanh w), and the chain's eigenvalue is 5/8."""
    points = mf.analysis.fixed_points(steered(0.01), guesses=[0.5])
    np.testing.assert_allclose(
        [points.location.item(), points.eigenvalue_real.item()], [0, -1 / 3], atol=1e-9
    )
    late = mf.analysis.asymptotics(steered(0.001))
    assert late.averaged_covariance.item() == pytest.approx(9 * 2 * 13 / 3)
    assert_covered(late, "location", 0, within=1e-9)


@approximate
@pytest.mark.slow
def test_a_controlled_chain_has_the_bias_that_simulation_finds():
    model = steered(0.002)
    true = model.stationary(simulation(3000))
    bias = mf.analysis.asymptotics(model).bias.item()
    assert abs(0.002 * bias) > 8 * true.w_mean_stderr
    assert_within_errors(true.w_mean, 0.002 * bias, true.w_mean_stderr + 0.002 * abs(bias) / 40)
    law = model.stationary(OU, observe={"up": lambda current: current})
    assert_covered(law, "w_variance", true.w_variance.item())
    assert_covered(law, "up_mean", (1 + true.w_mean.item()) / 3, within=0.05)


@pytest.mark.slow
def test_momentum_in_each_theory():
    data = mf.Independent(x=mf.Normal())
    model = mf.Ensemble(RELAX.with_momentum(), data, 0.1, initial=1)
    assert model.stationary(mf.PerturbativeOU(about=0.3)).w_variance == pytest.approx(19 / 37)
    assert mf.analysis.stability_limit(model) == pytest.approx(3.8)
    assert mf.analysis.fixed_points(model).eigenvalue_real.item() == pytest.approx(-10)
    late = mf.analysis.asymptotics(model.replace(schedule=mf.PowerLaw(1)))
    assert (late.critical_rate, late.covariance.item()) == pytest.approx((0.05, 100 / 19))
    with warns("unstable"):
        mf.analysis.asymptotics(model.replace(schedule=3.9))
    assert not mf.analysis.diagnostics(mf.analysis.asymptotics(model.replace(schedule=0.3))).size


@approximate
@pytest.mark.parametrize("nesterov", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_flow_with_momentum_knows_its_lag(nesterov):
    rule = RELAX.with_momentum(nesterov=nesterov)
    model = mf.Ensemble(rule, mf.Independent(x=mf.Normal()), 1e-4, initial=1)
    run = model.evolve(FLUID, steps=[3, 100, 1000, 3000])
    true = model.evolve(OU, steps=run.step.values)
    np.testing.assert_allclose(run.w_mean, np.exp(-run.step / 1000), rtol=1e-6)
    assert_covered(run, "w_mean", true.w_mean, within=0.02)
    assert_covered(run, "w_velocity_mean", true.w_velocity_mean, within=0.5)


@pytest.mark.parametrize("nesterov", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_momentum_on_a_chain_has_the_bias_of_exact_moments(nesterov):
    rule = mf.rule(lambda w, current: current - (1 + current) * w)
    chain = mf.MarkovChain([[0.8, 0.2], [0.2, 0.8]])
    model = mf.Ensemble(rule.with_momentum(0.5, nesterov=nesterov), chain, 1e-3, initial=1 / 3)
    true = model.evolve(OU, steps=[8000])
    late = mf.analysis.asymptotics(model)
    assert (true.w_mean.item() - 1 / 3) / 1e-3 == pytest.approx(late.bias.item(), rel=0.02)
    assert_covered(model.stationary(OU), "w_variance", true.w_variance.item(), within=1e-4)


def test_an_observable_of_independent_data_is_exact():
    data = mf.Independent(x=mf.Normal(std=[1, 2]), y=mf.Normal())
    model = mf.Ensemble(mf.rules.lms, data, 0.002, initial=[1, 1])
    observe = {"first": lambda w: w[0], **ERROR, "risk": lambda w: 1 + w**2 @ [1, 4]}
    for theory in (OU, FLUID):
        run = model.evolve(theory, steps=[0, 40], observe=observe, keep=())
        np.testing.assert_allclose(run.error_mean, run.risk_mean)
        assert_covered(run.isel(step=0), "error_variance", 72, within=3)
    assert_mean(model.evolve(simulation(), steps=[0, 40], observe=ERROR), "error", run.error_mean)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda x: x.evolve(mf.PerturbativeOU(order=1), steps=1), "only order 0"),
        (lambda x: x.evolve(mf.MasterEquation(), steps=1), "filtered"),
        (lambda x: x.evolve(OU, steps=1, observe={"g": lambda u: u}, bins={"g": 3}), "bins"),
        (lambda x: x.replace(rule=RELAX.adam()).stationary(FLUID), "adam"),
        (lambda x: x.replace(rule=RELAX.with_momentum().signed()).evolve(OU, steps=1), "fast part"),
        (lambda x: mf.analysis.stability_limit(x, moment=1), "filtered"),
        (lambda x: mf.analysis.jump_moments(x, points=[0]), "filtered"),
        (lambda x: mf.analysis.asymptotics(x.replace(rule=RELAX.rmsprop())), "fast part"),
        (lambda x: mf.analysis.asymptotics(x.replace(data=mf.Clock(field="x"))), "Clock"),
        (
            lambda x: mf.analysis.asymptotics(x.replace(data=mf.Reshuffled({"x": [1]}))),
            "Reshuffled",
        ),
        (
            lambda _: (x := steered(0.1)).replace(rule=x.rule.minibatch(2)).stationary(OU),
            "one datum",
        ),
    ],
)
def test_the_rest_is_refused_by_name(ask, message):
    with pytest.raises(mf.UnsupportedError, match=message):
        ask(mf.Ensemble(RELAX, COLOURED, 0.01, initial=0))


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.slow
def test_a_reshuffled_minibatch_has_no_row_twice(batches):
    """Half the batches hold the 20, so they pull by 0.5, and the others by -w."""
    rule = RELAX.minibatch(5).clipped(0.5)
    data = mf.Reshuffled({"x": [20.0] + [0] * 9})
    rule = rule.minibatch(batches) if batches > 1 else rule
    result = mf.Ensemble(rule, data, 0.002, initial=0).evolve(FLUID, steps=[500])
    assert_covered(result, "w_mean", 0.5 * -np.expm1(-0.5), within=0.01)


@pytest.mark.slow
def test_a_mean_of_reshuffled_rows_needs_no_record():
    x = np.random.default_rng(0).exponential(size=50_001)
    data = mf.Reshuffled({"x": x})
    model = mf.Ensemble(RELAX.minibatch(7).with_momentum(), data, 1e-4, initial=0)
    np.testing.assert_allclose(model.stationary(FLUID).w_mean, x.mean(), rtol=1e-9)


@pytest.mark.parametrize("start", [0, 3])
def test_a_set_start_fixes_the_minibatches(start):
    x = np.random.default_rng(0).exponential(2, size=40)
    batches = np.roll(x, -start).reshape(-1, 10).mean(axis=1)
    true = scipy.optimize.brentq(lambda w: np.clip(batches - w, -0.3, 0.3).mean(), 0, 5)
    rule = RELAX.minibatch(10).clipped(0.3)
    data = mf.Trajectory({"x": x}, start=start)
    assert_covered(
        mf.Ensemble(rule, data, 0.002, initial=0).stationary(FLUID), "w_mean", true, 1e-3
    )


def test_members_that_never_see_the_same_minibatches():
    data = mf.Trajectory({"x": np.tile([1.0, -1], 50_000)})
    model = mf.Ensemble(RELAX.minibatch(2), data, 0.01, initial=0)
    assert_covered(model.stationary(FLUID, observe={"first": lambda x: x}), "first_mean", 0)


SLOW = mf.MarkovChain([[1 - 1e-8, 1e-8], [99e-8, 1 - 99e-8]]).derive(u=lambda current: current)


@pytest.mark.parametrize(
    "data",
    [
        SLOW,
        mf.Independent(u=mf.Discrete([0, 1e4], probabilities=[1 - 1e-8, 1e-8])),
        mf.Independent(u=scipy.stats.cauchy()),
        mf.Independent(u=scipy.stats.t(2)),
    ],
)
def test_a_record_that_misses_what_matters_is_refused(data):
    model = mf.Ensemble(RELAX, data.filtered("u", b=[1, 0.5], name="x"), 0.01, initial=0)
    with pytest.raises(mf.UnsupportedError, match="lacks"):
        model.stationary(OU)
    with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
        assert np.isfinite(model.evolve(simulation(2), steps=[1]).w_mean).all()


def test_trajectories_in_step_are_refused():
    data = mf.Independent(*(mf.Trajectory({name: [1.0, -1]}, start=0) for name in "xy"))
    model = mf.Ensemble(mf.rule(lambda w, x, y: x * y - w), data, 0.01, initial=0)
    with pytest.raises(mf.UnsupportedError, match="in step"):
        model.stationary(FLUID)


def test_a_record_that_is_constant():
    data = mf.Independent(u=mf.Discrete([1.0])).filtered("u", b=[0, 1], name="x")
    result = mf.Ensemble(RELAX, data, 0.1, initial=0).evolve(OU, steps=[10])
    assert_covered(result, "w_mean", 1 - 0.9**10, within=1e-9)
