"""Ordinary models whose figures a method cannot get right. The uncertainty must reach the truth."""

import contextlib
import decimal
import math
import warnings

import numpy as np
import pytest
import scipy
from scipy import signal, stats

import masterflow as mf
from support import NOISE, model_of, relaxation, warns

pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
SAMPLE = mf.MonteCarlo(seed=0)
WEIGHTS = 0.1 * 0.9 ** np.arange(100)  # of the data in w(100), for Q = x - w at the gain 0.1


def assert_covers(result, name, truth, within=np.inf):
    """Figure by figure, with an uncertainty that is not itself past a limit."""
    error = result[f"{name}_uncertainty"].values
    assert np.all(abs(result[name].values - truth) <= error)
    assert np.all(error <= within)


def codes(result):
    return set(mf.analysis.diagnostics(result).code)


def wells(noise, gain, size=()):
    data = mf.Independent(x=mf.Normal(std=np.full(size, noise)))
    return model_of(lambda w, x: w - w**3 + x, data, gain, np.ones(size))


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


@pytest.mark.parametrize("name", FILTERS)
def test_moments_behind_a_sharp_filter_are_exact(name):
    model, truth = behind(*FILTERS[name]), variance_behind(*FILTERS[name])
    for law in model.evolve(mf.ExactMoments(), steps=[1000]), model.stationary(mf.ExactMoments()):
        assert law.w_variance.item() == pytest.approx(truth, rel=1e-10)
        assert law.w_variance_uncertainty.item() < 1e-9 * truth


def test_the_default_call_behind_butterworth_filters():
    """The numbers are `variance_behind`, rounded."""
    assert behind(*signal.butter(4, 0.05)).evolve(steps=[1000]).w_variance == pytest.approx(
        0.0204020, abs=1e-7
    )
    assert behind(*signal.butter(6, 0.1)).evolve(steps=[1000]).w_variance == pytest.approx(
        0.0229931, abs=1e-7
    )
    assert behind(*signal.butter(6, 0.02)).stationary().w_variance == pytest.approx(
        0.0144520, abs=1e-7
    )


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), mf.FluidLimit(), SAMPLE])
def test_other_methods_behind_a_sharp_filter(method):
    b, a = FILTERS["narrow Butterworth 8"]
    assert_covers(behind(b, a).stationary(method), "w_variance", variance_behind(b, a), 0.03)


@pytest.mark.parametrize("name", ["elliptic", "delayed and scaled", "long numerator"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_lattice_gives_what_lfilter_does(name, batch):
    (b, a), u = FILTERS[name], np.random.default_rng(0).normal(size=300)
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


METHODS = [
    mf.Auto(),
    SAMPLE,
    mf.PerturbativeOU(),
    mf.PerturbativeOU(order=2),
    mf.KramersMoyal(),
    mf.MasterEquation(),
    mf.FluidLimit(),
]


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize("level", [1.2, 1.8])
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


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_pole_in_the_bulk(method):
    observe = {"f": lambda w: 1 / abs(w), "g": lambda w: 1 / (1 + w**2)}
    run = relaxation(initial=1e-3).evolve(method, steps=[100], observe=observe)
    assert run.f_mean_uncertainty == np.inf
    assert np.isfinite(run.g_mean_uncertainty)
    assert np.isfinite(run.w_variance_uncertainty)


@pytest.mark.parametrize(
    ("gain", "method"),
    [
        (1e-5, mf.Auto()),
        (1e-5, mf.PerturbativeOU()),
        (1e-9, mf.PerturbativeOU()),
        (1e-5, mf.FluidLimit()),
        (0.05, SAMPLE),
        (0.05, mf.Auto()),
    ],
)
def test_the_stationary_law_weighs_both_wells(gain, method):
    law = wells(0.5, gain).stationary(method, bins={"w": [-2, 0, 2]})
    assert_covers(law, "w_mean", 0, 2.6)
    assert_covers(law, "probability", 0.5)
    assert abs(law.w_variance - 1) < law.w_variance_uncertainty + 0.02


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), SAMPLE])
def test_a_loss_that_is_equal_in_the_wells_stays_sharp(method):
    observe = {"loss": lambda w: np.sum((w**2 - 1) ** 2), "first": lambda w: w[0]}
    law = wells(0.5, 0.01, 3).stationary(method, observe=observe)
    assert law.loss_mean_uncertainty < 0.1 * law.loss_mean
    assert_covers(law, "w_mean", 0)
    assert_covers(law, "first_mean", 0)
    assert "local=True" in " ".join(mf.analysis.diagnostics(law).message)


@pytest.mark.parametrize("method", [mf.Auto(), mf.PerturbativeOU(), SAMPLE])
def test_a_local_law_is_that_of_one_well(method):
    law = wells(0.5, 0.01).stationary(method, local=True)
    variance = 0.01 * 0.25 / 4  # a s**2 / 2 over the slope, and the bias is -3 / 2 of it
    assert law.w_mean.item() == pytest.approx(1 - 1.5 * variance, abs=1.2e-3)
    assert law.w_variance.item() == pytest.approx(variance, rel=0.05)
    assert law.w_mean_uncertainty < 2e-3
    assert not codes(law)


def test_a_grid_has_no_local_law():
    with pytest.raises(mf.UnsupportedError, match="Leave out local=True"):
        wells(0.5, 0.05).stationary(mf.MasterEquation(), local=True)


def test_members_that_leave_the_well_are_no_local_law():
    law = wells(1.3, 0.05).stationary(SAMPLE, local=True)
    assert_covers(law, "w_mean", 0.95)
    assert "several_basins" in codes(law)


@pytest.mark.parametrize("method", [mf.Auto(), mf.FluidLimit()])
def test_a_run_that_is_long_enough_to_escape(method):
    """By then the law is the stationary one, whose variance a grid gives for one weight."""
    run = wells(0.8, 0.05, 3).evolve(method, steps=[10**10])
    assert_covers(run, "w_mean", 0)
    assert_covers(run, "w_variance", 0.982)


def test_a_gaussian_allows_for_a_few_escapes():
    model = wells(0.8, 0.05)
    truth = model.evolve(mf.MasterEquation(cross_check=False), steps=[10**6])
    run = model.evolve(mf.PerturbativeOU(), steps=[10**6])
    assert_covers(run, "w_variance", truth.w_variance.values)
    assert_covers(run, "w_mean", truth.w_mean.values)


def test_a_long_run_in_a_deep_well_stays_sharp():
    run = wells(0.5, 1e-3, 3).evolve(mf.FluidLimit(), steps=[10**9])
    assert run.w_mean_uncertainty.max() < 1e-3
    assert not codes(run)


@pytest.mark.parametrize("kind", [mf.Empirical, mf.Reshuffled])
def test_a_row_that_the_sample_misses(kind):
    values = np.random.default_rng(0).normal(size=200_000)
    values[1234] = 3000
    run = relaxation(kind({"x": values})).evolve(SAMPLE, steps=[50])
    assert_covers(run, "w_variance", values.var() * np.sum(WEIGHTS[:50] ** 2), 25)
    assert_covers(run, "w_mean", values.mean() * WEIGHTS[:50].sum(), 0.2)


@pytest.mark.parametrize("seed", range(3))
def test_a_variance_that_the_data_make_infinite(seed):
    observe = {"f": lambda w: np.tanh(w), "g": lambda w: w**2}
    model = relaxation(mf.Independent(x=stats.t(2)))
    run = model.evolve(mf.MonteCarlo(seed=seed), steps=[0, 50], observe=observe)
    assert run.w_variance_uncertainty.values.tolist() == [0, np.inf]
    assert run.g_mean_uncertainty.values.tolist() == [0, np.inf]
    assert np.isfinite(run.f_variance_uncertainty).all()


def test_a_rule_that_clips_a_heavy_tail_has_all_moments():
    model = model_of(lambda w, x: np.clip(x - w, -1, 1), mf.Independent(x=stats.cauchy()))
    run = model.evolve(SAMPLE, steps=[50])
    assert run.w_variance_uncertainty < 0.15 * run.w_variance
    assert not codes(run)


def test_a_mean_that_a_few_members_dominate():
    data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal(std=0.5))
    model = mf.Ensemble(mf.rules.lms, data, 0.2, initial=np.ones(10))
    asked = {"steps": [500], "observe": {"f": lambda w: w @ w / 2}}
    square = 10.0
    for _ in range(500):
        square = (1 - 0.4 + 12 * 0.04) * square + 0.04 * 0.25 * 10
    assert_covers(model.evolve(mf.MonteCarlo(members=4000, seed=0), **asked), "f_mean", square / 2)
    assert model.evolve(**asked).f_mean.item() == pytest.approx(square / 2, rel=1e-9)


@pytest.mark.parametrize("method", [SAMPLE, mf.Auto(), mf.PerturbativeOU(), mf.KramersMoyal()])
def test_members_that_diverge_unseen(method):
    """A NumPy loop over 1e7 members gives 2.9e-4."""
    model = model_of(lambda w, x: 1.9 * x - w**3, gain=0.25)
    run = model.evolve(method, steps=[100])
    assert_covers(run, "diverged", 2.9e-4)
    assert run.diverged_uncertainty <= (0.004 if "Monte" in run.method else 1)


def test_a_plant_that_wanders_unobserved_is_no_caveat():
    @mf.rule(state=("w", "plant"))
    def tracking(w, plant, x, e, z):
        return {"w": x * ((plant - w) @ x + e), "plant": z}

    data = mf.Independent(
        x=mf.Normal(std=np.ones(8)), e=mf.Normal(std=0.1), z=mf.Normal(std=np.ones(8))
    )
    gain, start = 0.0095125, np.zeros(8)
    model = mf.Ensemble(tracking, data, {"w": gain, "plant": 0.001}, initial=start)
    with warnings.catch_warnings(action="error"):
        law = model.stationary(observe={"f": lambda w, plant: (w - plant) @ (w - plant)}, keep=())
    truth = 8 * (0.01 * gain**2 + 1e-6) / (2 * gain - 10 * gain**2)
    assert law.f_mean.item() == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize("method", [mf.Auto(), SAMPLE, mf.PerturbativeOU(order=2)])
def test_a_well_that_cannot_be_reached_is_no_caveat(method):
    data = mf.Independent(x=mf.Uniform(low=np.zeros(3), high=1))
    model = model_of(lambda w, x: (x - w) * (w + 1) * (w + 2) / 6, data, initial=np.full(3, 0.5))
    law = model.stationary(method)
    assert not codes(law)
    assert law.w_mean_uncertainty.max() < 0.01


def test_a_barrier_before_a_runaway_leaves_no_stationary_law():
    model = model_of(lambda w, x: x - w + w**2 / 4, NOISE, 0.01)
    with warns("local=True"):
        assert model.stationary(mf.PerturbativeOU()).w_mean_uncertainty == np.inf
    assert model.stationary(mf.PerturbativeOU(), local=True).w_mean_uncertainty < 0.01


def outlying_table():
    values = np.random.default_rng(0).normal(size=200_000)
    values[1234] = 3000
    return values


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), mf.FluidLimit()])
def test_theory_does_not_miss_an_outlying_row(method):
    """At this gain no pilot meets it."""
    values = outlying_table()
    data = mf.Independent(mf.Empirical({"x": values}), z=mf.Normal())
    law = model_of(lambda w, x, z: x + np.tanh(z) - w, data, 1e-8).stationary(method)
    squared = scipy.integrate.quad(lambda z: np.tanh(z) ** 2 * stats.norm.pdf(z), -9, 9)[0]
    assert_covers(law, "w_variance", 1e-8 * (values.var() + squared) / 2, 1e-6)


def test_an_outlier_behind_a_sharp_filter():
    (b, a), values = signal.butter(4, 0.2), outlying_table()
    data = mf.Empirical({"u": values}).filtered("u", b=b, a=a, name="x")
    run = relaxation(data, 0.05).evolve(mf.MonteCarlo(members=200, seed=0), steps=[200])
    assert_covers(run, "w_variance", values.var() * variance_behind(b, a), 100)


@pytest.mark.parametrize("method", [SAMPLE, mf.PerturbativeOU(), mf.FluidLimit()])
def test_one_outlier_that_makes_members_diverge(method):
    """From w = 30 the steps of this rule overshoot for ever."""
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": outlying_table()}), 0.01)
    run = model.evolve(method, steps=[0, 20])
    assert run.w_mean_uncertainty.values[1] == np.inf
    assert run.w_mean_uncertainty.values[0] < 1e-9


def test_an_exit_by_one_rare_datum():
    data = mf.Independent(z=mf.Normal(), x=mf.Discrete([0, 100], probabilities=[1 - 1e-12, 1e-12]))
    model = model_of(lambda w, x, z: x + z - w, data)
    times = model.first_passage(mf.Splitting(seed=0, members=200), leaves={"w": (-np.inf, 2.2)})
    assert_covers(times, "passage_mean", 1e12)  # the Gaussian noise alone would take 1e21 steps


@pytest.mark.parametrize("method", [mf.PerturbativeOU, mf.KramersMoyal])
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


@pytest.mark.parametrize("verb", ["evolve", "stationary"])
def test_sampled_bins_and_covariances_are_covered_19_times_in_20(verb):
    data = mf.Independent(x=mf.MultivariateNormal(mean=[0, 0], covariance=[[1, 0.6], [0.6, 1]]))
    model, edges = relaxation(data, 0.5, [0, 0]), np.linspace(-2, 2, 9)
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
    assert not mf.plot.densities(stored).collections


def regimes(kind, switch):
    """Two equally likely ones, with a start in the first. Also the number of states in each."""
    matrix = np.array([[1 - switch, switch], [switch, 1 - switch]])
    if kind == "large":
        whole = np.kron(matrix, np.full((250, 250), 1 / 250))
        return mf.MarkovChain(whole, initial=0), 250
    return mf.ControlledChain(lambda current, w: matrix[current], states=2), 1


def test_a_slow_regime_of_a_controlled_chain_with_many_states():
    states = np.arange(2100)
    chain = mf.ControlledChain(
        lambda current, w: (1 - 1e-9) * (states == current) + 1e-9 * (states == 2099 - current),
        states=2100,
    )
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: (current > 0) + x - w, data, 0.1, 0.0)
    assert_covers(model.stationary(mf.MonteCarlo(members=64, seed=0)), "w_mean", 0.5, np.inf)


@pytest.mark.parametrize("kind", ["large", "controlled"])
@pytest.mark.parametrize(("switch", "within"), [(0.01, 0.02), (1e-9, np.inf)])
def test_a_regime_of_the_data_that_no_member_has_met(kind, switch, within):
    chain, each = regimes(kind, switch)
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: (current >= each) + x - w, data, 0.1, 0.0)
    assert_covers(model.stationary(SAMPLE), "w_mean", 0.5, within)


@pytest.mark.parametrize("kind", ["large", "controlled"])
def test_an_exit_that_waits_for_another_regime(kind):
    chain, each = regimes(kind, 1e-9)
    data = mf.Independent(chain, x=mf.Normal())
    model = model_of(lambda w, x, current: 3 * (current >= each) + x - w, data, 0.1, 0.0)
    exits = model.first_passage(mf.Splitting(seed=0), leaves={"w": (-np.inf, 1.6)})
    assert_covers(exits, "passage_mean", 1e9)  # noise alone takes 1e12 steps


@pytest.mark.slow
def test_wells_are_sought_however_dear_a_step_is():
    data = mf.Independent(x=mf.Normal(std=50))
    rule = mf.rule(lambda w, x: w - w**3 + np.tanh(x)).minibatch(20_000)
    law = mf.Ensemble(rule.with_noise(mf.Normal(std=0.3)), data, 0.2, initial=1.0).stationary(
        mf.MonteCarlo(members=8, burn_in=64, seed=0)
    )
    assert_covers(law, "w_mean", 0, 3)


@pytest.mark.parametrize("method", [mf.FluidLimit(), mf.PerturbativeOU()])
def test_moments_that_a_few_overshooting_members_carry(method):
    noise = stats.lognorm(1.1, loc=np.full(30, -1.83))
    model = model_of(lambda w, x: w - w**3 + x, mf.Independent(x=noise), 0.9, np.zeros(30))
    first = 0.9 * noise.rvs((20_000, 30), random_state=np.random.default_rng(0))
    least = np.var(1.9 * first - 0.9 * first**3)  # a sample lacks the far tail, and so falls short
    run = model.evolve(method, steps=[2, 5]).sel(step=2)
    assert (run.w_variance + run.w_variance_uncertainty > least).all()


def beside_a_well(noise):
    """A shallow well at 0, and a deep one at -4 behind a barrier at -1."""
    data = mf.Independent(x=mf.Normal(std=noise))
    return model_of(lambda w, x: x - np.tanh(w * (w + 1) * (w + 4) / 2), data, 0.1, 0.0)


@pytest.mark.parametrize("method", [SAMPLE, mf.Splitting(seed=0), mf.Auto()])
def test_a_trap_that_no_member_falls_into_carries_the_mean_time(method):
    model, asked = beside_a_well(0.62), {"leaves": {"w": (-np.inf, 0.15)}, "steps": [10, 10**4]}
    truth = model.first_passage(mf.KramersMoyal(), leaves=asked["leaves"]).passage_mean.item()
    assert truth > 1e9  # a diffusion gives only its order, but the usual member takes 30 steps
    exits = model.first_passage(method, **asked)
    assert_covers(exits, "passage_mean", truth)
    assert isinstance(method, mf.Auto) or exits.survival_uncertainty.max() < 0.2


def test_a_well_inside_the_box_that_is_left_as_soon_does_no_harm():
    exits = wells(0.8, 0.1, 3).first_passage(SAMPLE, leaves={"w_0": (0.7, np.inf)}, steps=[10**4])
    assert not codes(exits)
    assert exits.passage_mean_uncertainty < 0.1 * exits.passage_mean


def test_a_rare_impulse_beside_a_filter_in_a_rule_that_does_not_compile():
    impulse = mf.Discrete([0, 3000], probabilities=[1 - 1e-7, 1e-7])
    data = mf.Independent(z=mf.Normal(), kick=impulse).filtered("z", a=[1, -0.5], name="x")
    model = model_of(lambda w, x, kick: math.fsum([x, kick, -w]), data, 0.1, 0.0)
    with pytest.raises(mf.UnsupportedError, match="rare events"):
        model.stationary(mf.PerturbativeOU())


def test_an_escape_that_no_member_has_made():
    model = wells(1.0, 0.05)
    truth = model.evolve(mf.MasterEquation(), steps=[4000]).w_variance.item()
    runs = [model.evolve(mf.MonteCarlo(members=300, seed=k), steps=[4000]) for k in range(5)]
    assert min(x.w_variance.item() for x in runs) < 0.8 * truth
    for run in runs:
        assert_covers(run, "w_variance", truth, 0.15)
    cold = wells(0.2, 0.05).evolve(SAMPLE, steps=[4000])
    assert cold.w_variance_uncertainty < 0.15 * cold.w_variance


def test_auto_prefers_a_method_that_weighs_the_wells():
    assert_covers(wells(0.5, 0.05).stationary(), "w_mean", 0, 1e-3)


def test_wells_that_the_start_fills_unequally_are_not_taken_for_their_mixture():
    model = wells(1.2, 0.01, 10).replace(initial=np.linspace(0.05, 0.2, 10))
    law = model.stationary(mf.MonteCarlo(members=256, seed=0))
    assert_covers(law, "w_mean", 0)
    assert law.w_mean_uncertainty.median() < 3


def test_the_steps_before_an_overshoot_keep_their_moments():
    run = wells(1.4, 1.2).replace(initial=0.0).evolve(SAMPLE, steps=[1, 4])
    assert_covers(run.sel(step=1), "w_variance", (1.2 * 1.4) ** 2, 0.5)
    assert np.isinf(run.w_variance_uncertainty.sel(step=4))


def test_a_later_explosion_does_not_hide_an_early_error():
    model = model_of(lambda w, x: x - w - w**3, mf.Independent(x=mf.Normal(std=1.5)), 1.6, 0.0)
    run = model.evolve(mf.KramersMoyal(), steps=[1, 4])
    assert_covers(run.sel(step=1), "w_variance", (1.6 * 1.5) ** 2, 10)


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), mf.KramersMoyal()])
def test_an_outlier_that_the_curvature_of_the_rule_pulls_back(method):
    rows = np.append(np.random.default_rng(0).normal(size=20_000), 450)
    rng, w = np.random.default_rng(1), np.zeros(400_000)
    for _ in range(20):
        w += 0.015 * (rng.choice(rows, w.size) - w - w**3)
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.015, 0.0)
    assert_covers(model.evolve(method, steps=[20]), "w_variance", w.var())


def test_a_blow_up_is_found_where_data_are_too_dear_for_the_pilot():
    data = mf.Independent(x=stats.t(6, loc=np.zeros(5)))
    model = model_of(lambda w, x: w - w**3 + x, data, 0.87, np.full(5, 0.1))
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        model.stationary(SAMPLE)
    assert np.isinf(model.stationary(mf.PerturbativeOU()).w_mean_uncertainty).all()


def test_a_grid_that_a_heavy_tail_has_spoilt_does_not_hide_the_blow_ups():
    # One datum in 300,000 is past 400, and from there the cubic overshoots for good.
    model = model_of(lambda w, x: x - w - w**3, mf.Independent(x=stats.t(2)), 0.04, 0.1)
    run = model.evolve(mf.MasterEquation(), steps=[9, 27, 107])
    assert np.isinf(run.w_mean_uncertainty).all()


@pytest.mark.slow
def test_an_outlier_that_lands_beyond_any_affordable_grid():
    rows = np.append(np.random.default_rng(0).normal(size=77_000), [670, 817])
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.0035, -2.0)
    rng, w = np.random.default_rng(1), np.full(100_000, -2.0)
    for _ in range(1000):
        w += 0.0035 * (rng.choice(rows, w.size) - w - w**3)
    assert_covers(model.evolve(mf.MasterEquation(), steps=[1000]), "w_variance", w.var())


def test_a_missed_outlier_in_the_step_before_it_overshoots_for_good():
    rows = np.append(np.random.default_rng(0).normal(size=50_000), 250)
    model = model_of(lambda w, x: x - w - w**3, mf.Empirical({"x": rows}), 0.2, 0.0)
    first = 0.2 * rows
    truth = np.var(0.8 * first - 0.2 * first**3) + np.var(first)
    run = model.evolve(SAMPLE, steps=[2, 5, 20]).sel(step=2)
    assert run.w_variance < 1e-3 * truth
    assert_covers(run, "w_variance", truth)
