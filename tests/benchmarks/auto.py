"""Does `Auto` keep to its budget, and choose well? The models are those of random_models.py.

    OMP_NUM_THREADS=1 python tests/benchmarks/auto.py [--models 300] [--seed 0] [--rtol R]

Two models in three have an observable, and one in five has data with a history. Times are processor
seconds. `Auto` runs first, so it alone compiles. Its rival is the quickest named method that is as
precise on the targets, or within 1%; a simulation gets just the members that it needs for that.
"""

import argparse
import contextlib
import json
import signal
import time
import warnings

import numpy as np
import pandas as pd
import scipy
from calibration import CutOff, cut_off
from random_models import PARTS, Case, Signals, methods

import masterflow as mf

OBSERVABLES = [
    {},
    {},
    {"f": lambda w: w @ w},
    {"f": lambda w: np.mean(np.logaddexp(0, w))},
    {"f": lambda w, z: (z[0] - w[0]) ** 2},
    {"f": lambda w: np.max(abs(w))},
]


@np.errstate(all="ignore")
def precision(result):
    """The largest uncertainty of a target, over its scale."""
    shares = []
    if "passage_mean" in result:
        shares.append(result.passage_mean_uncertainty / np.maximum(result.passage_mean, 1))
    if "f_mean" in result:
        scale = np.fmax(abs(result.f_mean), np.sqrt(result.f_variance))
        shares.append(result.f_mean_uncertainty / scale)
    for part in (x for x in PARTS if f"{x}_mean" in result) if not shares else ():
        variance = np.maximum(result[f"{part}_variance"], 1e-14)
        shares.append(result[f"{part}_mean_uncertainty"] / np.sqrt(variance))
        shares.append(result[f"{part}_variance_uncertainty"] / variance)
    return max(np.nan_to_num(x.values, nan=np.inf).max() for x in shares)


def timed(call, longest=0.0):
    """The result or None, the seconds, and whether it warned."""
    start, result = time.process_time(), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with contextlib.suppress(CutOff, mf.UnsupportedError, mf.ConvergenceError):
            try:
                signal.setitimer(signal.ITIMER_PROF, longest)
                result = call()
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return result, time.process_time() - start, bool(caught)


def rival(case, observe, wanted, longest):
    """The least time in which a named method is so precise; at most ``longest``."""
    for name, method in methods(case).items():
        if name in ("Auto", "FluidLimit"):
            continue
        is_sampled = hasattr(method, "members")
        for _ in range(1 + 2 * is_sampled):
            result, seconds, _ = timed(lambda x=method: case.answer(x, observe=observe), longest)
            if result is None or not np.isfinite(reached := precision(result)):
                break
            if reached <= 1.05 * wanted:
                longest = min(longest, seconds)
            if is_sampled:
                members = int(np.clip(method.members * (reached / wanted) ** 2, 16, 10**7))
                method = type(method)(members=members, seed=0, threads=1, progress=False)
    return longest


def trial(seed, auto):
    rng = np.random.default_rng([*seed, 1])
    case = (Signals if rng.random() < 0.2 else Case)(seed)
    observe = OBSERVABLES[rng.integers(len(OBSERVABLES))]
    result, seconds, warned = timed(lambda: case.answer(auto, observe=observe))
    row = {"model": seed[1], "verb": case.verb, "seconds": seconds, "warned": warned}
    if result is None:
        return row | {"method": "refused", "budget": 30.0}
    run, reached = json.loads(result.runs)[0], precision(result)
    row |= {"method": result.method, "work": run["work"], "budget": run["budget"]}
    row |= {"precision": reached, "tried": run["tried"]}
    if np.isfinite(reached):
        row["rival"] = rival(case, observe, max(reached, auto.rtol or 0.01), 2 * seconds + 0.3)
    return row


def report(table, rtol):
    print(table.groupby("method").seconds.agg(["size", "median", "max"]).round(2))
    print(f"Median {table.seconds.median():.2f} s, longest {table.seconds.max():.1f} s")
    print(f"Most of a budget: {(table.seconds / table.budget).max():.2f}")
    ratio = (table.seconds / table.work)[table.work > 1].quantile([0, 0.5, 1])
    print(f"Seconds over counted work, least, median and most: {ratio.round(2).tolist()}")
    excess = (table.seconds - 0.3) / table.rival
    worst = table.loc[excess.idxmax()]
    print(f"Seconds less 0.3, over the rival's: median {excess.median():.2f}, ", end="")
    print(f"above 1.5 in {(excess > 1.5).sum()} of {excess.count()}, ", end="")
    print(f"worst {worst.seconds:.2f} s against {worst.rival:.2f} s")
    print(f"Warned: {table.warned.sum()}. ", end="")
    print(f"Short of {rtol:.0%} in silence: {((table.precision > rtol) & ~table.warned).sum()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--save", help="a CSV file for all the calls")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, cut_off)
    auto = mf.Auto(rtol=options.rtol)
    for name in scipy.submodules:  # imports are not timed, and must not be cut off
        getattr(scipy, name)
    trial((options.seed, options.models), auto)
    table = pd.DataFrame([trial((options.seed, k), auto) for k in range(options.models)])
    if options.save:
        table.to_csv(options.save)
    report(table, options.rtol or 0.1)
