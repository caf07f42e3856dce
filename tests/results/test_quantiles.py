"""Quantiles, and bins that take their range from the bulk of a law."""

import json
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import scipy
import xarray as xr

import masterflow as mf
from masterflow._simulation.sketch import Sketch
from support import (
    approximate,
    coin,
    double_well,
    model_of,
    quartic,
    relaxation,
    signed,
    simulation,
    temporal_difference,
    warns,
)

LEVELS = np.array([0.1, 0.5, 0.99])
SQUARE = {"square": lambda w: w**2}
RISK = {"risk": lambda w: w @ w / 2}
THEORIES = [mf.MasterEquation(), mf.KramersMoyal(), mf.KramersMoyal(order=4)]
THEORIES += [mf.PerturbativeOU(), mf.PerturbativeOU(order=2)]


def assert_covered(result, name, truth, within, factor=1):
    """With ``factor=2`` a sample's uncertainty becomes four standard errors."""
    error = result[f"{name}_quantile_uncertainty"].values
    assert (abs(result[f"{name}_quantile"].values - truth) <= factor * error + 1e-14).all()
    assert error.max() <= within


def lms(size, gain):
    data = mf.Independent(x=mf.Normal(std=np.ones(size)), y=mf.Normal(std=0.5))
    return mf.Ensemble(mf.rules.lms, data, gain, initial=np.ones(size))


@pytest.mark.parametrize("size", [2, 40])  # for each kernel
@pytest.mark.parametrize("steps", [3, 30])  # read by NumPy, and by the kernel
def test_a_small_sample_has_its_own_quantiles(size, steps):
    model = lms(size, 0.02)
    observe = RISK | {"error": lambda w, x, y: y - w @ x}
    request = {"steps": steps, "observe": observe, "bins": {"risk": [0, 0.9, 50]}}
    run = model.evolve(simulation(300), quantiles=LEVELS, **request)
    followed = model.evolve(simulation(300, paths=300), **request)
    for name in ("w", *observe):
        own = np.quantile(followed[f"{name}_paths"], LEVELS, axis=1, method="inverted_cdf")
        np.testing.assert_allclose(run[f"{name}_quantile"], own.swapaxes(0, 1), 1e-12)
        np.testing.assert_allclose(run[f"{name}_mean"], followed[f"{name}_mean"], 1e-10, 1e-14)
    np.testing.assert_array_equal(run.probability, followed.probability)


def test_quantiles_see_the_steps_own_datum():
    """The mean of this observable is averaged over fresh data, which would narrow its law."""
    run = relaxation().evolve(
        simulation(), steps=[2000], observe={"seen": lambda w, x: w + x}, quantiles=LEVELS
    )
    assert_covered(run, "seen", scipy.stats.norm.ppf(LEVELS) * (20 / 19) ** 0.5, 0.2, factor=2)


def test_a_sketch_stays_small_and_near_the_samples_quantiles():
    values = np.random.default_rng(0).standard_cauchy((100, 400, 250))
    sketches = [Sketch.of(x, LEVELS, cells=10**6) for x in values.swapaxes(0, 1)]
    whole = sum(sketches[1:], sketches[0])
    assert sum(x.values.shape[1] for x in whole.points) < 2500
    below = (values.reshape(100, -1, 1) <= whole.read()[0][:, None]).mean(axis=1)
    z = (below - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / 100_000)
    assert z.std(axis=0).max() < 0.25  # so it adds 3% to a standard error, at most
    assert abs(z.mean(axis=0)).max() < 0.1


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_workers():
    def both(**options):
        method = simulation(20_000, **options)
        run = relaxation().evolve(method, steps=400, quantiles=LEVELS)
        law = relaxation().stationary(simulation(2500, **options), quantiles=LEVELS, lags=20)
        return run, law

    with ProcessPoolExecutor(2) as pool:
        for found in zip(both(threads=1), both(threads=3), both(executor=pool), strict=True):
            xr.testing.assert_equal(*found[:2])
            xr.testing.assert_equal(*found[1:])


@approximate
@pytest.mark.parametrize("method", [mf.Auto(), simulation(20_000), *THEORIES], ids=repr)
def test_a_gaussian_and_its_square(method):
    factor = 1 if method in THEORIES else 2
    run = relaxation().evolve(method, steps=[0, 3, 40], observe=SQUARE, quantiles=LEVELS)
    law = relaxation().stationary(method, observe=SQUARE, quantiles=LEVELS)
    for result, variance in (run, (1 - 0.81 ** run.step.values[:, None]) / 19), (law, 1 / 19):
        assert_covered(result, "w", scipy.stats.norm.ppf(LEVELS) * variance**0.5, 0.06, factor)
        assert_covered(result, "square", scipy.stats.chi2.ppf(LEVELS, 1) * variance, 0.06, factor)
    if isinstance(method, mf.MasterEquation):
        assert law.w_quantile_uncertainty.max() < 1e-4


def test_the_running_mean_of_cauchy_samples_keeps_its_quartiles():
    model = relaxation(mf.Independent(x=scipy.stats.cauchy()), mf.PowerLaw(1))
    with warns("tail is heavy"):
        run = model.evolve(steps=[1, 10, 50], quantiles=[0.25, 0.5, 0.75])
    assert np.isinf(run.w_mean_uncertainty).all()
    assert_covered(run, "w", [-1, 0, 1], 0.1, factor=2)  # Auto works for them: 5% of their range


def test_near_the_edge_of_stability_the_median_is_far_below_the_mean():
    model = lms(10, 0.17)
    request = {"steps": [300], "observe": RISK, "keep": ()}
    assert model.evolve(mf.ExactMoments(), **request).risk_mean.item() == pytest.approx(73, abs=0.5)
    with warns("tail is heavy"):
        run = model.evolve(quantiles=[0.5], bins={"risk": 50}, **request)
    rng = np.random.default_rng(0)
    w = np.ones((4000, 10))
    for _ in range(300):
        x = rng.normal(size=w.shape)
        w += 0.17 * (0.5 * rng.normal(size=4000) - np.vecdot(w, x))[:, None] * x
    share = np.mean(np.vecdot(w, w) / 2 <= run.risk_quantile.item())
    assert share == pytest.approx(0.5, abs=4 * 0.5 / 4000**0.5)
    assert run.risk_quantile.item() == pytest.approx(2.9, abs=0.1)
    assert run.risk_lower[0] >= 0
    assert run.probability.max() < 0.25
    assert run.outside < 0.1


def test_a_quantile_on_a_lattice_is_the_least_value_that_reaches_its_level():
    walk = model_of(lambda w, x: x, coin([-1, 1]), 1)
    levels = [1 / 16, 0.07, 5 / 16, 0.5, 0.99]  # after four steps, the first and third are ties
    run = walk.evolve(mf.ExactPiecewise(), steps=[4], quantiles=levels)
    assert run.w_quantile.values.tolist() == [[-4, -2, -2, 0, 4]]
    assert_covered(
        walk.evolve(simulation(), steps=[4], quantiles=levels), "w", run.w_quantile, 2.001
    )


@approximate
@pytest.mark.parametrize("method", THEORIES[1:], ids=repr)
def test_a_density_allows_for_the_sites_of_a_sign_rule(method):
    model = signed(relaxation(gain=0.02))
    exact = model.stationary(mf.ExactPiecewise(), quantiles=LEVELS).w_quantile.values
    assert_covered(model.stationary(method, quantiles=LEVELS), "w", exact, 0.08)


@approximate
@pytest.mark.parametrize(
    ("model", "level", "truth"),
    [
        (relaxation(projection=mf.Box(low=0, high=5)), 0.01, 0),  # an atom on the wall
        (relaxation(coin([-1, 1]), 0.6), 0.5, -0.2),  # the near side of a gap in a Cantor set
        (temporal_difference(0.1), 0.001, 0),  # the law piles up at 0, to within 1e-6
    ],
)
def test_a_grid_knows_where_its_splines_ring(model, level, truth):
    law = model.stationary(mf.MasterEquation(cross_check=False), quantiles=[level], observe=SQUARE)
    assert abs(law.w_quantile - truth) <= law.w_quantile_uncertainty < 0.5


def test_a_gap_at_the_level_is_spanned_and_not_chased():
    model = relaxation(coin([-1, 1]), 0.7)
    with warns("0.5 quantile"):
        smooth = model.stationary(mf.KramersMoyal(), quantiles=[0.5])
    assert_covered(smooth, "w", -0.4, 2)
    with warns("gap just at this level"):
        run = model.evolve(steps=5, quantiles=[0.5])
    assert abs(run.w_quantile[1] + 0.7) <= run.w_quantile_uncertainty[1]
    assert json.loads(run.runs)[0]["work"] < 3


def test_a_far_tail_of_a_slow_state_rests_on_few_excursions():
    law = relaxation(gain=0.01).stationary(simulation(100), quantiles=[1e-4, 0.01])
    assert np.isinf(law.w_quantile_uncertainty).values.tolist() == [True, False]


def test_an_observable_that_does_not_compile():
    with pytest.warns(mf.PerformanceWarning):
        law = relaxation().stationary(
            simulation(64), observe={"q": lambda w: w if w > 0 else 0.0}, quantiles=[0.3, 0.9]
        )
    assert_covered(law, "q", [0, scipy.stats.norm.ppf(0.9) / 19**0.5], 0.02, factor=2)


def test_a_quartic_minimum_has_quantiles_as_far_as_its_points_reach():
    law = quartic().stationary(mf.PerturbativeOU(), quantiles=LEVELS)
    truth = scipy.stats.gennorm(4, scale=0.02**0.25).ppf(LEVELS)
    np.testing.assert_allclose(law.w_quantile, truth, atol=1e-4)
    with pytest.raises(mf.UnsupportedError, match="no quantiles within"):
        quartic().stationary(mf.PerturbativeOU(), quantiles=[1e-9])


def test_a_series_about_one_well_spans_the_other():
    model = double_well(0.03)
    with warns("another basin"):
        law = model.stationary(mf.PerturbativeOU(), quantiles=[0.1, 0.9], lags=[0, 500])
    true = model.stationary(mf.MasterEquation(), quantiles=[0.1, 0.9], lags=[0, 500])
    assert true.w_quantile[1] > 1
    for name in "w_quantile", "w_autocovariance":
        assert (abs(law[name] - true[name]) <= law[f"{name}_uncertainty"]).all()


def test_members_that_diverge_leave_room_for_some_quantiles():
    model = model_of(lambda w, x: 1.9 * x - w**3, gain=0.35)
    observe = SQUARE | {"minus": lambda w: -(w**2)}
    with warns("diverged"):
        run = model.evolve(
            simulation(2000, paths=2000), steps=[100], observe=observe, quantiles=[0.1, 0.5, 0.9]
        ).isel(step=0)
    assert 0.15 < run.diverged < 0.3
    squares = run.square_paths.fillna(np.inf).values
    own = np.quantile(squares, [0.1, 0.5, 0.9], method="inverted_cdf")
    np.testing.assert_array_equal(run.square_quantile, own)
    assert np.isfinite(run.square_quantile_uncertainty).values.tolist() == [True, True, False]
    assert run.minus_quantile[0] == -np.inf
    # The sign of w is not known, so its median lies between those of two extreme cases.
    assert run.w_quantile.isnull().values.tolist() == [True, False, True]
    for side in np.inf, -np.inf:
        median = np.median(run.w_paths.where(np.isfinite, side))
        assert abs(run.w_quantile[1] - median) < run.w_quantile_uncertainty[1] < 0.5


def test_a_level_beyond_the_members_is_unknown_and_auto_runs_more():
    request = {"steps": [5], "observe": {"seen": lambda w, x: w + x}, "quantiles": [0.9999]}
    few = relaxation().evolve(simulation(1000), **request)
    assert few.seen_quantile_uncertainty == np.inf
    truth = scipy.stats.norm.ppf(0.9999) * (1 + (1 - 0.81**5) / 19) ** 0.5
    assert_covered(relaxation().evolve(**request), "seen", truth, 0.05 * truth, factor=2)


def test_order_parameters_give_the_quantiles_of_an_overlap():
    model = lms(200, 0.002)
    request = {"steps": [300], "observe": RISK, "keep": (), "quantiles": [0.1, 0.9]}
    whole = model.evolve(simulation(2000), **request)
    for inner in simulation(), mf.PerturbativeOU():
        run = model.evolve(mf.OrderParameters(inner), **request)
        errors = run.risk_quantile_uncertainty + whole.risk_quantile_uncertainty
        assert (abs(run.risk_quantile - whole.risk_quantile) < 2 * errors).all()
        assert errors.max() < 0.3 * np.ptp(whole.risk_quantile.values)


@pytest.mark.slow
def test_the_uncertainties_cover_19_times_in_20():
    normal = scipy.stats.norm.ppf([0.5, 0.99]) / 19**0.5
    covered = []
    for seed in range(200):
        method = simulation(1000, seed=seed)
        run = relaxation().evolve(method, steps=[150], quantiles=[0.5, 0.99]).isel(step=0)
        law = relaxation().stationary(simulation(200, seed=seed), quantiles=[0.5, 0.99], lags=[10])
        found = [abs(x.w_quantile - normal) <= x.w_quantile_uncertainty for x in (run, law)]
        found.append(abs(law.w_autocovariance - 0.9**10 / 19) <= law.w_autocovariance_uncertainty)
        covered.append(np.concatenate(found))
    shares = np.mean(covered, axis=0)
    assert ((shares >= 0.9) & (shares <= 0.99)).all(), shares


@approximate
@pytest.mark.parametrize(
    "method", [mf.Auto(), simulation(), mf.MasterEquation(), mf.PerturbativeOU()], ids=repr
)
def test_bins_start_at_the_least_value(method):
    law = relaxation().stationary(method, observe={"q": lambda w: 3 + w * w}, bins={"q": 40})
    assert 3 <= law.q_lower[0] < 3.001
    assert law.outside < 0.01


@approximate
@pytest.mark.parametrize(("method", "slack"), [(simulation(), 0), (mf.MasterEquation(), 0.02)])
def test_bins_of_a_part_stay_within_bounded_data(method, slack):
    """A grid finds the end of a law to within a cell."""
    model = relaxation(mf.Independent(x=mf.Uniform(low=2, high=3)), 0.8, 2.5)
    assert 2 - slack <= model.stationary(method, bins={"w": 20}).w_lower[0] < 2.05


def test_bins_keep_a_far_well_that_few_members_are_in():
    def rule(w, x, side):
        return x + np.where(w > 5, 10, 0) - w + 60 * side * (w == 0)

    data = mf.Independent(x=mf.Normal(), side=mf.Discrete([0, 1], probabilities=[0.9, 0.1]))
    run = model_of(rule, data).evolve(simulation(), steps=[100], bins={"w": 50})
    assert run.w_upper[-1] > 10.3
    assert run.outside < 0.01


@pytest.mark.parametrize("levels", [[0], [1.0], [0.5, 50], -0.1, [], [[0.5]], [np.nan], "median"])
def test_levels_lie_between_0_and_1(levels):
    with pytest.raises(mf.ModelError, match="quantiles must"):
        relaxation().evolve(steps=1, quantiles=levels)


def test_a_complex_quantity_has_none():
    model = relaxation(mf.Independent(x=mf.ComplexNormal()))
    with pytest.raises(mf.ModelError, match="'w' is complex"):
        model.stationary(quantiles=[0.5])
    size = {"size": lambda w: abs(w) ** 2}
    law = model.stationary(simulation(500), observe=size, keep=(), quantiles=[0.5])
    assert_covered(law, "size", np.log(2) / 19, 0.001, factor=2)


def test_too_many_are_refused_at_once():
    model = relaxation(initial=np.zeros(1000))
    with pytest.raises(mf.UnsupportedError, match="past the limit"):
        model.evolve(steps=10_000, quantiles=np.linspace(0.01, 0.99, 99))
    with pytest.raises(mf.UnsupportedError, match="Keep fewer parts"):
        model.evolve(simulation(), steps=1000, quantiles=[0.5])
    with pytest.raises(mf.ModelError, match="need an observable"):
        model.evolve(steps=1, quantiles=[0.5], keep=())


def test_the_new_dimensions_are_reserved_only_where_they_are_used():
    model = relaxation(initial=[0, 0], dims="lag")
    assert model.stationary().w_mean.dims == ("lag",)
    with pytest.raises(mf.ModelError, match="'lag' would stand for two things"):
        model.stationary(lags=3)
