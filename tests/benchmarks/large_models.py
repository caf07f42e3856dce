"""Race MonteCarlo on models of real size, through the public API, against NumPy, JAX and C.

    pip install ".[benchmarks]" && python tests/benchmarks/large_models.py [workload ...]

Needs gcc and Linux. The engines take turns on one core, and each figure is the best of all rounds.
"""

import ctypes
import os
import resource
import sys
import tempfile
import timeit
import warnings
from functools import partial

CORES = os.sched_getaffinity(0)

from ensembles import compile_c, timed  # noqa: E402, I001 - first, since it keeps us to one core

import jax  # noqa: E402
import numpy as np  # noqa: E402
from large_workloads import WORKLOADS, cross_entropy, labelled_table, weights, wide_lms  # noqa: E402

import masterflow as mf  # noqa: E402

ROUNDS = 5


def ours(model, members, steps, threads=1):
    """Each engine gives the mean squared length of the first part."""
    simulation = mf.MonteCarlo(members=members, seed=0, threads=threads, progress=False)
    run = model.evolve(simulation, steps=[steps])
    w = "w" if "w_mean" in run else "p_w"
    return float((run[f"{w}_mean"] ** 2 + run[f"{w}_variance"]).sum())


def in_numpy(work, members, steps):
    rng, shape = np.random.default_rng(0), (members, work.draws)
    state = [np.repeat(x[None], members, axis=0) for x in work.start]
    for _ in range(steps):
        draws = rng.integers(work.rows, size=shape) if work.rows else rng.standard_normal(shape)
        state = work.step(np, *state, draws)
    return (state[0] ** 2).sum() / members


def in_jax(work, over_members):
    def step(state, key):
        if work.rows:
            draws = jax.random.randint(key, (work.draws,), 0, work.rows)
        else:
            draws = jax.random.normal(key, (work.draws,))
        return work.step(jax.numpy, *state, draws), None

    def member(key):
        state, _ = jax.lax.scan(step, work.start, jax.random.split(key, work.steps))
        return (state[0] ** 2).sum()

    keys = jax.random.split(jax.random.key(0), work.members)
    run = jax.jit(over_members(member)).lower(keys).compile()
    return lambda *_: np.mean(np.asarray(run(keys)))


def in_c(function, work):
    function.restype = ctypes.c_double
    return lambda *sizes: function(*sizes, *(ctypes.c_void_p(x.ctypes.data) for x in work.tables))


def race(name, library):
    work = WORKLOADS[name]()
    model, sizes = work.model(), (work.members, work.steps)
    first, *repeated = (timed(ours, model, work.members, 1)[0] for _ in range(8))
    engines = [
        partial(ours, model),
        partial(in_numpy, work),
        in_jax(work, jax.vmap),
        in_jax(work, lambda member: partial(jax.lax.map, member)),
    ]
    if hasattr(library, name):
        engines.append(in_c(getattr(library, name), work))
    seconds, checksums = np.array([timed(x, *sizes) for x in engines]).T
    np.testing.assert_allclose(checksums, checksums.mean(), rtol=0.05)  # all did the same work
    rounds = ROUNDS if seconds[0] < 5 else 2 if seconds[0] < 60 else 1
    for k in np.tile(np.flatnonzero(seconds < 3 * seconds[0]), rounds - 1):  # the close ones again
        seconds[k] = min(seconds[k], timed(engines[k], *sizes)[0])
    own, numpy, vmap, mapped, *c = seconds
    print(
        f"| {name} | {work.members} x {work.steps:,} | {1e9 * own / np.prod(sizes):,.0f} |",
        *(f"{x / own:.2f} |" for x in (numpy, min(vmap, mapped))),
        f"{c[0] / own:.2f} |" if c else "|",
        f"{first:.2f} | {1e3 * min(repeated):.0f} |",
        flush=True,
    )


def in_a_line():
    for name, make in WORKLOADS.items():
        if (work := make()).in_a_line:
            runs = [
                partial(timed, ours, model(), work.members, work.steps)
                for model in (work.model, work.in_a_line)
            ]
            found = np.array([[run() for run in runs] for _ in range(2 * ROUNDS)])
            (by_hand, declared), checksums = found.min(axis=0).T
            np.testing.assert_allclose(*checksums, rtol=0.05)
            print(f"{name}, {work.in_a_line.__name__}: {declared / by_hand:.2f} times as long")


def trees():
    """Three layers under Adam, as one tree and as separate parts."""
    inputs, labels = labelled_table(2000, 64, 10)
    start = {"u": weights(64, 64), "w": weights(64, 32), "v": weights(32, 10)}

    def loss(u, w, v, x, y):
        return cross_entropy(w, v, np.tanh(x @ u), y)

    rules = (
        mf.gradient_descent(loss, state=start),
        mf.gradient_descent(lambda p, x, y: loss(**p, x=x, y=y)),
    )
    data = mf.Empirical({"x": inputs, "y": labels})
    models = [mf.Ensemble(x.minibatch(32).adam(), data, 0.001, initial=start) for x in rules]
    found = [[timed(ours, model, 32, 1000) for model in models] for _ in range(ROUNDS)]
    (parts, tree), checksums = np.min(found, axis=0).T
    assert checksums[0] == checksums[1]
    print(f"A tree over separate parts: {tree / parts:.2f} times as long")


def sweep():
    for size in (1, 3, 10, 30, 100, 300, 1000, 10_000, 100_000):
        work, sizes = wide_lms(size, 0.2 / size), (max(30_000 // size, 8), 1000)
        engines = partial(ours, work.model()), partial(in_numpy, work)
        own, numpy = np.min([[timed(x, *sizes)[0] for x in engines] for _ in range(2)], axis=0)
        print(f"LMS, {size:,} weights, {sizes[0]:,} members: {numpy / own:.1f} times NumPy's speed")


def direct():
    """A repeated call of a gradient rule, which traces its loss each time."""
    losses = {
        "least squares": lambda p, x: (1 - p["w"][0] @ x) ** 2,
        "a tanh layer": lambda p, x: (1 - np.tanh(x @ p["w"]) @ p["v"][:, 0]) ** 2,
        "a tanh layer with a softmax": lambda p, x: cross_entropy(**p, x=x, y=np.eye(3)[0]),
    }
    for name, loss in losses.items():
        tree = {"w": weights(4, 4), "v": weights(4, 3)}
        call = partial(mf.gradient_descent(loss), p=tree, x=np.ones(4))
        print(f"A direct call, {name}: {10 * min(timeit.repeat(call, number=100)):.2f} ms")


def memory():
    def report(name, model, sizes):
        for members, steps in sizes:
            seconds, _ = timed(ours, model, members, steps)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{name}, {members} x {steps}: {seconds:.1f} s, peak so far {peak:.0f} MB")

    rows = mf.Reshuffled({"x": np.linspace(0, 1, 10**6)})
    relaxing = mf.Ensemble(mf.rule(lambda w, x: x - w), rows, 0.1, initial=[0])
    report("A million reshuffled rows", relaxing, [(100, 10), (10**6, 10)])
    report("A million weights", wide_lms(10**6, 1e-7).model(), [(8, 10), (32, 10), (8, 100)])


def threads():
    os.sched_setaffinity(0, CORES)
    work = WORKLOADS["network"]()
    run = partial(timed, ours, work.model(), work.members, work.steps)
    one, two = np.min([[run(count)[0] for count in (1, 2)] for _ in range(7)], axis=0)
    print(f"Two threads over one, on the network: {one / two:.2f}")


if __name__ == "__main__":
    os.environ["MASTERFLOW_CACHE"] = ""  # so that a first call compiles
    warnings.simplefilter("ignore", mf.AccuracyWarning)
    others = {x.__name__: x for x in (memory, in_a_line, trees, direct, sweep, threads)}
    print("| Workload | Members x steps | Ours, ns | NumPy | JAX | C | First, s | Fixed, ms |")
    with tempfile.TemporaryDirectory() as scratch:
        library = compile_c(scratch, "large_models")
        for name in sys.argv[1:] or dict.fromkeys(["memory", *WORKLOADS, *others]):
            others[name]() if name in others else race(name, library)
