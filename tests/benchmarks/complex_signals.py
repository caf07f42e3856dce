"""Complex rules beside NumPy, and the exact moments of complex LMS beside those of real LMS.

    OMP_NUM_THREADS=1 python tests/benchmarks/complex_signals.py

The two sides of each ratio take turns, and each figure is the best of all rounds.
"""

import timeit
from functools import partial

import numpy as np

import masterflow as mf

ROUNDS = 5
RISK = {"risk": lambda w: np.sum(abs(w) ** 2)}


def lms(size, normal=mf.ComplexNormal):
    data = mf.Independent(x=normal(std=np.ones(size)), y=normal(std=0.1))
    return mf.Ensemble(mf.rules.lms, data, 0.4 / size, initial=np.ones(size))


def simulated(model, members, steps):
    method = mf.MonteCarlo(members=members, seed=0, threads=1, progress=False)
    return model.evolve(method, steps=[steps], observe=RISK, keep=()).risk_mean.item()


def lms_in_numpy(size, members, steps):
    """All members at once, with each step's numbers from one call."""
    rng = np.random.default_rng(0)
    w = np.ones((members, size), complex)
    for _ in range(steps):
        z = rng.standard_normal((members, 2 * size + 2)).view(complex) * 0.5**0.5
        x = z[:, :-1]
        w += (0.4 / size * (0.1 * z[:, -1] - np.einsum("mi,mi->m", w, x)))[:, None] * x.conj()
    return np.mean(np.sum(abs(w) ** 2, axis=1))


def transforms_in_numpy(w, members, steps):
    """The transforms alone, into an array that is there already."""
    stack = np.tile(w, (members, 1))
    out = stack.copy()
    for _ in range(steps):
        np.fft.fft(stack, out=out)


def race(title, **sides):
    for side in sides.values():
        side()  # it compiles
    times = np.min([[timeit.timeit(x, number=1) for x in sides.values()] for _ in range(ROUNDS)], 0)
    shown = ", ".join(f"{name} {t:.3f} s" for name, t in zip(sides, times, strict=True))
    print(f"{title}: {shown}; ratio {times[0] / times[1]:.2f}")


def main():
    ours = partial(simulated, lms(32), 1000, 2000)
    theirs = partial(lms_in_numpy, 32, 1000, 2000)
    print(f"E |w|^2 is {ours():.5f}, and in NumPy {theirs():.5f}")
    race("LMS, 32 taps, 1,000 members, 2,000 steps", numpy=theirs, masterflow=ours)

    w = np.random.default_rng(0).standard_normal(2048).view(complex)
    rule = mf.rule(lambda w: np.fft.fft(w, norm="ortho") - w)
    race(
        "FFT of 1,024 points, 32 members, 10,000 steps",
        masterflow=partial(simulated, mf.Ensemble(rule, mf.Independent(), 1, initial=w), 32, 10**4),
        numpy=partial(transforms_in_numpy, w, 32, 10**4),
    )

    exact = mf.ExactMoments()
    questions = {
        "stationary risk": lambda m: m.stationary(exact, observe=RISK, keep=()),
        "risk at 2,000 steps": lambda m: m.evolve(exact, steps=2000, observe=RISK, keep=()),
        "stability limit": mf.analysis.stability_limit,
        "stationary covariance": lambda m: m.stationary(exact),
    }
    for title, ask in questions.items():
        sides = {"complex": partial(ask, lms(1000)), "real": partial(ask, lms(1000, mf.Normal))}
        race(f"1,000 inputs, {title}", **sides)


if __name__ == "__main__":
    main()
