"""A tree of arrays is the same model as its leaves are, when those are separate parts."""

import pickle

import distributed
import numpy as np
import pytest
import xarray as xr
from scipy.special import log_softmax

import masterflow as mf
from support import NO_DATA, NOISE, simulation

RNG = np.random.default_rng(0)
TABLE = mf.Empirical({"x": RNG.normal(size=(30, 4)), "y": RNG.integers(3, size=30)})
A, B, C, D = (RNG.normal(size=shape) / 2 for shape in [(4, 5), 5, (5, 4), (4, 3)])
TREE = {"first": {"w": A, "b": B}, "second": {"w": C}, "out": D}
PARTS = {"p_first_w": A, "p_first_b": B, "p_second_w": C, "p_out": D}


def separate(p_first_w, p_first_b, p_second_w, p_out, x, y):
    return -log_softmax(np.tanh(np.tanh(x @ p_first_w + p_first_b) @ p_second_w) @ p_out)[y]


def loss(p, x, y):
    return separate(p["first"]["w"], p["first"]["b"], p["second"]["w"], p["out"], x, y)


SGD = mf.gradient_descent(loss)
FEW = simulation(3, paths=3)
few_members = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")


def network(rate=0.01):
    return mf.Ensemble(SGD.minibatch(4).adam(), TABLE, rate, initial=TREE)


@few_members
def test_a_network_as_a_tree_has_the_bits_of_separate_parts():
    flat = mf.gradient_descent(separate, state=PARTS).minibatch(4).adam()
    expected = mf.Ensemble(flat, TABLE, 0.01, initial=PARTS).averaged()
    expected = expected.evolve(FEW, steps=9, observe={"loss": separate})
    run = network().averaged().evolve(FEW, steps=9, observe={"loss": loss})
    for leaf in PARTS:
        for added in ("", "_square", "_average"):
            found = run[f"p{added}{leaf[1:]}_paths"]
            np.testing.assert_array_equal(found, expected[f"{leaf}{added}_paths"])
    np.testing.assert_array_equal(run.loss_paths, expected.loss_paths)


def decay(p, x):
    return {"a": {"u": x - p["a"]["u"], "v": -p["a"]["v"]}, "b": p["a"]["u"] - p["b"]}


START = {"a": {"u": 1.0, "v": np.array([2.0, 3.0])}, "b": 4.0}


def linear(schedule=0.1, rule=decay, **options):
    rule = rule if isinstance(rule, mf.UpdateRule) else mf.rule(rule)
    return mf.Ensemble(rule, NOISE, schedule, **{"initial": START} | options)


def kept(run):
    return [x.removesuffix("_mean") for x in run if x.endswith("_mean")]


def test_parts_branches_and_leaves_go_by_name():
    model = linear(dims={"p_a_v": "side"}, coords={"side": ["l", "r"]}).averaged("p_a")
    observe = {"sum": lambda p, p_a, p_b, p_average: p["b"] - p_b + p_a["u"] + p_average["a"]["u"]}
    run = model.evolve(mf.ExactMoments(), steps=2, observe=observe, keep=["p_b", "p_average"])
    assert kept(run) == ["p_b", "p_average_a_u", "p_average_a_v", "sum"]
    assert run.sum_mean[2] == pytest.approx(0.81 + 0.95)
    assert run.p_average_a_v_mean.sel(step=2, side="r") == pytest.approx(2.85)
    assert kept(model.evolve(mf.ExactMoments(), steps=1, keep="p_a")) == ["p_a_u", "p_a_v"]


@pytest.mark.parametrize(
    "schedule",
    [
        {"a": {"u": 0.5, "v": 0.25}, "b": 0.5},
        {"p": {"b": 0.5, "a": {"v": 0.25, "u": 0.5}}},
        {"p_a_v": 0.25, "p": 0.5},
        {"a": 0.25, "a_u": 0.5, "b": 0.5},
    ],
)
def test_the_narrowest_name_gives_the_gain(schedule):
    run = linear(schedule).evolve(mf.ExactMoments(), steps=[1]).squeeze("step")
    assert [run.p_a_u_mean, *run.p_a_v_mean, run.p_b_mean] == [0.5, 1.5, 2.25, 2.5]


def test_a_start_may_name_its_part_and_be_random():
    named = linear(initial={"p": START | {"b": mf.Normal(std=2)}}, projection={"a": mf.Box(low=0)})
    named = pickle.loads(pickle.dumps(named.replace(projection=None)))
    assert named.evolve(mf.ExactMoments(), steps=0).p_b_variance == pytest.approx(4)
    assert named.initial["p"]["a"]["u"] == linear().initial["a"]["u"] == 1
    same_name = mf.Ensemble(mf.rule(lambda w: w), NO_DATA, 0.1, initial={"w": 1, 0: {"w": 2}})
    assert kept(same_name.evolve(mf.FluidLimit(), steps=0)) == ["w_w", "w_0_w"]


def test_a_tree_beside_another_part():
    rule = mf.rule(lambda p, c: {"c": p["a"], "p": {"a": -c}}, state=("p", "c"))
    model = mf.Ensemble(rule, NO_DATA, {"p": 0.5, "c": 0.25}, initial={"c": 1, "p": {"a": 2}})
    run = model.evolve(simulation(2), steps=[1])
    assert (run.p_a_mean.item(), run.c_mean.item()) == (1.5, 1.5)


def test_an_average_follows_a_new_tree():
    model = mf.Ensemble(mf.rule(lambda p: p), NO_DATA, 0, initial={"a": 1}).averaged()
    run = model.replace(initial={"b": 1, "c": 2}).evolve(mf.FluidLimit(), steps=0, keep="p_average")
    assert kept(run) == ["p_average_b", "p_average_c"]


def test_added_trees_keep_the_order_of_the_keys_and_any_key_is_saved(tmp_path):
    start = {"mlp/~/linear": 1, np.int64(0): 2, "fc.bias": 3}
    rule = mf.rule(lambda p: p).with_momentum(part="p_fc.bias").adam(part="p_0")
    model = mf.Ensemble(rule, NO_DATA, 0, initial=start).averaged(["p_0", "p_mlp_~_linear"])
    observe = {"all": lambda p_average: np.stack([*p_average.values()])}
    observe["speeds"] = lambda p_velocity: np.stack([*p_velocity.values()])
    model.evolve(simulation(2), steps=[1], observe=observe).to_netcdf(tmp_path / "keys.nc")
    run = xr.load_dataset(tmp_path / "keys.nc")
    np.testing.assert_allclose([run.all_mean[0], run.speeds_mean[0]], [[1, 2], [0.2, 3]])
    assert run["p_mlp_~_linear_mean"] == 1


def test_the_analysis_tools_take_trees():
    model = linear()
    assert mf.analysis.stability_limit(model, moment="mean", part="p_a") == pytest.approx(2)
    drift = mf.analysis.jump_moments(model, points=START, order=1)
    np.testing.assert_allclose(next(iter(drift.values())).values.ravel(), [-1, -2, -3, -3])
    origin = {"a": {"u": 0, "v": 0}, "b": 0}
    law = model.stationary(mf.PerturbativeOU(about=origin))
    assert law.p_a_u_variance == pytest.approx(0.05)
    far = model.at_infinity("p").evolve(mf.FluidLimit(), steps=[10])
    assert far.p_a_u_mean == pytest.approx(np.exp(-1), rel=1e-5)
    assert "Q_p_b = p_a_u - p_b" in str(model)


def test_a_tree_steers_a_chain():
    chain = mf.ControlledChain(lambda current, p: np.stack([p["a"], 1 - p["a"]]), states=2)
    rule = mf.rule(lambda p, following: {"a": 0.0, "n": following})
    run = mf.Ensemble(rule, chain, 1, initial={"a": 0, "n": 0}).evolve(simulation(2), steps=[5])
    assert run.p_n_mean == 5


def test_direct_calls_take_and_give_trees():
    sample = {"x": RNG.normal(size=4), "y": 1}
    q = SGD(p=TREE, **sample)
    flat = mf.gradient_descent(separate, state=PARTS)(**PARTS, **sample)
    np.testing.assert_array_equal(q["first"]["b"], flat["p_first_b"])
    assert mf.rule(decay)(p={"a": {"u": 1, "v": [2]}, "b": 0}, x=0)["a"]["v"] == [-2]


@pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
def test_a_rule_that_is_not_traced_gets_trees_too():
    model = linear(0.5, lambda p, x: decay(p, 0.0) if p["b"] > 3 else decay(p, 1.0))
    assert model.evolve(simulation(2), steps=2).p_a_u_mean.values.tolist() == [1, 0.5, 0.75]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear(rule=lambda p: {"a": {"u": 0}, "b": 0}), r"p\['a'\]\['v'\] is missing"),
        (lambda: linear(rule=lambda p: p | {"c": 0}), r"p\['c'\] is no array of the state"),
        (lambda: linear(rule=lambda p: 0.0), r"p\['a'\]\['u'\] is missing"),
        (lambda: linear(rule=lambda p: p | {"b": np.ones(2)}), r"shape \(2,\) for .p\['b'\]"),
        (lambda: linear(rule=lambda p: p["c"]), r"p\['a'\]\['u'\] of shape.*KeyError"),
        (lambda: linear(initial=START | {"a_u": 0}), r"p\['a'\]\['u'\] and p\['a_u'\]"),
        (lambda: linear(initial={1: 0, "1": 0}), r"p\[1\] and p\['1'\]"),
        (lambda: linear(initial=START | {"c": {}}), r"p\['c'\] is an empty"),
        (lambda: linear(initial={0.5: 0}), r"whole number; got p\[0.5\]"),
        (lambda: linear(initial={"b": None}), r"initial\['b'\] is None"),
        (lambda: linear(initial={"a": [{"w": 1}]}), r"initial\['a'\] is a list"),
        (lambda: linear(initial={"a": {"u": "one"}}), r"initial\['a'\]\['u'\]"),
        (lambda: linear({"a": 0.1}), r"no value for p\['b'\]"),
        (lambda: linear({"a": 0.1, "c": 0.1}), r"schedule\['c'\]"),
        (lambda: linear(rule=mf.rule(decay).signed(part="p_c")), "'p_a_v'.*got 'p_c'"),
        (lambda: linear(rule=lambda p, *, p_b=0.5: p), "'p_b' is both a leaf.*a parameter"),
        (lambda: linear().averaged("p_c"), "got 'p_c'"),
        (lambda: linear().averaged().averaged("p_b"), "p_average_b"),
        (lambda: linear().evolve(steps=1, keep="a"), "'p_a'"),
        (lambda: linear().evolve(steps=1, observe={"p": lambda p_b: p_b}), "name of a part"),
        (lambda: linear(rule=lambda w, v: w, initial={"w": 0, "v": 0}), r"rule\(state="),
        (
            lambda: linear(rule=mf.rule(lambda p: p).adam(), initial={"square": 0}),
            r"p\['square'\] and p_square",
        ),
    ],
)
def test_a_tree_that_does_not_match_is_refused_with_the_path(make, message):
    with pytest.raises(mf.ModelError, match=message):
        make()


@few_members
def test_compare_sweep_and_netcdf(tmp_path):
    def run(rate):
        methods = [simulation(8), mf.FluidLimit(cross_check=False)]
        model = network(rate).replace(rule=SGD).averaged()
        return mf.compare(model.evolve, methods, steps=[3], keep=["p_first", "p_average_out"])

    swept = mf.sweep(run, {"rate": [0, 0.01]})
    np.testing.assert_allclose(swept.p_average_out_mean.sel(rate=0).squeeze(), [D, D])
    swept.to_netcdf(tmp_path / "tree.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "tree.nc"), swept)


@few_members
@pytest.mark.slow
def test_workers_give_the_same_bits():
    def polar(q):
        u, _, vh = np.linalg.svd(q, full_matrices=False)
        return u @ vh

    model = network().replace(rule=SGD.minibatch(8).transformed(polar, ["p_second", "p_out"]))
    here = model.evolve(simulation(40), steps=5)
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        there = model.evolve(simulation(40, executor=client.get_executor()), steps=5)
    xr.testing.assert_equal(here, there)
