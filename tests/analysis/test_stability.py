"""Fixed points, the ODE at infinity, Lyapunov functions and the limits of the gain."""

import math

import numpy as np
import pytest
import scipy
import scipy.optimize
import scipy.stats

import masterflow as mf
from masterflow import analysis
from support import (
    NO_DATA,
    baird,
    centre_manifold,
    coin,
    double_well,
    heavy_ball,
    model_of,
    oja,
    quartic,
    relaxation,
    scalar_lms,
    signed,
    temporal_difference,
    warns,
)

SLOW = pytest.mark.slow
W = np.diag([4.0, 3, 2, 1])
M = np.array([[1.0, 2], [0, 1], [-1, 1], [2, 0]])


# The roots a of E |1 - a z**2|**moment = 1 for a normal z; at 0, of E log |1 - a z**2| = 0.
@pytest.mark.parametrize(
    ("moment", "limit"),
    [
        (4, 0.383451005864),
        (2, 2 / 3),
        pytest.param(1, 1.0522466325, marks=SLOW),
        ("mean", 2),
        pytest.param(0, 2.421249521, marks=SLOW),
    ],
)
def test_the_limits_of_lms(moment, limit):
    assert 4 * analysis.stability_limit(scalar_lms(0.05), moment=moment) == pytest.approx(
        limit, rel=1e-7
    )


# The roots k of E |1 - 4 gain z**2|**k = 1, by quadrature in mpmath.
@pytest.mark.parametrize(("gain", "index"), [(0.05, 8.3025940723), (0.1, 3.8056162096)])
def test_the_tail_of_lms(gain, index):
    assert analysis.tail_index(scalar_lms(gain)) == pytest.approx(index, rel=1e-7)


def test_noise_that_multiplies_on_one_transition_only():
    """On a ring of 7 states, |1 + a dQ/dw| is 0.9 six times, and then |0.9 + z|."""
    data = mf.Independent(mf.MarkovChain(np.roll(np.eye(7), 1, axis=1)), z=mf.Normal())
    model = model_of(lambda w, current, z: 1 - w + 10 * (current == 3) * z * w, data)
    k = analysis.tail_index(model).item()
    moment = scipy.stats.norm.expect(lambda z: abs(0.9 + z) ** k)
    assert 0.9 ** (6 * k) * moment == pytest.approx(1, rel=1e-6)


def test_limits_in_several_dimensions():
    data = mf.Independent(x=mf.Normal(std=np.sqrt([1, 2])), y=mf.Normal())
    model = model_of(mf.rules.lms, data, 0.1, [0, 0])
    # The lower root of the sum of a e / (1 - a e) = 2, over the variances e of the input.
    assert analysis.stability_limit(model) == pytest.approx((9 - 17**0.5) / 16, rel=1e-6)
    excess = model.stationary(mf.KramersMoyal(order=3)).w_variance.values @ [1, 2]
    assert excess == pytest.approx(13 / 59)
    assert analysis.stability_limit(heavy_ball()) == pytest.approx(3.8)
    assert (
        analysis.stability_limit(baird()) == analysis.stability_limit(baird(), moment="mean") == 0
    )
    rotation = model_of(lambda w: np.array([w[1], -w[0]]), NO_DATA, initial=[1, 0])
    assert analysis.stability_limit(rotation) == 0
    blind = model.replace(data=mf.Independent(x=mf.Normal(std=[1, 0]), y=mf.Normal()))
    assert analysis.stability_limit(blind) == pytest.approx(2 / 3)
    with pytest.raises(mf.UnsupportedError, match="no exact limit"):
        analysis.stability_limit(model, moment=1)


@pytest.mark.parametrize("moment", [2, 1.5])
def test_markov_data(moment):
    slopes = np.array([[0.5, 0], [3, 2]])
    chain = np.array([[0.9, 0.1], [0.1, 0.9]])
    exact = scipy.optimize.brentq(
        lambda a: max(np.linalg.eigvals(chain * abs(1 - a * slopes) ** moment)) - 1, 0.1, 2
    )
    assert analysis.stability_limit(temporal_difference(0.1), moment=moment) == pytest.approx(exact)
    assert analysis.tail_index(temporal_difference(exact)) == pytest.approx(moment)


def test_tails_that_are_light_missing_or_not_the_rules_own():
    assert analysis.tail_index(relaxation()) == np.inf
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        analysis.tail_index(scalar_lms(1))
    for freedom in (3, 20):
        with pytest.warns(mf.AccuracyWarning, match="tail of their own"):
            analysis.tail_index(relaxation(mf.Independent(x=scipy.stats.t(freedom))))
    assert analysis.tail_index(relaxation(mf.Independent(x=scipy.stats.expon()))) == np.inf
    assert analysis.tail_index(heavy_ball()) == np.inf
    with pytest.raises(mf.UnsupportedError, match="no linearisation"):
        analysis.stability_limit(signed(scalar_lms(0.1)))
    with pytest.raises(mf.ModelError, match="moment"):
        analysis.stability_limit(relaxation(), moment="square")


@pytest.mark.parametrize("rule", [double_well(0.1).rule, lambda w, x: x + math.sin(2 * w + 2) * -1])
def test_a_nonlinear_rule_is_linearised_and_says_so(rule):
    with pytest.warns(mf.AccuracyWarning, match="linearisation"):
        assert analysis.stability_limit(model_of(rule, initial=-1)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (double_well(0.1), ["sink", "source", "sink"]),
        (model_of(lambda w: w - 1e12 * w**3, NO_DATA, initial=5e-7), ["sink", "source", "sink"]),
        (quartic(), ["flat sink"]),
        pytest.param(model_of(lambda w, x: x - (w - 0.3) ** 5), ["flat sink"], marks=SLOW),
        pytest.param(model_of(lambda w, x: x - w**2), ["flat, unstable"], marks=SLOW),
        pytest.param(centre_manifold(0.01), ["flat sink"], marks=SLOW),
        pytest.param(baird(), ["saddle, continuum"], marks=SLOW),
        pytest.param(
            model_of(lambda w: np.array([w[1], -w[0]]), NO_DATA, initial=[1, 0]),
            ["centre"],
            marks=SLOW,
        ),
        pytest.param(
            model_of(lambda w: w * (1 - w @ w), NO_DATA, initial=[1, 1]),
            ["sink, continuum", "source"],
            marks=SLOW,
        ),
        (model_of(lambda w, x: x - 1, projection=mf.Box(low=0), initial=1), ["sink"]),
        pytest.param(signed(scalar_lms(0.1, 1)), ["sink"], marks=SLOW),
    ],
)
def test_kinds_of_fixed_points(model, kinds):
    points = analysis.fixed_points(model)
    assert sorted(points.kind.values) == sorted(kinds)
    assert points.stable.values.tolist() == ["sink" in kind for kind in points.kind.values]


@SLOW
def test_eigenvalues():
    # Those of Baird's mean slope, which is the mean of seven outer products.
    exact = [0.2392505, 0.0221781, 0, *[-4 / 7] * 5]
    np.testing.assert_allclose(analysis.fixed_points(baird()).eigenvalue_real[0], exact, atol=1e-7)
    points = analysis.fixed_points(
        oja(W, M), guesses=np.eye(4, 2) @ [[0.6, 0.8], [-0.8, 0.6]] + 0.01
    )
    np.testing.assert_allclose(-3 * points.eigenvalue_real[0], [0, 1, 2, 2, 3, 6, 7, 8], atol=1e-9)
    assert (points.symmetries, points.flat_directions, points.stable) == (1, 0, True)
    with pytest.raises(mf.ConvergenceError, match="no fixed point"):
        analysis.fixed_points(model_of(lambda w, x: (x - w[0], 1), initial=[0, 0]))


@pytest.mark.parametrize("skew", [0, 1])
def test_ojas_ode_at_infinity(skew):
    w = W + skew * np.sign(np.subtract.outer(range(4), range(4))).T
    far = oja(w, M).at_infinity()
    check = analysis.lyapunov_check(far, lambda m: np.trace(m.T @ w @ m), points=M)
    np.testing.assert_allclose([check.value[0], check.drift[0]], [31, -613 / 6])
    np.testing.assert_allclose(
        analysis.jump_moments(far, points=M).drift[0], -(M @ M.T @ w @ M).ravel() / 12
    )


def test_the_limit_exists_only_if_q_is_at_most_linear():
    with pytest.raises(mf.UnsupportedError, match="scaled"):
        oja(W, M, is_scaled=False).at_infinity()
    far = relaxation(gain=0.1, initial=2, projection=mf.Box(low=1)).at_infinity()
    assert far.evolve(mf.FluidLimit(), steps=[20]).w_mean == pytest.approx(2 * np.exp(-2))


@pytest.mark.parametrize(("w", "holds"), [([1, -2], False), ([1, 2], True), ([1, -1e-7], False)])
def test_ojas_lyapunov_function(w, holds):
    w = np.diag(w)
    check = analysis.lyapunov_check(
        oja(w, np.ones((2, 1))).at_infinity(), lambda m: np.trace(m.T @ w @ m), points=mf.Normal()
    )
    assert check.holds == holds
    assert (check.verdict == "no violation found") == holds
    assert (check.worst_point.values @ w @ check.worst_point.values > 0) == holds


def test_the_drift_over_a_real_step():
    for gain, holds in [(0.1, True), (0.2, False)]:
        check = analysis.lyapunov_check(
            scalar_lms(gain), lambda v: v**2, points=[0, 3], discrete=True
        )
        np.testing.assert_allclose(
            check.drift, 4 * gain**2 + np.array([0, 9]) * (48 * gain**2 - 8 * gain)
        )
        assert check.holds == holds
    with pytest.raises(mf.ModelError, match="one number"):
        analysis.lyapunov_check(baird(), lambda w: w, points=mf.Normal())


@SLOW
def test_phase_portraits():
    ax = mf.plot.phase_portrait(double_well(0.1), bounds={"w": (-2, 2)})
    np.testing.assert_allclose(ax.lines[-2].get_xdata(), [-1, 1])
    ax = mf.plot.phase_portrait(heavy_ball(), bounds={"v": (-1, 1), "w": (-2, 2)})
    assert (ax.get_xlabel(), ax.lines[0].get_label()) == ("w", "sink")
    assert mf.plot.phase_portrait(signed(relaxation(coin([0, 1]))), bounds={"w": (-1, 2)}).lines
    with pytest.raises(mf.ModelError, match="finite bounds"):
        mf.plot.phase_portrait(heavy_ball(), bounds={"w": (0, 1)})


def test_a_gain_that_is_held_at_the_start_of_its_warm_up_warns():
    rule = mf.rule(lambda w, b: {"w": b - w, "b": -w - b}, state=("w", "b"))
    gains = {"w": 0.1, "b": mf.Cosine(0.5, steps=100, warmup=10)}
    with warns("held at its first value, 0.05"):
        mf.analysis.stability_limit(mf.Ensemble(rule, mf.Independent(), gains, initial=0), part="w")
