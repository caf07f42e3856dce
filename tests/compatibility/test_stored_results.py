"""Results that release 0.1.0 saved still open, and join today's. Never write these files again."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import coin, model_of, relaxation, simulation

MODEL = relaxation(initial=1.0)


def stored(kind):
    return xr.load_dataset(Path(__file__).with_name(f"schema_1_{kind}.nc"))


def layout(result):
    return {(name, x.dims) for name, x in result.variables.items()} | set(result.attrs)


def test_a_stored_comparison_is_analysed_and_drawn():
    run = stored("evolve")
    assert (run.masterflow_schema, run.kind) == (1, "evolve")
    assert json.loads(run.runs)[0]["settings"]["seed"] == 0
    distance = mf.analysis.distance(run, reference="PerturbativeOU")
    assert 0 < distance.sel(propagator="MonteCarlo", step=10) < 0.03
    fit = mf.analysis.convergence_rate(run.w_mean[1], law="exponential", window=(0, 10))
    assert fit.decay == pytest.approx(-np.log(0.9))
    assert len(mf.plot.learning_curve(run, "square").get_legend().get_texts()) == 2
    assert mf.plot.densities(run.sel(step=10)).has_data()

    edges = np.linspace(-1, 1.5, 11)
    methods = [simulation(paths=2), mf.PerturbativeOU()]
    request = {"bins": {"w": edges}, "covariance": True, "observe": {"square": lambda w: w**2}}
    assert layout(mf.compare(MODEL.evolve, methods, steps=10, **request)) >= layout(run)


def test_stored_laws_and_passages_are_todays():
    walk = model_of(lambda w, x: x, coin([1, -1], [2 / 3, 1 / 3]), 1, 1)
    for today in [
        MODEL.stationary(mf.PerturbativeOU(), bins={"w": np.linspace(-1, 1, 9)}),
        walk.first_passage(mf.ExactPiecewise(), leaves={"w": (0, 4)}, steps=3),
    ]:
        old = stored(today.kind)
        assert layout(old) <= layout(today)
        xr.testing.assert_allclose(old, today[list(old.variables)])
