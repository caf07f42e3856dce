"""SGD, momentum and Adam on a small network: reshuffling ends lower than drawing with replacement.

python models/optimisers.py
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

ROWS, BATCH = 64, 8
ORDERS = {"replaced": (mf.Empirical, "--"), "reshuffled": (mf.Reshuffled, "-")}
_rng = np.random.default_rng(0)
INPUTS = _rng.normal(size=(ROWS, 3))
TARGETS = np.tanh(INPUTS @ _rng.normal(size=(3, 2))) @ [1.0, -1.0] + _rng.normal(0, 0.3, ROWS)
START = {"w": _rng.normal(0, 0.5, (3, 2)), "v": _rng.normal(0, 0.5, 2)}


def loss(p: Any, x: Any = INPUTS, y: Any = TARGETS) -> Any:
    """Half the squared error of a network with one hidden layer, for one row or for all."""
    return np.mean((np.tanh(x @ p["w"]) @ p["v"] - y) ** 2) / 2


def build(measure: Any = mf.Reshuffled) -> dict[str, mf.Ensemble]:
    """The three optimisers. Momentum multiplies the gain by 10, so its own is a tenth."""
    sgd = mf.gradient_descent(loss).minibatch(BATCH)
    rules = {"SGD": (sgd, 0.1), "momentum": (sgd.with_momentum(), 0.01), "Adam": (sgd.adam(), 0.01)}
    data = measure({"x": INPUTS, "y": TARGETS})
    return {name: mf.Ensemble(x, data, gain, initial=START) for name, (x, gain) in rules.items()}


def main(members: int = 500, epochs: int = 400, picture: str = "optimisers.png") -> None:
    """Print the training loss above its least value, and draw it at the end of each epoch."""
    observe = {"loss": loss}
    least = build(mf.Empirical)["SGD"].stationary(mf.FluidLimit(cross_check=False), observe=observe)
    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    simulation, table = mf.MonteCarlo(members=members, seed=0), pd.DataFrame()
    steps = np.arange(epochs + 1) * ROWS // BATCH
    for order, (measure, style) in ORDERS.items():
        for k, (name, model) in enumerate(build(measure).items()):
            run = model.evolve(simulation, steps=steps, observe=observe, keep=())
            excess = run.loss_mean - least.loss_mean.item()
            ax.semilogy(excess.values, f"C{k}{style}", label=f"{name}, {order}")
            table.loc[name, order] = excess[-1].item()
    print(f"The simulated excess loss after {epochs} epochs:")
    print(table.to_string(float_format="{:.1e}".format))
    ax.set(xlabel="epoch", ylabel="training loss above its minimum")
    ax.legend(ncols=2)
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
