"""Steps of the user's own, wrappers on several arrays, and the manual's optimisers."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power
from scipy.special import log_softmax, softmax

import masterflow as mf
from support import NO_DATA, assert_mean, model_of, simulation

STEPS, GAIN, BATCH = 30, 0.01, 8
LEAVES = "hidden_w", "hidden_b", "out"
MATRICES = 0, 2
pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")  # of few members


@functools.cache
def recipes():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8")
    setup, *blocks = re.findall(r"```python\n(.*?)```", page.partition("## Optimisers")[2], re.S)
    assert max(len([x for x in block.splitlines() if x]) for block in blocks) <= 8
    names = {"np": np, "mf": mf, "log_softmax": log_softmax}
    exec("".join([setup, *blocks[:-1]]), names)
    return names


def gradient(theta, row):
    """Of the loss of one row, by hand."""
    w, b, out = theta
    x, y = (recipes()["table"][k][row % 200] for k in "xy")
    hidden = np.tanh(x @ w + b)
    error = softmax(hidden @ out) - np.eye(3)[y]
    back = out @ error * (1 - hidden**2)
    return [np.outer(x, back), back, np.outer(hidden, error)]


def length(g):
    return np.linalg.norm(np.concatenate([x.ravel() for x in g]))


def clipped(theta, row):
    g = gradient(theta, row)
    return [x * min(1, 0.5 / length(g)) for x in g]


def uphill(theta, row):
    g = gradient(theta, row)
    return gradient([w + 0.05 * x / length(g) for w, x in zip(theta, g, strict=True)], row)


# Each gives what is subtracted, over the gain. AdamW and Lion are as optax documents them.
def plain(k, g, w, memory, t):
    return g


def adam(k, g, w, memory, t):
    m = memory["m"] = 0.9 * memory.get("m", 0) + (1 - 0.9) * g
    v = memory["v"] = 0.999 * memory.get("v", 0) + (1 - 0.999) * g**2
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


def adamw(k, g, w, memory, t):
    return adam(k, g, w, memory, t) + 0.01 * w * (k in MATRICES)


def adagrad(k, g, w, memory, t):
    memory["s"] = memory.get("s", 0) + g**2
    return g / (np.sqrt(memory["s"]) + 1e-10)


def lion(k, g, w, memory, t):
    c = 0.9 * memory.get("m", 0) + (1 - 0.9) * g
    memory["m"] = 0.99 * memory.get("m", 0) + (1 - 0.99) * g
    return np.sign(c) + 0.1 * w


def quintic(s):
    s = s / (np.linalg.norm(s) + 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return s


def muon(k, g, w, memory, t, of_singular_values=quintic):
    if k not in MATRICES:
        return adam(k, g, w, memory, t)
    memory["m"] = 0.95 * memory.get("m", 0) + g
    u, s, vh = np.linalg.svd(g + 0.95 * memory["m"], full_matrices=False)
    return u @ np.diag(of_singular_values(s)) @ vh


def shampoo(k, g, w, memory, t):
    if k not in MATRICES:
        return g
    roots = []
    for side, x in enumerate([g, g.T]):
        memory[side] = memory.get(side, 1e-3 * np.eye(len(x))) + x @ x.T
        roots.append(fractional_matrix_power(memory[side], -0.25))
    return roots[0] @ g @ roots[1]


def looped(update, each=gradient, noise=None):
    start = recipes()["start"]
    theta = [start["hidden"]["w"], start["hidden"]["b"], start["out"]]
    memories = [{}, {}, {}]
    path = [theta]
    for n in range(STEPS):
        samples = [each(theta, BATCH * n + j) for j in range(BATCH)]
        g = [np.mean(x, axis=0) for x in zip(*samples, strict=True)]
        theta = [w - GAIN * update(k, g[k], w, memories[k], n + 1) for k, w in enumerate(theta)]
        theta = [w + noise[k][n] for k, w in enumerate(theta)] if noise else theta
        path.append(theta)
    return [np.array(x) for x in zip(*path, strict=True)]


def simulated(rule, part="p", change=lambda model: model):
    """One member's path. A PerformanceWarning would fail the test, so it is compiled."""
    record = mf.Trajectory(recipes()["table"], start=0)
    model = change(mf.Ensemble(rule, record, GAIN, initial=recipes()["start"]))
    run = model.evolve(simulation(2, paths=1), steps=STEPS, keep=part)
    return [run[f"{part}_{leaf}_paths"].values[:, 0] for leaf in LEAVES]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-9)


LOOPS = {
    "adamw": [adamw],
    "adagrad": [adagrad],
    "lion": [lion],
    "muon": [muon],
    "exact_muon": [functools.partial(muon, of_singular_values=lambda s: 1.0 * (s > 1e-12))],
    "shampoo": [shampoo],
    "sam": [plain, uphill],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_recipe_is_its_papers_loop(name):
    assert_same(simulated(recipes()[name]), looped(*LOOPS[name]))


def test_private_descent_clips_each_example_and_adds_noise_to_the_mean():
    level = mf.rule(lambda p, x, y: recipes()["descent"](p=p, x=x, y=y)).scaled(lambda: 0.0)
    alone = level.minibatch(BATCH).with_noise(mf.Normal(std=1.1 * 0.5 / 8))  # with the same draws
    noise = [np.diff(x, axis=0) for x in simulated(alone)]
    assert noise[0].std() / GAIN == pytest.approx(1.1 * 0.5 / 8, rel=4 / np.sqrt(2 * noise[0].size))
    assert_same(simulated(recipes()["private"]), looped(plain, clipped, noise))


def test_an_average_of_a_tree():
    expected = looped(adamw)
    for path in expected:
        for n, w in enumerate(path[:-1].copy()):
            path[n + 1] = 0.9 * path[n] + 0.1 * w
    found = simulated(recipes()["adamw"], "p_average", lambda x: x.averaged(decay=0.9))
    assert_same(found, expected)


PAIR = mf.rule(lambda a, b: {"a": np.array([2.0, -3.0]), "b": -4.0}, state=("a", "b"))


def stepped(rule, steps=1, **options):
    model = mf.Ensemble(rule, NO_DATA, 1, initial={"a": [1.0, 1.0], "b": 1.0})
    return model.evolve(simulation(**{"members": 2} | options), steps=[steps]).squeeze("step")


@pytest.mark.parametrize(
    ("rule", "q"),
    [
        (PAIR.signed(), [1, -1, -1]),
        (PAIR.signed(part="b"), [2, -3, -1]),
        (PAIR.transformed(np.sign, ["a"]), [1, -1, -4]),
        (PAIR.transformed(lambda g, state, step, scale=2: scale * g + state + step), [5, -5, -7]),
        (PAIR.with_weight_decay(0.5), [1.5, -3.5, -4.5]),
        (PAIR.with_weight_decay(3).signed().with_weight_decay(1, "a"), [-2, -2, -1]),
        (PAIR.scaled(lambda b: b / 2), [1, -1.5, -2]),
        (PAIR.preconditioned(np.eye(3)[::-1]), [-4, -3, 2]),
        (PAIR.with_noise(mf.Discrete([1])), [3, -2, -3]),
        (PAIR.with_momentum(0.5, nesterov=True, part="a").adam(epsilon=0, part="b"), [3, -4.5, -1]),
    ],
)
def test_wrappers_act_on_all_parts_or_on_those_named(rule, q):
    run = stepped(rule)
    np.testing.assert_allclose(np.append(run.a_mean, run.b_mean) - 1, q, atol=1e-15)


def test_a_random_coordinate_is_one_of_all_the_parts():
    run = stepped(PAIR.random_coordinate(), members=4000, paths=50)
    assert np.all(np.sum(run.a_paths.values != 1, axis=1) + (run.b_paths != 1) == 1)
    assert_mean(run, "a", [1 + 2 / 3, 0])


def test_a_memory_starts_at_a_number_or_at_a_function_of_a_random_start():
    def step(q, anchor, count, total):
        return q, {"anchor": anchor, "count": count + 1, "total": total + q.sum()}

    starts = {"anchor": np.copy, "count": 2, "total": lambda w: 0}
    rule = mf.rule(lambda w: np.ones(2)).transformed(step, **starts)
    model = model_of(rule, NO_DATA, 1, mf.Normal(mean=[0, 0]), dims="side")
    run = model.evolve(simulation(5, paths=5), steps=[3]).squeeze("step")
    np.testing.assert_allclose(run.w_anchor_paths, run.w_paths - 3, atol=1e-14)
    assert (run.w_count_mean.values.tolist(), run.w_total_mean) == ([5, 5], 6)
    assert run.w_count_mean.dims == ("side",)
    assert run.w_anchor_mean.dims == ("w_anchor_dim_0",)


@pytest.mark.parametrize(
    ("start", "mean", "variance", "covariance"),
    [(np.square, 1, 2, 0), (np.abs, (2 / np.pi) ** 0.5, 1 - 2 / np.pi, 0), (np.copy, 0, 1, 1)],
)
@pytest.mark.parametrize("method", [mf.Auto(), mf.ExactMoments(), mf.PerturbativeOU()])
def test_theory_takes_any_function_of_a_normal_start(method, start, mean, variance, covariance):
    rule = mf.rule(lambda w: -w).transformed(lambda q, c: (q + c, {"c": c}), c=start)
    run = model_of(rule, NO_DATA, 0.1, mf.Normal()).evolve(method, steps=[5]).squeeze()
    a = 0.9**5  # w(5) = a w(0) + (1 - a) c
    spread = a * a + (1 - a) ** 2 * variance + 2 * a * (1 - a) * covariance
    np.testing.assert_allclose([run.w_mean, run.w_variance], [(1 - a) * mean, spread], atol=1e-6)


def test_theory_reads_what_a_step_computes():
    relax = mf.rule(lambda w, x: x - w)
    own = relax.transformed(lambda q, m: (q + m / 2, {"m": q + m / 2}), m=0)
    exact = 0.1 * 1.5 / (0.5 * (2 * 1.5 - 0.1))  # of the AR(2) process that a heavy ball is
    for method in mf.ExactMoments(), mf.PerturbativeOU():
        found = model_of(own).stationary(method).w_variance
        assert found == model_of(relax.with_momentum(0.5)).stationary(method).w_variance
    assert model_of(own).stationary(mf.ExactMoments()).w_variance == pytest.approx(exact)
    assert mf.analysis.fixed_points(model_of(own)).sizes["component"] == 1
    decayed = model_of(relax.minibatch(4).with_weight_decay(1)).stationary(mf.ExactMoments())
    assert decayed.w_variance == pytest.approx(0.01 / 4 / (1 - 0.8**2))


def test_a_step_that_reads_n_has_no_stationary_law():
    rule = mf.rule(lambda w, x: x - w).transformed(lambda q, step: q / (1 + step))
    assert "Q = Q / (1 + n)" in str(model_of(rule))
    with pytest.raises(mf.UnsupportedError, match="`step`"):
        model_of(rule).stationary(simulation())


def test_a_step_that_is_not_traced_runs_in_python():
    rule = PAIR.transformed(lambda q, m: (q if m.max() < 1 else -q, {"m": m + 1}), m=0)
    with pytest.warns(mf.PerformanceWarning, match="transformed"):
        assert stepped(rule, 3).b_mean == 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PAIR.transformed(np.sign, state=0), "may not be called 'state'"),
        (lambda: PAIR.transformed(np.sign, step=0), "may not be called 'step'"),
        (lambda: PAIR.transformed(3), "function of Q"),
        (lambda: PAIR.transformed(lambda q, m: q), "m=0"),
        (lambda: PAIR.transformed(lambda m, q=1: q, m=0), "Q first"),
        (lambda: PAIR.transformed(lambda q, m: q, m=[0, 0]), "lambda w"),
        (lambda: PAIR.transformed(lambda q, m: q, m=np.nan), "finite"),
        (lambda: PAIR.transformed(lambda q, m: q, m=0), r"keys \['m'\].*no memories"),
        (lambda: PAIR.transformed(lambda q, m: (q, m), m=0), "a mapping such as"),
        (lambda: PAIR.transformed(lambda q: (q, {"m": q})), r"Q alone.*\['m'\]"),
        (lambda: PAIR.transformed(lambda q, m: (q, {"m": q.sum()}), m=0), r"\(\) for 'a_m'"),
        (lambda: PAIR.transformed(lambda q: q.sum()), r"Q of shape \(\) for 'a'"),
        (lambda: PAIR.transformed(lambda q: q[0]), "on 'a'|for 'a'"),
        (lambda: PAIR.transformed(lambda q: q * np.random.default_rng().random()), "random"),
        (lambda: PAIR.transformed(lambda q, m: (q, {"m": q}), m=0).minibatch(2), r"Write \.mini"),
        (lambda: PAIR.adam().with_momentum(part="b"), "b_velocity"),
        (lambda: PAIR.signed(part=[]), "part must be"),
        (lambda: PAIR.with_weight_decay(-1), "at least 0"),
        (lambda: PAIR.preconditioned(np.eye(2)), "'b' has shape.*`part`"),
    ],
)
def test_a_step_that_does_not_fit_is_explained(make, message):
    with pytest.raises(mf.ModelError, match=message):
        stepped(make())


SCALE = np.ones(2)


def test_a_direct_call_sees_a_global_that_has_changed(monkeypatch):
    power = 2
    rule = mf.gradient_descent(lambda w, k: SCALE[k] * w**power)
    assert [rule(w=w, k=0) for w in (1, 2, 3)] == [-2, -4, -6]
    monkeypatch.setitem(globals(), "SCALE", np.array([5.0, 1.0]))
    assert rule(w=0.5, k=0) == -5
    SCALE[0] = 7
    power = 3
    assert rule(w=1, k=0) == -21 == rule(w=1, k=-2)
    with pytest.raises(mf.ModelError, match="IndexError"):
        rule(w=1, k=2)


def test_a_repeated_direct_call_still_shows_an_error():
    rule = mf.gradient_descent(lambda w: np.linalg.inv(w).sum())
    assert rule(w=[[2.0]]).item() == 0.25
    with pytest.raises(mf.ModelError, match="Singular"):
        rule(w=[[0.0]])
