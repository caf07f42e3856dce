"""The closure against reference values, exact moments, the overlaps' ODE and plain NumPy loops."""

import numpy as np
import pytest
import scipy
import xarray as xr
from numpy.testing import assert_allclose
from scipy.special import erf, expit

import masterflow as mf
from support import approximate, simulation

THEORY = mf.DeterministicEquivalent(cross_check=False)
N = 100
STEPS = [0, 10, 100, 600]


def spectrum_of(size, power):
    spectrum = np.arange(1.0, size + 1) ** -power
    return spectrum / spectrum.sum()


SPECTRUM = spectrum_of(N, 0.6)
STD = SPECTRUM**0.5
TEACHER = np.random.default_rng(0).normal(size=N)
RISK = {"risk": lambda w: SPECTRUM @ (w - TEACHER) ** 2}


def squares(w, x, y):
    return (y - w @ x) ** 2 / 2


def saturating(w, x, y):
    return (y - np.tanh(w @ x)) ** 2 / 2


def cross_entropy(w, x, y):
    return np.logaddexp(0, w @ x) - y * (w @ x)


SQUARES, TANH, LOGISTIC = map(mf.gradient_descent, (squares, saturating, cross_entropy))


def labelled(x=None, squash=np.positive, noise=0.3):
    data = mf.Independent(x=x or mf.Normal(std=STD), e=mf.Normal(std=noise))
    return data.derive(y=lambda x, e: squash(TEACHER @ x) + e)


def model_of(rule=TANH, data=None, gain=0.3, initial=None):
    start = np.zeros(N) if initial is None else initial
    return mf.Ensemble(rule, data or labelled(squash=np.tanh), gain, initial=start)


def logistic(rule, gain, size=500):
    spectrum, teacher = spectrum_of(size, 0.5), np.full(size, 2.0)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), u=mf.Uniform())
    data = data.derive(y=lambda x, u: 1.0 * (u < expit(teacher @ x)))
    asked = {"observe": {"risk": lambda w: spectrum @ (w - teacher) ** 2}, "keep": ()}
    return model_of(rule, data, gain, np.zeros(size)), asked


def assert_covers(run, name, truth, stderr, widest):
    """Within its uncertainty and four standard errors; and that uncertainty says something."""
    uncertainty = run[f"{name}_uncertainty"].values
    assert np.all(abs(run[name].values - truth) <= uncertainty + 4 * stderr)
    assert np.all(uncertainty <= widest * abs(truth).max())


@pytest.mark.parametrize(
    ("rule", "gain", "expected"),
    [
        (LOGISTIC, 0.5, [3.817486, 2.818763]),
        (LOGISTIC, 2, [3.584861, 2.144430]),
        (LOGISTIC.minibatch(4).with_momentum(0.9), 0.5, [3.016317, 1.029388]),
        (LOGISTIC.adam(), 0.02, [3.790300, 2.484811]),
        (LOGISTIC.minibatch(4).adam(0.9, 0.95), 0.02, [3.555850, 1.514245]),
        (LOGISTIC.signed(), 0.02, [3.833202, 2.636890]),
    ],
)
def test_logistic_regression_has_the_values_of_the_closure(rule, gain, expected):
    model, asked = logistic(rule, gain)
    assert_allclose(model.evolve(THEORY, steps=[100, 1000], **asked).risk_mean, expected, 1e-3)


@approximate
def test_the_uncertainty_grows_along_a_direction_that_nothing_restores():
    spectrum, j = spectrum_of(500, 0.8), np.arange(500)

    def loss(w, x):
        return (erf(x.sum() / 2**0.5) - erf(w @ x / 2**0.5).sum()) ** 2 / 2

    data = mf.Independent(x=mf.Normal(std=spectrum**0.5))
    model = model_of(mf.gradient_descent(loss), data, 1, 0.3 * np.array([np.cos(j), np.sin(2 * j)]))
    observe = {"loss": loss, "q": lambda w: spectrum @ w[0] ** 2}
    run = model.evolve(THEORY, steps=[1000], observe=observe, keep=())
    assert_allclose([run.loss_mean.item(), run.q_mean.item()], [0.04153, 0.2707], 2e-3)
    assert run.q_mean_uncertainty > 0.2968 + 0.002 - run.q_mean  # the simulated value
    assert run.loss_mean_uncertainty < 0.01


LINEAR = {
    "plain": model_of(SQUARES, labelled()),
    "momentum": model_of(SQUARES.minibatch(3).with_momentum(0.8, nesterov=True), labelled(), 0.1),
    "decay": model_of(SQUARES.with_weight_decay(0.01), labelled(), mf.PowerLaw(2, offset=5)),
    "averaged": model_of(SQUARES, labelled()).averaged(start=20),
    "random": model_of(SQUARES, labelled(), initial=mf.Uniform(low=-STD, high=1)),
    "unstable": model_of(SQUARES, labelled(), 2.1),
}


@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
@pytest.mark.parametrize("name", LINEAR)
def test_least_squares_is_exact(name):
    """With a covariance, `ExactMoments` takes whole matrices, and shares no step with the modes."""
    asked = {"steps": STEPS, "observe": RISK | {"loss": squares}}
    run = LINEAR[name].evolve(THEORY, **asked)
    exact = LINEAR[name].evolve(mf.ExactMoments(cross_check=False), covariance=True, **asked)
    for figure in exact.data_vars:
        is_part = figure.startswith("w_")
        if figure.endswith("_mean") or (is_part and figure.endswith("_variance")):
            assert_allclose(run[figure], exact[figure], rtol=1e-8, atol=1e-13)


@pytest.mark.parametrize("method", [THEORY, mf.ExactMoments()])
def test_many_modes_follow_the_recursion_in_numpy(method):
    spectrum, gains = spectrum_of(1003, 1.2), 0.6 / (1 + np.arange(500) / 50)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), y=mf.Normal(std=0.2))
    model = model_of(SQUARES.minibatch(2), data, gains, np.ones(1003))
    run = model.evolve(method, steps=[500], observe={"risk": lambda w: spectrum @ w**2})
    mean = square = np.ones(1003)
    for a in gains:
        noise = spectrum * (spectrum * square + spectrum @ square + 0.04) / 2
        mean, square = (1 - a * spectrum) * mean, (1 - a * spectrum) ** 2 * square + a * a * noise
    assert_allclose(run.risk_mean, spectrum @ square, 1e-11)
    assert_allclose(run.w_mean[0], mean, 1e-11)
    assert_allclose(run.w_variance[0], square - mean**2, 1e-9)


@approximate
def test_a_dense_covariance_is_rotated():
    covariance = scipy.linalg.toeplitz(0.7 ** np.arange(N)) / N
    model = model_of(SQUARES, labelled(mf.MultivariateNormal(mean=0, covariance=covariance)))
    asked = {"steps": STEPS, "observe": {"loss": squares}}
    run, exact = (model.evolve(x, **asked) for x in (THEORY, mf.ExactMoments()))
    assert_allclose(run.loss_mean, exact.loss_mean, 1e-8)
    assert_allclose(run.w_mean, exact.w_mean, atol=1e-10)
    assert_allclose(run.w_variance.sum("w_dim_0"), exact.w_variance.sum("w_dim_0"), 1e-8)
    assert_covers(run, "w_variance", exact.w_variance.values, 0, 0.5)


@pytest.mark.slow
def test_white_input_approaches_the_ode_of_the_overlaps():
    def gap(size):
        teacher = np.ones(size) / size**0.5
        data = mf.Independent(x=mf.Normal(std=np.ones(size)))
        data = data.derive(y=lambda x: np.tanh(teacher @ x))
        model = model_of(TANH, data, 1 / size, np.zeros(size))
        asked = {"steps": [2 * size], "observe": {"q": lambda w: w @ w}, "keep": ()}
        ode = mf.OrderParameters(cross_check=False)
        ours, theirs = (model.evolve(x, **asked).q_mean.item() for x in (THEORY, ode))
        return abs(ours / theirs - 1)

    assert gap(200) < gap(25) / 4
    assert gap(5000) < 5e-4


@approximate
@pytest.mark.parametrize("rule", [SQUARES, SQUARES.with_momentum(0.5)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_the_mean_of_an_input_moves_the_modes_together(rule, is_constant):
    """Taken mode by mode, that noise would add 25% and more to these figures."""
    first = np.arange(N) == 0
    x = (
        mf.Normal(mean=0.7 * first, std=STD * ~first)
        if is_constant
        else mf.Normal(mean=0.07, std=STD)
    )
    model = model_of(rule, labelled(x), 0.1)
    observe = RISK | {"loss": squares, "norm": lambda w: w @ w}
    asked = {"steps": [30, 3000], "observe": observe, "keep": "w"}
    run, exact = (model.evolve(x, **asked) for x in (THEORY, mf.ExactMoments(cross_check=False)))
    for name in observe:
        assert_allclose(run[f"{name}_mean"], exact[f"{name}_mean"], 0.07)
        assert_covers(run, f"{name}_mean", exact[f"{name}_mean"].values, 0, 0.3)
    assert_covers(run, "w_variance", exact.w_variance.values, 0, 1)


def looped(step, members=2000, std=STD, mean=0.0, batch=1):
    """The risk of a tanh student at each of `STEPS`, and its standard error."""
    rng, w, memory, risks = np.random.default_rng(1), np.zeros((members, N)), {}, []
    for n in range(STEPS[-1] + 1):
        if n in STEPS:
            risks.append((w - TEACHER) ** 2 @ SPECTRUM)
        x = mean + std * rng.standard_normal((batch, members, N), np.float32)
        guess = np.tanh(np.vecdot(x, w))
        error = np.tanh(x @ TEACHER) + 0.3 * rng.normal(size=guess.shape) - guess
        w = w + step(((error * (1 - guess**2))[..., None] * x).mean(axis=0), n, memory)
    return np.mean(risks, axis=1), np.std(risks, axis=1) / members**0.5


def rmsprop(q, n, memory):
    memory["s"] = 0.99 * memory.get("s", 0) + 0.01 * q * q
    return 0.005 * q / (np.sqrt(memory["s"]) + 1e-8)


def sign(q, n, memory):
    return 0.01 * np.sign(q)


@pytest.mark.slow
@approximate
@pytest.mark.parametrize(
    ("rule", "gain", "step", "inputs"),
    [
        (TANH, 0.5, lambda q, n, memory: 0.5 * q, {}),
        (TANH.rmsprop(0.99), 0.005, rmsprop, {}),
        (TANH.minibatch(3).signed(), 0.01, sign, {"batch": 3}),
        (TANH.signed(), 0.01, sign, {"std": STD * (np.arange(N) < 80)}),
        (TANH.signed(), 0.01, sign, {"mean": 0.03}),
    ],
)
def test_a_plain_loop_is_covered(rule, gain, step, inputs):
    x = mf.Normal(mean=inputs.get("mean", 0.0), std=inputs.get("std", STD))
    run = model_of(rule, labelled(x, np.tanh), gain).evolve(THEORY, steps=STEPS, observe=RISK)
    assert_covers(run, "risk_mean", *looped(step, 500, **inputs), 0.1)


def curriculum(x):
    data = mf.Independent(mf.Clock(), x=x)
    return data.derive(y=lambda x, n: np.tanh(TEACHER @ x) * (1 - 2 * (n // 200 % 4 > 0)))


def two_layers(w, a, b, x, y):
    return (y - a @ np.tanh(w @ x + b)) ** 2 / 2


def size_of(w):
    return w @ w


OUTLIERS = mf.Independent(x=mf.Normal(std=STD), u=mf.Uniform(), e=mf.Normal()).derive(
    y=lambda x, u, e: TEACHER @ x + np.where(u < 0.02, 30, 0.1) * e
)
CLASSES = mf.Independent(z=mf.Normal(std=STD), y=mf.Discrete([0.0, 1.0]))
ROWS = np.random.default_rng(1).normal(size=(6, N)) / 3
SIMULATED = {
    "curriculum": (model_of(data=curriculum(mf.Normal(std=STD))), saturating),
    "classes": (
        model_of(LOGISTIC, CLASSES.derive(x=lambda z, y: z + (y - 0.5) * TEACHER / 20)),
        cross_entropy,
    ),
    "two layers": (
        model_of(
            mf.gradient_descent(two_layers, state=("w", "a", "b")),
            gain={"w": 0.3, "a": 0.01, "b": 0.01},
            initial={"w": ROWS[:2], "a": [0.5, 0.8], "b": [0.2, -0.1]},
        ),
        two_layers,
    ),
    "signs and outliers": (model_of(SQUARES.minibatch(64).signed(), OUTLIERS, 0.01), size_of),
    "signs on separable data": (
        model_of(LOGISTIC.minibatch(4).signed(), labelled(squash=lambda h: h > 0, noise=0), 0.3),
        size_of,
    ),
    "signs and classes": (
        model_of(
            LOGISTIC.minibatch(4).signed(),
            CLASSES.derive(x=lambda z, y: z + (y - 0.5) * TEACHER / 10),
            0.002,
        ),
        size_of,
    ),
    "six units": (
        model_of(
            mf.gradient_descent(wide := lambda w, x, y: (y - np.tanh(w @ x).mean()) ** 2),
            initial=ROWS,
        ),
        wide,
    ),
    "heavy noise": (
        model_of(
            mf.gradient_descent(robust := lambda w, x, y: np.log(1 + (y - w @ x) ** 2)),
            mf.Independent(x=mf.Normal(std=STD), y=scipy.stats.t(2)),
            initial=TEACHER,
        ),
        robust,
    ),
}


@pytest.mark.slow
@approximate
@pytest.mark.filterwarnings("ignore:.*rare_data]$")
@pytest.mark.parametrize("name", SIMULATED)
def test_a_simulation_is_covered(name):
    model, loss = SIMULATED[name]
    asked = {"steps": STEPS, "observe": {"loss": loss, "size": lambda w: (w**2 @ SPECTRUM).sum()}}
    run, true = (model.evolve(x, **asked) for x in (THEORY, simulation(1000)))
    for figure in {"loss_mean", "size_mean", "a_mean"} & set(run.data_vars):
        assert_covers(run, figure, true[figure].values, true[f"{figure}_stderr"].values, 0.15)


def biased(w, b, x, y):
    return (y - np.maximum(w @ x + b, 0)) ** 2 / 2


def layered(w, b, x, y):
    return (y - b * np.tanh(w @ x)) ** 2 / 2


RELU = labelled(squash=lambda h: np.maximum(h - 1, 0))
WIDE = mf.Normal(std=0.1 + 1.2 * np.isin(range(N), np.argsort(SPECTRUM * TEACHER**2)[-3:]))
SCATTERED = {  # the loss, the data, the gain of b, and the starts of w and b
    "dead from the start": (biased, RELU, 0.02, TEACHER / 3, mf.Normal(std=1.0)),
    "shaken to death": (biased, RELU, 0.4, ROWS[0] / 2, 0.0),
    "turned by the second layer": (layered, None, 0.02, TEACHER / 3, mf.Normal(mean=0.5)),
    "turned by the first": (layered, None, 0.02, WIDE, 0.4),
    "turned by both": (layered, None, 0.02, WIDE, mf.Normal(mean=0.4, std=0.1)),
}


@pytest.mark.slow
@approximate
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
@pytest.mark.parametrize("name", SCATTERED)
def test_members_that_part_from_the_others_are_covered(name):
    loss, data, gain, w, b = SCATTERED[name]
    rule = mf.gradient_descent(loss, state=("w", "b"))
    model = model_of(rule, data, {"w": 0.3, "b": gain}, {"w": w, "b": b})
    observe = {"loss": loss, "risk": lambda w: SPECTRUM @ (w - TEACHER) ** 2}
    asked = {"steps": [300, 3000], "observe": observe, "keep": ["b"]}
    run, true = (model.evolve(x, **asked) for x in (THEORY, simulation(1000)))
    for figure in ["loss_mean", "risk_mean", "b_mean"]:
        reach = run[f"{figure}_uncertainty"] + 4 * true[f"{figure}_stderr"]
        assert (abs(run[figure] - true[figure]) <= reach).all()


@approximate
@pytest.mark.parametrize("batch", [2, 3, 8, 32])
@pytest.mark.parametrize("bias", [0.05, 0.3])
def test_the_sign_of_a_two_valued_gradient_follows_the_binomial_law(batch, bias):
    def loss(w, b, x, y):
        return np.logaddexp(0, w @ x + b) - y * (w @ x + b)

    rule = mf.gradient_descent(loss, state=("w", "b")).minibatch(batch).signed()
    data = mf.Independent(x=mf.Normal(std=STD), y=mf.Discrete([0.0, 1.0]))
    model = model_of(rule, data, 1e-4, {"w": np.zeros(N), "b": bias})
    run = model.evolve(THEORY, steps=[1], keep=["b"])
    sign = 1 - 2 * scipy.stats.binom.cdf(batch * expit(bias), batch, 0.5)
    error = abs(run.b_mean.item() - bias - 1e-4 * sign)
    assert error <= run.b_mean_uncertainty.item()


@approximate
def test_signs_of_an_input_with_a_mean_have_their_variances_covered():
    data = labelled(mf.Normal(mean=0.1, std=STD), squash=np.tanh)
    model = model_of(TANH.signed(), data, 0.005)
    run, true = (model.evolve(x, steps=[20, 600]) for x in (THEORY, simulation(2000)))
    stderr = true.w_variance.values * (2 / 2000) ** 0.5
    assert_covers(run, "w_variance", true.w_variance.values, stderr, 2)


@approximate
def test_a_running_square_gives_a_skewed_gradient_a_drift():
    def loss(w, b, x, y):
        return np.logaddexp(0, w @ x + b) - y * (w @ x + b)

    rule = mf.gradient_descent(loss, state=("w", "b")).adam(0.6, 0.95)
    data = mf.Independent(x=mf.Normal(std=STD), y=mf.Discrete([0.0, 1.0]))
    model = model_of(rule, data, 0.003, {"w": np.zeros(N), "b": 0.3})
    asked = {"steps": [20, 200], "keep": ["b"]}
    run, true = (model.evolve(x, **asked) for x in (THEORY, simulation(10_000)))
    assert_covers(run, "b_mean", true.b_mean.values, true.b_mean_stderr.values, 0.1)


@approximate
@pytest.mark.filterwarnings("ignore:.*rare_data]$")
@pytest.mark.parametrize(
    ("rule", "gain", "step"),
    [
        (SQUARES.minibatch(8).adam(0.9, 0.99), 0.02, 20),
        pytest.param(SQUARES.minibatch(64).rmsprop(0.9), 0.005, 400, marks=pytest.mark.slow),
    ],
)
def test_a_running_square_evens_out_the_steps_of_a_strong_signal(rule, gain, step):
    data = mf.Independent(x=mf.Normal(std=STD), e=mf.Normal(std=0.5))
    data = data.derive(y=lambda x, e: x[0] / STD[0] + e)
    model = model_of(rule, data, gain)
    run, true = (model.evolve(x, steps=[step]) for x in (THEORY, simulation(2000)))
    gap = abs(run.w_variance - true.w_variance)
    assert (gap <= run.w_variance_uncertainty + 4 * true.w_variance * (2 / 2000) ** 0.5).all()


@approximate
def test_a_narrow_random_start_keeps_a_narrow_uncertainty():
    rule = mf.gradient_descent(layered, state=("w", "b"))
    start = {"w": mf.Normal(std=np.full(N, 0.1)), "b": mf.Normal(mean=1, std=0.05)}
    model = model_of(rule, None, {"w": 0.1, "b": 0.01}, start)
    asked = {"steps": STEPS, "observe": {"loss": layered}, "keep": ()}
    run, true = (model.evolve(x, **asked) for x in (THEORY, simulation(1000)))
    assert_covers(run, "loss_mean", true.loss_mean.values, true.loss_mean_stderr.values, 0.03)


@approximate
@pytest.mark.parametrize("batch", [4, 8, 32])
@pytest.mark.parametrize("correlation", [0.3, 0.6, 0.9])
def test_the_mean_sign_of_a_minibatch_is_an_incomplete_beta_function(batch, correlation):
    data = mf.Independent(x=mf.Normal(std=STD), e=mf.Normal(std=(1 - correlation**2) ** 0.5))
    data = data.derive(y=lambda x, e: correlation * x[0] / STD[0] + e)
    run = model_of(SQUARES.minibatch(batch).signed(), data, 1.0).evolve(THEORY, steps=[1])
    true = scipy.special.betainc(1 / 2, batch / 2, correlation**2)
    assert_allclose(run.w_mean[0, 0], true, rtol=0.03)
    assert abs(run.w_mean[0, 0] - true) <= run.w_mean_uncertainty[0, 0]


@pytest.mark.slow
@approximate
def test_signs_saturate_sooner_if_few_minibatches_are_free_of_outliers():
    model, asked = SIMULATED["signs and outliers"][0], {"steps": [300], "observe": RISK, "keep": ()}
    run, true = (model.evolve(x, **asked) for x in (THEORY, simulation(500)))
    assert abs(run.risk_mean - true.risk_mean) < 0.03 * true.risk_mean + 4 * true.risk_mean_stderr


@pytest.mark.slow
@approximate
@pytest.mark.parametrize("inner", [mf.FluidLimit(), simulation(2000)])
def test_order_parameters_take_a_clock(inner):
    model = model_of(data=curriculum(mf.Normal(std=np.full(N, N**-0.5))))
    asked = {"steps": STEPS, "observe": {"overlap": lambda w: TEACHER @ w, "loss": saturating}}
    run, true = (model.evolve(x, **asked) for x in (mf.OrderParameters(inner), simulation(2000)))
    assert true.overlap_mean[2] > 0 > true.overlap_mean[3]
    for figure in ("overlap_mean", "loss_mean"):
        assert_covers(run, figure, true[figure].values, true[f"{figure}_stderr"].values, 0.1)


@approximate
def test_a_bias_that_blows_up_has_no_bound():
    """The closure leaves the variance of a bias out of the noise, and so stays stable."""
    rule = mf.gradient_descent(lambda w, b, x, y: (y - w @ x - b) ** 2 / 2, state=("w", "b"))
    model = model_of(rule, labelled(), 1.05, {"w": np.zeros(N), "b": 0.0})
    assert mf.analysis.stability_limit(model) < 1.05
    assert model.evolve(THEORY, steps=[1000], observe=RISK).risk_mean_uncertainty == np.inf


def test_nothing_need_be_kept():
    assert not model_of().evolve(THEORY, steps=3, keep=()).diverged.any()


def test_a_rule_may_read_no_inner_product():
    run = model_of(mf.rule(lambda w, x: x - w), gain=0.1).evolve(THEORY, steps=[500])
    assert_allclose(run.w_variance[0], SPECTRUM * 0.1 / 1.9)


@pytest.mark.filterwarnings("ignore:At step 0 a mean")
def test_an_observable_that_is_undefined_at_the_start_is_found_later():
    cosine = {"cosine": lambda w: w @ TEACHER / np.sqrt(w @ w * (TEACHER @ TEACHER))}
    run = model_of().evolve(THEORY, steps=[0, 2000], observe=cosine, keep=())
    assert np.isnan(run.cosine_mean[0])
    assert run.cosine_mean_uncertainty[1] < 0.05 < 0.8 < run.cosine_mean[1]


@pytest.mark.slow
def test_long_steps_follow_the_recursion():
    """Without label noise it is linear in the risk's past, and NumPy can double its steps."""
    spectrum, steps = spectrum_of(400, 3), 2 ** np.array([15, 20, 26])
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), y=mf.Discrete([0.0]))
    model = model_of(SQUARES, data, 0.3, np.ones(400))
    run = model.evolve(THEORY, steps=steps, observe={"risk": lambda w: spectrum @ w**2}, keep=())
    rate = 0.3 * spectrum
    step = np.diag(1 - 2 * rate + 2 * rate**2) + np.outer(rate, rate)
    expected = np.array([spectrum @ np.linalg.matrix_power(step, n).sum(axis=1) for n in steps])
    assert_allclose(run.risk_mean, expected, 2e-4)
    assert_covers(run, "risk_mean", expected, 0, 1e-3)


@pytest.mark.slow
def test_stationary_least_squares():
    law = LINEAR["plain"].stationary(THEORY, observe=RISK)
    rate = 0.3 * SPECTRUM
    load = (rate / (2 - 2 * rate)).sum()
    assert_allclose(law.risk_mean, 0.09 * load / (1 - load), 1e-8)
    assert_allclose(law.w_mean, TEACHER, 1e-8)
    assert_allclose(np.diag(law.covariance), law.w_variance)
    assert np.isnan(law.covariance[0, 1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_a_student_without_noise_meets_its_teacher():
    law = model_of(data=labelled(squash=np.tanh, noise=0)).stationary(THEORY, observe=RISK, keep=())
    assert abs(law.risk_mean) <= law.risk_mean_uncertainty < 1e-9


@pytest.mark.slow
def test_past_the_limit_there_is_no_stationary_law():
    with pytest.raises(mf.ConvergenceError, match="gain is too large"):
        LINEAR["unstable"].stationary(THEORY)


DENSE = mf.MultivariateNormal(mean=0, covariance=scipy.linalg.toeplitz(0.5 ** np.arange(N)))
MANY = mf.gradient_descent(lambda w, x, y: (y - np.tanh(w @ x).sum()) ** 2)
REFUSED = {
    r"term x, which is random, but not": (model_of(data=labelled(mf.Uniform(high=STD))), {}),
    r"term sum\(x\*\*2\)": (model_of(mf.rule(lambda w, x, y: (y - w @ x) * x / (x @ x))), {}),
    r"term sign\(w\)": (model_of(mf.rule(lambda w, x, y: (y - w @ x) * x - np.sign(w))), {}),
    r"sum\(w\*\*2 \* x\)": (model_of(mf.rule(lambda w, x, y: (y - w**2 @ x) * x)), {}),
    "put decay or momentum last": (model_of(TANH.with_momentum().signed()), {}),
    "needs a diagonal covariance": (model_of(TANH.adam(), labelled(DENSE)), {}),
    "a Gaussian input of 100": (model_of(data=mf.Empirical({"x": ROWS, "y": ROWS[:, 0]})), {}),
    "18 inner products": (model_of(MANY, initial=np.ones((17, N))), {}),
    "no bins": (model_of(), {"bins": {"w_0": 10}}),
    "no covariance": (model_of(), {"covariance": True}),
    "a probability": (model_of(), {"observe": {"tail": lambda w: w[0] > 1}}),
    "an entry for each input": (model_of(), {"observe": {"error": lambda w: w - TEACHER}}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals(reason):
    model, asked = REFUSED[reason]
    with pytest.raises(mf.UnsupportedError, match=reason):
        model.evolve(THEORY, steps=[5], **asked)


@pytest.mark.slow
def test_auto_takes_it_where_simulation_is_dear():
    model, asked = logistic(LOGISTIC, 0.5, size=3000)
    assert model.evolve(steps=[20_000], **asked).method == "DeterministicEquivalent"
    assert model.evolve(steps=[3], **asked).method == "MonteCarlo"


@pytest.mark.slow
def test_auto_still_gives_a_whole_covariance():
    assert np.isfinite(
        logistic(LOGISTIC, 1, size=40)[0].stationary(observe={"sum": lambda w: w.sum()}).covariance
    ).all()


@approximate
def test_it_meets_the_contract(tmp_path):
    method = mf.DeterministicEquivalent()
    model = model_of(initial=np.full(N, 0.1)).replace(dims="input")
    run = model.evolve(method, steps=[20, 0], observe=RISK | {"one": lambda: 1})
    assert run.w_mean.dims == run.w_variance_uncertainty.dims == ("step", "input")
    assert (run.propagator, run.step.values.tolist()) == ("DeterministicEquivalent", [0, 20])
    assert_allclose(run.w_mean[0], 0.1)
    assert_allclose(run.one_mean, 1)
    assert np.isnan(run.risk_variance).all()
    assert all(variable.long_name for variable in run.data_vars.values())
    run.to_netcdf(tmp_path / "run.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "run.nc"), run)
    assert model.evolve(method, steps=0).w_variance.max() == 0

    def point(gain):
        methods = [method, simulation(500)]
        return mf.compare(model.replace(schedule=gain).evolve, methods, steps=[20], observe=RISK)

    theory, true = (
        mf.sweep(point, {"gain": [0, 0.3]}, progress=False).transpose("propagator", ...).risk_mean
    )
    assert_allclose(theory, true, 0.01)
