"""How long a sign rule takes to hop from one well to the other.

    python models/basin_hopping.py

The time grows exponentially with 1/gain, so simulation soon gives out. The exact lattice does not.
The Fokker-Planck equation reaches as far, but has the exponent wrong.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

LEAVES = {"w": (-np.inf, 1.0)}


def build(rate: float = 1 / 12) -> mf.Ensemble:
    """Signed descent on ``(w**2 - 1)**2 / 4`` with a noisy gradient, from the left well."""
    rule = mf.rule(lambda w, x: w - w**3 + x).signed()
    return mf.Ensemble(rule, mf.Independent(x=mf.Normal(std=0.5)), mf.Constant(rate), initial=-1.0)


def times(inverse_gain: int, members: int, patience: float) -> dict[str, float]:
    """The mean passage time by each method. It is simulated if it is below ``patience``."""
    model = build(1 / inverse_gain)
    theories = {"exact": mf.ExactPiecewise(), "Fokker-Planck": mf.KramersMoyal()}
    with warnings.catch_warnings():
        # The diffusion says that it is far off, which is the point of this study.
        warnings.filterwarnings("ignore", ".*: uncertain", mf.AccuracyWarning)
        means = mf.compare(model.first_passage, theories, leaves=LEAVES).passage_mean
    found = dict(zip(theories, means.values.tolist(), strict=True))
    if found["exact"] < patience:
        simulation, steps = mf.MonteCarlo(members=members, seed=0), [round(40 * found["exact"])]
        run = model.first_passage(simulation, leaves=LEAVES, steps=steps)
        found |= {"simulated": run.passage_mean.item(), "+-": run.passage_mean_stderr.item()}
    return found


def main(members: int = 400, patience: float = 1e6, picture: str = "basin_hopping.png") -> None:
    """Print the times, and draw them against 1/gain."""
    inverse_gains = pd.Index([4, 8, 12, 25, 50, 75, 105, 140], name="1/gain")
    table = pd.DataFrame([times(n, members, patience) for n in inverse_gains], inverse_gains)
    print(table.to_string(float_format="{:.5g}".format, na_rep=""))
    figure, ax = plt.subplots(layout="constrained")
    ax.semilogy(table.exact, label="exact")
    ax.semilogy(table["Fokker-Planck"], "--", label="Fokker-Planck")
    ax.semilogy(table.simulated, "o", fillstyle="none", label="simulated")
    ax.set(xlabel="1 / gain", ylabel="mean steps from -1 to 1")
    ax.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
