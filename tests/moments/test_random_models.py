"""`ExactMoments` agrees with simulation, and its routes with one another."""

import warnings

import numpy as np
import pytest

import masterflow as mf
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.entries import BlockEntries
from masterflow._moments.gaussian import GaussianEquations
from masterflow._moments.gaussian_rule import GaussianRule
from support import model_of, simulation

EXACT = mf.ExactMoments()
SLOW = pytest.mark.slow
STEPS = [0, 1, 7, 40]
SIZE = 40
RNG = np.random.default_rng(0)
TEACHER = RNG.normal(size=SIZE)
SPECTRUM = np.arange(1, SIZE + 1) ** -0.7
TURN = np.linalg.qr(RNG.normal(size=(SIZE, SIZE)))[0]
DENSE = TURN * SPECTRUM @ TURN.T


def assert_agrees(model, members=20_000, steps=STEPS, **options):
    exact = model.evolve(EXACT, steps=steps, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*heavy_tail]")
        sampled = model.evolve(simulation(members), steps=steps, **options)
    names = [x for x in exact.data_vars if x.endswith(("_mean", "_variance"))]
    for name in names:
        gap, stderr = abs(exact[name] - sampled[name]), sampled[f"{name}_uncertainty"] / 2
        assert not (gap > 5 * stderr + exact[f"{name}_uncertainty"] + 1e-10).any(), name
        assert name.endswith("variance") or exact[name].notnull().all()
    return exact


def regression(rule, x=None, noise=None, gain=0.05, **options):
    x = x or mf.Normal(std=np.sqrt(SPECTRUM))
    data = mf.Independent(x=x, e=noise or mf.Normal(std=0.5)).derive(y=lambda x, e: x @ TEACHER + e)
    return model_of(rule, data, gain, **{"initial": np.zeros(SIZE), **options})


def by_hand(covariance, steps, gain=0.05, decay=0.1, noise=0.25):
    """The risk of leaky LMS from 0, by Isserlis's theorem on whole matrices."""
    mean, second, risks = -TEACHER, np.outer(TEACHER, TEACHER), []
    keep, push = (1 - gain * decay) * np.eye(SIZE) - gain * covariance, -gain * decay * TEACHER
    for _ in range(steps + 1):
        risks.append(risk := np.trace(covariance @ second))
        cross = np.outer(keep @ mean, push)
        jumps = covariance @ second @ covariance + (risk + noise) * covariance
        second = keep @ second @ keep + cross + cross.T + np.outer(push, push) + gain**2 * jumps
        mean = keep @ mean + push
    return risks


SPELLINGS = [
    mf.rule(lambda w, x, y: (y - w @ x) * x - 0.1 * w),
    mf.rule(lambda w, x, y: y * x - np.sum(x * w) * x - w / 10),
    mf.rule(lambda w, x, y: x * y - (np.outer(x, x) + 0.1 * np.eye(SIZE)) @ w),
    mf.rule(lambda w, x, e: e * x - np.einsum("i,j,j", x, x, w - TEACHER) - 0.1 * w),
    mf.rule(lambda w, x, y: -(x[:, None] * x / 2) @ (2 * w) + y * x - 0.1 * w),
    mf.gradient_descent(lambda w, x, y: (y - w @ x) ** 2 / 2 + 0.05 * w @ w),
    mf.gradient_descent(lambda w, x, y: abs(x @ w - y) ** 2 / 2 + np.linalg.norm(w) ** 2 / 20),
]


@pytest.mark.parametrize(
    "rule", [*SPELLINGS[:2], *(pytest.param(x, marks=SLOW) for x in SPELLINGS[2:])]
)
@pytest.mark.parametrize(
    "covariance", [pytest.param(np.diag(SPECTRUM), marks=SLOW), DENSE], ids=["diagonal", "dense"]
)
def test_gaussian_inputs_fall_into_modes_however_the_rule_is_written(rule, covariance):
    x = mf.MultivariateNormal(mean=0, covariance=covariance)
    model = regression(rule, x, mf.Uniform(low=-np.sqrt(0.75), high=np.sqrt(0.75)))
    observe = {
        "risk": lambda w: (w - TEACHER) @ covariance @ (w - TEACHER),
        "loss": lambda w, x, y: (y - x @ w) ** 2,
    }
    run, risks = model.evolve(EXACT, steps=30, observe=observe, keep=()), by_hand(covariance, 30)
    np.testing.assert_allclose([run.risk_mean, run.loss_mean - 0.25], [risks, risks], rtol=1e-10)
    entries = GaussianEquations(GaussianRule.of(AffineRule.of(model._problem())), []).entries
    assert isinstance(entries, BlockEntries)
    assert len(entries) == SIZE


def with_bias(w, b, x, y):
    return (y + 1 - w @ x - b) ** 2 / 2


def three_outputs(w, x, y):
    return np.sum((w @ x - y * np.arange(3)) ** 2) / 2


LMS = mf.rules.lms
CORRELATED = mf.MultivariateNormal(mean=0, covariance=DENSE)
BIASED = {"initial": {"w": np.zeros(SIZE), "b": 0.5}}
LARGE = {
    "bias": regression(mf.gradient_descent(with_bias, state=("w", "b")), CORRELATED, **BIASED),
    "input mean": regression(LMS, mf.Normal(mean=np.full(SIZE, 0.2), std=np.sqrt(SPECTRUM))),
    "outputs": regression(
        mf.gradient_descent(three_outputs), CORRELATED, initial=np.ones((3, SIZE))
    ),
    "nesterov": regression(LMS.minibatch(3).with_momentum(0.5, nesterov=True), CORRELATED),
    "preconditioned": regression(LMS.preconditioned(DENSE), noise=mf.Discrete([-1, 0, 2])),
    "noise after a minibatch": regression(LMS.minibatch(3).with_noise(mf.Normal(std=0.3))),
    "random start": regression(LMS, CORRELATED, initial=mf.Uniform(high=np.arange(1.0, SIZE + 1))),
    "averaged": regression(LMS, gain=mf.Cosine(0.1, steps=30, warmup=3)).averaged(start=5),
}


@pytest.mark.parametrize("name", [x if x == "bias" else pytest.param(x, marks=SLOW) for x in LARGE])
def test_large_gaussian_models(name):
    model = LARGE[name]
    observe = {"square": lambda w: np.sum(w**2), "fit": lambda w, x, y: np.sum(w @ x) - y}
    whole = assert_agrees(model, observe=observe, covariance=True)
    alone = model.evolve(EXACT, steps=STEPS, observe=observe, keep=())
    np.testing.assert_allclose(alone.square_mean, whole.square_mean, rtol=1e-10)
    np.testing.assert_allclose(alone.fit_variance, whole.fit_variance, rtol=1e-10)
    assert whole.w_mean_uncertainty.max() < 1e-9


@SLOW
@pytest.mark.parametrize("name", ["bias", "nesterov", "outputs"])
def test_the_stationary_law_is_the_end_of_a_long_run(name):
    request = {"observe": {"square": lambda w: np.sum(w**2)}, "keep": ()}
    late = LARGE[name].evolve(EXACT, steps=[6000], **request).square_mean
    assert LARGE[name].stationary(EXACT, **request).square_mean == pytest.approx(late.item(), 1e-8)
    whole = LARGE[name].stationary(EXACT)
    assert (whole.w_variance + whole.w_mean**2).sum() == pytest.approx(late.item(), 1e-8)


def small_model(seed):
    """Regression on one of eight kinds of data, with one of five wrappers."""
    rng = np.random.default_rng(seed)
    size, chain = 2 + seed % 2, rng.dirichlet([2, 2, 2], 3)
    table = {"x": rng.normal(size=(6, size)), "y": rng.normal(size=6)}
    noise = mf.Independent(y=mf.Normal(mean=1), u=mf.Uniform(low=-1, high=2))

    def on_chain(**options):
        data = mf.Independent(mf.MarkovChain(chain, **options), noise)
        return data.derive(
            x=lambda current, following: table["x"][current] - table["x"][following] / 2
        )

    signs = mf.Independent(mf.MarkovChain(chain), y=mf.Normal()).derive(
        u=lambda current: current - 0.7
    )
    data = [
        mf.Empirical(table, weights=rng.random(6)),
        mf.Trajectory(table),
        mf.Trajectory(table, start=2),
        on_chain(),
        on_chain(initial=1),
        noise.derive(x=lambda u: u ** np.arange(size) / 2),
        noise.delay_line("u", taps=2, name="x"),
        signs.delay_line("u", taps=2, name="x"),
    ][seed % 8]
    size = 2 if seed % 8 > 5 else size
    wrappers = [
        LMS,
        LMS.with_momentum(0.4),
        LMS.minibatch(2),
        LMS.random_coordinate(),
        LMS.with_noise(mf.Normal()),
    ]
    rule = wrappers[seed % 5] if seed % 8 < 6 or seed % 5 != 2 else LMS
    start = mf.Normal(mean=rng.normal(size=size), std=0.3) if seed % 3 else rng.normal(size=size)
    return model_of(rule, data, rng.uniform(0.03, 0.1), start)


OBSERVED = {
    "loss": lambda w, x, y: (y - w @ x) ** 2,
    "pairs": lambda w: w * w[0],
    "error": lambda w, x, y: y - w @ x,
    "sum": lambda w: w.sum(),
}


@SLOW
@pytest.mark.parametrize("seed", range(24))
def test_small_models(seed):
    model = small_model(seed)
    assert_agrees(model.replace(schedule=mf.PowerLaw(0.4, offset=4)).averaged(), observe=OBSERVED)
    # A long run takes explicit matrices, and six steps are a whole period of a trajectory.
    late = model.evolve(EXACT, steps=10**6 + np.arange(6), observe=OBSERVED)
    law = model.stationary(EXACT, observe=OBSERVED)
    for name in ("w", "error", "sum"):
        mean = late[f"{name}_mean"]
        variance = late[f"{name}_variance"].mean("step") + mean.var("step")
        np.testing.assert_allclose(law[f"{name}_mean"], mean.mean("step"), rtol=1e-7, atol=1e-9)
        np.testing.assert_allclose(law[f"{name}_variance"], variance, rtol=1e-7)
    np.testing.assert_allclose(law.loss_mean, late.loss_mean.mean(), rtol=1e-7)


@SLOW
def test_tabular_learning_and_several_chains():
    rng = np.random.default_rng(1)
    chain = mf.MarkovChain(rng.dirichlet(np.ones(12), 12))

    def tabular(w, current, following, regime, z):
        step = np.zeros_like(w)
        step[current] = z + regime + 0.8 * w[following] - w[current]
        return step

    regimes = mf.MarkovChain([[0.9, 0.1], [0.3, 0.7]], fields=("regime", "next_regime"))
    model = model_of(tabular, mf.Independent(chain, regimes, z=mf.Normal()), 0.5, np.zeros(12))
    assert_agrees(model)
    late = model.evolve(EXACT, steps=[3000]).w_variance[0]
    np.testing.assert_allclose(model.stationary(EXACT).w_variance, late, rtol=1e-8)


def test_coloured_noise_that_is_only_added():
    data = mf.Independent(u=mf.Normal()).filtered("u", a=[1, -0.8], name="x")
    model = model_of(lambda w, x: x - w, data)
    assert_agrees(model)
    exact = 0.01 * (1 + 0.72) / (1 - 0.72) / (1 - 0.81) / (1 - 0.64)
    assert model.stationary(EXACT).w_variance == pytest.approx(exact, rel=1e-10)
