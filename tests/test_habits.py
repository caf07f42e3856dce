"""What a user sees: a printed model, progress, and learning curves."""

import sys
import time

import numpy as np
import pytest

import masterflow as mf
from masterflow import _tasks
from support import model_of, relaxation, simulation


def test_a_model_prints_as_its_recursion():
    data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    model = model_of(mf.rules.lms.minibatch(4), data, 0.5, projection=mf.Box(low=0))
    *step, _, last = str(model).splitlines()
    assert step == ["Q = (y - w * x) * x", "Q = mean of Q over 4 data", "w <- clip(w + 0.5 * Q)"]
    assert last == "start: w = 0.0"
    sgd = mf.gradient_descent(lambda w, x, y: (y - w * x) ** 2 / 2)
    assert str(model_of(sgd.signed().with_momentum(0.9), data, 0.5)).splitlines()[:-2] == [
        "loss = (y - w * x)**2 / 2",
        "Q = -d loss / d w",
        "Q = sign(Q)",
        "w_velocity <- 0.9 * w_velocity + Q",
        "Q = w_velocity",
        "w <- w + 0.5 * Q",
    ]


def test_the_lazy_modules_are_listed():
    assert {"plot", "spectral", "symbolic", "Ensemble"} <= set(dir(mf))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_on_a_terminal_and_not_in_a_log(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(_tasks, "_SECONDS_BEFORE_BAR", 0)
    _tasks.watched(time.sleep)(1.5 * is_terminal)
    assert ("working" in capsys.readouterr().err) == is_terminal
    relaxation().evolve(mf.MonteCarlo(), steps=1)
    assert ("MonteCarlo" in capsys.readouterr().err) == is_terminal


def test_a_swept_value_has_one_colour_and_a_method_one_style():
    def both(gain):
        methods = [simulation(100, paths=2), mf.ExactMoments()]
        return mf.compare(
            relaxation(gain=gain, initial=3).evolve, methods, steps=20, observe=square
        )

    square = {"square": lambda w: w**2}
    runs = mf.sweep(both, {"gain": [0.05, 0.1, 0.2]})
    ax = mf.plot.learning_curve(runs, "square", decibels=True, log_steps=True)
    means = {x.get_label(): x for x in ax.lines if not x.get_label().startswith("_")}
    assert (len(means), len(ax.lines), ax.get_xscale()) == (6, 6 + 3 * 2, "log")
    assert len({(label.split(", ")[0], x.get_color()) for label, x in means.items()}) == 3
    assert len({(label.split(", ")[1], x.get_linestyle()) for label, x in means.items()}) == 2
    assert len({(x.get_color(), x.get_linestyle()) for x in means.values()}) == 6
    assert len(ax.get_legend().get_texts()) == 3 + 2
    first = means["gain = 0.1, ExactMoments"].get_xydata()[0]
    np.testing.assert_allclose(first, [1, 10 * np.log10(2.7**2 + 0.01)])


def test_decibels_of_a_negative_mean_are_refused():
    with pytest.raises(mf.ModelError, match="square"):
        mf.plot.learning_curve(relaxation(initial=-1).evolve(steps=3), "w", decibels=True)
