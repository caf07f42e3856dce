"""Where Oja's rule goes when w is not symmetric, but w + w' is positive definite.

    python models/oja_nonsymmetric.py

The flow keeps span M(t) = span exp(w t) M(0). So k columns settle on the k eigenvalues of largest
real part, unless that splits a complex pair: then they turn for ever in its plane.
"""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

import masterflow as mf

SPIRAL = np.array([[3, 1, 0.5, 0], [0, 2, 1.5, 1], [0, -1.5, 2, 0.5], [0, 0, 0, 1]])
FREQUENCY = 1.5  # SPIRAL has the eigenvalues 3, 2 +- 1.5i and 1
FAST_SPIRAL = np.array([[2, 0, 0], [0, 1.5, 3], [0, -3, 1.5]])  # 2, and 1.5 +- 3i


def build(
    modes: int = 2, rate: float = 0.05, *, w: Any = SPIRAL, scaled: bool = True
) -> mf.Ensemble:
    """Every sample is w itself, and the start is a generic one."""
    rule = mf.rules.matrix_oja
    if scaled:
        rule = rule.scaled(lambda M: 1 / (1 + np.sum(M**2)))
    start = np.linalg.qr(np.random.default_rng(0).normal(size=(len(w), modes))).Q
    return mf.Ensemble(rule, mf.Empirical({"W": [w]}), mf.Constant(rate), initial=start)


def flow(modes: int, duration: float) -> tuple[Any, Any]:
    """The times, and M at those times, along the ODE."""
    run = build(modes, 0.05).evolve(mf.FluidLimit(), steps=round(duration / 0.05))
    return run.ode_time.values, run.M_mean.values


def residual(M: Any) -> Any:
    """|(I - M M') w M|, which is 0 only on an invariant subspace. M may be a stack of states."""
    return np.linalg.norm(SPIRAL @ M - M @ M.mT @ SPIRAL @ M, axis=(-2, -1))


def period(times: Any, values: Any) -> float:
    """The mean time between upward crossings of the mid-level, in the last 40% of a curve."""
    late = times > 0.6 * times[-1]
    level = (values[late].max() + values[late].min()) / 2
    curve = CubicSpline(times[late], values[late] - level)
    crossings = curve.roots(extrapolate=False)
    return float(np.diff(crossings[curve(crossings, 1) > 0]).mean())


def largest_right_gain() -> float:
    """The constant gain at which the leading eigenvector of FAST_SPIRAL turns unstable.

    A step multiplies the pair alpha +- i omega by 1 - a (d +- i omega), with d = 2 - alpha.
    That shrinks it only if a < 2 d / (d^2 + omega^2).
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*linearis", mf.AccuracyWarning)  # as is meant here
        model = build(1, w=FAST_SPIRAL, scaled=False)
        return float(mf.analysis.stability_limit(model, moment="mean").item())


def alignment(rate: float, steps: int = 20_000) -> float:
    """The squared cosine between M and the leading eigenvector of FAST_SPIRAL, after the steps."""
    model = build(1, rate, w=FAST_SPIRAL, scaled=False)
    M = model.evolve(mf.MonteCarlo(members=2, seed=0), steps=[steps]).M_mean.values.ravel()
    return float(M[0] ** 2 / (M @ M))


def main(
    gains: tuple[float, ...] = (0.02, 0.05, 0.08, 0.1, 0.105, 0.11, 0.12, 0.15),
    duration: float = 120.0,
    picture: str = "oja_nonsymmetric.png",
) -> None:
    """Print the three findings, and draw them."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")

    flows = {modes: flow(modes, duration) for modes in (1, 2, 3)}
    for modes, (times, M) in flows.items():
        found = np.sort(np.linalg.eigvals(M[-1].T @ SPIRAL @ M[-1]).round(6))[::-1]
        print(f"k = {modes}: residual {residual(M[-1]):.2g}, and M' w M has eigenvalues {found}.")
        left.semilogy(times, residual(M), label=f"k = {modes}")
    left.set(title="eigenvalues 3, 2 ± 1.5i, 1", xlabel="ODE time", ylabel="|(I - M M') w M|")
    left.set_ylim(1e-7, 10)  # below this is the solver's tolerance
    left.legend()

    times, M = flows[2]
    entry, projector = M[:, 1, 0], (M @ M.mT)[:, 1, 1]
    print(f"\nFor k = 2, M M' has the period {period(times, projector):.5f}", end=" ")
    print(f"and M has {period(times, entry):.5f}; 3 pi / omega is {3 * np.pi / FREQUENCY:.5f}.\n")
    middle.plot(times, entry, label="M[1, 0]")
    middle.plot(times, projector, label="(M M')[1, 1]")
    middle.set(title="k = 2 splits the pair", xlabel="ODE time", xlim=(0, 60))
    middle.legend(loc="lower right")

    limit = largest_right_gain()
    table = pd.Series([alignment(a) for a in gains], pd.Index(gains, name="gain"), name="simulated")
    print(f"For 2 and 1.5 +- 3i the leading eigenvector is stable up to the gain {limit:.4f}.")
    print(f"Squared cosine with it:\n{table.to_frame().round(4)}")
    right.plot(table, "o", label="simulated")
    right.axvline(limit, color="k", linestyle=":", label="stability_limit")
    right.set(title="eigenvalues 2, 1.5 ± 3i", xlabel="constant gain")
    right.set_ylabel("squared cosine with the leading eigenvector")
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
