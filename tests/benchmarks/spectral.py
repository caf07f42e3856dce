"""Split a large planted graph beside SciPy's eigensolvers, and time one step beside NumPy.

python tests/benchmarks/spectral.py [NODES]
"""

import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scipy

import masterflow as mf


def planted(nodes):
    """Ten edges a node, of which one in five crosses between the odd and the even nodes."""
    rng, edges = np.random.default_rng(0), 10 * nodes
    i = rng.integers(nodes, size=edges, dtype=np.int32)
    j = (
        2 * rng.integers(nodes // 2, size=edges, dtype=np.int32)
        + (i + (rng.random(edges) < 0.2)) % 2
    )
    half = scipy.sparse.csr_array((np.ones(edges), (i, j)), shape=(nodes, nodes))
    return half + half.T


def normalised(adjacency):
    scale = scipy.sparse.diags_array(adjacency.sum(axis=1) ** -0.5)
    return scale @ adjacency @ scale


def oja(adjacency):
    result = mf.spectral.graph_partition(adjacency, seed=0)
    return result.eigenvalue.values[1], result.cluster.values == 1


def eigsh(adjacency):
    start = np.random.default_rng(0).normal(size=adjacency.shape[0])
    values, vectors = scipy.sparse.linalg.eigsh(
        normalised(adjacency), 2, which="LA", v0=start, tol=1e-3
    )
    return values[0], vectors[:, 0] > 0


def lobpcg(adjacency):
    start = np.random.default_rng(0).normal(size=(adjacency.shape[0], 2))
    values, vectors = scipy.sparse.linalg.lobpcg(
        normalised(adjacency), start, tol=1e-3, maxiter=200
    )
    return values[1], vectors[:, 1] > 0


def split(method, nodes):
    adjacency, start = planted(nodes), time.perf_counter()
    value, side = method(adjacency)
    seconds, right = time.perf_counter() - start, np.mean(side == np.arange(nodes) % 2)
    return seconds, value, max(right, 1 - right), resource.getrusage(0).ru_maxrss / 1024


def numpy_steps(transition, law, steps, gain=1e-3, shift=2):
    """Borkar and Meyn's Markov rule for three modes, as a plain loop over one trajectory."""
    rng, thresholds, i = np.random.default_rng(0), transition.cumsum(axis=1), 0
    M = rng.normal(size=(len(law), 3))
    for u in rng.random(steps):
        j = thresholds[i].searchsorted(u)
        image = shift * M
        image[i] += M[j] / law[i]
        M += gain * (image - M @ (M.T @ (law[:, None] * image)))
        i = j


def race_one_step():
    i, j = np.indices((50, 50))
    flux = np.where(i // 17 == j // 17, 1, 0.05) * (1 + 0.5 * np.sin(i + j))
    transition, law = flux / flux.sum(axis=1, keepdims=True), flux.sum(axis=1) / flux.sum()
    chain, best = mf.MarkovChain(transition), {}
    runs = {
        "NumPy": (50_000, lambda n: numpy_steps(transition, law, n)),
        "masterflow": (
            5_000_000,
            lambda n: mf.spectral.markov_spectrum(chain, modes=3, steps=n, seed=0),
        ),
    }
    for _ in range(5):
        for name, (steps, run) in runs.items():
            start = time.perf_counter()
            run(steps)
            best[name] = min(best.get(name, np.inf), 1e9 * (time.perf_counter() - start) / steps)
    slow, fast = best.values()
    print(f"A step on 50 states: NumPy {slow:.0f} ns, ours {fast:.1f} ns; ratio {slow / fast:.0f}.")


def main(nodes=1_000_000):
    warnings.simplefilter("error", mf.AccuracyWarning)
    race_one_step()
    print("| Method | Seconds | Ours / this | Eigenvalue | Nodes right | Peak MB |")
    ours = None
    for method in (oja, eigsh, lobpcg):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, value, right, peak = fresh.submit(split, method, nodes).result()
        ours = ours or seconds
        print(
            f"| {method.__name__} | {seconds:.1f} | {ours / seconds:.1f} | {value:.5f} | "
            f"{right:.2%} | {peak:.0f} |"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
