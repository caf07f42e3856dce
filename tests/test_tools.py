"""compare, sweep, analysis and plot."""

import functools
import json

import matplotlib.pyplot as plt
import networkx
import numpy as np
import pytest
import scipy.stats
import xarray as xr

import masterflow as mf
from support import approximate, heavy_ball, model_of, relaxation, simulation

ALL = [mf.FluidLimit(), simulation(), mf.PerturbativeOU()]


@pytest.mark.parametrize("wrap", [lambda verb: verb, functools.partial])
def test_compare_shares_bins_that_suit_all(wrap):
    laws = mf.compare(wrap(relaxation().stationary), ALL, bins={"w": 30})
    assert laws.propagator.values.tolist() == ["FluidLimit", "MonteCarlo", "PerturbativeOU"]
    assert laws.density.shape == (3, 30)
    assert laws.outside.max() < 1e-4
    assert laws.w_upper.max() < 6 / np.sqrt(19)
    assert laws.w_mean_stderr.notnull().values.tolist() == [False, True, False]
    assert [run["propagator"] for run in json.loads(laws.runs)] == laws.propagator.values.tolist()


def test_compare_labels():
    def labels(propagators):
        return mf.compare(relaxation().evolve, propagators, steps=1).propagator.values.tolist()

    assert labels([simulation(5), simulation(7)]) == [
        "MonteCarlo(members=5)",
        "MonteCarlo(members=7)",
    ]
    assert len(set(labels([mf.FluidLimit()] * 2))) == 2
    assert labels({"z": mf.FluidLimit(), "a": simulation()}) == ["z", "a"]


def test_compare_skips_on_request():
    with pytest.raises(mf.UnsupportedError, match="fast part"):
        mf.compare(heavy_ball().stationary, ALL)
    laws = mf.compare(heavy_ball().stationary, ALL, unsupported="skip", bins={"w": 9})
    assert (
        laws.supported.values.tolist()
        == laws.w_mean.notnull().values.tolist()
        == [False, True, True]
    )
    assert np.isnan(mf.analysis.distance(laws, reference="MonteCarlo")[0])
    assert len(mf.plot.densities(laws).lines) == 2
    with pytest.raises(mf.UnsupportedError, match="None of these"):
        mf.compare(heavy_ball().stationary, ALL[:1], unsupported="skip")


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


@approximate
def test_distance_between_two_gaussians_counts_the_outside():
    def law(mean):
        model = relaxation(mf.Independent(x=mf.Normal(mean=mean, std=2)), 0.5)  # variance 1
        return model.stationary(mf.PerturbativeOU(), bins={"w": [-np.inf, -1, 0.5]})

    exact = 2 * scipy.stats.norm.cdf(0.5) - 1
    assert mf.analysis.distance(law(0), reference=law(1)) == pytest.approx(exact)
    assert mf.analysis.distance(law(0), reference=law(1), metric="l1") == pytest.approx(2 * exact)


def test_distance_keeps_other_dimensions_and_explains_itself():
    run = mf.compare(relaxation().evolve, ALL, steps=4, bins={"w": 20})
    distance = mf.analysis.distance(run, reference="PerturbativeOU")
    assert isinstance(distance, xr.DataArray)
    assert distance.dims == ("propagator", "step")
    assert distance.sel(propagator="MonteCarlo").max() < 2 * 0.4 * np.sqrt(20 / 4000)
    for options in ({"reference": "Other"}, {"reference": "MonteCarlo", "metric": "l2"}):
        with pytest.raises(mf.ModelError, match="one of"):
            mf.analysis.distance(run, **options)
    with pytest.raises(mf.ModelError, match="no step in common"):
        mf.analysis.distance(run.sel(step=[1]), reference=run.sel(step=[2]))
    with pytest.raises(mf.ModelError, match="with bins"):
        mf.analysis.distance(run.drop_vars("probability"), reference="MonteCarlo")


def test_learning_curve_draws_the_means():
    model = relaxation(initial=[3, 3], dims="price", coords={"price": ["$a_", "b$"]})
    run = mf.compare(model.evolve, ALL[1:], steps=50, observe={"error": lambda w: w @ w})
    given = plt.subplots()[1]
    assert mf.plot.learning_curve(run, "error", ax=given) is given
    np.testing.assert_array_equal([line.get_ydata() for line in given.lines], run.error_mean)
    assert (given.get_yscale(), len(given.collections)) == ("log", 2)
    axes = mf.plot.learning_curve(run, "w")
    axes.figure.canvas.draw()
    assert len(axes.lines) == 4
    with pytest.raises(mf.ModelError, match=r"\['w', 'error'\]"):
        mf.plot.learning_curve(run, "loss")


def test_densities_in_one_and_two_dimensions():
    run = relaxation().evolve(ALL[2], steps=60, bins={"w": 20})
    lines = mf.plot.densities(run).lines
    assert [line.get_label() for line in lines] == [f"step = {n}" for n in range(10, 61, 10)]
    np.testing.assert_array_equal(lines[-1].get_ydata(), run.density[-1])
    axes = mf.plot.densities(mf.compare(heavy_ball().stationary, ALL[1:], bins={"w": 20, "v": 30}))
    contours = [x for x in axes.collections if not x.filled]
    assert (axes.get_xlabel(), axes.get_ylabel(), len(contours)) == ("w", "v", 2)
    assert len(axes.collections) > 2  # the shading of an uncertainty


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


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_tuples_as_labels_are_saved_as_text(engine, tmp_path):
    def parts(seed):
        return mf.spectral.graph_partition(networkx.grid_2d_graph(2, 5), seed=seed)

    assert parts(0).node.values[1] == (0, 1)
    for result in (parts(0), mf.sweep(parts, {"seed": [0, 1]})):
        result.to_netcdf(tmp_path / "parts.nc", engine=engine)
        assert xr.load_dataset(tmp_path / "parts.nc", engine=engine).node[1] == "(0, 1)"
