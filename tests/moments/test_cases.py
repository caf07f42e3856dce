"""`ExactMoments` on models whose answers are known."""

import tracemalloc

import numpy as np
import pytest
import scipy

import masterflow as mf
from masterflow.analysis import diagnostics, stability_limit
from support import (
    NO_DATA,
    baird,
    heavy_ball,
    model_of,
    plasticity,
    relaxation,
    scalar_lms,
    temporal_difference,
    warns,
)

EXACT = mf.ExactMoments()
SLOW = pytest.mark.slow
SQUARE = {"square": lambda w: w @ w}
SPECTRUM = np.arange(1, 1001) ** -1.5


def error_rule(w, x, e):
    return (e - w @ x) * x


def white(size, gain, rule=error_rule):
    data = mf.Independent(x=mf.Normal(std=np.ones(size)), e=mf.Normal())
    return model_of(rule, data, gain, np.zeros(size))


def delay_line(taps, gain):
    data = mf.Independent(u=mf.Normal(), e=mf.Normal()).delay_line("u", taps=taps, name="x")
    return model_of(error_rule, data, gain, np.zeros(taps))


def risks_by_mode(steps, gain, batch, decay):
    """Isserlis's theorem for each weight w and its velocity v, from w = 1 and v = 0."""
    ww = np.ones(1000)
    wv = vv = np.zeros(1000)
    risks = []
    for _ in range(steps[-1] + 1):
        risks.append(SPECTRUM @ ww)
        noise = SPECTRUM * (SPECTRUM * ww + risks[-1] + 0.01) / batch
        vv = decay**2 * vv - 2 * decay * SPECTRUM * wv + SPECTRUM**2 * ww + noise
        wv = decay * wv - SPECTRUM * ww
        ww = ww + 2 * gain * wv + gain**2 * vv
        wv = wv + gain * vv
    return np.take(risks, steps)


@pytest.mark.parametrize("last", [300, pytest.param(10_000, marks=SLOW)])
@pytest.mark.parametrize(("gain", "batch", "decay"), [(0.2, 1, 0), (0.05, 8, 0.9)])
def test_a_power_law_spectrum(gain, batch, decay, last):
    data = mf.Independent(x=mf.Normal(std=np.sqrt(SPECTRUM)), e=mf.Normal(std=0.1))
    rule = mf.rule(error_rule).minibatch(batch).with_momentum(decay) if decay else error_rule
    model = model_of(rule, data, gain, np.ones(1000))
    observe = {"risk": lambda w: SPECTRUM @ w**2, "loss": lambda w, x, e: (e - w @ x) ** 2}
    run = model.evolve(EXACT, steps=[100, last], observe=observe, keep=())
    risks = risks_by_mode([100, last], gain, batch, decay)
    np.testing.assert_allclose(run.risk_mean, risks, rtol=1e-9)
    np.testing.assert_allclose(run.loss_mean, risks + 0.01, rtol=1e-9)
    assert run.risk_variance.isnull().all()
    assert diagnostics(run).code.tolist() == ["variance_left_out"]


# With 2 taps + 1 Gauss-Hermite nodes for the input, the taps are a finite Markov chain. These
# numbers, and the limit in the next test, come from the recursion of E w w' in each of its states.
@pytest.mark.parametrize(
    ("taps", "gain", "square"),
    [
        (2, 0.1, 0.124157450906),
        pytest.param(2, 0.2, 0.331715210356, marks=SLOW),
        (2, 0.3, 0.849947218220),
        pytest.param(3, 0.1, 0.197811791307, marks=SLOW),
        pytest.param(4, 0.05, 0.117019274444, marks=SLOW),
    ],
)
def test_delay_lines(taps, gain, square):
    law = delay_line(taps, gain).stationary(EXACT, observe=SQUARE)
    late = delay_line(taps, gain).evolve(EXACT, steps=[2000])
    np.testing.assert_allclose([law.square_mean, late.w_variance.sum()], square, rtol=1e-9)
    if taps == 2:  # the fourth moment is infinite at 0.3
        assert np.isinf(law.square_variance) == (gain > stability_limit(delay_line(2, 1), moment=4))


def test_the_limit_of_a_delay_line():
    assert stability_limit(delay_line(2, 0.1)) == pytest.approx(0.4023199381, rel=1e-9)
    with warns("grows without bound"):
        law = delay_line(2, 0.41).stationary(EXACT, observe=SQUARE)
    assert np.isinf([*law.w_variance, law.square_mean]).all()
    np.testing.assert_allclose(law.w_mean, 0, atol=1e-12)


def test_the_limit_of_one_part():
    model = heavy_ball().replace(schedule={"w": 0.1, "v": 0.999})
    assert stability_limit(model, part="w") == pytest.approx(3.8, rel=0.01)
    with warns("scaled together"):
        assert stability_limit(model) == pytest.approx(0.2, rel=0.05)
    with pytest.raises(mf.ModelError, match="part"):
        stability_limit(model, part="u")


@SLOW
def test_limits_with_hundreds_of_weights():
    assert stability_limit(white(400, 0.1)) == pytest.approx(2 / 402, rel=1e-9)
    assert stability_limit(white(400, 0.1), moment="mean") == pytest.approx(2)
    rows = scipy.linalg.hadamard(128)[:, :100]  # |x|^2 is 100 in every row
    table = mf.Empirical({"x": rows, "e": np.ones(128)})
    assert stability_limit(model_of(error_rule, table, 0.1, np.zeros(100))) == pytest.approx(0.02)


def test_baird():
    mean = baird().evolve(EXACT, steps=[1000]).w_mean[0]
    # From the 1,000th power of I + 0.01 E A, for the seven equally likely slopes A.
    np.testing.assert_allclose(mean, [*[114.4337] * 6, 6.85, 335.0012], atol=5e-5)
    with warns("mean of the state"):
        law = baird().stationary(EXACT)
    assert np.isinf(law.w_variance).all()
    assert law.w_mean.isnull().all()


@SLOW
def test_q_learning_over_a_million_steps():
    def square(g):
        model = model_of(lambda w, x: x + 0.9 * w - w, gain=mf.PowerLaw(g, offset=g))
        return model.evolve(EXACT, steps=[10**6]).w_variance.item()

    gains = 1 / np.arange(10**6, 0, -1)  # from the last step back
    kept = np.cumprod(np.append(1, 1 - 0.1 * gains[:-1]))  # of the noise of each step
    assert square(1) == pytest.approx(np.sum((gains * kept) ** 2), rel=1e-9)
    assert 1e6 * square(10) == pytest.approx(100, rel=1e-3)


@SLOW
def test_temporal_differences():
    model = temporal_difference(mf.PowerLaw(1 / 1.275, offset=20))
    run = model.evolve(EXACT, steps=[10**6])
    # At this rate the limit is the sum of Q's autocovariances at w = 20/51, over 1.275**2.
    q = np.array([[1, 1], [0, 0]]) - np.array([[0.5, 0], [3, 2]]) * 20 / 51
    chain = np.array([[0.9, 0.1], [0.1, 0.9]])
    later = (chain * q).sum(axis=1) / (1 - 0.8)  # 0.8 is the chain's second eigenvalue
    limit = np.sum(chain * q * (q + 2 * later)) / 2 / 1.275**2
    assert 1e6 * run.w_variance.item() == pytest.approx(limit, rel=1e-3)
    for gain, bias in [(0.01, 0.0190), (0.1, 0.1488)]:
        law = temporal_difference(gain).stationary(EXACT)
        assert law.w_mean - 20 / 51 == pytest.approx(bias, abs=5e-5)


def test_closed_forms():
    assert heavy_ball().stationary(EXACT).w_variance == pytest.approx(19 / 37, rel=1e-12)
    assert plasticity().stationary(EXACT).w_variance == pytest.approx(2 / 19, rel=1e-12)
    assert white(30, 0.02).stationary(EXACT).w_variance.sum() == pytest.approx(15 / 34, rel=1e-12)
    data = mf.Independent(x=mf.Normal(std=np.sqrt([1, 2])), y=mf.Normal())
    law = model_of(mf.rules.lms, data, 0.1, [0, 0]).stationary(EXACT)
    assert law.w_variance.values @ [1, 2] == pytest.approx(13 / 59, rel=1e-12)
    law = relaxation().stationary(EXACT, observe={"square": lambda w: w**2})
    assert law.square_variance == pytest.approx(2 / 19**2, rel=1e-10)


@SLOW
def test_normalised_lms():
    def normalised(w, x, e):
        return error_rule(w, x, e) / (x @ x)

    law = white(5, 0.5, normalised).stationary(EXACT, observe=SQUARE)
    assert abs(law.square_mean - 5 / 9) < law.square_mean_uncertainty < 0.01
    with warns("may be infinite"):
        white(2, 0.5, normalised).stationary(EXACT)


def test_digits_survive_a_far_target_and_a_tiny_gain():
    far = relaxation(mf.Independent(x=mf.Normal(mean=1e8)), 0.5)
    assert far.stationary(EXACT).w_variance == pytest.approx(1 / 3, rel=1e-9)
    assert far.evolve(EXACT, steps=[1]).w_variance == pytest.approx(1 / 4, rel=1e-9)
    data = white(40, 1).data.derive(y=lambda x, e: x @ np.full(40, 1e8) + e)
    apart = model_of(lambda w, x, y: y * x - (w @ x) * x, data, 0.01, np.zeros(40))
    assert apart.stationary(EXACT).w_variance.sum() == pytest.approx(0.4 / 1.58, rel=1e-6)
    rule = mf.rule(lambda w, x: x - w).with_momentum(0.9)
    slow = model_of(rule, white(5, 1).data, 3e-10, np.zeros(5)).stationary(EXACT)
    np.testing.assert_allclose(slow.w_variance / 3e-10, 5, rtol=1e-7)


def test_a_direction_that_nothing_moves_keeps_its_start():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(4, 9))
    targets = rng.normal(size=4)
    start = mf.Normal(mean=rng.normal(size=9), std=0.5)
    model = model_of(mf.rules.lms, mf.Empirical({"x": rows, "y": targets}), 0.05, start)
    law = model.stationary(EXACT)
    across = np.eye(9) - np.linalg.pinv(rows) @ rows
    np.testing.assert_allclose(
        law.w_mean, np.linalg.pinv(rows) @ targets + across @ start.mean, 1e-8
    )
    np.testing.assert_allclose(law.covariance, across / 4, atol=1e-9)


def test_what_grows_without_bound_is_inf():
    with warns("second moment"):
        law = scalar_lms(0.25).stationary(EXACT, observe={"square": lambda v: v**2})
    assert abs(law.v_mean) < np.finfo(float).eps  # the rounding of E x e depends on the processor
    assert law.v_variance == law.square_mean == np.inf
    data = mf.Independent(x=mf.Normal(std=[3, 1]), e=mf.Normal())
    with warns("second moment"):
        law = model_of(lambda w, x, e: x * (e - x * w), data, 0.1, [1, 1]).stationary(EXACT)
    np.testing.assert_allclose(law.w_variance, [np.inf, 0.1 / 1.7])
    with warns("second moment"):
        law = model_of(lambda w, x: np.array([x, x - w[1]]), initial=[2, 0]).stationary(EXACT)
    np.testing.assert_allclose([law.w_mean, law.w_variance], [[2, 0], [np.inf, 1 / 19]], atol=1e-9)
    with warns("too large for a floating"):
        scalar_lms(1).evolve(EXACT, steps=[10, 1000])
    with pytest.raises(mf.ConvergenceError, match="no fixed point"):
        model_of(lambda w: 1.0, NO_DATA).stationary(EXACT)


AR = mf.Independent(u=mf.Normal(), e=mf.Normal()).filtered("u", a=[1, -0.5], name="x")


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (model_of(lambda w, x: x - np.tanh(2 * w)), {}, r"term tanh\(2 \* w\) of the rule"),
        (model_of(lambda w, x: x - w**3), {}, r"term w\*\*2 of the rule"),
        (white(3, 0.1, lambda w, x, e: np.sign(e - w @ x) * x), {}, r"sign\(e - sum\(w \* x\)\)"),
        (
            relaxation(),
            {"observe": {"size": lambda w: abs(w)}},
            r"abs\(w\) of the observable 'size'",
        ),
        (relaxation(), {"bins": {"w": 5}}, "no bins"),
        (relaxation(), {"bins": {"w": [0, 1]}}, "no bins"),
        (relaxation(projection=mf.Box(low=0)), {}, "projection"),
        (model_of(lambda w, x, e: (e - w * x) * x, AR), {}, r"term w \* x, a recursive filter"),
        (model_of(lambda w, x, e: e - w * np.cos(x), AR), {}, r"cos\(x\) is no polynomial"),
        (delay_line(16, 0.01), {}, "more than 10,000 moments"),
        (delay_line(500, 0.001), {}, "more than 10,000 moments"),
    ],
)
def test_refusals_name_the_cause(model, options, reason):
    with pytest.raises(mf.UnsupportedError, match=reason):
        model.evolve(EXACT, steps=5, **options)


@pytest.mark.parametrize("is_filtered", [False, True])
def test_an_observable_that_is_blind_to_a_diffusing_direction_stays_finite(is_filtered):
    data = mf.Independent(u=mf.Normal(std=np.ones(2)))
    data = data.filtered("u", b=[0, 1], name="x") if is_filtered else data.derive(x=lambda u: u)
    consensus = model_of(lambda w, x: x + w[::-1] - w, data, 0.1, np.zeros(2))
    observe = {"gap": lambda w: w[0] - w[1], "square": lambda w: (w[0] - w[1]) ** 2}
    with warns("without bound"):
        law = consensus.stationary(mf.ExactMoments(), observe=observe | {"all": lambda w: w @ w})
    np.testing.assert_allclose([law.gap_variance, law.square_mean], 1 / 18, rtol=1e-6)
    assert not np.isinf(law.square_variance)
    assert np.isinf([law.all_mean, *law.w_variance]).all()


def test_beside_filtered_noise_only_the_component_that_diffuses_is_inf():
    data = mf.Independent(u=mf.Normal(), e=mf.Normal()).filtered("u", b=[0, 1], name="x")
    with warns("without bound"):
        law = model_of(lambda w, x, e: np.array([x, e - w[1]]), data, 0.1, [0, 0]).stationary(EXACT)
    np.testing.assert_allclose(law.w_variance, [np.inf, 1 / 19])


def test_a_long_observable_that_reads_the_data_and_a_growing_mean_has_none():
    data = mf.Independent(x=mf.Discrete([1, 2]))
    model = model_of(lambda w, x: w + x, data, 0.1, np.ones(20))
    with warns("mean of the state"):
        law = model.stationary(EXACT, observe={"scaled": lambda w, x: x * w})
    assert law.scaled_mean.isnull().all()


@SLOW
def test_a_branch_that_no_ordinary_node_takes_is_found():
    data = mf.Independent(x=mf.Normal(std=np.ones(4)))
    chance = scipy.stats.chi2(4).sf(32)
    with warns("did not converge"):
        law = model_of(lambda w, x: (x @ x > 32) - w, data).stationary(mf.ExactMoments())
    assert abs(law.w_mean - chance) < law.w_mean_uncertainty < chance / 2


@pytest.mark.parametrize("batch", [1, 3])
def test_a_long_table_follows_the_recursion_of_its_raw_moments(batch):
    rng = np.random.default_rng(0)
    gain = 0.03
    x = rng.normal(size=(400, 12)) + 0.3
    y = rng.normal(size=400) + 1
    x[0] = 0
    rule = mf.rule(lambda w, x, y: (y - w @ x) * x - w / 5).minibatch(batch)
    run = model_of(rule, mf.Empirical({"x": x, "y": y}), gain, np.ones(12)).evolve(
        EXACT, steps=[20], covariance=True
    )
    slopes = np.zeros((400, 13, 13))
    raw = np.ones((13, 13))  # of (w, 1)
    slopes[:, :12] = x[:, :, None] * np.column_stack([-x, y])[:, None] - np.eye(12, 13) / 5
    step = np.eye(13) + gain * slopes.mean(axis=0)
    noise = gain * (slopes - slopes.mean(axis=0))
    for _ in range(20):
        raw = step @ raw @ step.T + (noise @ raw @ noise.mT).mean(axis=0) / batch
    mean = raw[:12, 12]
    np.testing.assert_allclose(run.w_mean[0], mean, rtol=1e-12)
    np.testing.assert_allclose(run.covariance[0], raw[:12, :12] - np.outer(mean, mean), atol=1e-13)


@SLOW
def test_a_long_table_is_read_in_pieces():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400_000, 5))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    model = mf.Ensemble(mf.rules.lms, mf.Empirical({"x": x, "y": y}), 0.05, initial=np.zeros(5))
    method = mf.ExactMoments(cross_check=False)
    loss = {"loss": lambda w, x, y: (y - w @ x) ** 2}
    relaxation().stationary(method)  # the imports
    tracemalloc.start()
    try:
        law = model.stationary(method)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * (x.nbytes + y.nbytes)
    best = np.linalg.lstsq(x, y)[0]
    np.testing.assert_allclose(law.w_mean, best, rtol=1e-12)
    first = model.evolve(method, steps=[1], observe=loss)
    np.testing.assert_allclose(first.w_variance[0], (0.05 * y[:, None] * x).var(axis=0), rtol=1e-12)
    square = 0.05**2 * (x.T * y**2) @ x / len(x)
    mean = 0.05 * y @ x / len(x)
    expected = (y @ y - 2 * mean @ (y @ x) + np.sum(square * (x.T @ x))) / len(x)
    np.testing.assert_allclose(first.loss_mean, expected, rtol=1e-12)


def test_a_running_mean_over_many_steps():
    run = relaxation(gain=mf.PowerLaw(1, offset=1)).evolve(EXACT, steps=[10, 40_000])
    np.testing.assert_allclose(run.w_variance, [1 / 10, 1 / 40_000], rtol=1e-10)
