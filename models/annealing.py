"""How fast the error of LMS falls with the gain ``rate / s**exponent``.

    python models/annealing.py

With exponent 1 the error falls as 1/s only if the rate is above the critical 1/2 (for inputs of
unit variance). Leen's equation 4.25 describes both sides. A smaller exponent needs no such care.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

START = 10  # the time s of the first step
CASES = {"above critical": (2.0, 1.0), "below critical": (0.25, 1.0), "slower decay": (0.5, 0.75)}


def build(rate: float = 2.0, exponent: float = 1.0) -> mf.Ensemble:
    """LMS in the weight error, which starts at 1. Input and noise have unit variance."""
    data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    schedule = mf.PowerLaw(rate, exponent=exponent, offset=START)
    return mf.Ensemble(mf.rules.lms, data, schedule, initial=1.0)


def leen(rate: float, exponent: float, s: Any) -> Any:
    """The mean square error by equation 4.25, or its late limit for an exponent below 1."""
    if exponent < 1:
        return rate / s**exponent / 2
    memory = (START / s) ** (2 * rate)
    if 2 * rate == 1:
        return memory + rate**2 * np.log(s / START) / s
    return memory + rate**2 / (2 * rate - 1) * (1 / s - memory / START)


def errors(rate: float, exponent: float, steps: int, members: int) -> pd.DataFrame:
    """The mean square error against the time s, three ways."""
    run = mf.compare(
        build(rate, exponent).evolve,
        {"simulated": mf.MonteCarlo(members=members, seed=0), "series": mf.PerturbativeOU(order=2)},
        steps=np.geomspace(1, steps, 16).round(),
        observe={"error": lambda w: w**2},
    )
    table = pd.DataFrame(run.error_mean.values.T, run.step.values + START, run.propagator.values)
    table.insert(1, "+-", run.error_mean_stderr.sel(propagator="simulated").values)
    return table.assign(Leen=leen(rate, exponent, table.index.values)).rename_axis("s")


def main(steps: int = 100_000, members: int = 10_000, picture: str = "annealing.png") -> None:
    """Print the three cases, and draw them."""
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    for ax, (name, (rate, exponent)) in zip(axes, CASES.items(), strict=True):
        table, title = errors(rate, exponent, steps, members), f"{name}: {rate:g} / s^{exponent:g}"
        print(f"{title}\n{table.iloc[::3].to_string(float_format='{:.4g}'.format)}\n")
        ax.loglog(table.simulated, "o", fillstyle="none", label="simulated")
        ax.loglog(table.series, label="series, order 2")
        ax.loglog(table.Leen, "--", label="Leen's 4.25" if exponent == 1 else "gain / 2")
        ax.set(title=title, xlabel="time s")
        ax.legend()
    axes[0].set_ylabel("mean square weight error")
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
