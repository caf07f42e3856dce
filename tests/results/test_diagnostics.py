"""Caveats stay with a result, wherever it goes."""

import json
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from masterflow.analysis import diagnostics
from support import NO_DATA, ROOT, double_well, model_of, relaxation, scalar_lms, signed, simulation


def squaring(start):
    """From above 0 it overflows within 20 steps; from 0 it stays."""
    return model_of(lambda w: w**2, NO_DATA, 1, start)


@pytest.mark.parametrize("engine", ["scipy", pytest.param("h5netcdf", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", [simulation(), mf.FluidLimit(), mf.PerturbativeOU()])
def test_a_run_that_diverges_says_so_after_loading(method, engine, tmp_path):
    with pytest.warns(mf.AccuracyWarning) as caught:
        squaring(1).evolve(method, steps=20).to_netcdf(tmp_path / "run.nc", engine=engine)
    table = diagnostics(xr.load_dataset(tmp_path / "run.nc", engine=engine))
    assert table.columns.tolist() == ["propagator", "code", "message"]
    assert "diverged" in table.code.tolist()
    assert set(table.propagator) == {type(method).__name__}
    expected = [f"{x.message} [{x.propagator}: {x.code}]" for x in table.itertuples()]
    assert [str(x.message) for x in caught] == expected
    assert {x.filename for x in caught} == {__file__}


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_they_keep_their_labels_through_compare_sweep_and_an_executor(is_remote):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool, pytest.warns(mf.AccuracyWarning) as caught:
        swept = mf.sweep(
            lambda start, code: mf.compare(
                mf.Ensemble(
                    mf.rule(lambda w: w**2), mf.Independent(), mf.Constant(1), initial=start
                ).evolve,
                {"few": mf.MonteCarlo(members=16), "ode": mf.FluidLimit()},
                steps=20,
            ),
            {"start": [0, 1], "code": ["x"]},
            executor=pool if is_remote else None,
        )
    table = diagnostics(swept).query("code == 'diverged'")
    assert table[["propagator", "start", "code_"]].values.tolist() == [
        ["few", 1, "x"],
        ["ode", 1, "x"],
    ]
    assert len(caught) == len(diagnostics(swept))


def test_a_sweep_of_bare_numbers_keeps_them():
    def last(start):
        return squaring(start).evolve(simulation(16), steps=[20]).w_mean.item()

    with pytest.warns(mf.AccuracyWarning):
        swept = mf.sweep(last, {"start": [0.0, 2.0]})
    assert diagnostics(swept)[["code", "start"]].values.tolist() == [["diverged", 2.0]]


def test_no_check_hides_another():
    with pytest.warns(mf.AccuracyWarning):
        run = scalar_lms(1.0).evolve(simulation(500), steps=1900)
    assert set(diagnostics(run).code) == {"diverged", "heavy_tail"}


def test_a_warning_of_speed_comes_once_and_is_kept():
    model = model_of(lambda w, x: x - w if x > 0 else -w)
    with pytest.warns(mf.PerformanceWarning, match="MonteCarlo") as caught:
        run = model.evolve(simulation(16), steps=2, bins={"w": 4})
    assert len(caught) == 1
    assert diagnostics(run).code.tolist() == ["uncompiled"]


CYCLE = mf.MarkovChain([[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
CURVE = xr.DataArray(np.exp(-np.arange(100.0)), {"step": np.arange(100)})


@pytest.mark.parametrize(
    ("tool", "argument", "options", "code"),
    [
        pytest.param(
            mf.analysis.stability_limit, double_well(0.1), {}, "linearised", marks=pytest.mark.slow
        ),
        (mf.analysis.asymptotics, relaxation(gain=3), {}, "unstable_gain"),
        (mf.analysis.convergence_rate, CURVE, {}, "slope_unsettled"),
        (mf.analysis.jump_moments, model_of(lambda w, x: x / w), {"points": 0}, "not_finite"),
        (mf.spectral.markov_spectrum, CYCLE, {"modes": 2}, "irreversible"),
        (mf.spectral.graph_partition, np.eye(3), {}, "disconnected"),
    ],
)
def test_tools_keep_theirs(tool, argument, options, code, tmp_path):
    with pytest.warns(mf.AccuracyWarning, match=f"{tool.__name__}: {code}"):
        tool(argument, **options).to_netcdf(tmp_path / "result.nc")
    load = xr.load_dataarray if tool is mf.analysis.stability_limit else xr.load_dataset
    table = diagnostics(load(tmp_path / "result.nc"))
    assert table[["propagator", "code"]].values.tolist() == [[tool.__name__, code]]


def test_a_sound_result_has_none_and_a_bare_array_is_refused():
    assert diagnostics(relaxation().evolve(simulation(), steps=3)).empty
    assert diagnostics(xr.load_dataset(ROOT / "tests/compatibility/schema_1_evolve.nc")).empty
    with pytest.raises(mf.ModelError, match="whole result"):
        diagnostics(CURVE)


def test_the_warning_filters_are_left_alone():
    before = list(warnings.filters)
    seen = []

    def rule(w, x):
        seen.append(list(warnings.filters) == before)
        return x - w

    model = model_of(rule, mf.Independent(x=scipy.stats.gamma(3)))
    before = list(warnings.filters)  # SciPy adds its own as it loads
    seen.clear()
    model.stationary(mf.FluidLimit(), bins={"w": 5})
    assert all(seen)
    assert warnings.filters == before


def test_every_code_is_in_the_manual():
    sources = "".join(x.read_text("utf-8") for x in Path(mf.__file__).parent.rglob("*.py"))
    codes = set(re.findall(r'(?:Diagnostic|\.note|\.noting)\(\s*"(\w+)"', sources))
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/diagnostics.md").read_text("utf-8"), re.M)
    assert codes == set(listed)


@pytest.mark.parametrize(
    "method",
    [
        mf.FluidLimit(),
        pytest.param(mf.PerturbativeOU(order=2), marks=pytest.mark.slow),
        pytest.param(mf.ExactPiecewise(), marks=pytest.mark.slow),
    ],
)
def test_automatic_bins_solve_once(method, monkeypatch):
    model = signed(relaxation(gain=0.002))
    calls = []
    solve = type(method)._solve
    monkeypatch.setattr(type(method), "_solve", lambda *x: calls.append(1) or solve(*x))
    automatic = mf.compare(model.stationary, [simulation(200), method], bins={"w": 12})
    assert len(calls) == 1
    edges = np.append(automatic.w_lower, automatic.w_upper[-1])
    given = model.stationary(method, bins={"w": edges})
    np.testing.assert_allclose(automatic.probability[1], given.probability, atol=1e-14)


def test_master_equation_reports_its_quadrature():
    def error(data):
        run = relaxation(mf.Independent(x=data)).evolve(mf.MasterEquation(), steps=[30])
        return json.loads(run.runs)[0]["quadrature_error"]

    assert error(mf.Discrete([-1, 0.3, 2])) == 0
    assert 0 < error(mf.Uniform()) < 1e-2
