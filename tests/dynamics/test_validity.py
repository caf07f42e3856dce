"""Models whose Jacobian at the fixed point misleads, beside similar ones where it does not."""

import numpy as np
import pytest
import scipy.stats

import masterflow as mf
from masterflow.analysis._asymptotics import asymptotics
from masterflow.analysis._fixed_points import fixed_points
from support import NOISE, assert_mean, coin, model_of, simulation, warns

STICKY = mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]])


def with_memory(function, data=NOISE):
    gains = {"w": mf.Constant(0.01), "z": mf.Constant(1)}
    return model_of(mf.rule(function, state=gains), data, gains, {"w": 1, "z": 0})


def trace(w, z, current, following):
    """TD(lambda), with the features 1 and 2."""
    eligibility = 0.45 * z + 1 + current
    error = 1 - current + 0.5 * (1 + following) * w - (1 + current) * w
    return {"w": error * eligibility, "z": eligibility - z}


@pytest.mark.parametrize(
    "model",
    [
        with_memory(lambda w, z, x: {"w": (2 * z * z - 1) * w, "z": x - z}),
        with_memory(lambda w, z, x: {"w": z * z - w, "z": x - z}),
        with_memory(trace, STICKY),
        with_memory(lambda w, z, current: {"w": current * z - w, "z": current - z}, STICKY),
    ],
)
def test_a_fast_part_that_cannot_be_held_at_its_mean(model):
    with pytest.warns(mf.AccuracyWarning, match="a fast part is noisy"):
        fixed_points(model, guesses=[[0.1, 0.1]])
    with pytest.raises((mf.AccuracyWarning, mf.UnsupportedError), match="fast part"):
        model.stationary(mf.PerturbativeOU())


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        with_memory(lambda w, z, x: {"w": z, "z": x + np.tanh(2 - w) - z / 2}),
        with_memory(lambda w, z, x: {"w": z, "z": x + np.tanh(2 - w - 0.005 * z) - z / 2}),
        with_memory(lambda w, z, current: {"w": z, "z": 4 * current - w - z / 2}, STICKY),
        with_memory(lambda w, z, x: {"w": x + z**2 + 1 - w, "z": 1 - z}),
    ],
)
def test_momentum_and_quiet_fast_parts_get_no_warning(model):
    assert fixed_points(model, guesses=[[1.5, 0.5]]).location[0, 0] == pytest.approx(2)
    assert_mean(model.stationary(simulation(500)), "w", 2)


def test_a_fast_part_with_an_infinite_variance():
    data = mf.Independent(x=scipy.stats.t(2))
    model = with_memory(lambda w, z, x: {"w": z, "z": x - w - z}, data)
    assert fixed_points(model, guesses=[[1, 1]]).stable.all()


def q_learning(rewards):
    def rule(q, action, e, *, rewards):
        change = np.zeros_like(q)
        change[action] = rewards[action] + e + 0.8 * np.max(q) - q[action]
        return change

    data = mf.Independent(action=mf.Discrete([0, 1]), e=mf.Normal())
    return model_of(mf.rule(rule).bind(rewards=np.array(rewards)), data, 0.02, [0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        q_learning([0.0, 0.0]),
        q_learning([3.0, 3.0]),
        model_of(lambda w, x: x - w + abs(w) / 2, coin([-1, 1]), initial=1),
    ],
)
def test_a_corner_at_the_fixed_point(model):
    with pytest.raises(mf.UnsupportedError, match="corner"):
        asymptotics(model)
    with pytest.warns(mf.AccuracyWarning, match="corner"):
        fixed_points(model)


def test_a_corner_elsewhere_is_no_matter():
    np.testing.assert_allclose(asymptotics(q_learning([1.0, 0.0])).location, [5, 4])


def test_a_transient_whose_slope_depends_on_a_fast_part():
    model = with_memory(lambda w, z, x: {"w": x + (z * z / 2 - 1) * w, "z": x - z})
    with warns("may be off"):
        model.replace(initial=0).evolve(mf.PerturbativeOU(), steps=[1500])  # half the true variance


@pytest.mark.slow
@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize(
    "model",
    [
        model_of(lambda w, x: x + 0.1 - w - 2 * np.maximum(w, 0), gain=0.05, initial=0.1),
        model_of(lambda w, x: np.clip(x - w, -1, 1), coin([-0.98, 0.98]), 0.05),
        model_of(lambda w, x: np.clip(x - w, -0.55, 0.55), coin([-1.5, -0.5, 0.5, 1.5])),
    ],
)
def test_a_corner_inside_the_law(model, order):
    """The Gaussian's variance is a third too low."""
    with warns("may be off"):
        model.stationary(mf.PerturbativeOU(order=order))
    with warns("may be off"):
        model.evolve(mf.PerturbativeOU(order=order), steps=[200])
    narrow = model.replace(schedule=mf.Constant(1e-4))
    theory = narrow.stationary(mf.PerturbativeOU(order=order)).w_variance
    np.testing.assert_allclose(theory, narrow.stationary(mf.KramersMoyal()).w_variance, rtol=0.01)


@pytest.mark.slow
def test_a_noisy_baseline_adds_to_the_noise():
    def reinforce(w, z, e, x):
        advantage = 3 * x - (w + e) ** 2 - z
        return {"w": advantage * e, "z": advantage / 2}

    model = with_memory(reinforce, mf.Independent(NOISE, e=mf.Normal()))
    with warns("may be off"):
        model.stationary(mf.PerturbativeOU())
    with warns("may be off"):
        model.replace(initial=0).evolve(mf.PerturbativeOU(), steps=[2000])
    assert fixed_points(model, guesses=[[1, 1]]).stable.all()


def test_a_signed_trace_on_a_chain():
    def rule(w, z, current, x):
        return {"w": np.sign(x + current - w) * z, "z": 1 + current - z}

    with pytest.warns(mf.AccuracyWarning, match="a fast part is noisy"):
        fixed_points(with_memory(rule, mf.Independent(STICKY, NOISE)), guesses=[[0.4, 1.5]])


@pytest.mark.slow
@pytest.mark.parametrize("initial", [0, 1, 3])
def test_a_saturated_force_far_away_is_no_fixed_point(initial):
    rule = mf.rule(lambda w, v, x: {"w": np.tanh(v), "v": (x - w - v) / 10}, state=("w", "v"))
    np.testing.assert_allclose(
        fixed_points(model_of(rule, initial=initial)).location, [[0, 0]], atol=1e-9
    )
