"""Data that remember, and observables that read them."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import assert_mean, assert_within_errors, simulation

WHITE = mf.Independent(u=mf.Normal())
ROWS = {"x": np.arange(7)}


def seen(data, field, steps, members, batch=None):
    """What each member's rule is given, as (step, member, ...); for a batch, its mean."""
    shape = data.sample(1, seed=0)[field].shape[1:]
    rule = mf.rule(eval(f"lambda w, {field}: {field} - w"))
    model = mf.Ensemble(rule.minibatch(batch) if batch else rule, data, 1, initial=np.zeros(shape))
    return model.evolve(simulation(members, paths=members), steps=steps).w_paths.values[1:]


@pytest.mark.parametrize(
    ("b", "a"), [([2], [1]), ([1, -2, 3], [2]), ([1], [1, -0.9]), scipy.signal.butter(3, 0.2)]
)
@pytest.mark.parametrize(("batch", "members"), [(None, 1), (None, 9), (4, 1), (4, 9)])
def test_a_filter_is_lfilter(b, a, batch, members):
    u = np.random.default_rng(0).normal(size=(24, 2))
    data = mf.Trajectory({"u": u}, start=0).filtered("u", b=b, a=a, name="y")
    expected = scipy.signal.lfilter(b, a, u, axis=0).reshape(-1, batch or 1, 2).mean(axis=1)
    found = seen(data, "y", len(expected), members, batch)
    np.testing.assert_allclose(found[:, -1], expected, atol=1e-12)


@pytest.mark.parametrize("batch", [None, 2, 6])
def test_a_delay_line_behind_a_filter_and_a_function(batch):
    u = np.random.default_rng(0).normal(size=24)
    data = mf.Trajectory({"u": u}, start=0).filtered("u", a=[1, 0.5], name="r")
    data = data.derive(v=lambda r, u: np.tanh(r) + u).delay_line("v", taps=4, name="x")
    v = np.tanh(scipy.signal.lfilter([1], [1, 0.5], u)) + u
    expected = scipy.linalg.toeplitz(v, np.zeros(4)).reshape(-1, batch or 1, 4).mean(axis=1)
    np.testing.assert_allclose(seen(data, "x", len(expected), 2, batch)[:, 0], expected, atol=1e-12)


def test_signals_start_in_their_stationary_law():
    data = mf.Independent(mf.Clock(), u=mf.Normal(mean=1)).filtered("u", a=[1, -0.9], name="y")
    data = data.delay_line("y", taps=30, name="x").derive(ends=lambda x, n: x[::29] + n)
    (first,) = seen(data, "ends", 1, 20_000)
    assert_within_errors(first.mean(axis=0), 10, np.sqrt(1 / 0.19 / 20_000))
    expected = np.array([[1, 0.9**29], [0.9**29, 1]]) / 0.19
    assert_within_errors(np.cov(first.T), expected, np.sqrt(2 / 20_000) / 0.19)


def test_a_line_on_a_random_start_wraps_round_and_keeps_integers():
    lines = mf.Trajectory(ROWS).delay_line("x", taps=3, name="line").sample(9, seed=1).line.values
    assert lines.dtype.kind == "i"
    assert ((lines[0, 0] + np.subtract.outer(range(9), range(3))) % 7 == lines).all()


def test_a_chain_with_a_set_start_keeps_it_beside_a_stationary_filter():
    chain = mf.MarkovChain([[0, 1], [1, 0]], initial=1).filtered("current", a=[1, -0.5], name="z")
    data = mf.Independent(chain, WHITE.filtered("u", b=[1, 1], name="y")).sample(3, seed=0)
    assert data.z.values.tolist() == [1, 0.5, 1.25]
    assert data.y[0] != data.u[0]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: WHITE.filtered("u", a=[1, -1.1], name="y"), mf.ModelError, "unstable"),
        (lambda: WHITE.filtered("u", a=[1, -2, 1], name="y"), mf.ModelError, "unstable"),
        (lambda: WHITE.filtered("u", a=[0, 1], name="y"), mf.ModelError, r"a\[0\]"),
        (lambda: WHITE.filtered("u", b=[], name="y"), mf.ModelError, "coefficients"),
        (lambda: WHITE.filtered("u", a=[1, 1e-9 - 1], name="y"), mf.UnsupportedError, "limit"),
        (lambda: WHITE.filtered("v", name="y"), mf.ModelError, r"\['u'\]"),
        (lambda: WHITE.delay_line("u", taps=2, name="u"), mf.ModelError, "twice"),
        (lambda: WHITE.delay_line("u", taps=0, name="x"), mf.ModelError, "taps"),
        (lambda: mf.Trajectory(ROWS, start=7), mf.ModelError, "below 7"),
        (lambda: mf.ControlledChain(lambda w: w, states=2).sample(1), mf.ModelError, "Ensemble"),
        (lambda: mf.ControlledChain(lambda: [1, 1], states=2).sample(1), mf.ModelError, "sum to 1"),
    ],
)
def test_bad_data(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_sample_is_seeded():
    data = mf.Independent(x=mf.Normal(mean=[0, 9]), t=scipy.stats.t(5))
    drawn = data.sample(5)
    assert drawn.identical(data.sample(5, seed=drawn.seed))
    assert drawn.x.dims == ("step", "x_dim_0")
    assert data.sample(0).x.shape == (0, 2)


def test_a_clock_counts_steps_and_has_no_stationary_law():
    assert seen(mf.Clock(), "n", 3, 2, batch=4)[:, 0].tolist() == [0, 1, 2]
    model = mf.Ensemble(mf.rule(lambda w, n: (n > 10**4) - w), mf.Clock(), 0.1, initial=0)
    with pytest.raises(mf.UnsupportedError, match="Clock has no stationary law"):
        model.stationary(simulation())


@pytest.mark.parametrize("rows", [1, 2, 7, 1000])
def test_reshuffling_visits_each_row_once_an_epoch(rows):
    epochs = seen(mf.Reshuffled({"x": np.arange(rows)}), "x", 3 * rows, 9).T.reshape(-1, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert rows < 1000 or len(np.unique(epochs, axis=0)) == len(epochs)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [3, 14, 21])
def test_a_reshuffled_minibatch_runs_across_epochs(batch):
    counts = batch * seen(mf.Reshuffled({"x": np.eye(7)}), "x", 14, 5, batch).cumsum(axis=0)
    assert np.ptp(counts, axis=2).max() < 1 + 1e-9
    np.testing.assert_allclose(counts[-1], 2 * batch)


@pytest.mark.slow
def test_all_orders_are_equally_likely_and_epochs_are_independent():
    orders = {x: k for k, x in enumerate(itertools.permutations(range(4)))}
    data = mf.Reshuffled({"x": np.arange(4)})
    across = seen(data, "x", 8, 20_000).T.reshape(-1, 2, 4)
    along = data.sample(160_000, seed=0).x.values.reshape(-1, 2, 4)
    for pairs in (across, along):
        cells = [24 * orders[tuple(first)] + orders[tuple(second)] for first, second in pairs]
        assert scipy.stats.chisquare(np.bincount(cells, minlength=576)).pvalue > 1e-4


@pytest.mark.slow
def test_a_reshuffled_sum_has_the_variance_of_sampling_without_replacement():
    x = np.arange(500.0)
    model = mf.Ensemble(mf.rule(lambda w, x: x), mf.Reshuffled({"x": x}), 1, initial=0)
    run = model.evolve(simulation(20_000), steps=[2, 50, 250, 550])
    k = run.step.values % 500
    expected = k * x.var() * (500 - k) / 499
    assert_within_errors(run.w_variance, expected, run.w_variance_uncertainty / 2)


@pytest.mark.slow
def test_reshuffling_holds_no_order():
    data = mf.Reshuffled({"x": np.arange(10.0**5)})
    model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, 0.1, initial=0)
    model.evolve(simulation(2000), steps=3)
    tracemalloc.start()
    model.evolve(simulation(2000), steps=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 10**5 / 10


@pytest.mark.slow
def test_a_stationary_law_averages_over_the_phase_of_an_epoch():
    x = np.repeat([-1.0, 1.0], 100)
    model = mf.Ensemble(mf.rule(lambda w, x: x - w), mf.Reshuffled({"x": x}), 0.01, initial=0)
    run = model.evolve(simulation(20_000), steps=range(1000, 1200, 5))
    law = model.stationary(simulation(2000))
    error = np.hypot(law.w_variance_uncertainty, run.w_variance_uncertainty.mean()) / 2
    assert_within_errors(law.w_variance, run.w_variance.mean(), error)


def test_a_stationary_law_averages_over_a_record_with_a_set_start():
    data = mf.Trajectory({"x": np.arange(300.0)}, start=0)
    law = mf.Ensemble(mf.rule(lambda w, x: x - w), data, 1, initial=0).stationary(simulation())
    assert_mean(law, "w", 149.5)


def switch(current, w):
    return np.where(current == 0, np.array([1 - w, w]), 0.5)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_controlled_chain_follows_the_state(batch):
    rule = mf.rule(lambda w, current, following: (current + following) / 2 - w).minibatch(batch)
    model = mf.Ensemble(rule, mf.ControlledChain(switch, states=2, initial=1), 0.5, initial=0.9)
    members = [(1.0, 0.9, 1)]  # all paths, with their chances
    for _ in range(3):
        moves = []
        for (chance, w, now), path in itertools.product(members, np.ndindex((2,) * batch)):
            pairs = list(itertools.pairwise((now, *path)))
            chance *= np.prod([switch(i, w)[j] for i, j in pairs])
            moves.append((chance, w + 0.5 * (np.mean(pairs) - w), path[-1]))
        members = moves
    expected = sum(chance * w for chance, w, _ in members)
    for observe in (None, {"state": lambda current: current}):
        assert_mean(model.evolve(simulation(50_000), steps=[3], observe=observe), "w", expected)


def test_a_row_that_is_no_law_spoils_its_member():
    chain = mf.ControlledChain(lambda w: np.array([w, 1 - w]), states=2)
    model = mf.Ensemble(mf.rule(lambda w, current: 1 + 0 * current), chain, 0.4, initial=0)
    with pytest.warns(mf.AccuracyWarning, match="NaN"):
        assert model.evolve(simulation(9), steps=4).diverged.values.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("members", [1, 20])
@pytest.mark.parametrize("data", [WHITE, WHITE.filtered("u", a=[1, -0.5], name="y").derive()])
def test_an_observable_sees_the_coming_datum_and_changes_nothing(data, members):
    rule = mf.rule(lambda w, u, y=0: u + y - w)
    model, method = mf.Ensemble(rule, data, 1, initial=0), simulation(members, paths=members)
    observe = {"coming": (lambda u, y: u + y) if "y" in data.fields else lambda u: u}
    run = model.evolve(method, steps=12, observe=observe)
    np.testing.assert_allclose(run.coming_paths[:-1], run.w_paths[1:], atol=1e-14)
    np.testing.assert_allclose(run.w_paths, model.evolve(method, steps=12).w_paths, atol=1e-14)
    tallied = model.evolve(simulation(members), steps=12, observe=observe, keep=())
    np.testing.assert_allclose(tallied.coming_mean, run.coming_mean)


def test_an_observable_sees_the_first_of_a_minibatch_and_keeps_its_defaults():
    rule = mf.rule(lambda w, x: x - w).minibatch(3)
    model = mf.Ensemble(rule, mf.Trajectory(ROWS, start=0), 1, initial=0)
    run = model.evolve(simulation(2), steps=3, observe={"a": lambda x: x, "b": lambda w, x=9: x})
    assert (run.a_mean.values.tolist(), run.b_mean.values.tolist()) == ([0, 3, 6, 2], [9] * 4)


def test_the_other_verbs_read_data_too():
    model = mf.Ensemble(mf.rule(lambda w, u: u - w), WHITE, 0.5, initial=0)
    observe = {"error": lambda w, u: (u - w) ** 2, "datum": lambda u: u}
    law = model.stationary(simulation(), observe=observe, bins={"datum": [-9, 0, 9]})
    assert_mean(law, "error", 4 / 3)
    np.testing.assert_allclose(law.probability, 0.5, atol=0.01)
    leaves = {"datum": (-np.inf, 1)}
    times = model.first_passage(simulation(9000), leaves=leaves, steps=[500], observe=observe)
    chance = scipy.stats.norm.sf(1)
    assert_within_errors(times.passage_mean, 1 / chance - 1, times.passage_mean_stderr)
    assert_mean(times, "datum", scipy.stats.norm.pdf(1) / chance)
