"""The speed of the modes' recursion, beside the same equations written by hand in NumPy.

OMP_NUM_THREADS=1 python tests/benchmarks/deterministic_equivalent.py
"""

import time
import tracemalloc

import numpy as np
from scipy.special import expit, roots_hermitenorm

import masterflow as mf

THEORY = mf.DeterministicEquivalent(cross_check=False)
GAIN = 0.5


def spectrum_of(size):
    spectrum = np.arange(1.0, size + 1) ** -1.5
    return spectrum / spectrum.sum()


def logistic(size):
    spectrum, teacher = spectrum_of(size), np.full(size, 2.0)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), u=mf.Uniform())
    data = data.derive(y=lambda x, u: 1.0 * (u < expit(teacher @ x)))
    rule = mf.gradient_descent(lambda w, x, y: np.logaddexp(0, w @ x) - y * (w @ x), state="w")
    model = mf.Ensemble(rule, data, GAIN, initial=np.zeros(size))
    return model, lambda w: spectrum @ (w - teacher) ** 2


def logistic_by_hand(size, steps, nodes=24):
    """The same closure, with a product rule of Gauss and Hermite at each step."""
    spectrum, t = spectrum_of(size), np.full(size, 2.0)
    line, weights = roots_hermitenorm(nodes)
    z = np.array([np.repeat(line, nodes), np.tile(line, nodes)])
    weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
    m, v, curve = np.zeros(size), np.zeros(size), []
    for _ in range(steps):
        square = m * m + v
        cross = spectrum @ (m * t)
        factor = np.linalg.cholesky([[spectrum @ t**2, cross], [cross, spectrum @ square + 1e-12]])
        inverse = np.linalg.inv(factor)
        label, guess = expit(factor @ z)
        noise = weights * (label - 2 * label * guess + guess**2)
        i = noise.sum()
        g = z @ (weights * (label - guess)) @ inverse
        h = inverse.T @ (z * noise @ z.T - i * np.eye(2)) @ inverse - np.outer(g, g)
        rate = GAIN * spectrum
        bent = h[0, 0] * t * t + 2 * h[0, 1] * t * m + h[1, 1] * square
        v = (1 + rate * g[1]) ** 2 * v + GAIN * rate * (i + spectrum * bent)
        m = m + rate * (g[0] * t + g[1] * m)
        curve.append(spectrum @ ((m - t) ** 2 + v))
    return curve[-1]


def least_squares(size):
    spectrum = spectrum_of(size)
    data = mf.Independent(x=mf.Normal(std=spectrum**0.5), y=mf.Normal(std=0.1))
    return mf.Ensemble(mf.rules.lms, data, GAIN, initial=np.ones(size)), lambda w: spectrum @ w**2


def least_squares_by_hand(size, steps):
    """The second moments alone, with the factors that do not change taken out of the loop."""
    spectrum, s = spectrum_of(size), np.ones(size)
    kept, heating = 1 - 2 * GAIN * spectrum + 2 * (GAIN * spectrum) ** 2, GAIN**2 * spectrum
    for _ in range(steps):
        risk = spectrum @ s
        s = kept * s + heating * (risk + 0.01)
    return spectrum @ s


def timed(function, *arguments, repeats=3):
    """The result, the time of the first call and the least time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return result, times[0], min(times)


def last(make, size, steps, method=THEORY):
    model, risk = make(size)
    return model.evolve(method, steps=steps, observe={"risk": risk}, keep=()).risk_mean[-1].item()


if __name__ == "__main__":
    last(least_squares, 300, 1)  # the imports
    ours, first, best = timed(last, logistic, 1000, 10_000)
    theirs, _, by_hand = timed(logistic_by_hand, 1000, 10_000)
    print(
        f"Logistic, 1,000 inputs, 10,000 recorded steps: {best:.2f} s ({first:.2f} s at first); "
        f"NumPy takes {by_hand / best:.1f} times as long, and differs by {theirs / ours - 1:.0e}"
    )
    print(f"100,000 inputs: {timed(last, logistic, 100_000, 10_000, repeats=1)[1]:.1f} s")
    for make in (logistic, least_squares):
        seconds = timed(last, make, 1000, np.geomspace(1, 1e7, 100).astype(int), repeats=1)[1]
        print(f"1e7 steps, recorded at 100, {make.__name__}: {seconds:.1f} s")

    exact = mf.ExactMoments(cross_check=False)
    for size, steps in [(1000, 200_000), (100_000, 10_000)]:
        fixed = timed(last, least_squares, size, steps // 10, exact)[2]
        ours, _, whole = timed(last, least_squares, size, steps + steps // 10, exact)
        theirs, _, by_hand = timed(least_squares_by_hand, size, steps + steps // 10)
        step = (whole - fixed) / steps
        print(
            f"ExactMoments, {size:,} inputs: {1e6 * step:.2f} us a step; NumPy takes "
            f"{by_hand / 1.1 / steps / step:.1f} times as long, "
            f"and differs by {theirs / ours - 1:.0e}"
        )
    for size in (10_000, 100_000, 1_000_000):
        tracemalloc.start()
        last(logistic, size, [20])
        print(f"{size:,} inputs: {tracemalloc.get_traced_memory()[1] / size:.0f} bytes for each")
        tracemalloc.stop()
