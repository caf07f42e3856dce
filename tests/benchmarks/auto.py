"""Does `Auto` meet its 1%? The random models of calibration.py, against plain NumPy.

    OMP_NUM_THREADS=1 python tests/benchmarks/auto.py [--models 100] [--seed 0] [--signals]

An error counts as far as it passes three standard errors of the reference. A model whose reference
diverges, or cannot tell, has no answer.
"""

import argparse
import json
import time
import warnings

import numpy as np
import pandas as pd
from calibration import Case, Signals, judge

import masterflow as mf


def trial(case, numbers):
    reference = case.reference(numbers)
    if not reference or not all(np.isfinite(x).all() for x in reference.values()):
        return None
    row, start = {"rule": case.rule, "verb": case.verb, "size": case.size}, time.perf_counter()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = case.answer(mf.Auto())
        run = json.loads(result.runs)[0]
        row |= {"sure": judge(result, reference)["sure"], "warned": bool(caught)}
        row |= {"chosen": run["chosen"].partition("(")[0], "tried": run["tried"]}
    except mf.MasterflowError as error:
        row |= {"sure": np.inf, "warned": True, "chosen": "none", "tried": str(error)}
    return row | {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--numbers", type=float, default=4e7, help="the work of each reference")
    parser.add_argument("--signals", action="store_true")
    options, rows = parser.parse_args(), []
    for k in range(3 * options.models):
        case = (Signals if options.signals else Case)((options.seed, k))
        if len(rows) < options.models and (row := trial(case, options.numbers)):
            rows.append(row)
            if row["warned"] or row["sure"] > 0.01 or row["seconds"] > 8:
                print(k, row, flush=True)
    table = pd.DataFrame(rows)
    meets = table.sure <= 0.01
    print(f"Of {len(table)} models: met quietly {(meets & ~table.warned).mean():.0%}; ", end="")
    print(f"met or warned {(meets | table.warned).mean():.0%}; ", end="")
    print(f"silently off by 5%: {((table.sure > 0.05) & ~table.warned).sum()}")
    print(f"Median {table.seconds.median():.2f} s, longest {table.seconds.max():.0f} s")
    print(table.groupby("chosen").seconds.agg(["size", "median", "max"]).round(2))
