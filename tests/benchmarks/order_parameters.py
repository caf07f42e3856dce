"""The cost of `OrderParameters` against N, on the committee machine of models/committee.py.

OMP_NUM_THREADS=1 python tests/benchmarks/order_parameters.py
"""

import runpy
import time
from pathlib import Path

import masterflow as mf

STUDY = runpy.run_path(str(Path(__file__).parents[2] / "models/committee.py"))
MEMBERS = 256


def seconds(size, method, steps):
    model, start = STUDY["build"](size), time.perf_counter()
    run = model.evolve(method, steps=steps, observe=STUDY["OBSERVE"], keep=())
    return time.perf_counter() - start, run


if __name__ == "__main__":
    full = mf.MonteCarlo(members=MEMBERS, seed=0, threads=1, progress=False)
    for size in (100, 100_000):
        for method, steps in ((mf.OrderParameters(full), 50_000), (full, 2_000_000 // size)):
            short, long = (min(seconds(size, method, [n])[0] for _ in range(3)) for n in (1, steps))
            each = 1e9 * (long - short) / (steps - 1) / MEMBERS
            print(f"N = {size:,}, {type(method).__name__}: {each:,.0f} ns a member-step")
    print(f"ODE to 60 N: {seconds(10_000, mf.OrderParameters(), [600_000])[0]:.1f} s")
    methods = mf.PerturbativeOU(), mf.MonteCarlo(members=20_000, seed=0, progress=False)
    (wait, theory), (_, sampled) = (
        seconds(500, mf.OrderParameters(x), [2_500, 10_000, 30_000]) for x in methods
    )
    ratios = (theory.R_variance / sampled.R_variance).values.reshape(3, -1)
    print(f"Fluctuations at N = 500: {wait:.1f} s; Var R over simulation's:\n{ratios.round(3)}")
