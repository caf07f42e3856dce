"""On random small models the propagators agree, as closely as each claims."""

import numpy as np
import pytest

import masterflow as mf
from support import approximate, assert_mean, assert_within_errors, model_of, simulation

STEPS = [1, 6, 40]


def random_model(seed, gain, size, is_markov, squash=np.tanh):
    """Q = b + z - A w - c tanh(w), where a state of the data chooses b and the size of A."""
    rng = np.random.default_rng(seed)
    matrix = np.diag(rng.uniform(0.8, 1.5, size)) + rng.uniform(-0.3, 0.3, (size, size))
    transition = rng.dirichlet([3, 3, 3], 3)
    states = mf.Independent(current=mf.Discrete(range(3), probabilities=transition[0]))
    data = mf.Independent(
        mf.MarkovChain(transition) if is_markov else states,
        z=mf.Normal(std=rng.uniform(0.5, 1, size)),
    )

    def rule(w, current, z, *, shifts, scales, bend):
        return shifts[current] + z - scales[current] * (matrix @ w) - bend * squash(w)

    shifts, scales = rng.uniform(-0.5, 1, (3, size)), rng.uniform(0.7, 1.3, 3)
    bound = mf.rule(rule).bind(shifts=shifts, scales=scales, bend=rng.uniform(0, 0.5))
    return model_of(bound, data, gain, rng.uniform(0.5, 1, size))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@approximate
def test_a_smooth_rule(seed):
    gain, size, is_markov = 0.02 + 0.005 * seed, 1 + (seed == 2), seed % 2 == 1
    model = random_model(seed, gain, size, is_markov)
    request = {"steps": STEPS, "observe": {"square": lambda w: w**2}}
    true = model.evolve(mf.MasterEquation(), **request)
    simulated = model.evolve(simulation(50_000), **request)
    assert_mean(simulated, "w", true.w_mean)
    assert_mean(simulated, "square", true.square_mean)

    # Each method with the errors of its mean and, relatively, of its variance.
    claims = [(mf.PerturbativeOU(), gain / 4, gain), (mf.FluidLimit(), gain / 2, 1)]
    if not is_markov:
        claims += [(mf.PerturbativeOU(order=2), gain**2, 2 * gain**2)]
        claims += [(mf.KramersMoyal(diffusion="central"), gain / 2, 3 * gain)]
    for propagator, bias, spread in claims:
        run = model.evolve(propagator, steps=STEPS[-1:]).isel(step=0)
        np.testing.assert_allclose(run.w_mean, true.w_mean[-1], atol=bias, rtol=0)
        np.testing.assert_allclose(run.w_variance, true.w_variance[-1], rtol=spread)


@pytest.mark.parametrize("seed", range(6))
@approximate
def test_quantiles_and_lags_agree_within_their_uncertainties(seed):
    is_markov, squash = seed % 2 == 1, np.tanh if seed < 4 else np.positive
    model = random_model(seed, 0.03 + 0.01 * seed, 1, is_markov, squash)
    methods = [mf.MasterEquation(), simulation(500), mf.KramersMoyal(), mf.ExactMoments()]
    methods += [] if is_markov else [mf.PerturbativeOU(), mf.PerturbativeOU(order=2)]
    for name, request in [
        ("w_quantile", {"quantiles": [0.02, 0.5, 0.9]}),
        ("w_autocovariance", {"lags": [0, 1, 10, 60]}),
    ]:
        laws = mf.compare(model.stationary, methods, unsupported="skip", **request)
        laws = laws.sel(propagator=laws.supported)
        errors = laws[f"{name}_uncertainty"]
        assert errors[0].max() < 1e-4
        slack = np.where(laws.propagator == "MonteCarlo", 2, 1)[:, None, None]  # 4 standard errors
        assert (abs(laws[name] - laws[name][0]) <= slack * errors + errors[0]).all()


@pytest.mark.parametrize("seed", range(4))
def test_an_affine_rule_at_a_large_gain(seed):
    affine = random_model(seed, 0.5, 1, seed % 2 == 1, squash=np.positive)
    exact, grid = (affine.evolve(x, steps=STEPS) for x in (mf.ExactMoments(), mf.MasterEquation()))
    np.testing.assert_allclose(exact.w_mean, grid.w_mean, atol=1e-5)
    np.testing.assert_allclose(exact.w_variance, grid.w_variance, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_sign_rule_between_walls(seed):
    size = 1 + seed // 4
    model = random_model(seed, 1 / 8, size, seed % 2 == 1)
    walls = mf.Box(low=-0.25, high=2) if seed % 3 else None
    model = model.replace(rule=model.rule.signed(), initial=np.full(size, 0.5), projection=walls)
    exact, sampled = mf.ExactPiecewise(), simulation(20_000)

    assert_mean(model.evolve(sampled, steps=STEPS), "w", model.evolve(exact, steps=STEPS).w_mean)
    assert_mean(model.stationary(simulation()), "w", model.stationary(exact).w_mean)
    leaves = {"w_0": (0.1, 0.9)}
    times = model.first_passage(sampled, leaves=leaves, steps=[10**4])
    expected = model.first_passage(exact, leaves=leaves).passage_mean
    assert_within_errors(times.passage_mean, expected, times.passage_mean_stderr)


@pytest.mark.parametrize("seed", range(3))
def test_a_complex_rule(seed):
    rng = np.random.default_rng(seed)
    coupling, start = 0.3 * rng.normal(size=(2, 2, 2)) @ [1, 1j]
    data = mf.Independent(x=mf.ComplexNormal(mean=coupling, std=[1, 0.7]), y=mf.ComplexNormal())
    data = data.filtered("y", b=[1, 0.5j], name="d") if seed else data.derive(d=lambda y: y + 1j)
    rule = mf.rule(lambda w, x, d: (d - w @ x) * x.conj() + coupling * w.conj() / 4)
    model = model_of(rule, data, 0.1, start)
    exact, run = (model.evolve(x, steps=STEPS) for x in (mf.ExactMoments(), simulation(20_000)))
    assert_mean(run, "w", exact.w_mean)
    assert_within_errors(run.w_variance, exact.w_variance, run.w_variance_uncertainty / 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_rule_on_a_circle(seed):
    model = random_model(seed, 0.2, 1, seed % 2 == 1).replace(
        projection=mf.Periodic(low=-0.3, high=0.9)
    )
    exact, sampled = mf.MasterEquation(), simulation(20_000)
    assert_mean(model.evolve(sampled, steps=STEPS), "w", model.evolve(exact, steps=STEPS).w_mean)
    assert_mean(model.stationary(simulation()), "w", model.stationary(exact).w_mean)
