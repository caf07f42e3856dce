"""How long SGD stays in a sharp minimum, and in a flat one of the same depth.

    python models/sharp_and_flat.py

The two wells differ only in width. As in least squares, the variance of the gradient is in
proportion to the curvature. The time then grows as exp(c batch / (gain curvature)), so the flat
minimum holds far longer. The noise is not Gaussian, and the diffusion gets c wrong.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

CURVATURES = {"sharp": 2.0, "flat": 1.0}
LEAVES = {"w": (-np.inf, 0)}


def build(curvature: float = 2.0, gain: float = 0.1, batch: int = 1) -> mf.Ensemble:
    """A well of depth 1/4, left of a barrier at 0."""
    width = np.sqrt(2 / curvature)
    data = mf.Independent(e=mf.Discrete([-0.25, 1.0], probabilities=[0.8, 0.2]))
    sgd = mf.gradient_descent(lambda w, e: ((w / width) ** 2 - 1) ** 2 / 4 - 2 * e * w / width)
    return mf.Ensemble(sgd.minibatch(batch), data, gain, initial=-width)


def escape(curvature: float, gain: float, batch: int, members: int) -> list[float]:
    """The time by splitting, its uncertainty, and the time of the diffusion."""
    model = build(curvature, gain, batch)
    found = model.first_passage(mf.Splitting(members=members, seed=0), leaves=LEAVES)
    with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):  # it is far off
        method = mf.KramersMoyal(diffusion="central", cross_check=False)
        diffusion = model.first_passage(method, leaves=LEAVES)
    return [
        x.item()
        for x in (found.passage_mean, found.passage_mean_uncertainty, diffusion.passage_mean)
    ]


def main(
    gains: tuple[float, ...] = (0.1, 0.05, 0.035, 0.025),
    batches: tuple[int, ...] = (1, 2, 3, 4),
    members: int = 1000,
    picture: str = "sharp_and_flat.png",
) -> None:
    """Print the times, and draw them against the gain and the batch size."""
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharey=True)
    scans = [[(gain, 1) for gain in gains], [(gains[0], batch) for batch in batches]]
    rows: dict[tuple[object, ...], list[float]] = {}
    for ax, scan, places in zip(axes, scans, (1 / np.array(gains), batches), strict=True):
        for name, curvature in CURVATURES.items():
            rows |= {(name, *x): escape(curvature, *x, members) for x in scan}
            time, error, diffusion = np.transpose([rows[name, *x] for x in scan])
            (line,) = ax.semilogy(places, diffusion, "--", label=f"{name}, diffusion")
            ax.errorbar(
                places, time, error, fmt="o", c=line.get_color(), label=f"{name}, splitting"
            )
    axes[0].set(xlabel="1 / gain, at batch size 1", ylabel="mean steps to escape")
    axes[1].set(xlabel=f"batch size, at gain {gains[0]}", xticks=batches)
    axes[0].legend()
    table = pd.DataFrame(rows, ["simulated", "uncertainty", "diffusion"]).T
    print(table.rename_axis(["well", "gain", "batch"]).sort_index().to_string(float_format="%.3g"))
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
