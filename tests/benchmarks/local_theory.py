"""Flat minima, valleys and growth rates: their time, and whether their uncertainties cover.

    PYTHONPATH=tests python tests/benchmarks/local_theory.py [time] [flat] [valley] [growth]

The models have rotated axes and noise that depends on the state. A figure counts as missed if it is
further from the reference than its uncertainty and three standard errors of the reference.
"""

import sys
import time
import warnings

import numpy as np
from local_models import (
    coloured_line,
    flat_floor,
    product_valley,
    random_flat,
    random_valley,
    trace_learning,
    white_growth,
    white_lms,
)

import masterflow as mf

MODELS = 12
THEORY = mf.PerturbativeOU(cross_check=False)  # so that no simulation helps it to cover


def timed(title, call):
    start = time.process_time()
    found = call()
    print(f"{title}: {found} in {time.process_time() - start:.1f} s", flush=True)


def shown(result, name, unit=1.0):
    value = result[name].item() / unit
    return f"{name} {value:.5f} +- {result[name + '_uncertainty'].item() / unit:.2g}"


def root(result):
    return f"{result.item():.6g} +- {result.uncertainty.item():.2g}"


def times():
    def flat():
        model, observe = flat_floor(1e-8, 20, 0.1)
        law = model.stationary(observe=observe)
        return shown(law, "square_mean", 1e-4), shown(law, "v_variance", 1e-8)

    def valley(gain, noise, steps):
        observe = {"gap": lambda w: w[0] ** 2 - w[1] ** 2}
        run = product_valley(gain, noise).evolve(steps=[steps], observe=observe)
        return run.method, shown(run, "gap_mean")

    timed("flat minimum, 20 weights, gain 1e-8", flat)
    timed("valley, gain 0.01", lambda: valley(0.01, 0.5, 40_000))
    timed("valley, gain 1e-4", lambda: valley(1e-4, 1, 10**8))
    timed("valley, gain 1e-7", lambda: valley(1e-7, 1, 10**14))
    limit = mf.analysis.stability_limit
    timed("limit of 10 weights", lambda: root(limit(white_lms(0.1, 10), moment=0)))
    for gain in 0.15, 0.17:
        timed(f"index at {gain}", lambda a=gain: root(mf.analysis.tail_index(white_lms(a, 10))))
    timed("limit of 256 taps", lambda: root(limit(coloured_line(1e-3, 256), moment=0)))
    timed("limit of TD(0.7)", lambda: root(limit(trace_learning(0.1), moment=0)))


def compared(title, theory, reference):
    """Print the worst error over its uncertainty, and the median uncertainty of the variances."""
    worst = (0.0, "")
    for name in theory:
        if f"{name}_uncertainty" in theory and name in reference and name != "diverged":
            slack = 1.5 * reference[f"{name}_uncertainty"]
            error = (abs(theory[name] - reference[name]) - slack).clip(0)
            worst = max(worst, ((error / theory[f"{name}_uncertainty"]).max().item(), name))
    share = (theory.w_variance_uncertainty / theory.w_variance).median().item()
    error = abs(theory.w_variance / reference.w_variance - 1).median().item()
    print(
        f"{title}: worst error {worst[0]:.2f} of its uncertainty ({worst[1]}); "
        f"variances off by {error:.1%}, stated {share:.1%}",
        flush=True,
    )


def flat():
    for seed in range(MODELS):
        for gain in 1e-3, 2e-4:
            model, observe = random_flat(seed, gain)
            request = {"observe": observe, "quantiles": [0.05, 0.5, 0.9], "local": True}
            try:
                theory = model.stationary(THEORY, **request)
            except mf.UnsupportedError:
                print(f"flat {seed}, gain {gain}: refused")
                continue
            edges = np.linspace(*theory.slow_quantile.values[[0, -1]], 5)
            request["bins"] = {"slow": edges}
            theory = model.stationary(THEORY, **request)
            members = 1024 if gain == 1e-3 else 128
            reference = model.stationary(mf.MonteCarlo(members=members, seed=0), **request)
            compared(f"flat {seed}, gain {gain}", theory, reference)


def valley():
    for seed in range(MODELS):
        for gain in 0.02, 0.004:
            model, observe = random_valley(seed, gain)
            steps = (np.array([0.01, 0.3, 1, 4]) / gain**2).astype(int)
            request = {"steps": steps, "observe": observe, "quantiles": [0.05, 0.5, 0.9]}
            theory = model.evolve(THEORY, **request)
            reference = model.evolve(mf.MonteCarlo(members=4000, seed=0), **request)
            is_valley = '"valley"' in theory.runs
            compared(f"valley {seed}, gain {gain}, {is_valley}", theory, reference)


def growth():
    """Against the exact rates of LMS with white inputs."""
    for size in 2, 5, 10, 20, 40:
        exact = white_growth(size, 0)
        found = mf.analysis.stability_limit(white_lms(0.1, size), moment=0)
        print(f"{size} weights: the limit {exact:.6g} is found as {root(found)}")
        for index in 1, 2, 4, 6, 9, 14:
            try:
                found = root(mf.analysis.tail_index(white_lms(white_growth(size, index), size)))
            except mf.UnsupportedError:
                found = "refused"
            print(f"    the index {index}: {found}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.AccuracyWarning)
    parts = {"time": times, "flat": flat, "valley": valley, "growth": growth}
    for part in sys.argv[1:] or parts:
        parts[part]()
