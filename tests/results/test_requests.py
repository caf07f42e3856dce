"""The arguments of the verbs, and how faulty ones are explained."""

import json

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import coloured_noise, relaxation, simulation

VECTOR = relaxation(initial=[0, 0])


@pytest.mark.parametrize("seed", [None, 2**100])
@pytest.mark.parametrize("engine", ["scipy", pytest.param("h5netcdf", marks=pytest.mark.slow)])
def test_metadata_survives_two_writes(seed, engine, tmp_path):
    propagators = [mf.MonteCarlo(members=9, seed=seed, paths=2), mf.FluidLimit()]
    result = saved = mf.compare(coloured_noise().evolve, propagators, steps=3, unsupported="skip")
    for name in ("first.nc", "second.nc"):
        result.to_netcdf(tmp_path / name, engine=engine)
        result = xr.load_dataset(tmp_path / name, engine=engine)
    xr.testing.assert_identical(result, saved)
    (run,) = json.loads(result.runs)
    assert run["settings"]["seed"] == seed
    assert run["seed"] == seed or (seed is None and run["seed"] > 0)


@pytest.mark.parametrize(
    "steps", [np.logspace(0, 2, 3), (100, 10, 1, 10), xr.DataArray([1, 10, 100])]
)
def test_steps_come_out_in_order_and_once(steps):
    assert VECTOR.evolve(mf.FluidLimit(), steps=steps).step.values.tolist() == [1, 10, 100]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"steps": -1}, "at least 0"),
        ({"steps": [1.5]}, "whole numbers"),
        ({"steps": []}, "whole numbers"),
        ({"steps": None}, "steps"),
        ({"bins": {"w": 5}}, "'w_0', 'w_1'"),
        ({"bins": 5}, "mapping"),
        ({"bins": {"w_0": 0}}, "at least 1"),
        ({"bins": {"w_0": [1, 0]}}, "increasing"),
        ({"observe": {"w": lambda w: w}}, "name of a part"),
        ({"observe": {"w_0": lambda w: w[0]}}, "names both"),
        ({"observe": {"passage": lambda w: w}}, "two things"),
        ({"observe": {"step": lambda w: w[0]}, "bins": {"step": 3}}, "two things"),
        ({"observe": {"error": lambda w, y: w - y}}, r"'y'.*'w'.*'x'"),
        ({"observe": {"error": 3}}, "must be a function"),
        ({"propagator": mf.MonteCarlo}, r"MonteCarlo\(\)"),
    ],
)
def test_bad_requests_are_explained(asked, message):
    with pytest.raises(mf.ModelError, match=message):
        VECTOR.evolve(**{"propagator": simulation(), "steps": 1, **asked})


@pytest.mark.parametrize("leaves", [{}, {"w_0": 1}, {"w_0": (1, 0)}, {"v": (0, 1)}])
def test_bad_boxes_are_explained(leaves):
    with pytest.raises(mf.ModelError, match="leaves"):
        VECTOR.first_passage(simulation(), leaves=leaves, steps=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dims": ("a", "b")}, "1 different names"),
        ({"dims": "step"}, "two things"),
        ({"dims": "a", "coords": {"a": [1]}}, r"\{'a': 2\}"),
        ({"coords": {"a": [1, 2]}}, "w_dim_0"),
        ({"dims": ("a", "a"), "initial": np.eye(2)}, "2 different names"),
    ],
)
def test_bad_dimensions_are_explained(changes, message):
    with pytest.raises(mf.ModelError, match=message):
        VECTOR.replace(**changes)


@pytest.mark.parametrize(
    "asked",
    [
        {"steps": 10**12},
        {"steps": range(10**12)},
        {"steps": 1, "bins": {"w_0": 10**6, "w_1": 10**6}},
        {"steps": 10**6, "propagator": simulation(paths=4000)},
    ],
)
def test_a_huge_result_is_refused_at_once(asked):
    with pytest.raises(mf.UnsupportedError, match="limit of 100,000,000"):
        VECTOR.evolve(**{"propagator": simulation(), **asked})
