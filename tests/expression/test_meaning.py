"""Types, failures and views mean what their author meant, whatever the probes happened to show."""

import dataclasses
import functools
import math
import types

import numpy as np
import pandas as pd
import pytest
import scipy
from scipy.special import log_softmax

import masterflow as mf
from support import NO_DATA, NOISE, assert_mean, coin, model_of, paths, simulation, warns

uncompiled = pytest.mark.filterwarnings("ignore::masterflow.PerformanceWarning")
FIRST = mf.Independent(k=mf.Discrete([0]))


def first_step(rule, data=FIRST, initial=0.0):
    return paths(model_of(rule, data, 1, initial), [1])[0, 0] - initial


TYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "f2", "f4", "g", ">f8"]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_global_of_any_type_is_widened_and_compiles(dtype):
    values = np.array([3, 5, 120], dtype)
    scalar = values[2]

    def rule(w, k):
        return values[k] - values[1] + values[k + 2] ** 3 + scalar * scalar

    exact = -2 + 120**3 + 120**2
    assert first_step(rule) == exact == mf.rule(rule)(w=0.0, k=0)
    assert first_step(mf.gradient_descent(lambda w, k: w * rule(w, k))) == -exact
    assert first_step(lambda w, k: mf.rule(rule)(w=w, k=k)) == exact


SMALL = np.array([3, 5], np.uint8)
SQUARED = np.array([300], np.int16)
LARGE = np.array([60_000])
FRAME = pd.DataFrame({"g": SMALL, "name": ["a", "b"]})
DATASET = FRAME.to_xarray()
RECORDS = FRAME[["g"]].to_records()
NULLABLE = FRAME.g.astype("UInt8")
SPREAD = np.vectorize(lambda k: SMALL[k] - SMALL[1])
FROZEN = types.MappingProxyType({"g": SMALL})


@functools.cache
def cached(k):
    return SMALL[k]


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    values: np.ndarray
    shared = SMALL

    def gap(self, k):
        return self.values[k] - self.last()

    def last(self):
        return self.values[1]


HOLDERS = {"list": [SMALL], "object": Settings(SMALL), "space": types.SimpleNamespace(g=SMALL)}


@pytest.mark.parametrize(
    ("rule", "q"),
    [
        (lambda w, k: SQUARED[k] ** 2, 90_000),
        (lambda w, k: LARGE[k] ** 4, 60_000.0**4),
        (lambda w, k: HOLDERS["list"][0][k] - HOLDERS["space"].g[1], -2),
        (lambda w, k: HOLDERS["object"].gap(k), -2),
        (lambda w, k: Settings.shared[k] - Settings.shared[1], -2),
        (lambda w, k, values=SMALL: values[k] - values[1], -2),
        (lambda w, k: FRAME.g[0] - FRAME.g[1], -2),
        (lambda w, k: DATASET.g.values[0] - DATASET.g.values[1], -2),
        (lambda w, k: RECORDS["g"][0] - RECORDS["g"][1], -2),
        (lambda w, k: NULLABLE[0] - NULLABLE[1], -2),
        (lambda w, k: FROZEN["g"][k] - FROZEN["g"][1], -2),
        (lambda w, k: cached(0) - cached(1), -2),
        (lambda w, k: (SMALL[k] - SMALL[1]) / np.iinfo(np.uint8).max, -2 / 255),
        (lambda w, k: SMALL[k] - SMALL[1] + np.finfo(w.dtype).tiny, -2),
        (lambda w, k: SPREAD(0), -2),
        (lambda w, k: (k < 1).astype(np.float32) + (k < 1).astype(np.int32), 2),
    ],
)
def test_integers_never_wrap(rule, q):
    assert first_step(rule) == q
    with pytest.warns(mf.PerformanceWarning):
        assert first_step(lambda w, k: math.sin(0 * w) + rule(w, k)) == q


def test_the_range_of_a_widened_type_is_refused():
    with pytest.raises(mf.ModelError, match=r"np.iinfo\(np.uint8\)"):
        first_step(lambda w, k: SMALL[k] / np.iinfo(SMALL.dtype).max)


class Activation:
    def slope(self, k):
        return np.sum(SMALL[k])


class Steeper(Activation):
    def slope(self, k):
        return super().slope(k) - 5


def test_a_copied_object_keeps_its_class_and_its_place_as_a_key():
    unit = Steeper()
    weights = {unit: 10, first_log_chance: 100}

    def rule(w, k):
        is_known = isinstance(unit, Activation) and unit in set(weights)
        return is_known * weights.get(unit, 0) * unit.slope(k) + weights.get(first_log_chance, 0)

    assert first_step(rule) == 80 == mf.rule(rule)(w=0.0, k=0)


@uncompiled
def test_what_was_a_truth_value_may_be_a_number():
    data = NOISE.derive(y=lambda x: True if x < 2.5 else 0.25)
    for rule, ends in [(lambda w, y: y * y, {1, 0.0625}), (lambda w, y: y + y, {1, 0.5})]:
        assert set(paths(model_of(rule, data, 1), [1], members=2000)[0]) == ends


@uncompiled
def test_rounding_that_is_asked_for_is_kept():
    assert first_step(lambda w: (w + 0.1).astype(np.float16)) == float(np.float16(0.1))


@uncompiled
@pytest.mark.parametrize("otherwise", [0, pytest.param(False, marks=pytest.mark.slow)])
def test_no_type_is_guessed_from_probes(otherwise):
    data = NOISE.derive(y=lambda x: x if x > 2 else otherwise)
    x = np.linspace(2, 9, 700_001)
    expected = np.trapezoid(abs(x - np.round(x)) * scipy.stats.norm.pdf(x), x)
    run = model_of(lambda w, y: abs(y - np.round(1 * y)), data, 1).evolve(
        simulation(40_000), steps=[1]
    )
    assert_mean(run, "w", expected)
    values = data.sample(2000, seed=0)
    np.testing.assert_array_equal(values.y, np.where(values.x > 2, values.x, 0))


@uncompiled
def test_untraced_integers_and_truth_values_still_serve_as_such():
    data = NOISE.derive(k=lambda x: int(x > 0), on=lambda x: bool(x > 0))
    sgd = mf.gradient_descent(lambda w, k, on: w[2 * k] + w[1] * (~on | ~on))
    ends = paths(model_of(sgd, data, 1, np.zeros(3)), [1])[0]
    assert {tuple(x) for x in ends} == {(-1, -1, 0), (0, 0, -1)}
    assert set(paths(model_of(lambda w, k: [5, 7][k], data, 1), [1])[0]) == {5, 7}


RARE = coin([1.0] * 199 + [-1.0])  # the last is too rare for the probes


@uncompiled
@pytest.mark.parametrize(
    ("rule", "data"),
    [
        (lambda w, x: 1.0 * (np.linalg.cholesky(x * np.eye(2))[0, 0] > 0), RARE),
        (
            lambda w, x: np.where(np.linalg.solve((x + 1) * np.eye(2), np.ones(2))[0] > 0, 1, 2),
            RARE,
        ),
        (lambda w, x: 1.0 * np.argmax(np.linalg.inv((x + 1) * np.eye(2))), RARE),
        (mf.gradient_descent(lambda w, x: w + (np.linalg.cholesky(x * np.eye(2))[0, 0] > 0)), RARE),
        (lambda w, y: 1.0 * (y > 0), NOISE.derive(y=lambda x: math.exp(270 * x))),
        (
            lambda w, past: 1.0 * (past[0] > 0),
            NOISE.derive(u=lambda x: SMALL[(x > 2.6) * 7]).delay_line("u", taps=2, name="past"),
        ),
    ],
)
def test_no_comparison_swallows_a_failure(rule, data, kernel):
    with warns("diverged"):
        run = model_of(rule, data, 1).evolve(simulation(20_000), steps=[1])
    assert 0.002 < run.diverged.item() < 0.008


def test_a_missing_datum_is_no_failure_of_linear_algebra():
    data = NOISE.derive(y=lambda x: np.where(x > 0, np.nan, 2.0))

    def rule(w, y):
        return np.nan_to_num(np.linalg.solve(2 * np.eye(2), np.stack([y, y])))[0]

    assert set(paths(model_of(rule, data, 1), [1])[0]) == {0, 1}


@uncompiled
@pytest.mark.parametrize(
    "arrays",
    [
        lambda m: (a := 2 * m.T, a.ravel()),
        lambda m: (a := 2 * m.T, a.T.ravel()),
        lambda m: (a := np.zeros_like(m.T), a.reshape(-1)),
        lambda m: (a := np.array(m.T), a.ravel()),
        lambda m: (a := m.T.astype(float), a.ravel("F")),
        lambda m: (a := np.concatenate([m.T, m.T]), a.ravel()),
        lambda m: (a := np.where(m.T > 1, m.T, 0), a.ravel()),
        lambda m: (a := m[:, [1, 0]], a.ravel()),
        lambda m: (a := m + np.asfortranarray(np.ones((2, 3))), a.ravel()),
        lambda m: (m, m.conj()[0]),
        lambda m: (m, np.asanyarray(m)[0]),
        lambda m: (m, np.ascontiguousarray(m)[0]),
        lambda m: (np.ascontiguousarray(m), m[0]),
    ],
)
def test_a_write_that_no_probe_shows_goes_where_numpy_puts_it(arrays):
    def rule(w, x):
        array, maybe_view = arrays(w + np.arange(6.0).reshape(2, 3))
        maybe_view[0] += np.where(x < 0, 100, 0)
        return array.sum()

    ends = paths(model_of(rule, RARE, 1), [1], members=2000)
    assert set(ends[0]) == {rule(0.0, 1.0), rule(0.0, -1.0)}


def first_log_chance(w):
    return log_softmax(w)[0]


class Model:
    def __call__(self, w):
        return self.forward(w)

    @staticmethod
    def forward(w):
        return first_log_chance(w)


HELPERS = types.ModuleType("helpers")
HELPERS.f = first_log_chance
TABLE = {"f": first_log_chance, "more": [functools.partial(first_log_chance), Model()]}


@pytest.mark.parametrize(
    "function",
    [
        lambda w: TABLE["f"](w),
        lambda w: TABLE["more"][0](w),
        lambda w: TABLE["more"][1](w),
        lambda w: HELPERS.f(w),
        Model(),
    ],
)
def test_a_helper_compiles_however_it_is_reached(function):
    model = model_of(lambda w: -w, NO_DATA, 0.5, [2.0, 0.0])
    run = model.evolve(simulation(2), steps=[1], observe={"r": function})
    assert run.r_mean.item() == pytest.approx(log_softmax([1.0, 0.0])[0])


def test_a_library_is_blamed_for_what_it_does_inside():
    def rule(w):
        from scipy.special import log_softmax

        return log_softmax(w)

    with pytest.warns(mf.PerformanceWarning, match="function log_softmax of scipy"):
        first_step(rule, NO_DATA, np.zeros(2))
