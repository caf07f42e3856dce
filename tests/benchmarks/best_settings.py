"""How long `tune` takes, and what a call costs when only the gain has changed.

OMP_NUM_THREADS=1 python tests/benchmarks/best_settings.py
"""

import time
import timeit
import warnings

import numpy as np
from scipy.special import expit

import masterflow as mf

SPECTRUM = 1 / np.arange(1, 201)
GAUSSIAN = mf.Independent(x=mf.Normal(std=SPECTRUM**0.5), y=mf.Normal())
RATES = mf.Box(low=1e-3, high=10)
KNOTS = mf.Box(low=np.full(12, 1e-3), high=10)


def joined(knots, steps):
    return np.interp(np.arange(steps), np.linspace(0, steps - 1, len(knots)), knots)


def least_squares(rate, batch=1):
    return mf.Ensemble(mf.rules.lms.minibatch(batch), GAUSSIAN, rate, initial=np.ones(200))


def risk(w):
    return SPECTRUM @ w**2


def logistic(size=1000):
    """A function from a gain to the model, and the error of its weights."""
    spectrum = 1 / np.arange(1, size + 1)
    teacher = np.random.default_rng(0).normal(size=size)
    teacher *= 3 / np.sqrt(spectrum @ teacher**2)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), u=mf.Uniform())
    data = data.derive(y=lambda x, u: 1.0 * (u < expit(teacher @ x)))
    rule = mf.gradient_descent(lambda w, x, y: np.logaddexp(0, w @ x) - y * (w @ x))

    def build(rate):
        return mf.Ensemble(rule, data, rate, initial=np.zeros(size))

    return build, lambda w: spectrum @ (w - teacher) ** 2


def network_loss(p, x, y):
    return (np.maximum(x @ p["hidden"] + p["bias"], 0) @ p["out"] - y) ** 2 / 2


def network(steps=300):
    """A function from Adam's peak rate and its steps of warm-up to a 4-8-1 network on a table."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4))
    y = np.sin(1.5 * x[:, 0]) + x[:, 1] * x[:, 2] / 2 + rng.normal(0, 0.1, 300)
    table = mf.Empirical({"x": x, "y": y})
    adam = mf.gradient_descent(network_loss).minibatch(8).adam()
    start = {
        "hidden": mf.Normal(std=np.full((4, 8), 0.5)),
        "bias": np.zeros(8),
        "out": mf.Normal(std=np.full(8, 0.3)),
    }

    def build(rate, warm_up):
        gains = np.interp(np.arange(1, steps + 1), [0, warm_up, steps + 1], [0, rate, 0])
        return mf.Ensemble(adam, table, gains, initial=start)

    return build


ADAM = {"rate": mf.Box(low=1e-4, high=1), "warm_up": mf.Box(low=1, high=250)}


def report(name, *arguments, **options):
    start = time.perf_counter()
    best = mf.tune(*arguments, **options)
    print(
        f"| {name} | {best.method} | {best.sizes['trial']} | {time.perf_counter() - start:.1f} |",
        f"{best.objective_mean.item():.6g} +- {best.objective_mean_uncertainty.item():.1g}",
        flush=True,
    )


def one_step(name, build, method):
    gains = iter(np.linspace(0.01, 0.02, 100))
    seconds = timeit.repeat(
        lambda: build(next(gains)).evolve(method, steps=[1]), number=1, repeat=9
    )
    print(f"One step of {name}, with a new gain: {1e3 * np.median(seconds):.0f} ms")


if __name__ == "__main__":
    report("A constant gain", least_squares, {"rate": RATES}, objective=risk, steps=500)
    report(
        "12 knots",
        lambda knots: least_squares(joined(knots, 500)),
        {"knots": KNOTS},
        objective=risk,
        steps=500,
    )
    build, error = logistic()
    report(
        "Logistic regression, 12 knots",
        lambda knots: build(joined(knots, 2000)),
        {"knots": KNOTS},
        objective=error,
        steps=2000,
        propagator=mf.DeterministicEquivalent(),
    )
    adam = network()
    report("Adam's rate and warm-up", adam, ADAM, objective=network_loss, steps=300)
    warnings.simplefilter("ignore", mf.AccuracyWarning)  # of Adam's memories after one step
    simulation = mf.MonteCarlo(members=64, seed=0)
    one_step("least squares by simulation", least_squares, simulation)
    one_step("the network by simulation", lambda rate: adam(rate, 10), simulation)
