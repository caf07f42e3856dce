"""What is kept from an earlier trace is used only where nothing but gains and starts changed."""

import json

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from masterflow._backend import choice
from masterflow._modes import recursion
from support import NO_DATA, simulation

SIZE = 40
THEORY = mf.DeterministicEquivalent(cross_check=False)


def neuron(gain=0.1, decay=0.0, batch=2, power=1.0, start=1.0, noise=(0.5, 0.5)):
    spectrum = np.arange(1.0, SIZE + 1) ** -power
    data = mf.Independent(
        x=mf.Normal(std=spectrum**0.5), y=mf.Discrete([-1, 1], probabilities=noise)
    )
    rule = mf.gradient_descent(lambda w, x, y: (y - np.tanh(w @ x)) ** 2 + decay * w @ w)
    return mf.Ensemble(rule.minibatch(batch), data, gain, initial=np.full(SIZE, start))


def forget():
    choice._KERNELS._slots.cache_clear()
    recursion._READINGS._slots.cache_clear()


@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
@pytest.mark.parametrize("method", [simulation(16), THEORY, mf.Auto(seconds=0.3)])
def test_an_answer_does_not_depend_on_what_came_before(method):
    changes = [
        {},
        {"gain": 0.3},
        {"gain": np.linspace(0.2, 0, 30)},
        {"start": 0.1},
        {"decay": 0.1},
        {"decay": 0.2},
        {"decay": 1.0},
        {"batch": 3},
        {"power": 2.0},
        {"noise": (0.1, 0.9)},
        {"noise": (0.2, 0.8)},
    ]
    in_a_row = [neuron(**x).evolve(method, steps=[30]) for x in changes]
    for change, found in zip(changes, in_a_row, strict=True):
        forget()
        alone = neuron(**change).evolve(method, steps=[30])
        xr.testing.assert_equal(found, alone)
        assert json.loads(found.runs)[0].get("work") == json.loads(alone.runs)[0].get("work")


@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
@pytest.mark.parametrize(
    ("method", "module", "name"),
    [(simulation(16), choice, "_chosen"), (THEORY, recursion, "OneMode")],
)
def test_a_new_gain_derives_nothing_again(method, module, name, monkeypatch):
    before = neuron().evolve(method, steps=[1])
    monkeypatch.setattr(module, name, None)
    assert not neuron(gain=0.2).evolve(method, steps=[1]).w_mean.equals(before.w_mean)


@pytest.mark.parametrize("size", [2, 300])  # one for each kind of kernel
def test_a_new_number_in_the_rule_is_put_into_the_same_kernel(size, monkeypatch):
    def moved(a, b):
        rule = mf.rule(lambda w: a * w + np.sin(b * w) ** b / a)
        model = mf.Ensemble(rule, NO_DATA, 1.0, initial=np.ones(size))
        found = model.evolve(simulation(8), steps=[1]).w_mean
        np.testing.assert_allclose(found, 1 + a + np.sin(b) ** b / a, rtol=1e-14)

    def scaled(a):
        model = mf.Ensemble(mf.rule(lambda w: a * w), NO_DATA, 1.0, initial=np.ones(size))
        return model.evolve(simulation(8), steps=[1]).w_mean

    for a, b in [(0.3, 0.7), (0.7, 0.3), (1.0, 0.5), (-1e-200, 2.0)]:
        moved(a, b)
    scaled(0.3)
    monkeypatch.setattr(choice, "_chosen", None)
    np.testing.assert_allclose(scaled(0.7), 1.7)


def test_a_read_only_view_that_changes_leaves_nothing_stale():
    def moved_by(table):
        model = mf.Ensemble(mf.rule(lambda w: table - w), NO_DATA, 1.0, initial=np.zeros(SIZE))
        return model.evolve(simulation(1), steps=[1]).w_mean.values[0]

    numbers = np.arange(1.0, SIZE + 1)
    view = numbers.view()
    view.flags.writeable = False
    original = moved_by(view)
    numbers *= 2
    np.testing.assert_array_equal(moved_by(view), 2 * original)
    np.testing.assert_array_equal(moved_by(original), original)
