"""How large may the gain of LMS be? That depends on what is to stay bounded.

    python models/safe_step_size.py

The stationary law has a power tail at every gain, and loses its moments one by one.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import masterflow as mf

SENSES: dict[str, float | str] = {
    "fourth moment": 4,
    "mean square": 2,
    "mean recursion": "mean",
    "almost sure": 0,
}


def build(rate: float = 0.1) -> mf.Ensemble:
    """Scalar LMS in the weight error, with inputs of variance 4."""
    data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    return mf.Ensemble(mf.rules.lms, data, mf.Constant(rate), initial=0.0)


def main(members: int = 10_000, picture: str = "safe_step_size.png") -> None:
    """Print the limits, and draw the tails."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    rates = np.geomspace(0.05, 0.58, 16)
    left.plot(rates, [mf.analysis.tail_index(build(rate)) for rate in rates], "k")
    for number, (sense, moment) in enumerate(SENSES.items()):
        limit = mf.analysis.stability_limit(build(), moment=moment).item()
        print(f"{sense:>15}: gain below {limit:.6f}")
        left.axvline(limit, color=f"C{number}", linestyle="--", label=sense)
    left.set(xlabel="gain", ylabel="tail index", title="limits of stability")
    edges = np.geomspace(0.3, 100, 21)
    for rate, color in ((0.15, "C0"), (0.3, "C1")):
        with warnings.catch_warnings(
            action="ignore", category=mf.AccuracyWarning
        ):  # of these tails
            law = build(rate).stationary(mf.MonteCarlo(members=members, seed=0), bins={"w": edges})
        index, density = (
            mf.analysis.tail_index(build(rate)).item(),
            law.density.where(law.density > 0),
        )
        slope = np.log(density[10] / density[16]) / np.log(law.w[16] / law.w[10]) - 1
        print(f"Gain {rate}: tail index {index:.2f}, simulated {slope.item():.2f}")
        right.loglog(
            law.w, density, "o", color=color, fillstyle="none", label=f"gain {rate}, simulated"
        )
        right.loglog(
            law.w,
            density[10] * (law.w / law.w[10]) ** -(1 + index),
            color=color,
            label="predicted slope",
        )
    right.set(xlabel="weight error", ylabel="probability density", title="power tails")
    left.legend()
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
