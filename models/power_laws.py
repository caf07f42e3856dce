"""The risk of SGD on inputs with a power-law spectrum, exactly and by simulation.

    python models/power_laws.py

Input k has the variance ``k**-exponent``, and every weight starts 1 away from its target. By step n
the modes up to ``k = n**(1 / exponent)`` have been learnt. The others hold the risk, which so falls
as ``n**(1 / exponent - 1)``. Minibatches and momentum shift the curve, and leave its slope.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

VARIANTS = {
    "batch 1": (1, 0.0),
    "batch 4": (4, 0.0),
    "batch 16": (16, 0.0),
    "batch 16, momentum": (16, 0.9),
}


def spectrum(exponent: float, size: int) -> np.ndarray:
    """The variances of the inputs."""
    return np.arange(1.0, size + 1) ** -exponent


def build(
    exponent: float = 1.5, size: int = 2000, batch: int = 1, decay: float = 0.0
) -> mf.Ensemble:
    """Least squares in the weight error, at half the largest stable gain."""
    data = mf.Independent(x=mf.Normal(std=np.sqrt(spectrum(exponent, size))))
    rule = mf.gradient_descent(lambda w, x: (w @ x) ** 2 / 2).minibatch(batch)
    rule = rule.with_momentum(decay) if decay else rule
    model = mf.Ensemble(rule, data, 0.1, initial=np.ones(size))
    return model.replace(schedule=mf.analysis.stability_limit(model).item() / 2)


def main(
    size: int = 2000, steps: int = 3000, members: int = 32, picture: str = "power_laws.png"
) -> None:
    """Print the slopes, and draw the curves with simulated points."""
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    curve, points = (np.unique(np.geomspace(1, steps, n).astype(int)) for n in (80, 8))
    rows = {}
    for ax, exponent in zip(axes, (2.0, 3.0), strict=True):
        risk = {"risk": lambda w, h=spectrum(exponent, size): h @ w**2}  # noqa: B008
        for name, (batch, decay) in VARIANTS.items():
            model = build(exponent, size, batch, decay)
            exact = model.evolve(mf.ExactMoments(), steps=curve, observe=risk, keep=()).risk_mean
            run = model.evolve(
                mf.MonteCarlo(members=members, seed=0), steps=points, observe=risk, keep=()
            )
            (line,) = ax.loglog(curve, exact, label=f"{name}, gain {model.schedule.rate:.2f}")
            ax.errorbar(
                points, run.risk_mean, run.risk_mean_uncertainty, fmt="o", color=line.get_color()
            )
            slope = np.polyfit(np.log(curve[-10:]), np.log(exact[-10:]), 1)[0]
            rows[exponent, name] = [
                slope,
                1 / exponent - 1,
                exact[-1].item(),
                run.risk_mean[-1].item(),
            ]
        ax.set(
            xlabel="step", ylabel="risk", title=f"variances k^-{exponent:g}; points are simulated"
        )
        ax.legend()
    print(pd.DataFrame(rows, ["slope", "expected", "last risk", "simulated"]).T.round(5))
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
