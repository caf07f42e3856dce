"""Whatever a verb or a sweep returns can be saved, and reopened whole."""

import datetime
import decimal
import fractions

import networkx
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import masterflow as mf
from support import coin, model_of, relaxation, simulation

DAYS = pd.date_range("2020-01-01", periods=2)
LABELS = {
    "intervals": pd.interval_range(0, 2),
    "periods": pd.period_range("2020-01", periods=2, freq="M"),
    "categories": pd.CategoricalIndex(["b", "a"]),
    "cut": pd.CategoricalIndex(pd.cut([0.5, 1.5], [0, 1, 2])),
    "times": DAYS,
    "zoned times": DAYS.tz_localize("UTC"),
    "spans": DAYS - DAYS[0],
    "dates": pd.Index([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
    "pairs": pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["letter", "number"]),
    "nullable": pd.Index([1, 2], dtype="Int64"),
    "text": pd.Index(["größe", "007"], dtype="string"),
    "mixed": pd.Index([1, "a"]),
    "truth": pd.Index([True, False]),
    "huge": pd.Index([2**70, 1]),
    "unsigned": pd.Index(np.array([2**63 + 1, 1], np.uint64)),
    "fractions": pd.Index([fractions.Fraction(1, 3), decimal.Decimal("0.5")]),
    "complex": pd.Index([1j, 2]),
    "bytes": pd.Index([b"a", b"b"]),
    "half": np.array([0.5, 1], np.float16),
    "long": np.array([0.5, 1], np.longdouble),
}


def as_text(label):
    return label.decode() if isinstance(label, bytes) else str(label)


def assert_reopens_whole(result, path):
    """Labels come back as they were, or as their text."""
    result.to_netcdf(path / "result.nc")
    load = xr.load_dataset if isinstance(result, xr.Dataset) else xr.load_dataarray
    stored = load(path / "result.nc")
    assert stored.attrs.keys() == result.attrs.keys()
    assert stored.attrs.get("runs") == result.attrs.get("runs")
    assert set(stored.coords) == set(result.coords)
    if isinstance(result, xr.DataArray):
        stored, result = (x.to_dataset(name="values") for x in (stored, result))
    assert set(stored.variables) == set(result.variables)
    for name, x in result.variables.items():
        is_text = stored[name].dtype.kind in "OUT"
        values = np.frompyfunc(as_text, 1, 1)(x.values) if is_text else x.values
        np.testing.assert_array_equal(stored[name].values, values, name)
        assert stored[name].dims == x.dims


@pytest.mark.parametrize(
    "kind",
    [x if x == "pairs" else pytest.param(x, marks=pytest.mark.slow) for x in LABELS],
)
def test_any_labels(kind, tmp_path):
    labels = LABELS[kind]
    named = relaxation(initial=[0, 1], dims={"w": ["group"]}, coords={"group": labels})
    models = [named]
    if isinstance(labels, pd.Index):
        models += [relaxation(initial=pd.Series([0.0, 1.0], labels))]
        assert_reopens_whole(
            mf.Empirical({"x": pd.DataFrame(np.eye(2), columns=labels)}).sample(3), tmp_path
        )
    for model in models:
        assert_reopens_whole(model.evolve(simulation(8, paths=2), steps=2), tmp_path)
    assert_reopens_whole(mf.compare(named.evolve, [simulation(8)], steps=2), tmp_path)
    assert_reopens_whole(mf.sweep(lambda a: 1.0, {"a": labels}), tmp_path)
    own = xr.Dataset({"x": ("group", [1.0, 2.0])}, {"group": named.coords["group"]})
    if kind == "pairs":
        own = own.assign_coords(xr.Coordinates.from_pandas_multiindex(labels, "group"))
    elif isinstance(labels, pd.Index):
        own = own.assign_coords(group=labels)
    swept = mf.sweep(lambda a: a * own.x, {"a": [1, 2]})
    assert_reopens_whole(swept, tmp_path)


def test_an_interval_still_selects():
    model = relaxation(initial=[0, 1], dims={"w": ["group"]}, coords={"group": LABELS["intervals"]})
    run = model.evolve(simulation(8), steps=[0])
    assert run.w_mean.sel(group=pd.Interval(1, 2)) == 1


def test_a_step_past_32_bits(tmp_path):
    run = relaxation().evolve(mf.ExactMoments(), steps=[10**12])
    assert_reopens_whole(run, tmp_path)


def test_what_a_swept_function_adds(tmp_path):
    notes = {"on": True, "none": None, "options": {"a": 1}, "grid": np.eye(2), "list": range(2)}

    def point(n):
        variables = {
            "text": ("k", ["a"] * n),
            "word": ("k", np.array(["a"] * n, object)),
            "class": ("j", pd.Categorical(["b"] * n)),
            "mixed": ("k", [True] if n == 1 else [0.5, 0.5]),
            "day": ("k", DAYS[:n]),
            "count": ("j", np.arange(n), notes),
            "anything": ((), np.array({"n": n})),
            "z": 1j * n,
        }
        return xr.Dataset(variables, {"k": np.arange(n)}, notes)

    result = mf.sweep(point, {"n": [1, 2]})
    assert result.text.values.tolist() == [["a", ""], ["a", "a"]]
    assert result.word.values.tolist() == [["a", ""], ["a", "a"]]
    np.testing.assert_array_equal(result.mixed, [[1, np.nan], [0.5, 0.5]])
    assert_reopens_whole(result, tmp_path)


@pytest.mark.slow
def test_truth_values_are_padded_with_false(tmp_path):
    def points(tilt):
        if tilt is None:
            raise ValueError("no tilt")
        return mf.analysis.fixed_points(model_of(lambda w, x: w - w**3 + tilt + x, coin([-1, 1])))

    with pytest.raises(ValueError, match="no tilt") as caught:
        mf.sweep(points, {"tilt": [0, 1, None]})
    found = caught.value.finished
    assert found.stable.values.tolist() == [[True, False, True], [True, False, False], [False] * 3]
    assert found.stable.dtype == bool
    assert_reopens_whole(found, tmp_path)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_tuples_as_labels_are_saved_as_text(engine, tmp_path):
    def parts(seed):
        return mf.spectral.graph_partition(networkx.grid_2d_graph(2, 5), seed=seed)

    assert parts(0).node.values[1] == (0, 1)
    for result in (parts(0), mf.sweep(parts, {"seed": [0, 1]})):
        result.to_netcdf(tmp_path / "parts.nc", engine=engine)
        assert xr.load_dataset(tmp_path / "parts.nc", engine=engine).node[1] == "(0, 1)"
