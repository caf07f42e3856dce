import numpy as np
import pytest
import scipy
import scipy.stats

import masterflow as mf
from support import (
    around,
    assert_mean,
    assert_within_errors,
    centre_manifold,
    coin,
    double_well,
    heavy_ball,
    lms_2d,
    model_of,
    nongradient,
    plasticity,
    quartic,
    relaxation,
    scalar_lms,
    signed,
    simulation,
    skewed,
    temporal_difference,
    three_states,
    warns,
)

TRUE = mf.MasterEquation()
# For each gain: the stationary density at 0, 0.1, 0.2, 0.4 and 0.8, from the fixed point of the
# characteristic function; and the L1 distances from that density, by quadrature, of the series of
# orders 0, 2, 4, 6 and 8 and of Leen's (4.21).
LMS = {
    0.05: (
        [2.168895, 1.8629454, 1.1853646, 0.2097875, 0.0019234],
        [0.15082, 0.03168, 0.02815, 0.01818, 0.03741, 0.18501],
    ),
    0.1: (
        [1.3377169, 1.2559611, 1.0415707, 0.5093093, 0.0570276],
        [0.29336, 0.12573, 0.14761, 0.21443, 0.61773, 0.31955],
    ),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("gain", [0.05, slow(0.1)])
def test_the_true_density_of_lms(gain):
    law = scalar_lms(gain).stationary(TRUE, bins={"v": around(0, 0.1, 0.2, 0.4, 0.8, width=1e-4)})
    np.testing.assert_allclose(law.density[::2], LMS[gain][0], atol=2e-4)
    assert law.v_variance == pytest.approx(gain / (2 - 12 * gain), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("gain", LMS)
def test_the_table_of_distances(gain):
    methods = [TRUE, *(mf.PerturbativeOU(order=k) for k in range(0, 9, 2)), mf.KramersMoyal()]
    with warns("may be off"):
        laws = mf.compare(
            scalar_lms(gain).stationary, methods, bins={"v": np.linspace(-3, 3, 1201)}
        )
    distances = mf.analysis.distance(laws, reference="MasterEquation", metric="l1")
    np.testing.assert_allclose(distances[1:], LMS[gain][1], atol=3e-4)


@pytest.mark.parametrize(
    ("model", "steps", "exact"),
    [
        (skewed(0.05, 1), 20, [0.24862359547, 0.0085164114855, 0.00011002006139]),
        (
            skewed(mf.PowerLaw(0.3, exponent=0.6), 1),
            200,
            [-0.0011948674664, 0.0036134673404, 3.8268112349e-08],
        ),
    ],
)
def test_transients_of_the_skewed_rule(model, steps, exact):
    """Three cumulants, against Chebyshev collocation of the backward operator."""
    run = model.evolve(TRUE, steps=[steps], observe={"third": lambda w: (w - exact[0]) ** 3})
    np.testing.assert_allclose([run.w_mean[0], run.w_variance[0]], exact[:2], rtol=5e-4)
    assert run.third_mean == pytest.approx(exact[2], rel=5e-3)


@pytest.mark.parametrize(
    ("model", "mean", "covariance"),
    [
        # The long numbers of the first three come from Chebyshev collocation of the backward
        # operator, and those of LMS from the closed recursion of its second moments.
        (
            nongradient(),
            [0.0086483402469, 0.0088205888623],
            [0.053028149442, 0.017672862891, 0.027439837888],
        ),
        (three_states(0.05), -0.02734897375, 0.019297216586),
        slow(quartic(), 0, 0.0478080976),
        slow(plasticity(), 1, 2 / 19),
        slow(lms_2d(), 0, [0.010533245556, 0.00010972130788, 0.010752688172]),
        (relaxation(gain=1e-7, initial=1e3), 0, 5e-8),
        slow(relaxation(mf.Trajectory({"x": [0, 1]}), 0.5), 0.5, 1 / 36),
    ],
)
def test_exact_stationary_moments(model, mean, covariance):
    law = model.stationary(TRUE)
    np.testing.assert_allclose(law.w_mean, mean, rtol=5e-4, atol=1e-7)
    np.testing.assert_allclose(
        law.covariance.values[np.triu_indices(law.w_mean.size)], covariance, rtol=5e-4
    )


@pytest.mark.slow
def test_a_centre_manifold():
    """Against a separate collocation on quintic splines, at two resolutions that agree to 2e-8."""
    law = centre_manifold(1e-3).stationary(TRUE, observe={"off": lambda w: (w[1] - w[0] ** 2) ** 2})
    found = [
        law.w_variance[0] / 1e-3**0.5,
        law.w_mean[1] / 1e-3**0.5,
        law.w_variance[1] / 1e-3,
        law.off_mean / 1e-3,
    ]
    np.testing.assert_allclose(found, [0.464542, 0.464542, 0.355919, 0.142861], rtol=5e-3)


@pytest.mark.slow
def test_biases_momentum_and_a_third_moment():
    biases = [temporal_difference(gain).stationary(TRUE).w_mean - 20 / 51 for gain in (0.01, 0.1)]
    np.testing.assert_allclose(biases, [0.0190, 0.1488], atol=5e-5)
    assert heavy_ball().stationary(TRUE).w_variance == pytest.approx(19 / 37, rel=1e-4)
    law = quartic().stationary(TRUE, observe={"fourth": lambda w: w**4})
    # By Chebyshev collocation of the backward operator.
    assert law.fourth_mean == pytest.approx(0.00500358873, rel=1e-5)
    law = plasticity().stationary(TRUE, observe={"third": lambda w: (w - 1) ** 3})
    # A step gives w + 0.1 or 0.9 w, so the moments close: E w = 1 and E w**2 = 21 / 19.
    cube = (0.3 * 21 / 19 + 0.031) / (1 - 0.9**3)
    assert law.third_mean == pytest.approx(cube - 3 * 21 / 19 + 2, rel=1e-5)


@pytest.mark.slow
def test_the_error_falls_at_least_as_the_fourth_power_of_the_cell():
    """On coarse grids, above the floor of about 1e-6, and with bins much finer than the cells."""
    edges = np.linspace(-1, 1, 2001)
    exact = np.diff(scipy.stats.norm.cdf(edges, scale=19**-0.5))
    laws = [
        relaxation().stationary(mf.MasterEquation(cells=n), bins={"w": edges}) for n in (20, 40)
    ]
    coarse, fine = (abs(law.probability - exact).sum() for law in laws)
    assert 4 <= np.log2(coarse / fine) < 5


def test_a_transient_density_from_a_point_and_over_a_billion_steps():
    edges = np.linspace(-1, 2.5, 71)
    steps = np.array([0, 3, 30, 10**9])
    run = relaxation(initial=2.01).evolve(TRUE, steps=steps, bins={"w": edges})
    laws = scipy.stats.norm(2.01 * 0.9**steps, np.sqrt((1 - 0.81**steps) / 19) + 1e-12)
    np.testing.assert_allclose(run.probability, np.diff(laws.cdf(edges[:, None]).T), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        scalar_lms(0.05, 1).replace(rule=mf.rule(lambda w, x, e: x * np.clip(e - x * w, -1, 1))),
        skewed(mf.Staircase(0.2, every=5), mf.Uniform()),
        relaxation(mf.Independent(x=scipy.stats.expon()), mf.PowerLaw(0.5, exponent=0.6)),
        double_well(0.1, 0.05),
    ],
    ids=["clipped", "stairs", "annealed", "wells"],
)
def test_evolve_agrees_with_simulation(model):
    request = {"steps": [2, 60], "observe": {"square": lambda w: w**2}}
    assert_mean(
        model.evolve(simulation(50_000), **request),
        "square",
        model.evolve(TRUE, **request).square_mean.values,
    )


@pytest.mark.parametrize(
    ("model", "leaves"),
    [
        (double_well(0.2), {"w": (-np.inf, 0.5)}),
        slow(
            three_states(0.05).replace(rule=three_states(0.05).rule.with_noise(mf.Normal())),
            {"w": (-0.3, 0.2)},
        ),
        slow(relaxation(mf.Independent(x=mf.Normal(std=[1, 1])), 0.2, [0, 0]), {"w_0": (-1, 0.6)}),
    ],
)
def test_passage_agrees_with_simulation(model, leaves):
    true = model.first_passage(TRUE, leaves=leaves, steps=[30])
    run = model.first_passage(simulation(20_000), leaves=leaves, steps=[30, 10_000])
    assert_mean(run, "passage", true.passage_mean.item())
    assert_mean(run, "w", true.w_mean.values)
    assert_within_errors(run.survival[0], true.survival[0], np.sqrt(0.25 / 20_000))
    assert_within_errors(
        run.passage_variance, true.passage_variance, true.passage_variance * np.sqrt(8 / 20_000)
    )


@pytest.mark.slow
def test_cauchy_data_have_bins_but_no_variance():
    with warns("may be infinite"):
        law = relaxation(mf.Independent(x=scipy.stats.cauchy())).stationary(
            TRUE, bins={"w": [-1, 1]}
        )
    assert law.probability == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "method", "options", "message"),
    [
        slow(scalar_lms(0.25), TRUE, {}, "may be infinite"),
        slow(relaxation(projection=mf.Box(low=0)), TRUE, {"bins": {"w": 40}}, "collects on a wall"),
        (relaxation(), mf.MasterEquation(bounds={"w": (-0.4, 0.4)}), {}, "Widen the bounds"),
        slow(scalar_lms(0.1), mf.MasterEquation(bounds={"v": (-4, 4)}), {}, "Widen the bounds"),
        (relaxation(), mf.MasterEquation(cells=8), {"bins": {"w": 40}}, "coarser grid"),
        slow(relaxation(coin([0, 1]), 0.8), TRUE, {"bins": {"w": 300}}, "coarser grid"),
        (double_well(0.005, 0.1), TRUE, {}, "between the wells"),
    ],
)
def test_warnings(model, method, options, message):
    with pytest.warns(mf.AccuracyWarning) as caught:
        model.stationary(method, **options)
    assert any(message in str(x.message) for x in caught)


def test_refusals():
    with pytest.raises(mf.UnsupportedError, match="ExactPiecewise"):
        signed(scalar_lms(0.05)).stationary(TRUE)
    with pytest.raises(mf.UnsupportedError, match="one or two components"):
        relaxation(initial=np.zeros(3)).stationary(TRUE)
    with pytest.raises(mf.UnsupportedError, match="past the precision"):
        double_well(0.01).first_passage(TRUE, leaves={"w": (-np.inf, 0.5)})
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        model_of(lambda w, x: x).stationary(TRUE)
    with pytest.raises(mf.ModelError, match="at least 8"):
        mf.MasterEquation(cells=2)


@pytest.mark.slow
def test_finitely_many_jumps_that_lie_on_no_lattice():
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    model = model_of(lambda w, x, y: np.sign(y - w * x) * x, mf.Empirical({"x": x, "y": y}), 0.05)
    assert_mean(model.stationary(simulation()), "w", model.stationary(TRUE).w_mean.item())


@pytest.mark.slow
def test_the_tail_past_the_last_node_enters_the_uncertainty():
    with warns("variance of w"):
        law = relaxation(mf.Independent(x=scipy.stats.t(2.2))).stationary(mf.MasterEquation())
    assert abs(law.w_variance - 11 / 19) < law.w_variance_uncertainty < 0.2


@pytest.mark.slow
def test_mass_held_where_the_rule_ends_counts_in_the_uncertainty():
    """The running square of RMSProp starts at 0, just below where a grid can begin."""
    rng = np.random.default_rng(0)
    w = np.full(400_000, 0.5)
    square = 0.0
    for _ in range(24):
        q = 1 + rng.normal(size=len(w)) - w
        square = 0.9 * square + 0.1 * q**2
        w += q / (np.sqrt(square) + 1e-8) / 16
    model = model_of(mf.rule(lambda w, x: 1 + x - w).rmsprop(), gain=1 / 16, initial=0.5)
    with warns("edge of the grid"):
        run = model.evolve(mf.MasterEquation(), steps=[24])
    assert abs(run.w_mean - w.mean()) < run.w_mean_uncertainty
    assert abs(run.w_variance - w.var()) < run.w_variance_uncertainty
