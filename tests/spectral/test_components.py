"""Principal components, against the singular value decomposition."""

import numpy as np
import pandas as pd
import pytest
import scipy
import xarray as xr
from numpy.testing import assert_allclose

import masterflow as mf

components = mf.spectral.principal_components


def table(scales, rows=2_000, is_heavy=False):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(len(scales),) * 2)).Q
    shape = (rows, len(scales))
    draws = rng.standard_t(2, shape) if is_heavy else rng.normal(size=shape)
    return draws * scales @ rotation + 100 * scales[0]


@pytest.mark.parametrize(
    "rows",
    [
        table(0.8 ** np.arange(30)),
        table(1e-30 * 0.8 ** np.arange(30)),
        table(np.array([1e4, 30, 5, *[1] * 30])),
        table(0.8 ** np.arange(30), is_heavy=True),
        table(1 / np.arange(1, 201), rows=50),
    ],
    ids=["plain", "tiny", "ill-scaled", "outliers", "wide"],
)
def test_against_the_svd(rows):
    result = components(rows, modes=3, seed=0)
    _, singular, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    assert_allclose(result.eigenvalue, singular[:3] ** 2 / (len(rows) - 1), rtol=0.005)
    cosines = abs(np.diag(directions[:3] @ result.eigenvector.values))
    assert (cosines > np.cos(np.radians(2))).all()


def test_a_table_keeps_its_labels_and_a_result_can_be_saved(tmp_path):
    frame = pd.DataFrame(table(np.array([3, 2, 1])), columns=["höhe", "mass (kg)", "x"])
    result = components(frame, modes=2, seed=0)
    assert result.feature.values.tolist() == list(frame)
    result.to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), result)


def test_finite_data_are_summed_with_their_weights():
    data = mf.Empirical({"x": [[0, 1], [4, 1]]}, weights=[3, 1])
    assert_allclose(components(data, modes=2).eigenvalue, [3, 0], atol=1e-12)


@pytest.mark.slow
def test_continuous_data():
    data = mf.Independent(x=mf.Normal(mean=5, std=[3, 2, *[1] * 10])).derive(y=lambda x: x[0])
    result = components(data, modes=2, seed=0)
    assert_allclose(result.eigenvalue, [18, 4], rtol=4 * np.sqrt(2 / 2**19))
    assert_allclose(result.eigenvector.sel(mode=0, feature=["x_0", "y"]), np.sqrt(0.5), atol=0.01)


def test_an_infinite_variance_warns():
    with pytest.warns(mf.AccuracyWarning, match="heavy tails"):
        components(mf.Independent(x=scipy.stats.cauchy(), y=mf.Normal()), modes=1, seed=0)


def test_too_short_a_run_warns():
    with pytest.warns(mf.AccuracyWarning, match="not converged"):
        components(table(0.95 ** np.arange(50)), modes=2, steps=20, seed=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones(5), "row, feature"),
        (np.ones((1, 5)), "two rows"),
        (np.ones((5, 1)), "1 features"),
        ([[1, np.nan], [2, 3]], "data"),
        (pd.DataFrame({"a": [1, 2], "b": [3, None]}), "'b'"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "'b'"),
    ],
)
def test_bad_input(data, message):
    with pytest.raises(mf.ModelError, match=message):
        components(data, modes=2)


@pytest.mark.parametrize("features", [5, 20])
def test_features_of_very_different_scales(features):
    rows = np.random.default_rng(0).normal(size=(1000, features))
    rows[:, :3] *= [2, 3, 1e9]
    exact = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)[:3] ** 2 / 999
    found = mf.spectral.principal_components(rows, modes=3, seed=0)
    np.testing.assert_allclose(found.eigenvalue, exact, rtol=0.01)


def test_scales_past_rounding_warn():
    rows = np.random.default_rng(0).normal(size=(100, 3)) * [1, 1, 1e17]
    with pytest.warns(mf.AccuracyWarning, match="Rescale"):
        mf.spectral.principal_components(rows, modes=2, seed=0)
