"""Race MonteCarlo, through the public API, against hand-written NumPy and C.

    python tests/benchmarks/ensembles.py

Needs gcc. The engines take turns, and each figure is the best of all rounds.
"""

import ctypes
import functools
import platform
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import masterflow as mf
from masterflow._expression.kernel import compile_design

STEPS, ROUNDS = 1000, 12
MEMBERS = {"W1": 65_536, "W2": 16_384, "W3": 16_384}

_row, _column = np.arange(569.0)[:, None], np.arange(8.0)
INPUTS = np.sqrt(2) * np.sin(0.7 * (_row + 1) * (_column + 1) + _column)
LABELS = 1.0 * (INPUTS @ (0.5 * (-1) ** _column) + 1.5 * np.sin(12.9898 * _row[:, 0]) > 0)


@functools.cache
def declare(name):
    """W1: scalar LMS. W2: LMS with 8 weights. W3: logistic regression on a table of 569 x 8."""
    if name == "W3":
        rule = mf.rule(lambda w, x, t: (t - 1 / (1 + np.exp(-(w @ x)))) * x)
        data = mf.Empirical({"x": INPUTS, "t": LABELS})
        return mf.Ensemble(rule, data, mf.Constant(0.05), initial=np.zeros(8))
    teacher, gain = (np.ones(()), 0.05) if name == "W1" else (np.ones(8), 0.02)
    data = mf.Independent(x=mf.Normal(std=teacher), noise=mf.Normal(std=0.5))
    data = data.derive(y=lambda x, noise: np.dot(teacher, x) + noise)
    return mf.Ensemble(mf.rules.lms, data, mf.Constant(gain), initial=0 * teacher)


def with_masterflow(name, threads, members=None):
    """Each engine returns E|w - 1|^2, or E|w|^2 for W3."""
    simulation = mf.MonteCarlo(
        members=members or MEMBERS[name], seed=0, threads=threads, progress=False
    )
    run = declare(name).evolve(simulation, steps=[STEPS])
    return float(((run.w_mean - (name != "W3")) ** 2 + run.w_variance).sum())


def with_numpy(name):
    rng, members = np.random.default_rng(0), MEMBERS[name]
    w, teacher = np.zeros(members if name == "W1" else (members, 8)), np.ones(8)
    for _ in range(STEPS):
        if name == "W1":
            x = rng.standard_normal(members)
            y = x + 0.5 * rng.standard_normal(members)
            w += 0.05 * (y - w * x) * x
        elif name == "W2":
            x = rng.standard_normal((members, 8))
            y = x @ teacher + 0.5 * rng.standard_normal(members)
            w += (0.02 * (y - np.einsum("md,md->m", w, x)))[:, None] * x
        else:
            rows = rng.integers(len(LABELS), size=members)
            x = INPUTS[rows]
            p = 1 / (1 + np.exp(-np.einsum("md,md->m", w, x)))
            w += (0.05 * (LABELS[rows] - p))[:, None] * x
    return float(((w - (name != "W3")) ** 2).sum() / members)


def with_c(library, name):
    function = getattr(library, {"W1": "scalar_lms", "W2": "vector_lms", "W3": "logistic"}[name])
    function.restype = ctypes.c_double
    table = np.column_stack([INPUTS, LABELS])
    extra = (len(table), ctypes.c_void_p(table.ctypes.data)) if name == "W3" else ()
    return function(MEMBERS[name], STEPS, *extra)


def compile_c(folder):
    source, target = Path(__file__).with_suffix(".c"), Path(folder, "ensembles.so")
    flags = ["-O3", "-march=native", "-ffast-math", "-fPIC", "-c"]
    subprocess.run(["gcc", *flags, source, "-o", target.with_suffix(".o")], check=True)
    # Linked without -ffast-math, which would turn off subnormal numbers for the whole process.
    subprocess.run(["gcc", "-shared", target.with_suffix(".o"), "-o", target, "-lm"], check=True)
    return ctypes.CDLL(target)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def twice_at_once(work):
    """What two threads can give on this machine, with nothing shared and nothing serial."""
    with ThreadPoolExecutor(2) as pool:
        return np.mean([future.result() for future in (pool.submit(work), pool.submit(work))])


def race(library):
    print("     ns a member-step, one thread      ratios         gain from two threads")
    print("       NumPy       C    ours    NumPy/ours  ours/C        ours       C")
    for name, members in MEMBERS.items():
        in_c = functools.partial(with_c, library, name)
        engines = [
            functools.partial(with_numpy, name),
            in_c,
            functools.partial(with_masterflow, name, 1),
            functools.partial(with_masterflow, name, 2),
            functools.partial(twice_at_once, in_c),
        ]
        seconds, checksums = np.array([[timed(x) for x in engines] for _ in range(ROUNDS)]).T
        np.testing.assert_allclose(checksums, checksums.mean(), rtol=0.03)  # all did the same work
        numpy, c, one, two, both = seconds.min(axis=1) * 1e9 / (members * STEPS)
        print(
            f"{name}{numpy:10.1f}{c:8.2f}{one:8.2f}{numpy / one:14.2f}{one / c:8.2f}"
            f"{one / two:12.2f}{2 * c / both:8.2f}"
        )


def fresh_process():
    model, simulation = declare("W1"), mf.MonteCarlo(seed=0)
    first, _ = timed(lambda: model.evolve(simulation, steps=100))
    before = compile_design.cache_info().misses
    second, _ = timed(
        lambda: model.replace(schedule=mf.Constant(0.02)).evolve(simulation, steps=100)
    )
    compiled = compile_design.cache_info().misses - before
    print(
        f"First call {first:.2f} s; with another gain {second:.3f} s and {compiled} compilations."
    )
    with_masterflow("W1", None, members=10**6)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )
    print(f"A million members of W1 over {STEPS} steps: peak memory of the process {peak:.0f} MB.")


if __name__ == "__main__":
    print(platform.platform(), "NumPy", np.__version__)
    fresh_process()
    with tempfile.TemporaryDirectory() as scratch:
        race(compile_c(scratch))
