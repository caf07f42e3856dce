"""Ordinary models whose figures a method cannot get right. The uncertainty must reach the truth."""

import contextlib
import decimal
import math
import warnings

import numpy as np
import pytest
import scipy
from accuracy.covering import METHODS, SAMPLE, assert_covers, codes, outlying_table, slow
from scipy import signal, stats

import masterflow as mf
from support import model_of, relaxation

pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
WEIGHTS = 0.1 * 0.9 ** np.arange(100)  # of the data in w(100), for Q = x - w at the gain 0.1


def behind(b, a):
    data = mf.Independent(z=mf.Normal()).filtered("z", b=b, a=a, name="x")
    return relaxation(data, 0.05)


def variance_behind(b, a):
    """The summed squares of the impulse response, in 60 digits."""
    with decimal.localcontext(prec=60):
        b, a = ([decimal.Decimal(float(x)) for x in own] for own in (b, a))
        y = []
        for n in range(12_000):
            fed_back = sum(a[k] * y[n - k] for k in range(1, min(len(a), n + 1)))
            y.append(((b[n] if n < len(b) else 0) - fed_back) / a[0])
    return np.sum(signal.lfilter([0.05], [1, -0.95], np.array(y, float)) ** 2)


FILTERS = {
    "Butterworth 4": signal.butter(4, 0.05),
    "Butterworth 6": signal.butter(6, 0.1),
    "narrow Butterworth 6": signal.butter(6, 0.02),
    "narrow Butterworth 8": signal.butter(8, 0.02),
    "high pass": signal.butter(6, 0.03, "high"),
    "Chebyshev I": signal.cheby1(8, 1, 0.05),
    "Chebyshev II": signal.cheby2(8, 40, 0.05),
    "elliptic": signal.ellip(8, 1, 60, 0.1),
    "elliptic band": signal.ellip(4, 1, 40, [0.02, 0.04], "band"),
    "eight equal poles": ([1e-8], np.poly([0.9] * 8)),
    "delayed and scaled": ([0, 0, 1e-8], 2 * np.poly([0.99] * 4)),
    "long numerator": (signal.firwin(20, 0.2) * 1e-4, np.poly([0.9] * 4)),
}


@pytest.mark.parametrize("name", [x if x == "elliptic band" else slow(x) for x in FILTERS])
def test_moments_behind_a_sharp_filter_are_exact(name):
    model = behind(*FILTERS[name])
    truth = variance_behind(*FILTERS[name])
    for law in model.evolve(mf.ExactMoments(), steps=[1000]), model.stationary(mf.ExactMoments()):
        assert law.w_variance.item() == pytest.approx(truth, rel=1e-10)
        assert law.w_variance_uncertainty.item() < 1e-9 * truth


@pytest.mark.slow
def test_the_default_call_behind_butterworth_filters():
    for name in ("Butterworth 4", "Butterworth 6"):
        run = behind(*FILTERS[name]).evolve(steps=[1000])
        assert run.w_variance == pytest.approx(variance_behind(*FILTERS[name]), abs=1e-7)
    narrow = FILTERS["narrow Butterworth 6"]
    law = behind(*narrow).stationary()
    assert law.w_variance == pytest.approx(variance_behind(*narrow), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.PerturbativeOU(), mf.FluidLimit(), SAMPLE])
def test_other_methods_behind_a_sharp_filter(method):
    b, a = FILTERS["narrow Butterworth 8"]
    assert_covers(behind(b, a).stationary(method), "w_variance", variance_behind(b, a), 0.03)


@pytest.mark.parametrize("name", ["elliptic", slow("delayed and scaled"), slow("long numerator")])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_lattice_gives_what_lfilter_does(name, batch):
    b, a = FILTERS[name]
    u = np.random.default_rng(0).normal(size=300)
    data = mf.Trajectory({"u": u}, start=0).filtered("u", b=b, a=a, name="x")
    rule = mf.rule(lambda w, x: x - w)
    model = mf.Ensemble(rule.minibatch(batch), data, 1.0, initial=0)
    found = model.evolve(mf.MonteCarlo(members=1), steps=300 // batch).w_mean.values[1:]
    expected = signal.lfilter(b, a, u).reshape(-1, batch).mean(axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-7 * abs(expected).max())


def laplace_tail(level):
    """Of a weighted sum, by inverting its characteristic function."""

    def integrand(t):
        return np.sinc(t * level / np.pi) * level / np.prod(1 + (WEIGHTS * t) ** 2)

    return 0.5 - scipy.integrate.quad(integrand, 0, 200, limit=2000, epsabs=1e-13)[0] / np.pi


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize("level", [slow(1.2), 1.8])
def test_a_tail_under_laplace_noise(method, level):
    assert laplace_tail(1.2) == pytest.approx(3.69e-4, abs=1e-6)
    model = relaxation(mf.Independent(x=stats.laplace()))
    run = model.evolve(method, steps=[100], observe={"f": lambda w: w > level})
    assert_covers(run, "f_mean", laplace_tail(level), 0.01)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_an_event_that_no_member_meets(method):
    truth = stats.norm.sf(1 / np.linalg.norm(WEIGHTS))  # 6.54e-6
    run = relaxation().evolve(method, steps=[0, 100], observe={"f": lambda w: w > 1})
    assert_covers(run, "f_mean", [0, truth], [1e-9, 0.004])
    assert_covers(run, "f_variance", [0, truth], [1e-9, 0.004])


def test_an_unmet_event_without_bounds():
    spread = np.linalg.norm(WEIGHTS)
    truth = spread * stats.norm.pdf(1 / spread) - stats.norm.sf(1 / spread)
    run = relaxation().evolve(SAMPLE, steps=[100], observe={"f": lambda w: np.maximum(w - 1, 0)})
    assert run.f_mean == 0
    assert_covers(run, "f_mean", truth, 0.01)


def test_a_rare_bounded_event_is_never_infinite():
    run = relaxation().evolve(
        mf.MonteCarlo(members=100_000, seed=1), steps=[100], observe={"f": lambda w: w > 0.9}
    )
    assert 0 < run.f_mean.item() < 1e-4
    assert_covers(run, "f_mean", stats.norm.sf(0.9 / np.linalg.norm(WEIGHTS)), 1e-4)
    assert not codes(run)


def test_without_randomness_there_is_no_uncertainty():
    model = model_of(lambda w: 1 - w, mf.Independent())
    run = model.evolve(SAMPLE, steps=[5], observe={"f": lambda w: w > 2}, bins={"w": [0, 0.2, 1]})
    assert all((run[name] == 0).all() for name in run if name.endswith("_uncertainty"))


@pytest.mark.parametrize("kind", [mf.Empirical, slow(mf.Reshuffled)])
def test_a_row_that_the_sample_misses(kind):
    values = outlying_table()
    run = relaxation(kind({"x": values})).evolve(SAMPLE, steps=[50])
    assert_covers(run, "w_variance", values.var() * np.sum(WEIGHTS[:50] ** 2), 25)
    assert_covers(run, "w_mean", values.mean() * WEIGHTS[:50].sum(), 0.2)


def test_a_plant_that_wanders_unobserved_is_no_caveat():
    @mf.rule(state=("w", "plant"))
    def tracking(w, plant, x, e, z):
        return {"w": x * ((plant - w) @ x + e), "plant": z}

    data = mf.Independent(
        x=mf.Normal(std=np.ones(8)), e=mf.Normal(std=0.1), z=mf.Normal(std=np.ones(8))
    )
    gain = 0.0095125  # any will do; near this one the tracking error below is least
    start = np.zeros(8)
    model = mf.Ensemble(tracking, data, {"w": gain, "plant": 0.001}, initial=start)
    with warnings.catch_warnings(action="error"):
        law = model.stationary(observe={"f": lambda w, plant: (w - plant) @ (w - plant)}, keep=())
    truth = 8 * (0.01 * gain**2 + 1e-6) / (2 * gain - 10 * gain**2)
    assert law.f_mean.item() == pytest.approx(truth, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.PerturbativeOU(), mf.FluidLimit()])
def test_theory_does_not_miss_an_outlying_row(method):
    """At this gain no pilot meets it."""
    values = outlying_table()
    data = mf.Independent(mf.Empirical({"x": values}), z=mf.Normal())
    law = model_of(lambda w, x, z: x + np.tanh(z) - w, data, 1e-8).stationary(method)
    squared = scipy.integrate.quad(lambda z: np.tanh(z) ** 2 * stats.norm.pdf(z), -9, 9)[0]
    assert_covers(law, "w_variance", 1e-8 * (values.var() + squared) / 2, 1e-6)


@pytest.mark.slow
def test_an_outlier_behind_a_sharp_filter():
    b, a = signal.butter(4, 0.2)
    values = outlying_table()
    data = mf.Empirical({"u": values}).filtered("u", b=b, a=a, name="x")
    run = relaxation(data, 0.05).evolve(mf.MonteCarlo(members=200, seed=0), steps=[200])
    assert_covers(run, "w_variance", values.var() * variance_behind(b, a), 100)


@pytest.mark.slow
def test_an_exit_by_one_rare_datum():
    data = mf.Independent(z=mf.Normal(), x=mf.Discrete([0, 100], probabilities=[1 - 1e-12, 1e-12]))
    model = model_of(lambda w, x, z: x + z - w, data)
    times = model.first_passage(mf.Splitting(seed=0, members=200), leaves={"w": (-np.inf, 2.2)})
    assert_covers(times, "passage_mean", 1e12)  # the Gaussian noise alone would take 1e21 steps


@pytest.mark.parametrize("method", [mf.PerturbativeOU, slow(mf.KramersMoyal)])
def test_a_smooth_density_for_a_lattice(method):
    model = model_of(lambda w, x: np.sign(x - w), gain=1 / 64)
    asked = {"steps": [400], "bins": {"w": np.linspace(-0.3, 0.3, 14) + 1e-3}}
    asked["observe"] = {"f": lambda w: w > 0.033}
    truth = model.evolve(mf.ExactPiecewise(), **asked)
    run = model.evolve(method(cross_check=False), **asked)
    assert_covers(run, "probability", truth.probability.values, 0.2)
    assert_covers(run, "f_mean", truth.f_mean.values, 0.1)


FIGURES = {
    "evolve": [
        "w_mean",
        "w_variance",
        "diverged",
        "covariance",
        "probability",
        "density",
        "outside",
    ],
    "first_passage": ["passage_mean", "passage_variance", "passage_probability", "survival"],
}
ALL = [*METHODS, mf.ExactMoments(), mf.ExactPiecewise(), mf.Splitting(seed=0, members=100)]


@pytest.mark.parametrize("method", ALL, ids=repr)
def test_every_figure_has_its_uncertainty(method):
    model = relaxation(gain=0.125)
    model = model.replace(rule=model.rule.signed()) if "Piecewise" in repr(method) else model
    bins = None if "Moments" in repr(method) else {"w": np.linspace(-1, 1, 5) + 0.01}
    calls = [
        lambda: model.evolve(method, steps=[0, 20], bins=bins, covariance=True),
        lambda: model.stationary(method, bins=bins),
        lambda: model.first_passage(method, leaves={"w": (-0.6, 0.6)}, steps=[10, 10**4]),
    ]
    results = []
    for call in calls:
        with contextlib.suppress(mf.UnsupportedError):
            results.append(call())
    assert results
    for result in results:
        own = [x for x in result if not x.endswith(("_uncertainty", "_stderr", "leaked"))]
        assert set(own) >= set(FIGURES.get(result.kind, [])[: 4 if bins is None else None])
        for name in own:
            error = result[f"{name}_uncertainty"]
            assert error.dims == result[name].dims
            assert (np.isfinite(error) & (error >= 0)).all(), name


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["evolve", "stationary"])
def test_sampled_bins_and_covariances_are_covered_19_times_in_20(verb):
    data = mf.Independent(x=mf.MultivariateNormal(mean=[0, 0], covariance=[[1, 0.6], [0.6, 1]]))
    model = relaxation(data, 0.5, [0, 0])
    edges = np.linspace(-2, 2, 9)
    asked = {"steps": [40], "covariance": True} if verb == "evolve" else {}
    truths = {"probability": np.diff(stats.norm.cdf(edges * 3**0.5)), "covariance": 0.6 / 3}
    hits = {name: [] for name in truths}
    for seed in range(60):
        method = mf.MonteCarlo(members=200, seed=seed, burn_in=40)
        law = getattr(model, verb)(method, bins={"w_0": edges}, **asked).squeeze()
        for name, truth in truths.items():
            is_covered = (abs(law[name] - truth) <= law[f"{name}_uncertainty"]).values
            hits[name] += [is_covered[0, 1]] if name == "covariance" else [*is_covered]
    for own in hits.values():
        assert np.mean(own) >= 0.95 - 3 * np.sqrt(0.05 * 0.95 / len(own))
    assert np.mean(hits["probability"]) < 1  # they are not needlessly wide


def test_the_plot_of_a_density_shows_its_uncertainty():
    law = relaxation().evolve(SAMPLE, steps=[50], bins={"w": 12})
    (band,) = mf.plot.densities(law).collections
    highest = band.get_paths()[0].vertices[:, 1].max()
    assert highest == pytest.approx((law.density + law.density_uncertainty).max())
    stored = law.drop_vars([x for x in law if x.endswith("_uncertainty")])
    assert not any(x.get_paths() for x in mf.plot.densities(stored).collections)


def regimes(kind, switch):
    """Two equally likely ones, with a start in the first. Also the number of states in each."""
    matrix = np.array([[1 - switch, switch], [switch, 1 - switch]])
    if kind == "large":
        whole = np.kron(matrix, np.full((250, 250), 1 / 250))
        return mf.MarkovChain(whole, initial=0), 250
    return mf.ControlledChain(lambda current, w: matrix[current], states=2), 1


@pytest.mark.slow
def test_a_slow_regime_of_a_controlled_chain_with_many_states():
    states = np.arange(2100)
    chain = mf.ControlledChain(
        lambda current, w: (1 - 1e-9) * (states == current) + 1e-9 * (states == 2099 - current),
        states=2100,
    )
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: (current > 0) + x - w, data, 0.1, 0.0)
    assert_covers(model.stationary(mf.MonteCarlo(members=64, seed=0)), "w_mean", 0.5, np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["large", "controlled"])
@pytest.mark.parametrize(("switch", "within"), [(0.01, 0.02), (1e-9, np.inf)])
def test_a_regime_of_the_data_that_no_member_has_met(kind, switch, within):
    chain, each = regimes(kind, switch)
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: (current >= each) + x - w, data, 0.1, 0.0)
    assert_covers(model.stationary(SAMPLE), "w_mean", 0.5, within)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["large", "controlled"])
def test_an_exit_that_waits_for_another_regime(kind):
    chain, each = regimes(kind, 1e-9)
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: 3 * (current >= each) + x - w, data, 0.1, 0.0)
    exits = model.first_passage(mf.Splitting(seed=0), leaves={"w": (-np.inf, 1.6)})
    assert_covers(exits, "passage_mean", 1e9)  # noise alone takes 1e12 steps


def test_a_rare_impulse_beside_a_filter_in_a_rule_that_does_not_compile():
    impulse = mf.Discrete([0, 3000], probabilities=[1 - 1e-7, 1e-7])
    data = mf.Independent(z=mf.Normal(), kick=impulse).filtered("z", a=[1, -0.5], name="x")
    model = model_of(lambda w, x, kick: math.fsum([x, kick, -w]), data, 0.1, 0.0)
    with pytest.raises(mf.UnsupportedError, match="rare events"):
        model.stationary(mf.PerturbativeOU())


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), slow(mf.KramersMoyal())])
def test_an_outlier_that_the_curvature_of_the_rule_pulls_back(method):
    rows = np.append(np.random.default_rng(0).normal(size=20_000), 450)
    rng = np.random.default_rng(1)
    w = np.zeros(400_000)
    for _ in range(20):
        w += 0.015 * (rng.choice(rows, w.size) - w - w**3)
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.015, 0.0)
    assert_covers(model.evolve(method, steps=[20]), "w_variance", w.var())


@pytest.mark.slow
def test_an_outlier_that_lands_beyond_any_affordable_grid():
    rows = np.append(np.random.default_rng(0).normal(size=77_000), [670, 817])
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.0035, -2.0)
    rng = np.random.default_rng(1)
    w = np.full(100_000, -2.0)
    for _ in range(1000):
        w += 0.0035 * (rng.choice(rows, w.size) - w - w**3)
    assert_covers(model.evolve(mf.MasterEquation(), steps=[1000]), "w_variance", w.var())
