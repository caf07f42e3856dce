import numpy as np
import pytest

import masterflow as mf
from support import NO_DATA, assert_mean, coin, heavy_ball, model_of, paths, simulation

CONSTANT = mf.rule(lambda w: np.array([2.0, 0.0, -3.0]))


def first_steps(rule, data=NO_DATA, members=16, initial=(0, 0, 0)):
    return paths(model_of(rule, data, 1, initial), [1], members=members)[0] - initial


def test_wrappers_apply_left_to_right():
    matrix = np.array([[0, 0, 1], [1, 0, 1], [0, 0, -2]])
    np.testing.assert_array_equal(first_steps(CONSTANT.signed())[0], [1, 0, -1])
    np.testing.assert_array_equal(
        first_steps(CONSTANT.signed().preconditioned(matrix))[0], [-1, 0, 2]
    )
    np.testing.assert_array_equal(
        first_steps(CONSTANT.preconditioned(matrix).signed())[0], [-1, -1, 1]
    )


def test_scaled_sees_state_data_and_parameters():
    rule = mf.rule(lambda w, *, c=2.0: c * w).scaled(lambda w, x, c: x * c / w.sum())
    np.testing.assert_allclose(first_steps(rule, coin([3]), initial=(1, 2, 3))[0], [2, 4, 6])


def test_random_coordinate_moves_one_without_rescaling():
    steps, counts = np.unique(
        first_steps(CONSTANT.random_coordinate(), members=3000), axis=0, return_counts=True
    )
    np.testing.assert_array_equal(steps, [[0, 0, -3], [0, 0, 0], [2, 0, 0]])
    assert abs(counts - 1000).max() < 4 * np.sqrt(3000 * 2 / 9)


@pytest.mark.parametrize(
    ("wrap", "covariance"),
    [
        (lambda rule: rule.with_noise(mf.Normal(std=2)), 1 + 4 * np.eye(2)),
        (lambda rule: rule.with_noise(mf.Normal(std=[1, 3])), 1 + np.diag([1, 9])),
        (lambda rule: rule.with_noise(mf.Normal(std=2)).minibatch(4), 0.25 + np.eye(2)),
        (lambda rule: rule.minibatch(4).with_noise(mf.Normal(std=2)), 0.25 + 4 * np.eye(2)),
        (lambda rule: rule.minibatch(25).preconditioned(5 * np.eye(2)), np.ones((2, 2))),
        (lambda rule: rule.random_coordinate(), np.eye(2) / 2),
    ],
)
def test_random_wrappers_in_theory_and_simulation(wrap, covariance):
    model = model_of(wrap(mf.rule(lambda w, x: x - w)), coin([-1, 1]), 1, [0, 0])
    theory = model.evolve(mf.PerturbativeOU(), steps=[1], covariance=True)
    np.testing.assert_allclose(theory.covariance[0], covariance, atol=1e-12)
    run = model.evolve(simulation(), steps=[1], observe={"outer": lambda w: np.outer(w, w)})
    assert_mean(run, "outer", covariance)


def test_parts_update_together_each_with_its_gain_and_walls():
    rule = mf.rule(lambda a, M: {"a": M[0, 1], "M": a * np.ones((2, 2))}, state=("a", "M"))
    model = model_of(
        rule.signed(part="M"),
        gain={"a": mf.Constant(0.5), "M": mf.PowerLaw(1.0)},
        initial={"a": -1, "M": [[0, 4], [0, 0]]},
        projection={"M": mf.Box(low=[-0.75, -np.inf])},
    )
    np.testing.assert_array_equal(paths(model, 2, "a")[:, 0], [-1, 1, 2.5])
    np.testing.assert_array_equal(paths(model, [2], "M")[0, 0], [[-0.25, 3.5], [-0.25, -0.5]])


class Stepwise(mf.Schedule):
    def __call__(self, step):
        return 1.0 if step < 2 else 2**-step


@pytest.mark.parametrize(
    ("schedule", "gains"),
    [
        (mf.Constant(0.5), [0.5] * 4),
        (mf.PowerLaw(2, exponent=0.5, offset=4), 2 / np.sqrt([4, 5, 6, 7])),
        (mf.Staircase(1, every=2, factor=0.1), [1, 1, 0.1, 0.1]),
        (Stepwise(), [1, 1, 0.25, 0.125]),
    ],
)
def test_schedules_count_from_zero(schedule, gains):
    np.testing.assert_allclose([schedule(n) for n in range(4)], gains)
    run = model_of(lambda w: 1.0, gain=schedule).evolve(simulation(1), steps=4)
    np.testing.assert_allclose([run.w_mean, run.ode_time], [np.cumsum([0, *gains])] * 2)


class Falling(mf.Schedule):
    def __call__(self, step):
        return 1 - step / 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: model_of(lambda w, y: y), r"argument 'y'.*\['w', 'x'\]"),
        (lambda: model_of(lambda w, x: x, initial=[0, 0]), r"shape \(\).*shape \(2,\)"),
        (lambda: model_of(lambda w: None), "real numbers, not None"),
        (lambda: model_of(lambda w: "1"), "real numbers"),
        (lambda: model_of(lambda w, x: w @ x), r"failed on one sample \(w of shape \(\)"),
        (lambda: model_of(lambda x: x), "both a part of the state and a data field"),
        (lambda: model_of(lambda w, *, c: c), r"bind\(c=...\)"),
        (lambda: mf.rule(lambda w, c: c).bind(c=1), "keyword-only"),
        (lambda: mf.rule(lambda w, *, c: c).bind(c=np.nan), "'c'.*nan"),
        (lambda: mf.rule(lambda w: w, state=("w", "v")), r"\['w', 'v'\]"),
        (lambda: mf.rule(3), "must be a function"),
        (lambda: model_of(mf.rule(lambda w, v: w, state=("w", "v"))), "no mapping"),
        (lambda: heavy_ball().rule.signed(part="u"), r"part must be one of \['w', 'v'\]"),
        (lambda: heavy_ball().replace(schedule={"w": mf.Constant(1)}), r"keys \['w'\]"),
        (lambda: heavy_ball().replace(gain=1), "replace takes"),
        (lambda: model_of(CONSTANT.preconditioned(np.eye(2)), initial=[0, 0, 0]), r"\(3, 3\)"),
        (lambda: model_of(CONSTANT.scaled(lambda w: w), initial=[0, 0, 0]), "one number"),
        (
            lambda: model_of(CONSTANT.with_noise(mf.Normal(std=[1, 1])), initial=[0, 0, 0]),
            r"\(2,\)",
        ),
        (lambda: CONSTANT.minibatch(0), "at least 1"),
        (lambda: mf.Constant(-0.1), "at least 0; got -0.1"),
        (lambda: mf.Constant("0.1"), "finite number"),
        (lambda: mf.PowerLaw(np.nan), "finite number"),
        (lambda: mf.PowerLaw(1, offset=0), "above 0"),
        (lambda: mf.Staircase(1, every=1.5), "whole number"),
        (
            lambda: model_of(lambda w: w, gain=Falling()).evolve(simulation(), steps=9),
            r"\(3\).*-0.5",
        ),
        (lambda: heavy_ball().replace(schedule="fast"), r"PowerLaw\(0.1\)"),
        (lambda: heavy_ball().replace(data=mf.Normal()), "DataMeasure"),
        (lambda: heavy_ball().replace(initial=np.nan), "initial must be finite"),
        (lambda: heavy_ball().replace(projection=mf.Box(low=[0, 0])), "does not fit"),
        (lambda: mf.Box(low=1, high=0), "low must not exceed"),
        (lambda: mf.MonteCarlo(members=0), "members.*at least 1"),
        (lambda: mf.MonteCarlo(seed=-1), "seed"),
        (lambda: mf.MonteCarlo(members=5, paths=6), "must not exceed"),
    ],
)
def test_bad_models_are_explained(build, message):
    with pytest.raises(mf.ModelError, match=message):
        build()
