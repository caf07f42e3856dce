"""Label noise drives a network along its valley of minima, towards a flatter one.

    python models/label_noise.py

Three tanh units fit two points exactly in many ways. Gradient descent would stop at the first that
it meets. Noise on the labels keeps it moving, down the trace of the Hessian, on the time scale
1 / gain**2.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

INPUTS = np.array([[1.0, 0.3], [-0.4, 1.0]])
LABELS = np.array([0.8, -0.5])
START = {"hidden": np.array([[0.5, -0.3], [0.2, 0.6], [-0.4, 0.1]]), "out": np.array([2, -1.5, 1])}


def loss(hidden: Any, out: Any, x: Any, y: Any, noise: Any) -> Any:
    """The squared error against a noisy label."""
    return (out @ np.tanh(hidden @ x) - y - noise) ** 2 / 2


def sharpness(hidden: Any, out: Any) -> Any:
    """The trace of the Hessian at a perfect fit: the mean squared gradient of the output."""
    units = np.tanh(INPUTS @ hidden.T)
    slopes = out * (1 - units**2)
    return np.mean((units**2).sum(axis=1) + (slopes**2).sum(axis=1) * (INPUTS**2).sum(axis=1))


def build(rate: float = 0.01) -> mf.Ensemble:
    """SGD on one point at a time."""
    draws = mf.Independent(row=mf.Discrete([0, 1]), noise=mf.Normal(std=0.5))
    data = draws.derive(x=lambda row: INPUTS[row], y=lambda row: LABELS[row])
    return mf.Ensemble(mf.gradient_descent(loss, state=tuple(START)), data, rate, initial=START)


def main(
    members: int = 400, gains: tuple[float, ...] = (0.02, 0.005), picture: str = "label_noise.png"
) -> None:
    """Print the sharpness by theory and by simulation, and draw it with the output weights."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    observe = {"sharpness": sharpness}
    times = np.linspace(0.2, 12, 60)  # gain**2 times the step
    theory = build(1e-6).evolve(
        mf.PerturbativeOU(), steps=(times * 1e12).astype(int), observe=observe
    )
    left.plot(times, theory.sharpness_mean, "k", label="theory, gain 1e-06")
    right.plot(times, theory.out_mean, "k")
    table = {"theory, gain 1e-06": theory.sharpness_mean.values[4::5]}
    for gain in gains:
        steps = (times[4::5] / gain**2).astype(int)
        run = build(gain).evolve(
            mf.MonteCarlo(members=members, seed=0), steps=steps, observe=observe
        )
        label = f"simulated, gain {gain:g}"
        (points,) = left.plot(times[4::5], run.sharpness_mean, "o", fillstyle="none", label=label)
        right.plot(times[4::5], run.out_mean, "o", fillstyle="none", color=points.get_color())
        table[label] = run.sharpness_mean.values
    print("The trace of the Hessian, against gain^2 times the step:")
    print(pd.DataFrame(table, times[4::5].round(1)).round(3))
    left.set(
        xlabel="gain$^2$ times the step",
        ylabel="trace of the Hessian",
        title="The minimum flattens",
    )
    right.set(
        xlabel="gain$^2$ times the step", ylabel="output weights", title="while the fit stays exact"
    )
    left.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
