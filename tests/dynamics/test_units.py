"""An answer does not depend on the units of a component, or lose its digits at a tiny gain."""

import numpy as np
import pytest

import masterflow as mf
from support import heavy_ball, model_of, simulation


@pytest.mark.parametrize("gain", [3e-10, 1e-11])
@pytest.mark.parametrize("spread", [1, 1e6])
def test_momentum_at_a_tiny_gain(gain, spread):
    units = np.geomspace(1 / spread, spread, 5)

    @mf.rule(state=("w", "v"))
    def rule(w, v, x):
        velocity = 0.9 * v - (w / units - x)
        return {"w": velocity * units, "v": velocity - v}

    data = mf.Independent(x=mf.Normal(std=np.ones(5)))
    model = model_of(rule, data, heavy_ball(gain).schedule.copy(), np.zeros(5))
    variance = model.stationary(mf.PerturbativeOU()).w_variance
    np.testing.assert_allclose(variance / units**2 / gain, 5, rtol=1e-7)


def rescaled(seed, units, gain=0.01):
    """A seeded stable model, whose state is ``units`` times that of the same in unit size."""
    rng = np.random.default_rng(seed)
    d = len(units)
    skew = np.triu(rng.normal(size=(d, d)), 1) / 2
    matrix = np.diag(rng.uniform(1, 2, d)) + skew - (seed % 2) * skew.T
    target = rng.normal(size=d) * (seed % 3 > 0)
    bend = rng.uniform(0, 0.3) * (seed % 4 > 0)

    def rule(w, x):
        v = w / units
        return units * (
            x * (1 + v[0] / 4) + target - matrix @ v - bend * np.tanh(v[::-1]) ** 2 - bend * v**3
        )

    data = mf.Independent(x=mf.Discrete(np.vstack([np.eye(d), -np.ones(d)])))
    return model_of(rule, data, gain, units * rng.normal(size=d) * (seed % 5 > 0))


def of_law(verb, propagator, **request):
    def answer(model, units):
        law = getattr(model, verb)(propagator, covariance=True, **request)
        return law.w_mean / units, law.covariance / np.outer(units, units) / 0.01

    return answer


def fixed_point(model, units):
    found = mf.analysis.fixed_points(model)
    found = found.isel(point=found.stable)
    return found.location / units, found.eigenvalue_real, found.flat_directions


def late(model, units):
    found = mf.analysis.asymptotics(model.replace(schedule=mf.PowerLaw(2)))
    square = np.outer(units, units)
    matrices = found.covariance / square, found.averaged_covariance / square
    return found.critical_rate, found.component_decay, found.bias / units, *matrices


ANSWERS = {
    "fluid path": of_law("evolve", mf.FluidLimit(), steps=[30, 200]),
    "fluid rest": of_law("stationary", mf.FluidLimit()),
    "Gaussian": of_law("stationary", mf.PerturbativeOU()),
    "series": of_law("stationary", mf.PerturbativeOU(order=2)),
    "Gaussian path": of_law("evolve", mf.PerturbativeOU(), steps=[30, 200]),
    "closure": of_law("evolve", mf.PerturbativeOU(order=1), steps=[50]),
    "simulation": of_law("evolve", simulation(64), steps=[50]),
    "fixed_points": fixed_point,
    "asymptotics": late,
    "stability_limit": lambda model, _: [mf.analysis.stability_limit(model)],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The rule is not affine")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", ANSWERS)
def test_rescaled_components_give_the_same_answer(name, seed):
    rng = np.random.default_rng([seed, 1])
    d = 2 + seed % 2
    units = 10 ** rng.uniform(-6, 6, d) if seed > 3 else rng.permutation(np.geomspace(1e-6, 1e6, d))
    plain, scaled = (ANSWERS[name](rescaled(seed, x), x) for x in (np.ones(d), units))
    for expected, found in zip(plain, scaled, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.KramersMoyal(), mf.MasterEquation()])
def test_grids_follow_the_units(method):
    plain, scaled = (
        of_law("stationary", method)(rescaled(2, x), x) for x in (np.ones(2), np.array([1e-6, 1e6]))
    )
    for expected, found in zip(plain, scaled, strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-3 * abs(expected).max().item())


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.1, 0.25])
@pytest.mark.parametrize("mean", [0, 0.5])
def test_exact_moments_follow_the_units(gain, mean):
    """With a mean of 0, only the noise couples the components."""

    def answer(units):
        rule = mf.rule(lambda w, x, y: units * x * (y - x @ (w / units)))
        rows = mean + np.array([[a, b, 1.5 * c] for a in (-1, 1) for b in (-1, 1) for c in (-1, 1)])
        data = mf.Independent(x=mf.Discrete(rows), y=mf.Discrete([0, 1]))
        model = model_of(rule, data, gain, units)
        variance = model.stationary(mf.ExactMoments()).w_variance / units**2
        return [*variance.values, mf.analysis.stability_limit(model).item()]

    np.testing.assert_allclose(answer(np.array([1e-6, 1e6, 1])), answer(np.ones(3)), rtol=1e-8)
