"""The time and memory of `ExactMoments`, beside what simulation needs for 0.1%.

OMP_NUM_THREADS=1 python tests/benchmarks/exact_moments.py
"""

import resource
import time

import numpy as np

import masterflow as mf

STEPS = 10_000


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def power_law(size, is_dense=False):
    spectrum = np.arange(1, size + 1) ** -1.5
    x, risk = mf.Normal(std=np.sqrt(spectrum)), lambda w: spectrum @ w**2
    if is_dense:
        turn = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
        covariance = turn * spectrum @ turn.T
        x, risk = mf.MultivariateNormal(mean=0, covariance=covariance), lambda w: w @ covariance @ w
    data = mf.Independent(x=x, y=mf.Normal(std=0.1))
    return mf.Ensemble(mf.rules.lms, data, 0.2, initial=np.ones(size)), risk


def table(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + rng.normal(size=rows)
    data = mf.Empirical({"x": x, "y": y})
    model = mf.Ensemble(mf.rules.lms, data, 0.5 / columns, initial=np.zeros(columns))
    return model, lambda w: np.mean((x @ w - y) ** 2)


def delay_line(taps):
    data = mf.Independent(u=mf.Normal(), y=mf.Normal()).delay_line("u", taps=taps, name="x")
    return mf.Ensemble(mf.rules.lms, data, 0.02, initial=np.ones(taps)), lambda w: w @ w


if __name__ == "__main__":
    for name, (model, risk), members in [
        ("1,000 Gaussian inputs", power_law(1000), 256),
        ("100,000 Gaussian inputs", power_law(100_000), 16),
        ("1,000 with a dense covariance", power_law(1000, is_dense=True), 8),
        ("a table of 500 by 50", table(500, 50), 256),
        ("a delay line of 5 taps", delay_line(5), 4000),
    ]:
        request = {"observe": {"risk": risk}, "keep": ()}
        exact, seconds = timed(model.evolve, mf.ExactMoments(), steps=STEPS, **request)
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        # The time for 0.1% in the last risk follows from the standard error of a small ensemble.
        simulation = mf.MonteCarlo(members=members, seed=0, threads=1, progress=False)
        model.evolve(simulation, steps=[1], **request)
        run, small = timed(model.evolve, simulation, steps=[STEPS], **request)
        value, stderr = exact.risk_mean[-1].item(), run.risk_mean_stderr.item()
        print(
            f"{name}: {seconds:.2f} s, peak so far {megabytes:.0f} MB; simulation is "
            f"{(run.risk_mean.item() - value) / stderr:+.1f} standard errors off, and needs "
            f"{small * (stderr / value / 1e-3) ** 2:.2g} s"
        )
    for name, (model, _) in [("1,000 inputs", power_law(1000)), ("1,000 by 200", table(1000, 200))]:
        print(f"stability_limit, {name}: {timed(mf.analysis.stability_limit, model)[1]:.2f} s")
    start = time.perf_counter()
    try:
        delay_line(6)[0].stationary(mf.ExactMoments())
    except mf.UnsupportedError:
        print(f"6 taps are refused in {time.perf_counter() - start:.2f} s")
