"""Complex states, data and observables, against NumPy loops and closed forms."""

import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
import sympy
import xarray as xr

import masterflow as mf
from support import NO_DATA, assert_mean, assert_within_errors, model_of, paths, simulation

QPSK = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / np.sqrt(2)
NOISE = mf.Independent(x=mf.ComplexNormal())
RISK = {"risk": lambda w: np.sum(abs(w) ** 2)}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j] / np.sqrt(2)


def lms(size=4, gain=0.1):
    data = mf.Independent(x=mf.ComplexNormal(std=np.ones(size)), y=mf.ComplexNormal(std=0.1))
    return model_of(mf.rules.lms, data, gain, np.zeros(size))


def spiral(gain=0.1, **options):
    """Its stationary mean is 1 + 2i."""
    return model_of(lambda w, x: (1 + 1j) * (1 + 2j - w) + x, NOISE, gain, **options)


def on_record(rule, table, gain, initial, steps, name="w"):
    """One member's path. An uncompiled rule would warn, and so fail."""
    model = model_of(rule, mf.Trajectory(table, start=0), gain, initial)
    return paths(model, steps, name, members=8)[:, 0]


def loop(step, table, state, steps):
    path = [state]
    for n in range(steps):
        path.append(step(path[-1], **{name: x[n] for name, x in table.items()}))
    return path


RECORD = {"x": normal(0, 40, 5), "y": normal(1, 40)}


# Algorithms


def constant_modulus(w, x):
    return (abs(w @ x) ** 2 - 1) ** 2 / 4


@pytest.mark.parametrize(
    ("rule", "q"),
    [
        (mf.rules.lms, lambda w, x, y: (y - w @ x) * x.conj()),
        (mf.rules.nlms, lambda w, x, y: (y - w @ x) * x.conj() / np.sum(abs(x) ** 2)),
        (
            mf.gradient_descent(constant_modulus),
            lambda w, x, y: (1 - abs(w @ x) ** 2) * (w @ x) * x.conj(),
        ),
    ],
    ids=["LMS", "NLMS", "constant modulus"],
)
def test_filters_equal_a_loop(rule, q, kernel):
    start = np.eye(5, dtype=complex)[1]
    expected = loop(lambda w, **datum: w + 0.05 * q(w, **datum), RECORD, start, 40)
    np.testing.assert_allclose(on_record(rule, RECORD, 0.05, start, 40), expected, atol=1e-13)


def test_recursive_least_squares_solves_the_normal_equations(kernel):
    @mf.rule(state=("w", "P"))
    def rls(w, P, x, y):
        gain = P @ x.conj() / (1 + x @ P @ x.conj())
        return {"w": gain * (y - w @ x), "P": -np.outer(gain, x @ P)}

    x, y = RECORD.values()
    expected = [
        np.linalg.solve(np.eye(5) + x[:n].conj().T @ x[:n], x[:n].conj().T @ y[:n])
        for n in range(41)
    ]
    found = on_record(rls, RECORD, 1, {"w": np.zeros(5), "P": np.eye(5)}, 40)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("taps", [4, 48])
def test_block_lms_by_overlap_and_save_equals_that_in_time(taps):
    def in_frequency(w, u, d):
        spectrum = np.fft.fft(u)
        error = d - np.fft.ifft(spectrum * np.fft.fft(w, 2 * taps))[taps:]
        padded = np.concatenate([np.zeros(taps), error])
        return np.fft.ifft(spectrum.conj() * np.fft.fft(padded))[:taps]

    def in_time(w, u, d):
        x = np.array([u[taps + k : k : -1] for k in range(taps)])
        return w + 0.2 / taps * (d - x @ w) @ x.conj()

    table = {"u": normal(2, 10, 2 * taps), "d": normal(3, 10, taps)}
    found = on_record(in_frequency, table, 0.2 / taps, np.zeros(taps), 10)
    np.testing.assert_allclose(found, loop(in_time, table, np.zeros(taps), 10), atol=1e-13)


@pytest.mark.parametrize("size", [4, 1000])
def test_the_moments_of_lms_are_exact(size):
    gain = 0.4 / size
    model = lms(size, gain)
    law = model.stationary(mf.ExactMoments(), observe=RISK, keep=())
    assert law.risk_mean == pytest.approx(gain * size * 0.01 / (2 - gain * (size + 1)), rel=1e-11)
    assert mf.analysis.stability_limit(model) == pytest.approx(2 / (size + 1), rel=1e-9)


@pytest.mark.parametrize("leak", [0, 0.3])
def test_a_stationary_covariance_is_the_limit_of_the_transient_one(leak):
    """Without the leak it is found mode by mode. With it, the bias correlates the modes."""
    plant = normal(9, 20)
    data = mf.Independent(x=mf.ComplexNormal(std=np.linspace(1, 2, 20)), e=mf.Normal())
    rule = mf.rule(lambda w, x, e: ((plant - w) @ x + e) * x.conj() + e * x.real - leak * w)
    model = model_of(rule, data, 0.01, np.zeros(20))
    late = model.evolve(mf.ExactMoments(), steps=[3000], covariance=True).covariance[0]
    np.testing.assert_allclose(model.stationary(mf.ExactMoments()).covariance, late, atol=1e-12)
    assert (abs(late[0, 1]) > 1e-6) == bool(leak)


def test_a_blind_equaliser_opens_the_eye():
    """The figures are from an independent simulation in NumPy, with its standard errors."""
    data = (
        mf.Independent(s=mf.Discrete(QPSK), v=mf.ComplexNormal(std=0.0018**0.5))
        .filtered("s", b=[1, 0.3 + 0.2j, -0.1j], name="u")
        .derive(r=lambda u, v: u + v)
        .delay_line("r", taps=7, name="x")
    )
    model = model_of(mf.gradient_descent(constant_modulus), data, 0.005, np.eye(7)[1] + 0j)
    observe = {"J": lambda w, x: 4 * constant_modulus(w, x)}
    run = model.evolve(simulation(20_000), steps=[100, 1000], observe=observe, keep=())
    errors = np.hypot(run.J_mean_stderr.values, [0.0006, 0.00007])
    assert_within_errors(run.J_mean, [0.1140, 0.00800], errors, sigmas=3)


def test_ojas_rule_finds_a_complex_eigenvector():
    direction = np.array([1, 1j]) / np.sqrt(2)
    data = mf.Independent(s=mf.ComplexNormal(), z=mf.ComplexNormal(std=[0.1, 0.1]))
    model = model_of(mf.rules.oja, data.derive(x=lambda s, z: s * direction + z), 0.01, [1, 0])
    observe = {"overlap": lambda M: abs(np.vdot(direction, M))}
    run = model.evolve(simulation(100), steps=[2000], observe=observe)
    assert run.overlap_mean.item() == pytest.approx(1, abs=1e-3)


# Wrappers


def as_reals(z):
    return np.stack([z.real, z.imag], axis=-1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rule: rule.adam(),
        lambda rule: rule.rmsprop().with_weight_decay(0.1),
        lambda rule: rule.signed(),
        lambda rule: rule.minibatch(2).clipped(0.5).with_momentum(0.5, nesterov=True),
    ],
)
def test_our_wrappers_treat_an_entry_as_two_real_ones(wrap):
    def in_pairs(w, x, y):
        real, imag = w.T
        error = y - x @ (real + 1j * imag)
        return as_reals(error * x.conj())

    expected = on_record(wrap(mf.rule(in_pairs)), RECORD, 0.05, np.zeros((5, 2)), 20)
    found = on_record(wrap(mf.rules.lms), RECORD, 0.05, np.zeros(5), 20)
    np.testing.assert_allclose(as_reals(found), expected, atol=1e-12)


def test_a_users_step_and_a_preconditioner_see_whole_numbers():
    def normalised(q, m, power):
        power = 0.9 * power + 0.1 * abs(q) ** 2
        return (q + m) / np.sqrt(power), {"m": 0.5j * q, "power": power}

    matrix = normal(4, 5, 5)
    rule = mf.rules.lms.preconditioned(matrix).transformed(normalised, m=0, power=1)
    w, memories = np.zeros(5), {"m": 0, "power": 1}
    for x, y in zip(*RECORD.values(), strict=True):
        q, memories = normalised(matrix @ ((y - w @ x) * x.conj()), **memories)
        w = w + 0.01 * q
    model = model_of(rule, mf.Trajectory(RECORD, start=0), 0.01, np.zeros(5))
    run = model.evolve(simulation(8), steps=[40])
    np.testing.assert_allclose(run.w_mean[0], w, atol=1e-13)
    assert (run.w_m_mean.dtype, run.w_power_mean.dtype) == (complex, float)


def test_noise_and_a_random_coordinate_move_both_halves():
    rule = mf.rule(lambda w: -w).with_noise(mf.ComplexNormal()).random_coordinate()
    moved = paths(model_of(rule, NO_DATA, 1, np.zeros(3)), [1])[0]
    np.testing.assert_array_equal(moved.real != 0, moved.imag != 0)
    np.testing.assert_array_equal(np.count_nonzero(moved, axis=1), 1)


def test_trees_and_averages():
    loss = mf.gradient_descent(lambda p, x: abs(p["a"] - 1j - x) ** 2 / 2 + (p["b"] - 2) ** 2 / 2)
    model = model_of(loss, NOISE, 0.5, {"a": 0j, "b": 0.0}).averaged()
    run = model.evolve(mf.ExactMoments(), steps=[2], keep="p_average")
    assert run.p_average_a_mean.item() == pytest.approx(0.25j)
    assert run.p_average_a_variance.item() == pytest.approx(1 / 16)
    assert run.p_average_b_mean.dtype == float


# Gradients


def test_a_gradient_is_that_of_both_halves_and_a_real_part_stays_real():
    @mf.gradient_descent(state=("w", "phase"))
    def loss(w, phase, x):
        return abs(np.exp(1j * phase) * np.vdot(w, x) - 1) ** 2

    w, x = normal(5, 2, 3)
    q = loss(w=w, phase=0.3, x=x)

    def slope(dw, dphase=0):
        up, down = (loss.function(w + h * dw, 0.3 + h * dphase, x) for h in (1e-6, -1e-6))
        return (up - down) / 2e-6

    expected = [-slope(e) - 1j * slope(1j * e) for e in np.eye(3)]
    np.testing.assert_allclose(q["w"], expected, rtol=1e-7)
    assert q["phase"].dtype == float
    assert q["phase"] == pytest.approx(-slope(0, 1), rel=1e-7)
    assert loss(w=w.real, phase=0.3, x=x)["w"].dtype == float
    inner = mf.rule(lambda w, x: loss(w=w, phase=0.3, x=x)["w"])
    np.testing.assert_allclose(on_record(inner, {"x": [x]}, 1, w, [1])[0], w + q["w"])


@pytest.mark.parametrize(
    ("function", "q"),
    [
        (lambda w: (w ** np.arange(3)).sum(), 2j),
        (lambda w: np.sign(w) * np.maximum(abs(w) - 0.1, 0), 0),
        (lambda w: abs(w) + 1, 0),
    ],
)
def test_gradients_at_zero(function, q):
    assert mf.gradient_descent(lambda w: abs(function(w) - 1 - 1j) ** 2)(w=0j) == q


# Data


def test_complex_normal_is_circular():
    z = mf.Independent(z=mf.ComplexNormal(mean=1j, std=2)).sample(40_000, seed=0).z.values - 1j
    for values, expected in ((z, 0), (abs(z) ** 2, 4), (z**2, 0)):
        assert abs(values.mean() - expected) < 4 * values.std() / 200


@pytest.mark.parametrize("u", [normal(6, 30), normal(7, 30, 2), normal(8, 30).real])
@pytest.mark.parametrize(
    ("b", "a"), [([1, 0.5], [1, -0.3]), ([1, 0.5j, 2], [1]), ([1, 2], [2j, 0.5, 0.3 - 0.1j])]
)
def test_filters_are_scipys(u, b, a):
    data = mf.Trajectory({"u": u}, start=0).filtered("u", b=b, a=a, name="y")
    found = data.delay_line("y", taps=2, name="x").sample(30)
    np.testing.assert_allclose(found.y, scipy.signal.lfilter(b, a, u, axis=0), atol=1e-14)
    np.testing.assert_array_equal(found.x[1:, 1], found.y[:-1])


def test_a_complex_filter_that_would_lose_its_digits_is_refused():
    b, a = scipy.signal.butter(8, 0.02) * np.exp(0.7j * np.arange(9))
    with pytest.raises(mf.UnsupportedError, match="in sections"):
        NOISE.filtered("x", b=b, a=a, name="y")


def test_a_complex_pole_starts_in_its_stationary_law_and_in_a_minibatch():
    data = NOISE.filtered("x", a=[1, -0.9j], name="y")
    rule = mf.rule(lambda w, y: y - w).minibatch(2)
    run = model_of(rule, data, 1).evolve(simulation(), steps=[1])
    assert_within_errors(run.w_variance, 0.5 / 0.19, run.w_variance_uncertainty / 2)


def test_tables_parameters_and_derived_fields():
    frame = pd.DataFrame({"k": [0, 1], "s": np.array([1j, 2], np.complex64)})
    turns = np.array([1j, -1j])
    data = mf.Empirical(frame).derive(
        r=lambda s, k: s * turns[k], t=lambda k: [1, 1j][k], u=lambda s: s if s.real else 3
    )
    rule = mf.rule(lambda w, r, t, u, k, *, c, d: r + t + u + c[k] + d - w)
    law = model_of(rule.bind(c=[10, 10j], d=100j), data).stationary(mf.ExactMoments())
    assert law.w_mean == pytest.approx((-1 - 2j + 1 + 1j + 5 + 10 + 10j) / 2 + 100j)


def test_an_untraced_function_gets_and_gives_complex_numbers():
    def gated(w, x, y):
        error = y - w @ x
        return np.zeros(5) if abs(error) < 0.7 else error * x.conj()

    expected = loop(lambda w, **datum: w + 0.05 * gated(w, **datum), RECORD, np.zeros(5), 40)
    with pytest.warns(mf.PerformanceWarning):
        found = on_record(gated, RECORD, 0.05, np.zeros(5), 40)
    np.testing.assert_allclose(found, expected, atol=1e-14)


# Results


def test_the_figures_of_a_complex_part():
    model = spiral(initial=mf.ComplexNormal())
    variance = 0.01 / (1 - abs(0.9 - 0.1j) ** 2)
    observe = {"turned": lambda w: 1j * w, "error": lambda w, x: w + x}
    bins = {"w_real": [-np.inf, 1, np.inf], "w_imag": [2, np.inf]}
    law = model.stationary(simulation(paths=2), observe=observe, bins=bins)
    assert_mean(law, "w", 1 + 2j)
    assert_mean(law, "turned", 1j - 2)
    assert_within_errors(law.w_variance, variance, law.w_variance_uncertainty / 2)
    assert_within_errors(law.error_variance, 1 + variance, law.error_variance_uncertainty / 2)
    assert_within_errors(law.probability, 0.25, law.probability_uncertainty / 2)
    assert law.component.values.tolist() == ["w_real", "w_imag"]
    assert law.covariance.values.trace() == pytest.approx(law.w_variance)
    is_complex = {name for name, x in law.items() if np.iscomplexobj(x)}
    assert is_complex == {f"{q}_{x}" for q in ("w", *observe) for x in ("mean", "paths")}


def test_leaves_and_states_name_the_halves():
    climb = model_of(lambda w: np.array([1, 2j]), NO_DATA, 0.1, [0, 0])
    exit = climb.first_passage(simulation(8), leaves={"w_1_imag": (-1, 1)}, steps=20)
    assert exit.passage_mean == 5
    np.testing.assert_allclose(exit.w_mean, [0.5, 1j])
    for point in (3j, {"w": 3j}, [[0, 3]]):
        drift = mf.analysis.jump_moments(spiral(), points=point, order=1).drift
        assert drift.sel(component=["w_real", "w_imag"]).values.tolist() == [[2, 0]]
    law = spiral(0.001).stationary(mf.PerturbativeOU(about=1 + 2j))
    assert law.w_mean == pytest.approx(1 + 2j)


def test_a_half_that_is_rounding_costs_nothing_and_warns_of_nothing():
    observe = {"power": lambda w: np.sqrt(w * w.conj()) * np.exp(1j * np.pi)}
    run = spiral().evolve(steps=[100], observe=observe)
    assert run.power_mean_uncertainty < 0.01 * abs(run.power_mean)


def test_a_half_that_is_always_zero_has_the_scale_of_the_other():
    model = model_of(lambda w, x: 1e-9 * x.real - w, NOISE, initial=0j)
    run = model.evolve(simulation(), steps=[50])
    assert run.w_mean_uncertainty < 2.2 * run.w_mean_stderr


def test_compare_sweep_plots_and_netcdf(tmp_path):
    methods = [mf.ExactMoments(), simulation(paths=2), mf.ExactPiecewise()]

    def compared(gain):
        return mf.compare(spiral(gain).evolve, methods, steps=10, unsupported="skip")

    result = mf.sweep(compared, {"gain": [0.1, 0.2]})
    exact = (1 + 2j) * (1 - (1 - result.gain * (1 + 1j)) ** result.step)
    np.testing.assert_allclose(result.w_mean.sel(propagator="ExactMoments"), exact, atol=1e-12)
    assert result.w_mean.sel(propagator="ExactPiecewise").isnull().all()
    result.to_netcdf(tmp_path / "complex.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "complex.nc", engine="h5netcdf"), result)
    ax = mf.plot.learning_curve(result.sel(gain=0.1, propagator="ExactMoments"), "w")
    curves = {x.get_label(): x.get_ydata() for x in ax.lines}
    np.testing.assert_allclose(curves["real"] + 1j * curves["imag"], exact[0], atol=1e-12)
    turned = mf.sweep(lambda z: 1j * z, {"z": [1j, 2 + 0j]})
    assert turned.values.tolist() == [-1, 2j]
    assert mf.plot.phase_portrait(spiral(), bounds={"w_real": (0, 3), "w_imag": (0, 3)}).lines


def test_tune():
    """One step from 1j leaves (1 - a)**2 + a**2 (1 + noise power), which is least at 1 / 3."""
    data = mf.Independent(x=mf.ComplexNormal(), y=mf.ComplexNormal())

    def build(rate):
        return model_of(mf.rules.lms, data, rate, 1j)

    ranges = {"rate": mf.Box(low=0.01, high=0.9)}
    best = mf.tune(build, ranges, objective=lambda w: abs(w) ** 2, steps=1)
    assert best.rate == pytest.approx(1 / 3, rel=0.02)
    with pytest.raises(mf.ModelError, match="objective must be real"):
        mf.tune(build, ranges, objective=lambda w: w * w.conj(), steps=1)


def test_a_model_prints_and_pickles():
    model = pickle.loads(pickle.dumps(lms().averaged()))
    assert "Q = rule(lms)\nw <- w + 0.1 * Q" in str(model)
    assert model.evolve(simulation(8), steps=1).w_average_mean.dtype == complex


# Refusals


def into_a_real_array(w, x):
    q = np.zeros_like(w)
    q[...] = x
    return q


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mf.gradient_descent(lambda w, x: (w - x) ** 2), r"must be real.*abs\(z\)"),
        (lambda: lambda w, x: np.where(x > 0, 1, w), "in order, with greater.*abs, real or imag"),
        (lambda: lambda w, x: np.maximum(x, w), "in order, with maximum"),
        (lambda: lambda w, x: np.clip(x, -1, 1), "in order"),
        (lambda: lambda w, x: np.stack([w, x]).max(), "in order"),
        (lambda: lambda w, x: np.sort(np.stack([w, x]))[0], "in order"),
        (lambda: lambda w, x: max(w, x), "in order"),
        (lambda: lambda w, x: np.maximum(2 * x, w) if abs(x) > 0.1 else w, "in order"),
        (lambda: lambda w, x: w if abs(x) < 0.1 or np.stack([x, w])[0] > 0 else x, "in order"),
        (lambda: lambda w, x: x.astype(float), "drops an imaginary part.*Write .real"),
        (lambda: lambda w, x: math.exp(x), "drops an imaginary part"),
        (lambda: lambda w, x: float(x) if abs(x) > 0.1 else 0.0, "drops an imaginary part"),
        (lambda: into_a_real_array, "drops an imaginary part.*complex start"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(mf.ModelError, match=message):
        model_of(build(), NOISE)


@pytest.mark.parametrize("projection", [mf.Box(low=0), mf.Periodic()])
@pytest.mark.parametrize(("data", "start"), [(NOISE, 0), (mf.Independent(x=mf.Normal()), 0j)])
def test_a_complex_part_has_no_projection(projection, data, start):
    with pytest.raises(mf.ModelError, match=r"needs a real part.*np.maximum\(abs\(w\), 1\)"):
        model_of(lambda w, x: x - w, data, initial=start, projection=projection)


@pytest.mark.parametrize(
    "call",
    [
        lambda: mf.Normal(mean=1j),
        lambda: mf.ComplexNormal(std=1j),
        lambda: mf.MultivariateNormal(mean=0, covariance=[[1, 0.5j], [-0.5j, 1]]),
        lambda: mf.Box(low=1j),
        lambda: spiral().evolve(steps=2, bins={"w": 10}),
        lambda: spiral().first_passage(mf.Splitting(score=lambda w: w), leaves={"w_real": (-9, 9)}),
        lambda: mf.analysis.convergence_rate(spiral().evolve(steps=9).w_mean),
        lambda: mf.analysis.lyapunov_check(spiral(), lambda w: w**2, points=[1j]),
        lambda: mf.spectral.principal_components(lms().data, modes=1),
        lambda: mf.spectral.principal_components(RECORD["x"], modes=1),
        lambda: mf.MarkovChain([[1j]]),
        lambda: mf.analysis.lyapunov_check(spiral(), lambda w: abs(w), points=mf.ComplexNormal()),
        lambda: mf.Discrete([1j * sympy.Symbol("s"), 1]),
        lambda: mf.rule(lambda w, *, k: k - w).bind(k=1 + sympy.I * sympy.Symbol("s")),
    ],
)
def test_what_takes_only_real_numbers_says_so(call):
    with pytest.raises(mf.ModelError, match="real"):
        call()


def test_a_branch_that_drops_an_imaginary_part_late_is_stopped():
    model = model_of(lambda w, x: float(x) if w > 30 else 1.0, NOISE, 10)
    with warnings.catch_warnings(action="ignore"), pytest.raises(mf.ModelError, match="drops"):
        model.evolve(simulation(2), steps=6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y,
        lambda x, y: x * y.conj(),
        lambda x, y: x * (y.real + 0.5),
        lambda x, y: -2 * x,
        lambda x, y: 1j * x,
        lambda x, y: np.stack([x, x]) @ np.array([-1.0, -2.0]),
        lambda x, y: np.outer(x, y.real + 0.5)[0, 0],
        lambda x, y: x / y,
        lambda x, y: x / (y.real + 0.5),
        lambda x, y: (x.real + 0.5) / y,
    ],
)
def test_symbols_on_a_branch_cut_take_numpys_side(function, kernel):
    axes = np.array([1, 1j, -1, -1j, 1 + 1j, -1 + 1j])
    symbols = np.concatenate([axes, axes.conj(), -axes])
    x, y = (np.ravel(z) for z in np.meshgrid(symbols, symbols))
    rule = mf.rule(lambda w, x, y: np.angle(function(x, y)) - w)
    found = on_record(rule, {"x": x, "y": y}, 1, 0, len(x))[1:]
    np.testing.assert_allclose(found, np.angle([*map(function, x, y)]), atol=1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_the_jump_of_an_angle_that_no_member_meets_is_allowed_for(seed):
    """The angle has the standard deviation 0.01, and lies 4.2 of them from the cut."""
    model = model_of(lambda w, x: np.exp(3.1j) - w + 0.38**0.5 / 10 * x, NOISE, 0.1, np.exp(3.1j))
    run = model.evolve(simulation(seed=seed), steps=[100], observe={"phase": lambda w: np.angle(w)})
    expected = 1e-4 + scipy.stats.norm.sf((np.pi - 3.1) / 0.01) * (2 * np.pi - 0.044) ** 2
    assert abs(run.phase_variance - expected) < run.phase_variance_uncertainty


@pytest.mark.parametrize(
    ("normal", "taps"), [(mf.ComplexNormal, 1), (mf.Normal, 1), (mf.Normal, 2)]
)
def test_nlms_with_so_few_inputs_has_no_variance(normal, taps):
    """That needs E 1 / |x|**2, which is finite only with three real inputs or more."""
    data = mf.Independent(x=normal(std=np.ones(taps)), y=normal(std=0.1))
    with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
        run = model_of(mf.rules.nlms, data, 0.5, np.zeros(taps)).evolve(steps=[50])
    assert np.isinf(run.w_variance_uncertainty).all()


def test_an_untraced_function_that_turns_complex_late_is_stopped():
    model = model_of(lambda w: np.emath.sqrt(10 - w), NO_DATA, 5)
    with warnings.catch_warnings(action="ignore"), pytest.raises(mf.ModelError, match="add 0j"):
        model.evolve(simulation(2), steps=3)
