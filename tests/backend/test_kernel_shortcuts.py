"""Sums inside the kernel, and tables addressed by a datum, against plain routes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import masterflow as mf
from masterflow._backend import choice
from support import coin, model_of, paths, relaxation, scalar_lms, simulation


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def both_routes(model, members, **request):
    """Keeping every path makes NumPy do the sums."""
    return (model.evolve(simulation(members, paths=kept), **request) for kept in (0, members))


@pytest.mark.parametrize("members", [slow(1), slow(13), slow(128), 701])
@pytest.mark.parametrize(
    "bins",
    [
        slow({}),
        {"size": 30},
        slow({"size": np.geomspace(1e-6, 3, 40)}),
        slow({"w_0": 1e8 + np.linspace(-1, 1, 9), "w_1": [-np.inf, -0.3, 0, 0.01, np.inf]}),
        slow({"w_1": [-np.inf, np.inf]}),
        slow({"w_1": [0, np.inf]}),
        slow({"root": [-1e308, 0.2, 0.5, 1e308]}),
    ],
)
@pytest.mark.filterwarnings("ignore:A few members", "ignore:The observable root")
def test_sums_in_the_kernel_are_those_of_numpy(members, bins, kernel):
    model = relaxation(mf.Independent(x=mf.Normal(mean=[1e8, 0])), 0.3, [1e8, 0])
    observe = {
        "size": lambda w: w[1] ** 2,
        "root": lambda w: np.sqrt(w[1] if "root" in bins else 4.0),
    }
    fast, plain = both_routes(model, members, steps=60, observe=observe, bins=bins)
    for name in fast.data_vars:
        assert_allclose(
            fast[name], plain[name], rtol=1e-14 if name == "w_mean" else 1e-7, atol=1e-14
        )
    assert_allclose(fast.w_mean, plain.w_paths.mean("member"), rtol=1e-14, atol=1e-14)


@pytest.mark.slow
def test_lattice_points_on_edges_fall_in_the_same_cells(kernel):
    model = model_of(lambda w, x: x, coin([-1, 1]))
    fast, plain = both_routes(model, 500, steps=50, bins={"w": np.linspace(-1, 1, 21)})
    assert_array_equal(fast.probability, plain.probability)
    assert fast.probability[1::2, ::2].sum() == 0


@pytest.mark.slow
def test_divergence_is_the_same_on_both_routes(kernel):
    with pytest.warns(mf.AccuracyWarning) as caught:
        fast, plain = both_routes(scalar_lms(1.0), 300, steps=1500, bins={"v": [-9, 0, 9]})
    messages = [str(x.message) for x in caught]
    assert messages[: len(messages) // 2] == messages[len(messages) // 2 :]
    for name in ("diverged", "probability", "v_mean"):
        assert_allclose(fast[name], plain[name], rtol=1e-9)


STATES = 16
WALK = mf.MarkovChain(np.random.default_rng(0).dirichlet(np.ones(STATES), STATES))


def td(w, current, following):
    q = np.zeros_like(w)
    q[current] = current / STATES + 0.9 * w[following] - w[current]
    return q


def td_by_mask(w, current, following):
    return (np.arange(STATES) == current) * (current + 0.9 * w[following] - w[current])


def q_learning(w, current, following, action):
    q = np.zeros_like(w)
    q[current, action] += np.sin(current + action) + 0.9 * w[following].max() - w[current, action]
    return q


def whole_rows(w, current, following):
    q = np.zeros_like(w)
    q[current] = 1 + 0.5 * w[following - STATES, ::-1] - w[current]
    return q


def two_entries(w, current, following):
    q = np.zeros_like(w)
    q[current] = 1 - w[following]
    q[following] -= w[current]
    return q


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (td, STATES),
        slow(td_by_mask, STATES),
        slow(q_learning, (STATES, 3)),
        slow(whole_rows, (STATES, 2)),
        slow(two_entries, STATES),
    ],
)
@pytest.mark.filterwarnings("ignore:A few members", "ignore:Some data come")
def test_tabular_rules_follow_their_python_loop(rule, shape, kernel):
    """A second part with gain 1 shows the data of each step."""

    @mf.rule(state=("w", "seen"))
    def watched(w, seen, current, following, action):
        data = [current, following, action]
        return {"w": rule(w, *data[: rule.__code__.co_argcount - 1]), "seen": np.stack(data) - seen}

    start = np.random.default_rng(1).normal(size=shape)
    model = model_of(
        watched,
        mf.Independent(WALK, action=mf.Discrete(range(3))),
        {"w": mf.PowerLaw(1, offset=2), "seen": mf.Constant(1)},
        {"w": start, "seen": np.zeros(3)},
    )

    found, seen = (paths(model, 31, name, members=140) for name in ("w", "seen"))
    for member in (0, 139):
        w = start
        for n, data in enumerate(seen[1:, member].astype(int)):
            w = w + rule(w, *data[: rule.__code__.co_argcount - 1]) / (n + 2)
            assert_allclose(found[n + 1, member], w, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [td, lambda w, following: w[following] - w])
def test_an_index_out_of_range_is_a_nan_on_both_kernels(rule, monkeypatch):
    data = mf.Independent(x=mf.Normal(), y=mf.Normal()).derive(
        current=lambda x: np.where(x > 3.7, STATES, 3),
        following=lambda y: np.where(y > 3.7, -STATES - 1, 5),
    )
    model = model_of(rule, data, 0.1, np.ones(STATES))
    found = []
    for fewest in (0, 10**6):
        monkeypatch.setattr(choice, "_FEW_MEMBERS", fewest)
        with pytest.warns(mf.AccuracyWarning, match="indexes out of range"):
            found.append(paths(model, 200, members=256))
    assert_array_equal(
        *(np.where(np.isfinite(x).all(axis=-1)[..., None], x, np.nan) for x in found)
    )
