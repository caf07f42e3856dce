"""Which models the tools that study the mean field take."""

import numpy as np
import pytest

import masterflow as mf
from masterflow._reductions.momentum import overdamped
from masterflow.analysis._field import admitted, unaveraged
from support import NO_DATA, model_of


@pytest.mark.parametrize("tool", [mf.analysis.fixed_points, mf.analysis.asymptotics])
def test_a_large_model_is_refused_before_it_is_traced(tool):
    calls = []
    model = model_of(lambda w: calls.append(1) or -w, NO_DATA, initial=np.zeros(600)).averaged()
    calls.clear()
    with pytest.raises(mf.UnsupportedError, match="600 components"):
        tool(model)
    assert not calls


def test_a_large_part_with_the_gain_1_is_refused_too():
    with pytest.raises(mf.UnsupportedError, match="600 components"):
        mf.analysis.fixed_points(model_of(lambda w: -w, NO_DATA, 1, np.zeros(600)))


def test_a_velocity_and_averages_do_not_count_towards_the_limit():
    ready = model_of(mf.rule(lambda w: -w).with_momentum(0.9), NO_DATA, initial=np.zeros(500))
    gains = {"w": mf.Constant(0.1), "v": mf.Constant(1)}
    rule = mf.rule(lambda w, v: {"w": v, "v": -w - v / 10}, state=gains)
    for model in (ready, model_of(rule, NO_DATA, gains, np.zeros(500))):
        problem = overdamped(unaveraged(model.averaged("w")))
        assert admitted(problem, "fixed_points").size == 500
