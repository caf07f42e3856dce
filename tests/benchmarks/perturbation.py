"""Time and peak memory of PerturbativeOU on a tanh neuron with 64 rows of data.

    python tests/benchmarks/perturbation.py

Each case runs in a fresh process, so that its peak memory is its own.
"""

import multiprocessing
import resource
import time

import numpy as np

import masterflow as mf


def neuron(weights, schedule):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(64, weights)) / np.sqrt(weights)
    targets = np.tanh(inputs @ np.full(weights, 0.5)) + 0.3 * rng.normal(size=64)
    rule = mf.rule(lambda w, x, y: (y - np.tanh(w @ x)) * x - 0.05 * w)
    return mf.Ensemble(
        rule, mf.Empirical({"x": inputs, "y": targets}), schedule, initial=np.zeros(weights)
    )


def run(weights, order, steps):
    start, outcome = time.perf_counter(), "answered"
    method = mf.PerturbativeOU(order=order)
    try:
        if steps:
            model = neuron(weights, mf.PowerLaw(0.1, exponent=0.6))
            model.evolve(method, steps=np.geomspace(1, steps, 25).astype(int))
        else:  # a marginal density needs every cumulant of this order
            neuron(weights, mf.Constant(0.01)).stationary(method, bins={"w_0": np.linspace(-2, 2)})
    except mf.UnsupportedError:
        outcome = "refused"
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, outcome


def main():
    cases = [(1, 8, 0), (3, 6, 0), (10, 2, 0), (100, 0, 0), (1, 0, 10**6), (1, 4, 10**6)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for weights, order, steps in [*cases, (100, 4, 0), (1, 17, 0)]:
            seconds, megabytes, outcome = pool.apply(run, (weights, order, steps))
            verb = f"evolve to {steps:,}" if steps else "stationary"
            print(
                f"{weights:3} weights, order {order:2}, {verb:19}: {outcome} in {seconds:.2f} s, "
                f"{megabytes:.0f} MB"
            )


if __name__ == "__main__":
    main()
