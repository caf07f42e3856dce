"""What every propagator owes its users."""

import json

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import NO_DATA, approximate, heavy_ball, model_of, relaxation, signed, simulation

EXACT = mf.ExactMoments()
THEORIES = [mf.FluidLimit(), mf.PerturbativeOU(), EXACT]
WINDOWED = [
    mf.ExactPiecewise(),
    mf.KramersMoyal(diffusion="central", cells=100),
    mf.MasterEquation(),
]
ALL = [simulation(), mf.Auto(rtol=0.03), *THEORIES, *WINDOWED]
TARGET = np.array([[0.5], [-0.25]])


def among(propagators):
    return pytest.mark.parametrize("propagator", propagators, ids=lambda x: type(x).__name__)


each = among(ALL)


def suited(model, propagator):
    """Only a sign rule has a lattice."""
    return signed(model) if isinstance(propagator, mf.ExactPiecewise) else model


def bins_for(propagator, **bins):
    return None if propagator is EXACT else bins


def matrix_model(propagator, gain=0.05):
    """Two components, as a grid allows. Either way the mean of Q is TARGET - M."""
    if isinstance(propagator, mf.ExactPiecewise):
        data = mf.Independent(x=mf.Uniform(low=TARGET - 1, high=TARGET + 1))
    else:
        data = mf.Independent(x=mf.Normal(mean=TARGET, std=0.5))
    options = {"dims": ("row", "column"), "coords": {"row": ["a", "b"]}}
    return suited(model_of(lambda M, x: x - M, data, gain, np.zeros((2, 1)), **options), propagator)


def test_every_built_in_propagator_is_here():
    public = [getattr(mf, name) for name in mf.__all__]
    kinds = {x for x in public if isinstance(x, type) and issubclass(x, mf.Propagator)}
    # These need models of their own. They meet the contract in tests/modes, tests/reductions and
    # test_splitting.
    apart = {mf.Propagator, mf.DeterministicEquivalent, mf.OrderParameters, mf.Splitting}
    assert kinds - apart == set(map(type, ALL))


@each
def test_a_complex_part(propagator):
    """Either way the mean of Q is 0.5 - 0.25j - w."""
    pairs = matrix_model(propagator)
    rule = mf.rule(lambda w, x: x[0, 0] + 1j * x[1, 0] - w)
    model = suited(mf.Ensemble(rule, pairs.data, 0.05, initial=0), propagator)
    run, expected = (x.evolve(propagator, steps=[20], covariance=True) for x in (model, pairs))
    assert run.component.values.tolist() == ["w_real", "w_imag"]
    assert run.w_mean.item() == pytest.approx(expected.M_mean.values.ravel() @ [1, 1j], abs=0.01)
    assert run.w_variance.item() == pytest.approx(expected.M_variance.sum().item(), rel=0.05)
    assert run.w_mean_uncertainty.dtype == run.w_variance.dtype == float


@each
def test_schema_of_evolve(propagator):
    observe = {"sums": lambda M: M.sum(axis=0), "one": lambda: 1}
    bins = bins_for(propagator, M_1_0=5)
    run = matrix_model(propagator).evolve(
        propagator, steps=[20, 0], observe=observe, bins=bins, covariance=True
    )
    assert run.M_mean.dims == run.M_variance.dims == ("step", "row", "column")
    assert run.sums_mean.dims == ("step", "sums_dim_0")
    assert run.covariance.dims == ("step", "component", "other_component")
    assert run.component.values.tolist() == ["M_0_0", "M_1_0"]
    assert run.step.values.tolist() == [0, 20]
    assert run.propagator == type(propagator).__name__
    assert (run.masterflow_schema, run.masterflow_version) == (1, mf.__version__)
    assert run.kind == "evolve"
    assert "Ensemble(" in json.loads(run.runs)[0]["model"]
    assert all(variable.long_name for variable in run.data_vars.values())
    np.testing.assert_allclose(run.ode_time, [0, 1])
    is_continuous = isinstance(propagator, mf.FluidLimit | mf.KramersMoyal)
    left = np.exp(-1) if is_continuous else 0.95**20
    np.testing.assert_allclose(
        run.M_mean.sel(step=20),
        TARGET * (1 - left),
        rtol=0.005,
        atol=4 * float(run.get("M_mean_stderr", np.zeros(1)).max()),
    )
    np.testing.assert_allclose(run.one_mean, 1)
    assert not run.diverged.any()
    if bins:
        widths = run.M_1_0_upper - run.M_1_0_lower
        np.testing.assert_allclose(run.probability.sum("M_1_0") + run.outside, 1)
        np.testing.assert_allclose(run.density * widths, run.probability)
        assert run.outside.max() < 1e-3


@each
def test_schema_of_stationary(propagator):
    law = matrix_model(propagator).stationary(propagator)
    assert "step" not in law.dims
    assert law.kind == "stationary"
    np.testing.assert_allclose(law.M_mean, TARGET, atol=1e-3)
    np.testing.assert_allclose(np.diag(law.covariance), law.M_variance.values.ravel())


@approximate
@each
def test_schema_of_quantiles_and_lags(propagator, tmp_path):
    """A method gives them along their own dimensions, or refuses."""
    model = matrix_model(propagator)
    is_flow = isinstance(propagator, mf.FluidLimit)
    for argument, value, name, dim, refuses in [
        ("quantiles", [0.9, 0.1], "M_quantile", "quantile", is_flow or propagator is EXACT),
        ("lags", [3, 0], "M_autocovariance", "lag", is_flow),
    ]:
        if refuses:
            with pytest.raises(mf.UnsupportedError, match=f"takes no `{argument}`.*MonteCarlo"):
                model.stationary(propagator, **{argument: value})
            continue
        law = model.stationary(propagator, **{argument: value})
        assert law[name].dims == law[f"{name}_uncertainty"].dims == (dim, "row", "column")
        assert law[dim].values.tolist() == sorted(value)
        assert np.isfinite(law[f"{name}_uncertainty"]).all()
        law.to_netcdf(tmp_path / "law.nc")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / "law.nc"), law)
        if dim == "lag":
            np.testing.assert_allclose(law[name].sel(lag=0), law.M_variance)
        else:
            np.testing.assert_allclose(law[name].mean(dim), TARGET, atol=0.03)


@approximate
@each
def test_a_tree_with_a_step_of_ones_own_is_the_plain_rule(propagator):
    plain = suited(relaxation(initial=2), propagator)
    rule = mf.rule(lambda p, x: {"a": {"w": 2 * x}}).with_weight_decay(2)
    tree = plain.replace(rule=rule.transformed(lambda q: q / 2), initial={"a": {"w": 2}})
    found = suited(tree, propagator).evolve(propagator, steps=[30], keep="p")
    expected = plain.evolve(propagator, steps=[30], keep="w")
    np.testing.assert_allclose(found.p_a_w_mean, expected.w_mean, 1e-6)
    np.testing.assert_allclose(found.p_a_w_variance, expected.w_variance, 1e-6)


@each
def test_zero_steps_and_zero_gain(propagator):
    model = suited(relaxation(initial=2), propagator)
    assert model.evolve(propagator, steps=0).w_mean.values.tolist() == [2]
    still = model.replace(schedule=mf.Constant(0)).evolve(propagator, steps=[5])
    assert still.w_mean == (pytest.approx(2) if propagator in WINDOWED else 2)
    assert still.w_variance < 1e-12


@among([x for x in ALL if x not in WINDOWED[1:]])  # a grid cannot hold a law without width
def test_a_constant_output_keeps_its_shape(propagator):
    model = suited(model_of(lambda w, x: (x - w[0], 1), initial=[0, 0]), propagator)
    run = model.evolve(propagator, steps=10, covariance=True)
    assert run.covariance.shape == (11, 2, 2)
    np.testing.assert_allclose(run.w_mean[:, 1], run.ode_time)
    np.testing.assert_allclose(run.w_variance[:, 1], 0, atol=1e-25)


@among(THEORIES)
def test_a_constant_output_has_no_fixed_point(propagator):
    with pytest.raises(mf.ConvergenceError, match="no fixed point"):
        model_of(lambda w, x: (x - w[0], 1), initial=[0, 0]).stationary(propagator)


@among([x for x in ALL if x not in WINDOWED])  # test_features.py has their refusals
def test_averages(propagator):
    model = model_of(lambda w: -w, NO_DATA, 0.1, 1).averaged(start=2).replace(initial=3)
    run = model.evolve(propagator, steps=9)
    w = run.w_mean.values
    expected = [3, w[0], w[1], *(w[2:n].mean() for n in range(3, 10))]
    np.testing.assert_allclose(run.w_average_mean, expected)


@each
@pytest.mark.parametrize("model", [relaxation(gain=mf.PowerLaw(1)), relaxation().averaged()])
def test_stationary_needs_constant_gains(propagator, model):
    with pytest.raises(mf.UnsupportedError, match="no stationary law"):
        model.stationary(propagator)


def test_a_refusal_lists_every_reason():
    model = relaxation(mf.Reshuffled({"x": [1, 2]}), projection=mf.Box(low=0))
    with pytest.raises(mf.UnsupportedError, match="MonteCarlo") as refusal:
        model.first_passage(mf.PerturbativeOU(), leaves={"w": (0, 1)})
    assert len(refusal.value.reasons) == 3


def test_ode_time_follows_the_first_part_that_is_not_fast():
    model = heavy_ball()
    model = model.replace(rule=mf.rule(model.rule.function, state=("v", "w")))
    assert model.evolve(simulation(), steps=[10]).ode_time == pytest.approx(1)


@pytest.mark.slow
@each
def test_results_round_trip_through_netcdf(propagator, tmp_path):
    saved = matrix_model(propagator).evolve(
        propagator, steps=[20], bins=bins_for(propagator, M_0_0=4), covariance=True
    )
    for engine in ("scipy", "h5netcdf"):
        saved.to_netcdf(path := tmp_path / f"{engine}.nc", engine=engine)
        xr.testing.assert_identical(xr.load_dataset(path, engine=engine), saved)


@pytest.mark.slow
@among(WINDOWED)
@approximate
def test_a_window_reports_what_leaks(propagator, tmp_path):
    model = suited(relaxation(), propagator)
    if isinstance(propagator, mf.ExactPiecewise):
        propagator = mf.ExactPiecewise(bounds={"w": (-4, 4)})
    request = {"observe": {"pair": lambda w: np.array([w, 1])}}
    results = [
        model.evolve(propagator, steps=[0, 20], bins={"w": 12}, covariance=True, **request),
        model.stationary(propagator, bins={"pair_0": 5}, **request),
        model.first_passage(propagator, leaves={"w": (-0.5, 0.5)}, steps=[0, 9], **request),
    ]
    for result in results:
        assert result.leaked.dims == result.diverged.dims
        assert result.leaked.max() < 1e-9
        np.testing.assert_allclose(result.pair_mean[..., 1], 1)
        result.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / "run.nc"), result)
    np.testing.assert_allclose(results[0].probability.sum("w") + results[0].outside, 1)
    assert results[2].survival[0] == pytest.approx(1)
