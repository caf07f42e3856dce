"""Models of real size. Each is a step of one member, and its declaration in masterflow.

A step takes an array module, the state and the draws, which may have a leading axis of members.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

import masterflow as mf


class Workload(NamedTuple):
    model: Callable  # builds the Ensemble, whose first part or leaf is w
    step: Callable
    start: tuple
    draws: int  # in a step
    rows: int  # of the table from which they are drawn; 0 for normal numbers
    members: int
    steps: int
    tables: tuple = ()  # for C
    in_a_line: Callable | None = None  # the same model, from a loss or from signals


def labelled_table(rows, columns, classes):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    return x, np.eye(classes)[x[:, :classes].argmax(axis=1)]


def weights(rows, columns):
    return np.random.default_rng(rows).normal(size=(rows, columns)) / np.sqrt(2 * rows)


def white(size):
    data = mf.Independent(x=mf.Normal(mean=np.zeros(size)), noise=mf.Normal())
    return data.derive(y=lambda x, noise: x.sum() + noise)


def wide_lms(size=4096, gain=1e-4):
    def model():
        return mf.Ensemble(mf.rules.lms, white(size), mf.Constant(gain), initial=np.zeros(size))

    def step(xp, w, z):
        error = xp.vecdot(1 - w, z[..., :-1]) + z[..., -1]
        return (w + gain * error[..., None] * z[..., :-1],)

    return Workload(model, step, (np.zeros(size),), size + 1, 0, 64, 2000)


def batch_logistic():
    inputs, labels = labelled_table(569, 30, 2)

    def model():
        rule = mf.rule(lambda w, x, y: (y - 1 / (1 + np.exp(-w @ x))) * x).minibatch(256)
        data = mf.Empirical({"x": inputs, "y": labels[:, 0]})
        return mf.Ensemble(rule, data, mf.Constant(0.1), initial=np.zeros(30))

    def step(xp, w, rows):
        x, y = xp.asarray(inputs)[rows], xp.asarray(labels[:, 0])[rows]
        error = y[..., None] - 1 / (1 + xp.exp(-(x @ w[..., None])))
        return (w + 0.1 / 256 * (error.mT @ x)[..., 0, :],)

    return Workload(model, step, (np.zeros(30),), 256, 569, 256, 2000, (inputs, labels))


def cross_entropy(w, v, x, y):
    return -y @ scipy.special.log_softmax(np.tanh(x @ w) @ v)


def network():
    inputs, labels = labelled_table(2000, 784, 10)
    start = weights(784, 32), weights(32, 10)

    def model():
        @mf.rule(state=("w", "v"))
        def backpropagation(w, v, x, y):
            hidden = np.tanh(x @ w)
            odds = np.exp(hidden @ v)
            error = y - odds / odds.sum()
            return {"w": np.outer(x, v @ error * (1 - hidden**2)), "v": np.outer(hidden, error)}

        data, parts = mf.Empirical({"x": inputs, "y": labels}), dict(zip("wv", start, strict=True))
        return mf.Ensemble(backpropagation, data, mf.Constant(0.01), initial=parts)

    def step(xp, w, v, rows):
        x = xp.asarray(inputs)[rows]
        hidden = xp.tanh(x @ w)
        odds = xp.exp(hidden @ v)
        error = 0.01 * (xp.asarray(labels)[rows] - odds / odds.sum(axis=-1, keepdims=True))
        return w + x.mT @ (error @ v.mT * (1 - hidden**2)), v + hidden.mT @ error

    def from_its_loss():
        return model().replace(rule=mf.gradient_descent(cross_entropy, state=("w", "v")))

    return Workload(model, step, start, 1, 2000, 32, 2000, (inputs, labels, *start), from_its_loss)


def adam():
    inputs, labels = labelled_table(1797, 64, 10)
    first, second = weights(64, 64), weights(64, 10)

    def model():
        rule = mf.gradient_descent(cross_entropy, state=("w", "v")).minibatch(32).adam()
        data = mf.Empirical({"x": inputs, "y": labels})
        return mf.Ensemble(rule, data, 0.001, initial={"w": first, "v": second})

    def step(xp, w, v, *memory):
        *averages, count, rows = memory
        x = xp.asarray(inputs)[rows]
        q = descent_of_layers(xp, w, v, x, xp.asarray(labels)[rows])
        means = [0.9 * old + 0.1 * new for old, new in zip(averages[:2], q, strict=True)]
        squares = [0.999 * old + 0.001 * new**2 for old, new in zip(averages[2:], q, strict=True)]
        gain, scale = 0.001 / (1 - 0.9**count), 1 / (1 - 0.999**count)
        parts = zip((w, v), means, squares, strict=True)
        moved = (part + gain * mean / (xp.sqrt(scale * s) + 1e-8) for part, mean, s in parts)
        return *moved, *means, *squares, count + 1

    start = first, second, *[0 * first, 0 * second] * 2, np.ones((1, 1))
    return Workload(model, step, start, 32, 1797, 32, 1000, (inputs, labels, first, second))


def descent_of_layers(xp, w, v, x, y):
    """Minus the gradient of the mean cross-entropy."""
    hidden = xp.tanh(x @ w)
    odds = xp.exp(hidden @ v)
    error = (y - odds / odds.sum(axis=-1, keepdims=True)) / x.shape[-2]
    return x.mT @ (error @ v.mT * (1 - hidden**2)), hidden.mT @ error


def layers(widths, batch, wrap, gain, direction, members, steps):
    """A network as a tree. ``direction`` maps a velocity to a step; None is plain SGD."""
    inputs, labels = labelled_table(2000, widths[0], widths[2])
    start = weights(*widths[:2]), weights(*widths[1:])

    def model():
        sgd = mf.gradient_descent(lambda p, x, y: cross_entropy(p["w"], p["v"], x, y))
        data, tree = mf.Empirical({"x": inputs, "y": labels}), dict(zip("wv", start, strict=True))
        return mf.Ensemble(wrap(sgd.minibatch(batch)), data, gain, initial=tree)

    def step(xp, w, v, *rest):
        *velocities, rows = rest
        q = descent_of_layers(xp, w, v, xp.asarray(inputs)[rows], xp.asarray(labels)[rows])
        if direction:
            velocities = [0.95 * old + new for old, new in zip(velocities, q, strict=True)]
            q = [direction(xp, 0.95 * old + new) for old, new in zip(velocities, q, strict=True)]
        return w + gain * q[0], v + gain * q[1], *velocities

    velocities = tuple(0 * x for x in start) if direction else ()
    return Workload(model, step, start + velocities, batch, 2000, members, steps)


def newton_schulz(xp, q):
    is_tall = q.shape[-2] > q.shape[-1]
    x = q.mT if is_tall else q
    x = x / (xp.sqrt((x * x).sum(axis=(-2, -1), keepdims=True)) + 1e-7)
    for _ in range(5):
        a = x @ x.mT
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.mT if is_tall else x


def muon(batch):
    def wrap(sgd):
        return sgd.with_momentum(0.95, nesterov=True).transformed(partial(newton_schulz, np))

    return layers((64, 64, 10), batch, wrap, 0.003, newton_schulz, 32, 1000)


def wide_network(batch):
    return layers((784, 256, 10), batch, lambda sgd: sgd, 0.01, None, 32, 1000)


def rls():
    start = {"w": np.zeros(64), "inverse": np.eye(64)}

    def model():
        @mf.rule(state=("w", "inverse"))
        def rule(w, inverse, x, y):
            direction = inverse @ x
            gain = direction / (0.99 + x @ direction)
            new = (inverse - np.outer(gain, direction)) / 0.99
            return {"w": (y - w @ x) * gain, "inverse": new - inverse}

        return mf.Ensemble(rule, white(64), mf.Constant(1), initial=start)

    def step(xp, w, inverse, z):
        x = z[..., :-1]
        direction = (inverse @ x[..., None])[..., 0]
        gain = direction / (0.99 + xp.vecdot(x, direction))[..., None]
        error = xp.vecdot(1 - w, x) + z[..., -1]
        update = gain[..., None] * direction[..., None, :]
        return w + error[..., None] * gain, (inverse - update) * (1 / 0.99)

    return Workload(model, step, (*start.values(),), 65, 0, 128, 2000)


def nlms():
    start = {"w": np.zeros(1024), "line": np.zeros(1024)}

    def model():
        @mf.rule(state=("w", "line"))
        def rule(w, line, u, noise):
            x = np.concatenate([0.9 * line[:1] + u, line[:-1]])
            return {"w": ((1 - w) @ x + noise) / (1 + x @ x) * x, "line": x - line}

        data = mf.Independent(u=mf.Normal(), noise=mf.Normal())
        gains = {"w": mf.Constant(0.5), "line": mf.Constant(1)}
        return mf.Ensemble(rule, data, gains, initial=start)

    def step(xp, w, line, z):
        x = xp.concatenate([0.9 * line[..., :1] + z[..., :1], line[..., :-1]], axis=-1)
        size = 0.5 * (xp.vecdot(1 - w, x) + z[..., 1]) / (1 + xp.vecdot(x, x))
        return w + size[..., None] * x, x

    def from_signals():
        data = mf.Independent(u=mf.Normal(), noise=mf.Normal()).filtered("u", a=[1, -0.9], name="c")
        rule = mf.rule(lambda w, x, noise: ((1 - w) @ x + noise) / (1 + x @ x) * x)
        return mf.Ensemble(rule, data.delay_line("c", taps=1024, name="x"), 0.5, initial=start["w"])

    return Workload(model, step, (*start.values(),), 2, 0, 64, 20_000, (), from_signals)


WORKLOADS = {x.__name__: x for x in (wide_lms, batch_logistic, network, adam, rls, nlms)}
WORKLOADS |= {f"{x.__name__}_{n}": partial(x, n) for x in (muon, wide_network) for n in (32, 128)}
