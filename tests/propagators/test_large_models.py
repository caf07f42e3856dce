"""Models of real size: both kernels, `keep`, and theory on whole arrays."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import masterflow as mf
from masterflow._backend import choice
from support import NO_DATA, model_of, paths, simulation

pytestmark = pytest.mark.filterwarnings("ignore:A few members")


def white_lms(size, gain):
    data = mf.Independent(x=mf.Normal(mean=np.zeros(size)), noise=mf.Normal())
    data = data.derive(y=lambda x, noise: x.sum() + noise)
    return model_of(mf.rules.lms, data, gain, np.zeros(size))


def test_wide_lms_has_its_exact_learning_curve():
    size = 1000
    gain = 5e-4
    steps = np.arange(0, 601, 50)
    error = {"error": lambda w: (w - 1) @ (w - 1)}
    run = white_lms(size, gain).evolve(simulation(40), steps=steps, observe=error, keep=())
    factor = 1 - 2 * gain + gain**2 * (size + 2)
    floor = gain**2 * size / (1 - factor)
    exact = floor + (size - floor) * factor**steps
    assert (abs(run.error_mean - exact) <= 4 * run.error_mean_stderr + 1e-9).all()
    assert "w_mean" not in run


def everything():
    """Normal, weighted and Markov data, a minibatch, walls, an average and a random start."""
    chain = mf.MarkovChain([[0.3, 0.7], [0.6, 0.4]])
    data = mf.Independent(
        chain, x=mf.Normal(mean=np.zeros(5)), s=mf.Discrete([1, 2], probabilities=[0.25, 0.75])
    )
    rule = mf.rule(lambda w, x, s, current: np.tanh(s * x + current) - w * (w @ w))
    start = mf.Uniform(low=np.zeros(5), high=0.1)
    return mf.Ensemble(
        rule, data, mf.Constant(0.1), initial=start, projection=mf.Box(low=-0.2)
    ).averaged()


@pytest.mark.parametrize(
    ("verb", "asked"),
    [
        ("evolve", {"steps": 300, "bins": {"w_1": np.linspace(-1, 1, 9)}}),
        pytest.param("evolve", {"steps": [0, 7], "covariance": True}, marks=pytest.mark.slow),
        pytest.param(
            "first_passage",
            {"steps": [5, 400], "leaves": {"w_2": (-1, 0.5)}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_both_kernels_follow_the_same_members(verb, asked, monkeypatch):
    runs = []
    for few in (0, 10**9):
        monkeypatch.setattr(choice, "_FEW_MEMBERS", few)
        runs.append(getattr(everything(), verb)(simulation(37), **asked))
    xr.testing.assert_allclose(*runs, rtol=1e-7, atol=1e-12)


def test_the_loop_kernel_gives_the_same_bits_on_any_threads():
    model = white_lms(300, 1e-3)
    runs = [model.evolve(mf.MonteCarlo(members=70, seed=1, threads=n), steps=20) for n in (1, 3)]
    xr.testing.assert_equal(*runs)


def test_a_minibatch_of_a_table_on_the_loop_kernel():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 40))
    y = rng.normal(size=50)
    model = model_of(mf.rules.lms.minibatch(33), mf.Empirical({"x": x, "y": y}), 0.05, np.zeros(40))
    run = model.evolve(simulation(400), steps=[30])
    mean = np.zeros(40)
    for _ in range(30):
        mean += 0.05 * x.T @ (y - x @ mean) / 50
    assert (abs(run.w_mean - mean) < 4.5 * run.w_mean_stderr).all()


def two_parts():
    rule = mf.rule(lambda u, v, x: {"u": x - u, "v": u[:2] - v}, state=("u", "v"))
    return model_of(
        rule, mf.Independent(x=mf.Normal(mean=[1, 2, 3])), 0.05, {"u": np.zeros(3), "v": np.ones(2)}
    )


@pytest.mark.parametrize("method", [simulation(50, paths=2), mf.FluidLimit(), mf.PerturbativeOU()])
@pytest.mark.parametrize("keep", [["v"], pytest.param("u", marks=pytest.mark.slow), ()])
@pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")
def test_keep_drops_parts_and_changes_nothing_else(method, keep):
    asked = {"steps": 12, "observe": {"size": lambda u: u @ u}, "covariance": bool(keep)}
    whole, some = (two_parts().evolve(method, keep=x, **asked) for x in (None, keep))
    assert {x for x in "uv" if f"{x}_mean" in some} == set(keep)
    assert "size_variance" in some
    xr.testing.assert_allclose(*xr.align(some, whole[list(some.data_vars)]), atol=1e-14)


def test_keep_in_the_other_verbs():
    law = two_parts().stationary(simulation(200), keep=["v"], bins={"u_0": 10})
    assert "u_mean" not in law
    assert (abs(law.v_mean - [1, 2]) < 4 * law.v_mean_stderr).all()
    exits = [
        two_parts().first_passage(simulation(20), leaves={"u_0": (-1, 0.7)}, steps=[999], keep=x)
        for x in (None, ())
    ]
    assert exits[0].passage_mean == exits[1].passage_mean
    assert "u_mean" not in exits[1]
    with pytest.raises(mf.ModelError, match=r"'u', 'v'.*got.*'w'"):
        two_parts().evolve(simulation(), steps=1, keep=["w"])


def test_a_write_through_a_row_is_not_lost(kernel):
    def rule(w, s, a):
        change = np.zeros_like(w)
        change[s][a] = 1.0
        return change

    data = mf.Independent(s=mf.Discrete(range(3)), a=mf.Discrete(range(2)))
    assert_array_equal(paths(model_of(rule, data, 1, np.zeros((3, 2))), [9]).sum(axis=(-1, -2)), 9)


def test_the_difference_of_truth_values_is_an_exclusive_or(kernel):
    model = model_of(
        lambda w, x: np.diff(x > 2)[0] - w, mf.Independent(x=mf.Normal(mean=[0, 0])), 1
    )
    run = model.evolve(simulation(20_000), steps=[1])
    p = scipy.special.ndtr(-2)
    assert abs(run.w_mean - 2 * p * (1 - p)) < 4 * run.w_mean_stderr


def test_an_index_past_the_end_is_not_hidden_by_a_comparison(kernel):
    data = mf.Independent(
        x=mf.Normal(), k=mf.Discrete([0, 1, 2], probabilities=[0.5, 0.499, 0.001])
    )
    rule = mf.rule(lambda w, x, k, *, cut: (x > cut[k]) - w).bind(cut=np.array([0.0, 1.0]))
    with pytest.warns(mf.AccuracyWarning, match="out of range"):
        model_of(rule, data).evolve(simulation(), steps=[50])


def test_logarithms_are_exact_at_powers(kernel):
    assert_array_equal(
        paths(model_of(lambda w: 10 ** np.floor(np.log10(w)), NO_DATA, 1, 3), [9]), 30
    )


@pytest.mark.slow
def test_the_flow_and_the_fixed_point_of_a_matrix_of_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(90, 30))
    y = rng.normal(size=(90, 20))
    rule = mf.rule(lambda w, x, y: np.outer(x, y - x @ w))
    model = model_of(rule, mf.Empirical({"x": x, "y": y}), 1e-4, np.zeros((30, 20)))
    best = np.linalg.lstsq(x, y)[0]
    method = mf.FluidLimit(cross_check=False)
    expected = best - scipy.linalg.expm(-x.T @ x / 90) @ best
    assert_allclose(model.evolve(method, steps=[10_000]).w_mean[0], expected, atol=1e-7)
    assert_allclose(model.stationary(method).w_mean, best, atol=1e-10)


@pytest.mark.slow
def test_the_flow_of_a_rule_too_large_for_scalars():
    x = np.random.default_rng(0).normal(size=(4, 200))
    rule = mf.rule(lambda w, x: np.outer(x, x) - w**3 / 10**9 - w)
    run = model_of(rule, mf.Empirical({"x": x}), 1e-3, np.zeros((200, 200))).evolve(
        mf.FluidLimit(cross_check=False), steps=[1000]
    )
    assert_allclose(run.w_mean[0], (1 - np.exp(-1)) * x.T @ x / 4, atol=1e-6)


@pytest.mark.slow
def test_theory_differentiates_linear_algebra():
    matrix = np.array([[2.0, 0.5], [0.5, 1.0]])
    rule = mf.rule(lambda w, x: np.linalg.solve(matrix + np.outer(w, w), x - w))
    model = model_of(rule, mf.Independent(x=mf.Normal(mean=[1, 1])), 0.002, np.zeros(2))
    law = model.stationary(mf.PerturbativeOU(order=0), covariance=True)
    assert_allclose(law.covariance, 0.001 * np.linalg.inv(matrix + 1), rtol=1e-9)


def test_a_product_is_rounded_before_a_root_is_taken(kernel):
    @mf.rule(state=("w", "square", "root"))
    def rule(w, square, root, x):
        return {"w": x, "square": x * x, "root": np.sqrt(square - w * w)}

    data = mf.Independent(x=mf.Normal())
    start = {"w": 0, "square": 0, "root": 0}
    run = model_of(rule, data, 1, start).evolve(simulation(50), steps=[2])
    assert run.root_mean == 0


@pytest.mark.parametrize(
    "size", [1, 2, 7, *(pytest.param(x, marks=pytest.mark.slow) for x in (100, 1001))]
)
def test_a_lone_member_draws_what_it_draws_in_a_crowd(size, monkeypatch):
    model = model_of(
        lambda w, x: x, mf.Independent(x=mf.Normal(mean=np.zeros(size))), 1, np.zeros(size)
    )
    runs = []
    for few in (0, 10**9):
        monkeypatch.setattr(choice, "_FEW_MEMBERS", few)
        monkeypatch.setattr(choice, "_SHORT", 10**9)
        runs.append(model.evolve(simulation(2, paths=2), steps=[1, 4, 5, 600]).w_paths)
    assert_array_equal(*runs)


@pytest.mark.slow
def test_the_flow_where_a_tensor_grid_would_have_more_nodes_than_a_float_can_count():
    run = white_lms(1030, 1e-4).evolve(mf.FluidLimit(cross_check=False), steps=[5000])
    assert_allclose(run.w_mean, 1 - np.exp(-0.5), rtol=1e-6)


@pytest.mark.slow
def test_a_wide_flow_warns_of_noise_that_explodes_before_its_first_recorded_step():
    with pytest.warns(mf.AccuracyWarning, match="any amount"):
        run = white_lms(520, 0.008).evolve(mf.FluidLimit(), steps=[10_000])
    assert np.isinf(run.w_mean_uncertainty).all()


@pytest.mark.parametrize("members", [1, 2, 4])
def test_few_members_give_the_stationary_variance(members):
    gain = 0.003
    data = mf.Independent(x=mf.Normal(mean=np.zeros(40)))
    law = model_of(lambda w, x: x - w, data, gain, np.zeros(40)).stationary(simulation(members))
    ratios = law.w_variance / (gain / (2 - gain))
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(40) < 0.1
