"""Manhattan learning: LMS that keeps only the sign of each update (Leen 1998, section 3).

    python models/manhattan_learning.py

With noise, the exact law on the lattice is drawn beside a simulation. Without noise, a target on
the grid traps the weight, and one off the grid leaves it swinging for ever. The gain is a power of
two, so that a simulation lands on the grid exactly.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import masterflow as mf

GAIN = 1 / 16


def build(rate: float = GAIN, target: float = 0.5, noise_std: float = 1.0) -> mf.Ensemble:
    """Sign-LMS with one weight, from 0."""
    data = mf.Independent(x=mf.Normal(std=2), noise=mf.Normal(std=noise_std))
    rule = mf.rule(lambda w, x, noise: x * (noise + x * (target - w))).signed()
    return mf.Ensemble(rule, data, mf.Constant(rate), initial=0.0)


def main(members: int = 20_000, picture: str = "manhattan_learning.png") -> None:
    """Print exact against simulated, and draw both cases."""
    methods = {"exact": mf.ExactPiecewise(), "simulated": mf.MonteCarlo(members=members, seed=0)}
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    edges = 0.5 + GAIN * (np.arange(-11, 13) - 0.5)
    with warnings.catch_warnings():
        # The table shows how far the Gaussian is off.
        warnings.filterwarnings("ignore", ".*: uncertain", mf.AccuracyWarning)
        laws = mf.compare(
            build().stationary, methods | {"Gaussian": mf.PerturbativeOU()}, bins={"w": edges}
        )
    table = laws[["w_mean", "w_variance"]].assign(
        distance=mf.analysis.distance(laws, reference="exact")
    )
    print(f"With noise:\n{table.reset_coords(drop=True).to_pandas().round(6)}\n")
    mf.plot.densities(laws, ax=left).set_title("with noise: the stationary law")
    for target, color in ((0.5, "C0"), (0.28, "C1")):
        run = mf.compare(build(target=target, noise_std=0).evolve, methods, steps=16).w_mean
        exact, simulated = run.values
        print(f"No noise, target {target}: ends {exact[-4:]}, simulated {simulated[-4:]}")
        right.plot(exact, color=color, label=f"target {target}, exact")
        right.plot(simulated, "o", color=color, fillstyle="none", label="simulated")
    right.set(title="without noise: trapped, or swinging", xlabel="step", ylabel="w")
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
