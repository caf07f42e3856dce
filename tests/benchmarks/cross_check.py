"""What the cross-check adds to the time of an answer.

    python tests/benchmarks/cross_check.py

Each model is answered with it and without, in turn, and the best of three counts. The first call,
which also compiles the simulation, is given apart. Answers that take over 3 s without it are left
out, to keep this short.
"""

import math
import os
import signal
import time
import warnings

import attrs
import numpy as np
import pandas as pd
from calibration import CutOff, cut_off
from random_models import Case

import masterflow as mf


def questions():
    for seed in range(40):
        case = Case((0, seed))
        for method in [mf.ExactMoments(), mf.FluidLimit(), mf.PerturbativeOU(), mf.KramersMoyal()]:
            if case.size == 1 or not isinstance(method, mf.KramersMoyal):
                yield f"{case.rule}, {case.size}, {case.verb}", case.answer, method
    data = mf.Independent(x=mf.Discrete([-1, 1]))
    untraced = mf.Ensemble(
        mf.rule(lambda w, x: x - math.sinh(w)), data, mf.Constant(0.05), initial=1
    )
    yield "untraced, evolve", lambda x: untraced.evolve(x, steps=200), mf.PerturbativeOU()
    yield "untraced, stationary", untraced.stationary, mf.PerturbativeOU()


def seconds(answer, method):
    start = time.perf_counter()
    answer(method)
    return time.perf_counter() - start


if __name__ == "__main__":
    os.environ["MASTERFLOW_CACHE"] = ""
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, cut_off)
    rows = []
    for name, answer, method in questions():
        both = attrs.evolve(method, cross_check=False), method
        try:
            signal.setitimer(signal.ITIMER_PROF, 3)
            answer(both[0])
        except (mf.UnsupportedError, mf.ConvergenceError, CutOff):
            continue
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        times = np.array([[seconds(answer, x) for x in both] for _ in range(3)])
        own, checked = times.min(axis=0)
        rows.append([name, type(method).__name__, own, checked - own, times[0, 1] - own])
    table = pd.DataFrame(rows, columns=["model", "method", "own", "added", "added at first"])
    print(table.sort_values("added").tail(8).round(2).to_string(index=False))
    print(table.describe().loc[["count", "50%", "max"]].round(2))
    print("Past 0.2 s and its own time:", (table.added > table.own.clip(lower=0.2)).sum())
