"""Are the uncertainties honest? Random models, against a plain NumPy simulation.

    OMP_NUM_THREADS=1 python tests/benchmarks/calibration.py [--models 1000] [--seed 0]

An answer is one propagator's result for one model. Errors are counted only as far as they pass
three standard errors of the reference. A named method that takes over 10 s of processor time is cut
off, and counted apart. Each answer has the same weight, however many figures it has.

An uncertainty of inf is needless where the truth is finite. The reference shows that only if its
own standard error is under 5% of the scale; the share among all finite references is given too.
"""

import argparse
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from random_models import NUMBERS, PARTS, methods, random_case

import masterflow as mf

LONGEST = 10  # seconds for one answer


def figure(result, name, end=""):
    """As the reference has it; None if the result has not."""
    if name in ("mean", "variance"):
        own = [result[key].values for x in PARTS if (key := f"{x}_{name}{end}") in result]
        return np.concatenate(own, -1)
    if name == "covariance":
        return result[name + end].values[0, 1:2]
    if name == "marks":
        own = [
            result[x + end].values for x in ("tail_mean", "probability", "outside") if x in result
        ]
        rows = (result.sizes["step"],) if "step" in result.dims else ()
        return np.concatenate([x.reshape(*rows, -1) for x in own], -1) if own else None
    if name == "survival":
        return result[name + end].values if name in result else None
    return result[name + end].values


def scale_of(name, reference):
    true = reference[name][0]
    if name in ("marks", "diverged", "survival"):
        return 1.0
    if name in ("mean", "covariance"):
        spread = np.sqrt(np.maximum(reference["variance"][0], 1e-14))
        return spread if name == "mean" else spread[0] * spread[1:2]
    return np.maximum(true, 1 if name.startswith("passage") else 1e-14)


@np.errstate(all="ignore")
def figures_of(result, reference):
    """One row for each. Errors and uncertainties are in units of its scale."""
    tables = []
    for name, (true, stderr) in reference.items():
        if (got := figure(result, name)) is None:
            continue
        stated = figure(result, name, "_uncertainty")
        if name == "survival" and len(got) < len(true):  # only the horizon was asked for
            continue
        if name == "survival":
            got, stated = got[: len(true)], stated[: len(true)]
        scale = np.nan_to_num(scale_of(name, reference), nan=1.0, posinf=1.0)
        columns = {
            "got": got,
            "true": true,
            "error": np.where(np.isfinite(true), (abs(got - true) - 3 * stderr) / scale, np.inf),
            "stated": np.where(np.isfinite(got), stated / scale, np.inf),  # it claims nothing
            "is_pinned": stderr < 0.05 * scale,
            "is_measured": abs(got - true) > 5 * stderr + 1e-6 * scale,
        }
        tables.append(pd.DataFrame({k: np.ravel(x) for k, x in columns.items()}).assign(name=name))
    return pd.concat(tables).fillna({"error": 0.0})


def judge(result, reference):
    """How one answer fares."""
    x = figures_of(result, reference)
    is_far = (x.error > 0.15) & (x.error > 5 * x.stated.fillna(0))
    is_covered = x.error <= x.stated + 1e-6
    is_moment = np.isfinite(x.true) & ~x.name.isin(["marks", "diverged", "survival"])
    measured = x[x.is_measured & np.isfinite(x.stated) & np.isfinite(x.error)]
    worst = x.iloc[np.argmax((x.error / (x.stated.fillna(0) + 1e-6)).fillna(0) + 1e9 * is_far)]
    return {
        "chosen": result.method,
        "codes": " ".join(sorted(set(mf.analysis.diagnostics(result).code))),
        "covered": is_covered.mean(),
        "far": bool(is_far.any()),
        "inf": np.isinf(x.stated[is_moment & x.is_pinned]).mean(),
        "any_inf": np.isinf(x.stated[is_moment]).mean(),
        "ratio": (measured.stated / measured.error).median() if len(measured) else np.nan,
        "worst": f"{worst['name']} {worst.got:.4g} for {worst.true:.4g}, "
        f"{worst.error:.2g} scales off and {worst.stated:.2g} stated",
    }


class CutOff(BaseException):
    """An answer took too long."""


def cut_off(*_):
    raise CutOff


def trial(seed, numbers=NUMBERS, longest=0, only=None):
    """One row for each answer about one model."""
    case, rows = random_case(seed), []
    if not (reference := case.reference(numbers)):
        return []
    model = f"{case.rule}, {getattr(case, 'data', case.noise)}, {case.size}, {case.verb}"
    for name, propagator in methods(case).items():
        if only and name not in only:
            continue
        asked = {} if name == "ExactMoments" else case.asked()  # it has moments only
        with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
            start = time.perf_counter()
            try:
                signal.setitimer(signal.ITIMER_PROF, longest * (name != "Auto"))
                verdict = judge(case.answer(propagator, **asked), reference)
            except CutOff:
                verdict = {"cut": True}
            except (mf.UnsupportedError, mf.ConvergenceError) as error:
                verdict = {"refused": str(error)}
            except Exception as error:  # one fault should not end the campaign
                verdict = {"crash": repr(error)}
            signal.setitimer(signal.ITIMER_PROF, 0)
        seconds = time.perf_counter() - start
        rows.append({"seed": seed, "model": model, "method": name, "seconds": seconds} | verdict)
    return rows


def summary(answers):
    return pd.Series(
        {
            "answers": len(answers),
            "covered, %": 100 * answers.covered.mean(),
            "needed, %": 95 - 200 * np.sqrt(0.05 * 0.95 / len(answers)),
            "far off": answers.far.sum(),
            "inf, %": 100 * answers.inf.mean(),
            "inf, any reference, %": 100 * answers.any_inf.mean(),
            "median ratio": np.nanmedian([*answers.ratio, 0, np.inf]),
        }
    )


def answered(rows):
    return pd.DataFrame([x for x in rows if "far" in x])


def report(rows):
    answers = answered(rows)
    table = answers.groupby("method").apply(summary, include_groups=False)
    table.loc["all"] = summary(answers)
    print(f"{answers.seed.nunique()} models\n{table.round(1).to_string()}")
    print(f"{sum('cut' in x for x in rows)} answers were cut off")
    for row in rows:
        if "crash" in row or row.get("far"):
            print(row["seed"], row["model"], row["method"], row.get("crash") or row["worst"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a CSV file for all the answers, and the refusals")
    options, rows, done = parser.parse_args(), [], 0
    with ProcessPoolExecutor(2, None, signal.signal, (signal.SIGPROF, cut_off)) as pool:
        seeds = [(options.seed, k) for k in range(2 * options.models)]
        for own in pool.map(partial(trial, longest=LONGEST), seeds):
            rows += own
            if options.save:
                pd.DataFrame(rows).to_csv(options.save)
            if (done := done + bool(own)) == options.models:
                pool.shutdown(cancel_futures=True)
                break
    report(rows)
