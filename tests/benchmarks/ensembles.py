"""Race MonteCarlo, through the public API, against hand-written NumPy, JAX, numba and C.

    pip install ".[benchmarks]" && python tests/benchmarks/ensembles.py

Needs gcc and Linux. The engines take turns on one core, and each figure is the best of all rounds.
"""

import ctypes
import os
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before any library starts its threads

import numpy as np  # noqa: E402
import peers  # noqa: E402

import masterflow as mf  # noqa: E402

ROUNDS = 5


def lms(size, gain):
    data = mf.Independent(x=mf.Normal(std=np.ones(size)), noise=mf.Normal(std=0.5))
    data = data.derive(y=lambda x, noise: x.sum() + noise)
    return mf.Ensemble(mf.rules.lms, data, mf.Constant(gain), initial=np.zeros(size))


def logistic():
    rule = mf.rule(lambda w, x, t: (t - 1 / (1 + np.exp(-(w @ x)))) * x)
    data = mf.Empirical({"x": peers.INPUTS, "t": peers.LABELS})
    return mf.Ensemble(rule, data, mf.Constant(0.05), initial=np.zeros(8))


def td(states):
    def rule(w, current, following, *, reward):
        q = np.zeros_like(w)
        q[current] = reward[current] + 0.9 * w[following] - w[current]
        return q

    bound = mf.rule(rule).bind(reward=np.linspace(0, 1, states))
    chain = mf.MarkovChain(peers.transition(states))
    return mf.Ensemble(bound, chain, mf.Constant(0.1), initial=np.zeros(states))


def ours(model, members, steps, *, every=False, **request):
    """Each engine gives E|w - 1|^2 for LMS, and E|w|^2 for the others."""
    simulation = mf.MonteCarlo(members=members, seed=0, threads=1, progress=False)
    run = model.evolve(simulation, steps=steps if every else [steps], **request).isel(step=-1)
    return float(((run.w_mean - (model.rule is mf.rules.lms)) ** 2 + run.w_variance).sum())


def by_hand(function, target, *arguments):
    return lambda *sizes: ((np.asarray(function(*sizes, *arguments)) - target) ** 2).sum(1).mean()


def compile_c(folder, name="ensembles"):
    source, target = Path(__file__).with_name(f"{name}.c"), Path(folder, f"{name}.so")
    flags = ["-O3", "-march=native", "-ffast-math", "-fPIC", "-c"]
    subprocess.run(["gcc", *flags, source, "-o", target.with_suffix(".o")], check=True)
    # Linked without -ffast-math, which would turn off subnormal numbers for the whole process.
    subprocess.run(["gcc", "-shared", target.with_suffix(".o"), "-o", target, "-lm"], check=True)
    return ctypes.CDLL(target)


def workloads(library):
    """Name, members, steps and engines."""
    for name in ("scalar_lms", "vector_lms", "logistic"):
        getattr(library, name).restype = ctypes.c_double

    def of_lms(size, gain, engines=("NumPy", "JAX", "numba"), **others):
        hand = {x: by_hand(getattr(peers, f"lms_{x.lower()}"), 1, size, gain) for x in engines}
        return recording(lms(size, gain)) | hand | others

    def recording(model):
        last = partial(ours, model)
        binned = {"observe": {"e": lambda w: w @ w}, "bins": {"e": np.linspace(0, 10, 101)}}
        every = partial(last, every=True)
        return {"ours": last, "every step": every, "and 100 bins": partial(every, **binned)}

    table = np.column_stack([peers.INPUTS, peers.LABELS])
    yield "Scalar LMS", 65_536, 1000, of_lms(1, 0.05, C=library.scalar_lms)
    yield "LMS, 8 weights", 16_384, 1000, of_lms(8, 0.02, C=library.vector_lms)
    yield (
        "Logistic regression, 569 x 8",
        16_384,
        1000,
        recording(logistic())
        | {
            "NumPy": by_hand(peers.logistic_numpy, 0),
            "JAX": by_hand(peers.logistic_jax, 0),
            "numba": by_hand(peers.logistic_numba, 0),
            "C": lambda *n: library.logistic(*n, len(table), ctypes.c_void_p(table.ctypes.data)),
        },
    )
    for size in (32, 64, 150):
        yield f"LMS, {size} weights", 2048, 1000, of_lms(size, 0.2 / size, ("NumPy", "numba"))
    for states, members, steps in ((20, 16_384, 1000), (1000, 1024, 10_000)):
        hand = by_hand(peers.td_numpy, 0, states)
        yield (
            f"Tabular TD, {states:,} states",
            members,
            steps,
            {
                "ours": partial(ours, td(states)),
                "NumPy": hand,
            },
        )
    for members in (1, 8):
        engines = of_lms(1, 0.05, ("numba",))
        yield "Scalar LMS", members, 10**7, {x: engines[x] for x in ("ours", "numba")}


def timed(engine, *sizes):
    start = time.perf_counter()
    result = engine(*sizes)
    return time.perf_counter() - start, result


def race(library):
    columns = ["NumPy", "JAX", "numba", "C", "every step", "and 100 bins"]
    print("| Workload | Members x steps | Ours, ns |", " | ".join(columns), "|")
    for name, members, steps, engines in workloads(library):
        rounds = [[timed(x, members, steps) for x in engines.values()] for _ in range(ROUNDS)]
        seconds, checksums = np.array(rounds).T
        if members > 1000:  # all did the same work
            np.testing.assert_allclose(checksums, checksums.mean(), rtol=0.03)
        best = dict(zip(engines, seconds.min(axis=1), strict=True))
        ratios = [f"{best[x] / best['ours']:.2f}" if x in best else "" for x in columns]
        each = 1e9 * best["ours"] / (members * steps)
        print(f"| {name} | {members:,} x {steps:,} | {each:.1f} |", " | ".join(ratios), "|")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.AccuracyWarning)  # rarely visited entries look heavy-tailed
    with tempfile.TemporaryDirectory() as scratch:
        race(compile_c(scratch))
