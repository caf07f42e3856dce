"""Oja's rules on small matrices, against closed forms.

Overflow steps, end points and shares that escape are from a plain NumPy loop over the rule.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import masterflow as mf
from support import assert_within_errors, simulation

W3 = np.diag([3.0, 2, 1])
W4 = np.diag([4.0, 3, 2, 1])
DIAGONAL = np.ones(3) / np.sqrt(3)
Q4 = np.array([[3, 1, 0.5, 0], [0, 2, 1.5, 1], [0, -1.5, 2, 0.5], [0, 0, 0, 1]])
VARIANCES = np.array([2, 1.5, 1, 0.5, 0.25])
SAMPLES = mf.Independent(x=mf.Normal(std=np.sqrt(VARIANCES)))
E1 = np.eye(5)[0]
GAPS = VARIANCES[0] - VARIANCES[1:]
# For the eigenvector of the sample covariance, n times the mean squared tilt towards each other
# axis j tends to Var(x_1 x_j) / gap_j^2. No gain does better than their sum.
FLOORS = VARIANCES[0] * VARIANCES[1:] / GAPS**2
FLOOR = FLOORS.sum()


def lipschitz(M):
    return 1 / (1 + np.sum(M**2))


SCALED = mf.rules.matrix_oja.scaled(lipschitz)


def noiseless(w, start, gain=None, rule=SCALED):
    return mf.Ensemble(rule, mf.Empirical({"W": [w]}), gain or mf.PowerLaw(1), initial=start)


def end(model, steps=10_000):
    return model.evolve(simulation(2), steps=[steps]).M_mean.values[0]


def overflow_step(model):
    with pytest.warns(mf.AccuracyWarning, match="inf or NaN"):
        run = model.evolve(simulation(2), steps=100)
    return run.step[run.diverged > 0].values[0]


@pytest.mark.parametrize("angle", [0, 0.7])
def test_jacobian(angle):
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    M = np.eye(4, 2) @ rotation
    point = mf.analysis.fixed_points(noiseless(W4, M), guesses=M)
    assert_allclose(point.eigenvalue_real[0], np.array([0, 1, 2, 2, 3, 6, 7, 8]) / -3, atol=1e-6)
    assert point.symmetries.item() == 1


FAR = np.array([[1.0, 2], [0, 1], [-1, 1], [2, 0]])


def test_ode_at_infinity():
    drift = mf.analysis.jump_moments(noiseless(W4, FAR).at_infinity(), points=FAR).drift
    assert_allclose(drift[0], [-11 / 6, -4, -0.5, -1.75, 1 / 3, -1.25, -5 / 3, -1], atol=1e-6)
    with pytest.raises(mf.UnsupportedError, match="scaled"):
        noiseless(W4, FAR, rule=mf.rules.matrix_oja).at_infinity()


@pytest.mark.parametrize("skew", [0, 1])
def test_only_the_symmetric_part_of_w_enters_dv_dt(skew):
    w = W4 + skew * (np.tri(4).T - np.tri(4))
    far = noiseless(w, FAR).at_infinity()
    check = mf.analysis.lyapunov_check(far, lambda M: np.trace(M.T @ w @ M), points=FAR)
    drift = -2 * np.sum((FAR.T @ W4 @ FAR) ** 2) / np.sum(FAR**2)
    assert_allclose([check.value.item(), check.drift.item()], [31, drift], atol=1e-6)


def test_unscaled_diverges():
    assert abs(overflow_step(noiseless(W3, 10 * DIAGONAL, rule=mf.rules.matrix_oja)) - 6) <= 1
    assert_allclose(end(noiseless(W3, 10 * DIAGONAL)), [-0.9999, -0.0122, -0.0001], atol=1e-4)


def test_scaled_overflows_unless_the_gain_starts_small():
    assert abs(overflow_step(noiseless(300 * W3, DIAGONAL)) - 83) <= 5
    assert_allclose(
        end(noiseless(300 * W3, DIAGONAL, mf.PowerLaw(1, offset=900))), [1, 0, 0], atol=1e-9
    )


def test_natural_trap():
    assert_allclose(end(noiseless(W3, 2 * DIAGONAL)), [0, -0.9997, -0.0224], atol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A few members dominate")  # the few that escape
@pytest.mark.parametrize(("rate", "noise", "share"), [(4, 0, 0), (1, 0.1, 0.0025), (4, 0.01, 1)])
def test_trap_escape(rate, noise, share):
    rule = mf.rules.matrix_oja.with_noise(mf.Normal(std=noise)).scaled(lipschitz)
    run = noiseless(W3, [0, 1, 0], mf.PowerLaw(rate, offset=11), rule).evolve(
        simulation(400), steps=[10_000], observe={"out": lambda M: 1.0 * (2 * M[0] ** 2 > M @ M)}
    )
    assert run.out_mean.item() == pytest.approx(share, abs=0.02)


def streaming(gain):
    return mf.Ensemble(mf.rules.oja.scaled(lipschitz), SAMPLES, gain, initial=E1)


def tilt(covariance):
    """Near e_1, the squared sine is the sum of the squares of the other four components."""
    return np.trace(covariance.values[1:5, 1:5])


@pytest.mark.parametrize(("rate", "offset"), [(4, 50), (20, 200)])
def test_variance_plain(rate, offset):
    x = rate / 2 * GAPS  # the scaling halves the gain
    limit = FLOORS @ (x**2 / (2 * x - 1))
    late = mf.analysis.asymptotics(streaming(mf.PowerLaw(rate, offset=offset)))
    assert tilt(late.covariance) == pytest.approx(limit, rel=1e-9)
    assert tilt(late.averaged_covariance) == pytest.approx(FLOOR, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "offset"), [(4, 50), (20, 200)])
def test_variance_on_the_running_mean(rate, offset):
    x = rate / 2 * GAPS
    limit = FLOORS @ (2 * x / (2 * x - 1))

    @mf.rule(state=("M", "W"))
    def running(M, W, x):
        return {"M": lipschitz(M) * mf.rules.matrix_oja.function(M, W), "W": np.outer(x, x) - W}

    gains = {"M": mf.PowerLaw(rate, offset=offset), "W": mf.PowerLaw(1, offset=2)}
    model = mf.Ensemble(running, SAMPLES, gains, initial={"M": E1, "W": np.diag([2.0, 1, 1, 1, 1])})
    assert tilt(mf.analysis.asymptotics(model).covariance) == pytest.approx(limit, rel=1e-9)


def test_variance_with_the_matrix_gain_that_zap_tends_to():
    newton = mf.rules.oja.preconditioned(np.diag(1 / np.array([4, 0.5, 1, 1.5, 1.75])))  # -inv(J)
    late = mf.analysis.asymptotics(mf.Ensemble(newton, SAMPLES, mf.PowerLaw(1), initial=E1))
    assert tilt(late.covariance) == pytest.approx(FLOOR, rel=1e-9)


@pytest.mark.slow
def test_variance_averaged_simulated():
    model = streaming(mf.PowerLaw(1, exponent=0.7, offset=50)).averaged(start=2_000)
    observe = {"error": lambda M_average: 1 - M_average[0] ** 2 / (M_average @ M_average)}
    run = model.evolve(simulation(500), steps=[20_000], observe=observe)
    # The average leaves out the first tenth of the steps.
    assert 20_000 * run.error_mean.item() == pytest.approx(FLOOR / 0.9, rel=0.2)
    assert_within_errors(20_000 * run.error_mean, FLOOR / 0.9, 20_000 * run.error_mean_stderr)


def flow(modes, times):
    """With a gain of pi / 100, a whole number of steps makes a period."""
    start = np.random.default_rng(0).normal(size=(4, modes))
    model = noiseless(Q4, start, mf.Constant(np.pi / 100))
    steps = np.round(np.array(times) * 100 / np.pi)
    return model, model.evolve(mf.FluidLimit(rtol=1e-10, atol=1e-12), steps=steps).M_mean.values


@pytest.mark.slow
def test_nonsymmetric_subspace():
    model, (M,) = flow(3, [80])
    assert_allclose(M @ M.T, np.diag([1, 1, 1, 0]), atol=1e-6)
    assert_allclose(np.poly(M.T @ Q4 @ M), np.poly([3, 2 + 1.5j, 2 - 1.5j]), atol=1e-6)
    assert_allclose(mf.analysis.jump_moments(model, points=M).drift, 0, atol=1e-6)


@pytest.mark.slow
def test_nonsymmetric_cycle():
    model, path = flow(2, np.pi * (18 + np.arange(401) / 100))
    moved = abs(path - path[0]).max(axis=(1, 2))
    plane = path @ path.mT
    turned = abs(plane - plane[0]).max(axis=(1, 2))
    assert list(np.flatnonzero(turned < 1e-6)) == [0, 200, 400]  # every 2 pi
    assert list(np.flatnonzero(moved < 1e-6)) == [0, 400]
    speed = np.linalg.norm(mf.analysis.jump_moments(model, points=path[::50]).drift, axis=1)
    assert_allclose(speed, 0.5, atol=1e-6)


@pytest.mark.slow
def test_nonsymmetric_step():
    def model(gain):
        w = [[2, 0, 0], [0, 1.5, 3], [0, -3, 1.5]]
        return noiseless(w, [1, 0.01, 0], mf.Constant(gain), mf.rules.matrix_oja)

    with pytest.warns(mf.AccuracyWarning, match="linearis"):
        limit = mf.analysis.stability_limit(model(0.01), moment="mean")
    lead = 2 - 1.5
    assert limit.item() == pytest.approx(2 * lead / (lead**2 + 3**2), rel=1e-6)
    assert_allclose(end(model(0.105)), [1, 0, 0], atol=1e-6)
    assert abs(end(model(0.11))[0]) < 0.01
