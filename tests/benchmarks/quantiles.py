"""Quantiles and spectra by simulation: how often they cover the truth, their time and memory.

    OMP_NUM_THREADS=1 python tests/benchmarks/quantiles.py [coverage] [speed] [memory]

Run `memory` alone, since it reports the peak of the whole process.
"""

import resource
import sys
import timeit
import warnings
from functools import partial

import numpy as np
import scipy

import masterflow as mf

SEEDS = 200
ROUNDS = 7
LEVELS = np.array([0.5, 0.99])
NOISE = mf.Independent(x=mf.Normal())
RELAX = mf.rule(lambda w, x: x - w)
RISK = {"risk": lambda w: w @ w / 2}


def report(title, runs, name, truth):
    errors = np.array([abs(x[name].values - truth) for x in runs])
    stated = np.array([x[f"{name}_uncertainty"].values for x in runs])
    covered = (errors <= stated).mean(axis=0).ravel()
    if len(covered) <= 6:
        print(f"{title}: covered {covered}")
        return
    peak = truth.argmax()
    ratio = np.median(stated[:, peak]) / np.median(errors[:, peak])
    print(
        f"{title}: covered {covered.mean():.3f} in all, {covered[0]} at the first, "
        f"{covered[peak]} at the peak, {covered.min()} at worst; at the peak the median "
        f"uncertainty is {ratio:.1f} times the median error"
    )


def seeded(verb, members=1000, **request):
    return [verb(mf.MonteCarlo(members=members, seed=k), **request) for k in range(SEEDS)]


def spectra(title, model, lags, quantity, exact, **request):
    runs = seeded(model.stationary, lags=lags, **request)
    found = [mf.analysis.power_spectrum(x, quantity) for x in runs]
    report(f"{title}, {lags} lags", found, "power", exact(found[0].frequency.values))


def transfer(numerator, denominator, f):
    return abs(scipy.signal.freqz(numerator, denominator, 2 * np.pi * f)[1]) ** 2


def coverage():
    model = mf.Ensemble(RELAX, NOISE, 0.1, initial=0)
    normal = scipy.stats.norm.ppf(LEVELS) / 19**0.5
    for members in 1000, 30_000:
        runs = seeded(model.evolve, members, steps=range(200), quantiles=LEVELS)
        runs = [x.isel(step=-1) for x in runs]
        report(f"median and 99%, evolve, {members} members", runs, "w_quantile", normal)
    lags = np.array([0, 1, 10, 50])
    runs = seeded(model.stationary, quantiles=LEVELS, lags=lags)
    report("median and 99%, stationary", runs, "w_quantile", normal)
    report(f"autocovariance at {lags}", runs, "w_autocovariance", 0.9**lags / 19)

    for count in 20, 60, 100, 400:
        spectra("relaxation", model, count, "w", partial(transfer, 0.1, [1, -0.9]))
    square = {"square": lambda w: w**2}
    exact = partial(transfer, (2 * (1 - 0.81**2)) ** 0.5 / 19, [1, -0.81])
    spectra("its square", model, 60, "square", exact, observe=square)
    ball = mf.Ensemble(RELAX.with_momentum(0.9), NOISE, 0.05, initial=0)
    for count in 50, 200:
        spectra("momentum", ball, count, "w", partial(transfer, 0.05, [1, -1.85, 0.9]), keep="w")
    turning = mf.rule(lambda w, x: x - (1 - 2j) * w)
    turning = mf.Ensemble(turning, mf.Independent(x=mf.ComplexNormal()), 0.1, initial=0)
    spectra("complex", turning, 100, "w", partial(transfer, 0.1, [1, -0.9 - 0.2j]))
    slow = mf.Ensemble(RELAX, mf.Independent(x=mf.Normal(), y=mf.Normal()), 0.01, initial=0)
    noisy = {"noisy": lambda w, y: w + y}

    def both(f):
        return 1 + transfer(0.01, [1, -0.99], f)

    spectra("a slow mode under white noise", slow, 20, "noisy", both, observe=noisy, members=200)


def lms(members, **request):
    data = mf.Independent(x=mf.Normal(std=np.ones(30)), y=mf.Normal(std=0.1))
    model = mf.Ensemble(mf.rules.lms, data, 0.01, initial=np.ones(30))
    method = mf.MonteCarlo(members=members, seed=0, progress=False)
    return model.evolve(method, steps=1000, observe=RISK, keep=(), **request)


def speed():
    for members in 1000, 10_000, 100_000:
        sides = partial(lms, members), partial(lms, members, quantiles=[0.1, 0.5, 0.9])
        times = [[timeit.timeit(x, number=1) for x in sides] for _ in range(ROUNDS)]
        plain, ranked = np.min(times, axis=0)
        print(
            f"LMS, 30 weights, {members:,} members, 1,000 steps: {plain:.3f} s, and with three "
            f"quantiles {ranked:.3f} s; ratio {ranked / plain:.2f}"
        )


def memory():
    seconds = timeit.timeit(partial(lms, 10**6, quantiles=[0.1, 0.5, 0.9]), number=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"A million members, 1,000 recorded steps: {seconds:.0f} s, and {peak:.0f} MB at most")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.AccuracyWarning)
    for name in sys.argv[1:] or ["coverage", "speed"]:
        globals()[name]()
