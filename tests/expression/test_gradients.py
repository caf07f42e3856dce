"""Gradients at ties, in branches that are not taken, and where a square overflows."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, logsumexp, softmax

import masterflow as mf
from masterflow._expression.switches import in_sign_form, switches
from masterflow._sources.random_map import RandomMap
from support import NO_DATA, coin, model_of, paths

norm = np.linalg.norm
# The quick run takes one kernel, and the slow run the other.
one_kernel_slow = pytest.mark.parametrize(
    "kernel", ["lanes", pytest.param("loops", marks=pytest.mark.slow)], indirect=True
)


def q_of(loss, w, **data):
    """By a direct call and by one step of a simulation, which must agree."""
    rule = mf.gradient_descent(loss)
    direct = rule(w=np.array(w, float), **data)
    fields = NO_DATA.derive(**{k: lambda x=x: np.array(x) for k, x in data.items()})
    step = paths(model_of(rule, fields, 1, w), [1], members=2)[0, 0] - w
    np.testing.assert_allclose(step, direct, atol=1e-15 * (1 + np.abs(w).max()))
    return direct


def relu(u):
    return np.maximum(u, 0)


METRIC = np.array([[2.0, -1.0], [-1.0, 2.0]])


def huber(r):
    return np.where(abs(r) <= 1, r * r / 2, abs(r) - 0.5)


def stable_sigmoid(w):
    small = np.exp(-abs(w))
    return np.where(w >= 0, 1 / (1 + small), small / (1 + small))


@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (lambda w: np.sign(w) * np.log1p(abs(w)), 1),
        (lambda w: np.where(w > 0, w, 0) - w + np.log1p(np.exp(-abs(w))), -0.5),
        (lambda w: relu(w) - w + np.log1p(np.exp(-abs(w))), -0.5),
        (lambda w: np.sign(1 - (w + 1)) * abs(3 * w), -3),
        (lambda w: (w > 0) * w + (w < 0) * w, 1),
        (lambda w: (w >= 0) * w, 0.5),
        (lambda w: np.where(w != 0, w, 0), 1),
        (lambda w: relu(relu(w)) - relu(-w), 1),
        (lambda w: abs(relu(w)), 0.5),
        (lambda w: np.sign(w) * (abs(w) * np.array([1, 2])).sum(), 3),
        (lambda w: np.heaviside(w, 0) * np.tanh(w), 0.5),
        (lambda w: np.sign(w) * np.sqrt(w * w), 1),
        (stable_sigmoid, 0.25),
    ],
)
@one_kernel_slow
def test_the_sides_of_a_tie_count_equally(loss, slope, kernel):
    assert q_of(loss, 0.0) == pytest.approx(-slope, abs=1e-15)


def test_a_value_that_is_computed_twice_is_one_value():
    def loss(w, x):
        return np.sign(w @ x) * np.log1p(abs(x @ w)) + np.where(w[0] > w[1], w[0], w[1])

    assert q_of(loss, [0, 0], x=[2.0, -3.0]).tolist() == [-2.5, 2.5]


@pytest.mark.parametrize("loss", [lambda w: w.max(), lambda w: np.mean(w * (w == w.max())) * 4 / 3])
def test_a_maximum_is_shared(loss):
    np.testing.assert_allclose(q_of(loss, [2, 2, 1, 2]), [-1 / 3, -1 / 3, 0, -1 / 3])


@pytest.mark.parametrize(
    ("loss", "w", "q"),
    [
        (lambda w: np.where(w[0] >= 0, 1 + w[1], 3 * w[1]), [0, 2], [0, -1]),
        (lambda w: (w[:2] == w[:2].max()) @ w[2:], [1, 2, 0, 0], [0, 0, 0, -1]),
        (lambda w: (relu(w[:2]).sum() == 0) * w[2], [-1, -2, 0], [0, 0, -1]),
        (lambda w: np.where(w @ np.zeros(2) > 0, w[0], w[1]), [1, 1], [0, -1]),
        (lambda w: np.where(relu(w) @ np.ones(2) > 0, w[0] - w[1], 0), [-1, -1], [0, 0]),
        (lambda w: np.where(w @ w >= 0, w[0], 0), [0, 0], [-1, 0]),
        (lambda w: np.where(norm(w) > 1, norm(w) - 0.5, w @ w / 2), [0, 1], [0, -1]),
        (lambda w: w[np.argmax(w)], [1, 1], [-1, 0]),
    ],
)
def test_a_jump_has_the_gradient_of_the_branch_that_is_taken(loss, w, q):
    assert q_of(loss, w).tolist() == q


NAN_ROW = np.array([[1.0, 2.0], [np.nan, np.inf], [3.0, 0.0]])


@pytest.mark.parametrize(
    ("loss", "w", "q"),
    [
        (lambda w: np.where(w > 20, w, np.log1p(np.exp(w))), 800, -1),
        (lambda w: np.where(w <= 20, np.log1p(np.exp(w)), w), 800, -1),
        (lambda w: np.where(w > 0, np.sqrt(w), 0), 0, 0),
        (lambda w: np.where(w > 0, np.sqrt(w), w), -1, -1),
        (lambda w: np.where(w > 0, w * np.log(w), 0), 0, 0),
        (lambda w: np.where(w == 0, 1, np.sin(w) / w), 0, 0),
        (lambda w: np.where(w > 1, np.log(w) * np.sqrt(w) + np.log(w) ** 2, 2 * w), -1, -2),
        (lambda w: np.maximum(np.log(w), -5) + w, 0, -1),
        (lambda w: np.where(w > 0, abs(np.log(w)), 0), -1, 0),
        (lambda w: np.where([1, 0, 1], huber(NAN_ROW @ w), 0).sum(), [1, 1], [-4, -2]),
        (lambda w: np.where([1, 0, 1], (NAN_ROW * w).max(1), 0).sum(), [1, 1], [-3, -2]),
        (lambda w: np.where([1, 0, 1], (NAN_ROW * w).prod(1), 0).sum(), [1, 1], [-2, -2]),
        (
            lambda w: np.where(w[0] > 0, w[1], np.linalg.solve(METRIC, np.log(-w))[0]),
            [1, 1],
            [0, -1],
        ),
        (lambda w: np.max(np.log(w)), [0, 2], [0, -0.5]),
        (lambda w: np.log(w)[1], [0, 2], [0, -0.5]),
        (lambda w: np.maximum.accumulate(np.log(w)).sum(), [2, 0], [-1, 0]),
        (lambda w: -np.log(softmax(w))[0], [0, -800], [0, 0]),
        (lambda w: np.where([1, 0, 1], (NAN_ROW @ w) ** 2 / 2, 0).sum(), [1, 1], [-12, -6]),
        (lambda w: np.where(norm(w) > 0, w / norm(w), 0) @ w + w[0], [0, 0], [-1, 0]),
        (lambda w: np.logaddexp(np.logaddexp(w - np.inf, 2 * w - np.inf), w), 1, -1),
        (lambda w: np.logaddexp(logsumexp(w - np.inf), w[1]), [1, 2], [0, -1]),
        (lambda w: -log_softmax(w + np.array([0, -np.inf, 0]))[0], [1, 1, 1], [0.5, 0, -0.5]),
    ],
)
@one_kernel_slow
def test_what_is_not_used_adds_nothing(loss, w, q, kernel):
    np.testing.assert_allclose(q_of(loss, w), q, atol=1e-15)


def test_a_missing_datum_can_be_skipped(kernel):
    sgd = mf.gradient_descent(lambda w, y: np.where(np.isnan(y), 0, (y - w) ** 2))
    assert sgd(w=1.0, y=np.nan) == 0
    data = mf.Independent(u=mf.Uniform()).derive(y=lambda u: np.where(u < 0.5, np.nan, 3.0))
    assert set(paths(model_of(sgd, data, 1, 1), [1]).ravel()) == {1, 5}


def test_a_branch_that_is_taken_keeps_its_fault():
    for loss, w in [(np.sqrt, 0.0), (lambda w: np.where(w < 1, np.sqrt(w), 0), -1.0)]:
        assert not np.isfinite(mf.gradient_descent(lambda w, f=loss: f(w))(w=w))


@pytest.mark.parametrize(
    "size",
    [
        lambda w: norm(w, 3),
        lambda w: norm(w, 1.5),
        lambda w: norm(w, np.inf),
        lambda w: np.sqrt(np.array([1, 2]) @ w**2),
        lambda w: np.sqrt(w @ METRIC @ w),
        lambda w: np.sum(w**4) ** 0.25,
        lambda w: norm(np.outer(w, [1, 2]), axis=1).sum(),
    ],
)
@one_kernel_slow
def test_any_norm_has_the_gradient_0_at_0(size, kernel):
    assert q_of(lambda w: size(w) - w.sum(), [0, 0]).tolist() == [1, 1]


@pytest.mark.parametrize("order", [2, 3, 50])
@pytest.mark.parametrize("size", [1e-300, 1e-170, 1e10, 1e170, 1e300])
def test_a_norm_neither_overflows_nor_vanishes(order, size):
    direction = np.array([3.0, -4.0])
    q = mf.gradient_descent(lambda w: norm(w, order))(w=size * direction)
    slope = np.sign(direction) * (abs(direction) / norm(direction, order)) ** (order - 1)
    np.testing.assert_allclose(q, -slope, rtol=1e-12)


@one_kernel_slow
def test_clipping_holds_where_the_square_overflows(kernel):
    sgd = mf.gradient_descent(lambda w, x: np.exp(w @ x) - w @ x)
    by_hand = mf.rule(lambda w, x: sgd(w=w, x=x) / norm(sgd(w=w, x=x)))
    for rule in (sgd.clipped(1), by_hand):
        model = model_of(rule, coin([[300.0, 400.0]]), 0.01, [0.6, 0.6])
        np.testing.assert_allclose(paths(model, [5])[0, 0], [0.57, 0.56])
    infinite = mf.rule(lambda w: -np.exp(w)).clipped(2)
    assert paths(model_of(infinite, NO_DATA, 1, 800), [1]).mean() == 798


# Each is continuous, and 0 at 0. Those of the first list are smooth there.
SMOOTH = [
    lambda u: np.sign(u) * np.log1p(abs(u)),
    lambda u: np.where(u > 0, u, np.expm1(u)),
    lambda u: np.where(u <= 0, np.tanh(u), np.sin(u)),
    lambda u: relu(u) - relu(-u),
    lambda u: (u > 0) * u + (2 * u < 0) * np.arctan(u),
    lambda u: u * abs(u) - u,
    lambda u: np.minimum(relu(u), u),
    lambda u: np.where(u > 0, u, 0) + np.log1p(np.exp(-abs(u))) - np.log(2),
    lambda u: np.sign(-u) * np.minimum(abs(u), 0.7),
    lambda u: np.where(abs(u) <= 0.5, u**2 + u, abs(u) - 0.25 + u),
]
CORNERS = [
    abs,
    relu,
    lambda u: -u * (u < 0),
    lambda u: np.where(u >= 0, u, 0.1 * u),
    lambda u: np.sign(u) * expit(abs(u)) * relu(-u),
    lambda u: np.clip(u, 0, 2),
    lambda u: np.maximum(u, -2 * u),
    lambda u: np.where(u > -u, np.sin(u), 0),
]
COMBINED = [
    lambda a, b: a + b,
    lambda a, b: a - 2 * b,
    lambda a, b: a * (1 + b),
    lambda a, b: np.tanh(a) + b * b,
]


def random_function(rng, pieces, depth):
    """Of one value, with any number of tests on it and on what follows from it."""
    if not depth:
        return rng.choice([lambda u: u, lambda u: -u, lambda u: 1.5 * u])
    outer = rng.choice(pieces)
    combine = rng.choice(COMBINED)
    first = random_function(rng, pieces, depth - 1)
    second = random_function(rng, pieces, rng.integers(depth))
    return lambda u: combine(outer(first(u)), second(u))


@pytest.mark.parametrize("where", ["anywhere", "at a tie", "at 0"])
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 25))]
)
def test_random_losses_against_central_differences(seed, where):
    rng = np.random.default_rng(seed)
    pieces = SMOOTH if where == "at 0" else SMOOTH + CORNERS
    f = random_function(rng, pieces, 2)
    g = random_function(rng, pieces, 2)
    h = random_function(rng, pieces, 1)
    rows = rng.choice([-2, -1, 1, 2], size=(3, 3)) / 4 + np.eye(3) * 2
    v = rng.normal(size=3)
    order = rng.choice([2, 3])

    def loss(w):
        hidden = f(rows @ w)
        return g(hidden @ v) + h(w[0] - w[1]) + norm(hidden, order) ** 2 + norm(w + 1, order)

    w = rng.normal(size=3)
    if where == "at 0":
        w[:] = 0
    elif where == "at a tie" and seed % 2:
        w[1] = w[0]
    elif where == "at a tie":  # in exact arithmetic, so that the first hidden value is 0
        w[:2] = rng.integers(1, 1000) * rows[0, 2] / 512 * np.array([1, 2]) * [1, -1]
        w[2] = -(rows[0, :2] @ w[:2]) / rows[0, 2]
        assert (rows @ w)[0] == 0
    differences = [(loss(w + step) - loss(w - step)) / 2e-8 for step in 1e-8 * np.eye(3)]
    tolerance = 1e-5 * (1 + abs(loss(w)) + np.abs(differences).max())
    np.testing.assert_allclose(-mf.gradient_descent(loss)(w=w), differences, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_theory_splits_a_loss_with_ties_no_more_than_its_gradient():
    by_hand = model_of(lambda w, x: np.clip(2 * x - w, -1, 1))
    from_loss = by_hand.replace(rule=mf.gradient_descent(lambda w, x: huber(2 * x - w)))
    laws = [x.stationary(mf.MasterEquation()).w_variance for x in (by_hand, from_loss)]
    np.testing.assert_allclose(*laws, rtol=1e-6)
    function = RandomMap.of(from_loss._problem().increment_graph)
    found = switches(in_sign_form(function.program, function.continuous), function.continuous)
    assert len(found) == 3  # r = -1, 0 and 1
