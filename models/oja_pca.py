"""Oja's rule for the leading eigenvector: why it is scaled, why it is bounded, and why add noise.

    python models/oja_pca.py

M += b(n) [(I - M M') w M + xi] / (1 + tr M M'), with b(n) = g / (n + n0) and w = diag(3, 2, 1).
"""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import erfc

import masterflow as mf

W = np.diag([3.0, 2.0, 1.0])
DIAGONAL = np.ones(3) / np.sqrt(3)
TRAP = (0.0, 1.0, 0.0)  # the second eigenvector, a saddle of the mean flow
KICKS = ((4, 0.0), (1, 0.1), (2, 0.1), (2, 0.01), (4, 0.01))  # g, and the spread of xi


def build(
    rate: float = 1.0,
    offset: float = 1.0,
    *,
    start: Any = DIAGONAL,
    noise: float = 0.0,
    scaled: bool = True,
) -> mf.Ensemble:
    """Every sample is w itself, so that xi, of standard deviation `noise`, is the only chance."""
    rule = mf.rules.matrix_oja
    if noise:
        rule = rule.with_noise(mf.Normal(std=noise))
    if scaled:
        rule = rule.scaled(lambda M: 1 / (1 + np.sum(M**2)))
    data = mf.Empirical({"W": [W]})
    return mf.Ensemble(rule, data, mf.PowerLaw(rate, offset=offset), initial=start)


def lengths(model: mf.Ensemble, steps: Any, method: mf.Propagator | None = None) -> Any:
    """|M| by step, for a model without noise. It is NaN after an overflow."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(diverged|finite)", mf.AccuracyWarning)
        run = model.evolve(method or mf.MonteCarlo(members=2, seed=0), steps=steps)
    return pd.Series(np.hypot.reduce(run.M_mean.values, axis=1), run.step.values)


def return_from_afar(radius: float = 1e6) -> pd.DataFrame:
    """|M| / radius, beside the ODE at infinity dm/dt = -m m' w m / tr m m' from |m| = 1."""
    steps = np.arange(0, 1001, 50)
    far = lengths(build(offset=100, start=radius * DIAGONAL), steps) / radius
    limit = lengths(build(offset=100).at_infinity(), steps, mf.FluidLimit())
    return pd.DataFrame({"simulated": far, "ODE at infinity": limit})


def escape(rate: float, noise: float, steps: Any, members: int) -> pd.DataFrame:
    """The share of runs from the trap that lie within 45 degrees of the leading eigenvector.

    The tangent M_0 / M_1 obeys the linearised rule, even when it is large. So it is Gaussian, with
    the variance that linear theory gives M_0, and a run is out when it passes 1 in size.
    """
    model = build(rate, 11, start=TRAP, noise=noise)
    observe = {"out": lambda M: 1.0 * (2 * M[0] ** 2 > M @ M)}
    with warnings.catch_warnings():
        # The first few runs to leave dominate the moments of M, but only their share is used.
        warnings.filterwarnings("ignore", "A few members dominate", mf.AccuracyWarning)
        run = model.evolve(mf.MonteCarlo(members=members, seed=0), steps=steps, observe=observe)
        # The linear law grows too wide to describe M, but it still describes the tangent.
        warnings.filterwarnings("ignore", ".*: uncertain", mf.AccuracyWarning)
        variance = model.evolve(mf.PerturbativeOU(order=0), steps=steps).M_variance.values[:, 0]
    theory = erfc(1 / np.sqrt(2 * variance)) if noise else 0 * variance
    return pd.DataFrame({"simulated": run.out_mean.values, "theory": theory}, run.step.values)


def main(members: int = 4_000, steps: int = 10_000, picture: str = "oja_pca.png") -> None:
    """Print the three findings, and draw them."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")

    plain, scaled = (lengths(build(start=1.5 * DIAGONAL, scaled=x), 30) for x in (False, True))
    print(f"From |M| = 1.5 the unscaled rule overflows at step {plain.isna().idxmax()}.")
    print(f"The scaled rule has |M| = {scaled[30]:.4f} at step 30.\n")
    left.semilogy(plain, "o-", label="unscaled")
    left.semilogy(scaled, "s-", label="scaled")
    left.set(title="Lipschitz scaling", xlabel="step n", ylabel="|M|", ylim=(0.1, 1e4))
    left.legend()

    afar = return_from_afar()
    check = mf.analysis.lyapunov_check(
        build().at_infinity(), lambda M: M @ W @ M, points=mf.Normal()
    )
    print(f"|M| / 1e6 from |M| = 1e6:\n{afar.iloc[::5].round(5)}")
    print(f"V = M' w M along the ODE at infinity: {check.verdict}.\n")
    afar.plot(ax=middle, style=["o", "-"], logy=True, title="return from |M| = 1e6")
    middle.set(xlabel="step n", ylabel="|M| / 1e6")

    rows, at = {}, np.unique(np.geomspace(10, steps, 25).round())
    for colour, (rate, noise) in enumerate(KICKS):
        share, label = escape(rate, noise, at, members), f"g = {rate}, sd = {noise:g}"
        rows[label] = share.iloc[-1]
        right.semilogx(share.simulated, "o", color=f"C{colour}", label=label)
        right.semilogx(share.theory, color=f"C{colour}")
    print(f"Share out of the trap at step {steps}:\n{pd.DataFrame(rows).T.round(4)}")
    right.set(title="escape from a saddle (lines: theory)", xlabel="step n", ylabel="share out")
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
