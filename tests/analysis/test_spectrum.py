"""Autocovariances, and the power spectra that they give."""

import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from masterflow._simulation.lagged import LaggedProducts
from support import (
    NOISE,
    approximate,
    model_of,
    relaxation,
    scalar_lms,
    signed,
    simulation,
    temporal_difference,
    warns,
)

EXACT = mf.ExactMoments()
THEORIES = [mf.MasterEquation(), mf.KramersMoyal(), mf.KramersMoyal(order=4)]
THEORIES += [mf.PerturbativeOU(), mf.PerturbativeOU(order=2)]


def transfer(numerator, denominator, spectrum):
    """The power of white noise through a filter."""
    angles = 2 * np.pi * spectrum.frequency.values
    return abs(scipy.signal.freqz(numerator, denominator, angles)[1]) ** 2


def assert_covered(result, name, truth, within):
    """A sample gets four standard errors."""
    error = result[f"{name}_uncertainty"].values
    factor = 2 if result.method == "MonteCarlo" else 1
    assert (abs(result[name].values - truth) <= factor * error).all()
    assert error.max() <= within * abs(truth).max()


def assert_agree(model, name, method, **request):
    """With a simulation, whose products are tested against NumPy below."""
    request = {"lags": [0, 1, 2, 7, 30], **request}
    found = model.stationary(method, **request)[f"{name}_autocovariance"].values
    assert_covered(model.stationary(simulation(), **request), f"{name}_autocovariance", found, 0.05)


def test_relaxation_is_exact():
    law = relaxation().stationary(lags=400)
    assert law.method == "ExactMoments"
    np.testing.assert_allclose(law.w_autocovariance, 0.9 ** np.arange(401) / 19, 1e-12)
    spectrum = mf.analysis.power_spectrum(law, "w")
    assert spectrum.frequency.values[[0, -1]].tolist() == [0, 0.5]
    assert spectrum.power[0] == pytest.approx(1, rel=1e-12)
    assert_covered(spectrum, "power", transfer(0.1, [1, -0.9], spectrum), 1e-10)


@approximate
@pytest.mark.parametrize("method", [simulation(), *THEORIES], ids=repr)
def test_every_method_covers_it(method):
    law = relaxation().stationary(method, lags=100)
    assert_covered(law, "w_autocovariance", 0.9 ** np.arange(101) / 19, 0.11)
    spectrum = mf.analysis.power_spectrum(law, "w")
    assert_covered(spectrum, "power", transfer(0.1, [1, -0.9], spectrum), 0.11)


@pytest.mark.parametrize("method", [EXACT, simulation(), mf.PerturbativeOU()], ids=repr)
def test_momentum_resonates_where_its_transfer_function_does(method):
    model = relaxation(gain=0.05)
    model = model.replace(rule=model.rule.with_momentum(0.9))
    spectrum = mf.analysis.power_spectrum(model.stationary(method, lags=200, keep="w"), "w")
    truth = transfer(0.05, [1, -1.85, 0.9], spectrum)
    assert truth.max() > 4 * truth[0]
    assert abs(spectrum.power.values.argmax() - truth.argmax()) <= 1
    assert_covered(spectrum, "power", truth, 0.05)


@pytest.mark.parametrize("method", [EXACT, simulation(), mf.MasterEquation()], ids=repr)
def test_a_complex_state_turns_one_way(method):
    model = model_of(lambda w, x: x - (1 - 2j) * w, mf.Independent(x=mf.ComplexNormal()))
    law = model.stationary(method, lags=120)
    assert_covered(law, "w_autocovariance", (0.9 + 0.2j) ** np.arange(121) / 15, 0.01)
    spectrum = mf.analysis.power_spectrum(law, "w")
    assert spectrum.frequency[0] == -0.5
    assert_covered(spectrum, "power", transfer(0.1, [1, -0.9 - 0.2j], spectrum), 0.05)


@pytest.mark.parametrize("method", [EXACT, simulation(), mf.MasterEquation()], ids=repr)
def test_a_square_decays_twice_as_fast(method):
    lags = np.array([1, 5, 40])
    law = relaxation().stationary(method, lags=lags, observe={"square": lambda w: w**2})
    assert_covered(law, "square_autocovariance", 2 * (0.9**lags / 19) ** 2, 0.02)


@pytest.mark.parametrize("method", [EXACT, simulation()], ids=repr)
def test_an_error_is_correlated_with_the_step_that_it_makes(method):
    """x - w is x through the filter (1 - 1/z) / (1 - 0.9/z)."""
    law = relaxation().stationary(method, lags=100, observe={"error": lambda w, x: x - w})
    spectrum = mf.analysis.power_spectrum(law, "error")
    assert_covered(spectrum, "power", transfer([1, -1], [1, -0.9], spectrum), 0.05)


def test_a_tiny_gain_keeps_its_rounding_in_the_uncertainty():
    law = relaxation(gain=1e-10).stationary(EXACT, lags=[10**10])
    truth = np.exp(1e10 * np.log1p(-1e-10)) * 1e-10 / (2 - 1e-10)
    assert_covered(law, "w_autocovariance", truth, 1e-5)


def test_filtered_data():
    model = relaxation(mf.Independent(u=mf.Normal()).filtered("u", a=[1, 0.5], name="x"))
    spectrum = mf.analysis.power_spectrum(model.stationary(EXACT, lags=300), "w")
    truth = transfer(0.1, np.convolve([1, -0.9], [1, 0.5]), spectrum)
    assert_covered(spectrum, "power", truth, 1e-8)


def test_many_correlated_inputs():
    covariance = scipy.linalg.toeplitz(0.5 ** np.arange(30))
    data = mf.Independent(x=mf.MultivariateNormal(mean=0, covariance=covariance), y=mf.Normal())
    model = mf.Ensemble(mf.rules.lms.minibatch(2), data, 0.02, initial=np.zeros(30))
    law = model.stationary(EXACT, lags=[9], observe={"sum": lambda w: w.sum()})
    lagged = np.linalg.matrix_power(np.eye(30) - 0.02 * covariance, 9) @ law.covariance.values
    np.testing.assert_allclose(law.w_autocovariance[0], lagged.diagonal())
    assert law.sum_autocovariance.item() == pytest.approx(lagged.sum())


@pytest.mark.parametrize("method", [EXACT, mf.MasterEquation()], ids=repr)
def test_markov_data(method):
    assert_agree(temporal_difference(0.1), "w", method)


def test_an_observable_of_a_markov_chain():
    observe = {"seen": lambda w, current, following: w * current + following}
    assert_agree(temporal_difference(0.1), "seen", EXACT, observe=observe)


def test_a_sign_rule_alternates_for_ever():
    model = signed(relaxation(gain=0.5))
    observe = {"even": lambda w: np.cos(2 * np.pi * w)}
    assert_agree(model, "w", mf.ExactPiecewise(), observe=observe)
    law = model.stationary(lags=20, observe=observe)
    np.testing.assert_allclose(law.even_autocovariance, (-1) ** np.arange(21))
    assert mf.analysis.power_spectrum(law, "even").power_uncertainty[-1] > 1e9  # a line


def test_lagged_products_are_numpys():
    d = np.random.default_rng(0).normal(size=(1000, 4, 3))
    lags = np.array([1, 7, 50])
    products = LaggedProducts(lags, np.array([0, 2, 1]), members=4)
    for piece in np.split(d, [3, 500, 510]):
        products.add(piece)
    z = d[..., 1] + 1j * d[..., 2]
    for k, found in zip([0, *lags], products.means(), strict=True):
        np.testing.assert_allclose(found[0], np.mean(d[k:, :, 0] * d[: 1000 - k, :, 0], axis=0))
        expected = np.mean(z[k:] * z[: 1000 - k].conj(), axis=0)
        np.testing.assert_allclose(found[1] + 1j * found[2], expected)


@pytest.mark.parametrize("lags", [0, 2, 4, 10, 30])
def test_the_uncertainty_has_the_lags_that_are_left_out(lags):
    """A weak slow mode has most of the power at frequency 0."""
    data = mf.Independent(x=mf.Normal(std=np.ones(2)))
    model = model_of(lambda w, x: np.array([500, 1]) * (x - w), data, 0.001, [0, 0])
    law = model.stationary(EXACT, lags=lags, observe={"sum": lambda w: w.sum()})
    spectrum = mf.analysis.power_spectrum(law, "sum")
    truth = transfer(0.5, [1, -0.5], spectrum) + transfer(0.001, [1, -0.999], spectrum)
    assert_covered(spectrum, "power", truth, 1.5 if lags >= 10 else np.inf)


def test_a_simulation_finds_a_slow_mode_that_no_lag_shows():
    model = relaxation(mf.Independent(x=mf.Normal(), y=mf.Normal()), 0.002)
    law = model.stationary(simulation(200), lags=5, observe={"noisy": lambda w, y: w + y})
    assert (law.noisy_autocovariance[1:] < 3 * law.noisy_autocovariance_uncertainty[1:]).all()
    spectrum = mf.analysis.power_spectrum(law, "noisy")
    assert_covered(spectrum, "power", 1 + transfer(0.002, [1, -0.998], spectrum), 1)
    assert spectrum.power_uncertainty[-1] < spectrum.power_uncertainty[0] / 10


def test_a_simulation_allows_for_a_slow_mode_that_is_too_weak_to_show():
    data = mf.Independent(x=mf.Normal(std=np.ones(2)))
    model = model_of(lambda w, x: np.array([1, 2e-3]) * (x - w), data, 0.5, [0, 0])
    observe = {"sum": lambda w: w[0] + 0.3 * w[1]}
    law = model.stationary(simulation(500), lags=30, observe=observe, keep=())
    spectrum = mf.analysis.power_spectrum(law, "sum")
    truth = transfer(0.5, [1, -0.5], spectrum) + transfer(3e-4, [1, -0.999], spectrum)
    assert_covered(spectrum, "power", truth, 0.5)


@pytest.mark.parametrize("method", [EXACT, simulation(500)], ids=repr)
def test_an_echo_may_come_after_the_last_lag(method):
    echo = np.r_[1, np.zeros(11), 0.8]
    model = relaxation(mf.Independent(u=mf.Normal()).filtered("u", b=echo, name="x"), 0.9)
    for lags, within in (8, np.inf), (30, 0.05):
        spectrum = mf.analysis.power_spectrum(model.stationary(method, lags=lags), "w")
        assert_covered(spectrum, "power", transfer(0.9 * echo, [1, -0.1], spectrum), within)


@pytest.mark.parametrize("method", [EXACT, simulation(500)], ids=repr)
def test_an_echo_may_come_from_a_queue_in_the_state(method):
    def rule(w, past, x):
        return {"w": x - w, "past": np.concatenate([w[None], past[:-1]]) - past}

    start = {"w": 0, "past": np.zeros(12)}
    model = mf.Ensemble(
        mf.rule(rule, state=("w", "past")), NOISE, {"w": 0.9, "past": 1}, initial=start
    )
    request = {"observe": {"sum": lambda w, past: w + past[-1]}, "keep": ()}
    for lags, within in (8, np.inf), (20, 0.05):
        spectrum = mf.analysis.power_spectrum(model.stationary(method, lags=lags, **request), "sum")
        truth = transfer(0.9 * np.r_[1, np.zeros(11), 1], [1, -0.1], spectrum)
        assert_covered(spectrum, "power", truth, within)


def test_reshuffled_data_have_no_power_at_frequency_0():
    x = scipy.stats.zscore(np.random.default_rng(0).normal(size=5000))
    law = relaxation(mf.Reshuffled({"x": x}), 0.2).stationary(simulation(200), lags=50)
    spectrum = mf.analysis.power_spectrum(law, "w")
    assert spectrum.power[0] <= spectrum.power_uncertainty[0]
    higher = spectrum.sel(frequency=slice(0.02, None))
    assert_covered(higher, "power", transfer(0.2, [1, -0.8], higher), 0.1)


def test_each_run_of_a_sweep_has_its_own_lags():
    def law(gain):
        return relaxation(gain=gain).stationary(lags=int(30 / gain))

    spectrum = mf.analysis.power_spectrum(mf.sweep(law, {"gain": [0.1, 0.2]}), "w")
    np.testing.assert_allclose(spectrum.power.sel(frequency=0), 1)


@pytest.mark.slow
def test_the_power_is_covered_and_its_uncertainty_is_not_idle():
    errors, stated = [], []
    for seed in range(200):
        law = relaxation().stationary(simulation(200, seed=seed), lags=100)
        spectrum = mf.analysis.power_spectrum(law, "w")
        errors.append(abs(spectrum.power - transfer(0.1, [1, -0.9], spectrum)))
        stated.append(spectrum.power_uncertainty)
    covered = np.less_equal(errors, stated).mean(axis=0)
    assert min(covered[0], covered.mean()) >= 0.9
    assert np.median(stated, axis=0)[0] < 5 * np.median(errors, axis=0)[0]


def test_an_infinite_variance_has_no_autocovariance():
    with warns("grows without bound"):
        law = scalar_lms(0.2).stationary(lags=5)
    assert law.v_autocovariance[0] == np.inf
    assert law.v_autocovariance[1:].isnull().all()
    assert mf.analysis.power_spectrum(law, "v").power.isnull().all()


def test_a_sweep_of_comparisons_keeps_its_dimensions_through_a_file(tmp_path):
    def both(gain):
        model = relaxation(NOISE, gain, [0, 0], dims="side")
        methods = [EXACT, simulation(200), mf.FluidLimit()]
        return mf.compare(model.stationary, methods, unsupported="skip", lags=60)

    mf.sweep(both, {"gain": [0.2, 0.5]}).to_netcdf(tmp_path / "laws.nc")
    laws = xr.load_dataset(tmp_path / "laws.nc")
    spectrum = mf.analysis.power_spectrum(laws, "w")
    assert spectrum.power.dims == ("gain", "propagator", "side", "frequency")
    assert spectrum.power.sel(propagator="FluidLimit").isnull().all()
    alone = relaxation(NOISE, 0.5, [0, 0]).stationary(simulation(200), lags=60)
    place = {"gain": 0.5, "propagator": "MonteCarlo"}
    expected = mf.analysis.power_spectrum(alone, "w").power_uncertainty
    for found in spectrum.sel(place), mf.analysis.power_spectrum(laws.sel(place), "w"):
        np.testing.assert_allclose(found.power_uncertainty, expected)
    spectrum.to_netcdf(tmp_path / "spectrum.nc")


@pytest.mark.parametrize("lags", [-1, [-1, 2], 1.5, [], "all"])
def test_lags_are_whole_and_not_negative(lags):
    with pytest.raises(mf.ModelError, match="lags must"):
        relaxation().stationary(lags=lags)


def test_refusals():
    for lags in [0, 1, 3], [1, 2, 3]:
        with pytest.raises(mf.ModelError, match="every lag from 0"):
            mf.analysis.power_spectrum(relaxation().stationary(lags=lags), "w")
    law = relaxation().stationary(lags=5)
    parts = law.w_autocovariance, law[["w_autocovariance"]], law.isel(lag=[])
    for result in relaxation().stationary(), *parts:
        with pytest.raises(mf.ModelError, match="lags=200"):
            mf.analysis.power_spectrum(result, "w")
    with pytest.raises(mf.UnsupportedError, match="past the limit"):
        relaxation().stationary(lags=10**9)
    with pytest.raises(mf.UnsupportedError, match="shorter lags"):
        relaxation().stationary(simulation(), lags=[10**7])
    with pytest.raises(mf.UnsupportedError, match="independent data only"):
        temporal_difference(0.1).stationary(mf.PerturbativeOU(), lags=5)
    with pytest.raises(mf.UnsupportedError, match="affine in the state"):
        relaxation().stationary(mf.PerturbativeOU(), lags=5, observe={"square": lambda w: w**2})
