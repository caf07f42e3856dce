"""Theory reads what a rule computes. How it is spelt changes no answer, and no refusal."""

import re
import warnings

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import NOISE, coin, model_of, simulation, warns

GAIN = 1 / 64
STICKY = mf.Independent(mf.MarkovChain([[0.8, 0.2], [0.3, 0.7]]), x=mf.Normal())
COLOURED = mf.Independent(u=mf.Normal()).filtered("u", a=[1, -0.5], name="x")


def linear(w, x):
    return x - w


def curved(w, x):
    return x * (1 + w / 4) - np.sinh(w)


def by_hand(function, memories, data=NOISE, gain=GAIN, start=0.0):
    rule = mf.rule(function, state=("w", *memories))
    gains = {"w": gain} | dict.fromkeys(memories, 1)
    return model_of(rule, data, gains, {"w": 0.5} | dict.fromkeys(memories, start))


def momentum(q, data):
    def heavy_ball(w, w_velocity, x):
        new = 0.5 * w_velocity + q(w, x)
        return {"w": new, "w_velocity": new - w_velocity}

    wrapped = model_of(mf.rule(q).with_momentum(0.5), data, GAIN, 0.5)
    return wrapped, by_hand(heavy_ball, ["w_velocity"], data)


def rmsprop(q, data):
    def divided(w, w_square, x):
        push = q(w, x)
        new = 0.9 * w_square + (1 - 0.9) * (push * push)
        return {"w": push / (np.sqrt(new) + 1e-8), "w_square": new - w_square}

    wrapped = model_of(mf.rule(q).rmsprop(), data, GAIN, 0.5)
    return wrapped, by_hand(divided, ["w_square"], data)


def descent(loss, q, data):
    return model_of(mf.gradient_descent(loss), data, GAIN, 0.5), model_of(q, data, GAIN, 0.5)


PAIRS = {
    "momentum": lambda: momentum(linear, NOISE),
    "rmsprop": lambda: rmsprop(linear, coin([-1, 0.25, 2])),
    "loss": lambda: descent(lambda w, x: (x - w) ** 2 / 2, linear, NOISE),
    "momentum, curved and coloured": lambda: momentum(curved, COLOURED),
    "loss with a corner": lambda: descent(
        lambda w, x: abs(x - w), lambda w, x: np.sign(x - w), coin([-0.3, 0.1, 0.7])
    ),
}
METHODS = [
    mf.FluidLimit(),
    mf.PerturbativeOU(),
    mf.PerturbativeOU(order=2),
    mf.ExactMoments(),
    mf.ExactPiecewise(),
    mf.KramersMoyal(),
    mf.MasterEquation(cells=40),
    mf.OrderParameters(),
    mf.Splitting(members=100, seed=0, progress=False),
    simulation(500),
    mf.Auto(rtol=0.1),
]
REQUESTS = {
    "evolve": {"steps": [5, 40]},
    "stationary": {},
    "first_passage": {"steps": [3000], "leaves": {"w": (0.25, 0.75)}},
}
TOOLS = [
    mf.analysis.fixed_points,
    mf.analysis.asymptotics,
    mf.analysis.stability_limit,
    mf.analysis.tail_index,
]


def outcome(call, *arguments, **named):
    """The result, or the refusal less any term that it quotes; and the codes of its caveats."""
    with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
        try:
            result = call(*arguments, **named)
        except (mf.UnsupportedError, mf.ConvergenceError) as refusal:
            return re.sub("`.*`", "", str(refusal)), None
    return result, sorted(mf.analysis.diagnostics(result).code)


def assert_alike(first, second, is_auto=False):
    assert first[1] == second[1]
    if first[1] is None:
        assert first[0] == second[0]
    elif is_auto and "w_mean_stderr" in first[0]:
        # The two graphs may differ in cost, and so in the members that Auto affords.
        assert second[0].method == first[0].method
        for name in ("w_mean", "w_variance"):
            assert (abs(first[0][name] - second[0][name]) <= first[0][f"{name}_uncertainty"]).all()
    elif isinstance(first[0], xr.DataArray):
        xr.testing.assert_allclose(first[0], second[0], rtol=1e-6)
    else:
        assert set(first[0]) == set(second[0])
        for name in first[0]:
            # The bound of 3 / n on a divergence follows the members that the pilot affords.
            rtol = 0.1 if name == "diverged_uncertainty" else 1e-6
            xr.testing.assert_allclose(first[0][name], second[0][name], rtol=rtol, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("pair", PAIRS)
def test_every_method_treats_both_spellings_alike(pair, method):
    for verb, request in REQUESTS.items():
        both = (outcome(getattr(x, verb), method, **request) for x in PAIRS[pair]())
        assert_alike(*both, isinstance(method, mf.Auto))


@pytest.mark.parametrize(
    "pair", [pytest.param(x, marks=[pytest.mark.slow] if "," in x else []) for x in PAIRS]
)
def test_every_tool_treats_both_spellings_alike(pair):
    for tool in TOOLS:
        assert_alike(*(outcome(tool, x) for x in PAIRS[pair]()))


def nesterov(w, v, x):
    new = 0.8 * v - w + x
    return {"w": (x - w) + 0.8 * new, "v": new - v}


def in_series(w, u, v, x):
    return {"w": 5 * v, "u": 0.5 * (x - w - u), "v": 0.25 * (u - v)}


def side_by_side(w, u, v, x):
    return {"w": u + v / 2, "u": x - w - u / 3, "v": x - w - v / 4}


# Each passes a steady push on five times as large.
FILTERS = {
    "old velocity": (lambda w, v, x: {"w": v, "v": x - w - 0.2 * v}, "v"),
    "damped": (lambda w, v, x: {"w": 4 * v + (x - w), "v": 0.2 * (x - w - v)}, "v"),
    "of the gradient": (lambda w, v, x: {"w": -(0.8 * v + w - x), "v": w - x - v / 5}, "v"),
    "Nesterov's": (nesterov, "v"),
    "in series": (in_series, "uv"),
    "side by side": (side_by_side, "uv"),
}


@pytest.mark.parametrize("name", FILTERS)
def test_any_linear_filter_of_q_is_momentum(name):
    model = by_hand(*FILTERS[name], gain=1e-4, start=0.25)
    points = mf.analysis.fixed_points(model, guesses={"w": 1})
    assert points.component.values.tolist() == ["w"]
    assert points.eigenvalue_real.item() == pytest.approx(-5)
    # J = -5 and D = 25, so the variance is gain * D / (2 * 5).
    assert mf.analysis.asymptotics(model).covariance.item() == pytest.approx(2.5e-4)
    flow = outcome(model.evolve, mf.FluidLimit(cross_check=False), steps=[0, 3, 2000])[0]
    exact = model.evolve(mf.ExactMoments(cross_check=False), steps=[0, 3, 2000])
    assert flow.w_mean[-1] == pytest.approx(0.5 * np.exp(-1))
    # The ODE ignores the lag of a velocity: under 10 steps, of at most 2.5e-4 each.
    np.testing.assert_allclose(flow.w_mean, exact.w_mean, atol=2.5e-3)
    np.testing.assert_allclose(flow.v_mean, exact.v_mean, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("memories", ["v", "uv"])
def test_a_filter_delays_the_bias_of_markov_data(memories):
    def q(w, current):
        return current - (1 + current) * w

    def one(w, v, current):
        return {"w": v, "v": q(w, current) - v / 2}

    def two(w, u, v, current):
        return {"w": v, "u": q(w, current) - u / 2, "v": u - v / 4}

    model = by_hand(one if memories == "v" else two, memories, STICKY, gain=1e-6)
    late = mf.analysis.asymptotics(model)
    shift = model.stationary(mf.ExactMoments(cross_check=False)).w_mean - late.location.item()
    assert late.bias.item() == pytest.approx(shift.item() / 1e-6, rel=2e-3)


OTHER_FAST_PARTS = {
    "coloured noise": lambda w, v, x: {"w": v - w, "v": x - v / 2},
    "a tracker": lambda w, v, x: {"w": x - w, "v": w - v},
    "a running baseline": lambda w, v, x: {"w": x - v, "v": (w - v) / 2},
    "a decay that varies": lambda w, v, x: {"w": v, "v": x - w - v / (2 + w * w)},
    "a saturating step": lambda w, v, x: {"w": np.tanh(v), "v": x - w - v / 2},
    "no decay": lambda w, v, x: {"w": v, "v": x - w},
}


@pytest.mark.parametrize("name", OTHER_FAST_PARTS)
def test_other_fast_parts_are_not_momentum(name):
    with pytest.raises(mf.UnsupportedError, match="fast part"):
        by_hand(OTHER_FAST_PARTS[name], "v").evolve(mf.FluidLimit(), steps=1)


def holt(w, v, x):
    """Holt's smoothing, with a level and a trend."""
    error = x - w - v
    return {"w": v + 0.02 * error, "v": 0.0004 * error}


def test_without_a_small_gain_no_part_is_a_velocity():
    assert mf.analysis.fixed_points(by_hand(holt, "v", gain=1)).sizes["component"] == 2

    def coupled(a, b, x):
        return {"a": (x - a + 0.9 * b) / 1000, "b": (0.9 * a - b) / 1000}

    model = model_of(mf.rule(coupled, state=("a", "b")).with_momentum(0.5), gain=1)
    assert mf.analysis.fixed_points(model).component.values.tolist() == ["a", "b"]


def test_a_velocity_that_is_slower_than_the_weights_is_covered():
    model = by_hand(holt, "v", gain=0.9)
    with warns("velocity"):
        late = mf.analysis.asymptotics(model)
    exact = model.stationary(mf.ExactMoments()).w_variance.item()
    assert 10 * exact < late.covariance.item() < exact + late.covariance_uncertainty.item()


def test_a_wrapper_after_a_minibatch_never_sees_the_datum():
    rule = mf.rule(linear).minibatch(4).scaled(lambda w, x=2.0: x)
    run = model_of(rule, mf.Independent(x=mf.Normal(mean=1))).evolve(mf.ExactMoments(), steps=[5])
    assert run.w_mean == pytest.approx(1 - 0.8**5)


def test_a_part_may_be_called_a_square():
    rule = mf.rule(lambda w_square, x: x - w_square).with_momentum(0.5)
    plain = mf.rule(linear).with_momentum(0.5)
    variance = model_of(rule).stationary(mf.ExactMoments()).w_square_variance
    assert variance == model_of(plain).stationary(mf.ExactMoments()).w_variance
