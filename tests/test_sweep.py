"""Sweeps without an executor. Those with one are in test_tasks.py."""

import itertools
import json

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import approximate, model_of, relaxation, simulation

ALL = [mf.FluidLimit(), simulation(), mf.PerturbativeOU()]


def test_sweep_is_an_outer_product():
    def run(rate, start):
        return mf.compare(relaxation(gain=rate, initial=start).evolve, ALL[1:], steps=3)

    result = mf.sweep(run, {"rate": [0.5, 0.1], "start": np.array([1, 2, 3])})
    assert result.w_mean.dims == ("rate", "start", "propagator", "step")
    assert result.rate.values.tolist() == [0.5, 0.1]
    expected = result.start * (1 - result.rate) ** result.step
    assert abs(result.w_mean.sel(propagator="PerturbativeOU") - expected).max() < 1e-14
    assert abs(result.ode_time - result.rate * result.step).max() < 1e-14
    assert len(json.loads(result.runs)) == 12


def test_sweep_of_numbers_objects_and_unequal_steps():
    gains = mf.sweep(lambda schedule: schedule(1), {"schedule": [mf.Constant(0.1), mf.PowerLaw(1)]})
    assert gains.sel(schedule="Constant(rate=0.1)") == 0.1
    result = mf.sweep(lambda n: relaxation().evolve(ALL[0], steps=n), {"n": [1, 2]})
    assert result.w_mean.notnull().sum("step").values.tolist() == [2, 3]


@approximate
def test_sweep_names_the_point_that_fails():
    with pytest.raises(mf.ModelError, match=r"at rate=-1"):
        mf.sweep(lambda rate: mf.Constant(rate).rate, {"rate": [1, -1]})
    with pytest.raises(mf.ModelError, match="different bins"):
        mf.sweep(lambda a: relaxation(gain=a).stationary(ALL[2], bins={"w": 5}), {"a": [0.1, 0.2]})
    with pytest.raises(mf.ModelError, match="one or more values"):
        mf.sweep(float, {"rate": 0.1})


@pytest.mark.slow
def test_a_sweep_pads_results_of_unequal_shape(tmp_path):
    def rest(size):
        return relaxation(initial=np.zeros(size)).stationary(mf.PerturbativeOU())

    def points(r):
        return mf.analysis.fixed_points(model_of(lambda w, x: r * w - w**3 + x))

    laws, found = mf.sweep(rest, {"size": [1, 3, 2]}), mf.sweep(points, {"r": [-1, 1]})
    np.testing.assert_allclose(laws.w_variance.sel(size=2), [0.05, 0.05, np.nan])
    np.testing.assert_allclose(found.location[..., 0], [[0, np.nan, np.nan], [-1, 0, 1]], atol=1e-9)
    assert found.kind.values.tolist() == [["sink", "", ""], ["sink", "source", "sink"]]
    found.to_netcdf(tmp_path / "points.nc")
    ranges = mf.sweep(np.arange, {"stop": [1, 2]})
    np.testing.assert_array_equal(ranges, [[0, np.nan], [0, 1]])


def test_results_that_cannot_be_joined_are_not_lost():
    with pytest.raises(Exception, match="returned") as failure:
        mf.sweep(lambda k: [xr.Dataset({"a": 1}), xr.DataArray(2)][k], {"k": [0, 1]})
    assert [point for point, _ in failure.value.returned] == [{"k": 0}, {"k": 1}]


@pytest.mark.parametrize(
    "values",
    [
        [np.zeros(20), np.ones(20)],
        [lambda: 0, lambda: 1],
        [1, "1"],
        [2**53 + 1, 2.0**53],
        ["None", None],
    ],
)
def test_different_values_of_a_sweep_get_different_labels(values):
    assert len(set(mf.sweep(lambda x: 0, {"x": values}).x.values)) == 2


def test_ctrl_c_keeps_the_finished_datasets():
    def run(rate):
        if rate == 0.2:
            raise KeyboardInterrupt
        return relaxation(gain=rate).stationary(mf.PerturbativeOU())

    with pytest.raises(KeyboardInterrupt) as caught:
        mf.sweep(run, {"rate": [0.1, 0.2, 0.3]})
    np.testing.assert_allclose(caught.value.finished.w_variance, [0.05, np.nan, np.nan])
    assert caught.value.finished.masterflow_schema == 1


def test_a_sweep_shows_progress(capsys):
    mf.sweep(lambda a: a, {"a": [1, 2, 3]}, progress=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("values", [range(10**9), itertools.count(), range(1001)])
def test_a_huge_sweep_is_refused_at_once(values):
    with pytest.raises(mf.UnsupportedError, match="1,000,000"):
        mf.sweep(lambda a, b: a, {"a": values, "b": range(1000)})


def test_a_sweep_names_no_single_method():
    methods = [mf.FluidLimit(), mf.PerturbativeOU()]
    swept = mf.sweep(lambda k: relaxation().evolve(methods[k], steps=1), {"k": [0, 1]})
    assert "method" not in swept.attrs


def test_a_failed_point_borrows_no_coordinates():
    def run(rate):
        return relaxation(gain=rate).evolve(mf.FluidLimit(), steps=[10])

    with pytest.raises(mf.ModelError) as caught:
        mf.sweep(run, {"rate": [0.1, -1, 0.2]})
    np.testing.assert_allclose(caught.value.finished.ode_time[:, 0], [1, np.nan, 2])


def test_padding_suits_the_type():
    def point(n):
        return xr.Dataset(
            {"x": ("k", [1] * n), "flag": ("k", [True] * n), "text": ("k", ["a"] * n)}
        )

    short = mf.sweep(point, {"n": [1, 2]}).sel(n=1)
    np.testing.assert_array_equal(short.x, [1, np.nan])
    assert short.flag.values.tolist() == [True, False]
    assert short.text.values.tolist() == ["a", ""]
    assert "k" not in short.coords
    assert mf.sweep(np.arange, {"stop": [0, 2]}).count() == 2
