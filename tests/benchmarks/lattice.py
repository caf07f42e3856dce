"""Race the subtraction-free elimination against SciPy's sparse LU on a 500 x 500 lattice.

    python tests/benchmarks/lattice.py

One coordinate moves at a time, each in its own double well, so the stationary law is a product and
the passage time a birth-death sum. Both solvers get the matrix that ExactPiecewise builds.
"""

import resource
import time
from unittest import mock

import mpmath
import numpy as np
import scipy

import masterflow as mf
from masterflow._propagators.exact_piecewise import long_run
from masterflow._propagators.exact_piecewise.sites import Explorer

SIDE, GAIN, PULL, ROUNDS = 500, 1 / 160, 0.312, 3
W = (np.arange(SIDE) - 250) * GAIN


def declare(start):
    rule = mf.rule(lambda w, z: z + PULL * (w - w**3)).signed().random_coordinate()
    data = mf.Independent(z=mf.Normal(std=[1, 1]))
    return mf.Ensemble(
        rule, data, mf.Constant(GAIN), initial=start, projection=mf.Box(low=W[0], high=W[-1])
    )


def references():
    """The law of one coordinate, and its mean time from the low wall to the high one."""
    mpmath.mp.dps = 60
    up = [mpmath.ncdf(PULL * (w - w**3)) / 2 for w in map(mpmath.mpf, W)]
    law = [mpmath.mpf(1)]
    for k in range(1, SIDE):
        law.append(law[-1] * up[k - 1] / (0.5 - up[k]))
    law = np.array(law) / sum(law)
    return law.astype(float), float(sum(np.cumsum(law)[:-1] / law[:-1] / up[:-1]))


def timed(owner, name, log):
    """Record the arguments, the result and the seconds of each call."""
    function = getattr(owner, name)

    def wrapper(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        log.append((arguments, result, time.perf_counter() - start))
        return result

    return mock.patch.object(owner, name, wrapper)


def sparse_lu(moves, kept, side, transposed):
    matrix = (scipy.sparse.eye_array(moves.shape[0]) - moves).tocsr()[kept][:, kept].tocsc()
    start = time.perf_counter()
    solver = scipy.sparse.linalg.splu(matrix, permc_spec="MMD_AT_PLUS_A")
    return solver.solve(side[kept], "T" if transposed else "N"), time.perf_counter() - start


def race(solver, ask):
    builds, solves = [], []
    with timed(Explorer, "sites", builds), timed(long_run, solver, solves):
        start = time.perf_counter()
        ask()
        whole = time.perf_counter() - start
    ((arguments, answer, seconds),) = solves
    return arguments, answer, [whole, builds[0][2], seconds]


def main():
    law, passage = references()
    model, exact, product = declare([W[0], 0]), mf.ExactPiecewise(), np.outer(law, law).ravel()
    times, errors = {"stationary": [], "passage": []}, {}
    for _ in range(ROUNDS):
        (moves, *_), (ours, _), seconds = race("limit_law", lambda: model.stationary(exact))
        kept = np.arange(SIDE**2) != product.argmax()
        theirs, lu = sparse_lu(moves, kept, (1.0 * ~kept) @ moves, True)
        theirs = np.insert(theirs, product.argmax(), 1) / (1 + theirs.sum())
        times["stationary"].append([*seconds, lu])
        errors["stationary"] = [abs(x / product - 1).max() for x in (ours, theirs)]
        leaves = {"w_0": (-np.inf, W[-1])}
        (moves, _, start, left), ours, seconds = race(
            "escape", lambda x=leaves: model.first_passage(exact, leaves=x)
        )
        theirs, lu = sparse_lu(moves, ~left, np.ones(len(left)), False)
        times["passage"].append([*seconds, lu])
        errors["passage"] = [abs(x / passage - 1) for x in (ours.mean, theirs @ start[~left])]
    print(f"{SIDE} x {SIDE} sites; the passage takes {passage:.3g} steps. Best of {ROUNDS}.")
    for name, rows in times.items():
        whole, build, solve, lu = np.min(rows, axis=0)
        print(
            f"{name}: whole call {whole:.2f} s, build {build:.2f} s, solve {solve:.2f} s, "
            f"splu {lu:.2f} s; "
            f"solve / splu {solve / lu:.2f}, whole / splu {whole / lu:.2f}; relative error "
            f"{errors[name][0]:.1e}, splu's {errors[name][1]:.1e}"
        )
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB.")


if __name__ == "__main__":
    main()
