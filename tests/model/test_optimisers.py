"""Losses, optimisers and schedules, each against a plain loop."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy

import masterflow as mf
from support import NO_DATA, simulation

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 3)), RNG.normal(size=23)
START = {"w": RNG.normal(size=(3, 2)), "b": 0.3}
TAPE = mf.Trajectory({"x": X, "y": Y}, start=0)
STEPS, GAIN = 40, 0.05


def loss(w, b, x, y):
    return (np.tanh(x @ w).sum() + b - y) ** 2 / 2


def slope(theta, row):
    """By hand, as one vector."""
    hidden = np.tanh(X[row % 23] @ theta[:6].reshape(3, 2))
    error = hidden.sum() + theta[6] - Y[row % 23]
    return error * np.append(np.outer(X[row % 23], 1 - hidden**2), 1)


def plain(g, memory, t):
    return g


def heavy_ball(g, memory, t):
    memory["v"] = 0.8 * memory.get("v", 0) + g
    return memory["v"]


def nesterov(g, memory, t):
    return g + 0.8 * heavy_ball(g, memory, t)


def rmsprop(g, memory, t):
    memory["s"] = 0.9 * memory.get("s", 0) + 0.1 * g**2
    return g / (np.sqrt(memory["s"]) + 1e-3)


def adam(g, memory, t):
    memory["m"] = 0.9 * memory.get("m", 0) + (1 - 0.9) * g
    memory["s"] = 0.999 * memory.get("s", 0) + (1 - 0.999) * g**2
    return memory["m"] / (1 - 0.9**t) / (np.sqrt(memory["s"] / (1 - 0.999**t)) + 1e-8)


def clipped(g, memory=None, t=None):
    return g * min(1, 0.7 / np.linalg.norm(g))


OPTIMISERS = {
    plain: lambda rule: rule,
    heavy_ball: lambda rule: rule.with_momentum(0.8),
    nesterov: lambda rule: rule.with_momentum(0.8, nesterov=True),
    rmsprop: lambda rule: rule.rmsprop(epsilon=1e-3),
    adam: lambda rule: rule.adam(),
    clipped: lambda rule: rule.clipped(0.7),
    lambda *x: heavy_ball(rmsprop(*x), *x[1:]): lambda x: x.rmsprop(epsilon=1e-3).with_momentum(
        0.8
    ),
    lambda g, *x: adam(clipped(g), *x): lambda rule: rule.clipped(0.7).adam(),
}
DESCENT = mf.gradient_descent(loss, state=("w", "b"))


def looped(direction, batch=1, each=lambda g: g):
    theta, memory = np.append(START["w"], START["b"]), {}
    for n in range(STEPS):
        g = np.mean([each(slope(theta, batch * n + k)) for k in range(batch)], axis=0)
        theta = theta - GAIN * direction(g, memory, n + 1)
    return theta, memory


def simulated(rule, members):
    run = mf.Ensemble(rule, TAPE, GAIN, initial=START).evolve(simulation(members), steps=[STEPS])
    return np.append(run.w_mean, run.b_mean), run.isel(step=0)


@pytest.mark.parametrize(("batch", "members"), [(1, 16), (5, 2)])
@pytest.mark.parametrize("direction", OPTIMISERS)
def test_an_optimiser_is_its_papers_loop(direction, batch, members):
    rule = OPTIMISERS[direction](DESCENT.minibatch(batch) if batch > 1 else DESCENT)
    np.testing.assert_allclose(simulated(rule, members)[0], looped(direction, batch)[0], 0, 1e-12)


def test_clipping_before_a_minibatch_clips_each_sample():
    found, _ = simulated(DESCENT.clipped(0.7).minibatch(4), 2)
    np.testing.assert_allclose(found, looped(plain, 4, clipped)[0], 0, 1e-12)


def test_the_added_parts_are_reported():
    (_, run), (_, memory) = simulated(DESCENT.adam(), 2), looped(adam)
    np.testing.assert_allclose(run.w_velocity_mean, -memory["m"][:6].reshape(3, 2), atol=1e-12)
    np.testing.assert_allclose(run.b_square_mean, memory["s"][6], atol=1e-12)


def test_added_parts_take_the_names_of_their_part_and_no_walls():
    rule = mf.rule(lambda w: -np.ones(2)).with_momentum(0.5)
    options = {"dims": "axis", "coords": {"axis": ["p", "q"]}, "projection": mf.Box(low=0)}
    run = mf.Ensemble(rule, NO_DATA, 1, initial=[1, 9], **options).evolve(simulation(2), steps=3)
    assert run.w_mean.sel(step=3).values.tolist() == [0, 9 - 1 - 1.5 - 1.75]
    assert run.w_velocity_mean.sel(step=3, axis="p") == -1.75
    assert run.ode_time.values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("method", ["adam", "rmsprop", "with_momentum"])
def test_a_minibatch_comes_before_an_optimiser(method):
    with pytest.raises(mf.ModelError, match=rf"Write \.minibatch\(32\)\.{method}"):
        getattr(mf.rules.lms, method)().minibatch(32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.adam().with_momentum(), "w_velocity"),
        (lambda x: x.with_momentum(1), "below 1"),
        (lambda x: x.adam(0.9, -0.1), "square_decay"),
        (lambda x: x.with_momentum(nesterov="no"), "True or False"),
        (lambda x: x.clipped(0), "above 0"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(mf.ModelError, match=message):
        make(mf.rules.lms)


def test_a_rule_can_be_called():
    found = DESCENT.minibatch(4).adam()(**START, x=X[0], y=Y[0])
    expected = -slope(np.append(START["w"], START["b"]), 0)
    np.testing.assert_allclose(np.append(found["w"], found["b"]), expected)
    leaky = mf.rule(lambda w, x, *, leak: x - leak * w)
    assert leaky.bind(leak=2).signed()(w=1, x=5) == 3 == leaky(w=1, x=5, leak=2)
    with pytest.raises(mf.ModelError, match="bind"):
        leaky(w=1, x=5)
    with pytest.raises(mf.ModelError, match="'x'"):
        leaky(w=1, leak=2)


def test_a_rule_can_be_called_inside_another():
    quartic = mf.gradient_descent(lambda w, *, c: c * w**4 / 4).bind(c=2)
    ahead = mf.rule(lambda w: quartic(w=w + 0.1 * quartic(w=w)))  # the extragradient method
    run = mf.Ensemble(ahead, NO_DATA, 0.5, initial=1).evolve(simulation(2), steps=1)
    assert run.w_mean[1] == pytest.approx(1 - 0.8**3)


def test_a_loss_makes_an_ordinary_rule():
    rule = pickle.loads(pickle.dumps(mf.gradient_descent(lambda w, x, y: (y - w * x) ** 2 / 2)))
    data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    model = mf.Ensemble(rule, data, 0.02, initial=0)
    assert model.stationary(mf.PerturbativeOU(order=2)).w_variance == pytest.approx(0.0103)
    assert mf.analysis.stability_limit(model) == pytest.approx(2 / 3)
    assert repr(rule) == "gradient_descent(<lambda>)"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w: np.partition(w, 1)[0], "partition"),
        (lambda w: scipy.special.gammaln(3 + w).sum(), "gammaln"),
        (lambda w: w[0] ** 2 if w[0] > 0 else w[1], "cannot be differentiated"),
        (lambda w: w**2, r"one number.*\(2,\)"),
    ],
)
def test_a_loss_without_a_gradient_is_refused(function, message):
    with pytest.raises(mf.ModelError, match=message):
        mf.Ensemble(mf.gradient_descent(function), NO_DATA, 0.1, initial=np.ones(2))


def climbed(schedule, propagator=None, steps=6):
    model = mf.Ensemble(mf.rule(lambda w: 1.0), NO_DATA, schedule, initial=0)
    return np.diff(model.evolve(propagator or simulation(2), steps=steps).w_mean)


@pytest.mark.parametrize("propagator", [None, mf.FluidLimit(), mf.PerturbativeOU()])
def test_numbers_functions_and_arrays_are_schedules(propagator):
    gains = [0.5, 0.25, 0, 1, 0.125, 2]
    for schedule in (gains, np.array(gains), pd.Series(gains), gains.__getitem__):
        np.testing.assert_allclose(climbed(schedule, propagator), gains, atol=1e-7)
    np.testing.assert_allclose(climbed(np.float32(0.5), propagator), 0.5)


def test_a_function_gets_python_integers():
    np.testing.assert_allclose(climbed(lambda n: (type(n) is int) * 2.0**-n), 0.5 ** np.arange(6))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([0.1] * 5, "5 gains.*6 steps"),
        ([0.1, -1, 0], r"schedule\[1\]"),
        (np.ones((6, 1)), "one gain for each step"),
        ("0.1", "a number"),
        (True, "a number"),
        (-0.1, "at least 0"),
        (lambda n: 1 / n, "ZeroDivisionError"),
        (lambda n: 3 - n, r"\(4\)"),
        (pd.Series([0.1] * 6, range(6, 0, -1)), "labels"),
    ],
)
def test_bad_schedules(schedule, message):
    with pytest.raises(mf.ModelError, match=message):
        climbed(schedule)


def test_cosine():
    cosine = mf.Cosine(1, steps=7, warmup=4, final=0.2)
    np.testing.assert_allclose(
        climbed(cosine, steps=9), [0.25, 0.5, 0.75, 1, 1, 0.8, 0.4, 0.2, 0.2]
    )
    assert (mf.Cosine(2, steps=2)(0), mf.Cosine(2, steps=2)(1)) == (2, 1)
    with pytest.raises(mf.ModelError, match="above warmup"):
        mf.Cosine(1, steps=4, warmup=4)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("propagator", [simulation(2), mf.FluidLimit(), mf.PerturbativeOU()])
def test_moving_average(propagator, start):
    model = mf.Ensemble(mf.rule(lambda w: -w), NO_DATA, 0.01, initial=1)
    run = model.averaged(start=start, decay=0.7).evolve(propagator, steps=9)
    expected = [1.0]
    for n, w in enumerate(run.w_mean.values[:-1]):
        expected.append(w if n <= start else 0.7 * expected[-1] + 0.3 * w)
    np.testing.assert_allclose(run.w_average_mean, expected)


@pytest.mark.parametrize("propagator", [simulation(), mf.PerturbativeOU()])
def test_a_moving_average_has_a_stationary_law(propagator):
    model = mf.Ensemble(mf.rule(lambda w, x: x - w), mf.Independent(x=mf.Normal()), 0.1, initial=0)
    law = model.averaged(decay=0.8).stationary(propagator)
    true = 1 / 19 * 0.2 / 1.8 * (1 + 0.72) / (1 - 0.72)
    assert abs(law.w_average_variance - true) <= 2 * law.w_average_variance_uncertainty


@pytest.mark.parametrize(
    "size", [np.linalg.norm, np.std, lambda w: np.sqrt(w @ w), lambda w: np.sqrt(np.mean(w**2))]
)
def test_a_norm_has_the_gradient_0_at_0(size):
    for power in (1, 2):
        rule = mf.gradient_descent(lambda w, power=power: size(w) ** power - w.sum())
        assert rule(w=np.zeros(3)).tolist() == [1, 1, 1]


@pytest.mark.slow
def test_the_root_of_a_long_sum():
    rule = mf.gradient_descent(lambda w: np.sqrt(sum(x * x for x in w)))
    np.testing.assert_allclose(rule(w=np.ones(1600)), -1 / 40)
