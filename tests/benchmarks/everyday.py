"""Everyday questions, put with no method named. Each runs in a fresh process, and must compile.

    OMP_NUM_THREADS=1 python tests/benchmarks/everyday.py [NAME ...]

Times are processor seconds, without the imports and the making of the data.
"""

import multiprocessing
import os
import sys
from functools import partial

import numpy as np
import pandas as pd
from auto import precision, timed
from scipy.special import log_softmax

import masterflow as mf


def softmax_regression(rng):
    classes = rng.integers(4, size=600)
    inputs = rng.normal(size=(4, 12))[classes] / 2 + rng.normal(size=(600, 12))
    sgd = mf.gradient_descent(lambda w, x, y: -log_softmax(x @ w)[y]).minibatch(4)
    table = mf.Reshuffled({"x": inputs, "y": classes})
    model = mf.Ensemble(sgd, table, 0.05, initial=np.zeros((12, 4)))

    def training_loss(w):
        return -np.mean(log_softmax(inputs @ w, axis=1)[np.arange(600), classes])

    return partial(model.evolve, steps=np.arange(0, 1501, 100), observe={"f": training_loss})


def rmsprop_on_a_spectrum(rng):
    spectrum = 1 / np.arange(1, 501)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), y=mf.Normal(std=0.3))
    sgd = mf.gradient_descent(lambda w, x, y: (w @ x - y) ** 2).minibatch(4).rmsprop()
    model = mf.Ensemble(sgd, data, 0.003, initial=rng.normal(size=500))
    return partial(model.evolve, steps=2000, observe={"f": lambda w: spectrum @ w**2}, keep=())


def population_loss_of_a_student(rng):
    teacher = rng.normal(size=(2, 100)) / 10

    def loss(w, x, e):
        return (np.tanh(w @ x).sum() - np.tanh(teacher @ x).sum() - e) ** 2 / 2

    data = mf.Independent(x=mf.Normal(std=np.linspace(0.5, 1.5, 100)), e=mf.Normal(std=0.1))
    start = rng.normal(size=(3, 100)) / 30
    model = mf.Ensemble(mf.gradient_descent(loss), data, 0.003, initial=start)
    return partial(model.evolve, steps=[100, 1000, 5000], observe={"f": loss}, keep=())


def matrix_completion(rng):
    truth = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 15))
    rows, columns = np.nonzero(rng.random(truth.shape) < 0.6)
    seen = mf.Empirical({"i": rows, "j": columns, "y": truth[rows, columns]})
    sgd = mf.gradient_descent(lambda u, v, i, j, y: (u[i] @ v[j] - y) ** 2 / 2, state=("u", "v"))
    start = {"u": rng.normal(size=(20, 3)) / 10, "v": rng.normal(size=(15, 3)) / 10}
    error = {"f": lambda u, v: np.mean((u @ v.T - truth) ** 2)}
    model = mf.Ensemble(sgd, seen, 0.02, initial=start)
    return partial(model.evolve, steps=[500, 2000, 4000], observe=error)


def leading_eigenvector(rng):
    data = mf.Independent(x=mf.Normal(std=np.r_[2, np.ones(29)]))
    oja = mf.rule(lambda w, x: (w @ x) * (x - (w @ x) * w))
    model = mf.Ensemble(oja, data, 0.003, initial=np.ones(30) / 30**0.5)
    overlap = {"observe": {"f": lambda w: w[0] ** 2}, "leaves": {"f": (-np.inf, 0.9)}}
    return partial(model.first_passage, **overlap)


def normalised_echo_canceller(rng):
    room = rng.normal(size=128) * 0.95 ** np.arange(128) / 3
    voice = mf.Independent(u=mf.Normal(), e=mf.Normal(std=0.03)).filtered(
        "u", b=[0.6], a=[1, -0.8], name="v"
    )
    data = voice.delay_line("v", taps=128, name="x").derive(y=lambda x, e: room @ x + e)
    nlms = mf.rule(lambda w, x, y: (y - w @ x) * x / (1 + x @ x))
    model = mf.Ensemble(nlms, data, 0.3, initial=np.zeros(128))
    misalignment = {"f": lambda w: (w - room) @ (w - room)}
    return partial(model.evolve, steps=[500, 3000, 10_000], observe=misalignment, keep=())


def clipped_regression_with_outliers(rng):
    noise = mf.Discrete([-8, -0.2, 0.2, 8], probabilities=[0.02, 0.48, 0.48, 0.02])
    data = mf.Independent(x=mf.Normal(std=np.ones(20)), y=noise)
    model = mf.Ensemble(mf.rules.lms.clipped(1.0), data, 0.02, initial=np.ones(20))
    return partial(model.stationary, observe={"f": lambda w: w @ w})


def policy_gradient(rng):
    payoffs = np.array([0.2, 0.5, 0.6])

    def reinforce(w, u, e):
        policy = np.exp(w) / np.exp(w).sum()
        arm = np.sum(u > np.cumsum(policy)[:2])
        return (payoffs[arm] + e) * ((np.arange(3) == arm) - policy)

    data = mf.Independent(u=mf.Uniform(), e=mf.Normal(std=0.3))
    model = mf.Ensemble(mf.rule(reinforce), data, 0.1, initial=np.zeros(3))
    reward = {"f": lambda w: payoffs @ np.exp(w) / np.exp(w).sum()}
    return partial(model.evolve, steps=3000, observe=reward)


def sliding_threshold(rng):
    def bcm(w, theta, x):
        rate = w @ x
        return {"w": rate * (rate - theta) * x, "theta": rate**2 - theta}

    patterns = mf.Independent(x=mf.Discrete([[1, 0.2], [0.2, 1]]))
    gains, start = {"w": 0.002, "theta": 0.02}, {"w": [0.6, 0.3], "theta": 0.3}
    model = mf.Ensemble(mf.rule(bcm, state=("w", "theta")), patterns, gains, initial=start)
    return partial(model.evolve, steps=[1000, 10_000])


def annealed_median(rng):
    incomes = mf.Empirical({"x": rng.lognormal(size=300_000)})
    model = mf.Ensemble(mf.rule(lambda w, x: np.sign(x - w)), incomes, mf.PowerLaw(2), initial=0)
    return partial(model.evolve, steps=[100, 10_000])


QUESTIONS = [
    softmax_regression,
    rmsprop_on_a_spectrum,
    population_loss_of_a_student,
    matrix_completion,
    leading_eigenvector,
    normalised_echo_canceller,
    clipped_regression_with_outliers,
    policy_gradient,
    sliding_threshold,
    annealed_median,
]


def measure(question):
    result, seconds, warned = timed(question(np.random.default_rng(0)))
    return question.__name__, result.method, seconds, 100 * precision(result), warned


if __name__ == "__main__":
    os.environ["MASTERFLOW_CACHE"] = ""
    asked = [x for x in QUESTIONS if x.__name__ in sys.argv[1:]] or QUESTIONS
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, asked, chunksize=1)
    table = pd.DataFrame(rows, columns=["question", "method", "seconds", "worst, %", "warned"])
    print(table.round(1).to_string(index=False))
    print(f"Median {table.seconds.median():.1f} s, longest {table.seconds.max():.1f} s")
