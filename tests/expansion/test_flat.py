"""The stationary law at a flat minimum, against closed forms and the master equation."""

import math

import numpy as np
import pytest
import xarray as xr
from local_models import flat_floor, product_valley, random_flat

import masterflow as mf
from support import approximate, model_of

pytestmark = approximate
THEORY = mf.PerturbativeOU(cross_check=False)
SQUARE = math.sqrt(2) * math.gamma(3 / 4) / math.gamma(1 / 4)  # E u^2 over the root of the gain
PAIR = mf.Independent(x=mf.Normal(std=np.ones(2)))


def assert_covers(law, name, truth, rel):
    assert abs(law[name] - truth) <= law[f"{name}_uncertainty"] <= rel * abs(truth)


@pytest.mark.parametrize(
    ("size", "start"), [(2, 0), (5, 1e-5), pytest.param(20, 0.1, marks=pytest.mark.slow)]
)
def test_the_default_call_at_a_curved_floor(size, start):
    model, observe = flat_floor(1e-8, size, start)
    law = model.stationary(observe=observe)
    assert_covers(law, "square_mean", SQUARE * 1e-4, 0.01)
    assert_covers(law, "v_mean", SQUARE * 1e-4, 0.01)
    assert_covers(law, "v_variance", (1 - SQUARE**2) * 1e-8, 0.01)


@pytest.mark.parametrize(("centre", "start"), [(0, 1), (0.3, 0)])
def test_a_flatter_minimum(centre, start):
    law = model_of(lambda w, x: x - (w - centre) ** 5, gain=1e-6, initial=start).stationary(THEORY)
    assert_covers(law, "w_variance", 3e-6 ** (1 / 3) * math.gamma(1 / 2) / math.gamma(1 / 6), 1e-3)


def test_momentum_and_a_minibatch_change_only_the_temperature():
    model, observe = flat_floor(1e-9)
    rule = model.rule.minibatch(4).with_momentum(0.9)
    law = model.replace(rule=rule).stationary(THEORY, observe=observe)
    assert_covers(law, "square_mean", SQUARE * math.sqrt(1e-9 * 10 / 4), 0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*coarse_grid]$")
@pytest.mark.parametrize("seed", [0, 4, 8])
def test_every_figure_covers_the_master_equation(seed):
    model, observe = random_flat(seed, 1e-4)
    request = {"observe": observe, "bins": {"slow": np.linspace(-0.15, 0.15, 7)}}
    request["quantiles"] = [0.05, 0.5]
    law = model.stationary(THEORY, **request)
    true = model.stationary(mf.MasterEquation(cross_check=False), **request)
    for name in law:
        if f"{name}_uncertainty" in law:
            allowed = law[f"{name}_uncertainty"] + true[f"{name}_uncertainty"]
            assert (abs(law[name] - true[name]) <= allowed).all(), name
    assert (law.w_variance_uncertainty < 0.1 * law.w_variance).all()


def test_an_observable_that_reads_the_data_is_covered(tmp_path):
    model = model_of(lambda w, x: x - w**3, gain=1e-8)
    law = model.stationary(THEORY, observe={"g": lambda w, x: w**4 * (1 + x**2)})
    assert abs(law.g_mean - 2 * 0.5e-8) <= law.g_mean_uncertainty < 1e-7
    law.to_netcdf(tmp_path / "law.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "law.nc"), law)


@pytest.mark.parametrize(
    "model",
    [
        model_of(lambda w, x: x - w**3, PAIR, 1e-6, [0.1, 0.1]),
        model_of(lambda w, x: np.array([-(w[0] ** 3), x - w[1]]), gain=1e-6, initial=[0.1, 0]),
        product_valley(1e-4, 1),
    ],
    ids=["two flat directions", "no noise along it", "a valley"],
)
def test_other_flat_points_are_refused(model):
    with pytest.raises(mf.UnsupportedError, match="flat direction"):
        model.stationary(THEORY)


def test_a_table_whose_mean_is_0_only_to_rounding():
    rows = np.random.default_rng(0).normal(size=(50, 2))
    rows -= rows.mean(axis=0)
    data = mf.Empirical({"x": rows})
    model = model_of(lambda w, x: x - np.array([w[0] ** 3, w[1]]), data, 1e-8, [0.1, 0])
    far = 5 * math.sqrt(1e-8 * rows[:, 1].var() / 2)
    law = model.stationary(
        THEORY, observe={"square": lambda w: w[0] ** 2, "far": lambda w: w[1] > far}
    )
    assert_covers(law, "square_mean", SQUARE * 1e-4 * rows[:, 0].std(), 0.01)
    assert abs(law.far_mean - math.erfc(5 / 2**0.5) / 2) <= law.far_mean_uncertainty < 1e-4


def test_a_step_below_the_spacing_of_floats():
    law = model_of(lambda w, x: x - (w - 100) ** 3, gain=1e-14).stationary(THEORY)
    assert_covers(law, "w_variance", SQUARE * 1e-7, 0.01)
