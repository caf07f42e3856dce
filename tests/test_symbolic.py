import math
import pickle

import numpy as np
import pytest
import sympy

import masterflow as mf
from support import NOISE, coin, defective, model_of, nongradient, relaxation, skewed, three_states

mu, sx, sn, c = sympy.symbols("mu sigma_x sigma_n c", positive=True)
GAIN = mf.Constant(mu)


def same(first, second):
    return sympy.simplify(first - second) == 0


def lms(target=0):
    data = mf.Independent(x=mf.Normal(std=sx), e=mf.Normal(std=sn))
    rule = mf.rule(lambda v, x, e, *, target: x * (e - x * (v - target))).bind(target=target)
    return model_of(rule, data, GAIN)


def test_leens_equation_4_20():
    v = sympy.Symbol("v")
    z = v**2 / (mu * sn**2)
    gaussian = sympy.exp(-z) / sympy.sqrt(sympy.pi * mu * sn**2)
    first = 3 * sx**2 * (2 * z - 1) / 4
    second = 9 * sx**4 * (4 * z**2 - 4 * z - 1) / 32
    ours = mf.symbolic.density_series(lms(), order=4)
    assert same(ours / gaussian, 1 + mu * first + mu**2 * second)


def test_a_symbolic_fixed_point_and_variances_given_as_roots():
    assert mf.symbolic.cumulant_series(lms(c), order=1)["v",] == c
    data = mf.Independent(x=mf.Normal(std=sympy.sqrt(sx)), e=mf.Normal(std=np.sqrt(2)))
    variance = mf.symbolic.cumulant_series(lms().replace(data=data), order=2)["v", "v"]
    assert same(variance, mu + 3 * mu**2 * sx / 2)


@pytest.mark.parametrize(
    ("model", "order", "key", "coefficients"),
    [
        (skewed(GAIN, 1), 5, ("w",), "-1/8 -35/576 -5/144"),
        (skewed(GAIN), 4, ("w",) * 4, "0 0 -1/8 -79/768"),
        (defective(GAIN), 3, ("w_0",) * 3, "0 77/81 115/432"),
        (nongradient(GAIN), 2, ("w_0", "w_1"), "1/6 2447/24624"),
    ],
)
def test_exact_coefficients(model, order, key, coefficients):
    """They are from a separate solution of the hierarchy of cumulants, in rational arithmetic."""
    expected = sum(sympy.Rational(x) * mu**k for k, x in enumerate(coefficients.split(), 1))
    assert mf.symbolic.cumulant_series(model, order=order)[key] == expected


def build(gain, a, b):
    """Every place in which a symbol may stand."""
    data = mf.Independent(
        x=mf.MultivariateNormal(mean=[0, 0], covariance=[[a, a * b], [a * b, 1]]),
        u=mf.Uniform(low=-a, high=a),
        k=mf.Discrete([1 - b, -b], probabilities=[b, 1 - b]),
    )
    rule = mf.rule(
        lambda w, x, u, k, *, c: x[0] * x[1] * w + x[1] + u + k - c[0] * np.expm1(c[1] * w)
    )
    return model_of(rule.bind(c=[1 / a, 2]).minibatch(2), data, mf.Constant(gain))


@pytest.mark.slow
def test_formulas_agree_with_numbers():
    values = {mu: 0.01, sx: 0.5, c: 0.25}
    model = pickle.loads(pickle.dumps(build(*values)))
    edges = np.array([0.03, 0.030001])
    law = build(*values.values()).stationary(
        mf.PerturbativeOU(order=2), bins={"w": edges}, local=True
    )
    series = mf.symbolic.cumulant_series(model, order=2)
    density = mf.symbolic.density_series(model, order=2).subs("w", edges.mean())
    found = [float(x.subs(values)) for x in (series["w",], series["w", "w"], density)]
    np.testing.assert_allclose(found, [law.w_mean, law.w_variance, law.density[0]], rtol=1e-8)


def test_a_joint_density():
    edges = {"w_0": np.array([0.1, 0.10001]), "w_1": np.array([-0.05, -0.04999])}
    density = mf.symbolic.density_series(defective(0.02), order=2)
    law = defective(0.02).stationary(mf.PerturbativeOU(order=2), bins=edges)
    found = density.subs({name: x.mean() for name, x in edges.items()})
    assert float(found) == pytest.approx(law.density.item(), rel=1e-5)


def test_the_start_or_about_chooses_among_fixed_points():
    wells = model_of(mf.rule(lambda w, x, *, c: c**2 * w - w**3 + x).bind(c=c), NOISE, GAIN, -1)
    assert mf.symbolic.cumulant_series(wells, order=0)["w",] == -c
    assert mf.symbolic.cumulant_series(wells, order=0, about=c)["w", "w"] == mu / (4 * c**2)
    with pytest.raises(mf.UnsupportedError, match="unstable"):
        mf.symbolic.cumulant_series(wells, order=0, about=0)
    with pytest.raises(mf.ModelError, match="exactly 0"):
        mf.symbolic.cumulant_series(wells, order=0, about=1)


@pytest.mark.parametrize("propagator", [mf.MonteCarlo(), mf.FluidLimit(), mf.PerturbativeOU()])
def test_numeric_verbs_name_the_symbols(propagator):
    with pytest.raises(mf.UnsupportedError, match="symbols c, mu, sigma_n, sigma_x"):
        lms(c).evolve(propagator, steps=1)
    with pytest.raises(mf.UnsupportedError, match="symbols c"):
        relaxation(initial=mf.Normal(mean=c)).stationary(propagator)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (three_states(0.1), "MarkovChain"),
        (relaxation(gain=mf.PowerLaw(1)), "varies"),
        (model_of(lambda w, x: np.tanh(x - w)), "polynomial"),
        (model_of(lambda w, x: x - math.sinh(w), coin([-1, 1])), "no formula"),
        (model_of(lambda w, x: x - w**3), "flat direction"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(mf.UnsupportedError, match=cause):
        mf.symbolic.cumulant_series(model, order=2)


def test_no_fixed_point_is_chosen_by_the_names_of_the_symbols():
    data = mf.Independent(x=mf.Normal(std=[sx, sn]))
    oja = model_of(lambda w, x: (w @ x) * (x - (w @ x) * w), data, GAIN, [1, 0.1])
    with pytest.raises(mf.UnsupportedError, match="depends on the symbols"):
        mf.symbolic.cumulant_series(oja, order=0)
    variance = mf.symbolic.cumulant_series(oja, order=0, about=[1, 0])["w_1", "w_1"]
    assert same(variance, mu * sx**2 * sn**2 / (2 * (sx**2 - sn**2)))
    saddle = mf.rule(lambda w, x, *, c: c * w * np.array([-2, 1]) + x).bind(c=c)
    with pytest.raises(mf.UnsupportedError, match="unstable"):
        mf.symbolic.cumulant_series(model_of(saddle, data, GAIN, [0, 0]), order=0)


def test_pi_stays_exact_and_names_do_not_collide():
    series = mf.symbolic.cumulant_series(model_of(lambda w, x: x - np.pi * w, gain=GAIN), order=0)
    assert series["w", "w"] == mu / (2 * sympy.pi)
    with pytest.raises(mf.ModelError, match="both a symbol and a component"):
        mf.symbolic.density_series(relaxation(gain=mf.Constant(sympy.Symbol("w"))), order=0)
