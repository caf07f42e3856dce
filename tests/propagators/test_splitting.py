"""`Splitting` against exact times, other methods, and models that would fool it."""

import json
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import masterflow as mf
from support import (
    NOISE,
    assert_mean,
    assert_within_errors,
    clipped_well,
    model_of,
    scalar_lms,
    simulation,
    warns,
)

BELOW_ZERO = {"w": (-np.inf, 0)}
PLANE = mf.Independent(x=mf.Normal(std=np.ones(2)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def splitting(members=1000, **options):
    return mf.Splitting(members=members, **{"seed": 0, "progress": False, **options})


def quartic(gain, noise, size=1):
    """A double well along one random direction, and a plain one across it."""
    u = np.random.default_rng(0).normal(size=size)
    u /= np.linalg.norm(u)
    data = mf.Independent(z=mf.Normal(std=np.full(size, noise)))
    model = model_of(lambda w, z: z - w + u * (2 * (u @ w) - (u @ w) ** 3), data, gain, -u)
    return model, {"leaves": {"x": (-np.inf, 0)}, "observe": {"x": lambda w: u @ w}}


def has_split(result):
    return bool(json.loads(result.runs)[0]["levels"])


def assert_same_time(result, other):
    errors = np.hypot(result.passage_mean_stderr, other.passage_mean_uncertainty / 2)
    assert_within_errors(result.passage_mean, other.passage_mean.item(), errors)


def mean_exit_time(moves, exits):
    """From state 0 of a chain, given the chances of its moves and of leaving.

    States are eliminated without any subtraction (Grassmann, Taksar and Heyman, 1985), so the
    longest times keep their digits.
    """
    times = np.ones(len(exits))
    for k in range(len(exits) - 1, 0, -1):
        visits = moves[:k, k] / (moves[k, :k].sum() + exits[k])
        moves[:k, :k] += np.outer(visits, moves[k, :k])
        exits[:k] += visits * exits[k]
        times[:k] += visits * times[k]
    return times[0] / exits[0]


def quartic_time(gain, noise):
    """From -1 to 0, with the integral over the next state taken by a Gauss rule on (-2.5, 0)."""
    nodes, weights = np.polynomial.legendre.leggauss(300)
    w = np.append(-1, 1.25 * (nodes - 1))
    step = scipy.stats.norm((w + gain * (w - w**3))[:, None], gain * noise)
    return mean_exit_time(step.pdf(w) * np.append(0, 1.25 * weights), step.sf(0)[:, 0])


def clipped_well_time(gain):
    """On the lattice from -1.5 up to 0. Below -1.2 every step goes up."""
    w = gain * np.arange(-round(1.5 / gain), 0)
    up = (1 + np.clip(2 * (w - w**3), -1, 1)) / 2
    moves = np.diag(up[:-1], 1) + np.diag(1 - up[1:], -1)
    order = np.argsort(abs(w + 1))
    return mean_exit_time(moves[np.ix_(order, order)], np.where(w == w[-1], up, 0)[order])


@pytest.mark.parametrize("size", [1, slow(20)])
@pytest.mark.parametrize(
    ("gain", "noise", "decades"), [(0.1, 1, 3), slow(0.1, 0.45, 12), slow(0.05, 0.5, 19)]
)
def test_a_double_well(gain, noise, decades, size):
    model, request = quartic(gain, noise, size)
    time = quartic_time(gain, noise)
    assert int(np.log10(time)) == decades
    assert_mean(model.first_passage(splitting(), **request), "passage", time)


@pytest.mark.parametrize("gain", [1 / 10, slow(1 / 50)])
def test_scores_that_tie_on_a_lattice(gain):
    result = clipped_well(gain).first_passage(splitting(), leaves=BELOW_ZERO)
    assert_mean(result, "passage", clipped_well_time(gain))
    assert abs(result.w_mean) < 1e-12


@pytest.mark.slow
def test_all_figures_agree_with_the_master_equation(tmp_path):
    """The start is near the top, so some leave at once. Both bounds matter."""
    model = model_of(lambda w, x: w - w**3 + 0.7 * x, initial=-0.15)
    request = {"leaves": {"w": (-1.42, 0)}, "steps": [0, 3, 30, 10**5, 10**6]}
    result, exact = (
        model.first_passage(x, **request) for x in (splitting(4000), mf.MasterEquation())
    )
    assert len(json.loads(result.runs)[0]["levels"]) == 2
    for name in ("passage_mean", "w_mean", "w_variance"):
        assert_within_errors(result[name], exact[name], result[f"{name}_uncertainty"] / 2)
    share = 4 * (result.passage_mean_stderr / result.passage_mean).item()
    np.testing.assert_allclose(result.passage_variance, exact.passage_variance, rtol=2 * share)
    np.testing.assert_allclose(result.survival, exact.survival, atol=share / np.e)
    result.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "run.nc"), result)


@pytest.mark.slow
def test_a_coupled_well_in_two_dimensions():
    def rule(w, x):
        return np.array([w[0] - w[0] ** 3 + 0.3 * w[1], 0.3 * (w[0] + 1) - w[1]]) + 0.6 * x

    both = mf.compare(
        model_of(rule, PLANE, initial=[-1, 0]).first_passage,
        [splitting(), mf.MasterEquation(cells=60)],
        leaves={"w_0": (-np.inf, 0)},
    )
    assert_same_time(both.isel(propagator=0), both.isel(propagator=1))


def with_memory(kind):
    well = mf.rule(lambda w, x: w - w**3 + x)
    chain = mf.Independent(mf.MarkovChain([[0.8, 0.2], [0.2, 0.8]]), z=mf.Normal())
    markov = chain.derive(x=lambda current, z: 0.55 * z + 0.3 * (2 * current - 1))
    coloured = mf.Independent(z=mf.Normal()).filtered("z", b=[0.4], a=[1, -0.5], name="x")
    tape = mf.Independent(mf.Trajectory({"y": [0.5, -0.2, -0.3]}), z=mf.Normal())
    return {
        "momentum and a chain": model_of(well.with_momentum(0.5), markov, 0.05, -1),
        "a filter": model_of(well, coloured, 0.1, -1),
        "a record": model_of(well, tape.derive(x=lambda y, z: y + 0.8 * z), 0.1, -1),
        "a wall and a minibatch": model_of(
            well.minibatch(2),
            mf.Independent(x=mf.Normal(std=1.1)),
            0.1,
            -1,
            projection=mf.Box(low=-1),
        ),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["momentum and a chain", "a filter", "a record", "a wall and a minibatch"]
)
def test_it_agrees_with_simulation_where_that_reaches(kind):
    model = with_memory(kind)
    result = model.first_passage(splitting(500), leaves=BELOW_ZERO)
    assert has_split(result)
    assert_same_time(result, model.first_passage(simulation(), leaves=BELOW_ZERO, steps=[10**8]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_sign_rule_against_the_exact_lattice(seed):
    rng = np.random.default_rng(seed)
    slope = rng.uniform(0.8, 2)
    shift = rng.uniform(0, 0.3)
    stay = rng.uniform(0.3, 0.8)
    data = mf.Independent(mf.MarkovChain([[stay, 1 - stay], [1 - stay, stay]]), z=mf.Normal())
    model = model_of(lambda w, z, current: np.sign(z + shift * current - slope * w), data, 1 / 16)
    times = (
        model.first_passage(x, leaves={"w": (-1.2, 1.3)})
        for x in (splitting(400), mf.ExactPiecewise())
    )
    assert_same_time(*times)


def two_channels():
    """The barrier is low only far out along w_1, where the nearness to the bound does not lead."""

    def loss(w, x):
        height = 1 - 0.9 * np.exp(-6 * (w[1] - 1.5) ** 2)
        return height * (w[0] ** 2 - 1) ** 2 / 4 + 0.07 * w[1] ** 2 + 0.4 * x @ w

    return model_of(mf.gradient_descent(loss), PLANE, 0.1, [-1, 0])


@pytest.mark.slow
def test_a_score_that_favours_the_wrong_channel_warns():
    model = two_channels()
    leaves = {"w_0": (-np.inf, 0)}
    with warns("poor_score"):
        misled = model.first_passage(splitting(200), leaves=leaves)
    led = model.first_passage(
        splitting(300, score=lambda w: w[1].clip(max=1.5) + 0.4 * w[0]), leaves=leaves
    )
    assert led.passage_mean < misled.passage_mean / 10
    assert abs(led.w_mean[1] - 1.4) < 0.2


def washboard(tilt):
    return model_of(lambda w, x: tilt - np.sin(2 * np.pi * w) + x, NOISE, 0.02)


def test_a_second_well_on_the_way_is_refused():
    with pytest.raises(mf.ConvergenceError, match=r"trapped near \[(1\.0|0\.9)"):
        washboard(0).first_passage(splitting(100), leaves={"w": (-0.9, 1.5)})


@pytest.mark.slow
def test_a_second_well_behind_the_start_warns():
    with warns("second well"):
        washboard(-0.05).first_passage(splitting(200), leaves={"w": (-np.inf, 0.5)})


@pytest.mark.parametrize(
    "model",
    [
        slow(model_of(lambda w, x: np.tanh(x) - w)),
        model_of(lambda w, x: x - w, projection=mf.Box(high=1)),
        slow(model_of(lambda w, x: 1 - w)),
        slow(model_of(lambda w, x: 0.01 * x - w)),
    ],
    ids=["bounded noise", "a wall", "no noise", "too rare"],
)
def test_an_exit_that_never_comes_is_refused(model):
    with pytest.raises(mf.ConvergenceError, match="No member gets out"):
        model.first_passage(splitting(100), leaves={"w": (-np.inf, 2)})


def test_exits_that_are_not_rare():
    climb = model_of(lambda w, x: 1 + 0 * x, initial=-1)
    result = climb.first_passage(splitting(), leaves=BELOW_ZERO, steps=[9, 10, 10**9])
    assert result.passage_mean == 10
    assert result.survival.values.tolist() == [1, 0, 0]
    assert climb.first_passage(splitting(), leaves={"w": (1, 2)}).passage_mean == 0


@pytest.mark.slow
def test_any_workers_give_the_same_bits():
    model, request = quartic(0.1, 0.6)
    with ProcessPoolExecutor(2) as pool:
        options = {"threads": 1}, {"threads": 3}, {"executor": pool}
        first, *others = (model.first_passage(splitting(200, **x), **request) for x in options)
    for other in others:
        xr.testing.assert_equal(other, first)


@pytest.mark.slow
def test_a_sweep_and_order_parameters():
    def escape(size):
        teacher = np.eye(size)[0]
        data = mf.Independent(x=mf.Normal(std=np.ones(size)), e=mf.Normal())
        model = model_of(lambda w, x, e: (e - w @ x) * x, data, 0.5 / size, np.zeros(size))
        request = {"observe": {"R": lambda w: w @ teacher}, "leaves": {"R": (-np.inf, 0.6)}}
        methods = {"full": splitting(300), "reduced": mf.OrderParameters(splitting(300, seed=1))}
        return mf.compare(model.first_passage, methods, keep=(), **request)

    times = mf.sweep(escape, {"size": [20]}).isel(size=0)
    assert_same_time(times.isel(propagator=0), times.isel(propagator=1))


@pytest.mark.slow
def test_few_members_warn():
    model, request = quartic(0.05, 0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.first_passage(splitting(30), **request)
    assert any("replicas carry" in str(x.message) for x in caught)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schedule": mf.PowerLaw(0.1)}, "gain that varies"),
        ({"data": mf.Reshuffled({"x": [1, -1]})}, "Reshuffled"),
        ({"data": mf.Clock(field="x")}, "Clock"),
        ({"data": mf.Trajectory({"x": [1, -1]}, start=0)}, "start="),
        ({"rule": mf.rule(lambda w, x: x - w).adam()}, "adam"),
    ],
)
def test_a_step_that_depends_on_its_number_is_refused(change, message):
    with pytest.raises(mf.UnsupportedError, match=message):
        model_of(lambda w, x: x - w).replace(**change).first_passage(
            splitting(), leaves={"w": (-1, 1)}
        )


def test_a_bad_score_and_another_verb():
    model, request = quartic(0.1, 0.5, 2)
    with pytest.raises(mf.ModelError, match="one number"):
        model.first_passage(splitting(score=lambda w: w), **request)
    with pytest.raises(mf.UnsupportedError, match="Splitting has no evolve"):
        model.evolve(splitting(), steps=1)


def switching_noise(chance, initial=None):
    chain = mf.MarkovChain([[1 - chance, chance], [chance, 1 - chance]], initial=initial)
    data = mf.Independent(chain, x=mf.Normal())
    return model_of(lambda w, x, current: x * (1 + 0.4 * current) - w, data)


@pytest.mark.slow
def test_regimes_that_outlast_the_exit_are_not_averaged():
    model = switching_noise(5e-5)
    leaves = {"w": (-np.inf, 1.15)}
    exact = model.first_passage(mf.MasterEquation(), leaves=leaves)
    assert_same_time(model.first_passage(splitting(300), leaves=leaves), exact)


@pytest.mark.slow
@pytest.mark.parametrize(("initial", "bound"), [(None, 1.5), (0, 2.5)])
def test_regimes_that_are_too_slow_to_wait_for_warn(initial, bound):
    with warns("data remember"):
        switching_noise(1e-8, initial).first_passage(splitting(200), leaves={"w": (-np.inf, bound)})


@pytest.mark.slow
def test_a_state_that_swings_from_side_to_side_on_its_way_out():
    model = scalar_lms(0.5, input_std=1.0)
    leaves = {"v": (-25, 25)}
    waited = model.first_passage(simulation(1000), leaves=leaves, steps=[10**7])
    assert_same_time(model.first_passage(splitting(300), leaves=leaves), waited)
