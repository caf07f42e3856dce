"""What users write: compiled where that is promised, and right on either route."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats

import masterflow as mf
from masterflow._expression import tracing
from support import NO_DATA, coin, model_of, paths, relaxation, simulation

TABLE = np.arange(12.0).reshape(4, 3) / 10
ROWS = {
    "x": np.random.default_rng(0).normal(size=(5, 3)),
    "i": [0, 2, -1, 1, 1],
    "on": [True] * 3 + [False] * 2,
}
START = np.array([0.3, -0.2, 0.5])


def filled(w, x, i):
    q = np.zeros_like(w)
    q[i] += x[0] - w[i]
    q[1:] -= 0.1 * w[:2]
    return q


def in_place(w, x):
    x /= np.linalg.norm(x)
    total = w[0]
    total += 1.0
    return x - w * total


def assert_follows_the_function(function, **parameters):
    """Each member is compared with a plain loop over the same rows."""
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    model = model_of(mf.rule(function).bind(**parameters), mf.Trajectory(ROWS), 0.1, START)
    ends = []
    for first in range(5):
        w = START
        for n in range(first, first + 7):
            row = {name: np.array(ROWS[name])[n % 5] for name in names}
            w = w + 0.1 * np.asarray(function(w.copy(), **row, **parameters))
        ends.append(w)
    for end in paths(model, [7])[0]:
        assert abs(end - ends).max(axis=1).min() < 1e-13


@pytest.mark.parametrize(
    "function",
    [
        filled,
        in_place,
        lambda w, x: (x[0] - w[0], 1, w[1] * x[2]),
        lambda w, x: [x[0], -w[1], 0.0],
        lambda w, x: np.tanh(np.array([w[0], x[1], w @ x])) - np.array([w, x]).sum(axis=0),
        lambda w, x: np.outer(x, x).dot(w) - w.T @ np.outer(w, x) * np.linalg.norm(w, 1),
        lambda w, x: np.linalg.norm(np.vstack([w, x]), axis=0) - np.mean(np.outer(w, x), axis=1),
        lambda w, x: x.clip(-0.5, None) - np.clip(w, min=0) + np.roll(w, 1) ** 3 - x.std(),
        lambda w, x: (
            np.diag(np.tril(np.multiply.outer(w, x))) + np.cumsum(x) - w.reshape(3, 1).ravel()
        ),
        lambda w, x: np.exp(w) / np.exp(w).sum() - np.heaviside(x, 0.5) + np.sinh(w) / np.cosh(x),
        lambda w, x: np.where(np.any(x > 1) | (w[0] < 0), x, -w) + ((x > 0) * (w > 0)),
        lambda w, x: np.hstack([w[-1], np.diff(x)]) + np.sum(x > 0) * np.sign(w).astype(float),
        lambda w, x, i: (np.arange(3) == i) * (x.max() - w[i]),
        lambda w, x, i: np.outer(w, x)[i] + np.outer(w, x)[:, i] - np.outer(x, w)[i, i - 1],
        lambda w, x, on: np.where(~on, x, -w) + on * 2,
    ],
)
@pytest.mark.parametrize(
    "kernel", ["lanes", pytest.param("loops", marks=pytest.mark.slow)], indirect=True
)
def test_compiled_idioms(function, kernel):
    assert_follows_the_function(function)


def test_parameters_can_be_indexed_and_used_as_plain_values():
    def rule(w, i, *, table, power, options):
        scale = math.sqrt(power) if options["root"] else power
        return (
            table[i]
            - table[i, 0] * w**power
            + scale * np.linalg.inv(table.T @ table + np.eye(3))[i]
        )

    assert_follows_the_function(rule, table=TABLE, power=3, options={"root": True})


def branching(w, x):
    if x[0] > 0:
        return x - w
    return -2 * w


def swallowing(w, x):
    try:
        return float(x[0]) - w
    except Exception:
        return -w


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branching, r"Python `if`.*if x\[0\] > 0"),
        (swallowing, "conversion to a Python number"),
        (lambda w, x: math.tanh(x[0]) - w, "math.tanh"),
        (lambda w, x: scipy.special.j0(x - w), "j0"),
        (lambda w, x: scipy.stats.norm.cdf(x - w), "norm.cdf"),
        (lambda w, x: np.linalg.pinv(np.outer(x, x))[0] - w, "pinv"),
        (lambda w, i: TABLE.tolist()[i] - w, "parameter.*derive"),
        (lambda w, x: x - w if isinstance(w, np.ndarray) else x, "other numbers"),
        (lambda w, x: w * np.sum(x[x > 0]), "mask"),
        (lambda w, x: np.cumsum([x[0] > 9, x[1] > 9, x[2] > 9]) - w, "truth values in a list"),
    ],
)
def test_any_other_function_runs_with_one_warning(function, cause):
    with pytest.warns(mf.PerformanceWarning, match=cause) as caught:
        assert_follows_the_function(function)
    assert len(caught) == 1
    assert caught[0].filename.endswith("support.py")


def test_the_graph_does_not_grow_with_the_arrays():
    def nodes(size):
        data = mf.Independent(x=mf.Normal(mean=np.zeros(size)))
        rule = mf.rule(lambda w, x: np.outer(np.tanh(w @ x), x) - w).minibatch(size)
        problem = model_of(rule, data, initial=np.zeros((size, size)))._problem()
        return len(problem.increment_graph.program.instructions)

    assert nodes(3) == nodes(100)


def test_a_huge_python_loop_stops_tracing(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_OPERATIONS", 100)
    model = model_of(lambda w, x: [x - own for own in w], initial=np.zeros(150))
    with pytest.warns(mf.PerformanceWarning, match="100 operations"):
        huge = paths(model, 3)
    np.testing.assert_allclose(huge[..., 0], paths(relaxation(), 3), atol=1e-14)


def test_both_routes_use_the_same_random_numbers():
    data = mf.Independent(
        mf.MarkovChain([[0.3, 0.7], [0.6, 0.4]]), x=mf.Normal(), t=scipy.stats.t(5)
    )
    fast = model_of(lambda w, x, t, current: np.tanh(x + t + current) - w, data)
    slow = model_of(lambda w, x, t, current: math.tanh(x + t + current) - w, data)
    with pytest.warns(mf.PerformanceWarning):
        np.testing.assert_allclose(paths(slow, 30), paths(fast, 30), atol=1e-14)


def test_untraced_derived_fields_and_observables_share_one_warning():
    data = mf.Independent(z=mf.Normal()).derive(x=lambda z: z if z > 1.5 else 0)
    with pytest.warns(mf.PerformanceWarning, match="'x'.*'size'") as caught:
        run = relaxation(data, 1).evolve(
            simulation(), steps=[1], observe={"size": lambda w: math.fabs(w)}
        )
    assert len(caught) == 1
    assert run.size_mean.item() == pytest.approx(run.w_mean.item())
    assert abs(run.w_mean.item() - scipy.stats.norm.pdf(1.5)) < 4 * run.w_mean_stderr.item()


def test_an_index_out_of_range_is_not_silent():
    data = coin([0] * 999 + [7])  # too rare to be met on construction
    rules = [
        mf.rule(lambda w, x: w[x] * np.ones(2)),
        mf.rule(lambda w, x, *, table: table[x]).bind(table=np.eye(2)),
    ]
    for rule in rules:
        with pytest.warns(mf.AccuracyWarning, match="out of range"):
            model_of(rule, data, initial=[1, 1]).evolve(simulation(), steps=5)


def test_a_rule_that_draws_its_own_numbers_is_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(mf.ModelError, match="two results"):
        model_of(lambda w: rng.normal() - w)


FEATURES = np.array([1.0, 2.0])


def test_a_datum_may_index_an_array_that_the_rule_names():
    """TD(0), with a global, a closure and a default. ExactMoments reads only what is traced."""
    reward = np.array([1, 0])
    names = {3.0: 0.5}

    def value(w, state, features=FEATURES):
        return features[state] * w

    def td(w, current, following):
        discount = names[FEATURES.sum()]  # a sum is still a number, which can be hashed
        error = reward[current] + discount * value(w, following) - value(w, current)
        return error * FEATURES[current]

    model = model_of(td, mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), 0.1)
    bias = model.stationary(mf.ExactMoments()).w_mean - 0.5 / 1.275
    assert bias == pytest.approx(0.1488, abs=5e-5)
    reward = [1, 0]
    with pytest.raises(mf.UnsupportedError, match=r"uncompiled because of .* a list"):
        model.stationary(mf.ExactMoments())


def test_a_changed_global_is_followed():
    target = [1.0]
    model = model_of(lambda w: target[0] - w, gain=1)
    target[0] = 2.0
    assert paths(model, [1]).mean() == 2


def test_sums_of_tests_count_as_numpy_counts_far_from_the_start():
    model = relaxation(NO_DATA.derive(x=lambda: np.full(2, 5.0)), 1, [0, 0])

    def stored(w):
        flags = np.zeros_like(w)
        flags[0], flags[1] = w[0] > 4, w[1] > 4
        return flags[0] + flags[1]

    assert model.evolve(simulation(2), steps=[1], observe={"n": stored}).n_mean == 2
    for function, expected in [
        (lambda w: np.sum([w[0] > 4.5, w[1] > 4.5]), 2),
        (lambda w: (w[0] > 4.5) + (w[1] > 4.5), 1),
        (lambda w: (w > 4.5) @ (w > 4.6), 1),
    ]:
        run = model.evolve(simulation(2), steps=[1], observe={"n": function})
        assert run.n_mean == expected


def test_an_integer_array_truncates_what_is_written_to_it():
    def rule(w, x):
        whole = np.zeros_like(x + 1)
        whole[0] = 0.01 * w
        return 150 + whole[0] - w

    assert paths(model_of(rule, coin([[1, 2]]), 1), [2]).mean() == 151


@pytest.mark.parametrize("draw", [random.random, np.random.random, None])
def test_rare_use_of_a_generator_is_rejected_too(draw):
    rng = np.random.default_rng(0)
    with pytest.raises(mf.ModelError, match="draws random numbers"):
        model_of(lambda w: 1.0 if (draw or rng.random)() < 1e-9 else -w)


GENERATORS = {"numpy": np.random.default_rng(0), "python": random.Random(0)}


def seldom(name):
    return GENERATORS[name].random() < 1e-9


@pytest.mark.parametrize(
    "is_dropped",
    [
        lambda: seldom("numpy"),
        lambda: seldom("python"),
        lambda: random.random() < 1e-9,
        lambda: scipy.stats.bernoulli.rvs(1e-9),
    ],
)
def test_a_helper_that_draws_is_rejected_beside_other_threads(is_dropped):
    with ThreadPoolExecutor(1) as pool, pytest.raises(mf.ModelError, match="draws random numbers"):
        pool.submit(model_of, lambda w: 0.0 if is_dropped() else -w).result()


@pytest.mark.parametrize("period", [2, 8])
def test_a_rule_that_counts_its_calls_is_rejected(period):
    calls = itertools.cycle(range(period))
    with pytest.raises(mf.ModelError, match="two results"):
        model_of(lambda w: next(calls) - w)
