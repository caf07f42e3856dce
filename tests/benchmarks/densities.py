"""What a density costs: MasterEquation against MonteCarlo, and Fokker-Planck against sparse LU.

python tests/benchmarks/densities.py
"""

import timeit

import numpy as np
import scipy

import masterflow as mf

EDGES, TARGET = np.linspace(-2, 2, 401), 1e-4


def best(function, rounds):
    return min(timeit.repeat(function, number=1, repeat=rounds))


def true_cells(gain):
    """From the fixed point of the characteristic function, which needs none of our grids."""
    q, z = 0.05 * np.sinh(np.linspace(0, 8.5, 1500)), np.linspace(-8, 8, 801)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    kick, psi = weights * np.exp(-((gain * 2 * z * q[:, None]) ** 2) / 2), np.ones(len(q))
    shrunk = np.minimum(abs(1 - gain * 4 * z**2) * q[:, None], q[-1])
    for _ in range(90):
        psi = np.vecdot(scipy.interpolate.CubicSpline(q, psi)(shrunk), kick)
    fine = (np.arange(12_000) + 0.5) * 0.01
    below = np.sin(np.outer(EDGES, fine)) @ (scipy.interpolate.CubicSpline(q, psi)(fine) / fine)
    return np.diff(below) * 0.01 / np.pi


def master_equation():
    data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    model, truth = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.05), initial=0), true_cells(0.05)
    found = {}
    for method in (mf.MasterEquation(), mf.MonteCarlo(members=50_000, seed=0, progress=False)):
        laws = []
        seconds = best(lambda x=method, y=laws: y.append(model.stationary(x, bins={"w": EDGES})), 2)
        found[type(method).__name__] = seconds, abs(laws[0].probability - truth).sum().item()
    for name, (seconds, error) in found.items():
        print(f"{name}: L1 error {error:.1e} in {seconds:.2f} s")
    needed = seconds * (error / TARGET) ** 2
    print(
        f"MonteCarlo would need {needed:.0f} s for {TARGET}: "
        f"{needed / found['MasterEquation'][0]:.0f} times as long."
    )


def fokker_planck(diffusion):
    rule = mf.rule(lambda w, x: np.array([w[0] - w[0] ** 3 + 0.1, -w[1]]) + x)
    data = mf.Independent(x=mf.Normal(std=[1, 1]))
    model = mf.Ensemble(rule, data, mf.Constant(0.1), initial=[1, 0])
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(100, 100))
    matrix, times = scipy.sparse.kronsum(line, line, format="csc"), []
    for _ in range(10):
        times.append(
            [
                best(lambda: model.stationary(mf.KramersMoyal(cells=100, diffusion=diffusion)), 1),
                best(
                    lambda: scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A").solve(
                        np.ones(10_000)
                    ),
                    1,
                ),
                best(lambda: scipy.sparse.linalg.splu(matrix).solve(np.ones(10_000)), 1),
            ]
        )
    ours, tuned, default = np.min(times, axis=0)
    print(
        f"Fokker-Planck, {diffusion}, 100 x 100 cells: {ours:.3f} s. splu: {tuned:.3f} s with its "
        f"best ordering (ratio {ours / tuned:.1f}), "
        f"{default:.3f} s by default (ratio {ours / default:.1f})."
    )


if __name__ == "__main__":
    fokker_planck("central")
    fokker_planck("raw")
    master_equation()
