"""The scaling laws of SGD, sign descent and Adam, by theory and by simulation.

    python models/scaling_laws.py

Input k has the variance ``k**-p``, and every weight starts 1 away from its target. Once the modes
up to k are learnt, the others hold the risk ``R ~ k**(1 - p)``. SGD learns mode k at the rate
``k**-p``, so R falls as ``n**(1 / p - 1)``. Sign descent and Adam divide each step by its typical
size, which makes the rate ``sqrt(k**-p / R)``, and R falls as ``n**(2 - 2 p)``. They start later,
since a weight moves by at most the gain in a step, and will end on a floor that it sets.

The bands are the theory's uncertainty. That of sign descent passes 10% at the bend, so it warns.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

SGD = mf.gradient_descent(lambda w, x: (w @ x) ** 2 / 2).minibatch(4)
OPTIMISERS = {
    "SGD": (SGD, 0.5),
    "sign descent": (SGD.signed(), 0.005),
    "Adam": (SGD.adam(0.9, 0.99), 0.005),
}


def main(
    size: int = 4000, steps: int = 10_000, members: int = 32, picture: str = "scaling_laws.png"
) -> None:
    """Print the slopes, and draw the curves with simulated points."""
    exponent = 1.75
    spectrum = np.arange(1.0, size + 1) ** -exponent
    data = mf.Independent(x=mf.Normal(std=np.sqrt(spectrum)))
    observe = {"risk": lambda w: spectrum @ w**2}
    curve, points = (np.unique(np.geomspace(1, steps, n).astype(int)) for n in (120, 17))
    figure, ax = plt.subplots(figsize=(6.5, 4.5), layout="constrained")
    rows = {}
    for name, (rule, gain) in OPTIMISERS.items():
        model = mf.Ensemble(rule, data, gain, initial=np.ones(size))
        theory = model.evolve(mf.DeterministicEquivalent(), steps=curve, observe=observe, keep=())
        run = model.evolve(
            mf.MonteCarlo(members=members, seed=0), steps=points, observe=observe, keep=()
        )
        risk, error = theory.risk_mean.values, theory.risk_mean_uncertainty.values
        (line,) = ax.loglog(curve, risk, label=f"{name}, gain {gain:g}")
        colour = line.get_color()
        ax.fill_between(curve, risk - error, risk + error, color=colour, alpha=0.2, linewidth=0)
        ax.errorbar(points, run.risk_mean, run.risk_mean_uncertainty, fmt="o", color=colour, ms=4)

        # The law holds once a few modes are learnt, and while most are not.
        within = (risk < spectrum[5:].sum()) & (risk > spectrum[size // 40 :].sum())
        slope = np.gradient(np.log(risk), np.log(curve))[within].mean() if within.any() else np.nan
        expected = 1 / exponent - 1 if rule is SGD else 2 - 2 * exponent
        rows[name] = [slope, expected, risk[-1], run.risk_mean[-1].item()]
    ax.set(xlabel="step", ylabel="risk", title=f"variances k^-{exponent:g}; points are simulated")
    ax.legend()
    print(pd.DataFrame(rows, ["slope", "expected", "last risk", "simulated"]).T.round(5))
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
