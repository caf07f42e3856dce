"""What the pictures hold."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import masterflow as mf
from support import double_well, heavy_ball, relaxation, simulation

ALL = [mf.FluidLimit(), simulation(), mf.PerturbativeOU()]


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


def test_learning_curve_draws_the_median_between_bands():
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    run = relaxation(initial=3).evolve(simulation(), steps=20, quantiles=levels)
    axes = mf.plot.learning_curve(run, "w")
    median, mean = (line.get_ydata() for line in axes.lines)
    np.testing.assert_array_equal(median, run.w_quantile.sel(quantile=0.5))
    np.testing.assert_array_equal(mean, run.w_mean)
    assert axes.get_ylabel() == "median of w"
    for band, pair in zip(axes.collections, ([0.05, 0.95], [0.25, 0.75]), strict=True):
        heights = band.get_paths()[0].vertices[:, 1]
        assert set(heights) == set(run.w_quantile.sel(quantile=pair).values.flat)
    lone = mf.plot.learning_curve(run.sel(quantile=0.95), "w")
    np.testing.assert_array_equal(lone.lines[1].get_ydata(), run.w_quantile.sel(quantile=0.95))
    assert lone.get_ylabel() == "mean of w"
    for unnamed in run.sel(quantile=0.5, drop=True), run.isel(quantile=[]):
        assert len(mf.plot.learning_curve(unnamed, "w").lines) == 1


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


def test_densities_in_one_and_two_dimensions():
    run = relaxation().evolve(ALL[2], steps=60, bins={"w": 20})
    lines = mf.plot.densities(run).lines
    assert [line.get_label() for line in lines] == [f"step = {n}" for n in range(10, 61, 10)]
    np.testing.assert_array_equal(lines[-1].get_ydata(), run.density[-1])
    axes = mf.plot.densities(mf.compare(heavy_ball().stationary, ALL[1:], bins={"w": 20, "v": 30}))
    contours = [x for x in axes.collections if not x.filled]
    assert (axes.get_xlabel(), axes.get_ylabel(), len(contours)) == ("w", "v", 2)
    assert len(axes.collections) > 2  # the shading of an uncertainty


def test_a_phase_portrait_fills_the_stable_points():
    ax = mf.plot.phase_portrait(double_well(0.1), bounds={"w": (-2, 2)})
    points = {x.get_fillstyle(): x.get_xdata() for x in ax.lines if x.get_marker() == "o"}
    np.testing.assert_allclose(points["full"], [-1, 1])
    np.testing.assert_allclose(points["none"], [0], atol=1e-9)
