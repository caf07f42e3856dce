"""Factorisations, sorting, interpolation and real division, in each reader, against NumPy."""

import itertools

import numpy as np
import pytest

import masterflow as mf
from masterflow._backend.lane_kernel import LaneKernel
from masterflow._backend.loop_kernel import LoopKernel
from masterflow._backend.lowering import lowered
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.scalars import in_scalars, scalar_count
from support import NO_DATA, array_program, model_of, one_step, paths, simulation, warns

linalg = np.linalg


def joined(results):
    return np.concatenate([np.ravel(x) for x in results])


def readings(function, samples):
    """For samples along a first axis, by NumPy, by the loop kernel, and in scalars if it can be."""
    program = array_program(function, samples.shape[1:])
    rows = samples.reshape(len(samples), -1)
    yield evaluate_rows(program, rows)
    yield one_step(LoopKernel, program, rows)
    if scalar_count(program) < 3000:
        yield one_step(LaneKernel, in_scalars(program), rows)


@np.errstate(all="ignore")
def assert_as_numpy(function, samples, rtol=0, atol=0):
    expected = [np.ravel(function(x.copy())) for x in samples]
    for found in readings(function, samples):
        np.testing.assert_allclose(found, expected, rtol, atol)


FACTORISATIONS = {
    "svd": lambda a: [*linalg.svd(a), *linalg.svd(a, False), linalg.svdvals(a)],
    "qr": lambda a: [*linalg.qr(a), linalg.qr(a, "complete").Q, linalg.qr(a, mode="r")],
    "eigh": lambda a: [*linalg.eigh(a @ a.mT + 1), linalg.eigvalsh(a[..., :1, :1])],
}


@pytest.mark.parametrize(
    "shape",
    [(2, 3, 4), *(pytest.param(x, marks=pytest.mark.slow) for x in [(1, 1), (4, 3), (70, 90)])],
)
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_factors_are_numpys_with_their_signs(name, shape):
    samples = np.random.default_rng(0).normal(size=(3, *shape))
    assert_as_numpy(lambda a: joined(FACTORISATIONS[name](a)), samples, atol=1e-10)


def test_eigh_reads_one_triangle():
    samples = np.random.default_rng(0).normal(size=(3, 4, 4))
    assert_as_numpy(lambda a: joined([*linalg.eigh(a), *linalg.eigh(a, "U")]), samples, atol=1e-13)


def test_determinants():
    samples = np.random.default_rng(0).normal(size=(9, 2, 4, 4))
    samples[0, 0, 1] = 0  # a singular one is no failure
    samples[1] *= 1e100  # the determinant overflows, and its logarithm does not
    assert_as_numpy(lambda a: joined([linalg.det(a), *linalg.slogdet(a)]), samples, rtol=1e-12)


@pytest.mark.parametrize("name", ["svd", "eigh", "qr", "slogdet"])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(name, capfd):
    samples = np.random.default_rng(0).normal(size=(3, 3, 3))
    samples[0, 1, 0] = np.inf
    samples[2, 2, 1] = np.nan
    for found in readings(lambda a: getattr(linalg, name)(a)[1], samples):
        assert np.isnan(found).any(axis=1).tolist() == [True, False, True]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["svd", "eigh", "qr"])
def test_a_failure_is_warned_of_even_if_it_is_only_compared(name):
    def rule(w):
        factor = getattr(linalg, name)(np.diag(np.exp(w)))[1]
        return np.where(factor.max() > 0, 400.0, 0.0) * np.ones(2)

    with warns("diverge|finite"):
        run = model_of(rule, NO_DATA, 1, np.zeros(2)).evolve(simulation(2), steps=3)
    assert run.diverged.values.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("name", ["svd", "eigh", "qr"])
def test_a_loss_is_refused_a_factorisation_of_the_state_by_name(name):
    factorise = getattr(linalg, name)
    with pytest.raises(mf.ModelError, match=f"differentiated.*np.linalg.{name}"):
        mf.gradient_descent(lambda w: factorise(w)[1].sum())(w=np.eye(2))
    of_data = mf.gradient_descent(lambda w, x: w * factorise(x)[1].sum())
    assert of_data(w=1, x=np.eye(2)) == pytest.approx(-factorise(np.eye(2))[1].sum())


def in_place(a):
    a = a.copy()
    a[1:].sort(axis=0)
    return a


@pytest.mark.parametrize("n", [1, 2, 5, pytest.param(100, marks=pytest.mark.slow)])
def test_sorting_with_ties_and_nan(n):
    rng = np.random.default_rng(n)
    samples = rng.normal(size=(24, 2, n))
    samples[8:] = rng.choice([-np.inf, -1, 0, 0, 2, 2, 3], (16, 2, n))
    samples[16:][rng.random((8, 2, n)) < 0.2] = np.nan

    def ordered(a):
        order = np.argsort(a, kind="stable")
        medians = np.median(a, axis=-1), np.median(a, keepdims=True), np.median(a, (0,))
        gathered = np.take_along_axis(a, order[::-1], -1)
        return joined(
            [np.sort(a), order, a.argsort(0, stable=True), in_place(a), gathered, *medians]
        )

    assert_as_numpy(ordered, samples)
    assert_as_numpy(lambda a: np.sort(a, axis=None), samples)


def test_argsort_compiles_whatever_numpy_does_with_ties():
    start = np.random.default_rng(0).integers(3, size=200) * 1.0
    model = model_of(lambda w: np.argsort(w) - w, NO_DATA, 1, start)
    np.testing.assert_array_equal(paths(model, [1])[0, 0], np.argsort(start, stable=True))


@pytest.mark.parametrize("knots", [1, 2, 5, 200])
def test_interpolation(knots):
    rng = np.random.default_rng(knots)
    xp = np.sort(rng.normal(size=knots))
    xp[2:4] = xp[2:3]  # a jump
    fp = rng.normal(size=knots)
    x = np.concatenate([xp[:9], xp[-1:], [np.inf, -np.inf], rng.normal(0, 2, 50)])
    x = np.append(x, [np.nan] if knots > 1 else [])[:, None]
    assert_as_numpy(lambda x: np.interp(x, xp, fp), x, atol=1e-14)
    assert_as_numpy(lambda x: np.interp(x[0], xp, fp, -7, right=x[0]), x, atol=1e-14)


SPECIAL = [0.0, -0.0, 0.1, -0.1, 1, -1, 0.3, 3, -7.5, 1e-20, -1e-20, 2 * np.pi, 1e6 + 0.1]


@pytest.mark.parametrize(
    ("function", "more", "rtol"),
    [
        (np.remainder, [np.nan], 2e-16),
        (np.floor_divide, [np.nan], 2e-16),
        (np.hypot, [1e300, -1e-300, np.inf], 1e-15),
        (np.arctan2, [1e300, -1e-300, np.inf, -np.inf, np.nan], 1e-15),
    ],
)
def test_functions_of_two_reals(function, more, rtol):
    pairs = np.array([*itertools.product(SPECIAL + more, repeat=2)])
    pairs = np.vstack([pairs, np.random.default_rng(0).normal(0, [50, 1], (500, 2))])
    if function is np.remainder:  # which is exact while the quotient can be
        pairs = pairs[~(abs(pairs[:, 0]) > 2**53 * abs(pairs[:, 1])) | (pairs[:, 1] == 0)]
    assert_as_numpy(lambda x: function(x[0], x[1]), pairs, rtol)


def test_tenths_are_divided_as_in_numpy():
    tenths = np.arange(-80, 80).reshape(2, -1) / 10
    assert_as_numpy(lambda x: joined([x // 0.1, x % 0.1, x % -0.3]), tenths, 2e-16)


KNOTS = np.array([-1.0, 0.0, 0.5, 2.0])
WEIGHTS = np.arange(9.0).reshape(3, 3) ** 2 / 9


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: linalg.det(w) ** 2,
        lambda w: linalg.det(np.stack([w, w * w])) @ [1, 2],
        lambda w: linalg.slogdet(w).sign * linalg.slogdet(w + 1)[1],
        lambda w: np.sum(np.sort(w, axis=0) * WEIGHTS),
        lambda w: np.median(w) ** 2 + np.median(w[:2], axis=0) @ w[2],
        lambda w: np.sum(np.take_along_axis(w, np.argsort(w * w), 1) * WEIGHTS),
        lambda w: np.interp(w, KNOTS, KNOTS**3).sum(),
        lambda w: np.interp(KNOTS, np.cumsum(np.exp(w[0])) - 2, w[1], w[2, 0]) @ KNOTS,
        lambda w: np.hypot(w[0], w[1]) @ w[2],
        lambda w: np.sum(np.arctan2(w, w.T**3 - 0.1) * WEIGHTS),
        lambda w: np.sum(5 * w[0] % w[1] + w[2] * (3 * w[0] // 0.7)),
    ],
)
def test_gradients_against_differences(loss):
    w = np.random.default_rng(1).normal(size=(3, 3))
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [(loss(w - h) - loss(w + h)) / 2e-6 for h in steps]
    rule = mf.gradient_descent(loss)
    np.testing.assert_allclose(rule(w=w).ravel(), expected, 1e-6, 1e-7)
    step = paths(model_of(rule.minibatch(2), NO_DATA, 1, w), [1], members=2)[0, 0] - w
    np.testing.assert_allclose(step.ravel(), expected, 1e-6, 1e-7)


@pytest.mark.parametrize(
    ("loss", "w", "slope"),
    [
        (linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (linalg.det, np.zeros((3, 3)), np.zeros((3, 3))),
        (lambda w: np.sort(w)[-1], [2, 0, 2], [0.5, 0, 0.5]),
        (np.median, [0, 0, 0], [1 / 3] * 3),
        (np.median, [1, 5, 0, 1], [0.5, 0, 0, 0.5]),
        (lambda w: np.hypot(w[0], w[1]), [0, 0], [0, 0]),
        (lambda w: np.arctan2(w[0], w[1]), [2, 0], [0, -0.5]),
        (lambda w: np.arctan2(w[0], w[1]), [0, -2], [-0.5, 0]),
        (lambda w: np.interp(w, [0, 1, 2], [0, 1, 4]).sum(), [0, 1, 2, 3], [0.5, 2, 1.5, 0]),
        (lambda w: np.where(w[0] > 9, linalg.slogdet(0 * np.diag(w))[1], w[1]), [1, 2], [0, 1]),
    ],
)
def test_gradients_at_ties_and_singular_matrices(loss, w, slope):
    rule = mf.gradient_descent(lambda w: loss(w))
    np.testing.assert_allclose(-rule(w=np.array(w, float)), slope, atol=1e-14)


BIG = np.random.default_rng(0).normal(size=(3, 170, 180))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda a: a @ BIG[0].T, 1),
        (lambda a: a.T @ BIG[0] + (BIG[1].T @ a).T, 2),
        (lambda a: a @ a.T @ np.tanh(a), 2),
        (lambda a: np.einsum("ij,klj->kil", a[::-1], BIG), 1),
        (lambda a: -np.sum(-a[:, 0, None, None] * (a[:, :, None] * BIG[0][:, None]), 0), 1),
        (lambda a: a[np.argsort(a[:, 0])] @ BIG[2].T, 1),
        (lambda a: np.tanh(a[:37, :11]) @ BIG[0, :21, :11].T + a[:37, :50] @ a[:50, :21], 0),
        (lambda a: np.einsum("ij,klj->kil", a[:20, :9], BIG[:, :7, :9]), 0),
        (lambda a: np.einsum("kij,kil->kjl", a * BIG, BIG), 0),
        (lambda a: np.sum(np.tanh(a[:, :, None] * BIG[0].T), 1), 0),
    ],
)
def test_products_are_right_in_any_layout_and_large_ones_go_to_blas(function, count):
    steps = lowered(array_program(function, (170, 180)), 0).instructions
    assert sum(x.name == "matmul" for x in steps) == count
    assert_as_numpy(function, np.random.default_rng(1).normal(size=(2, 170, 180)), atol=1e-9)


@pytest.mark.parametrize(
    "rule",
    [
        lambda w: (w @ w) / 3,
        lambda w: np.tanh(BIG[0, :, :170] @ w) + w.T @ BIG[1, :, :170],
        lambda w: (q := BIG[0] @ BIG[1].T * w[0, 0]) + q.T * w,
    ],
)
def test_a_product_is_added_to_the_state_in_place(rule):
    w = BIG[2, :, :170] / 20
    found = paths(model_of(rule, NO_DATA, 0.01, w), [3], members=2)[0, 0]
    for _ in range(3):
        w = w + 0.01 * rule(w)
    np.testing.assert_allclose(found, w, atol=1e-13)


def polar_factor(w):
    u, _, vh = linalg.svd(w[None], full_matrices=False)
    return (u @ vh)[0]


@pytest.mark.parametrize(
    ("drift", "start", "variances"),
    [
        (lambda w: np.sort([1, 2] * w)[::-1] / 4 + [1, -1] - w, [1, -1], [1 / 1.5, 1]),
        (lambda w: polar_factor(w) - (w - [1, 0]), [2, 0], [1 / 2, 1]),
        (lambda w: 1 - np.array([linalg.det(np.diag(w)), w[1]]), [1, 1], [3 / 4, 1 / 2]),
    ],
)
def test_theory_finds_their_slopes(drift, start, variances):
    """By Lyapunov's equation, with a unit noise in each component."""
    data = mf.Independent(x=mf.Normal(mean=[0, 0]))
    law = model_of(lambda w, x: drift(w) + x, data, 1e-3, start).stationary(mf.PerturbativeOU())
    np.testing.assert_allclose(law.w_variance, 1e-3 * np.array(variances), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        lambda w, x: -0.3 * np.arctan2(w + x[0] + 0.5, x[1] - 0.5) - w,
        lambda w, x: (x[0] / 2 + w) % 1.3 - 2 * w,
        lambda w, x: 0.2 - (x[0] + w) // 0.7,
    ],
)
def test_theory_sees_their_jumps(rule):
    model = model_of(rule, mf.Independent(x=mf.Normal(mean=[0, 0])), 0.01)
    theory = model.stationary(mf.PerturbativeOU(cross_check=False))
    sample = model.evolve(simulation(20_000), steps=[1000]).squeeze()
    allowed = theory.w_variance_uncertainty + 4 * sample.w_variance * (2 / 20_000) ** 0.5
    assert abs(theory.w_variance - sample.w_variance) < allowed < 0.1 * sample.w_variance
