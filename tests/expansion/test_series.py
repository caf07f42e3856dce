"""PerturbativeOU.stationary beyond order 0."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
import scipy.stats

import masterflow as mf
from support import (
    NOISE,
    approximate,
    assert_mean,
    coin,
    defective,
    heavy_ball,
    lms_2d,
    model_of,
    nongradient,
    quartic,
    relaxation,
    scalar_lms,
    simulation,
    skewed,
    warns,
)

pytestmark = approximate


def at_order(model, order, **request):
    return model.stationary(mf.PerturbativeOU(order=order, cross_check=False), **request)


def cumulants(model, order):
    """Means, covariances, and the third and fourth cumulant of the first component."""
    law = at_order(model, order)
    mean = law.w_mean.values.ravel()
    centre = mean[0]
    found = {f"m{i}": x for i, x in enumerate(mean)}
    found |= {f"c{i}{j}": x for (i, j), x in np.ndenumerate(law.covariance.values)}
    observe = {"q": lambda w: (np.ravel(w)[0] - centre) ** np.array([3, 4])}
    third, fourth = at_order(model, order, observe=observe).q_mean.values
    return found | {"k3": third, "k4": fourth - 3 * found["c00"] ** 2}


# The coefficients of gain, gain^2, ..., from a separate solution of the hierarchy in rationals.
SERIES = {
    "correlated": (
        lms_2d(0.02),
        {"c00": "1/2 5/4 31/8 209/16", "c01": "0 1/4 9/8 67/16", "c11": "1/2 7/4 49/8 343/16"}
        | {"k4": "0 0 0 0 469/32"},
    ),
    "noncommuting": (
        lms_2d(0.02, commuting=False),
        {
            "c00": "17/12 25/9 3209/432 15275/648",
            "c01": "1/6 47/72 121/54 19871/2592",
            "c11": "7/12 49/18 4459/432 12005/324",
            "k4": "0 0 135695/4896 250686611/998784 242048481829/203751936",
        },
    ),
    "skewed": (
        skewed(),
        {
            "m0": "-1/8 -35/576 -5/144 -8651/276480",
            "c00": "1/4 11/96 1/32 83/2304",
            "k3": "0 1/48 7/48 503/4608",
            "k4": "0 0 -1/8 -79/768",
        },
    ),
    "defective": (
        defective(),
        {"m0": "1/3 1/6 1/12", "c00": "2/3 43/108 43/216", "c01": "1/3 1/12"}
        | {"c11": "1/3 1/6 1/12", "k3": "0 77/81 115/432"},
    ),
    "nongradient": (
        nongradient(),
        {
            "m0": "1/12 1105/36936 2830165/202113792",
            "m1": "1/12 6835/147744 4045/184832",
            "c00": "1/2 883/3078 14799707/101056896",
            "c01": "1/6 2447/24624 2563459/202113792",
            "c11": "1/4 11221/49248 60557195/404227584",
        },
    ),
}


@pytest.mark.parametrize(
    "name", [x if x == "defective" else pytest.param(x, marks=pytest.mark.slow) for x in SERIES]
)
def test_coefficients_of_the_cumulants(name):
    model, expected = SERIES[name]
    found = [cumulants(model, order) for order in range(8)]
    gain = model.schedule.rate
    for key, coefficients in expected.items():
        degree = {"m": 1, "c": 2}.get(key[0]) or int(key[1])
        for power, coefficient in enumerate(map(Fraction, coefficients.split()), 1):
            order = 2 * power - degree
            if order >= 0:
                term = found[order][key] - (found[order - 1][key] if order else 0)
                assert term / gain**power == pytest.approx(float(coefficient), rel=1e-8, abs=1e-9)


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (lms_2d(), {"c00": 0.010533245556, "c01": 0.00010972130788, "c11": 0.010752688172}),
        (lms_2d(commuting=False), {"c00": 0.029507916786, "c11": 0.012844508055}),
        (skewed(), {"m0": -0.01314577732, "c00": 0.026181161804, "k3": 0.0003656235065}),
        (defective(), {"m0": 0.035087719298, "c00": 0.070864239302, "k3": 0.0098047596093}),
        (nongradient(), {"m0": 0.0086483402469, "c01": 0.017672862891}),
    ],
)
@pytest.mark.slow
def test_the_series_approaches_exact_values(model, exact):
    """The error is below the last terms that were kept, or the references' eleven digits.

    The moments of LMS and of the defective rule close, and were solved in rationals. The other two
    come from Chebyshev collocation of the backward operator.
    """
    found = [cumulants(model, order) for order in (2, 6, 10, 14)]
    for key, value in exact.items():
        errors = np.array([x[key] / value - 1 for x in found])
        assert abs(errors[3]) < abs(errors[3] - errors[2]) + 1e-10 < abs(errors[1])
        assert abs(errors[1]) < abs(errors[0]) / 10


@pytest.mark.parametrize("order", range(6))
@pytest.mark.slow
def test_the_error_falls_at_the_rate_that_each_order_claims(order):
    def errors(gain):
        """Synaptic plasticity, whose moments close: Q is 1 or -w."""
        moments = [Fraction(1)]
        for n in (1, 2, 3):
            lower = sum(math.comb(n, k) * gain ** (n - k) * moments[k] for k in range(n))
            moments.append(lower / (1 - (1 - gain) ** n))
        _, first, second, third = moments
        exact = [second - first**2, third - 3 * second * first + 2 * first**3]
        found = cumulants(model_of(lambda w, x: x - (1 - x) * w, coin([0, 1]), float(gain)), order)
        scaled = np.subtract([found["c00"], found["k3"]], np.array(exact, float))
        return abs(scaled / float(gain) ** np.array([1, 1.5])).max()

    rate = np.log2(errors(Fraction(1, 50)) / errors(Fraction(1, 100)))
    assert rate == pytest.approx((order + 1) / 2, abs=0.05)


def test_the_bias_of_a_cosine():
    def model(gain):
        return model_of(lambda w, x: x - w - (1 - np.cos(w)) / 2, NOISE, gain)

    assert at_order(model(0.1), 1).w_mean == pytest.approx(-0.1 / 8)
    # Checked by iterating the transition density on a fine grid.
    exact = {0.2: -0.0277703, 0.1: -0.0131785, 0.05: -0.0064178}
    errors = [abs(at_order(model(a), 1).w_mean.item() - x) for a, x in exact.items()]
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 2, atol=0.06)
    assert at_order(model(0.05), 7).w_mean == pytest.approx(exact[0.05], abs=1e-7)


def test_leens_density_for_lms():
    """Leen (1998), equation 4.20, continued: the Hermite coefficients of each power of the gain."""
    coefficients = [
        {2: 3 / 4},
        {2: 9 / 8, 4: 9 / 32},
        {2: 27 / 16, 4: 69 / 32, 6: 9 / 128},
        {2: 81 / 32, 4: 1503 / 128, 6: 333 / 256, 8: 27 / 2048},
    ]
    gain = 0.02
    z = np.linspace(-5, 5, 42)
    bins = {"v": z * np.sqrt(gain / 2)}
    laws = [at_order(scalar_lms(gain), order, bins=bins).probability for order in range(9)]
    np.testing.assert_allclose(laws[1::2], laws[:-1:2], atol=1e-15)
    for k, terms in enumerate(coefficients, 1):
        primitive = -sum(c * scipy.special.eval_hermitenorm(n - 1, z) for n, c in terms.items())
        expected = (4 * gain) ** k * np.diff(primitive * scipy.stats.norm.pdf(z))
        np.testing.assert_allclose(laws[2 * k] - laws[2 * k - 2], expected, rtol=1e-9, atol=1e-16)


@pytest.mark.slow
def test_joint_and_marginal_densities_and_rough_observables():
    model = defective(0.04)
    edges = np.linspace(-1.6, 1.6, 161)
    observe = {"both": lambda w: (w[0] >= 0) & (w[1] >= 0), "copy": lambda w: w[0] + 0 * w[1]}
    joint = at_order(model, 3, bins={"w_0": edges, "w_1": edges}, observe=observe)
    for name, other in (("w_0", "w_1"), ("w_1", "w_0")):
        marginal = at_order(model, 3, bins={name: edges}).probability
        np.testing.assert_allclose(joint.probability.sum(other), marginal, atol=1e-9)
    mixed = (joint.probability * joint.w_0 * joint.w_1).sum()
    exact = (joint.covariance[0, 1] + joint.w_mean.prod()).item()
    assert mixed == pytest.approx(exact, rel=2e-3)
    assert joint.both_mean == pytest.approx(joint.probability[80:, 80:].sum().item(), abs=5e-4)
    sampled = at_order(model, 3, bins={"copy": edges[::10]}, observe=observe).probability
    expected = at_order(model, 3, bins={"w_0": edges[::10]}).probability
    np.testing.assert_allclose(sampled, expected, atol=3e-4)


def test_a_smooth_observable():
    observe = {"growth": lambda w: np.exp(w)}  # its mean is exactly 1
    errors = [abs(at_order(skewed(0.05), k, observe=observe).growth_mean - 1) for k in (0, 2, 6)]
    assert errors[2] < errors[1] / 100 < errors[0] / 1000


@pytest.mark.slow
def test_minibatches_and_one_gain_per_part():
    batched = skewed().replace(rule=skewed().rule.minibatch(3))
    atoms = coin([0.5, 1, 1.5, 2], np.array([8, 12, 6, 1]) / 27)
    expected = cumulants(skewed().replace(data=atoms), 5)
    assert cumulants(batched, 5) == pytest.approx(expected, rel=1e-10)
    rule = mf.rule(lambda a, b, x: {"a": x - np.expm1(b), "b": a - b}, state=("a", "b"))
    model = model_of(rule, NOISE, {"a": mf.Constant(0.05), "b": mf.Constant(0.2)})
    observe = {"square": lambda a: a**2}
    theory = at_order(model, 4, observe=observe)
    run = model.stationary(simulation(), observe=observe)
    assert_mean(run, "a", theory.a_mean.item())
    assert_mean(run, "square", theory.square_mean.item())


def test_a_rule_that_cannot_be_traced_is_fitted():
    model = skewed().replace(rule=mf.rule(lambda w, x: x - math.exp(w)))
    assert cumulants(model, 3) == pytest.approx(cumulants(skewed(), 3), rel=1e-7)


@pytest.mark.slow
def test_gaussian_lms_with_twenty_weights():
    data = mf.Independent(x=mf.Normal(std=np.ones(20)), y=mf.Normal())
    law = at_order(model_of(mf.rules.lms, data, 0.01, np.zeros(20)), 2)
    np.testing.assert_allclose(law.covariance, 0.005 * (1 + 0.11) * np.eye(20), atol=1e-12)


@pytest.mark.parametrize(
    ("gain", "order", "extra", "message"),
    [
        (0.1, 8, {"bins": {"v": 60}}, "not settled"),
        (0.1, 10, {"bins": {"v": 60}}, "negative mass"),
        (0.1, 4, {"bins": {"v": 60}}, "may be off"),
        (0.17, 2, {}, "mean square"),
        (0.1, 2, {"observe": {"q": lambda v: v**4}}, "no moment of degree 4.*mean of 'q'"),
    ],
)
def test_it_knows_when_it_is_wrong(gain, order, extra, message):
    with pytest.warns(mf.AccuracyWarning) as caught:
        at_order(scalar_lms(gain), order, **extra)
    assert any(re.search(message, str(x.message)) for x in caught)


@pytest.mark.slow
def test_growing_moments_and_missing_ones():
    with warns("may be off"):
        at_order(model_of(lambda w, x: x - w - w**3, gain=0.2), 16)
    observe = {"error": lambda v: v**2}
    assert at_order(scalar_lms(0.1), 12, observe=observe).error_variance == np.inf
    student = relaxation(mf.Independent(x=scipy.stats.t(3.5)))
    assert at_order(student, 0, observe={"q": lambda w: w**2}).q_variance == np.inf
    with pytest.raises(mf.UnsupportedError, match="infinite"):
        at_order(student, 2, bins={"w": 9})


@pytest.mark.parametrize("mean", [0, 1e-17, -1e-17])
def test_a_start_within_rounding_of_the_fixed_point(mean):
    law = at_order(relaxation(mf.Independent(x=scipy.stats.t(3.5, loc=mean))), 0)
    assert law.w_mean == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("centre", "start"), [(0, 0), pytest.param(0, 1, marks=pytest.mark.slow), (0.3, -0.5), (7, 7.1)]
)
def test_a_quartic_minimum(centre, start):
    model = model_of(lambda w, x: x + 0.1 - (w - centre) ** 3 - 0.1, coin([-1, 1]), 0.01, start)
    observe = {"fourth": lambda w: (w - centre) ** 4}
    law = at_order(model, 0, observe=observe, bins={"w": centre + np.array([-1e-4, 1e-4])})
    assert law.w_mean == pytest.approx(centre, abs=1e-10)
    found = [law.w_variance, law.fourth_mean / law.w_variance**2]
    ratio = math.gamma(0.75) / math.gamma(0.25)
    np.testing.assert_allclose(found, [0.02**0.5 * ratio, 1 / (4 * ratio**2)], rtol=1e-8)
    assert law.density.item() == pytest.approx(2 / (0.02**0.25 * math.gamma(0.25)))
    # The true variance, by Chebyshev collocation of the backward operator.
    assert law.w_variance == pytest.approx(0.0478080976, rel=0.01**2 * 3)


@pytest.mark.parametrize(
    ("model", "order", "cause"),
    [
        (quartic(), 2, "only order 0"),
        (model_of(lambda w, x: x + w**3), 0, "flat direction"),
        (model_of(lambda w, x: x - w**2), 0, "flat direction"),
        (model_of(lambda w, x: x + np.array([w[1], -w[0]]), initial=[0, 0]), 0, "rotation"),
        (heavy_ball(), 2, "fast part"),
        (relaxation(), 17, "limits"),
        (relaxation(initial=np.zeros(100)), 4, "past the limit"),
    ],
)
def test_refusals(model, order, cause):
    with pytest.raises(mf.UnsupportedError, match=cause):
        at_order(model, order)


def test_ojas_rotations_are_a_flat_direction():
    def oja(M, x):
        return np.outer(x - M @ (x @ M), x @ M)

    data = mf.Independent(x=mf.Normal(std=[2, 1.5, 0.5]))
    with pytest.raises(mf.UnsupportedError, match="symmetry"):
        at_order(model_of(oja, data, 0.01, np.eye(3, 2) + 0.1), 0)


def test_a_component_that_has_no_width_at_lowest_order():
    data = mf.Independent(x=mf.Normal(std=[2, 1]))
    oja = model_of(lambda w, x: (w @ x) * (x - (w @ x) * w), data, 0.001, [1, 0.1])
    np.testing.assert_allclose(at_order(oja, 0).w_variance, [0, 0.002 / 3], atol=1e-12)
    rule = mf.rule(lambda w, v, x: {"w": x - w, "v": w * w - v}, state=("w", "v"))
    assert at_order(model_of(rule, gain=0.01), 3).v_mean == pytest.approx(0.005 * 1.005)
