"""Every law of scipy.stats is sampled and averaged in bounded time, or refused at once."""

import pickle

import numpy as np
import pytest
from scipy import special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import masterflow as mf
from support import assert_mean, model_of, relaxation, simulation


def source_of(law):
    return (
        pickle.loads(pickle.dumps(model_of(lambda w, x: x, mf.Independent(x=law))))
        ._problem()
        .increment_graph.sources[0]
    )


WIDE = [
    stats.zipf(4),
    stats.zipf(4, loc=-0.5),
    stats.poisson(1e7),
    stats.binom(10**12, 0.3),
    stats.poisson_binom([0.1, 0.6, 0.7]),
    stats.geom(1e-9),
    stats.randint(0, 10**9),
    stats.logser(1 - 1e-6),
    stats.betabinom(10**6, 2, 3),
    stats.skellam(1e4, 2e4, loc=0.5),
    stats.exponnorm(1.5, loc=1e6, scale=1e-3),
    stats.Mixture([stats.Normal(mu=-50), stats.Uniform(a=9, b=10)], weights=[0.25, 0.75]),
]


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "law",
    WIDE,
    ids=lambda x: getattr(getattr(x, "dist", x), "name", "mixture"),
)
@pytest.mark.filterwarnings("ignore:.*heavy_tail")
def test_wide_laws(law):
    mean = law.mean()
    std = law.std() if hasattr(law, "std") else law.standard_deviation()
    model = model_of(lambda w, x: (x - mean) / std + 1, mf.Independent(x=law), 1)
    run = model.evolve(steps=[1])
    assert abs(run.w_mean - 1) <= 2 * run.w_mean_uncertainty + 1e-6 < 0.05
    run = model.evolve(
        simulation(20_000), steps=[1], observe={"x": lambda x: np.tanh((x - mean) / std)}
    )
    assert_mean(run, "w", 1)


@pytest.mark.parametrize("a", [slow(0.5), 1, slow(1.2)])
def test_a_large_vocabulary(a):
    chances = np.arange(1.0, 10**6 + 1) ** -a
    above = [chances[k:].sum() / chances.sum() for k in (1, 1000, 500_000)]
    source = source_of(stats.zipfian(a, 10**6))
    np.testing.assert_allclose(source.above(np.array([1, 1000, 500_000])), above, rtol=1e-8)
    assert source_of(stats.zipfian(a, 10**15)).quantile(np.ones(1)) == 10**15


@pytest.mark.slow
def test_an_array_of_lists_of_chances():
    law = stats.poisson_binom([[0.1, 0.6, 0.7], [0.5, 0.5, 1]])
    run = relaxation(mf.Independent(x=law), 1, [0, 0]).evolve(mf.ExactMoments(), steps=[1])
    np.testing.assert_allclose([run.w_mean[0], run.w_variance[0]], [[1.4, 2], [0.54, 0.5]])


def test_the_far_tail_of_a_discrete_law():
    source = source_of(stats.zipf(1.5))
    atoms = np.array([1, 2, 100, 65_535, 65_536, 65_537, 1e6, 1e12])
    above = special.zeta(1.5, atoms + 1) / special.zeta(1.5)
    np.testing.assert_allclose(source.above(atoms), above, rtol=1e-8)
    between = special.zeta(1.5, atoms[:-1] + 0.5) / special.zeta(1.5)
    np.testing.assert_array_equal(source.upper_quantile(between), atoms[:-1])
    np.testing.assert_array_equal(source.quantile(1 - between), atoms[:-1])


@pytest.mark.parametrize(
    "law", [stats.invgauss(0.15), stats.exponnorm(1.5), stats.skewnorm(4), stats.argus(1)]
)
def test_a_table_keeps_the_digits_of_both_tails(law):
    source = source_of(law)
    levels = np.array([1e-12, 1e-9, 1e-3, 0.3, 0.5])
    for found in (law.sf(source.upper_quantile(levels)), law.cdf(source.quantile(levels))):
        assert np.all(abs(found - levels) < 1e-8 * np.sqrt(levels))
    np.testing.assert_allclose(source.below(source.quantile(levels)), levels, rtol=1e-6)
    assert source.quantile(np.array([0.0, 1.0])).tolist() == list(law.support())


def with_density(density, low, high):
    return type("Own", (stats.rv_continuous,), {"_pdf": lambda _, x: density(x)})(a=low, b=high)()


class TwoAtoms(stats.rv_discrete):
    def _pmf(self, k):
        return (k == 0) * (1 - 5e-7) + (k == 1000) * 5e-7


class TwoModes(stats.rv_continuous):
    def _pdf(self, x):
        return 0.99 * stats.norm.pdf(x) + 0.01 * stats.norm.pdf(x - 30)

    def _cdf(self, x):
        return 0.99 * special.ndtr(x) + 0.01 * special.ndtr(x - 30)


@pytest.mark.parametrize(
    ("law", "points", "chances"),
    [
        (
            with_density(lambda x: 1.5 * x * x, -1, 1),
            [-0.5, 0.1],
            [0.4375, 0.5005],
        ),  # (1 + x^3) / 2
        (with_density(lambda x: np.where(x < 1, 0.75, 0.25), 0, 2), [0.9, 1.5], [0.675, 0.875]),
        slow(abs(stats.Uniform(a=-1, b=3)), [0.5, 2], [0.25, 0.75]),
        slow(TwoModes()(), [0, 30], [0.495, 0.995]),
    ],
)
def test_densities_with_zeros_steps_and_far_modes(law, points, chances):
    source = source_of(law)
    np.testing.assert_allclose(source.below(np.array(points)), chances, atol=1e-9)
    np.testing.assert_allclose(source.quantile(np.array(chances)), points, atol=1e-7)


@pytest.mark.parametrize(
    ("law", "square"),
    [
        slow(TwoAtoms(b=1000)(), 1000**2 * 5e-7),
        # Skellam's law has the mean mu1 - mu2 + loc and the variance mu1 + mu2.
        slow(stats.make_distribution(stats.skellam)(mu1=3, mu2=2), 1 + 5),
        (stats.skellam(mu1=3, mu2=2), 1 + 5),
        slow(stats.skellam(3, 2, 0.5), 1.5**2 + 5),
    ],
)
def test_all_atoms_are_found(law, square):
    run = model_of(lambda w, x: x * x, mf.Independent(x=law), 1).evolve(steps=[1])
    assert run.w_mean == pytest.approx(square)


def test_a_law_that_floats_cannot_hold_is_refused_at_once():
    with pytest.raises(mf.UnsupportedError, match=r"zipf\(1.001\).*Empirical"):
        mf.Independent(x=stats.zipf(1.001))


def moments_of(law):
    """Of tanh((x - m) / s), which every law has, from SciPy's density; and m and s."""
    low, centre, high = law.ppf([0.2, 0.5, 0.8])
    width = max(high - low, 1e-3) if hasattr(law, "pdf") else max(high - low, 1)
    if hasattr(law, "pmf"):
        x = centre + np.arange(-40 * width, 40 * width)
        below = law.cdf(x[0] - 1)
        above = law.sf(x[-1])
        return np.tanh((x - centre) / width) @ law.pmf(x) + above - below, centre, width
    # By parts, with t = tanh: 1 - the integral of the distribution function over t.
    ends = np.tanh((np.array(law.support()) - centre) / width)
    t = np.linspace(*ends, 801)[1::2]
    below = np.clip(law.cdf(centre + width * np.arctanh(t)), 0, 1)
    return ends[1] - below.mean() * (ends[1] - ends[0]), centre, width


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
@pytest.mark.parametrize(("name", "shapes"), distcont + distdiscrete, ids=lambda x: str(x)[:24])
def test_every_law_of_scipy(name, shapes):
    law = getattr(stats, name)(*shapes) if isinstance(name, str) else name(*shapes)
    data = mf.Independent(x=law)
    with np.errstate(all="ignore"):
        bounded, centre, width = moments_of(law)
        mean, variance = law.stats()
    run = model_of(lambda w, x: np.tanh((x - centre) / width), data, 1).evolve(steps=[1])
    # The reference is a sum over 400 points.
    assert abs(run.w_mean - bounded) <= 2 * run.w_mean_uncertainty + 2e-4 < 0.05
    run = relaxation(data, 0.5).evolve(steps=10).isel(step=-1)
    for found, true in [
        ("w_mean", mean * (1 - 2**-10)),
        ("w_variance", variance * (1 - 4**-10) / 3),
    ]:
        error = 2 * run[f"{found}_uncertainty"].item()
        if np.isfinite(true):
            assert abs(run[found] - true) <= error + 1e-6 * (abs(true) + width) or np.isinf(error)
        elif np.isinf(true):
            assert np.isinf(error)
