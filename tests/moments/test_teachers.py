"""Least squares on Gaussian inputs, with labels that are no polynomial."""

import numpy as np
import pytest
import scipy

import masterflow as mf

EXACT = mf.ExactMoments()
LABELS = {
    "sign": np.sign,
    "ReLU": lambda h: np.maximum(h, 0),
    "tanh": np.tanh,
    "square": lambda h: h**2,
}


def loss(w, x, y):
    return (y - w @ x) ** 2 / 2


def as_table(label, size):
    """Exact nodes across the teacher, and Gauss's on either side of its threshold, 0.25."""
    nodes, weights = scipy.special.roots_legendre(60)
    u = np.concatenate([0.25 + 5 * side * (nodes + 1) for side in (-1, 1)])
    lines = [(u, np.tile(weights, 2) * np.exp(-(u**2) / 2))]
    lines += [scipy.special.roots_hermitenorm(3)] * (size - 1)
    z, chances = (np.reshape(np.meshgrid(*x), (size, -1)).T for x in zip(*lines, strict=True))
    return z, label(z[:, 0] - 0.25), chances.prod(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", LABELS)
def test_a_teacher_agrees_with_the_sum_over_a_table(name):
    rng, label = np.random.default_rng(0), LABELS[name]
    mixing, mean, start = np.eye(5) + rng.normal(size=(5, 5)) / 4, np.full(5, 0.2), np.arange(5) / 5
    teacher = np.linalg.inv(mixing)[0]
    z, y, chances = as_table(label, 5)
    inputs = mf.Independent(x=mf.MultivariateNormal(mean=mean, covariance=mixing @ mixing.T))
    measures = (
        inputs.derive(y=lambda x: label(teacher @ (x - mean) - 0.25)),
        mf.Empirical({"x": mean + z @ mixing.T, "y": y}, weights=chances),
    )
    sgd = mf.gradient_descent(loss).minibatch(2).with_momentum(0.5)
    models = [mf.Ensemble(sgd, x, 0.05, initial=start) for x in measures]
    asked = {"observe": {"loss": loss}, "covariance": True}
    for ask in (
        lambda x: x.evolve(EXACT, steps=[1, 30], **asked),
        lambda x: x.stationary(EXACT, **asked),
    ):
        found, summed = map(ask, models)
        for figure in ("w_mean", "loss_mean", "covariance"):
            np.testing.assert_allclose(found[figure], summed[figure], rtol=1e-7, atol=1e-9)


def test_the_adaline_with_a_sign_teacher_in_many_dimensions():
    """White inputs give closed forms for the overlap R and the squared length Q."""
    size, gain, slope = 2000, 2e-4, np.sqrt(2 / np.pi)
    teacher = np.full(size, size**-0.5)
    data = mf.Independent(x=mf.Normal(std=np.ones(size))).derive(y=lambda x: np.sign(teacher @ x))
    model = mf.Ensemble(mf.rules.lms, data, gain, initial=np.zeros(size))
    run = model.evolve(EXACT, steps=[500], observe={"Q": lambda w: w @ w}, keep=())
    r = q = 0.0
    for _ in range(500):
        square = size - 2 * (size + 1) * slope * r + (size + 2) * q  # E (y - w.x)^2 |x|^2
        r, q = r + gain * (slope - r), q + 2 * gain * (slope * r - q) + gain**2 * square
    assert run.Q_mean.item() == pytest.approx(q, rel=1e-9)


@pytest.mark.slow
def test_a_teacher_in_the_eigenbasis_of_correlated_inputs():
    rng, spectrum = np.random.default_rng(0), 1 / np.arange(1, 41)
    teacher, risks = rng.normal(size=40), []
    for turn in (np.eye(40), np.linalg.qr(rng.normal(size=(40, 40)))[0]):
        x = mf.MultivariateNormal(mean=0, covariance=turn * spectrum @ turn.T)
        data = mf.Independent(x=x, flip=mf.Discrete([-1, 1], probabilities=[0.1, 0.9]))
        data = data.derive(y=lambda x, flip, own=turn @ teacher: flip * np.sign(own @ x))
        model = mf.Ensemble(mf.rules.lms, data, 0.1, initial=turn[:, 0])
        risks.append(model.evolve(EXACT, steps=[50], observe={"loss": loss}, keep=()).loss_mean)
    np.testing.assert_allclose(*risks, rtol=1e-9)
