"""Two loops of a radio receiver: a blind equaliser for QPSK, and a phase-locked loop that slips.

    python models/receiver.py

The equaliser never sees the symbols. It descends on Godard's cost ``(|y|**2 - 1)**2`` for its
output y, which asks only for a constant modulus. The left panel shows that cost, and the middle one
the law of y at the end: four clusters. The cost cannot see their common phase.

A phase-locked loop tracks such a phase. Its error w moves by ``-sin w`` and noise, and now and
then slips by a whole turn. The right panel shows the mean time to a slip. Viterbi's formula for a
diffusion, ``2 pi**2 rho I0(rho)**2 / a`` at the signal-to-noise ratio rho, holds for a small
gain a. So does Tikhonov's law of the wrapped error, whose ``E cos w`` is ``I1(rho) / I0(rho)``.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy
import xarray as xr

import masterflow as mf

QPSK = np.exp(1j * np.pi * np.array([1, 3, 5, 7]) / 4)
CHANNEL = np.array([1, 0.3 + 0.2j, -0.1j])
TAPS = 7
GAIN = 0.02  # of the phase-locked loop


def cost(w: Any, x: Any) -> Any:
    """Godard's, for one datum."""
    return (abs(w @ x) ** 2 - 1) ** 2


def equaliser(gain: float = 0.005) -> mf.Ensemble:
    """It starts as a plain delay. A gradient keeps a real start real, so this one is complex."""
    sent = mf.Independent(s=mf.Discrete(QPSK), v=mf.ComplexNormal(std=np.sqrt(0.0018)))
    received = sent.filtered("s", b=CHANNEL, name="u").derive(r=lambda u, v: u + v)
    descent = mf.gradient_descent(lambda w, x: cost(w, x) / 4)
    start = np.eye(TAPS, dtype=complex)[1]
    return mf.Ensemble(descent, received.delay_line("r", taps=TAPS, name="x"), gain, initial=start)


def loop(ratio: float) -> mf.Ensemble:
    """At a signal-to-noise ratio. Its error lies on a line, so that slips can be counted."""
    noise = mf.Independent(z=mf.Normal(std=np.sqrt(2 / (GAIN * ratio))))
    return mf.Ensemble(mf.rule(lambda w, z: z - np.sin(w)), noise, GAIN, initial=0)


def slip_time(ratio: float, propagator: mf.Propagator) -> xr.Dataset:
    """Until the error has made a whole turn."""
    return loop(ratio).first_passage(propagator, leaves={"w": (-2 * np.pi, 2 * np.pi)})


def jitter(ratio: float) -> float:
    """``E cos w`` in the long run, on the circle."""
    wrapped = loop(ratio).replace(projection=mf.Periodic())
    law = wrapped.stationary(mf.MasterEquation(), observe={"cosine": lambda w: np.cos(w)})
    return float(law.cosine_mean)


def main(
    steps: int = 1000,
    members: int = 4000,
    ratios: tuple[float, ...] = (1, 2, 4, 6, 8),
    picture: str = "receiver.png",
) -> None:
    """Print the cost and the times to a slip, and draw all three panels."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    simulation = mf.MonteCarlo(members=members, seed=0)
    run = equaliser().evolve(simulation, steps=steps, observe={"cost": cost}, keep=())
    mf.plot.learning_curve(run, "cost", decibels=True, ax=left)
    left.set(title="the constant modulus rule")
    print(f"The simulated cost falls from {run.cost_mean[0]:.4f} to {run.cost_mean[-1]:.4f}.")

    edges = np.linspace(-1.2, 1.2, 49)
    bins = {"y_real": edges, "y_imag": edges}
    output = {"y": lambda w, x: w @ x}
    last = equaliser().evolve(simulation, steps=[steps], observe=output, bins=bins, keep=())
    last.density[0].plot(ax=middle, x="y_real", cmap="Greys", add_colorbar=False)
    middle.set(title=f"its output at step {steps:,}", aspect="equal")

    rho = np.array(ratios)
    exact = [slip_time(x, mf.MasterEquation()).passage_mean.item() for x in ratios]
    sampled = [slip_time(x, mf.Splitting(seed=0)) for x in ratios]
    table = pd.DataFrame(
        {
            "master equation": exact,
            "simulated": [x.passage_mean.item() for x in sampled],
            "+-": [x.passage_mean_uncertainty.item() for x in sampled],
            "Viterbi": 2 * np.pi**2 * rho * scipy.special.i0(rho) ** 2 / GAIN,
            "E cos w": [*map(jitter, ratios)],
            "Tikhonov": scipy.special.i1(rho) / scipy.special.i0(rho),
        },
        pd.Index(ratios, name="rho"),
    )
    print(table.to_string(float_format="{:.4g}".format))
    right.semilogy(rho, table["Viterbi"], "k:", label="Viterbi's formula")
    right.semilogy(rho, exact, label="MasterEquation")
    right.errorbar(rho, table["simulated"], table["+-"], fmt="o", label="Splitting")
    right.set(xlabel="signal-to-noise ratio of the loop", ylabel="steps", title="time to a slip")
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
