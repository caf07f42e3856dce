"""The best schedule of the gain beside the best of the usual shapes, and the critical batch size.

    python models/best_schedule.py

Least squares has 200 Gaussian inputs of variance ``1 / k``, and noise of variance 1. The left panel
gives each shape of schedule its best gain. A dozen free knots beat them all, but a line that falls
to 0 comes close.

The right panel spends a fixed number of data in batches of several sizes, each at its best constant
gain. Small batches all do alike, with a gain that grows in proportion. Past the *critical* size the
gain meets the edge of stability, and the fewer steps begin to cost.
"""

import functools
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import masterflow as mf

SPECTRUM = 1 / np.arange(1, 201)
DATA = mf.Independent(x=mf.Normal(std=np.sqrt(SPECTRUM)), y=mf.Normal())
RATES = mf.Box(low=1e-3, high=10)
# From the parameter, and the share of the run that is over, to the gain.
SHAPES: dict[str, Callable[..., Any]] = {
    "constant": lambda rate, time: rate + 0 * time,
    "cosine": lambda rate, time: rate * (1 + np.cos(np.pi * time)) / 2,
    "linear": lambda rate, time: rate * (1 - time),
    "knots": lambda rate, time: np.interp(time, np.linspace(0, time[-1], len(rate)), rate),
}
COSTLY = 1.2  # times the least risk; the largest batch within this is called critical


def build(rate: ArrayLike, batch: int = 1) -> mf.Ensemble:
    """The gain is a number, or has an entry for each step."""
    return mf.Ensemble(mf.rules.lms.minibatch(batch), DATA, rate, initial=np.ones(200))


def risk(w: Any) -> Any:
    """The square error of a prediction, beyond the noise."""
    return SPECTRUM @ w**2


def best_gains(shape: str, steps: int, knots: int) -> tuple[Any, float]:
    """The gain at each step, and the risk that it ends on."""
    gains = functools.partial(SHAPES[shape], time=np.arange(steps) / steps)
    box = mf.Box(low=np.full(knots, RATES.low), high=RATES.high) if shape == "knots" else RATES
    best = mf.tune(lambda rate: build(gains(rate)), {"rate": box}, objective=risk, steps=steps)
    return gains(best.rate.values), best.objective_mean.item()


def best_at_batch(batch: int, data: int) -> xr.Dataset:
    """With so many data in all."""
    model = functools.partial(build, batch=batch)
    return mf.tune(model, {"rate": RATES}, objective=risk, steps=data // batch)


def main(
    steps: int = 500,
    knots: int = 12,
    data: int = 1024,
    batches: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128),
    members: int = 2000,
    picture: str = "best_schedule.png",
) -> None:
    """Print the risks with simulated ones, and draw both panels."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    simulation = mf.MonteCarlo(members=members, seed=0)
    rows = {}
    for shape in SHAPES:
        gains, least = best_gains(shape, steps, knots)
        run = build(gains).evolve(simulation, steps=[steps], observe={"risk": risk}, keep=())
        rows[shape] = [gains.max(), least, run.risk_mean.item(), run.risk_mean_uncertainty.item()]
        left.plot(gains, label=f"{shape}: risk {least:.3f}")
    left.set(xlabel="step", ylabel="gain", ylim=(0, None), title="the best schedule of each shape")
    left.legend()
    print(pd.DataFrame(rows, ["largest gain", "risk", "simulated", "+-"]).T.round(4))

    best = mf.sweep(functools.partial(best_at_batch, data=data), {"batch": batches})
    risks = best.objective_mean
    critical = best.batch[risks <= COSTLY * risks.min()].max().item()
    right.loglog(batches, risks, "o-", label="least risk")
    right.loglog(batches, best.rate, "s-", label="best gain")
    proportional = best.rate[0].item() * np.divide(batches, batches[0])
    right.loglog(batches, proportional, "k:", linewidth=1, label="in proportion")
    right.axvline(critical, color="grey", linestyle="--", label=f"critical size, {critical}")
    right.set(xlabel="batch size", ylim=(None, 4), title=f"{data:,} data in all")
    right.legend()
    print(best[["rate", "objective_mean"]].drop_vars("propagator").to_pandas().round(4))
    print(f"Batches of up to {critical} cost less than {COSTLY - 1:.0%} in risk.")
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
