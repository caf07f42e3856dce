"""A long normalised filter, whose steps would be huge on an empty delay line."""

import numpy as np

import masterflow as mf
from support import simulation


def test_ordinary_data_are_not_taken_for_rare_ones():
    data = mf.Independent(u=mf.Normal(), y=mf.Normal(std=0.03))
    data = data.filtered("u", a=[1, -0.9], name="v").delay_line("v", taps=256, name="x")
    model = mf.Ensemble(mf.rules.nlms, data, 0.5, initial=np.zeros(256))
    run = model.evolve(simulation(100), steps=[2000], observe={"error": lambda w: w @ w}, keep=())
    assert run.error_mean_uncertainty < 3 * run.error_mean_stderr
