"""How MonteCarlo grows with members, steps, threads and Dask workers, and how soon it starts.

python tests/benchmarks/scaling.py
"""

import os
import resource
import subprocess
import sys
import threading
import time

import xarray as xr

import masterflow as mf
from masterflow._backend.lane_kernel import _compiled

FIRST_CALL = """
import time; start = time.perf_counter(); import masterflow as mf; loaded = time.perf_counter()
rule, data = mf.rule(lambda w, x: x - w), mf.Independent(x=mf.Normal())
mf.Ensemble(rule, data, mf.Constant(0.1), initial=0).evolve(mf.MonteCarlo(), steps=100)
print(f"import {loaded - start:.2f} s, then the first call {time.perf_counter() - loaded:.2f} s")
"""


def run(members, steps, gain=0.05, **options):
    data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    model = mf.Ensemble(mf.rules.lms, data, mf.Constant(gain), initial=0)
    simulation = mf.MonteCarlo(members=members, seed=0, progress=False, **options)
    start = time.perf_counter()
    result = model.evolve(simulation, steps=[steps])
    return time.perf_counter() - start, result


def on_one_machine():
    for process in ("First", "Second"):
        print(process, "process:", end=" ", flush=True)
        subprocess.run([sys.executable, "-c", FIRST_CALL], check=True)
    mf.sweep(lambda k: run(100, 100, gain=k / 1000)[1], {"k": range(1, 101)}, progress=False)
    print("Compilations in a sweep of 100 gains:", _compiled.cache_info().misses)
    cases = [(10**5, 1000, 1), (10**6, 1000, 1), (10**5, 10_000, 1), (10**6, 1000, 2)]
    rounds = [[run(m, n, threads=threads)[0] for m, n, threads in cases] for _ in range(3)]
    base, members, steps, two = map(min, zip(*rounds, strict=True))
    print(f"Ten times the members: {members / base:.1f}; ten times the steps: {steps / base:.1f}.")
    print(f"Gain from two threads: {members / two:.2f}.")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB.")
    return round(20 / members * 1000)


def on_dask(steps):
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        both, workers = client.get_executor(), client.run(os.getpid)
        one = client.get_executor(workers=list(workers)[:1])
        run(10**5, 10, executor=both)
        (slow, first), (fast, second) = (run(10**6, steps, executor=x) for x in (one, both))
        threading.Timer(fast / 3, os.kill, [min(workers.values()), 9]).start()
        hurt, third = run(10**6, steps, executor=both)
    for result in (second, third):
        xr.testing.assert_identical(first, result)
    print(f"Dask: one worker {slow:.1f} s, two {fast:.1f} s, gain {slow / fast:.2f}.")
    print(f"With one killed {hurt:.1f} s. All three have the same bits.")


if __name__ == "__main__":
    on_dask(on_one_machine())
