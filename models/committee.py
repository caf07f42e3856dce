"""The plateau of a soft committee machine, and the specialisation that ends it.

    python models/committee.py

Two units learn from a teacher with two. At first both copy the teachers' average, and the error
stalls. A small difference between them then grows, until each has a teacher of its own (Saad and
Solla). The ODE is derived from the loss below, and simulations close in on it as N grows.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import erf

import masterflow as mf


def loss(w: np.ndarray, x: np.ndarray) -> Any:
    """The teacher's units read the first two inputs."""
    return (np.sum(erf(w @ x / np.sqrt(2))) - np.sum(erf(x[:2] / np.sqrt(2)))) ** 2 / 2


def error(w: np.ndarray) -> Any:
    """The mean of the loss over the inputs."""
    vectors, signs = np.vstack([w, np.eye(*w.shape)]), np.array([1, 1, -1, -1])
    gram = vectors @ vectors.T
    lengths = np.sqrt(1 + np.diag(gram))
    return signs @ np.arcsin(gram / np.outer(lengths, lengths)) @ signs / np.pi


OBSERVE = {"error": error, "R": lambda w: w[:, :2]}


def build(size: int = 10_000) -> mf.Ensemble:
    """With this many inputs, at the gain 1 / size."""
    start = np.pad([[0.1, 0, 0.5, 0], [0, 0.02, 0, 0.4]], [(0, 0), (0, size - 4)])
    data = mf.Independent(x=mf.Normal(std=np.ones(size)))
    return mf.Ensemble(mf.gradient_descent(loss), data, 1 / size, initial=start)


def main(
    sizes: tuple[int, ...] = (10, 50, 500),
    last: int = 100,
    members: int = 100,
    picture: str = "committee.png",
) -> None:
    """Print the last errors, and draw the ODE with full simulations about it."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    times, points = np.linspace(0, last, 201), np.linspace(0, last, 11)
    ode = build().evolve(mf.OrderParameters(), steps=np.rint(10_000 * times), observe=OBSERVE)
    left.semilogy(times, ode.error_mean, "k", label="order parameters")
    right.plot(times, ode.R_mean[:, 0], "k")
    errors = {"ODE": ode.error_mean[-1].item()}
    for size in sizes:
        method, steps = mf.MonteCarlo(members=members, seed=0), np.rint(size * points)
        run = build(size).evolve(method, steps=steps, observe=OBSERVE, keep=())
        (line,) = left.plot(points, run.error_mean, "o", label=f"simulated, N = {size}")
        right.plot(points, run.R_mean[:, 0], "o", color=line.get_color())
        errors[f"simulated, N = {size}"] = run.error_mean[-1].item()
    left.set(xlabel="steps / N", ylabel="generalisation error")
    right.set(xlabel="steps / N", ylabel="overlaps of the first unit with the two teachers")
    left.legend()
    print(pd.Series(errors, name=f"error at steps / N = {last}"))
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
