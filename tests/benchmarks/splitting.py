"""The time and the honesty of `Splitting`.

OMP_NUM_THREADS=1 PYTHONPATH=tests python tests/benchmarks/splitting.py
"""

import time
import warnings

import numpy as np
from propagators.test_splitting import quartic, splitting, two_channels

import masterflow as mf

WELLS = [(0.1, 1, 4168.939283), (0.1, 0.45, 1.358717049e12), (0.05, 0.5, 1.180903807e19)]

if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.AccuracyWarning)
    for size in (1, 20):
        for gain, noise, truth in WELLS:
            (model, request), start = quartic(gain, noise, size), time.perf_counter()
            result = model.first_passage(splitting(), **request)
            ratio, stderr = result.passage_mean / truth, result.passage_mean_stderr / truth
            seconds = time.perf_counter() - start
            print(
                f"{size} weights, {truth:.2g} steps: {ratio:.3f} +- {stderr:.3f}, {seconds:.1f} s"
            )
    (model, request), truth = quartic(*WELLS[1][:2]), WELLS[1][2]
    runs = [model.first_passage(splitting(seed=seed), **request) for seed in range(200)]
    covered = np.mean([abs(x.passage_mean - truth) <= x.passage_mean_uncertainty for x in runs])
    warned = sum(not mf.analysis.diagnostics(x).empty for x in runs)
    mean = np.mean([x.passage_mean / truth for x in runs])
    print(f"200 seeds: {covered:.1%} covered, {warned} warned, mean ratio {mean:.3f}")
    leaves = {"w_0": (-np.inf, 0)}
    runs = [two_channels().first_passage(splitting(seed=x), leaves=leaves) for x in range(20)]
    print(f"Two channels: {sum(not mf.analysis.diagnostics(x).empty for x in runs)} of 20 warned")
