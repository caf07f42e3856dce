"""An adaptive equaliser: LMS slows down as the input's eigenvalues spread, and RLS does not.

The channel is the raised cosine of Haykin's textbook experiment.

python models/equaliser.py
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

TAPS = 11
ERROR = {"error": lambda w, x, y: (y - w @ x) ** 2}


def channel(echo: float) -> mf.DataMeasure:
    """Symbols of +-1 with an echo on each side, in noise. The target is that of 7 steps ago."""
    symbols = mf.Independent(s=mf.Discrete([-1, 1]), e=mf.Normal(std=0.03))
    received = symbols.filtered("s", b=[echo, 1, echo], name="r").derive(u=lambda r, e: r + e)
    lines = received.delay_line("u", taps=TAPS, name="x").delay_line("s", taps=8, name="sent")
    return lines.derive(y=lambda sent: sent[-1])


@mf.rule(state=("w", "inverse"))
def rls(w: Any, inverse: Any, x: Any, y: Any) -> Any:
    """Recursive least squares, which keeps the inverse of the input's summed outer products."""
    direction = inverse @ x
    gain = direction / (1 + x @ direction)
    return {"w": (y - w @ x) * gain, "inverse": -np.outer(gain, direction)}


def build(echo: float = 0.22) -> dict[str, mf.Ensemble]:
    """The three equalisers on one channel."""
    data, zeros = channel(echo), np.zeros(TAPS)
    return {
        "LMS": mf.Ensemble(mf.rules.lms, data, 0.075, initial=zeros),
        "NLMS": mf.Ensemble(mf.rules.nlms, data, 0.5, initial=zeros),
        "RLS": mf.Ensemble(rls, data, 1, initial={"w": zeros, "inverse": 250 * np.eye(TAPS)}),
    }


def main(
    members: int = 4_000,
    echoes: tuple[float, ...] = (0.22, 0.28, 0.34),
    picture: str = "equaliser.png",
) -> None:
    """Print how soon and how far each error falls, and draw the curves."""
    figure, axes = plt.subplots(1, len(echoes), figsize=(12, 4), sharey=True, layout="constrained")
    simulation, rows = mf.MonteCarlo(members=members, seed=0), {}
    for echo, ax in zip(echoes, np.atleast_1d(axes), strict=True):
        inputs = channel(echo).sample(200_000, seed=0).x.values
        spread = f"{np.linalg.cond(inputs.T @ inputs):.0f}"
        for name, model in build(echo).items():
            error = model.evolve(simulation, steps=600, observe=ERROR, keep=()).error_mean
            rows[spread, name] = int(np.argmax(error.values < 0.03)), error[-100:].mean().item()
            ax.semilogy(error.step, error, label=name)
        ax.set(title=f"eigenvalue spread {spread}", xlabel="step")
    table = pd.DataFrame(rows, ["steps to 0.03", "last error"]).T
    print(f"The simulated squared error, by eigenvalue spread:\n{table.round(4)}")
    figure.axes[0].set(ylabel="mean squared error")
    figure.axes[0].legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
