"""`OrderParameters` against full simulations and closed forms, and what it must refuse."""

import itertools
import json

import numpy as np
import pytest
import scipy
import xarray as xr
from scipy.special import erf

import masterflow as mf
from masterflow._reductions.overlaps.white import chi_square
from support import simulation, warns

N = 20
RNG = np.random.default_rng(0)
TEACHERS = RNG.normal(size=(2, N)) / N**0.5
B = TEACHERS[0] / np.linalg.norm(TEACHERS[0])
START = RNG.normal(size=(3, N)) / N**0.5
COMMITTEE_START = [[0.1, 0, 0.5, 0], [0, 0.02, 0, 0.4]]
WHITE = mf.Normal(std=np.ones(N))
INPUT = mf.Independent(x=WHITE)
LABELLED = mf.Independent(x=WHITE, e=mf.Normal(std=0.3)).derive(y=lambda x, e: B @ x + e)
OVERLAPS = {"Q": lambda w: w @ w.T, "R": lambda w: w @ TEACHERS.T}
FLUID = mf.OrderParameters()
GAUSSIAN = mf.OrderParameters(mf.PerturbativeOU())


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def committee(size):
    teacher = np.eye(2, size)

    def loss(w, x):
        return (np.sum(erf(w @ x / 2**0.5)) - np.sum(erf(teacher @ x / 2**0.5))) ** 2 / 2

    start = np.pad(COMMITTEE_START, [(0, 0), (0, size - 4)])
    data = mf.Independent(x=mf.Normal(std=np.ones(size)))
    model = mf.Ensemble(mf.gradient_descent(loss), data, 1 / size, initial=start)
    return model, {"loss": loss, "Q": OVERLAPS["Q"], "R": lambda w: w @ teacher.T}


def case(rule, data=LABELLED, gain=0.5 / N, initial=START[0], observe=OVERLAPS, **options):
    rule = rule if isinstance(rule, mf.UpdateRule) else mf.rule(rule)
    return mf.Ensemble(rule, data, gain, initial=initial, **options), observe


def network(w, v, b, x):
    return (v @ np.maximum(w @ x + b, 0) - np.maximum(TEACHERS @ x, 0).sum()) ** 2 / 2


def oja(w, x):
    return (w @ x) * (x - (w @ x) * w)


def sanger(w, x):
    y = w @ x
    return np.outer(y, x) - np.tril(np.outer(y, y)) @ w


def perceptron(w, x):
    y = np.sign(B @ x)
    return np.where(y * (w @ x) <= 0, y, 0) * x


def by_units(w, x, y):
    return (sum(np.tanh(w[k] @ x) for k in range(3)) - y) ** 2 / 2 + 0.1 * np.sum(w**2)


def normalised(w, x):
    new = w + (w @ x) * x / N
    return new / np.linalg.norm(new) - w


def ones_or_input(w, x, y):
    is_positive = y > 0
    return np.where(is_positive, is_positive, x) - w


def first_two_fixed(w, x, y):
    q = (y - w @ x) * x
    q[:2] = y
    return q


SPIKED = np.eye(N) + 2 * np.outer(B, B)
SPIKE = mf.Independent(z=WHITE, s=mf.Normal()).derive(x=lambda z, s: z + 1.5 * s * B)
CLASSES = mf.Independent(z=WHITE, k=mf.Discrete([0, 1])).derive(
    x=lambda z, k: z + np.where(k, *TEACHERS), y=lambda k: 2 * k - 1
)
SMALL = mf.Normal(std=np.full(N, N**-0.5))
LMS = mf.rules.lms
CASES = {
    "committee": committee(N),
    "ReLU network": case(
        mf.gradient_descent(network, state=("w", "v", "b")),
        INPUT,
        {"w": 0.5 / N, "v": 0.2 / N, "b": 0.1 / N},
        {"w": START, "v": mf.Normal(mean=np.full(3, 0.5), std=0.1), "b": np.zeros(3)},
        projection={"v": mf.Box(high=0.7)},
    ),
    "perceptron from zero": case(perceptron, INPUT, initial=np.zeros(N)),
    "phase retrieval": case(
        mf.gradient_descent(lambda w, x: ((w @ x) ** 2 - (B @ x) ** 2) ** 2 / 4),
        INPUT,
        0.02 / N,
        SMALL,
    ),
    "Oja, a spike": case(oja, SPIKE, 0.1 / N),
    "Oja, a covariance": case(
        oja,
        mf.Independent(x=mf.MultivariateNormal(mean=0, covariance=SPIKED)),
        0.1 / N,
        observe={"captured": lambda w: w @ SPIKED @ w},
    ),
    "Sanger, one wide input": case(
        sanger,
        mf.Independent(x=mf.Normal(std=np.append(2, np.ones(N - 1)))),
        0.1 / N,
        START[:2],
        {"Q": OVERLAPS["Q"], "first": lambda w: w[:, 0]},
    ),
    "on the sphere": case(normalised, SPIKE, 1),
    "class means": case(
        mf.gradient_descent(lambda w, x, y: np.logaddexp(0, -y * (w @ x))), CLASSES
    ),
    "unit by unit": case(mf.gradient_descent(by_units), initial=START),
    "equal units": case(mf.gradient_descent(by_units), initial=START[[0, 0, 1]]),
    "columns": case(
        lambda w, x, y: np.outer(x, y - x @ w), initial=START.T, observe={"Q": lambda w: w.T @ w}
    ),
    "NLMS": case(LMS.scaled(lambda x: 1 / (x @ x)), gain=0.5),
    "a minibatch": case(LMS.scaled(lambda x: 1 / (x @ x)).minibatch(4), gain=1.5),
    "a minibatch of N": case(LMS.minibatch(N), gain=0.5),
    "momentum": case(LMS.minibatch(2).with_momentum(0.7), gain=0.2 / N),
    "a test as a value": case(ones_or_input),
    "clipped": case(LMS.clipped(2.0)),
    "Langevin": case(LMS.with_noise(mf.Normal())),
    "a schedule": case(LMS, gain=mf.Cosine(1 / N, steps=50, warmup=10)),
    "a uniform start": case(LMS, initial=mf.Uniform(low=np.zeros(N), high=0.3)),
    "a start about a point": case(LMS, initial=mf.Normal(mean=START[1], std=0.1)),
    "an offset": case(
        LMS,
        mf.Independent(x=mf.Normal(mean=np.full(N, 0.2))).derive(y=lambda x: x[0] + x[3]),
        observe={"mean": lambda w: w.mean(), "far": lambda w: np.sum((w - 0.1) ** 2)},
    ),
    "a switching teacher": case(
        mf.rule(lambda w, x, current, *, t: (t[current] - w) @ x * x).bind(t=TEACHERS),
        mf.Independent(mf.MarkovChain([[0.9, 0.1], [0.2, 0.8]]), x=WHITE),
    ),
    "coloured noise": case(
        lambda w, x, y: (y - w @ x) * x,
        mf.Independent(x=WHITE, e=mf.Normal()).filtered("e", a=[1, -0.5], name="y"),
    ),
    "an average": (
        case(LMS)[0].averaged(start=5),
        {"gap": lambda w_average: (w_average - B) @ (w_average - B)},
    ),
}


QUICK = ("momentum", "a schedule", "an offset", "Oja, a covariance")


def assert_alike(reduced, full):
    """Two simulations agree within 4.5 standard errors, and those are small enough to tell."""
    names = [x for x in reduced.data_vars if x.endswith(("_mean", "_variance"))]
    names = [x for x in names if x != "passage_variance"]
    assert names
    for name in names:
        error = np.hypot(*(x[f"{name}_uncertainty"] for x in (reduced, full))) / 2
        assert (abs(reduced[name] - full[name]) <= 4.5 * error + 1e-12).all(), name
        scale = abs(full[name])
        if name.endswith("_mean"):
            scale = np.maximum(scale, np.sqrt(full[name.replace("_mean", "_variance")]))
        assert error.max() <= 0.1 * scale.max()


@pytest.mark.filterwarnings("ignore:.*heavy_tail]$")
@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in CASES])
def test_the_reduced_chain_has_the_law_of_the_full_one(name):
    model, observe = CASES[name]
    methods = {
        "full": simulation(20_000),
        "reduced": mf.OrderParameters(simulation(20_000, seed=1)),
    }
    both = mf.compare(model.evolve, methods, steps=[0, 1, 10, 100], observe=observe)
    reduced = both.sel(propagator="reduced")
    reduced = reduced.drop_vars([k for k, x in reduced.data_vars.items() if x.isnull().all()])
    assert "w_mean" not in reduced
    assert ("v_mean" in reduced) == (name == "ReLU network")
    assert_alike(reduced, both.sel(propagator="full"))


@pytest.mark.parametrize("rows", [slow([3, 3]), slow([0, 0]), [0, 1, 0], slow([0, 1, 1, 0])])
def test_equal_units_stay_equal_although_their_plateau_is_unstable(rows):
    sgd = mf.gradient_descent(
        lambda w, x: (np.tanh(w @ x).sum() - np.tanh(2 * TEACHERS @ x).sum()) ** 2 / 2
    )
    model = mf.Ensemble(sgd, INPUT, 0.5 / N, initial=np.vstack([START, 0 * B])[rows])
    gap = {"gap": lambda w: (w[0] - w[-1]) @ (w[0] - w[-1])}
    run = model.evolve(mf.OrderParameters(simulation(64)), steps=[3000 * N], observe=gap)
    assert run.gap_mean == 0


def saad_and_solla(overlaps):
    """The loss and the drift of the overlaps, for 2 + 2 units g(u) = erf(u / sqrt(2)).

    ``overlaps`` is the covariance C of the fields u of the students, then the teachers. Each factor
    g'(u_i) is a Gaussian weight, which leaves the fields Gaussian with another covariance. Then
    E u_a g(u_b) = sqrt(2 / pi) C_ab / s_b and E g(u_a) g(u_b) = 2 / pi arcsin(C_ab / (s_a s_b)),
    where s_a**2 = 1 + C_aa.
    """
    signs = np.array([-1, -1, 1, 1])  # the error is signs @ g(u)

    def weighted(*units):
        """E(error * u) and E(error**2), each with the factors g'(u_i) of these units."""
        damping = np.eye(4) + overlaps * np.bincount(np.array(units, int), minlength=4)
        weight = (2 / np.pi) ** (len(units) / 2) / np.sqrt(np.linalg.det(damping))
        c = np.linalg.solve(damping, overlaps)
        s = np.sqrt(1 + c.diagonal())
        first = np.sqrt(2 / np.pi) * c @ (signs / s)
        second = 2 / np.pi * signs @ np.arcsin(c / np.outer(s, s)) @ signs
        return weight * first, weight * second

    drift = np.zeros((4, 4))
    drift[:2] = [weighted(i)[0] for i in range(2)]
    drift = drift + drift.T
    for i, k in itertools.product(range(2), repeat=2):
        drift[i, k] += weighted(i, k)[1]
    return weighted()[1] / 2, drift


@pytest.mark.slow
def test_the_ode_of_saad_and_solla():
    size = 10_000
    times = [5, 20, 60]
    model, observe = committee(size)
    run = model.evolve(FLUID, steps=size * np.array(times), observe=observe)
    vectors = np.vstack([COMMITTEE_START, np.eye(2, 4)])
    ode = scipy.integrate.solve_ivp(
        lambda _, x: saad_and_solla(x.reshape(4, 4))[1].ravel(),
        (0, times[-1]),
        (vectors @ vectors.T).ravel(),
        t_eval=times,
        rtol=1e-9,
        atol=1e-12,
    )
    overlaps = ode.y.T.reshape(-1, 4, 4)
    found = [run.loss_mean, run.Q_mean[:, 0, 0], run.R_mean[:, 0, 0]]
    expected = [[saad_and_solla(x)[0] for x in overlaps], overlaps[:, 0, 0], overlaps[:, 0, 2]]
    np.testing.assert_allclose(found, expected, rtol=5e-3)


def lms(size, gain, **options):
    teacher = np.full(size, size**-0.5)
    data = mf.Independent(x=mf.Normal(std=np.ones(size)), e=mf.Normal(std=0.5))
    data = data.derive(y=lambda x, e: teacher @ x + e)
    model = mf.Ensemble(
        options.pop("rule", LMS), data, gain, **{"initial": np.zeros(size), **options}
    )
    return model, {"error": lambda w: (w - teacher) @ (w - teacher), "R": lambda w: w @ teacher}


PULSE = np.where(abs(np.arange(900) - 650) < 50, 1 / 300, 0.0)


OPTIONS = {
    "plain": {"gain": 1 / 300},
    "annealed": {"gain": mf.PowerLaw(1.5, offset=450)},
    "pulse": {"gain": PULSE},
    "minibatch": {"gain": 0.02, "rule": LMS.minibatch(100)},
    "random start": {"gain": 1 / 300, "initial": mf.Normal(std=np.full(300, 0.05))},
    "momentum": {"gain": 0.4 / 300, "rule": LMS.with_momentum(0.5)},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "kind"), [(FLUID, x) for x in OPTIONS] + [(GAUSSIAN, x) for x in list(OPTIONS)[2:5]]
)
def test_theory_is_within_its_uncertainty_of_the_exact_moments(method, kind):
    model, observe = lms(300, **OPTIONS[kind])
    square = {"square": lambda w: observe["R"](w) ** 2}
    run = model.evolve(method, steps=[0, 300, 900], observe=observe)
    exact = model.evolve(mf.ExactMoments(), steps=run.step, observe=observe | square, keep=())
    exact["R_variance"] = exact.square_mean - exact.R_mean**2
    names = ["error_mean", "R_mean"]
    if method is GAUSSIAN:
        names.append("R_variance")
    for name in names:
        np.testing.assert_allclose(run[name], exact[name], rtol=0.03, atol=1e-12)
        assert (abs(run[name] - exact[name]) <= run[f"{name}_uncertainty"] + 1e-12).all(), name


@pytest.mark.parametrize(
    "method", [FLUID, slow(GAUSSIAN), slow(mf.OrderParameters(simulation(500)))]
)
def test_the_stationary_error_of_lms(method):
    """It is a N s**2 / (2 - a (N + 2)), for the gain a and the label noise s."""
    model, observe = lms(200, 1 / 200)
    law = model.stationary(method, observe=observe, bins={"R": 8})
    assert abs(law.error_mean - 0.25 / (2 - 202 / 200)) <= 2 * law.error_mean_uncertainty < 0.01
    assert law.probability.sum() > 0.99


@pytest.mark.slow
def test_the_fluctuations_of_a_committee():
    model, observe = committee(500)
    request = {"steps": [500], "observe": {"R": observe["R"]}}
    theory = model.evolve(GAUSSIAN, **request)
    sampled = model.evolve(mf.OrderParameters(simulation(8000)), **request)
    np.testing.assert_allclose(theory.R_variance, sampled.R_variance, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.FluidLimit, mf.PerturbativeOU])
def test_the_perceptron_follows_its_textbook_ode(method):
    """Its drift vanishes at the teacher, to which no stride of the mean path may jump."""

    def drift(_, overlaps):
        r, q = overlaps
        cosine = r / q**0.5
        density = (2 * np.pi) ** -0.5
        return (1 - cosine) * density, 2 * (r - q**0.5) * density + np.arccos(cosine) / np.pi

    size = 1000
    teacher, start = np.eye(2, size)
    rule = mf.rule(lambda w, x: (np.sign(teacher @ x) - np.sign(w @ x)) / 2 * x)
    data = mf.Independent(x=mf.Normal(std=np.ones(size)))
    run = mf.Ensemble(rule, data, 1 / size, initial=start).evolve(
        mf.OrderParameters(method(cross_check=False)),
        steps=[size, 20 * size],
        observe={"R": lambda w: w @ teacher, "Q": lambda w: w @ w},
    )
    ode = scipy.integrate.solve_ivp(drift, (0, 20), [0, 1], t_eval=[1, 20], rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose([run.R_mean, run.Q_mean], ode.y, rtol=1 / size)


def test_a_refusal_on_the_chain_names_a_remedy_that_exists():
    model = CASES["Oja, a spike"][0].replace(initial=SMALL)
    with pytest.raises(mf.UnsupportedError, match=r"Use OrderParameters\(MonteCarlo\(\)\)\."):
        model.stationary(GAUSSIAN, observe={"m": lambda w: w @ B})


def test_the_ode_warns_that_it_stays_on_a_saddle():
    model, _ = CASES["Oja, a spike"]
    with warns("uncertain"):
        run = model.replace(initial=SMALL).evolve(
            FLUID, steps=[1000], observe={"m": lambda w: (w @ B) ** 2}
        )
    assert run.m_mean < 1e-6 < 0.5 < run.m_mean_uncertainty


def test_a_first_passage_paths_and_the_covariance_of_small_parts(tmp_path):
    model, _ = CASES["ReLU network"]
    reduced = mf.OrderParameters(simulation(paths=2, seed=1))
    linear, observe = lms(N, 0.02)
    request = {"observe": observe, "leaves": {"R": (-1, 0.5)}, "steps": [999]}
    methods = mf.OrderParameters(simulation(16_000, seed=1)), simulation()
    assert_alike(*(linear.first_passage(x, **request) for x in methods))
    run = model.evolve(reduced, steps=[9], covariance=True, bins={"v_0": 5})
    assert run.component.values.tolist() == ["v_0", "v_1", "v_2", "b_0", "b_1", "b_2"]
    np.testing.assert_allclose(run.covariance[0].values.diagonal()[3:], run.b_variance[0])
    assert run.v_paths.shape == (1, 2, 3)
    assert json.loads(run.runs)[0]["components"] == 6 + 6 + 6
    run.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "run.nc"), run)


def test_a_sweep_over_the_size():
    def error(size):
        model, observe = lms(size, 1 / size)
        return model.stationary(FLUID, observe=observe)

    found = mf.sweep(error, {"size": [100, 100_000]})
    gap = abs(found.error_mean - 0.25 / (1 - 2 / found["size"]))
    assert (gap < found.error_mean_uncertainty).all()
    assert (found.error_mean_uncertainty < 1 / found["size"]).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (case(LMS.signed()), r"sign\(.*not linear"),
        (case(lambda w, x, y: (y - w @ x) * x - w**3), "entry by entry"),
        (case(lambda w, x, y: (y - w @ x) * x * w), "entry by entry"),
        (case(lambda w, x, y: (y - w @ x) * x[::-1]), "order"),
        (case(lambda w, x, y: (y - w @ x) * np.roll(x, 1)), "entries"),
        (case(lambda w, x, y: (y - w @ x) * np.cumsum(x)), "mixes"),
        (case(lambda w, x, y: (y - w @ x) * x * x.max()), "no inner product"),
        (case(LMS.adam()), "entry"),
        (case(first_two_fixed), "writes to single entries"),
        (
            case(
                oja,
                mf.Independent(z=mf.Normal(std=np.ones(N - 1))).derive(x=lambda z: np.append(z, 1)),
            ),
            "joins",
        ),
        (case(LMS.random_coordinate()), "rotated"),
        (case(LMS.preconditioned(np.eye(N) + np.tri(N))), "rotated"),
        (case(oja, mf.Independent(x=mf.Normal(std=np.linspace(1, 2, N)))), "entry by entry"),
        (case(oja, mf.Independent(x=mf.Uniform(low=-np.ones(N)))), "normal numbers"),
        (case(oja, mf.Empirical({"x": START})), "no white Gaussian input"),
        (case(oja, mf.Independent(u=mf.Normal()).delay_line("u", taps=N, name="x")), "normal"),
        (case(LMS, projection=mf.Box(low=0)), "Box"),
        (case(LMS, observe={"first": lambda w: w[0]}), "single entries"),
        (case(LMS, observe={"l1": lambda w: abs(w).sum()}), r"abs\(w\)"),
        (case(LMS, observe={"all": lambda w: 2 * w}), "entry for each input"),
        (case(LMS, observe={}), "nothing to report"),
        (case(mf.gradient_descent(by_units), initial=START[[0, 0, 1]] + 1e-8 * START), "apart"),
        (case(LMS, mf.Independent(x=mf.Normal(), y=mf.Normal()), initial=0, observe={}), "many"),
    ],
)
def test_what_does_not_reduce_is_refused(model, message):
    with pytest.raises(mf.UnsupportedError, match=message):
        model[0].evolve(FLUID, steps=5, observe=model[1])


@pytest.mark.parametrize(
    "asked", [{"keep": ["w"]}, {"bins": {"w_0": 4}}, {"bins": {"w_0": [0, 1]}}]
)
def test_a_large_part_is_not_reported(asked):
    with pytest.raises(mf.UnsupportedError, match="large part"):
        CASES["NLMS"][0].evolve(FLUID, steps=5, observe=OVERLAPS, **asked)


@pytest.mark.parametrize("method", [mf.ExactMoments(), mf.Auto()])
def test_only_some_methods_run_on_the_chain(method):
    with pytest.raises(mf.ModelError, match="FluidLimit"):
        mf.OrderParameters(method)


@pytest.mark.parametrize("freedom", [5, 15, 10**5])
def test_a_chi_square_from_a_normal_number(freedom):
    z = np.linspace(0, 7, 99)
    law = scipy.stats.chi2(freedom)
    for side, quantile in ((-1, law.ppf), (1, law.isf)):
        expected = quantile(scipy.special.ndtr(-z))
        np.testing.assert_allclose(chi_square(freedom).from_normal(side * z), expected, rtol=1e-9)


def random_network(seed):
    """Units, activation, minibatch, decay and noise are all drawn."""
    rng = np.random.default_rng(seed)
    units = rng.integers(1, 4)
    batch = rng.choice([1, 1, 3])
    decay = rng.uniform(0, 0.2)
    activation = [np.tanh, np.sin, abs, scipy.special.expit][seed % 4]
    heights = rng.uniform(-1, 1, units) / units**0.5

    def loss(w, x, y):
        return (heights @ activation(w @ x) - y) ** 2 / 2 + decay * np.sum(w**2)

    rule = mf.gradient_descent(loss).minibatch(batch)
    return case(rule, gain=rng.uniform(0.1, 0.5) / N, initial=START[:units])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_random_network(seed):
    model, observe = random_network(seed)
    request = {"steps": [5, 60], "observe": observe, "keep": ()}
    reduced = model.evolve(mf.OrderParameters(simulation(10_000, seed=1)), **request)
    assert_alike(reduced, model.evolve(simulation(10_000), **request))


def test_the_gaussian_warns_of_an_observable_that_lives_in_its_tail():
    model, observe = lms(40, 0.5 / 40)
    with warns("variance of rare"):
        model.evolve(GAUSSIAN, steps=[160], observe={"rare": lambda w: observe["R"](w) < 0.55})
